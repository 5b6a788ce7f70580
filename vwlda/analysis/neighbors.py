"""Nearest-neighbor search by inner product, which for unit vectors is the cosine. The whole package uses it.

Up to MAX_EXACT_SEARCH_ROWS vectors are searched exhaustively. Larger sets are searched approximately with an inverted
file (IVF): k-means partitions the vectors into lists, and a query is compared only with the members of the few nearest
lists. The number of such comparisons per query does not grow with the number of vectors.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from vwlda.core.clustering import find_nearest_centroids, run_kmeans
from vwlda.core.parallel import SERIAL_EXECUTOR, Executor, split_range

MAX_EXACT_SEARCH_ROWS = 6000
_MAX_EXACT_SEARCH_QUERIES = 1024  # Up to this many queries, exhaustive search is faster than building the index.
_IVF_LIST_SIZE = 300  # the mean number of vectors per list
_IVF_N_PROBE = 8  # lists searched per query
_MAX_SCORES_PER_BLOCK = 1 << 20
_QUERY_BATCH_SIZE = 4096
_MIN_TOP_K_GROUP_SIZE = 8  # see `_select_unsorted_top_k`


class Neighbors(NamedTuple):
    """Search results, each array (n_queries, k), with the best match first."""

    indices: np.ndarray  # int32
    scores: np.ndarray  # float32


def select_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of the `k` highest `scores` on the last axis, best first. Ties go to the lower index."""
    return np.argsort(-scores, kind="stable")[..., :k]


def find_nearest_neighbors(
    queries: np.ndarray, vectors: np.ndarray, k: int, executor: Executor = SERIAL_EXECUTOR, n_probes: int = _IVF_N_PROBE
) -> Neighbors:
    """Return, for each of `queries`, the `k` `vectors` with the highest inner product, or all if there are fewer.

    `n_probes` is the number of lists per query in an approximate search.
    """
    k = min(k, len(vectors))
    if not (k and len(queries)):
        return Neighbors(np.empty((len(queries), k), np.int32), np.empty((len(queries), k), np.float32))
    if len(vectors) <= MAX_EXACT_SEARCH_ROWS or len(queries) <= _MAX_EXACT_SEARCH_QUERIES or k > _IVF_LIST_SIZE:
        indices, scores = _search_exhaustively(queries, vectors, k, executor)
    else:
        search = partial(_IVFIndex(vectors).search_lists, k=k, n_probes=n_probes)
        indices, scores = _search_batches(search, queries, _QUERY_BATCH_SIZE, executor)
    order = np.lexsort((indices, -scores))
    return Neighbors(np.take_along_axis(indices, order, 1), np.take_along_axis(scores, order, 1))


def build_knn_graph(vectors: np.ndarray, k: int, executor: Executor = SERIAL_EXECUTOR) -> Neighbors:
    """Return the `k` nearest neighbors of each of `vectors` among the others."""
    neighbors = find_nearest_neighbors(vectors, vectors, k + 1, executor)
    is_self = neighbors.indices == np.arange(len(vectors))[:, None]
    return exclude_neighbors(neighbors, is_self, neighbors.indices.shape[1] - 1)


def exclude_neighbors(neighbors: Neighbors, is_excluded: np.ndarray, k: int) -> Neighbors:
    """Move the entries marked in `is_excluded` to the end of their rows, and return the first `k` of each row."""
    order = np.argsort(is_excluded, kind="stable")[:, :k]
    return Neighbors(*(np.take_along_axis(array, order, 1) for array in neighbors))


