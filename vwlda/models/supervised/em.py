"""Expectation-maximization on the class count table, for the supervised models with latent parts (topics).

Each M-step sets every categorical distribution to its posterior mean given the expected counts, and every Gaussian to
its maximum-likelihood estimate under a variance floor. No step decreases the objective that the trace records:

    sum_cgk n_cgk log sum_m B_cgm lambda_mk  +  sum_mk beta_k log lambda_mk  +  sum_rm alpha_m log pi_rm

Here r is a class, or an object in the scene model, which adds a similar term for its object weights. See `count_table`
for n, B and D.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vwlda.core.corpus import Corpus
from vwlda.models.base import TrainingContext
from vwlda.models.iteration import CONVERGENCE_WINDOW, FitStats, StoppingCriterion, resume_state, track_iterations
from vwlda.models.math.dirichlet import compute_posterior_mean
from vwlda.models.supervised.count_table import ClassCountTable
from vwlda.models.supervised.initialization import POSITION_COST_WEIGHTS
from vwlda.models.supervised.model import EM_OBJECTIVE_NAME, FitConfig, SupervisedModel

# The limit on the default numbers of parts and objects, which grow with the number of classes.
MAX_DEFAULT_COMPONENTS = 512
# The fit has converged when its objective rises by less than this, in nats per token, part and iteration.
EM_TOLERANCE = 5e-6
# EM finds local optima, so a small problem compares several initializations after this many steps each.
RESTART_EM_STEPS = 25
RESTART_ELEMENT_BUDGET = 1 << 21  # array elements times initializations
# `--start random` samples from smooth priors with wide Gaussians, so that every part can explain every token.
RANDOM_INIT_CONCENTRATION = 3.0
RANDOM_INIT_STD_SCALE = 4.0
# EM from initial assignments stops early. At convergence, the parts would be grid cells instead of types of region.
SEEDED_EM_ITERATIONS = 30


def choose_component_count(n_classes: int, per_class: int) -> int:
    """Return up to `per_class` components for each class, and at most MAX_DEFAULT_COMPONENTS in total."""
    return min(n_classes * max(1, min(per_class, MAX_DEFAULT_COMPONENTS // n_classes)), MAX_DEFAULT_COMPONENTS)


@dataclass(frozen=True)
class EmModel(SupervisedModel):
    """A supervised model that EM fits. A subclass supplies the initialization and the M-step of B."""

    @classmethod
    @abstractmethod
    def _initialize_model(cls, table: ClassCountTable, config: FitConfig, restart_index: int) -> Self:
        """Return an initial model from spatial clusters of `table`. Each `restart_index` gives a different one."""

    @classmethod
    def _from_assignments(cls, assignments: Corpus, config: FitConfig) -> Self:
        """Return an initial model from each token's part and object. This requires `can_use_initial_assignments`."""
        raise NotImplementedError

    @abstractmethod
    def _run_m_step(self, ratio_products: np.ndarray) -> Self:
        """Update the fields that define B, given D. The expected counts by class, cell and part are B * D."""

    @abstractmethod
    def _compute_log_prior(self) -> float:
        """Return the prior terms of the objective for the mixture weights in B."""

    def run_em_step(self, table: ClassCountTable) -> Self:
        """Return the model after one iteration, with the objective of the model before it appended to the trace."""
        expected = table.run_e_step(self.cell_part_given_class, self.word_given_part)
        word_log_prior = (self.beta * np.log(self.word_given_part)).sum()
        trace = np.append(self.trace, expected.log_likelihood + word_log_prior + self._compute_log_prior())[None]
        word_given_part = compute_posterior_mean(expected.word_counts, self.beta)
        return replace(self._run_m_step(expected.ratio_products), word_given_part=word_given_part, trace=trace)

    def run_em_steps(self, table: ClassCountTable, n_steps: int) -> Self:
        model = self
        for _ in range(n_steps):
            model = model.run_em_step(table)
        return model

    @classmethod
    def _select_initial_model(cls, table: ClassCountTable, config: FitConfig) -> Self:
        """Return a random model for `--start random`, or else the best of the initializations within the budget."""
        if config.settings.start == "random":
            alpha, beta = (np.full(len(prior), RANDOM_INIT_CONCENTRATION) for prior in (config.alpha, config.beta))
            rng = np.random.default_rng(config.settings.seed)
            model = cls._sample_model(replace(config, alpha=alpha, beta=beta), rng, RANDOM_INIT_STD_SCALE)
            return replace(model, alpha=config.alpha, beta=config.beta)
        n_elements = table.counts.size + config.n_parts * (config.n_objects * config.grid.n_cells + len(config.beta))
        n_restarts = min(len(POSITION_COST_WEIGHTS), RESTART_ELEMENT_BUDGET // n_elements)
        if n_restarts < 2 or not config.is_final_fit:
            return cls._initialize_model(table, config, 0)
        initial_models = (cls._initialize_model(table, config, index) for index in range(n_restarts))
        candidates = (model.run_em_steps(table, RESTART_EM_STEPS) for model in initial_models)
        return replace(max(candidates, key=lambda model: model.trace[0, -1]), trace=np.zeros((1, 0)))

    @classmethod
    def _fit_uncalibrated(
        cls, context: TrainingContext, config: FitConfig, image_mask: np.ndarray, progress_label: str
    ) -> tuple[Self, FitStats]:
        table = ClassCountTable(context, config.grid, config.n_class_rows, image_mask)
        iterations = config.settings.iterations
        model = resume_state(cls, context.checkpoint)
        if config.is_final_fit and context.initial_assignments is not None:
            iterations = iterations or SEEDED_EM_ITERATIONS
            model = model or cls._from_assignments(context.initial_assignments, config)
        model = model or cls._select_initial_model(table, config)
        criterion = StoppingCriterion(iterations, CONVERGENCE_WINDOW * EM_TOLERANCE * config.n_parts * table.n_tokens)
        with track_iterations(progress_label, model.trace.size, iterations, context.checkpoint) as record_iteration:
            while not criterion.should_stop(model.trace[0]):
                model = model.run_em_step(table)
                record_iteration(model)
        return model, criterion.build_fit_stats(EM_OBJECTIVE_NAME, model.trace[0])
