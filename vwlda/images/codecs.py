"""Readers of the images that are decoded as a whole: ordinary formats other than TIFF, arrays and Pillow images.

Pillow and imagecodecs are slow to import, so the readers that need them are imported on first use.
"""

import os
import threading
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import numpy as np

from vwlda import limits
from vwlda.images import jpeg
from vwlda.images.arrays import convert_array_to_raster
from vwlda.images.orientation import compute_oriented_size
from vwlda.images.raster import ImageMetadata, Raster, UnreadableImageError, require_image_size
from vwlda.images.raster_reader import RasterReader
from vwlda.images.signatures import has_standard_8bit_header


class EncodedImageReader(RasterReader):
    """A reader of a file in the format `format_name`."""

    is_plain = True

    def __init__(self, content: Path | bytes, format_name: str, is_format_1: bool) -> None:
        self._content, self._format_name, self._is_format_1 = content, format_name, is_format_1

    @cached_property
    def metadata(self) -> ImageMetadata:
        return read_image_metadata(self._read_bytes(), self._format_name)

    def read_raster(self, max_side: int | None = None) -> Raster:
        return decode_raster(self._read_bytes(), self._format_name, max_side, self._is_format_1)

    def _read_bytes(self) -> bytes:
        return read_image_bytes(self._content) if isinstance(self._content, Path) else self._content


class InMemoryImageReader(RasterReader):
    """A reader of a NumPy array or a Pillow image. The expected `band_counts` help to find an array's band axis."""

    is_plain = True

    def __init__(self, image: object, band_counts: Collection[int]) -> None:
        self._image, self._band_counts = image, band_counts
        self._raster: Raster | None = None
        self._lock = threading.Lock()  # Loading a Pillow image is not thread-safe.

    @property
    def metadata(self) -> ImageMetadata:
        samples = np.atleast_3d((raster := self.read_raster()).samples)
        height, width, n_bands = samples.shape
        sample_format = "" if n_bands in (1, 3) and samples.dtype == np.uint8 else f"array {n_bands} {samples.dtype}"
        return ImageMetadata(*compute_oriented_size(width, height, raster.orientation), sample_format)

    def read_raster(self, max_side: int | None = None) -> Raster:
        with self._lock:
            self._raster = self._raster or _convert_image_to_raster(self._image, self._band_counts)
            return self._raster


def read_image_bytes(path: Path) -> bytes:
    """Return the contents of `path`, or raise `UnreadableImageError` if they exceed `limits.MAX_FILE_BYTES`."""
    with path.open("rb", buffering=0) as file:
        if (n_bytes := os.fstat(file.fileno()).st_size) > limits.MAX_FILE_BYTES:
            raise UnreadableImageError(f"its {n_bytes:,} bytes are over the limit of {limits.MAX_FILE_BYTES:,}")
        return file.readall()


def decode_raster(data: bytes, format_name: str, max_side: int | None, is_format_1: bool) -> Raster:
    """Decode the contents of an image file.

    A JPEG may be downscaled during decoding, but not below the size that `max_side` requires. `is_format_1` selects
    the decoding behavior that files of format version 1 were created with.
    """
    if format_name == "JPEG":
        return jpeg.read_jpeg(data, max_side, should_limit_short_side=not is_format_1)
    if format_name == "PNG":
        from vwlda.images.png import read_png

        return read_png(data)
    if format_name == "JPEG 2000":
        from vwlda.images.jpeg2000 import Jpeg2000Header, read_jpeg2000

        header = Jpeg2000Header.from_bytes(data)
        if not (header.is_pillow_compatible or (is_format_1 and header.n_bands == 1)):
            return read_jpeg2000(data, header)
    from vwlda.images.pillow import read_with_pillow

    return read_with_pillow(data, format_name)


def read_image_metadata(data: bytes, format_name: str) -> ImageMetadata:
    """Read the oriented size and the sample format from the contents of an image file, without decoding pixels."""
    sample_format = "" if has_standard_8bit_header(data) else format_name
    if format_name == "JPEG":
        _, orientation, _, height, width, _ = jpeg.parse_jpeg_header(data)
    elif format_name == "PNG":
        from vwlda.images.png import read_png_geometry

        width, height, orientation = read_png_geometry(data)
    elif format_name == "JPEG 2000":
        from vwlda.images.jpeg2000 import Jpeg2000Header

        header = Jpeg2000Header.from_bytes(data)
        width, height, orientation = header.width, header.height, 1
        sample_format = "" if header.is_pillow_compatible else f"{format_name} {header.n_bands} {header.bit_depth}"
    else:
        from vwlda.images.pillow import read_pillow_geometry

        width, height, orientation = read_pillow_geometry(data, format_name)
    require_image_size(width, height)
    return ImageMetadata(*compute_oriented_size(width, height, orientation), sample_format)


def _convert_image_to_raster(image: object, band_counts: Collection[int]) -> Raster:
    if isinstance(image, np.ndarray):
        return convert_array_to_raster(image, band_counts)
    from vwlda.images import pillow

    if not isinstance(image, pillow.Image.Image):
        supported_types = "a path, a file's bytes, a binary file, a numpy array or a Pillow image"
        raise UnreadableImageError(f"a {type(image).__name__} is not an image; give {supported_types}")
    return pillow.convert_pillow_to_raster(image)
