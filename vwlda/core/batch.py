"""In-memory rows of a word table: the metadata of each image (`ImageTable`) and its tokens (`WordBatch`)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from vwlda.core.corpus import UNLABELLED, Corpus
from vwlda.core.sub_images import merge_sub_image_groups

# XORed into a word hash that stands in for a missing pixel hash.
_NO_PIXEL_HASH_FLAG = 1
_STRING_FIELDS = ("labels", "splits", "pixel_hashes", "canonical_hashes")
_INTEGER_FIELDS = ("widths", "heights", "lefts", "tops", "image_widths", "image_heights")


def parse_pixel_hashes(pixel_hashes: Iterable[str]) -> np.ndarray:
    """Convert hexadecimal pixel hashes to a uint64 array."""
    return np.array([int(pixel_hash, 16) for pixel_hash in pixel_hashes], np.uint64)


@dataclass(frozen=True)
class ImageTable:
    """Columnar image metadata. A row is an image, or one window of a large image, whose windows are consecutive."""

    # Object arrays of str, with None for an unknown value.
    ids: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    pixel_hashes: np.ndarray  # 16 hexadecimal digits
    canonical_hashes: np.ndarray  # the pixel hash that represents the image and all its near-duplicates
    # int32 arrays in pixels of the original image after EXIF rotation, with 0 for an unknown value.
    widths: np.ndarray  # of the image, or of the window
    heights: np.ndarray
    lefts: np.ndarray  # of a window's top left corner in its image
    tops: np.ndarray
    image_widths: np.ndarray  # of the image that contains a window; 0 if the row is a whole image
    image_heights: np.ndarray

    @classmethod
    def from_columns(cls, ids: Sequence[str], **columns: Sequence) -> "ImageTable":
        """Build a table from the given columns. The other columns are unknown in every row."""
        strings = {name: np.array(columns.get(name, [None] * len(ids)), object) for name in _STRING_FIELDS}
        integers = {name: np.array(columns.get(name, [0] * len(ids)), np.int32) for name in _INTEGER_FIELDS}
        return cls(np.array(ids, object), **strings, **integers)

    def __len__(self) -> int:
        return len(self.ids)

    def select_rows(self, selection: np.ndarray) -> "ImageTable":
        return ImageTable(*(getattr(self, field.name)[selection] for field in fields(self)))

    @classmethod
    def from_chunks(cls, chunks: Sequence["ImageTable"]) -> "ImageTable":
        return cls(*(np.concatenate([getattr(chunk, field.name) for chunk in chunks]) for field in fields(cls)))

    @property
    def is_window(self) -> np.ndarray:
        return self.image_widths > 0

    @property
    def image_indices(self) -> np.ndarray:
        """The index of each row's image. The windows of one image share an index."""
        corner_keys, is_continuation = self.tops.astype(np.int64) << 32 | self.lefts, np.zeros(len(self), bool)
        is_continuation[1:] = self.is_window[1:] & (self.ids[1:] == self.ids[:-1]) & (np.diff(corner_keys) > 0)
        return np.cumsum(~is_continuation) - 1

    @property
    def image_start_rows(self) -> np.ndarray:
        """The index of each image's first row."""
        return np.flatnonzero(np.diff(self.image_indices, prepend=-1))

    def aggregate_by_image(self) -> "ImageTable":
        """Return a table with one row per image, which has the size of the whole image."""
        first_rows = self.select_rows(self.image_start_rows)
        strings: dict[str, Any] = {name: getattr(first_rows, name) for name in _STRING_FIELDS}
        widths, heights = (
            np.maximum(first_rows.widths, first_rows.image_widths),
            np.maximum(first_rows.heights, first_rows.image_heights),
        )
        return ImageTable.from_columns(
            first_rows.ids.tolist(), widths=widths.tolist(), heights=heights.tolist(), **strings
        )

    @property
    def duplicate_group_ids(self) -> np.ndarray:
        """An id shared by near-duplicates, and by the windows of one image."""
        group_ids: dict[object, int] = {}
        keys = (self.canonical_hashes[row] or self.pixel_hashes[row] or row for row in self.image_start_rows.tolist())
        return np.array([group_ids.setdefault(key, len(group_ids)) for key in keys], np.intp)[self.image_indices]

    @property
    def split_group_ids(self) -> np.ndarray:
        """An id shared by rows that must stay on one side of a split: duplicate groups, and related sub-images."""
        group_ids = merge_sub_image_groups(self.duplicate_group_ids.tolist(), self.ids.tolist(), self.labels.tolist())
        return np.unique(np.array(group_ids, np.intp), return_inverse=True)[1]

    @property
    def is_labelled(self) -> np.ndarray:
        return np.array([label is not None for label in self.labels], bool)

    @property
    def is_training(self) -> np.ndarray:
        """A mask of the training rows: all but the test split and the labelled rows of the validation split."""
        return (self.splits != "test") & ~((self.splits == "val") & self.is_labelled)

    @property
    def classes(self) -> list[str]:
        return sorted(set(self.labels[self.is_labelled]))

    def encode_labels(self, classes: Sequence[str]) -> np.ndarray:
        """Return each row's index in `classes` as int32, or UNLABELLED."""
        class_indices = {name: index for index, name in enumerate(classes)}
        return np.array([class_indices.get(label, UNLABELLED) for label in self.labels], np.int32)


