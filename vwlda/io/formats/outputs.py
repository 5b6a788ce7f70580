"""Atomic writes, directory locks and overwrite protection for the outputs of every command.

An output may only replace an unmodified output of the same type, according to the directory's `OutputManifest`. A file
that the manifest does not list is identified by its declared type, and is only replaced if the user passed its path.
Empty files and corrupt tables or archives may always be replaced. write_conflicts.py protects a file that changes
between this check and the write.
"""

import glob
import os
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vwlda.errors import SettingError, VwldaError
from vwlda.io.datasets.directory_scan import OUTPUT_MARKER_FILE
from vwlda.io.formats import fingerprints
from vwlda.io.formats.file_types import PARQUET_MAGIC, read_declared_file_type, read_file_prefix
from vwlda.io.formats.output_manifest import (
    FORMAT_1_MAP_MANIFEST_FILENAME,
    FORMAT_1_RUN_MANIFEST_FILENAME,
    OUTPUT_MANIFEST_FILENAME,
    OutputManifest,
)
from vwlda.io.formats.output_suffixes import require_directory_name, require_matching_suffix
from vwlda.io.formats.write_conflicts import lock_for_replacement, record_output_hash

_LOCK_FILENAME = ".vwlda-lock"
# Created once a temporary directory is locked, so that cleanup cannot remove one that is about to be locked.
_LOCK_ACQUIRED_FILENAME = "held"
# The manifests of the shared directories that this process has locked, by resolved path.
_locked_manifests: dict[Path, OutputManifest] = {}


def require_writable_output(output: Path | None, file_type: str, *inputs: Path | None) -> None:
    """Raise if `output` is one of `inputs`, has another format's suffix, or is a file that `file_type` may not replace.

    `output` is None for an optional output that was not requested.
    """
    if output is None:
        return
    for path in filter(None, inputs):
        if output.resolve() == path.resolve() or (output.exists() and path.exists() and output.samefile(path)):
            raise VwldaError(f"{output} is named twice: it would replace an input or another output. Rename it.")
    require_matching_suffix(output, file_type)
    record_output_hash(output)
    require_replaceable(output, file_type, _get_parent_manifest(output), output.resolve().name)


def require_replaceable(path: Path, file_type: str, manifest: OutputManifest, name: str) -> None:
    """Raise unless a `file_type` output may be written to `path`, whose key in `manifest` is `name`."""
    if not path.exists():
        return
    if not path.is_file():
        raise VwldaError(f"{path} is a directory or a device. Pass the path of a file to write.")
    if entry := manifest.get_unmodified_entry(name):
        has_same_type = entry.file_type in (None, file_type)
        reason = None if has_same_type else f"is a {entry.file_type} file, not a {file_type} file"
    elif name in manifest.entries:
        reason = "has been edited, or replaced by another command, since it was written"
    elif read_declared_file_type(path) == file_type or _has_format_1_checksum(path):
        reason = "was written by another command" if manifest.owner else None
    else:
        reason = f"is not a {file_type} file that vwlda wrote"
    if reason and not _is_empty_or_corrupt(path):
        raise VwldaError(f"{path} exists, and {reason}. It was not changed: rename or delete it, or write elsewhere.")


def _get_parent_manifest(path: Path) -> OutputManifest:
    directory = path.resolve().parent
    return _locked_manifests.get(directory) or OutputManifest(directory)


def _has_format_1_checksum(path: Path) -> bool:
    """Return whether `path` matches the hidden checksum file that format 1 stores next to it."""
    with suppress(OSError):
        return path.with_name(f".{path.name}.vwlda").read_bytes() == fingerprints.hash_files(path).encode()
    return False


def _is_empty_or_corrupt(path: Path) -> bool:
    """Return whether `path` is empty, or is an unreadable Parquet file or vwlda archive."""
    import pyarrow.parquet as pq

    prefix = read_file_prefix(path)
    try:
        with path.open("rb") as file:
            if prefix.startswith(PARQUET_MAGIC):
                pq.read_metadata(file)
            elif prefix.startswith(b"PK") and read_declared_file_type(path):
                return zipfile.ZipFile(file).testzip() is not None
    except (OSError, ValueError, zipfile.BadZipFile):
        return True
    return not prefix


def require_writable_table(output: Path | None, file_type: str, *inputs: Path | None) -> None:
    """Apply `require_writable_output`, and also require the suffix of a table format."""
    if output and output.suffix.lower() not in (".csv", ".parquet"):
        raise SettingError(f"{output} must end in .csv or .parquet, which selects the format.")
    require_writable_output(output, file_type, *inputs)


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError into a VwldaError that names the output `path`."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise VwldaError(f"Cannot write {path}: {reason}. Free disk space, or choose another path.") from error


