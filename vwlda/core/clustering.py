"""k-means on floating-point vectors, and agglomerative clustering with a caller-defined cost.

`encoding/kmeans.py` has the k-means of the codebook, which works on uint8 descriptors in integer arithmetic.
"""

from collections.abc import Callable, Iterator

import numpy as np

from vwlda.core.linalg import augment_for_distance, normalize_rows, sum_by_group

_KMEANS_INIT_SAMPLE_SIZE = 3000


def find_nearest_centroids(points: np.ndarray, centroids: np.ndarray, is_spherical: bool = True) -> np.ndarray:
    """Return each point's centroid index: by dot product if `is_spherical`, otherwise by Euclidean distance."""
    if not is_spherical:
        points, centroids = augment_for_distance(points), augment_for_distance(centroids, is_right_operand=True)
    return (points @ centroids.T).argmax(axis=-1)


def initialize_kmeans_plusplus(
    points: np.ndarray,
    n_clusters: int,
    rng: np.random.Generator,
    *,
    n_trials: int = 4,
    weights: np.ndarray | None = None,
    gram: np.ndarray | None = None,
) -> np.ndarray:
    """Return (n_clusters, n_features) initial centroids by greedy k-means++ (Arthur and Vassilvitskii, 2007).

    Each centroid is the best of `n_trials` points drawn in proportion to weight times squared distance. Centroids
    repeat if there are too few distinct points. Without `weights`, only a prefix of `points` is used, so they must be
    in random order. `gram` is `points @ points.T`, which saves time for long vectors.
    """
    if weights is None:
        points = points[: max(_KMEANS_INIT_SAMPLE_SIZE, 2 * n_clusters)]
        weights = np.ones(len(points), np.float32)
    squared_norms, squared_distances = np.vecdot(points, points), np.full(len(points), 1e6, np.float32)
    selected = []
    for _ in range(n_clusters):
        probabilities = weights * np.maximum(squared_distances, 1e-9, dtype=np.float64)
        candidates = rng.choice(len(points), n_trials, p=probabilities / probabilities.sum())
        products = points[candidates] @ points.T if gram is None else gram[candidates, : len(points)]
        trial_distances = np.minimum(squared_distances, squared_norms[candidates, None] + squared_norms - 2 * products)
        best = (trial_distances * weights).sum(axis=1).argmin()
        selected.append(candidates[best])
        squared_distances = trial_distances[best]
    return points[selected]


def run_kmeans(
    points: np.ndarray,
    centroids: np.ndarray,
    max_iterations: int,
    *,
    is_spherical: bool = True,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Refine (n_clusters, n_features) `centroids` by Lloyd's algorithm. An empty cluster keeps its centroid.

    Spherical k-means (Dhillon and Modha, 2001) takes unit vectors, and normalizes the centroids.
    """
    weighted_points = points if weights is None else points * weights[:, None]
    for _ in range(max_iterations):
        labels = find_nearest_centroids(points, centroids, is_spherical)
        sums = sum_by_group(labels, weighted_points, len(centroids))
        sizes = np.bincount(labels, weights, len(centroids))[:, None]
        means = normalize_rows(sums) if is_spherical else sums / np.maximum(sizes, 1e-30)
        previous, centroids = centroids, np.where(sums.any(axis=1, keepdims=True), means, centroids)
        if np.array_equal(previous, centroids):
            break
    return centroids


def iter_agglomerative_merges(
    costs: np.ndarray, merge_pair: Callable[[int, int, np.ndarray], np.ndarray], n_clusters: int = 1
) -> Iterator[tuple[int, int]]:
    """Merge the cheapest pair of clusters until `n_clusters` remain, and yield each `(kept, removed)` pair.

    `costs` is the symmetric float (n, n) matrix of initial merge costs, and is overwritten. `merge_pair(kept, removed,
    others)` updates the caller's statistics, and returns the cost of merging the result with each cluster in `others`.
    Caching each row's minimum makes the usual running time O(n^2) (Muellner, 2011, the generic algorithm).
    """
    indices, is_active = np.arange(len(costs)), np.ones(len(costs), bool)
    np.fill_diagonal(costs, np.inf)
    nearest = costs.argmin(axis=1)
    for _ in range(len(costs) - n_clusters):
        first = costs[indices, nearest].argmin()
        kept, removed = sorted((int(first), int(nearest[first])))
        is_active[removed] = False
        costs[removed] = costs[:, removed] = np.inf
        others = np.flatnonzero(is_active & (indices != kept))
        costs[kept, others] = costs[others, kept] = merge_pair(kept, removed, others)
        is_stale = (nearest == kept) | (nearest == removed) | (costs[:, kept] < costs[indices, nearest])
        stale = np.flatnonzero(is_active & is_stale | (indices == kept))
        nearest[stale] = costs[stale].argmin(axis=1)
        yield kept, removed
