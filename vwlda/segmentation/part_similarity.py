"""The two measures by which `dendrogram` merges parts into objects: similarity, and contrast at their boundaries."""

from collections.abc import Sequence

import numpy as np

from vwlda.core.linalg import normalize_rows, sum_by_group
from vwlda.segmentation.prototypes import EmbeddedSample
from vwlda.segmentation.superpixels import N_SUPERPIXELS, SUPERPIXEL_GRID_SIZE, Superpixels

# A rare part has the context of the part around it, but is another thing, so their similarity is scaled by this factor.
RARE_PART_SIMILARITY_FACTOR = 0.3
BOUNDARY_SIGMA_COLOR = 10.0  # CIELAB units
# Each pair of parts gets this many extra adjacencies of average contrast, which shrinks rare pairs toward 0.
ADJACENCY_PSEUDOCOUNT = 30
# The edges of the adjacency graph, as two arrays of superpixel indices.
_GRID = np.arange(N_SUPERPIXELS).reshape(SUPERPIXEL_GRID_SIZE, SUPERPIXEL_GRID_SIZE)
_SOURCES = np.append(_GRID[:, 1:], _GRID[1:])
_TARGETS = np.append(_GRID[:, :-1], _GRID[:-1])


def compute_part_similarities(
    sample: EmbeddedSample, centroids: np.ndarray, cell_parts: np.ndarray, n_parts: int
) -> np.ndarray:
    """Return the (n_parts, n_parts) cosines of the centroids. A rare part has the mean embedding of its cells."""
    image_indices, cells = np.nonzero(cell_parts >= len(centroids))
    superpixels = np.stack([image.cell_superpixels for image in sample.images])[image_indices, cells]
    contexts = sum_by_group(cell_parts[image_indices, cells], sample.embeddings[image_indices, superpixels], n_parts)
    contexts[: len(centroids)] = centroids
    cosines = normalize_rows(contexts) @ normalize_rows(contexts).T
    is_rare = np.arange(n_parts) >= len(centroids)
    return np.where(is_rare[:, None] == is_rare, cosines, RARE_PART_SIMILARITY_FACTOR * cosines)


def compute_boundary_contrast(images: Sequence[Superpixels], parts: np.ndarray, n_parts: int) -> np.ndarray:
    """Return the symmetric (n_parts, n_parts) mean contrast between parts, minus the mean over all adjacencies.

    Shades of one object blend into each other, whereas two objects, such as a nucleus and its cell, meet at an edge
    even if their words are similar. Two superpixels are adjacent if they were initialized in 4-connected cells of the
    SLIC grid. With the mean colors c and c', their contrast is 1 - exp(-|c - c'|^2 / (2 BOUNDARY_SIGMA_COLOR^2)).

    `parts` is (n_images, N_SUPERPIXELS), the part of each superpixel. Parts that are never adjacent get 0.
    """
    differences = (image.colors[_SOURCES] - image.colors[_TARGETS] for image in images)
    squared_distances = np.array([np.square(difference).sum(axis=1) for difference in differences])
    areas = np.array([image.areas for image in images])
    is_valid = (areas[:, _SOURCES] > 0) & (areas[:, _TARGETS] > 0)
    contrasts = -np.expm1(squared_distances[is_valid] / (-2 * BOUNDARY_SIGMA_COLOR**2))
    centered_contrasts = contrasts - contrasts.sum() / max(is_valid.sum(), 1)
    pair_indices = (parts[:, _SOURCES] * n_parts + parts[:, _TARGETS])[is_valid]
    sums = np.bincount(pair_indices, centered_contrasts, n_parts**2).reshape(n_parts, n_parts)
    counts = np.bincount(pair_indices, minlength=n_parts**2).reshape(n_parts, n_parts)
    return (sums + sums.T) / (counts + counts.T + ADJACENCY_PSEUDOCOUNT)
