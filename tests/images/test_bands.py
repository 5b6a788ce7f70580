"""Band selection, intensity ranges, nodata masks and thumbnails."""

import numpy as np
import pytest

from tests.images.support import (
    GEOTIFF_TAGS,
    encode_tiff,
    encode_with_tifffile,
    make_nodata_tags,
    make_smooth_noise,
    to_uint8,
)
from vwlda.images.arrays import is_image_stack
from vwlda.images.decode import ImageReader, UnreadableImageError, decode_image
from vwlda.images.thumbnail import make_thumbnail
from vwlda.io.loaders.in_memory import infer_settings_from_images
from vwlda.options.bands import IntensityRange
from vwlda.options.extraction import ExtractSettings

MULTIBAND = to_uint8(make_smooth_noise(48, 64, 5))
BANDS_FIRST = MULTIBAND.transpose(2, 0, 1)
RGB = MULTIBAND[..., :3]
BAND_NAMES = ("DAPI", "GFP", "RFP", "Cy5", "Cy7")


def make_settings(n_bands, **options):
    """Return settings that expect `n_bands` 8-bit bands and leave their values unchanged."""
    intensity_range = IntensityRange("bytes", (0,) * n_bands, (255,) * n_bands)
    return ExtractSettings(band_counts=(n_bands,), intensity_ranges=(intensity_range,), **options)


def encode_ome_tiff(samples, axes="CYX", names=BAND_NAMES):
    return encode_tiff(samples, ome=True, metadata={"axes": axes, "Channel": {"Name": list(names)}})


def fit_range_to_images(*images):
    return infer_settings_from_images(images, ExtractSettings()).intensity_ranges[0]


