"""The supervised models against a per-token reference implementation, and their sampler against an exact posterior."""

from dataclasses import fields, replace
from itertools import combinations, product

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal

from tests.models.supervised_support import (
    ALL_MODELS,
    EM_MODELS,
    N_WORDS,
    SPATIAL_MODELS,
    fit_model,
    make_true_model,
    sample_corpus,
)
from tests.models.support import compute_urn_log_joint, make_context
from vwlda.core.corpus import Corpus
from vwlda.models.lda.sweeps import GibbsSampler
from vwlda.models.supervised.author_topic import AuthorTopicModel
from vwlda.models.supervised.bag import BagModel
from vwlda.models.supervised.constellation import ConstellationModel
from vwlda.models.supervised.count_table import ClassCountTable
from vwlda.models.supervised.initialization import compute_entropy_cost, merge_clusters
from vwlda.models.supervised.scene import SceneModel


def to_scene_parameters(model):
    """Return the parameters of the equivalent scene model. Missing objects are the classes, as point masses at 0."""
    defaults = {
        "object_given_class": np.eye(model.n_classes),
        "part_given_object": getattr(model, "part_given_class", np.eye(model.n_classes)),
        "object_means": np.zeros((model.n_classes, 2)),
        "object_covariances": np.zeros((model.n_classes, 2, 2)),
    }
    return defaults | {field.name: getattr(model, field.name) for field in fields(model)}


def quantize_positions(corpus, resolution):
    """Return the cell center of each token, and the covariance of the quantization noise."""
    cells = np.floor(corpus.positions.astype(float) * resolution).clip(0, resolution - 1)
    return (cells + 0.5) / resolution, np.eye(2) / (12 * resolution**2)


def compute_token_joint(parameters, words, positions=None, noise=0):
    """Return Pr(object, part, word, position | class), with shape (n_tokens, n_classes, n_objects, n_parts)."""
    weights = parameters["object_given_class"][:, :, None] * parameters["part_given_object"]
    joint = weights * parameters["word_given_part"].T[words, None, None]
    if positions is not None:
        for w, p in np.ndindex(weights.shape[1:]):
            mean = parameters["object_means"][w] + parameters["part_means"][p]
            covariance = parameters["object_covariances"][w] + parameters["part_covariances"][p] + noise
            joint[:, :, w, p] *= np.atleast_1d(multivariate_normal(mean, covariance).pdf(positions))[:, None]
    return joint


def fit_reference_gaussians(parameters, responsibilities, positions, noise):
    """Return the M-step of the object and part Gaussians, for (n_tokens, n_objects, n_parts) `responsibilities`."""
    object_terms = np.zeros((*responsibilities.shape, 2))
    posterior_covariances = np.zeros((*responsibilities.shape, 2, 2))
    for w, p in np.ndindex(responsibilities.shape[1:]):
        mean, covariance = parameters["object_means"][w], parameters["object_covariances"][w]
        gain = covariance @ np.linalg.inv(covariance + parameters["part_covariances"][p] + noise)
        object_terms[:, w, p] = mean + (positions - mean - parameters["part_means"][p]) @ gain.T
        posterior_covariances[:, w, p] = (np.eye(2) - gain) @ covariance
    updates = {}
    for name, axis, terms in (("object", 1, object_terms), ("part", 2, positions[:, None, None] - object_terms)):
        means, covariances = [], []
        for index in range(responsibilities.shape[axis]):
            weights, points = responsibilities.take(index, axis).ravel(), terms.take(index, axis).reshape(-1, 2)
            within = np.average(posterior_covariances.take(index, axis).reshape(-1, 2, 2), 0, weights)
            between = np.cov(points.T, aweights=weights, bias=True)
            means.append(np.average(points, 0, weights))
            covariances.append(between + within - (noise if name == "part" else 0))
        updates |= {f"{name}_means": np.array(means), f"{name}_covariances": np.array(covariances)}
    return updates


def run_reference_em_step(parameters, corpus, positions=None, noise=0):
    """Run one EM step with per-token responsibilities. Return the new parameters and the previous log-likelihood."""
    token_classes = np.repeat(corpus.labels, corpus.token_counts)
    joint = compute_token_joint(parameters, corpus.words, positions, noise)[np.arange(len(corpus.words)), token_classes]
    likelihoods = joint.sum((1, 2))
    responsibilities = joint / likelihoods[:, None, None]
    posteriors = {
        "word_given_part": responsibilities.sum(1).T @ np.eye(N_WORDS)[corpus.words] + parameters["beta"],
        "part_given_object": responsibilities.sum(0) + parameters["alpha"],
    }
    if parameters["object_covariances"].any():
        posteriors["object_given_class"] = np.eye(3)[token_classes].T @ responsibilities.sum(2) + 1
    updates = {name: counts / counts.sum(1, keepdims=True) for name, counts in posteriors.items()}
    if positions is not None:
        updates |= fit_reference_gaussians(parameters, responsibilities, positions, noise)
    return parameters | updates, np.log(likelihoods).sum()


