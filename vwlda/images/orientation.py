"""The EXIF orientation tag (1 to 8): parse it, and apply it so that a raster appears as a viewer would show it."""

import struct
from contextlib import suppress
from dataclasses import replace

import numpy as np

from vwlda.images.raster import Raster

ORIENTATION_TAG = 0x0112
EXIF_PREFIX = b"Exif\0\0"
_EXIF_TYPE_LONG = 4
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)


def parse_exif_orientation(exif: bytes) -> int:
    """Return the orientation in an EXIF block. As in image viewers, absent or damaged metadata means 1 (as stored).

    Pillow's parser is avoided because it takes longer than decoding a small JPEG, and warns about unrelated tags.
    """
    exif = exif.removeprefix(EXIF_PREFIX)
    byte_order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):
        (directory_offset,) = struct.unpack_from(byte_order + "I", exif, 4)
        (n_entries,) = struct.unpack_from(byte_order + "H", exif, directory_offset)
        for offset in range(directory_offset + 2, directory_offset + 2 + 12 * n_entries, 12):
            tag, tag_type = struct.unpack_from(byte_order + "HH", exif, offset)
            if tag == ORIENTATION_TAG:
                value_format = "I" if tag_type == _EXIF_TYPE_LONG else "H"
                return struct.unpack_from(byte_order + value_format, exif, offset + 8)[0]
    return 1


def compute_oriented_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    """Return (width, height) after `orientation` is applied to an image of this stored size."""
    return (height, width) if orientation in _TRANSPOSED_ORIENTATIONS else (width, height)


def apply_raster_orientation(raster: Raster) -> Raster:
    """Return a view of `raster` with its orientation applied to the samples and the mask."""
    if raster.orientation == 1:
        return raster
    valid_mask = None if raster.valid_mask is None else _transform_array(raster.valid_mask, raster.orientation)
    samples = _transform_array(raster.samples, raster.orientation)
    return replace(raster, samples=samples, valid_mask=valid_mask, orientation=1)


def _transform_array(array: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in _TRANSPOSED_ORIENTATIONS:
        array = array.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        array = array[:, ::-1]
    return array[::-1] if orientation in (3, 4, 7, 8) else array
