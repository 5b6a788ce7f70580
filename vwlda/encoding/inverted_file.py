"""An inverted file (IVF) index for faster assignment of descriptors to visual words.

The coarse quantizer is the Fisher encoder, which already finds each descriptor's nearest components. Each
component lists the 16 words that are most frequent among its descriptors, so the lists overlap. A search probes the
lists of the two nearest components. It finds the nearest word for about 94% of descriptors, and an almost equally
near one for the rest.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vwlda.core.int16_gemm import GEMM_TILE_WIDTH, pack_right_operand
from vwlda.core.jit import compile_kernel
from vwlda.core.simd import (
    broadcast_pair,
    broadcast_scalar,
    load_vector,
    multiply_add_pairs,
    reduce_min,
    reduce_sum,
    select_min,
)
from vwlda.encoding.fisher_vector import COMPONENT_INDEX_MASK, FisherEncoder
from vwlda.encoding.integer_pca import IntegerPCA
from vwlda.encoding.quantizer import VectorQuantizer

# With fewer words, `VectorQuantizer` is as fast.
IVF_MIN_WORDS = 96
# With longer vectors, the int32 sort keys would overflow.
IVF_MAX_VECTOR_LENGTH = 128
# The largest accepted relative increase of the sample's mean squared quantization error.
IVF_MAX_DISTORTION_INCREASE = 0.01
# Each word of a list occupies one SIMD lane.
LIST_LENGTH = GEMM_TILE_WIDTH
# The low bits of a sort key hold the candidate's index within the two probed lists.
_CANDIDATE_INDEX_BITS = 5


@dataclass(frozen=True)
class InvertedFileIndex:
    """Approximate nearest-centroid search over the word lists of the Fisher components."""

    inverted_lists: np.ndarray  # int32 (n_components, LIST_LENGTH): word indices
    centroids: np.ndarray  # uint8 (n_words, length)

    @classmethod
    def fit(
        cls, sample: np.ndarray, centroids: np.ndarray, fisher_encoder: FisherEncoder, pca: IntegerPCA
    ) -> "InvertedFileIndex | None":
        """Build the index from a `sample` of descriptors.

        Return None for too few words or too long vectors, if some word would get no descriptor of `sample`, or if the
        quantization error would rise by over 1%.
        """
        n_words = len(centroids)
        if n_words < IVF_MIN_WORDS or centroids.shape[1] > IVF_MAX_VECTOR_LENGTH:
            return None
        coordinates = pca(sample)
        component_keys = fisher_encoder.find_nearest_components(coordinates)
        words, squared_distances = VectorQuantizer(centroids, pca)(sample, coordinates)
        # A descriptor gives its word two votes in its nearest component, and one in its second nearest.
        votes = np.zeros((len(fisher_encoder.centroids), n_words))
        np.add.at(votes, (component_keys[:, :2] & COMPONENT_INDEX_MASK, words[:, None]), [2, 1])
        votes[votes.argmax(axis=0), np.arange(n_words)] += votes.max()  # Give even a rare word priority in one list.
        index = cls(np.argsort(-votes, kind="stable")[:, :LIST_LENGTH].astype(np.int32, order="C"), centroids)
        ivf_words, ivf_squared_distances = index(sample, component_keys)
        is_accurate = ivf_squared_distances.sum() <= (1 + IVF_MAX_DISTORTION_INCREASE) * squared_distances.sum()
        return index if is_accurate and len(np.unique(ivf_words)) == n_words else None

    @cached_property
    def _kernel_arguments(self) -> tuple[np.ndarray, ...]:
        listed_centroids = self.centroids[self.inverted_lists.ravel()].astype(np.int32)
        squared_norms = np.vecdot(listed_centroids, listed_centroids)
        candidate_indices = np.arange(2 * LIST_LENGTH, dtype=np.int32)
        return self.inverted_lists, pack_right_operand(-2 * listed_centroids), squared_norms, candidate_indices

    def __call__(self, vectors: np.ndarray, component_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each vector's word and squared distance, given its keys from `find_nearest_components`."""
        return _search_inverted_lists(vectors.astype(np.int16), component_keys, *self._kernel_arguments)


@compile_kernel
def _search_inverted_lists(
    vectors: np.ndarray,
    component_keys: np.ndarray,
    inverted_lists: np.ndarray,
    packed_centroids: np.ndarray,
    squared_norms: np.ndarray,
    candidate_indices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimize the score |c|^2 - 2 x . c over the centroids c in two lists, then add |x|^2 to get the distance."""
    n_vectors, length = vectors.shape
    words, squared_distances = np.empty(n_vectors, np.int32), np.empty(n_vectors, np.int32)
    index_bits = broadcast_scalar(np.int32(_CANDIDATE_INDEX_BITS), LIST_LENGTH)
    for row in range(n_vectors):
        list_a, list_b = component_keys[row, 0] & COMPONENT_INDEX_MASK, component_keys[row, 1] & COMPONENT_INDEX_MASK
        scores_a = load_vector(squared_norms, list_a * LIST_LENGTH, LIST_LENGTH)
        scores_b = load_vector(squared_norms, list_b * LIST_LENGTH, LIST_LENGTH)
        for column in range(0, length, 2):
            pair = broadcast_pair(vectors, row * length + column, LIST_LENGTH)
            centroid_pairs_a = load_vector(packed_centroids, (list_a * length + column) * LIST_LENGTH, 32)
            centroid_pairs_b = load_vector(packed_centroids, (list_b * length + column) * LIST_LENGTH, 32)
            scores_a = scores_a + multiply_add_pairs(centroid_pairs_a, pair)
            scores_b = scores_b + multiply_add_pairs(centroid_pairs_b, pair)
        keys_a = (scores_a << index_bits) + load_vector(candidate_indices, 0, LIST_LENGTH)
        keys_b = (scores_b << index_bits) + load_vector(candidate_indices, LIST_LENGTH, LIST_LENGTH)
        min_key = reduce_min(select_min(keys_a, keys_b))
        partial_norms = broadcast_scalar(np.int32(0), 8)
        for offset in range(row * length, (row + 1) * length, GEMM_TILE_WIDTH):
            values = load_vector(vectors, offset, GEMM_TILE_WIDTH)
            partial_norms = partial_norms + multiply_add_pairs(values, values)
        words[row] = inverted_lists[list_b if min_key & LIST_LENGTH else list_a, min_key & (LIST_LENGTH - 1)]
        squared_distances[row] = (min_key >> _CANDIDATE_INDEX_BITS) + reduce_sum(partial_norms)
    return words, squared_distances