@contextmanager
def create_temp_directory(output: Path | None = None) -> Iterator[Path]:
    """Yield a hidden directory next to `output`, or else in the system's temporary directory, and delete it on exit.

    The directory is locked while in use. Unlocked ones of the same `output` belong to killed processes and are deleted.
    """
    # A directory for outputs is not private, because on Windows a moved file keeps the permissions that it inherited.
    mode = 0o700 if output is None else 0o777
    output = Path(tempfile.gettempdir(), "vwlda") if output is None else output.resolve()
    prefix = f".{output.name[:48]}.vwlda-"
    with wrap_write_errors(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_directories(output.parent, glob.escape(prefix))
        directory = output.with_name(prefix + secrets.token_hex(6))
        directory.mkdir(mode)
    try:
        with FileLock(directory / _LOCK_FILENAME):
            (directory / _LOCK_ACQUIRED_FILENAME).touch()
            yield directory
    finally:
        _remove_temp_directory(directory)


def _remove_abandoned_directories(parent: Path, prefix_glob: str) -> None:
    """Delete the unlocked temporary directories in `parent` whose names start with `prefix_glob`."""
    for marker in list(parent.glob(f"{prefix_glob}*/{_LOCK_ACQUIRED_FILENAME}")):
        with suppress(OSError):  # It includes the Timeout of a directory that is in use.
            # The lock is released first, because Windows cannot remove a directory that holds an open file.
            with FileLock(marker.parent / _LOCK_FILENAME, blocking=False):
                pass
            _remove_temp_directory(marker.parent)


def _remove_temp_directory(directory: Path) -> None:
    """Delete `directory`. If an open file prevents that, as on Windows, mark it for deletion by a later command."""
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        (directory / _LOCK_ACQUIRED_FILENAME).touch()


@contextmanager
def write_atomically(path: Path, file_type: str | None = None) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    Pass `file_type` to record the file in the directory's manifest. That is necessary for files that users edit, and
    for formats that do not declare their type.
    """
    with create_temp_directory(path) as temp_directory, wrap_write_errors(path):
        temp_path = temp_directory / "new"
        yield temp_path
        with temp_path.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temp_path)
        with lock_for_replacement(path, temp_path):
            manifest, name = _get_parent_manifest(path), path.resolve().name
            if file_type or name in manifest.entries or (manifest.owner and not name.startswith(".")):
                manifest.install_file(temp_path, name, file_type or read_declared_file_type(temp_path))
            else:
                temp_path.replace(path.resolve())


@contextmanager
def lock_output_directory(
    directory: Path, directory_type: str, *inputs: Path | None, is_shared: bool = False
) -> Iterator[OutputManifest]:
    """Lock `directory` against other commands, and yield its manifest.

    The directory must be new, empty or a previous output of `directory_type`, and must not contain any of `inputs`. If
    `is_shared`, it may contain inputs and other files, and the caller must check every path before writing to it.
    """
    resolved = directory.resolve()
    for path in filter(None, inputs):
        if path.resolve() == resolved or (not is_shared and path.resolve().is_relative_to(resolved)):
            raise VwldaError(f"{directory} contains the input {path}. Write to another directory.")
    if directory.exists() and not directory.is_dir():
        raise VwldaError(f"{directory} is a file. Pass a directory to write into.")
    require_directory_name(directory, *inputs)
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        existing_type = read_declared_file_type(directory)
        is_empty = all(child.name.startswith(".") for child in directory.iterdir())
        if existing_type != directory_type and (existing_type or not (is_empty or is_shared)):
            raise VwldaError(f"{directory} is not empty, and is not a vwlda {directory_type} directory. Use a new one.")
        lock = FileLock(directory / _LOCK_FILENAME, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise VwldaError(f"Another command is writing {directory}. Wait, or use another directory.") from None
    try:
        _remove_abandoned_directories(directory, ".*.vwlda-")  # They may hold data of deleted images.
        if is_empty and not existing_type:
            with write_atomically(directory / OUTPUT_MARKER_FILE) as temp_path:
                temp_path.write_text(f"{directory_type}\n", encoding="utf-8")
        manifest = OutputManifest(directory, directory_type)
        if is_shared:
            _locked_manifests[resolved] = manifest
        yield manifest
        write_compacted_manifest(manifest)
    finally:
        _locked_manifests.pop(resolved, None)
        lock.release()


def write_compacted_manifest(manifest: OutputManifest) -> None:
    """Replace the log of a locked directory, and any manifest of format 1, with the entries that are still valid."""
    path = manifest.directory / OUTPUT_MANIFEST_FILENAME
    if manifest.entries or path.exists():
        with write_atomically(path) as temp_path:
            temp_path.write_bytes(manifest.serialize_entries().encode())
    for name in (FORMAT_1_RUN_MANIFEST_FILENAME, FORMAT_1_MAP_MANIFEST_FILENAME):
        (manifest.directory / name).unlink(missing_ok=True)
