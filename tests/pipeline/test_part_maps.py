"""Part maps and areas of large rasters, read back with rasterio."""

import shutil
from functools import cache

import numpy as np
import pyarrow.parquet as pq
import pytest
import rasterio
import tifffile
from PIL import Image

import vwlda
from tests.images.support import GEOTIFF_TAGS, make_nodata_tags, make_smooth_noise, to_uint8, write_tiff
from tests.support import read_csv
from vwlda import VwldaError
from vwlda.segmentation.rendering import map_files
from vwlda.segmentation.rendering.palette import get_part_colors
from vwlda.segmentation.tiled import rasterizer

HEIGHT, WIDTH, WINDOW_SIDE = 530, 700, 128
Y, X = np.indices((HEIGHT, WIDTH))
# The stripes are slanted, so that no true boundary follows a window boundary.
TRUE_LABELS = ((X + 0.6 * Y + 25 * np.sin(Y / 40)) // 150 % 3).astype(int)
IS_NODATA = (X - 300) ** 2 + (Y - 250) ** 2 < 110**2


@cache
def render_terrain():
    """Return an RGB image in which each class of `TRUE_LABELS` has its own color and texture. Do not modify it."""
    colors = np.array([[40, 120, 40], [160, 130, 70], [30, 50, 150]])
    textures = np.dstack([make_smooth_noise(HEIGHT, WIDTH, 1, size, size) for size in (2, 5, 12)])
    return (colors[TRUE_LABELS] + 80 * np.take_along_axis(textures, TRUE_LABELS[..., None], 2)).astype(np.uint8)


def write_raster(path, pixels):
    tags = GEOTIFF_TAGS + make_nodata_tags(0)
    return write_tiff(path, np.where(IS_NODATA[..., None], 0, pixels), tile=(64, 64), extratags=tags)


def read_label_map(directory, level):
    return tifffile.imread(directory / f"maps/raster.tif.{level}.tif")


def list_file_names(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """A directory with the raster in `images`, and the outputs `run`, `maps` and `areas.csv`."""
    directory = tmp_path_factory.mktemp("raster")
    image_root = directory / "images"
    write_raster(image_root / "raster.tif", render_terrain())
    vwlda.run(image_root, directory / "run", window=WINDOW_SIDE, words=120, parts=6, objects=3)
    vwlda.infer(directory / "run/model.npz", image_root, maps=directory / "maps", areas=directory / "areas.csv", jobs=2)
    return directory


@pytest.fixture
def write_maps(baseline, tmp_path):
    """A function that writes `maps` and `areas.csv` to `tmp_path` with the baseline model, and returns the summary."""

    def run_infer(input_path, **options):
        outputs = {"maps": tmp_path / "maps", "areas": tmp_path / "areas.csv"}
        return vwlda.infer(baseline / "run/model.npz", input_path, **outputs, **options)["maps"]

    return run_infer


@pytest.mark.parametrize("level", ["parts", "objects"])
def test_geotiff_has_georeferencing_palette_nodata_and_overviews(baseline, level):
    map_path = baseline / f"maps/raster.tif.{level}.tif"
    with rasterio.open(baseline / "images/raster.tif") as raster, rasterio.open(map_path) as label_map:
        assert (label_map.shape, label_map.crs, label_map.transform) == (raster.shape, raster.crs, raster.transform)
        assert label_map.crs.to_epsg() == 32633
        assert (label_map.block_shapes, label_map.compression.name) == ([(256, 256)], "deflate")
        assert label_map.overviews(1) == [2, 4]
        assert label_map.colormap(1)[2][:3] == tuple(get_part_colors(3)[2])
        labels = label_map.read(1)
        assert np.array_equal(labels == label_map.nodata, IS_NODATA)
    with rasterio.open(map_path, overview_level=1) as overview:
        assert np.array_equal(overview.read(1), labels[::4, ::4])


def test_boundaries_follow_the_terrain_and_not_the_windows(baseline):
    objects, parts = read_label_map(baseline, "objects"), read_label_map(baseline, "parts")
    confusion_matrix = np.bincount(3 * objects[~IS_NODATA] + TRUE_LABELS[~IS_NODATA], minlength=9).reshape(3, 3)
    assert confusion_matrix.max(axis=1).sum() > 0.95 * confusion_matrix.sum()
    for labels in (parts, parts.T):
        boundary_rates = (labels[:, 1:] != labels[:, :-1]).mean(axis=0)
        assert boundary_rates[WINDOW_SIDE - 1 :: WINDOW_SIDE].mean() < 2 * boundary_rates.mean()


def test_homogeneous_texture_has_no_window_artifacts(tmp_path):
    color_noise = make_smooth_noise(1024, 1024, 3, cell_size=3)
    gray_noise = make_smooth_noise(1024, 1024, 1, seed=1, cell_size=7)
    pixels = (40 + 60 * color_noise + 70 * gray_noise).astype(np.uint8)
    path = write_tiff(tmp_path / "raster.tif", pixels, extratags=GEOTIFF_TAGS)
    vwlda.extract(path, tmp_path / "features", window=256)
    vwlda.fit(tmp_path / "features", tmp_path / "model.npz")
    vwlda.infer(tmp_path / "model.npz", tmp_path / "features", maps=tmp_path / "maps")
    parts = read_label_map(tmp_path, "parts")
    boundary_rates = (parts[:, 1:] != parts[:, :-1]).mean(axis=0) + (parts[1:] != parts[:-1]).mean(axis=1)
    near_window_edges = np.add.outer([255, 511, 767], range(-8, 9))
    assert boundary_rates[near_window_edges].mean() < 2 * boundary_rates.mean()


def test_map_is_independent_of_block_size(baseline, write_maps, tmp_path, monkeypatch):
    monkeypatch.setattr(rasterizer, "_MAX_BLOCK_SIDE_CELLS", 75)
    write_maps(baseline / "run/words.parquet")
    # A different summation order can break a tie differently.
    assert (read_label_map(baseline, "parts") != read_label_map(tmp_path, "parts")).mean() < 1e-4


def test_word_table_on_one_thread_gives_identical_files(baseline, write_maps, tmp_path):
    summary = write_maps(baseline / "run/words.parquet", jobs=1)
    assert summary == {"n_maps": 1, "n_overlays": 1, "n_empty": 0, "not_drawn": {}}
    names = list_file_names(tmp_path / "maps")
    assert names == ["raster.tif.objects.tif", "raster.tif.overlay.jpg", "raster.tif.parts.tif"]
    for name in names:
        assert (tmp_path / "maps" / name).read_bytes() == (baseline / "maps" / name).read_bytes()


def test_areas_match_the_pixel_counts_of_the_maps(baseline, tmp_path):
    (row,) = read_csv(baseline / "areas.csv")
    assert float(row["area_m2"]) == 100 * (~IS_NODATA).sum()
    for level, n_labels in (("object", 3), ("part", 6)):
        pixel_counts = np.bincount(read_label_map(baseline, f"{level}s")[~IS_NODATA], minlength=n_labels)
        columns = [f"{level}_{label}" for label in range(n_labels)]
        assert [float(row[column]) for column in columns] == pytest.approx(pixel_counts / pixel_counts.sum())
        assert [float(row[f"area_m2_{column}"]) for column in columns] == pytest.approx(100 * pixel_counts)
    vwlda.infer(baseline / "run/model.npz", baseline / "images", areas=tmp_path / "areas.csv")
    assert read_csv(tmp_path / "areas.csv") == [row]


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        pytest.param("EPSG:2264", (30, 0, 2.1e6, 0, -30, 7e5), id="feet"),
        pytest.param("EPSG:4326", (0.01, 0, 10, 0, -0.02, 62), id="degrees"),
        pytest.param("EPSG:3857", (500, 0, 1e6, 0, -500, 8e6), id="mercator"),
        pytest.param("EPSG:32633", (8, 6, 5e5, 6, -8, 4e6), id="rotated"),
    ],
)
@pytest.mark.parametrize("side", [100, 300])
def test_areas_are_ground_areas_and_georeferencing_is_preserved(write_maps, tmp_path, crs, transform, side):
    from rasterio.warp import transform as reproject_points

    georeferencing = {"crs": crs, "transform": rasterio.Affine(*transform)}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", side, side, 3, dtype="uint8", **georeferencing) as file:
        file.write(render_terrain()[:side, :side].transpose(2, 0, 1))
    write_maps(tmp_path / "a.tif", resample=False)
    with rasterio.open(tmp_path / "maps/a.tif.parts.tif") as label_map:
        assert (label_map.crs, label_map.transform) == tuple(georeferencing.values())
        if side < WINDOW_SIDE:
            assert np.array_equal(label_map.read(1), Image.open(tmp_path / "maps/a.tif.parts.png"))
    # The expected area is that of the image outline in an equal-area projection, by the shoelace formula.
    steps, zeros = np.arange(side), np.zeros(side)
    outline = np.r_[steps, zeros + side, side - steps, zeros], np.r_[zeros, steps, zeros + side, side - steps]
    map_coordinates = np.reshape(transform, (2, 3)) @ [*outline, np.ones(4 * side)]
    x, y = np.array(reproject_points(crs, "EPSG:6933", *map_coordinates))
    expected = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    assert float(read_csv(tmp_path / "areas.csv")[0]["area_m2"]) == pytest.approx(expected, rel=1e-3)


