"""The color distribution of each part: a Gaussian over the colors of its cells (see `cell_model`).

The covariances decide how much color counts. A flat part, such as a leaf, has a narrow Gaussian and gives up every
cell of another color, however small the structure. A part of many colors, such as a building, keeps them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np

from vwlda.core.linalg import sum_by_group
from vwlda.core.serialization import Storable
from vwlda.segmentation.segmented_image import SegmentedImage
from vwlda.segmentation.superpixels import Superpixels

MAX_COLOR_DIM = 6  # The colors of an image with more bands are reduced to this many principal components.
MIN_COLOR_SIGMA = 2.0  # CIELAB units: about a just noticeable difference
# Each part gets this many extra cells from the distribution of all colors, so that an empty part has a Gaussian too.
_PSEUDOCOUNT = 0.1
_COLOR_SAMPLE_SIZE = 200_000  # cells


def sample_cell_colors(images: Sequence[SegmentedImage], cell_parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the colors and the parts of evenly spaced valid cells. `cell_parts` is (n_images, n_cells)."""
    stride = (cell_parts.size // _COLOR_SAMPLE_SIZE) | 1  # An odd stride visits every column.
    samples = [np.flatnonzero(image.is_valid)[::stride] for image in images]
    colors = [image.compute_colors()[cells] for image, cells in zip(images, samples, strict=True)]
    return np.vstack(colors), np.concatenate([parts[cells] for parts, cells in zip(cell_parts, samples, strict=True)])


def expand_quadratic(points: np.ndarray) -> np.ndarray:
    """Return the (1 + d + d^2, n) terms of a quadratic in (d, n) `points`: 1, the coordinates and their products."""
    dim = len(points)
    terms = np.empty((1 + dim + dim**2, points.shape[1]), np.float32)
    terms[0], terms[1 : 1 + dim] = 1, points
    np.multiply(points[:, None], points, out=terms[1 + dim :].reshape(dim, *points.shape))
    return terms


@dataclass(frozen=True)
class PartColors(Storable):
    """One Gaussian per part, for images with `n_channels` color channels. The default has none, as in format 2."""

    projection: np.ndarray = field(default_factory=partial(np.zeros, (0, 0), np.float32))  # (n_channels, d)
    means: np.ndarray = field(default_factory=partial(np.zeros, (0, 0)))  # (n_parts, d)
    covariances: np.ndarray = field(default_factory=partial(np.zeros, (0, 0, 0)))  # (n_parts, d, d)

    STORED_KEYS: ClassVar = {"projection": "color_axes", "means": "color_means", "covariances": "color_covariances"}

    @classmethod
    def fit(cls, colors: np.ndarray, parts: np.ndarray, n_parts: int) -> Self:
        """Fit the Gaussians to (n_cells, n_channels) `colors`, given the part of each cell."""
        projection = np.eye(colors.shape[1], dtype=np.float32)
        if colors.shape[1] > MAX_COLOR_DIM:
            projection = np.linalg.eigh(np.cov(colors.T, bias=True))[1][:, -MAX_COLOR_DIM:].astype(np.float32)
        dim = projection.shape[1]
        sums = sum_by_group(parts, expand_quadratic(projection.T @ colors.T).T, n_parts, dtype=np.float64)
        sums += _PSEUDOCOUNT * sums.sum(axis=0) / len(colors)
        means, second_moments = np.split(sums[:, 1:] / sums[:, :1], [dim], axis=1)
        covariances = second_moments.reshape(-1, dim, dim) - means[:, :, None] * means[:, None, :]
        return cls(projection, means, covariances + MIN_COLOR_SIGMA**2 * np.eye(dim))

    @property
    def n_channels(self) -> int:
        return len(self.projection)

    def select_parts(self, parts: np.ndarray) -> Self:
        return replace(self, means=self.means[parts], covariances=self.covariances[parts]) if self.n_channels else self

    def apply_lighting_offset(self, superpixels: Superpixels, parts: np.ndarray) -> Self:
        """Shift all means by how far the colors of an image's `superpixels` lie, on average, from their `parts`."""
        residuals = superpixels.colors @ self.projection - self.means[parts]
        return replace(self, means=self.means + superpixels.areas @ residuals / superpixels.areas.sum())

    def validate_arrays(self, n_parts: int) -> None:
        """Raise ValueError unless there are `n_parts` valid Gaussians, or none."""
        n_gaussians, dim = n_parts if self.n_channels else 0, self.means.shape[-1]
        shapes = self.projection.shape, self.means.shape, self.covariances.shape
        is_finite = all(np.isfinite(array).all() for array in (self.projection, self.means, self.covariances))
        if shapes != ((self.n_channels, dim), (n_gaussians, dim), (n_gaussians, dim, dim)) or not is_finite:
            raise ValueError(f"atlas/color_* are not the Gaussians of {n_parts} parts")
        np.linalg.cholesky(self.covariances)  # LinAlgError is a ValueError.

    @cached_property
    def _distance_coefficients(self) -> np.ndarray:
        """The (n_terms, n_parts) squared Mahalanobis distances, as linear functions of `expand_quadratic`."""
        precisions = np.linalg.inv(self.covariances)
        linear = np.vecdot(precisions, self.means[:, None])
        terms = np.vecdot(self.means, linear), -2 * linear, precisions.reshape(len(precisions), -1)
        return np.column_stack(terms).T.astype(np.float32, order="C")

    def compute_squared_distances(self, colors: np.ndarray, parts: np.ndarray) -> np.ndarray:
        """Return the squared Mahalanobis distance from each of `colors` to the corresponding one of `parts`."""
        terms = expand_quadratic(self.projection.T @ colors.T)
        return np.einsum("tn,tn->n", terms, self._distance_coefficients.take(parts, axis=1))

    @cached_property
    def _log_density_coefficients(self) -> np.ndarray:
        coefficients = self._distance_coefficients / -2
        coefficients[0] -= np.linalg.slogdet(self.covariances)[1] / 2
        return coefficients

    def compute_log_densities(self, colors: np.ndarray) -> np.ndarray:
        """Return the float32 (n_cells, n_parts) log densities of (n_cells, n_channels) `colors`, up to a constant."""
        return expand_quadratic(self.projection.T @ colors.T).T @ self._log_density_coefficients
