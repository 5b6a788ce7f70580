"""Synthetic corpora, fitting helpers, and reference LDA formulas that share no code with the package."""

import math
from collections import Counter

import numpy as np
from scipy.optimize import linear_sum_assignment

from vwlda.core.corpus import Corpus, compute_offsets
from vwlda.core.parallel import split_range
from vwlda.models.base import TrainingContext
from vwlda.models.iteration import Checkpoint
from vwlda.models.lda.model import LdaModel
from vwlda.options.fitting import FitSettings


def make_corpus(images, n_words):
    """Return a corpus from `images`, which holds a sequence of word indices for each image."""
    words = np.array([word for image in images for word in image], np.int32)
    return Corpus(n_words, compute_offsets([len(image) for image in images]), words)


def sample_synthetic_corpus(n_images=300, mean_token_count=100, n_words=60, n_parts=4, alpha=0.3, beta=0.1, seed=0):
    """Return an LDA model sampled from its priors, and a corpus sampled from that model."""
    rng = np.random.default_rng(seed)
    true_model = LdaModel.from_priors(n_words, n_parts, alpha, beta, rng)
    return true_model, true_model.sample(rng.poisson(mean_token_count, n_images), rng)


def make_context(corpus, n_classes=3, batch_size=64, **context_fields):
    batches = [corpus.select_images(np.arange(len(corpus))[images]) for images in split_range(len(corpus), batch_size)]
    return TrainingContext(lambda: batches, corpus.n_words, n_classes, **context_fields)


def fit_lda(corpus, batch_size=1000, context_fields=None, **settings):
    """Return the (model, fit_stats) of LDA on `corpus`."""
    return LdaModel.fit(make_context(corpus, 0, batch_size, **(context_fields or {})), FitSettings(**settings))


def to_count_matrix(corpus):
    matrix = np.zeros((len(corpus), corpus.n_words))
    np.add.at(matrix, (corpus.image_indices, corpus.words), 1)
    return matrix


def match_rows(true_rows, estimated_rows):
    """Return the index in `estimated_rows` of each of `true_rows`, under the matching of minimum total L1 distance."""
    return linear_sum_assignment(np.abs(true_rows[:, None] - estimated_rows).sum(2))[1]


def compute_recovery_error(true_model, model):
    """Return the largest total variation distance between a true part and its matched fitted part."""
    order = match_rows(true_model.word_given_part, model.word_given_part)
    return np.abs(true_model.word_given_part - model.word_given_part[order]).sum(1).max() / 2


def is_bit_identical(first_fit, second_fit):
    """Return whether two (model, fit_stats) pairs have equal statistics and equal stored arrays."""
    first_arrays, second_arrays = first_fit[0].to_arrays(), second_fit[0].to_arrays()
    has_equal_arrays = all(np.array_equal(first_arrays[key], second_arrays[key]) for key in first_arrays)
    return has_equal_arrays and first_fit[1] == second_fit[1]


def compute_urn_log_probability(groups, values, prior):
    """Return the log-probability of drawing `values` in order, each from the Polya urn of its entry in `groups`."""
    pair_counts, group_sizes, log_probability = Counter(), Counter(), 0.0
    for group, value in zip(groups, values, strict=True):
        log_probability += math.log((prior[value] + pair_counts[group, value]) / (sum(prior) + group_sizes[group]))
        pair_counts[group, value] += 1
        group_sizes[group] += 1
    return log_probability


def compute_urn_log_joint(images, words, parts, alpha, beta):
    """Return the collapsed log Pr(words, parts) of LDA. The first three arguments have one entry per token."""
    return compute_urn_log_probability(images, parts, alpha) + compute_urn_log_probability(parts, words, beta)


class RecordingCheckpoint(Checkpoint):
    """Resumes from `initial_state`, and records a copy of the state after every iteration."""

    def __init__(self, initial_state=None):
        self.initial_state, self.states = initial_state, []

    def load_state(self):
        return self.initial_state

    def save_if_due(self, get_state):
        self.states.append({key: np.array(values) for key, values in get_state().items()})
