"""Opening files with GDAL (through rasterio), without network access.

GDAL follows references from one file to another: the sources of a VRT, sidecar rasters, and overview files that
metadata names. It opens those with any driver, including the drivers of web services. `GdalFile.from_checked_content`
therefore checks every referenced file before GDAL follows the reference.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.errors import NotGeoreferencedWarning
from rasterio.session import DummySession

from vwlda.images.ids import escape_file_name, path_of
from vwlda.images.raster import UnreadableImageError
from vwlda.images.sidecars import find_sidecars
from vwlda.images.signatures import GDAL_DRIVERS, detect_image_format, read_format_header
from vwlda.images.vrt import CONVERSION_REMEDY, list_vrt_sources

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)

_ERDAS_IMAGINE_SIGNATURE = b"EHFA_HEADER_TAG"  # of .img and .aux files
_GDAL_OPTIONS = {
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",  # The network file systems refuse every other name.
    "GDAL_VRT_ENABLE_PYTHON": "NO",
    "VRT_SHARED_SOURCE": "0",  # Threads must not share the handles of source files.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",
    "GDAL_NUM_THREADS": "1",  # The pipeline runs one reader on each core.
}


class GdalFile(NamedTuple):
    """A file that GDAL opens with one driver. It holds no handle, so threads can share it."""

    content: Path | bytes
    driver: str

    @classmethod
    def from_content(cls, content: Path | bytes) -> Self:
        """Return a file other than a VRT, of which only the header will be read. That follows no reference."""
        return cls(content, _detect_driver(content))

    @classmethod
    def from_checked_content(cls, content: Path | bytes) -> Self:
        """Return a file whose pixels can be read. Raise `UnreadableImageError` unless it needs only local files."""
        _require_local_references(content)
        return cls.from_content(content)

    @contextmanager
    def open_dataset(self, mode: str = "r", **open_options: str) -> Iterator[Any]:
        """Yield the rasterio data set."""
        with rasterio.Env(session=DummySession(), **_GDAL_OPTIONS), ExitStack() as stack:
            opener = None
            if isinstance(self.content, bytes):
                name = stack.enter_context(rasterio.MemoryFile(self.content)).name
            elif not _is_utf8(name := str(self.content.absolute())):
                name, opener = escape_file_name(name), _open_escaped_path
            try:
                dataset = rasterio.open(name, mode, self.driver, opener=opener, **open_options)
            except UnicodeDecodeError:
                dataset = stack.enter_context(_describe_as_utf8_vrt(name)).open()
            with dataset:
                # GDAL tolerates an invalid CRS, but rasterio raises that error from the next call that checks for one.
                with suppress(CPLE_BaseError):
                    _ = dataset.colorinterp
                yield dataset


def _is_utf8(name: str) -> bool:
    return name == name.encode(errors="replace").decode()


def _open_escaped_path(name: str, mode: str = "rb") -> IO:
    return path_of(Path(), name).open(mode)


def _describe_as_utf8_vrt(name: str) -> rasterio.MemoryFile:
    """Return a VRT of the file `name`, whose CRS has a Latin-1 name, which rasterio cannot decode."""
    with rasterio.MemoryFile(ext=".vrt") as file:
        rasterio.shutil.copy(name, file.name, driver="VRT")
        text = file.read().decode(errors="surrogateescape")
    latin1_characters = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}
    return rasterio.MemoryFile(text.translate(latin1_characters).encode(), ext=".vrt")


def _detect_driver(content: Path | bytes) -> str:
    header = read_format_header(content)
    if header.startswith(_ERDAS_IMAGINE_SIGNATURE):
        return "HFA"
    if driver := GDAL_DRIVERS.get(detect_image_format(header) or ""):
        return driver
    name = content.name if isinstance(content, Path) else "the image"
    raise UnreadableImageError(f"{name!r} is damaged or in an unsupported format; replace, remove or convert that file")


def _require_local_references(content: Path | bytes) -> None:
    """Raise `UnreadableImageError` unless all files that GDAL may open for `content` are local and of known formats."""
    pending, checked = [content], set()
    while pending:
        if (content := pending.pop()) in checked:
            continue
        checked.add(content)
        file = GdalFile.from_content(content)
        if isinstance(content, Path):
            # GDAL itself checks the signature of an .aux file.
            pending += [sidecar for sidecar in find_sidecars(content) if sidecar.suffix.lower() in (".ovr", ".msk")]
        if file.driver == "VRT":  # Opening a VRT can open its sources, so its text is checked instead.
            assert isinstance(content, Path)
            pending += [source.path for source in list_vrt_sources(content) if not source.is_raw]
            continue
        with file.open_dataset(GEOREF_SOURCES="PAM") as dataset:
            if name := dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
                raise UnreadableImageError(f"its metadata refers to the overviews {name[:200]!r}; {CONVERSION_REMEDY}")
