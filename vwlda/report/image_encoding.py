"""JPEG encoding of the report's previews and thumbnails, and the relative path to images that it does not embed."""

import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from vwlda.core.batch import ImageTable
from vwlda.core.corpus import THUMBNAIL_SIDE
from vwlda.images.ids import escape_file_name, make_absolute_path
from vwlda.images.raster import Window, scale_size
from vwlda.images.thumbnail import stitch_thumbnails
from vwlda.report.packing import encode_base64

SPRITE_SHEET_COLUMNS = 16
THUMBNAILS_PER_SHEET = SPRITE_SHEET_COLUMNS**2
_SPRITE_JPEG_QUALITY = 55


def resize_by_area(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize `pixels` by area averaging. Return `pixels` itself if it already has that size."""
    has_size = pixels.shape[:2] == (height, width)
    return pixels if has_size else cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)


def _encode_jpeg_base64(pixels: np.ndarray, quality: int) -> str:
    pixels = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return encode_base64(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes())


def encode_preview_jpeg(pixels: np.ndarray, max_side: int, max_bytes: int) -> str:
    """Return gray or RGB `pixels` as a base64 JPEG whose longer side is at most `max_side` pixels.

    The quality and then the size are reduced until the text fits `max_bytes` or the longer side is at most 32 pixels.
    """
    height, width = pixels.shape[:2]
    scale = min(1, max_side / max(width, height))
    quality = 88 if max_bytes > 0.45 * width * height else 65
    while True:
        size = scale_size((width, height), scale)
        jpeg = _encode_jpeg_base64(resize_by_area(pixels, *size), quality)
        if len(jpeg) <= max_bytes or max(size) <= 32:
            return jpeg
        if quality <= 65:
            scale *= 0.95 * (max_bytes / len(jpeg)) ** 0.5
        quality = 60


def make_sprite_sheet(thumbnails: Sequence[np.ndarray]) -> str:
    """Return one base64 JPEG of up to `THUMBNAILS_PER_SHEET` RGB `thumbnails`, in row-major order.

    A sprite sheet saves the JPEG header of each thumbnail.
    """
    cells = np.zeros((THUMBNAILS_PER_SHEET, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3), np.uint8)
    for index, thumbnail in enumerate(thumbnails):
        cells[index] = resize_by_area(thumbnail, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    side = SPRITE_SHEET_COLUMNS * THUMBNAIL_SIDE
    grid = cells.reshape(SPRITE_SHEET_COLUMNS, SPRITE_SHEET_COLUMNS, *cells.shape[1:]).swapaxes(1, 2)
    return _encode_jpeg_base64(grid.reshape(side, side, 3), _SPRITE_JPEG_QUALITY)


def make_mosaic(window_table: ImageTable, thumbnails: Sequence[np.ndarray], side: int) -> np.ndarray:
    """Stitch the `thumbnails` of one large raster's windows into an image whose longer side is `side` pixels.

    Nodata pixels are black in the thumbnails, and so in the result.
    """
    size = int(window_table.image_widths[0]), int(window_table.image_heights[0])
    width, height = scale_size(size, side / max(size))
    bounds = np.column_stack([window_table.lefts, window_table.tops, window_table.widths, window_table.heights])
    tiles = [(Window(*box), thumbnail) for box, thumbnail in zip(bounds.tolist(), thumbnails, strict=True)]
    mosaic = stitch_thumbnails(Window(0, 0, *size), tiles, 2 * width, 2 * height)  # Supersampled against aliasing.
    assert mosaic is not None
    return resize_by_area(mosaic, width, height)


def get_relative_path_parts(report_path: Path, image_root: Path | None) -> list[str] | None:
    """Return the escaped components of the path from the directory of `report_path` to `image_root`.

    Return None if `image_root` is None or there is no relative path.
    """
    if image_root is None:
        return None
    try:
        relative_path = os.path.relpath(make_absolute_path(image_root), make_absolute_path(report_path).parent)
    except ValueError:  # The paths are on different Windows drives.
        return None
    return [escape_file_name(component) for component in Path(relative_path).parts]
