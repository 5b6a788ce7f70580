"""Content hashes that serve as cache keys and checksums.

All use the 128-bit XXH3 hash, as hexadecimal text; `hash_pixels` keeps 64 bits. It detects changes and corruption,
but is not cryptographic.
"""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import xxhash

# The coarsest timestamp resolution of a common file system. A newer file can change without changing its timestamps.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9


@dataclass(frozen=True)
class SourceFileInfo:
    """The hashes and dimensions measured when an image or window is decoded.

    A shard stores them with the features, so that `extract` can recognize an unchanged file, even under another name.
    """

    file_hash: str
    file_size: int  # In bytes.
    stat_signature: str  # See `get_size_and_signature`. Empty if the timestamps are unreliable.
    pixel_hash: str
    width: int
    height: int
    n_frames: int

    STORED_KEYS: ClassVar = {
        "file_hash": "digest",
        "file_size": "size",
        "stat_signature": "signature",
        "pixel_hash": "content",
        "width": "width",
        "height": "height",
        "n_frames": "frames",
    }


def hash_values(*values: Any) -> str:
    """Hash JSON-serializable `values`. The order of dict keys has no effect."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def hash_buffers(*buffers: Any) -> str:
    """Hash the concatenated bytes of contiguous `buffers`."""
    hasher = xxhash.xxh3_128()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.hexdigest()


def hash_arrays(arrays: dict[str, np.ndarray]) -> str:
    """Hash the key, dtype, shape and data of every array."""
    summaries = {key: (array.dtype.str, array.shape, hash_buffers(array.tobytes())) for key, array in arrays.items()}
    return hash_values(summaries)


def hash_files(*paths: Path) -> str:
    """Return `hash_buffers` of the contents of the files, reading 1 MiB at a time."""
    hasher = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()


def hash_pixels(pixels: np.ndarray) -> str:
    """Hash the preprocessed `pixels` of an image. The file's name, metadata and lossless encoding have no effect."""
    return hash_buffers(repr(pixels.shape).encode(), pixels)[:16]


def get_size_and_signature(image_id: str, paths: list[Path]) -> tuple[int, str]:
    """Return the total size of `paths` in bytes, and a hash of `image_id` and their status fields.

    The hash changes with a file even if its size and modification time are restored. It is empty, so that the contents
    must be hashed, if a file changed too recently or `st_ctime` is not the time of its last change. On Windows, and on
    some of its file systems elsewhere, `st_ctime` is the creation time.
    """
    statuses, max_time_ns = [path.stat() for path in paths], time.time_ns() - _TIMESTAMP_RESOLUTION_NS
    is_stable = sys.platform != "win32" and all(
        status.st_mtime_ns <= status.st_ctime_ns < max_time_ns for status in statuses
    )
    fields = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino) for status in statuses]
    return sum(status.st_size for status in statuses), hash_values(image_id, *fields) if is_stable else ""
