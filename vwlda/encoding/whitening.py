"""PCA whitening, which reduces the dimension of dense descriptors before they are clustered and quantized.

Descriptors are projected onto their leading principal axes. Unless the images are asymmetric, a patch and its mirror
image are then mapped to the same vector, which doubles the training examples of each word: a descriptor is mirrored
if its first mirror-antisymmetric coordinate is negative. Finally, each coordinate z is partially whitened,

    output = 128 + constant * (z - mean) / std^WHITENING_EXPONENT,

so that fine structure contributes to distances, and not only the strongest edge.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vwlda.core.int16_gemm import GEMM_TILE_WIDTH
from vwlda.core.jit import compile_kernel
from vwlda.core.simd import broadcast_scalar, cast_vector, load_vector, select_max, select_min, store_vector
from vwlda.encoding.integer_pca import IntegerPCA

WHITENING_EXPONENT = 0.9
# The largest standard deviation of an output coordinate. uint8 then covers 4.5 standard deviations on each side.
_MAX_OUTPUT_STD = 28
_WHITENING_SAMPLE_SIZE = 20_000
# Photographs of scenes and objects are well below this value. Directional textures, such as stripes, are well above.
MAX_MIRROR_ASYMMETRY = 0.1
_LANES = GEMM_TILE_WIDTH


def compute_mirror_asymmetry(vectors_by_image: Sequence[np.ndarray], mirror: np.ndarray) -> float:
    """Return the correlation, from about 0 to 1, between the antisymmetric parts of two descriptors of one image.

    The antisymmetric part of x is x - x[mirror]. A high value means that whole images slant in one direction, so
    mirror invariance would remove information that distinguishes them. Only the first 500 images are used.
    """
    total_covariance = total_energy = 0.0
    for vectors in vectors_by_image[:500]:
        if len(vectors) > 1:
            antisymmetric = vectors.astype(np.float32) - vectors[:, mirror]
            energy = float((antisymmetric**2).sum())
            total_covariance += (float((antisymmetric.sum(axis=0) ** 2).sum()) - energy) / (len(vectors) - 1)
            total_energy += energy
    return total_covariance / total_energy if total_energy else 0.0


@dataclass(frozen=True)
class PCAWhitening:
    """Maps padded uint8 (n, length) descriptors to partially whitened uint8 (n, n_axes) vectors."""

    pca: IntegerPCA
    mirror_parity: np.ndarray  # float32 (n_axes,): -1 if mirroring negates the coordinate, otherwise 1
    mean_and_scale: np.ndarray  # float32 (2, n_axes)

    @classmethod
    def fit(cls, sample: np.ndarray, mirror: np.ndarray | None) -> "PCAWhitening":
        """Fit to `sample`. `mirror` is the permutation that mirrors a descriptor; None disables mirror invariance."""
        sample = sample[:_WHITENING_SAMPLE_SIZE]
        if mirror is not None:
            mirror = np.concatenate([mirror, np.arange(len(mirror), sample.shape[1])])
        pca = IntegerPCA.fit(sample, mirror, should_limit_axes=True)
        axes = pca.axes.astype(np.int64)
        is_antisymmetric = np.zeros(len(axes), bool) if mirror is None else (axes * axes[:, mirror]).sum(axis=1) < 0
        parity = np.where(is_antisymmetric, -1, 1).astype(np.float32)
        coordinates = pca(sample)[: len(sample)].astype(np.float64)
        coordinates[coordinates[:, parity.argmin()] < 0] *= parity
        stds = coordinates.std(axis=0) + 1
        scales = stds**-WHITENING_EXPONENT
        scales *= _MAX_OUTPUT_STD / max((stds * scales).max(), 8 ** (1 - WHITENING_EXPONENT))
        return cls(pca, parity, np.array([coordinates.mean(axis=0), scales], np.float32))

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        sign_axis = int(self.mirror_parity.argmin())
        return _whiten_coordinates(self.pca(vectors), len(vectors), self.mirror_parity, sign_axis, self.mean_and_scale)


@compile_kernel
def _whiten_coordinates(
    coordinates: np.ndarray, n_vectors: int, parity: np.ndarray, sign_axis: int, mean_and_scale: np.ndarray
) -> np.ndarray:
    """Multiply each row that is negative at `sign_axis` by `parity`, then center, scale and round it to uint8."""
    n_axes = coordinates.shape[1]
    whitened = np.empty((n_vectors, n_axes), np.uint8)
    zero, one = broadcast_scalar(np.float32(0), _LANES), broadcast_scalar(np.float32(1), _LANES)
    midpoint, max_value = broadcast_scalar(np.float32(128.5), _LANES), broadcast_scalar(np.float32(255), _LANES)
    for row in range(n_vectors):
        should_mirror = broadcast_scalar(np.float32(coordinates[row, sign_axis] < 0), _LANES)
        for axis in range(0, n_axes, _LANES):
            values = cast_vector(load_vector(coordinates, row * n_axes + axis, _LANES), np.float32)
            values = values * (one + should_mirror * (load_vector(parity, axis, _LANES) - one))
            mean, scale = load_vector(mean_and_scale, axis, _LANES), load_vector(mean_and_scale, n_axes + axis, _LANES)
            clipped = select_min(select_max((values - mean) * scale + midpoint, zero), max_value)
            store_vector(whitened, row * n_axes + axis, cast_vector(clipped, np.uint8))
    return whitened
