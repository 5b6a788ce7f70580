"""Overwrite protection: an output only replaces an unmodified output of the same type."""

import json
import os
import shutil

import numpy as np
import pytest

import vwlda
from tests.conftest import copy_scenes
from tests.io.support import FORMAT_1
from tests.support import RUN_OUTPUT_FILES, SMALL_MODEL_OPTIONS, write_parquet
from vwlda import VwldaError
from vwlda.io.datasets.image_list import find_images
from vwlda.io.formats import fingerprints
from vwlda.io.formats.map_directory import open_map_output_directory
from vwlda.io.formats.output_manifest import OUTPUT_MANIFEST_FILENAME, OutputManifest
from vwlda.io.formats.outputs import lock_output_directory, require_writable_output, write_atomically

PARTS_CSV = b"image,split,label,part_0\r\na.jpg,train,,1\r\n"


def write_output(path, file_type, data):
    require_writable_output(path, file_type)
    with write_atomically(path, file_type) as temp_path:
        temp_path.write_bytes(data)


def append_user_edit(path):
    path.write_bytes(path.read_bytes() + b"edited by the user")


def read_files(paths):
    return {path: path.read_bytes() for path in paths if path.is_file()}


def test_table_is_replaceable_until_it_is_modified(tmp_path):
    path = tmp_path / "parts.csv"
    path.write_bytes(PARTS_CSV)  # A copied table, which the manifest does not list.
    write_output(path, "parts", PARTS_CSV * 2)
    write_output(path, "parts", PARTS_CSV * 3)
    with pytest.raises(VwldaError, match="is a parts file, not a scores file"):
        require_writable_output(path, "scores")
    append_user_edit(path)
    with pytest.raises(VwldaError, match=r"parts\.csv exists, and has been edited"):
        write_output(path, "parts", PARTS_CSV)
    path.rename(tmp_path / "renamed.csv")
    write_output(path, "parts", PARTS_CSV)
    assert path.read_bytes() == PARTS_CSV


def test_manifest_tracks_the_file_after_an_interrupted_write(tmp_path):
    path = tmp_path / "a"  # LDA-C declares no type, so only the manifest can identify the file.
    write_output(path, "LDA-C", b"0\n")
    with (tmp_path / OUTPUT_MANIFEST_FILENAME).open("a") as file:
        file.write('\n["a", "hash of a file that was never renamed", "LDA-C"]\n["a", "truncated ent')
    assert OutputManifest(tmp_path).get_unmodified_entry("a").file_hash == fingerprints.hash_buffers(b"0\n")
    for data in (b"0\n0\n", b"0\n0\n0\n"):
        write_output(path, "LDA-C", data)
        assert path.read_bytes() == data
        assert OutputManifest(tmp_path).get_unmodified_entry("a").file_hash == fingerprints.hash_buffers(data)
    append_user_edit(path)
    with pytest.raises(VwldaError, match="has been edited"):
        write_output(path, "LDA-C", b"0\n")


@pytest.mark.parametrize("name", ["predictions.csv", "model.npz", "report.html"])
def test_run_does_not_overwrite_a_modified_output(name, scenes, finished_run, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / "out")
    if name == "model.npz":
        for _ in range(2):
            vwlda.fit(directory / "words.parquet", directory / name, parts=2, iterations=2, all=True)
    else:
        append_user_edit(directory / name)
    expected = read_files(directory.glob("[!.]*.*"))
    with pytest.raises(VwldaError, match=f"{name} exists"):
        vwlda.run(scenes, directory, **SMALL_MODEL_OPTIONS)
    assert read_files(expected) == expected


def test_run_does_not_overwrite_the_model_of_another_command(scenes, tmp_path):
    shutil.copy(FORMAT_1 / "lda.npz", tmp_path / "model.npz")
    with pytest.raises(VwldaError, match="written by another command"):
        vwlda.run(scenes, tmp_path)


def test_run_preserves_unrelated_files_and_the_names_of_a_previous_run(tmp_path):
    images, directory = FORMAT_1 / "images", tmp_path / "out"
    directory.mkdir()
    (directory / "notes.txt").write_text("user data")
    vwlda.run(images, directory, **SMALL_MODEL_OPTIONS)
    assert {path.name for path in directory.glob("[!.]*")} == {*RUN_OUTPUT_FILES, "features", "notes.txt"}

    (tmp_path / "names.csv").write_text("part,name\n1,breaking surf\n")
    vwlda.run(images, directory, **SMALL_MODEL_OPTIONS, names=tmp_path / "names.csv")
    (tmp_path / "names.csv").unlink()
    (directory / "report.html").unlink()
    vwlda.run(images, directory, **SMALL_MODEL_OPTIONS)
    assert "breaking surf" in (directory / "report.html").read_text("utf-8")
    assert (directory / "notes.txt").read_text() == "user data"


