"""Two exact Gibbs sweeps that resample every token's part. A part is an LDA topic, and an image is a document.

P_im and F_mk are the current counts by image and part, and by part and word. The parallel sweep is a blocked Gibbs
step. It samples pi_i ~ Dir(alpha + P_i) and lambda_m ~ Dir(beta + F_m), given which the tokens are independent:

    Pr(p = m | image i, word k) is proportional to pi_im lambda_mk

The collapsed sweep (Griffiths and Steyvers, 2004) integrates pi and lambda out. It is serial, and removes each token
from the counts before resampling it:

    Pr(p = m | all other parts) is proportional to (alpha_m + P_im) (beta_k + F_mk) / sum_k (beta_k + F_mk)
"""

from dataclasses import dataclass
from itertools import count
from typing import ClassVar

import numpy as np

from vwlda.core import simd
from vwlda.core.jit import compile_fastmath_kernel, compile_kernel
from vwlda.core.parallel import Executor, split_range
from vwlda.core.serialization import Storable
from vwlda.errors import VwldaError
from vwlda.models.counts import require_gibbs_token_limit
from vwlda.models.lda.proportions import compute_relative_word_weights
from vwlda.models.math.count_blocks import MIN_RELATIVE_WEIGHT, CountBlock, count_tokens
from vwlda.models.math.dirichlet import sample_dirichlet

# Each task has a fixed size and its own random stream, so the samples do not depend on the number of workers.
TOKENS_PER_TASK = 1 << 16
DIRICHLET_DRAWS_PER_TASK = 1 << 15
SIMD_LANES = 8
_KERNEL_BATCH_TOKENS = 256
_PROPORTIONS_STREAM, _WORDS_STREAM, _PARTS_STREAM = range(3)

SweepKey = tuple[int, int, int]  # (seed, chain index, sweep index)


@dataclass(frozen=True)
class GibbsState(Storable):
    """One sample. The counts are int32, except for the expected counts that a chain starts from."""

    image_part_counts: np.ndarray  # P (n_images, M)
    word_part_counts: np.ndarray  # F' (K, M)
    parts: np.ndarray  # uint16 (n_tokens,); empty unless the sampler is collapsed

    STORED_KEYS: ClassVar = {"image_part_counts": "by_image", "word_part_counts": "by_word", "parts": "parts"}


def _create_stream_rng(key: SweepKey, stream: int, task_index: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(key[0], spawn_key=(*key[1:], stream, task_index)))


@compile_kernel
def _sample_parts(
    images: np.ndarray, words: np.ndarray, pi: np.ndarray, weights: np.ndarray, uniforms: np.ndarray, parts: np.ndarray
) -> None:
    """Fill `parts` with one sample per token, with probabilities proportional to `pi[image] * weights[word]`.

    Both matrices are float32, and zero-padded to a multiple of SIMD_LANES columns. Part m is in lane m % SIMD_LANES.
    The inverse CDF at `uniforms[token]` selects a lane and then a part in that lane. Both searches count comparisons
    instead of branching. Indices are cast to unsigned so that Numba omits its check for negative values.
    """
    width = pi.shape[1]
    lane_sums = np.empty((_KERNEL_BATCH_TOKENS, SIMD_LANES), np.float32)
    for start in range(0, len(words), len(lane_sums)):
        stop = min(start + len(lane_sums), len(words))
        # Sum the probabilities in each lane.
        for token in range(start, stop):
            image_offset, word_offset = images[token] * width, words[token] * width
            total = simd.broadcast_scalar(np.float32(0), SIMD_LANES)
            for part in range(0, width, SIMD_LANES):
                pi_vector = simd.load_vector(pi, image_offset + part, SIMD_LANES)
                total = total + pi_vector * simd.load_vector(weights, word_offset + part, SIMD_LANES)
            simd.store_vector(lane_sums, (token - start) * SIMD_LANES, total)
        # Select a lane by its exclusive prefix sum, and store the remaining probability mass in column 0.
        for token in range(start, stop):
            row = np.uint32(token - start)
            prefix_sum = np.float32(0)
            for lane in range(SIMD_LANES):
                lane_sum = lane_sums[row, lane]
                lane_sums[row, lane] = prefix_sum
                prefix_sum += lane_sum
            threshold, selected_lane = uniforms[np.uint32(token)] * prefix_sum, 0
            for lane in range(1, SIMD_LANES):
                selected_lane += lane_sums[row, lane] <= threshold
            parts[np.uint32(token)] = selected_lane
            lane_sums[row, 0] = threshold - lane_sums[row, np.uint32(selected_lane)]
        # Select a part in that lane.
        for token in range(start, stop):
            index = np.uint32(token)
            image, word = images[index], words[index]
            remainder, n_skipped = lane_sums[np.uint32(token - start), 0], 0
            for part in range(parts[index], width - SIMD_LANES, SIMD_LANES):
                remainder -= pi[image, np.uint32(part)] * weights[word, np.uint32(part)]
                n_skipped += remainder >= 0
            parts[index] += SIMD_LANES * n_skipped


