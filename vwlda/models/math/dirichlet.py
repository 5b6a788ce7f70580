"""Dirichlet and categorical distributions: posterior means, marginal likelihoods, sampling and prior estimation.

If each row n_r of a count matrix comes from its own distribution drawn from Dir(a), the sequences have probability

    prod_r Gamma(A) / Gamma(A + N_r) * prod_d Gamma(a_d + n_rd) / Gamma(a_d),    A = sum_d a_d,  N_r = sum_d n_rd.

Maximizing a lower bound on this evidence gives a fixed-point iteration that never decreases it (Minka, 2000):

    a_d <- a_d * sum_r [digamma(a_d + n_rd) - digamma(a_d)] / sum_r [digamma(A + N_r) - digamma(A)]
"""

import numpy as np

from vwlda.errors import SettingError
from vwlda.models.math.special import compute_digamma, compute_log_gamma
from vwlda.options.declaration import PriorValue

# A fitted prior is clipped to this range, so that it neither rules out a part or word nor dominates the counts.
FITTED_PRIOR_RANGE = (1e-3, 1e3)
# The iteration stops when no entry of the prior changes by this fraction.
_FIXED_POINT_TOLERANCE = 1e-4


def make_prior_vector(setting: PriorValue, size: int, default: float, flag: str) -> np.ndarray:
    """Broadcast `setting`, or `default` if it is None, to `size` float64 values. `flag` is "--alpha" or "--beta"."""
    values = np.atleast_1d(np.asarray(default if setting is None else setting, np.float64))
    if values.shape not in ((1,), (size,)):
        axis_name = "word" if flag == "--beta" else "part"
        raise SettingError(f"{flag} has {values.size:,} values; give one, or {size:,} (one for each {axis_name}).")
    return np.broadcast_to(values, size).copy()


def compute_posterior_mean(counts: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
    """Return the float64 mean of Dir(`prior` + `counts`) along the last axis."""
    posterior = np.add(counts, prior, dtype=np.float64, order="C")
    return posterior / posterior.sum(-1, keepdims=True)


def compute_log_evidence(counts: np.ndarray, prior: np.ndarray) -> float:
    """Return the log marginal likelihood under Dir(`prior`) of sequences with the (n_rows, n_categories) `counts`."""
    posterior = counts + prior
    prior_term = len(counts) * (compute_log_gamma(prior.sum()) - compute_log_gamma(prior).sum())
    return float(prior_term + compute_log_gamma(posterior).sum() - compute_log_gamma(posterior.sum(1)).sum())


def fit_dirichlet_prior(
    counts: np.ndarray, prior: np.ndarray, max_steps: int, *, is_symmetric: bool = False
) -> np.ndarray:
    """Return `prior` after at most `max_steps` fixed-point steps on the (n_rows, n_categories) `counts`.

    If `is_symmetric`, all entries are scaled by one factor, so that a symmetric prior stays symmetric.
    """
    row_sums = counts.sum(1, dtype=np.float64)
    if len(prior) == 1 or not row_sums.any():  # The evidence does not depend on the prior.
        return prior
    for _ in range(max_steps):
        numerator = compute_digamma(counts + prior).sum(0) - len(counts) * compute_digamma(prior)
        denominator = compute_digamma(row_sums + prior.sum()).sum() - len(counts) * compute_digamma(prior.sum())
        if denominator <= 0:  # The counts are fractions below the rounding error.
            break
        previous = prior
        prior = np.clip(prior * (numerator.mean() if is_symmetric else numerator) / denominator, *FITTED_PRIOR_RANGE)
        if np.abs(prior / previous - 1).max() < _FIXED_POINT_TOLERANCE:
            break
    return prior


def sample_dirichlet(concentration: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one Dirichlet sample along the last axis of `concentration` for each index of the other axes.

    Gamma(a) variates underflow for small a, so they are sampled in log space as Gamma(a + 1) U^(1/a), with U uniform.
    """
    log_gammas = np.log(rng.standard_gamma(concentration + 1.0))
    log_gammas -= rng.standard_exponential(concentration.shape) / concentration
    samples = np.exp(log_gammas - log_gammas.max(-1, keepdims=True))
    return samples / samples.sum(-1, keepdims=True)


def sample_categorical(probabilities: np.ndarray, row_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one int32 category from `probabilities[r]` for each r in `row_indices`, by inverse transform sampling."""
    n_rows, n_categories = probabilities.shape
    cumulative = np.cumsum(probabilities, axis=1, dtype=np.float64)
    # The CDF of row r is shifted to the interval from r to r + 1, so that one binary search serves all rows.
    shifted_cdfs = cumulative / cumulative[:, -1:] + np.arange(n_rows)[:, None]
    shifts = row_indices.astype(np.int64)
    uniforms = np.minimum(shifts + rng.random(len(shifts)), np.nextafter(shifts + 1.0, 0))
    return (np.searchsorted(shifted_cdfs.ravel(), uniforms, side="right") - shifts * n_categories).astype(np.int32)
