"""Bit-exactness of `resize_bicubic` with Pillow, and the aperture correction of `resize_image`."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

from vwlda.images.resampling import resize_bicubic, resize_image


def resize_with_pillow(pixels, width, height):
    bands = [Image.fromarray(pixels[..., band]) for band in range(pixels.shape[2])]
    return np.dstack([band.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2) for band in bands])


@settings(max_examples=200)
@given(st.integers(1, 300), st.integers(1, 300), st.floats(0.02, 1.1), st.sampled_from([1, 2, 3, 4, 5]))
@example(640, 480, 0.6, 3)
@example(1001, 751, 0.2, 1)
def test_resize_matches_pillow_exactly(width, height, scale, n_bands):
    pixels = np.random.default_rng(width).choice(np.uint8([0, 1, 77, 200, 255]), (height, width, n_bands))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    np.testing.assert_array_equal(resize_bicubic(pixels, *size), resize_with_pillow(pixels, *size))


@pytest.mark.parametrize(
    ("shape", "size"),
    [((9000, 100), (64, 5760)), ((160, 4608), (1843, 64)), ((30000, 90), (64, 21333)), ((2000, 3), (1, 384))],
)
def test_resize_matches_pillow_for_elongated_noncontiguous_arrays(shape, size):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape[::-1], 3), np.uint8).swapaxes(0, 1)[::-1]
    np.testing.assert_array_equal(resize_bicubic(pixels, *size), resize_with_pillow(pixels, *size))


def test_only_upsampling_applies_unsharp_mask():
    pixels = np.random.default_rng(0).integers(90, 160, (20, 30, 2), np.uint8)
    detail = pixels - gaussian_filter(pixels.astype(float), (0.7, 0.7, 0), mode="mirror")
    sharpened = np.rint(pixels + 1.5 * (1 - 1 / 4**2) * detail).astype(np.uint8)
    assert np.abs(resize_image(pixels, 121, 81).astype(int) - resize_with_pillow(sharpened, 121, 81)).max() <= 1
    for size in ((15, 10), (31, 21)):
        np.testing.assert_array_equal(resize_image(pixels, *size), resize_with_pillow(pixels, *size))
