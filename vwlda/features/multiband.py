"""Dense descriptors for images that are neither grayscale nor RGB: the mean and the texture of each band.

They are the multiband counterpart of `color`, which adds them. Shape is captured by the other descriptors, which are
computed on the mean of the bands. Patches are half their size apart, and an image with another band count has none.
"""

import cv2
import numpy as np

from vwlda.features.dense_grid import PatchGrid, make_dense_descriptor
from vwlda.features.dihedral import build_dihedral_permutations
from vwlda.features.spec import DescriptorSpec

BAND_MEAN_PATCH_SIZE = 8  # pixels
BAND_DIFFERENCE_PATCH_SIZE = 16  # pixels
_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))  # (dy, dx): horizontal, diagonal, vertical and antidiagonal
_DIFFERENCE_OFFSETS = [(distance * dy, distance * dx) for distance in (1, 3) for dy, dx in _DIRECTIONS]


def build_specs(n_bands: int) -> list[DescriptorSpec]:
    """Return the specs of the band means and of the band differences, for images with `n_bands` bands."""
    indices = np.arange(len(_DIFFERENCE_OFFSETS) * n_bands).reshape(-1, len(_DIRECTIONS))
    permutations = build_dihedral_permutations(indices[:, [0, 3, 2, 1]].ravel(), indices[:, [2, 1, 0, 3]].ravel())
    return [
        DescriptorSpec(
            f"spectrum-{n_bands}-bands",
            BAND_MEAN_PATCH_SIZE,
            _compute_padded_length(n_bands),
            make_dense_descriptor(compute_band_means, n_bands, input_attribute="bands"),
            should_whiten=True,
            vocabulary_weight=2,
        ),
        DescriptorSpec(
            f"grain-{n_bands}-bands",
            BAND_DIFFERENCE_PATCH_SIZE,
            indices.size,
            make_dense_descriptor(compute_band_differences, n_bands, input_attribute="bands"),
            should_whiten=True,
            dihedral_permutations=permutations,
            is_mirror_sensitive=True,
        ),
    ]


def _compute_padded_length(n_bands: int) -> int:
    return -(-n_bands // 8) * 8  # `PatchGrid` requires a multiple of 8.


def compute_band_means(bands: np.ndarray, n_bands: int) -> PatchGrid:
    """Describe each patch of a uint8 (height, width, `n_bands`) image by its band means, padded with zeros."""
    vectors = _allocate_vector_grid(bands, n_bands, BAND_MEAN_PATCH_SIZE, _compute_padded_length(n_bands))
    for band in range(n_bands if vectors.size else 0):
        vectors[..., band] = _compute_patch_means(bands[..., band], BAND_MEAN_PATCH_SIZE).round()
    return PatchGrid(vectors, bands.shape, BAND_MEAN_PATCH_SIZE, BAND_MEAN_PATCH_SIZE // 2)


def compute_band_differences(bands: np.ndarray, n_bands: int) -> PatchGrid:
    """Describe each patch of a uint8 (height, width, `n_bands`) image by its pixel differences.

    For each band and each of `_DIFFERENCE_OFFSETS`, the value is 16 times the square root of the mean absolute
    difference between pixels at that offset.
    """
    vectors = _allocate_vector_grid(bands, n_bands, BAND_DIFFERENCE_PATCH_SIZE, len(_DIFFERENCE_OFFSETS) * n_bands)
    height, width = bands.shape[:2]
    for band in range(n_bands if vectors.size else 0):
        padded = np.pad(bands[..., band], 2, "edge")
        for index, (dy, dx) in enumerate(_DIFFERENCE_OFFSETS):
            top, left = 2 - dy // 2, 2 - dx // 2  # This approximately centers each pair on its pixel.
            first, second = padded[top:, left:][:height, :width], padded[top + dy :, left + dx :][:height, :width]
            means = _compute_patch_means(cv2.absdiff(first, second), BAND_DIFFERENCE_PATCH_SIZE)
            vectors[..., band * len(_DIFFERENCE_OFFSETS) + index] = np.minimum(16 * np.sqrt(means), 255).round()
    return PatchGrid(vectors, bands.shape, BAND_DIFFERENCE_PATCH_SIZE, BAND_DIFFERENCE_PATCH_SIZE // 2)


def _allocate_vector_grid(bands: np.ndarray, n_bands: int, patch_size: int, vector_length: int) -> np.ndarray:
    """Return one zero vector per patch, or an empty grid if the image does not have `n_bands` bands."""
    grid_shape = [max(0, 2 * side // patch_size - 1) for side in bands.shape[:2]]
    return np.zeros((*(grid_shape if bands.shape[2:] == (n_bands,) else (0, 0)), vector_length), np.uint8)


def _compute_patch_means(band: np.ndarray, patch_size: int) -> np.ndarray:
    """Return the mean of each patch, at a stride of `patch_size / 2`, from an integral image."""
    integral = cv2.integral(band, sdepth=cv2.CV_64F)[:: patch_size // 2, :: patch_size // 2]
    return (integral[2:, 2:] - integral[2:, :-2] - integral[:-2, 2:] + integral[:-2, :-2]) / patch_size**2
