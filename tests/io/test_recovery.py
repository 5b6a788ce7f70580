"""Incremental rebuilds, recovery from interruptions, and resource limits."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

import vwlda
from tests.conftest import SAMPLES, copy_scenes
from tests.io.support import FORMAT_1
from tests.support import (
    CLI_COMMAND,
    RUN_OUTPUT_FILES,
    SMALL_MODEL_OPTIONS,
    find_differing_files,
    read_csv,
    run_cli,
    write_parquet,
)
from vwlda.errors import SettingError, VwldaError
from vwlda.io.formats import checkpoint, fingerprints, outputs

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and resource limits")


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, "the command ended before it could be interrupted"
        time.sleep(0.002)


@contextmanager
def set_resource_limit(name, value):
    """Lower the soft limit `name`, such as "RLIMIT_FSIZE", of this process."""
    import resource

    limit = getattr(resource, name)
    previous = resource.getrlimit(limit)
    resource.setrlimit(limit, (value, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(limit, previous)


def test_extract_processes_only_new_and_modified_images(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_TIMESTAMP_RESOLUTION_NS", -(10**9))
    images = copy_scenes(tmp_path / "images", 5)
    edited_path = images / "coast" / "edited.bmp"
    Image.open(images / "coast" / "coast_000.jpg").save(edited_path)
    vwlda.run(images, tmp_path / "out", **SMALL_MODEL_OPTIONS)

    status = edited_path.stat()
    Image.open(SAMPLES / "coast" / "coast_020.jpg").save(edited_path)
    os.utime(edited_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert edited_path.stat().st_size == status.st_size
    shutil.copy(SAMPLES / "street" / "street_020.jpg", images / "street")
    (images / "forest" / "forest_000.jpg").unlink()
    (images / "forest" / "forest_001.jpg").rename(images / "forest" / "renamed.jpg")
    (images / "forest" / "forest_002.jpg").touch()

    summary = vwlda.run(images, tmp_path / "out", **SMALL_MODEL_OPTIONS)["features"]
    assert (summary["n_images"], summary["n_reused"]) == (16, 14)
    vwlda.run(images, tmp_path / "fresh", **SMALL_MODEL_OPTIONS)
    assert find_differing_files(tmp_path / "out", tmp_path / "fresh") == []


def test_run_rebuilds_only_stale_outputs(tmp_path):
    def run_pipeline(**options):
        return vwlda.run(images, directory, **SMALL_MODEL_OPTIONS | options)["reused"]

    images, directory = copy_scenes(tmp_path / "images", 5, ("coast", "street")), tmp_path / "out"
    result_types = ["predictions", "metrics", "groups", "checks", "report"]
    assert run_pipeline() == []
    previous_shards = set(directory.glob("features/shard-*"))
    assert run_pipeline() == ["codebook", "words", "model", "parts", *result_types]
    assert run_pipeline(parts=5) == ["codebook", "words"]
    (directory / "model.npz").write_bytes((directory / "model.npz").read_bytes()[:5000])
    (directory / "parts.csv").unlink()
    assert run_pipeline(parts=5) == ["codebook", "words", *result_types]
    assert run_pipeline(parts=5, max_side=128) == []
    shards = set(directory.glob("features/shard-*"))
    assert len(shards) == 1 and shards.isdisjoint(previous_shards)


def test_outputs_inside_the_image_directory_are_not_inputs(tmp_path):
    images = shutil.copytree(FORMAT_1 / "images", tmp_path / "images")
    vwlda.run(images, images / "out", **SMALL_MODEL_OPTIONS)
    vwlda.infer(images / "out" / "model.npz", images, maps=images / "maps")
    assert len(vwlda.run(images, images / "out", **SMALL_MODEL_OPTIONS)["reused"]) == len(RUN_OUTPUT_FILES)


@pytest.fixture(scope="module")
def uninterrupted_features(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted") / "features"
    vwlda.extract(SAMPLES, directory, descriptors="sift", max_side=128)
    return directory


@linux_only
@pytest.mark.parametrize(("signal_name", "exit_code"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_interrupted_extraction_resumes_to_the_same_result(signal_name, exit_code, uninterrupted_features, tmp_path):
    arguments = ["extract", SAMPLES, "--descriptor", "sift", "--max-side", "128", "--jobs", "1", "-o", tmp_path]
    process = subprocess.Popen([*CLI_COMMAND, *arguments], stderr=subprocess.DEVNULL)
    wait_until(lambda: any(tmp_path.glob("shard-*.arrow")), process)
    process.send_signal(getattr(signal, signal_name))
    assert process.wait() == exit_code
    with pytest.raises(VwldaError, match="unfinished"):
        vwlda.info(tmp_path)
    assert 0 < vwlda.extract(SAMPLES, tmp_path, descriptors="sift", max_side=128)["n_reused"] < 204
    assert vwlda.info(tmp_path) == vwlda.info(uninterrupted_features)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in uninterrupted_features.iterdir()}


@pytest.mark.parametrize("options", [{}, {"method": "gibbs"}, {"model": "constellation"}])
def test_interrupted_fit_resumes_to_the_same_bytes(options, finished_run, tmp_path, monkeypatch, caplog):
    def fit_model(name, seed=0):
        vwlda.fit(finished_run / "words.parquet", tmp_path / name, parts=6, iterations=12, seed=seed, **options)

    def save_and_interrupt(*arguments):
        saves.append(write_archive(*arguments))
        if len(saves) % 2 == 0:
            raise KeyboardInterrupt

    fit_model("uninterrupted.npz")
    saves, write_archive = [], checkpoint.write_archive
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "MIN_SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(checkpoint, "MIN_COMPUTE_SAVE_RATIO", 0)
        patch.setattr(checkpoint, "write_archive", save_and_interrupt)
        # The second checkpoint has another seed, so the fit below must ignore it.
        for name, seed in (("resumed.npz", 0), ("restarted.npz", 1)):
            with pytest.raises(KeyboardInterrupt):
                fit_model(name, seed)
    with caplog.at_level("INFO"):
        fit_model("resumed.npz")
        fit_model("restarted.npz")
    assert caplog.text.count("Resuming") == 1
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


@linux_only
def test_full_disk_preserves_the_previous_outputs(scenes, finished_run, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / "out")
    features, codebook, words = (directory / name for name in ("features", "codebook.npz", "words.parquet"))
    expected_paths = sorted(directory.rglob("*"))
    for run_command in (
        lambda: vwlda.run(scenes, directory, max_side=128),
        lambda: vwlda.learn_codebook(features, codebook, words=50),
        lambda: vwlda.words(features, codebook, words),
        lambda: vwlda.infer(directory / "model.npz", words, directory / "parts.csv"),
    ):
        with pytest.raises(VwldaError, match=r"^Cannot write"), set_resource_limit("RLIMIT_FSIZE", 4000):
            run_command()
    assert find_differing_files(finished_run, directory) == []
    assert sorted(directory.rglob("*")) == expected_paths


def test_extract_stops_early_without_enough_disk_space(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    with pytest.raises(VwldaError, match="--no-store-descriptors"):
        vwlda.extract(SAMPLES, tmp_path, jobs=1)
    assert len(list(tmp_path.glob("shard-*"))) <= 2


def test_failed_write_keeps_the_file_and_the_next_write_removes_temporary_files(tmp_path):
    path = tmp_path / "file.txt"
    path.write_text("old")
    with pytest.raises(VwldaError, match="No space left"), outputs.write_atomically(path) as temp_path:
        temp_path.write_text("partial")
        raise OSError(errno.ENOSPC, "")
    script = "import os, sys, pathlib\nfrom vwlda.io.formats.outputs import write_atomically\n"
    script += "with write_atomically(pathlib.Path(sys.argv[1])) as path: path.write_text('partial'); os._exit(0)"
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert (path.read_text(), len(list(tmp_path.iterdir()))) == ("old", 2)
    with outputs.write_atomically(path) as outer_path, outputs.write_atomically(path) as inner_path:
        outer_path.write_text("outer")
        inner_path.write_text("inner")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("outer", [path])


def test_locked_directory_rejects_another_process(scenes, tmp_path):
    with outputs.lock_output_directory(tmp_path, "run"):
        assert "Another command" in run_cli("run", scenes, "-o", tmp_path, expected_exit_code=1).stderr


@linux_only
def test_special_characters_in_names_are_escaped(tmp_path):
    labels = ["=SUM(A1)", "<b>\x1b[31m é 山", os.fsdecode(b"caf\xe9")]
    images = copy_scenes(tmp_path / os.fsdecode(b"[in\xff]"), 3)
    for original_label, label in zip(("coast", "forest", "street"), labels, strict=True):
        (images / original_label).rename(images / label)
    directory = tmp_path / os.fsdecode(b"[out\xff]")
    process = run_cli("run", images, "-o", directory, "--words", 40, "--parts", 3)
    assert "\x1b[31m" not in process.stdout + process.stderr
    assert "<b>\\x1b[31m é 山 (3)" in process.stdout
    rows = read_csv(directory / "predictions.csv")
    assert {row["label"] for row in rows} == {"'=SUM(A1)", labels[1], "caf\\xe9"}
    assert not any(cell.startswith("=") for row in rows for cell in (*row, *row.values()))


@linux_only
def test_input_over_a_limit_is_rejected_before_allocation(finished_run, tmp_path):
    """The process may allocate only 1 GiB more than it already has."""
    (tmp_path / "long.ldac").write_text("1 0:99999999999\n")
    (tmp_path / "wide.ldac").write_text("1 1000000:1\n")
    table = write_parquet(tmp_path / "t.parquet", image=["a"], word=[[2**31 - 2]])
    data_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * os.sysconf("SC_PAGE_SIZE")
    for command, input_path, options, error_type, message in (
        (vwlda.fit, tmp_path / "long.ldac", {}, VwldaError, "over the limit"),
        (vwlda.fit, tmp_path / "wide.ldac", {"parts": 4000}, VwldaError, "lower --parts"),
        (vwlda.fit, table, {}, VwldaError, "2,147,483,646"),
        (vwlda.fit, table, {"parts": 10**9}, SettingError, "--parts is 1,000,000,000"),
        (vwlda.learn_codebook, finished_run / "features", {"words": 10**9}, SettingError, "--words is 1,000,000,000"),
        (vwlda.learn_codebook, finished_run / "features", {"words": 65_000}, VwldaError, "Lower --words"),
        (vwlda.sample, finished_run / "model.npz", {"images": 10**7}, SettingError, "lower --images"),
    ):
        with pytest.raises(VwldaError, match=message) as raised, set_resource_limit("RLIMIT_DATA", data_bytes + 2**30):
            command(input_path, tmp_path / "out", **options)
        assert issubclass(raised.type, SettingError) == (error_type is SettingError)
