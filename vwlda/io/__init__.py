"""Data set discovery (`datasets`), file formats (`formats`) and batch loading (`loaders`).

The metadata of an image passes through the following record types, in this order:

1. `ImageEntry` (datasets/image_list.py) is what is known before the image is opened: its id, label and split.
2. `ImageRef` (loaders/extractor.py) is a request to decode pixels. An entry gives one for the whole image, or one for
   each window of a large image.
3. `SourceFileInfo` (formats/fingerprints.py) is what decoding an `ImageRef` measures: hashes and dimensions. It has
   no id or label, so the shard that stores it remains valid when the image is renamed or relabelled.
4. `ShardLocation` (pipeline/manifest.py) adds the shard and row that store the features, while `extract` runs.
5. `ManifestRecord` (formats/feature_store.py) joins the four records above into one stored row of the manifest.
6. `ImageTable` (core/batch.py) holds the rows in memory, one array per column, for all later stages.

Commands that read images directly write no shards: they build the `ImageTable` from records 1 to 3.
"""
