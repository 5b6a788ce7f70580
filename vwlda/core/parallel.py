"""An ordered parallel map with bounded memory, over threads or a Dask cluster.

Callers split work into blocks whose size does not depend on the number of workers, and combine the results in block
order. With BLAS limited to one thread, results are therefore bit-identical at any `--jobs`.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import OpenBLASController, ThreadpoolController

from vwlda import limits
from vwlda.options.declaration import require_range

Value = TypeVar("Value")

_MMAP_THRESHOLD_BYTES = 31 << 20


class Executor:
    """Runs tasks serially in the calling thread. Subclasses run them on threads or on a cluster."""

    n_workers = 1

    def _submit_task(self, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
        future: Future[Value] = Future()
        future.set_result(function(*arguments))
        return future

    def map_tasks(self, function: Callable[..., Value], *iterables: Iterable[Any]) -> Iterator[Value]:
        """Yield results in order, as the built-in `map` does, with at most two pending tasks per worker.

        On a cluster, `function` must be defined at module level and must not modify its arguments.
        """
        pending: deque[Future[Value]] = deque()
        try:
            for arguments in zip(*iterables, strict=False):
                pending.append(self._submit_task(function, *arguments))
                if len(pending) >= 2 * self.n_workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def broadcast_value(self, value: Value) -> Value:
        """Send a large value to the workers once. The returned handle is valid only as an argument in `map_tasks`."""
        return value

    def require_shared_paths(self, *paths: os.PathLike[str]) -> None:
        """Raise VwldaError unless every worker can access `paths`."""

    @property
    def local_executor(self) -> "Executor":
        """The executor within this process, for tasks that are closures or write to shared arrays."""
        return self


class _ThreadExecutor(Executor):
    def __init__(self, pool: ThreadPoolExecutor, n_workers: int) -> None:
        self._pool, self.n_workers = pool, n_workers

    def _submit_task(self, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
        return self._pool.submit(function, *arguments)


class DeferredExecutor(Executor):
    """Runs tasks serially until `is_awaited` is set, and on the thread pool from then on."""

    def __init__(self, thread_executor: Executor) -> None:
        self._thread_executor, self.n_workers, self.is_awaited = thread_executor, thread_executor.n_workers, False

    def _submit_task(self, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
        return (self._thread_executor if self.is_awaited else SERIAL_EXECUTOR)._submit_task(function, *arguments)


SERIAL_EXECUTOR = Executor()


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _NativeThreadLimiter:
    """Limits the process-wide thread counts of BLAS and OpenCV. The last of overlapping calls restores them."""

    def __init__(self) -> None:
        self._lock, self._n_active_calls = threading.Lock(), 0
        self._restore_callbacks: dict[str, Callable[[], Any]] = {}

    @contextmanager
    def _lock_thread_limits(self) -> Iterator[None]:
        with self._lock:
            yield
            OpenBLASController.clear_controlling_thread()  # Otherwise threadpoolctl ignores other threads' changes.

    @contextmanager
    def limit_to_one_thread(self) -> Iterator[None]:
        import cv2

        controller = ThreadpoolController()
        with self._lock_thread_limits():
            self._n_active_calls += 1
            self._restore_callbacks.setdefault("opencv", partial(cv2.setNumThreads, cv2.getNumThreads()))
            cv2.setNumThreads(1)
            for blas in controller.select(user_api="blas").lib_controllers:
                self._restore_callbacks.setdefault(blas.filepath, partial(blas.set_num_threads, blas.num_threads))
                blas.set_num_threads(1)
        try:
            with controller.select(user_api="openmp").limit(limits=1):  # OpenMP's limit is per thread.
                yield
        finally:
            with self._lock_thread_limits():
                self._n_active_calls -= 1
                while self._restore_callbacks and not self._n_active_calls:
                    self._restore_callbacks.popitem()[1]()


_NATIVE_THREAD_LIMITER = _NativeThreadLimiter()


@contextmanager
def open_thread_pool(jobs: int | None = None) -> Iterator[Executor]:
    """Yield an executor of `jobs` threads, by default one per core. OpenCV and loaded BLAS libraries get one each."""
    require_range("--jobs", jobs, 1, limits.MAX_JOBS)
    n_workers = jobs or count_available_cores()
    # Freeing one large block raises glibc's dynamic mmap threshold, so later blocks are reused and not unmapped.
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)
    pool = ThreadPoolExecutor(n_workers)
    try:
        with _NATIVE_THREAD_LIMITER.limit_to_one_thread():
            yield _ThreadExecutor(pool, n_workers) if n_workers > 1 else SERIAL_EXECUTOR
    except KeyboardInterrupt:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    except Exception:
        pool.shutdown(cancel_futures=True)
        raise
    else:
        pool.shutdown()


def split_range(total: int, block_size: int) -> list[slice]:
    """Split `range(total)` into consecutive slices of at most `block_size` elements."""
    return [slice(start, min(start + block_size, total)) for start in range(0, total, block_size)]
