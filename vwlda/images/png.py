"""PNG decoding with libpng (through imagecodecs), which, unlike Pillow, keeps 16-bit color and verifies the data."""

import logging
import struct

import imagecodecs

from vwlda.images.orientation import parse_exif_orientation
from vwlda.images.raster import Raster, UnreadableImageError, require_image_size

logging.getLogger("imagecodecs").addHandler(logging.NullHandler())

_PNG_SIGNATURE_LENGTH = 8
_PNG_CHUNK_OVERHEAD = 12  # bytes of length, type and checksum


def read_png(data: bytes) -> Raster:
    """Decode a PNG, or the default image of an animated PNG."""
    width, height, orientation = read_png_geometry(data)
    require_image_size(width, height)
    n_frames = int.from_bytes(_parse_png_chunks(data).get(b"acTL", b"")[:4])
    return Raster.from_gray_or_rgb(imagecodecs.png_decode(data), orientation, max(n_frames, 1))


def read_png_geometry(data: bytes) -> tuple[int, int, int]:
    """Return the stored width, the stored height and the EXIF orientation."""
    chunks = _parse_png_chunks(data)
    width, height = struct.unpack_from(">II", chunks[b"IHDR"])
    return width, height, parse_exif_orientation(bytes(chunks.get(b"eXIf", b"")))


def _parse_png_chunks(data: bytes) -> dict[bytes, memoryview | bytes]:
    """Return the payload of the first chunk of each type. Raise `UnreadableImageError` if IEND is missing."""
    chunks: dict[bytes, memoryview | bytes] = {}
    position = _PNG_SIGNATURE_LENGTH
    while position + _PNG_CHUNK_OVERHEAD <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, position)
        if chunk_type == b"IEND":
            return chunks
        chunks.setdefault(chunk_type, memoryview(data)[position + 8 : position + 8 + length])
        position += length + _PNG_CHUNK_OVERHEAD
    raise UnreadableImageError("the PNG is truncated")
