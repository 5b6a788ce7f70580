"""Splitting a large image into windows, which the pipeline processes like separate images, and choosing their size."""

from collections.abc import Sequence
from itertools import pairwise

from vwlda.images.raster import Window

# A data set with fewer images is too small to train on whole images.
MIN_WHOLE_IMAGE_COUNT = 10
# The images of such a data set count as large if their median area is at least (LARGE_IMAGE_FACTOR * max_side) ** 2.
LARGE_IMAGE_FACTOR = 4
# The default window size, as a multiple of `max_side`.
DEFAULT_WINDOW_FACTOR = 2
# Pairs of (multiple of `max_side`, window count). Each smaller size is used if the previous one gives fewer windows.
_FALLBACK_WINDOW_FACTORS = ((1, 48), (1 / 2, 16), (1 / 4, 16))


def split_into_windows(width: int, height: int, side: int) -> list[Window]:
    """Partition an image into windows of at most `side` x `side` pixels, in row-major order."""
    return [
        Window(left, top, right - left, bottom - top)
        for top, bottom in pairwise(_compute_window_boundaries(height, side))
        for left, right in pairwise(_compute_window_boundaries(width, side))
    ]


def _compute_window_boundaries(length: int, side: int) -> list[int]:
    """Return the multiples of `side`, which align with TIFF tiles, followed by `length`.

    If the last window would be shorter than `side / 2`, the last two windows get equal lengths instead.
    """
    boundaries = [*range(0, length, side), length]
    if len(boundaries) > 2 and 2 * (length - boundaries[-2]) < side:
        boundaries[-2] = (boundaries[-3] + length) // 2
    return boundaries


def choose_window_size(sizes: Sequence[tuple[int, int]], n_images: int, max_side: int) -> int:
    """Return the window side in pixels for large images of `sizes` (width, height), in a data set of `n_images`."""
    side = DEFAULT_WINDOW_FACTOR * max_side
    for factor, min_window_count in _FALLBACK_WINDOW_FACTORS if n_images < MIN_WHOLE_IMAGE_COUNT else ():
        if sum(-(-width // side) * -(-height // side) for width, height in sizes) >= min_window_count:
            break
        side = max(round(factor * max_side), min(max_side, 64))
    return side
