import cv2
from threadpoolctl import threadpool_info, threadpool_limits

from vwlda.core.parallel import open_thread_pool


def get_native_thread_counts():
    return {cv2.getNumThreads(), *(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")}


def test_last_overlapping_pool_restores_native_thread_counts(request):
    request.addfinalizer(lambda count=cv2.getNumThreads(): cv2.setNumThreads(count))  # noqa: B008
    cv2.setNumThreads(3)
    with threadpool_limits(3):
        before, first, second = get_native_thread_counts(), open_thread_pool(1), open_thread_pool(1)
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        during = get_native_thread_counts()
        second.__exit__(None, None, None)
        assert (during, get_native_thread_counts()) == ({1}, before)
        assert 3 in before