@compile_kernel
def _accumulate_counts(
    images: np.ndarray, words: np.ndarray, parts: np.ndarray, image_counts: np.ndarray, word_counts: np.ndarray
) -> None:
    for token in range(len(words)):
        image_counts[images[token], parts[token]] += 1
        word_counts[words[token], parts[token]] += 1


@compile_fastmath_kernel
def _resample_parts_collapsed(
    images: np.ndarray,
    words: np.ndarray,
    parts: np.ndarray,
    image_counts: np.ndarray,
    word_counts: np.ndarray,
    part_sizes: np.ndarray,
    alpha: np.ndarray,
    beta: np.ndarray,
    beta_sum: float,
    uniforms: np.ndarray,
) -> None:
    """Resample `parts` in order, updating P (`image_counts`), F' (`word_counts`) and its column sums in place."""
    n_parts = len(alpha)
    weights, scales = np.empty(n_parts), np.empty(n_parts)
    for m in range(n_parts):
        scales[m] = 1 / (part_sizes[m] + beta_sum)
    for token in range(len(words)):
        image, word, part = images[token], words[token], parts[token]
        image_counts[image, part] -= 1
        word_counts[word, part] -= 1
        part_sizes[part] -= 1
        scales[part] = 1 / (part_sizes[part] + beta_sum)
        total = 0.0
        for m in range(n_parts):
            weights[m] = (image_counts[image, m] + alpha[m]) * (word_counts[word, m] + beta[word]) * scales[m]
            total += weights[m]
        # A token often keeps its part, so the inverse CDF tests that part first.
        remainder = uniforms[token] * total - weights[part]
        if remainder >= 0:
            weights[part] = 0
            for m in range(n_parts):
                remainder -= weights[m]
                if remainder < 0:
                    part = np.uint16(m)
                    break
        image_counts[image, part] += 1
        word_counts[word, part] += 1
        part_sizes[part] += 1
        scales[part] = 1 / (part_sizes[part] + beta_sum)
        parts[token] = part


def _expand_tokens(blocks: list[CountBlock]) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's image index and word, as uint32 so that Numba omits its check for negative indices."""
    require_gibbs_token_limit(int(count_tokens(blocks)))
    word_chunks = []
    for sparse in map(CountBlock.to_word_counts, blocks):
        if (sparse.counts % 1).any():
            raise VwldaError("Gibbs sampling needs integer counts; use the variational method for fractional ones.")
        word_chunks.append(np.repeat(sparse.words.astype(np.uint32), sparse.counts.astype(np.int64)))
    token_counts = np.concatenate([block.token_counts for block in blocks]).astype(np.int64)
    return np.repeat(np.arange(len(token_counts), dtype=np.uint32), token_counts), np.concatenate(word_chunks)


