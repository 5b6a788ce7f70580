"""SLIC superpixels against a reference implementation."""

import numpy as np
import pytest

from vwlda.segmentation.superpixels import SLIC_COMPACTNESS, SLIC_ITERATIONS, Superpixels, convert_to_lab


def run_reference_slic(thumbnail):
    y, x = np.indices((64, 64)).reshape(2, -1)
    positions = (np.column_stack([x, y]) + 0.5) / 4 * SLIC_COMPACTNESS
    points = np.hstack([positions, convert_to_lab(thumbnail).reshape(4096, -1)])
    is_valid = thumbnail[..., 0].ravel() > 0
    labels = y // 4 * 16 + x // 4
    for _ in range(SLIC_ITERATIONS):
        distances = np.full((4096, 256), np.inf)
        for label in np.unique(labels[is_valid]):
            is_near = (abs(y // 4 - label // 16) <= 1) & (abs(x // 4 - label % 16) <= 1)
            mean = points[is_valid & (labels == label)].mean(axis=0)
            distances[is_near, label] = ((points[is_near] - mean) ** 2).sum(axis=1)
        labels = distances.argmin(axis=1)
    return labels.reshape(64, 64)


@pytest.mark.parametrize("n_bands", [1, 3, 5])
def test_superpixels_match_reference_slic(n_bands):
    thumbnail = np.random.default_rng(n_bands).integers(1, 256, (64, 64, n_bands), np.uint8)
    thumbnail[:15, :22] = 0
    is_valid = thumbnail[..., 0] > 0
    superpixels = Superpixels.from_thumbnail(thumbnail)
    # Rounding may break a tie differently.
    assert (superpixels.index_map == run_reference_slic(thumbnail))[is_valid].mean() > 0.995
    assert np.array_equal(superpixels.areas, np.bincount(superpixels.index_map[is_valid], minlength=256))
