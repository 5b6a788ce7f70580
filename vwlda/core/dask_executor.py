"""An `Executor` on a Dask distributed cluster whose workers share a file system with the client."""

import logging
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vwlda import __version__
from vwlda.core.parallel import Executor, Value
from vwlda.errors import VwldaError

CONNECT_TIMEOUT_SECONDS = 5
WORKER_TIMEOUT_SECONDS = 10


class _DaskExecutor(Executor):
    def __init__(self, client: Any, local_executor: Executor) -> None:
        self._client, self._local_executor = client, local_executor
        self.n_workers = sum(client.nthreads().values())

    def _submit_task(self, function: Callable[..., Value], *arguments: Any) -> Any:
        return self._client.submit(function, *arguments, key=_make_task_key(function.__name__))

    def broadcast_value(self, value: Value) -> Value:
        # Unlike scattered data, a task's result can be recomputed when a worker dies.
        return self._client.submit(_ConstantTask(value), key=_make_task_key("shared"))

    def require_shared_paths(self, *paths: os.PathLike[str]) -> None:
        for worker, missing_paths in self._client.run(_find_missing_paths, [os.fspath(path) for path in paths]).items():
            if missing_paths:
                raise VwldaError(
                    f"The worker {worker} cannot see {missing_paths[0]}. "
                    "Inputs and outputs must be on shared storage, mounted at the same path on every machine."
                )

    @property
    def local_executor(self) -> Executor:
        return self._local_executor


class _ConstantTask:
    """A task that returns a value. It keeps Dask from searching a large value for futures."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return self._value


def _make_task_key(name: str) -> str:
    return f"{name}-{uuid.uuid4().hex}"


def _find_missing_paths(paths: list[str]) -> list[str]:
    return [path for path in paths if not Path(path).exists()]


@contextmanager
def connect_to_cluster(address: str, local_executor: Executor) -> Iterator[Executor]:
    """Yield an executor for the scheduler at `address`, after checking that its workers have this vwlda version."""
    try:
        import distributed
    except ImportError as error:
        raise VwldaError(
            "--scheduler needs Dask. In vwlda's source directory, run: pip install '.[cluster]'"
        ) from error

    # Nested definitions are pickled by value, so they work on a worker with another vwlda version or none.
    def get_installed_version() -> str:
        try:
            return __import__("vwlda").__version__
        except ImportError:
            return "not installed"

    class OneThreadPerTask(distributed.WorkerPlugin):
        def setup(self, worker: Any) -> None:
            import cv2
            from threadpoolctl import threadpool_limits

            cv2.setNumThreads(1)
            threadpool_limits(1)

    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise VwldaError(
            f"No Dask scheduler answers at {address}. Start `dask scheduler`, or check the address."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, WORKER_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise VwldaError(f"The scheduler at {address} has no workers. Start `dask worker {address}`.") from error
        for worker, version in client.run(get_installed_version).items():
            if version != __version__:
                raise VwldaError(f"vwlda is {__version__} here but {version} on the worker {worker}. Match them.")
        client.register_plugin(OneThreadPerTask(), name="vwlda-threads")
        logging.getLogger(__name__).info("Running on %d workers at %s.", len(client.nthreads()), address)
        try:
            yield _DaskExecutor(client, local_executor)
        except (
            distributed.KilledWorker,
            distributed.client.FutureCancelledError,
            distributed.comm.CommClosedError,
        ) as error:
            raise VwldaError(
                f"The cluster at {address} failed ({type(error).__name__}). Restart it, and run again."
            ) from error
