"""Sparse foregrounds, full-depth texture, and the refusal of values outside a model's intensity range."""

from dataclasses import replace

import numpy as np
import pytest

from tests.images.support import encode_tiff, make_nodata_tags, make_smooth_noise
from vwlda.features import extract_features
from vwlda.features.brightness import compute_brightness_grid
from vwlda.images.decode import ImageReader, decode_image
from vwlda.images.raster import UnreadableImageError, Window
from vwlda.io.loaders.extractor import compute_pixel_hash
from vwlda.io.loaders.in_memory import infer_settings_from_images
from vwlda.options.acquisition import AcquisitionOptions
from vwlda.options.bands import IntensityRange
from vwlda.options.extraction import ExtractSettings

SIGNAL = make_smooth_noise(96, 96, 1)[..., 0]
FULL_DEPTH_SETTINGS = ExtractSettings(
    intensity_ranges=(IntensityRange("integers", (0,) * 3, (60_000,) * 3),), has_full_depth_texture=True
)


def make_spot_image(peak, seed=0, side=256, spot_sigma=1.2, background=300):
    """Return uint16 Poisson samples of one Gaussian spot, which covers under 0.1% of the pixels."""
    rows, columns = np.mgrid[:side, :side]
    spot = np.exp(-((rows - 101) ** 2 + (columns - 77) ** 2) / (2 * spot_sigma**2))
    return np.random.default_rng(seed).poisson(background + peak * spot).astype("u2")


def fit_white_levels(images):
    return infer_settings_from_images(images, ExtractSettings()).intensity_ranges[0].white_levels


def make_inference_settings(sample_type, black, white, n_bands=3):
    intensity_range = IntensityRange(sample_type, (black,) * n_bands, (white,) * n_bands)
    settings = ExtractSettings(band_counts=(n_bands,), intensity_ranges=(intensity_range,))
    return settings.apply_input_options(AcquisitionOptions())


@pytest.mark.parametrize("side", [256, 1100])  # The larger image is subsampled, which skips the spot.
@pytest.mark.parametrize("illumination_slope", [0, 1])
def test_range_includes_sparse_peak_but_not_hot_pixels(side, illumination_slope):
    image = make_spot_image(6000, side=side, background=300 + illumination_slope * np.arange(side))
    peak = image.max()
    image[10, 10] = image[200, 31] = 65535
    assert peak <= fit_white_levels([image])[0] <= 1.15 * peak
    stretched = decode_image(image, None).pixels
    assert stretched[101, 77] == 255
    assert 100 < stretched[101, 78] < 220


def test_range_includes_foreground_of_few_images_among_empty_ones():
    images = [make_spot_image(9000 * (seed == 0), seed) for seed in range(15)]
    assert 9000 < fit_white_levels(images)[0] < 11_000


def test_channel_ranges_include_sparse_peaks():
    channels = np.dstack([make_spot_image(peak, seed) for seed, peak in enumerate((1500, 12_000, 0, 4000, 800))])
    np.testing.assert_allclose(fit_white_levels([channels]), [1800, 12_300, 360, 4300, 1100], rtol=0.15)


def test_small_highlight_does_not_widen_range_of_textured_image():
    image = (make_smooth_noise(256, 256, 1)[..., 0] * 3000).astype("u2")
    image[50:53, 50:53] = 12_000
    assert fit_white_levels([image])[0] < 3500


def test_stretch_of_format_2_ignores_sparse_peak():
    assert decode_image(make_spot_image(6000), None, ExtractSettings(reading_version=2)).pixels[101, 78] == 255


@pytest.mark.parametrize("n_bands", [1, 3, 5])
@pytest.mark.parametrize(("gain", "offset"), [(100, 300), (3000, 300), (4000, 61_000)])
def test_dim_or_overexposed_image_keeps_texture_and_brightness(n_bands, gain, offset):
    intensity_range = IntensityRange("integers", (0,) * max(n_bands, 3), (60_000,) * max(n_bands, 3))
    settings = replace(FULL_DEPTH_SETTINGS, band_counts=(max(n_bands, 3),), intensity_ranges=(intensity_range,))
    samples = np.dstack([(SIGNAL * gain + offset).astype("u2")] * n_bands)
    image = decode_image(samples, None, settings)
    low, high = np.quantile(SIGNAL, [0.001, 0.999])
    assert np.abs(image.texture - ((SIGNAL - low) / (high - low)).clip(0, 1) * 255).max() < 5
    assert image.all_bands.mean() == pytest.approx(min(samples.mean() / 60_000, 1) * 255, abs=0.6)


def test_dim_image_gets_descriptors_of_bright_one_except_for_brightness():
    images = [decode_image((SIGNAL * gain).astype("u2"), None, FULL_DEPTH_SETTINGS) for gain in (400, 60_000)]
    assert images[1].texture is None
    dim, bright = extract_features(images, FULL_DEPTH_SETTINGS)
    for name in ("dense-sift-16", "texture-16"):
        assert dim[name].vectors.shape == bright[name].vectors.shape
        assert np.corrcoef(dim[name].vectors.ravel(), bright[name].vectors.ravel())[0, 1] > 0.95
    assert dim["brightness-24"].vectors[:, 0].max() < 25 < 120 < bright["brightness-24"].vectors[:, 0].min()


def test_texture_contrast_is_continuous_in_exposure():
    images = [decode_image((SIGNAL * 3000 * 1.05**step).astype("u2"), None, FULL_DEPTH_SETTINGS) for step in range(55)]
    contrasts = [(image.pixels if image.texture is None else image.texture).std() for image in images]
    assert np.abs(np.diff(np.log(contrasts))).max() < 0.08


