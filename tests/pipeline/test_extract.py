"""High-bit-depth, multiband and large images, from their files to words and classes."""

import io
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import vwlda
from tests.images.support import GEOTIFF_TAGS, make_nodata_tags, make_smooth_noise, to_uint8, write_tiff
from tests.support import SMALL_MODEL_OPTIONS, find_differing_files, import_or_skip, read_csv, run_cli
from vwlda import SettingError, VwldaError
from vwlda.io.formats.feature_store import FeatureStore

# The size thresholds for reading in windows are multiples of --max-side, so a small value keeps the images small.
MAX_SIDE = 64


def write_two_classes(directory, make_image, images_per_class=8, **tiff_options):
    """Write `make_image(index)` to class "a" for even indices and "b" for odd ones. The first six are test images."""
    for index in range(2 * images_per_class):
        split = "test" if index < 6 else "train"
        write_tiff(directory / split / "ab"[index % 2] / f"{index}.tif", make_image(index), **tiff_options)
    return directory


def fit_and_score(image_root, model_path):
    """Fit a model to the training split, and return its accuracy on the test split."""
    vwlda.fit(image_root, model_path, **SMALL_MODEL_OPTIONS)
    metrics = vwlda.classify(model_path, image_root / "test")["metrics"]
    assert metrics["n_images"] == 6
    return metrics["accuracy"]


def make_uint16_image(index):
    return (make_smooth_noise(96, 96, 1, index)[..., 0] * (900, 3000)[index % 2] + 100).astype("u2")


def make_texture(seed, height=300, width=400):
    """Return an RGB texture, which is fine for even seeds and coarse for odd ones."""
    return to_uint8(make_smooth_noise(height, width, 3, seed, cell_size=(3, 12)[seed % 2]))


def test_high_bit_depth_images_share_the_training_intensity_range(tmp_path):
    image_root, model_path = write_two_classes(tmp_path / "images", make_uint16_image), tmp_path / "model.npz"
    assert fit_and_score(image_root, model_path) == 1
    model = vwlda.load(model_path)
    assert [model.predict(make_uint16_image(index))[0] for index in (100, 101)] == ["a", "b"]

    # Separately extracted features have their own intensity range, which that of the codebook overrides.
    vwlda.extract(image_root / "test" / "a", tmp_path / "features")
    vwlda.infer(model_path, tmp_path / "features", tmp_path / "features.csv")
    vwlda.infer(model_path, image_root / "test" / "a", tmp_path / "images.csv")
    from_features, from_images = read_csv(tmp_path / "features.csv"), read_csv(tmp_path / "images.csv")
    assert [row["part_0"] for row in from_features] == [row["part_0"] for row in from_images]


def test_intensity_range_comes_from_training_images_unless_stretch_is_set(tmp_path):
    image_root = write_two_classes(tmp_path / "images", make_uint16_image)
    scales = vwlda.extract(image_root, tmp_path / "features")["extraction"]["scales"]
    write_tiff(image_root / "test" / "b" / "bright.tif", make_uint16_image(1) * 20)
    summary = vwlda.extract(image_root, tmp_path / "features")
    assert (summary["extraction"]["scales"], summary["n_reused"]) == (scales, 16)
    assert "scales" not in vwlda.extract(image_root, tmp_path / "features", stretch=True)["extraction"]


@pytest.mark.parametrize("class_difference", ["mean", "texture"])
def test_low_amplitude_last_band_contributes_words(class_difference, tmp_path):
    def make_image(index):
        bands = make_smooth_noise(96, 96, 6, index) * (9000, 9000, 9000, 9000, 9000, 40)
        if index % 2 and class_difference == "mean":
            bands[..., 5] += 30
        elif index % 2:
            bands[..., 5] = make_smooth_noise(96, 96, 1, index, 2)[..., 0] * 40
        return bands.astype("u2")

    image_root = write_two_classes(tmp_path / "images", make_image)
    assert fit_and_score(image_root, tmp_path / "model.npz") == 1
    model = vwlda.load(tmp_path / "model.npz")
    assert model.predict([make_image(100), make_image(101).transpose(2, 0, 1)]).tolist() == ["a", "b"]
    with pytest.raises(VwldaError, match=r"it has 3 bands.*images of 6 bands"):
        model.predict(make_image(0)[..., :3])
    with pytest.raises(SettingError, match="names band 7, and no image has more than 6"):
        vwlda.extract(image_root, tmp_path / "features", bands="7,1")


