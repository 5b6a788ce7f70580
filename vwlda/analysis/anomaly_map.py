"""Anomaly maps for aligned images: how unlikely the tokens of an image are at their positions, given n training images.

`outliers` blends this map with that of `distance_map`, by `compute_position_weight`, and scores the peak. The score of
a token is the sum of two terms, each standardized among the tokens of the same descriptor:

- The rarity of its word in its cell of a coarse grid. If c training images have the word in that cell, this is
  -log((c + SPATIAL_PSEUDOCOUNT) / (n + 2 SPATIAL_PSEUDOCOUNT)). A training image is first removed from c and n.
- Its quantization error, which is high for a patch that resembles no training patch.

The map is a Gaussian-weighted local mean of these scores.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vwlda.analysis.alignment import build_gaussian_filter_matrix
from vwlda.core.corpus import Corpus, compute_grid_cells
from vwlda.core.jit import compile_kernel

ANOMALY_MAP_SIZE = 24  # cells per side of a map
SPATIAL_COUNT_GRID_SIZE = 12  # cells per side of the grid on which words are counted
SPATIAL_PSEUDOCOUNT = 0.3
# A larger vocabulary gets no maps, because its counts would be larger than the rest of the model.
MAX_ANOMALY_MAP_WORDS = 1 << 14
_SHRINKAGE_TOKEN_COUNT = 1.0  # added to each local token count, so that nearly empty cells score near 0
_LEAVE_ONE_OUT_COEFFICIENT = 0.6  # see `estimate_held_out_distances`
# Below this weight, positions are not worth the time that they take.
_MIN_POSITION_WEIGHT = 0.1
_SMOOTHING_SIGMA = 0.7  # map cells
_SMOOTHING_MATRIX = build_gaussian_filter_matrix(ANOMALY_MAP_SIZE, np.arange(ANOMALY_MAP_SIZE), _SMOOTHING_SIGMA)
_QUANTIZATION_ERROR_TABLE = 2 ** (np.arange(256, dtype=np.float32) / 16)  # decodes a log-coded error to a distance
_MAP_CELL_CENTERS = (np.indices((ANOMALY_MAP_SIZE, ANOMALY_MAP_SIZE))[::-1].reshape(2, -1).T + 0.5) / ANOMALY_MAP_SIZE
_MAP_CELL_TO_COUNT_CELL = compute_grid_cells(_MAP_CELL_CENTERS, SPATIAL_COUNT_GRID_SIZE, SPATIAL_COUNT_GRID_SIZE)


def decode_distances(corpus: Corpus) -> np.ndarray | None:
    """Return each token's quantization error as a float32 distance, or None if `corpus` has none."""
    errors = corpus.quantization_errors
    return None if errors is None else _QUANTIZATION_ERROR_TABLE.take(errors)


def estimate_held_out_distances(corpus: Corpus, word_fractions: np.ndarray) -> np.ndarray | None:
    """Return each token's distance to its word's centroid, as if its image had not been used to fit the codebook.

    `word_fractions` is (n_images, n_words): the fraction f of a word's training tokens that an image contributed. The
    image has moved that centroid nearer, by a factor that experiments on 10 to 150 images put at about
    exp(-_LEAVE_ONE_OUT_COEFFICIENT f). The result is None if `corpus` has no quantization errors.
    """
    if (distances := decode_distances(corpus)) is None:
        return None
    for index in np.flatnonzero(word_fractions.any(axis=1)):
        tokens = slice(*corpus.offsets[index : index + 2])
        distances[tokens] *= np.exp(_LEAVE_ONE_OUT_COEFFICIENT * word_fractions[index]).take(corpus.words[tokens])
    return distances


def count_words_per_cell(corpus: Corpus) -> np.ndarray:
    """Return uint16 (SPATIAL_COUNT_GRID_SIZE^2, n_words): the number of images that have each word in each cell."""
    assert corpus.positions is not None
    cells = _MAP_CELL_TO_COUNT_CELL.take(compute_grid_cells(corpus.positions, ANOMALY_MAP_SIZE, ANOMALY_MAP_SIZE))
    counts = np.zeros(SPATIAL_COUNT_GRID_SIZE**2 * corpus.n_words, np.uint16)
    for flat_indices in np.split(cells * np.intp(corpus.n_words) + corpus.words, corpus.offsets[1:-1]):
        counts[flat_indices] += 1  # A repeated index is incremented only once.
    return counts.reshape(-1, corpus.n_words)


