"""Similarity between the images of one collection, by diffusion of their embeddings on a nearest-neighbor graph.

The cosine of two embeddings retrieves the same instance well. It retrieves the same category better after the whitened
embeddings X have been smoothed toward those of their neighbors, by a few iterations of

    Z <- (1 - DIFFUSION_ALPHA) X + DIFFUSION_ALPHA P Z,

where P is the row-stochastic transition matrix of the graph, in which mutual neighbors have most of the weight. The
similarity is a weighted mean of the cosine of the embeddings and the cosine of the rows of Z.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from vwlda.analysis.neighbors import Neighbors, build_knn_graph, find_nearest_neighbors
from vwlda.core.linalg import normalize_rows
from vwlda.core.parallel import SERIAL_EXECUTOR, Executor
from vwlda.core.pca import compute_whitening_matrix

DIFFUSION_ALPHA = 0.8
DIFFUSED_SCORE_WEIGHT = 0.6  # the weight of the diffused cosine in the similarity
_DIFFUSION_STEPS = 6
_MAX_GRAPH_NEIGHBORS = 15
_NON_MUTUAL_EDGE_WEIGHT = 0.1
_WHITENED_DIM = 64
# Components are divided by their variance to this power, so that fine differences count as well as the coarsest.
_WHITENING_EXPONENT = 0.35
_IMAGES_PER_COMPONENT = 60  # One more component is whitened for every this many images.


@dataclass(frozen=True)
class DiffusedSimilarity:
    """The diffused embeddings of a collection.

    The arrays have one row per distinct embedding, sorted by its bytes. Neither the order of the images nor exact
    duplicates therefore affect any similarity.
    """

    image_to_row: np.ndarray  # (n_images,): each image's row in the other arrays
    unit_embeddings: np.ndarray
    whitening_matrix: np.ndarray
    knn_graph: Neighbors  # of the whitened embeddings
    diffused_embeddings: np.ndarray  # unit rows

    @classmethod
    def from_embeddings(cls, embeddings: np.ndarray, executor: Executor = SERIAL_EXECUTOR) -> Self:
        """Diffuse (n_images, n_dims) `embeddings`, of which there must be at least one."""
        row_bytes = np.ascontiguousarray(embeddings).view(f"V{embeddings[0].nbytes}").ravel()
        _, unique_indices, image_to_row = np.unique(row_bytes, return_index=True, return_inverse=True)
        unit_embeddings = normalize_rows(embeddings[unique_indices].astype(np.float32))
        n_whitened = len(unit_embeddings) // _IMAGES_PER_COMPONENT + 1
        whitening_matrix = compute_whitening_matrix(unit_embeddings, _WHITENED_DIM, n_whitened, _WHITENING_EXPONENT)
        whitened = diffused = normalize_rows(unit_embeddings @ whitening_matrix)
        knn_graph = build_knn_graph(whitened, min(_MAX_GRAPH_NEIGHBORS, int(0.6 * len(whitened) ** 0.5)), executor)
        transition_matrix = _build_transition_matrix(knn_graph)
        for _ in range(_DIFFUSION_STEPS):
            diffused = (1 - DIFFUSION_ALPHA) * whitened + DIFFUSION_ALPHA * (transition_matrix @ diffused)
        return cls(image_to_row, unit_embeddings, whitening_matrix, knn_graph, normalize_rows(diffused))

    @property
    def similarity_vectors(self) -> np.ndarray:
        """One unit vector per image, such that the inner product of two is their similarity."""
        return _concatenate_weighted_embeddings(self.unit_embeddings, self.diffused_embeddings)[self.image_to_row]

    def compute_query_vectors(self, embeddings: np.ndarray, executor: Executor = SERIAL_EXECUTOR) -> np.ndarray:
        """Return the `similarity_vectors` of other images, by one diffusion step from their nearest members."""
        unit_queries = normalize_rows(embeddings.astype(np.float32))
        whitened = normalize_rows(unit_queries @ self.whitening_matrix)
        members = normalize_rows(self.unit_embeddings @ self.whitening_matrix)
        neighbors = find_nearest_neighbors(whitened, members, max(self.knn_graph.indices.shape[1], 1), executor)
        weights = _build_rank_weight_matrix(neighbors, len(members))
        neighbor_term = DIFFUSION_ALPHA * (weights @ self.diffused_embeddings) / weights.sum(axis=1)[:, None]
        diffused = normalize_rows((1 - DIFFUSION_ALPHA) * whitened + neighbor_term)
        # A query that is itself in the collection gets the same diffused embedding as that member.
        is_member = neighbors.scores[:, 0] > 0.999
        diffused[is_member] = self.diffused_embeddings[neighbors.indices[is_member, 0]]
        return _concatenate_weighted_embeddings(unit_queries, diffused)


def _concatenate_weighted_embeddings(unit_embeddings: np.ndarray, diffused: np.ndarray) -> np.ndarray:
    return np.hstack([(1 - DIFFUSED_SCORE_WEIGHT) ** 0.5 * unit_embeddings, DIFFUSED_SCORE_WEIGHT**0.5 * diffused])


def _build_rank_weight_matrix(neighbors: Neighbors, n_columns: int) -> csr_array:
    """Return sparse (n_queries, n_columns) weights, which fall from 1 for the first neighbor to 1/5 for the last."""
    n_queries, k = neighbors.indices.shape
    weights = np.tile(1 / np.linspace(1, 5, k, dtype=np.float32), n_queries)
    return csr_array((weights, neighbors.indices.flatten(), k * np.arange(n_queries + 1)), (n_queries, n_columns))


def _build_transition_matrix(knn_graph: Neighbors) -> csr_array:
    weights = _build_rank_weight_matrix(knn_graph, len(knn_graph.indices))
    weights = (weights * weights.T).sqrt() + _NON_MUTUAL_EDGE_WEIGHT * (weights + weights.T)
    return csr_array(weights / np.maximum(weights.sum(axis=1), 1e-9)[:, None], dtype=np.float32)
