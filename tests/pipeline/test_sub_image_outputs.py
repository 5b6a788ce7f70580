"""Links, maps and imported vectors of images that share a file or consist of several."""

import shutil

import numpy as np
import tifffile
from PIL import Image

import vwlda
from vwlda.io.formats.imported_vectors import resolve_vectors_path


def write_series(path, scenes, image_names):
    with tifffile.TiffWriter(path, ome=True) as writer:
        for name in image_names:
            writer.write(np.asarray(Image.open(scenes / name.split("_")[0] / f"{name}.jpg").convert("RGB")))


def test_file_is_linked_once_and_with_its_sidecars(scenes, finished_run, tmp_path):
    (images := tmp_path / "images").mkdir()
    write_series(images / "plate.ome.tif", scenes, ["coast_000", "coast_001", "forest_000"])
    shutil.copy(scenes / "forest/forest_001.jpg", images / "tile.jpg")
    (images / "tile.jgw").write_text("1\n0\n0\n-1\n0\n0\n")
    assert vwlda.group(finished_run / "model.npz", images, groups=2, links=tmp_path / "links")["n_images"] == 4
    links = {path.resolve().name: path for path in (tmp_path / "links").glob("group_*/*")}
    assert sorted(links) == ["plate.ome.tif", "tile.jgw", "tile.jpg"]
    assert len(list((tmp_path / "links").glob("group_*/*"))) == 3
    assert links["tile.jgw"] == links["tile.jpg"].with_suffix(".jgw")


def test_maps_of_one_file_with_several_images_keep_the_other_maps(scenes, finished_run, tmp_path):
    vwlda.infer(finished_run / "model.npz", scenes / "coast/coast_000.jpg", maps=tmp_path / "maps")
    for n_series in (3, 2):
        write_series(tmp_path / "plate.ome.tif", scenes, ["coast_000", "forest_000", "street_000"][:n_series])
        vwlda.infer(finished_run / "model.npz", tmp_path / "plate.ome.tif", maps=tmp_path / "maps")
    stems = sorted(path.name.removesuffix(".parts.png") for path in (tmp_path / "maps").glob("*.parts.png"))
    assert stems == ["coast_000.jpg", "plate.ome.tif#series=0", "plate.ome.tif#series=1"]


def test_sub_image_has_a_separate_vectors_file(tmp_path):
    assert resolve_vectors_path(tmp_path, "a/b.tif#time=3") == tmp_path / "a/b.tif#time=3.npz"
    assert resolve_vectors_path(tmp_path, "a/b.tif") == tmp_path / "a/b.npz"
