"""Batch mean-field variational inference for LDA (Blei, Ng and Jordan, 2003), the default fitting method.

A part is an LDA topic, and an image is a document. The variational distribution q assigns a token of word k in image
i to part m with probability t_im w_km / Z_ik. Let C be the word counts, and P and F the expected counts under q (see
`math.count_blocks`). The optimal Dirichlet factors are then Dir(alpha + P_i) and Dir(beta + F_m). With them, for any
weights t and w, the evidence lower bound is the collapsed log-probability of the expected counts plus the entropy of q:

    ELBO = log Pr(F | beta) + log Pr(P | alpha) + sum C log Z - sum P log t - sum F log w

Coordinate ascent computes the next weights from the Dirichlet factors, and cannot decrease the ELBO. Digamma drives
small counts to zero irreversibly, which would preserve a poor initialization, so a warm-up first runs the same update
with log instead of digamma. That is EM for the posterior mode of the logits. Both phases add momentum to the log
weights. After the warm-up, a step that decreases the ELBO is repeated without momentum.

    log t_im = digamma(alpha_m + P_im) + momentum * (its change since the last step)
    log w_km = digamma(beta_k + F_mk) - digamma(sum_k (beta_k + F_mk)) + momentum * (its change since the last step)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import ClassVar

import numpy as np

from vwlda.core.corpus import compute_offsets
from vwlda.core.parallel import Executor
from vwlda.core.serialization import Storable
from vwlda.models.base import TrainingContext
from vwlda.models.iteration import CONVERGENCE_WINDOW, Checkpoint, StoppingCriterion, resume_state, track_iterations
from vwlda.models.lda.initialization import cluster_images, merge_parts
from vwlda.models.lda.priors import DirichletPriors, LdaEstimate
from vwlda.models.math.count_blocks import MIN_RELATIVE_WEIGHT, CountBlock, count_tokens
from vwlda.models.math.special import compute_digamma
from vwlda.options.fitting import FitSettings

# The length of the warm-up. Steps on dense blocks are cheap, and more of them give parts that classify better.
SPARSE_WARMUP_STEPS = 60
DENSE_WARMUP_STEPS = 150
# The fit has converged when CONVERGENCE_WINDOW iterations raise the ELBO by less than this, in nats per token.
ELBO_TOLERANCE_PER_TOKEN = 1e-3
MAX_MOMENTUM = 0.95
# The limit on the change of a log weight that momentum extrapolates, because digamma diverges as a count vanishes.
MAX_MOMENTUM_STEP = 1.0
# The fraction of an image's initial weight that is spread over all parts, so that any part can still gain any word.
CLUSTER_INIT_SMOOTHING = 0.02
# Fits with these numbers of parts start with twice as many. With more parts, the gain does not justify the time. Fewer
# parts should be image categories, which the clusters match better than the highest ELBO does.
OVERCOMPLETE_INIT_PART_RANGE = range(8, 65)
OVERCOMPLETE_INIT_STEPS = 25
# Randomly initialized parts are nearly identical, so the objective is flat at first, and priors fitted to them would
# keep them identical. The priors stay fixed for this many steps or sweeps, and convergence is tested only well after.
SYMMETRY_BREAKING_STEPS = 100

StepFunction = Callable[["VariationalState"], "VariationalState"]


@dataclass(frozen=True)
class VariationalState(Storable):
    """The complete state between two steps. Each matrix is float32, with one column per part."""

    image_part_counts: np.ndarray  # P (n_images, M)
    word_part_counts: np.ndarray  # F' (K, M)
    image_log_weights: np.ndarray  # log t of the last step, without momentum
    word_log_weights: np.ndarray  # log w of the last step, without momentum
    alpha: np.ndarray
    beta: np.ndarray
    n_momentum_steps: int = 0  # since momentum was last reset to zero
    elbo: float = -math.inf
    trace: np.ndarray = field(default_factory=lambda: np.empty(0))  # the ELBO of each step after the warm-up

    STORED_KEYS: ClassVar = {
        "image_part_counts": "by_image",
        "word_part_counts": "by_word",
        "image_log_weights": "image_logs",
        "word_log_weights": "word_logs",
        "alpha": "alpha",
        "beta": "beta",
        "n_momentum_steps": "run",
        "elbo": "bound",
        "trace": "trace",
    }

    @staticmethod
    def from_counts(
        image_part_counts: np.ndarray, word_part_counts: np.ndarray, alpha: np.ndarray, beta: np.ndarray
    ) -> "VariationalState":
        """Return a state with zero momentum."""
        log_weights = np.zeros_like(image_part_counts), np.zeros_like(word_part_counts)
        return VariationalState(image_part_counts, word_part_counts, *log_weights, alpha, beta)


def run_block_e_step(
    block: CountBlock, image_weights: np.ndarray, word_weights: np.ndarray, with_score: bool
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the rows of P, the term of R' t and the sum of C log Z for `block`. This may run on a remote worker."""
    products, word_products, score = block.compute_ratio_products(image_weights, word_weights, with_score=with_score)
    return image_weights * products, word_products, score


