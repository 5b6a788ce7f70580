"""Repeated runs into one directory keep the user's labels and names, and nothing of a deleted image."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import vwlda
from tests.conftest import SAMPLES, copy_scenes
from tests.support import find_differing_files, read_csv
from vwlda import VwldaError
from vwlda.io.formats import checkpoint
from vwlda.io.formats.feature_store import FeatureStore
from vwlda.io.formats.shards import Shard

OPTIONS = {"words": 30, "parts": 3, "max_side": 64, "start": "random", "iterations": 2}
STATE_FILENAME = ".vwlda-run.json"


def run_pipeline(project, **options):
    return vwlda.run(project / "photos", project / "out", **OPTIONS | options)


def write_labels(project, classes=("even", "odd")):
    image_ids = sorted(path.relative_to(project / "photos").as_posix() for path in project.glob("photos/*/*.jpg"))
    rows = [f"{image_id},{classes[index % 2]},unused\n" for index, image_id in enumerate(image_ids)]
    (project / "labels.csv").write_text("image,parity,label\n" + "".join(rows))
    return project / "labels.csv"


def has_part_name(project):
    return "sky" in read_csv(project / "out/parts.csv")[0]


@pytest.fixture(scope="module")
def original_project(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    copy_scenes(project / "photos", 4, ("coast", "forest"))
    (project / "names.csv").write_text("0,sky\n")
    run_pipeline(project, labels=write_labels(project), label_column="parity", names=project / "names.csv")
    return project


@pytest.fixture
def project(original_project, tmp_path):
    """A copy of a directory with photos, labels.csv, names.csv and the output of a run with both."""
    return shutil.copytree(original_project, tmp_path / "project")


def test_labels_file_is_remembered_until_no_labels(project):
    write_labels(project, ("a", "b"))  # The original project still has the previous classes.
    assert run_pipeline(project)["model"]["classes"] == ["a", "b"]
    with pytest.raises(VwldaError, match="needs labels"):
        run_pipeline(project, no_labels=True, model="bag", parts=None, start="clusters", iterations=None)
    assert "predictions" in run_pipeline(project)["reused"]
    assert run_pipeline(project, no_labels=True)["model"]["classes"] == []
    assert not (project / "out/predictions.csv").exists()
    assert run_pipeline(project)["model"]["classes"] == ["coast", "forest"]


def test_missing_labels_file_is_an_error(project):
    run_pipeline(project)
    model_bytes = (project / "out/model.npz").read_bytes()
    (project / "labels.csv").unlink()
    with pytest.raises(VwldaError, match=r"labels\.csv, the labels file of .* --no-labels"):
        run_pipeline(project)
    assert (project / "out/model.npz").read_bytes() == model_bytes


@pytest.mark.parametrize("deleted_name", [None, "features", "model.npz"])
def test_format_2_directory_keeps_its_classifier(project, original_project, deleted_name):
    (project / "out" / STATE_FILENAME).unlink()
    if deleted_name:
        (project / "out" / deleted_name).rename(project / deleted_name)
    for _ in range(2):
        with pytest.raises(VwldaError, match="Give --labels FILE once"):
            run_pipeline(project)
    assert find_differing_files(project / "out", original_project / "out", ["predictions.csv"]) == []


def test_format_2_directory_with_class_directories_needs_no_option(project):
    run_pipeline(project, labels=write_labels(project, ("a", "b")), label_column="parity")
    (project / "out" / STATE_FILENAME).write_text(json.dumps({"options": {}}))
    run_pipeline(project)
    (project / "out" / STATE_FILENAME).unlink()
    assert "model" in run_pipeline(project)["reused"]


@pytest.mark.parametrize("has_state", [True, False])
def test_names_are_set_aside_if_a_deleted_model_is_renumbered(project, has_state):
    (project / "out/model.npz").unlink()
    if not has_state:
        (project / "out" / STATE_FILENAME).unlink()
    run_pipeline(project, no_labels=True, seed=1)
    assert not has_part_name(project)
    assert (project / "out/names-earlier-1.csv").read_text() == "0,sky\n"


def test_names_are_kept_if_a_deleted_model_is_reproduced(project):
    (project / "out/model.npz").unlink()
    run_pipeline(project)
    assert has_part_name(project)


@pytest.mark.parametrize("text", ["0,sky\n", "1,sky\n"], ids=["stored", "new"])
def test_names_option_is_not_applied_to_a_renumbered_model(project, text, caplog):
    (project / "names.csv").write_text(text)
    for _ in range(2):
        caplog.clear()
        run_pipeline(project, seed=1, names=project / "names.csv")
        assert not has_part_name(project) and "are not used" in caplog.text
    (project / "names.csv").write_text("2,sky\n")
    run_pipeline(project, seed=1, names=project / "names.csv")
    assert has_part_name(project)


def test_interruption_just_after_the_model_gives_the_same_outputs(project, monkeypatch):
    def replace_and_interrupt(source, target):
        os.replace(source, target)  # noqa: PTH105
        if target.name == "model.npz":
            raise KeyboardInterrupt

    options = {"parts": 4, "start": "clusters"}  # Such a fit warm-starts from a model with the same settings.
    shutil.copytree(project / "out", project / "interrupted")
    run_pipeline(project, **options)
    (project / "out").rename(project / "expected")
    (project / "interrupted").rename(project / "out")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_and_interrupt)
        run_pipeline(project, **options)
    assert "model" in run_pipeline(project, **options)["reused"]
    assert find_differing_files(project / "out", project / "expected") == []
    assert not has_part_name(project)


def test_no_data_of_a_deleted_image_remains(tmp_path):
    image_path = shutil.copy(SAMPLES / "street/street_020.jpg", copy_scenes(tmp_path / "photos", 8) / "private.jpg")
    output, options = tmp_path / "out", {"no_labels": True, "start": "clusters"}
    run_pipeline(tmp_path, **options)
    vwlda.infer(output / "model.npz", tmp_path / "photos", maps=output / "maps")
    (record,) = (
        record for record in FeatureStore.from_directory(output / "features").records if "private" in record.id
    )
    shard = Shard(output / "features" / record.shard_name)
    traces = {
        "name": b"private",
        "pixels": shard.read_images([record])[0].pixels.tobytes()[:200],
        "thumbnail": shard.read_thumbnails([record.shard_row])[0].tobytes()[:200],
        "file hash": record.file_hash.encode(),
        "pixel hash": record.pixel_hash.encode(),
        "binary pixel hash": np.uint64(int(record.pixel_hash, 16)).tobytes(),
    }

    def find_traces():
        contents = [os.fsencode(path.name) + path.read_bytes() for path in output.rglob("*") if path.is_file()]
        return {name for name, trace in traces.items() if any(trace in data for data in contents)}

    assert find_traces() == set(traces)
    # A killed command leaves a checkpoint and a temporary directory.
    checkpoint._get_checkpoint_path(output / "model.npz").write_bytes(b"private")
    (output / ".areas.csv.vwlda-0").mkdir()
    (output / ".areas.csv.vwlda-0/held").write_bytes(b"private")
    image_path.unlink()
    summary = run_pipeline(tmp_path, **options)
    assert (summary["reused"], summary["features"]["n_reused"]) == (["codebook"], 24)
    assert find_traces() == set()
    assert len(list(output.glob("maps/*/*.overlay.jpg"))) == 24
    assert run_pipeline(tmp_path, **options)["reused"][:3] == ["codebook", "words", "model"]


@pytest.mark.parametrize("has_sources", [True, False], ids=["moved", "format 2"])
def test_maps_of_a_deleted_image_are_removed_without_its_recorded_directory(project, has_sources):
    maps = project / "out/views/parts"
    vwlda.infer(project / "out/model.npz", project / "photos", maps=maps)
    if not has_sources:
        lines = (maps / ".vwlda-written").read_text().strip().splitlines()
        (maps / ".vwlda-written").write_text("\n".join(json.dumps(json.loads(line)[:6]) for line in lines))
    project = project.rename(project.with_name("moved"))
    run_pipeline(project)
    (project / "photos/coast/coast_000.jpg").unlink()
    run_pipeline(project)
    overlays = {path.name.removesuffix(".overlay.jpg") for path in project.glob("out/views/parts/*/*.overlay.jpg")}
    assert overlays == {path.name for path in project.glob("photos/*/*.jpg")} and len(overlays) == 7


def test_moved_labels_file_keeps_its_columns(project):
    run_pipeline(project)
    (project / "tables").mkdir()
    run_pipeline(project, labels=(project / "labels.csv").rename(project / "tables/labels.csv"))
    assert {row["label"] for row in read_csv(project / "out/predictions.csv")} == {"even", "odd"}
