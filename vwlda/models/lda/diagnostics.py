"""Convergence diagnostics for several Gibbs chains.

Parts (LDA topics) are permuted between chains, so both diagnostics are invariant to their order. The split R-hat
(Gelman and Rubin, 1992) compares the traces of half chains of n sweeps, with variance W within them and variance B
between their means. The part similarity is the mean Bhattacharyya coefficient between the parts a and b of two chains,
under the one-to-one matching that maximizes it:

    r_hat = sqrt((n - 1) / n + B / W),    similarity = mean_m sum_k sqrt(a_mk b_mk)
"""

import numpy as np

from vwlda.models.iteration import FitStats

# Chains agree if both diagnostics are within these bounds.
MAX_R_HAT = 1.2
MIN_PART_SIMILARITY = 0.95


def compute_split_r_hat(traces: np.ndarray) -> float | None:
    """Return the split R-hat of (n_chains, n_sweeps) `traces`, near 1 at convergence, or None below 4 sweeps."""
    half_length = traces.shape[1] // 2
    if half_length < 2:
        return None
    halves = np.concatenate([traces[:, :half_length], traces[:, -half_length:]])
    within_variance = max(halves.var(axis=1, ddof=1).mean(), 1e-12)  # With a single part, the trace is constant.
    return float(np.sqrt((half_length - 1) / half_length + halves.mean(1).var(ddof=1) / within_variance))


def compute_part_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """Compare two `word_given_part` matrices: 1 if they have the same rows in any order, 0 if they share no word."""
    from scipy.optimize import linear_sum_assignment  # This import is slow.

    coefficients = np.sqrt(first) @ np.sqrt(second).T
    return float(coefficients[linear_sum_assignment(coefficients, maximize=True)].mean())


def compute_chain_diagnostics(traces: np.ndarray, estimates: list[np.ndarray], best_chain: int) -> FitStats:
    """Return the agreement of the chains, from their `traces` after burn-in and their `estimates` of the topics."""
    r_hat = compute_split_r_hat(traces)
    other_estimates = estimates[:best_chain] + estimates[best_chain + 1 :]
    similarity = min(compute_part_similarity(estimates[best_chain], estimate) for estimate in other_estimates)
    has_same_parts = similarity >= MIN_PART_SIMILARITY
    has_converged = has_same_parts and r_hat is not None and r_hat <= MAX_R_HAT
    return {
        "r_hat": r_hat,
        "part_similarity": similarity,
        "same_parts": has_same_parts,
        "chains_agree": has_converged,
        "converged": has_converged,  # This overrides the weaker test that each trace is stationary.
        "best_chain": best_chain,
    }
