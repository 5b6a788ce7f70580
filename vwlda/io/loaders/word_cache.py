"""Incremental encoding: the words of unchanged images are copied from a previous word table of the same codebook."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vwlda.core.batch import ImageTable, WordBatch
from vwlda.io.formats.feature_store import build_image_table
from vwlda.io.formats.word_table import WordTable
from vwlda.io.loaders.chunks import BatchRequest, FeatureChunk, LoadedBatch
from vwlda.io.loaders.word_dataset import WordDataset


def reuse_cached_words(dataset: WordDataset, path: Path) -> WordDataset:
    """Return a copy of the feature-backed `dataset` that reads unchanged rows from the word table at `path`.

    Return `dataset` itself if that table has another codebook or lacks any of its columns.
    """
    table = WordTable.from_file(path.absolute())
    has_same_codebook = dataset.codebook and table.read_codebook_fingerprint() == dataset.codebook.fingerprint
    if not has_same_codebook or dataset.columns - table.optional_columns:
        return dataset
    locations = ((row_group, row) for row_group, size in enumerate(table.row_group_sizes) for row in range(size))
    location_by_key = dict(zip(_compute_cache_keys(table.read_image_table()), locations, strict=True))
    chunks = list(dataset.chunks)
    for index, chunk in enumerate(dataset.chunks):
        # Imported vectors are never cached, because they can change while the pixel hash does not.
        if isinstance(chunk, FeatureChunk) and not chunk.extractor.vectors_directory:
            keys = _compute_cache_keys(build_image_table(chunk.records))
            chunks[index] = _PartiallyCachedChunk(chunk, table, [location_by_key.get(key) for key in keys])
    return replace(dataset, chunks=chunks)


def _compute_cache_keys(table: ImageTable) -> list[tuple]:
    return list(zip(table.ids, table.pixel_hashes, table.widths, table.heights, table.lefts, table.tops, strict=True))


@dataclass(frozen=True)
class _PartiallyCachedChunk:
    """A chunk that reads cache hits from `table` and encodes the misses. Labels and splits come from `chunk`."""

    chunk: FeatureChunk
    table: WordTable
    cached_locations: list[tuple[int, int] | None]  # The row group and row of each record, or None for a miss.

    def load_batch(self, request: BatchRequest) -> LoadedBatch:
        rows_by_group: dict[int | None, dict[int, int]] = defaultdict(dict)
        for record_index, location in enumerate(self.cached_locations):
            row_group, row = location or (None, record_index)
            rows_by_group[row_group][record_index] = row
        batches = [self._load_rows(request, group, list(rows.values())) for group, rows in rows_by_group.items()]
        order = np.argsort([record_index for rows in rows_by_group.values() for record_index in rows])
        batch = WordBatch.from_chunks(batches).select_rows(order)
        return LoadedBatch(replace(batch, rows=build_image_table(self.chunk.records)), {})

    def _load_rows(self, request: BatchRequest, row_group: int | None, rows: list[int]) -> WordBatch:
        """Read `rows` of `row_group` or, if that is None, encode the records at those indices."""
        if row_group is None:
            return replace(self.chunk, records=[self.chunk.records[row] for row in rows]).load_batch(request).batch
        return self.table.read_batch(row_group, request.n_words, request.columns).select_rows(np.array(rows))
