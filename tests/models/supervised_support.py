"""Supervised models with known parameters, and helpers that sample from them and fit them."""

import numpy as np

from tests.models.support import make_context
from vwlda.models.supervised.author_topic import AuthorTopicModel
from vwlda.models.supervised.bag import BagModel
from vwlda.models.supervised.constellation import ConstellationModel
from vwlda.models.supervised.scene import SceneModel
from vwlda.options.fitting import FitSettings

SPATIAL_MODELS = [ConstellationModel, SceneModel]
EM_MODELS = [AuthorTopicModel, *SPATIAL_MODELS]
ALL_MODELS = [BagModel, *EM_MODELS]
N_WORDS = 12


def make_covariances(*parameters):
    """Return a 2 x 2 covariance for each (std_x, std_y, correlation) in `parameters`."""
    return np.array([[[x**2, rho * x * y], [rho * x * y, y**2]] for x, y, rho in parameters])


def make_true_model(model_class):
    """Return a model with three classes, three parts and, for the scene model, two objects."""
    arrays = {
        "word_given_part": 0.9 * np.kron(np.eye(3), [0.4, 0.3, 0.2, 0.1]) + 0.1 / N_WORDS,
        "alpha": np.ones(3),
        "beta": np.full(N_WORDS, 0.1),
        "trace": np.zeros((1, 0)),
        "class_prior": np.array([0.5, 0.3, 0.2]),
        "effective_tokens": np.array(50.0),
    }
    if model_class in (AuthorTopicModel, ConstellationModel):
        arrays["part_given_class"] = np.array([[0.6, 0.3, 0.1], [0.1, 0.6, 0.3], [0.3, 0.1, 0.6]])
    if model_class is ConstellationModel:
        arrays["part_means"] = np.array([[0.27, 0.3], [0.7, 0.35], [0.5, 0.7]])
        arrays["part_covariances"] = make_covariances((0.03, 0.03, 0), (0.08, 0.05, 0.5), (0.12, 0.06, 0))
    if model_class is SceneModel:
        arrays["object_given_class"] = np.array([[0.85, 0.15], [0.15, 0.85], [0.5, 0.5]])
        arrays["part_given_object"] = np.array([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]])
        arrays["object_means"] = np.array([[0.3, 0.35], [0.7, 0.65]])
        arrays["object_covariances"] = make_covariances((0.05, 0.03, 0.4), (0.03, 0.05, 0))
        arrays["part_means"] = np.array([[-0.08, 0.0], [0.0, 0.08], [0.08, -0.07]])
        arrays["part_covariances"] = make_covariances((0.03, 0.03, 0), (0.05, 0.03, 0), (0.04, 0.05, -0.5))
    if model_class in SPATIAL_MODELS:
        arrays["grid"] = np.array([32, 0])
    return model_class(**arrays)


def sample_corpus(model, n_images, tokens_per_image, seed=0):
    return model.sample(np.full(n_images, tokens_per_image), np.random.default_rng(seed))


def fit_model(model_class, corpus, n_classes=3, **settings):
    """Fit and validate a model. It has the sizes of `make_true_model` unless `settings` overrides them."""
    sizes = {} if model_class is BagModel else {"parts": 3, "objects": 2 if model_class is SceneModel else None}
    model, _ = model_class.fit(make_context(corpus, n_classes), FitSettings(model=model_class.name, **sizes | settings))
    model.validate_arrays()
    return model
