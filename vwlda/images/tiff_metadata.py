"""Microscope metadata in TIFF files: the pixel size, whole-slide detection and channel names.

`file` and `page` are tifffile's `TiffFile` and `TiffPage`, and `ome_pixels` is the OME-XML element of the image.
Metadata that cannot be parsed is treated as absent, so it never causes an image to be rejected.
"""

import math
import re
import unicodedata
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from vwlda.images.raster import PixelSize, validate_band_names

GDAL_METADATA_TAG, GDAL_NODATA_TAG = 42112, 42113
_MICROMETERS_PER_INCH = 25_400.0
# The keys are normalized by `_get_unit_length`, which turns the micro sign into a Greek letter.
_MICROMETERS_PER_UNIT = {
    **dict.fromkeys(("pm", "picometer"), 1e-6),
    **dict.fromkeys(("å", "a", "angstrom", "ångström", "ångstrom", "angström"), 1e-4),
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("\N{GREEK SMALL LETTER MU}m", "um", "micron", "micrometer"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("m", "meter"), 1e6),
    **dict.fromkeys(("in", "inch"), _MICROMETERS_PER_INCH),
}
_MICROMETERS_PER_RESOLUTION_UNIT = {2: _MICROMETERS_PER_INCH, 3: 1e4, 4: 1e3, 5: 1.0}  # inch, cm, mm and um
# In micrometers. A resolution tag that implies larger pixels refers to a printer or a screen.
_MAX_MICROSCOPE_PIXEL_SIZE = 5.0
# In dots per inch. Converters store these defaults of a photograph as if they were a calibration.
_PRINT_RESOLUTIONS = 72, 96, 150, 180, 200, 240, 300, 600
_SLIDE_SCANNER_FLAGS = frozenset({"svs", "ndpi", "scn", "bif", "qpi", "philips"})
# ImageJ labels a plane with its position or with the file that it came from, unless the user has named it.
_AUTOMATIC_LABEL_PATTERN = re.compile(r"\b[czt]:\d|\.[a-z]\w{1,3}\b", re.IGNORECASE)
_METADATA_PARSE_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, ElementTree.ParseError)


def is_whole_slide_image(file: Any, page: Any, is_pyramid: bool, pixel_size: PixelSize | None) -> bool:
    """Return whether a file is in a slide scanner's format, or is a pyramidal or tiled RGB microscope image."""
    has_slide_layout = is_pyramid or (page.is_tiled and page.samplesperpixel == 3)
    return bool(_SLIDE_SCANNER_FLAGS & page.flags) or (has_slide_layout and (file.is_ome or pixel_size is not None))


def read_pixel_size(file: Any, page: Any, ome_pixels: Element | None) -> PixelSize | None:
    """Return the size of a pixel in the specimen, or None if it is absent or invalid."""
    with suppress(*_METADATA_PARSE_ERRORS):
        width, height = _read_pixel_sides(file, page, ome_pixels)
        if width > 0 and 0 < width * height < math.inf and not _is_print_resolution(width):
            return PixelSize(width, height, "micrometre")
    return None


def _is_print_resolution(pixel_width: float) -> bool:
    return any(math.isclose(pixel_width * dpi, _MICROMETERS_PER_INCH, rel_tol=1e-3) for dpi in _PRINT_RESOLUTIONS)


def _read_pixel_sides(file: Any, page: Any, ome_pixels: Element | None) -> tuple[float, float]:
    """Return the width and height in micrometers, from the file's own metadata format or else its resolution tags."""
    if page.is_svs and (match := re.search(r"\bMPP *= *([\d.,]+(?:[eE][-+]?\d+)?)", page.description)):
        return _parse_decimal(match[1]), _parse_decimal(match[1])
    if page.is_philips:
        return _read_philips_pixel_sides(page.description)
    if page.is_lsm:
        return file.lsm_metadata["VoxelSizeX"] * 1e6, file.lsm_metadata["VoxelSizeY"] * 1e6
    if ome_pixels is not None and "PhysicalSizeX" in ome_pixels.attrib:
        names = "PhysicalSizeX", "PhysicalSizeY" if "PhysicalSizeY" in ome_pixels.attrib else "PhysicalSizeX"
        width, height = (
            _parse_decimal(ome_pixels.attrib[name]) * _get_unit_length(ome_pixels.get(f"{name}Unit", "um"))
            for name in names
        )
        return width, height
    x_resolution, y_resolution = page.resolution
    unit = file.imagej_metadata.get("unit", "") if file.is_imagej else ""
    unit_length = _get_unit_length(unit)
    if unit_length not in (0, _MICROMETERS_PER_INCH):  # ImageJ stores the print resolution of a photograph in inches.
        return unit_length / x_resolution, _get_unit_length(file.imagej_metadata.get("yunit", unit)) / y_resolution
    unit_length = unit_length or _MICROMETERS_PER_RESOLUTION_UNIT[page.resolutionunit]
    is_microscopic = unit_length / x_resolution < _MAX_MICROSCOPE_PIXEL_SIZE
    return (unit_length / x_resolution, unit_length / y_resolution) if is_microscopic else (0, 0)


def _read_philips_pixel_sides(description: str) -> tuple[float, float]:
    """Parse the DICOM pixel spacing of the first pyramid level: millimeters between rows, and between columns."""
    root, spacing_path = ElementTree.fromstring(description), "Attribute[@Name='DICOM_PIXEL_SPACING']"
    level_spacing = root.findtext(f".//DataObject[@ObjectType='PixelDataRepresentation']/{spacing_path}")
    height, width = map(_parse_decimal, (level_spacing or root.findtext(f".//{spacing_path}", "")).split())
    return width * 1e3, height * 1e3


def _parse_decimal(text: str) -> float:
    """Parse a number that may be quoted, or have a decimal comma."""
    return float(text.strip('"').replace(",", "."))


def _get_unit_length(name: str) -> float:
    """Return the length of a unit in micrometers, or 0 if it is unknown. ImageJ escapes characters as `\\u00B5`."""
    name = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), str(name))
    name = unicodedata.normalize("NFKC", name).strip().lower().replace("metre", "meter")
    return _MICROMETERS_PER_UNIT.get(name.removesuffix("s"), 0)


def read_band_names(file: Any, keyframe: Any, ome_pixels: Element | None, n_bands: int) -> tuple[str, ...]:
    """Return the channel names if there are several bands and each has a unique name, and () otherwise."""
    with suppress(*_METADATA_PARSE_ERRORS):
        return validate_band_names(_read_channel_names(file, keyframe, ome_pixels, n_bands), n_bands)
    return ()


def _read_channel_names(file: Any, keyframe: Any, ome_pixels: Element | None, n_bands: int) -> list[str]:
    if ome_pixels is not None:
        return [channel.attrib["Name"] for channel in ome_pixels.findall("{*}Channel")]
    if keyframe.samplesperpixel > 1:
        return []
    if file.is_lsm:
        return file.lsm_metadata["ChannelColors"]["ColorNames"]
    if file.is_qpi:
        descriptions = [ElementTree.fromstring(page.aspage().description) for page in file.pages[:n_bands]]
        return [description.findtext("Biomarker") or description.findtext("Name", "") for description in descriptions]
    labels = file.imagej_metadata["Labels"] if file.is_imagej else []
    is_named = isinstance(labels, list) and not any(map(_AUTOMATIC_LABEL_PATTERN.search, labels))
    return list(dict.fromkeys(labels)) if is_named else []
