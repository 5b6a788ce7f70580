"""The Gibbs samplers against an enumerated posterior, and their burn-in, checkpoints and diagnostics."""

import json
from collections import Counter
from itertools import product

import numpy as np
import pytest

from tests.models.support import (
    RecordingCheckpoint,
    compute_urn_log_joint,
    fit_lda,
    is_bit_identical,
    make_context,
    make_corpus,
    sample_synthetic_corpus,
)
from vwlda import limits
from vwlda.core.parallel import SERIAL_EXECUTOR, open_thread_pool
from vwlda.errors import SettingError, VwldaError
from vwlda.models.lda import diagnostics, gibbs, sweeps
from vwlda.models.lda.model import LdaModel
from vwlda.models.lda.priors import DirichletPriors
from vwlda.models.math.count_blocks import WordCounts, build_count_blocks
from vwlda.models.math.dirichlet import compute_posterior_mean
from vwlda.options.fitting import FitSettings

# Equal words are adjacent within each image, so the samplers keep this token order.
CORPUS = make_corpus([[0, 0, 1], [], [1, 2]], 3)
ALPHA, BETA = np.array([0.9, 0.5]), np.array([0.4, 0.7, 0.3])
FIXED_PRIORS = {"alpha": tuple(ALPHA), "beta": tuple(BETA)}
# A correct sampler is within MAX_DISTANCE of the posterior after N_SWEEPS. The Monte Carlo error doubles with a
# quarter of the sweeps, so the faulty samplers run that many and must exceed twice the distance.
N_SWEEPS = 6000
MAX_DISTANCE = 0.05
parametrize_samplers = pytest.mark.parametrize("is_collapsed", [False, True], ids=["parallel", "collapsed"])


def count_parts(parts):
    """Return the counts P and F' of CORPUS under the assignment `parts`."""
    image_counts, word_counts = np.zeros((3, 2), np.int32), np.zeros((3, 2), np.int32)
    np.add.at(image_counts, (CORPUS.image_indices, parts), 1)
    np.add.at(word_counts, (CORPUS.words, parts), 1)
    return image_counts, word_counts


def compute_log_joint(parts):
    return compute_urn_log_joint(CORPUS.image_indices, CORPUS.words, parts, ALPHA, BETA)


def compute_exact_posterior():
    """Return P, F' and the posterior probability of every assignment of CORPUS, as three arrays."""
    assignments = list(product(range(2), repeat=5))
    joints = np.exp([compute_log_joint(parts) for parts in assignments])
    image_counts, word_counts = map(np.array, zip(*map(count_parts, assignments), strict=True))
    return image_counts, word_counts, joints / joints.sum()


def compute_posterior_distance(is_collapsed, n_sweeps):
    """Return the total variation distance between the sampled and the exact distribution of (P, F')."""
    blocks = build_count_blocks([WordCounts.from_corpus(CORPUS)], 2)
    sampler = sweeps.GibbsSampler(blocks, SERIAL_EXECUTOR, is_collapsed=is_collapsed)
    state = sweeps.GibbsState(np.zeros((3, 2)), np.zeros((3, 2)), np.empty(0, np.uint16))
    differences = Counter()
    for sweep in range(n_sweeps):
        state = sampler.run_sweep(state, ALPHA, BETA, (0, 0, sweep))
        differences[state.image_part_counts.tobytes(), state.word_part_counts.tobytes()] += 1 / n_sweeps
    for image_counts, word_counts, probability in zip(*compute_exact_posterior(), strict=True):
        differences[image_counts.tobytes(), word_counts.tobytes()] -= probability
    return sum(map(abs, differences.values())) / 2


def run_chains(corpus, n_parts, settings, **context_fields):
    blocks = build_count_blocks([WordCounts.from_corpus(corpus)], n_parts)
    priors = DirichletPriors.from_settings(settings, n_parts, corpus.n_words)
    return gibbs.fit_gibbs(blocks, priors, settings, make_context(corpus, **context_fields))


@parametrize_samplers
def test_sample_frequencies_match_exact_posterior(is_collapsed):
    assert compute_posterior_distance(is_collapsed, N_SWEEPS) < MAX_DISTANCE


