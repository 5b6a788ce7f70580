"""Group sums, the RBF kernel and randomized PCA against reference implementations."""

import numpy as np

from vwlda.core.linalg import compute_rbf_kernel, sum_by_group
from vwlda.core.pca import compute_randomized_pca


def test_group_sums_match_masked_sums():
    rng = np.random.default_rng(0)
    rows, groups, row_indices = rng.random((9, 5), np.float32), rng.integers(0, 4, 30), rng.integers(0, 9, 30)
    expected = [rows[row_indices[groups == group]].sum(axis=0) for group in range(6)]
    np.testing.assert_allclose(sum_by_group(groups, rows, 6, row_indices), expected, rtol=1e-5)


def test_rbf_kernel_matches_its_formula():
    points = np.random.default_rng(0).random((9, 5), np.float32)
    squared_distances = ((points[:, None] - points[:4]) ** 2).sum(axis=2)
    np.testing.assert_allclose(compute_rbf_kernel(points, points[:4]), np.exp(-squared_distances / 2), rtol=1e-5)


def test_randomized_pca_matches_svd():
    rng = np.random.default_rng(0)
    samples = (rng.standard_normal((300, 60)) * 0.7 ** np.arange(60)).astype(np.float32)
    axes, variances = compute_randomized_pca(samples, 4, rng)
    _, singular_values, singular_vectors = np.linalg.svd(samples, full_matrices=False)
    np.testing.assert_allclose(abs(singular_vectors[:4] @ axes), np.eye(4), atol=1e-3)
    np.testing.assert_allclose(variances, singular_values[:4] ** 2 / 300, rtol=1e-3)
