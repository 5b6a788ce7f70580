"""Progress reporting for long loops. Nothing is shown unless the command line installs a `progress_bar_factory`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

ProgressCallback = Callable[[int], object]
ProgressBarFactory = Callable[[str, int | None, str], AbstractContextManager[ProgressCallback]]


@contextmanager
def _open_null_progress_bar(label: str, total: int | None, unit: str) -> Iterator[ProgressCallback]:
    yield lambda steps: None


progress_bar_factory: ContextVar[ProgressBarFactory] = ContextVar("progress_bar", default=_open_null_progress_bar)


def track_progress(label: str, total: int | None, unit: str = "image") -> AbstractContextManager[ProgressCallback]:
    """Return a context manager that yields `advance(n_steps)`. `total` is None if it is unknown."""
    return progress_bar_factory.get()(label, total, unit)
