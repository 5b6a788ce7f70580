"""Held-out perplexity by document completion."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.models.support import fit_lda, make_corpus, sample_synthetic_corpus, to_count_matrix
from vwlda.models.evaluation.perplexity import (
    compute_perplexity,
    score_count_matrix,
    score_document_completion,
    split_tokens,
)
from vwlda.models.lda.model import LdaModel

TRUE_MODEL, CORPUS = sample_synthetic_corpus(500, n_words=100, n_parts=5)
TRAIN_CORPUS, TEST_CORPUS = CORPUS.select_images(np.arange(400)), CORPUS.select_images(np.arange(400, 500))
WORD_FREQUENCIES = to_count_matrix(TRAIN_CORPUS).sum(0) + 0.1


def test_split_tokens_halves_images_at_random():
    observed, held_out = split_tokens(TEST_CORPUS, 0)
    assert np.array_equal(to_count_matrix(observed) + to_count_matrix(held_out), to_count_matrix(TEST_CORPUS))
    assert np.array_equal(held_out.token_counts, TEST_CORPUS.token_counts // 2)
    assert not np.array_equal(held_out.words, split_tokens(TEST_CORPUS, 1)[1].words)
    assert split_tokens(make_corpus([range(1000)], 1000), 0)[1].words.mean() == pytest.approx(500, abs=30)


def test_scores_are_independent_of_batch():
    images = np.array([41, 7])
    expected = np.array(score_document_completion(TRUE_MODEL, TEST_CORPUS, 3, WORD_FREQUENCIES))[:, images]
    actual = score_document_completion(TRUE_MODEL, TEST_CORPUS.select_images(images), 3, WORD_FREQUENCIES)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_baseline_equals_model_with_one_part():
    model, _ = fit_lda(TRAIN_CORPUS, parts=1, beta=0.1)
    scores, baseline_scores, _ = score_document_completion(model, TEST_CORPUS, 0, WORD_FREQUENCIES)
    np.testing.assert_allclose(scores, baseline_scores, rtol=1e-6)


def test_held_out_words_do_not_leak_into_proportions():
    """With one part per word and no repeated word, a model could beat the baseline only through leakage."""
    model = LdaModel(np.eye(20), np.full(20, 0.1), np.ones(20), np.empty((0, 0)))
    corpus = make_corpus([range(4)], 20)
    scores, baseline_scores, token_counts = score_document_completion(model, corpus, 0, np.ones(20))
    assert compute_perplexity(baseline_scores, token_counts) == pytest.approx(20)
    assert compute_perplexity(scores, token_counts) == pytest.approx((2 + 20 * 0.1) / 0.1, rel=1e-4)


def test_images_with_fewer_than_two_tokens_are_not_scored():
    corpus = make_corpus([[], [3]], 100)
    scores, baseline_scores, token_counts = score_document_completion(TRUE_MODEL, corpus, 0, WORD_FREQUENCIES)
    assert scores.tolist() == baseline_scores.tolist() == token_counts.tolist() == [0, 0]
    assert math.isnan(compute_perplexity(scores, token_counts))


def test_perplexity_plateaus_at_true_part_count():
    def evaluate_model(model):
        scores, _, token_counts = score_document_completion(model, TEST_CORPUS, 0, WORD_FREQUENCIES)
        return compute_perplexity(scores, token_counts)

    models = [fit_lda(TRAIN_CORPUS, parts=n_parts)[0] for n_parts in (1, 2, 3, 4, 5, 7, 10)]
    perplexities = np.array([evaluate_model(model) for model in models])
    assert (perplexities[1:5] < 0.95 * perplexities[:4]).all()
    assert perplexities[4] == pytest.approx(evaluate_model(TRUE_MODEL), rel=0.01)
    np.testing.assert_allclose(perplexities[5:], perplexities[4], rtol=0.05)


def test_count_matrix_scores_support_fractional_counts():
    true_model, corpus = sample_synthetic_corpus(200)
    matrix = to_count_matrix(corpus)
    sorted_corpus = make_corpus([np.repeat(np.arange(60), row.astype(int)) for row in matrix], 60)
    scores, _, token_counts = score_document_completion(true_model, sorted_corpus, 0, np.ones(60))
    assert score_count_matrix(true_model, matrix, 0) == pytest.approx(scores.sum() / token_counts.sum())
    for fractional_matrix in (0.7 * matrix, matrix / matrix.sum(1, keepdims=True), 1e-3 * matrix):
        assert -2 * np.log(60) < score_count_matrix(true_model, fractional_matrix, 0) < -1
    smoothed_model = replace(true_model, word_given_part=(true_model.word_given_part + 1 / 60) / 2)
    assert score_count_matrix(smoothed_model, 0.7 * matrix, 0) < score_count_matrix(true_model, 0.7 * matrix, 0)
    uniform_model = replace(true_model, word_given_part=np.full((4, 60), 1 / 60))
    assert score_count_matrix(uniform_model, 0.01 * matrix, 0) == pytest.approx(-np.log(60))
    assert np.isnan(score_count_matrix(true_model, np.eye(60), 0))
