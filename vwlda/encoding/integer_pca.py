"""Principal component analysis of uint8 descriptors in fixed-point arithmetic.

The projection is an integer matrix product, so it gives the same bits on every processor. Whitening, the vector
quantizer and the Fisher encoder all operate on its coordinates.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vwlda.core.int16_gemm import GEMM_TILE_HEIGHT, GEMM_TILE_WIDTH, multiply_tile, pack_right_operand
from vwlda.core.jit import compile_kernel
from vwlda.core.pca import compute_pca
from vwlda.core.simd import broadcast_scalar, cast_vector, load_vector, store_vector

_AXIS_FRACTION_BITS = 14
_PCA_SAMPLE_SIZE = 20_000
# If the leading axes explain less than this fraction of the variance, as with whitened descriptors, they cannot rank
# the centroids, and up to _MAX_PCA_AXES axes are retained.
_MIN_EXPLAINED_VARIANCE = 0.5
_MAX_PCA_AXES = 512
_LANES = GEMM_TILE_WIDTH


def pad_to_simd_width(vectors: np.ndarray) -> np.ndarray:
    """Append zero columns up to a multiple of the SIMD width.

    The result is always writable, because numba would compile each kernel again for a read-only array.
    """
    n_padding = -vectors.shape[1] % _LANES
    return np.pad(vectors, ((0, 0), (0, n_padding))) if n_padding else np.require(vectors, requirements=["C", "W"])


def choose_axis_count(length: int) -> int:
    """Return the default number of axes: about a quarter of the padded `length`, from 32 to 128, at most `length`."""
    return min(length, max(32, min(length // 64 * _LANES, 128)))


@dataclass(frozen=True)
class IntegerPCA:
    """Projects padded uint8 vectors onto their leading principal axes."""

    axes: np.ndarray  # int16 (n_axes, length): orthonormal rows multiplied by 2^14
    mean: np.ndarray  # uint8 (length,)

    @classmethod
    def fit(cls, sample: np.ndarray, mirror: np.ndarray | None = None, should_limit_axes: bool = False) -> "IntegerPCA":
        """Fit the axes to the first rows of `sample`.

        `mirror` is the permutation that mirrors a vector. It symmetrizes the statistics, so that mirroring either
        preserves or negates each coordinate. `should_limit_axes` enforces the default number of axes, however little
        variance they explain.
        """
        sample = sample[:_PCA_SAMPLE_SIZE]
        mean = sample.mean(axis=0)
        mean = (mean if mirror is None else (mean + mean[mirror]) / 2).round().astype(np.uint8)
        centered = sample - mean.astype(np.float32)
        scatter = (centered.T @ centered).astype(np.float64)
        if mirror is not None:
            scatter += scatter[mirror][:, mirror]
        axes, variances = compute_pca(scatter)
        n_axes = choose_axis_count(sample.shape[1])
        if not should_limit_axes and variances[:n_axes].sum() < _MIN_EXPLAINED_VARIANCE * variances.sum():
            n_axes = _MAX_PCA_AXES
        return cls(np.round(axes.T[:n_axes] * 2**_AXIS_FRACTION_BITS).astype(np.int16, order="C"), mean)

    @cached_property
    def quantization_step(self) -> int:
        """One coordinate unit in input units. This power of two grows with the length, so that sort keys fit int32."""
        return 1 << max(0, int(np.ceil(np.log2(len(self.mean) / 128) / 2)))

    @cached_property
    def _kernel_arguments(self) -> tuple[np.ndarray, np.ndarray, int]:
        shift_bits = _AXIS_FRACTION_BITS + self.quantization_step.bit_length() - 1
        # The biases subtract the mean, and add half a unit so that the right shift rounds to the nearest integer.
        biases = 2 ** (shift_bits - 1) - self.axes.astype(np.int64) @ self.mean
        return pack_right_operand(self.axes), biases.astype(np.int32), shift_bits

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """Return the rounded int16 coordinates, then GEMM_TILE_HEIGHT padding rows for `multiply_tile` to read."""
        return _project_vectors(vectors, *self._kernel_arguments)


@compile_kernel
def _project_vectors(vectors: np.ndarray, packed_axes: np.ndarray, biases: np.ndarray, shift_bits: int) -> np.ndarray:
    n_vectors, length = vectors.shape
    coordinates = np.empty((n_vectors + GEMM_TILE_HEIGHT, len(biases)), np.int16)
    coordinates[n_vectors:] = 0
    int16_rows = np.zeros((GEMM_TILE_HEIGHT, length), np.int16)
    zero = int(np.intp(0))  # A literal 0 would make numba compile another specialization of `multiply_tile`.
    shift = broadcast_scalar(np.int32(shift_bits), _LANES)
    for start in range(0, n_vectors, GEMM_TILE_HEIGHT):
        for offset in range(0, min(GEMM_TILE_HEIGHT, n_vectors - start) * length, _LANES):
            values = load_vector(vectors, start * length + offset, _LANES)
            store_vector(int16_rows, offset, cast_vector(values, np.int16))
        for tile_index in range(len(packed_axes)):
            tile = multiply_tile(int16_rows, zero, packed_axes, tile_index)
            for row in range(GEMM_TILE_HEIGHT):
                rounded = cast_vector((tile[row] + load_vector(biases, tile_index * _LANES, _LANES)) >> shift, np.int16)
                store_vector(coordinates, (start + row) * len(biases) + tile_index * _LANES, rounded)
    return coordinates