def get_identifiable_arrays(parameters):
    """Return the categorical distributions, followed by any sums of object and part means and covariances."""
    arrays = [parameters[name] for name in ("word_given_part", "object_given_class", "part_given_object")]
    if "grid" in parameters:
        for name in ("means", "covariances"):
            arrays.append(parameters[f"object_{name}"][:, None] + parameters[f"part_{name}"])
    return arrays


def make_perturbed_model(model_class, resolution):
    """Return the true model with perturbed parameters, so that an EM step changes them."""
    model = make_true_model(model_class)
    model = replace(model, word_given_part=0.5 * model.word_given_part + 0.5 / N_WORDS, alpha=np.array([1.0, 2.0, 9.0]))
    if model_class in SPATIAL_MODELS:
        means, covariances = model.part_means + 0.02, model.part_covariances + 0.002 * np.eye(2)
        model = replace(model, grid=np.array([resolution, 0]), part_means=means, part_covariances=covariances)
    return model


def build_count_table(model, corpus):
    return ClassCountTable(make_context(corpus), model.cell_grid, 3, np.ones(len(corpus), bool))


@pytest.mark.parametrize("model_class", EM_MODELS)
@pytest.mark.parametrize("tokens_per_image", [10, 300], ids=["sparse", "dense"])
def test_em_step_matches_reference_on_quantized_positions(model_class, tokens_per_image):
    corpus = sample_corpus(make_true_model(model_class), 30, tokens_per_image)
    model, is_spatial = make_perturbed_model(model_class, 32), model_class in SPATIAL_MODELS
    parameters = to_scene_parameters(model)
    updated_model = model.run_em_step(build_count_table(model, corpus))
    position_arguments = quantize_positions(corpus, 32) if is_spatial else ()
    expected_parameters, objective = run_reference_em_step(parameters, corpus, *position_arguments)
    actual_arrays = get_identifiable_arrays(to_scene_parameters(updated_model))
    for actual, expected in zip(actual_arrays, get_identifiable_arrays(expected_parameters), strict=True):
        assert np.allclose(actual, expected, rtol=1e-4, atol=1e-7)
    objective += (model.beta * np.log(model.word_given_part)).sum()
    objective += (model.alpha * np.log(parameters["part_given_object"])).sum()
    objective += np.log(model.object_given_class).sum() if model_class is SceneModel else 0
    objective -= len(corpus.words) * np.log(32**2) if is_spatial else 0
    assert updated_model.trace[0, 0] == pytest.approx(objective, rel=1e-6)


@pytest.mark.parametrize("model_class", SPATIAL_MODELS)
def test_em_on_16_by_16_grid_matches_exact_positions(model_class):
    """One constellation part has a standard deviation of 0.03, which would be 0.035 without Sheppard's correction."""
    corpus, model = sample_corpus(make_true_model(model_class), 40, 200), make_perturbed_model(model_class, 16)
    parameters = to_scene_parameters(model)
    for _ in range(12):
        parameters, _ = run_reference_em_step(parameters, corpus, corpus.positions.astype(float))
    model = model.run_em_steps(build_count_table(model, corpus), 12)
    *actual_arrays, actual_covariances = get_identifiable_arrays(to_scene_parameters(model))
    *expected_arrays, expected_covariances = get_identifiable_arrays(parameters)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert np.allclose(actual, expected, atol=0.004)
    actual_stds, expected_stds = np.sqrt(np.linalg.eigvalsh([actual_covariances, expected_covariances]))
    assert np.allclose(actual_stds, expected_stds, atol=0.0015)


@pytest.mark.parametrize("model_class", ALL_MODELS)
def test_inference_matches_per_token_reference(model_class):
    model = make_perturbed_model(model_class, 16)
    parameters = to_scene_parameters(model)
    corpus = make_true_model(model_class).sample(np.array([7, 1, 40, 3, 2]), np.random.default_rng(0))
    log_likelihoods = model.compute_class_log_likelihoods(corpus)
    class_probabilities = model.predict_class_probabilities(corpus)
    proportions, scores = model.infer_proportions(corpus), model.score_held_out_words(corpus, corpus)
    cell_area = 1 / 16**2 if model_class in SPATIAL_MODELS else 1
    for index in range(len(corpus)):
        image, assigned = corpus.select_images([index]), model.assign_tokens(corpus).select_images([index])
        n_tokens = len(image.words)
        position_arguments = quantize_positions(image, 16) if model_class in SPATIAL_MODELS else ()
        joint = compute_token_joint(parameters, image.words, *position_arguments) * cell_area
        expected_log_likelihoods = np.log(joint.sum((2, 3))).sum(0)
        posterior = softmax(np.log(model.class_prior) + expected_log_likelihoods / (1 + n_tokens / 50))
        assert np.allclose(log_likelihoods[index], expected_log_likelihoods, rtol=1e-5)
        assert np.allclose(class_probabilities[index], posterior, atol=1e-5)

        mixture = np.einsum("c,tcwp->twp", posterior, joint)
        marginal_parameters = parameters | {"word_given_part": np.ones((3, N_WORDS))}
        cell_joint = compute_token_joint(marginal_parameters, image.words, *position_arguments) * cell_area
        cell_probabilities = np.einsum("c,tcwp->t", posterior, cell_joint)
        assert scores[index] == pytest.approx(np.log(mixture.sum((1, 2)) / cell_probabilities).sum(), rel=1e-5)

        # In the bag model, all tokens of an image have the same part.
        part_weights = np.tile(posterior, (n_tokens, 1)) if model_class is BagModel else mixture.sum(1)
        assert np.allclose(proportions[index], (part_weights / part_weights.sum(1, keepdims=True)).mean(0), atol=1e-5)
        assert (assigned.parts == part_weights.argmax(1)).all()
        if model_class is SceneModel:
            assert (assigned.objects == mixture[np.arange(n_tokens), :, part_weights.argmax(1)].argmax(1)).all()


