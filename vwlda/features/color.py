"""The dense color descriptor (`--descriptor colour`): local statistics in an opponent color space.

A patch has 2 x 2 cells. Each cell contributes the mean and the spread of lightness and of two opponent channels, which
gives 24 values. This descriptor also adds the specs of `multiband` and `brightness`, for images that are not RGB.
"""

import cv2
import numpy as np

from vwlda.features import brightness, multiband
from vwlda.features.dense_grid import PatchGrid, make_dense_descriptor, reduce_resolution
from vwlda.features.dihedral import build_dihedral_permutations
from vwlda.features.spec import DescriptorSpec
from vwlda.options.extraction import ExtractSettings

COLOR_PATCH_SIZE = 24  # in pixels of the input image
COLOR_VECTOR_LENGTH = 24
_CELL_SIZE = 4  # in pixels of the downscaled image
_DOWNSCALED_PATCH_SIZE = 2 * _CELL_SIZE
# An affine map to lightness, red-green and yellow-blue. Lightness has half its usual range, so that hue dominates.
_RGB_TO_OPPONENT = np.array([[1 / 6, 1 / 6, 1 / 6, 64], [1, -1, 0, 128], [0.5, 0.5, -1, 128]], np.float32)
_VECTOR_INDICES = np.arange(COLOR_VECTOR_LENGTH).reshape(2, 2, 6)  # cell row, cell column, statistic
_PERMUTATIONS = build_dihedral_permutations(_VECTOR_INDICES[:, ::-1].ravel(), _VECTOR_INDICES.swapaxes(0, 1).ravel())


def build_specs(settings: ExtractSettings, device: str) -> list[DescriptorSpec]:
    """Return the color spec, followed by the multiband and brightness specs that `settings` require."""
    color_spec = DescriptorSpec(
        f"colour-{COLOR_PATCH_SIZE}",
        COLOR_PATCH_SIZE,
        COLOR_VECTOR_LENGTH,
        make_dense_descriptor(compute_color_grid, COLOR_PATCH_SIZE, input_attribute="pixels"),
        should_whiten=True,
        dihedral_permutations=_PERMUTATIONS,
        vocabulary_weight=0.5,
    )
    multiband_specs = [spec for n_bands in settings.multiband_counts for spec in multiband.build_specs(n_bands)]
    return [color_spec, *multiband_specs, *([brightness.build_spec()] if settings.has_full_depth_texture else [])]


def compute_color_grid(pixels: np.ndarray, patch_size: int) -> PatchGrid:
    """Describe the patches of a uint8 RGB image, at a stride of `patch_size / 2`. A grayscale image has none.

    The spread is `16 * (variance + 1) ** (1 / 4)`.
    """
    n_rows, n_columns = (2 * side // patch_size for side in pixels.shape[:2])  # of cells
    if pixels.ndim == 2 or min(n_rows, n_columns) < 2:
        vectors = np.empty((0, 0, COLOR_VECTOR_LENGTH), np.uint8)
        return PatchGrid(vectors, pixels.shape, _DOWNSCALED_PATCH_SIZE, _CELL_SIZE)
    downscaled = reduce_resolution(pixels, patch_size / _DOWNSCALED_PATCH_SIZE)
    cropped = downscaled[: n_rows * _CELL_SIZE, : n_columns * _CELL_SIZE]
    opponent = cv2.transform(cropped.astype(np.float32), _RGB_TO_OPPONENT)
    mean = cv2.resize(opponent, (n_columns, n_rows), interpolation=cv2.INTER_AREA)
    mean_square = cv2.resize(opponent**2, (n_columns, n_rows), interpolation=cv2.INTER_AREA)
    spread = 16 * np.sqrt(np.sqrt(np.maximum(mean_square - mean**2, 0) + 1))
    cells = np.concatenate([mean, spread], axis=2).clip(0, 255).round().astype(np.uint8)
    vectors = np.concatenate([cells[:-1, :-1], cells[:-1, 1:], cells[1:, :-1], cells[1:, 1:]], axis=2)
    return PatchGrid(vectors, downscaled.shape, _DOWNSCALED_PATCH_SIZE, _CELL_SIZE)
