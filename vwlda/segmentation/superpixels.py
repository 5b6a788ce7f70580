"""SLIC superpixels of a thumbnail (Achanta et al., 2012), the first step of segmentation.

Whatever its aspect ratio, an image is a square grid of SUPERPIXEL_GRID_SIZE cells per side, and one superpixel starts
in each cell. An iteration assigns every thumbnail pixel to the superpixel, among those of the 3 x 3 nearest cells,
that minimizes

    |color difference|^2 + SLIC_COMPACTNESS^2 |position difference|^2,

and then moves each superpixel to the mean of its pixels. Positions are in cells, also called superpixel widths. Colors
are in CIELAB, where a difference of about 2 is just noticeable.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from vwlda.core.corpus import THUMBNAIL_SIDE
from vwlda.core.jit import compile_kernel
from vwlda.core.linalg import compute_rbf_kernel
from vwlda.core.simd import broadcast_scalar, load_vector, select_min, store_vector

SUPERPIXEL_GRID_SIZE = 16
N_SUPERPIXELS = SUPERPIXEL_GRID_SIZE * SUPERPIXEL_GRID_SIZE
SLIC_COMPACTNESS = 22.0  # CIELAB units per cell
SLIC_ITERATIONS = 3
# Without a thumbnail no color edge limits a bilateral kernel, so its spatial sigma is multiplied by this factor.
REGULAR_GRID_SIGMA_FACTOR = 0.4
_CELL_SIDE = THUMBNAIL_SIDE // SUPERPIXEL_GRID_SIZE  # thumbnail pixels
_CELL_AREA = _CELL_SIDE**2  # thumbnail pixels; also the SIMD vector length in `_run_slic`
_SCALED_PIXEL_POSITIONS = (np.indices((THUMBNAIL_SIDE,) * 2, np.float32).T + 0.5) * (SLIC_COMPACTNESS / _CELL_SIDE)
# Replaces a missing thumbnail. It is uniform, so its superpixels are the grid cells.
_PLACEHOLDER_THUMBNAIL = np.ones((THUMBNAIL_SIDE, THUMBNAIL_SIDE, 1), np.uint8)
# The affine map from OpenCV's 8-bit Lab encoding to CIELAB units.
_LAB_DECODING_MATRIX = np.column_stack([np.diag(np.array([100 / 255, 1, 1], np.float32)), [0, -128, -128]])


def convert_to_lab(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8 gray or RGB `pixels` to float32 CIELAB (height, width, 3).

    An image with any other number of bands keeps them, scaled so that its color distances are comparable.
    """
    pixels = np.atleast_3d(pixels)
    n_bands = pixels.shape[2]
    if n_bands not in (1, 3):
        return pixels * np.float32(100 / 255 * (2 / n_bands) ** 0.5)
    rgb = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if n_bands == 1 else pixels
    return cv2.transform(cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab).astype(np.float32), _LAB_DECODING_MATRIX)