def test_scene_with_one_object_equals_constellation():
    scene = make_true_model(SceneModel)
    object_fields = ("part_given_object", "object_means", "object_covariances")
    first_object = {name: getattr(scene, name)[:1] for name in object_fields}
    scene = replace(scene, object_given_class=np.ones((3, 1)), **first_object)
    constellation = replace(
        make_true_model(ConstellationModel),
        part_given_class=np.tile(scene.part_given_object, (3, 1)),
        part_means=scene.object_means + scene.part_means,
        part_covariances=scene.object_covariances + scene.part_covariances,
    )
    corpus = sample_corpus(scene, 200, 1)
    expected = constellation.compute_class_log_likelihoods(corpus)
    assert np.allclose(scene.compute_class_log_likelihoods(corpus), expected, rtol=1e-6)


@pytest.mark.parametrize("model_class", SPATIAL_MODELS)
def test_layout_ellipses_match_sample_moments(model_class):
    model = make_true_model(model_class)
    corpus, ellipses = sample_corpus(model, 600, 200), model.compute_layout_ellipses()
    assert len(ellipses) == (15 if model_class is SceneModel else 9)
    for ellipse in ellipses:
        class_corpus = corpus.select_images(corpus.labels == ellipse.class_index)
        components = class_corpus.parts if ellipse.component_type == "part" else class_corpus.objects
        points = class_corpus.positions[components == ellipse.index]
        assert ellipse.weight == pytest.approx(len(points) / len(components), abs=0.01)
        assert np.allclose(ellipse.mean, points.mean(0), atol=0.01)
        assert np.allclose(ellipse.covariance, np.cov(points.T), rtol=0.1, atol=5e-4)


def test_merge_clusters_matches_brute_force_agglomeration():
    counts = np.random.default_rng(0).gamma(0.5, 20, (12, 5))

    def compute_cost(rows):
        total = counts[list(rows)].sum(0)
        return -(total * np.log(total / total.sum())).sum()

    def compute_merge_cost(pair):
        return compute_cost(pair[0] | pair[1]) - compute_cost(pair[0]) - compute_cost(pair[1])

    clusters = {frozenset([row]) for row in range(12)}
    while len(clusters) > 3:
        first, second = min(combinations(clusters, 2), key=compute_merge_cost)
        clusters = clusters - {first, second} | {first | second}
    assert {frozenset(np.flatnonzero(row)) for row in merge_clusters(counts, compute_entropy_cost, 3)} == clusters


def compute_posterior_distance(is_collapsed, n_sweeps):
    """Return the total variation distance between the sampled and the exact distribution of the log joint."""
    corpus = Corpus(2, np.array([0, 2, 3, 4]), np.array([0, 1, 1, 0], np.int32), labels=np.array([0, 1, 0], np.int32))
    alpha, beta = (0.5, 1.3), (0.9, 0.4)
    token_classes = np.repeat(corpus.labels, corpus.token_counts)
    assignments = product(range(2), repeat=4)
    log_joints = [compute_urn_log_joint(token_classes, corpus.words, parts, alpha, beta) for parts in assignments]
    values, value_indices = np.unique(np.round(log_joints, 9), return_inverse=True)
    settings = {"method": "gibbs", "collapsed": is_collapsed, "alpha": alpha, "beta": beta, "iterations": n_sweeps}
    trace = fit_model(AuthorTopicModel, corpus, 2, parts=2, **settings).trace[0]
    sampled_indices = np.abs(trace[:, None] - values).argmin(1)
    assert np.allclose(trace, values[sampled_indices])
    frequencies = np.bincount(sampled_indices, minlength=len(values)) / n_sweeps
    return np.abs(frequencies - np.bincount(value_indices, softmax(log_joints))).sum() / 2


@pytest.mark.parametrize("is_collapsed", [False, True], ids=["parallel", "collapsed"])
def test_author_topic_sampler_matches_exact_posterior_unless_prior_is_wrong(is_collapsed, monkeypatch):
    assert compute_posterior_distance(is_collapsed, 1500) < 0.05
    run_sweep = GibbsSampler.run_sweep

    def run_biased_sweep(self, state, alpha, beta, key):
        return run_sweep(self, state, alpha + 1, beta, key)

    monkeypatch.setattr(GibbsSampler, "run_sweep", run_biased_sweep)
    assert compute_posterior_distance(is_collapsed, 1500) > 0.1
