"""Detection of the type of a file or directory from its contents, to select a reader and to protect existing files."""

import json
import re
from pathlib import Path

from vwlda.errors import VwldaError
from vwlda.images.signatures import detect_image_format
from vwlda.io.datasets.directory_scan import read_output_marker
from vwlda.io.formats.header import HEADER_KEY, make_file_type_error
from vwlda.io.formats.lda_c import is_lda_c_prefix

INPUT_FILE_TYPES = ("words", "lda-c", "features", "images")
REPORT_GENERATOR_TAG = '<meta name="generator" content="vwlda">'
PARQUET_MAGIC = b"PAR1"
# The first columns of each type of result table. They identify a CSV file, which has no other metadata.
RESULT_TABLE_LEADING_COLUMNS = {
    "predictions": "image split label predicted",
    "parts": "image split label part_0",
    "areas": "image split label object_0",
    "scores": "image split label tokens perplexity",
    "groups": "image split label group rank",
    "checks": "image split label oddness",
    "neighbours": "image rank match score",
}
_TEXT_SIGNATURE_PATTERNS = {
    **{name: r"\W*" + r"\W+".join(columns.split()) + r"\b" for name, columns in RESULT_TABLE_LEADING_COLUMNS.items()},
    "metrics": r'\{\s*"vwlda":',
    "report": r".{0,400}" + re.escape(REPORT_GENERATOR_TAG),
    "vocabulary": r"[a-z0-9-]+:0\r?\n",
    "plot": r'<svg class="vwlda"',
}


def read_file_prefix(path: Path) -> bytes:
    """Return the first 4 KiB of a file."""
    with path.open("rb") as file:
        return file.read(4096)


def read_declared_file_type(path: Path) -> str | None:
    """Return the type that a vwlda output declares in its header, signature or marker file.

    Return None for the output of another program, and for a format without a signature, such as LDA-C.
    """
    if path.is_dir():
        return read_output_marker(path)
    prefix = read_file_prefix(path)
    # The name of the first member of a ZIP archive starts at byte 30.
    if match := re.match(rb"PK\x03\x04.{26}vwlda-([a-z]+)", prefix, re.DOTALL):
        return match[1].decode()
    if prefix.startswith(PARQUET_MAGIC):
        import pyarrow.parquet as pq

        try:
            with path.open("rb") as file:
                return json.loads((pq.read_metadata(file).metadata or {})[HEADER_KEY.encode()])["kind"]
        except (OSError, ValueError, KeyError):
            return None
    signatures = _TEXT_SIGNATURE_PATTERNS.items()
    return next((file_type for file_type, pattern in signatures if re.match(pattern.encode(), prefix, re.DOTALL)), None)


def detect_file_type(path: Path) -> str:
    """Return the declared type of `path`, or else the most likely of INPUT_FILE_TYPES. The default is "images"."""
    if path.is_dir():
        # A copy of a features directory may lack the hidden marker file.
        if (path / "manifest.json").is_file() and any(path.glob("shard-*.arrow")):
            return "features"
        return file_type if (file_type := read_declared_file_type(path)) in ("features", "run") else "images"
    if not path.is_file():
        raise VwldaError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}. Check the path.")
    if detect_image_format(prefix := read_file_prefix(path)):
        return "images"
    if file_type := read_declared_file_type(path):
        return file_type
    if prefix.startswith(PARQUET_MAGIC) or path.suffix.lower() == ".parquet":
        return "words"
    return "lda-c" if is_lda_c_prefix(prefix) or path.suffix.lower() in (".ldac", ".lda-c", ".dat") else "images"


def detect_input_type(path: Path) -> str:
    """Return the type of the INPUT argument `path`. Raise VwldaError unless it is one of INPUT_FILE_TYPES."""
    file_type = detect_file_type(path)
    if file_type == "run":
        raise VwldaError(f"{path} is the output of `vwlda run`. Pass {path / 'words.parquet'} or the images instead.")
    if file_type not in INPUT_FILE_TYPES:
        raise make_file_type_error(path, file_type, "word table, features directory or image")
    return file_type
