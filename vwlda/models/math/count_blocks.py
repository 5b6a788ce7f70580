"""The image-by-word count matrix C, stored in blocks of images, and the matrix products of the LDA E-step on it.

A part is an LDA topic, and an image is a document. Let image i have weight t_im and word k have weight w_km for part
m. A token of word k in image i then belongs to part m with probability t_im w_km / Z_ik. With R = C / Z elementwise,
three matrix products give the normalizers Z and the expected counts P (images by parts) and F (parts by words):

    Z = t w',    P = t * (R w),    F' = w * (R' t)

A sparse block evaluates the same sums over the nonzero entries of C only.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from vwlda.core.corpus import Corpus, compute_offsets
from vwlda.core.jit import compile_fastmath_kernel, compile_kernel
from vwlda.errors import VwldaError
from vwlda.models.counts import require_table_size, require_tokens

# Block boundaries depend only on the images, not on batches or workers, so the order of summation is fixed.
MAX_BLOCK_IMAGES = 256
BLOCK_TOKEN_THRESHOLD = 1 << 21
# Dense products are faster above this fraction of nonzeros, given enough rows to amortize the operand packing of BLAS.
DENSE_BLOCK_MIN_DENSITY = 0.2
DENSE_BLOCK_MIN_IMAGES = 8
# This limit on one entry of C keeps every float32 sum and ratio far from overflow.
MAX_WORD_COUNT = 10**12
# The floor on weights whose maximum is 1. A product of two is then never a subnormal float32, which would be slow.
MIN_RELATIVE_WEIGHT = 1e-13


@compile_kernel
def _count_words(
    token_offsets: np.ndarray, tokens: np.ndarray, histogram: np.ndarray, words: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Write each image's distinct `words` and their `counts`, and return their offsets. `histogram` must be zeros."""
    offsets, stop = np.zeros(len(token_offsets), np.int64), 0
    for image in range(len(token_offsets) - 1):
        start = stop
        for word in tokens[token_offsets[image] : token_offsets[image + 1]]:
            words[stop] = word  # A repeated word is overwritten by the next one. A branch would be mispredicted.
            stop += histogram[word] == 0
            histogram[word] += 1
        for entry in range(start, stop):
            counts[entry] = histogram[words[entry]]
            histogram[words[entry]] = 0
        offsets[image + 1] = stop
    return offsets


@dataclass(frozen=True)
class WordCounts:
    """A count matrix in CSR format. Entries `offsets[i]:offsets[i + 1]` are the distinct words of image i."""

    offsets: np.ndarray  # int64 (n_images + 1,)
    words: np.ndarray  # int32 (n_entries,)
    counts: np.ndarray  # float32 (n_entries,)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @staticmethod
    def from_corpus(corpus: Corpus) -> "WordCounts":
        """Count the words of each image in `corpus`, in order of first occurrence."""
        capacity = min(len(corpus.words), len(corpus) * corpus.n_words) + 1
        words, counts = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
        # Numba would compile the kernel again for read-only arrays.
        token_offsets, tokens = np.array(corpus.offsets, np.int64), np.require(corpus.words, np.int32, ["C", "W"])
        offsets = _count_words(token_offsets, tokens, np.zeros(corpus.n_words, np.int32), words, counts)
        return WordCounts(offsets, words[: offsets[-1]], counts[: offsets[-1]])

    @staticmethod
    def from_matrix(matrix: Any) -> "WordCounts":
        """Convert a dense or SciPy sparse (n_images, n_words) `matrix`. Counts may be fractional."""
        if hasattr(matrix, "tocsr"):
            csr_matrix = matrix.tocsr(copy=True)
            csr_matrix.sum_duplicates()
            csr_matrix.eliminate_zeros()
            offsets, words, counts = csr_matrix.indptr, csr_matrix.indices, csr_matrix.data
        else:
            matrix = np.asarray(matrix)
            is_nonzero = matrix != 0
            offsets, words, counts = compute_offsets(is_nonzero.sum(1)), is_nonzero.nonzero()[1], matrix[is_nonzero]
        if not ((counts >= 0) & (counts <= MAX_WORD_COUNT)).all():
            raise VwldaError(f"Counts must be numbers from 0 to {MAX_WORD_COUNT:,}.")
        return WordCounts(offsets.astype(np.int64), words.astype(np.int32), counts.astype(np.float32))

    @staticmethod
    def from_chunks(chunks: list["WordCounts"]) -> "WordCounts":
        """Concatenate the images of `chunks`."""
        offsets = compute_offsets(np.concatenate([np.diff(chunk.offsets) for chunk in chunks]))
        words = np.concatenate([chunk.words for chunk in chunks])
        return WordCounts(offsets, words, np.concatenate([chunk.counts for chunk in chunks]))

    @property
    def image_indices(self) -> np.ndarray:
        """The row index of each entry."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def token_counts(self) -> np.ndarray:
        """The float64 number of tokens in each image."""
        token_counts, has_words = np.zeros(len(self)), np.diff(self.offsets) > 0
        token_counts[has_words] = np.add.reduceat(self.counts, self.offsets[:-1][has_words], dtype=np.float64)
        return token_counts

    def slice_images(self, start: int, stop: int) -> "WordCounts":
        entries = slice(self.offsets[start], self.offsets[stop])
        return WordCounts(self.offsets[start : stop + 1] - entries.start, self.words[entries], self.counts[entries])


def iter_block_counts(batches: Iterable[WordCounts]) -> Iterator[WordCounts]:
    """Regroup `batches` into blocks that end at MAX_BLOCK_IMAGES images or once they reach BLOCK_TOKEN_THRESHOLD."""
    chunks: list[WordCounts] = []
    n_images, n_tokens = 0, 0.0
    for batch in batches:
        start = 0
        for stop, token_count in enumerate(batch.token_counts.tolist(), 1):
            n_images += 1
            n_tokens += token_count
            if n_images == MAX_BLOCK_IMAGES or n_tokens >= BLOCK_TOKEN_THRESHOLD:
                yield WordCounts.from_chunks([*chunks, batch.slice_images(start, stop)])
                chunks, n_images, n_tokens = [], 0, 0.0
                start = stop
        chunks.append(batch.slice_images(start, len(batch)))
    if n_images:
        yield WordCounts.from_chunks(chunks)


@compile_fastmath_kernel
def _accumulate_sparse_ratios(
    offsets: np.ndarray,
    words: np.ndarray,
    counts: np.ndarray,
    image_weights: np.ndarray,
    word_weights: np.ndarray,
    image_products: np.ndarray,
    word_products: np.ndarray,
    normalizers: np.ndarray,
) -> None:
    """Add R w to `image_products`, add R' t to `word_products` unless it is empty, and write Z to `normalizers`."""
    n_parts = image_weights.shape[1]
    for image in range(len(offsets) - 1):
        for entry in range(offsets[image], offsets[image + 1]):
            word = words[entry]
            normalizer = np.float32(0)
            for part in range(n_parts):
                normalizer += image_weights[image, part] * word_weights[word, part]
            normalizers[entry] = normalizer
            ratio = counts[entry] / normalizer
            for part in range(n_parts):
                image_products[image, part] += ratio * word_weights[word, part]
            if len(word_products):
                for part in range(n_parts):
                    word_products[word, part] += ratio * image_weights[image, part]


