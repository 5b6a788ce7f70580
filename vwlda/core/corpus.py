"""The input of every model: the tokens of many images as flat arrays with offsets, as in a CSR matrix.

A token is one occurrence of a visual word, and an image is a document.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

UNLABELLED = -1
_TOKEN_FIELDS = ("words", "positions", "parts", "objects", "quantization_errors")
_IMAGE_FIELDS = ("labels", "thumbnails")
THUMBNAIL_SIDE = 64


def compute_offsets(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return the int64 cumulative sums of `lengths`, with a leading 0."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def to_object_array(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return a 1-D object array of `arrays`. `np.array` would stack them if their shapes agree."""
    return np.fromiter(arrays, object, len(arrays))


def compute_grid_cells(positions: np.ndarray, n_columns: int, n_rows: int) -> np.ndarray:
    """Return the row-major grid cell of each (x, y) position. Positions outside the unit square are clipped."""
    x, y = (
        np.clip(positions[:, axis] * n_cells, 0, n_cells - 1).astype(np.int32)
        for axis, n_cells in enumerate((n_columns, n_rows))
    )
    return y * np.int32(n_columns) + x


@dataclass(frozen=True)
class Corpus:
    """Image i has the tokens `offsets[i]:offsets[i + 1]`, which may be none."""

    n_words: int
    offsets: np.ndarray  # int64 (n_images + 1,)
    words: np.ndarray  # int32 (n_tokens,), from 0 to n_words - 1
    positions: np.ndarray | None = None  # float32 (n_tokens, 2): x and y in the unit square
    parts: np.ndarray | None = None  # int32 (n_tokens,): topic assignments, where known
    objects: np.ndarray | None = None  # int32 (n_tokens,), where known
    labels: np.ndarray | None = None  # int32 (n_images,): a class index or UNLABELLED
    quantization_errors: np.ndarray | None = None  # uint8 (n_tokens,): 16 log2 of the distance to the word's centroid
    thumbnails: np.ndarray | None = None  # object (n_images,) of uint8 (THUMBNAIL_SIDE, THUMBNAIL_SIDE, n_bands)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def token_counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def image_indices(self) -> np.ndarray:
        """The index of each token's image."""
        return np.repeat(np.arange(len(self)), self.token_counts)

    def select_images(self, selection: np.ndarray) -> "Corpus":
        """Return the images that an index array or a boolean mask selects."""
        lengths = self.token_counts[selection]
        offsets = compute_offsets(lengths)
        # Copying slices is several times faster than indexing single tokens.
        token_ranges = [
            slice(start, start + length) for start, length in zip(self.offsets[:-1][selection], lengths, strict=True)
        ]
        token_arrays: dict[str, Any] = {
            name: np.concatenate([values[:0], *(values[token_range] for token_range in token_ranges)])
            for name in _TOKEN_FIELDS
            if (values := getattr(self, name)) is not None
        }
        arrays = {name: values[selection] for name in _IMAGE_FIELDS if (values := getattr(self, name)) is not None}
        return replace(self, offsets=offsets, **token_arrays, **arrays)

    def select_tokens(self, mask: np.ndarray) -> "Corpus":
        """Return the same images with only the tokens that `mask` selects."""
        arrays = {name: values[mask] for name in _TOKEN_FIELDS if (values := getattr(self, name)) is not None}
        return replace(self, offsets=compute_offsets(mask)[self.offsets], **arrays)

    @staticmethod
    def from_chunks(corpora: Iterable["Corpus"]) -> "Corpus":
        """Concatenate corpora that have the same vocabulary and the same optional fields."""
        chunks = list(corpora)
        arrays = {
            name: np.concatenate([getattr(chunk, name) for chunk in chunks])
            for name in (*_TOKEN_FIELDS, *_IMAGE_FIELDS)
            if getattr(chunks[0], name) is not None
        }
        offsets = compute_offsets(np.concatenate([chunk.token_counts for chunk in chunks]))
        return Corpus(chunks[0].n_words, offsets, **arrays)


# Each call starts a new pass over the same images, in batches of bounded size.
CorpusBatchFactory = Callable[[], Iterable[Corpus]]
