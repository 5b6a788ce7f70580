"""Measurement of wall time and peak memory, and the records that the benchmark table is built from."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

ResultT = TypeVar("ResultT")

VWLDA = [sys.executable, "-m", "vwlda"]
# A child inherits the peak memory of the process that forks it, so commands are started from this small one.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Measurement(NamedTuple):
    """The wall time and output quality of one implementation. None leaves the table cell empty."""

    seconds: float | None = None
    quality: str | float | None = None


class Comparison(NamedTuple):
    """One row of the benchmark table."""

    task: str
    peer_name: str
    peer: Measurement
    vwlda: Measurement


class CommandResult(NamedTuple):
    """The wall time, peak resident memory and standard output of a subprocess."""

    seconds: float
    gigabytes: float
    output: str


def measure_call(function: Callable[[], ResultT], n_repeats: int = 1) -> tuple[float, ResultT]:
    """Call `function` `n_repeats` times. Return the minimum wall time in seconds, and the last result."""
    durations = []
    for _ in range(n_repeats):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return min(durations), result


def measure_command(*arguments: object) -> CommandResult:
    """Run a command in a subprocess. Raise RuntimeError with the end of its standard error if it fails."""
    os.sync()  # Pending writes of previous work must not count toward this command.
    process = subprocess.run([sys.executable, "-c", _LAUNCHER, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr[-2000:])
    *output_lines, usage = process.stdout.splitlines()
    seconds, max_rss = map(float, usage.split())
    max_rss_bytes = max_rss if sys.platform == "darwin" else max_rss * 1024
    return CommandResult(seconds, max_rss_bytes / 1e9, "\n".join(output_lines))