def compute_position_weight(spatial_word_counts: np.ndarray, word_to_descriptor: np.ndarray) -> float:
    """Return how well a position predicts the words of a held-out training image, from 0 (not at all) to 1.

    The prediction interpolates p(word | cell) and p(word), both leave-one-out, with the best of ten mixture weights. It
    removes a fraction of the cross-entropy of p(word). The result is the square root of that fraction, as a correlation
    is the square root of an explained variance.
    """
    counts = spatial_word_counts.astype(np.float32)
    cells, words = np.nonzero(counts)
    if not len(cells):
        return 0.0
    # Probabilities are conditional on the descriptor.
    cell_totals = np.add.reduceat(counts, np.flatnonzero(np.diff(word_to_descriptor, prepend=-1)), axis=1)
    pair_counts, descriptors = counts[cells, words], word_to_descriptor[words]
    marginal = np.maximum(counts.sum(axis=0)[words] - 1, 0.5) / cell_totals.sum(axis=0)[descriptors]
    conditional = (pair_counts - 1) / np.maximum(cell_totals[cells, descriptors] - 1, 1)
    mixtures = (marginal + np.float32(weight / 10) * (conditional - marginal) for weight in range(10))
    cross_entropies = [-float(pair_counts @ np.log(mixture)) for mixture in mixtures]
    weight = (1 - min(cross_entropies) / cross_entropies[0]) ** 0.5
    return weight if weight >= _MIN_POSITION_WEIGHT else 0.0


def compute_local_means(
    corpus: Corpus, token_scores: np.ndarray, word_to_map: np.ndarray, shrinkage_count: float
) -> np.ndarray:
    """Return the Gaussian-weighted local means of `token_scores`, float32 (n_images, n_maps, side, side).

    `word_to_map` assigns each word's tokens to a map. `shrinkage_count` is added to each local token count.
    """
    assert corpus.positions is not None
    sums = np.zeros((2, len(corpus), word_to_map.max() + 1, ANOMALY_MAP_SIZE, ANOMALY_MAP_SIZE), np.float32)
    _add_to_cells(sums, corpus.offsets, word_to_map.take(corpus.words), corpus.positions, token_scores)
    score_sums, counts = _SMOOTHING_MATRIX @ (sums.reshape(-1, ANOMALY_MAP_SIZE) @ _SMOOTHING_MATRIX.T).reshape(
        sums.shape
    )
    return score_sums / (counts + shrinkage_count)


@compile_kernel
def _add_to_cells(
    sums: np.ndarray, offsets: np.ndarray, maps: np.ndarray, positions: np.ndarray, scores: np.ndarray
) -> None:
    """Add each token's score to its cell of `sums[0]`, and 1 to that of `sums[1]`."""
    side = sums.shape[-1]
    for image in range(len(offsets) - 1):
        for token in range(offsets[image], offsets[image + 1]):
            x = min(max(int(positions[token, 0] * np.float32(side)), 0), side - 1)
            y = min(max(int(positions[token, 1] * np.float32(side)), 0), side - 1)
            sums[0, image, maps[token], y, x] += scores[token]
            sums[1, image, maps[token], y, x] += 1


def count_quantization_errors(corpus: Corpus, word_to_descriptor: np.ndarray) -> np.ndarray:
    """Return the (n_descriptors, 256) histograms of the log-coded quantization errors, or zeros if there are none."""
    errors = corpus.quantization_errors
    flat_indices = [] if errors is None else 256 * word_to_descriptor.take(corpus.words) + errors
    return np.bincount(flat_indices, minlength=256 * (word_to_descriptor.max() + 1)).reshape(-1, 256)


