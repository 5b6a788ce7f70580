"""The linkage of parts, its cuts, and the boundary contrast that modifies it."""

from itertools import combinations

import numpy as np
import pytest

from vwlda.core.linalg import normalize_rows
from vwlda.segmentation.dendrogram import (
    LINKAGE_INVERSE_TEMPERATURE,
    LINKAGE_SIZE_EXPONENT,
    Dendrogram,
    compute_linkage,
)
from vwlda.segmentation.part_similarity import compute_boundary_contrast
from vwlda.segmentation.superpixels import Superpixels


@pytest.mark.parametrize("seed", range(3))
def test_linkage_matches_brute_force_search(seed):
    rng = np.random.default_rng(seed)
    embeddings = normalize_rows(rng.standard_normal((14, 4)))
    sizes = rng.random(14)
    similarities = np.exp(LINKAGE_INVERSE_TEMPERATURE * embeddings @ embeddings.T)

    def score_merge(cluster_pair):
        first_sizes, second_sizes = (sizes[members] for members in cluster_pair)
        mean = first_sizes @ similarities[np.ix_(*cluster_pair)] @ second_sizes / first_sizes.sum() / second_sizes.sum()
        return mean * (1 / first_sizes.sum() + 1 / second_sizes.sum()) ** LINKAGE_SIZE_EXPONENT

    clusters = [[part] for part in range(14)]
    expected = []
    while len(clusters) > 1:
        target, source = max(combinations(clusters, 2), key=score_merge)
        expected.append([target[0], source[0]])
        clusters.remove(source)
        target.extend(source)
    merges, _ = compute_linkage(embeddings @ embeddings.T, sizes)
    assert merges.tolist() == expected


def test_cuts_are_nested_and_sorted_by_size():
    rng = np.random.default_rng(0)
    embeddings = normalize_rows(rng.standard_normal((100, 60)))
    dendrogram = Dendrogram.from_similarities(embeddings @ embeddings.T, rng.random(100))
    assert dendrogram.n_objects == 20
    for n_objects in (1, 2, 7, 50, 99):
        coarse = dendrogram.with_object_count(n_objects).part_to_object
        fine = dendrogram.with_object_count(n_objects + 1).part_to_object
        assert len(set(coarse)) == n_objects
        assert len(set(zip(coarse, fine, strict=True))) == n_objects + 1
        assert (np.diff(np.bincount(coarse, dendrogram.part_sizes)) <= 0).all()


def test_default_cut_recovers_separated_clusters():
    labels = np.arange(30) % 5
    embeddings = normalize_rows(np.eye(8)[labels] + 0.1 * np.random.default_rng(0).standard_normal((30, 8)))
    dendrogram = Dendrogram.from_similarities(embeddings @ embeddings.T, np.ones(30))
    assert dendrogram.n_objects == len(set(zip(dendrogram.part_to_object, labels, strict=True))) == 5


def test_boundary_contrast_matches_its_formula():
    rng = np.random.default_rng(0)
    thumbnails = rng.integers(1, 256, (3, 16, 16, 3), np.uint8).repeat(4, axis=1).repeat(4, axis=2) // 4 + 1
    thumbnails[0, :20] = 0
    images = [Superpixels.from_thumbnail(thumbnail) for thumbnail in thumbnails]
    parts = rng.integers(0, 4, (3, 256))
    adjacencies = []
    for image, image_parts in zip(images, parts, strict=True):
        for first, second in combinations(np.flatnonzero(image.areas).tolist(), 2):
            if abs(first // 16 - second // 16) + abs(first % 16 - second % 16) == 1:
                distance = np.linalg.norm(image.colors[first] - image.colors[second])
                adjacencies.append(({image_parts[first], image_parts[second]}, 1 - np.exp(-(distance**2) / 200)))
    mean_contrast = np.mean([contrast for _, contrast in adjacencies])
    contrast_matrix = compute_boundary_contrast(images, parts, 5)
    for pair in combinations(range(5), 2):
        residuals = [contrast - mean_contrast for part_pair, contrast in adjacencies if part_pair == set(pair)]
        expected = sum(residuals) / (len(residuals) + 30)
        assert contrast_matrix[pair] == contrast_matrix[pair[::-1]] == pytest.approx(expected, abs=1e-6)


def test_boundary_contrast_delays_a_merge():
    embeddings = normalize_rows(np.array([[1, 0.0], [1, 0.4], [1, 0.9]]))
    contrast = np.zeros((3, 3))
    contrast[0, 1] = contrast[1, 0] = 0.5
    assert Dendrogram.from_similarities(
        embeddings @ embeddings.T, np.ones(3), 2, -contrast
    ).part_to_object.tolist() == [0, 0, 1]
    assert Dendrogram.from_similarities(embeddings @ embeddings.T, np.ones(3), 2, contrast).part_to_object.tolist() == [
        1,
        0,
        0,
    ]
