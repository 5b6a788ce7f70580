"""Diffused similarity, and the clusters and the layout that are computed from it."""

import numpy as np
import pytest
from sklearn.metrics import silhouette_score

from tests.analysis.support import is_same_partition, make_clustered_embeddings
from vwlda.analysis.clusters import cluster_images, compute_silhouette_score
from vwlda.analysis.layout import compute_umap_layout
from vwlda.analysis.neighbors import build_knn_graph
from vwlda.analysis.similarity import DiffusedSimilarity
from vwlda.core.linalg import normalize_rows


def test_diffusion_improves_precision_and_is_independent_of_order():
    embeddings, labels = make_clustered_embeddings(600, 6, noise_std=1.8)

    def compute_precision(vectors):
        return np.mean(labels[build_knn_graph(vectors, 20).indices] == labels[:, None])

    similarity = DiffusedSimilarity.from_embeddings(embeddings)
    whitened = normalize_rows(embeddings @ similarity.whitening_matrix)
    assert compute_precision(similarity.similarity_vectors) > compute_precision(whitened) + 0.05
    permutation = np.random.default_rng(0).permutation(600)
    permuted_similarity = DiffusedSimilarity.from_embeddings(embeddings[permutation])
    assert np.array_equal(permuted_similarity.similarity_vectors, similarity.similarity_vectors[permutation])


def test_silhouette_matches_scikit_learn():
    embeddings, labels = make_clustered_embeddings(90, 4, noise_std=1.5)
    labels[0] = 4  # a singleton cluster
    expected = silhouette_score(embeddings, labels, metric="cosine")
    assert compute_silhouette_score(embeddings, labels) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("n_clusters", [2, 5, 12])
def test_planted_clusters_and_their_count_are_recovered(n_clusters):
    embeddings, labels = make_clustered_embeddings(480, n_clusters, noise_std=0.5)
    assert is_same_partition(cluster_images(DiffusedSimilarity.from_embeddings(embeddings)).cluster_ids, labels)


def test_layout_preserves_clusters():
    embeddings, labels = make_clustered_embeddings(500, 10)
    coordinates = compute_umap_layout(DiffusedSimilarity.from_embeddings(embeddings))
    assert 0 <= coordinates.min() < coordinates.max() <= 1
    distances = np.linalg.norm(coordinates[:, None] - coordinates, axis=2)
    assert np.mean(labels[np.argsort(distances)[:, 1:11]] == labels[:, None]) > 0.98


def test_layout_of_one_image_is_finite():
    embeddings, _ = make_clustered_embeddings(1, 1)
    assert np.isfinite(compute_umap_layout(DiffusedSimilarity.from_embeddings(embeddings))).all()
