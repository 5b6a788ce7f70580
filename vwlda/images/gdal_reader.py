"""Decoding with GDAL, for the files that only GDAL reads correctly or in windows. `gis.py` adds their metadata."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags, Resampling

from vwlda.images.gdal_files import GdalFile
from vwlda.images.raster import ImageMetadata, Raster, Window, require_band_count, require_image_size, scale_size
from vwlda.images.raster_reader import RasterReader

_RGB = ColorInterp.red, ColorInterp.green, ColorInterp.blue
# These formats are decoded from the first row on, so that reading them window by window would take quadratic time.
_SEQUENTIAL_DRIVERS = ("JPEG", "PNG", "GIF", "WEBP")
# From this factor on, GDAL downscales while it reads, and uses overviews if there are any.
_MIN_READ_REDUCTION = 4


class GdalReader(RasterReader):
    """A reader that opens `file` for each call, which also bounds the memory of GDAL's block cache.

    `tiff_metadata` supplies what GDAL does not read from a TIFF: the pixel size, and whether it is a large raster.
    """

    def __init__(self, file: GdalFile, tiff_metadata: ImageMetadata | None = None) -> None:
        self._file = file
        with file.open_dataset() as dataset:
            require_band_count(dataset.count)
            self._dtype, self._color_types = np.result_type(*dataset.dtypes), dataset.colorinterp
            self._palette = _read_palette(dataset) if self._color_types == (ColorInterp.palette,) else None
            # Nodata values and alpha bands are interpreted later, like those of other formats.
            flags = set(dataset.mask_flag_enums[0])
            self._has_mask = not flags & {MaskFlags.all_valid, MaskFlags.alpha} and flags != {MaskFlags.nodata}
            is_standard = dataset.count in (1, 3) and self._dtype == np.uint8
            sample_format = "" if is_standard else f"GDAL {dataset.count} {self._dtype}"
            metadata = tiff_metadata or ImageMetadata(0, 0, is_large_raster=file.driver == "VRT")
            self._metadata = replace(metadata, width=dataset.width, height=dataset.height, sample_format=sample_format)
        self.has_windowed_access = file.driver not in _SEQUENTIAL_DRIVERS
        self.bytes_per_pixel = len(self._color_types) * self._dtype.itemsize

    @property
    def metadata(self) -> ImageMetadata:
        return self._metadata

    def get_level_size(self, scale: float) -> tuple[int, int]:
        return scale_size((self.metadata.width, self.metadata.height), 1 / self._choose_reduction(scale))

    def read_raster(self, max_side: int | None = None) -> Raster:
        return self.read_windows([Window(0, 0, self.metadata.width, self.metadata.height)], scale=1)[0]

    def read_windows(self, windows: Sequence[Window], scale: float) -> list[Raster]:
        # Each window is a separate request, because GDAL's rounding of resampled pixels depends on the request.
        with self._file.open_dataset() as dataset:
            return [self._read_window(dataset, window, self._choose_reduction(scale)) for window in windows]

    def _choose_reduction(self, scale: float) -> int:
        reduction = 2 ** math.floor(-math.log2(scale))
        return reduction if self.has_windowed_access and reduction >= _MIN_READ_REDUCTION else 1

    def _read_window(self, dataset: Any, window: Window, reduction: int) -> Raster:
        width, height = scale_size(window.size, 1 / reduction)
        require_image_size(width, height)
        bounds = (window.top, window.bottom), (window.left, window.right)
        resampling = Resampling.average if reduction > 1 and self._palette is None else Resampling.nearest
        options = {"window": bounds, "out_shape": (height, width), "resampling": resampling}
        if len(set(dataset.dtypes)) == 1:
            bands = dataset.read(**options)
        else:
            bands = [dataset.read(index, **options) for index in dataset.indexes]
        samples = np.stack(list(bands), axis=2, dtype=self._dtype)
        valid_mask = dataset.read_masks(1, **options) > 0 if self._has_mask else None
        if self._palette is not None:
            colors = self._palette.take(samples[..., 0], axis=0, mode="clip")
            is_opaque = colors[..., 3] > 0  # GDAL makes the entry of the nodata value transparent.
            return Raster(colors[..., :3], valid_mask=is_opaque if valid_mask is None else is_opaque & valid_mask)
        if self._file.driver == "JP2OpenJPEG":
            return Raster.from_untagged_bands(samples, dataset.count, valid_mask)
        raster = Raster(samples, starts_with_rgb=self._color_types[:3] == _RGB, valid_mask=valid_mask)
        return replace(raster, alpha_status="perhaps") if self._color_types[-1] == ColorInterp.alpha else raster


def _read_palette(dataset: Any) -> np.ndarray:
    """Return the uint8 (n_colors, 4) RGBA palette."""
    palette = np.array(list(dataset.colormap(1).values()), np.uint8)
    palette[np.arange(len(palette)) == dataset.nodata, 3] = 0
    return palette
