"""The shared algorithms against brute force, SciPy and scikit-learn."""

import hashlib
from itertools import combinations

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

from vwlda.core.clustering import initialize_kmeans_plusplus, iter_agglomerative_merges, run_kmeans
from vwlda.core.hashing import find_sorted_keys, hash_words, rank_by_seeded_hash
from vwlda.core.linalg import sum_by_group
from vwlda.core.pca import compute_pca, compute_whitening_matrix


def make_centered_samples():
    samples = np.random.default_rng(0).standard_normal((200, 6)) * [9, 7, 5, 3, 2, 1]
    return samples - samples.mean(axis=0)


def test_pca_matches_scikit_learn():
    samples = make_centered_samples()
    axes, eigenvalues = compute_pca(samples.T @ samples, 4)
    expected = PCA(4, svd_solver="full").fit(samples)
    np.testing.assert_allclose(np.abs(expected.components_ @ axes), np.eye(4), atol=1e-9)
    np.testing.assert_allclose(eigenvalues, expected.singular_values_**2)


def test_whitening_equalizes_only_the_leading_axes():
    samples = make_centered_samples()
    eigenvalues = np.linalg.svd(samples, compute_uv=False) ** 2
    whitened = samples @ compute_whitening_matrix(samples, 5, 3, 0.5)
    expected = np.diag([1, 1, 1, *eigenvalues[3:5] / eigenvalues[2]])
    np.testing.assert_allclose(whitened.T @ whitened, expected, atol=1e-6)


def test_weighted_kmeans_matches_scikit_learn():
    rng = np.random.default_rng(1)
    points, weights = rng.random((300, 2)), rng.random(300)
    initial_centroids = initialize_kmeans_plusplus(points, 5, rng, weights=weights)
    centroids = run_kmeans(points, initial_centroids, 100, is_spherical=False, weights=weights)
    expected = KMeans(5, init=initial_centroids, tol=0).fit(points, sample_weight=weights).cluster_centers_
    np.testing.assert_allclose(centroids, expected, atol=1e-5)


@pytest.mark.parametrize("has_gram", [False, True])
def test_kmeans_plusplus_seeds_every_separated_cluster(has_gram):
    rng = np.random.default_rng(2)
    points = (np.eye(6)[rng.integers(6, size=200)] + 0.01 * rng.standard_normal((200, 6))).astype(np.float32)
    centroids = initialize_kmeans_plusplus(points, 6, rng, gram=points @ points.T if has_gram else None)
    assert sorted(centroids.argmax(axis=1)) == list(range(6))


def test_kmeans_plusplus_skips_points_of_zero_weight():
    points = np.arange(20.0)[:, None]
    centroids = initialize_kmeans_plusplus(points, 4, np.random.default_rng(0), weights=1.0 * (points[:, 0] < 4))
    assert sorted(centroids[:, 0]) == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(10))
def test_agglomerative_merges_match_exhaustive_search(seed):
    """Centroid linkage is not reducible: a merge can bring a cluster closer to others than either half was."""
    points = np.random.default_rng(seed).random((25, 4))
    clusters, expected = {index: [index] for index in range(25)}, []
    while len(clusters) > 3:
        means = {index: points[members].mean(axis=0) for index, members in clusters.items()}
        kept, removed = min(combinations(clusters, 2), key=lambda pair: np.linalg.norm(means[pair[0]] - means[pair[1]]))
        clusters[kept] += clusters.pop(removed)
        expected.append((kept, removed))
    sums, sizes = points.copy(), np.ones((25, 1))

    def merge_pair(kept, removed, others):
        sums[kept] += sums[removed]
        sizes[kept] += sizes[removed]
        return np.linalg.norm(sums[kept] / sizes[kept] - sums[others] / sizes[others], axis=1)

    costs = np.linalg.norm(points[:, None] - points, axis=2)
    assert list(iter_agglomerative_merges(costs, merge_pair, 3)) == expected


def test_uint8_group_sums_are_exact_beyond_float32_precision():
    rows = np.full((70_001, 2), 255, np.uint8)
    assert sum_by_group(np.ones(len(rows), int), rows, 2, dtype=np.uint32).tolist() == [[0, 0], [17_850_255] * 2]


def test_hash_ranking_ignores_the_other_keys_and_their_order():
    keys = [f"{index:016x}" for index in range(50)]
    expected = sorted(keys, key=lambda key: hashlib.blake2b(f"7:{key}".encode(), digest_size=16).digest())
    subset = keys[::-3]
    ranked = [subset[index] for index in rank_by_seeded_hash(subset, 7, "split")]
    assert ranked == [key for key in expected if key in subset]


def test_word_hashing_and_sorted_lookup():
    assert hash_words(np.array([0, 3, 4, 9]), 4).tolist() == [0, 3, 0, 1]
    is_present, indices = find_sorted_keys(np.array([2, 5, 9]), np.array([9, 1, 5, 10, 3]))
    assert (is_present.tolist(), indices.tolist()) == ([True, False, True, False, False], [2, 1])