def assign_to_centroids(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the index of the centroid with the highest inner product with each of `vectors`, in bounded memory."""
    batches = split_range(len(vectors), _QUERY_BATCH_SIZE)
    return np.concatenate([find_nearest_centroids(vectors[batch], centroids) for batch in batches])


def _search_batches(
    search: Callable[[np.ndarray], Neighbors], queries: np.ndarray, batch_size: int, executor: Executor
) -> Neighbors:
    """Apply `search` to batches of `queries` in parallel, and concatenate the results."""
    batches = (queries[batch] for batch in split_range(len(queries), batch_size))
    return Neighbors(*map(np.concatenate, zip(*executor.local_executor.map_tasks(search, batches), strict=True)))


def _search_exhaustively(
    queries: np.ndarray, vectors: np.ndarray, k: int, executor: Executor = SERIAL_EXECUTOR
) -> Neighbors:
    """Return the exact neighbors, unsorted."""
    k = min(k, len(vectors))
    batch_size = max(32, _MAX_SCORES_PER_BLOCK // len(vectors))
    return _search_batches(lambda batch: _select_unsorted_top_k(batch @ vectors.T, k), queries, batch_size, executor)


def _select_unsorted_top_k(scores: np.ndarray, k: int) -> Neighbors:
    """Return the `k` highest entries in each row of `scores`, unsorted.

    A long row is split into interleaved groups. Its top `k` entries must lie in the `k` groups with the highest maxima
    or in the remainder, so only those entries are partitioned.
    """
    n_queries, n_scores = scores.shape
    group_size = int((n_scores / k) ** 0.5)
    if group_size < _MIN_TOP_K_GROUP_SIZE:
        indices = np.argpartition(scores, -k)[:, -k:]
        return Neighbors(indices.astype(np.int32), np.take_along_axis(scores, indices, 1))
    n_groups, n_remaining = divmod(n_scores, group_size)
    group_maxima = scores[:, : group_size * n_groups].reshape(n_queries, group_size, n_groups).max(axis=1)
    members = np.argpartition(group_maxima, -k)[:, -k:, None] + n_groups * np.arange(group_size)
    remainder = np.broadcast_to(np.arange(group_size * n_groups, n_scores), (n_queries, n_remaining))
    indices = np.hstack([members.reshape(n_queries, -1), remainder])
    scores = scores.take(indices + n_scores * np.arange(n_queries)[:, None])
    best = np.argpartition(scores, -k)[:, -k:]
    return Neighbors(np.take_along_axis(indices, best, 1).astype(np.int32), np.take_along_axis(scores, best, 1))


class _IVFIndex:
    """An inverted file over `vectors`, whose coarse quantizer is spherical k-means on a sample."""

    def __init__(self, vectors: np.ndarray) -> None:
        n_lists = len(vectors) // _IVF_LIST_SIZE
        sample = vectors[np.random.default_rng(0).permutation(len(vectors))[: 48 * n_lists]]
        centroids = run_kmeans(sample, sample[:n_lists], max_iterations=5)
        labels = assign_to_centroids(vectors, centroids)
        nonempty_lists, sizes = np.unique(labels, return_counts=True)
        self._vectors = vectors
        self._centroids = centroids[nonempty_lists]
        self._inverted_lists = np.split(np.argsort(labels, kind="stable").astype(np.int32), np.cumsum(sizes)[:-1])

    def search_lists(self, queries: np.ndarray, k: int, n_probes: int) -> Neighbors:
        """Return approximate neighbors, unsorted. A query with under `k` vectors in its lists is searched exactly."""
        probes = _select_unsorted_top_k(queries @ self._centroids.T, min(n_probes, len(self._centroids))).indices
        indices = np.zeros((*probes.shape, k), np.int32)
        scores = np.full(indices.shape, -np.inf, np.float32)
        for list_index in np.unique(probes):
            members = self._inverted_lists[list_index]
            query_indices, probe_indices = np.nonzero(probes == list_index)
            list_indices, list_scores = _search_exhaustively(queries[query_indices], self._vectors[members], k)
            indices[query_indices, probe_indices, : list_scores.shape[1]] = members[list_indices]
            scores[query_indices, probe_indices, : list_scores.shape[1]] = list_scores
        best, scores = _select_unsorted_top_k(scores.reshape(len(queries), -1), k)
        indices = np.take_along_axis(indices.reshape(len(queries), -1), best, 1)
        if (is_short := np.isinf(scores).any(axis=1)).any():
            indices[is_short], scores[is_short] = _search_exhaustively(queries[is_short], self._vectors, k)
        return Neighbors(indices, scores)
