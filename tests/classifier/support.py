"""Synthetic classifier features, in which each class has its own Poisson rate for each word."""

import numpy as np

from vwlda.classifier.feature_space import FeatureSpace
from vwlda.classifier.heads import ClassifierHeads
from vwlda.classifier.training import train_heads
from vwlda.classifier.training_set import TrainingSet
from vwlda.core.parallel import SERIAL_EXECUTOR


def make_synthetic_features(sizes, seed, n_words=60, gamma_shape=30):
    """Return the features and labels of classes with these `sizes`. A larger `gamma_shape` makes them more similar."""
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    rates = np.random.default_rng(0).gamma(gamma_shape, 3 / gamma_shape, (len(sizes), n_words))
    counts = rng.poisson(rates[labels])
    words = (40 * np.sqrt(counts)).astype(np.uint8)
    return {"words": words, "bag": words, "parts": np.sqrt(counts[:, :12], dtype=np.float32)}, labels


def make_training_set(labels, groups=None):
    names = [f"c{label}" for label in range(labels.max() + 1)]
    return TrainingSet(names, labels, np.arange(len(labels)) if groups is None else groups)


def fit_classifier_heads(features, labels, groups=None, executor=SERIAL_EXECUTOR):
    training_set = make_training_set(labels, groups)
    feature_space = FeatureSpace(features, training_set, 0, executor)
    return train_heads(feature_space, features["parts"], training_set, executor)


def predict_with_best_head(trained, features):
    return next(iter(ClassifierHeads(trained.arrays).predict_probabilities(features).values()))


def compute_class_recalls(probabilities, labels):
    return np.bincount(labels, probabilities.argmax(1) == labels) / np.bincount(labels)


def select_feature_rows(features, indices):
    return {name: rows[indices] for name, rows in features.items()}
