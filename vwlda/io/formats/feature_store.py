"""The features directory that `vwlda extract` writes: shards (see shards.py) and a JSON manifest that indexes them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from vwlda.core.batch import ImageTable
from vwlda.errors import VwldaError
from vwlda.io.formats import fingerprints
from vwlda.io.formats.file_types import read_declared_file_type
from vwlda.io.formats.header import FileHeader, create_header, parse_header, wrap_read_errors
from vwlda.io.formats.outputs import write_atomically
from vwlda.options.extraction import ExtractSettings

MANIFEST_FILENAME = "manifest.json"
# The stored name of each field of ManifestRecord, in order. A record is stored as a JSON list.
_STORED_COLUMNS = (
    *("id", "label", "split", "content", "width", "height", "digest", "shard", "row", "copy_of"),
    *("left", "top", "image_width", "image_height"),
)
# What a shard stores of an image besides its thumbnail: descriptors, preprocessed pixels ("pictures") or nothing.
# In the last two modes, later stages recompute the descriptors.
StorageMode = Literal["descriptors", "pictures", "nothing"]


class ManifestRecord(NamedTuple):
    """One stored row of the manifest. It links the id, label and split of an image or window to its row in a shard.

    `duplicate_of` is the canonical pixel hash that the image shares with its near-duplicates. For a window, `width`
    and `height` are its own size, and the last four fields locate it in the image; otherwise those fields are 0. The
    field order is part of the file format.
    """

    id: str
    label: str | None
    split: str
    pixel_hash: str
    width: int
    height: int
    file_hash: str
    shard_name: str
    shard_row: int
    duplicate_of: str | None = None
    left: int = 0
    top: int = 0
    image_width: int = 0
    image_height: int = 0


def build_image_table(records: Sequence[ManifestRecord]) -> ImageTable:
    """Transpose `records` into columns, without the file hash and the shard location."""
    ids, labels, splits, hashes, widths, heights, _, _, _, canonical_hashes, *geometry = zip(*records, strict=True)
    text_columns = (np.array(column, object) for column in (ids, labels, splits, hashes, canonical_hashes))
    return ImageTable(*text_columns, *np.array([widths, heights, *geometry], np.int32))


@dataclass(frozen=True)
class FeatureStore:
    """The manifest of a features directory. `records` are sorted by id, and windows are in row-major order."""

    directory: Path
    header: FileHeader
    records: list[ManifestRecord]

    @classmethod
    def from_records(
        cls, directory: Path, settings: ExtractSettings, records: list[ManifestRecord], /, **header_fields: Any
    ) -> Self:
        """Create the header of a new manifest, and append `header_fields` to it."""
        header = create_header(
            "features",
            # The slices omit `shard_name` and `shard_row`, so that the fingerprint is independent of the sharding.
            fingerprint=fingerprints.hash_values(settings.to_header(), [record[:7] + record[9:] for record in records]),
            made_from=fingerprints.hash_values([record.file_hash for record in records]),
            extraction=settings.to_header(),
            n_images=len({record.id for record in records}),
            n_windows=sum(record.image_width > 0 for record in records),
            **header_fields,
        )
        return cls(directory, header, records)

    @property
    def settings(self) -> ExtractSettings:
        return ExtractSettings.from_header(self.header["extraction"])

    @property
    def storage_mode(self) -> StorageMode:
        return "descriptors" if self.header["stored"] else "pictures" if self.header.get("pictures") else "nothing"

    def write_manifest(self) -> None:
        """Write the manifest unless it is unchanged, so that its modification time triggers no rebuild in `make`."""
        path = self.directory / MANIFEST_FILENAME
        manifest = {**self.header, "columns": _STORED_COLUMNS, "records": self.records}
        data = json.dumps({**manifest, "checksum": fingerprints.hash_values(manifest)}).encode()
        if not path.exists() or path.read_bytes() != data:
            with write_atomically(path) as temp_path:
                temp_path.write_bytes(data)

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the manifest of `directory` and verify its checksum. The shards are not opened."""
        path = directory / MANIFEST_FILENAME
        if directory.exists() and not path.exists():
            if directory.is_dir() and read_declared_file_type(directory) == "features":
                raise VwldaError(f"{directory} is unfinished. Run the same `vwlda extract` again to finish it.")
            raise VwldaError(f"{directory} is not a features directory. Create one with `vwlda extract`.")
        with wrap_read_errors(path if directory.exists() else directory, "features"):
            header = parse_header(path.read_bytes(), directory, "features")
            if header.pop("checksum") != fingerprints.hash_values(header):
                raise ValueError("its checksum does not match")
            del header["columns"]
            records = [ManifestRecord(*values) for values in header.pop("records")]
            return cls(directory, header, records)
