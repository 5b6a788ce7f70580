"""The source files of a GDAL virtual raster (VRT). They are listed without GDAL, which would download a remote one."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from vwlda.images.raster import UnreadableImageError
from vwlda.images.signatures import detect_image_format, read_format_header

# GDAL ignores the letter case of XML names, and accepts an attribute in place of an element.
_SOURCE_NAMES = ("sourcefilename", "sourcedataset", "dempath")
# These run code, or open further files whose names are not in one of the elements above.
_UNSUPPORTED_NAMES = ("pixelfunctioncode", "processingsteps", "geoloctransformer", "verticalshiftgrids")
_UNSUPPORTED_KEYS = ("ROOT_PATH", "OVERVIEW_FILE")
# A URL, a driver prefix (`WMS:`), a virtual file system (`/vsis3/`), a UNC path or an inline data set.
_NONLOCAL_NAME_PATTERN = re.compile(r"\w{2,}:|[/\\]vsi|[/\\]{2}|.*<", re.DOTALL)
CONVERSION_REMEDY = "convert it to a GeoTIFF with gdal_translate"


class VrtSource(NamedTuple):
    """A local file that a VRT reads."""

    path: Path
    is_raw: bool  # It holds samples without a header, so GDAL does not open it as a data set.


def list_vrt_sources(path: Path) -> list[VrtSource]:
    """Return the sources of the VRT at `path` and of the VRTs among them, each once.

    Raise `UnreadableImageError` unless all are existing local files.
    """
    sources: dict[tuple[Path, bool], VrtSource] = {}
    pending_paths = [path]
    while pending_paths:
        for source in _parse_sources(pending_paths.pop()):
            if (key := (source.path.resolve(), source.is_raw)) not in sources:
                sources[key] = source
                if not source.is_raw and detect_image_format(read_format_header(source.path)) == "VRT":
                    pending_paths.append(source.path)
    return list(sources.values())


def _parse_sources(path: Path) -> Iterator[VrtSource]:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # The last two are for encodings.
        raise UnreadableImageError(f"{path.name} is not valid XML ({error})") from error
    directory = path.resolve().parent  # GDAL follows a link to the VRT.
    raw_elements = {child for band in root.iterfind("*[@subClass='VRTRawRasterBand']") for child in band}
    for element in root.iter():
        attributes = {name.lower(): value for name, value in element.attrib.items()}
        tag = element.tag.rpartition("}")[2].lower()
        for name, value in [(tag, (element.text or "").strip()), *attributes.items()]:
            is_remote_crs = name.endswith("srs") and value.lower().startswith(("http", "/vsi"))
            if name in _UNSUPPORTED_NAMES or is_remote_crs or value.upper() in _UNSUPPORTED_KEYS:
                raise UnreadableImageError(f"{path.name} uses <{element.tag}>, which is not read; {CONVERSION_REMEDY}")
            if name in _SOURCE_NAMES:
                is_relative = name == tag and attributes.get("relativetovrt", "0") != "0"
                source_path = _resolve_source(value, directory if is_relative else Path())
                yield VrtSource(source_path, is_raw=element in raw_elements)


def _resolve_source(name: str, directory: Path) -> Path:
    if _NONLOCAL_NAME_PATTERN.match(name):
        raise UnreadableImageError(
            f"its source {name[:200]!r} is not a local file; download it, or {CONVERSION_REMEDY}"
        )
    if not (path := (directory / name).absolute()).is_file():
        raise UnreadableImageError(f"its source {str(path)!r} does not exist; restore it, or build the VRT again")
    return path
