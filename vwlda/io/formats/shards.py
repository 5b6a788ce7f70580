"""The shards of a features directory: immutable, uncompressed Arrow IPC files that are read by memory mapping.

A row describes one image or window. It has the fields of `SourceFileInfo`, a thumbnail, checksums, and the descriptors
or preprocessed pixels, depending on the `StorageMode`. Arrays are stored as raw bytes.
"""

import json
import uuid
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from vwlda.core.corpus import THUMBNAIL_SIDE, compute_offsets
from vwlda.features import DescriptorSpec, ImageFeatures, LocalFeatures
from vwlda.images.preprocessing import PreprocessedImage
from vwlda.io.formats.archive import NamedArrays
from vwlda.io.formats.feature_store import ManifestRecord
from vwlda.io.formats.fingerprints import SourceFileInfo, hash_buffers, hash_values
from vwlda.io.formats.header import HEADER_KEY, create_header, parse_header, wrap_read_errors

SHARD_FILENAME_GLOB = "shard-" + "[0-9a-f]" * 32 + ".arrow"
PARTIAL_SHARD_GLOB = ".shard-*.part"
_IMAGE_DTYPES = {"picture/shape": "int32", "picture/pixels": "uint8", "picture/bands": "uint8", "picture/valid": "bool"}
_EMPTY_BYTE_ARRAY = np.empty(0, np.uint8)
_RECOVERY_HINT = "Delete that file, and run `vwlda extract` again to restore it."


def write_shard(
    directory: Path,
    settings_fingerprint: str,
    source_infos: Sequence[SourceFileInfo],
    thumbnails: Sequence[np.ndarray],
    payloads: Sequence[ImageFeatures | PreprocessedImage],
) -> str:
    """Write a shard and return its file name. The name is a hash of the inputs, so the write is idempotent."""
    rows = list(map(_serialize_payload, payloads))
    stored_keys = SourceFileInfo.STORED_KEYS.items()
    columns = {key: pa.array([getattr(info, field) for info in source_infos]) for field, key in stored_keys}
    columns["checksum"] = pa.array([hash_buffers(*row.values()) for row in rows])
    columns["miniature"] = _pack_binary_column(thumbnails)
    columns["miniature checksum"] = pa.array(map(hash_buffers, thumbnails))
    columns |= {key: _pack_binary_column([row[key] for row in rows]) for key in rows[0]}
    table = pa.table(columns, metadata={HEADER_KEY: json.dumps(create_header("shard", recipe=settings_fingerprint))})
    return _write_shard_table(directory, settings_fingerprint, table)


def _write_shard_table(directory: Path, settings_fingerprint: str, table: pa.Table) -> str:
    name = f"shard-{hash_values(settings_fingerprint, table['digest'].to_pylist())}.arrow"
    # There is no fsync, which would double the extraction time. The checksums detect data lost in a power failure.
    temp_path = directory / PARTIAL_SHARD_GLOB.replace("*", uuid.uuid4().hex)
    try:
        with temp_path.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
        temp_path.replace(directory / name)
    finally:
        temp_path.unlink(missing_ok=True)
    return name


def _serialize_payload(payload: ImageFeatures | PreprocessedImage) -> NamedArrays:
    """Return the contiguous arrays of one row, keyed by column name."""
    if isinstance(payload, PreprocessedImage):
        arrays = np.array(payload.pixels.shape, np.int32), payload.pixels, payload.bands, payload.valid_mask
        row = dict(zip(_IMAGE_DTYPES, arrays, strict=True))
    else:
        row = {}
        for name, features in payload.items():
            row |= {f"{name}/positions": features.positions, f"{name}/vectors": features.vectors}
    return {key: _EMPTY_BYTE_ARRAY if array is None else np.ascontiguousarray(array) for key, array in row.items()}


def _pack_binary_column(arrays: Sequence[np.ndarray]) -> pa.Array:
    data = np.concatenate([array.reshape(-1).view(np.uint8) for array in arrays])
    buffers = [None, pa.py_buffer(compute_offsets([array.nbytes for array in arrays])), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(arrays), buffers)


