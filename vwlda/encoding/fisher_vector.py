"""Fisher vectors (Perronnin, Sanchez and Mensink, 2010), which retain detail that quantization to words discards.

This variant uses k-means centroids as its components, in place of a Gaussian mixture fitted by EM. A token's vector z
holds its leading PCA coordinates, with the last two replaced by its position: the distance |2x - 1| from the image's
vertical midline, and y. The token is soft-assigned to its four nearest components, with weights w proportional to
exp(-distance^2 / temperature). For component k, with u = (z - mean_k) / std_k and n_k = sum w, the first- and
second-order terms are

    sum w u / sqrt(n_k + 2)    and    sum w (u^2 - 1) / sqrt(2 (n_k + 2)).

Their signed square roots (power normalization) are scaled to a fixed L2 norm and quantized to four bits. The
classifier and the image embeddings use the result. Files store it under the name "moments".
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from vwlda.core.int16_gemm import GEMM_TILE_HEIGHT, GEMM_TILE_WIDTH, multiply_tile, pack_right_operand
from vwlda.core.jit import compile_kernel
from vwlda.core.parallel import Executor
from vwlda.core.serialization import Storable
from vwlda.core.simd import broadcast_scalar, cast_vector, load_vector, reduce_min, select_min, store_vector
from vwlda.core.simd_exp import compute_exp_decay
from vwlda.encoding.integer_pca import IntegerPCA
from vwlda.encoding.kmeans import SAMPLE_FRACTION_SCHEDULE, fit_kmeans, select_unique_rows
from vwlda.encoding.quantizer import INT32_MAX, VectorQuantizer

# The factor on the two position coordinates, after power normalization.
FISHER_POSITION_WEIGHT = 1.7
# The root mean square of the stored values, which range from -7 to 7.
FISHER_TARGET_RMS = 2.2
# The number of components that each token is soft-assigned to.
_TOP_K = 4
# A component's sort key has its score in the high bits and its index in this many low bits.
_COMPONENT_INDEX_BITS = 7
MAX_FISHER_COMPONENTS = 1 << _COMPONENT_INDEX_BITS
COMPONENT_INDEX_MASK = MAX_FISHER_COMPONENTS - 1
# The maximum size of the Fisher vector of one descriptor spec.
_MAX_FISHER_BYTES = 4096
_FISHER_SAMPLE_SIZE = 24_000
_LANES = GEMM_TILE_WIDTH


@dataclass(frozen=True)
class FisherEncoder(Storable):
    """Computes the Fisher vectors of one descriptor spec from `IntegerPCA` coordinates."""

    centroids: np.ndarray  # int16 (n_components, n_axes)
    temperature: np.ndarray  # float32 scalar, in squared coordinate units
    means: np.ndarray  # float32 (n_components, n_axes); the last two columns describe the position
    stds: np.ndarray  # same shape and dtype as `means`
    weight: np.ndarray  # float32 scalar, at most 1: the mean square of this spec's values relative to other specs

    STORED_KEYS: ClassVar = {
        "centroids": "group_centres",
        "temperature": "group_temperature",
        "means": "group_means",
        "stds": "group_deviations",
        "weight": "group_weight",
    }

    @classmethod
    def fit(
        cls, sample: np.ndarray, pca: IntegerPCA, max_components: int, rng: np.random.Generator, executor: Executor
    ) -> "FisherEncoder":
        """Fit the components to shuffled, padded uint8 descriptors, with at least four distinct ones per component."""
        sample = sample[:_FISHER_SAMPLE_SIZE]
        max_components = min(max_components, _MAX_FISHER_BYTES // len(pca.axes))
        n_components = max(1, len(select_unique_rows(sample, 4 * max_components)) // 4)
        centroids = fit_kmeans(sample, n_components, rng, executor, pca=pca, schedule=SAMPLE_FRACTION_SCHEDULE[2:])
        squared_distances = VectorQuantizer(centroids, pca)(sample)[1] / pca.quantization_step**2
        temperature = np.array(squared_distances.mean() / 4 + 1, np.float32)
        encoder = cls(pca(centroids)[:n_components], temperature, np.empty(0), np.empty(0), np.ones((), np.float32))

        # Estimate the means and variances by treating the whole sample as one image.
        coordinates = pca(sample)
        component_keys = encoder.find_nearest_components(coordinates)
        positions, offsets = np.zeros((len(sample), 2), np.float32), np.array([0, len(sample)])
        counts, sums = encoder._compute_statistics(coordinates, component_keys, positions, offsets)
        means, mean_squares = (sums[0] / np.maximum(counts[0], 1e-6)[:, None, None]).transpose(1, 0, 2)
        variances = (mean_squares - means**2).clip(0)
        variances += variances.mean(axis=0) / 10 + 1
        means[:, -2:], variances[:, -2:] = 1 / 2, 1 / 12  # Positions are modeled as uniform on [0, 1].
        return replace(encoder, means=np.ascontiguousarray(means), stds=np.sqrt(variances, order="C"))

    @property
    def n_bytes(self) -> int:
        return self.means.size

    @cached_property
    def _kernel_arguments(self) -> tuple[np.ndarray, np.ndarray]:
        """The packed negated centroids, and the part of each sort key that does not depend on the token."""
        packed_centroids, n_components = pack_right_operand(-self.centroids), len(self.centroids)
        half_squared_norms = (self.centroids.astype(np.int64) ** 2).sum(axis=1) // 2
        biases = np.full(len(packed_centroids) * _LANES, INT32_MAX, np.int32)
        biases[:n_components] = (half_squared_norms << _COMPONENT_INDEX_BITS) + np.arange(n_components)
        return packed_centroids, biases

    def find_nearest_components(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the int32 (n_tokens, 4) sort keys of each token's nearest components, in increasing order.

        `coordinates` is the output of `IntegerPCA`, including its padding rows. For token x and centroid c, a key's
        high bits hold |c|^2 / 2 - x . c, and `key & COMPONENT_INDEX_MASK` is the component index.
        """
        component_keys = _rank_components(coordinates, *self._kernel_arguments, min(_TOP_K, len(self.centroids)))
        return component_keys[:-GEMM_TILE_HEIGHT]

    def _compute_statistics(
        self, coordinates: np.ndarray, component_keys: np.ndarray, positions: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        decay_rate = np.float32(2 / self.temperature)  # Differences of scores are half those of squared distances.
        return _accumulate_statistics(coordinates, component_keys, positions, offsets, len(self.centroids), decay_rate)

    def compute_fisher_vectors(
        self, coordinates: np.ndarray, component_keys: np.ndarray, positions: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        """Return the packed Fisher vectors, uint8 (n_images, n_bytes).

        Image i has the tokens `offsets[i]:offsets[i + 1]`. `positions` are in the unit square. Each byte holds a
        first-order term in its high four bits and the corresponding second-order term in its low four bits.
        """
        counts, sums = self._compute_statistics(coordinates, component_keys, positions, offsets)
        target_rms = FISHER_TARGET_RMS * float(self.weight) ** 0.5
        return _finalize_fisher_vectors(counts, sums, self.means, self.stds, target_rms)


@compile_kernel
def unpack_fisher_vectors(fisher_vectors: np.ndarray) -> np.ndarray:
    """Unpack contiguous uint8 (n, n_bytes) rows to float32 (n, 2 * n_bytes), with the high four bits first."""
    packed = fisher_vectors.reshape(-1)
    values = np.empty(2 * len(packed), np.float32)
    for index in range(len(packed)):
        values[2 * index] = np.int8(packed[index]) >> 4
        values[2 * index + 1] = np.int8(packed[index] << 4) >> 4
    return values.reshape(fisher_vectors.shape[0], 2 * fisher_vectors.shape[1])


@compile_kernel
def _rank_components(coordinates: np.ndarray, packed_centroids: np.ndarray, biases: np.ndarray, k: int) -> np.ndarray:
    """Return the `k` smallest sort keys of each row of `coordinates`, by repeated selection of the minimum."""
    n_keys = len(biases)
    keys = np.empty((GEMM_TILE_HEIGHT, n_keys), np.int32)
    top_keys = np.zeros((len(coordinates), _TOP_K), np.int32)
    index_bits = broadcast_scalar(np.int32(_COMPONENT_INDEX_BITS), _LANES)
    for start in range(0, len(coordinates) - GEMM_TILE_HEIGHT, GEMM_TILE_HEIGHT):
        for tile_index in range(len(packed_centroids)):
            tile = multiply_tile(coordinates, start, packed_centroids, tile_index)
            bias = load_vector(biases, tile_index * _LANES, _LANES)
            for row in range(GEMM_TILE_HEIGHT):
                store_vector(keys, row * n_keys + tile_index * _LANES, (tile[row] << index_bits) + bias)
        # With the rows in the inner loop, the processor overlaps their independent chains of comparisons.
        for rank in range(k):
            for row in range(GEMM_TILE_HEIGHT):
                # Subtracting `shift` wraps the keys that are already selected around to the top of the int32 range.
                shift = np.int32(top_keys[start + row, rank - 1] + 1 + 2**31) if rank else np.int32(0)
                min_keys = broadcast_scalar(np.int32(INT32_MAX), _LANES)
                for column in range(0, n_keys, _LANES):
                    shifted = load_vector(keys, row * n_keys + column, _LANES) - broadcast_scalar(shift, _LANES)
                    min_keys = select_min(min_keys, shifted)
                top_keys[start + row, rank] = reduce_min(min_keys) + shift
    return top_keys


@compile_kernel
def _accumulate_statistics(
    coordinates: np.ndarray,
    component_keys: np.ndarray,
    positions: np.ndarray,
    offsets: np.ndarray,
    n_components: int,
    decay_rate: np.float32,
) -> tuple[np.ndarray, np.ndarray]:
    """Return sum w, (n_images, n_components), and sum w z and sum w z^2, (n_images, n_components, 2, n_axes).

    A token's weights w are the softmax of -`decay_rate` * score over its nearest components.
    """
    n_tokens, n_axes, n_images = len(component_keys), coordinates.shape[1], len(offsets) - 1
    counts = np.zeros((n_images, n_components), np.float32)
    sums = np.zeros((n_images, n_components, 2, n_axes), np.float32)
    weights = np.zeros((n_tokens + _LANES // _TOP_K, _TOP_K), np.float32)  # padded for the last SIMD load
    vectors = np.empty((n_tokens, n_axes), np.float32)
    k = min(_TOP_K, n_components)
    index_bits = broadcast_scalar(np.int32(_COMPONENT_INDEX_BITS), _TOP_K)
    for token in range(n_tokens):
        scores = load_vector(component_keys, token * _TOP_K, _TOP_K) >> index_bits
        min_score = broadcast_scalar(component_keys[token, 0], _TOP_K) >> index_bits
        exponents = cast_vector(scores - min_score, np.float32) * broadcast_scalar(decay_rate, _TOP_K)
        store_vector(weights, token * _TOP_K, exponents)
    for offset in range(0, n_tokens * _TOP_K, _LANES):
        store_vector(weights, offset, compute_exp_decay(load_vector(weights, offset, _LANES)))
    # Normalize each token's weights, and build its vector z.
    for token in range(n_tokens):
        total = np.float32(0)
        for rank in range(k):
            total += weights[token, rank]
        normalized = load_vector(weights, token * _TOP_K, _TOP_K) / broadcast_scalar(total, _TOP_K)
        store_vector(weights, token * _TOP_K, normalized)
        for offset in range(token * n_axes, (token + 1) * n_axes, _LANES):
            store_vector(vectors, offset, cast_vector(load_vector(coordinates, offset, _LANES), np.float32))
        vectors[token, n_axes - 2] = abs(np.float32(2) * positions[token, 0] - np.float32(1))
        vectors[token, n_axes - 1] = positions[token, 1]
    for image in range(n_images):
        for token in range(np.uint64(offsets[image]), np.uint64(offsets[image + 1])):
            for rank in range(k):
                component, weight = component_keys[token, rank] & COMPONENT_INDEX_MASK, weights[token, rank]
                counts[image, component] += weight
                for axis in range(0, n_axes, _LANES):
                    z = load_vector(vectors, np.intp(token) * n_axes + axis, _LANES)
                    offset = (image * n_components + component) * 2 * n_axes + axis
                    weighted = z * broadcast_scalar(weight, _LANES)
                    store_vector(sums, offset, load_vector(sums, offset, _LANES) + weighted)
                    store_vector(sums, offset + n_axes, load_vector(sums, offset + n_axes, _LANES) + weighted * z)
    return counts, sums


@compile_kernel
def _finalize_fisher_vectors(
    counts: np.ndarray, sums: np.ndarray, means: np.ndarray, stds: np.ndarray, target_rms: float
) -> np.ndarray:
    """Convert the output of `_accumulate_statistics` to normalized, packed Fisher vectors."""
    n_components, n_axes = means.shape
    terms = np.empty((2, n_components, n_axes), np.float32)
    fisher_vectors = np.empty((len(counts), means.size), np.uint8)
    zero = broadcast_scalar(np.float32(0), _LANES)
    for image in range(len(counts)):
        for component in range(n_components):
            count = counts[image, component]
            normalizer = np.float32(1) / np.sqrt(count + np.float32(2))
            for axis in range(n_axes):
                mean, scale = means[component, axis], np.float32(1) / stds[component, axis]
                first_order = sums[image, component, 0, axis] - count * mean
                second_order = sums[image, component, 1, axis] - mean * (sums[image, component, 0, axis] + first_order)
                terms[0, component, axis] = first_order * scale * normalizer
                terms[1, component, axis] = (second_order * scale * scale - count) * normalizer * np.float32(0.5**0.5)
            for order in range(2):
                for axis in range(n_axes - 2, n_axes):
                    terms[order, component, axis] *= np.float32(FISHER_POSITION_WEIGHT**2)

        # The L1 norm of the terms is the squared L2 norm of their square roots.
        values, partial_norms = terms.reshape(-1), zero
        for offset in range(0, len(values), _LANES):
            chunk = load_vector(values, offset, _LANES)
            partial_norms = partial_norms - select_min(chunk, zero - chunk)
        lane_norms, l1_norm = np.empty(_LANES, np.float32), 1e-9
        store_vector(lane_norms, 0, partial_norms)
        for lane in range(_LANES):
            l1_norm += lane_norms[lane]
        squared_scale = np.float32(target_rms**2 * len(values) / l1_norm)

        levels = np.empty(len(values), np.int32)
        for index in range(len(values)):
            level = np.int32(min(np.sqrt(abs(values[index]) * squared_scale) + np.float32(0.5), np.float32(7)))
            levels[index] = -level if values[index] < 0 else level
        packed, second_order_levels = fisher_vectors[image], levels[means.size :]
        for index in range(means.size):
            packed[index] = levels[index] << 4 | second_order_levels[index] & 15
    return fisher_vectors
