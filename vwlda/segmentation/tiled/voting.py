"""Seamless blending of the predictions of overlapping tiles.

A superpixel at the border of a window has context on one side only. The tokens and thumbnails of the windows are
therefore reassembled into overlapping tiles, and the weight of a superpixel is feathered to zero toward the border of
its tile. Cells then take a bilateral average as in a whole image, but on one grid for the whole raster and over the
superpixels of all tiles. The label of a cell thus does not depend on the block in which it is computed.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from vwlda.core.batch import ImageTable
from vwlda.core.corpus import THUMBNAIL_SIDE, Corpus, to_object_array
from vwlda.images.raster import Window
from vwlda.images.thumbnail import stitch_thumbnails
from vwlda.segmentation.bilateral import interpolate_probabilities
from vwlda.segmentation.label_map import ImageSegmentation
from vwlda.segmentation.superpixels import SUPERPIXEL_GRID_SIZE

# These two constants are in superpixel widths.
TILE_OVERLAP = 4
_TILE_FEATHER_RANGE = 1, TILE_OVERLAP - 1  # distances from the tile border at which the weight is 0 and 1
_MAX_PARTS_PER_BLOCK = 120


class WindowTokens(NamedTuple):
    """The tokens and the thumbnail of one window, in compact dtypes."""

    window: Window
    words: np.ndarray
    positions: np.ndarray  # float16 (n_tokens, 2): x and y as fractions of the window
    thumbnail: np.ndarray | None

    @classmethod
    def from_corpus_row(cls, corpus: Corpus, image_table: ImageTable, row: int) -> Self:
        assert corpus.positions is not None
        bounds = image_table.lefts, image_table.tops, image_table.widths, image_table.heights
        window = Window(*(int(column[row]) for column in bounds))
        tokens = slice(*corpus.offsets[row : row + 2])
        words = corpus.words[tokens].astype(np.min_scalar_type(corpus.n_words))
        thumbnail = None if corpus.thumbnails is None else corpus.thumbnails[row]
        return cls(window, words, corpus.positions[tokens].astype(np.float16), thumbnail)


class SuperpixelPredictions(NamedTuple):
    """The voting points of one tile: its superpixels, or the grid points of a sliding-window classifier."""

    positions: np.ndarray  # (n_points, 2): x and y in raster pixels
    blend_weights: np.ndarray  # (n_points,), up to 1
    colors: np.ndarray | None  # (n_points, n_channels), multiplied by `contrast_gain`; None without thumbnails
    contrast_gain: float
    parts: np.ndarray  # the part or class index of each column of `probabilities`
    probabilities: np.ndarray  # (n_points, len(parts))


def plan_overlapping_tiles(width: int, height: int, side: int) -> list[Window]:
    """Cover a raster with tiles of `side` pixels, which overlap by at least about TILE_OVERLAP superpixels."""
    stride = max(1, side - side * TILE_OVERLAP // SUPERPIXEL_GRID_SIZE)
    lefts, tops = ([*range(0, length - side, stride), max(length - side, 0)] for length in (width, height))
    return [Window(left, top, min(side, width), min(side, height)) for top in tops for left in lefts]


def build_tile_corpus(tile: Window, windows: Sequence[WindowTokens], n_words: int) -> Corpus:
    """Return `tile` as a corpus of one image, assembled from the `windows` that it overlaps."""
    words, positions = [np.empty(0, np.int32)], [np.empty((0, 2), np.float32)]
    for (left, top, width, height), window_words, window_positions, _ in windows:
        x = (window_positions[:, 0] * np.float32(width) + (left - tile.left)) / tile.width
        y = (window_positions[:, 1] * np.float32(height) + (top - tile.top)) / tile.height
        inside = np.flatnonzero((x >= 0) & (x < 1) & (y >= 0) & (y < 1))
        words.append(window_words[inside].astype(np.int32))
        positions.append(np.column_stack([x[inside], y[inside]]))
    window_thumbnails = [(tokens.window, tokens.thumbnail) for tokens in windows]
    thumbnail = stitch_thumbnails(tile, window_thumbnails, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    thumbnails = None if thumbnail is None else to_object_array([thumbnail])
    offsets = np.array([0, sum(map(len, words))])
    return Corpus(n_words, offsets, np.concatenate(words), np.concatenate(positions), thumbnails=thumbnails)


def build_tile_predictions(
    segmentation: ImageSegmentation, tile: Window, width: int, height: int
) -> SuperpixelPredictions:
    """Feather the superpixels of `tile`, except at the border of the `width` x `height` raster."""
    corner, size = np.array(tile[:2]), np.array(tile[2:])
    positions, gain = segmentation.positions, segmentation.contrast_gain
    start_distances = np.where(corner > 0, positions, SUPERPIXEL_GRID_SIZE)
    end_distances = np.where(corner + size < (width, height), SUPERPIXEL_GRID_SIZE - positions, SUPERPIXEL_GRID_SIZE)
    border_distances = np.minimum(start_distances, end_distances)
    weights = np.interp(border_distances, _TILE_FEATHER_RANGE, (0, 1)).prod(axis=1).astype(np.float32)
    has_weight = weights > 0
    positions = corner + positions[has_weight] * size / SUPERPIXEL_GRID_SIZE
    colors = segmentation.colors[has_weight] if gain else None
    probabilities = segmentation.probabilities[has_weight]
    return SuperpixelPredictions(positions, weights[has_weight], colors, gain or 1, segmentation.parts, probabilities)


def compute_block_priors(
    tiles: Sequence[SuperpixelPredictions], x: np.ndarray, y: np.ndarray, guide: np.ndarray, superpixel_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Blend the predictions of `tiles` on the grid of cells centered at the raster coordinates `x` and `y`.

    `guide` is uint8 (len(y), len(x), n_bands), the color of each cell. `superpixel_size` is in raster pixels. Return
    the candidate parts, and their probabilities in each cell, which are zero if no point is within range.
    """
    parts, probabilities = _select_candidate_parts(tiles)
    positions = np.concatenate([tile.positions for tile in tiles]) / superpixel_size
    probabilities *= np.concatenate([tile.blend_weights for tile in tiles])[:, None]
    tile_colors = [tile.colors for tile in tiles if tile.colors is not None]
    colors = np.concatenate(tile_colors) if len(tile_colors) == len(tiles) else None
    coordinates, gain = (x / superpixel_size, y / superpixel_size), tiles[0].contrast_gain
    return parts, interpolate_probabilities(coordinates, guide, gain, positions, colors, probabilities)


def _select_candidate_parts(tiles: Sequence[SuperpixelPredictions]) -> tuple[np.ndarray, np.ndarray]:
    """Return the parts with the most probability mass, sorted, and their probabilities at the points of all `tiles`."""
    parts, part_indices = np.unique(np.concatenate([tile.parts for tile in tiles]), return_inverse=True)
    masses = np.bincount(part_indices, np.concatenate([tile.probabilities.sum(axis=0) for tile in tiles]))
    parts = np.sort(parts[np.argsort(-masses, kind="stable")[:_MAX_PARTS_PER_BLOCK]])
    probabilities = [tile.probabilities @ (tile.parts[:, None] == parts).astype(np.float32) for tile in tiles]
    return parts, np.concatenate(probabilities)