def _apply_momentum(log_weights: np.ndarray, previous: np.ndarray, momentum: float) -> np.ndarray:
    """Extrapolate `log_weights` away from `previous`, and shift each row's maximum to 0, which leaves q unchanged."""
    result = log_weights - previous
    np.clip(result, -MAX_MOMENTUM_STEP, MAX_MOMENTUM_STEP, out=result)
    result *= momentum
    result += log_weights
    result -= result.max(1, keepdims=True)
    return np.maximum(result, math.log(MIN_RELATIVE_WEIGHT), out=result)


class VariationalEM:
    """The initialization, warm-up and coordinate ascent on a fixed list of count blocks."""

    OBJECTIVE_NAME = "evidence bound"

    def __init__(self, blocks: list[CountBlock], priors: DirichletPriors, executor: Executor) -> None:
        self._blocks, self._priors, self._executor = blocks, priors, executor
        self._shared_blocks = [executor.broadcast_value(block) for block in blocks]
        self._block_boundaries = compute_offsets([len(block) for block in blocks])[1:-1]
        self.n_images = sum(map(len, blocks))
        n_dense_images = sum(len(block) for block in blocks if isinstance(block.counts, np.ndarray))
        self.n_warmup_steps = DENSE_WARMUP_STEPS if 2 * n_dense_images > self.n_images else SPARSE_WARMUP_STEPS

    def _run_e_step(
        self, image_weights: np.ndarray, word_weights: np.ndarray, with_score: bool = False
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return P, F' and the sum of C log Z (0 unless `with_score`) for the weights t and w."""
        image_chunks = np.split(image_weights, self._block_boundaries)
        word_chunks = (word_weights[block.vocabulary_index] for block in self._blocks)
        arguments = self._shared_blocks, image_chunks, word_chunks, repeat(with_score)
        results = self._executor.map_tasks(run_block_e_step, *arguments)
        count_chunks, word_products, score = [], np.zeros_like(word_weights), 0.0
        for block, (block_counts, block_products, block_score) in zip(self._blocks, results, strict=True):
            count_chunks.append(block_counts)
            word_products[block.vocabulary_index] += block_products
            score += block_score
        return np.concatenate(count_chunks), word_products * word_weights, score

    def _make_clustered_state(self, alpha: np.ndarray, rng: np.random.Generator) -> VariationalState:
        """Return a state in which each of the len(`alpha`) parts has the words of one cluster of images."""
        n_parts, beta = len(alpha), self._priors.beta
        labels = cluster_images(self._blocks, len(beta), n_parts, rng)
        image_weights = np.full((self.n_images, n_parts), CLUSTER_INIT_SMOOTHING / n_parts, np.float32)
        image_weights[np.arange(self.n_images), labels] += 1 - CLUSTER_INIT_SMOOTHING
        # Random word weights break the symmetry between the parts of empty clusters.
        word_weights = rng.uniform(0.5, 1, (len(beta), n_parts)).astype(np.float32)
        _, word_part_counts, _ = self._run_e_step(image_weights, word_weights)
        return VariationalState.from_counts(np.ones_like(image_weights), word_part_counts, alpha, beta)

    def initialize_from_clusters(self, rng: np.random.Generator) -> VariationalState:
        """Initialize the parts from clusters of images, as described in `lda.initialization`."""
        alpha = self._priors.alpha
        if len(alpha) not in OVERCOMPLETE_INIT_PART_RANGE:
            return self._make_clustered_state(alpha, rng)
        state = self._make_clustered_state(np.tile(alpha, 2), rng)
        for _ in range(OVERCOMPLETE_INIT_STEPS):
            state = self.run_warmup_step(state)
        merged_counts = merge_parts(state.image_part_counts, state.word_part_counts, len(alpha))
        return VariationalState.from_counts(*merged_counts, alpha, state.beta)

    def _initialize_randomly(self, rng: np.random.Generator) -> VariationalState:
        """Initialize the counts from random word weights and uniform image weights."""
        alpha, beta = self._priors.alpha, self._priors.beta
        image_weights = np.ones((self.n_images, len(alpha)), np.float32)
        word_weights = rng.uniform(0.5, 1, (len(beta), len(alpha))).astype(np.float32)
        return VariationalState.from_counts(*self._run_e_step(image_weights, word_weights)[:2], alpha, beta)

    def initialize_state(self, is_random: bool, rng: np.random.Generator, checkpoint: Checkpoint) -> VariationalState:
        """Resume from `checkpoint` or initialize, and complete the warm-up. A random initialization has no warm-up."""
        state = resume_state(VariationalState, checkpoint)
        if is_random:
            return state or self._initialize_randomly(rng)
        state = state or self.initialize_from_clusters(rng)
        return state if len(state.trace) else run_warmup(state, self.run_warmup_step, self.n_warmup_steps, checkpoint)

    def update_state(
        self, state: VariationalState, *, is_warmup: bool = False, should_fit_priors: bool = False
    ) -> VariationalState:
        """Take one step with momentum. The result has an empty trace, and no ELBO if `is_warmup`."""
        log_function, dtype = (np.log, np.float32) if is_warmup else (compute_digamma, np.float64)
        image_posterior = state.image_part_counts + state.alpha.astype(dtype)
        word_posterior = state.word_part_counts + state.beta.astype(dtype)[:, None]
        image_logs = log_function(image_posterior).astype(np.float32, copy=False)
        word_logs = (log_function(word_posterior) - log_function(word_posterior.sum(0))).astype(np.float32, copy=False)
        updated = self.take_momentum_step(state, image_logs, word_logs, with_score=not is_warmup)
        if is_warmup:
            return updated
        counts = updated.word_part_counts.T, updated.image_part_counts
        priors = replace(self._priors, alpha=state.alpha, beta=state.beta)
        priors = priors.fit_to_counts(*counts) if should_fit_priors else priors
        elbo = updated.elbo + priors.compute_log_joint(*counts)
        return replace(updated, alpha=priors.alpha, beta=priors.beta, elbo=elbo)

    def take_momentum_step(
        self, state: VariationalState, image_logs: np.ndarray, word_logs: np.ndarray, with_score: bool
    ) -> VariationalState:
        """Run the E-step with log t and log w extrapolated from `image_logs` and `word_logs`.

        If `with_score`, the result's `elbo` is the entropy of q, which is the last three terms of the ELBO.
        """
        step = state.n_momentum_steps + 1
        momentum = min(MAX_MOMENTUM, (step - 1) / (step + 2))
        log_t = _apply_momentum(image_logs, state.image_log_weights, momentum)
        log_w = _apply_momentum(word_logs, state.word_log_weights, momentum)
        image_counts, word_counts, score = self._run_e_step(np.exp(log_t), np.exp(log_w), with_score)
        entropy = -math.inf
        if with_score:
            entropy = score - float((image_counts * log_t).sum(dtype=float) + (word_counts * log_w).sum(dtype=float))
        return VariationalState(
            image_counts, word_counts, image_logs, word_logs, state.alpha, state.beta, step, entropy
        )

    def run_warmup_step(self, state: VariationalState) -> VariationalState:
        return self.update_state(state, is_warmup=True)

    def _run_ascent_step(self, state: VariationalState, should_fit_priors: bool) -> VariationalState:
        """Take one step that does not decrease the ELBO, and append the ELBO to the trace."""
        restarted = replace(state, n_momentum_steps=0)
        updated = self.update_state(state, should_fit_priors=should_fit_priors)
        if updated.elbo < state.elbo and state.n_momentum_steps:
            updated = self.update_state(restarted, should_fit_priors=should_fit_priors)
        # At the optimum, rounding error can decrease the ELBO even without momentum.
        accepted = updated if updated.elbo >= state.elbo else restarted
        return replace(accepted, trace=np.append(state.trace, accepted.elbo))

    def run_ascent(
        self, state: VariationalState, iterations: int | None, checkpoint: Checkpoint, n_fixed_prior_steps: int = 0
    ) -> LdaEstimate:
        """Run coordinate ascent from `state` until its trace has `iterations` entries, or else until convergence.

        The priors are fitted once per CONVERGENCE_WINDOW steps, after the first `n_fixed_prior_steps`.
        """
        min_improvement = ELBO_TOLERANCE_PER_TOKEN * count_tokens(self._blocks)
        criterion = StoppingCriterion(iterations, min_improvement, min_iterations=2 * n_fixed_prior_steps)
        with track_iterations("Fitting parts", len(state.trace), iterations, checkpoint) as record_iteration:
            while not criterion.should_stop(state.trace):
                step = len(state.trace)
                state = self._run_ascent_step(state, step >= n_fixed_prior_steps and step % CONVERGENCE_WINDOW == 0)
                record_iteration(state)
        fit_stats = criterion.build_fit_stats(self.OBJECTIVE_NAME, state.trace)
        counts = state.word_part_counts.T, state.image_part_counts
        return LdaEstimate(*counts, state.alpha, state.beta, state.trace[None], fit_stats)


def run_warmup(
    state: VariationalState, run_step: StepFunction, n_steps: int, checkpoint: Checkpoint
) -> VariationalState:
    """Apply `run_step` until `state`, which may be resumed, has taken `n_steps` steps. Then reset the momentum."""
    with track_iterations("Initializing parts", state.n_momentum_steps, n_steps, checkpoint) as record_iteration:
        while state.n_momentum_steps < n_steps:
            state = run_step(state)
            record_iteration(state)
    return replace(state, n_momentum_steps=0)


def fit_variational(
    blocks: list[CountBlock], priors: DirichletPriors, settings: FitSettings, context: TrainingContext
) -> LdaEstimate:
    """Fit LDA to `blocks` by variational inference. `settings.iterations` and the trace exclude the warm-up."""
    optimizer = VariationalEM(blocks, priors, context.executor)
    is_random = settings.start == "random"
    state = optimizer.initialize_state(is_random, np.random.default_rng(settings.seed), context.checkpoint)
    n_fixed_prior_steps = SYMMETRY_BREAKING_STEPS if is_random else 0
    estimate = optimizer.run_ascent(state, settings.iterations, context.checkpoint, n_fixed_prior_steps)
    estimate.fit_stats["warm_up"] = 0 if is_random else optimizer.n_warmup_steps
    return estimate
