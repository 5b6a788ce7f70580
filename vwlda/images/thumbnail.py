"""Thumbnails: 64 x 64 copies that are stored with the visual words, so that later stages need not reread images."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from vwlda.core.corpus import THUMBNAIL_SIDE
from vwlda.images.raster import Window


def make_thumbnail(pixels: np.ndarray, valid_mask: np.ndarray | None = None) -> np.ndarray:
    """Resize uint8 `pixels` to (THUMBNAIL_SIDE, THUMBNAIL_SIDE, n_bands), without preserving the aspect ratio.

    The value 0 is reserved for nodata: an invalid pixel is 0 in every band, and all other values are at least 1.
    """
    pixels = np.atleast_3d(pixels)
    band_groups = [pixels] if pixels.shape[2] <= 4 else np.moveaxis(pixels, 2, 0)
    thumbnail = np.maximum(np.dstack([_resize_to_thumbnail(bands) for bands in band_groups]), 1)
    if valid_mask is not None:
        thumbnail[_resize_to_thumbnail(valid_mask * np.uint8(255)) < 128] = 0
    return thumbnail


def _resize_to_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Resize to the nearest multiple of the thumbnail size first: area averaging is fast only for integer factors."""
    size = tuple(THUMBNAIL_SIDE * max(1, round(side / THUMBNAIL_SIDE)) for side in pixels.shape[1::-1])
    if size != pixels.shape[1::-1]:
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
    return cv2.resize(pixels, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)


def convert_thumbnail_to_gray(thumbnail: np.ndarray) -> np.ndarray:
    """Return the luma of an RGB thumbnail or the band mean of any other, as uint8 with a last axis of length 1."""
    if thumbnail.shape[2] == 3:
        return cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)[..., None]
    return thumbnail if thumbnail.shape[2] == 1 else thumbnail.mean(axis=2, keepdims=True).astype(np.uint8)


def stitch_thumbnails(
    area: Window, thumbnails: Sequence[tuple[Window, np.ndarray | None]], width: int, height: int
) -> np.ndarray | None:
    """Render `area` of an image from the (window, thumbnail) pairs in `thumbnails`, by nearest-neighbor sampling.

    The result is uint8 (`height`, `width`, n_bands), with 0 for nodata and for pixels that no window covers. It is
    None if no window has a thumbnail.
    """
    available = [(window, thumbnail) for window, thumbnail in thumbnails if thumbnail is not None]
    if not available:
        return None
    mosaic = np.zeros((height, width, max(thumbnail.shape[2] for _, thumbnail in available)), np.uint8)
    x = area.left + (np.arange(width) + 0.5) * (area.width / width)
    y = area.top + (np.arange(height) + 0.5) * (area.height / height)
    for (left, top, window_width, window_height), thumbnail in available:
        columns = slice(*np.searchsorted(x, [left, left + window_width]))
        rows = slice(*np.searchsorted(y, [top, top + window_height]))
        source_columns = ((x[columns] - left) * thumbnail.shape[1] / window_width).astype(np.intp)
        source_rows = ((y[rows] - top) * thumbnail.shape[0] / window_height).astype(np.intp)
        mosaic[rows, columns] = thumbnail[source_rows][:, source_columns]
    return mosaic


def stitch_window_thumbnails(thumbnails: Mapping[Any, np.ndarray], size: tuple[int, int]) -> np.ndarray:
    """Return the thumbnail of an image of `size` (width, height), from the `thumbnails` of its windows."""
    mosaic = stitch_thumbnails(Window(0, 0, *size), list(thumbnails.items()), 16 * THUMBNAIL_SIDE, 16 * THUMBNAIL_SIDE)
    assert mosaic is not None
    return make_thumbnail(mosaic)
