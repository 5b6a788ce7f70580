"""Stacking of band files as one virtual raster on the grid of the finest band. `band_files.py` finds the files."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.enums import MaskFlags
from rasterio.errors import RasterioError

from vwlda.images.gdal_files import GdalFile
from vwlda.images.georeference import read_georeference
from vwlda.images.raster import Georeference, UnreadableImageError
from vwlda.images.sidecars import find_sidecar

# The corners of two bands of one product differ by at most this many pixels of the coarser band.
_MAX_CORNER_DISTANCE = 1.01


class _BandHeader(NamedTuple):
    """The properties of one band file."""

    path: Path
    n_bands: int
    size: tuple[int, int]  # (width, height)
    georeference: Georeference | None
    dtype: str
    nodata: float | None
    has_mask: bool
    scale: float
    offset: float

    @classmethod
    def from_path(cls, path: Path) -> Self:
        try:
            with GdalFile.from_checked_content(path).open_dataset() as dataset:
                has_mask = MaskFlags.all_valid not in dataset.mask_flag_enums[0]
                sample_fields = dataset.dtypes[0], dataset.nodata, has_mask, dataset.scales[0], dataset.offsets[0]
                georeference = read_georeference(dataset, find_sidecar(path, ".prj"))
                return cls(path, dataset.count, (dataset.width, dataset.height), georeference, *sample_fields)
        except RasterioError as error:
            raise UnreadableImageError(f"its band file {path.name!r} is damaged; replace or remove it") from error

    @property
    def pixel_to_map(self) -> np.ndarray:
        """The affine transform as a 3 x 3 matrix."""
        assert self.georeference
        return np.reshape(self.georeference.transform, (3, 3))

    def locate_corners(self, grid: "_BandHeader") -> np.ndarray:
        """Return the top left and the bottom right corner, as the rows of a 2 x 2 array, in the pixels of `grid`."""
        corners = np.array([(0, 0, 1), (*self.size, 1)])
        return np.linalg.solve(grid.pixel_to_map, self.pixel_to_map @ corners.T)[:2].T.round(6)


def _has_common_footprint(headers: list[_BandHeader]) -> bool:
    """Return whether the files have one band each, and cover the same ground in the same CRS."""
    georeferences = [header.georeference for header in headers if header.n_bands == 1]
    if len(georeferences) < len(headers) or not all(item and item.transform for item in georeferences):
        return False
    coarsest = min(headers, key=lambda header: header.size)
    distances = [header.locate_corners(coarsest) - [(0, 0), coarsest.size] for header in headers]
    return len({item.crs_wkt for item in georeferences if item}) == 1 and np.abs(distances).max() < _MAX_CORNER_DISTANCE


def can_stack_band_files(paths: Iterable[Path]) -> bool:
    """Return whether at least two of the files are readable, and all readable ones are bands with one footprint."""
    headers = []
    for path in paths:
        with suppress(UnreadableImageError, OSError):  # Reading the stack reports the error.
            headers.append(_BandHeader.from_path(path))
    return len(headers) > 1 and _has_common_footprint(headers)


def build_band_stack(paths_by_band: Mapping[str, Path]) -> GdalFile:
    """Return a VRT with one named band for each file. Coarser bands are resampled bilinearly."""
    headers = list(map(_BandHeader.from_path, paths_by_band.values()))
    if len(headers) < 2 or not _has_common_footprint(headers):
        raise UnreadableImageError("its band files are missing, or do not cover the same ground")
    finest = max(headers, key=lambda header: header.size)
    assert finest.georeference and finest.georeference.transform
    root = Element("VRTDataset", rasterXSize=str(finest.size[0]), rasterYSize=str(finest.size[1]))
    geotransform = ",".join(map(repr, finest.georeference.transform.to_gdal()))
    _add_text_elements(root, SRS=finest.georeference.crs_wkt, GeoTransform=geotransform)
    dtype = np.result_type(*(header.dtype for header in headers))
    for name, header in zip(paths_by_band, headers, strict=True):
        band = SubElement(root, "VRTRasterBand", dataType=typename_fwd[dtype_rev[dtype.name]])
        # Landsat Collection 1 and Sentinel-2 fill the area outside the swath with 0, and do not declare it.
        nodata = 0 if header.nodata is None and (dtype.kind == "u" or header.has_mask) else header.nodata
        _add_text_elements(band, Description=name, NoDataValue=nodata, Scale=header.scale, Offset=header.offset)
        _add_source(band, header, finest)
    return GdalFile(tostring(root, encoding="utf-8"), "VRT")


def _add_source(band: Element, header: _BandHeader, finest: _BandHeader) -> None:
    source = SubElement(band, "ComplexSource", resampling="bilinear")
    _add_text_elements(source, SourceFilename=header.path.absolute(), SourceBand=1, UseMaskBand=header.has_mask or None)
    top_left, bottom_right = header.locate_corners(finest).tolist()
    target_size = bottom_right[0] - top_left[0], bottom_right[1] - top_left[1]
    for tag, values in {"SrcRect": (0, 0, *header.size), "DstRect": (*top_left, *target_size)}.items():
        SubElement(source, tag, dict(zip(("xOff", "yOff", "xSize", "ySize"), map(str, values), strict=True)))


def _add_text_elements(parent: Element, **values: Any) -> None:
    for tag, value in values.items():
        if value is not None:
            SubElement(parent, tag).text = str(value)
