"""Chunks, the units of parallel work of a `WordDataset`.

A chunk is a picklable reference to consecutive rows, and loads them as a `WordBatch`. There is one chunk class for each
source: memory, a word table, image files and a features directory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np

from vwlda.core.batch import ImageTable, WordBatch
from vwlda.core.corpus import to_object_array
from vwlda.core.parallel import split_range
from vwlda.encoding.codebook import Codebook
from vwlda.errors import VwldaError
from vwlda.features import ImageFeatures, build_descriptor_specs, compute_image_batch_size, extract_features
from vwlda.images.raster import Window
from vwlda.io.datasets.image_list import ImageEntry
from vwlda.io.formats.feature_store import FeatureStore, ManifestRecord, StorageMode, build_image_table
from vwlda.io.loaders.extractor import DecodedBatch, FeatureExtractor, ImageRef

if TYPE_CHECKING:
    from vwlda.io.formats.word_table import WordTable

# The optional columns that encoding an image produces. A word table can also have "parts".
ALL_COLUMNS = frozenset({"positions", "fisher_vectors", "quantization_errors", "thumbnails"})


class BatchRequest(NamedTuple):
    """The vocabulary to encode with, and the optional columns to load. A chunk may return more columns."""

    n_words: int
    codebook: Codebook | None
    columns: frozenset[str]


class LoadedBatch(NamedTuple):
    """The readable rows of a chunk, and the reason for each skipped image, by id."""

    batch: WordBatch
    skip_reasons: dict[str, str]


class Chunk(Protocol):
    """Consecutive rows of a data set, which one task loads."""

    def load_batch(self, request: BatchRequest) -> LoadedBatch: ...


def encode_batch(
    rows: ImageTable, features: list[ImageFeatures], codebook: Codebook | None, thumbnails: Sequence[np.ndarray] = ()
) -> WordBatch:
    """Encode the `features` of each row as visual words and a Fisher vector."""
    assert codebook is not None
    corpus, fisher_vectors = codebook.encode_images(features)
    corpus = replace(corpus, thumbnails=to_object_array(thumbnails) if thumbnails else None)
    return WordBatch.from_corpus(rows, corpus, fisher_vectors)


@dataclass(frozen=True)
class MemoryChunk:
    """A batch that is already in memory."""

    batch: WordBatch

    def load_batch(self, request: BatchRequest) -> LoadedBatch:
        return LoadedBatch(replace(self.batch, tokens=replace(self.batch.tokens, n_words=request.n_words)), {})


@dataclass(frozen=True)
class TableChunk:
    """One row group of a word table."""

    table: "WordTable"
    row_group: int

    def load_batch(self, request: BatchRequest) -> LoadedBatch:
        return LoadedBatch(self.table.read_batch(self.row_group, request.n_words, request.columns), {})


@dataclass(frozen=True)
class ImageChunk:
    """Images or windows that are decoded and encoded on every load."""

    extractor: FeatureExtractor
    image_refs: list[ImageRef]
    entries_by_id: dict[str, ImageEntry]

    def load_batch(self, request: BatchRequest) -> LoadedBatch:
        decoded = self.extractor.read_batch(self.image_refs)
        entries = [self.entries_by_id[image_ref.id] for image_ref in decoded.image_refs]
        image_table = decoded.to_image_table(
            labels=[entry.label for entry in entries],
            splits=[entry.split for entry in entries],
            canonical_hashes=[entry.canonical_hash for entry in entries],
        )
        batch = encode_batch(image_table, decoded.image_features, request.codebook, decoded.thumbnails)
        return LoadedBatch(batch, decoded.skip_reasons)


@dataclass(frozen=True)
class FeatureChunk:
    """Records of a features directory, which are encoded on every load."""

    extractor: FeatureExtractor
    directory: Path
    storage_mode: StorageMode
    records: list[ManifestRecord]

    @classmethod
    def split_records(cls, store: FeatureStore, records: list[ManifestRecord]) -> list[Self]:
        """Sort `records` into extraction order, so that a chunk spans few shards, and split them into chunks."""
        extractor = FeatureExtractor.from_store(store, store.settings)
        records = sorted(records, key=attrgetter("id", "top", "left"))
        blocks = split_range(len(records), 2 * compute_image_batch_size(extractor.settings))
        return [cls(extractor, store.directory.absolute(), store.storage_mode, records[block]) for block in blocks]

    def load_batch(self, request: BatchRequest) -> LoadedBatch:
        features, thumbnails = self.read_features("thumbnails" in request.columns)
        return LoadedBatch(encode_batch(build_image_table(self.records), features, request.codebook, thumbnails), {})

    def read_features(self, needs_thumbnails: bool = True) -> tuple[list[ImageFeatures], list[np.ndarray]]:
        """Return the features and thumbnails of the records, and recompute descriptors that were not stored.

        The list of thumbnails is empty unless `needs_thumbnails`, and for format 1, which has none.
        """
        settings = self.extractor.settings
        needs_thumbnails &= not settings.is_format_1
        if self.storage_mode == "nothing":
            decoded = self._decode_source_images()
            return decoded.image_features, decoded.thumbnails if needs_thumbnails else []
        from vwlda.io.formats.shards import Shard

        features, thumbnails = [], []
        for shard_name, group in groupby(self.records, attrgetter("shard_name")):
            shard, records = Shard(self.directory / shard_name), list(group)
            if self.storage_mode == "pictures":
                features += extract_features(shard.read_images(records), settings)
            else:
                features += shard.read_features(records, build_descriptor_specs(settings))
            thumbnails += shard.read_thumbnails(record.shard_row for record in records) if needs_thumbnails else []
        return features, thumbnails

    def _decode_source_images(self) -> DecodedBatch:
        """Extract the features from the image files again. Raise if a file has changed since `extract`."""
        image_refs = list(map(_make_image_ref, self.records))
        decoded = self.extractor.read_batch(image_refs)
        source_infos = dict(zip(decoded.image_refs, decoded.source_infos, strict=True))
        for image_ref, record in zip(image_refs, self.records, strict=True):
            info = source_infos.get(image_ref)
            # The file hash of a window is copied from the record, so only its pixel hash can reveal a change.
            has_changed_pixels = info and image_ref.window and info.pixel_hash != record.pixel_hash
            if not info or info.file_hash != record.file_hash or has_changed_pixels:
                raise VwldaError(
                    f"{self.extractor.root / record.id} has changed or moved, and its descriptors were not stored. "
                    "Run `vwlda extract` again."
                )
        return decoded


def _make_image_ref(record: ManifestRecord) -> ImageRef:
    window = Window(record.left, record.top, record.width, record.height) if record.image_width else None
    return ImageRef(record.id, None, window, (record.image_width, record.image_height), record.file_hash)