def test_slide_background_is_nodata_and_area_units_are_per_image(baseline, write_maps, tmp_path):
    image_root = shutil.copytree(baseline / "images", tmp_path / "images")
    slide, pixel_size = (
        np.where((X > 400)[..., None], 243, render_terrain()),
        {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5},
    )
    write_tiff(image_root / "slide.ome.tif", slide, tile=(64, 64), metadata=pixel_size)
    Image.fromarray(to_uint8(make_smooth_noise(90, 120, 3))).save(image_root / "photo.png")
    assert write_maps(image_root, resample=False)["n_maps"] == 3
    is_valid = tifffile.imread(tmp_path / "maps/slide.ome.tif.parts.tif") != 255
    assert is_valid[:, :400].all()
    assert not is_valid[:, 410:].any()
    photo_row, raster_row, slide_row = read_csv(tmp_path / "areas.csv")
    assert float(slide_row["area_um2"]) == is_valid.sum() / 4
    assert photo_row["area_m2"] == photo_row["area_um2_part_0"] == raster_row["area_um2"] == slide_row["area_m2"] == ""


def test_names_merge_objects_and_are_stored_in_the_geotiff(baseline, write_maps, tmp_path):
    (tmp_path / "names.csv").write_text("object 0,<rés> & co\nobject 2,<rés> & co\n", encoding="utf-8")
    write_maps(baseline / "run/words.parquet", names=tmp_path / "names.csv")
    with rasterio.open(tmp_path / "maps/raster.tif.objects.tif") as label_map:
        assert label_map.tags()["object_0"] == "<rés> & co"
        assert np.unique(label_map.read(1)).tolist() == [0, 1, 255]
    assert "area_m2_<rés> & co" in read_csv(tmp_path / "areas.csv")[0]


