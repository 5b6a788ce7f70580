"""The square grid to which the supervised models quantize token positions.

Positions are divided by the image's size, so the image is the unit square. A token is observed at the center of its
cell. For cells of side h, this adds nearly uniform noise of variance h^2 / 12 on each axis. The models add that
variance to evaluate a density, and subtract it to estimate a covariance (Sheppard's correction):

    Pr(cell | mu, Sigma) = h^2 Norm(center; mu, Sigma + h^2 / 12 I)

These sum to 1 within 3% if the standard deviation on the right is at least h / 2, so every fit enforces that floor.
"""

from typing import NamedTuple

import numpy as np

from vwlda import limits
from vwlda.core.corpus import Corpus
from vwlda.errors import VwldaError
from vwlda.models.math.gaussian import Gaussians, compute_monomials

# Cells per side of the unit square. The finest grid is used if its largest array has at most FINEST_GRID_MAX_ELEMENTS.
# The last two are used only if the limit on array sizes requires it.
FINEST_RESOLUTION = 32
GRID_RESOLUTIONS = (FINEST_RESOLUTION, 16, 8, 4)
FINEST_GRID_MAX_ELEMENTS = 1 << 21
# Sampled positions can lie outside the unit square. A margin of up to 1 per side covers all but this fraction of them.
MAX_UNCOVERED_FRACTION = 1e-3
# The floor on float32 probabilities. A product of two is then never subnormal, and every logarithm is finite.
MIN_PROBABILITY = 1e-18


def to_float32_weights(probabilities: np.ndarray) -> np.ndarray:
    """Return `probabilities` as a C-contiguous float32 array with no value below MIN_PROBABILITY."""
    return np.ascontiguousarray(np.maximum(probabilities, MIN_PROBABILITY), np.float32)


def compute_margin_histogram(positions: np.ndarray) -> np.ndarray:
    """Count the `positions` that lie 0, 1, ..., FINEST_RESOLUTION cells of the finest grid outside the unit square."""
    center_offsets = np.abs(positions - np.float32(0.5))
    distances = np.maximum(center_offsets[:, 0], center_offsets[:, 1]) - np.float32(0.5)
    margins = np.fmin(np.fmax(np.ceil(distances * FINEST_RESOLUTION), 0), FINEST_RESOLUTION)  # NaN becomes 0.
    return np.bincount(margins.astype(np.intp), minlength=FINEST_RESOLUTION + 1)


class PositionGrid(NamedTuple):
    """A grid with `resolution` cells per side of the unit square, and `margin` more beyond each edge.

    Cells are numbered in row-major order. The default grid has a single cell, for models without positions.
    """

    resolution: int = 1
    margin: int = 0

    @staticmethod
    def from_margin_histogram(histogram: np.ndarray, elements_per_cell: int) -> "PositionGrid":
        """Return the finest grid that covers `histogram` and keeps an array of `elements_per_cell` within its limit."""
        finest_margin = int(np.searchsorted(histogram.cumsum(), (1 - MAX_UNCOVERED_FRACTION) * histogram.sum()))
        for resolution in GRID_RESOLUTIONS:
            grid = PositionGrid(resolution, -(-finest_margin * resolution // FINEST_RESOLUTION))  # Round up.
            max_size = FINEST_GRID_MAX_ELEMENTS if resolution == FINEST_RESOLUTION else limits.MAX_PARAMETER_ARRAY_SIZE
            if grid.n_cells * elements_per_cell <= max_size:
                break
        return grid

    @property
    def width(self) -> int:
        """The number of cells per side, including the margins."""
        return self.resolution + 2 * self.margin

    @property
    def n_cells(self) -> int:
        return self.width**2

    @property
    def cell_centers(self) -> np.ndarray:
        """The (n_cells, 2) coordinates (x, y) of the centers."""
        coordinates = (np.arange(self.width) - self.margin + 0.5) / self.resolution
        return np.stack(np.meshgrid(coordinates, coordinates), axis=-1).reshape(-1, 2)

    @property
    def quantization_variance(self) -> float:
        """The variance h^2 / 12 that quantization adds on each axis."""
        return 1 / (12 * self.resolution**2)

    @property
    def min_variance(self) -> float:
        """The variance floor. Its sum with `quantization_variance` is (h / 2)^2."""
        return 2 * self.quantization_variance

    def compute_token_cells(self, corpus: Corpus) -> np.ndarray:
        """Return the int32 cell index of each token. A position outside the grid gets the nearest cell."""
        if self.n_cells == 1:
            return np.zeros(len(corpus.words), np.int32)
        if corpus.positions is None:
            raise VwldaError("This model needs positions; give a word table with `x`, `y`, `width` and `height`.")
        scaled = corpus.positions * np.float32(self.resolution) + np.float32(self.margin)
        indices = np.fmin(np.fmax(scaled, 0, out=scaled), self.width - 1, out=scaled).astype(np.int32)
        return indices[:, 1] * np.int32(self.width) + indices[:, 0]

    def compute_cell_probabilities(self, gaussians: Gaussians) -> np.ndarray:
        """Return Pr(cell | mu, Sigma) as float32 (..., n_cells, n), for `gaussians` of shape (..., n)."""
        coefficients = gaussians.add_variance(self.quantization_variance).compute_log_density_coefficients()
        coefficients[..., 0] -= 2 * np.log(self.resolution)
        monomials = compute_monomials(self.cell_centers)
        logs = np.empty((*coefficients.shape[:-2], self.n_cells, coefficients.shape[-2]), np.float32)
        # The terms nearly cancel, so they are summed in float64. One slice at a time bounds the memory.
        for index in np.ndindex(logs.shape[:-2]):
            logs[index] = monomials @ coefficients[index].T
        return np.exp(np.maximum(logs, np.float32(np.log(MIN_PROBABILITY)), out=logs), out=logs)

    def compute_moments(self, weights: np.ndarray) -> np.ndarray:
        """Return the (..., n, 6) sums of the monomials of the cell centers, for `weights` (..., n_cells, n)."""
        monomials = compute_monomials(self.cell_centers)
        moments = np.empty((*weights.shape[:-2], weights.shape[-1], 6))
        for index in np.ndindex(weights.shape[:-2]):
            moments[index] = weights[index].astype(np.float64).T @ monomials
        # A negligible weight at (0.5, 0.5) defines the mean of a Gaussian that has no tokens.
        return moments + 1e-30 * compute_monomials(np.full((1, 2), 0.5))[0]

    def fit_gaussians(self, moments: np.ndarray) -> Gaussians:
        """Return the Gaussians of `moments` from this grid, with Sheppard's correction and the variance floor."""
        corrected = Gaussians.from_moments(moments).add_variance(-self.quantization_variance)
        return corrected.clip_eigenvalues(self.min_variance)
