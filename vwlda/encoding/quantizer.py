"""Vector quantization: approximate nearest-centroid search by PCA ranking and exact re-ranking.

k-means and the vocabularies use it to assign descriptors to visual words. The search is in integer arithmetic, so
neither the batch size nor the processor changes a result. With P the leading principal axes, and with the vector x
and the centroid c centered on the mean,

    |x - c|^2 >= |Px - Pc|^2 = |Px|^2 + 2 (|Pc|^2 / 2 - Px . Pc).

Most of the variation in distance lies along those axes, so the score in parentheses ranks the centroids almost
correctly at a fraction of the cost. The centroids are split into blocks of 32 tiles, with one centroid per SIMD lane
in each tile. The best centroid of each lane of each block is a candidate, and the candidates within a margin of the
best score are compared exactly. The result is wrong only if the nearest centroid scores outside the margin, or worse
than another centroid in the same lane and block.
"""

import numpy as np

from vwlda.core.int16_gemm import GEMM_TILE_HEIGHT, GEMM_TILE_WIDTH, multiply_tile, pack_right_operand
from vwlda.core.jit import compile_kernel
from vwlda.core.simd import (
    broadcast_scalar,
    cast_vector,
    compare_less_equal,
    count_trailing_zeros,
    load_vector,
    multiply_add_pairs,
    reduce_min,
    reduce_sum,
    select_min,
    store_vector,
)
from vwlda.encoding.integer_pca import IntegerPCA

INT32_MAX = 2**31 - 1
# A sort key has a centroid's score in its high bits, and the index of its tile within the block in this many low
# bits. One minimum therefore yields both.
_TILE_INDEX_BITS = 5
_TILES_PER_BLOCK = 1 << _TILE_INDEX_BITS
# The number of vectors that are scored against one block before the next block is loaded.
_BATCH_SIZE = 32
_LANES = GEMM_TILE_WIDTH


class VectorQuantizer:
    """Assigns padded uint8 vectors to the nearest of the uint8 (n_centroids, length) `centroids`."""

    def __init__(self, centroids: np.ndarray, pca: IntegerPCA) -> None:
        n_centroids = len(centroids)
        self._centroids, self._pca = centroids.astype(np.int16), pca
        coordinates = pca(centroids)[:n_centroids].astype(np.int64)
        projected_energies = (coordinates**2).sum(axis=1)
        total_energies = ((self._centroids - pca.mean) ** 2.0).sum(axis=1) / pca.quantization_step**2
        self._packed_coordinates = pack_right_operand(-coordinates)
        tile_indices = np.arange(n_centroids) // _LANES % _TILES_PER_BLOCK
        self._biases = np.full(len(self._packed_coordinates) * _LANES, INT32_MAX, np.int32)
        self._biases[:n_centroids] = (projected_energies // 2 << _TILE_INDEX_BITS) + tile_indices
        # The margin covers the energy outside the principal axes, and the error from rounding the coordinates.
        residual_energy = max((total_energies - projected_energies).mean(), 0)
        self._rerank_margin = int(residual_energy + 2 * np.sqrt(projected_energies.mean()) + 8) << _TILE_INDEX_BITS

    def __call__(self, vectors: np.ndarray, coordinates: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return each vector's centroid index and exact squared distance, both int32.

        `coordinates` is `pca(vectors)`, if the caller has already computed it.
        """
        coordinates = self._pca(vectors) if coordinates is None else coordinates
        return _find_nearest_centroids(
            vectors, coordinates, self._centroids, self._packed_coordinates, self._biases, self._rerank_margin
        )


@compile_kernel
def _find_nearest_centroids(
    vectors: np.ndarray,
    coordinates: np.ndarray,
    centroids: np.ndarray,
    packed_coordinates: np.ndarray,
    biases: np.ndarray,
    rerank_margin: int,
) -> tuple[np.ndarray, np.ndarray]:
    n_vectors, length = vectors.shape
    words, squared_distances = np.zeros(n_vectors, np.int32), np.empty(n_vectors, np.int32)
    n_tiles = len(packed_coordinates)
    n_blocks = (n_tiles + _TILES_PER_BLOCK - 1) // _TILES_PER_BLOCK
    n_candidates = n_blocks * _LANES
    candidate_keys = np.empty((_BATCH_SIZE, n_candidates), np.int32)
    index_bits = broadcast_scalar(np.int32(_TILE_INDEX_BITS), _LANES)
    for start in range(0, n_vectors, _BATCH_SIZE):
        n_rows = min(_BATCH_SIZE, n_vectors - start)
        # Find the smallest key in each lane of each block, for four vectors at a time.
        for block in range(n_blocks):
            for row in range(0, n_rows, GEMM_TILE_HEIGHT):
                keys_0 = keys_1 = keys_2 = keys_3 = broadcast_scalar(np.int32(INT32_MAX), _LANES)
                for tile_index in range(block * _TILES_PER_BLOCK, min((block + 1) * _TILES_PER_BLOCK, n_tiles)):
                    tile = multiply_tile(coordinates, start + row, packed_coordinates, tile_index)
                    bias = load_vector(biases, tile_index * _LANES, _LANES)
                    keys_0 = select_min(keys_0, (tile[0] << index_bits) + bias)
                    keys_1 = select_min(keys_1, (tile[1] << index_bits) + bias)
                    keys_2 = select_min(keys_2, (tile[2] << index_bits) + bias)
                    keys_3 = select_min(keys_3, (tile[3] << index_bits) + bias)
                offset = row * n_candidates + block * _LANES
                store_vector(candidate_keys, offset, keys_0)
                store_vector(candidate_keys, offset + n_candidates, keys_1)
                store_vector(candidate_keys, offset + 2 * n_candidates, keys_2)
                store_vector(candidate_keys, offset + 3 * n_candidates, keys_3)
        # Compute exact distances to the candidates within the margin.
        for row in range(n_rows):
            min_keys = load_vector(candidate_keys, row * n_candidates, _LANES)
            for block in range(1, n_blocks):
                block_keys = load_vector(candidate_keys, row * n_candidates + block * _LANES, _LANES)
                min_keys = select_min(min_keys, block_keys)
            max_key = broadcast_scalar(np.int32(min(reduce_min(min_keys) + rerank_margin, INT32_MAX - 1)), _LANES)
            nearest = 2**62  # The squared distance is in the high 32 bits, and the word in the low 32 bits.
            for block in range(n_blocks):
                block_keys = load_vector(candidate_keys, row * n_candidates + block * _LANES, _LANES)
                lane_mask = compare_less_equal(block_keys, max_key)
                while lane_mask:
                    lane = count_trailing_zeros(lane_mask)
                    lane_mask = lane_mask & (lane_mask - 1)
                    tile_in_block = candidate_keys[row, np.uint64(block * _LANES + lane)] & (_TILES_PER_BLOCK - 1)
                    word = (block * _TILES_PER_BLOCK + tile_in_block) * _LANES + lane
                    partial_sums = broadcast_scalar(np.int32(0), 8)
                    for column in range(0, length, _LANES):
                        values = cast_vector(load_vector(vectors, (start + row) * length + column, _LANES), np.int16)
                        differences = values - load_vector(centroids, word * length + column, _LANES)
                        partial_sums = partial_sums + multiply_add_pairs(differences, differences)
                    nearest = min(nearest, np.int64(reduce_sum(partial_sums)) << 32 | word)
            words[start + row], squared_distances[start + row] = nearest & 0xFFFFFFFF, nearest >> 32
    return words, squared_distances