def _pad_to_lanes(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` as float32, zero-padded to a multiple of SIMD_LANES columns."""
    n_rows, n_columns = matrix.shape
    padded = np.zeros((n_rows, n_columns + -n_columns % SIMD_LANES), np.float32)
    padded[:, :n_columns] = matrix
    return padded


class GibbsSampler:
    """Runs sweeps over the tokens of fixed count blocks. `executor` must run its tasks in this process."""

    def __init__(self, blocks: list[CountBlock], executor: Executor, *, is_collapsed: bool) -> None:
        self._executor, self._is_collapsed = executor, is_collapsed
        self._token_images, self._token_words = _expand_tokens(blocks)
        self.n_tokens = len(self._token_words)
        self._task_slices = split_range(self.n_tokens, TOKENS_PER_TASK)

    def run_sweep(self, state: GibbsState, alpha: np.ndarray, beta: np.ndarray, key: SweepKey) -> GibbsState:
        """Return the next sample, as a pure function of the arguments.

        A chain starts from expected counts without parts, so even a collapsed sampler's first sweep is a parallel one.
        """
        return (self._run_collapsed_sweep if len(state.parts) else self._run_parallel_sweep)(state, alpha, beta, key)

    def _sample_dirichlet_rows(self, counts: np.ndarray, prior: np.ndarray, key: SweepKey, stream: int) -> np.ndarray:
        def sample_rows(task_index: int, rows: slice) -> np.ndarray:
            return sample_dirichlet(np.add(counts[rows], prior, order="C"), _create_stream_rng(key, stream, task_index))

        row_slices = split_range(len(counts), DIRICHLET_DRAWS_PER_TASK // len(prior) + 1)
        return np.concatenate(list(self._executor.map_tasks(sample_rows, count(), row_slices)))

    def _run_parallel_sweep(self, state: GibbsState, alpha: np.ndarray, beta: np.ndarray, key: SweepKey) -> GibbsState:
        pi = self._sample_dirichlet_rows(state.image_part_counts, alpha, key, _PROPORTIONS_STREAM)
        pi = _pad_to_lanes(np.maximum(pi, MIN_RELATIVE_WEIGHT))
        word_given_part = self._sample_dirichlet_rows(state.word_part_counts.T, beta, key, _WORDS_STREAM)
        word_weights = _pad_to_lanes(compute_relative_word_weights(word_given_part))
        images, words, parts = self._token_images, self._token_words, np.empty(self.n_tokens, np.uint16)

        def sample_tokens(task_index: int, tokens: slice) -> slice:
            uniforms = _create_stream_rng(key, _PARTS_STREAM, task_index).random(tokens.stop - tokens.start, np.float32)
            _sample_parts(images[tokens], words[tokens], pi, word_weights, uniforms, parts[tokens])
            np.minimum(parts[tokens], len(alpha) - 1, out=parts[tokens])  # Rounding can select a padding column.
            return tokens

        image_counts = np.zeros(state.image_part_counts.shape, np.int32)
        word_counts = np.zeros(state.word_part_counts.shape, np.int32)
        for tokens in self._executor.map_tasks(sample_tokens, count(), self._task_slices):
            _accumulate_counts(images[tokens], words[tokens], parts[tokens], image_counts, word_counts)
        return GibbsState(image_counts, word_counts, parts if self._is_collapsed else state.parts)

    def _run_collapsed_sweep(self, state: GibbsState, alpha: np.ndarray, beta: np.ndarray, key: SweepKey) -> GibbsState:
        image_counts, word_counts = state.image_part_counts.copy(), state.word_part_counts.copy()
        parts = state.parts.copy()
        counts = image_counts, word_counts, word_counts.sum(0)
        rng = _create_stream_rng(key, _PARTS_STREAM, 0)
        for tokens in self._task_slices:
            columns = self._token_images[tokens], self._token_words[tokens], parts[tokens]
            uniforms = rng.random(tokens.stop - tokens.start)
            _resample_parts_collapsed(*columns, *counts, alpha, beta, beta.sum(), uniforms)
        return GibbsState(image_counts, word_counts, parts)