def test_nodata_pixels_give_no_words_for_any_nodata_value(tmp_path):
    def compute_word_table(nodata):
        def make_image(index):
            image = make_smooth_noise(96, 96, 3, index).astype("f4")
            image[:, :40] = nodata
            return image

        directory = tmp_path / str(nodata)
        write_two_classes(directory / "images", make_image, 4, extratags=make_nodata_tags(nodata))
        vwlda.extract(directory / "images", directory / "features")
        vwlda.learn_codebook(directory / "features", directory / "codebook.npz", words=30)
        vwlda.words(directory / "features", directory / "codebook.npz", directory / "words.parquet")
        return pq.read_table(directory / "words.parquet").to_pydict()

    table = compute_word_table(-9999)
    assert min(map(min, table["x"])) > 40
    assert table["word"] == compute_word_table(np.nan)["word"]


def test_loaded_model_accepts_bytes_and_binary_files(scenes, finished_run):
    model, path = vwlda.load(finished_run / "model.npz"), next((scenes / "coast").iterdir())
    expected, png_buffer = model.predict_proba(path), io.BytesIO()
    Image.open(path).save(png_buffer, "PNG")
    with path.open("rb") as file:
        for image_input in (path.read_bytes(), bytearray(path.read_bytes()), file, png_buffer, [png_buffer]):
            np.testing.assert_array_equal(model.predict_proba(image_input), expected)
    with path.open(encoding="latin-1") as text_file, pytest.raises(VwldaError, match="opened as text"):
        model.predict(text_file)


@pytest.mark.parametrize(
    ("n_geotiffs", "n_photos", "side", "expected_count"),
    [(1, 0, 100, 1), (3, 0, 64, 0), (12, 0, 128, 0), (0, 3, 300, 3), (0, 3, 200, 0), (0, 12, 300, 0), (1, 12, 300, 1)],
)
def test_windowing_depends_on_size_count_and_georeferencing(n_geotiffs, n_photos, side, expected_count, tmp_path):
    for index in range(n_geotiffs + n_photos):
        tags = GEOTIFF_TAGS if index < n_geotiffs else []
        write_tiff(tmp_path / "images" / f"{index}.tif", make_texture(index, side, side), extratags=tags)
    paths = tmp_path / "images", tmp_path / "features"
    assert vwlda.extract(*paths, max_side=MAX_SIDE)["n_in_windows"] == expected_count
    assert not vwlda.extract(*paths, max_side=MAX_SIDE, window=0)["n_windows"]


@pytest.fixture(scope="module")
def raster_root(tmp_path_factory):
    """Ten large rasters in two classes. The first window of each is nodata."""
    directory = tmp_path_factory.mktemp("rasters") / "images"
    for index in range(10):
        pixels = make_texture(index, 256, 400) | 1
        pixels[:128, :128] = 0
        path = directory / "ab"[index % 2] / f"{index}.tif"
        write_tiff(path, pixels, tile=(64, 64), compression="zlib", extratags=GEOTIFF_TAGS + make_nodata_tags(0))
    return directory


@pytest.fixture(scope="module")
def raster_run(raster_root):
    """The output directory of `run` for `raster_root`."""
    vwlda.run(raster_root, raster_root.with_name("run"), **SMALL_MODEL_OPTIONS, max_side=MAX_SIDE, jobs=1)
    return raster_root.with_name("run")


def test_word_table_has_a_row_per_window_and_results_a_row_per_image(raster_root, raster_run):
    rows = pq.read_table(raster_run / "words.parquet").to_pylist()
    windows = [(row["left"], row["top"], row["width"]) for row in rows if row["image"] == "a/0.tif"]
    assert windows[:4] == [(128, 0, 128), (256, 0, 72), (328, 0, 72), (0, 128, 128)]
    assert len(rows) == 70
    assert sorted(split for _, split in {(row["image"], row["split"]) for row in rows}) == ["test"] * 2 + ["train"] * 8
    assert [row["predicted"] for row in read_csv(raster_run / "predictions.csv")] == ["a"] * 5 + ["b"] * 5
    assert len(read_csv(raster_run / "parts.csv")) == 10
    model = vwlda.load(raster_run / "model.npz")
    assert model.predict([raster_root / "b" / "1.tif"] * 2 + [make_texture(20)]).tolist() == ["b", "b", "a"]


