"""Code shared by the dense descriptors, which describe square patches on a regular grid.

A larger patch size is computed by applying the same kernel to a downscaled, and thereby smoothed, image. In
low-gradient areas such as a clear sky, only every second row and column of patches is kept. Those patches are nearly
identical, and at full density the topic model would spend a part on them instead of on the objects in the image.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np

from vwlda.core.jit import compile_gil_kernel, compile_inner_kernel
from vwlda.core.simd import broadcast_scalar, cast_vector, load_vector, store_vector
from vwlda.features.spec import DescriptorFunction, DescriptorInput, LocalFeatures

# A patch is low-gradient if its mean of |gx| + |gy|, by central differences, is at most this many gray levels.
LOW_GRADIENT_THRESHOLD = 4
# The number of pixels in one SIMD vector.
PIXEL_LANES = 16


class PatchGrid(NamedTuple):
    """The descriptors of square patches, every `stride` pixels from the top left corner of an image."""

    vectors: np.ndarray  # uint8 (n_rows, n_columns, vector_length); the length is a multiple of 8
    image_shape: tuple[int, ...]  # of the (downscaled) image, whose pixels are the unit of the next two fields
    patch_size: int
    stride: int


def reduce_resolution(pixels: np.ndarray, factor: float) -> np.ndarray:
    """Divide both sides of an image by `factor`."""
    height, width = pixels.shape[:2]
    size = max(1, round(width / factor)), max(1, round(height / factor))
    # Bilinear interpolation is fastest, but skips input pixels above a factor of 2, so larger factors take two steps.
    if factor > 2:
        pixels = reduce_resolution(pixels, factor / 2)
    return pixels if factor == 1 else cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR_EXACT)


@compile_inner_kernel
def pad_edges(gray: np.ndarray) -> np.ndarray:
    """Pad by edge replication: by one pixel, and by `PIXEL_LANES` on the right so that SIMD loads stay in bounds."""
    height, width = gray.shape
    padded = np.empty((height + 2, width + 1 + PIXEL_LANES), np.uint8)
    for y in range(height + 2):
        row = np.uint64(min(max(y - 1, 0), height - 1))
        for x in range(width):
            padded[y, x + 1] = gray[row, x]
        padded[y, 0] = gray[row, 0]
        store_vector(padded, y * padded.shape[1] + width + 1, broadcast_scalar(gray[row, width - 1], PIXEL_LANES))
    return padded


@compile_inner_kernel
def load_pixel_lanes(pixels: np.ndarray, y: int, x: int) -> Any:
    """Load `pixels[y, x : x + PIXEL_LANES]` as an int16 SIMD vector."""
    return cast_vector(load_vector(pixels, y * pixels.shape[1] + x, PIXEL_LANES), np.int16)


def make_dense_descriptor(
    compute_grid: Callable[..., PatchGrid], *arguments: int, input_attribute: str = "gray"
) -> DescriptorFunction:
    """Return a picklable function that calls `compute_grid(image, *arguments)` and subsamples low-gradient patches.

    `input_attribute` names the attribute of `DescriptorInput` that is passed as the image.
    """
    return partial(_compute_dense_features, compute_grid, arguments, input_attribute)


def _compute_dense_features(
    compute_grid: Callable[..., PatchGrid], arguments: tuple, input_attribute: str, images: Sequence[DescriptorInput]
) -> list[LocalFeatures]:
    results = []
    for image in images:
        vectors, (height, width, *_), patch_size, stride = compute_grid(getattr(image, input_attribute), *arguments)
        features = _subsample_low_gradient_patches(vectors, height, width, patch_size, stride, image.gradient_integral)
        results.append(LocalFeatures(*features))
    return results


@compile_gil_kernel
def _subsample_low_gradient_patches(
    vectors: np.ndarray, height: int, width: int, patch_size: int, stride: int, integral: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Drop the low-gradient patches in odd rows or columns, and return the positions and vectors of the others.

    The first five arguments are those of a `PatchGrid`, whose `vectors` are compacted in place. `integral` is the
    gradient integral of the image before downscaling.
    """
    n_rows, n_columns, length = vectors.shape
    flat_vectors = vectors.reshape(-1)
    positions = np.empty((n_rows * n_columns, 2), np.float32)
    full_height, full_width = integral.shape[0] - 1, integral.shape[1] - 1
    column_bounds = np.empty((n_columns, 2), np.int64)
    for column in range(n_columns):
        column_bounds[column, 0] = column * stride * full_width // width
        column_bounds[column, 1] = min((column * stride + patch_size) * full_width // width, full_width)
    n_selected = 0
    for row in range(n_rows):
        top = row * stride * full_height // height
        bottom = min((row * stride + patch_size) * full_height // height, full_height)
        for column in range(n_columns):
            left, right = column_bounds[column, 0], column_bounds[column, 1]
            # The int32 integral may have overflowed, but the sum over one patch is correct modulo 2 ** 32.
            total = integral[bottom, right] - integral[bottom, left] - integral[top, right] + integral[top, left]
            if np.int32(total) > LOW_GRADIENT_THRESHOLD * (bottom - top) * (right - left) or (row | column) & 1 == 0:
                positions[n_selected, 0] = (column * stride + patch_size / 2) / width
                positions[n_selected, 1] = (row * stride + patch_size / 2) / height
                source, target = (row * n_columns + column) * length, n_selected * length
                if source != target:
                    for offset in range(0, length, 8):
                        store_vector(flat_vectors, target + offset, load_vector(flat_vectors, source + offset, 8))
                n_selected += 1
    return positions[:n_selected], flat_vectors[: n_selected * length].reshape(n_selected, length)
