"""Count matrices, and checks on their size.

Tokens are exchangeable, so a topic model depends on them only through counts. A part is an LDA topic, and an image is
a document: F_mk counts the tokens of word k in part m, and P_im the tokens of image i in part m.
"""

import math

import numpy as np

from vwlda import limits
from vwlda.core.corpus import Corpus
from vwlda.errors import VwldaError


def require_table_size(remedy: str, **dimensions: int) -> None:
    """Raise VwldaError, ending in `remedy`, if an array with the named `dimensions` would exceed the size limit.

    Call this before the allocation, as in `require_table_size("lower --parts", parts=n_parts, words=n_words)`.
    """
    size, max_size = math.prod(dimensions.values()), limits.MAX_PARAMETER_ARRAY_SIZE
    if size > max_size:
        shape = " x ".join(f"{length:,} {name}" for name, length in dimensions.items())
        raise VwldaError(f"{shape} make {size:,} values, over the limit of {max_size:,}; {remedy}.")


def require_tokens(n_tokens: float, n_images: int) -> None:
    """Raise VwldaError if the training set has no tokens."""
    if not n_tokens:
        raise VwldaError(f"The {n_images:,} training images have no words, so no model can be fitted.")


def require_gibbs_token_limit(n_tokens: int) -> None:
    """Raise VwldaError if `n_tokens` is too many for the Gibbs sampler, which holds every token in memory."""
    if n_tokens > limits.MAX_TOKENS:
        raise VwldaError(
            f"The images have {n_tokens:,} tokens, over the Gibbs sampler's limit of {limits.MAX_TOKENS:,}; "
            "use --method variational."
        )


def count_pairs(indices: tuple[np.ndarray, ...], shape: tuple[int, ...]) -> np.ndarray:
    """Return the int64 contingency table of `indices`, which holds one index array for each axis of `shape`."""
    return np.bincount(np.ravel_multi_index(indices, shape), minlength=math.prod(shape)).reshape(shape)


def part_counts(corpus: Corpus, n_parts: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the int64 counts F (n_parts, n_words) and P (n_images, n_parts) of a `corpus` with observed parts."""
    if corpus.parts is None:
        raise VwldaError("The tokens have no parts; give a word table with a `part` column.")
    if len(corpus.parts) and corpus.parts.max() >= n_parts:
        raise VwldaError(f"The table has part {corpus.parts.max():,}, but --parts {n_parts:,} ends at {n_parts - 1:,}.")
    word_counts = count_pairs((corpus.parts, corpus.words), (n_parts, corpus.n_words))
    return word_counts, count_pairs((corpus.image_indices, corpus.parts), (len(corpus), n_parts))
