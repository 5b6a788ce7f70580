"""Decoding of every supported format: correct pixels, tolerated deviations, and rejection of damaged files."""

import base64
import io
import re
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.images.support import encode_tiff, encode_with_pillow, encode_with_tifffile, make_exif
from vwlda import limits
from vwlda.images.decode import UnreadableImageError, decode_image

RGB = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8), (64, 48))
GRAY = RGB[..., 1].copy()
EOI = b"\xff\xd9"


def encode_gray_or_rgb_tiff(samples, **options):
    options.setdefault("photometric", "rgb" if samples.ndim == 3 else "minisblack")
    return encode_with_tifffile(samples, **options)


def encode_16bit_ppm(samples):
    return b"P6 64 48 65535\n" + samples.astype(">u2").tobytes()


def encode_lossless_jpeg(samples):
    options = {"colorspace": "RGB", "outcolorspace": "RGB"} if samples.ndim == 3 else {}
    return imagecodecs.jpeg8_encode(samples, lossless=True, **options)


def insert_icc_segments(data, chunk_headers):
    """Insert one ICC profile segment into a JPEG for each (sequence number, chunk count) in `chunk_headers`."""
    payloads = [b"ICC_PROFILE\0" + bytes(header) + bytes(40) for header in chunk_headers]
    segments = [b"\xff\xe2" + (len(payload) + 2).to_bytes(2) + payload for payload in payloads]
    return data[:2] + b"".join(segments) + data[2:]


def decode_pixels(image_input, max_side=None):
    return decode_image(image_input, max_side).pixels


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(int) - expected).mean()


JPEG = encode_with_pillow(RGB, "JPEG", quality=95)
PROGRESSIVE_JPEG = encode_with_pillow(RGB, "JPEG", quality=95, progressive=True)
SOS_OFFSET = JPEG.index(b"\xff\xda")
LOSSLESS = {
    "png": encode_with_pillow(RGB, "PNG"),
    "bmp": encode_with_pillow(RGB, "BMP"),
    "ppm": encode_with_pillow(RGB, "PPM"),
    "ppm with a long comment": encode_with_pillow(RGB, "PPM").replace(b"P6\n", b"P6\n# " + b"words " * 60 + b"\n"),
    "webp": encode_with_pillow(RGB, "WEBP", lossless=True),
    "jpeg 2000": encode_with_pillow(RGB, "JPEG2000"),
    "lzw tiff": encode_with_pillow(RGB, "TIFF", compression="tiff_lzw"),
    "planar tiff": encode_gray_or_rgb_tiff(RGB.transpose(2, 0, 1), planarconfig="separate"),
    "tiled bigtiff": encode_gray_or_rgb_tiff(RGB, tile=(32, 32), bigtiff=True, compression="zlib"),
    "opaque alpha": encode_with_pillow(np.dstack([RGB, np.full_like(GRAY, 255)]), "PNG"),
    "near infrared": encode_gray_or_rgb_tiff(np.dstack([RGB, GRAY]), extrasamples=["unspecified"]),
    "near infrared tagged as alpha": encode_gray_or_rgb_tiff(np.dstack([RGB, GRAY])),
    "three bands tagged as gray": encode_tiff(RGB * np.uint16(257), photometric="minisblack"),
    "16-bit jpeg 2000": imagecodecs.jpeg2k_encode(RGB * np.uint16(257), reversible=True),
    "8-bit values in a 16-bit jpeg 2000": imagecodecs.jpeg2k_encode(RGB.astype(np.uint16), reversible=True),
    "lossless jpeg": encode_lossless_jpeg(RGB),
    "16-bit png": imagecodecs.png_encode(RGB * np.uint16(257)),
    "16-bit ppm": encode_16bit_ppm(RGB * np.uint16(257)),
    "16-bit tiff": encode_gray_or_rgb_tiff(RGB * np.uint16(257), byteorder=">"),
    "half-float tiff": encode_gray_or_rgb_tiff((RGB / 255).astype(np.float16)),
    "float tiff": encode_gray_or_rgb_tiff((RGB / 255).astype(np.float32)),
}
LOSSY = {
    "jpeg": JPEG,
    "progressive": PROGRESSIVE_JPEG,
    "cmyk jpeg": encode_with_pillow(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=95),
    "gif": encode_with_pillow(RGB, "GIF"),
    "avif": encode_with_pillow(RGB, "AVIF", quality=90, speed=10),
    "jpeg tiff": encode_with_pillow(RGB, "TIFF", compression="jpeg", quality=95),
    "ycbcr jpeg tiff": encode_gray_or_rgb_tiff(RGB, compression="jpeg"),
    "ycbcr tiff": encode_with_pillow(Image.fromarray(RGB).convert("YCbCr"), "TIFF"),
    "cmyk tiff": encode_with_pillow(Image.fromarray(RGB).convert("CMYK"), "TIFF"),
    "lab tiff": encode_with_pillow(Image.fromarray(RGB).convert("LAB"), "TIFF"),
}
FILES = LOSSLESS | LOSSY
# The stored image is 96 x 64, red on the left and blue on the right, with EXIF orientation 6.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAaFtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAADRpbG9jAAAA"
    "AERAAAIAAQAAAAABxQABAAAAAAAAAFQAAgAAAAACGQABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZl"
    "AgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAAA4GlwcnAAAADAaXBjbwAAAHhodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH/"
    "/wNwAAADAJAAAAMAAAMAHroCQGEAAQArQgEBA3AAAAMAkAAAAwAAAwAeoDCBBZbqSSmubgIaDAgAAAMAyAAAAwAIQGIAAQAHRAHBcrAiQAAAABNj"
    "b2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABgAAAAQAAAABBwaXhpAAAAAAMICAgAAAAJaXJvdAMAAAAYaXBtYQAAAAAAAAABAAEFgQIDBIUA"
    "AAAaaXJlZgAAAAAAAAAOY2RzYwACAAEAAQAAAIBtZGF0AAAAUCgBr1iLMg6SX//2gV//bX5D55rDo3f/B3hfhz8/2MERAEL80+0AOJtuGEIXEr16"
    "THYtfRuJhM4BiCoc9v2gaFTBtOKD7XlLF8+uwyPaR2XAAAAABkV4aWYAAE1NACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA"
)


