"""Matching of bands by name, and the validation of --bands."""

import numpy as np
import pytest

from tests.images.support import encode_tiff, encode_with_pillow, make_smooth_noise, to_uint8
from vwlda.errors import SettingError
from vwlda.images.band_names import match_band_names
from vwlda.images.decode import decode_image
from vwlda.io.loaders.in_memory import infer_settings_from_images
from vwlda.options.extraction import ExtractSettings

NAMES = ("B01", "B02", "B8A", "B10", "near infrared")
SAMPLES = to_uint8(make_smooth_noise(32, 32, 5))


def encode_named_bands(order):
    metadata = {"axes": "CYX", "Channel": {"Name": [NAMES[index] for index in order]}}
    return encode_tiff(SAMPLES.transpose(2, 0, 1)[order], ome=True, metadata=metadata)


@pytest.mark.parametrize(
    ("names", "bands", "expected"),
    [
        (("Near_Infrared", "b10", "b8a", "B2", "B1"), None, [4, 3, 2, 1, 0]),
        (("ST_B10", "SR_B2", "SR_B1", "B8A", "near infrared"), None, [2, 1, 3, 0, 4]),
        (("quality", *NAMES), None, [1, 2, 3, 4, 5]),
        (NAMES[::-1], (4, 1), [1, 4]),
        (("B01", "B10"), (4, 1), [1, 0]),
        (("B01", "B10"), None, None),
        ((), None, None),
    ],
)
def test_names_select_bands_regardless_of_order_spelling_and_extra_bands(names, bands, expected):
    assert match_band_names(names, ExtractSettings(band_counts=(5,), band_names=(NAMES,), bands=bands)) == expected


def test_rgb_model_takes_bands_that_are_named_by_color():
    names = "Blue", "Green", "Red", "NIR"
    assert match_band_names(names, ExtractSettings()) == [2, 1, 0]
    assert match_band_names(names, ExtractSettings(reading_version=2)) is None


def test_training_uses_modal_order_despite_unnamed_files():
    reversed_data, unnamed = encode_named_bands([4, 3, 2, 1, 0]), encode_tiff(SAMPLES)
    images = [reversed_data, unnamed, *[encode_named_bands([0, 1, 2, 3, 4])] * 2]
    settings = infer_settings_from_images(images, ExtractSettings())
    assert settings.band_names == (NAMES,)
    assert np.array_equal(
        decode_image(reversed_data, None, settings).bands, decode_image(unnamed, None, settings).bands
    )


def test_bands_are_matched_by_position_if_training_names_disagree():
    settings = ExtractSettings(band_counts=(2,), band_names=(("june", "july"), ("may", "june")))
    assert match_band_names(("july", "june"), settings) == [1, 0]
    assert match_band_names(("april", "may"), settings) is None


@pytest.mark.parametrize(
    ("image", "band", "band_count"),
    [
        (encode_with_pillow(SAMPLES[..., 0], "JPEG"), 2, 1),
        (encode_tiff(SAMPLES[..., 0].astype("u2") * 9), 3, 1),
        (encode_with_pillow(SAMPLES[..., :3], "PNG"), 4, 3),
        (SAMPLES, 6, 5),
    ],
    ids=["gray jpeg", "gray 16-bit", "rgb", "five bands"],
)
def test_band_beyond_band_count_is_an_error(image, band, band_count):
    with pytest.raises(SettingError, match=f"names band {band}, and no image has more than {band_count}"):
        infer_settings_from_images([image], ExtractSettings(bands=(1, band)))
    assert infer_settings_from_images([image], ExtractSettings(bands=(band_count,))).bands == (band_count,)
