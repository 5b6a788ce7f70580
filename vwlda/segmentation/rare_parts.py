"""Detection of small, distinct things that recur in a collection, such as lesions on leaves.

Clustering superpixels cannot find them: they are smaller than a superpixel, or have the context of their surroundings.
They are found among the cells of the thumbnails instead. A cell is *unexplained* if

- its color is an outlier for every part around it, and
- it differs from the median color around it. This excludes the mixed colors on an edge, and unusual lighting.

The colors of the unexplained cells are clustered. A cluster becomes a *rare part* if its color is specific to it,
meaning that most of the cells of that color in the collection are in the cluster.
"""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from scipy.special import chdtr, chdtri

from vwlda.core.clustering import find_nearest_centroids, initialize_kmeans_plusplus, run_kmeans
from vwlda.core.corpus import THUMBNAIL_SIDE
from vwlda.segmentation.part_colors import PartColors, sample_cell_colors
from vwlda.segmentation.segmented_image import SegmentedImage
from vwlda.segmentation.superpixels import convert_to_lab

MAX_RARE_PART_FRACTION = 0.25  # of all parts
MIN_RARE_PART_AREA = 0.0005  # as a fraction of the cells
MIN_COLOR_SPECIFICITY = 0.5
N_RARE_CANDIDATES = 8
OUTLIER_P_VALUE = 0.001
MIN_LOCAL_CONTRAST = 8.0  # CIELAB units from the median
# The parts around a cell are those at these offsets on each axis, in cells.
_NEIGHBOR_OFFSETS = (-4, 0, 4)
# The Gaussians of the parts are made robust by refitting them without this fraction of their tails.
_TRIMMED_FRACTION, _N_TRIMMING_STEPS = 0.1, 3


def find_rare_parts(
    images: Sequence[SegmentedImage], cell_parts: np.ndarray, n_parts: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the (n_images, n_cells) index of each cell's rare part, counted from 0, or -1 if it is in none.

    `cell_parts` is (n_images, n_cells), the part of each cell's superpixel. All `images` must have thumbnails with
    equally many bands.
    """
    sample_colors, sample_parts = sample_cell_colors(images, cell_parts)
    part_colors = _fit_trimmed_gaussians(sample_colors, sample_parts, n_parts)
    results = [_find_unexplained_cells(*pair, part_colors) for pair in zip(images, cell_parts, strict=True)]
    is_unexplained, outliers = np.stack([mask for mask, _ in results]), np.vstack([colors for _, colors in results])
    rare_parts = np.full(cell_parts.shape, -1)
    if not len(outliers):
        return rare_parts
    centroids = initialize_kmeans_plusplus(rng.permutation(outliers), N_RARE_CANDIDATES, rng)
    clusters = find_nearest_centroids(outliers, run_kmeans(outliers, centroids, 10, is_spherical=False), False)
    areas = np.bincount(clusters, minlength=N_RARE_CANDIDATES) / sum(image.is_valid.sum() for image in images)
    candidates = PartColors.fit(outliers, clusters, N_RARE_CANDIDATES)
    # Within a cluster's central half, compare its area with that of all cells.
    median_distance = chdtri(candidates.means.shape[1], 0.5)
    color_areas = [
        np.mean(
            candidates.compute_squared_distances(sample_colors, np.full(len(sample_colors), cluster)) < median_distance
        )
        for cluster in range(N_RARE_CANDIDATES)
    ]
    specificities = areas / 2 / np.maximum(color_areas, areas / 2 + 1e-12)
    accepted = np.flatnonzero((specificities > MIN_COLOR_SPECIFICITY) & (areas > MIN_RARE_PART_AREA))
    accepted = accepted[np.argsort(-(areas * specificities)[accepted])][: int(MAX_RARE_PART_FRACTION * n_parts)]
    cluster_to_part = np.full(N_RARE_CANDIDATES, -1)
    cluster_to_part[accepted] = np.arange(len(accepted))
    rare_parts[is_unexplained] = cluster_to_part[clusters]
    return rare_parts


def _fit_trimmed_gaussians(colors: np.ndarray, parts: np.ndarray, n_parts: int) -> PartColors:
    """Fit Gaussians that the outliers in each part do not widen."""
    part_colors = PartColors.fit(colors, parts, n_parts)
    dim = part_colors.means.shape[1]
    max_distance = chdtri(dim, _TRIMMED_FRACTION)
    # Trimming shrinks the covariance of a Gaussian by this factor (Croux and Haesbroeck, 1999).
    shrinkage = chdtr(dim + 2, max_distance) / (1 - _TRIMMED_FRACTION)
    for _ in range(_N_TRIMMING_STEPS):
        is_inlier = part_colors.compute_squared_distances(colors, parts) < max_distance
        part_colors = PartColors.fit(colors[is_inlier], parts[is_inlier], n_parts)
        part_colors = replace(part_colors, covariances=part_colors.covariances / shrinkage)
    return part_colors


def _find_unexplained_cells(
    image: SegmentedImage, parts: np.ndarray, part_colors: PartColors
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n_cells,) mask that the module docstring defines, and the colors of those cells."""
    assert image.thumbnail is not None
    max_distance = chdtri(part_colors.means.shape[1], OUTLIER_P_VALUE)
    colors = image.compute_colors()
    median_colors = image.contrast_gain * convert_to_lab(_compute_local_medians(image.thumbnail)).reshape(colors.shape)
    is_unexplained = image.is_valid & (part_colors.compute_squared_distances(colors, parts) > max_distance)
    cells = np.flatnonzero(is_unexplained)
    offsets = np.array(_NEIGHBOR_OFFSETS)
    rows, columns = ((index[:, None] + offsets).clip(0, THUMBNAIL_SIDE - 1) for index in divmod(cells, THUMBNAIL_SIDE))
    neighbor_parts = parts[rows[:, :, None] * THUMBNAIL_SIDE + columns[:, None, :]].ravel()
    distances = part_colors.compute_squared_distances(colors[cells].repeat(len(offsets) ** 2, axis=0), neighbor_parts)
    is_outlier = distances.reshape(len(cells), len(offsets) ** 2).min(axis=1) > max_distance
    contrasts = np.linalg.norm(colors[cells] - median_colors[cells], axis=1)
    is_unexplained[cells] = is_outlier & (contrasts > MIN_LOCAL_CONTRAST)
    return is_unexplained, colors[is_unexplained]


def _compute_local_medians(thumbnail: np.ndarray) -> np.ndarray:
    """Return each band's median over about 15 x 15 cells, computed on every third cell for speed."""
    medians = np.dstack([cv2.medianBlur(band, 5) for band in cv2.split(thumbnail[::3, ::3])])
    indices = (np.arange(THUMBNAIL_SIDE) + 1) // 3
    return medians[indices][:, indices]
