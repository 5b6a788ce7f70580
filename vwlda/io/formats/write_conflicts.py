"""Optimistic concurrency control for output files.

A command records the hash of each output when it checks that the file may be replaced. If the user or another command
has changed the file by the time the result is complete, both versions are kept and the command fails.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from pathlib import Path

from filelock import FileLock

from vwlda.errors import VwldaError
from vwlda.io.formats import fingerprints

# The hash of each output of the running command by resolved path, or None for a file that does not exist.
_expected_hashes: ContextVar[dict[Path, str | None]] = ContextVar("expected_hashes")


@contextmanager
def track_output_hashes() -> Iterator[None]:
    """Enable conflict detection for the enclosed command."""
    token = _expected_hashes.set({})
    try:
        yield
    finally:
        _expected_hashes.reset(token)


def record_output_hash(path: Path) -> None:
    """Record the current version of `path` as the only one that the running command may replace."""
    _expected_hashes.get({})[path.resolve()] = _hash_existing_file(path)


@contextmanager
def lock_for_replacement(path: Path, temp_path: Path) -> Iterator[None]:
    """Exclude other commands while the enclosed code renames `temp_path` to `path`.

    If `path` has changed since `record_output_hash`, rename `temp_path` to an unused name instead, and raise.
    """
    expected_hashes, resolved = _expected_hashes.get({}), path.resolve()
    if resolved not in expected_hashes:
        yield
        return
    lock_path = resolved.with_name(f".{resolved.name[:48]}.vwlda-lock")
    try:
        with FileLock(lock_path):
            if _hash_existing_file(path) not in (None, expected_hashes.pop(resolved)):
                candidates = (resolved.with_stem(f"{resolved.stem[:48]}-new-{index}") for index in count(1))
                saved_path = temp_path.rename(next(candidate for candidate in candidates if not candidate.exists()))
                raise VwldaError(
                    f"{path} was edited, or written by another command, while this command ran. It was not changed, "
                    f"and the new result is in {saved_path}. Rename or delete one of them."
                )
            yield
    finally:
        with suppress(OSError):  # On Windows, a waiting command may have the file open.
            lock_path.unlink()


def _hash_existing_file(path: Path) -> str | None:
    return fingerprints.hash_files(path) if path.is_file() else None