def test_noise_of_empty_image_is_not_stretched_to_full_contrast():
    assert decode_image(make_spot_image(0), None, FULL_DEPTH_SETTINGS).texture.std() == pytest.approx(4, rel=0.1)


def test_nodata_does_not_affect_texture():
    samples = (SIGNAL * 400).astype("u2")
    expected = decode_image(samples[20:], None, FULL_DEPTH_SETTINGS).texture
    samples[:20] = 65535
    image = decode_image(encode_tiff(samples, extratags=make_nodata_tags(65535)), None, FULL_DEPTH_SETTINGS)
    assert np.array_equal(image.texture[20:], expected)


def test_dim_images_with_equal_pixels_have_different_hashes():
    first, second = (
        decode_image((signal * 100).astype("u2"), None, FULL_DEPTH_SETTINGS) for signal in (SIGNAL, SIGNAL.T)
    )
    assert np.array_equal(first.pixels, second.pixels)
    assert compute_pixel_hash(first) != compute_pixel_hash(second)


def test_windows_are_converted_like_training_images():
    dim_chip = (SIGNAL * 400).astype("u2")
    mosaic, windows = np.hstack([dim_chip, dim_chip * 140]), [Window(0, 0, 96, 96)]
    (window,) = ImageReader(mosaic, FULL_DEPTH_SETTINGS).read_windows(windows)
    assert np.array_equal(window.texture, decode_image(dim_chip, None, FULL_DEPTH_SETTINGS).texture)
    # With a model that was trained on windows, all windows of an image share one conversion.
    (window,) = ImageReader(mosaic, replace(FULL_DEPTH_SETTINGS, window=96)).read_windows(windows)
    assert window.texture is None


@pytest.mark.parametrize(("gain", "expected"), [(1, None), (257, None), (200, True)])
def test_full_depth_texture_is_enabled_only_above_8_bits(gain, expected):
    images = [(SIGNAL * 255).astype("u2") * gain]
    assert infer_settings_from_images(images, ExtractSettings()).has_full_depth_texture is expected


def test_brightness_descriptor_matches_reference():
    pixels = (SIGNAL[:50, :70] * 255).astype(np.uint8)
    vectors = compute_brightness_grid(pixels, 24).vectors
    assert vectors.shape == (3, 4, 8)
    for row, column in np.ndindex(3, 4):
        cells = [pixels[12 * (row + dy) :, 12 * (column + dx) :][:12, :12] for dy in (0, 1) for dx in (0, 1)]
        expected = [round(16 * value**0.5) for cell in cells for value in (cell.mean(), cell.std())]
        assert vectors[row, column].tolist() == expected


@pytest.mark.parametrize(
    ("model_range", "dtype", "low", "high"),
    [
        (("integers", 0, 4000), "i4", 100_000, 300_000),
        (("integers", 7000, 20_000), "u2", 100, 3000),
        (("integers", 7000, 20_000), "u1", 10, 200),
        (("floats", 0, 0.5), "u1", 10, 200),
        (("floats", 0, 0.5), "f4", 1000, 3000),
        (("floats", 0, 0.5), "u2", 1000, 3000),
        (("integers", 0, 4000), "f4", 0.125, 0.375),
    ],
)
def test_values_outside_range_are_refused_with_both_ranges(model_range, dtype, low, high):
    samples = ((SIGNAL * 1.5 - 0.25).clip(0, 1) * (high - low) + low).astype(dtype)
    expected = f"from {low} to {high}, but the model's intensity range is {model_range[1]} to {model_range[2]}"
    with pytest.raises(UnreadableImageError, match=expected):
        decode_image(samples, None, make_inference_settings(*model_range))


def test_one_band_in_other_units_is_refused():
    samples = make_smooth_noise(32, 32, 5) * (1, 1, 1, 100, 1)
    with pytest.raises(UnreadableImageError, match="its band 4 range from"):
        decode_image(samples, None, make_inference_settings("floats", 0, 1, n_bands=5))


def test_partly_clipped_or_nominally_converted_input_is_accepted():
    partly_clipped = (SIGNAL * 3000 + 20_000 * (SIGNAL > 0.6)).astype("u2")
    assert decode_image(partly_clipped, None, make_inference_settings("integers", 0, 4000)).pixels.max() == 255
    drifted_background = make_spot_image(3000, background=950)
    assert decode_image(drifted_background, None, make_inference_settings("integers", 1000, 4000)).pixels.max() > 200
    pixels = decode_image(SIGNAL, None, make_inference_settings("integers", 0, 65535)).pixels
    assert np.array_equal(pixels, np.rint(SIGNAL * 255))


def test_8bit_input_is_accepted_by_mixed_nominal_and_format_2_models():
    image = (SIGNAL * 255).astype("u1")
    mixed_settings = infer_settings_from_images([(SIGNAL * 5000 + 7000).astype("u2"), image], ExtractSettings())
    for settings in (
        ExtractSettings.from_header(mixed_settings.to_header()).apply_input_options(AcquisitionOptions()),
        make_inference_settings("floats", 0, 1),
        replace(make_inference_settings("integers", 7000, 20_000), reading_version=2),
    ):
        assert np.array_equal(decode_image(image, None, settings).pixels, image)


def test_model_accepts_outlier_among_its_training_images():
    images = [(SIGNAL * gain).astype("i4") for gain in [500] * 19 + [40_000]]
    settings = ExtractSettings.from_header(infer_settings_from_images(images, ExtractSettings()).to_header())
    settings = settings.apply_input_options(AcquisitionOptions())
    assert settings.intensity_ranges[0].white_levels[0] < 2500
    assert np.corrcoef(decode_image(images[-1], None, settings).texture.ravel(), SIGNAL.ravel())[0, 1] > 0.999
    with pytest.raises(UnreadableImageError, match="the model's intensity range"):
        decode_image(images[-1] * 10, None, settings)