@dataclass(frozen=True)
class CountBlock:
    """Consecutive rows of C, restricted to the words that occur in them."""

    vocabulary: np.ndarray  # int32, sorted: the word of each column
    token_counts: np.ndarray  # float64 (n_images,)
    counts: np.ndarray | WordCounts  # float32 (n_images, len(vocabulary)), dense or sparse

    def __len__(self) -> int:
        return len(self.token_counts)

    @staticmethod
    def from_word_counts(word_counts: WordCounts) -> "CountBlock":
        """Drop the unused columns of `word_counts`, and choose the dense or the sparse layout by its density."""
        is_present = np.bincount(word_counts.words) > 0
        vocabulary = np.flatnonzero(is_present).astype(np.int32)
        word_to_column = np.cumsum(is_present, dtype=np.int32) - np.int32(1)
        sparse = WordCounts(word_counts.offsets, word_to_column[word_counts.words], word_counts.counts)
        n_images, n_columns = len(sparse), len(vocabulary)
        if n_images < DENSE_BLOCK_MIN_IMAGES or len(sparse.counts) <= DENSE_BLOCK_MIN_DENSITY * n_images * n_columns:
            return CountBlock(vocabulary, sparse.token_counts, sparse)
        dense = np.zeros(n_images * n_columns, np.float32)
        dense[sparse.image_indices * n_columns + sparse.words] = sparse.counts
        return CountBlock(vocabulary, sparse.token_counts, dense.reshape(n_images, -1))

    @property
    def vocabulary_index(self) -> np.ndarray | slice:
        """`vocabulary` as an index. In the common case where every word occurs, it is a slice, which avoids a copy."""
        size = len(self.vocabulary)
        return slice(size) if size and self.vocabulary[-1] == size - 1 else self.vocabulary

    def to_word_counts(self) -> WordCounts:
        """Return the counts with their original word indices."""
        sparse = self.counts if isinstance(self.counts, WordCounts) else WordCounts.from_matrix(self.counts)
        return WordCounts(sparse.offsets, self.vocabulary[sparse.words], sparse.counts)

    def compute_ratio_products(
        self, image_weights: np.ndarray, word_weights: np.ndarray, *, with_words: bool = True, with_score: bool = True
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return R w, R' t (empty unless `with_words`) and the score sum(C log Z) (0 unless `with_score`).

        `image_weights` is t, float32 (n_images, M). `word_weights` is w, float32 (len(vocabulary), M).
        """
        word_products = np.zeros((0, word_weights.shape[1]), np.float32)
        if isinstance(self.counts, WordCounts):
            offsets, words, counts = self.counts.offsets, self.counts.words, self.counts.counts
            image_products, normalizers = np.zeros_like(image_weights), np.empty_like(counts)
            word_products = np.zeros_like(word_weights) if with_words else word_products
            _accumulate_sparse_ratios(
                offsets, words, counts, image_weights, word_weights, image_products, word_products, normalizers
            )
        else:
            counts, normalizers = self.counts, image_weights @ word_weights.T
            ratios = np.divide(counts, normalizers, out=None if with_score else normalizers)
            image_products = ratios @ word_weights
            word_products = ratios.T @ image_weights if with_words else word_products
        if not with_score:
            return image_products, word_products, 0.0
        terms = np.multiply(np.log(normalizers, out=normalizers), counts, out=normalizers)
        return image_products, word_products, float(terms.sum(dtype=np.float64))


def count_tokens(blocks: list[CountBlock]) -> float:
    return sum(float(block.token_counts.sum()) for block in blocks)


def build_count_blocks(batches: Iterable[WordCounts], n_parts: int) -> list[CountBlock]:
    """Read `batches` once into blocks. Raise VwldaError if they have no tokens, or too many images for `n_parts`."""
    blocks, n_images = [], 0
    for word_counts in iter_block_counts(batches):
        n_images += len(word_counts)
        require_table_size("lower --parts or fit on fewer images", images=n_images, parts=n_parts)
        blocks.append(CountBlock.from_word_counts(word_counts))
    require_tokens(count_tokens(blocks), n_images)
    return blocks
