"""Seeded LDA: LDA whose priors are centered on initial parts (LDA topics), such as clusters of superpixels.

The word distributions of superpixel clusters overlap so much that their proportions classify poorly, and LDA separates
them. Unconstrained, however, it would drift toward whatever co-occurs in an image (a document), such as cow and grass,
which raises the likelihood but gives worse parts. With F0 the initial counts by part and word, and P0 the counts by
image and part that F0 implies, the Dirichlet priors are therefore

    a_im = alpha_m + IMAGE_PRIOR_OFFSET + strength * P0_im,        b_mk = beta_k + strength * WORD_PRIOR_SCALE * F0_mk.

EM finds the posterior mode of the logits of the proportions pi and the topics lambda. In the notation of
`variational`, which defines C, F, P, Z, t and w,
pi_i and lambda_m are a_i + P_i and b_m + F_m, normalized, and each step raises this lower bound on the log posterior:

    sum (a + P) log pi  +  sum (b + F) log lambda  +  sum C log Z - sum P log t - sum F log w

It stops by the same criterion as every variational fit. alpha and beta are then fitted to the counts, for new images.
"""

from dataclasses import replace

import numpy as np

from vwlda.core.corpus import Corpus
from vwlda.core.parallel import Executor
from vwlda.models.base import TrainingContext
from vwlda.models.counts import count_pairs
from vwlda.models.iteration import resume_state
from vwlda.models.lda.priors import DirichletPriors, LdaEstimate
from vwlda.models.lda.variational import VariationalEM, VariationalState
from vwlda.models.math.count_blocks import CountBlock
from vwlda.options.fitting import FitSettings

# The steps that infer P0 with the parts fixed.
SEEDED_INFERENCE_STEPS = 10
# The strength is (this number / M)^2. Few parts are used for maps and names, so they should stay close to the initial
# ones. Many parts are used for classification.
UNIT_STRENGTH_PART_COUNT = 24
MIN_PRIOR_STRENGTH = 0.1
WORD_PRIOR_SCALE = 0.1
# This pseudocount lets an image gain a part that it initially lacks.
IMAGE_PRIOR_OFFSET = 0.3
_PRIOR_FIT_STEPS = 10


class SeededEM(VariationalEM):
    """EM under the priors of the module docstring. `initial_state` holds F0, counted from `assignments`, and P0."""

    OBJECTIVE_NAME = "log posterior"

    def __init__(self, blocks: list[CountBlock], priors: DirichletPriors, executor: Executor, assignments: Corpus):
        super().__init__(blocks, priors, executor)
        assert assignments.parts is not None
        n_parts = len(priors.alpha)
        word_counts = count_pairs((assignments.words, assignments.parts), (len(priors.beta), n_parts)).astype(
            np.float32
        )
        state = VariationalState.from_counts(
            np.ones((self.n_images, n_parts), np.float32), word_counts, priors.alpha, priors.beta
        )
        for _ in range(SEEDED_INFERENCE_STEPS):
            state = replace(super().update_state(state, is_warmup=True), word_part_counts=word_counts)
        self.initial_state = replace(state, n_momentum_steps=0)
        strength = max((UNIT_STRENGTH_PART_COUNT / n_parts) ** 2, MIN_PRIOR_STRENGTH)
        self._image_priors = priors.alpha + IMAGE_PRIOR_OFFSET + strength * state.image_part_counts
        self._word_priors = priors.beta[:, None] + strength * WORD_PRIOR_SCALE * word_counts

    def update_state(
        self, state: VariationalState, *, is_warmup: bool = False, should_fit_priors: bool = False
    ) -> VariationalState:
        """Take one EM step with momentum. The flags have no effect, and `elbo` is the bound on the log posterior."""
        image_logs, word_logs, _ = self._compute_mode(state)
        updated = self.take_momentum_step(state, image_logs, word_logs, with_score=True)
        return replace(updated, elbo=updated.elbo + self._compute_mode(updated)[2])

    def _compute_mode(self, state: VariationalState) -> tuple[np.ndarray, np.ndarray, float]:
        """Return log pi and log lambda for the counts of `state`, and the first two terms of the bound."""
        image_posterior = self._image_priors + state.image_part_counts
        word_posterior = self._word_priors + state.word_part_counts
        image_logs = np.log(image_posterior / image_posterior.sum(axis=1, keepdims=True))
        word_logs = np.log(word_posterior / word_posterior.sum(axis=0))
        objective = float((image_posterior * image_logs).sum() + (word_posterior * word_logs).sum())
        return image_logs.astype(np.float32), word_logs.astype(np.float32), objective


def fit_seeded_lda(
    blocks: list[CountBlock], priors: DirichletPriors, settings: FitSettings, context: TrainingContext
) -> LdaEstimate:
    """Fit LDA to `blocks`, with priors centered on the parts of `context.initial_assignments`."""
    assert context.initial_assignments is not None
    optimizer = SeededEM(blocks, priors, context.executor, context.initial_assignments)
    state = resume_state(VariationalState, context.checkpoint) or optimizer.initial_state
    estimate = optimizer.run_ascent(state, settings.iterations, context.checkpoint)
    priors = priors.fit_to_counts(estimate.word_counts, estimate.image_counts, _PRIOR_FIT_STEPS)
    return replace(estimate, alpha=priors.alpha, beta=priors.beta, fit_stats=estimate.fit_stats | {"warm_up": 0})