def test_outputs_never_replace_inputs_or_external_files(finished_run, tmp_path):
    images, directory = copy_scenes(tmp_path / "images", 2), shutil.copytree(finished_run, tmp_path / "out")
    model, words = directory / "model.npz", directory / "words.parquet"
    (tmp_path / "labels.csv").write_text("image,label\n")
    (tmp_path / "external.ldac").write_text("1 0:1\n")
    (tmp_path / "report.html").write_text("<p>external")
    (tmp_path / "link.parquet").symlink_to(words)
    np.savez(tmp_path / "external.npz", values=[1])
    write_parquet(tmp_path / "external.parquet", image=["a"], word=[[1]])
    expected = read_files(tmp_path.rglob("*")) | {tmp_path / ".vwlda-lock": b""}
    for run_command in (
        lambda: vwlda.extract(images, images),
        lambda: vwlda.extract(images / "coast", images),
        lambda: vwlda.extract(images, images / "coast"),
        lambda: vwlda.extract(images, directory),
        lambda: vwlda.run(images, tmp_path),
        lambda: vwlda.run(images, images),
        lambda: vwlda.run(images, tmp_path / "labels.csv"),
        lambda: vwlda.fit(words, words),
        lambda: vwlda.fit(words, directory / "codebook.npz"),
        lambda: vwlda.fit(words, tmp_path / "external.npz"),
        lambda: vwlda.fit(words, images / "coast" / "coast_000.jpg"),
        lambda: vwlda.learn_codebook(directory / "features", directory / "features" / "manifest.json"),
        lambda: vwlda.classify(model, images, tmp_path / "labels.csv"),
        lambda: vwlda.classify(model, words, tmp_path / "a.csv", metrics=tmp_path / "a.csv"),
        lambda: vwlda.infer(model, words, tokens=tmp_path / "link.parquet"),
        lambda: vwlda.infer(model, words, tmp_path / "external.parquet"),
        lambda: vwlda.export(words, tmp_path / "external.ldac"),
        lambda: vwlda.sample(model, os.devnull, images=1),
    ):
        with pytest.raises(VwldaError):
            run_command()
    assert read_files(tmp_path.rglob("*")) == expected


def test_format_1_manifests_still_identify_outputs(tmp_path):
    file_hash = fingerprints.hash_buffers(PARTS_CSV)
    manifests = {
        "run/.vwlda-stamps.json": json.dumps({"parts.csv": {"made_from": "", "digest": file_hash, "summary": None}}),
        "maps/.vwlda-maps": "".join("\n" + json.dumps([name, file_hash]) for name in ("a.parts.png", "b.parts.png")),
        "maps/.vwlda": "maps\n",
        ".words.ldac.vwlda": file_hash,
    }
    outputs = dict.fromkeys(["run/parts.csv", "maps/a.parts.png", "maps/b.parts.png", "words.ldac"], PARTS_CSV.decode())
    for name, text in (manifests | outputs).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    for data in (b"second", b"third"):
        write_output(tmp_path / "words.ldac", "LDA-C", data)
        with lock_output_directory(tmp_path / "run", "run", is_shared=True):
            write_output(tmp_path / "run/parts.csv", "parts", data)
        with open_map_output_directory(tmp_path / "maps", "maps") as writer:
            writer.write_file("a.parts.png", data)
            writer.remove_stale_files()
    assert [path.read_bytes() for path in tmp_path.rglob("[!.]*.*")] == [b"third"] * 3


def test_only_unmodified_stale_maps_with_a_listed_suffix_are_removed(tmp_path):
    with open_map_output_directory(tmp_path, "maps") as writer:
        for name in ("a/1.parts.png", "b/2.parts.png", "b/2.classes.png", "c/3.parts.png"):
            writer.write_file(name, b"map")
    append_user_edit(tmp_path / "c/3.parts.png")
    with open_map_output_directory(tmp_path, "maps") as writer:
        with writer.write_atomically("b/2.parts.tif") as temp_path:
            temp_path.write_bytes(b"large map")
        writer.remove_stale_files(".parts.png", ".parts.tif")
    assert {path.name for path in tmp_path.rglob("[!.]*")} == {"b", "2.classes.png", "2.parts.tif", "c", "3.parts.png"}


@pytest.mark.parametrize("name", ["groups", "train"])
def test_renamed_link_directories_are_classes_and_are_not_overwritten(name, scenes, tmp_path):
    def write_links():
        with open_map_output_directory(tmp_path / name, "links") as writer:
            for index, label in enumerate(("coast", "forest")):
                writer.link_image(f"group_{index}/1.jpg", scenes / label / f"{label}_000.jpg")
            writer.remove_stale_files()

    write_links()
    write_links()
    (tmp_path / name / "group_0").rename(tmp_path / name / "sea")
    image_list = find_images(tmp_path if name == "train" else tmp_path / name)
    assert [entry.label for entry in image_list.entries] == ["group_1", "sea"]
    with pytest.raises(VwldaError, match="rearranged"):
        write_links()
