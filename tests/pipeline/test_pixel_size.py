"""Resampling of training images and later input to the pixel size of the model."""

import csv
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import vwlda
from tests.images.support import GEOTIFF_TAGS, encode_tiff, encode_with_pillow, write_tiff
from vwlda.errors import SettingError, VwldaError
from vwlda.io.loaders.dataset_stats import split_into_windows
from vwlda.io.loaders.extractor import FeatureExtractor, ImageRef
from vwlda.io.loaders.in_memory import infer_settings_from_images
from vwlda.options.acquisition import AcquisitionOptions, Length
from vwlda.options.extraction import ExtractSettings

# The classes differ only in the size of their structures, in micrometers, so a change of magnification swaps them.
GRAIN_SIZES = {"coarse": 8, "fine": 4}


def render_texture(grain_size, pixel_size, side, seed=0):
    """Return uint8 (side, side) pixels. The same seed and physical extent give the same scene at any `pixel_size`."""
    n_grains = round(side * pixel_size / grain_size)
    grains = np.random.default_rng(seed).integers(40, 216, (n_grains, n_grains), np.uint8)
    return cv2.resize(grains, (side, side), interpolation=cv2.INTER_CUBIC)


def make_ome_options(pixel_size):
    return {"ome": True, "metadata": {"axes": "YX", "PhysicalSizeX": pixel_size, "PhysicalSizeY": pixel_size}}


def encode_field(pixel_size, side):
    return encode_tiff(np.zeros((side, side), np.uint8), **make_ome_options(pixel_size))


def encode_geotiff(pixel_size, side):
    return encode_tiff(
        np.zeros((side, side), np.uint8), extratags=[(33550, "d", 3, (pixel_size, pixel_size, 0)), *GEOTIFF_TAGS[1:]]
    )


def read_working_shapes(image, settings):
    """Return the shape of the preprocessed pixels of the whole `image`, or of each of its windows."""
    extractor = FeatureExtractor(Path(), settings)
    batch = extractor.read_batch(split_into_windows(extractor, [ImageRef("image", image)]), False)
    return batch.skip_reasons.get("image") or [decoded.pixels.shape for decoded in batch.images]


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """A model of fields at 0.5 um. A quarter of its training images have 0.25 um."""
    root = tmp_path_factory.mktemp("pixel_size")
    for class_name, grain_size in GRAIN_SIZES.items():
        for index, pixel_size in enumerate([0.25] * 2 + [0.5] * 6):
            pixels = render_texture(grain_size, pixel_size, round(48 / pixel_size), seed=index)
            write_tiff(root / "images" / class_name / f"{index}.tif", pixels, **make_ome_options(pixel_size))
    vwlda.extract(root / "images", root / "features", test_fraction=0, jobs=1)
    vwlda.fit(root / "features", root / "model.npz", words=48, parts=2, iterations=3, jobs=1)
    return root / "model.npz"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.5um", (0.5, "micrometre")),
        ("250 nm", (0.25, "micrometre")),
        ("0,3m", (0.3, "metre")),
        ("50cm", (0.5, "metre")),
    ],
)
def test_pixel_size_option_is_parsed_and_stored(text, expected):
    settings = ExtractSettings(pixel_size=text)
    assert settings.pixel_size == expected
    assert ExtractSettings.from_header(settings.to_header()) == settings


@pytest.mark.parametrize(
    "options", [{"pixel_size": value} for value in ("0.5", 0.5, "0um", "-1m", "1dpi")] + [{"plane": 0}]
)
def test_invalid_acquisition_option_is_refused(options):
    with pytest.raises(SettingError, match=r"--(pixel-size|plane) is"):
        AcquisitionOptions(**options)


@pytest.mark.parametrize(
    ("pixel_size", "side", "expected_shapes"),
    [
        (0.5, 256, [(64, 64)]),
        (0.52, 256, [(64, 64)]),  # Within the tolerance.
        (0.25, 512, [(64, 64)]),
        (0.25, 256, [(32, 32)]),
        (0.5, 128, [(32, 32)]),
        (1, 256, [(128, 128)]),
        (2, 192, [(64, 64)] * 9),
    ],
)
def test_field_is_read_at_physical_resolution_of_training_fields(pixel_size, side, expected_shapes):
    settings = infer_settings_from_images([encode_field(0.5, 256)] * 10, ExtractSettings(max_side=64))
    assert read_working_shapes(encode_field(pixel_size, side), settings) == expected_shapes


def test_windows_of_mixed_training_rasters_cover_equal_ground():
    rasters = [encode_geotiff(1, 512), encode_geotiff(2, 256)]
    settings = infer_settings_from_images(rasters, ExtractSettings(window=128, max_side=64))
    assert settings.model_pixel_size.meters == pytest.approx(2, rel=0.01)
    for raster in (*rasters, encode_geotiff(8, 64)):
        assert read_working_shapes(raster, settings) == [(64, 64)] * 4


def test_raster_among_training_chips_is_split_at_chip_size():
    raster = encode_geotiff(2, 200)
    settings = infer_settings_from_images([*[encode_geotiff(1, 40)] * 10, raster], ExtractSettings(max_side=64))
    assert read_working_shapes(raster, settings) == [(40, 40)] * 100


