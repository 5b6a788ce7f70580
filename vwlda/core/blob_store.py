"""A key-value store of bytes that spills to a temporary file, so that memory does not grow with an image's size."""

import os
import threading
from collections.abc import Hashable
from tempfile import SpooledTemporaryFile

_MAX_BYTES_IN_MEMORY = 1 << 25


class SpooledBlobStore:
    """Thread-safe and append-only. Close it after use."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        self._extents: dict[Hashable, tuple[int, int]] = {}

    def __setitem__(self, key: Hashable, data: bytes) -> None:
        with self._lock:
            self._extents[key] = self._file.seek(0, os.SEEK_END), self._file.write(data)

    def __getitem__(self, key: Hashable) -> bytes:
        """Return the bytes stored under `key`, or b"" if there are none."""
        with self._lock:
            start, length = self._extents.get(key, (0, 0))
            self._file.seek(start)
            return self._file.read(length)

    def close(self) -> None:
        self._file.close()
