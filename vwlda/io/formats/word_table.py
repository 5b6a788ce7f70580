"""The word table that `vwlda words` writes: a Parquet file with one row per image or window.

The columns `word`, `x`, `y`, `misfit` (the quantization error), `part` and `object` are lists with one element per
token. `moments` is the Fisher vector and `miniature` the thumbnail, both as bytes. The Parquet metadata holds the
header and the codebook. A table from another program needs only the columns `image` and `word`.
"""

import base64
import io
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vwlda import limits
from vwlda.core.batch import ImageTable, WordBatch
from vwlda.core.corpus import THUMBNAIL_SIDE, Corpus, compute_offsets, to_object_array
from vwlda.errors import VwldaError
from vwlda.io.datasets.split_names import parse_split_name
from vwlda.io.formats.archive import read_archive, serialize_archive
from vwlda.io.formats.codebook_file import CodebookFile
from vwlda.io.formats.header import HEADER_KEY, FileHeader, parse_header, wrap_read_errors
from vwlda.io.formats.outputs import write_atomically

_CODEBOOK_METADATA_KEY = f"{HEADER_KEY}.codebook"
# The field of ImageTable that each stored column holds.
_TEXT_FIELDS = {
    "image": "ids",
    "label": "labels",
    "split": "splits",
    "content": "pixel_hashes",
    "copy_of": "canonical_hashes",
}
_SIZE_FIELDS = {"width": "widths", "height": "heights"}
_WINDOW_FIELDS = {"left": "lefts", "top": "tops", "image_width": "image_widths", "image_height": "image_heights"}
_IMAGE_TABLE_COLUMNS = (*_TEXT_FIELDS, *_SIZE_FIELDS, *_WINDOW_FIELDS)
# The stored columns that are needed for each optional column of a batch.
_OPTIONAL_COLUMNS = {
    "positions": {"x", "y", *_SIZE_FIELDS},
    "fisher_vectors": {"moments"},
    "thumbnails": {"miniature"},
    "quantization_errors": {"misfit"},
    "parts": {"part"},
}


def to_arrow_table(batch: WordBatch) -> pa.Table:
    """Convert `batch` to the stored columns. Columns that the batch lacks are omitted."""
    tokens, offsets = batch.tokens, pa.array(batch.tokens.offsets, pa.int32())
    columns = {name: pa.array(getattr(batch.rows, field), pa.string()) for name, field in _TEXT_FIELDS.items()}
    columns |= {name: pa.array(getattr(batch.rows, field)) for name, field in (_SIZE_FIELDS | _WINDOW_FIELDS).items()}
    x, y = (None, None) if tokens.positions is None else tokens.positions.T
    token_columns = {"word": tokens.words, "x": x, "y": y, "misfit": tokens.quantization_errors}
    for name, values in (token_columns | {"part": tokens.parts, "object": tokens.objects}).items():
        if values is not None:
            columns[name] = pa.ListArray.from_arrays(offsets, pa.array(np.ascontiguousarray(values)))
    if batch.fisher_vectors is not None:
        binary_type = pa.binary(batch.fisher_vectors.shape[1])
        columns["moments"] = pa.Array.from_buffers(binary_type, len(batch), [None, pa.py_buffer(batch.fisher_vectors)])
    if tokens.thumbnails is not None:
        columns["miniature"] = pa.array([thumbnail.tobytes() for thumbnail in tokens.thumbnails], pa.binary())
    return pa.table(columns)


