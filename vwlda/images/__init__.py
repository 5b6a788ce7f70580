"""Image decoding and preprocessing: the first stage of the pipeline.

`decode` is the entry point. It selects a format reader, which returns a `Raster` with the samples as they are stored.
`preprocessing` converts that to the oriented, downscaled 8-bit `PreprocessedImage` that `vwlda.features` takes.
"""
