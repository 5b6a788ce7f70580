"""The Dirichlet priors and the result type that all LDA fitting methods share.

A part is an LDA topic, and an image is a document. alpha is the prior on an image's proportions of the M parts, and
beta is the prior on a part's distribution over the K words. A prior that the user does not set is fitted to the counts
by maximum marginal likelihood (empirical Bayes).
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from vwlda.models.counts import require_table_size
from vwlda.models.iteration import FitStats
from vwlda.models.math import dirichlet
from vwlda.options.fitting import FitSettings

# The initial (alpha, beta) of fitted priors.
INITIAL_PRIORS = (0.1, 0.03)
# The same for `--start random`, where sparse priors would assign each image to one random part permanently.
RANDOM_INIT_PRIORS = (1.0, 1.0)
COLLAPSED_OBJECTIVE_NAME = "collapsed log-probability"


@dataclass(frozen=True)
class DirichletPriors:
    """The current priors, and whether each is fitted or fixed. Methods take F (M, K) and P (n_images, M)."""

    alpha: np.ndarray  # (M,)
    beta: np.ndarray  # (K,)
    should_fit_alpha: bool = False
    should_fit_beta: bool = False

    @staticmethod
    def from_settings(settings: FitSettings, n_parts: int, n_words: int) -> "DirichletPriors":
        require_table_size("lower --parts or --words", parts=n_parts, words=n_words)
        initial_alpha, initial_beta = RANDOM_INIT_PRIORS if settings.start == "random" else INITIAL_PRIORS
        alpha = dirichlet.make_prior_vector(settings.alpha, n_parts, initial_alpha, "--alpha")
        beta = dirichlet.make_prior_vector(settings.beta, n_words, initial_beta, "--beta")
        return DirichletPriors(alpha, beta, settings.alpha is None, settings.beta is None)

    def fit_to_counts(self, word_counts: np.ndarray, image_counts: np.ndarray, max_steps: int = 10) -> Self:
        """Update the priors that are not fixed, by at most `max_steps` fixed-point steps each.

        alpha is asymmetric, because parts differ in frequency. beta is symmetric, as M rows cannot determine K values.
        """
        alpha, beta = self.alpha, self.beta
        if self.should_fit_alpha:
            alpha = dirichlet.fit_dirichlet_prior(image_counts, alpha, max_steps)
        if self.should_fit_beta:
            beta = dirichlet.fit_dirichlet_prior(word_counts, beta, max_steps, is_symmetric=True)
        return replace(self, alpha=alpha, beta=beta)

    def compute_log_joint(self, word_counts: np.ndarray, image_counts: np.ndarray) -> float:
        """Return the collapsed log Pr(words, parts), with lambda and pi integrated out."""
        log_likelihood = dirichlet.compute_log_evidence(word_counts, self.beta)
        return log_likelihood + dirichlet.compute_log_evidence(image_counts, self.alpha)


@dataclass(frozen=True)
class LdaEstimate:
    """The result of a fitting method. Its counts are observed, expected, or averaged over Gibbs sweeps."""

    word_counts: np.ndarray  # F (M, K)
    image_counts: np.ndarray  # P (n_images, M)
    alpha: np.ndarray
    beta: np.ndarray
    trace: np.ndarray  # (n_chains, n_iterations)
    fit_stats: FitStats
    snapshot_fields: dict[str, np.ndarray] = field(default_factory=dict)  # of `PartModel`; Gibbs sampling only

    def to_model_fields(self) -> dict[str, Any]:
        """Return the fields of `PartModel`, with the posterior mean of lambda as `word_given_part`."""
        word_given_part = dirichlet.compute_posterior_mean(self.word_counts, self.beta)
        model_fields = {"word_given_part": word_given_part, "alpha": self.alpha, "beta": self.beta, "trace": self.trace}
        return model_fields | self.snapshot_fields