def write_word_table(path: Path, header: FileHeader, codebook: CodebookFile | None, tables: Iterable[pa.Table]) -> None:
    """Write a word table atomically, with one row group for each of `tables`, which come from `to_arrow_table`."""
    metadata = {HEADER_KEY: json.dumps(header)}
    if codebook:
        buffer = io.BytesIO()
        serialize_archive(buffer, codebook.header, codebook.to_arrays())
        metadata[_CODEBOOK_METADATA_KEY] = base64.b64encode(buffer.getvalue()).decode()
        # Unlike the metadata, a column survives concatenation and a round trip through pandas.
        tables = (table.append_column("codebook", pa.repeat(codebook.fingerprint, len(table))) for table in tables)
    tables = iter(tables)
    first_table = next(tables)
    options = {
        # Words and Fisher vectors are nearly incompressible, so only the positions are compressed.
        "compression": {"x.list.element": "lz4", "y.list.element": "lz4"},
        "use_dictionary": [*(f"{name}.list.element" for name in ("word", "misfit", "part", "object")), "codebook"],
        "write_statistics": False,
        "write_page_checksum": True,
        "write_batch_size": 1 << 16,
        "store_schema": False,  # Otherwise, every read of a row group would decode a second copy of the codebook.
    }
    with (
        write_atomically(path, "words") as temp_path,
        temp_path.open("wb") as file,
        pq.ParquetWriter(file, first_table.schema, **options) as writer,
    ):
        writer.add_key_value_metadata(metadata)
        for table in chain([first_table], tables):
            writer.write_table(table)


@lru_cache(maxsize=4)
def _read_parquet_footer(path: Path, stat_signature: tuple[int, int]) -> pq.FileMetaData:
    """Return the footer of `path`. `stat_signature` only serves as part of the cache key."""
    with path.open("rb") as file:
        return pq.read_metadata(file)


