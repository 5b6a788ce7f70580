"""The names of band files: a satellite product that is delivered as one file per band, as Landsat and Sentinel-2 are.

The files of a product have names that differ only in the band, as in `LC08_..._SR_B4.TIF`, `T33UUP_..._B8A_20m.jp2` or
`nir.tif`. They lie in one directory, or in Sentinel-2's sibling directories `R10m`, `R20m` and `R60m`.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from vwlda.images.directory_index import get_directory_index

# In band order. Red, green and blue come first, so that previews have natural colors.
_BAND_WORDS = (
    *("red", "green", "blue", "coastal", "rededge", "rededge1", "rededge2", "rededge3", "nir", "nir08", "nir09"),
    *("cirrus", "swir1", "swir16", "swir2", "swir22", "lwir", "lwir11", "lwir12", "pan", "vv", "vh", "hh", "hv"),
)
_BAND_FILE_PATTERN = re.compile(
    r"(?P<prefix>.*[\W_])?"
    rf"(?:(?:band[ _]?|b)(?P<number>\d{{1,2}})(?P<variant>a|_vcid_\d)?|(?P<word>{'|'.join(_BAND_WORDS)}))"
    r"(?:_(?P<resolution>\d+)m)?(?P<tail>(?:[\W_].*)?\.(?:tiff?|jp2))",
    re.IGNORECASE,
)
# Landsat marks surface reflectance and surface temperature bands of one product with SR and ST.
_PREFIX_ENDING_PATTERN = re.compile(r"(?:[\W_]s[rt])?[\W_]*$", re.IGNORECASE)
_RESOLUTION_DIRECTORY_PATTERN = re.compile(r"R\d+m")


class BandFileName(NamedTuple):
    """The components of the name of a band file."""

    product: str  # the text before the band, which can be empty
    tail: str  # the text after the band and the resolution, including the file suffix
    band_order: tuple[int, str]
    resolution: int  # in meters, or 0 if the name has none
    band_name: str


def parse_band_file_name(name: str) -> BandFileName | None:
    """Return None unless `name` contains a band. Only the georeference can confirm that the file is a band file."""
    if not (match := _BAND_FILE_PATTERN.fullmatch(name)):
        return None
    if word := (match["word"] or "").lower():
        band_name, band_order = word, (_BAND_WORDS.index(word) - len(_BAND_WORDS), "")
    else:
        variant = (match["variant"] or "").upper()
        band_name, band_order = f"B{match['number']}{variant}", (int(match["number"]), variant)
    product = _PREFIX_ENDING_PATTERN.sub("", match["prefix"] or "", count=1)
    return BandFileName(product, match["tail"], band_order, int(match["resolution"] or 0), band_name)


def is_resolution_directory(name: str) -> bool:
    return bool(_RESOLUTION_DIRECTORY_PATTERN.fullmatch(name))


def list_product_files(path: Path, should_search_siblings: bool) -> list[tuple[BandFileName, Path]]:
    """Return the band files whose names match that of `path`, sorted by band, and then from fine to coarse.

    With `should_search_siblings`, the files in the other resolution directories are included.
    """
    if not (name := parse_band_file_name(path.name)):
        return []
    directories = [path.parent]
    if should_search_siblings and is_resolution_directory(path.parent.name):
        directories = [sibling for sibling in path.parent.parent.iterdir() if is_resolution_directory(sibling.name)]
    return sorted(
        (parsed_name, directory / file_name)
        for directory in directories
        for parsed_name, file_name in get_directory_index(str(directory), _index_band_files).get(name[:2], ())
    )


def _index_band_files(file_names: list[str]) -> dict[tuple[str, str], list[tuple[BandFileName, str]]]:
    index = defaultdict(list)
    for file_name in file_names:
        if not file_name.startswith(".") and (name := parse_band_file_name(file_name)):
            index[name.product, name.tail].append((name, file_name))
    return index
