"""Closed forms of LDA when every token's part is observed. A part is an LDA topic, and an image is a document.

The functions take the matrices of `counts.part_counts`: `word_counts` (M, K) holds F_mk, the tokens of word k in part
m, and `image_counts` (n_images, M) holds P_im, the tokens of image i in part m. A prior is a scalar or a vector.
Dirichlet priors are conjugate to the categorical distribution, so with B(a) = prod Gamma(a) / Gamma(sum a):

    joint       prod_m Dir(lambda_m; beta) prod_k lambda_mk^F_mk * prod_i Dir(pi_i; alpha) prod_m pi_im^P_im
    posterior   prod_m Dir(lambda_m; beta + F_m) * prod_i Dir(pi_i; alpha + P_i)
    predictive  (beta_k + F_mk) / sum_k (beta_k + F_mk) * (alpha_m + P_im) / sum_m (alpha_m + P_im)
    Pr(words | parts) = prod_m B(beta + F_m) / B(beta),    Pr(parts) = prod_i B(alpha + P_i) / B(alpha)

Logarithms are natural. These are probabilities of token sequences, so they include no multinomial coefficient.
"""

import numpy as np
from numpy.typing import ArrayLike

from vwlda.errors import SettingError
from vwlda.models.math.dirichlet import compute_log_evidence, compute_posterior_mean
from vwlda.models.math.special import compute_log_gamma


def _broadcast_prior(prior: ArrayLike, counts: np.ndarray) -> np.ndarray:
    """Validate `prior` and `counts`, and return one prior value for each column of `counts`."""
    values, size = np.asarray(prior, np.float64), counts.shape[-1]
    if values.shape not in ((), (1,), (size,)) or not ((values > 0) & np.isfinite(values)).all():
        raise SettingError(f"A prior must be one positive, finite number, or {size:,} of them.")
    if not ((counts >= 0) & np.isfinite(counts)).all():
        raise SettingError("Counts must be finite and non-negative.")
    return np.broadcast_to(values, size)


def _compute_dirichlet_log_density(rows: np.ndarray, prior: np.ndarray, counts: np.ndarray | int = 0) -> float:
    """Return log prod_r Dir(rows_r; prior_r) prod_d rows_rd^counts_rd, where 0^0 is 1."""
    prior = np.broadcast_to(prior, rows.shape)
    exponents = prior - 1 + counts
    with np.errstate(divide="ignore"):
        log_rows = np.log(np.where(exponents == 0, 1.0, rows))
    log_normalizer = compute_log_gamma(prior.sum(1)).sum() - compute_log_gamma(prior).sum()
    return float(log_normalizer + (exponents * log_rows).sum())


def log_joint(
    word_given_part: np.ndarray,
    proportions: np.ndarray,
    word_counts: np.ndarray,
    image_counts: np.ndarray,
    alpha: ArrayLike,
    beta: ArrayLike,
) -> float:
    """Return the joint log density of `word_given_part` (M, K), `proportions` (n_images, M), parts and words."""
    word_term = _compute_dirichlet_log_density(word_given_part, _broadcast_prior(beta, word_counts), word_counts)
    return word_term + _compute_dirichlet_log_density(proportions, _broadcast_prior(alpha, image_counts), image_counts)


def posterior(
    word_counts: np.ndarray, image_counts: np.ndarray, alpha: ArrayLike, beta: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Return the parameters of the independent Dirichlet posteriors of lambda (M, K) and of pi (n_images, M)."""
    return word_counts + _broadcast_prior(beta, word_counts), image_counts + _broadcast_prior(alpha, image_counts)


def log_posterior(
    word_given_part: np.ndarray,
    proportions: np.ndarray,
    word_counts: np.ndarray,
    image_counts: np.ndarray,
    alpha: ArrayLike,
    beta: ArrayLike,
) -> float:
    """Return the log density of `word_given_part` and `proportions`, given the parts and the words."""
    word_posterior, image_posterior = posterior(word_counts, image_counts, alpha, beta)
    word_term = _compute_dirichlet_log_density(word_given_part, word_posterior)
    return word_term + _compute_dirichlet_log_density(proportions, image_posterior)


def log_predictive(word_counts: np.ndarray, image_row: np.ndarray, alpha: ArrayLike, beta: ArrayLike) -> np.ndarray:
    """Return the (M, K) log Pr(part, word) of a new token in the image whose row of P is `image_row`."""
    proportions = compute_posterior_mean(image_row, _broadcast_prior(alpha, image_row))
    word_given_part = compute_posterior_mean(word_counts, _broadcast_prior(beta, word_counts))
    return np.log(proportions)[:, None] + np.log(word_given_part)


def collapsed_log_likelihood(word_counts: np.ndarray, beta: ArrayLike) -> float:
    """Return log Pr(words | parts). For several batches, sum their `word_counts` and call this once."""
    return compute_log_evidence(word_counts, _broadcast_prior(beta, word_counts))


def collapsed_log_prior(image_counts: np.ndarray, alpha: ArrayLike) -> float:
    """Return log Pr(parts). Images are independent, so the results of several batches can be summed."""
    return compute_log_evidence(image_counts, _broadcast_prior(alpha, image_counts))
