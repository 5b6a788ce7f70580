"""Helpers that the end-to-end tests share."""

import csv
import importlib
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vwlda.core import progress

CLI_COMMAND = [sys.executable, "-m", "vwlda"]
SMALL_MODEL_OPTIONS = {"words": 60, "parts": 4}
RUN_OUTPUT_FILES = (
    "codebook.npz",
    "words.parquet",
    "model.npz",
    "parts.csv",
    "predictions.csv",
    "metrics.json",
    "groups.csv",
    "checks.csv",
    "report.html",
)


def run_cli(*arguments, expected_exit_code=0, env=None, **run_options):
    """Run `vwlda` in a subprocess, assert its exit code and that it printed no traceback, and return the process.

    `env` is added to the current environment. `run_options` are passed to `subprocess.run`.
    """
    command = [*CLI_COMMAND, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), **run_options)
    assert process.returncode == expected_exit_code, process.stderr
    assert "Traceback" not in process.stderr
    return process


def read_csv(path):
    """Return the rows of the CSV file `path` as dicts of strings."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_numeric_columns(path, prefix):
    """Return the columns of the CSV file `path` whose names start with `prefix`, as a 2-D float array."""
    rows = read_csv(path)
    return np.array([[float(value) for name, value in row.items() if name.startswith(prefix)] for row in rows])


def write_parquet(path, **columns):
    """Write `columns` to the Parquet file `path`, and return `path`."""
    pq.write_table(pa.table(columns), path)
    return path


def find_differing_files(first_directory, second_directory, names=RUN_OUTPUT_FILES):
    """Return those of `names` whose bytes differ between the two directories."""
    return [name for name in names if (first_directory / name).read_bytes() != (second_directory / name).read_bytes()]


def import_or_skip(module_name):
    """Import an optional dependency. If it is missing, skip the test, or fail it in CI."""
    return importlib.import_module(module_name) if os.environ.get("CI") else pytest.importorskip(module_name)


@contextmanager
def record_progress_bars():
    """Yield a list that receives `(total, completed steps)` for each progress bar that closes within the context."""
    bars = []

    @contextmanager
    def open_progress_bar(label, total, unit):
        increments = []
        yield increments.append
        bars.append((total, sum(increments)))

    token = progress.progress_bar_factory.set(open_progress_bar)
    try:
        yield bars
    finally:
        progress.progress_bar_factory.reset(token)
