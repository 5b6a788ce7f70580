"""Compact JSON encodings of numeric arrays, which assets/content.js decodes."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2.utils import htmlsafe_json_dumps

from vwlda.analysis.neighbors import select_top_k
from vwlda.core.parallel import split_range

MISSING_INDEX = -1
# Fixed-point scales: the stored integer for a value of 1. assets/content.js has the same constants.
BASIS_POINT_SCALE = 10_000
PERCENT_SCALE = 100
_INTEGER_DTYPE_LIMITS = {name: np.iinfo(name) for name in ("uint8", "int8", "uint16", "int16", "int32")}
_ROWS_PER_BLOCK = 4096

PackedArray = dict[str, Any]


def pack_integers(values: np.ndarray | Sequence[int]) -> PackedArray:
    """Round 1-D or 2-D `values`, and encode them as little-endian base64 in the narrowest integer dtype that fits."""
    values = np.asarray(values)
    values = values.round() if values.dtype.kind == "f" else values
    low, high = values.min(initial=0), values.max(initial=0)
    dtype = next(name for name, limits in _INTEGER_DTYPE_LIMITS.items() if limits.min <= low and high <= limits.max)
    data = values.astype(np.dtype(dtype).newbyteorder("<")).tobytes()
    return {"dtype": dtype, "width": values.shape[1] if values.ndim == 2 else 1, "data": encode_base64(data)}


def pack_top_k(matrix: np.ndarray, count: int, scale: float) -> dict[str, PackedArray]:
    """Pack the `count` largest values of each row of `matrix`, multiplied by `scale`, with their column indices."""
    blocks = split_range(len(matrix), _ROWS_PER_BLOCK)
    # The copy releases the full argsort of each block.
    indices = np.concatenate([select_top_k(matrix[block], count).copy() for block in blocks])
    return {"indices": pack_integers(indices), "values": pack_integers(scale * np.take_along_axis(matrix, indices, 1))}


def encode_run_lengths(label_map: np.ndarray) -> dict[str, Any]:
    """Run-length encode a 2-D `label_map` in row-major order. The result's `size` is (width, height)."""
    labels = label_map.ravel()
    is_run_start = np.ones(len(labels), bool)
    is_run_start[1:] = labels[1:] != labels[:-1]
    is_run_start[::255] = True  # Every run length then fits a uint8.
    starts = np.flatnonzero(is_run_start)
    lengths = np.diff(starts, append=len(labels))
    return {"size": label_map.shape[::-1], "values": pack_integers(labels[starts]), "lengths": pack_integers(lengths)}


def list_top_entries(values: np.ndarray, count: int, min_value: float = 0.0005) -> list[tuple[int, float]]:
    """Return (index, value to four decimals) for the `count` largest `values` that are at least `min_value`."""
    top_indices = select_top_k(values, count).tolist()
    return [(index, round(float(values[index]), 4)) for index in top_indices if values[index] >= min_value]


def encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def measure_json_size(value: Any) -> int:
    """Return the number of bytes that `value` takes in the page's JSON."""
    return len(htmlsafe_json_dumps(value, separators=(",", ":")))


def truncate_to_bytes(values: list[Any], max_bytes: float) -> list[Any]:
    """Return the longest prefix of `values` whose JSON sizes sum to at most `max_bytes`."""
    return values[: np.searchsorted(np.cumsum(list(map(measure_json_size, values))), max_bytes, "right")]
