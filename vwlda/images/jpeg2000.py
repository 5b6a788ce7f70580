"""High-bit-depth and multiband JPEG 2000 decoding with OpenJPEG (through imagecodecs).

Other JPEG 2000 files are read with Pillow, which would reduce high-bit-depth color to 8 bits and wrap white to black.
Georeferenced files are read with GDAL.
"""

import os
import re
import struct
from typing import BinaryIO, NamedTuple

import imagecodecs

from vwlda.images.raster import Raster, require_band_count, require_image_size

# The SOC (start of codestream) marker, followed by the SIZ (image and tile size) marker.
_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
# A color specification box that declares the enumerated color space 17, grayscale.
_GRAYSCALE_BOX_PATTERN = re.compile(rb"colr\x01..\0\0\0\x11", re.DOTALL)
# The starts of the boxes in which GDAL finds metadata: GeoJP2, MrSID's world file, GMLJP2, and GDAL's own XML.
_GIS_BOX_PATTERN = re.compile(
    rb"uuid\xb1\x4b\xf8\xbd|uuid\x96\xa9\xf1\xf1|asoc....lbl gml\.data|xml <GDALMultiDomainMetadata", re.DOTALL
)
_MAX_BOX_COUNT = 256


class Jpeg2000Header(NamedTuple):
    """The fields of the SIZ marker segment."""

    width: int
    height: int
    n_bands: int
    bit_depth: int  # of the first band
    is_declared_gray: bool  # GDAL declares this for any bands that it does not know to be RGB.

    @classmethod
    def from_bytes(cls, data: bytes) -> "Jpeg2000Header":
        """Parse the contents of a JP2 file or of a raw codestream."""
        offset = data.index(_CODESTREAM_SIGNATURE) + 8
        right, bottom, left, top, n_bands, precision = struct.unpack_from(">4I16xHB", data, offset)
        is_declared_gray = bool(_GRAYSCALE_BOX_PATTERN.search(data, 0, offset))
        return cls(right - left, bottom - top, n_bands, (precision & 0x7F) + 1, is_declared_gray)

    @property
    def is_pillow_compatible(self) -> bool:
        return self.bit_depth <= 8 and self.n_bands <= (2 if self.is_declared_gray else 4)


def has_gis_boxes(stream: BinaryIO) -> bool:
    """Return whether a JP2 file has a top-level box with a georeference or with band metadata."""
    for _ in range(_MAX_BOX_COUNT):
        if _GIS_BOX_PATTERN.match(prefix := stream.read(64), 4):
            return True
        length = int.from_bytes(prefix[8:16] if prefix.startswith(b"\0\0\0\1") else prefix[:4])
        if length < 8 or length >> 48:  # The box extends to the end of the file, or is invalid.
            break
        stream.seek(length - len(prefix), os.SEEK_CUR)
    return False


def read_jpeg2000(data: bytes, header: Jpeg2000Header) -> Raster:
    """Decode all bands of `data`, which has this `header`, at their full bit depth."""
    require_image_size(header.width, header.height)
    require_band_count(header.n_bands)
    return Raster.from_untagged_bands(imagecodecs.jpeg2k_decode(data, planar=False), header.n_bands)