class Shard:
    """Reader of one shard. Its methods verify checksums, and raise VwldaError if the file is corrupt."""

    def __init__(self, path: Path) -> None:
        self._wrap_errors = partial(wrap_read_errors, path, "shard", _RECOVERY_HINT)
        with self._wrap_errors():
            self._table = pa.ipc.open_file(pa.py_buffer(np.memmap(path, np.uint8, "c"))).get_batch(0)
            self._table.validate(full=True)
            header = parse_header(self._table.schema.metadata[HEADER_KEY.encode()], path, "shard")
            self.settings_fingerprint = header["recipe"]

    def __len__(self) -> int:
        return len(self._table)

    def copy_rows(self, rows: Sequence[int], directory: Path) -> str:
        """Write a shard to `directory` that has only the rows with these indices, and return its file name."""
        table = pa.Table.from_batches([self._table.take(rows)])
        return _write_shard_table(directory, self.settings_fingerprint, table)

    def read_source_infos(self) -> list[SourceFileInfo]:
        """Return one record per row. Verify the thumbnails too, since near-duplicate detection reads them next."""
        with self._wrap_errors():
            columns = {field: self._table[key].to_pylist() for field, key in SourceFileInfo.STORED_KEYS.items()}
            rows = zip(*columns.values(), self._verified_thumbnails, strict=True)
            return [SourceFileInfo(**dict(zip(columns, values, strict=True))) for *values, _ in rows]

    @cached_property
    def _verified_thumbnails(self) -> list[np.ndarray]:
        thumbnails = self._read_binary_column("miniature", "uint8")
        if list(map(hash_buffers, thumbnails)) != self._table["miniature checksum"].to_pylist():
            raise ValueError("a thumbnail checksum does not match")
        return thumbnails

    def read_thumbnails(self, rows: Iterable[int]) -> list[np.ndarray]:
        """Return a uint8 array of shape (THUMBNAIL_SIDE, THUMBNAIL_SIDE, n_bands) for each row index."""
        with self._wrap_errors():
            return [self._verified_thumbnails[row].reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE, -1).copy() for row in rows]

    def read_features(self, records: Sequence[ManifestRecord], specs: Sequence[DescriptorSpec]) -> list[ImageFeatures]:
        """Return the stored descriptors of `records` as views of the memory map."""
        dtypes: dict[str, str] = {}
        for spec in specs:
            dtypes |= {f"{spec.name}/positions": "float32", f"{spec.name}/vectors": spec.dtype}
        with self._wrap_errors():
            rows = self._read_verified_rows(records, dtypes)
            return [{spec.name: _parse_local_features(row, spec) for spec in specs} for row in rows]

    def read_images(self, records: Sequence[ManifestRecord]) -> list[PreprocessedImage]:
        """Return copies of the stored preprocessed images of `records`."""
        with self._wrap_errors():
            return list(map(_parse_image, self._read_verified_rows(records, _IMAGE_DTYPES), records))

    def _read_verified_rows(self, records: Sequence[ManifestRecord], dtypes: dict[str, str]) -> list[NamedArrays]:
        """Return the flat arrays of each record. `dtypes` must list all payload columns, in stored order."""
        columns = {key: self._read_binary_column(key, dtype) for key, dtype in dtypes.items()}
        file_hashes, checksums = self._table["digest"].to_pylist(), self._table["checksum"].to_pylist()
        rows = [{key: column[record.shard_row] for key, column in columns.items()} for record in records]
        for record, row in zip(records, rows, strict=True):
            is_same_file = file_hashes[record.shard_row] == record.file_hash
            if not is_same_file or checksums[record.shard_row] != hash_buffers(*row.values()):
                raise ValueError("a checksum does not match")
        return rows

    def _read_binary_column(self, key: str, dtype: str) -> list[np.ndarray]:
        """Return a view of each cell. Slicing the buffers avoids Arrow scalars, which are slow to create."""
        _, offset_buffer, data_buffer = self._table[key].buffers()
        data = np.frombuffer(data_buffer, np.uint8)
        offsets = np.frombuffer(offset_buffer, np.int64, len(self._table) + 1)
        return [data[start:stop].view(dtype) for start, stop in pairwise(offsets.tolist())]


def _parse_local_features(row: NamedArrays, spec: DescriptorSpec) -> LocalFeatures:
    positions = row[f"{spec.name}/positions"].reshape(-1, 2)
    return LocalFeatures(positions, row[f"{spec.name}/vectors"].reshape(len(positions), spec.vector_length))


def _parse_image(row: NamedArrays, record: ManifestRecord) -> PreprocessedImage:
    shape, pixels, bands, valid_mask = row.values()
    return PreprocessedImage(
        pixels.reshape(shape).copy(),
        record.width,
        record.height,
        bands=bands.reshape(*shape[:2], -1).copy() if len(bands) else None,
        valid_mask=valid_mask.reshape(shape[:2]).copy() if len(valid_mask) else None,
        is_window=record.image_width > 0,
    )