def test_window_has_the_same_words_as_its_crop(raster_run, tmp_path):
    write_tiff(tmp_path / "crop.tif", (make_texture(0, 256, 400) | 1)[128:, :128])
    window_row = pq.read_table(raster_run / "words.parquet").to_pylist()[3]
    vwlda.extract(tmp_path / "crop.tif", tmp_path / "features", max_side=MAX_SIDE)
    vwlda.words(tmp_path / "features", raster_run / "codebook.npz", tmp_path / "words.parquet")
    (crop_row,) = pq.read_table(tmp_path / "words.parquet").to_pylist()
    assert all(crop_row[column] == window_row[column] for column in ("content", "word", "x", "y", "moments"))


def test_windowed_extraction_resumes_and_is_reproducible(raster_root, raster_run, tmp_path):
    features = tmp_path / "features"
    vwlda.extract(raster_root, features, max_side=MAX_SIDE, jobs=3)
    deleted_shard, *other_shards = sorted(features.glob("shard-*"))
    deleted_shard.unlink()
    mtimes = [shard.stat().st_mtime_ns for shard in other_shards]
    stdout = run_cli("extract", raster_root, "-o", features, "--max-side", MAX_SIDE).stdout
    assert "Read 10 large images as 70 windows of 128 pixels" in stdout
    assert [shard.stat().st_mtime_ns for shard in other_shards] == mtimes
    vwlda.extract(raster_root, tmp_path / "unstored", max_side=MAX_SIDE, store_descriptors=False)
    for directory in (features, tmp_path / "unstored"):
        vwlda.words(directory, raster_run / "codebook.npz", tmp_path / "words.parquet", jobs=3)
        assert not find_differing_files(raster_run, tmp_path, ["words.parquet"])


def test_windowed_extraction_on_a_cluster_matches_the_local_result(raster_root, raster_run, tmp_path):
    import_or_skip("distributed")
    from tests.core.test_cluster import start_dask_cluster

    with start_dask_cluster(tmp_path, None) as (address, _):
        vwlda.extract(raster_root, tmp_path / "features", max_side=MAX_SIDE, scheduler=address)
        vwlda.words(tmp_path / "features", raster_run / "codebook.npz", tmp_path / "words.parquet", scheduler=address)
    assert not find_differing_files(raster_run, tmp_path, ["words.parquet"])


def test_one_corrupt_tile_skips_the_whole_image(raster_root, tmp_path):
    image_root = shutil.copytree(raster_root / "a", tmp_path / "images")
    data = (image_root / "8.tif").read_bytes()
    (image_root / "8.tif").write_bytes(data[:-500] + bytes(500))
    assert list(vwlda.extract(image_root, tmp_path / "features", window=128, max_side=MAX_SIDE)["skipped"]) == ["8.tif"]
    assert len(FeatureStore.from_directory(tmp_path / "features").records) == 4 * 7


def test_large_raster_is_read_in_windows_of_the_training_image_size(tmp_path):
    chip_root = write_two_classes(tmp_path / "chips", lambda index: make_texture(index, 50, 50))
    vwlda.extract(chip_root, tmp_path / "features", max_side=MAX_SIDE)
    vwlda.fit(tmp_path / "features", tmp_path / "model.npz", **SMALL_MODEL_OPTIONS)
    pixels = np.hstack([make_texture(20, 200, 150), make_texture(21, 200, 50)])
    raster = write_tiff(tmp_path / "raster.tif", pixels, extratags=GEOTIFF_TAGS)
    np.testing.assert_allclose(vwlda.load(tmp_path / "model.npz").predict_proba(raster), [[0.75, 0.25]], atol=0.15)


def test_directory_can_mix_band_counts(tmp_path):
    for index, n_bands in enumerate((1, 3, 3, 5, 5, 2)):
        write_tiff(tmp_path / "images" / f"{index}.tif", to_uint8(make_smooth_noise(96, 96, n_bands, index)).squeeze())
    summary = vwlda.run(tmp_path / "images", tmp_path / "run", **SMALL_MODEL_OPTIONS)
    assert {"colour-24", "spectrum-2-bands", "spectrum-5-bands"} <= summary["codebook"]["channels"].keys()
    assert len(read_csv(tmp_path / "run" / "parts.csv")) == 6
