"""The output loop that `infer`, `classify` and `check` share."""

import shutil

import pytest

import vwlda
from vwlda.errors import VwldaError

MAP_SUFFIXES = {"infer": ".parts.png", "classify": ".classes.png", "check": ".oddness.png"}


def list_mapped_images(directory, command):
    suffix = MAP_SUFFIXES[command]
    return sorted(path.name.removesuffix(suffix) for path in directory.glob(f"*{suffix}"))


@pytest.fixture
def image_root(scenes, tmp_path):
    (tmp_path / "images").mkdir()
    for index, name in enumerate("abc"):
        shutil.copy(scenes / f"coast/coast_00{index}.jpg", tmp_path / f"images/{name}.jpg")
    return tmp_path / "images"


@pytest.mark.parametrize("command", MAP_SUFFIXES)
def test_stale_maps_are_removed(finished_run, image_root, tmp_path, command):
    def write_maps(input_path):
        getattr(vwlda, command)(finished_run / "model.npz", input_path, maps=tmp_path / "maps")
        return list_mapped_images(tmp_path / "maps", command)

    assert write_maps(image_root) == ["a.jpg", "b.jpg", "c.jpg"]
    single_image = (image_root / "c.jpg").rename(tmp_path / "c.jpg")
    assert write_maps(image_root) == ["a.jpg", "b.jpg"]
    assert write_maps(single_image) == ["a.jpg", "b.jpg", "c.jpg"]


@pytest.mark.parametrize("command", ["infer", "classify"])
def test_missing_images_are_a_warning_unless_all_are_missing(finished_run, image_root, tmp_path, caplog, command):
    model_path, table = finished_run / "model.npz", tmp_path / "words.parquet"
    vwlda.infer(model_path, image_root, tokens=table)
    (image_root / "b.jpg").unlink()
    summary = getattr(vwlda, command)(model_path, table, maps=tmp_path / "maps")["maps"]
    assert (summary["n_maps"], list(summary["not_drawn"])) == (2, ["b.jpg"])
    assert "b.jpg" in caplog.text
    assert list_mapped_images(tmp_path / "maps", command) == ["a.jpg", "c.jpg"]

    shutil.rmtree(image_root)
    with pytest.raises(VwldaError, match="--images"):
        getattr(vwlda, command)(model_path, table, maps=tmp_path / "maps")
    assert list_mapped_images(tmp_path / "maps", command) == ["a.jpg", "c.jpg"]
