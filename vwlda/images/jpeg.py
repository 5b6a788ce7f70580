"""JPEG decoding with libjpeg-turbo (through simplejpeg), with DCT-domain downscaling and strict damage detection.

libjpeg only warns about damaged scan data, and fills the rest of the image with gray. It also warns about harmless
deviations that some cameras write, and it reports only the first warning. A file that causes a warning is therefore
rewritten in memory without the harmless deviations, and is rejected unless it then decodes without any warning.
"""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import simplejpeg

from vwlda.images.orientation import EXIF_PREFIX, parse_exif_orientation
from vwlda.images.preprocessing import compute_downscaled_size
from vwlda.images.raster import Raster, UnreadableImageError, require_image_size

# SOI is start of image, EOI end of image, SOS start of scan and SOF start of frame.
_SOI_BYTES, _EOI_BYTES = b"\xff\xd8", b"\xff\xd9"
_SOS_MARKER, _JFIF_MARKER, _EXIF_MARKER, _ICC_PROFILE_MARKER = 0xDA, 0xE0, 0xE1, 0xE2
_SOF_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_SOF_MARKERS = (0xC0, 0xC1, 0xC9)
_PROGRESSIVE_SOF_MARKERS = (0xC2, 0xCA)
# libjpeg cannot downscale lossless files, and would overrun an output buffer that was sized for downscaling.
_LOSSLESS_SOF_MARKERS = (0xC3, 0xC7, 0xCB, 0xCF)
_COLOR_SPACE_BY_BAND_COUNT = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_MARKER_PATTERN = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_SCAN_MARKER_PATTERN = re.compile(rb"(\xff[^\0])")
_TRUNCATED_JPEG_MESSAGE = "the JPEG is truncated"

# Smaller images are decoded at full size. That is fast, and gives the same pixels as a lossless copy of the file.
_MAX_UNSCALED_DECODE_PIXELS = 1 << 20
# Valid scan data can end in this many zero bytes. Needing many more would mean that zeros have overwritten the data.
_TRAILING_ZERO_COUNTS = (0, 1, 2)


class _JpegSegment(NamedTuple):
    """A marker segment. `payload` excludes the marker and the length field."""

    marker: int
    payload: bytes
    end_offset: int  # in the file, of the first byte after the payload


class JpegHeader(NamedTuple):
    """The fields of the first frame header, and the EXIF orientation."""

    sof_marker: int
    orientation: int
    bit_depth: int
    height: int
    width: int
    n_bands: int


