"""The token counts n[class, cell, word], which are sufficient statistics of every supervised model, and their E-step.

A token of word k in row (c, g) belongs to part (topic) m with probability B_cgm lambda_mk / Z_cgk, where B_cgm =
Pr(cell g, part m | class c) and Z = B lambda. This is the E-step of LDA (see `math.count_blocks`), with the rows as
documents. With R = n / Z and D = R lambda', the expected counts are

    F = lambda * (B' R)    by part and word,        B * D    by class, cell and part.

Unlabelled images form an additional pseudo-class, whose weights are dropped after the fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vwlda.core.corpus import UNLABELLED, Corpus
from vwlda.core.parallel import split_range
from vwlda.errors import VwldaError
from vwlda.models.base import TrainingContext
from vwlda.models.math.count_blocks import CountBlock, WordCounts
from vwlda.models.supervised.grid import FINEST_RESOLUTION, PositionGrid, compute_margin_histogram, to_float32_weights

# The number of nonempty (class, cell) rows in one task of the E-step.
CLASS_TABLE_BLOCK_ROWS = 512


def get_corpus_labels(corpus: Corpus) -> np.ndarray:
    return np.full(len(corpus), UNLABELLED, np.int32) if corpus.labels is None else corpus.labels


def compute_token_class_rows(corpus: Corpus, n_class_rows: int) -> np.ndarray:
    """Return each token's class index, which is `n_class_rows` - 1 in an unlabelled image."""
    labels = get_corpus_labels(corpus)
    return np.where(labels == UNLABELLED, n_class_rows - 1, labels).repeat(corpus.token_counts)


def require_vocabulary(corpus: Corpus, n_words: int) -> None:
    """Raise VwldaError unless `corpus` has a vocabulary of `n_words`, and all of its words are in that range."""
    if corpus.n_words != n_words or (len(corpus.words) and not 0 <= corpus.words.min() <= corpus.words.max() < n_words):
        raise VwldaError(f"The words are not from the model's {n_words:,}; make them with the model's codebook.")


def iter_masked_batches(context: TrainingContext, image_mask: np.ndarray) -> Iterator[tuple[Corpus, np.ndarray]]:
    """Yield each training batch with its slice of `image_mask`, which covers all training images."""
    start = 0
    for batch in context.batches():
        yield batch, image_mask[start : start + len(batch)]
        start += len(batch)


@dataclass(frozen=True)
class TrainingSetStats:
    """The results of a first pass over the training images, which determine the shape of the count table."""

    labels: np.ndarray  # (n_images,)
    token_counts: np.ndarray  # (n_images,)
    margin_histogram: np.ndarray  # see `compute_margin_histogram`

    @staticmethod
    def from_context(context: TrainingContext, with_positions: bool) -> "TrainingSetStats":
        label_chunks, count_chunks = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)]
        margin_histogram = np.zeros(FINEST_RESOLUTION + 1, np.int64)
        for batch in context.batches():
            require_vocabulary(batch, context.n_words)
            label_chunks.append(get_corpus_labels(batch))
            count_chunks.append(batch.token_counts)
            if with_positions and batch.positions is not None:
                margin_histogram += compute_margin_histogram(batch.positions)
        labels, token_counts = np.concatenate(label_chunks), np.concatenate(count_chunks)
        if not token_counts[labels != UNLABELLED].any():
            raise VwldaError("No labelled training image has any words; add labels, or use --model lda.")
        return TrainingSetStats(labels, token_counts, margin_histogram)


class EStepResult(NamedTuple):
    """The expected sufficient statistics, and the log-likelihood of the counts under the current parameters."""

    word_counts: np.ndarray  # F: float64 (M, K)
    ratio_products: np.ndarray  # D: float32 (n_class_rows, n_cells, M)
    log_likelihood: float


class ClassCountTable:
    """The uint32 (n_class_rows, n_cells, K) token `counts` of the training images in `image_mask`."""

    def __init__(self, context: TrainingContext, grid: PositionGrid, n_class_rows: int, image_mask: np.ndarray) -> None:
        self.grid = grid
        self.counts = np.zeros((n_class_rows, grid.n_cells, context.n_words), np.uint32)
        for batch, batch_mask in iter_masked_batches(context, image_mask):
            row_indices = compute_token_class_rows(batch, n_class_rows) * grid.n_cells + grid.compute_token_cells(batch)
            flat_indices = row_indices * context.n_words + batch.words
            np.add.at(self.counts.reshape(-1), flat_indices[batch_mask.repeat(batch.token_counts)], np.uint32(1))
        self.cell_token_counts = self.counts.sum(2, dtype=np.float64)  # (n_class_rows, n_cells)
        self.n_tokens = float(self.cell_token_counts.sum())

        def build_block(row_indices: np.ndarray) -> CountBlock:
            rows = self.counts.reshape(-1, context.n_words)[row_indices]
            return CountBlock.from_word_counts(WordCounts.from_matrix(rows))

        nonempty_rows = np.flatnonzero(self.cell_token_counts)
        self._executor = context.executor.local_executor
        self._block_rows = [nonempty_rows[rows] for rows in split_range(len(nonempty_rows), CLASS_TABLE_BLOCK_ROWS)]
        self._blocks = list(self._executor.map_tasks(build_block, self._block_rows))

    def run_e_step(self, cell_part_given_class: np.ndarray, word_given_part: np.ndarray) -> EStepResult:
        """Return the expected statistics under B (`cell_part_given_class`) and lambda (`word_given_part`)."""
        row_weights = cell_part_given_class.reshape(-1, len(word_given_part))
        word_weights = to_float32_weights(word_given_part.T)

        def process_block(rows: np.ndarray, block: CountBlock) -> tuple[np.ndarray, np.ndarray, float]:
            return block.compute_ratio_products(row_weights[rows], word_weights[block.vocabulary_index])

        row_products, word_products, log_likelihood = np.zeros_like(row_weights), np.zeros(word_weights.shape), 0.0
        results = self._executor.map_tasks(process_block, self._block_rows, self._blocks)
        for rows, block, result in zip(self._block_rows, self._blocks, results, strict=True):
            row_products[rows], block_word_products, block_log_likelihood = result
            word_products[block.vocabulary_index] += block_word_products
            log_likelihood += block_log_likelihood
        word_counts = (word_products * word_weights).T
        return EStepResult(word_counts, row_products.reshape(cell_part_given_class.shape), log_likelihood)
