"""The hidden file in an output directory that records which files vwlda wrote, with their checksums.

It lets outputs.py distinguish unmodified outputs from the user's files, and it is the build cache of `vwlda run`. The
file is a write-ahead log of JSON lines: an entry is appended before its file is renamed to the final path, so the log
covers every output even after a crash.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from vwlda import __version__
from vwlda.io.formats import fingerprints

OUTPUT_MANIFEST_FILENAME = ".vwlda-written"
FORMAT_1_RUN_MANIFEST_FILENAME, FORMAT_1_MAP_MANIFEST_FILENAME = ".vwlda-stamps.json", ".vwlda-maps"


class OutputManifestEntry(NamedTuple):
    """One version of one output file. It is stored as a JSON list, so the field order is part of the file format."""

    relative_path: str
    file_hash: str
    file_type: str | None = None  # None in format 1.
    owner: str | None = None  # The directory type, if the command that wrote the file held the directory's lock.
    input_fingerprint: str | None = None
    summary: Any = None
    source: list[str] | None = None  # The image root and the image id of a map, from format 3.


class OutputManifest:
    """The entries of `directory`, keyed by relative path (`name`), oldest first.

    `owner` is the directory type if the caller holds the directory's lock, and None otherwise.
    """

    def __init__(self, directory: Path, owner: str | None = None) -> None:
        self.directory, self.owner = directory, owner
        self.entries: dict[str, list[OutputManifestEntry]] = defaultdict(list)
        self._pending_fingerprints: dict[str, str] = {}  # See `build_with_fingerprint`.
        legacy_entries = [entry._replace(owner=owner) for entry in _read_format_1_entries(directory)] if owner else []
        for entry in legacy_entries + _read_entries(directory / OUTPUT_MANIFEST_FILENAME):
            self.entries[entry.relative_path].append(entry)

    def get_unmodified_entry(self, name: str) -> OutputManifestEntry | None:
        """Return the newest entry whose hash matches the file, and discard the file's other entries.

        If `self.owner` is set, only the entries of that owner match.
        """
        path, entries = self.directory / name, self.entries.get(name, [])
        file_hash = _hash_file_or_symlink(path) if entries and (path.is_file() or path.is_symlink()) else None
        for entry in reversed(entries):
            if entry.file_hash == file_hash and self.owner in (None, entry.owner):
                self.entries[name] = [entry]
                return entry
        return None

    def install_file(self, temp_path: Path, name: str, file_type: str | None, source: list[str] | None = None) -> None:
        """Record the complete file at `temp_path`, and then rename it to `name`."""
        file_hash, fingerprint = _hash_file_or_symlink(temp_path), self._pending_fingerprints.pop(name, None)
        entry = OutputManifestEntry(name, file_hash, file_type, self.owner, fingerprint, source=source)
        self._append_entry(entry)
        temp_path.replace(self.directory / name)
        self.entries[name] = [entry]

    def build_if_stale(
        self, name: str, build: Callable[[Path], Any], *inputs: Any, has_summary: bool = True
    ) -> tuple[OutputManifestEntry, bool]:
        """Call `build(path)` unless the file is unmodified and this version built it from the same `inputs`.

        `build` must write through `write_atomically`. If `has_summary`, its result is stored as the entry's summary,
        and a kill just after the write leaves the file stale. Return the entry and whether the file was reused.
        """
        fingerprint = fingerprints.hash_values(__version__, inputs)
        if (entry := self.get_unmodified_entry(name)) and entry.input_fingerprint == fingerprint:
            return entry, True
        if not has_summary:
            return self.build_with_fingerprint(name, build, fingerprint), False
        summary = build(self.directory / name)
        self._append_entry(self.entries[name][-1]._replace(input_fingerprint=fingerprint, summary=summary))
        return self.entries[name][-1], False

    def build_with_fingerprint(self, name: str, build: Callable[[Path], Any], fingerprint: str) -> OutputManifestEntry:
        """Call `build(path)`, and record the input `fingerprint` before the rename, so the file is never stale."""
        self._pending_fingerprints[name] = fingerprint
        build(self.directory / name)
        return self.entries[name][-1]

    def remove_if_unmodified(self, name: str) -> bool:
        """Delete an unmodified file and the parent directories that become empty. Return whether it was deleted."""
        if not self.get_unmodified_entry(name):
            return False
        (self.directory / name).unlink()
        del self.entries[name]
        with suppress(OSError):  # rmdir fails at the first directory that is not empty.
            for parent in Path(name).parents[:-1]:
                (self.directory / parent).rmdir()
        return True

    def serialize_entries(self) -> str:
        """Return the compacted log, without obsolete entries and those of deleted files.

        It includes the files that other commands have written to a shared directory since the log was read.
        """
        stored = OutputManifest(self.directory).entries
        entries = self.entries | {name: stored[name] for name in stored if stored[name][-1].owner != self.owner}
        names = sorted(name for name in entries if os.path.lexists(self.directory / name))
        return "".join(_serialize_entry(entry) for name in names for entry in entries[name])

    def _append_entry(self, entry: OutputManifestEntry) -> None:
        self.entries[entry.relative_path].append(entry)
        # In a directory with several users, another user may own the manifest.
        with suppress(PermissionError), (self.directory / OUTPUT_MANIFEST_FILENAME).open("ab") as file:
            file.write(_serialize_entry(entry).encode())


def _hash_file_or_symlink(path: Path) -> str:
    return fingerprints.hash_values(str(path.readlink())) if path.is_symlink() else fingerprints.hash_files(path)


def _serialize_entry(entry: OutputManifestEntry) -> str:
    """Put the newline first, so that a truncated previous line cannot corrupt this one."""
    return "\n" + json.dumps(entry)


def _read_entries(path: Path) -> list[OutputManifestEntry]:
    entries = []
    with suppress(OSError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # A full disk can truncate a line.
                entries.append(OutputManifestEntry(*json.loads(line)))
    return entries


def _read_format_1_entries(directory: Path) -> list[OutputManifestEntry]:
    """Read the manifest of format 1, which has different layouts for run directories and map directories."""
    try:
        stamps = json.loads((directory / FORMAT_1_RUN_MANIFEST_FILENAME).read_bytes())
    except (OSError, ValueError):
        return _read_entries(directory / FORMAT_1_MAP_MANIFEST_FILENAME)
    return [OutputManifestEntry(name, stamp["digest"]) for name, stamp in stamps.items()]
