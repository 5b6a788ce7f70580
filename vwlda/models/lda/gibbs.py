"""Gibbs sampling for LDA (`--method gibbs`): chains, burn-in and averaging. `lda.sweeps` implements one sweep.

A part is an LDA topic, and an image is a document. Each chain starts from its own variational warm-up, which shortens
the burn-in, or from a random state. The priors are fitted to the sampled counts during burn-in and then fixed, so the
averaged sweeps sample a single posterior. The trace is log Pr(words, parts), with pi and lambda integrated out. Parts
are permuted between chains, so only the chain with the highest mean trace gives the estimate:

    F = the mean of F over that chain's sweeps burn_in, burn_in + thin, burn_in + 2 thin, ...
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from vwlda.core.serialization import Storable
from vwlda.models.base import TrainingContext
from vwlda.models.counts import require_table_size
from vwlda.models.iteration import Checkpoint, CheckpointState, resume_state, track_iterations
from vwlda.models.lda.diagnostics import compute_chain_diagnostics
from vwlda.models.lda.priors import COLLAPSED_OBJECTIVE_NAME, DirichletPriors, LdaEstimate
from vwlda.models.lda.sweeps import GibbsSampler, GibbsState
from vwlda.models.lda.variational import SYMMETRY_BREAKING_STEPS, VariationalEM
from vwlda.models.math.count_blocks import CountBlock
from vwlda.models.math.dirichlet import compute_posterior_mean
from vwlda.options.fitting import FitSettings

# A trace is stationary when the means of its last two windows differ by no more than the standard deviation of the
# last window, or than the tolerance.
BURN_IN_WINDOW = 10  # sweeps
BURN_IN_TOLERANCE_PER_TOKEN = 5e-3  # nats
MAX_BURN_IN = 500  # sweeps
# The number of averaged sweeps if `--iterations` is not set.
DEFAULT_GIBBS_SAMPLES = 40
PRIOR_FIT_INTERVAL = 5  # sweeps
# lambda is recorded for the report after these sweeps, if it has at most MAX_SNAPSHOT_SIZE elements.
SNAPSHOT_SWEEPS = (0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
MAX_SNAPSHOT_SIZE = 1 << 16


@dataclass(frozen=True)
class _ChainState(Storable):
    """The current sample of one chain, with its priors and accumulated results."""

    sample: GibbsState
    alpha: np.ndarray
    beta: np.ndarray
    image_count_sums: np.ndarray  # the sum of P over the averaged sweeps
    word_count_sums: np.ndarray  # the sum of F' over the averaged sweeps
    trace: np.ndarray
    snapshots: np.ndarray

    STORED_KEYS: ClassVar = {
        "alpha": "alpha",
        "beta": "beta",
        "image_count_sums": "image_sums",
        "word_count_sums": "word_sums",
        "trace": "trace",
        "snapshots": "snapshots",
    }

    def record_snapshot(self) -> "_ChainState":
        """Return the state with the current lambda appended to `snapshots`, if a snapshot is due."""
        if len(self.trace) not in SNAPSHOT_SWEEPS or self.sample.word_part_counts.size > MAX_SNAPSHOT_SIZE:
            return self
        word_given_part = compute_posterior_mean(self.sample.word_part_counts.T, self.beta).astype(np.float32)
        return replace(self, snapshots=np.stack([*self.snapshots, word_given_part]))

    def append_sample(self, sample: GibbsState, priors: DirichletPriors, should_accumulate: bool) -> "_ChainState":
        """Return the state after a sweep that gave `sample` and `priors`."""
        trace = np.append(self.trace, priors.compute_log_joint(sample.word_part_counts.T, sample.image_part_counts))
        image_sums, word_sums = self.image_count_sums, self.word_count_sums
        if should_accumulate:
            image_sums, word_sums = image_sums + sample.image_part_counts, word_sums + sample.word_part_counts
        chain = _ChainState(sample, priors.alpha, priors.beta, image_sums, word_sums, trace, self.snapshots)
        return chain.record_snapshot()

    def is_stationary(self, n_tokens: int) -> bool:
        if len(self.trace) < 2 * BURN_IN_WINDOW:
            return False
        previous, current = self.trace[-2 * BURN_IN_WINDOW :].reshape(2, BURN_IN_WINDOW)
        return bool(abs(current.mean() - previous.mean()) <= max(BURN_IN_TOLERANCE_PER_TOKEN * n_tokens, current.std()))


@dataclass(frozen=True)
class _MultiChainState(Storable):
    """Chains that advance in lockstep. A checkpoint stacks their arrays along a new first axis."""

    chains: list[_ChainState]
    burn_in: int  # sweeps; an adaptive burn-in is MAX_BURN_IN until it ends

    @property
    def n_sweeps(self) -> int:
        return len(self.chains[0].trace)

    def to_arrays(self) -> CheckpointState:
        chain_arrays = [chain.to_arrays() for chain in self.chains]
        stacked = {key: np.stack([arrays[key] for arrays in chain_arrays]) for key in chain_arrays[0]}
        return stacked | {"burn_in": np.array(self.burn_in)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        keys, n_chains = arrays.keys() - {"burn_in"}, len(arrays["trace"])
        chains = [_ChainState.from_arrays({key: arrays[key][index] for key in keys}) for index in range(n_chains)]
        return cls(chains, int(arrays["burn_in"]))


def _initialize_chains(optimizer: VariationalEM, settings: FitSettings) -> _MultiChainState:
    """Start each chain from expected counts. The burn-in defaults to half of `settings.iterations`, or is adaptive."""
    chains = []
    for chain_index in range(settings.chains):
        rng = np.random.default_rng([settings.seed, chain_index])
        state = optimizer.initialize_state(settings.start == "random", rng, Checkpoint())
        sample = GibbsState(state.image_part_counts, state.word_part_counts, np.empty(0, np.uint16))
        sums = np.zeros(state.image_part_counts.shape), np.zeros(state.word_part_counts.shape)
        chain = _ChainState(sample, state.alpha, state.beta, *sums, np.empty(0), np.empty(0, np.float32))
        chains.append(chain.record_snapshot())
    default_burn_in = settings.iterations // 2 if settings.iterations else MAX_BURN_IN
    return _MultiChainState(chains, default_burn_in if settings.burn_in is None else settings.burn_in)


def _average_best_chain(state: _MultiChainState, thin: int, has_converged: bool) -> LdaEstimate:
    """Return the estimate of the chain with the highest mean trace, with diagnostics if there are several chains."""
    chains, burn_in = state.chains, state.burn_in
    n_samples = len(range(burn_in, state.n_sweeps, thin))
    traces = np.stack([chain.trace for chain in chains])
    best_index = int(traces[:, burn_in:].mean(1).argmax())
    fit_stats = {"objective": COLLAPSED_OBJECTIVE_NAME, "iterations": state.n_sweeps, "converged": has_converged}
    fit_stats |= {"burn_in": burn_in, "thin": thin, "samples": n_samples, "chains": len(chains)}
    if len(chains) > 1:
        estimates = [compute_posterior_mean(chain.word_count_sums.T / n_samples, chain.beta) for chain in chains]
        fit_stats |= compute_chain_diagnostics(traces[:, burn_in:], estimates, best_index)
    best = chains[best_index]
    snapshot_sweeps = np.array(SNAPSHOT_SWEEPS[: len(best.snapshots)], np.int64)
    snapshot_fields = {"snapshot_sweeps": snapshot_sweeps, "snapshots": best.snapshots}
    mean_counts = best.word_count_sums.T / n_samples, best.image_count_sums / n_samples
    return LdaEstimate(*mean_counts, best.alpha, best.beta, traces, fit_stats, snapshot_fields)


def fit_gibbs(
    blocks: list[CountBlock], priors: DirichletPriors, settings: FitSettings, context: TrainingContext
) -> LdaEstimate:
    """Fit LDA to `blocks` by Gibbs sampling. `settings.iterations` counts all sweeps of a chain, including burn-in.

    If neither `iterations` nor `burn_in` is set, the burn-in is adaptive: it ends when every trace is stationary.
    """
    n_rows = len(priors.beta) + sum(map(len, blocks))
    dimensions = {"chains": settings.chains, "parts": len(priors.alpha), "words and images": n_rows}
    require_table_size("lower --chains or --parts", **dimensions)
    executor = context.executor.local_executor
    sampler = GibbsSampler(blocks, executor, is_collapsed=settings.collapsed)
    thin = settings.thin or 1
    is_adaptive = settings.iterations is None and settings.burn_in is None
    n_fixed_prior_sweeps = SYMMETRY_BREAKING_STEPS if settings.start == "random" else 0

    def count_total_sweeps(state: _MultiChainState) -> int:
        return settings.iterations or state.burn_in + DEFAULT_GIBBS_SAMPLES * thin

    def is_stationary(state: _MultiChainState) -> bool:
        return all(chain.is_stationary(sampler.n_tokens) for chain in state.chains)

    def run_sweeps(state: _MultiChainState) -> _MultiChainState:
        sweep, burn_in = state.n_sweeps, state.burn_in
        if is_adaptive and 3 * n_fixed_prior_sweeps <= sweep < burn_in and is_stationary(state):
            burn_in = sweep
        should_accumulate = sweep >= burn_in and (sweep - burn_in) % thin == 0
        chains = []
        for chain_index, chain in enumerate(state.chains):
            sample = sampler.run_sweep(chain.sample, chain.alpha, chain.beta, (settings.seed, chain_index, sweep))
            chain_priors = replace(priors, alpha=chain.alpha, beta=chain.beta)
            if sweep % PRIOR_FIT_INTERVAL == 0 and n_fixed_prior_sweeps <= sweep <= burn_in:
                chain_priors = chain_priors.fit_to_counts(sample.word_part_counts.T, sample.image_part_counts)
            chains.append(chain.append_sample(sample, chain_priors, should_accumulate))
        return _MultiChainState(chains, burn_in)

    resumed_state = resume_state(_MultiChainState, context.checkpoint)
    state = resumed_state or _initialize_chains(VariationalEM(blocks, priors, executor), settings)
    total = None if is_adaptive else count_total_sweeps(state)
    with track_iterations("Sampling parts", state.n_sweeps, total, context.checkpoint) as record_iteration:
        while state.n_sweeps < count_total_sweeps(state):
            state = run_sweeps(state)
            record_iteration(state)
    # An adaptive burn-in ends before MAX_BURN_IN only if the traces were stationary then.
    has_converged = is_stationary(state) or (is_adaptive and state.burn_in < MAX_BURN_IN)
    return _average_best_chain(state, thin, has_converged)