@pytest.mark.parametrize("encode", [encode_field, encode_geotiff])
def test_model_of_tiny_chips_splits_smaller_images(encode):
    settings = infer_settings_from_images([encode(1, 16)] * 10, ExtractSettings())
    assert read_working_shapes(encode(1, 128), settings) == [(128, 128)]
    assert read_working_shapes(encode(1, 160), settings) == [(16, 16)] * 100


@pytest.mark.parametrize(("pixel_size", "relation"), [(2.5, "5.0 times coarser"), (0.04, "12.5 times finer")])
@pytest.mark.parametrize("window", [None, 0, 32])
def test_pixel_size_beyond_limits_is_refused_with_both_sizes(pixel_size, relation, window):
    settings = infer_settings_from_images([encode_field(0.5, 48)], ExtractSettings(window=window))
    image = encode_field(pixel_size, 32)
    assert f"{pixel_size}um is {relation} than the model's 0.5um" in read_working_shapes(image, settings)
    assert read_working_shapes(image, settings.apply_input_options(AcquisitionOptions(resample=False))) == [(32, 32)]


def test_model_has_no_pixel_size_without_consistent_training_sizes(caplog):
    pixels = np.zeros((32, 32, 3), np.uint8)
    photos = [encode_with_pillow(pixels, name, dpi=(300, 300)) for name in ("JPEG", "PNG", "TIFF")]
    for images in (photos, [*photos, encode_field(0.5, 32)], [encode_field(0.01, 32), encode_field(4, 32)]):
        assert infer_settings_from_images(images, ExtractSettings()).model_pixel_size is None
    assert "from 0.01um to 4um" in caplog.text


def test_option_supplies_only_missing_pixel_sizes():
    pixels = np.zeros((40, 40), np.uint8)
    settings = infer_settings_from_images([pixels] * 10, ExtractSettings(pixel_size="1um"))
    assert settings.model_pixel_size == Length(1, "micrometre")
    settings = settings.apply_input_options(AcquisitionOptions(pixel_size="2um"))
    for image in (pixels, encode_with_pillow(pixels, "JPEG", dpi=(72, 72))):
        assert read_working_shapes(image, settings) == [(80, 80)]
    assert read_working_shapes(encode_field(0.5, 40), settings) == [(20, 20)]


@pytest.mark.parametrize(("class_name", "pixel_size"), [("fine", 0.25), ("coarse", 1), ("coarse", 2)])
def test_loaded_model_classifies_other_magnifications(model_path, class_name, pixel_size):
    pixels = render_texture(GRAIN_SIZES[class_name], pixel_size, 96, seed=99)
    assert vwlda.load(model_path).predict(encode_tiff(pixels, **make_ome_options(pixel_size))) == [class_name]
    assert vwlda.load(model_path, pixel_size=f"{pixel_size}um").predict(pixels) == [class_name]


def test_class_map_of_coarser_raster_is_on_its_grid(model_path, tmp_path):
    pixels = np.hstack([render_texture(grain_size, 1, 144, 99) for grain_size in GRAIN_SIZES.values()])
    write_tiff(tmp_path / "scene.tif", pixels, **make_ome_options(1))
    vwlda.classify(model_path, tmp_path / "scene.tif", maps=tmp_path / "maps", jobs=1)
    classes = np.asarray(Image.open(tmp_path / "maps/scene.tif.classes.png"))
    assert classes.shape == pixels.shape
    assert (classes == (np.arange(288) >= 144)).mean() > 0.9


def test_option_gives_areas_and_survives_features_and_word_tables(model_path, tmp_path):
    (tmp_path / "images").mkdir()
    Image.fromarray(render_texture(4, 0.25, 160)).save(tmp_path / "images/field.png")
    vwlda.extract(tmp_path / "images", tmp_path / "features", pixel_size="0.25um")
    vwlda.infer(model_path, tmp_path / "features", tokens=tmp_path / "words.parquet")
    tables = []
    for name, options in {"images": {"pixel_size": "0.25um"}, "features": {}, "words.parquet": {}}.items():
        vwlda.infer(model_path, tmp_path / name, areas=tmp_path / f"{name}.csv", jobs=1, **options)
        tables.append(read_rows(tmp_path / f"{name}.csv")[0] | {"split": None})
    assert float(tables[0]["area_um2"]) == 40**2
    assert tables[0] == tables[1] == tables[2]
    with pytest.raises(SettingError, match="another --pixel-size"):
        vwlda.infer(model_path, tmp_path / "words.parquet", tmp_path / "parts.csv", pixel_size="1um")


def test_part_map_of_windowed_input_is_on_its_grid(model_path, tmp_path):
    write_tiff(tmp_path / "scene.tif", render_texture(8, 2, 200), **make_ome_options(2))
    vwlda.infer(model_path, tmp_path / "scene.tif", maps=tmp_path / "maps", areas=tmp_path / "areas.csv", jobs=1)
    assert tifffile.imread(tmp_path / "maps/scene.tif.parts.tif").shape == (200, 200)
    assert float(read_rows(tmp_path / "areas.csv")[0]["area_um2"]) == 400**2


def test_command_refuses_pixel_size_beyond_limit(model_path, tmp_path):
    (tmp_path / "scene.tif").write_bytes(encode_geotiff(30, 64))
    with pytest.raises(VwldaError, match=r"scene.tif: its pixel size of 30(\.\d+)?m is .* the model's 0.5um"):
        vwlda.classify(model_path, tmp_path / "scene.tif")