@dataclass(frozen=True)
class Superpixels:
    """The N_SUPERPIXELS superpixels of one image, some of which may be empty."""

    index_map: np.ndarray  # (THUMBNAIL_SIDE, THUMBNAIL_SIDE): the superpixel of each thumbnail pixel
    areas: np.ndarray  # (N_SUPERPIXELS,): the number of valid pixels. An empty superpixel has no weight anywhere.
    positions: np.ndarray  # (N_SUPERPIXELS, 2): the mean x and y, from 0 to SUPERPIXEL_GRID_SIZE
    colors: np.ndarray  # (N_SUPERPIXELS, n_channels): the mean color, multiplied by the contrast gain
    is_regular_grid: bool  # whether there was no thumbnail

    @classmethod
    def from_thumbnail(cls, thumbnail: np.ndarray | None, contrast_gain: float = 1) -> Self:
        """Run SLIC on `thumbnail`, in which 0 is nodata. `contrast_gain` amplifies the colors of faint images."""
        thumbnail = _PLACEHOLDER_THUMBNAIL if thumbnail is None else thumbnail
        points = np.dstack([_SCALED_PIXEL_POSITIONS, convert_to_lab(thumbnail) * np.float32(contrast_gain)])
        is_valid = _group_by_grid_cell(thumbnail[..., :1] > 0)[:, 0]
        labels, areas, means = _run_slic(_group_by_grid_cell(points), is_valid if is_valid.any() else ~is_valid)
        labels = labels.reshape(SUPERPIXEL_GRID_SIZE, SUPERPIXEL_GRID_SIZE, _CELL_SIDE, _CELL_SIDE)
        index_map = labels.swapaxes(1, 2).reshape(thumbnail.shape[:2])
        positions, colors = means[:, :2] / np.float32(SLIC_COMPACTNESS), means[:, 2:]
        return cls(index_map, areas, positions, colors, thumbnail is _PLACEHOLDER_THUMBNAIL)

    def compute_bilateral_affinity(
        self, sigma_spatial: float, sigma_range: float, features: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the (N_SUPERPIXELS, N_SUPERPIXELS) bilateral kernel, with zero columns for empty superpixels.

        `sigma_spatial` is in superpixel widths. `sigma_range` is in the units of `features`, by default `colors`.
        """
        sigma_spatial *= REGULAR_GRID_SIGMA_FACTOR if self.is_regular_grid else 1
        features = self.colors if features is None else features
        points = np.column_stack([self.positions / np.float32(sigma_spatial), features / np.float32(sigma_range)])
        affinity = compute_rbf_kernel(points, points)
        affinity[:, self.areas == 0] = 0
        return affinity


@compile_kernel
def _run_slic(points: np.ndarray, is_valid: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (n_cells, _CELL_AREA) label of each pixel, and each superpixel's area and mean point.

    `points` is (n_cells, n_dims, _CELL_AREA), so that one SIMD vector compares all pixels of a cell with a superpixel.
    Iteration 0 only initializes the means from the grid cells.
    """
    side, n_dims, flat_points = SUPERPIXEL_GRID_SIZE, points.shape[1], points.reshape(-1)
    labels = np.empty((N_SUPERPIXELS, _CELL_AREA), np.int32)
    areas, means = np.empty(N_SUPERPIXELS, np.float32), np.empty((N_SUPERPIXELS, n_dims), np.float32)
    distances, min_distances = np.empty(_CELL_AREA, np.float32), np.empty(_CELL_AREA, np.float32)
    for iteration in range(SLIC_ITERATIONS + 1):
        for cell in range(N_SUPERPIXELS):
            row, column, cell_labels = cell // side, cell % side, labels[cell]
            for pixel in range(_CELL_AREA):
                cell_labels[pixel], min_distances[pixel] = cell, np.inf
            for other_row in range(max(row - 1, 0), min(row + 2, side) if iteration else 0):
                for candidate in range(other_row * side + max(column - 1, 0), other_row * side + min(column + 2, side)):
                    total = broadcast_scalar(np.float32(0 if areas[candidate] else np.inf), _CELL_AREA)
                    for dim in range(n_dims):
                        coordinates = load_vector(flat_points, (cell * n_dims + dim) * _CELL_AREA, _CELL_AREA)
                        differences = coordinates - broadcast_scalar(means[candidate, dim], _CELL_AREA)
                        total = total + differences * differences
                    store_vector(distances, 0, total)
                    for pixel in range(_CELL_AREA):
                        is_nearer = distances[pixel] < min_distances[pixel]
                        cell_labels[pixel] += (candidate - cell_labels[pixel]) * is_nearer  # a branch-free select
                    store_vector(min_distances, 0, select_min(load_vector(min_distances, 0, _CELL_AREA), total))
        areas[:], means[:] = 0, 0
        for cell in range(N_SUPERPIXELS):
            for pixel in range(_CELL_AREA):
                if is_valid[cell, pixel]:
                    label = np.uint32(labels[cell, pixel])
                    areas[label] += 1
                    for dim in range(n_dims):
                        means[label, dim] += points[cell, dim, pixel]
        for superpixel in range(N_SUPERPIXELS):
            for dim in range(n_dims):
                means[superpixel, dim] /= max(areas[superpixel], np.float32(1))
    return labels, areas, means


def _group_by_grid_cell(image: np.ndarray) -> np.ndarray:
    """Rearrange (THUMBNAIL_SIDE, THUMBNAIL_SIDE, n_dims) as (n_cells, n_dims, _CELL_AREA)."""
    cells = image.reshape(SUPERPIXEL_GRID_SIZE, _CELL_SIDE, SUPERPIXEL_GRID_SIZE, _CELL_SIDE, -1)
    return cells.transpose(0, 2, 4, 1, 3).reshape(N_SUPERPIXELS, -1, _CELL_AREA)
