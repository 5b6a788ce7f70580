"""Inference of an image's part proportions pi with the parts fixed: the topic proportions of a new LDA document.

If the image has C_k tokens of word k, the log posterior density of the logits of pi is

    sum_k C_k log sum_m pi_m lambda_mk + sum_m alpha_m log pi_m + constant.

This is concave in pi, so the maximum does not depend on the initialization. It equals the posterior mean when the
tokens' parts are certain. EM finds it, accelerated by momentum on log pi. Every image takes the same number of steps:

    P_m = pi_m sum_k C_k lambda_mk / (sum_n pi_n lambda_nk),    pi_m <- (alpha_m + P_m) / (sum alpha + sum C)
"""

import numpy as np

from vwlda.models.math.count_blocks import MIN_RELATIVE_WEIGHT, CountBlock, WordCounts, iter_block_counts
from vwlda.models.math.dirichlet import compute_posterior_mean

# After this many steps, held-out perplexity has converged to four significant digits.
PROPORTION_EM_STEPS = 20


def compute_relative_word_weights(word_given_part: np.ndarray) -> np.ndarray:
    """Return lambda' as float32 (K, M), with each word's row scaled to a maximum of 1, which changes no update."""
    weights = word_given_part.T / np.maximum(word_given_part.max(0), np.finfo(np.float64).tiny)[:, None]
    return np.maximum(weights, MIN_RELATIVE_WEIGHT).astype(np.float32, order="C")


def _infer_block_proportions(block: CountBlock, word_weights: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    word_weights, prior = word_weights[block.vocabulary_index], alpha.astype(np.float32)
    weights = previous = np.ones((len(block), len(alpha)), np.float32)
    for step in range(PROPORTION_EM_STEPS):
        counts = weights * block.compute_ratio_products(weights, word_weights, with_words=False, with_score=False)[0]
        posterior = counts + prior
        momentum = np.float32(step / (step + 2))
        weights = posterior * np.clip(posterior / previous, 0.5, 2) ** momentum
        weights = np.maximum(weights / weights.max(1, keepdims=True), MIN_RELATIVE_WEIGHT)
        previous = posterior
    return compute_posterior_mean(counts, alpha)


def infer_part_proportions(word_counts: WordCounts, word_weights: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return the float64 (n_images, M) proportions. An image without tokens gets the prior mean.

    `word_weights` is the result of `compute_relative_word_weights`.
    """
    blocks = map(CountBlock.from_word_counts, iter_block_counts([word_counts]))
    chunks = [_infer_block_proportions(block, word_weights, alpha) for block in blocks]
    return np.concatenate(chunks) if chunks else np.empty((0, len(alpha)))
