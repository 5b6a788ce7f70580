"""The command-line interface, which is the only code that prints.

This module is the process entry point and maps exceptions to exit statuses. `app` builds the Typer application from
the table in `commands`, `help_text` holds the layout of `--help`, and `summaries` formats the results.
"""

import gc
import os
import sys
from collections.abc import Sequence

import typer

from vwlda.cli.app import app
from vwlda.cli.terminal import configure_terminal, print_to_stderr
from vwlda.errors import SettingError, VwldaError

EXIT_FAILURE = 1
EXIT_USAGE_ERROR = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT.


def run_command_line(arguments: Sequence[str] | None = None) -> int:
    """Run `vwlda` with `arguments` (by default `sys.argv[1:]`) in this process, and return the exit status.

    An error that the user can correct is printed as one line of plain text, without a traceback.
    """
    exit_status = EXIT_FAILURE
    try:
        # Outside standalone mode, Typer raises usage errors instead of formatting them with Rich.
        return app(arguments, prog_name="vwlda", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return EXIT_INTERRUPTED
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        message = error.format_message() + (f" (see `{context.command_path} --help`)" if context else "")
        exit_status = error.exit_code
    except VwldaError as error:
        message = str(error)
        exit_status = EXIT_USAGE_ERROR if isinstance(error, SettingError) else EXIT_FAILURE
    except OSError as error:
        message = f"{error.filename or 'Input or output'}: {error.strerror or error}. Check the path and the disk."
    except MemoryError:
        message = "Out of memory. Lower --jobs, --words, --parts or --max-side."
    print_to_stderr(f"Error: {message}")
    return exit_status


def main() -> None:
    """Configure the process, run the command line and exit."""
    # vwlda has its own thread pool. Idle BLAS threads would busy-wait beside it and slow the startup.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing numba allocates many objects and no garbage. At the default threshold, garbage collection would take a
    # third of the time of a short command.
    gc.set_threshold(200_000)
    configure_terminal()
    exit_status = run_command_line()
    if exit_status == EXIT_INTERRUPTED:
        print_to_stderr("Interrupted. No file is partially written, and `run` and `extract` will resume.")
        sys.stdout.flush()
        os._exit(exit_status)  # A normal exit would wait for worker threads that are in a kernel or a decoder.
    gc.freeze()  # Skips the garbage collection at interpreter shutdown.
    sys.exit(exit_status)
