"""Block-by-block rasterization of a large label map from predictions at scattered points.

Each block is padded with a margin, computed from the predictions near it (see `voting`), and cropped again. Blocks are
therefore independent of each other, and run in parallel.
"""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import cv2
import numpy as np

from vwlda.core.blob_store import SpooledBlobStore
from vwlda.core.parallel import split_range
from vwlda.core.progress import ProgressCallback, track_progress
from vwlda.core.session import get_executor
from vwlda.images.decode import ImageReader
from vwlda.images.preprocessing import PreprocessedImage
from vwlda.images.raster import Window
from vwlda.images.thumbnail import stitch_thumbnails
from vwlda.segmentation.bilateral import KERNEL_RADIUS
from vwlda.segmentation.blocks import MapBlock
from vwlda.segmentation.cell_model import CellLikelihood
from vwlda.segmentation.label_map import NODATA_LABEL, LabelMap, compute_blur_radius
from vwlda.segmentation.tiled import voting

BlockResult = TypeVar("BlockResult")

# A *run* of adjacent blocks is read together, so that the TIFF tiles or strips that they share are decoded once.
_BLOCKS_PER_RUN = 4
_MIN_BLOCK_MARGIN_PIXELS = 24  # the radius that the detection of slide background needs
# Bounds on the side of a block. The bound in pixels is for up to four bands, and shrinks with more.
_MAX_BLOCK_SIDE_CELLS, _MAX_BLOCK_SIDE_SUPERPIXELS, _MAX_BLOCK_SIDE_PIXELS = 256, 64, 1536
_MIN_PROGRESS_BAR_TASKS = 8


class SpatialIndex:
    """Values keyed by rectangles, and spooled out of memory.

    Insert all values first, then query from any thread, and then close it.
    """

    def __init__(self) -> None:
        self._blobs = SpooledBlobStore()
        self._windows: list[Window] = []

    def close(self) -> None:
        self._blobs.close()

    def insert_value(self, window: Window, value: Any) -> None:
        self._blobs[len(self._windows)] = pickle.dumps(value)
        self._windows.append(window)

    @cached_property
    def _sorted_bounds(self) -> tuple[np.ndarray, int]:
        """The (5, n_values) keys, lefts, tops, rights and bottoms, sorted by top and left, and the maximum height."""
        lefts, tops, widths, heights = np.array(self._windows, np.int64).reshape(-1, 4).T
        bounds = np.array([np.arange(len(tops)), lefts, tops, lefts + widths, tops + heights])
        return np.ascontiguousarray(bounds[:, np.lexsort((lefts, tops))]), heights.max(initial=0)

    def query_window(self, window: Window, margin: int = 0) -> list[Any]:
        """Return the values whose rectangles intersect `window` grown by `margin`, sorted by top and left."""
        bounds, max_height = self._sorted_bounds
        left, top = window.left - margin, window.top - margin
        right, bottom = window.right + margin, window.bottom + margin
        keys, lefts, _, rights, bottoms = bounds[:, slice(*np.searchsorted(bounds[2], [top - max_height, bottom]))]
        keys = keys[(lefts < right) & (rights > left) & (bottoms > top)]
        return [pickle.loads(self._blobs[key]) for key in keys.tolist()]


def track_image_progress(label: str, n_tasks: int) -> AbstractContextManager[ProgressCallback]:
    """Track the tasks of one image, unless they are few: thousands of small images must not get a bar each."""
    if n_tasks < _MIN_PROGRESS_BAR_TASKS:
        return nullcontext(lambda n_steps: None)
    return track_progress(label, n_tasks, "task")


