"""What a part emits in one cell of a label grid: a color, and the visual words near the cell.

    log L(part m)  =  log Normal(color; mean_m, covariance_m)  +  t WORD_EVIDENCE_WEIGHT * mean of log P(word | m),

where the mean is over the tokens around the cell, with Gaussian weights. The patches of nearby tokens overlap, so they
are not independent, and together count as only WORD_EVIDENCE_WEIGHT tokens. The topic weight t is lower where color is
reliable (see `feature_config`), because a patch is wider than a cell and would blur small things.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

import cv2
import numpy as np

from vwlda.core.corpus import THUMBNAIL_SIDE, compute_grid_cells
from vwlda.core.linalg import sum_by_group
from vwlda.core.serialization import Storable
from vwlda.segmentation.part_colors import PartColors
from vwlda.segmentation.superpixels import N_SUPERPIXELS, SUPERPIXEL_GRID_SIZE, convert_to_lab

WORD_EVIDENCE_WEIGHT = 4.0
# The word kernel is wide enough to hold WORD_EVIDENCE_WEIGHT tokens, within these bounds in superpixel widths.
MIN_WORD_SIGMA, MAX_WORD_SIGMA = 0.325, 1.0
WORD_KERNEL_RADIUS = 3  # sigmas
# Each part gets this many extra tokens per word of the vocabulary, from the word distribution of the collection.
_WORD_PSEUDOCOUNT = 0.5
# Added to the weighted token count of a cell, so that the evidence vanishes far from every token.
_TOKEN_PSEUDOCOUNT = 0.5


def choose_word_sigma(tokens_per_image: float) -> float:
    """Return the width of the word kernel, in superpixel widths."""
    sigma = (WORD_EVIDENCE_WEIGHT * N_SUPERPIXELS / tokens_per_image / (2 * np.pi)) ** 0.5
    return min(max(sigma, MIN_WORD_SIGMA), MAX_WORD_SIGMA)


def estimate_word_log_ratios(counts: np.ndarray) -> np.ndarray:
    """Return the float32 log(P(word | part) / P(word)) for (n_words, n_parts) token `counts`."""
    unigram = (counts.sum(axis=1, keepdims=True) + 1) / (counts.sum() + len(counts))
    smoothed = counts + _WORD_PSEUDOCOUNT * len(counts) * unigram
    return np.log(smoothed / smoothed.sum(axis=0) / unigram).astype(np.float32)


@dataclass(frozen=True)
class CellModel(Storable):
    """The parameters of the cells' likelihood. The default, that of a model of format 2, is empty and has no effect."""

    part_colors: PartColors
    word_log_ratios: np.ndarray = field(default_factory=partial(np.zeros, (0, 0), np.float32))  # (n_words, n_parts)
    word_sigma: float = field(default_factory=float)  # superpixel widths
    # (n_parts,): added to each superpixel's probabilities, so that any of its cells can have any part.
    probability_floors: np.ndarray = field(default_factory=partial(np.zeros, 0, np.float32))

    STORED_KEYS: ClassVar = {
        "word_log_ratios": "word_log_ratios",
        "word_sigma": "word_sigma",
        "probability_floors": "floors",
    }

    @property
    def is_empty(self) -> bool:
        return not self.word_sigma

    def select_parts(self, parts: np.ndarray) -> Self:
        return replace(
            self,
            part_colors=self.part_colors.select_parts(parts),
            word_log_ratios=self.word_log_ratios[:, parts],
            probability_floors=self.probability_floors[parts],
        )

    def validate_arrays(self, n_parts: int, n_words: int) -> None:
        """Raise ValueError unless the model is empty, or valid for `n_parts` parts and `n_words` words."""
        self.part_colors.validate_arrays(n_parts)
        ratios, floors = self.word_log_ratios, self.probability_floors
        shapes = ((0, 0), (0,)) if self.is_empty else ((n_words, n_parts), (n_parts,))
        has_valid_values = np.isfinite(ratios).all() and (floors > 0).all() and 0 <= self.word_sigma <= MAX_WORD_SIGMA
        if (ratios.shape, floors.shape) != shapes or not has_valid_values:
            raise ValueError(f"atlas/word_log_ratios, word_sigma or floors is not valid for {n_parts} parts")