def read_jpeg(data: bytes, max_side: int | None, should_limit_short_side: bool) -> Raster:
    """Decode a JPEG. A large one is downscaled by 2, 4 or 8 if it then still covers `compute_downscaled_size`."""
    sof_marker, orientation, bit_depth, height, width, n_bands = parse_jpeg_header(data)
    require_image_size(width, height)
    if bit_depth != 8 or n_bands not in _COLOR_SPACE_BY_BAND_COUNT:
        raise UnreadableImageError(f"a {bit_depth}-bit JPEG of {n_bands} bands is not supported; use PNG or TIFF")
    if sof_marker in _PROGRESSIVE_SOF_MARKERS and not _has_all_progressive_scans(data, n_bands):
        raise UnreadableImageError(_TRUNCATED_JPEG_MESSAGE)

    factor = 1
    if width * height > _MAX_UNSCALED_DECODE_PIXELS and sof_marker not in _LOSSLESS_SOF_MARKERS:
        target_side = max(compute_downscaled_size(width, height, max_side, should_limit_short_side))
        factor = next((factor for factor in (8, 4, 2) if max(width, height) >= factor * target_side), 1)
    color_space = _COLOR_SPACE_BY_BAND_COUNT[n_bands]
    try:
        samples = _decode_jpeg_strict(data, color_space, -(-width // factor), -(-height // factor))
    except ValueError as error:
        if "subsampling" not in str(error):
            raise
        samples = _decode_nonstandard_subsampling(data)
    else:
        if color_space == "CMYK":
            from vwlda.images.pillow import convert_to_rgb

            samples = convert_to_rgb("CMYK", ~samples)  # JPEG files store CMYK inverted.
    return Raster(samples, orientation, full_size=(width, height))


def require_intact_jpeg(data: bytes) -> None:
    """Raise if a JPEG is damaged. Use this before passing `data` to a decoder that ignores damage."""
    sof_marker, _, bit_depth, height, width, n_bands = parse_jpeg_header(data)
    require_image_size(width, height)
    if bit_depth == 8 and n_bands in _COLOR_SPACE_BY_BAND_COUNT and sof_marker not in _LOSSLESS_SOF_MARKERS:
        _decode_jpeg_strict(data, "CMYK" if n_bands == 4 else "GRAY", min_width=1, min_height=1)


def _decode_jpeg_strict(data: bytes, color_space: str, min_width: int, min_height: int) -> np.ndarray:
    """Decode at the smallest scale that covers the minimum size. Raise `ValueError` with libjpeg's last warning."""
    decode = partial(simplejpeg.decode_jpeg, colorspace=color_space, min_height=min_height, min_width=min_width)
    with suppress(ValueError):
        return decode(data, strict=True)
    *candidates, last_candidate = dict.fromkeys(_sanitize_jpeg(data, n_zeros) for n_zeros in _TRAILING_ZERO_COUNTS)
    for candidate in candidates:
        with suppress(ValueError):
            return decode(candidate, strict=True)
    return decode(last_candidate, strict=True)


def _iter_jpeg_segments(data: bytes) -> Iterator[_JpegSegment]:
    """Yield the segments up to the first EOI marker, after which cameras append previews, depth maps and video."""
    position = len(_SOI_BYTES)
    while match := _MARKER_PATTERN.search(data, position):
        if match[0] == _EOI_BYTES:
            return
        payload_start = match.end() + 2
        position = max(payload_start, match.end() + int.from_bytes(data[match.end() : payload_start]))
        if position > len(data):
            break
        yield _JpegSegment(match[0][1], data[payload_start:position], position)
    raise UnreadableImageError(_TRUNCATED_JPEG_MESSAGE)


def parse_jpeg_header(data: bytes) -> JpegHeader:
    """Parse the segments before the first scan."""
    sof_segment = orientation = None
    for segment in _iter_jpeg_segments(data):
        if segment.marker in _SOF_MARKERS:
            sof_segment = sof_segment or segment
        elif segment.marker == _EXIF_MARKER and segment.payload.startswith(EXIF_PREFIX):
            orientation = orientation or parse_exif_orientation(segment.payload)
        elif segment.marker == _SOS_MARKER and sof_segment:
            return JpegHeader(sof_segment.marker, orientation or 1, *struct.unpack_from(">BHHB", sof_segment.payload))
    raise UnreadableImageError("the JPEG contains no image data")


def _has_all_progressive_scans(data: bytes, n_bands: int) -> bool:
    """Return whether all 64 DCT coefficients of each band reach full precision.

    libjpeg gives no warning for a progressive file that ends between two scans.
    """
    complete_coefficients: set[tuple[int, int]] = set()
    for marker, payload, _ in _iter_jpeg_segments(data):
        if marker == _SOS_MARKER:
            first, last, approximation_bits = payload[-3:]
            if approximation_bits & 0x0F == 0:
                complete_coefficients.update(product(payload[1:-3:2], range(first, last + 1)))
    return len(complete_coefficients) >= 64 * n_bands


def _sanitize_jpeg(data: bytes, n_zeros: int) -> bytes:
    """Rewrite a JPEG without the harmless deviations that libjpeg warns about.

    The result has no bytes between segments, no ICC profile, JFIF major version 1, the standard coefficient range in
    sequential scans, and at most `n_zeros` zero bytes at the end of each entropy-coded segment.
    """
    chunks = [_SOI_BYTES]
    is_sequential = False
    for marker, payload, end_offset in _iter_jpeg_segments(data):
        if marker == _ICC_PROFILE_MARKER:
            continue
        scan = b""
        is_sequential |= marker in _SEQUENTIAL_SOF_MARKERS
        if marker == _JFIF_MARKER and payload.startswith(b"JFIF\0"):
            payload = payload[:5] + b"\x01" + payload[6:]
        elif marker == _SOS_MARKER:
            if is_sequential:  # Some phones write zeros for the coefficient range, which is always 0 to 63.
                payload = payload[:-3] + bytes([0, 63, 0])
            next_marker = _MARKER_PATTERN.search(data, end_offset)
            scan = _strip_scan_padding(data[end_offset : next_marker.start() if next_marker else None], n_zeros)
        chunks += [struct.pack(">BBH", 0xFF, marker, len(payload) + 2), payload, scan]
    return b"".join([*chunks, _EOI_BYTES])


def _strip_scan_padding(scan: bytes, n_zeros: int) -> bytes:
    """Keep at most `n_zeros` zero bytes before each restart marker and at the end of `scan`."""
    chunks = _SCAN_MARKER_PATTERN.split(scan)  # Data and markers alternate.
    for index in range(0, len(chunks), 2):
        stripped = chunks[index].rstrip(b"\0")
        needs_stuffed_zero = stripped.endswith(b"\xff")  # In scan data, the byte 0xFF is written as 0xFF 0x00.
        chunks[index] = chunks[index][: len(stripped) + needs_stuffed_zero + n_zeros]
    return b"".join(chunks)


def _decode_nonstandard_subsampling(data: bytes) -> np.ndarray:
    """Decode with Pillow, because simplejpeg supports only the six standard chroma subsampling layouts."""
    from PIL.JpegImagePlugin import JpegImageFile

    from vwlda.images.pillow import convert_pillow_to_array

    return convert_pillow_to_array(JpegImageFile(io.BytesIO(data)))
