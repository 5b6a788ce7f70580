"""A large raster with one unreadable window is skipped as a whole by every command."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

import vwlda
from tests.conftest import SAMPLES
from tests.support import SMALL_MODEL_OPTIONS, read_csv
from vwlda.images.raster import Window
from vwlda.io.loaders.extractor import ImageRef
from vwlda.io.loaders.partial_images import group_refs_into_chunks


def write_raster(path, class_name, n_windows_per_side, corrupt_tile=None):
    side = 32 * n_windows_per_side
    pixels = np.asarray(Image.open(SAMPLES / class_name / f"{class_name}_000.jpg").convert("RGB").resize((side, side)))
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, tile=(32, 32), compression="zlib")
    if corrupt_tile is not None:
        with tifffile.TiffFile(path) as tiff:
            offset = tiff.pages[0].dataoffsets[corrupt_tile]
        with path.open("rb+") as file:
            file.seek(offset)
            file.write(b"\xff" * 16)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A model, and an input in which b.tif fails in its last chunk, c.tif in its first and e.tif in its only one."""
    directory = tmp_path_factory.mktemp("partial")
    for class_name in ("coast", "street"):
        write_raster(directory / "train" / class_name / "a.tif", class_name, 4)
    vwlda.extract(directory / "train", directory / "features", window=32)
    vwlda.fit(directory / "features", directory / "model.npz", **SMALL_MODEL_OPTIONS)
    for name, size, corrupt_tile in (("a", 6, None), ("b", 6, -1), ("c", 6, 0), ("d", 5, None), ("e", 3, -1)):
        write_raster(directory / "input" / f"{name}.tif", "street", size, corrupt_tile)
    return directory


@pytest.mark.parametrize("command", ["infer", "classify", "check", "score", "group"])
def test_skipped_raster_has_no_row(command, directory, tmp_path):
    summary = getattr(vwlda, command)(directory / "model.npz", directory / "input", tmp_path / "result.csv")
    assert list(summary["skipped"]) == ["b.tif", "c.tif", "e.tif"]
    assert [row["image"] for row in read_csv(tmp_path / "result.csv")] == ["a.tif", "d.tif"]


def test_skipped_raster_has_no_tokens_or_maps(directory, tmp_path):
    vwlda.infer(directory / "model.npz", directory / "input", tokens=tmp_path / "t.parquet", maps=tmp_path / "maps")
    assert pq.read_table(tmp_path / "t.parquet")["image"].to_pylist() == ["a.tif"] * 36 + ["d.tif"] * 25
    assert {path.name[:5] for path in (tmp_path / "maps").glob("[!.]*")} == {"a.tif", "d.tif"}


def test_input_of_one_partly_unreadable_raster_is_an_error(directory):
    with pytest.raises(vwlda.VwldaError, match="No image could be read"):
        vwlda.check(directory / "model.npz", directory / "input" / "b.tif")


def test_image_spans_chunks_only_if_it_exceeds_the_chunk_size():
    refs = [ImageRef(image_id, window=Window(index, 0, 1, 1)) for index, image_id in enumerate("abbccdddddefgh")]
    groups = ["".join(ref.id for ref in group) for group in group_refs_into_chunks(refs, 3)]
    assert groups == ["abb", "cc", "ddd", "dd", "efg", "h"]
