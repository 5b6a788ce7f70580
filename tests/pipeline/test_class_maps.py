"""`classify --maps`, with models that are fitted to single-class chips."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import vwlda
from tests.images.support import GEOTIFF_TAGS, make_nodata_tags, make_smooth_noise, write_tiff
from tests.support import read_csv
from vwlda import VwldaError
from vwlda.cli.summaries.inference import format_classify_summary
from vwlda.io.formats.map_directory import MapOutputDirectory, open_map_output_directory
from vwlda.options.inference import ClassifyOptions
from vwlda.segmentation.tiled import sliding_window

CHIP_SIZE = 96
CLASSES = ["=field", "forest", "lake"]
UNKNOWN = 3
CHECKER_SIZES = 1, 2, 5
Y, X = np.indices((400, 830))
TRUE_LABELS = ((X + 0.4 * Y) // 330 % 3).astype(int)


def render_terrain(labels, seed):
    """Return an RGB image in which each class of `labels` has its own color and texture. No model learns UNKNOWN."""
    colors = np.array([[140, 130, 70], [40, 120, 40], [30, 50, 150], [100, 90, 90]])
    textures = np.dstack([make_smooth_noise(*labels.shape, 1, seed, cell_size) for cell_size in (5, 2, 12)])
    textures = np.dstack([textures, np.indices(labels.shape)[0] // 3 % 2])
    return (colors[labels] + 80 * np.take_along_axis(textures, labels[..., None], 2)).astype(np.uint8)


def write_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=0)
    return path


def read_png(path):
    return np.asarray(Image.open(path))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """The model of a `run` on 30 chips. The word table is in the same directory."""
    directory = tmp_path_factory.mktemp("chips")
    for index in range(30):
        chip = render_terrain(np.full((CHIP_SIZE, CHIP_SIZE), index % 3), index)
        write_png(directory / f"chips/{CLASSES[index % 3]}/{index}.png", chip)
    vwlda.run(directory / "chips", directory / "run", words=80, parts=6)
    return directory / "run/model.npz"


@pytest.fixture(scope="module")
def metric_model_path(model_path, tmp_path_factory):
    """A model of the same chips, with a pixel size of 1 m."""
    directory = tmp_path_factory.mktemp("metric")
    vwlda.extract(model_path.parents[1] / "chips", directory / "features", pixel_size="1m")
    vwlda.learn_codebook(directory / "features", directory / "codebook.npz", words=80)
    vwlda.fit(directory / "features", directory / "model.npz", codebook=directory / "codebook.npz", model="bag")
    return directory / "model.npz"


def test_geotiff_map_classifies_valid_pixels_and_keeps_georeferencing(model_path, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    is_nodata = X + Y < 250
    pixels = np.where(is_nodata[..., None], 0, render_terrain(TRUE_LABELS, 99))
    path = write_tiff(tmp_path / "raster.tif", pixels, tile=(64, 64), extratags=GEOTIFF_TAGS + make_nodata_tags(0))
    for jobs in (1, 2):
        summary = vwlda.classify(model_path, path, maps=tmp_path / str(jobs), jobs=jobs)
        shares = {"unknown_share": 0, "unknown_shares": {"raster.tif": 0}}
        assert summary["maps"] == {"n_maps": 1, "chip": CHIP_SIZE, "not_drawn": {}, **shares}
    for name in ("raster.tif.classes.tif", "raster.tif.classes-overlay.jpg"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()
    with rasterio.open(path) as raster, rasterio.open(tmp_path / "1/raster.tif.classes.tif") as class_map:
        assert (class_map.crs, class_map.transform) == (raster.crs, raster.transform)
        assert np.array_equal(class_map.read(1) == class_map.nodata, is_nodata)
        assert (class_map.read(1) == TRUE_LABELS)[~is_nodata].mean() > 0.97
        assert class_map.tags()["class_1"] == "forest"
        lake_color = "#" + bytes(class_map.colormap(1)[2][:3]).hex()
    legend = read_csv(tmp_path / "1/classes.csv")
    assert [row["class"] for row in legend] == ["'=field", "forest", "lake", "unknown"]
    assert legend[2] == {"number": "2", "class": "lake", "colour": lake_color}


@pytest.mark.parametrize(("factor", "width"), [(0.5, 800), (2, 200), (2, 130)])
def test_image_with_another_pixel_size_is_mapped_on_the_input_grid(metric_model_path, tmp_path, factor, width):
    """The last image is under 1.5 chips long in input pixels, but not in those of the model."""
    labels = 2 * TRUE_LABELS[:100, 180 : 180 + round(width * factor)]  # Downscaling would erase the texture of 1.
    size = width, round(len(labels) / factor)
    Image.fromarray(render_terrain(labels, 99)).resize(size).save(tmp_path / "a.png")
    vwlda.classify(metric_model_path, tmp_path / "a.png", maps=tmp_path / "maps", pixel_size=f"{factor}m")
    expected = np.asarray(Image.fromarray(labels.astype(np.uint8)).resize(size, Image.Resampling.NEAREST))
    assert (read_png(tmp_path / "maps/a.png.classes.png") == expected).mean() > 0.93


def test_loaded_model_uses_its_pixel_size_options(metric_model_path):
    chip = render_terrain(np.full((CHIP_SIZE, CHIP_SIZE), 1), 99)
    with pytest.raises(VwldaError, match="50m"):
        vwlda.load(metric_model_path, pixel_size="50m").predict(chip)
    assert vwlda.load(metric_model_path, pixel_size="50m", resample=False).predict(chip).tolist() == ["forest"]


def test_features_are_extracted_once_per_pixel(model_path, tmp_path, monkeypatch):
    pixel_counts, extract_features = [], sliding_window.extract_features

    def record_extraction(images, *args):
        pixel_counts.extend(image.width * image.height for image in images)
        return extract_features(images, *args)

    monkeypatch.setattr(sliding_window, "extract_features", record_extraction)
    vwlda.classify(model_path, write_png(tmp_path / "a.png", render_terrain(TRUE_LABELS, 99)), maps=tmp_path / "maps")
    assert sum(pixel_counts) == TRUE_LABELS.size


def test_wide_image_is_classified_in_adjacent_strips(model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(sliding_window, "compute_image_batch_size", lambda settings: 1)
    labels = np.tile(TRUE_LABELS[:70], 2)
    vwlda.classify(model_path, write_png(tmp_path / "a.png", render_terrain(labels, 99)), maps=tmp_path / "maps")
    assert (read_png(tmp_path / "maps/a.png.classes.png") == labels).mean() > 0.95


@pytest.mark.parametrize("model_name", ["lda", "bag", "author-topic", "constellation", "scene"])
def test_every_model_maps_a_directory_of_images(model_path, tmp_path, model_name):
    vwlda.fit(model_path.with_name("words.parquet"), tmp_path / "model.npz", model=model_name)
    labels = TRUE_LABELS[:200, 100:500]
    write_png(tmp_path / "images/large.png", render_terrain(labels, 99))
    write_png(tmp_path / "images/chip.png", render_terrain(np.full((90, 110), 2), 98))
    write_png(tmp_path / "images/blank.png", np.zeros((50, 50), np.uint8))
    assert vwlda.classify(tmp_path / "model.npz", tmp_path / "images", maps=tmp_path / "maps")["maps"]["n_maps"] == 2
    assert (read_png(tmp_path / "maps/large.png.classes.png") == labels).mean() > 0.9
    assert np.array_equal(read_png(tmp_path / "maps/chip.png.classes.png"), np.full((90, 110), 2))


def test_part_maps_and_class_maps_share_a_directory(model_path, tmp_path):
    for index in range(2):
        write_png(tmp_path / f"images/{index}.png", render_terrain(TRUE_LABELS[:90, :90], index))
    for command in (vwlda.infer, vwlda.classify, vwlda.infer):
        command(model_path, tmp_path / "images", maps=tmp_path / "maps")
    assert len(list((tmp_path / "maps").glob("0.png.*"))) == 5


def test_word_table_input_needs_its_source_images(model_path, tmp_path):
    write_tiff(tmp_path / "images/raster.tif", render_terrain(TRUE_LABELS[:300, :300], 99), extratags=GEOTIFF_TAGS)
    vwlda.infer(model_path, tmp_path / "images", tokens=tmp_path / "words.parquet")
    new_root = shutil.move(tmp_path / "images", tmp_path / "moved")
    with pytest.raises(VwldaError, match="give --images"):
        vwlda.classify(model_path, tmp_path / "words.parquet", maps=tmp_path / "maps")
    vwlda.classify(model_path, tmp_path / "words.parquet", maps=tmp_path / "maps", images=new_root)
    assert tifffile.imread(tmp_path / "maps/raster.tif.classes.tif").shape == (300, 300)


def test_format_1_model_warns_about_the_assumed_chip_size(tmp_path, caplog):
    old_model = Path(__file__).parents[1] / "formats/1/lda.npz"
    vwlda.classify(old_model, write_png(tmp_path / "a.png", render_terrain(TRUE_LABELS, 99)), maps=tmp_path / "maps")
    assert "does not record the size of its training images" in caplog.text
    assert read_png(tmp_path / "maps/a.png.classes.png").max() < len(vwlda.load(old_model).classes)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_area_of_no_class_is_unknown_and_boundaries_are_not(model_path, tmp_path, suffix):
    labels = np.where(X > 560, UNKNOWN, TRUE_LABELS)[:300]
    path, pixels = tmp_path / f"a.{suffix}", render_terrain(labels, 99)
    write_png(path, pixels) if suffix == "png" else write_tiff(path, pixels, extratags=GEOTIFF_TAGS)
    summary = vwlda.classify(model_path, path, maps=tmp_path / "maps")
    is_unknown = read_png(tmp_path / f"maps/a.{suffix}.classes.{suffix}") == UNKNOWN
    assert is_unknown[:, 590:].all()
    assert not is_unknown[:, :530].any()
    assert summary["maps"]["unknown_share"] == summary["maps"]["unknown_shares"][path.name] == is_unknown.mean()
    lines = list(format_classify_summary(summary, ClassifyOptions(model_path, path, maps=tmp_path / "maps")))
    assert lines[1].endswith(f"{is_unknown.mean():.1%}")
    assert f"  Unknown: {is_unknown.mean():.1%} of the mapped pixels resemble none of the classes" in lines


def test_unknown_chip_is_mapped_as_unknown(model_path, tmp_path):
    for label, width in ((1, 120), (UNKNOWN, 80)):
        write_png(tmp_path / f"images/{label}.png", render_terrain(np.full((CHIP_SIZE, width), label), 99))
    summary = vwlda.classify(model_path, tmp_path / "images", maps=tmp_path / "maps")
    assert summary["unknown"] == ["3.png"]
    assert (summary["maps"]["unknown_share"], summary["maps"]["unknown_shares"]) == (0.4, {"1.png": 0, "3.png": 1})
    assert (read_png(tmp_path / "maps/3.png.classes.png") == UNKNOWN).all()
    assert Image.open(tmp_path / "maps/3.png.classes.png").convert("RGB").getpixel((0, 0)) == (0x30, 0x30, 0x30)
    assert read_csv(tmp_path / "maps/classes.csv")[UNKNOWN] == {"number": "3", "class": "unknown", "colour": "#303030"}


def test_narrow_valid_strips_are_not_unknown(model_path, tmp_path):
    is_valid = (Y % 130 < 20)[:300, :300]
    pixels = render_terrain(np.ones(is_valid.shape, int), 99) * is_valid[..., None]
    path = write_tiff(tmp_path / "raster.tif", pixels, extratags=GEOTIFF_TAGS + make_nodata_tags(0))
    vwlda.classify(model_path, path, maps=tmp_path / "maps")
    assert np.array_equal(tifffile.imread(tmp_path / "maps/raster.tif.classes.tif"), np.where(is_valid, 1, 255))


@pytest.fixture(scope="module")
def small_chip_model_path(tmp_path_factory):
    """A model of 12-pixel chips, whose classes are checkerboards that differ only in scale."""
    directory, rows = tmp_path_factory.mktemp("small_chips"), ["image,label"]
    for index in range(60):
        write_png(directory / f"chips/{index}.png", render_checkerboard((12, 12), CHECKER_SIZES[index % 3], index))
        rows.append(f"{index}.png,{['A', 'a', 'Unknown'][index % 3]}")
    (directory / "labels.csv").write_text("\n".join(rows))
    vwlda.extract(directory / "chips", directory / "features", labels=directory / "labels.csv")
    vwlda.fit(directory / "features", directory / "model.npz", parts=4)
    return directory / "model.npz"


def render_checkerboard(shape, square_size, seed):
    rng = np.random.default_rng(seed)
    y, x = (np.indices(shape) + rng.integers(12, size=(2, 1, 1))) // square_size
    return ((x + y) % 2 * 150 + rng.integers(40, 70, shape)).astype(np.uint8)


def test_small_chips_are_mapped_at_their_scale_and_similar_names_stay_separate(small_chip_model_path, tmp_path):
    for index, square_size in enumerate(CHECKER_SIZES):
        write_png(tmp_path / f"images/{index}.png", render_checkerboard((40, 40), square_size, 99))
    summary = vwlda.classify(small_chip_model_path, tmp_path / "images", maps=tmp_path / "maps")
    assert summary["maps"]["chip"] == 12
    legend = np.array([row["class"] for row in read_csv(tmp_path / "maps/classes.csv")])
    assert legend.tolist() == ["A", "Unknown", "a", "(unknown)"]
    for index, name in enumerate(["A", "a", "Unknown"]):
        assert (legend[read_png(tmp_path / f"maps/{index}.png.classes.png")] == name).all()


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


@pytest.fixture
def mapped_images(model_path, tmp_path):
    """A directory of two chips, whose maps by `model_path` are in the sibling directory "maps"."""
    for index in range(2):
        write_png(tmp_path / f"images/{index}.png", render_terrain(np.full((16, 16), index), 99))
    vwlda.classify(model_path, tmp_path / "images", maps=tmp_path / "maps")
    return tmp_path / "images"


@pytest.mark.parametrize("change", ["none", "deleted legend", "edited legend", "edited map"])
def test_other_classes_are_refused_if_a_map_would_remain(small_chip_model_path, mapped_images, tmp_path, change):
    maps = tmp_path / "maps"
    if change == "deleted legend":
        (maps / "classes.csv").unlink()
    elif change != "none":
        with (maps / ("classes.csv" if change == "edited legend" else "1.png.classes.png")).open("ab") as file:
            file.write(b"edit")
    expected = read_directory(maps)
    with pytest.raises(VwldaError, match="has been edited" if change == "edited legend" else r"1\.png\.classes\.png"):
        vwlda.classify(small_chip_model_path, mapped_images / ("" if "edited" in change else "0.png"), maps=maps)
    assert read_directory(maps) == expected


def test_other_classes_replace_every_map_with_the_legend(small_chip_model_path, mapped_images, tmp_path, monkeypatch):
    maps, replace_outputs = tmp_path / "maps", MapOutputDirectory.replace_image_outputs

    def raise_after_first_image(*args):
        replace_outputs(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(MapOutputDirectory, "replace_image_outputs", raise_after_first_image)
    with pytest.raises(KeyboardInterrupt):
        vwlda.classify(small_chip_model_path, mapped_images, maps=maps, jobs=1)
    assert set(read_directory(maps)) == {"classes.csv", "0.png.classes.png", "0.png.classes-overlay.jpg"}
    assert read_csv(maps / "classes.csv")[0]["class"] == "A"


def test_legend_without_unknown_is_extended(model_path, tmp_path):
    path = write_png(tmp_path / "b.png", render_terrain(np.full((CHIP_SIZE, CHIP_SIZE), 1), 99))
    vwlda.classify(model_path, path, maps=tmp_path / "expected")
    legend = (tmp_path / "expected/classes.csv").read_bytes()
    with open_map_output_directory(tmp_path / "maps", "maps") as directory:
        directory.write_file("classes.csv", b"".join(legend.splitlines(keepends=True)[:-1]))
        directory.write_file("a.png.classes.png", b"previous map")
    vwlda.classify(model_path, path, maps=tmp_path / "maps")
    files = read_directory(tmp_path / "maps")
    assert (files["classes.csv"], files["a.png.classes.png"]) == (legend, b"previous map")
