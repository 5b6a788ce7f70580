"""A class map of a large raster, from a classifier that was trained on small images.

Features are extracted once, from disjoint *chips* of the size of a training image. A window of that size then slides by
a quarter of its side, and is classified from the patches that it contains. A grid of points around its center takes
its class probabilities. The points vote by position and color as superpixels do (see `voting`), so that the boundaries
of the map follow the edges in the image. The points in an area of no known class (see `unknown_areas`) vote for an
extra label instead.
"""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice, product
from typing import NamedTuple, Self

import cv2
import numpy as np

from vwlda.core.batch import ImageTable, WordBatch
from vwlda.core.blob_store import SpooledBlobStore
from vwlda.core.parallel import split_range
from vwlda.core.session import get_executor
from vwlda.encoding.codebook import Codebook
from vwlda.encoding.sliding_window import QuantizedTile, encode_windows, quantize_tile
from vwlda.features import compute_image_batch_size, extract_features
from vwlda.images.decode import ImageReader
from vwlda.images.preprocessing import PreprocessedImage
from vwlda.images.raster import Window
from vwlda.images.resolution import plan_windows
from vwlda.images.thumbnail import make_thumbnail, stitch_thumbnails
from vwlda.images.windows import split_into_windows
from vwlda.options.extraction import ExtractSettings
from vwlda.segmentation.blocks import MapBlock
from vwlda.segmentation.superpixels import convert_to_lab
from vwlda.segmentation.tiled.rasterizer import SpatialIndex, TiledRasterizer, track_image_progress
from vwlda.segmentation.tiled.unknown_areas import detect_unknown_windows
from vwlda.segmentation.tiled.voting import SuperpixelPredictions

# Counts along one side of a chip: window positions, voting points, and cells of the label grid.
WINDOW_STEPS_PER_CHIP, VOTE_POINTS_PER_CHIP, MAP_CELLS_PER_CHIP = 4, 8, 32
# The spatial sigma of a vote. A larger one is more accurate on large areas, but loses areas of a single chip.
VOTE_SIGMA_IN_CHIPS = 0.4
CLASS_MAP_CONTRAST_GAIN = 3.0  # multiplies the colors
CLASS_MAP_BLUR_SIGMA = 1.7  # cells. A class describes a whole chip, so much smaller specks are noise.
# A window with a smaller valid area, in chips, has too few patches for its unknown score to be meaningful.
MIN_SCORED_WINDOW_AREA = 0.5
_CHIPS_PER_TASK = 4


class _EncodedChip(NamedTuple):
    patches: QuantizedTile
    thumbnail: np.ndarray


class _WindowPredictions(NamedTuple):
    """The results of a rectangle of windows."""

    extent: Window  # the pixels that are nearest to the centers of these windows
    points: SuperpixelPredictions
    grid_slices: tuple[slice, slice]  # their rows and columns in the grid of windows
    unknown_scores: np.ndarray  # (n_rows, n_columns); NaN for a window that is mostly nodata


