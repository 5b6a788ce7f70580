"""Whole-image embeddings of a data set, which `similar`, `group` and `check` compare.

A model file stores a PCA projection and the embeddings of its training images. If the projection is unsuitable for
an input, a new one is fitted to the input.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from vwlda.analysis import embedding
from vwlda.analysis.collection import EmbeddedBatch, EmbeddedCollection, merge_embedded_batches
from vwlda.analysis.embedding import EmbeddingPCA, get_embedding_columns
from vwlda.analysis.inference import fill_missing_splits
from vwlda.analysis.reference import EmbeddingCache
from vwlda.core.batch import WordBatch, parse_pixel_hashes
from vwlda.core.session import get_executor
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.loaders.word_dataset import WordDataset


def compute_collection_embeddings(
    model_file: ModelFile, dataset: WordDataset, cache: EmbeddingCache
) -> EmbeddedCollection:
    """Return one embedding per image of `dataset`. No words are read if `cache` holds every embedding."""
    rows = dataset.load_image_table() if dataset.image_table_loader else None
    if rows is not None and all(rows.pixel_hashes) and not rows.is_window.any():
        is_cached, embeddings = cache.get_cached_embeddings(parse_pixel_hashes(rows.pixel_hashes))
        if is_cached.all():
            return EmbeddedCollection(fill_missing_splits(rows, is_cached), embeddings)
    batches = dataset.map_batches(
        compute_batch_embeddings, cache, model_file, progress_label="Embedding", columns=cache.pca.required_columns
    )
    return merge_embedded_batches(list(batches))


def compute_batch_embeddings(
    batch: WordBatch, cache: EmbeddingCache, model_file: ModelFile | None = None
) -> EmbeddedBatch:
    """Return one embedding per row of `batch`. With `model_file`, also assign a split to the rows that have none."""
    rows, token_counts, pca = batch.rows, batch.tokens.token_counts, cache.pca
    pixel_hashes = parse_pixel_hashes(pixel_hash or "0" for pixel_hash in rows.pixel_hashes)
    is_cached, embeddings = cache.get_cached_embeddings(pixel_hashes)
    if (is_missing := ~is_cached & (token_counts > 0)).any():
        pca_inputs = _compute_pca_inputs(batch, pca.feature_name, "thumbnails" in pca.required_columns, is_missing)
        embeddings[is_missing] = pca.compute_embeddings(*pca_inputs)
    if model_file and not all(rows.splits):
        rows = fill_missing_splits(rows, model_file.is_in_training_set(batch))
    return EmbeddedBatch(rows, token_counts, embeddings)


@contextmanager
def open_embedding_cache(
    model_file: ModelFile, dataset: WordDataset, *query_sets: WordDataset
) -> Iterator[tuple[WordDataset, EmbeddingCache]]:
    """Yield the data set to read in place of `dataset`, and the model's embedding cache if it is suitable.

    Otherwise the cache is empty, and its PCA is fitted to `dataset` with only the columns that `query_sets` have too.
    That takes an extra pass, so images are first written to a temporary word table, to avoid decoding them twice.
    """
    with ExitStack() as stack:
        if not (dataset.image_table_loader or _get_stored_cache(model_file, dataset, *query_sets)):
            from vwlda.pipeline.words import open_as_word_table

            dataset = stack.enter_context(open_as_word_table(dataset))
        if not (cache := _get_stored_cache(model_file, dataset, *query_sets)):
            common_columns = dataset.columns.intersection(*(queries.columns for queries in query_sets))
            cache = EmbeddingCache.create_empty(fit_embedding_pca(replace(dataset, columns=common_columns)))
        yield dataset, cache


def _get_stored_cache(model_file: ModelFile, dataset: WordDataset, *query_sets: WordDataset) -> EmbeddingCache | None:
    """Return the model's embedding cache, or None if there is none or it is unsuitable.

    It is unsuitable if its PCA needs a column that a data set lacks, or was fitted to less than a quarter of the
    sample that `dataset` would provide.
    """
    if not model_file.reference:
        return None
    cache = model_file.reference.embedding_cache
    has_columns = all(cache.pca.required_columns <= other.columns for other in (dataset, *query_sets))
    sample_size = min(sum(dataset.chunk_sizes), embedding.EMBEDDING_PCA_SAMPLE_SIZE)
    return cache if has_columns and 4 * cache.pca.n_samples >= sample_size else None


def fit_embedding_pca(dataset: WordDataset) -> EmbeddingPCA:
    """Fit the embedding PCA to a sample of the selected rows of `dataset`, using the best features that it has."""
    feature_names = embedding.EMBEDDING_FEATURE_COLUMNS
    feature_name = next(name for name in feature_names if get_embedding_columns(name) <= dataset.columns)
    is_rotation_invariant = bool(dataset.codebook and not dataset.codebook.codebook.is_upright)
    needs_orientation = is_rotation_invariant and "thumbnails" in dataset.columns
    columns = get_embedding_columns(feature_name, needs_orientation)
    sample = dataset.with_row_mask(sample_evenly(dataset.is_selected, embedding.EMBEDDING_PCA_SAMPLE_SIZE))
    compute_inputs = partial(_compute_pca_inputs, feature_name=feature_name, needs_orientation=needs_orientation)
    batch_inputs = sample.map_batches(compute_inputs, progress_label="Fitting PCA", columns=columns, is_local=True)
    features, orientations = map(np.concatenate, zip(*batch_inputs, strict=True))
    return EmbeddingPCA.fit(feature_name, features, orientations, get_executor().local_executor)


def _compute_pca_inputs(
    batch: WordBatch, feature_name: str, needs_orientation: bool, row_mask: np.ndarray | bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and the edge orientations, shape (n, 3), of the n rows in `row_mask` that have words."""
    corpus = batch.corpus if feature_name == "bands" else batch.tokens
    row_mask = row_mask & (corpus.token_counts > 0)
    orientations = np.zeros((len(corpus), 3))
    if needs_orientation and corpus.thumbnails is not None:
        orientations = embedding.compute_edge_orientations(corpus.thumbnails)
    features = embedding.compute_embedding_features(feature_name, corpus, batch.fisher_vectors)
    return features[row_mask], orientations[row_mask]


def sample_evenly(row_mask: np.ndarray, max_count: int) -> np.ndarray:
    """Return a mask of up to `max_count` evenly spaced rows of `row_mask`, which spreads them over the directories."""
    candidates, sample_mask = np.flatnonzero(row_mask), np.zeros(len(row_mask), bool)
    positions = np.linspace(0, len(candidates) - 1, min(max_count, len(candidates))).round().astype(int)
    sample_mask[candidates[positions]] = True
    return sample_mask
