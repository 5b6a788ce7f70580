"""Dense SIFT (`--descriptor dense-sift`): SIFT (Lowe, 2004) on a regular grid, at three patch sizes.

A patch has 4 x 4 cells, each a histogram of 8 gradient orientations. Orientations are binned without computing an angle
or a magnitude. A gradient g is decomposed along its two adjacent unit directions, g = a e_k + b e_{k+1} with a, b >= 0,
and adds a to bin k and b to bin k + 1. For the positive x axis that is max(0, min(gx - gy, gx + gy)), and for the next
diagonal sqrt(2) max(0, min(gx, gy)). Each pixel is accumulated once, with bilinear weights, into a grid of cells over
the whole image, which overlapping patches share.

The 128 bins h of a patch are normalized as in RootSIFT (Arandjelovic and Zisserman, 2012), and rounded to uint8:

    d = min(255, 512 sqrt(h / sum(h)) min(1, sum(h) / SIFT_CONTRAST_THRESHOLD)).

The last factor attenuates a low-contrast patch toward zero. Normalization alone would amplify its noise into an
arbitrary visual word.
"""

import numpy as np

from vwlda.core.jit import compile_inner_kernel, compile_kernel
from vwlda.core.simd import (
    broadcast_scalar,
    cast_vector,
    load_vector,
    multiply_add_pairs,
    select_max,
    select_min,
    store_vector,
)
from vwlda.features.dense_grid import (
    PIXEL_LANES,
    PatchGrid,
    load_pixel_lanes,
    make_dense_descriptor,
    pad_edges,
    reduce_resolution,
)
from vwlda.features.dihedral import build_dihedral_permutations
from vwlda.features.spec import DescriptorSpec
from vwlda.options.extraction import ExtractSettings

SIFT_SIZES_AND_STRIDES = ((16, 8), (32, 8), (48, 12))  # in pixels of the input image
# At this patch size, a patch and its mirror image get different words, for classes that differ only by reflection.
SIFT_MIRROR_SENSITIVE_SIZE = 48
SIFT_VECTOR_LENGTH = 128
SIFT_CELL_SIZE = 4  # in pixels of the downscaled image
SIFT_PATCH_SIZE = 4 * SIFT_CELL_SIZE
# The histogram sum of a patch in which adjacent pixels differ by half a gray level.
SIFT_CONTRAST_THRESHOLD = 1.0 * SIFT_PATCH_SIZE * SIFT_PATCH_SIZE

