"""Bicubic resizing for preprocessing, bit-exact with Pillow's `Image.resize(..., reducing_gap=2)`.

It takes about an eighth of Pillow's time. The result must be exact, because images are identified by their pixel hash
and stored models expect the same visual words.
"""

from functools import lru_cache

import cv2
import numpy as np

from vwlda.core.jit import compile_kernel
from vwlda.core.simd import broadcast_scalar, cast_vector, load_vector, select_max, select_min, store_vector

_PRECISION_BITS = 22  # fractional bits of the fixed-point filter weights, as in Pillow
_SIMD_LANES = 32
# The unsharp mask before upsampling: its sigma in input pixels, and its strength at an infinite factor.
_SHARPENING_SIGMA, _MAX_SHARPENING = 0.7, 1.5
_MIN_SHARPENED_FACTOR = 1.05  # A smaller one is due to the rounded size of a pyramid level.


def resize_image(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize as `resize_bicubic` does, with aperture correction if that enlarges the image.

    A coarse pixel averages over a larger area, which attenuates fine texture. An unsharp mask restores part of that
    contrast. Its strength is proportional to the share of the blur's variance that finer pixels would not have.
    """
    factor = min((width - 1) / pixels.shape[1], (height - 1) / pixels.shape[0])
    if factor > _MIN_SHARPENED_FACTOR:
        bands = np.moveaxis(pixels, 2, 0).astype(np.float32)
        detail = np.dstack([band - cv2.GaussianBlur(band, (5, 5), _SHARPENING_SIGMA) for band in bands])
        pixels = np.rint(pixels + _MAX_SHARPENING * (1 - factor**-2) * detail).clip(0, 255).astype(np.uint8)
    return resize_bicubic(pixels, width, height)


def resize_bicubic(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize a uint8 image with bands on its last axis to (`height`, `width`, n_bands).

    A box filter first reduces each axis by an integer factor, to no less than twice the target size. A separable
    antialiased bicubic filter does the rest.
    """
    source_height, source_width, n_bands = pixels.shape
    if n_bands not in (1, 3):
        return np.dstack([resize_bicubic(pixels[..., band, None], width, height) for band in range(n_bands)])
    x_factor, y_factor = max(1, source_width // width // 2), max(1, source_height // height // 2)
    x_extent, y_extent = source_width / x_factor, source_height / y_factor
    if x_factor > 1 or y_factor > 1:
        from PIL import Image

        image = Image.fromarray(pixels if n_bands == 3 else pixels[..., 0])
        pixels = np.atleast_3d(np.asarray(image.reduce((x_factor, y_factor))))
    # Each pass rounds to uint8, so the passes must run in the same order as Pillow's.
    if len(pixels) - height > max(2 * (pixels.shape[1] - width), 0):
        return _resample_horizontal(_resample_vertical(pixels, y_extent, height), x_extent, width)
    return _resample_vertical(_resample_horizontal(pixels, x_extent, width), y_extent, height)


def _resample_horizontal(pixels: np.ndarray, extent: float, width: int) -> np.ndarray:
    """Resample the transposed image, because the kernel is vectorized along rows."""
    return np.atleast_3d(cv2.transpose(_resample_vertical(np.atleast_3d(cv2.transpose(pixels)), extent, width)))


def _resample_vertical(pixels: np.ndarray, extent: float, height: int) -> np.ndarray:
    """Resample the first `extent` rows, which can be a fractional number, to `height` rows."""
    rows = np.require(pixels, requirements=["C", "W"]).reshape(len(pixels), -1)
    padded_rows = np.pad(rows, ((0, 0), (0, _SIMD_LANES))) if rows.shape[1] < _SIMD_LANES else rows
    resampled = _apply_filter_taps(padded_rows, *_compute_bicubic_taps(len(rows), extent, height))
    return resampled[:, : rows.shape[1]].reshape(height, *pixels.shape[1:])


@lru_cache(maxsize=64)
def _compute_bicubic_taps(n_rows: int, extent: float, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the input row indices and the int32 fixed-point weights of each output row, both (`height`, n_taps).

    The filter is cubic convolution with a = -0.5 (Keys, 1981), widened by the downscaling factor.
    """
    step = float(np.float32(extent)) / height
    filter_scale = max(step, 1)
    centers = (np.arange(height) + 0.5) * step
    starts, stops = ((centers + sign * 2 * filter_scale + 0.5).astype(np.intp).clip(0, n_rows) for sign in (-1, 1))
    tap_rows = starts[:, None] + np.arange((stops - starts).max())
    x = np.abs((tap_rows - centers[:, None] + 0.5) * (1 / filter_scale))
    weights = np.select([x < 1, x < 2], [(1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5])
    weights *= tap_rows < stops[:, None]
    weights /= weights.cumsum(axis=1)[:, -1:]  # Unlike `sum`, this adds sequentially, as Pillow does.
    return tap_rows.clip(0, n_rows - 1), (np.copysign(0.5, weights) + weights * 2**_PRECISION_BITS).astype(np.int32)


@compile_kernel
def _apply_filter_taps(rows: np.ndarray, tap_rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the rounded and clipped weighted sums of `rows`, which must be at least `_SIMD_LANES` wide."""
    width = rows.shape[1]
    result = np.empty((len(tap_rows), width), np.uint8)
    min_value, max_value = broadcast_scalar(np.int32(0), _SIMD_LANES), broadcast_scalar(np.int32(255), _SIMD_LANES)
    shift = broadcast_scalar(np.int32(_PRECISION_BITS), _SIMD_LANES)
    for row in range(len(tap_rows)):
        for start in range(0, width, _SIMD_LANES):
            x = min(start, width - _SIMD_LANES)  # The last block overlaps the previous one.
            sums = broadcast_scalar(np.int32(1 << (_PRECISION_BITS - 1)), _SIMD_LANES)  # 0.5, for rounding
            for tap in range(tap_rows.shape[1]):
                values = cast_vector(load_vector(rows, tap_rows[row, tap] * width + x, _SIMD_LANES), np.int32)
                sums = sums + values * broadcast_scalar(weights[row, tap], _SIMD_LANES)
            clipped = select_min(select_max(sums >> shift, min_value), max_value)
            store_vector(result, row * width + x, cast_vector(clipped, np.uint8))
    return result
