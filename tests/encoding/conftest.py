import pytest

from vwlda.core.parallel import open_thread_pool


@pytest.fixture(scope="module")
def single_thread():
    """Limit BLAS to one thread. Its eigensolver is very slow if its threads compete with other test processes."""
    with open_thread_pool(1):
        yield