@dataclass(frozen=True)
class WordBatch:
    """Some rows of a word table: their metadata, tokens and Fisher vectors."""

    rows: ImageTable
    tokens: Corpus  # with positions in pixels of the original image, as in the word table
    fisher_vectors: np.ndarray | None = None  # uint8 (n_rows, n_bytes), two 4-bit values per byte

    @classmethod
    def from_corpus(cls, rows: ImageTable, corpus: Corpus, fisher_vectors: np.ndarray | None = None) -> "WordBatch":
        """Build a batch from a `corpus` whose positions lie in the unit square."""
        return cls(rows, _rescale_positions(corpus, rows, np.multiply), fisher_vectors)

    @cached_property
    def corpus(self) -> Corpus:
        """The tokens as the models take them, with positions scaled to the unit square."""
        return _rescale_positions(self.tokens, self.rows, np.divide)

    def __len__(self) -> int:
        return len(self.rows)

    def select_rows(self, selection: np.ndarray) -> "WordBatch":
        return WordBatch(
            self.rows.select_rows(selection),
            self.tokens.select_images(selection),
            None if self.fisher_vectors is None else self.fisher_vectors[selection],
        )

    @classmethod
    def from_chunks(cls, chunks: Sequence["WordBatch"]) -> "WordBatch":
        rows = ImageTable.from_chunks([chunk.rows for chunk in chunks])
        tokens = Corpus.from_chunks(chunk.tokens for chunk in chunks)
        fisher_vectors = [chunk.fisher_vectors for chunk in chunks if chunk.fisher_vectors is not None]
        return cls(rows, tokens, np.concatenate(fisher_vectors) if fisher_vectors else None)

    @cached_property
    def index_keys(self) -> np.ndarray:
        """The uint64 (n_rows, 2) keys by which a model recognizes its training images: pixel hash and word hash."""
        keys = []
        for pixel_hash, (start, stop) in zip(self.rows.pixel_hashes, pairwise(self.tokens.offsets), strict=True):
            word_hash = xxhash.xxh3_64_intdigest(np.sort(self.tokens.words[start:stop]).astype(np.int32).data)
            keys.append((int(pixel_hash, 16) if pixel_hash else word_hash ^ _NO_PIXEL_HASH_FLAG, word_hash))
        return np.array(keys, np.uint64)

    @property
    def query_keys(self) -> np.ndarray:
        """The keys to look up among stored `index_keys`. Word hashes match only if one side has no pixel hash."""
        keys = self.index_keys.copy()
        keys[self.rows.pixel_hashes.astype(bool), 1] ^= np.uint64(_NO_PIXEL_HASH_FLAG)
        return keys


def average_by_image(rows: ImageTable, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of (n_rows, n_columns) `values` over each image's windows.

    Windows count equally in an image whose `weights` are all 0.
    """
    if not rows.is_window.any():
        return values
    clipped_weights = np.maximum(weights, 1e-9)[:, None]
    means = np.add.reduceat(values * clipped_weights, rows.image_start_rows) / np.add.reduceat(
        clipped_weights, rows.image_start_rows
    )
    return means.astype(values.dtype)


def _rescale_positions(corpus: Corpus, rows: ImageTable, operation: np.ufunc) -> Corpus:
    if corpus.positions is None:
        return corpus
    sizes = np.column_stack([rows.widths, rows.heights]).astype(np.float32)
    # np.repeat is several times faster on the pairs viewed as single int64 values.
    token_scales = np.repeat(sizes.view(np.int64).ravel(), corpus.token_counts).view(np.float32).reshape(-1, 2)
    return replace(corpus, positions=operation(corpus.positions, token_scales, out=token_scales))
