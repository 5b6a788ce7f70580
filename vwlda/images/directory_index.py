"""A cache of indexes of directory listings, so that finding the files that belong to an image costs one `stat` call."""

import os
import time
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

IndexT = TypeVar("IndexT")

# A directory that changed more recently can change again without getting another timestamp, so it is not cached.
_MIN_STABLE_AGE_NS = 10**8


def get_directory_index(directory: str, build_index: Callable[[list[str]], IndexT]) -> IndexT:
    """Return `build_index(names)` for the current file names in `directory`, or for none if it cannot be listed."""
    try:
        status = os.stat(directory)  # noqa: PTH116 (a Path costs more than the call)
        if abs(time.time_ns() - status.st_mtime_ns) < _MIN_STABLE_AGE_NS:
            return _build_index.__wrapped__(directory, (), build_index)
        return _build_index(directory, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns), build_index)
    except OSError:
        return build_index([])


@lru_cache(maxsize=256)
def _build_index(directory: str, _cache_key: tuple[int, ...], build_index: Callable[[list[str]], IndexT]) -> IndexT:
    return build_index(os.listdir(directory))  # noqa: PTH208