MULTIBAND_INPUTS = {
    "array": MULTIBAND,
    "bands-first array": BANDS_FIRST,
    "interleaved tiff": encode_tiff(MULTIBAND),
    "planar tiff": encode_tiff(BANDS_FIRST, planarconfig="separate", tile=(32, 32), compression="zlib"),
    "rows as pages": encode_with_tifffile(MULTIBAND),
    "YXC axes": encode_with_tifffile(MULTIBAND, metadata={"axes": "YXC"}),
    "ome": encode_ome_tiff(BANDS_FIRST),
    "ome z-stack": encode_ome_tiff(np.stack([BANDS_FIRST // 2, BANDS_FIRST], axis=1), "CZYX"),
    "imagej z-stack": encode_tiff(np.stack([BANDS_FIRST // 2, BANDS_FIRST]), imagej=True, metadata={"axes": "ZCYX"}),
}


@pytest.mark.parametrize("name", MULTIBAND_INPUTS)
def test_all_bands_are_read_and_first_three_are_displayed(name):
    image = decode_image(MULTIBAND_INPUTS[name], None, make_settings(5))
    assert np.array_equal(image.bands, MULTIBAND)
    assert np.array_equal(image.pixels, RGB)


def test_bands_option_selects_and_orders_by_one_based_index():
    def decode_bands(*bands):
        return decode_image(encode_tiff(MULTIBAND), None, ExtractSettings(band_counts=(5,), bands=bands))

    assert np.array_equal(decode_bands(4, 3, 2).pixels, MULTIBAND[..., [3, 2, 1]])
    assert np.array_equal(decode_bands(5).pixels, MULTIBAND[..., 4])
    assert decode_bands(4, 3, 2).bands is None
    assert decode_bands(5, 1).bands.shape == (48, 64, 2)


def test_untagged_pages_are_frames_unless_bands_option_is_set():
    data = encode_with_tifffile(BANDS_FIRST)
    assert decode_image(data, None).n_frames == 5
    image = decode_image(data, None, ExtractSettings(band_counts=(5,), bands=(5, 1, 2)))
    assert np.array_equal(image.pixels, MULTIBAND[..., [4, 0, 1]])
    assert image.n_frames == 1


def test_named_channels_are_matched_by_name():
    settings = make_settings(5, band_names=(BAND_NAMES,))
    reversed_data = encode_ome_tiff(BANDS_FIRST[::-1], names=BAND_NAMES[::-1])
    assert np.array_equal(decode_image(reversed_data, None, settings).bands, MULTIBAND)
    with pytest.raises(UnreadableImageError, match="its bands are a, b, c, d, e, but the training images have DAPI"):
        decode_image(encode_ome_tiff(BANDS_FIRST, names="abcde"), None, settings)


@pytest.mark.parametrize(("expected_count", "actual_count"), [(5, 3), (5, 1), (5, 4), (4, 3), (3, 5)])
def test_band_count_mismatch_is_rejected(expected_count, actual_count):
    with pytest.raises(UnreadableImageError, match=f"it has {actual_count} band"):
        decode_image(MULTIBAND[..., :actual_count], None, make_settings(expected_count))


@pytest.mark.parametrize("to_input", [np.asarray, encode_tiff])
def test_fourth_band_is_alpha_only_if_its_values_resemble_alpha(to_input):
    four_bands = MULTIBAND[..., :4]
    assert np.array_equal(decode_image(to_input(four_bands), None).pixels, RGB)
    assert np.array_equal(decode_image(to_input(four_bands), None, make_settings(4)).bands, four_bands)
    rgba = np.dstack([RGB, to_uint8(MULTIBAND[..., 3] > 128)])
    assert np.array_equal(decode_image(to_input(rgba), None).pixels, np.where(rgba[..., 3:], RGB, 255))


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("f4", -9999), ("f4", "nan"), ("f8", -1.7e308), ("i2", -32768), ("u2", 65535), ("u2", 0)]
)
def test_nodata_is_masked_and_excluded_from_contrast_stretch(dtype, nodata):
    complete = (make_smooth_noise(96, 96, 3) * 900 + 50).astype(dtype)
    samples = complete.copy()
    samples[:20, :30] = float(nodata)
    image = decode_image(encode_tiff(samples, extratags=make_nodata_tags(nodata)), None)
    assert np.array_equal(image.valid_mask, (samples == complete).all(axis=2))
    assert np.abs(image.pixels.astype(int) - decode_image(complete, None).pixels)[image.valid_mask].max() <= 2


def test_mask_page_geotiff_alpha_and_masked_array_set_valid_mask():
    import rasterio

    valid_mask = np.ones((48, 64), bool)
    valid_mask[8:40, 16:] = False
    with rasterio.MemoryFile() as file:
        profile = {"width": 64, "height": 48, "count": 3, "dtype": "uint8", "transform": rasterio.Affine.scale(2, -2)}
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), file.open(driver="GTiff", **profile) as dataset:
            dataset.write(RGB.transpose(2, 0, 1))
            dataset.write_mask(valid_mask)
        with_mask_page = file.read()
    with_alpha = encode_tiff(np.dstack([RGB, to_uint8(valid_mask)]), extratags=GEOTIFF_TAGS)
    for image_input in (with_mask_page, with_alpha, np.ma.masked_array(RGB, np.dstack([~valid_mask] * 3))):
        image = decode_image(image_input, None)
        assert np.array_equal(image.valid_mask, valid_mask)
        assert np.array_equal(image.pixels[valid_mask], RGB[valid_mask])
        assert image.n_frames == 1


def test_zero_in_only_one_band_is_not_nodata():
    samples = RGB.copy()
    samples[..., 0] = 0
    assert decode_image(encode_tiff(samples, extratags=make_nodata_tags(0)), None).valid_mask is None


def test_nodata_is_inpainted_smoothly():
    ramp = np.tile(np.arange(64, dtype=np.uint8) * 2 + 100, (48, 1))
    samples = ramp.copy()
    samples[10:30, 10:22] = 0
    pixels = decode_image(encode_tiff(samples, extratags=make_nodata_tags(0)), None).pixels
    assert np.abs(pixels.astype(int) - ramp).max() < 10


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_fitted_range_keeps_brightness_proportional_to_exposure(dtype):
    signal = make_smooth_noise(48, 64, 1)
    intensity_range = fit_range_to_images((signal * 17_000).astype("u2"), (signal * 900).astype("u2"))
    settings = ExtractSettings(intensity_ranges=(intensity_range,))
    images = [decode_image((signal * gain).astype(dtype), None, settings) for gain in (4000, 16_000, 16_800)]
    means = [image.pixels.mean() for image in images]
    np.testing.assert_allclose(np.divide(means, means[1]), [0.25, 1, 1.05], rtol=0.01)


def test_per_image_stretch_is_continuous_in_exposure():
    signal = make_smooth_noise(48, 64, 1) * 4000
    means = [decode_image((signal * 1.05**step).astype("u2"), None).pixels.mean() for step in range(57)]
    assert np.abs(np.diff(np.log(means))).max() < 0.08


def test_intensity_range_is_per_band_except_for_balanced_rgb():
    assert len(set(fit_range_to_images(make_smooth_noise(48, 64, 3) * (2000, 3000, 2500)).white_levels)) == 1
    for gains in ((40, 3000, 2500), (40, 3000, 2500, 0.01, 60_000)):
        intensity_range = fit_range_to_images(make_smooth_noise(48, 64, len(gains)) * gains)
        np.testing.assert_allclose(intensity_range.white_levels, gains, rtol=0.13)


def test_saturated_image_does_not_dominate_intensity_range():
    images = [(make_smooth_noise(24, 24, 1, seed) * 1000).astype("u2") for seed in range(20)]
    assert fit_range_to_images(*images, np.full((24, 24, 1), 65535, "u2")).white_levels[0] < 5000


def test_format_1_preprocessing_is_backward_compatible():
    settings = ExtractSettings(is_format_1=True)
    ramp = np.linspace(0, 1, 64 * 64).reshape(64, 64)
    assert decode_image((ramp * 16_000).astype("u2"), None, settings).pixels.max() == 255
    assert decode_image((ramp * 16_800).astype("u2"), None, settings).pixels.max() == 65
    assert np.array_equal(decode_image(encode_ome_tiff(BANDS_FIRST), None, settings).pixels, BANDS_FIRST[0])
    assert decode_image(np.zeros((160, 4608), np.uint8), 384, settings).pixels.shape == (13, 384)
    image = decode_image(np.array([[0, np.nan, 0.2, 1]]), None, settings)
    assert image.pixels.tolist() == [[0, 51, 51, 255]]
    assert image.valid_mask is None


def test_multiband_image_is_distinguished_from_image_stack():
    correlated_bands = np.stack([make_smooth_noise(48, 64, 1)[..., 0] * gain for gain in (1, 0.8, 0.5)])
    for image in (RGB, make_smooth_noise(48, 64, 13), make_smooth_noise(96, 96, 40), correlated_bands):
        assert not is_image_stack(image, ())
    for stack in (BANDS_FIRST, BANDS_FIRST[:3], np.zeros((100, 28, 28)), np.stack([RGB] * 2)):
        assert is_image_stack(stack, ())
    assert not is_image_stack(BANDS_FIRST, (5,))
    with pytest.raises(UnreadableImageError, match="bands first"):
        decode_image(correlated_bands, None)


@pytest.mark.parametrize("background_color", [(243, 243, 243), (228, 222, 205), (190, 192, 195)])
def test_background_is_masked_only_in_slides(background_color):
    samples = (background_color + np.random.default_rng(0).normal(0, 2, (256, 256, 3))).astype(np.uint8)
    samples[64:192, 96:224] = to_uint8(make_smooth_noise(128, 128, 3)) // 4 + np.array([170, 70, 140], np.uint8)
    description = "Aperio Image Library\r\n256x256|AppMag = 20|MPP = 0.25"
    reader = ImageReader(encode_tiff(samples, tile=(64, 64), description=description, metadata=None))
    valid_mask = reader.read_image(None).valid_mask
    assert valid_mask[64:192, 96:224].mean() > 0.999
    assert valid_mask.mean() < 0.28
    assert reader.metadata.pixel_size == (0.25, 0.25, "micrometre")
    assert decode_image(encode_tiff(samples), None).valid_mask is None


def test_thumbnail_holds_block_means_and_zero_for_nodata():
    pixels = to_uint8(make_smooth_noise(128, 192, 5))
    valid_mask = np.ones((128, 192), bool)
    valid_mask[:32] = False
    thumbnail = make_thumbnail(pixels, valid_mask)
    assert not thumbnail[:16].any()
    assert thumbnail[16:].all()
    np.testing.assert_allclose(thumbnail[16:], pixels.reshape(64, 2, 64, 3, 5).mean(axis=(1, 3))[16:], atol=1)
