"""Approximate part maps from an image's tokens alone, for report items that get no superpixel segmentation.

Each token votes for the image's largest parts with its posterior P(part | word). The votes are summed on a grid and
blurred, and each cell takes the part with the most votes. This is about 30 times as fast as segmentation, but does not
follow the image's edges.
"""

import cv2
import numpy as np

from vwlda.analysis.neighbors import select_top_k
from vwlda.core.corpus import compute_grid_cells
from vwlda.core.linalg import sum_by_group
from vwlda.images.raster import scale_size
from vwlda.models.base import PartModel

COARSE_MAP_SIDE = 32  # Cells along the longer side.
_MAX_CANDIDATE_PARTS = 12
_VOTE_GRID_SIDE = 16
_VOTE_BLUR_SIGMA = 1.0  # In cells of the vote grid.
# Votes are divided by this power of the part's proportion, so that the largest part does not win every cell.
_PROPORTION_DISCOUNT_EXPONENT = 0.25


def compute_coarse_map(
    model: PartModel, proportions: np.ndarray, words: np.ndarray, positions: np.ndarray, image_size: tuple[int, int]
) -> np.ndarray:
    """Return the int16 (height, width) part of each cell, with the aspect ratio of `image_size` (width, height).

    `proportions` is (n_parts,), `words` is (n_tokens,), and `positions` is (n_tokens, 2) in pixels.
    """
    parts = select_top_k(proportions, _MAX_CANDIDATE_PARTS)
    priors = proportions[parts] + 1e-9
    word_votes = model.word_given_part[parts].T.astype(np.float32) * priors + 1e-30
    word_votes /= word_votes.sum(axis=1, keepdims=True) * priors**_PROPORTION_DISCOUNT_EXPONENT
    cells = compute_grid_cells(positions / np.array(image_size, np.float32), _VOTE_GRID_SIDE, _VOTE_GRID_SIDE)
    votes = sum_by_group(cells, word_votes, _VOTE_GRID_SIDE**2, words)
    votes = cv2.GaussianBlur(votes.reshape(_VOTE_GRID_SIDE, _VOTE_GRID_SIDE, -1), (0, 0), _VOTE_BLUR_SIGMA)
    votes = np.atleast_3d(cv2.resize(votes, scale_size(image_size, COARSE_MAP_SIDE / max(image_size))))
    return parts.astype(np.int16)[votes.argmax(axis=2)]
