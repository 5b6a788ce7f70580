"""LDA: parameter recovery, variational inference, initialization, determinism, inference and error messages."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, sparse, special, stats

from tests.models.support import (
    RecordingCheckpoint,
    compute_recovery_error,
    fit_lda,
    is_bit_identical,
    make_corpus,
    match_rows,
    sample_synthetic_corpus,
    to_count_matrix,
)
from tests.support import record_progress_bars
from vwlda import limits
from vwlda.core.parallel import SERIAL_EXECUTOR, Executor, open_thread_pool
from vwlda.errors import SettingError, VwldaError
from vwlda.models.base import TrainingContext
from vwlda.models.counts import part_counts
from vwlda.models.lda import initialization, variational
from vwlda.models.lda.model import LdaModel
from vwlda.models.lda.priors import DirichletPriors
from vwlda.models.math import count_blocks
from vwlda.models.math.count_blocks import WordCounts
from vwlda.options.fitting import FitSettings

TRUE_MODEL, CORPUS = sample_synthetic_corpus(600, alpha=(0.2, 0.3, 0.4, 0.8))
SMALL_CORPUS = CORPUS.select_images(np.arange(60))
LATENT_METHODS = {"variational": {}, "gibbs": {"method": "gibbs"}, "collapsed": {"method": "gibbs", "collapsed": True}}
ALL_METHODS = LATENT_METHODS | {"known": {"method": "known"}}
parametrize_all_methods = pytest.mark.parametrize("method", ALL_METHODS.values(), ids=ALL_METHODS)
parametrize_latent_methods = pytest.mark.parametrize("method", LATENT_METHODS.values(), ids=LATENT_METHODS)


@pytest.fixture(scope="module")
def four_part_model():
    return fit_lda(CORPUS, parts=4)[0]


@pytest.fixture
def short_warmup(monkeypatch):
    """Shorten the warm-up, for tests that do not depend on the quality of the fit."""
    monkeypatch.setattr(variational, "SPARSE_WARMUP_STEPS", 10)
    monkeypatch.setattr(variational, "DENSE_WARMUP_STEPS", 12)


def build_blocks(corpus, n_parts):
    return count_blocks.build_count_blocks([WordCounts.from_corpus(corpus)], n_parts)


@parametrize_all_methods
def test_planted_parts_and_priors_are_recovered(method):
    model, fit_stats = fit_lda(CORPUS, parts=4, **method)
    model.validate_arrays()
    assert compute_recovery_error(TRUE_MODEL, model) < 0.05
    order = match_rows(TRUE_MODEL.word_given_part, model.word_given_part)
    np.testing.assert_allclose(model.alpha[order], TRUE_MODEL.alpha, rtol=0.3)
    assert 0.05 < model.beta[0] < 0.2
    assert json.loads(json.dumps(fit_stats))["converged"] is True
    assert model.trace.shape == (1, fit_stats["iterations"])


def test_seeded_fit_converges_from_noisy_assignments_toward_the_planted_parts():
    rng = np.random.default_rng(0)
    true_model, corpus = sample_synthetic_corpus(600, 300, n_words=400, n_parts=48, alpha=0.03)
    is_wrong = rng.random(len(corpus.parts)) < 0.5
    noisy = replace(corpus, parts=np.where(is_wrong, rng.integers(48, size=len(is_wrong)), corpus.parts))
    initial_model = fit_lda(noisy, parts=48, method="known")[0]
    model, fit_stats = fit_lda(corpus, context_fields={"initial_assignments": noisy}, parts=48)
    assert (fit_stats["objective"], fit_stats["converged"]) == ("log posterior", True)
    assert (np.diff(model.trace[0]) >= 0).all()
    assert match_rows(true_model.word_given_part, model.word_given_part).tolist() == list(range(48))
    assert compute_recovery_error(true_model, model) < 0.7 * compute_recovery_error(true_model, initial_model)


def test_planted_parts_are_recovered_from_sparse_blocks():
    true_model, corpus = sample_synthetic_corpus(600, 60, n_words=3000, beta=0.03)
    assert all(isinstance(block.counts, WordCounts) for block in build_blocks(corpus, 4))
    assert compute_recovery_error(true_model, fit_lda(corpus, parts=4)[0]) < 0.12


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_bars_are_recovered(seed):
    """Each part is a row or a column of a 5 x 5 grid of words (Griffiths and Steyvers, 2004)."""
    bars = np.concatenate([np.repeat(np.eye(5), 5, axis=1), np.tile(np.eye(5), 5)]) / 5
    true_model = LdaModel(bars, np.ones(10), np.ones(25), np.empty((0, 0)))
    corpus = true_model.sample(np.full(1000, 100), np.random.default_rng(seed))
    assert compute_recovery_error(true_model, fit_lda(corpus, parts=10)[0]) < 0.08


def test_image_clusters_are_recovered_from_sample_with_hashed_vocabulary(monkeypatch):
    monkeypatch.setattr(initialization, "KMEANS_SAMPLE_SIZE", 100)
    monkeypatch.setattr(initialization, "MAX_HASHED_FEATURES", 64)
    _, corpus = sample_synthetic_corpus(600, n_words=200, n_parts=6, alpha=1e-8)
    labels = initialization.cluster_images(build_blocks(corpus, 6), 200, 6, np.random.default_rng(0))
    true_labels = corpus.parts[corpus.offsets[:-1]]
    assert len(set(zip(labels, true_labels, strict=True))) == len(set(labels)) == 6


def test_merge_parts_merges_nearest_pair():
    image_counts, word_counts = np.float32([[6, 0, 3], [1, 8, 1]]), np.float32([[5, 1, 3], [2, 7, 1]])
    merged = initialization.merge_parts(image_counts, word_counts, 2)
    assert np.array_equal(merged, [[[9, 0], [2, 8]], [[8, 1], [3, 7]]])


@pytest.mark.parametrize(("min_density", "layout"), [(0, np.ndarray), (1, WordCounts)], ids=["dense", "sparse"])
def test_variational_step_and_elbo_match_per_token_reference(min_density, layout, monkeypatch):
    monkeypatch.setattr(count_blocks, "DENSE_BLOCK_MIN_DENSITY", min_density)
    monkeypatch.setattr(count_blocks, "MAX_BLOCK_IMAGES", 10)
    _, corpus = sample_synthetic_corpus(20, 15, n_words=40)
    rng = np.random.default_rng(0)
    alpha, beta = rng.uniform(0.2, 2, 3), rng.uniform(0.2, 2, 40)
    blocks = build_blocks(corpus, 3)
    assert [type(block.counts) for block in blocks] == [layout, layout]
    optimizer = variational.VariationalEM(blocks, DirichletPriors(alpha, beta), SERIAL_EXECUTOR)
    state = optimizer.initialize_from_clusters(rng)
    updated = optimizer.update_state(state)

    def compute_expected_logs(concentration):
        return special.digamma(concentration) - special.digamma(concentration.sum(1, keepdims=True))

    def compute_token_logits(gamma, eta):
        return compute_expected_logs(gamma)[corpus.image_indices] + compute_expected_logs(eta).T[corpus.words]

    # q is the distribution of each token's part. gamma and eta parameterize the Dirichlet factors of pi and lambda.
    q = special.softmax(compute_token_logits(state.image_part_counts + alpha, state.word_part_counts.T + beta), axis=1)
    gamma, eta = np.eye(20)[corpus.image_indices].T @ q + alpha, q.T @ np.eye(40)[corpus.words] + beta
    np.testing.assert_allclose(updated.image_part_counts + alpha, gamma, rtol=1e-5)
    np.testing.assert_allclose(updated.word_part_counts.T + beta, eta, rtol=1e-5)
    elbo = (q * (compute_token_logits(gamma, eta) - np.log(q))).sum()
    for factors, prior in ((gamma, alpha), (eta, beta)):
        for factor, expected_logs in zip(factors, compute_expected_logs(factors), strict=True):
            elbo += special.gammaln(prior.sum()) - special.gammaln(prior).sum() + (prior - 1) @ expected_logs
            elbo += stats.dirichlet.entropy(factor)
    assert updated.elbo == pytest.approx(elbo, rel=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_steps_without_momentum_increase_elbo(seed):
    priors = DirichletPriors.from_settings(FitSettings(), 6, 60)
    optimizer = variational.VariationalEM(build_blocks(CORPUS, 6), priors, SERIAL_EXECUTOR)
    state, trace = optimizer.initialize_from_clusters(np.random.default_rng(seed)), []
    for step in range(40):
        state = optimizer.update_state(replace(state, n_momentum_steps=0), should_fit_priors=step % 2 == 0)
        trace.append(state.elbo)
    assert (np.diff(trace) > 0).all()


def test_elbo_increases_when_momentum_overshoots(monkeypatch):
    apply_momentum = variational._apply_momentum

    def apply_excessive_momentum(log_weights, previous, momentum):
        return apply_momentum(log_weights, previous, 30 * momentum)

    monkeypatch.setattr(variational, "SPARSE_WARMUP_STEPS", 0)
    monkeypatch.setattr(variational, "DENSE_WARMUP_STEPS", 0)
    monkeypatch.setattr(variational, "_apply_momentum", apply_excessive_momentum)
    assert (np.diff(fit_lda(CORPUS, parts=6, iterations=25)[0].trace[0]) > 0).all()


@parametrize_latent_methods
def test_explicit_settings_are_used_and_observed_parts_are_ignored(method):
    settings = {"parts": 3, "alpha": (0.1, 0.2, 0.3), "beta": 0.5, "iterations": 37, **method}
    model, fit_stats = fit_lda(SMALL_CORPUS, **settings)
    assert (model.alpha.tolist(), model.beta.tolist()) == ([0.1, 0.2, 0.3], [0.5] * 60)
    assert (fit_stats["iterations"], model.trace.shape) == (37, (1, 37))
    assert is_bit_identical((model, fit_stats), fit_lda(replace(SMALL_CORPUS, parts=None), **settings))
    assert not np.array_equal(model.word_given_part, fit_lda(SMALL_CORPUS, seed=1, **settings)[0].word_given_part)


def test_observed_parts_give_posterior_mean():
    corpus = replace(make_corpus([[0, 0, 1], [], [1]], 2), parts=np.array([0, 0, 2, 0], np.int32))
    model, _ = fit_lda(corpus, batch_size=1, method="known", alpha=1.0, beta=(1.0, 2.0))
    np.testing.assert_allclose(model.word_given_part, [[3 / 6, 3 / 6], [1 / 3, 2 / 3], [1 / 4, 3 / 4]])


class PicklingExecutor(Executor):
    """Simulates a cluster: tasks and results are pickled, and a broadcast value is a handle that only tasks resolve."""

    def __init__(self):
        self.broadcasts, self.n_tasks = [], 0

    def broadcast_value(self, value):
        self.broadcasts.append(pickle.dumps(value))
        return range(len(self.broadcasts))

    def resolve_handle(self, value):
        return pickle.loads(self.broadcasts[value[-1]]) if isinstance(value, range) else value

    def map_tasks(self, function, *iterables):
        for arguments in zip(*iterables, strict=False):
            self.n_tasks += 1
            remote_function, remote_arguments = pickle.loads(pickle.dumps((function, arguments)))
            yield pickle.loads(pickle.dumps(remote_function(*map(self.resolve_handle, remote_arguments))))


@pytest.mark.usefixtures("short_warmup")
def test_fit_is_independent_of_executor_and_batch_size():
    expected, remote_executor = fit_lda(CORPUS, parts=5), PicklingExecutor()
    with open_thread_pool(3) as executor:
        actual = fit_lda(CORPUS, batch_size=70, context_fields={"executor": executor}, parts=5)
    assert is_bit_identical(actual, expected)
    assert is_bit_identical(fit_lda(CORPUS, context_fields={"executor": remote_executor}, parts=5), expected)
    assert remote_executor.n_tasks > len(remote_executor.broadcasts) == 3


@pytest.mark.usefixtures("short_warmup")
@pytest.mark.parametrize("assignments", [None, SMALL_CORPUS], ids=["clusters", "seeded"])
def test_resumed_fit_is_bit_identical(assignments):
    def fit_with_checkpoint(checkpoint):
        return fit_lda(CORPUS, context_fields={"checkpoint": checkpoint, "initial_assignments": assignments}, parts=5)

    checkpoint = RecordingCheckpoint()
    expected = fit_with_checkpoint(checkpoint)
    n_warmup_steps = variational.DENSE_WARMUP_STEPS if assignments is None else 1
    for n_completed in (3, n_warmup_steps, n_warmup_steps + 2, len(checkpoint.states)):
        resumed = RecordingCheckpoint(checkpoint.states[n_completed - 1])
        assert is_bit_identical(fit_with_checkpoint(resumed), expected)
        assert len(resumed.states) == len(checkpoint.states) - n_completed


@pytest.mark.usefixtures("short_warmup")
@parametrize_latent_methods
def test_fit_reads_batches_once_and_completes_progress_bars(method):
    passes = iter([[SMALL_CORPUS]])
    with record_progress_bars() as progress_bars:
        LdaModel.fit(TrainingContext(passes.__next__, 60), FitSettings(parts=2, iterations=4, **method))
    assert progress_bars == [(variational.DENSE_WARMUP_STEPS, variational.DENSE_WARMUP_STEPS), (4, 4)]


@parametrize_latent_methods
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prior", [None, limits.MIN_PRIOR, limits.MAX_PRIOR])
@pytest.mark.parametrize(
    ("images", "n_words", "n_parts"),
    [([[0]], 1, 1), ([[], [2], []], 4, 9), ([[0, 1]] * 20, 2, 3), ([[]] * 256 + [[0, 1, 1], [2]], 3, 2)],
    ids=["one token", "more parts than tokens", "identical images", "empty block"],
)
def test_degenerate_input_gives_valid_model(images, n_words, n_parts, prior, method):
    corpus = make_corpus(images, n_words)
    model, _ = fit_lda(corpus, parts=n_parts, alpha=prior, beta=prior, iterations=6, **method)
    model.validate_arrays()
    assert np.isfinite(model.trace).all()
    np.testing.assert_allclose(model.infer_proportions(corpus).sum(1), 1)


@pytest.mark.parametrize("matrix_type", [np.asarray, sparse.csr_array, sparse.coo_matrix])
def test_count_matrix_matches_corpus(matrix_type, four_part_model):
    matrix = matrix_type(to_count_matrix(CORPUS))
    model, _ = LdaModel.fit_count_matrix(matrix, FitSettings(parts=4))
    np.testing.assert_allclose(model.word_given_part, four_part_model.word_given_part, atol=1e-4)
    np.testing.assert_allclose(model.transform_count_matrix(matrix), model.infer_proportions(CORPUS), atol=1e-5)


def test_planted_parts_are_recovered_from_fractional_counts():
    model, _ = LdaModel.fit_count_matrix(to_count_matrix(CORPUS) * 0.7, FitSettings(parts=4))
    assert compute_recovery_error(TRUE_MODEL, model) < 0.06


def test_proportions_are_posterior_mode_of_logits():
    def compute_loss(logits, counts):
        pi = special.softmax(logits)
        return -counts @ np.log(pi @ TRUE_MODEL.word_given_part) - TRUE_MODEL.alpha @ np.log(pi)

    corpus = CORPUS.select_images(np.arange(10))
    for counts, proportions in zip(to_count_matrix(corpus), TRUE_MODEL.infer_proportions(corpus), strict=True):
        expected = special.softmax(optimize.minimize(compute_loss, np.zeros(4), args=(counts,)).x)
        np.testing.assert_allclose(proportions, expected, atol=1e-3)


def test_proportions_are_independent_of_batch():
    model, corpus = sample_synthetic_corpus(300, 2000, n_words=400, n_parts=40, alpha=0.05)
    expected = model.infer_proportions(corpus)
    for image in (0, 100, 299):
        actual = model.infer_proportions(corpus.select_images([image]))
        np.testing.assert_allclose(actual[0], expected[image], atol=1e-5)


def test_inference_handles_empty_images_and_zero_probability_words():
    model = LdaModel(np.array([[1.0, 0, 0], [0, 1, 0]]), np.array([1.0, 3.0]), np.ones(3), np.empty((0, 0)))
    corpus = make_corpus([[], [2], [0, 0, 0, 0]], 3)
    expected = [[1 / 4, 3 / 4], [1 / 4, 3 / 4], [5 / 8, 3 / 8]]
    np.testing.assert_allclose(model.infer_proportions(corpus), expected, atol=1e-4)
    assert model.assign_tokens(corpus).parts.tolist() == [1, 0, 0, 0, 0]
    scores = model.score_held_out_words(corpus, corpus)
    assert scores[0] == 0 and -np.inf < scores[1] < -100
    assert model.infer_proportions(make_corpus([], 3)).shape == (0, 2)


def test_assignments_and_scores_are_consistent_with_proportions():
    observed, held_out = CORPUS.select_images(np.arange(30)), CORPUS.select_images(np.arange(30, 60))
    proportions = TRUE_MODEL.infer_proportions(observed)

    def compute_token_joint(corpus):
        return proportions[corpus.image_indices] * TRUE_MODEL.word_given_part.T[corpus.words]

    assert np.array_equal(TRUE_MODEL.assign_tokens(observed).parts, compute_token_joint(observed).argmax(1))
    expected = np.bincount(held_out.image_indices, np.log(compute_token_joint(held_out).sum(1)))
    np.testing.assert_allclose(TRUE_MODEL.score_held_out_words(observed, held_out), expected, rtol=1e-6)


def test_sample_frequencies_match_model():
    word_counts, image_counts = part_counts(CORPUS, 4)
    np.testing.assert_allclose(word_counts / word_counts.sum(1, keepdims=True), TRUE_MODEL.word_given_part, atol=0.015)
    part_frequencies = image_counts.sum(0) / len(CORPUS.words)
    np.testing.assert_allclose(part_frequencies, TRUE_MODEL.alpha / TRUE_MODEL.alpha.sum(), atol=0.03)


@pytest.mark.parametrize(
    ("field_name", "corrupted"),
    [
        ("word_given_part", TRUE_MODEL.word_given_part[0]),
        ("word_given_part", TRUE_MODEL.word_given_part * 0.5),
        ("word_given_part", TRUE_MODEL.word_given_part * np.nan),
        ("word_given_part", TRUE_MODEL.word_given_part.astype(str)),
        ("alpha", np.ones(5)),
        ("alpha", np.zeros(4)),
        ("beta", np.full(60, np.inf)),
        ("trace", np.zeros(3)),
    ],
)
def test_validation_error_names_corrupted_array(field_name, corrupted):
    with pytest.raises(ValueError, match=field_name):
        replace(TRUE_MODEL, **{field_name: corrupted}).validate_arrays()


@parametrize_all_methods
def test_invalid_sizes_and_empty_input_are_rejected(method, monkeypatch):
    with pytest.raises(SettingError, match="--alpha has 2 values; give one, or 4"):
        fit_lda(CORPUS, parts=4, alpha=(1.0, 2.0), **method)
    with pytest.raises(VwldaError, match="600 training images have no words"):
        fit_lda(CORPUS.select_tokens(CORPUS.words < 0), **method)
    with pytest.raises(VwldaError, match=r"4,096 parts x 1,048,576 words .* --parts"):
        fit_lda(replace(CORPUS, n_words=limits.MAX_WORDS), parts=4096, **method)
    monkeypatch.setattr(limits, "MAX_PARAMETER_ARRAY_SIZE", 1000)
    with pytest.raises(VwldaError, match="images x 4 parts"):
        fit_lda(CORPUS, parts=4, **method)


def test_incompatible_parts_and_vocabulary_are_rejected():
    with pytest.raises(VwldaError, match="`part` column"):
        fit_lda(replace(CORPUS, parts=None), method="known")
    with pytest.raises(VwldaError, match="part 3, but --parts 2"):
        fit_lda(CORPUS, method="known", parts=2)
    with pytest.raises(VwldaError, match="part 5,003"):
        fit_lda(replace(CORPUS, parts=CORPUS.parts + 5000), method="known")
    with pytest.raises(VwldaError, match="61 words and the model 60"):
        TRUE_MODEL.infer_proportions(replace(CORPUS, n_words=61))
