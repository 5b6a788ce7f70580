import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vwlda.core.int16_gemm import PackedMatrix, compute_gram_matrix
from vwlda.core.parallel import SERIAL_EXECUTOR, open_thread_pool


def unpack_reference(rows, is_4bit):
    integers = rows.astype(int)
    return (
        (np.dstack([integers // 16, integers % 16]).reshape(len(rows), 2 * rows.shape[1]) + 8) % 16 - 8
        if is_4bit
        else integers
    )


@settings(max_examples=40)
@given(st.integers(0, 37), st.integers(1, 700), st.integers(1, 20), st.booleans())
def test_products_and_norms_match_integer_arithmetic(n_rows, n_columns, n_weights, is_4bit):
    rng = np.random.default_rng(n_columns)
    packed = rng.integers(0, 256, (n_rows, n_columns), np.uint8)
    rows, values = PackedMatrix.from_bytes(packed, is_4bit), unpack_reference(packed, is_4bit)
    integers = rng.integers(-127, 128, (n_weights, values.shape[1]), np.int8)
    floats = rng.standard_normal((3, values.shape[1]), np.float32) * np.float32([[1e-6], [0], [1e4]])
    products = rows.multiply_transposed(PackedMatrix.from_weights(integers, floats))
    np.testing.assert_array_equal(products[:, :-3], values @ integers.T)
    max_error = np.abs(values).sum(axis=1)[:, None] * np.abs(floats).max(axis=1) / 60_000
    assert (np.abs(products[:, -3:] - values @ floats.T) <= max_error).all()
    np.testing.assert_allclose(rows.squared_norms, (values**2).sum(axis=1), rtol=1e-6)


def test_extreme_values_do_not_overflow():
    rows = PackedMatrix.from_bytes(np.full((1, 5000), 255, np.uint8))
    assert rows.multiply_transposed(PackedMatrix.from_weights(np.full((1, 5000), -1.0))).item() == pytest.approx(
        -255 * 5000
    )


def test_column_count_mismatch_raises():
    with pytest.raises(ValueError, match="300 columns"):
        PackedMatrix.from_bytes(np.ones((1, 300), np.uint8)).multiply_transposed(
            PackedMatrix.from_weights(np.ones((1, 600)))
        )


@pytest.mark.parametrize("is_4bit", [False, True])
def test_gram_matrix_matches_reference_at_any_thread_count(is_4bit):
    packed = np.random.default_rng(0).integers(0, 256, (53, 9000), np.uint8)
    values, gram = unpack_reference(packed, is_4bit), compute_gram_matrix(packed, is_4bit, SERIAL_EXECUTOR)
    np.testing.assert_allclose(gram, values @ values.T, rtol=1e-6)
    with open_thread_pool(3) as executor:
        np.testing.assert_array_equal(compute_gram_matrix(packed, is_4bit, executor), gram)
