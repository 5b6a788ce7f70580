"""Anomaly maps that ignore position: how far the descriptors at each location are from all training descriptors.

A token's distance is its quantization error: the distance to the nearest centroid or exemplar of the codebook (see
`encoding.descriptor_memory`). Some words are more variable than others, so the distance is divided by an expected
distance, which is halfway between the mean of its word and the mean of its descriptor.

A defect may show in only one descriptor or patch size, so each descriptor has its own map: the local mean of the
relative distances, minus the map's median. Each map is standardized by the distribution of its peak over the training
images, and the result is the norm of their positive parts.
"""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from vwlda.analysis.anomaly_map import compute_local_means, subtract_medians
from vwlda.core.corpus import Corpus
from vwlda.core.serialization import Storable

_WORD_PSEUDOCOUNT = 5  # tokens, with the mean distance of the descriptor
_SHRINKAGE_TOKEN_COUNT = 0.2
_MIN_PEAK_SCALE = 0.02  # A smaller difference in relative distance is never significant.
# In units of the peak scale: a map contributes where it exceeds its median training peak minus this margin.
_PEAK_MARGIN = 1.5


@dataclass(frozen=True)
class DistanceMapModel(Storable):
    """The statistics of the training images. The arrays are empty if there are no distances, as before format 3."""

    expected_distances: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))  # (n_words,)
    # (n_descriptors,): the median peak, and the distance from there to the 90th percentile
    peak_medians: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    peak_scales: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    STORED_KEYS: ClassVar = {
        "expected_distances": "expected_distances",
        "peak_medians": "peak_medians",
        "peak_scales": "peak_scales",
    }

    @classmethod
    def from_word_sums(cls, distance_sums: np.ndarray, word_totals: np.ndarray, word_to_descriptor: np.ndarray) -> Self:
        """Set the expected distances from each word's sum of distances and token count. `fit_peaks` sets the rest."""
        sums, counts = (np.bincount(word_to_descriptor, values) for values in (distance_sums, word_totals))
        descriptor_means = ((sums + 1) / (counts + 1))[word_to_descriptor]
        word_means = (distance_sums + _WORD_PSEUDOCOUNT * descriptor_means) / (word_totals + _WORD_PSEUDOCOUNT)
        return cls(((word_means + descriptor_means) / 2).astype(np.float32))

    def compute_descriptor_maps(
        self, corpus: Corpus, distances: np.ndarray, word_to_descriptor: np.ndarray
    ) -> np.ndarray:
        """Return float32 (n_images, n_descriptors, side, side). The map of a descriptor without tokens is 0."""
        token_scores = distances / self.expected_distances.take(corpus.words) - 1
        return subtract_medians(compute_local_means(corpus, token_scores, word_to_descriptor, _SHRINKAGE_TOKEN_COUNT))

    def fit_peaks(self, descriptor_maps: np.ndarray) -> Self:
        """Fit the standardization to the `descriptor_maps` of the training images."""
        peaks = descriptor_maps.max(axis=(2, 3)).T
        quantiles = [np.quantile(values[values > 0] if values.any() else values, [0.5, 0.9]) for values in peaks]
        medians, upper_deciles = np.array(quantiles, np.float32).T
        return replace(self, peak_medians=medians, peak_scales=np.maximum(upper_deciles - medians, _MIN_PEAK_SCALE))

    def merge_descriptor_maps(self, descriptor_maps: np.ndarray) -> np.ndarray:
        """Return one nonnegative map per image, (n_images, side, side)."""
        scores = descriptor_maps / self.peak_scales[:, None, None]
        scores -= np.maximum(self.peak_medians / self.peak_scales - _PEAK_MARGIN, 0)[:, None, None]
        np.maximum(scores, 0, out=scores)
        return np.sqrt(np.einsum("idyx,idyx->iyx", scores, scores))
