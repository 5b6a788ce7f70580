"""The special functions, count blocks and Dirichlet routines against SciPy and dense arithmetic."""

import numpy as np
import pytest
from scipy import optimize, sparse, special, stats

from tests.models.support import make_corpus, sample_synthetic_corpus, to_count_matrix
from vwlda.errors import VwldaError
from vwlda.models.math import count_blocks, dirichlet
from vwlda.models.math.count_blocks import CountBlock, WordCounts, iter_block_counts
from vwlda.models.math.special import compute_digamma, compute_log_gamma


def to_dense_matrix(word_counts, n_words):
    csr_arrays = word_counts.counts, word_counts.words, word_counts.offsets
    return sparse.csr_array(csr_arrays, (len(word_counts), n_words)).toarray()


@pytest.mark.parametrize(
    ("function", "reference"), [(compute_digamma, special.digamma), (compute_log_gamma, special.gammaln)]
)
def test_special_functions_match_scipy(function, reference):
    values = np.geomspace(1e-8, 1e15, 3000).reshape(30, 100)
    for x in (values, values.T, values[::2, ::3], 2.5):
        np.testing.assert_allclose(function(x), reference(x), rtol=1e-11, atol=1e-11)


def test_word_counts_from_corpus_dense_and_sparse_input_agree():
    corpus = make_corpus([[], [4, 1, 4, 4], [], [0, 1, 2, 3, 4, 0], []], 6)
    dense_matrix = to_count_matrix(corpus)
    duplicate_entries = sparse.csr_array((np.ones(10), corpus.words, corpus.offsets), dense_matrix.shape)
    for word_counts in (
        WordCounts.from_corpus(corpus),
        *map(WordCounts.from_matrix, (dense_matrix, duplicate_entries)),
    ):
        assert np.array_equal(to_dense_matrix(word_counts, 6), dense_matrix)
        assert (len(word_counts.words), word_counts.token_counts.tolist()) == (7, [0, 4, 0, 6, 0])
    assert duplicate_entries.nnz == 10, "the input matrix must not be modified"


@pytest.mark.parametrize("count", [-1, np.nan, np.inf, 1e300])
def test_out_of_range_counts_are_rejected(count):
    with pytest.raises(VwldaError, match="Counts must be"):
        WordCounts.from_matrix(np.array([[1, count]]))


@pytest.mark.parametrize("batch_boundaries", [[], [1, 1, 5]])
def test_blocks_end_at_image_or_token_limit(batch_boundaries, monkeypatch):
    monkeypatch.setattr(count_blocks, "MAX_BLOCK_IMAGES", 3)
    monkeypatch.setattr(count_blocks, "BLOCK_TOKEN_THRESHOLD", 10)
    batches = np.split(np.array([[1], [0], [2], [20], [4], [6], [1]]), batch_boundaries)
    blocks = iter_block_counts(map(WordCounts.from_matrix, batches))
    assert [block.token_counts.tolist() for block in blocks] == [[1, 0, 2], [20], [4, 6], [1]]


@pytest.mark.parametrize(("min_density", "layout"), [(0, np.ndarray), (1, WordCounts)], ids=["dense", "sparse"])
def test_count_block_round_trip(min_density, layout, monkeypatch):
    monkeypatch.setattr(count_blocks, "DENSE_BLOCK_MIN_DENSITY", min_density)
    _, corpus = sample_synthetic_corpus(20, 5, n_words=200)
    block = CountBlock.from_word_counts(WordCounts.from_corpus(corpus))
    assert isinstance(block.counts, layout)
    assert np.array_equal(to_dense_matrix(block.to_word_counts(), 200), to_count_matrix(corpus))


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_fitted_prior_maximizes_evidence(is_symmetric):
    rng = np.random.default_rng(0)
    counts = rng.multinomial(30, rng.dirichlet([0.2, 0.5, 1.5], 200))

    def compute_loss(log_prior):
        return -stats.dirichlet_multinomial.logpmf(counts, np.exp(log_prior) * np.ones(3), 30).sum()

    expected = np.exp(optimize.minimize(compute_loss, np.zeros(1 if is_symmetric else 3)).x)
    prior = dirichlet.fit_dirichlet_prior(counts, np.ones(3), max_steps=500, is_symmetric=is_symmetric)
    np.testing.assert_allclose(prior, expected * np.ones(3), rtol=0.01)


@pytest.mark.parametrize("scale", [1e-8, 0.3, 50])
def test_dirichlet_sample_moments_match_scipy(scale):
    concentration = scale * np.array([1.0, 2, 5])
    samples = dirichlet.sample_dirichlet(np.tile(concentration, (20_000, 1)), np.random.default_rng(0))
    np.testing.assert_allclose(samples.mean(0), stats.dirichlet.mean(concentration), atol=0.01)
    np.testing.assert_allclose(samples.var(0), stats.dirichlet.var(concentration), rtol=0.06)


def test_categorical_sample_frequencies_match_probabilities():
    probabilities = np.array([[0, 0.3, 0.7, 0], [1, 0, 0, 0], [0.1, 0.2, 0, 0.7]])
    row_indices = np.tile(np.arange(3), 20_000)
    samples = dirichlet.sample_categorical(probabilities, row_indices, np.random.default_rng(0))
    frequencies = np.array([np.bincount(samples[row_indices == row], minlength=4) for row in range(3)]) / 20_000
    np.testing.assert_allclose(frequencies, probabilities, rtol=0.06)