@dataclass(frozen=True)
class AnomalyMapModel:
    """The statistics of the training images against which tokens are scored."""

    n_images: int
    word_to_descriptor: np.ndarray  # (n_words,): the index of the descriptor that each word quantizes
    spatial_word_counts: np.ndarray  # from `count_words_per_cell`
    quantization_error_counts: np.ndarray  # from `count_quantization_errors`

    @cached_property
    def _score_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Offsets and slopes such that a token scores offsets[is_training, cell, word] + slopes[word] * distance."""
        n_held_out = np.arange(2, dtype=np.float32)[:, None, None]
        counts = np.maximum(self.spatial_word_counts - n_held_out, 0)
        offsets = np.log((self.n_images - n_held_out + 2 * SPATIAL_PSEUDOCOUNT) / (counts + SPATIAL_PSEUDOCOUNT))
        slopes = np.zeros(len(self.word_to_descriptor), np.float32)
        for descriptor, error_counts in enumerate(self.quantization_error_counts):
            word_mask = self.word_to_descriptor == descriptor
            mean, std = _compute_weighted_mean_std(offsets[1][:, word_mask], self.spatial_word_counts[:, word_mask])
            offsets[..., word_mask] = (offsets[..., word_mask] - mean) / max(std, 0.5)
            if error_counts.any():
                mean, std = _compute_weighted_mean_std(_QUANTIZATION_ERROR_TABLE, error_counts)
                slopes[word_mask] = slope = 1 / max(std, mean / 10)
                offsets[..., word_mask] -= mean * slope
        return offsets, slopes

    def compute_anomaly_maps(self, corpus: Corpus, distances: np.ndarray | None, is_training: np.ndarray) -> np.ndarray:
        """Return float32 (n_images, ANOMALY_MAP_SIZE, ANOMALY_MAP_SIZE).

        `distances` come from `estimate_held_out_distances`. `is_training` marks the images that are in the counts.
        """
        assert corpus.positions is not None
        offsets, slopes = self._score_tables
        cells = compute_grid_cells(corpus.positions, ANOMALY_MAP_SIZE, ANOMALY_MAP_SIZE)
        cells = cells + corpus.image_indices * ANOMALY_MAP_SIZE**2
        row_starts = (is_training[:, None] * SPATIAL_COUNT_GRID_SIZE**2 + _MAP_CELL_TO_COUNT_CELL) * corpus.n_words
        token_scores = offsets.take(row_starts.take(cells) + corpus.words)
        if distances is not None:
            token_scores += distances * slopes.take(corpus.words)
        word_to_map = np.zeros(corpus.n_words, np.int32)
        return compute_local_means(corpus, token_scores, word_to_map, _SHRINKAGE_TOKEN_COUNT)[:, 0]


def compute_baseline_map(maps: np.ndarray) -> np.ndarray:
    """Return (2, side, side): each cell's mean over training `maps`, and the mean square of its residual.

    A residual map has both the mean map and its own median subtracted.
    """
    means = maps.mean(axis=0)
    return np.array([means, np.square(subtract_medians(maps - means)).mean(axis=0)])


def normalize_anomaly_maps(
    maps: np.ndarray, baseline_map: np.ndarray, n_images: int, is_training: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the z-scores of `maps` against the baseline, without and with each map's median subtracted.

    The baseline was computed from `n_images` images. One that is marked in `is_training` is first removed from it.
    """
    means, variances = baseline_map
    n_held_out = is_training[:, None, None].astype(np.float32)
    correction = n_images / np.maximum(n_images - n_held_out, 1)
    residuals = (maps - means) * correction
    centered_residuals = subtract_medians(residuals)
    stds = np.sqrt(np.maximum(variances * correction - n_held_out * centered_residuals**2 / n_images, 0))
    # The estimate for one cell is noisy with few images, so a multiple of the mean over all cells is added.
    stds += stds.mean(axis=(1, 2), keepdims=True) * (0.2 + 10 / n_images) + 0.01
    return residuals / stds, centered_residuals / stds


def subtract_medians(maps: np.ndarray) -> np.ndarray:
    """Subtract its median from each of the (..., side, side) `maps`."""
    return maps - np.sort(maps.reshape(*maps.shape[:-2], -1))[..., ANOMALY_MAP_SIZE**2 // 2, None, None]


def _compute_weighted_mean_std(values: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    weights = counts / max(counts.sum(), 1)
    mean = float((weights * values).sum())
    return mean, float((weights * (values - mean) ** 2).sum() ** 0.5)