@dataclass(frozen=True)
class CellLikelihood:
    """The evidence for the candidate parts of one image, or of one block of a large raster."""

    model: CellModel  # of the candidate parts only
    contrast_gain: float
    topic_weight: float
    words: np.ndarray  # (n_tokens,)
    token_positions: np.ndarray  # (n_tokens, 2): x and y in superpixel widths

    def compute_on_grid(
        self, origin: np.ndarray, cell_size: np.ndarray, guide: np.ndarray, has_colors: bool
    ) -> np.ndarray:
        """Return the float32 (n_rows, n_columns, n_candidates) log-likelihoods of the cells of `guide`.

        `guide` is the uint8 (n_rows, n_columns, n_bands) image, whose values are ignored unless `has_colors`. The top
        left corner of the grid and the size of a cell are (x, y) pairs in superpixel widths.
        """
        word_terms = self._compute_word_terms(origin, cell_size, *guide.shape[:2])
        return word_terms + self._compute_color_terms(guide) if has_colors else word_terms

    def compute_token_color_terms(self, thumbnail: np.ndarray) -> np.ndarray:
        """Return the (n_tokens, n_candidates) log densities of the color of the image's `thumbnail` at each token."""
        cells = compute_grid_cells(self.token_positions / SUPERPIXEL_GRID_SIZE, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
        return self._compute_color_terms(thumbnail.reshape(1, THUMBNAIL_SIDE**2, -1)[:, cells])[0]

    def _compute_color_terms(self, pixels: np.ndarray) -> np.ndarray:
        """Return the log densities of uint8 (height, width, n_bands) `pixels`, or zeros if they have other bands."""
        colors, part_colors = convert_to_lab(pixels) * np.float32(self.contrast_gain), self.model.part_colors
        height, width, n_channels = colors.shape
        if n_channels != part_colors.n_channels:
            return np.zeros((height, width, 1), np.float32)
        return part_colors.compute_log_densities(colors.reshape(-1, n_channels)).reshape(height, width, -1)

    def _compute_word_terms(self, origin: np.ndarray, cell_size: np.ndarray, n_rows: int, n_columns: int) -> np.ndarray:
        """The grid is padded by the radius of the kernel, so a cell's value does not depend on where the grid ends."""
        x_kernel, y_kernel = (_make_gaussian_kernel(self.model.word_sigma / side) for side in cell_size)
        x_margin, y_margin = margins = np.array([len(x_kernel), len(y_kernel)]) // 2
        height, width = n_rows + 2 * y_margin, n_columns + 2 * x_margin
        columns, rows = (np.floor((self.token_positions - origin) / cell_size).astype(np.intp) + margins).T
        is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        cells = (rows * width + columns)[is_inside]

        def pool_cells(sums: np.ndarray) -> np.ndarray:
            pooled = cv2.sepFilter2D(sums.reshape(height, width, -1), -1, x_kernel, y_kernel)
            return np.atleast_3d(pooled)[y_margin : y_margin + n_rows, x_margin : x_margin + n_columns]

        sums = pool_cells(sum_by_group(cells, self.model.word_log_ratios, height * width, self.words[is_inside]))
        counts = pool_cells(np.bincount(cells, minlength=height * width).astype(np.float32))
        return sums * (self.topic_weight * WORD_EVIDENCE_WEIGHT / (counts + _TOKEN_PSEUDOCOUNT))


def _make_gaussian_kernel(sigma: float) -> np.ndarray:
    """Return a 1-D kernel whose center is 1. `sigma` is in cells."""
    radius = int(WORD_KERNEL_RADIUS * sigma)
    return np.exp((np.arange(-radius, radius + 1) / sigma) ** 2 / -2).astype(np.float32)