@dataclass(frozen=True)
class TiledRasterizer:
    """Produces the `MapBlock`s of one map, which may have a lower resolution than the image."""

    prediction_index: SpatialIndex  # of `voting.SuperpixelPredictions`
    superpixel_size: float  # the unit of the spatial kernel, in image pixels
    image_size: tuple[int, int]  # width and height
    map_size: tuple[int, int]
    cell_size: int  # the side of a cell of the label grid, in map pixels
    blur_sigma: float  # cells
    n_bands: int
    # The image, or an index of `voting.WindowTokens`. Then boundaries and nodata are only as exact as the thumbnails.
    guide_source: ImageReader | SpatialIndex
    # Returns the evidence for some parts within a window of the image. Without it, the predictions alone decide.
    build_likelihood: Callable[[np.ndarray, Window], CellLikelihood | None] | None = None

    def rasterize_blocks(self, process_block: Callable[[MapBlock], BlockResult]) -> Iterator[BlockResult]:
        """Yield `process_block(block)`, called on any thread, for each block that has predictions within range.

        Raise UnreadableImageError if the image cannot be decoded.
        """
        max_side = min(
            _MAX_BLOCK_SIDE_SUPERPIXELS * self.superpixel_size * self._map_scale,
            _MAX_BLOCK_SIDE_PIXELS / max(1, self.n_bands / 4) ** 0.5,
        )
        side_in_cells = min(_MAX_BLOCK_SIDE_CELLS, max(4 * self._margin_cells, int(max_side / self.cell_size)))
        runs = _split_into_block_runs(*self.map_size, self.cell_size * side_in_cells)
        with track_image_progress("Rasterizing the map", len(runs)) as advance:
            for results in get_executor().local_executor.map_tasks(partial(self._rasterize_run, process_block), runs):
                yield from results
                advance(1)

    @property
    def _margin_cells(self) -> int:
        """The padding of a block: the radius of the blur, and one cell for upsampling."""
        return compute_blur_radius(self.blur_sigma) + 1

    @property
    def _map_scale(self) -> float:
        """Map pixels per image pixel."""
        return max(self.map_size) / max(self.image_size)

    def _rasterize_run(self, process_block: Callable[[MapBlock], BlockResult], run: list[Window]) -> list[BlockResult]:
        kernel_radius = KERNEL_RADIUS * self.superpixel_size
        radius = math.ceil(kernel_radius + self._margin_cells * self.cell_size / self._map_scale)  # image pixels
        predictions = {
            window: self.prediction_index.query_window(window.rescale_bounds(self.map_size, self.image_size), radius)
            for window in run
        }
        results = []
        for window, padded, image in self._read_padded_windows([window for window in run if predictions[window]]):
            label_ids, labels = self._compute_local_labels(predictions[window], padded, image)
            crop = window._replace(left=window.left - padded.left, top=window.top - padded.top).slices
            pixels = image.all_bands[crop] if image else None
            results.append(process_block(MapBlock(window, label_ids, np.ascontiguousarray(labels[crop]), pixels)))
        return results

    def _read_padded_windows(self, windows: list[Window]) -> Iterator[tuple[Window, Window, PreprocessedImage | None]]:
        """Yield each of `windows`, the same padded by whole cells, and the padded window's pixels at map scale."""
        reader = self.guide_source if isinstance(self.guide_source, ImageReader) else None
        margin_cells = max(self._margin_cells, -(-_MIN_BLOCK_MARGIN_PIXELS // self.cell_size) if reader else 0)
        padded_windows = [_pad_window(window, margin_cells * self.cell_size, *self.map_size) for window in windows]
        if reader is None:
            yield from ((window, padded, None) for window, padded in zip(windows, padded_windows, strict=True))
            return
        source_size = reader.metadata.width, reader.metadata.height
        source_windows = [padded.rescale_bounds(self.map_size, source_size) for padded in padded_windows]
        images = reader.read_windows(source_windows, max(self.map_size) / max(source_size))
        for window, padded, image in zip(windows, padded_windows, images, strict=True):
            yield window, padded, _resize_to_exact_size(image, padded.width, padded.height)

    def _compute_local_labels(
        self, predictions: Sequence[voting.SuperpixelPredictions], window: Window, image: PreprocessedImage | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the label ids and the uint8 local labels of the map pixels in `window`.

        `window` starts at the corner of a cell. At the border of the map, its last cells may be incomplete.
        """
        cell_size = self.cell_size
        n_columns, n_rows = -(-window.width // cell_size), -(-window.height // cell_size)
        width, height = n_columns * cell_size, n_rows * cell_size
        pixels = None
        if image:
            padding = (0, height - window.height), (0, width - window.width), (0, 0)
            pixels = np.pad(np.atleast_3d(image.all_bands), padding, "edge")
            guide, valid_mask = _resize_by_area(pixels, n_columns, n_rows), image.valid_mask
        else:
            guide, valid_mask = self._build_guide_from_thumbnails(window, n_columns, n_rows)
        label_map = self._compute_label_map(predictions, window, guide)
        has_votes = np.take_along_axis(label_map.probabilities, label_map.local_labels[..., None], axis=2)[..., 0] > 0
        labels = label_map.upsample_labels(width, height, pixels, None if has_votes.all() else has_votes)
        labels = labels[: window.height, : window.width]
        if valid_mask is not None:
            labels[~valid_mask] = NODATA_LABEL
        return label_map.parts, labels

    def _compute_label_map(
        self, predictions: Sequence[voting.SuperpixelPredictions], window: Window, guide: np.ndarray
    ) -> LabelMap:
        """Return the labels of the cells of `window`, whose colors are `guide`."""
        image_scale = np.divide(self.image_size, self.map_size)  # image pixels per map pixel, on each axis
        origin, cell_size = image_scale * window[:2], image_scale * self.cell_size
        x, y = (origin[axis] + (np.arange(guide.shape[1 - axis]) + 0.5) * cell_size[axis] for axis in range(2))
        parts, priors = voting.compute_block_priors(predictions, x, y, guide, self.superpixel_size)
        source_window, log_likelihoods = window.rescale_bounds(self.map_size, self.image_size), None
        if self.build_likelihood and (likelihood := self.build_likelihood(parts, source_window)):
            has_colors = isinstance(self.guide_source, ImageReader) or predictions[0].colors is not None
            grid = origin / self.superpixel_size, cell_size / self.superpixel_size
            log_likelihoods = likelihood.compute_on_grid(*grid, guide, has_colors)
        return LabelMap.from_priors(parts, priors, log_likelihoods, guide, self.blur_sigma)

    def _build_guide_from_thumbnails(
        self, window: Window, n_columns: int, n_rows: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the guide image of `window` on its label grid, and its valid mask in map pixels, if there is one."""
        assert isinstance(self.guide_source, SpatialIndex)
        source_window = window.rescale_bounds(self.map_size, self.image_size)
        thumbnails = [(tokens.window, tokens.thumbnail) for tokens in self.guide_source.query_window(source_window)]
        mosaic = stitch_thumbnails(source_window, thumbnails, 2 * n_columns, 2 * n_rows)
        if mosaic is None:
            return np.ones((n_rows, n_columns, 1), np.uint8), None
        first_band = cv2.resize(mosaic[..., 0], window.size, interpolation=cv2.INTER_NEAREST_EXACT)
        return _resize_by_area(mosaic, n_columns, n_rows), first_band > 0


def _split_into_block_runs(width: int, height: int, side: int) -> list[list[Window]]:
    """Partition a map into square blocks, grouped into short horizontal runs."""
    columns = split_range(width, side)
    return [
        [Window(x.start, y.start, x.stop - x.start, y.stop - y.start) for x in columns[run]]
        for y in split_range(height, side)
        for run in split_range(len(columns), _BLOCKS_PER_RUN)
    ]


def _pad_window(window: Window, margin: int, width: int, height: int) -> Window:
    """Grow `window` by `margin` on every side, clipped to a map of `width` x `height`."""
    left, top = max(window.left - margin, 0), max(window.top - margin, 0)
    right, bottom = min(window.right + margin, width), min(window.bottom + margin, height)
    return Window(left, top, right - left, bottom - top)


def _resize_to_exact_size(image: PreprocessedImage, width: int, height: int) -> PreprocessedImage:
    """Correct the size of a downscaled `image`, which rounding can leave one pixel off, by nearest neighbor."""
    source_height, source_width = image.pixels.shape[:2]
    if (source_height, source_width) == (height, width):
        return image
    rows, columns = np.arange(height) * source_height // height, np.arange(width) * source_width // width
    arrays = {name: getattr(image, name) for name in ("pixels", "bands", "valid_mask")}
    return replace(image, **{name: array[rows][:, columns] for name, array in arrays.items() if array is not None})


def _resize_by_area(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize to (height, width, n_bands) by averaging. OpenCV takes at most four bands at a time."""
    chunks = (pixels[..., bands] for bands in split_range(pixels.shape[2], 4))
    return np.dstack([cv2.resize(chunk, (width, height), interpolation=cv2.INTER_AREA) for chunk in chunks])
