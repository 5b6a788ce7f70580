"""The contract of every supervised model: settings, determinism, degenerate input and error messages."""

from dataclasses import fields, replace

import numpy as np
import pytest

from tests.models.supervised_support import (
    ALL_MODELS,
    EM_MODELS,
    N_WORDS,
    SPATIAL_MODELS,
    fit_model,
    make_true_model,
    sample_corpus,
)
from tests.models.support import RecordingCheckpoint, is_bit_identical, make_context
from tests.support import record_progress_bars
from vwlda import limits
from vwlda.core.corpus import UNLABELLED, Corpus
from vwlda.core.parallel import open_thread_pool
from vwlda.errors import SettingError, VwldaError
from vwlda.models.base import TrainingContext
from vwlda.models.supervised import em
from vwlda.models.supervised.author_topic import AuthorTopicModel
from vwlda.models.supervised.bag import BagModel
from vwlda.models.supervised.constellation import ConstellationModel
from vwlda.models.supervised.grid import PositionGrid, compute_margin_histogram
from vwlda.models.supervised.scene import SceneModel
from vwlda.options.fitting import FitSettings

ITERATIVE_METHODS = [(model_class, "variational") for model_class in EM_MODELS] + [(AuthorTopicModel, "gibbs")]
ALL_METHODS = [(BagModel, "variational"), *ITERATIVE_METHODS]


@pytest.fixture(autouse=True)
def short_restarts(monkeypatch):
    """Shorten the comparison of initializations. No test in this file depends on which one is selected."""
    monkeypatch.setattr(em, "RESTART_EM_STEPS", 2)


def make_large_vocabulary_corpus(n_images):
    """Return a corpus with enough words and cells for several blocks, and too many for several restarts."""
    corpus = sample_corpus(make_true_model(SceneModel), n_images, 400)
    rng = np.random.default_rng(0)
    positions = rng.random(corpus.positions.shape, np.float32)
    words = corpus.words * 100 + rng.integers(0, 100, len(corpus.words), np.int32)
    return replace(corpus, n_words=1500, words=words, positions=positions, labels=np.arange(n_images) % 3)


def assert_valid_inference(model, corpus):
    for distributions in (model.predict_class_probabilities(corpus), model.infer_proportions(corpus)):
        assert (distributions >= 0).all() and np.allclose(distributions.sum(1), 1)
    assert set(model.assign_tokens(corpus).parts) <= set(range(model.n_parts))
    assert np.isfinite(model.score_held_out_words(corpus, corpus)).all() and np.isfinite(model.trace).all()


@pytest.mark.parametrize(("model_class", "method"), ALL_METHODS)
def test_fit_is_independent_of_threads_and_batch_size(model_class, method):
    corpus = make_large_vocabulary_corpus(12)
    settings = FitSettings(parts=4, objects=2, method=method, iterations=3)
    expected = model_class.fit(make_context(corpus), settings)
    with open_thread_pool(3) as executor:
        actual = model_class.fit(make_context(corpus, batch_size=5, executor=executor), settings)
    assert is_bit_identical(actual, expected)


@pytest.mark.parametrize(("model_class", "method"), ITERATIVE_METHODS)
def test_resumed_fit_is_bit_identical(model_class, method):
    corpus, settings = make_large_vocabulary_corpus(6), FitSettings(parts=2, objects=2, method=method)
    checkpoint = RecordingCheckpoint()
    expected = model_class.fit(make_context(corpus, checkpoint=checkpoint), settings)
    n_states = len(checkpoint.states)
    for index in (25, n_states - 3, n_states - 1):  # in a calibration fold, in the final fit, and at its end
        resumed = RecordingCheckpoint(checkpoint.states[index])
        assert is_bit_identical(model_class.fit(make_context(corpus, checkpoint=resumed), settings), expected)
        assert len(resumed.states) == n_states - index - 1


