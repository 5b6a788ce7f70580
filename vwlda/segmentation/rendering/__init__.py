"""Encoding of label maps as image files. The data flows through the modules in this order.

1. `palette` gives each label id a color.
2. `overlay` encodes one map as a PNG of label ids, or as a JPEG with boundaries and label names.
3. `map_files` produces all the files of one image from its `MapBlock`s, including the TIFFs of a large raster.
"""
