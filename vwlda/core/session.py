"""The executor and device of the running command, in a context variable so that functions need not pass them on."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar, copy_context

from vwlda.core.parallel import SERIAL_EXECUTOR, DeferredExecutor, Executor, Value, open_thread_pool
from vwlda.core.progress import progress_bar_factory
from vwlda.options.common import DEFAULT_DEVICE

# Worker threads do not inherit this, so a nested `map_tasks` runs serially and cannot deadlock the pool.
_current_session: ContextVar[tuple[Executor, str]] = ContextVar("session", default=(SERIAL_EXECUTOR, DEFAULT_DEVICE))


def get_executor() -> Executor:
    return _current_session.get()[0]


def get_device() -> str:
    return _current_session.get()[1]


@contextmanager
def open_session(
    jobs: int | None = None, device: str = DEFAULT_DEVICE, scheduler: str | None = None
) -> Iterator[Executor]:
    """Set the executor and device for the enclosed code, and yield the executor.

    It is a pool of `jobs` threads or, with `scheduler`, a Dask cluster whose `local_executor` is that pool.
    """
    with ExitStack() as stack:
        executor = stack.enter_context(open_thread_pool(jobs))
        if scheduler is not None:
            from vwlda.core.dask_executor import connect_to_cluster

            executor = stack.enter_context(connect_to_cluster(scheduler, executor))
        stack.callback(_current_session.reset, _current_session.set((executor, device)))
        yield executor


@contextmanager
def run_in_background(task: Callable[[], Value]) -> Iterator[Callable[[], Value]]:
    """Run `task` on a background thread, and yield `get_result()`.

    `task` runs serially until `get_result()` is called, and then uses the thread pool. It shows no progress bar.
    Leaving the context cancels it at its next progress update. With one thread or a cluster, `get_result` is `task`
    itself.
    """
    executor = get_executor()
    if executor.n_workers == 1 or executor.local_executor is not executor:
        yield task
        return
    deferred_executor, is_cancelled, context = DeferredExecutor(executor), threading.Event(), copy_context()

    def raise_if_cancelled(n_steps: int) -> None:
        if is_cancelled.is_set():
            raise CancelledError

    def get_result() -> Value:
        deferred_executor.is_awaited = True
        return future.result()

    context.run(_current_session.set, (deferred_executor, get_device()))
    context.run(progress_bar_factory.set, lambda label, total, unit: nullcontext(raise_if_cancelled))
    with ThreadPoolExecutor(1) as background_pool:
        future = background_pool.submit(context.run, task)
        try:
            yield get_result
        finally:
            is_cancelled.set()
