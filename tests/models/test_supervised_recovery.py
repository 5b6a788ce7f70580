"""Parameter recovery and calibration of the supervised models, on corpora sampled from known parameters."""

from dataclasses import replace

import numpy as np
import pytest

from tests.models.supervised_support import EM_MODELS, fit_model, make_true_model, sample_corpus
from tests.models.support import match_rows
from vwlda.classifier.metrics import compute_expected_calibration_error
from vwlda.core.corpus import UNLABELLED
from vwlda.models.supervised import em, tempering
from vwlda.models.supervised.author_topic import AuthorTopicModel
from vwlda.models.supervised.bag import BagModel
from vwlda.models.supervised.constellation import ConstellationModel
from vwlda.models.supervised.scene import SceneModel


@pytest.fixture
def no_calibration_folds(monkeypatch):
    """Skip the calibration fits, which do not affect the generative parameters."""
    monkeypatch.setattr(tempering, "N_CALIBRATION_FOLDS", 0)


@pytest.fixture
def single_initialization(monkeypatch):
    """Skip the comparison of several initializations, which the parameter recovery tests cover."""
    monkeypatch.setattr(em, "RESTART_ELEMENT_BUDGET", 0)


def make_identifiable_author_topic_model():
    """Return a model whose parts are identifiable: they share no word, and each is the only part of some class."""
    return replace(
        make_true_model(AuthorTopicModel),
        word_given_part=np.kron(np.eye(3), [0.4, 0.3, 0.2, 0.1]),
        part_given_class=np.vstack([np.eye(3), np.random.default_rng(0).dirichlet(np.ones(3), 9)]),
        class_prior=np.ones(12) / 12,
    )


def test_bag_parameters_are_recovered():
    true_model = make_true_model(BagModel)
    model = fit_model(BagModel, sample_corpus(true_model, 1000, 50))
    assert np.allclose(model.word_given_part, true_model.word_given_part, atol=0.02)
    assert np.allclose(model.class_prior, true_model.class_prior, atol=0.04)


@pytest.mark.usefixtures("no_calibration_folds")
@pytest.mark.parametrize("method", ["variational", "gibbs"])
def test_author_topic_parameters_are_recovered(method):
    true_model = make_identifiable_author_topic_model()
    model = fit_model(AuthorTopicModel, sample_corpus(true_model, 300, 200), 12, method=method)
    order = match_rows(true_model.word_given_part, model.word_given_part)
    assert np.allclose(model.word_given_part[order], true_model.word_given_part, atol=0.03)
    assert np.allclose(model.part_given_class[:, order], true_model.part_given_class, atol=0.05)


@pytest.mark.usefixtures("no_calibration_folds")
@pytest.mark.parametrize("shift", [(0, 0), (0.45, -0.4)], ids=["inside unit square", "partly outside"])
def test_constellation_parameters_are_recovered(shift):
    true_model = make_true_model(ConstellationModel)
    true_model = replace(true_model, part_means=true_model.part_means + shift)
    model = fit_model(ConstellationModel, sample_corpus(true_model, 200, 200))
    order = match_rows(true_model.word_given_part, model.word_given_part)
    assert np.allclose(model.word_given_part[order], true_model.word_given_part, atol=0.02)
    assert np.allclose(model.part_given_class[:, order], true_model.part_given_class, atol=0.02)
    assert np.allclose(model.part_means[order], true_model.part_means, atol=0.004)
    assert np.allclose(model.part_covariances[order], true_model.part_covariances, rtol=0.05, atol=2e-4)


def test_scene_parameters_and_assignments_are_recovered():
    true_model = make_true_model(SceneModel)
    corpus = sample_corpus(true_model, 200, 200)
    model = fit_model(SceneModel, corpus)
    part_order = match_rows(true_model.word_given_part, model.word_given_part)
    object_order = match_rows(true_model.object_means, model.object_means)
    pairs = np.ix_(object_order, part_order)
    assert np.allclose(model.word_given_part[part_order], true_model.word_given_part, atol=0.02)
    assert np.allclose(model.object_given_class[:, object_order], true_model.object_given_class, atol=0.02)
    assert np.allclose(model.part_given_object[pairs], true_model.part_given_object, atol=0.02)
    means, covariances = model.object_part_gaussians
    assert np.allclose(means[pairs], true_model.object_part_gaussians.means, atol=0.005)
    assert np.allclose(covariances[pairs], true_model.object_part_gaussians.covariances, atol=3e-4)
    assigned = model.assign_tokens(replace(corpus, labels=None, parts=None, objects=None))
    assert (assigned.objects == object_order[corpus.objects]).mean() > 0.99
    assert (assigned.parts == part_order[corpus.parts]).mean() > 0.95
    assert np.allclose(model.part_means[assigned.parts].mean(0), 0, atol=0.003)