@pytest.mark.parametrize(("model_class", "method"), ALL_METHODS)
def test_explicit_priors_and_iterations_are_used(model_class, method):
    corpus, beta = sample_corpus(make_true_model(model_class), 3, 30), tuple(np.linspace(0.1, 2, N_WORDS))
    model = fit_model(model_class, corpus, method=method, iterations=17, alpha=(1.0, 2.0, 3.0), beta=beta)
    assert model.trace.shape == (1, 17) and tuple(model.beta) == beta
    assert model_class is BagModel or tuple(model.alpha) == (1, 2, 3)


def test_progress_bars_of_folds_and_final_fit_complete():
    with record_progress_bars() as progress_bars:
        fit_model(AuthorTopicModel, sample_corpus(make_true_model(AuthorTopicModel), 20, 10), iterations=7)
    assert progress_bars == [(7, 7)] * 5


@pytest.mark.parametrize("model_class", ALL_MODELS)
def test_inference_is_independent_of_batch_and_empty_images_get_prior(model_class):
    model = make_true_model(model_class)
    corpus = model.sample(np.array([0, 30, 0, 0, 5, 200, 0]), np.random.default_rng(0))

    def score_corpus(images):
        return model.score_held_out_words(images, images)

    for run_inference in (model.predict_class_probabilities, model.infer_proportions, score_corpus):
        per_image = np.concatenate([run_inference(corpus.select_images([image])) for image in range(len(corpus))])
        assert np.allclose(run_inference(corpus), per_image, atol=1e-6)
        assert len(run_inference(corpus.select_images(np.zeros(0, int)))) == 0
    assert np.allclose(model.predict_class_probabilities(corpus)[[0, 3, 6]], model.class_prior)
    part_frequencies = np.bincount(sample_corpus(model, 20_000, 1).parts) / 20_000
    assert np.allclose(model.infer_proportions(corpus)[0], part_frequencies, atol=0.02)


@pytest.mark.parametrize(("model_class", "method"), ALL_METHODS)
@pytest.mark.parametrize(
    ("labels", "token_counts", "n_classes"),
    [([0], [1], 1), ([0, 1], [20, 20], 2), ([0, 0, 1, 2, UNLABELLED], [20, 20, 20, 0, 20], 4)],
    ids=["one token", "one image per class", "empty, missing and unlabelled"],
)
def test_default_sizes_fit_minimal_input(model_class, method, labels, token_counts, n_classes, monkeypatch):
    monkeypatch.setattr(em, "RESTART_ELEMENT_BUDGET", 0)
    corpus = make_true_model(SceneModel).sample(np.array(token_counts), np.random.default_rng(0))
    corpus = replace(corpus, labels=np.array(labels), n_words=50)
    model, _ = model_class.fit(make_context(corpus, n_classes), FitSettings(method=method, iterations=4))
    model.validate_arrays()
    assert_valid_inference(model, corpus)
    class_sizes = np.bincount([label for label in labels if label != UNLABELLED], minlength=n_classes)
    assert np.allclose(model.class_prior, class_sizes / class_sizes.sum())


@pytest.mark.parametrize("model_class", SPATIAL_MODELS)
@pytest.mark.parametrize("direction", [(0, 0), (1, 0), (1, 1)], ids=["point", "row", "diagonal"])
def test_collinear_positions_do_not_give_singular_covariances(model_class, direction):
    corpus = sample_corpus(make_true_model(model_class), 3, 200)
    positions = (0.1 + corpus.positions[:, :1] * direction).astype(np.float32)
    model = fit_model(model_class, replace(corpus, positions=positions, labels=np.arange(3)), iterations=60)
    assert np.linalg.eigvalsh([ellipse.covariance for ellipse in model.compute_layout_ellipses()]).min() > 0.012**2
    assert np.diff(model.trace).min() > -1e-6 * abs(model.trace[0, 0])
    assert_valid_inference(model, corpus)


@pytest.mark.parametrize("model_class", SPATIAL_MODELS)
def test_non_finite_and_extreme_positions_are_clipped(model_class):
    corpus = replace(sample_corpus(make_true_model(model_class), 3, 2000), labels=np.arange(3))
    corpus.positions[:3] = [[1e30, -5], [np.nan, 0.5], [-np.inf, 1]]
    model = fit_model(model_class, corpus, iterations=2)
    assert tuple(model.grid) == (32, 0)
    assert_valid_inference(model, corpus)


