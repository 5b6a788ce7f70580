"""Anomaly maps against a token-by-token reference implementation."""

import numpy as np
import pytest

from vwlda.analysis.anomaly_map import (
    SPATIAL_PSEUDOCOUNT,
    AnomalyMapModel,
    compute_local_means,
    compute_position_weight,
    count_quantization_errors,
    count_words_per_cell,
)
from vwlda.core.corpus import Corpus

N_IMAGES, N_WORDS = 20, 9


@pytest.fixture(scope="module")
def corpus():
    rng = np.random.default_rng(0)
    return Corpus(N_WORDS, np.arange(0, 6001, 300), rng.integers(0, N_WORDS, 6000), rng.random((6000, 2), np.float32))


def list_cell_word_pairs(corpus, image_index):
    """Return (cell of the 12 x 12 count grid, word) for each token of one image."""
    image = corpus.select_images(np.array([image_index]))
    return [(int(y * 12) * 12 + int(x * 12), word) for (x, y), word in zip(image.positions, image.words, strict=True)]


def count_by_brute_force(corpus, image_indices):
    counts = np.zeros((144, N_WORDS), int)
    for image_index in image_indices:
        for pair in set(list_cell_word_pairs(corpus, image_index)):
            counts[pair] += 1
    return counts


def compute_held_out_rarity(counts):
    return -np.log((counts + SPATIAL_PSEUDOCOUNT) / (N_IMAGES - 1 + 2 * SPATIAL_PSEUDOCOUNT))


def test_word_is_counted_once_per_image_and_cell(corpus):
    assert np.array_equal(count_words_per_cell(corpus), count_by_brute_force(corpus, range(N_IMAGES)))


def test_training_image_is_scored_leave_one_out(corpus):
    counts = count_words_per_cell(corpus)
    training_rarities = np.repeat(compute_held_out_rarity(np.maximum(counts - 1.0, 0)).ravel(), counts.ravel())
    rarities = compute_held_out_rarity(count_by_brute_force(corpus, range(1, N_IMAGES)))
    scores = (rarities - training_rarities.mean()) / max(training_rarities.std(), 0.5)
    kernel = np.exp(-0.5 * (np.subtract.outer(np.arange(24), np.arange(24)) / 0.7) ** 2)
    kernel /= kernel.sum(axis=1, keepdims=True)
    image = corpus.select_images(np.array([0]))
    score_sums, weight_sums = np.zeros((2, 24, 24))
    for (x, y), pair in zip(image.positions, list_cell_word_pairs(corpus, 0), strict=True):
        weights = np.outer(kernel[:, int(y * 24)], kernel[:, int(x * 24)])
        score_sums += scores[pair] * weights
        weight_sums += weights

    word_to_descriptor = np.zeros(N_WORDS, np.int32)
    model = AnomalyMapModel(N_IMAGES, word_to_descriptor, counts, count_quantization_errors(corpus, word_to_descriptor))
    (anomaly_map,) = model.compute_anomaly_maps(image, None, np.array([True]))
    assert anomaly_map == pytest.approx(score_sums / (weight_sums + 1), abs=1e-4)


def test_local_means_are_computed_separately_for_each_map(corpus):
    scores, word_to_map = np.random.default_rng(1).normal(size=6000).astype(np.float32), np.arange(N_WORDS) % 2
    kernel = np.exp(-0.5 * (np.subtract.outer(np.arange(24), np.arange(24)) / 0.7) ** 2)
    kernel /= kernel.sum(axis=1, keepdims=True)
    score_sums, weight_sums = np.zeros((2, 2, 24, 24))
    for token in range(300, 600):
        x, y = corpus.positions[token]
        weights = np.outer(kernel[:, int(y * 24)], kernel[:, int(x * 24)])
        score_sums[corpus.words[token] % 2] += scores[token] * weights
        weight_sums[corpus.words[token] % 2] += weights
    maps = compute_local_means(corpus, scores, word_to_map, 0.2)
    assert maps[1] == pytest.approx(score_sums / (weight_sums + 0.2), abs=1e-4)


@pytest.mark.parametrize(("n_words_per_cell", "expected_weight"), [(16, 0), (4, 0.5**0.5), (1, 1)])
def test_position_weight_is_the_root_of_the_explained_entropy(n_words_per_cell, expected_weight):
    rng = np.random.default_rng(0)
    cell_blocks, word_blocks = np.arange(144) % (16 // n_words_per_cell), np.arange(16) // n_words_per_cell
    counts = rng.poisson(30, (144, 16)) * np.equal.outer(cell_blocks, word_blocks)
    assert compute_position_weight(counts, np.zeros(16, np.int32)) == pytest.approx(expected_weight, abs=0.03)
