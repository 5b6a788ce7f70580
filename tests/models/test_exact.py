"""The closed forms of LDA against enumeration, SciPy and the Polya urn."""

import re
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy.special import gammaln, logsumexp
from scipy.stats import dirichlet, dirichlet_multinomial

from tests.models.support import compute_urn_log_joint, make_corpus, sample_synthetic_corpus
from vwlda.errors import SettingError
from vwlda.models import exact
from vwlda.models.counts import part_counts

CORPUS = replace(make_corpus([[0, 2, 2], [], [1, 2]], 3), parts=np.array([0, 1, 1, 1, 0], np.int32))
WORD_COUNTS, IMAGE_COUNTS = COUNTS = part_counts(CORPUS, 2)
parametrize_priors = pytest.mark.parametrize(
    ("alpha", "beta"), [(0.5, 0.01), (np.array([0.2, 3.0]), np.array([0.1, 1.0, 7.0]))], ids=["scalar", "vector"]
)


def count_modified_corpus(**token_fields):
    return part_counts(replace(CORPUS, **{name: np.array(values) for name, values in token_fields.items()}), 2)


def compute_collapsed_log_joint(counts, alpha, beta):
    word_counts, image_counts = counts
    return exact.collapsed_log_likelihood(word_counts, beta) + exact.collapsed_log_prior(image_counts, alpha)


def sample_parameters():
    """Return a random `word_given_part` and random `proportions` for CORPUS."""
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.ones(3), 2), rng.dirichlet(np.ones(2), 3)


@parametrize_priors
def test_collapsed_prior_sums_to_one_over_assignments(alpha, beta):
    all_counts = [count_modified_corpus(parts=parts) for parts in product(range(2), repeat=5)]
    log_priors = [exact.collapsed_log_prior(image_counts, alpha) for _, image_counts in all_counts]
    assert logsumexp(log_priors) == pytest.approx(0, abs=1e-9)


@parametrize_priors
def test_collapsed_likelihood_sums_to_one_over_word_sequences(alpha, beta):
    all_counts = [count_modified_corpus(words=words) for words in product(range(3), repeat=5)]
    log_likelihoods = [exact.collapsed_log_likelihood(word_counts, beta) for word_counts, _ in all_counts]
    assert logsumexp(log_likelihoods) == pytest.approx(0, abs=1e-9)


@parametrize_priors
def test_collapsed_terms_match_dirichlet_multinomial_without_coefficient(alpha, beta):
    def compute_expected(counts, prior):
        return sum(
            dirichlet_multinomial.logpmf(row, prior * np.ones(len(row)), row.sum())
            - (gammaln(row.sum() + 1) - gammaln(row + 1).sum())
            for row in counts[counts.any(1)]
        )

    log_likelihood = exact.collapsed_log_likelihood(WORD_COUNTS, beta)
    assert log_likelihood == pytest.approx(compute_expected(WORD_COUNTS, beta), abs=1e-9)
    log_prior = exact.collapsed_log_prior(IMAGE_COUNTS, alpha)
    assert log_prior == pytest.approx(compute_expected(IMAGE_COUNTS, alpha), abs=1e-9)


@parametrize_priors
def test_collapsed_joint_matches_polya_urn(alpha, beta):
    priors = alpha * np.ones(2), beta * np.ones(3)
    expected = compute_urn_log_joint(CORPUS.image_indices, CORPUS.words, CORPUS.parts, *priors)
    assert compute_collapsed_log_joint(COUNTS, alpha, beta) == pytest.approx(expected, abs=1e-9)


@parametrize_priors
def test_predictive_sums_to_one(alpha, beta):
    for image_row in IMAGE_COUNTS:
        assert logsumexp(exact.log_predictive(WORD_COUNTS, image_row, alpha, beta)) == pytest.approx(0, abs=1e-12)


@parametrize_priors
def test_predictive_is_ratio_of_collapsed_joints(alpha, beta):
    for token, (image, word) in enumerate(zip(CORPUS.image_indices, CORPUS.words, strict=True)):
        is_other_token = np.arange(5) != token
        word_counts, image_counts = part_counts(CORPUS.select_tokens(is_other_token), 2)
        log_marginal = compute_collapsed_log_joint((word_counts, image_counts), alpha, beta)
        log_predictive = exact.log_predictive(word_counts, image_counts[image], alpha, beta)
        for part in range(2):
            counts = count_modified_corpus(parts=np.where(is_other_token, CORPUS.parts, part))
            expected = compute_collapsed_log_joint(counts, alpha, beta) - log_marginal
            assert log_predictive[part, word] == pytest.approx(expected, abs=1e-9)


@parametrize_priors
def test_joint_matches_generative_process(alpha, beta):
    word_given_part, proportions = sample_parameters()
    expected = sum(dirichlet.logpdf(row, beta * np.ones(3)) for row in word_given_part)
    expected += sum(dirichlet.logpdf(row, alpha * np.ones(2)) for row in proportions)
    expected += np.log(proportions[CORPUS.image_indices, CORPUS.parts]).sum()
    expected += np.log(word_given_part[CORPUS.parts, CORPUS.words]).sum()
    assert exact.log_joint(word_given_part, proportions, *COUNTS, alpha, beta) == pytest.approx(expected, abs=1e-9)


@parametrize_priors
def test_joint_is_posterior_times_collapsed_joint(alpha, beta):
    arguments = (*sample_parameters(), *COUNTS, alpha, beta)
    difference = exact.log_joint(*arguments) - exact.log_posterior(*arguments)
    assert difference == pytest.approx(compute_collapsed_log_joint(COUNTS, alpha, beta), abs=1e-9)


def test_posterior_adds_counts_to_priors():
    word_posterior, image_posterior = exact.posterior(*COUNTS, [1, 2], 0.5)
    assert word_posterior.tolist() == [[1.5, 0.5, 1.5], [0.5, 1.5, 2.5]]
    assert image_posterior.tolist() == [[2, 4], [1, 2], [2, 3]]


def test_zero_probability_affects_joint_only_with_nonzero_count():
    proportions = np.full((3, 2), 0.5)
    assert np.isfinite(exact.log_joint(np.array([[0.5, 0, 0.5], [0, 0.5, 0.5]]), proportions, *COUNTS, 1, 1))
    assert exact.log_joint(np.array([[0, 0.5, 0.5], [0, 0.5, 0.5]]), proportions, *COUNTS, 1, 1) == -np.inf


def test_collapsed_terms_accumulate_over_batches():
    _, corpus = sample_synthetic_corpus(20)
    batch_counts = [part_counts(corpus.select_images(images), 4) for images in np.split(np.arange(20), [3, 11])]
    total = exact.collapsed_log_likelihood(sum(word_counts for word_counts, _ in batch_counts), 0.1)
    total += sum(exact.collapsed_log_prior(image_counts, 0.3) for _, image_counts in batch_counts)
    expected = compute_urn_log_joint(corpus.image_indices, corpus.words, corpus.parts, [0.3] * 4, [0.1] * 60)
    assert total == pytest.approx(expected)


@pytest.mark.parametrize(
    ("counts", "prior"), [(IMAGE_COUNTS, 0), (IMAGE_COUNTS, np.nan), (IMAGE_COUNTS, [1, 1, 1]), (-IMAGE_COUNTS, 1)]
)
def test_invalid_priors_and_counts_are_rejected(counts, prior):
    with pytest.raises(SettingError):
        exact.collapsed_log_prior(counts, prior)


def test_documentation_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/lda.md").read_text("utf-8"), re.S)
    assert examples
    for example in examples:
        exec(example, {})