@pytest.mark.usefixtures("single_initialization")
@pytest.mark.parametrize("model_class", EM_MODELS)
def test_perplexity_plateaus_at_true_part_count(model_class):
    is_author_topic = model_class is AuthorTopicModel
    true_model = make_identifiable_author_topic_model() if is_author_topic else make_true_model(model_class)
    train_corpus, test_corpus = sample_corpus(true_model, 300, 100), sample_corpus(true_model, 100, 100, seed=1)
    is_observed = np.arange(len(test_corpus.words)) % 2 == 0
    observed, held_out = test_corpus.select_tokens(is_observed), test_corpus.select_tokens(~is_observed)
    perplexities = {}
    for n_parts in (1, 2, 3, 6):
        model = fit_model(model_class, train_corpus, true_model.n_classes, parts=n_parts, iterations=30)
        perplexities[n_parts] = np.exp(-model.score_held_out_words(observed, held_out).sum() / len(held_out.words))
    assert perplexities[1] > 1.05 * perplexities[2] > 1.05**2 * perplexities[3]
    assert perplexities[6] == pytest.approx(perplexities[3], rel=0.01)


@pytest.mark.usefixtures("single_initialization")
@pytest.mark.parametrize("model_class", EM_MODELS)
@pytest.mark.parametrize("priors", [{}, {"alpha": (0.01, 1, 5, 50, 1), "beta": 3.0}, {"alpha": 1e-8, "beta": 1e-8}])
def test_em_objective_never_decreases(model_class, priors):
    corpus = sample_corpus(make_true_model(SceneModel), 3, 300)
    words = np.random.default_rng(0).integers(0, 400, 900, np.int32)
    corpus = replace(corpus, words=words, n_words=400, labels=np.arange(3))
    trace = fit_model(model_class, corpus, parts=5, iterations=40, **priors).trace[0]
    assert np.diff(trace).min() > -1e-7 * abs(trace[0])
    assert model_class is AuthorTopicModel or trace[-1] > trace[0] + 1


def test_unlabelled_images_reduce_part_error():
    true_model = make_true_model(ConstellationModel)
    corpus = sample_corpus(true_model, 400, 20)
    is_labelled = np.isin(np.arange(400), np.unique(corpus.labels, return_index=True)[1])

    def compute_part_error(train_corpus):
        model = fit_model(ConstellationModel, train_corpus)
        assert np.allclose(model.class_prior, 1 / 3)
        order = match_rows(true_model.word_given_part, model.word_given_part)
        return np.abs(model.word_given_part[order] - true_model.word_given_part).sum()

    semi_supervised_corpus = replace(corpus, labels=np.where(is_labelled, corpus.labels, UNLABELLED))
    assert compute_part_error(semi_supervised_corpus) < compute_part_error(corpus.select_images(is_labelled)) / 3


def test_tempering_calibrates_duplicated_tokens():
    def sample_duplicated_tokens(seed):
        corpus = sample_corpus(make_true_model(AuthorTopicModel), 1500, 6, seed)
        return replace(corpus, words=np.repeat(corpus.words, 100), offsets=corpus.offsets * 100, parts=None)

    def compute_calibration_error(model):
        probabilities = model.predict_class_probabilities(test_corpus)
        return compute_expected_calibration_error(probabilities.max(1), probabilities.argmax(1) == test_corpus.labels)

    model, test_corpus = fit_model(BagModel, sample_duplicated_tokens(0)), sample_duplicated_tokens(1)
    assert compute_calibration_error(model) < 0.05
    assert compute_calibration_error(replace(model, effective_tokens=np.array(1e9))) > 0.15
    assert model.effective_tokens == pytest.approx(6, rel=0.3)


def test_calibration_holds_for_low_and_high_token_counts():
    rng, true_model = np.random.default_rng(0), make_true_model(AuthorTopicModel)
    train_corpus, test_corpus = (true_model.sample(rng.choice([1, 12], 3000), rng) for _ in range(2))
    probabilities = fit_model(BagModel, train_corpus).predict_class_probabilities(test_corpus)
    is_correct = probabilities.argmax(1) == test_corpus.labels
    for token_count in (1, 12):
        mask = test_corpus.token_counts == token_count
        assert probabilities.max(1)[mask].mean() == pytest.approx(is_correct[mask].mean(), abs=0.04)


def test_uninformative_labels_give_low_confidence():
    """With far more parameters than images, calibration on in-sample scores would give a confidence near 1."""
    corpus = sample_corpus(make_true_model(BagModel), 90, 100)
    words = np.random.default_rng(1).integers(0, 3000, len(corpus.words), np.int32)
    corpus = replace(corpus, words=words, n_words=3000, labels=np.arange(90) % 3)
    probabilities = fit_model(BagModel, corpus).predict_class_probabilities(corpus)
    assert (probabilities.argmax(1) == corpus.labels).all()
    assert probabilities.max(1).mean() < 0.7
