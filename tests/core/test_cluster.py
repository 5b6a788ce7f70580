"""The Dask executor, with a real scheduler and worker processes on 127.0.0.1."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import vwlda
from tests.support import find_differing_files, import_or_skip
from vwlda import VwldaError
from vwlda.core import dask_executor
from vwlda.core.session import open_session

distributed = import_or_skip("distributed")

get_process_id = lambda _: os.getpid()  # noqa: E731  A lambda is pickled by value, so workers need not import the tests.


@contextmanager
def start_dask_cluster(directory, *worker_environments):
    """Start a scheduler and one worker per environment, and yield the address and the worker processes."""
    processes, scheduler_file = [], directory / "scheduler.json"

    def start_process(module, *arguments, env=None):
        command = [sys.executable, "-m", f"distributed.cli.{module}", "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", scheduler_file, *arguments]
        environment = {**os.environ, **(env or {})}
        processes.append(subprocess.Popen(command, env=environment, cwd=directory, stderr=subprocess.DEVNULL))

    try:
        start_process("dask_scheduler", "--port", "0")
        for env in worker_environments:
            start_process("dask_worker", "--no-nanny", "--nthreads", "1", "--local-directory", directory, env=env)
        with distributed.Client(scheduler_file=scheduler_file, set_as_default=False) as client:
            client.wait_for_workers(len(worker_environments), 60)
        yield json.loads(scheduler_file.read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_cluster_that_loses_workers_matches_local_run(scenes, tmp_path):
    """One worker is killed during extraction, and another during the fit."""
    output = tmp_path / "cluster"
    with start_dask_cluster(tmp_path, {}, {}, {}) as (address, workers), ThreadPoolExecutor(1) as pool:
        future = pool.submit(vwlda.run, scenes, output, scheduler=address, words=200, parts=8)
        for worker, pattern in zip(workers, ["features/shard-*.arrow", "words.parquet"], strict=False):
            while not future.done() and not any(output.glob(pattern)):
                time.sleep(0.005)
            assert not future.done(), future.result()
            worker.kill()
        future.result()
        vwlda.classify(output / "model.npz", scenes, output / "direct.csv", scheduler=address)
        with open_session(1, scheduler=address) as executor:
            assert list(executor.map_tasks(get_process_id, range(2))) == [workers[2].pid] * 2
            with pytest.raises(VwldaError, match=r"cannot see .*elsewhere"):
                executor.require_shared_paths(tmp_path / "elsewhere")
    vwlda.run(scenes, tmp_path / "local", words=200, parts=8)
    vwlda.classify(output / "model.npz", scenes, tmp_path / "local" / "direct.csv")
    assert find_differing_files(tmp_path / "local", output) == []
    assert find_differing_files(tmp_path / "local", output, ["direct.csv"]) == []


def test_worker_with_another_version_is_rejected(scenes, tmp_path):
    (tmp_path / "old" / "vwlda").mkdir(parents=True)
    (tmp_path / "old" / "vwlda" / "__init__.py").write_text("__version__ = '0.0.1'")
    with (
        start_dask_cluster(tmp_path, {"PYTHONPATH": str(tmp_path / "old")}) as (address, _),
        pytest.raises(VwldaError, match=r"0\.0\.1 on the worker"),
    ):
        vwlda.extract(scenes, tmp_path / "out", scheduler=address)


def test_unreachable_scheduler_raises(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_executor, "CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # Bound, but not listening.
        with pytest.raises(VwldaError, match="No Dask scheduler answers"):
            vwlda.extract(scenes, tmp_path / "out", scheduler=f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}")
