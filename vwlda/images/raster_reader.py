"""`RasterReader`, the interface of the format readers, which return samples as the file stores them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from vwlda.core.parallel import split_range
from vwlda.images.raster import ImageMetadata, Raster, Window

# The statistics of a large image come from a square grid of windows: windows per axis, and pixels per window side.
_SAMPLE_GRID_SIZE, _SAMPLE_WINDOW_SIZE = 6, 256


class RasterReader(ABC):
    """A thread-safe reader of one image. It keeps no file open between calls."""

    # If True, the image is no large raster and has no pixel size, so that `metadata` need not be read to learn this.
    is_plain = False
    has_windowed_access = False  # whether `read_windows` and `sample_raster` are available
    bytes_per_pixel = 0  # of a decoded window, over all bands

    @property
    @abstractmethod
    def metadata(self) -> ImageMetadata:
        """The size, sample format and georeference of the image."""

    @abstractmethod
    def read_raster(self, max_side: int | None = None) -> Raster:
        """Read the whole image. It may be downscaled, but not below the size that `max_side` requires."""

    def read_windows(self, windows: Sequence[Window], scale: float) -> list[Raster]:
        """Read `windows`, which are given in full-resolution pixels, from the level that `scale` selects."""
        raise NotImplementedError

    def get_level_size(self, scale: float) -> tuple[int, int]:
        """Return (width, height) of the smallest pyramid level that has at least `scale` times the full width."""
        return self.metadata.width, self.metadata.height

    def sample_raster(self) -> Raster:
        """Return a small image whole, or else a grid of full-resolution windows, stacked vertically."""
        if self.metadata.width * self.metadata.height <= 2 * (_SAMPLE_GRID_SIZE * _SAMPLE_WINDOW_SIZE) ** 2:
            return self.read_raster()
        rasters = list(self._read_window_grid(_SAMPLE_GRID_SIZE))
        # A survey of a road or a coastline is almost entirely nodata, and needs a denser grid.
        if sum(map(_has_varying_pixels, rasters)) < _SAMPLE_GRID_SIZE:
            rasters += filter(_has_varying_pixels, self._read_window_grid(4 * _SAMPLE_GRID_SIZE))
        all_valid = np.ones(rasters[0].samples.shape[:2], bool)
        masks = [all_valid if raster.valid_mask is None else raster.valid_mask for raster in rasters]
        samples = np.concatenate([raster.samples for raster in rasters])
        return replace(rasters[0], samples=samples, valid_mask=np.concatenate(masks))

    def _read_window_grid(self, grid_size: int) -> Iterator[Raster]:
        full_width, full_height = self.metadata.width, self.metadata.height
        width, height = min(_SAMPLE_WINDOW_SIZE, full_width), min(_SAMPLE_WINDOW_SIZE, full_height)
        windows = [
            Window(int(x * (full_width - width)), int(y * (full_height - height)), width, height)
            for y, x in product((np.arange(grid_size) + 0.5) / grid_size, repeat=2)
        ]
        for block in split_range(len(windows), _SAMPLE_GRID_SIZE**2):
            yield from self.read_windows(windows[block], scale=1)


def _has_varying_pixels(raster: Raster) -> bool:
    samples = np.nan_to_num(raster.samples)
    return bool((samples != samples[0, 0]).any())
