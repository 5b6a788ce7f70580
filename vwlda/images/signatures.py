"""Image format detection from magic bytes, and the file suffixes that a directory scan treats as images."""

import io
import re
from pathlib import Path
from typing import BinaryIO

FORMAT_HEADER_LENGTH = 256  # bytes that detection reads from the start of a file

_FORMAT_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "GIF": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    # A text file can start with the same two characters as BMP or PNM, so the following fields must match too.
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "PNM": rb"P[1-6f](?:\s|#[^\r\n]*+)++(?:\d+\s+\d+\s|(?<=.{%d}))" % FORMAT_HEADER_LENGTH,
    "AVIF": rb"....ftyp(?:m[is]f1(?:....){1,6})?avi[fs]",
    "HEIC": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "JPEG 2000": rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
    "VRT": rb"(?:\xef\xbb\xbf)?(?:\s|<\?xml.*?\?>|<!--.*?-->)*+<VRTDataset",
}
_FORMAT_PATTERNS = {name: re.compile(signature, re.DOTALL) for name, signature in _FORMAT_SIGNATURES.items()}
IMAGE_FORMATS = tuple(_FORMAT_SIGNATURES)
# The GDAL driver of each format that has one. None of them uses the network.
GDAL_DRIVERS = {"TIFF": "GTiff", "JPEG 2000": "JP2OpenJPEG", "WebP": "WEBP"}
GDAL_DRIVERS |= {name: name for name in ("VRT", "JPEG", "PNG", "GIF", "BMP")}
_PNG_BIT_DEPTH_OFFSET = 24
_8BIT_PNM_PATTERN = re.compile(rb"P[14]\s|P[2356]\s+\d+\s+\d+\s+255\s")

# The suffixes of formats other than TIFF, which hold one image.
NON_TIFF_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "gif", "webp", "bmp"}
    | {"pbm", "pgm", "ppm", "pnm", "avif", "heic", "heif", "hif", "jp2", "j2k"}
)
IMAGE_SUFFIXES = NON_TIFF_SUFFIXES | {"tif", "tiff", "svs", "ndpi", "scn", "bif", "qptiff", "btf", "tf8", "gtiff"}
# Many camera raw formats have a TIFF signature, but their first page is only a preview.
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {"arw", "cr2", "cr3", "dng", "nef", "nrw", "orf", "pef", "raf", "rw2", "srw"}
    | {"dcm", "eps", "exr", "hdr", "jxl", "psd", "svg", "tga", "xcf"}
)


def detect_image_format(data: bytes) -> str | None:
    """Return the element of `IMAGE_FORMATS` whose signature `data` starts with, or None."""
    header = data[:FORMAT_HEADER_LENGTH]
    return next((name for name, pattern in _FORMAT_PATTERNS.items() if pattern.match(header)), None)


def open_binary_stream(content: Path | bytes) -> BinaryIO:
    """Open a file that is given by its path or by its contents."""
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def read_format_header(content: Path | bytes) -> bytes:
    """Return the bytes of a file that `detect_image_format` needs."""
    with open_binary_stream(content) as file:
        return file.read(FORMAT_HEADER_LENGTH)


def has_standard_8bit_header(data: bytes) -> bool:
    """Return whether the header alone shows that a file decodes to 8-bit grayscale or RGB and is no large raster."""
    format_name = detect_image_format(data)
    if format_name == "PNG":
        return data[_PNG_BIT_DEPTH_OFFSET : _PNG_BIT_DEPTH_OFFSET + 1] != b"\x10"
    if format_name == "PNM":
        return bool(_8BIT_PNM_PATTERN.match(data))
    return format_name not in ("TIFF", "JPEG 2000", "VRT")
