import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info

from vwlda.core.progress import track_progress
from vwlda.core.session import get_executor, open_session, run_in_background


def get_session_blas_thread_counts():
    with open_session(1):
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_is_limited_from_any_calling_thread():
    with ThreadPoolExecutor(1) as other_thread:
        for _ in range(2):
            assert (
                get_session_blas_thread_counts() == other_thread.submit(get_session_blas_thread_counts).result() == {1}
            )


@pytest.mark.parametrize("jobs", [1, 3])
def test_background_task_returns_result_or_raises(jobs):
    with open_session(jobs):
        with run_in_background(lambda: list(get_executor().map_tasks(abs, range(-50, 0)))) as get_result:
            assert get_result() == list(range(50, 0, -1))
        with pytest.raises(ZeroDivisionError), run_in_background(lambda: 1 / 0) as get_result:
            get_result()


def test_background_task_is_cancelled_when_caller_raises():
    started, ended = threading.Event(), threading.Event()

    def run_forever():
        with track_progress("Waiting", None) as advance:
            try:
                while True:
                    started.set()
                    advance(1)
            finally:
                ended.set()

    with pytest.raises(KeyError), open_session(2), run_in_background(run_forever):
        assert started.wait(60)
        raise KeyError
    assert ended.is_set()
