"""Terminal output. Results go to standard output, and log messages and progress bars to standard error.

File and class names are printed as plain text: control characters are escaped and no markup is interpreted. tqdm is
imported on first use, to keep it out of the startup time of `--help`.
"""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from vwlda.core import progress
from vwlda.core.messages import escape_control_chars

# The labels of the open progress bars, from the outermost.
_active_bar_labels: list[str] = []


def print_to_stderr(message: str) -> None:
    """Print `message` as one line, above any open progress bar."""
    from tqdm import tqdm

    tqdm.write(escape_control_chars(message), file=sys.stderr)


class _StderrLogHandler(logging.Handler):
    """A log handler that does not corrupt open progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        print_to_stderr(record.getMessage())


@contextmanager
def _open_progress_bar(label: str, total: int | None, unit: str) -> Iterator[progress.ProgressCallback]:
    """Show a tqdm bar and yield the function that advances it. A task with at most one step gets no bar.

    A log file keeps every redraw, so without a terminal only the outermost bar is shown, every 10 seconds.
    """
    is_terminal = sys.stderr.isatty()
    if total in (0, 1) or (_active_bar_labels and not is_terminal):
        yield lambda n_steps: None
        return
    from tqdm import tqdm

    interval_seconds = 0.1 if is_terminal else 10
    _active_bar_labels.append(label)
    try:
        with tqdm(desc=label, total=total, unit=unit, leave=not is_terminal, mininterval=interval_seconds) as bar:
            yield bar.update
    finally:
        _active_bar_labels.pop()


def configure_terminal() -> None:
    """Send the package's log messages and progress to standard error, and make printing safe in any encoding."""
    sys.stderr = sys.stderr or io.StringIO()  # It is None if the process was started with the stream closed.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("vwlda")
    logger.setLevel(logging.INFO)
    logger.handlers = [_StderrLogHandler()]
    logger.propagate = False
    progress.progress_bar_factory.set(_open_progress_bar)
