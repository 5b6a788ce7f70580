"""What the iterations of every fit share: checkpointing, progress reporting and a stopping criterion."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from vwlda.core.progress import track_progress
from vwlda.core.serialization import Storable

CheckpointState = dict[str, np.ndarray]
# JSON-serializable statistics of a fit. They always include "objective", "iterations" and "converged".
FitStats = dict[str, Any]
StateT = TypeVar("StateT", bound=Storable)

CONVERGENCE_WINDOW = 5  # iterations
# The iteration limit of a fit that stops on convergence.
MAX_ITERATIONS = 300


class Checkpoint:
    """Storage for the state of a fit between iterations. This base class stores nothing."""

    def load_state(self) -> CheckpointState | None:
        """Return the last state saved by an interrupted fit with the same input and settings, if any."""
        return None

    def save_if_due(self, get_state: Callable[[], CheckpointState], /) -> None:
        """Save the result of `get_state`, which is called only if a save is due. A fit calls this every iteration."""


def resume_state(state_class: type[StateT], checkpoint: Checkpoint) -> StateT | None:
    """Return the state in `checkpoint` as an instance of `state_class`, or None if there is none."""
    arrays = checkpoint.load_state()
    return state_class.from_arrays(arrays) if arrays else None


@contextmanager
def track_iterations(
    label: str, n_completed: int, total: int | None, checkpoint: Checkpoint
) -> Iterator[Callable[[Storable], None]]:
    """Yield a function to call with the state after each iteration. It passes that state to `checkpoint`.

    It also advances a progress bar titled `label`, from `n_completed` to `total` iterations (None if unknown).
    """
    with track_progress(label, total, "iteration") as advance_progress:

        def record_iteration(state: Storable) -> None:
            checkpoint.save_if_due(state.to_arrays)
            advance_progress(1)

        advance_progress(n_completed)
        yield record_iteration


@dataclass(frozen=True)
class StoppingCriterion:
    """Stops a maximization after exactly `iterations`, or if that is None, on convergence or at MAX_ITERATIONS.

    A fit has converged when it has run more than `min_iterations`, and the last CONVERGENCE_WINDOW iterations together
    raised the objective by less than `min_improvement`. The methods take `trace`, the objective at each iteration.
    """

    iterations: int | None
    min_improvement: float
    min_iterations: int = 0

    def has_converged(self, trace: np.ndarray) -> bool:
        is_long_enough = len(trace) > max(CONVERGENCE_WINDOW, self.min_iterations)
        return is_long_enough and bool(trace[-1] - trace[-1 - CONVERGENCE_WINDOW] < self.min_improvement)

    def should_stop(self, trace: np.ndarray) -> bool:
        if self.iterations:
            return len(trace) >= self.iterations
        return len(trace) >= MAX_ITERATIONS or self.has_converged(trace)

    def build_fit_stats(self, objective_name: str, trace: np.ndarray) -> FitStats:
        return {"objective": objective_name, "iterations": len(trace), "converged": self.has_converged(trace)}
