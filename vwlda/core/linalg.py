"""Row-wise operations on float32 matrices: normalization, RBF kernels and sums by group."""

import cv2
import numpy as np
from numpy.typing import DTypeLike

from vwlda.core.jit import compile_kernel

# Products of two float32 weights above exp(this) are not subnormal. Arithmetic on subnormal numbers is very slow.
MIN_FLOAT32_LOG = -30


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scale the vectors along the last axis to unit L2 norm. Zero vectors stay zero."""
    return rows / np.maximum(np.sqrt(np.vecdot(rows, rows)), np.float32(1e-12))[..., None]


def compute_clipped_exp(exponents: np.ndarray) -> np.ndarray:
    """Return the exponential of 2-D `exponents`, clipped to [MIN_FLOAT32_LOG, 0], in place.

    OpenCV's `exp` is several times faster than numpy's.
    """
    return cv2.exp(exponents.clip(MIN_FLOAT32_LOG, 0, out=exponents), exponents) if exponents.size else exponents


def compute_rbf_kernel(points: np.ndarray, other_points: np.ndarray) -> np.ndarray:
    """Return the (n_points, n_other_points) Gaussian kernel exp(-distance^2 / 2)."""
    return compute_clipped_exp(
        augment_for_distance(points) @ augment_for_distance(other_points, is_right_operand=True).T
    )


def augment_for_distance(points: np.ndarray, is_right_operand: bool = False) -> np.ndarray:
    """Append two coordinates, so that the dot product of a left and a right operand is -distance^2 / 2."""
    rows = np.ones((*points.shape[:-1], points.shape[-1] + 2), np.float32)
    rows[..., :-2], rows[..., -1 if is_right_operand else -2] = points, np.einsum("...i,...i", points, points) / -2
    return rows


def sum_by_group(
    groups: np.ndarray,
    rows: np.ndarray,
    n_groups: int,
    row_indices: np.ndarray | None = None,
    dtype: DTypeLike = np.float32,
) -> np.ndarray:
    """Return the (n_groups, n_columns) sums of `rows` by group, accumulated in `dtype`.

    Entry i of `groups` is the group of `rows[row_indices[i]]`, or of `rows[i]` without `row_indices`. Rows other than
    uint8 are read as float32.
    """
    sums = np.zeros((n_groups, rows.shape[1]), dtype)
    row_indices = np.arange(len(groups)) if row_indices is None else row_indices.astype(np.intp)
    rows = np.require(rows, np.uint8 if rows.dtype == np.uint8 else np.float32, ["C", "W"])
    _accumulate_rows(sums, groups.astype(np.intp), rows, row_indices)
    return sums


@compile_kernel
def _accumulate_rows(sums: np.ndarray, groups: np.ndarray, rows: np.ndarray, row_indices: np.ndarray) -> None:
    for index in range(len(groups)):
        group_sum, row = sums[groups[index]], rows[row_indices[index]]
        for column in range(len(row)):
            group_sum[column] += row[column]