def test_posterior_check_detects_dirichlet_means_instead_of_samples(monkeypatch):
    monkeypatch.setattr(sweeps, "sample_dirichlet", lambda concentration, rng: compute_posterior_mean(concentration, 0))
    assert compute_posterior_distance(is_collapsed=False, n_sweeps=N_SWEEPS // 4) > 2 * MAX_DISTANCE


def test_posterior_check_detects_missing_part_size_normalization(monkeypatch):
    resample_parts = sweeps._resample_parts_collapsed

    def resample_without_normalization(*arguments):
        *other_arguments, _beta_sum, uniforms = arguments
        resample_parts(*other_arguments, 1e9, uniforms)

    monkeypatch.setattr(sweeps, "_resample_parts_collapsed", resample_without_normalization)
    assert compute_posterior_distance(is_collapsed=True, n_sweeps=N_SWEEPS // 4) > 2 * MAX_DISTANCE


@pytest.mark.parametrize("n_parts", [1, 3, 8, 21])
def test_parallel_kernel_inverts_cumulative_distribution(n_parts):
    rng = np.random.default_rng(0)
    # Small integer weights and multiples of 1 / 1024 make the float32 arithmetic exact.
    pi, weights = rng.integers(1, 9, (5, n_parts)), rng.integers(1, 9, (7, n_parts))
    images, words = rng.integers(5, size=600, dtype=np.uint32), rng.integers(7, size=600, dtype=np.uint32)
    uniforms, parts = (rng.integers(1024, size=600) / 1024).astype(np.float32), np.empty(600, np.uint16)
    sweeps._sample_parts(images, words, sweeps._pad_to_lanes(pi), sweeps._pad_to_lanes(weights), uniforms, parts)
    lane_order = sorted(range(n_parts), key=lambda part: part % sweeps.SIMD_LANES)
    for image, word, uniform, part in zip(images, words, uniforms, parts, strict=True):
        cumulative = np.cumsum((pi[image] * weights[word])[lane_order])
        assert part == lane_order[np.searchsorted(cumulative, uniform * cumulative[-1], side="right")]


def test_collapsed_kernel_samples_from_ratio_of_collapsed_joints():
    tokens = CORPUS.image_indices.astype(np.uint32), CORPUS.words.astype(np.uint32)
    parts, expected = np.zeros(5, np.uint16), [0] * 5
    counts = count_parts(parts)
    for uniforms in np.random.default_rng(0).random((200, 5)):
        sweeps._resample_parts_collapsed(*tokens, parts, *counts, counts[1].sum(0), ALPHA, BETA, BETA.sum(), uniforms)
        for token, uniform in enumerate(uniforms):
            flipped = [1 - part if index == token else part for index, part in enumerate(expected)]
            current_joint, flipped_joint = np.exp([compute_log_joint(expected), compute_log_joint(flipped)])
            expected = expected if uniform < current_joint / (current_joint + flipped_joint) else flipped
        assert parts.tolist() == expected
    np.testing.assert_array_equal(counts, count_parts(parts))


@parametrize_samplers
def test_averaged_counts_match_posterior_means(is_collapsed):
    estimate = run_chains(CORPUS, 2, FitSettings(**FIXED_PRIORS, iterations=1500, burn_in=20, collapsed=is_collapsed))
    image_counts, word_counts, probabilities = compute_exact_posterior()
    np.testing.assert_allclose(estimate.image_counts, np.average(image_counts, 0, probabilities), atol=0.15)
    np.testing.assert_allclose(estimate.word_counts.T, np.average(word_counts, 0, probabilities), atol=0.15)


def test_burn_in_and_thinning_select_averaged_sweeps():
    _, corpus = sample_synthetic_corpus(30)
    checkpoint = RecordingCheckpoint()
    estimate = run_chains(corpus, 4, FitSettings(iterations=20, burn_in=7, thin=5), checkpoint=checkpoint)
    samples = [checkpoint.states[sweep] for sweep in (7, 12, 17)]
    np.testing.assert_allclose(estimate.word_counts.T, np.mean([state["by_word"][0] for state in samples], axis=0))
    np.testing.assert_allclose(estimate.image_counts, np.mean([state["by_image"][0] for state in samples], axis=0))
    assert (estimate.fit_stats["samples"], estimate.trace.shape) == (3, (1, 20))
    assert np.array_equal(samples[0]["alpha"][0], estimate.alpha), "the priors must be fixed after burn-in"


def test_trace_is_collapsed_log_joint():
    checkpoint = RecordingCheckpoint()
    estimate = run_chains(CORPUS, 2, FitSettings(**FIXED_PRIORS, iterations=10, collapsed=True), checkpoint=checkpoint)
    np.testing.assert_allclose(estimate.trace[0], [compute_log_joint(state["parts"][0]) for state in checkpoint.states])


@parametrize_samplers
def test_fit_is_independent_of_threads_and_resumption(is_collapsed, monkeypatch):
    monkeypatch.setattr(sweeps, "TOKENS_PER_TASK", 2000)
    monkeypatch.setattr(sweeps, "DIRICHLET_DRAWS_PER_TASK", 100)
    _, corpus = sample_synthetic_corpus(60)
    settings = {"method": "gibbs", "parts": 4, "chains": 2, "collapsed": is_collapsed}
    checkpoint = RecordingCheckpoint()
    expected = fit_lda(corpus, context_fields={"checkpoint": checkpoint}, **settings)
    with open_thread_pool(3) as executor:
        actual = fit_lda(corpus, batch_size=7, context_fields={"executor": executor}, **settings)
    assert is_bit_identical(actual, expected)
    for n_completed in (1, expected[1]["burn_in"] + 3, len(checkpoint.states)):
        resumed = RecordingCheckpoint(checkpoint.states[n_completed - 1])
        assert is_bit_identical(fit_lda(corpus, context_fields={"checkpoint": resumed}, **settings), expected)
        assert len(resumed.states) == len(checkpoint.states) - n_completed


def test_chains_agree_on_planted_parts_but_not_on_noise():
    _, corpus = sample_synthetic_corpus(100)
    model, fit_stats = fit_lda(corpus, method="gibbs", parts=4, chains=3, iterations=200, alpha=0.3, beta=0.1)
    assert json.loads(json.dumps(fit_stats))["chains_agree"] is True
    assert len(set(model.trace[:, -1])) == 3
    _, noise_corpus = sample_synthetic_corpus(100, 20, n_words=300, n_parts=1, beta=10.0)
    _, fit_stats = fit_lda(noise_corpus, method="gibbs", parts=4, chains=3, iterations=20, beta=0.01)
    assert fit_stats["chains_agree"] is False


def test_split_r_hat_detects_offset_and_drift():
    traces = np.random.default_rng(0).normal(size=(3, 400))
    assert diagnostics.compute_split_r_hat(traces) == pytest.approx(1, abs=0.02)
    assert diagnostics.compute_split_r_hat(traces + np.arange(3)[:, None] * 2) > diagnostics.MAX_R_HAT
    assert diagnostics.compute_split_r_hat(traces + np.linspace(0, 6, 400)) > diagnostics.MAX_R_HAT
    assert diagnostics.compute_split_r_hat(traces[:, :3]) is None


def test_invalid_sampler_settings_and_input_are_rejected(monkeypatch):
    with pytest.raises(SettingError, match=r"--burn-in is 5, .* 5 sweeps"):
        fit_lda(CORPUS, method="gibbs", iterations=5, burn_in=5)
    with pytest.raises(SettingError, match="--chains does not apply to --method variational"):
        fit_lda(CORPUS, chains=2)
    with pytest.raises(VwldaError, match="--chains is 1,000,000"):
        fit_lda(CORPUS, method="gibbs", chains=10**6)
    with pytest.raises(VwldaError, match="integer counts"):
        LdaModel.fit_count_matrix(np.array([[0.5, 2]]), FitSettings(method="gibbs"))
    monkeypatch.setattr(limits, "MAX_TOKENS", 4)
    with pytest.raises(VwldaError, match=r"5 tokens, .* limit of 4"):
        fit_lda(CORPUS, method="gibbs")
