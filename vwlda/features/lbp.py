"""The dense texture descriptor (`--descriptor texture`): uniform local binary patterns (Ojala et al., 2002).

The code of a pixel has one bit for each of its 8 neighbors, which is set if the neighbor is brighter by more than a
threshold. Each of the 58 uniform codes, which have at most two transitions around the circle, has its own bin, and all
other codes share one. A patch of 2 x 2 cells has two histograms, each padded to 64 bins. The first has a threshold of
0 and responds to the faintest texture; the second has `LBP_CONTRAST_THRESHOLD` and responds only to clear contrast.
A count is stored as `min(255, 32 * sqrt(count))`.
"""

import numpy as np

from vwlda.core.jit import compile_kernel
from vwlda.core.simd import broadcast_scalar, cast_vector, compute_sqrt, load_vector, select_min, store_vector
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

# Patch size in pixels, and Fisher vector components. The larger patches add little information, so they get fewer.
LBP_SIZES_AND_COMPONENTS = ((16, 128), (32, 32))
# At this patch size, a patch and its mirror image get different words.
LBP_MIRROR_SENSITIVE_SIZE = 32
LBP_CONTRAST_THRESHOLD = 8  # gray levels
LBP_BIN_COUNT = 64
LBP_VECTOR_LENGTH = 2 * LBP_BIN_COUNT
LBP_CELL_SIZE = 8  # in pixels of the downscaled image
LBP_PATCH_SIZE = 2 * LBP_CELL_SIZE

# The (y, x) of each bit's neighbor in the 3 x 3 neighborhood, clockwise from the top left.
_NEIGHBOR_OFFSETS = ((0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0))
_LBP_CODES = np.arange(256, dtype=np.uint8)
_IS_UNIFORM_CODE = np.bitwise_count(_LBP_CODES ^ (_LBP_CODES << 1 | _LBP_CODES >> 7)) <= 2
_BIN_BY_CODE = np.where(_IS_UNIFORM_CODE, np.cumsum(_IS_UNIFORM_CODE) - 1, _IS_UNIFORM_CODE.sum()).astype(np.uint8)


def _compute_reflection_permutation(axis: int) -> np.ndarray:
    """Return the permutation of a descriptor under the reflection that moves neighbor i to `(axis - i) % 8`."""
    reflected_codes = sum((_LBP_CODES >> (axis - bit) % 8 & 1) << bit for bit in range(8))
    indices = np.arange(LBP_VECTOR_LENGTH).reshape(-1, LBP_BIN_COUNT)
    indices[:, _BIN_BY_CODE] = indices[:, _BIN_BY_CODE[reflected_codes]]
    return indices.ravel()


_LBP_PERMUTATIONS = build_dihedral_permutations(_compute_reflection_permutation(2), _compute_reflection_permutation(0))


def build_specs(settings: ExtractSettings, device: str) -> list[DescriptorSpec]:
    """Return one spec per patch size."""
    return [
        DescriptorSpec(
            f"texture-{patch_size}",
            patch_size,
            LBP_VECTOR_LENGTH,
            make_dense_descriptor(compute_lbp_grid, patch_size),
            should_whiten=True,
            dihedral_permutations=_LBP_PERMUTATIONS,
            is_mirror_sensitive=patch_size == LBP_MIRROR_SENSITIVE_SIZE,
            max_components=n_components,
        )
        for patch_size, n_components in LBP_SIZES_AND_COMPONENTS
    ]


def compute_lbp_grid(gray: np.ndarray, patch_size: int) -> PatchGrid:
    """Describe the patches of a uint8 (height, width) image, at a stride of `patch_size / 2`."""
    downscaled = reduce_resolution(gray, patch_size / LBP_PATCH_SIZE)
    return PatchGrid(_compute_lbp_vectors(downscaled, _BIN_BY_CODE), downscaled.shape, LBP_PATCH_SIZE, LBP_CELL_SIZE)


@compile_kernel
def _compute_lbp_vectors(gray: np.ndarray, bin_by_code: np.ndarray) -> np.ndarray:
    """Count the codes in each cell, and return the uint8 descriptors of all blocks of 2 x 2 cells."""
    padded = pad_edges(gray)
    n_rows, n_columns = gray.shape[0] // LBP_CELL_SIZE, gray.shape[1] // LBP_CELL_SIZE
    row_stride = n_columns * LBP_VECTOR_LENGTH
    counts = np.zeros(n_rows * row_stride, np.uint8)  # the flattened cell histograms
    # `codes` holds one image row: the codes without a threshold, then those with one from `contrast_start` on.
    contrast_start = n_columns * LBP_CELL_SIZE + PIXEL_LANES
    codes = np.empty(2 * contrast_start, np.int16)
    sign_shift = broadcast_scalar(np.int16(15), PIXEL_LANES)
    threshold = broadcast_scalar(np.int16(LBP_CONTRAST_THRESHOLD), PIXEL_LANES)
    for y in range(n_rows * LBP_CELL_SIZE):
        for x in range(0, n_columns * LBP_CELL_SIZE, PIXEL_LANES):
            center = load_pixel_lanes(padded, y + 1, x + 1)
            plain_code = contrast_code = broadcast_scalar(np.int16(0), PIXEL_LANES)
            for bit in range(7, -1, -1):
                dy, dx = _NEIGHBOR_OFFSETS[bit]
                difference = center - load_pixel_lanes(padded, y + dy, x + dx)
                # The arithmetic shift is -1 for a brighter neighbor and 0 otherwise, so this appends one bit.
                plain_code = plain_code + plain_code - (difference >> sign_shift)
                contrast_code = contrast_code + contrast_code - ((difference + threshold) >> sign_shift)
            store_vector(codes, x, plain_code)
            store_vector(codes, contrast_start + x, contrast_code)
        # The inner loop runs across cells, because adjacent pixels often increment the same bin and would stall.
        for offset in range(LBP_CELL_SIZE):
            for column in range(n_columns):
                x = column * LBP_CELL_SIZE + offset
                cell = y // LBP_CELL_SIZE * row_stride + column * LBP_VECTOR_LENGTH
                plain_bin = np.uint64(cell + bin_by_code[np.uint8(codes[np.uint64(x)])])
                contrast_bin = bin_by_code[np.uint8(codes[np.uint64(contrast_start + x)])]
                counts[plain_bin] += 1
                counts[np.uint64(cell + LBP_BIN_COUNT + contrast_bin)] += 1

    vectors = np.empty((max(n_rows - 1, 0), max(n_columns - 1, 0), LBP_VECTOR_LENGTH), np.uint8)
    scale = broadcast_scalar(np.float32(32), 32)
    half, max_value = broadcast_scalar(np.float32(0.5), 32), broadcast_scalar(np.float32(255), 32)
    for row in range(n_rows - 1):
        for offset in range(0, row_stride - LBP_VECTOR_LENGTH, 32):
            total = broadcast_scalar(np.int16(0), 32)
            for cell_offset in (0, LBP_VECTOR_LENGTH, row_stride, row_stride + LBP_VECTOR_LENGTH):
                total = total + cast_vector(load_vector(counts, row * row_stride + offset + cell_offset, 32), np.int16)
            values = select_min(compute_sqrt(cast_vector(total, np.float32)) * scale + half, max_value)
            store_vector(vectors, row * (row_stride - LBP_VECTOR_LENGTH) + offset, cast_vector(values, np.uint8))
    return vectors
