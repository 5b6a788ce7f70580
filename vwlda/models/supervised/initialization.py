"""Initialization of EM for the supervised models, from spatial clusters of each class's tokens.

From random values, EM uses its parts (topics) for what all classes have in common, and converges to poor local optima.
Instead, k-means divides the grid cells of each class into spatial clusters, and each part starts with the words of one
cluster. The model therefore discriminates between the classes from the first step.

Models with positions make more clusters than they need, refine them by EM, and merge them agglomeratively. A cluster of
n tokens whose words, classes or positions have entropy H has the code length n H, so each merge takes the pair (a, b)
that minimizes

    (n_a + n_b) H(a and b) - n_a H(a) - n_b H(b).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vwlda.core import clustering
from vwlda.models.math.gaussian import Gaussians
from vwlda.models.supervised.count_table import ClassCountTable
from vwlda.models.supervised.grid import PositionGrid

# The fraction of the initial weight of a class that is spread over all clusters, including those of other classes.
INIT_WEIGHT_SMOOTHING = 0.1
# The covariances of the clusters are multiplied by this factor, so that neighboring clusters overlap.
CLUSTER_VARIANCE_SCALE = 2.0
KMEANS_ITERATIONS = 10
# The weight of the positions in the merge cost, relative to words or classes, in each restart. None suits all data.
POSITION_COST_WEIGHTS = (0.3, 2.0, 0.03, 1.0, 0.1, 0.01)


class SpatialClusters(NamedTuple):
    """Initial parameters, with one part for each spatial cluster."""

    cluster_given_class: np.ndarray  # (n_class_rows, n_clusters), rows sum to 1
    word_counts: np.ndarray  # (n_clusters, K)
    gaussians: Gaussians  # (n_clusters,)


def _cluster_cells(weights: np.ndarray, centers: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Run weighted k-means on the cell `centers`, and return the (n_cells, n_clusters) division of `weights`."""
    centroids = clustering.initialize_kmeans_plusplus(centers, n_clusters, rng, n_trials=1, weights=weights)
    centroids = clustering.run_kmeans(centers, centroids, KMEANS_ITERATIONS, is_spherical=False, weights=weights)
    labels = clustering.find_nearest_centroids(centers, centroids, is_spherical=False)
    # Identical centroids each get all of their cells, and no cluster is exactly empty.
    return weights[:, None] * ((centroids[labels, None] == centroids).all(axis=2) + 1e-9)


def initialize_spatial_clusters(
    table: ClassCountTable, n_clusters: int, seed: int, restart_index: int
) -> SpatialClusters:
    """Allocate `n_clusters` evenly to the classes that have tokens, and cluster the cells of each class."""
    rng = np.random.default_rng([seed, restart_index])
    grid, cell_counts = table.grid, table.cell_token_counts
    cluster_classes = np.sort(np.resize(rng.permutation(np.flatnonzero(cell_counts.any(1))), n_clusters))
    labels = np.unique(cluster_classes)
    is_in_class = cluster_classes == np.arange(len(cell_counts))[:, None]
    weights = [_cluster_cells(cell_counts[label], grid.cell_centers, is_in_class[label].sum(), rng) for label in labels]
    means, covariances = Gaussians.from_moments(grid.compute_moments(np.hstack(weights)))
    gaussians = Gaussians(means, CLUSTER_VARIANCE_SCALE * covariances).clip_eigenvalues(grid.min_variance)

    # Each cluster counts the words of its class under a Gaussian window with a peak of 1.
    windows = grid.compute_cell_probabilities(gaussians).T
    windows /= windows.max(1, keepdims=True)
    word_counts = np.vstack([windows[is_in_class[label]] @ table.counts[label].astype(np.float32) for label in labels])
    word_counts = word_counts * rng.uniform(0.5, 1.5, word_counts.shape)  # Noise separates identical clusters.
    class_weights = (1 - INIT_WEIGHT_SMOOTHING) * is_in_class / np.maximum(is_in_class.sum(1, keepdims=True), 1)
    class_weights += INIT_WEIGHT_SMOOTHING / n_clusters
    return SpatialClusters(class_weights / class_weights.sum(1, keepdims=True), word_counts, gaussians)


def compute_entropy_cost(counts: np.ndarray) -> np.ndarray:
    """Return the code length n H, in nats, of each row of `counts`."""
    return -(counts * np.log(counts / (counts.sum(1, keepdims=True) + 1e-300) + 1e-300)).sum(1)


def merge_spatial_clusters(
    moments: np.ndarray, counts: np.ndarray, n_clusters: int, grid: PositionGrid, restart_index: int
) -> np.ndarray:
    """Apply `merge_clusters`, with the entropy of `counts` plus the weighted entropy of the Gaussians of `moments`."""

    def compute_cost(statistics: np.ndarray) -> np.ndarray:
        gaussians = Gaussians.from_moments(statistics[:, :6]).add_variance(grid.quantization_variance)
        log_determinants = np.log(np.linalg.det(gaussians.covariances))
        position_cost = POSITION_COST_WEIGHTS[restart_index] * statistics[:, 0] * log_determinants / 2
        return compute_entropy_cost(statistics[:, 6:]) + position_cost

    return merge_clusters(np.hstack([moments, counts]), compute_cost, n_clusters)


def merge_clusters(statistics: np.ndarray, compute_cost: Callable[..., np.ndarray], n_clusters: int) -> np.ndarray:
    """Merge the rows of the additive `statistics`, and return the (n_clusters, n_rows) membership matrix of 0s and 1s.

    `compute_cost` maps rows of statistics to their costs. Each merge takes the pair that adds least to the total cost.
    """
    membership = np.eye(len(statistics))
    if n_clusters == len(statistics):
        return membership
    sums, costs = statistics.copy(), compute_cost(statistics)

    def compute_merge_costs(row: int, other_rows: np.ndarray) -> np.ndarray:
        return compute_cost(sums[row] + sums[other_rows]) - costs[row] - costs[other_rows]

    def merge_pair(target: int, source: int, other_rows: np.ndarray) -> np.ndarray:
        sums[target] += sums[source]
        membership[target] += membership[source]
        costs[target] = compute_cost(sums[[target]])[0]
        return compute_merge_costs(target, other_rows)

    merge_costs = np.zeros(membership.shape)
    for row in range(1, len(sums)):
        merge_costs[row, :row] = merge_costs[:row, row] = compute_merge_costs(row, np.arange(row))
    removed_rows = [source for _, source in clustering.iter_agglomerative_merges(merge_costs, merge_pair, n_clusters)]
    return np.delete(membership, removed_rows, axis=0)
