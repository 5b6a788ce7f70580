"""The blocked joint bilateral filter against a per-cell reference loop."""

import numpy as np
import pytest

from vwlda.segmentation.bilateral import KERNEL_RADIUS, SIGMA_COLOR, interpolate_probabilities
from vwlda.segmentation.superpixels import convert_to_lab

CONTRAST_GAIN = 1.5
# Both axes span several blocks. The points lie in [0, 8) x [0, 8), so the last columns have none in range.
CELL_X, CELL_Y = np.arange(0.2, 15, 0.3), np.arange(0.1, 8, 0.35)


def interpolate_per_cell(guide, positions, colors, probabilities):
    cell_colors = convert_to_lab(guide).astype(float) * CONTRAST_GAIN
    expected = np.zeros((len(CELL_Y), len(CELL_X), probabilities.shape[1]))
    for row, column in np.ndindex(expected.shape[:2]):
        offsets = positions - (CELL_X[column], CELL_Y[row])
        weights = np.maximum(np.exp(-(offsets**2) / 2) - np.exp(-(KERNEL_RADIUS**2) / 2), 0).prod(axis=1)
        if colors is not None:
            weights *= np.exp(-((colors - cell_colors[row, column]) ** 2).sum(axis=1) / (2 * SIGMA_COLOR**2))
        if weights.any():
            votes = weights @ probabilities
            expected[row, column] = votes / votes.sum()
    return expected


@pytest.mark.parametrize(
    ("n_guide_bands", "n_point_bands", "should_use_color"),
    [(1, 1, True), (3, 3, True), (5, 5, True), (3, None, False), (3, 5, False)],
)
def test_interpolation_matches_per_cell_reference(n_guide_bands, n_point_bands, should_use_color):
    rng = np.random.default_rng(0)
    guide = rng.integers(100, 140, (len(CELL_Y), len(CELL_X), n_guide_bands), np.uint8)
    positions = rng.uniform(0, 8, (80, 2))
    probabilities = rng.random((80, 4), np.float32)  # The rows are not normalized, as if scaled by blend weights.
    colors = None
    if n_point_bands:
        colors = convert_to_lab(rng.integers(100, 140, (1, 80, n_point_bands), np.uint8))[0] * np.float32(CONTRAST_GAIN)

    actual = interpolate_probabilities((CELL_X, CELL_Y), guide, CONTRAST_GAIN, positions, colors, probabilities)

    expected = interpolate_per_cell(guide, positions, colors if should_use_color else None, probabilities)
    assert actual.dtype == np.float32
    assert actual[:, 0].all()
    assert not actual[:, CELL_X > 8 + KERNEL_RADIUS].any()
    np.testing.assert_allclose(actual, expected, atol=1e-4)
