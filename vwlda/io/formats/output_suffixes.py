"""Refusal of an output path whose suffix promises another format than the one that will be written."""

from pathlib import Path

from vwlda.errors import SettingError
from vwlda.images.signatures import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES

# The format of each file type that has only one, and its suffixes, the usual one first.
_FORMATS_BY_FILE_TYPE = {
    "codebook": ("a NumPy archive", "npz zip"),
    "model": ("a NumPy archive", "npz zip"),
    "words": ("Parquet", "parquet pq"),
    "LDA-C": ("LDA-C text", "ldac lda-c txt"),
    "metrics": ("JSON", "json txt"),
    "report": ("HTML", "html htm"),
}
# The suffixes that identify a format. Any other, as in `model.v2`, promises nothing.
_FORMAT_SUFFIXES = frozenset().union(
    IMAGE_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    *(suffixes.split() for _, suffixes in _FORMATS_BY_FILE_TYPE.values()),
    ("csv", "tsv", "xls", "xlsx", "ods", "arrow", "feather", "orc", "avro", "sqlite", "db", "dbf", "arff"),
    ("jsonl", "ndjson", "xml", "yaml", "yml", "toml", "mm", "mtx", "svmlight", "libsvm"),
    ("geojson", "topojson", "shp", "gpkg", "kml", "kmz", "gml", "fgb", "wkt", "dxf", "vrt", "nc"),
    ("npy", "pkl", "pickle", "joblib", "pt", "pth", "onnx", "safetensors", "h5", "hdf5", "mat", "rds", "zarr"),
    ("pdf", "ps", "md", "rtf", "tex", "doc", "docx", "ppt", "pptx", "ipynb", "mp4", "avi", "mov"),
    ("gz", "bz2", "xz", "zst", "tar", "tgz", "7z", "rar"),
)


def require_matching_suffix(output: Path, file_type: str) -> None:
    """Raise SettingError if `file_type` has a single format, and the suffix of `output` identifies another."""
    if file_type not in _FORMATS_BY_FILE_TYPE:
        return
    format_name, suffixes = _FORMATS_BY_FILE_TYPE[file_type]
    if output.suffix[1:].lower() in _FORMAT_SUFFIXES.difference(suffixes.split()):
        suffix = f".{suffixes.split()[0]}"
        expected = output.with_name(f"{output.stem.removesuffix(suffix)}{suffix}")
        raise SettingError(f"{output} ends in {output.suffix}, but this output is {format_name}. Name it {expected}.")


def require_directory_name(output: Path, *inputs: Path | None) -> None:
    """Raise SettingError if a new directory `output` is named like a file, unless it is named after one of `inputs`."""
    has_file_suffix = output.suffix[1:].lower() in _FORMAT_SUFFIXES
    is_named_after_input = any(path and path.suffix and output.name.endswith(path.name) for path in inputs)
    if has_file_suffix and not (is_named_after_input or output.exists()):
        expected = output.with_suffix("")
        raise SettingError(f"{output} ends in {output.suffix}, but this output is a directory. Name it {expected}.")
