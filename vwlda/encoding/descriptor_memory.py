"""A compact memory of the training descriptors that the visual words represent worst, for anomaly detection.

k-means puts its centroids where descriptors are frequent, so a rare but normal patch, such as a corner of an object, is
as far from every word as a defect is. The memory stores such descriptors as *exemplars*, and a quantization error is
the distance to the nearest centroid or exemplar. As in PatchCore (Roth et al., 2022), exemplars are selected by greedy
farthest-point sampling. They never change a descriptor's word.

Only descriptors with a large distance to their centroid are searched, because the others do not affect the peak of an
anomaly map. A training image is not compared with its own exemplars, so that its errors are those of a new image.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vwlda.encoding.integer_pca import IntegerPCA
from vwlda.encoding.quantizer import VectorQuantizer

MAX_MEMORY_SAMPLE_SIZE = 1 << 16  # descriptors
_SEARCHED_FRACTION = 1 / 8  # of the training descriptors
_MIN_EXEMPLARS, _MAX_EXEMPLARS = 256, 1024  # Between these bounds, there is one exemplar per word.
# The search takes noticeable time only in a large collection. From this many sampled images, a memory is kept only if
# it lowers the squared distances of the farthest _VALIDATED_FRACTION of the sample by _MIN_GAIN.
_MIN_VALIDATED_IMAGES, _VALIDATED_FRACTION, _MIN_GAIN = 300, 0.02, 0.025
# A descriptor equals an exemplar below this fraction of `min_squared_distance`. Networks round differently by device.
_EQUALITY_TOLERANCE = 0.02


@dataclass(frozen=True)
class DescriptorMemory:
    """The exemplars of one descriptor spec."""

    exemplars: np.ndarray  # uint8 (n_exemplars, length), preprocessed like the centroids
    source_images: np.ndarray  # int32 (n_exemplars,): equal for the exemplars of one training image
    min_squared_distance: np.ndarray  # int32 scalar: a descriptor at most this far from its centroid is not searched
    pca: IntegerPCA

    @classmethod
    def fit(
        cls, sample: np.ndarray, image_indices: np.ndarray, squared_distances: np.ndarray, pca: IntegerPCA, n_words: int
    ) -> "DescriptorMemory | None":
        """Select exemplars from `sample`, given each row's image and its squared distance to its word's centroid.

        Return None if the exemplars do not help with the descriptors of other images, as among unrelated photographs.
        """
        min_squared_distance = np.quantile(squared_distances, 1 - _SEARCHED_FRACTION, method="lower")
        candidates = np.flatnonzero(squared_distances > min_squared_distance)
        if not len(candidates):
            return None
        max_count = min(max(n_words, _MIN_EXEMPLARS), _MAX_EXEMPLARS)
        selected = candidates[_sample_farthest_points(sample[candidates], squared_distances[candidates], max_count)]
        is_large = image_indices.max() >= _MIN_VALIDATED_IMAGES
        if is_large and _compute_held_out_gain(sample, image_indices, squared_distances, selected) < _MIN_GAIN:
            return None
        return cls(sample[selected], image_indices[selected].astype(np.int32), np.array(min_squared_distance), pca)

    @cached_property
    def _quantizer(self) -> VectorQuantizer:
        return VectorQuantizer(self.exemplars, self.pca)

    def refine_distances(self, vectors: np.ndarray, squared_distances: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return `squared_distances` to the centroids, lowered where an exemplar of another image is nearer.

        Image i has the preprocessed descriptors `vectors[offsets[i] : offsets[i + 1]]`.
        """
        rows = np.flatnonzero(squared_distances > self.min_squared_distance)
        nearest, memory_distances = self._quantizer(vectors.take(rows, axis=0))
        images, sources = np.searchsorted(offsets, rows, side="right"), self.source_images[nearest]
        # A training image is recognized by a descriptor that equals one of its exemplars.
        is_exemplar = memory_distances <= _EQUALITY_TOLERANCE * self.min_squared_distance
        for image in np.unique(images[is_exemplar]):
            is_in_image = images == image
            query_source = np.bincount(sources[is_in_image & is_exemplar]).argmax()
            repeated = np.flatnonzero(is_in_image & (sources == query_source))
            other_exemplars = self.exemplars[self.source_images != query_source]
            distances = _compute_squared_distances(vectors[rows[repeated]], other_exemplars)
            memory_distances[repeated] = distances.min(axis=1, initial=squared_distances.max())
        refined = squared_distances.copy()
        refined[rows] = np.minimum(refined[rows], memory_distances)
        return refined


def _compute_held_out_gain(
    sample: np.ndarray, image_indices: np.ndarray, squared_distances: np.ndarray, selected: np.ndarray
) -> float:
    """Return the mean relative decrease of the largest `squared_distances` by the `selected` rows of other images."""
    farthest = np.argsort(-squared_distances, kind="stable")[: 1 + int(_VALIDATED_FRACTION * len(sample))]
    held_out = _compute_squared_distances(sample[farthest], sample[selected])
    held_out[image_indices[farthest, None] == image_indices[selected]] = np.inf
    return float(1 - np.minimum((held_out.min(axis=1) + 1) / (squared_distances[farthest] + 1), 1).mean())


def _compute_squared_distances(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the (n_vectors, n_others) squared distances of uint8 rows."""
    vectors, others = vectors - np.float32(128), others - np.float32(128)
    return np.maximum(np.vecdot(vectors, vectors)[:, None] + np.vecdot(others, others) - 2 * vectors @ others.T, 0)


def _sample_farthest_points(vectors: np.ndarray, squared_distances: np.ndarray, max_count: int) -> list[int]:
    """Repeatedly select the row that is farthest from the centroids and from the rows selected so far."""
    centered = vectors.astype(np.float32) - 128
    squared_norms, remaining = np.vecdot(centered, centered), squared_distances.astype(np.float32)
    selected: list[int] = []
    while len(selected) < max_count and remaining[index := int(remaining.argmax())] > 0:
        selected.append(index)
        np.minimum(remaining, squared_norms + squared_norms[index] - centered @ (2 * centered[index]), out=remaining)
        remaining[index] = 0
    return selected
