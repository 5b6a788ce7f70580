"""The rules of Windows for open files, timestamps and path lengths, simulated on any platform."""

import os
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from vwlda.errors import VwldaError
from vwlda.io.formats import fingerprints, map_names, outputs
from vwlda.io.formats.map_directory import open_map_output_directory

WINDOWS_SYS = SimpleNamespace(platform="win32")


@pytest.fixture
def open_files(monkeypatch):
    """A set of paths that cannot be deleted. A lock file is in it while it is held."""
    paths, unlink = set(), os.unlink

    @contextmanager
    def hold_lock(path, **options):
        with FileLock(path, **options):
            paths.add(path)
            try:
                yield
            finally:
                paths.remove(path)

    def unlink_unless_open(path, *, dir_fd=None):
        status = os.stat(path, dir_fd=dir_fd)
        if any(os.path.samestat(status, open_path.stat()) for open_path in paths):
            raise PermissionError(path)
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(outputs, "FileLock", hold_lock)
    monkeypatch.setattr(os, "unlink", unlink_unless_open)
    return paths


def test_temporary_directory_of_a_killed_command_is_removed(tmp_path, open_files):
    with outputs.create_temp_directory(tmp_path / "model.npz") as directory:
        shutil.copytree(directory, directory.with_name(f"{directory.name}0"))
    with outputs.create_temp_directory(tmp_path / "model.npz") as directory:
        assert list(tmp_path.iterdir()) == [directory]
    assert list(tmp_path.iterdir()) == []


def test_temporary_directory_with_a_mapped_file_is_removed_by_the_next_command(tmp_path, open_files):
    with outputs.create_temp_directory(tmp_path / "model.npz") as directory:
        (directory / "shard").touch()
        open_files.add(directory / "shard")
    assert directory.exists()
    open_files.clear()
    with outputs.create_temp_directory(tmp_path / "model.npz"):
        assert not directory.exists()


@pytest.mark.parametrize(
    ("platform", "modified_age_s", "changed_age_s", "has_signature"),
    [("linux", 100, 50, True), ("win32", 100, 50, False), ("linux", 50, 100, False), ("linux", 100, 0, False)],
)
def test_signature_needs_a_reliable_change_time(platform, modified_age_s, changed_age_s, has_signature, monkeypatch):
    """On Windows, an edit that restores the modification time changes no field, so the contents must be hashed."""
    mtime, ctime = (time.time_ns() - age * 10**9 for age in (modified_age_s, changed_age_s))
    path = SimpleNamespace(stat=lambda: SimpleNamespace(st_size=5, st_mtime_ns=mtime, st_ctime_ns=ctime, st_ino=1))
    monkeypatch.setattr(fingerprints, "sys", SimpleNamespace(platform=platform))
    size, signature = fingerprints.get_size_and_signature("a.jpg", [path])
    assert (size, bool(signature)) == (5, has_signature)


def test_map_paths_are_shorter_than_260_characters(tmp_path, monkeypatch):
    monkeypatch.setattr(map_names, "sys", WINDOWS_SYS)
    image_ids = [
        "short.jpg",
        *(f"class/{character * 60}/{'x' * 190}{index}.jpg" for character in "d😀" for index in (1, 2)),
    ]
    with open_map_output_directory(tmp_path, "maps") as writer:
        stems = list(map(writer.allocate_unique_stem, image_ids))
        for stem in stems:
            writer.write_file(f"{stem}.classes-overlay.jpg", b"overlay")
    lengths = [len(str(path).encode("utf-16-le")) // 2 for path in tmp_path.rglob("*overlay.jpg")]
    assert len(lengths) == 5 and max(lengths) < 260
    assert stems[0] == "short.jpg" and {(stem[:6], Path(stem).suffix) for stem in stems[1:]} == {("class/", ".jpg")}
    with pytest.raises(VwldaError, match="260 characters"), open_map_output_directory(tmp_path / ("d" * 200), "maps"):
        pass