@dataclass(frozen=True)
class WordTable:
    """Validating reader of a word table. It holds no open file, so it is cheap to send to a worker process."""

    path: Path
    stat_signature: tuple[int, int]  # Size in bytes and modification time in nanoseconds, when the table was opened.

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Open `path`, and validate its header, required columns and row group sizes."""
        with wrap_read_errors(path, "words"):
            status = path.stat()
            table = cls(path, (status.st_size, status.st_mtime_ns))
            table.read_header()
            footer = table._footer
            if missing := {"image", "word"} - table.column_names:
                raise VwldaError(f"{path} has no column `{min(missing)}`. A word table needs `image` and `word`.")
            if not footer.num_rows:
                raise VwldaError(f"{path} has no rows. A word table needs one row per image.")
            for row_group in map(footer.row_group, range(footer.num_row_groups)):
                n_tokens = max(row_group.column(index).num_values for index in range(row_group.num_columns))
                if n_tokens > limits.MAX_ROW_GROUP_TOKENS:
                    raise VwldaError(
                        f"{path} has a row group of {n_tokens:,} tokens, over the limit of "
                        f"{limits.MAX_ROW_GROUP_TOKENS:,}. Write it with a smaller row_group_size."
                    )
        return table

    @property
    def _footer(self) -> pq.FileMetaData:
        return _read_parquet_footer(self.path, self.stat_signature)

    @property
    def column_names(self) -> set[str]:
        schema = self._footer.schema
        return {schema.column(index).path.split(".")[0] for index in range(len(schema))}

    @property
    def optional_columns(self) -> frozenset[str]:
        """The values of `columns` that `read_batch` can provide from this table."""
        column_names = self.column_names
        return frozenset(name for name, required in _OPTIONAL_COLUMNS.items() if required <= column_names)

    @property
    def row_group_sizes(self) -> list[int]:
        footer = self._footer
        return [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]

    def read_header(self) -> FileHeader:
        """Return the header, which is empty for a table from another program."""
        text = (self._footer.metadata or {}).get(HEADER_KEY.encode())
        with wrap_read_errors(self.path, "words"):
            header = parse_header(text, self.path, "words") if text else {}
            if header and not (isinstance(header["n_words"], int) and 0 < header["n_words"] <= limits.MAX_WORDS):
                raise ValueError(f"n_words is {header['n_words']!r}; expected 1 to {limits.MAX_WORDS:,}")
            return header

    def read_codebook(self) -> CodebookFile | None:
        """Return the embedded codebook, or None if there is none."""
        text = (self._footer.metadata or {}).get(_CODEBOOK_METADATA_KEY.encode())
        if text is None:
            return None
        with wrap_read_errors(self.path, "words"):
            return CodebookFile.from_arrays(*read_archive(self.path, "codebook", io.BytesIO(base64.b64decode(text))))

    def read_codebook_fingerprint(self) -> str | None:
        """Return the fingerprint in the header and the column `codebook`, if any. Raise if there are several."""
        fingerprints = {self.read_header().get("codebook")}
        if "codebook" in self.column_names:
            with wrap_read_errors(self.path, "words"):
                values = self._read_columns(["codebook"])["codebook"].unique().to_pylist()
                fingerprints |= {value for value in values if re.fullmatch("[0-9a-f]{32}", str(value))}
        if len(fingerprints - {None}) > 1:
            raise VwldaError(
                f"{self.path} joins rows that were encoded with different codebooks, so its word ids are ambiguous. "
                "Run `vwlda words` on each set of features with the same --codebook, and join those tables."
            )
        return next(filter(None, fingerprints), None)

    def _read_columns(self, names: Iterable[str], row_group: int | None = None) -> pa.Table:
        """Read those of the columns `names` that exist, from `row_group` or by default from all rows."""
        status = self.path.stat()
        if (status.st_size, status.st_mtime_ns) != self.stat_signature:
            raise VwldaError(f"{self.path} changed while it was being read. Run the command again.")
        row_groups = range(self._footer.num_row_groups) if row_group is None else [row_group]
        with self.path.open("rb") as file:
            reader = pq.ParquetFile(file, metadata=self._footer, page_checksum_verification=True, pre_buffer=False)
            return reader.read_row_groups(row_groups, sorted(self.column_names.intersection(names)), use_threads=False)

    def read_image_table(self) -> ImageTable:
        """Return the metadata of all rows, without reading the tokens."""
        with wrap_read_errors(self.path, "words"):
            return self._parse_image_table(self._read_columns(_IMAGE_TABLE_COLUMNS))

    def read_batch(self, row_group: int, n_words: int, columns: frozenset[str]) -> WordBatch:
        """Read one row group, with those optional `columns` that exist. Word ids must be less than `n_words`."""
        columns = columns & self.optional_columns
        optional_names = chain.from_iterable(_OPTIONAL_COLUMNS[column] for column in columns)
        with wrap_read_errors(self.path, "words"):
            table = self._read_columns([*_IMAGE_TABLE_COLUMNS, "word", *optional_names], row_group)
            if not hasattr(table["word"].type, "value_field"):
                raise self._make_error("`word` must hold a list for each image, not a row for each token")
            image_table, lengths = self._parse_image_table(table), _get_list_lengths(table["word"])
            if lengths.max(initial=0) > limits.MAX_TOKENS_PER_IMAGE:
                raise self._make_error(f"an image has more tokens than the limit of {limits.MAX_TOKENS_PER_IMAGE:,}")
            words = self._parse_index_column(table, "word", lengths, n_words)
            positions = parts = errors = thumbnails = fisher_vectors = None
            if "positions" in columns:
                positions = np.empty((len(words), 2), np.float32)
                positions[:, 0], positions[:, 1] = (self._flatten_list_column(table, name, lengths) for name in "xy")
                shorter_sides = np.minimum(image_table.widths, image_table.heights)
                if not np.isfinite(positions).all() or (shorter_sides[lengths > 0] < 1).any():
                    raise self._make_error("`x` and `y` must be finite, and `width` and `height` at least 1")
            if "parts" in columns:
                parts = self._parse_index_column(table, "part", lengths, limits.MAX_PARTS)
            if "quantization_errors" in columns:
                errors = self._parse_index_column(table, "misfit", lengths, 256).astype(np.uint8)
            if "fisher_vectors" in columns:
                fisher_vectors = np.stack(self._parse_binary_column(table, "moments"))
            if "thumbnails" in columns:
                cells, shape = self._parse_binary_column(table, "miniature"), (THUMBNAIL_SIDE, THUMBNAIL_SIDE, -1)
                thumbnails = to_object_array([cell.reshape(shape).copy() for cell in cells])
            token_arrays = compute_offsets(lengths), words, positions, parts
            tokens = Corpus(n_words, *token_arrays, quantization_errors=errors, thumbnails=thumbnails)
            return WordBatch(image_table, tokens, fisher_vectors)

    def _parse_binary_column(self, table: pa.Table, name: str) -> list[np.ndarray]:
        if table[name].null_count or "binary" not in str(table[name].type):
            raise self._make_error(f"`{name}` must hold bytes in every row; restore the missing values, or drop it")
        return [np.frombuffer(cell.as_buffer(), np.uint8) for cell in table[name]]

    def _parse_image_table(self, table: pa.Table) -> ImageTable:
        fields: dict[str, Any] = {}
        for name in _TEXT_FIELDS.keys() & table.column_names:
            values = table[name].cast(pa.string()).to_pylist()
            # A float column represents a missing label as NaN.
            null_values = ("", "nan") if pa.types.is_floating(table[name].type) else ("",)
            fields[_TEXT_FIELDS[name]] = [None if value in null_values else value for value in values]
        # A column `left` or `top` from another program does not describe a window; all four columns are required.
        has_windows = _WINDOW_FIELDS.keys() <= set(table.column_names)
        integer_fields = _SIZE_FIELDS | _WINDOW_FIELDS if has_windows else _SIZE_FIELDS
        for name in integer_fields.keys() & table.column_names:
            fields[integer_fields[name]] = table[name].cast(pa.int32()).fill_null(0).to_numpy()
        if None in fields["ids"]:
            raise self._make_error("a row has no `image`")
        if "splits" in fields:
            split_by_value = {value: parse_split_name(value) for value in fields["splits"] if value}
            if invalid_values := [value for value, split in split_by_value.items() if split is None]:
                raise self._make_error(f"`split` is {invalid_values[0]!r}; expected train, val or test")
            fields["splits"] = [split_by_value.get(value) for value in fields["splits"]]
        if not all(re.fullmatch("[0-9a-f]{16}", value or "") for value in fields.get("pixel_hashes", ())):
            del fields["pixel_hashes"]  # The column `content` is an unrelated column from another program.
        return ImageTable.from_columns(fields.pop("ids"), **fields)

    def _flatten_list_column(self, table: pa.Table, name: str, lengths: np.ndarray) -> np.ndarray:
        """Concatenate the lists of the column `name`, which must have the expected `lengths`."""
        values = pc.list_flatten(table[name])
        if values.null_count or not np.array_equal(_get_list_lengths(table[name]), lengths):
            raise self._make_error(f"each list in `{name}` must be as long as that in `word`, with no missing value")
        return values.to_numpy() if len(values) else np.empty(0, np.int32)

    def _parse_index_column(self, table: pa.Table, name: str, lengths: np.ndarray, bound: int) -> np.ndarray:
        """Flatten a list column of integers in [0, `bound`) to int32."""
        values = self._flatten_list_column(table, name, lengths)
        if values.dtype.kind not in "iu" and not (values.dtype.kind == "f" and (values == values.round()).all()):
            raise self._make_error(f"`{name}` must hold whole numbers")
        for value in (values.min(initial=0), values.max(initial=0)):
            if not 0 <= value < bound:
                raise self._make_error(f"it has {name} {value:,}, but {name}s run from 0 to {bound - 1:,}")
        return values.astype(np.int32)

    def _make_error(self, reason: str) -> VwldaError:
        return VwldaError(f"Cannot use {self.path}: {reason}. Correct the table, or recreate it.")


def _get_list_lengths(column: pa.ChunkedArray) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy()
