"""An output is checked again when it is written, and its suffix must not promise another format."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import vwlda
from tests.support import read_csv
from vwlda.errors import SettingError, VwldaError
from vwlda.io.formats.map_directory import open_map_output_directory
from vwlda.io.formats.output_manifest import OutputManifest
from vwlda.io.formats.outputs import lock_output_directory, require_writable_output, write_atomically
from vwlda.io.formats.write_conflicts import track_output_hashes
from vwlda.pipeline import run as run_module


def test_run_keeps_an_edit_that_is_made_while_it_runs(scenes, finished_run, tmp_path, monkeypatch):
    def edit_and_write(path, *arguments):
        path.write_text("checked by hand")
        return write_clusters(path, *arguments)

    directory, write_clusters = shutil.copytree(finished_run, tmp_path / "out"), run_module.write_clusters
    monkeypatch.setattr(run_module, "write_clusters", edit_and_write)
    with pytest.raises(VwldaError, match=r"groups\.csv was edited.*groups-new-1\.csv"):
        vwlda.run(scenes, directory, words=200, parts=8, groups=2)
    assert (directory / "groups.csv").read_text() == "checked by hand"
    assert {row["group"] for row in read_csv(directory / "groups-new-1.csv")} == {"0", "1"}


@pytest.mark.parametrize("is_recorded", [True, False])
def test_concurrent_commands_keep_both_results(tmp_path, is_recorded):
    def write_result(text):
        with track_output_hashes():
            require_writable_output(tmp_path / "result", "parts")
            with write_atomically(tmp_path / "result", "parts" if is_recorded else None) as temp_path:
                temp_path.write_text(text)
                barrier.wait(timeout=60)

    barrier = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        futures = {text: pool.submit(write_result, text) for text in ("first", "second")}
    texts_by_error_type = {type(future.exception()): text for text, future in futures.items()}
    assert (tmp_path / "result").read_text() == texts_by_error_type[type(None)]
    assert (tmp_path / "result-new-1").read_text() == texts_by_error_type[VwldaError]


def test_map_that_is_edited_while_its_replacement_is_rendered_is_kept(tmp_path):
    with pytest.raises(VwldaError, match="has been edited"), open_map_output_directory(tmp_path, "maps") as writer:
        writer.write_file("a.parts.tif", b"first")
        with writer.write_atomically("a.parts.tif") as temp_path:
            temp_path.write_bytes(b"second")
            (tmp_path / "a.parts.tif").write_bytes(b"edited")
    assert (tmp_path / "a.parts.tif").read_bytes() == b"edited"


def test_run_keeps_the_manifest_entries_of_a_concurrent_command(tmp_path):
    with lock_output_directory(tmp_path, "run", is_shared=True):
        (tmp_path / "temp").write_text("areas")
        OutputManifest(tmp_path).install_file(tmp_path / "temp", "areas.csv", "areas")
    assert OutputManifest(tmp_path).get_unmodified_entry("areas.csv").file_type == "areas"


@pytest.mark.parametrize(
    ("command", "inputs", "option", "name", "expected_name"),
    [
        ("export", ["words.parquet"], "output", "outlines.geojson", "outlines.ldac"),
        ("export", ["words.parquet"], "output", "words.GZ", "words.ldac"),
        ("learn_codebook", ["features"], "output", "codebook.csv", "codebook.npz"),
        ("words", ["features", "codebook.npz"], "output", "words.csv", "words.parquet"),
        ("fit", ["words.parquet"], "output", "model.pkl", "model.npz"),
        ("infer", ["model.npz", "words.parquet"], "tokens", "tokens.json", "tokens.parquet"),
        ("infer", ["model.npz", "words.parquet"], "maps", "map.tif", "map"),
        ("classify", ["model.npz", "words.parquet"], "metrics", "metrics.csv", "metrics.json"),
        ("write_report", ["model.npz", "words.parquet"], "output", "report.pdf", "report.html"),
    ],
)
def test_suffix_of_another_format_is_refused(command, inputs, option, name, expected_name, finished_run, tmp_path):
    with pytest.raises(SettingError) as raised:
        getattr(vwlda, command)(*(finished_run / name for name in inputs), **{option: tmp_path / name})
    assert str(raised.value).endswith(f"Name it {tmp_path / expected_name}.")
    assert list(tmp_path.iterdir()) == []


def test_names_that_promise_no_other_format_are_accepted(scenes, finished_run, tmp_path):
    for name in ("corpus", "corpus.dat", "corpus.txt", "corpus.v2"):
        assert vwlda.export(finished_run / "words.parquet", tmp_path / name)["n_images"] == 45
    vwlda.infer(finished_run / "model.npz", scenes / "coast/coast_000.jpg", maps=tmp_path / "maps-coast_000.jpg")
    assert (tmp_path / "maps-coast_000.jpg/coast_000.jpg.parts.png").is_file()
