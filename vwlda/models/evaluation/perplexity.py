"""Held-out perplexity by document completion (Wallach and others, 2009), where each image is a document.

The model observes a random half of an image's tokens, and is scored on the words of the other half. Unlike a
variational bound, this is a probability of unseen data, so it is comparable across models, methods and libraries. The
baseline is the unigram model, which has a single part (LDA topic): the word frequencies of the training images.

    perplexity = exp(-sum_i log Pr(held-out words of i | observed tokens of i) / number of held-out tokens)
"""

import math
import zlib
from itertools import pairwise
from typing import Any

import numpy as np

from vwlda.core.corpus import Corpus, compute_offsets
from vwlda.models.base import PartModel
from vwlda.models.lda.model import LdaModel
from vwlda.models.math.count_blocks import WordCounts


def _sample_held_out_mask(corpus: Corpus, seed: int) -> np.ndarray:
    is_held_out = np.zeros(len(corpus.words), bool)
    for start, stop in pairwise(corpus.offsets.tolist()):
        # The generator is seeded by the image's words, so that its split does not depend on the batch.
        rng = np.random.default_rng([seed, zlib.crc32(corpus.words[start:stop].astype("<i4").tobytes())])
        is_held_out[start + rng.choice(stop - start, (stop - start) // 2, replace=False, shuffle=False)] = True
    return is_held_out


def split_tokens(corpus: Corpus, seed: int) -> tuple[Corpus, Corpus]:
    """Split each image's tokens at random into an observed half, rounded up, and a held-out half."""
    is_held_out = _sample_held_out_mask(corpus, seed)
    return corpus.select_tokens(~is_held_out), corpus.select_tokens(is_held_out)


def score_document_completion(
    model: PartModel, corpus: Corpus, seed: int, word_frequencies: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, per image, the held-out words' log-probability under `model` and under the baseline, and their number.

    `word_frequencies` (K,) are those of the training images, smoothed to be positive. They need not be normalized.
    """
    observed, held_out = split_tokens(corpus, seed)
    log_frequencies = np.log(word_frequencies / word_frequencies.sum())
    baseline = np.bincount(held_out.image_indices, log_frequencies[held_out.words], len(corpus)).astype(np.float64)
    return model.score_held_out_words(observed, held_out), baseline, held_out.token_counts


def score_count_matrix(model: LdaModel, matrix: Any, seed: int) -> float:
    """Return the mean log-probability per held-out token of an (n_images, K) `matrix`, or NaN if none is held out.

    The fractional part of a count becomes one more token, weighted by that fraction.
    """
    from scipy.sparse import coo_array

    word_counts = WordCounts.from_matrix(matrix)
    repeats = np.ceil(word_counts.counts).astype(np.int64)
    entry_offsets = compute_offsets(repeats)
    weights = np.ones(entry_offsets[-1])
    weights[entry_offsets[1:] - 1] = word_counts.counts - (repeats - 1)
    corpus = Corpus(model.n_words, entry_offsets[word_counts.offsets], np.repeat(word_counts.words, repeats))
    is_held_out = _sample_held_out_mask(corpus, seed)
    observed, held_out = (
        coo_array((weights[mask], (corpus.image_indices[mask], corpus.words[mask])), matrix.shape)
        for mask in (~is_held_out, is_held_out)
    )
    scores = model.score_word_counts(model.transform_count_matrix(observed), WordCounts.from_matrix(held_out))
    return float(scores.sum() / weights[is_held_out].sum()) if is_held_out.any() else math.nan


def compute_perplexity(log_probabilities: np.ndarray, token_counts: np.ndarray) -> float:
    """Return the perplexity pooled over per-image `log_probabilities` and `token_counts`, or NaN without tokens."""
    return math.exp(-log_probabilities.sum() / token_counts.sum()) if token_counts.any() else math.nan
