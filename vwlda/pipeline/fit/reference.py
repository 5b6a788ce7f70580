"""The training reference that `fit` stores in a model file: an embedding cache and an outlier detector.

`similar`, `group` and `check` use it to compare new images with the training images.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from vwlda.analysis import outliers
from vwlda.analysis.duplicates import find_first_occurrences
from vwlda.analysis.outliers import OutlierDetector
from vwlda.analysis.quality_features import compute_thumbnail_features, find_gross_outliers
from vwlda.analysis.reference import MAX_CACHED_EMBEDDINGS, EmbeddingCache, TrainingReference
from vwlda.core.batch import WordBatch, parse_pixel_hashes
from vwlda.core.corpus import Corpus
from vwlda.io.loaders.chunks import MemoryChunk
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.pipeline.embedding import compute_batch_embeddings, fit_embedding_pca, sample_evenly

# A sample with more tokens is not held in memory, but is read again for each pass.
_MAX_IN_MEMORY_SAMPLE_TOKENS = 1 << 23
_MIN_DEDUPLICATED_ROWS = 50  # see `sample_reference_dataset`


def fit_reference(dataset: WordDataset) -> TrainingReference:
    """Fit the training reference to the selected rows of the word table `dataset`."""
    rows = dataset.load_image_table()
    sample = sample_reference_dataset(dataset)
    cache = EmbeddingCache.create_empty(fit_embedding_pca(sample))
    is_cached = sample_evenly(dataset.is_selected & rows.pixel_hashes.astype(bool), MAX_CACHED_EMBEDDINGS)
    if is_cached.any():
        batches = dataset.with_row_mask(is_cached).map_batches(
            compute_batch_embeddings, cache, progress_label="Embedding", columns=cache.pca.required_columns
        )
        embeddings = np.concatenate([batch.embeddings for batch in batches])
        pixel_hashes, first_indices = np.unique(parse_pixel_hashes(rows.pixel_hashes[is_cached]), return_index=True)
        cache = EmbeddingCache(cache.pca, pixel_hashes, embeddings[first_indices])
    return TrainingReference(cache, fit_outlier_detector(sample))


def sample_reference_dataset(dataset: WordDataset) -> WordDataset:
    """Return an evenly spaced sample of the selected rows of `dataset`, held in memory if it is small enough.

    Near-duplicates would lower each other's anomaly scores, so only the one with the lowest pixel hash is eligible.
    If that leaves too few images, as with identical items on a production line, all distinct images are eligible.
    """
    rows, candidates = dataset.load_image_table(), np.flatnonzero(dataset.is_selected)
    hashes = parse_pixel_hashes(pixel_hash or "0" for pixel_hash in rows.pixel_hashes)
    candidates = candidates[np.argsort(hashes[candidates], kind="stable")]
    image_indices, group_ids = rows.image_indices[candidates], rows.duplicate_group_ids[candidates]
    is_first = image_indices == image_indices[find_first_occurrences(group_ids)]
    if is_first.sum() < min(_MIN_DEDUPLICATED_ROWS, len(candidates) / 3):
        is_first |= find_first_occurrences(hashes[candidates]) == np.arange(len(candidates))
    is_eligible = np.isin(np.arange(len(rows)), candidates[is_first])
    sample = dataset.with_row_mask(sample_evenly(is_eligible, outliers.OUTLIER_SAMPLE_SIZE))
    batches, n_tokens = [], 0
    for batch in sample.map_batches(lambda batch: batch, progress_label="Sampling images", is_local=True):
        batches.append(batch)
        n_tokens += len(batch.tokens.words)
        if n_tokens > _MAX_IN_MEMORY_SAMPLE_TOKENS:
            return sample
    chunks, chunk_sizes = list(map(MemoryChunk, batches)), list(map(len, batches))
    return replace(dataset, chunks=chunks, chunk_sizes=chunk_sizes, image_table_loader=None, row_mask=None)


def fit_outlier_detector(sample: WordDataset) -> OutlierDetector:
    """Fit an outlier detector to `sample`, a result of `sample_reference_dataset`."""
    word_offsets = sample.codebook.codebook.word_offsets if sample.codebook else [0, sample.n_words]
    word_to_descriptor = np.repeat(np.arange(len(word_offsets) - 1, dtype=np.int32), np.diff(word_offsets))
    sample = _exclude_gross_outliers(sample)

    def map_sample(function: Callable[[Corpus, np.ndarray], Any]) -> Iterator[Any]:
        return sample.map_batches(
            lambda batch: function(batch.corpus, get_batch_image_keys(batch)),
            progress_label="Fitting the outlier detector",
            is_local=True,
        )

    return OutlierDetector.fit(map_sample, word_to_descriptor)


def _exclude_gross_outliers(sample: WordDataset) -> WordDataset:
    """Deselect the failed images of `sample`, so that they do not make each other normal. A whole class is kept."""
    if "thumbnails" not in sample.columns:
        return sample

    def describe_batch(batch: WordBatch) -> tuple[np.ndarray, ...]:
        assert batch.tokens.thumbnails is not None
        return compute_thumbnail_features(batch.tokens.thumbnails), batch.rows.labels, batch.rows.ids

    batches = sample.map_batches(
        describe_batch, progress_label="Screening images", columns=frozenset({"thumbnails"}), is_local=True
    )
    features, labels, image_ids = map(np.concatenate, zip(*batches, strict=True))
    is_outlier = find_gross_outliers(features)
    for label in set(labels[is_outlier]) - {None}:
        if is_outlier[labels == label].mean() > 0.5:
            is_outlier[labels == label] = False
    # The windows of one large raster can outnumber whole images that are the majority.
    if len(set(image_ids[~is_outlier])) < len(set(image_ids)) / 2:
        return sample
    row_mask = sample.is_selected.copy()
    row_mask[row_mask] = ~is_outlier
    return sample.with_row_mask(row_mask)


def get_batch_image_keys(batch: WordBatch) -> np.ndarray:
    """Return a uint64 key per row: the pixel hash if every row has one, or else the first of `batch.index_keys`."""
    return parse_pixel_hashes(batch.rows.pixel_hashes) if all(batch.rows.pixel_hashes) else batch.index_keys[:, 0]
