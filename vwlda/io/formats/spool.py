"""A disk-backed matrix for per-image features that would not fit in memory."""

from pathlib import Path

import numpy as np


class DiskRowBuffer:
    """An append-only 2-D array in the file `path`. All rows must have the same length and dtype."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def append_rows(self, rows: np.ndarray) -> None:
        self._row_length, self._dtype = rows.shape[1], rows.dtype
        with self._path.open("ab") as file:
            file.write(np.ascontiguousarray(rows).data)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        """Read the rows at the integer `indices` into a new array."""
        rows = np.empty((len(indices), self._row_length), self._dtype)
        with self._path.open("rb", buffering=0) as file:
            for row, index in zip(rows, indices.tolist(), strict=True):
                file.seek(index * row.nbytes)
                file.readinto(row.data)
        return rows
