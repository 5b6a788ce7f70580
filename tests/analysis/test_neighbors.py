"""Exact and inverted-file (IVF) nearest-neighbor search."""

import numpy as np
import pytest

from tests.analysis.support import make_clustered_embeddings
from vwlda.analysis import neighbors
from vwlda.analysis.neighbors import build_knn_graph, find_nearest_neighbors
from vwlda.core.parallel import open_thread_pool


def search_by_brute_force(vectors, k):
    rankings = np.argsort(-(vectors.astype(float) @ vectors.T))
    return [ranking[ranking != index][:k].tolist() for index, ranking in enumerate(rankings)]


@pytest.mark.parametrize(("n_vectors", "k"), [(1, 3), (2, 3), (300, 1), (1100, 4), (701, 9)])
def test_small_graph_matches_brute_force_search(n_vectors, k):
    vectors, _ = make_clustered_embeddings(n_vectors, 5)
    indices, scores = build_knn_graph(vectors, k)
    assert indices.tolist() == search_by_brute_force(vectors, k)
    np.testing.assert_allclose(scores, (vectors[:, None] * vectors[indices]).sum(axis=2), atol=1e-5, rtol=0)


def test_graph_of_equal_vectors_has_no_self_loops():
    graph = build_knn_graph(np.tile(np.float32([1, 0]), (30, 1)), 3)
    assert (graph.indices != np.arange(30)[:, None]).all()


def test_ivf_search_has_high_recall_and_is_independent_of_thread_count(monkeypatch):
    vectors, _ = make_clustered_embeddings(5000, 40, noise_std=1)
    exact = find_nearest_neighbors(vectors, vectors, 5)
    monkeypatch.setattr(neighbors, "MAX_EXACT_SEARCH_ROWS", 100)
    monkeypatch.setattr(neighbors, "_IVF_LIST_SIZE", 64)
    with open_thread_pool(1):
        approximate = find_nearest_neighbors(vectors, vectors, 5)
    recall = (approximate.indices[:, :, None] == exact.indices[:, None]).any(axis=2).mean()
    assert 0.97 < recall < 1
    with open_thread_pool(2) as executor:
        assert np.array_equal(find_nearest_neighbors(vectors, vectors, 5, executor).scores, approximate.scores)


def test_ivf_search_returns_k_neighbors_from_short_lists(monkeypatch):
    vectors, _ = make_clustered_embeddings(1100, 30)
    monkeypatch.setattr(neighbors, "MAX_EXACT_SEARCH_ROWS", 100)
    monkeypatch.setattr(neighbors, "_IVF_LIST_SIZE", 40)
    monkeypatch.setattr(neighbors, "_IVF_N_PROBE", 1)
    assert {len(set(indices)) for indices in find_nearest_neighbors(vectors, vectors, 40).indices} == {40}
