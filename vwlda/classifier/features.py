"""The classifier's input features, computed from an image's visual words and part proportions.

Each feature has one row per image. Its name appears in the keys of model files.

| Name | Row |
| --- | --- |
| parts | the square roots of the part proportions |
| words | the square roots of the word counts, in the whole image and in each spatial pyramid cell |
| moments | the packed Fisher vector, as the word table stores it |
| bag | the square roots of the word counts, hashed to a bounded length; used only for open-set recognition |
| regions | the square roots of each part's expected token count in each cell; used only by classifiers of format 1 |

The spatial pyramid (Lazebnik, Schmid and Ponce, 2006) has eight cells: four quadrants and four horizontal strips. For
a corpus without positions, "words" covers only the whole image.
"""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from vwlda.core.corpus import Corpus
from vwlda.core.hashing import hash_words
from vwlda.core.jit import compile_kernel

FISHER_FEATURE_NAME = "moments"
N_PYRAMID_CELLS = 8
# A larger vocabulary is hashed to this many columns in the feature "bag".
MAX_HISTOGRAM_BINS = 2048


class RowStore(Protocol):
    """Feature rows that can be read by index: an array, or a buffer on disk."""

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


# Both map a feature name to its rows.
FeatureArrays = dict[str, np.ndarray]
StoredFeatures = Mapping[str, RowStore]


def compute_word_features(corpus: Corpus, fisher_vectors: np.ndarray | None) -> FeatureArrays:
    """Return the features that need no topic model: "words", "bag" and, given `fisher_vectors`, "moments"."""
    features = {"words": _quantize_sqrt_counts(_compute_spatial_pyramid(corpus))} | compute_histogram_features(corpus)
    return features if fisher_vectors is None else features | {FISHER_FEATURE_NAME: fisher_vectors}


def compute_part_features(proportions: np.ndarray) -> np.ndarray:
    """Return the rows of the feature "parts": the Hellinger embedding of the (n_images, n_parts) `proportions`."""
    return np.sqrt(proportions, dtype=np.float32)


def compute_histogram_features(corpus: Corpus) -> FeatureArrays:
    """Return the feature "bag", uint8 (n_images, min(n_words, MAX_HISTOGRAM_BINS))."""
    bins = hash_words(corpus.words, MAX_HISTOGRAM_BINS)
    hashed_corpus = Corpus(min(corpus.n_words, MAX_HISTOGRAM_BINS), corpus.offsets, bins)
    return {"bag": _quantize_sqrt_counts(_compute_spatial_pyramid(hashed_corpus))}


def compute_part_pyramid_features(
    corpus: Corpus, proportions: np.ndarray, word_given_part: np.ndarray
) -> FeatureArrays:
    """Return the feature "regions", float32 (n_images, N_PYRAMID_CELLS * n_parts).

    A token of word k counts toward part m in proportion to `proportions[image, m] * word_given_part[m, k]`.
    """
    word_given_part, proportions = word_given_part.astype(np.float32), proportions.astype(np.float32)
    word_probabilities = np.maximum(proportions @ word_given_part, np.float32(1e-30))
    count_ratios = _compute_spatial_pyramid(corpus)[:, 1:] / word_probabilities[:, None]
    part_ratios = count_ratios.reshape(-1, corpus.n_words) @ word_given_part.T
    expected_counts = part_ratios.reshape(len(corpus), N_PYRAMID_CELLS, -1) * proportions[:, None]
    return {"regions": np.sqrt(expected_counts).reshape(len(corpus), -1)}


def compute_inverse_norms(squared_norms: np.ndarray) -> np.ndarray:
    """Return the factors that scale rows to unit length. The factor of a zero row is 0."""
    return (squared_norms > 0) / np.sqrt(np.maximum(squared_norms, np.float32(1e-20)))


def _quantize_sqrt_counts(counts: np.ndarray) -> np.ndarray:
    """Return each image's square-rooted counts as one uint8 row, scaled to a maximum of 255.

    The scale has no effect on the classifier, which normalizes the rows.
    """
    roots = np.sqrt(counts.reshape(len(counts), -1))
    roots *= 255 / np.maximum(roots.max(axis=1, keepdims=True), 1)
    return roots.round(out=roots).astype(np.uint8)


def _compute_spatial_pyramid(corpus: Corpus) -> np.ndarray:
    """Return the float32 (n_images, 1 + n_cells, n_words) word counts of the whole image, then of each cell."""
    positions = np.empty((0, 2), np.float32) if corpus.positions is None else corpus.positions
    n_cells = 0 if corpus.positions is None else N_PYRAMID_CELLS
    return _count_words_by_cell(corpus.offsets, corpus.words, positions, corpus.n_words, n_cells)


@compile_kernel
def _count_words_by_cell(
    offsets: np.ndarray, words: np.ndarray, positions: np.ndarray, n_words: int, n_cells: int
) -> np.ndarray:
    counts = np.zeros((len(offsets) - 1, 1 + n_cells, n_words), np.float32)
    for image in range(len(offsets) - 1):
        for token in range(offsets[image], offsets[image + 1]):
            counts[image, 0, words[token]] += 1
            if n_cells:
                x, y = positions[token, 0], positions[token, 1]
                strip = (y >= 0.25) + (y >= 0.5) + (y >= 0.75)
                quadrant = strip // 2 * 2 + (x >= 0.5)
                counts[image, 1 + quadrant, words[token]] += 1
                counts[image, 5 + strip, words[token]] += 1
    return counts
