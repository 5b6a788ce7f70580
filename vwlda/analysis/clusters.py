"""Clustering of whole images by spherical k-means on their diffused embeddings (see `similarity`).

Unless the number of clusters is specified, a series of candidates is scored by the silhouette (Rousseeuw, 1987): the
mean over images of (b - a) / max(a, b), where a is an image's mean distance to the rest of its cluster, and b is its
mean distance to the nearest other cluster. The smallest candidate that scores close to the best is selected.
"""

from typing import NamedTuple

import numpy as np

from vwlda.analysis.neighbors import assign_to_centroids
from vwlda.analysis.similarity import DiffusedSimilarity
from vwlda.core.clustering import initialize_kmeans_plusplus, run_kmeans
from vwlda.core.linalg import normalize_rows, sum_by_group
from vwlda.core.parallel import SERIAL_EXECUTOR, Executor

_CANDIDATE_CLUSTER_COUNTS = (*range(2, 13), 14, 16, 18, 21, 24, 28, 32, 40)
_SILHOUETTE_TOLERANCE = 0.01
# Diffusion pulls any few neighbors together, so small clusters have high silhouettes by chance. The score therefore
# loses this value divided by the mean cluster size.
_CLUSTER_COUNT_PENALTY = 2
_MIN_IMAGES_PER_CLUSTER = 6  # on average, for a candidate count
_SILHOUETTE_SAMPLE_SIZE = 1200
_KMEANS_SAMPLE_SIZE = 6000
_MAX_KMEANS_RESTARTS = 32
_MAX_TOTAL_SEEDS = 1024  # the bound on restarts times clusters
_KMEANS_ITERATIONS = 15


class ImageClusters(NamedTuple):
    """The cluster of each image, and its rank within that cluster."""

    cluster_ids: np.ndarray  # 0 for the largest cluster
    centrality_ranks: np.ndarray  # 1 for the image nearest to its cluster's centroid


def cluster_images(
    similarity: DiffusedSimilarity, n_clusters: int | None = None, seed: int = 0, executor: Executor = SERIAL_EXECUTOR
) -> ImageClusters:
    """Partition the images into `n_clusters` nonempty clusters, at most the number of distinct embeddings."""
    embeddings = similarity.diffused_embeddings
    shuffled = embeddings[np.random.default_rng(seed).permutation(len(embeddings))]
    if n_clusters:
        n_restarts = max(1, min(_MAX_KMEANS_RESTARTS, _MAX_TOTAL_SEEDS // n_clusters))
    else:
        n_restarts = _MAX_KMEANS_RESTARTS // 8
        n_clusters = _select_k_by_silhouette(shuffled[:_SILHOUETTE_SAMPLE_SIZE], seed, executor)
    sample = shuffled[: max(_KMEANS_SAMPLE_SIZE, 4 * n_clusters)]

    def run_restart(restart: int) -> tuple[np.ndarray, ...]:
        return _fit_and_assign(sample, embeddings, n_clusters, [seed, restart])

    restarts = list(executor.local_executor.map_tasks(run_restart, range(n_restarts)))
    best = int(np.argmax([cosines.sum() for _, cosines in restarts]))
    # The k-means objective prefers splitting a large cluster to separating two small ones. Such a split cuts many
    # edges of the neighbor graph, so a restart that cuts fewer than half as many is used instead.
    cut_sizes = np.array([(labels[similarity.knn_graph.indices] != labels[:, None]).sum() for labels, _ in restarts])
    labels, cosines = restarts[cut_sizes.argmin() if 2 * cut_sizes.min() < cut_sizes[best] else best]
    # An empty cluster takes the worst-fitting point that is not alone in its cluster.
    for empty_cluster in np.setdiff1d(np.arange(n_clusters), labels):
        labels[np.where(np.bincount(labels)[labels] > 1, cosines, np.inf).argmin()] = empty_cluster
    labels = labels[similarity.image_to_row]
    cluster_ids = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]
    return ImageClusters(cluster_ids, _rank_by_centrality(cluster_ids, similarity.similarity_vectors))


def _select_k_by_silhouette(sample: np.ndarray, seed: int, executor: Executor) -> int:
    def score_candidate(n_clusters: int) -> float:
        labels, _ = _fit_and_assign(sample, sample, n_clusters, [seed])
        return compute_silhouette_score(sample, labels) - _CLUSTER_COUNT_PENALTY * n_clusters / len(sample)

    if len(sample) <= 2:
        return 1
    candidates = [k for k in _CANDIDATE_CLUSTER_COUNTS if k == 2 or k * _MIN_IMAGES_PER_CLUSTER <= len(sample)]
    scores = np.array(list(executor.local_executor.map_tasks(score_candidate, candidates)))
    return candidates[np.argmax(scores >= scores.max() - _SILHOUETTE_TOLERANCE)]


def compute_silhouette_score(vectors: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean silhouette of unit `vectors` under cosine distance. A singleton cluster scores 0.

    The distance is linear in each vector, so a cluster's sum replaces its members, and no distance matrix is needed.
    """
    sizes = np.bincount(labels)
    assigned = np.arange(len(vectors)), labels
    distance_sums = sizes - vectors @ sum_by_group(labels, vectors, len(sizes)).T
    within = distance_sums[assigned] / np.maximum(sizes[labels] - 1, 1)
    # The maximum distance, 2, excludes the assigned cluster and empty ones from the minimum.
    mean_distances = np.where(sizes > 0, distance_sums / np.maximum(sizes, 1), 2)
    mean_distances[assigned] = 2
    between = mean_distances.min(axis=1)
    return float(np.mean((sizes[labels] > 1) * (between - within) / np.maximum(within, between).clip(1e-9)))


def _fit_and_assign(
    sample: np.ndarray, vectors: np.ndarray, n_clusters: int, seed: list[int]
) -> tuple[np.ndarray, ...]:
    """Run k-means on `sample`. Return the nearest centroid of each of `vectors`, and its cosine to that centroid."""
    centroids = initialize_kmeans_plusplus(sample, n_clusters, np.random.default_rng(seed))
    centroids = run_kmeans(sample, centroids, _KMEANS_ITERATIONS)
    labels = assign_to_centroids(vectors, centroids)
    return labels, np.vecdot(vectors, centroids[labels])


def _rank_by_centrality(labels: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Rank the members of each cluster from 1, by decreasing cosine to the cluster's mean."""
    sizes = np.bincount(labels)
    cosines = np.vecdot(vectors, normalize_rows(sum_by_group(labels, vectors, len(sizes)))[labels])
    global_ranks = np.argsort(np.lexsort((-cosines, labels)))
    return global_ranks - (np.cumsum(sizes) - sizes)[labels] + 1
