"""LDA with observed parts (`--method known`), where the word table gives the part (LDA topic) of every token.

The posterior is then conjugate, and depends only on the counts F by part and word and P by image (document) and part:

    lambda_m ~ Dir(beta + F_m),    pi_i ~ Dir(alpha + P_i)
"""

import numpy as np

from vwlda import limits
from vwlda.errors import VwldaError
from vwlda.models.base import TrainingContext
from vwlda.models.counts import part_counts, require_table_size, require_tokens
from vwlda.models.lda.priors import COLLAPSED_OBJECTIVE_NAME, DirichletPriors, LdaEstimate
from vwlda.options.fitting import FitSettings

# The priors are fitted only once, so their fixed-point iteration runs to convergence, within this limit.
MAX_PRIOR_FIT_STEPS = 1000


def _infer_part_count(context: TrainingContext) -> int:
    """Return the largest part index plus one. Without parts or tokens this is 1, and the caller reports the error."""
    maxima = (int(batch.parts.max(initial=0)) for batch in context.batches() if batch.parts is not None)
    max_part = max(maxima, default=0)
    if max_part >= limits.MAX_PARTS:
        raise VwldaError(f"The table has part {max_part:,}; number its parts from 0 to {limits.MAX_PARTS - 1:,}.")
    return max_part + 1


def fit_observed_parts(context: TrainingContext, settings: FitSettings) -> LdaEstimate:
    """Count the observed parts of the training images, and fit the priors that `settings` leaves unset."""
    n_parts = settings.parts or _infer_part_count(context)
    priors = DirichletPriors.from_settings(settings, n_parts, context.n_words)
    word_counts = np.zeros((n_parts, context.n_words), np.int64)
    image_count_chunks, n_images = [], 0
    for batch in context.batches():
        n_images += len(batch)
        require_table_size("fit on fewer images", images=n_images, parts=n_parts)
        batch_word_counts, batch_image_counts = part_counts(batch, n_parts)
        word_counts += batch_word_counts
        image_count_chunks.append(batch_image_counts)
    require_tokens(word_counts.sum(), n_images)
    image_counts = np.concatenate(image_count_chunks)
    priors = priors.fit_to_counts(word_counts, image_counts, MAX_PRIOR_FIT_STEPS)
    trace = np.array([[priors.compute_log_joint(word_counts, image_counts)]])
    fit_stats = {"objective": COLLAPSED_OBJECTIVE_NAME, "iterations": 1, "converged": True}
    return LdaEstimate(word_counts, image_counts, priors.alpha, priors.beta, trace, fit_stats)