@pytest.mark.parametrize(
    ("positions", "elements_per_cell", "expected"),
    [
        ([[0, 0], [1, 1]], 100, (32, 0)),
        ([[0, 0], [1, 1]], 15 * 1300, (16, 0)),
        ([[0, 0], [1, 1]], 200 * 4096, (8, 0)),
        ([[0.5, 1.2]], 15 * 1300, (16, 4)),
    ],
)
def test_grid_adapts_to_table_size_and_positions(positions, elements_per_cell, expected):
    histogram = compute_margin_histogram(np.float32(positions))
    assert PositionGrid.from_margin_histogram(histogram, elements_per_cell) == expected


@pytest.mark.parametrize(
    ("model_class", "n_words", "n_classes", "settings", "message"),
    [
        (SceneModel, 12, 3, {"method": "gibbs"}, "for scene, give variational"),
        (BagModel, 12, 3, {"chains": 2}, "--chains"),
        (AuthorTopicModel, 12, 3, {"parts": 3, "alpha": (1.0, 2.0)}, "--alpha has 2 values"),
        (AuthorTopicModel, 1 << 20, 3, {"parts": 4096}, "4,096 parts x 1,048,576 words.*--parts"),
        (BagModel, 1 << 20, 200, {}, "200 classes x 1,048,576 words.*--words"),
        (BagModel, 12, 2001, {}, "2,000 classes, not 2,001"),
    ],
)
def test_invalid_settings_are_rejected_before_reading_images(model_class, n_words, n_classes, settings, message):
    context = TrainingContext(lambda: pytest.fail("images were read"), n_words, n_classes)
    with pytest.raises(VwldaError, match=message):
        model_class.fit(context, FitSettings(**settings))


def test_invalid_input_raises_descriptive_errors(monkeypatch):
    model = make_true_model(SceneModel)
    corpus = sample_corpus(model, 4, 5)
    with pytest.raises(VwldaError, match="No labelled training image has any words"):
        fit_model(BagModel, replace(corpus, labels=np.full(4, UNLABELLED)))
    with pytest.raises(VwldaError, match="needs positions"):
        model.predict_class_probabilities(replace(corpus, positions=None))
    for invalid_corpus in (replace(corpus, n_words=13), replace(corpus, words=corpus.words + 12)):
        with pytest.raises(VwldaError, match="not from the model's 12"):
            model.infer_proportions(invalid_corpus)
    with pytest.raises(SettingError, match="--beta has 2 values"):
        fit_model(BagModel, corpus, beta=(1.0, 2.0))
    with pytest.raises(VwldaError, match=r"classes x 16 cells x 1,048,576 words.*--words"):
        fit_model(ConstellationModel, replace(corpus, n_words=1 << 20), 100, parts=2)
    monkeypatch.setattr(limits, "MAX_TOKENS", 10)
    with pytest.raises(VwldaError, match=r"20 tokens.*limit of 10"):
        fit_model(AuthorTopicModel, corpus, method="gibbs")


def test_unused_setting_logs_warning(caplog):
    corpus = Corpus(2, np.array([0, 1, 2]), np.array([0, 1], np.int32), labels=np.arange(2))
    assert fit_model(BagModel, corpus, 2, parts=7).n_parts == 2
    assert "The bag model ignores --parts" in caplog.text


@pytest.mark.parametrize("model_class", ALL_MODELS)
def test_validation_rejects_every_corrupted_array(model_class):
    model = replace(make_true_model(model_class), class_bonuses=np.zeros(3))
    model.validate_arrays()
    for field in fields(model):
        values = getattr(model, field.name)
        corruptions = [values[None], values.astype(str)]
        if field.name not in ("trace", "snapshots", "snapshot_sweeps"):
            corruptions += [values * np.nan, values + 10**7 * (-1 if values.ndim < 2 else 1)]
            corruptions += [values[:-1]] if values.ndim else []
            corruptions += [] if field.name.endswith(("means", "bonuses")) else [-values]
        for corrupted in corruptions:
            with pytest.raises(ValueError, match=r"\w+ \w+"):
                replace(model, **{field.name: corrupted}).validate_arrays()
