"""A two-dimensional layout of a collection, in which each image is near its neighbors (see `similarity`).

The layout starts from the two leading principal components. Each epoch attracts every image to one of its neighbors,
and repels it from a few random images, with the forces of UMAP (McInnes, Healy and Melville, 2018) for the similarity
1 / (1 + distance^2). Points are represented as complex numbers.
"""

import numpy as np

from vwlda.analysis.similarity import DiffusedSimilarity
from vwlda.core.pca import compute_pca

_UMAP_EPOCHS = 400
_N_NEGATIVE_SAMPLES = 3  # per image and epoch
_INITIAL_LAYOUT_STD = 5


def compute_umap_layout(similarity: DiffusedSimilarity) -> np.ndarray:
    """Return float32 (n_images, 2) coordinates from 0 to 1, with the same scale on both axes."""
    rng = np.random.default_rng(0)
    n_points, n_neighbors = similarity.knn_graph.indices.shape
    centered = similarity.diffused_embeddings - similarity.diffused_embeddings.mean(axis=0)
    initial = centered @ compute_pca(centered.T @ centered, 2)[0]
    initial = _INITIAL_LAYOUT_STD * initial / (initial.std() + 1e-9) + rng.normal(0, 0.01, initial.shape)
    points = np.ascontiguousarray(initial, np.float32).view(np.complex64).ravel()
    neighbors_by_rank = np.ascontiguousarray(similarity.knn_graph.indices.T)
    permutation = rng.permutation(n_points)
    for epoch, learning_rate in enumerate(np.linspace(0.5, 0, _UMAP_EPOCHS if n_neighbors else 0, dtype=np.float32)):
        neighbors = neighbors_by_rank[epoch % n_neighbors]
        offsets = points[neighbors] - points
        attraction = offsets * (2 * learning_rate / (1 + (offsets.real**2 + offsets.imag**2)))
        points += attraction
        np.subtract.at(points, neighbors, attraction / 2)
        # Cyclic shifts of one permutation serve as the negative samples.
        shuffled = points[permutation]
        for shift in rng.integers(n_points, size=_N_NEGATIVE_SAMPLES):
            offsets = points - np.roll(shuffled, shift)
            squared_distances = offsets.real**2 + offsets.imag**2
            points += offsets * (2 * learning_rate / ((0.1 + squared_distances) * (1 + squared_distances)))
    coordinates = points.view(np.float32).reshape(-1, 2)
    coordinates = coordinates - (coordinates.min(axis=0) + coordinates.max(axis=0)) / 2
    return (coordinates / (2 * np.abs(coordinates).max() + 1e-9) + 0.5)[similarity.image_to_row]
