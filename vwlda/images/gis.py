"""What GDAL knows about an image beyond its stored samples: the georeference, and each band's name, nodata value, scale
and offset. GDAL finds them in GeoTIFF tags, GeoJP2 and GMLJP2 boxes, VRTs and sidecar files.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from rasterio.enums import ColorInterp

from vwlda.images.band_names import RGB_BAND_NAMES
from vwlda.images.gdal_files import GdalFile
from vwlda.images.gdal_reader import GdalReader
from vwlda.images.georeference import read_georeference
from vwlda.images.pixel_areas import measure_ground_pixels
from vwlda.images.raster import Georeference, ImageMetadata, PixelSize, Raster, Window, validate_band_names
from vwlda.images.raster_reader import RasterReader
from vwlda.images.sidecars import find_sidecar
from vwlda.options.extraction import ExtractSettings

_PLACEHOLDER_NAME_PATTERN = re.compile(r"(?:band|layer)[ _]?\d+", re.IGNORECASE)


@dataclass(frozen=True)
class GisHeader:
    """The metadata that GDAL reads. The tuples have one element for each band."""

    size: tuple[int, int]  # (width, height), as stored
    georeference: Georeference | None
    pixel_size: PixelSize | None
    pixel_area_grid: np.ndarray | None
    band_names: tuple[str, ...]  # empty unless all bands have names
    nodata_values: tuple[float | None, ...]
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    is_paletted: bool

    @classmethod
    def from_file(cls, file: GdalFile) -> Self:
        prj_path = find_sidecar(file.content, ".prj") if isinstance(file.content, Path) else None
        with file.open_dataset() as dataset:
            size, nodata_values = (dataset.width, dataset.height), dataset.nodatavals
            band_names, is_paletted = _read_band_names(dataset), ColorInterp.palette in dataset.colorinterp
            scales = tuple(scale if scale and math.isfinite(scale) else 1.0 for scale in dataset.scales)
            offsets = tuple(offset if math.isfinite(offset) else 0.0 for offset in dataset.offsets)
            # This comes last, because rasterio would raise the error of an invalid CRS again in a later call.
            georeference = read_georeference(dataset, prj_path)
            pixel_size, area_grid = measure_ground_pixels(georeference, *size) if georeference else (None, None)
        return cls(size, georeference, pixel_size, area_grid, band_names, nodata_values, scales, offsets, is_paletted)

    @property
    def has_scaling(self) -> bool:
        return any(scale != 1 for scale in self.scales) or any(self.offsets)


def _read_band_names(dataset: Any) -> tuple[str, ...]:
    names = [
        description or ("alpha" if color_type == ColorInterp.alpha else "")
        for description, color_type in zip(dataset.descriptions, dataset.colorinterp, strict=True)
    ]
    color_names = tuple(color_type.name for color_type in dataset.colorinterp)
    # GDAL declares red, green and blue for any three 8-bit bands, so only another order identifies them.
    if not any(dataset.descriptions) and color_names[:3] != RGB_BAND_NAMES and set(color_names) >= set(RGB_BAND_NAMES):
        names = ["" if name in ("gray", "undefined") else name for name in color_names]
    # Some programs describe each band by its position, which does not identify it.
    return () if any(map(_PLACEHOLDER_NAME_PATTERN.fullmatch, names)) else validate_band_names(names, dataset.count)


def open_gis_reader(file: GdalFile, settings: ExtractSettings, decoder: RasterReader | None = None) -> RasterReader:
    """Return a reader that applies the metadata of `file` to the samples from `decoder`, or by default from GDAL."""
    return GisReader(decoder or GdalReader(file), GisHeader.from_file(file), settings.reading_version)


class GisReader(RasterReader):
    """A reader that applies `header` to the rasters of another reader.

    From `reading_version` 3 on, samples that have a scale or an offset become float32 physical values, and every
    georeferenced image is a large raster. Earlier models were trained on the stored values, and on whole images unless
    the georeference was in TIFF tags.
    """

    def __init__(self, reader: RasterReader, header: GisHeader, reading_version: int) -> None:
        self._reader, self._header = reader, header
        self._is_scaled = reading_version >= 3 and header.has_scaling
        self.has_windowed_access = reader.has_windowed_access
        self.bytes_per_pixel = max(reader.bytes_per_pixel, 4 * len(header.scales) * self._is_scaled)
        metadata = reader.metadata
        if self._is_scaled or header.band_names:
            details = f" {len(header.scales)} bands{' scaled' * self._is_scaled}"
            metadata = replace(metadata, sample_format=metadata.sample_format + details)
        if header.georeference:
            # A georeference refers to the stored pixels, so an EXIF orientation is ignored, as it is in a GIS.
            is_transposed = (metadata.height, metadata.width) == header.size
            width, height = header.size if is_transposed else (metadata.width, metadata.height)
            metadata = ImageMetadata(
                width,
                height,
                metadata.sample_format,
                is_large_raster=metadata.is_large_raster or reading_version >= 3,
                pixel_size=header.pixel_size,
                georeference=header.georeference,
                pixel_area_grid=header.pixel_area_grid,
            )
        self._metadata = metadata

    @property
    def metadata(self) -> ImageMetadata:
        return self._metadata

    def get_level_size(self, scale: float) -> tuple[int, int]:
        return self._reader.get_level_size(scale) if self.has_windowed_access else super().get_level_size(scale)

    def read_raster(self, max_side: int | None = None) -> Raster:
        return self._apply_header(self._reader.read_raster(max_side))

    def read_windows(self, windows: Sequence[Window], scale: float) -> list[Raster]:
        return list(map(self._apply_header, self._reader.read_windows(windows, scale)))

    def _apply_header(self, raster: Raster) -> Raster:
        header, samples = self._header, np.atleast_3d(raster.samples)
        raster = replace(raster, orientation=1) if header.georeference else raster
        # The header describes the stored bands, and not the colors of a palette or the channels in further pages.
        if header.is_paletted or samples.shape[2] != len(header.scales) or samples.dtype.kind not in "uif":
            return raster
        raster = replace(raster, band_names=header.band_names or raster.band_names)
        nodata_values = np.array(header.nodata_values, float)  # None becomes NaN, which equals no sample.
        if not self._is_scaled and len(np.unique(nodata_values)) == 1:
            return replace(raster, nodata=header.nodata_values[0])
        with np.errstate(over="ignore"):
            is_nodata = samples == (nodata_values.astype(samples.dtype) if samples.dtype.kind == "f" else nodata_values)
            if self._is_scaled:
                scaled = np.empty(samples.shape, np.float32)
                for index, (scale, offset) in enumerate(zip(header.scales, header.offsets, strict=True)):
                    scaled[..., index] = samples[..., index] * np.float64(scale) + offset
                raster = replace(raster, samples=scaled)
        # As in `BandSelection.compute_valid_mask`, 0 and 8-bit values are nodata only if all bands have them.
        is_ambiguous = samples.itemsize == 1 or (nodata_values == 0).all()
        valid_mask = ~(is_nodata.all(axis=2) if is_ambiguous else is_nodata.any(axis=2))
        valid_mask &= True if raster.valid_mask is None else raster.valid_mask
        return replace(raster, nodata=None, valid_mask=valid_mask)
