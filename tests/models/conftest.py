"""Fixtures for all model tests."""

import pytest

from vwlda.core.parallel import open_thread_pool


@pytest.fixture(autouse=True, scope="module")
def single_blas_thread():
    """Limit BLAS to one thread, as every command does. Bit-for-bit comparisons depend on it."""
    with open_thread_pool(1):
        yield
