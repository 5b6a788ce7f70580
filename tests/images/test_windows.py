"""Windowed reading, pyramid levels, and georeference and pixel size metadata."""

import io

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from tests.images.support import (
    GEOTIFF_TAGS,
    encode_tiff,
    encode_with_pillow,
    encode_with_tifffile,
    make_exif,
    make_smooth_noise,
    to_uint8,
)
from vwlda import limits
from vwlda.images.decode import ImageReader, UnreadableImageError, decode_image
from vwlda.images.raster import Window
from vwlda.images.windows import split_into_windows

RGB = to_uint8(make_smooth_noise(150, 203, 3))


FILES = {
    "tiles": encode_tiff(RGB, tile=(32, 48), compression="zlib"),
    "jpeg tiles": encode_tiff(RGB, tile=(32, 32), compression="jpeg"),
    "strips": encode_tiff(RGB, rowsperstrip=7, compression="lzw", predictor=True),
    "one strip": encode_tiff(RGB, rowsperstrip=150, compression="zlib"),
    "uncompressed": encode_tiff(RGB),
    "16-bit planar": encode_tiff(RGB.transpose(2, 0, 1) * np.uint16(9), planarconfig="separate", byteorder=">"),
    "rotated tiff": encode_with_pillow(RGB, "TIFF", exif=make_exif(6)),
    "rotated jpeg": encode_with_pillow(RGB, "JPEG", exif=make_exif(6)),
    "png": encode_with_pillow(RGB, "PNG"),
    "webp": encode_with_pillow(RGB, "WEBP"),
}


@given(st.integers(1, 700), st.integers(1, 700), st.integers(32, 300))
def test_windows_partition_image_with_bounded_sizes(width, height, side):
    coverage = np.zeros((height, width), int)
    for window in split_into_windows(width, height, side):
        coverage[window.slices] += 1
        assert min(side // 2, width) <= window.width <= side and min(side // 2, height) <= window.height <= side
    assert (coverage == 1).all()


@pytest.mark.parametrize("name", FILES)
def test_window_matches_crop_of_whole_image(name):
    reader = ImageReader(FILES[name])
    expected = decode_image(FILES[name], None).pixels
    assert (reader.metadata.height, reader.metadata.width) == expected.shape[:2]
    overlapping = [Window(left, 31, 70, 50) for left in (0, 17, 80)]
    windows = [*split_into_windows(*expected.shape[1::-1], 64), *overlapping]
    for window, image in zip(windows, reader.read_windows(windows), strict=True):
        assert np.array_equal(image.pixels, expected[window.slices])
    with pytest.raises(UnreadableImageError, match="outside"):
        list(reader.read_windows([Window(200, 0, 10, 10)]))


def encode_pyramid(is_ome):
    """Encode three levels with the constant values 10, 20 and 30, which identify the level that was read."""
    base_options = {"subifds": 2} if is_ome else {}
    with tifffile.TiffWriter(file := io.BytesIO(), ome=is_ome) as writer:
        for level, value in enumerate((10, 20, 30)):
            pixels = np.full((513 >> level, 1025 >> level), value, np.uint8)
            options = {"subfiletype": 1} if level else base_options
            writer.write(pixels, tile=(64, 64), metadata={} if is_ome else None, **options)
    return file.getvalue()


@pytest.mark.parametrize("is_ome", [False, True], ids=["pages", "ome"])
def test_smallest_sufficient_pyramid_level_is_read(is_ome):
    reader = ImageReader(encode_pyramid(is_ome))
    for scale, level_value in {1: 10, 0.6: 10, 0.5: 20, 0.3: 20, 0.25: 30, 0.1: 30}.items():
        (image,) = reader.read_windows([Window(825, 313, 200, 200)], scale)
        assert image.pixels.shape == (round(200 * scale),) * 2 and (image.pixels == level_value).all()
    assert reader.metadata.is_large_raster and (reader.read_overview(200).pixels == 30).all()


def test_pixel_limit_does_not_apply_to_windows_of_tiled_tiff(monkeypatch):
    expected = decode_image(RGB, 50).pixels
    monkeypatch.setattr(limits, "MAX_PIXELS", 150 * 100)
    monkeypatch.setattr("vwlda.images.decode._OVERVIEW_TILE_SIZE", 100)
    reader = ImageReader(FILES["tiles"])
    assert reader.metadata.is_large_raster
    assert len(list(reader.read_windows(split_into_windows(203, 150, 64)))) == 12
    assert np.abs(reader.read_overview(50).pixels.astype(int) - expected).mean() < 3


def test_mostly_nodata_raster_is_stretched_by_its_valid_pixels(monkeypatch):
    monkeypatch.setattr("vwlda.images.raster_reader._SAMPLE_WINDOW_SIZE", 8)
    samples = np.full((600, 600), np.nan, np.float32)
    samples[85:115] = make_smooth_noise(30, 600, 1)[..., 0] * 500 + 2000
    (image,) = ImageReader(encode_tiff(samples, tile=(64, 64))).read_windows([Window(0, 85, 600, 30)])
    assert image.pixels.std() > 40


def test_unwritten_tiles_are_masked():
    tiles = (None if index == 1 else np.full((32, 32), 9, np.uint8) for index in range(4))
    data = encode_with_tifffile(tiles, shape=(64, 64), dtype="u1", tile=(32, 32), compression="zlib")
    assert np.array_equal(decode_image(data, None).valid_mask, np.kron([[1, 0], [1, 1]], np.ones((32, 32))))


def test_pixel_size_is_read_from_microscope_and_geotiff_metadata():
    ome_metadata = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.25}
    for options in (
        {"ome": True, "metadata": ome_metadata},
        {"imagej": True, "resolution": (2, 4), "metadata": {"unit": "um"}},
        {"resolution": (20_000, 40_000), "resolutionunit": "centimeter"},
    ):
        assert ImageReader(encode_tiff(RGB[..., 0], **options)).metadata.pixel_size == (0.5, 0.25, "micrometre")
    scan_metadata = ImageReader(encode_tiff(RGB, resolution=(300, 300), resolutionunit="inch")).metadata
    assert scan_metadata.pixel_size is None and not scan_metadata.is_large_raster
    assert ImageReader(encode_tiff(RGB, extratags=GEOTIFF_TAGS)).metadata.pixel_size == (10, 10, "metre")