@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless_formats_decode_exactly(name):
    image = decode_image(LOSSLESS[name], None)
    assert (image.width, image.height, image.n_frames, image.pixels.dtype) == (64, 48, 1, np.uint8)
    assert image.pixels.flags.c_contiguous and image.pixels.flags.writeable
    assert np.array_equal(image.pixels, RGB)
    assert np.array_equal(decode_pixels(LOSSLESS[name], 40), decode_pixels(RGB, 40))


@pytest.mark.parametrize("name", LOSSY)
def test_lossy_formats_decode_approximately(name):
    assert compute_mean_error(decode_pixels(LOSSY[name]), RGB) < 8


def test_palette_tiff_decodes_to_its_palette_colors():
    quantized = Image.fromarray(RGB).quantize()
    assert np.array_equal(decode_pixels(encode_with_pillow(quantized, "TIFF")), np.asarray(quantized.convert("RGB")))


def test_small_jpeg_matches_its_lossless_copy():
    png = encode_with_pillow(Image.open(io.BytesIO(JPEG)), "PNG")
    assert np.array_equal(decode_pixels(JPEG, 16), decode_pixels(png, 16))


def test_lossless_jpeg_is_not_downscaled_by_decoder():
    samples = cv2.resize(GRAY, (1200, 1000))
    assert np.array_equal(decode_pixels(encode_lossless_jpeg(samples), 100), decode_pixels(samples, 100))
    tiff = encode_gray_or_rgb_tiff(GRAY, compression="jpeg", compressionargs={"lossless": True})
    assert np.array_equal(decode_pixels(tiff), GRAY)


@pytest.mark.parametrize("chunk_headers", [[(1, 2)], [(1, 1), (1, 1)], [(0, 1)], [(1, 2), (2, 3)]])
def test_malformed_icc_profile_is_ignored(chunk_headers):
    assert np.array_equal(decode_pixels(insert_icc_segments(JPEG, chunk_headers)), decode_pixels(JPEG))


def test_12bit_jpeg_2000_matches_png():
    samples = (RGB * (4095 / RGB.max())).astype(np.uint16)
    data = imagecodecs.jpeg2k_encode(samples, reversible=True, bitspersample=12)
    assert np.array_equal(decode_pixels(data), decode_pixels(imagecodecs.png_encode(samples)))