# The weights, in eighths, of the 8 pixels along one axis that contribute to a cell. They start 2 pixels before it.
_BILINEAR_WEIGHTS = (1, 3, 5, 7, 7, 5, 3, 1)
# The rising and the falling half of those weights, each repeated to fill a SIMD vector.
_WEIGHT_LANES = np.tile(np.array(_BILINEAR_WEIGHTS, np.int16).reshape(2, SIFT_CELL_SIZE), PIXEL_LANES // SIFT_CELL_SIZE)
# These convert the integer sums, in 64ths, to histogram values: for an axis-aligned and for a diagonal orientation.
_BIN_SCALES = (np.float32(1 / 64), np.float32(1.414214 / 64))
_VECTOR_INDICES = np.arange(SIFT_VECTOR_LENGTH).reshape(4, 4, 8)  # cell row, cell column, orientation
SIFT_PERMUTATIONS = build_dihedral_permutations(
    mirror=_VECTOR_INDICES[:, ::-1, (4 - np.arange(8)) % 8].ravel(),
    transpose=_VECTOR_INDICES.swapaxes(0, 1)[:, :, (2 - np.arange(8)) % 8].ravel(),
)


def build_specs(settings: ExtractSettings, device: str) -> list[DescriptorSpec]:
    """Return one spec per patch size."""
    return [
        DescriptorSpec(
            f"dense-sift-{patch_size}",
            patch_size,
            SIFT_VECTOR_LENGTH,
            make_dense_descriptor(compute_sift_grid, patch_size, stride),
            should_whiten=True,
            dihedral_permutations=SIFT_PERMUTATIONS,
            is_mirror_sensitive=patch_size == SIFT_MIRROR_SENSITIVE_SIZE,
        )
        for patch_size, stride in SIFT_SIZES_AND_STRIDES
    ]


def compute_sift_grid(gray: np.ndarray, patch_size: int, stride: int) -> PatchGrid:
    """Describe the patches of a uint8 (height, width) image. `stride` must be a multiple of `patch_size / 4`."""
    downscaled = reduce_resolution(gray, patch_size / SIFT_PATCH_SIZE)
    cell_stride = stride * 4 // patch_size
    vectors = _compute_sift_vectors(downscaled, _WEIGHT_LANES, cell_stride)
    return PatchGrid(vectors, downscaled.shape, SIFT_PATCH_SIZE, cell_stride * SIFT_CELL_SIZE)


@compile_kernel
def _compute_sift_vectors(gray: np.ndarray, weight_lanes: np.ndarray, cell_stride: int) -> np.ndarray:
    """Compute the cell histograms with a separable bilinear filter, and assemble them into patch descriptors."""
    padded = pad_edges(gray)
    n_rows, n_columns = gray.shape[0] // SIFT_CELL_SIZE, gray.shape[1] // SIFT_CELL_SIZE
    height, width = n_rows * SIFT_CELL_SIZE, n_columns * SIFT_CELL_SIZE
    histograms = np.empty((n_rows, n_columns, 8), np.float32)
    cell_sums = np.empty((n_rows, n_columns), np.float32)
    # Buffers for one row of cells, per orientation. `column_sums` starts half a cell to the left of the image.
    column_sums = np.empty((8, width + 2 * PIXEL_LANES), np.int16)
    half_sums = np.empty((8, column_sums.shape[1] // 2), np.int32)  # two partial sums per cell
    zero = broadcast_scalar(np.int16(0), PIXEL_LANES)
    rising, falling = load_vector(weight_lanes, 0, PIXEL_LANES), load_vector(weight_lanes, PIXEL_LANES, PIXEL_LANES)
    for row in range(n_rows):
        # Bin the gradients and filter vertically. South is the direction of increasing y.
        top = row * SIFT_CELL_SIZE - 2
        for x in range(0, width, PIXEL_LANES):
            east = northeast = north = northwest = west = southwest = south = southeast = zero
            for y in range(max(top, 0), min(top + 2 * SIFT_CELL_SIZE, height)):
                gx = load_pixel_lanes(padded, y + 1, x + 2) - load_pixel_lanes(padded, y + 1, x)
                gy = load_pixel_lanes(padded, y + 2, x + 1) - load_pixel_lanes(padded, y, x + 1)
                weight = broadcast_scalar(np.int16(_BILINEAR_WEIGHTS[y - top]), PIXEL_LANES)
                east = east + weight * select_max(select_min(gx - gy, gx + gy), zero)
                west = west - weight * select_min(select_max(gx - gy, gx + gy), zero)
                south = south + weight * select_max(select_min(gy - gx, gx + gy), zero)
                north = north - weight * select_min(select_max(gy - gx, gx + gy), zero)
                southeast = southeast + weight * select_max(select_min(gx, gy), zero)
                northwest = northwest - weight * select_min(select_max(gx, gy), zero)
                southwest = southwest + weight * select_max(select_min(zero - gx, gy), zero)
                northeast = northeast - weight * select_min(select_max(zero - gx, gy), zero)
            for orientation, sums in enumerate((east, southeast, south, southwest, west, northwest, north, northeast)):
                store_vector(column_sums, orientation * column_sums.shape[1] + 2 + x, sums)
        # Zero the margins and filter horizontally.
        for orientation in range(8):
            start = orientation * column_sums.shape[1]
            store_vector(column_sums, start, broadcast_scalar(np.int16(0), 2))
            store_vector(column_sums, start + 2 + width, zero)
            for x in range(start, start + width, PIXEL_LANES):
                left = multiply_add_pairs(load_vector(column_sums, x, PIXEL_LANES), rising)
                right = multiply_add_pairs(load_vector(column_sums, x + SIFT_CELL_SIZE, PIXEL_LANES), falling)
                store_vector(half_sums, x // 2, left + right)
        for column in range(n_columns):
            first, second = np.uint64(2 * column), np.uint64(2 * column + 1)
            cell_sum = np.float32(0)
            for orientation in range(8):
                bin_sum = np.int32(half_sums[orientation, first] + half_sums[orientation, second])
                histograms[row, column, orientation] = bin_value = np.float32(bin_sum) * _BIN_SCALES[orientation % 2]
                cell_sum += bin_value
            cell_sums[row, column] = cell_sum
    bins = histograms.reshape(-1)
    for index in range(len(bins)):
        bins[index] = np.sqrt(bins[index])
    return _assemble_sift_vectors(histograms, cell_sums, cell_stride)


@compile_inner_kernel
def _assemble_sift_vectors(root_bins: np.ndarray, cell_sums: np.ndarray, cell_stride: int) -> np.ndarray:
    """Return the normalized uint8 (n_rows, n_columns, 128) descriptors of patches that are `cell_stride` cells apart.

    `root_bins` holds the square roots of the 8 bins of each cell, and `cell_sums` the sum of the bins themselves.
    """
    height, width = cell_sums.shape
    n_rows, n_columns = max(0, (height - 4) // cell_stride + 1), max(0, (width - 4) // cell_stride + 1)
    vectors = np.empty((n_rows, n_columns, SIFT_VECTOR_LENGTH), np.uint8)
    sums = cell_sums.reshape(-1)
    half, max_value = broadcast_scalar(np.float32(0.5), 32), broadcast_scalar(np.float32(255), 32)
    scales = np.empty(n_columns, np.float32)
    for row in range(n_rows):
        for column in range(n_columns):
            total = np.float32(0)
            for cell_row in range(4):
                # Unsigned indices avoid numba's check for negative indices.
                i = np.uint64((row * cell_stride + cell_row) * width + column * cell_stride)
                total += (sums[i] + sums[i + np.uint64(1)]) + (sums[i + np.uint64(2)] + sums[i + np.uint64(3)])
            scales[column] = np.float32(512) * np.sqrt(total) / max(total, np.float32(SIFT_CONTRAST_THRESHOLD))
        for column in range(n_columns):
            offset = (row * n_columns + column) * SIFT_VECTOR_LENGTH
            for cell_row in range(4):  # One SIMD vector holds a row of 4 cells.
                roots = load_vector(root_bins, ((row * cell_stride + cell_row) * width + column * cell_stride) * 8, 32)
                values = select_min(roots * broadcast_scalar(scales[column], 32) + half, max_value)
                store_vector(vectors, offset + cell_row * 32, cast_vector(values, np.uint8))
    return vectors
