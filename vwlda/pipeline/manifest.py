"""The last steps of `extract`: shard compaction, near-duplicate detection, splits and the records of the manifest."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vwlda import __version__
from vwlda.analysis.duplicates import find_near_duplicates
from vwlda.core.session import get_executor
from vwlda.core.sub_images import merge_sub_image_groups
from vwlda.errors import VwldaError
from vwlda.images.thumbnail import convert_thumbnail_to_gray, stitch_window_thumbnails
from vwlda.io.datasets.image_list import ImageEntry
from vwlda.io.datasets.splits import assign_holdout_splits
from vwlda.io.formats import fingerprints
from vwlda.io.formats.feature_store import FeatureStore, ManifestRecord
from vwlda.io.formats.fingerprints import SourceFileInfo
from vwlda.io.formats.shards import Shard
from vwlda.io.loaders.extractor import EMPTY_WINDOW_HASH, ImageRef

_MAX_OPEN_SHARDS = 16


class ShardLocation(NamedTuple):
    """The shard row that stores an image or a window, and the properties of its source file."""

    source_info: SourceFileInfo
    shard_name: str
    row_index: int


ShardLocations = dict[ImageRef, ShardLocation]


def compact_shards(directory: Path, locations: ShardLocations) -> ShardLocations:
    """Copy each shard that has rows outside `locations` without those rows, and return the updated locations.

    Such rows hold the pixels of deleted, edited or skipped images. The caller deletes the shards that become unused.
    """
    used_rows = defaultdict(set)
    for location in locations.values():
        used_rows[location.shard_name].add(location.row_index)
    moved_rows: dict[tuple[str, int], tuple[str, int]] = {}
    for name, rows in used_rows.items():
        if len(rows) < len(shard := Shard(directory / name)):
            new_name = shard.copy_rows(sorted(rows), directory)
            moved_rows |= {(name, row): (new_name, new_row) for new_row, row in enumerate(sorted(rows))}
    return {
        ref: ShardLocation(info, *moved_rows.get((name, row), (name, row)))
        for ref, (info, name, row) in locations.items()
    }


def build_manifest_records(
    directory: Path, entries: Sequence[ImageEntry], locations: ShardLocations, test_fraction: float | None, seed: int
) -> list[ManifestRecord]:
    """Return a record for each image or non-empty window, with its split and its near-duplicate key.

    `locations` must be in the order of `entries`, with at least one item per entry.
    """
    images = []  # The refs of each image.
    for _, ref_group in groupby(locations, lambda ref: ref.id):
        refs = list(ref_group)
        # Windows of only nodata or slide background are dropped, but every image keeps at least one row.
        images.append([ref for ref in refs if locations[ref].source_info.pixel_hash != EMPTY_WINDOW_HASH] or refs[:1])
    keys = _load_duplicate_keys(directory, images, locations) or _compute_duplicate_keys(directory, images, locations)
    labels, declared_splits = [entry.label for entry in entries], [entry.split for entry in entries]
    groups = merge_sub_image_groups(keys, [entry.id for entry in entries], labels)
    splits = assign_holdout_splits(labels, declared_splits, groups, test_fraction, seed)
    records = []
    for entry, split, key, refs in zip(entries, splits, keys, images, strict=True):
        for ref in refs:
            info, shard_name, row = locations[ref]
            fields = entry.id, entry.label, split, info.pixel_hash, info.width, info.height, info.file_hash
            records.append(ManifestRecord(*fields, shard_name, row, key, *ref.window_geometry))
    return records


def _load_duplicate_keys(directory: Path, images: list[list[ImageRef]], locations: ShardLocations) -> list[str] | None:
    """Return the keys in the existing manifest, if this version wrote it for exactly the same shard rows."""
    try:
        store = FeatureStore.from_directory(directory)
    except VwldaError:
        return None
    rows = [(ref.id, locations[ref].shard_name, locations[ref].row_index) for refs in images for ref in refs]
    stored_rows = [(record.id, record.shard_name, record.shard_row) for record in store.records]
    if store.header["vwlda"] != __version__ or rows != stored_rows:
        return None
    return list({record.id: str(record.duplicate_of) for record in store.records}.values())


def _compute_duplicate_keys(directory: Path, images: list[list[ImageRef]], locations: ShardLocations) -> list[str]:
    """Return for each image the smallest pixel hash among itself and its near-duplicates."""
    open_shard = lru_cache(_MAX_OPEN_SHARDS)(lambda name: Shard(directory / name))

    def read_thumbnail(ref: ImageRef) -> np.ndarray:
        return open_shard(locations[ref].shard_name).read_thumbnails([locations[ref].row_index])[0]

    def build_thumbnail(refs: list[ImageRef]) -> np.ndarray:
        if not refs[0].window:
            return read_thumbnail(refs[0])
        by_window = {ref.window: convert_thumbnail_to_gray(read_thumbnail(ref)) for ref in refs}
        return stitch_window_thumbnails(by_window, refs[0].image_size)

    def hash_pixels(refs: list[ImageRef]) -> str:
        pixel_hashes = [locations[ref].source_info.pixel_hash for ref in refs]
        return fingerprints.hash_values(pixel_hashes)[:16] if refs[0].window else pixel_hashes[0]

    set_ids = find_near_duplicates(map(build_thumbnail, images), get_executor()).tolist()
    # In descending order, the smallest hash of each set is inserted last.
    min_hashes = dict(sorted(zip(set_ids, map(hash_pixels, images), strict=True), reverse=True))
    return [min_hashes[set_id] for set_id in set_ids]
