"""Compiled loops over tokens, for inference in the supervised models.

Token t selects the rows `left[left_rows[t]]` and `right[right_rows[t]]` of two positive float32 matrices. Their
elementwise product is the token's unnormalized posterior over parts or objects. Indices are not bounds-checked.
"""

import numpy as np

from vwlda.core.jit import compile_fastmath_kernel, compile_kernel


@compile_fastmath_kernel
def sum_normalized_products(
    left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n_images, n_columns) sums of the normalized products, and each token's normalizer.

    Image i has the tokens `offsets[i]:offsets[i + 1]`.
    """
    sums, normalizers = np.zeros((len(offsets) - 1, left.shape[1])), np.empty(len(left_rows))
    for image in range(len(sums)):
        image_sums = sums[image]
        for token in range(offsets[image], offsets[image + 1]):
            left_row, right_row = left[left_rows[token]], right[right_rows[token]]
            normalizer = np.float32(0)
            for column in range(len(image_sums)):
                normalizer += left_row[column] * right_row[column]
            normalizers[token] = normalizer
            scale = np.float32(1) / normalizer
            for column in range(len(image_sums)):
                image_sums[column] += left_row[column] * right_row[column] * scale
    return sums, normalizers


@compile_kernel
def find_argmax_products(
    left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray
) -> np.ndarray:
    """Return, for each token, the first column that maximizes the product of its two rows, as int32."""
    columns = np.empty(len(left_rows), np.int32)
    for token in range(len(columns)):
        left_row, right_row = left[left_rows[token]], right[right_rows[token]]
        # Positive floats have the same order as their bit patterns, and an integer maximum vectorizes. Each key is the
        # product's bits times 2^32 minus the column, so the low 32 bits of the negated maximum are the argmax.
        max_key = np.int64(0)
        for column in range(len(left_row)):
            product_bits = np.float32(left_row[column] * right_row[column]).view(np.int32)
            max_key = max(max_key, (np.int64(product_bits) << 32) - column)
        columns[token] = -max_key & 0xFFFFFFFF
    return columns
