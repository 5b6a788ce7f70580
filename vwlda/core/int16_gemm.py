"""Matrix multiplication (GEMM) in int16, which is faster than float32 and bit-identical on every processor.

It follows the usual blocked design (Goto and van de Geijn, 2008): operands are packed into cache-sized panels, and a
micro-kernel accumulates one output tile in SIMD registers.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from vwlda.core.jit import compile_inner_kernel, compile_kernel
from vwlda.core.parallel import Executor, split_range
from vwlda.core.simd import (
    broadcast_pair,
    broadcast_scalar,
    cast_vector,
    interleave_lanes,
    load_vector,
    multiply_add_pairs,
    reduce_sum,
    store_vector,
)

# The size of the output tile that the inner kernel accumulates in registers.
GEMM_TILE_WIDTH = 16
GEMM_TILE_HEIGHT = 4
# Columns per panel. A sum of this many products of a uint8 and an int16 fits in an int32.
_PANEL_WIDTH = 256
_COLUMNS_PER_TASK = 4096


def pack_right_operand(rows: np.ndarray) -> np.ndarray:
    """Pack (n_rows, n_columns) integers for `multiply_tile`, as int16 (n_blocks, n_columns / 2, 16, 2).

    A block is 16 rows, zero-padded. One SIMD load then reads the same pair of columns from all its rows.
    """
    rows = np.pad(rows, ((0, -len(rows) % GEMM_TILE_WIDTH), (0, 0))) if len(rows) % GEMM_TILE_WIDTH else rows
    pairs = np.ascontiguousarray(rows, np.int16).view(np.int32).reshape(-1, GEMM_TILE_WIDTH, rows.shape[1] // 2)
    transposed = np.ascontiguousarray(pairs.swapaxes(1, 2))
    return transposed.view(np.int16).reshape(*transposed.shape, 2)


@compile_inner_kernel
def multiply_tile(left: np.ndarray, row: int, right: np.ndarray, block: int) -> tuple:
    """Multiply `left[row : row + 4]` by one block of the packed `right`, and return four int32 vectors."""
    length, pairs = left.shape[1], right.shape[1]
    first = second = third = fourth = broadcast_scalar(np.int32(0), GEMM_TILE_WIDTH)
    for pair in range(pairs):
        column, offset = load_vector(right, (block * pairs + pair) * 32, 32), row * length + 2 * pair
        first = first + multiply_add_pairs(column, broadcast_pair(left, offset, GEMM_TILE_WIDTH))
        second = second + multiply_add_pairs(column, broadcast_pair(left, offset + length, GEMM_TILE_WIDTH))
        third = third + multiply_add_pairs(column, broadcast_pair(left, offset + 2 * length, GEMM_TILE_WIDTH))
        fourth = fourth + multiply_add_pairs(column, broadcast_pair(left, offset + 3 * length, GEMM_TILE_WIDTH))
    return first, second, third, fourth


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix with thousands of columns, quantized to int16 and split into column panels that fit in the cache."""

    panels: np.ndarray  # int16 (n_panels * n_padded_rows, _PANEL_WIDTH)
    row_scales: np.ndarray  # float32 (n_rows,): the quantization step of each row
    n_columns: int
    squared_norms: np.ndarray = field(default_factory=lambda: np.empty(0))  # float32 (n_rows,), set by `from_bytes`

    @classmethod
    def from_bytes(cls, rows: np.ndarray, is_4bit: bool = False) -> Self:
        """Pack uint8 `rows`. With `is_4bit`, each byte holds two signed 4-bit values, the first in its high nibble."""
        n_columns = rows.shape[1] << is_4bit
        if n_padding_bytes := -n_columns % _PANEL_WIDTH >> is_4bit:
            rows = np.pad(rows, ((0, 0), (0, n_padding_bytes)))
        panels, squared_norms = _unpack_to_int16(np.require(rows, np.uint8, ["C", "W"]), is_4bit)
        return cls(panels, np.ones(len(rows), np.float32), n_columns, squared_norms)

    @classmethod
    def from_weights(cls, *matrices: np.ndarray) -> Self:
        """Pack the stacked rows of `matrices`, quantizing float rows to 16 bits.

        To avoid overflow, the result may be multiplied only with a matrix from `from_bytes`.
        """
        n_rows, n_columns = sum(map(len, matrices)), matrices[0].shape[1]
        quantized = np.zeros((n_rows + -n_rows % GEMM_TILE_WIDTH, n_columns + -n_columns % _PANEL_WIDTH), np.int16)
        row_scales, start = np.ones(n_rows, np.float32), 0
        for matrix in matrices:
            matrix_rows, start = slice(start, start + len(matrix)), start + len(matrix)
            if matrix.dtype.kind == "f":
                matrix = np.ascontiguousarray(matrix)
                row_scales[matrix_rows] = np.abs(matrix).max(axis=1).clip(1e-30) / 32767
                matrix = np.rint(matrix / row_scales[matrix_rows, None])
            quantized[matrix_rows, :n_columns] = matrix
        panels = quantized.reshape(len(quantized), -1, _PANEL_WIDTH).swapaxes(0, 1).reshape(-1, _PANEL_WIDTH)
        return cls(panels, row_scales, n_columns)

    @cached_property
    def _right_operand(self) -> np.ndarray:
        return pack_right_operand(self.panels)

    def multiply_transposed(self, other: Self) -> np.ndarray:
        """Return `self @ other.T` as float32."""
        if other.n_columns != self.n_columns:
            raise ValueError(f"Rows of {self.n_columns} columns cannot multiply rows of {other.n_columns}")
        return self._multiply_unscaled(other, lower_only=False) * other.row_scales

    def _multiply_unscaled(self, other: Self, lower_only: bool) -> np.ndarray:
        n_rows, n_panels = len(self.row_scales), -(-self.n_columns // _PANEL_WIDTH)
        products = _multiply_panels(self.panels, other._right_operand, n_panels, n_rows, lower_only)
        return products[:n_rows, : len(other.row_scales)]


def compute_gram_matrix(rows: np.ndarray, is_4bit: bool, executor: Executor) -> np.ndarray:
    """Return `rows @ rows.T` as float32, for `rows` as in `PackedMatrix.from_bytes`."""

    def compute_partial_gram(columns: slice) -> np.ndarray:
        matrix = PackedMatrix.from_bytes(rows[:, columns], is_4bit)
        return matrix._multiply_unscaled(matrix, lower_only=True)

    lower = np.zeros((len(rows), len(rows)), np.float32)
    for partial_gram in executor.map_tasks(
        compute_partial_gram, split_range(rows.shape[1], _COLUMNS_PER_TASK >> is_4bit)
    ):
        lower += partial_gram
    return np.where(np.tri(len(lower), dtype=bool), lower, lower.T)


@compile_kernel
def _unpack_to_int16(rows: np.ndarray, is_4bit: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the int16 panels of `rows`, and the squared norm of each row."""
    n_rows, bytes_per_panel = len(rows), _PANEL_WIDTH >> is_4bit
    n_padded_rows, n_panels = -(-n_rows // GEMM_TILE_WIDTH) * GEMM_TILE_WIDTH, rows.shape[1] // bytes_per_panel
    panels, squared_norms = np.empty((n_panels * n_padded_rows, _PANEL_WIDTH), np.int16), np.zeros(n_rows, np.float32)
    # Shifting a nibble to the top of its int16 and back extends its sign.
    shift_8, shift_12 = broadcast_scalar(np.int16(8), GEMM_TILE_WIDTH), broadcast_scalar(np.int16(12), GEMM_TILE_WIDTH)
    zeros = broadcast_scalar(np.int16(0), GEMM_TILE_WIDTH)
    for panel in range(n_panels):
        padding_start = (panel * n_padded_rows + n_rows) * _PANEL_WIDTH
        for offset in range(padding_start, (panel + 1) * n_padded_rows * _PANEL_WIDTH, GEMM_TILE_WIDTH):
            store_vector(panels, offset, zeros)
    for row in range(n_rows):
        for panel in range(n_panels):
            source, target = (row * n_panels + panel) * bytes_per_panel, (panel * n_padded_rows + row) * _PANEL_WIDTH
            for offset in range(0, bytes_per_panel, GEMM_TILE_WIDTH):
                values = cast_vector(load_vector(rows, source + offset, GEMM_TILE_WIDTH), np.int16)
                if is_4bit:
                    high, low = (values << shift_8) >> shift_12, (values << shift_12) >> shift_12
                    store_vector(panels, target + 2 * offset, interleave_lanes(high, low))
                else:
                    store_vector(panels, target + offset, values)
            sums = broadcast_scalar(np.int32(0), 8)
            for offset in range(target, target + _PANEL_WIDTH, GEMM_TILE_WIDTH):
                values = load_vector(panels, offset, GEMM_TILE_WIDTH)
                sums = sums + multiply_add_pairs(values, values)
            squared_norms[row] += np.float32(reduce_sum(sums))
    return panels, squared_norms


@compile_kernel
def _multiply_panels(left: np.ndarray, right: np.ndarray, n_panels: int, n_rows: int, lower_only: bool) -> np.ndarray:
    """Return the padded float32 product. With `lower_only`, tiles above the diagonal are skipped."""
    n_padded_rows, n_blocks = len(left) // n_panels, len(right) // n_panels
    sums = np.zeros((n_padded_rows, n_blocks * GEMM_TILE_WIDTH), np.float32)
    for panel in range(n_panels):
        for block in range(n_blocks):
            for row in range(block * GEMM_TILE_WIDTH * lower_only, n_rows, GEMM_TILE_HEIGHT):
                tile = multiply_tile(left, panel * n_padded_rows + row, right, panel * n_blocks + block)
                for tile_row in range(GEMM_TILE_HEIGHT):
                    offset = ((row + tile_row) * n_blocks + block) * GEMM_TILE_WIDTH
                    products = cast_vector(tile[tile_row], np.float32)
                    store_vector(sums, offset, load_vector(sums, offset, GEMM_TILE_WIDTH) + products)
    return sums