def test_grayscale_decodes_to_one_band_in_every_encoding():
    for data in (
        encode_with_pillow(GRAY, "PNG"),
        encode_with_pillow(np.dstack([GRAY] * 3), "BMP"),
        encode_gray_or_rgb_tiff(~GRAY, photometric="miniswhite"),
    ):
        assert np.array_equal(decode_pixels(data), GRAY)
    for format_name in ("PNG", "TIFF", "PPM", "BMP"):
        assert np.array_equal(decode_pixels(encode_with_pillow(GRAY > 128, format_name)), (GRAY > 128) * 255)


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(format_name, orientation):
    reference = Image.fromarray(RGB)
    reference.getexif()[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(reference))
    options = {} if format_name == "TIFF" else {"quality": 95}
    data = encode_with_pillow(RGB, format_name, exif=make_exif(orientation), **options)
    for image in (decode_image(data, None), decode_image(Image.open(io.BytesIO(data)), None)):
        assert (image.height, image.width) == expected.shape[:2]
        assert compute_mean_error(image.pixels, expected) < 8


def test_heic_orientation_is_applied_once():
    image = decode_image(HEIC, None)
    assert (image.width, image.height) == (64, 96)
    assert compute_mean_error(image.pixels[[10, 80], 32], [[200, 0, 0], [0, 0, 200]]) < 8
    with pytest.raises(UnreadableImageError, match="HEIC"):
        decode_image(HEIC[:-60], None)


