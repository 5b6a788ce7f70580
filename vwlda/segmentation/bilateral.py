"""Joint bilateral filtering (Petschnigg et al., 2004) from scattered points to the cells of a grid.

Each cell averages the probabilities of the nearby points, usually superpixels, with the weight

    exp(-|position difference|^2 / (2 sigma_spatial^2) - |color difference|^2 / (2 sigma_color^2)).

Boundaries thus fall where the color changes, and a thin structure gets the label of a superpixel of its color. The
spatial kernel has finite support, so the result in a cell does not depend on which distant points are passed.
"""

import numpy as np

from vwlda.core.jit import compile_kernel
from vwlda.core.linalg import MIN_FLOAT32_LOG
from vwlda.core.simd import broadcast_scalar, load_vector, select_min, store_vector
from vwlda.core.simd_exp import EXP_LANES, compute_exp_decay
from vwlda.segmentation.superpixels import convert_to_lab

# Positions are in superpixel widths, which is also sigma_spatial.
KERNEL_RADIUS = 2.5  # The spatial kernel is 0 beyond this distance on either axis.
SIGMA_COLOR = 7.0  # CIELAB units
_LANES = EXP_LANES  # cells per SIMD vector
_LABEL_LANES = 8


def interpolate_probabilities(
    cell_coordinates: tuple[np.ndarray, np.ndarray],
    guide: np.ndarray,
    contrast_gain: float,
    positions: np.ndarray,
    colors: np.ndarray | None,
    probabilities: np.ndarray,
) -> np.ndarray:
    """Return float32 (n_rows, n_columns, n_labels) probabilities, which are zero in a cell with no point in range.

    The cells have ascending x and y `cell_coordinates`, and the colors of a uint8 (n_rows, n_columns, n_bands) `guide`.
    The points have (n_points, 2) `positions`, (n_points, n_labels) `probabilities` that may be scaled by a weight, and
    CIELAB `colors`, already multiplied by `contrast_gain`. Color is ignored if `colors` is None, or if its number of
    channels differs from that of the cells.
    """
    x, y = cell_coordinates
    cell_colors = convert_to_lab(guide) * np.float32(contrast_gain / SIGMA_COLOR)
    if colors is None or colors.shape[1] != cell_colors.shape[2]:
        cell_colors, colors = np.zeros_like(cell_colors[..., :1]), np.zeros((len(positions), 1), np.float32)
    point_colors = colors.astype(np.float32) / np.float32(SIGMA_COLOR)
    # The cells in range of a point are a rectangle: (n_points, 2) start and stop indices on each axis.
    column_ranges = np.searchsorted(x, positions[:, :1] + [-KERNEL_RADIUS, KERNEL_RADIUS])
    row_ranges = np.searchsorted(y, positions[:, 1:] + [-KERNEL_RADIUS, KERNEL_RADIUS])
    # The kernel reads and writes whole SIMD vectors, of labels and of adjacent cells in one color channel.
    n_labels = probabilities.shape[1]
    padded_probabilities = np.zeros((len(positions), n_labels + -n_labels % _LABEL_LANES), np.float32)
    padded_probabilities[:, :n_labels] = probabilities
    color_planes = np.zeros((len(y), cell_colors.shape[2], len(x) + _LANES), np.float32)
    color_planes[..., : len(x)] = cell_colors.swapaxes(1, 2)
    votes = np.zeros((len(y), len(x), padded_probabilities.shape[1]), np.float32)
    points = positions.astype(np.float64), point_colors, padded_probabilities
    _accumulate_votes(votes, x, y, color_planes, *points, column_ranges, row_ranges)
    return votes[..., :n_labels] / np.maximum(votes @ np.ones((votes.shape[2], 1), np.float32), np.float32(1e-30))


@compile_kernel
def _accumulate_votes(
    votes: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    cell_colors: np.ndarray,
    positions: np.ndarray,
    colors: np.ndarray,
    probabilities: np.ndarray,
    column_ranges: np.ndarray,
    row_ranges: np.ndarray,
) -> None:
    """Add the weighted `probabilities` of each point to the `votes` of the cells in its range.

    Colors are in units of SIGMA_COLOR. The spatial kernel is a product of one Gaussian per axis, lowered so that it
    reaches 0 at KERNEL_RADIUS.
    """
    weight_at_radius = np.exp(KERNEL_RADIUS**2 / -2)
    n_columns, n_labels, n_channels = len(x), probabilities.shape[1], colors.shape[1]
    flat_votes, flat_probabilities, flat_colors = votes.reshape(-1), probabilities.reshape(-1), cell_colors.reshape(-1)
    x_weights, weights = np.zeros(n_columns + _LANES, np.float32), np.empty(_LANES, np.float32)
    quarter = broadcast_scalar(np.float32(0.25), _LANES)
    max_exponent = broadcast_scalar(np.float32(-MIN_FLOAT32_LOG / 2), _LANES)
    for point in range(len(positions)):
        start, stop = column_ranges[point, 0], column_ranges[point, 1]
        for column in range(start, stop):
            x_weights[column] = max(np.exp((x[column] - positions[point, 0]) ** 2 / -2) - weight_at_radius, 0)
        for row in range(row_ranges[point, 0], row_ranges[point, 1]):
            y_weight = np.float32(max(np.exp((y[row] - positions[point, 1]) ** 2 / -2) - weight_at_radius, 0))
            for first_column in range(start, stop, _LANES):
                squared_distances = broadcast_scalar(np.float32(0), _LANES)
                for channel in range(n_channels):
                    offset = (row * n_channels + channel) * cell_colors.shape[2] + first_column
                    difference = load_vector(flat_colors, offset, _LANES) - broadcast_scalar(
                        colors[point, channel], _LANES
                    )
                    squared_distances = squared_distances + difference * difference
                spatial_weights = load_vector(x_weights, first_column, _LANES) * broadcast_scalar(y_weight, _LANES)
                # The square of exp(-d^2 / 4) covers a wider range than `compute_exp_decay` does.
                roots = compute_exp_decay(select_min(squared_distances * quarter, max_exponent))
                store_vector(weights, 0, spatial_weights * roots * roots)
                for lane in range(min(_LANES, stop - first_column)):
                    weight = broadcast_scalar(weights[lane], _LABEL_LANES)
                    offset = (row * n_columns + first_column + lane) * n_labels
                    for label in range(0, n_labels, _LABEL_LANES):
                        vote = weight * load_vector(flat_probabilities, point * n_labels + label, _LABEL_LANES)
                        total = load_vector(flat_votes, offset + label, _LABEL_LANES) + vote
                        store_vector(flat_votes, offset + label, total)