def test_overlay_of_a_large_raster_is_downsampled(baseline, write_maps, tmp_path, monkeypatch):
    monkeypatch.setattr(map_files, "_MAX_DOWNSAMPLED_OVERLAY_PIXELS", HEIGHT * WIDTH / 25)
    write_maps(baseline / "run/words.parquet")
    assert Image.open(tmp_path / "maps/raster.tif.overlay.jpg").size == (WIDTH // 5, HEIGHT // 5)


def test_modified_raster_is_rejected(baseline, write_maps, tmp_path):
    pixels = render_terrain().copy()
    pixels[400:420, 600:620] = 9
    write_raster(tmp_path / "modified/raster.tif", pixels)
    with pytest.raises(VwldaError, match="changed since extraction"):
        write_maps(baseline / "run/words.parquet", images=tmp_path / "modified")


def test_table_without_image_root_is_mapped_from_its_thumbnails(baseline, write_maps, tmp_path):
    pq.write_table(pq.read_table(baseline / "run/words.parquet").replace_schema_metadata(), tmp_path / "words.parquet")
    assert write_maps(tmp_path / "words.parquet")["n_overlays"] == 0
    assert (read_label_map(baseline, "objects") == read_label_map(tmp_path, "objects")).mean() > 0.97


def test_tiff_replaces_the_png_when_an_image_becomes_a_large_raster(write_maps, tmp_path):
    for name, side in (("a.tif", 100), ("data.tif", 100), ("a.tif", 300)):
        write_maps(write_tiff(tmp_path / name, render_terrain()[:side, :side], extratags=GEOTIFF_TAGS))
    png_names = [name for name in list_file_names(tmp_path / "maps") if name.endswith(".png")]
    assert png_names == ["data.tif.objects.png", "data.tif.parts.png"]
