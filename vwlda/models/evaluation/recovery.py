"""Recovery of the true parts (LDA topics) of synthetic data, which `score` and the report show.

Parts are identified only up to a permutation, so the fitted parts are first matched one to one with the true parts by
solving a linear assignment problem. The token accuracy is then the fraction of tokens whose most probable part matches
their true part. If parts share words, it is below 1 even for the true model.
"""

from dataclasses import dataclass

import numpy as np

from vwlda.models.math.dirichlet import compute_posterior_mean


@dataclass(frozen=True)
class PartRecovery:
    """The matching of fitted parts to true parts that maximizes the token accuracy."""

    token_accuracy: float
    matched_true_parts: np.ndarray  # (M,): the true part of each fitted part, or -1 if it is unmatched
    similarities: np.ndarray  # (M,): the Bhattacharyya coefficient with that true part, or 0
    true_word_given_part: np.ndarray  # (n_true_parts, K): the empirical word frequencies of the true parts

    @classmethod
    def from_counts(cls, confusion: np.ndarray, true_counts: np.ndarray, word_given_part: np.ndarray) -> "PartRecovery":
        """Match the parts of the fitted (M, K) `word_given_part` to the true parts that have tokens.

        `confusion` (n_true_parts, M) counts the tokens by true part and most probable fitted part. `true_counts`
        (n_true_parts, K) counts them by true part and word.
        """
        from scipy.optimize import linear_sum_assignment  # This import is slow.

        true_word_given_part = compute_posterior_mean(true_counts, 1e-12)
        coefficients = np.sqrt(true_word_given_part) @ np.sqrt(word_given_part).T
        nonempty_parts = np.flatnonzero(true_counts.any(axis=1))
        # The coefficients add less than one token to any matching, so they only break ties.
        scores = confusion + coefficients / (2 * len(true_counts))
        rows, columns = linear_sum_assignment(scores[nonempty_parts], maximize=True)
        true_parts = nonempty_parts[rows]
        matches, similarities = np.full(len(word_given_part), -1), np.zeros(len(word_given_part))
        matches[columns] = true_parts
        similarities[columns] = coefficients[true_parts, columns]
        token_accuracy = float(confusion[true_parts, columns].sum() / confusion.sum())
        return cls(token_accuracy, matches, similarities, true_word_given_part)