@pytest.mark.parametrize(("sampling", "width", "height"), [(0x14, 8, 32), (0x41, 32, 8), (0x31, 24, 8), (0x42, 32, 16)])
def test_nonstandard_chroma_subsampling_is_decoded(sampling, width, height):
    # All blocks of a mid-gray image have the same code, so the header can declare any sampling factors.
    data = bytearray(encode_with_pillow(np.full((8, 8, 3), 128, np.uint8), "JPEG"))
    sof_offset, scan_offset = data.index(b"\xff\xc0"), data.index(b"\xff\xda") + 14
    data[sof_offset + 5 : sof_offset + 9] = struct.pack(">HH", height, width)
    data[sof_offset + 11] = sampling
    bits = "001010" * (width * height // 64) + "0000" * 2
    bits += "1" * (-len(bits) % 8)
    data[scan_offset:] = int(bits, 2).to_bytes(len(bits) // 8) + EOI
    assert np.array_equal(decode_pixels(bytes(data)), np.full((height, width), 128))


def test_large_jpeg_is_downscaled_and_reports_oriented_size():
    photo = cv2.resize(RGB, (1603, 1201))
    image = decode_image(encode_with_pillow(photo, "JPEG", exif=make_exif(6)), 200)
    assert (image.width, image.height, image.pixels.shape) == (1201, 1603, (200, 150, 3))
    assert compute_mean_error(image.pixels, decode_pixels(np.rot90(photo, -1), 200)) < 4


def test_downscaling_never_upscales_or_yields_zero_size():
    assert decode_pixels(RGB[:1, :1], 100).shape == (1, 1, 3)
    assert decode_pixels(np.zeros((1, 50_000), np.uint8), 100).shape == (1, 6400)


@pytest.mark.parametrize("encode", [encode_gray_or_rgb_tiff, imagecodecs.png_encode, encode_16bit_ppm])
@pytest.mark.parametrize(("gain", "offset"), [(1.6, 291), (16, 0), (3, 30_000)])
def test_low_range_color_is_stretched_despite_hot_pixel(encode, gain, offset):
    samples = (RGB * float(gain) + offset).astype(np.uint16)
    samples[0, 0] = 65535
    result = decode_pixels(encode(samples))
    assert result.std() >= RGB.std()
    assert np.corrcoef(result[1:].ravel(), RGB[1:].ravel())[0, 1] > 0.999


def test_narrow_16bit_range_is_stretched():
    assert decode_pixels(np.array([[30_065, 30_075]], np.uint16)).tolist() == [[0, 255]]


def test_upcast_8bit_image_is_not_stretched():
    dark = GRAY // 8
    rescaled = [dark * np.uint16(257), dark * np.uint16(256), dark / 255]
    for samples in [*rescaled, dark.astype(np.int64), dark.astype(np.float32)]:
        assert np.array_equal(decode_pixels(samples), dark)


@pytest.mark.filterwarnings("error")
def test_floats_decode_with_any_range_and_nonfinite_values():
    samples = (GRAY / 255).astype(np.float32)
    samples[0, :4] = np.nan, np.inf, -np.inf, -3.4e38
    assert np.array_equal(decode_pixels(encode_gray_or_rgb_tiff(samples))[1:], GRAY[1:])
    for scaled in (GRAY * 1e-9, GRAY - 500.0, GRAY * 1e9):
        assert compute_mean_error(decode_pixels(scaled), GRAY) < 8
    assert decode_pixels(encode_gray_or_rgb_tiff(np.full((2, 2), np.nan))).tolist() == [[0, 0], [0, 0]]
    assert decode_pixels(np.full((1, 2), -3.0)).tolist() == [[0, 0]]


def test_transparency_is_composited_over_white():
    rgba = np.array([[[200, 0, 0, 255], [200, 0, 0, 0], [0, 0, 0, 51]]], np.uint8)
    expected = [[[200, 0, 0], [255, 255, 255], [204, 204, 204]]]
    premultiplied = np.array(Image.fromarray(rgba).convert("RGBa"))
    for data in (
        encode_with_pillow(rgba, "PNG"),
        encode_with_pillow(rgba, "WEBP", lossless=True),
        imagecodecs.png_encode(rgba * np.uint16(257)),
        encode_gray_or_rgb_tiff(rgba, extrasamples=["unassalpha"]),
        encode_gray_or_rgb_tiff(premultiplied, extrasamples=["assocalpha"]),
    ):
        assert decode_pixels(data).tolist() == expected
    assert decode_pixels(rgba / 255).tolist() == expected
    for format_name in ("PNG", "GIF"):
        data = encode_with_pillow(np.array([[7, 9]], np.uint8), format_name, transparency=7)
        assert decode_pixels(data).tolist() == [[255, 9]]


@pytest.mark.parametrize("format_name", ["GIF", "PNG", "TIFF", "WEBP"])
def test_first_frame_of_multiframe_file_is_decoded(format_name):
    other_frames = [Image.fromarray(~GRAY), Image.fromarray(GRAY // 2)]
    options = {"lossless": True} if format_name == "WEBP" else {}
    data = encode_with_pillow(GRAY, format_name, save_all=True, append_images=other_frames, **options)
    image = decode_image(data, None)
    assert image.n_frames == 3
    assert np.array_equal(image.pixels, GRAY)


@pytest.mark.parametrize(
    "data",
    [
        JPEG + b"appended video \xff\xda",
        JPEG[:-2] + bytes(300) + EOI,
        JPEG[:-2] + b"\xff" * 9 + EOI,
        JPEG[:SOS_OFFSET] + b"\0\0junk" + JPEG[SOS_OFFSET:],
        JPEG.replace(b"JFIF\0\x01", b"JFIF\0\x02"),
        JPEG[: SOS_OFFSET + 11] + bytes(3) + JPEG[SOS_OFFSET + 14 :],
        re.sub(rb"(?=\xff[\xd0-\xd7])", bytes(20), encode_with_pillow(RGB, "JPEG", quality=95, restart_marker_rows=1)),
        encode_with_pillow(RGB, "JPEG", quality=95, exif=b"Exif\0\0II*\0\xff\xff"),
        encode_with_pillow(RGB, "MPO", quality=95, save_all=True, append_images=[Image.fromarray(~RGB)]),
        PROGRESSIVE_JPEG[:-2] + bytes(300) + EOI + JPEG,
    ],
    ids=["trailer", "zeros", "fill", "junk", "version", "scan range", "restarts", "bad exif", "mpo", "progressive"],
)
def test_harmless_jpeg_deviations_are_tolerated(data):
    image = decode_image(data, None)
    assert image.n_frames == 1
    assert np.array_equal(image.pixels, decode_pixels(JPEG))


@pytest.mark.parametrize(
    "data",
    [
        JPEG[:-400] + EOI,
        JPEG[:-400] + bytes(4000) + EOI,
        JPEG[:-800] + JPEG[-400:],
        JPEG[:-400] + b"\xff\xd3" + JPEG[-398:],
        JPEG[:SOS_OFFSET] + b"junk" + JPEG[SOS_OFFSET:-400] + EOI,
        PROGRESSIVE_JPEG[: PROGRESSIVE_JPEG.rindex(b"\xff\xda")] + EOI,
        LOSSY["jpeg tiff"][:900] + EOI + LOSSY["jpeg tiff"][902:],
    ],
    ids=["truncated", "zero-filled", "missing bytes", "stray marker", "after junk", "missing scan", "in a tiff"],
)
def test_damaged_jpeg_scan_is_rejected_despite_eoi_marker(data):
    with pytest.raises(UnreadableImageError, match=r"damaged|truncated"):
        decode_image(data, None)


@pytest.mark.parametrize("name", FILES)
def test_truncated_file_is_rejected_without_console_output(name, capfd):
    for fraction in (0.01, 0.5, 0.8):
        with pytest.raises(UnreadableImageError):
            decode_image(FILES[name][: int(fraction * len(FILES[name]))], None)
    assert capfd.readouterr() == ("", "")


def test_png_with_flipped_bit_is_rejected():
    data = bytearray(LOSSLESS["png"])
    data[-100] ^= 1
    with pytest.raises(UnreadableImageError, match="PNG is damaged"):
        decode_image(bytes(data), None)


@given(st.sampled_from(sorted(FILES)), st.integers(0, 400), st.integers(0, 255))
def test_corrupted_byte_gives_image_or_one_line_error(name, position, value):
    data = bytearray(FILES[name])
    data[position] = value
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(limits, "MAX_PIXELS", 1_000_000)
        try:
            assert max(decode_pixels(bytes(data), 32).shape) <= 32
        except UnreadableImageError as error:
            assert str(error).isprintable()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (encode_tiff(np.zeros((8, 8, 7), np.uint16)), "7 bands"),
        (encode_gray_or_rgb_tiff(np.zeros((8, 8), np.complex64)), "complex64"),
    ],
    ids=["empty", "html", "postscript", "bands", "complex"],
)
def test_error_message_states_reason(data, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode_image(data, None)


@pytest.mark.parametrize("name", FILES)
def test_pixel_limit_applies_to_every_format(name, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 64 * 48 - 1)
    with pytest.raises(UnreadableImageError, match="64 x 48 pixels is over the limit of 3,071"):
        decode_image(FILES[name], None)


def test_pixel_limit_is_checked_before_decoding():
    size_offset = JPEG.index(b"\xff\xc0") + 5
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + LOSSLESS["png"][24:29]
    for data in (
        JPEG[:size_offset] + struct.pack(">HH", 60_000, 60_000) + JPEG[size_offset + 4 :],
        LOSSLESS["png"][:12] + header + struct.pack(">I", zlib.crc32(header)) + LOSSLESS["png"][33:],
        b"P5 60000 60000 255\n",
    ):
        with pytest.raises(UnreadableImageError, match="60,000 x 60,000 pixels is over the limit"):
            decode_image(data, 256)


def test_memory_error_becomes_unreadable_image_error(monkeypatch):
    monkeypatch.setattr(imagecodecs, "png_decode", lambda data: np.empty(1 << 60, np.uint8))
    with pytest.raises(UnreadableImageError, match="not enough memory"):
        decode_image(LOSSLESS["png"], None)


def test_arrays_and_pillow_images_are_decoded_and_validated():
    for image in (RGB, np.asfortranarray(RGB), RGB / 255, RGB * np.uint16(257), Image.fromarray(RGB)):
        assert np.array_equal(decode_pixels(image), RGB)
    assert np.array_equal(decode_pixels(Image.fromarray(GRAY * np.uint16(257))), GRAY)
    assert decode_pixels(np.array([[[True], [False]]])).tolist() == [[255, 0]]
    for invalid_input in (np.zeros(5), np.zeros((3, 8, 8)), np.zeros((0, 4)), np.array([["a"]]), [[1]]):
        with pytest.raises(UnreadableImageError):
            decode_image(invalid_input, None)


def test_concurrent_decoding_matches_serial_decoding():
    files = list(FILES.values()) * 2
    with ThreadPoolExecutor(4) as executor:
        assert all(map(np.array_equal, executor.map(decode_pixels, files), map(decode_pixels, files)))


def test_small_jpeg_imports_no_slow_loading_library():
    script = "import sys, vwlda.images.decode as d; d.decode_image(sys.stdin.buffer.read(), 256); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], input=JPEG, capture_output=True, check=True)
    assert not {b"PIL", b"cv2", b"pillow_heif", b"tifffile", b"imagecodecs"} & set(process.stdout.split())
