"""The input of segmentation: one image's thumbnail, with its superpixels and its tokens."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from vwlda.core.corpus import THUMBNAIL_SIDE, Corpus, compute_grid_cells
from vwlda.segmentation.superpixels import Superpixels, convert_to_lab

N_THUMBNAIL_CELLS = THUMBNAIL_SIDE * THUMBNAIL_SIDE


@dataclass(frozen=True)
class SegmentedImage:
    """One image or window. Its *cells* are the pixels of its thumbnail, in row-major order.

    In fitting, they stand in for the cells of the label grid (see `label_map`), so that no image is read again.
    """

    thumbnail: np.ndarray | None
    contrast_gain: float  # multiplies all colors
    superpixels: Superpixels
    words: np.ndarray  # (n_tokens,)
    token_positions: np.ndarray  # (n_tokens, 2): x and y in the unit square

    @classmethod
    def from_corpus(cls, corpus: Corpus, image_index: int, contrast_gain: float) -> Self:
        """Compute the superpixels of one image of `corpus`."""
        assert corpus.positions is not None
        tokens = slice(*corpus.offsets[image_index : image_index + 2])
        thumbnail = None if corpus.thumbnails is None else corpus.thumbnails[image_index]
        superpixels = Superpixels.from_thumbnail(thumbnail, contrast_gain)
        return cls(thumbnail, contrast_gain, superpixels, corpus.words[tokens], corpus.positions[tokens])

    @property
    def n_channels(self) -> int:
        """The number of color channels, or 0 without a thumbnail."""
        return 0 if self.thumbnail is None else self.superpixels.colors.shape[1]

    @property
    def cell_superpixels(self) -> np.ndarray:
        return self.superpixels.index_map.ravel()

    @property
    def token_cells(self) -> np.ndarray:
        return compute_grid_cells(self.token_positions, THUMBNAIL_SIDE, THUMBNAIL_SIDE)

    @cached_property
    def token_superpixels(self) -> np.ndarray:
        return self.cell_superpixels[self.token_cells]

    @property
    def is_valid(self) -> np.ndarray:
        """The mask of the cells that are not nodata. If all are nodata, all count as valid, as they do for SLIC."""
        is_valid = np.zeros(N_THUMBNAIL_CELLS, bool) if self.thumbnail is None else self.thumbnail[..., 0].ravel() > 0
        return is_valid if is_valid.any() else ~is_valid

    def compute_colors(self) -> np.ndarray:
        """Return the float32 (N_THUMBNAIL_CELLS, n_channels) colors of the cells. The image must have a thumbnail."""
        assert self.thumbnail is not None
        return convert_to_lab(self.thumbnail).reshape(N_THUMBNAIL_CELLS, -1) * np.float32(self.contrast_gain)