class _WindowGrid(NamedTuple):
    """The positions of the sliding window along one axis, in pixels of the image."""

    chip_size: int
    stride: int
    window_length: int
    starts: np.ndarray  # (n_windows,)
    cell_bounds: np.ndarray  # (n_windows + 1,): between entries i and i + 1, the nearest center is that of window i

    @classmethod
    def from_axis_length(cls, axis_length: int, chip_size: int) -> Self:
        length, stride = min(chip_size, axis_length), max(1, chip_size // WINDOW_STEPS_PER_CHIP)
        starts = np.array([*range(0, axis_length - length, stride), axis_length - length])
        cell_bounds = np.array([0, *(starts[1:] + starts[:-1] + length + 1) // 2, axis_length])
        return cls(chip_size, stride, length, starts, cell_bounds)

    def get_covered_range(self, indices: slice) -> tuple[int, int]:
        """Return the start and the stop of the pixels that the windows `indices` cover."""
        return int(self.starts[indices.start]), int(self.starts[indices.stop - 1]) + self.window_length

    def find_nearest_windows(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the index of the window whose center is nearest to each of `coordinates`."""
        return np.searchsorted(self.cell_bounds, coordinates) - 1

    def compute_point_coordinates(self, start: int, stop: int) -> np.ndarray:
        """Return evenly spaced coordinates between `start` and `stop`, about VOTE_POINTS_PER_CHIP per chip."""
        n_points = max(1, round((stop - start) * VOTE_POINTS_PER_CHIP / self.chip_size))
        return start + (np.arange(n_points) + 0.5) * ((stop - start) / n_points)

    def compute_point_weights(self, indices: slice) -> np.ndarray:
        """Return (n_windows, n_points): the length in chips that each point of the covered range has in each window."""
        start, stop = self.get_covered_range(indices)
        offsets = self.compute_point_coordinates(start, stop) - self.starts[indices, None]
        return ((offsets >= 0) & (offsets < self.window_length)) * ((stop - start) / offsets.shape[1] / self.chip_size)


@dataclass(frozen=True)
class SlidingWindowClassifier:
    """Applies an image classifier to every window of a raster, and rasterizes the predictions."""

    # Takes windows and whether they are upsampled. Returns (n_windows, n_classes) probabilities and unknown scores.
    classify_batch: Callable[[WordBatch, bool], tuple[np.ndarray, np.ndarray]]
    unknown_label: int
    codebook: Codebook
    chip_size: int  # in pixels of the training images
    device: str

    @cached_property
    def _settings(self) -> ExtractSettings:
        return replace(self.codebook.settings, window=None, typical_image_side=self.chip_size)

    def rasterize_blocks(self, reader: ImageReader, process_block: Callable[[MapBlock], object]) -> None:
        """Call `process_block`, on any thread, with each block of the map. May raise UnreadableImageError."""
        size = reader.metadata.width, reader.metadata.height
        chip_size, scale = plan_windows(reader.metadata, self._settings)
        x_grid, y_grid = (_WindowGrid.from_axis_length(length, chip_size) for length in size)
        with closing(SpatialIndex()) as prediction_index:
            for extent, points in self._iter_voting_points(reader, scale, x_grid, y_grid):
                prediction_index.insert_value(extent, points)
            rasterizer = TiledRasterizer(
                prediction_index=prediction_index,
                superpixel_size=VOTE_SIGMA_IN_CHIPS * chip_size,
                image_size=size,
                map_size=size,
                cell_size=math.ceil(chip_size / MAP_CELLS_PER_CHIP),
                blur_sigma=CLASS_MAP_BLUR_SIGMA,
                n_bands=max([3, *self._settings.multiband_counts]),
                guide_source=reader,
            )
            for _ in rasterizer.rasterize_blocks(process_block):
                pass

    def _iter_voting_points(
        self, reader: ImageReader, scale: float, x_grid: _WindowGrid, y_grid: _WindowGrid
    ) -> Iterator[tuple[Window, SuperpixelPredictions]]:
        """Yield disjoint rectangles with their points, which are spooled until all unknown scores are available."""
        unknown_scores = np.full((len(y_grid.starts), len(x_grid.starts)), np.nan, np.float32)
        with closing(SpooledBlobStore()) as spool:
            n_rectangles = 0
            for extent, points, grid_slices, scores in self._iter_window_predictions(reader, scale, x_grid, y_grid):
                unknown_scores[grid_slices] = scores
                spool[n_rectangles] = pickle.dumps((extent, points))
                n_rectangles += 1
            is_unknown = detect_unknown_windows(unknown_scores, x_grid.chip_size / x_grid.stride, scale)
            for extent, points in (pickle.loads(spool[index]) for index in range(n_rectangles)):
                x, y = points.positions.T
                is_unknown_point = is_unknown[y_grid.find_nearest_windows(y), x_grid.find_nearest_windows(x)]
                yield extent, self._mark_unknown_points(points, is_unknown_point)

    def _mark_unknown_points(self, points: SuperpixelPredictions, mask: np.ndarray) -> SuperpixelPredictions:
        """Move all the probability of the points in `mask` to `unknown_label`."""
        if not mask.any():
            return points
        probabilities = np.column_stack([points.probabilities * ~mask[:, None], mask])
        return points._replace(parts=np.append(points.parts, self.unknown_label), probabilities=probabilities)

    def _iter_window_predictions(
        self, reader: ImageReader, scale: float, x_grid: _WindowGrid, y_grid: _WindowGrid
    ) -> Iterator[_WindowPredictions]:
        """Classify the windows down one vertical strip after another, caching only the chips under the current ones."""
        batch_size = compute_image_batch_size(self._settings)
        chip_columns = split_into_windows(reader.metadata.width, 1, x_grid.chip_size)
        chip_rows = split_into_windows(1, reader.metadata.height, y_grid.chip_size)
        # A step is a range of columns and a range of rows in the grid of windows.
        strips = split_range(len(x_grid.starts), 2 * WINDOW_STEPS_PER_CHIP * max(batch_size, 4))
        steps = list(product(strips, split_range(len(y_grid.starts), WINDOW_STEPS_PER_CHIP)))
        chips: dict[Window, _EncodedChip] = {}
        with track_image_progress("Classifying windows", len(steps)) as advance:
            for strip, rows in steps:
                (left, right), (top, bottom) = x_grid.get_covered_range(strip), y_grid.get_covered_range(rows)
                xs = [column for column in chip_columns if column.right > left and column.left < right]
                ys = [row for row in chip_rows if row.bottom > top and row.top < bottom]
                chip_windows = [Window(x.left, y.top, x.width, y.height) for y in ys for x in xs]
                chips = {window: chips[window] for window in chip_windows if window in chips}
                chips |= self._read_chips(reader, [window for window in chip_windows if window not in chips], scale)
                chunks = split_range(strip.stop - strip.start, max(1, 2 * batch_size // WINDOW_STEPS_PER_CHIP))
                column_ranges = [slice(strip.start + chunk.start, strip.start + chunk.stop) for chunk in chunks]
                classify_columns = partial(self._classify_windows, chips, scale, x_grid, y_grid, rows)
                yield from filter(None, get_executor().local_executor.map_tasks(classify_columns, column_ranges))
                advance(1)

    def _read_chips(self, reader: ImageReader, windows: list[Window], scale: float) -> dict[Window, _EncodedChip]:
        """Read on this thread, so that no TIFF strip is decoded again for each task, and encode in parallel."""
        images = reader.read_windows(windows, scale)
        window_batches = [windows[chunk] for chunk in split_range(len(windows), _CHIPS_PER_TASK)]
        image_batches = (list(islice(images, len(batch))) for batch in window_batches)
        chip_batches = get_executor().local_executor.map_tasks(self._encode_chips, window_batches, image_batches)
        return dict(zip(windows, chain.from_iterable(chip_batches), strict=True))

    def _encode_chips(self, windows: Sequence[Window], images: Sequence[PreprocessedImage]) -> list[_EncodedChip]:
        image_features = extract_features(images, self._settings, self.device)
        return [
            _EncodedChip(quantize_tile(self.codebook, features, window), _make_blurred_thumbnail(image))
            for window, image, features in zip(windows, images, image_features, strict=True)
        ]

    def _classify_windows(
        self,
        chips: dict[Window, _EncodedChip],
        scale: float,
        x_grid: _WindowGrid,
        y_grid: _WindowGrid,
        rows: slice,
        columns: slice,
    ) -> _WindowPredictions | None:
        """Classify the windows in `rows` and `columns` of the grid. Return None if they have no tokens."""
        left, right = x_grid.get_covered_range(columns)
        chips = {window: chip for window, chip in chips.items() if window.right > left and window.left < right}
        corners = product(y_grid.starts[rows].tolist(), x_grid.starts[columns].tolist())
        windows = [Window(x, y, x_grid.window_length, y_grid.window_length) for y, x in corners]
        corpus, fisher_vectors = encode_windows(self.codebook, [chip.patches for chip in chips.values()], windows)
        if not len(corpus.words):
            return None
        n_windows = len(windows)
        image_table = ImageTable.from_columns([""] * n_windows, widths=[1] * n_windows, heights=[1] * n_windows)
        probabilities, scores = self.classify_batch(WordBatch(image_table, corpus, fisher_vectors), scale > 1)
        classes = np.unique(probabilities.argmax(axis=1))
        thumbnails = [(window, chip.thumbnail) for window, chip in chips.items()]
        valid_areas = _measure_valid_areas(thumbnails, x_grid, y_grid, rows, columns)
        has_score = (valid_areas.ravel() >= MIN_SCORED_WINDOW_AREA) & (corpus.token_counts > 0)

        xs, ys = x_grid.cell_bounds[columns.start : columns.stop + 1], y_grid.cell_bounds[rows.start : rows.stop + 1]
        extent = Window(int(xs[0]), int(ys[0]), int(xs[-1] - xs[0]), int(ys[-1] - ys[0]))
        x, y = x_grid.compute_point_coordinates(xs[0], xs[-1]), y_grid.compute_point_coordinates(ys[0], ys[-1])
        mosaic = stitch_thumbnails(extent, thumbnails, len(x), len(y))
        assert mosaic is not None
        nearest_windows = (np.searchsorted(ys, y)[:, None] - 1) * (len(xs) - 1) + np.searchsorted(xs, x) - 1
        has_tokens = corpus.token_counts[nearest_windows] > 0
        points = SuperpixelPredictions(
            positions=np.dstack(np.meshgrid(x, y))[has_tokens],
            # Points on nodata keep a tiny weight, so that the pixels around a narrow gap still get a class.
            blend_weights=np.where(mosaic[..., 0] > 0, 1, 1e-6).astype(np.float32)[has_tokens],
            colors=convert_to_lab(mosaic)[has_tokens] * np.float32(CLASS_MAP_CONTRAST_GAIN),
            contrast_gain=CLASS_MAP_CONTRAST_GAIN,
            parts=classes,
            probabilities=probabilities[nearest_windows[has_tokens]][:, classes].astype(np.float32),
        )
        scores = np.where(has_score, scores, np.nan).reshape(valid_areas.shape)
        return _WindowPredictions(extent, points, (rows, columns), scores)


def _measure_valid_areas(
    thumbnails: list[tuple[Window, np.ndarray]], x_grid: _WindowGrid, y_grid: _WindowGrid, rows: slice, columns: slice
) -> np.ndarray:
    """Return the (n_rows, n_columns) valid area of the windows in `rows` and `columns`, in chips."""
    (left, right), (top, bottom) = x_grid.get_covered_range(columns), y_grid.get_covered_range(rows)
    x_weights, y_weights = x_grid.compute_point_weights(columns), y_grid.compute_point_weights(rows)
    area = Window(left, top, right - left, bottom - top)
    mosaic = stitch_thumbnails(area, thumbnails, x_weights.shape[1], y_weights.shape[1])
    assert mosaic is not None
    return y_weights @ (mosaic[..., 0] > 0) @ x_weights.T


def _make_blurred_thumbnail(image: PreprocessedImage) -> np.ndarray:
    """Return the thumbnail of `image` after a 3 x 3 box blur. Exactly the nodata pixels are still 0."""
    thumbnail = make_thumbnail(image.all_bands, image.valid_mask)
    blurred = np.dstack([cv2.blur(band, (3, 3)) for band in np.moveaxis(thumbnail, 2, 0)])
    return np.maximum(blurred, 1) * (thumbnail > 0)
