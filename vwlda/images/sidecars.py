"""Sidecar files, in which a GIS stores the georeference, mask, band metadata or overviews of the image beside them."""

import os
import re
from pathlib import Path

from vwlda.images.directory_index import get_directory_index

# These sidecars contain rasters, which a directory scan must not list as images.
RASTER_SIDECAR_SUFFIXES = (".ovr", ".msk", ".aux", ".rrd")
_APPENDED_SUFFIXES = (".aux.xml", ".aux", ".msk", ".ovr")
_REPLACING_SUFFIXES = (".wld", ".tab", ".prj", ".aux", ".rpb", ".rpc", "_rpc.txt")
# These give no georeference by themselves, and do not change any pixel at full resolution.
_SUPPLEMENTARY_SUFFIXES = (".ovr", ".prj")
# A GIS also writes an .aux.xml file just to cache statistics, as soon as it displays an image.
_AUX_XML_CONTENT_PATTERN = re.compile(rb"<(SRS|GeoTransform|GCPList|NoDataValue|Scale|Offset|Description)\b|\"RPC\"")


def find_sidecars(path: Path) -> list[Path]:
    """Return the sidecar files that affect how the image at `path` is read. Names are matched in any letter case."""
    directory = os.fspath(path).removesuffix(path.name)  # This is several times faster than `path.parent`.
    if not (names_by_lowercase := get_directory_index(directory or os.curdir, _index_sidecar_names)):
        return []
    name, stem, extension = path.name.lower(), path.stem.lower(), path.suffix[1:].lower()
    world_file_suffixes = f".{extension[:1]}{extension[-1:]}w", f".{extension}w"  # as in .tfw and .tifw
    candidates = {name + suffix for suffix in _APPENDED_SUFFIXES}
    candidates |= {stem + suffix for suffix in (*_REPLACING_SUFFIXES, *world_file_suffixes)}
    sidecar_names = [match for candidate in sorted(candidates) for match in names_by_lowercase.get(candidate, ())]
    return list(filter(_has_relevant_content, map(path.with_name, sidecar_names)))


def has_gis_sidecar(path: Path) -> bool:
    """Return whether a sidecar may give the image at `path` a georeference, a mask or band metadata."""
    return any(sidecar.suffix.lower() not in _SUPPLEMENTARY_SUFFIXES for sidecar in find_sidecars(path))


def find_sidecar(path: Path, suffix: str) -> Path | None:
    """Return the sidecar of the image at `path` that has the lowercase `suffix`, if there is one."""
    return next((sidecar for sidecar in find_sidecars(path) if sidecar.suffix.lower() == suffix), None)


def _index_sidecar_names(names: list[str]) -> dict[str, list[str]]:
    suffixes = (*_APPENDED_SUFFIXES, *_REPLACING_SUFFIXES, "w")
    names_by_lowercase: dict[str, list[str]] = {}
    for name in sorted(name for name in names if name.lower().endswith(suffixes)):
        names_by_lowercase.setdefault(name.lower(), []).append(name)
    return names_by_lowercase


def _has_relevant_content(sidecar: Path) -> bool:
    if not sidecar.is_file():
        return False
    return sidecar.suffix.lower() != ".xml" or bool(_AUX_XML_CONTENT_PATTERN.search(sidecar.read_bytes()))
