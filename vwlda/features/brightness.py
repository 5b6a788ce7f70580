"""The dense brightness descriptor: the counterpart of `color`, which adds it, for high-bit-depth grayscale images.

The texture of a dim image is computed after a contrast stretch, so only this descriptor distinguishes it from a bright
one. A patch has 2 x 2 cells. Each contributes its mean and its standard deviation on the collection's intensity range,
as `16 * sqrt(value)`, which resolves dark values more finely.
"""

import numpy as np

from vwlda.features.dense_grid import PatchGrid, make_dense_descriptor
from vwlda.features.dihedral import build_dihedral_permutations
from vwlda.features.spec import DescriptorSpec

BRIGHTNESS_PATCH_SIZE = 24  # pixels
_VECTOR_INDICES = np.arange(8).reshape(2, 2, 2)  # cell row, cell column, statistic


def build_spec() -> DescriptorSpec:
    return DescriptorSpec(
        f"brightness-{BRIGHTNESS_PATCH_SIZE}",
        BRIGHTNESS_PATCH_SIZE,
        _VECTOR_INDICES.size,
        make_dense_descriptor(compute_brightness_grid, BRIGHTNESS_PATCH_SIZE, input_attribute="bands"),
        should_whiten=True,
        dihedral_permutations=build_dihedral_permutations(
            _VECTOR_INDICES[:, ::-1].ravel(), _VECTOR_INDICES.swapaxes(0, 1).ravel()
        ),
        vocabulary_weight=0.5,
    )


def compute_brightness_grid(bands: np.ndarray, patch_size: int) -> PatchGrid:
    """Describe the patches of a uint8 (height, width) image, at a stride of `patch_size / 2`. Others have none."""
    cell_size = patch_size // 2
    n_rows, n_columns = (side // cell_size for side in bands.shape[:2])
    if bands.ndim != 2 or min(n_rows, n_columns) < 2:
        return PatchGrid(np.empty((0, 0, _VECTOR_INDICES.size), np.uint8), bands.shape, patch_size, cell_size)
    blocks = bands[: n_rows * cell_size, : n_columns * cell_size].reshape(n_rows, cell_size, n_columns, cell_size)
    statistics = np.dstack([blocks.mean(axis=(1, 3)), blocks.std(axis=(1, 3))])
    cells = np.minimum(16 * np.sqrt(statistics), 255).round().astype(np.uint8)
    vectors = np.concatenate([cells[:-1, :-1], cells[:-1, 1:], cells[1:, :-1], cells[1:, 1:]], axis=2)
    return PatchGrid(vectors, bands.shape, patch_size, cell_size)
