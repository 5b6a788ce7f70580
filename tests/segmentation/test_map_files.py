"""The files that `infer --maps` writes: their contents, their names and their cleanup."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import vwlda
from benchmarks.maps import compute_segmentation_metrics
from sample_images.render import render
from tests.report.support import read_parquet_column
from tests.support import write_parquet
from vwlda.errors import VwldaError
from vwlda.segmentation.rendering.palette import get_part_colors

EXIF_ORIENTATION_TAG = 0x0112


@pytest.fixture
def write_maps(finished_run, tmp_path):
    """A function that writes maps to `tmp_path / "maps"` and returns their summary."""

    def run_infer(input_path, model_path=finished_run / "model.npz", **options):
        return vwlda.infer(model_path, input_path, maps=tmp_path / "maps", **options)["maps"]

    return run_infer


@pytest.fixture(scope="module")
def annotated_subset(finished_run, tmp_path_factory):
    """The word table of every third image of `finished_run`, and the ground-truth mask of each by image id."""
    table = pq.read_table(finished_run / "words.parquet")
    table = table.take(np.arange(0, len(table), 3))
    pq.write_table(table, table_path := tmp_path_factory.mktemp("subset") / "words.parquet")
    masks = {}
    for image_id in table["image"].to_pylist():
        class_name, index = Path(image_id).stem.split("_")
        masks[image_id] = render(class_name, int(index))[1]
    return table_path, masks


def list_map_files(directory):
    """List the files other than hidden ones and object maps, which always accompany the part maps."""
    paths = (path for path in directory.rglob("[!.]*") if not path.name.endswith(".objects.png"))
    return sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())


def write_word_table(path, image_ids, word=0):
    """Write a word table of 12 x 7 images that have two tokens and no image file."""
    row = {"word": [word] * 2, "x": [1.0, 9.0], "y": [2.0, 3.0], "width": 12, "height": 7}
    return write_parquet(path, image=image_ids, **{column: [value] * len(image_ids) for column, value in row.items()})


@pytest.mark.parametrize(("options", "min_purity"), [({}, 0.8), ({"parts": 8}, 0.75), ({"tiles": 3}, 0.75)])
def test_part_maps_match_ground_truth(write_maps, finished_run, annotated_subset, tmp_path, options, min_purity):
    table_path, masks = annotated_subset
    vwlda.fit(finished_run / "words.parquet", tmp_path / "model.npz", **options)
    write_maps(table_path, tmp_path / "model.npz")
    part_maps = [np.asarray(Image.open(tmp_path / "maps" / f"{image_id}.parts.png")) for image_id in masks]
    _, purity, _, majority_baseline = compute_segmentation_metrics(zip(part_maps, masks.values(), strict=True))
    assert purity > min_purity > majority_baseline + 0.3


def test_map_palette_matches_report(write_maps, finished_run, tmp_path):
    summary = write_maps(finished_run / "words.parquet")
    assert summary == {"n_maps": 45, "n_overlays": 45, "n_empty": 0, "not_drawn": {}}
    html = (finished_run / "report.html").read_text(encoding="utf-8")
    with Image.open(tmp_path / "maps" / "coast/coast_000.jpg.parts.png") as part_map:
        palette = np.array(part_map.getpalette()[:24], np.uint8).reshape(8, 3)
    assert np.array_equal(palette, get_part_colors(8))
    assert all(f"#{color.tobytes().hex()}" in html for color in palette)


def test_maps_have_oriented_source_size_and_distinct_names(write_maps, scenes, tmp_path):
    (tmp_path / "in").mkdir()
    image = Image.open(scenes / "coast/coast_000.jpg")
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6  # rotated by 90 degrees
    image.resize((900, 700)).save(tmp_path / "in/a.jpg", exif=exif)
    image.convert("L").save(tmp_path / "in/a.png")
    Image.new("L", (50, 50)).save(tmp_path / "in/blank.png")
    assert write_maps(tmp_path / "in")["n_empty"] == 1
    sizes = {name: Image.open(tmp_path / "maps" / name).size for name in list_map_files(tmp_path / "maps")}
    assert sizes == {
        name + suffix: size
        for name, size in {"a.jpg": (700, 900), "a.png": (192, 160)}.items()
        for suffix in (".parts.png", ".overlay.jpg")
    }


def test_arbitrary_ids_map_to_distinct_files_inside_output_directory(write_maps, tmp_path):
    escaping_ids = ["../up", str(tmp_path / "root"), "..\\up", "C:/a"]
    colliding_ids = ["a", "A", "a", "a~2", "a.parts.png/b"]
    invalid_ids = ["/", ".vwlda", "nul", "x\0y", "é" * 300, "d/" * 3000 + "e"]
    image_ids = escaping_ids + colliding_ids + invalid_ids
    assert write_maps(write_word_table(tmp_path / "words.parquet", image_ids))["n_overlays"] == 0
    assert len({name.lower() for name in list_map_files(tmp_path / "maps")}) == len(image_ids)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["maps", "words.parquet"]


def test_more_than_256_parts_are_written_in_16_bits(write_maps, tmp_path):
    tokens = [[part] * 50 for part in range(300)]
    table_path = write_parquet(tmp_path / "known.parquet", image=list(map(str, range(300))), word=tokens, part=tokens)
    vwlda.fit(table_path, tmp_path / "model.npz", method="known", alpha=0.01, beta=0.01)
    write_maps(write_word_table(tmp_path / "words.parquet", ["a"], word=299), tmp_path / "model.npz")
    assert np.array_equal(Image.open(tmp_path / "maps/a.parts.png"), np.full((7, 12), 299))


def test_stale_maps_are_deleted_and_user_files_are_preserved(write_maps, tmp_path):
    directory = tmp_path / "maps"
    write_maps(write_word_table(tmp_path / "first.parquet", ["current", "old/stale", "edited"]))
    (directory / "edited.parts.png").write_text("user edit")
    (directory / "user.parts.png").write_text("user file")
    write_maps(write_word_table(tmp_path / "second.parquet", ["current", "new"]))
    assert list_map_files(directory) == [f"{name}.parts.png" for name in ("current", "edited", "new", "user")]
    assert not (directory / "old").exists()
    with pytest.raises(VwldaError, match=r"user.parts.png exists, and is not a map"):
        write_maps(write_word_table(tmp_path / "third.parquet", ["partial", "user"]))
    assert (directory / "user.parts.png").read_text() == "user file"
    # The failed run left a map. It is in the output manifest, so the next run deletes it.
    assert (directory / "partial.parts.png").exists()
    write_maps(tmp_path / "second.parquet")
    assert not (directory / "partial.parts.png").exists()


def test_changed_source_image_is_skipped_and_wrong_directory_is_rejected(write_maps, finished_run, scenes, tmp_path):
    table_path = finished_run / "words.parquet"
    image_directory = shutil.copytree(scenes, tmp_path / "moved")
    first_id, *_, last_id = read_parquet_column(table_path, "image")
    shutil.copy(image_directory / last_id, image_directory / first_id)
    assert write_maps(table_path, images=image_directory)["not_drawn"] == {first_id: "changed since extraction"}
    file_names = list_map_files(tmp_path / "maps")
    assert len(file_names) == 88
    with pytest.raises(VwldaError, match=r"not in .*--images"):
        write_maps(table_path, images=image_directory / "coast")
    assert list_map_files(tmp_path / "maps") == file_names


def test_maps_require_token_positions(write_maps, tmp_path):
    with pytest.raises(VwldaError, match="--maps needs positions"):
        write_maps(write_parquet(tmp_path / "words.parquet", image=["a"], word=[[1]]))
