"""Synthetic descriptors, and the brute-force distances that the encoding kernels are compared with."""

from functools import cache

import numpy as np


@cache
def _make_rotation(length):
    return np.linalg.qr(np.random.default_rng(length).normal(size=(length, length)))[0]


def make_descriptors(n_vectors, length, seed=0):
    """Return uint8 vectors whose variance decays along random orthogonal axes, like that of real descriptors."""
    stds = 150 / np.arange(1, length + 1) ** 0.8
    centered = np.random.default_rng(seed).normal(size=(n_vectors, length)) * stds @ _make_rotation(length)
    return (128 + centered).clip(0, 255).astype(np.uint8)


def make_isotropic_descriptors(length):
    """Return 2,000 uint8 vectors with equal variance along all axes, like fully whitened descriptors."""
    return np.random.default_rng(0).normal(128, 28, (2000, length)).clip(0, 255).astype(np.uint8)


def compute_squared_distances(vectors, centroids):
    """Return the (n_vectors, n_centroids) squared distances. float64 is exact for these integer inputs."""
    vectors, centroids = vectors.astype(np.float64), centroids.astype(np.float64)
    return (vectors**2).sum(axis=1)[:, None] - 2 * vectors @ centroids.T + (centroids**2).sum(axis=1)
