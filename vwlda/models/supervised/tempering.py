"""Calibration of the supervised models by likelihood tempering, with a correction for rare classes.

Overlapping patches are not independent, so Bayes' rule over all tokens gives probabilities near 0 or 1. J equally
correlated observations have an effective sample size of about J / (1 + J / E), which is near J for small J and never
exceeds E. A class fitted to few images also gives new images a lower likelihood, even those of that class, so each
token gets a log-likelihood bonus b_c = b / n_c in a class of n_c images. With a uniform class prior,

    Pr(c | image)  is proportional to  (Pr(tokens | c) exp(J b_c)) ^ (1 / (1 + J / E)).

E and b minimize the cross-validated log loss on the training images. The only image of a class cannot be held out. If
there is such a class, an additional one-shot fold trains on one image per class, and b is the loss that this causes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vwlda.core.calibration import compute_effective_class_sizes, fit_calibration
from vwlda.core.corpus import UNLABELLED
from vwlda.models.iteration import Checkpoint, CheckpointState

N_CALIBRATION_FOLDS = 4
# E if no image can be held out: a whole image then counts as one token.
DEFAULT_EFFECTIVE_TOKENS = 1.0
# The floor on the difference in mean 1 / n_c between the one-shot fold and the others, which divides the estimate of b.
_MIN_INVERSE_SIZE_GAP = 0.1


def scale_log_likelihoods(
    log_likelihoods: np.ndarray, token_counts: np.ndarray, effective_tokens: float, bonuses: np.ndarray | float
) -> np.ndarray:
    """Return the tempered (n_images, C) logits, for J `token_counts`, E `effective_tokens` and b_c `bonuses`."""
    return (log_likelihoods + token_counts[:, None] * bonuses) / (1 + token_counts[:, None] / effective_tokens)


@dataclass(frozen=True)
class CalibrationFolds:
    """Stratified group k-fold cross-validation of the training images. Each array has one entry per image."""

    labels: np.ndarray
    token_counts: np.ndarray
    groups: np.ndarray  # Near-duplicates share a group, and a group is never split.
    n_classes: int

    @cached_property
    def _is_usable(self) -> np.ndarray:
        return (self.labels != UNLABELLED) & (self.token_counts > 0)

    def _compute_class_sizes(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each class's number of groups and its effective number of images n_c, among the images in `mask`."""
        return compute_effective_class_sizes(self.labels[mask], self.groups[mask], self.n_classes)

    @cached_property
    def _k_fold_masks(self) -> list[np.ndarray]:
        """The nonempty masks of held-out images. Every class keeps a usable training image in every fold."""
        labels, groups, is_usable = self.labels, self.groups, self._is_usable
        classes = np.unique(labels[is_usable])
        group_ids, first_indices = np.unique(groups[is_usable], return_index=True)
        groups_by_class = group_ids[np.argsort(labels[is_usable][first_indices], kind="stable")]
        masks = []
        for fold in range(N_CALIBRATION_FOLDS if len(classes) > 1 else 0):
            is_held_out = is_usable & np.isin(groups, groups_by_class[fold::N_CALIBRATION_FOLDS])
            missing_classes = np.setdiff1d(classes, labels[is_usable & ~is_held_out])
            required_groups = groups[is_held_out & np.isin(labels, missing_classes)]
            masks.append(is_held_out & ~np.isin(groups, required_groups))
        return [mask for mask in masks if mask.any()]

    @cached_property
    def held_out_masks(self) -> list[np.ndarray]:
        """The masks of the k folds, followed by that of the one-shot fold if a class has only one group."""
        if not self._k_fold_masks or 1 not in self._compute_class_sizes(self._is_usable)[0]:
            return self._k_fold_masks
        first_indices = np.unique(self.labels[self._is_usable], return_index=True)[1]
        one_shot_groups = self.groups[self._is_usable][first_indices]
        return [*self._k_fold_masks, self._is_usable & ~np.isin(self.groups, one_shot_groups)]

    @cached_property
    def out_of_fold_indices(self) -> np.ndarray:
        """The indices of the images that the k folds hold out, fold by fold."""
        return np.concatenate([np.empty(0, np.intp), *map(np.flatnonzero, self._k_fold_masks)])

    def fit_tempering(self, log_likelihoods: np.ndarray) -> tuple[float, np.ndarray]:
        """Return E and the (C,) bonuses. `log_likelihoods` has a row for each image of each of `held_out_masks`."""
        n_k_fold = len(self.out_of_fold_indices)
        if not n_k_fold:
            return DEFAULT_EFFECTIVE_TOKENS, np.zeros(self.n_classes)
        k_fold, one_shot = slice(n_k_fold), slice(n_k_fold, None)
        image_indices = np.concatenate([np.flatnonzero(mask) for mask in self.held_out_masks])
        labels, token_counts = self.labels[image_indices], self.token_counts[image_indices]
        fold_class_sizes = [self._compute_class_sizes(self._is_usable & ~mask)[1] for mask in self.held_out_masks]
        class_sizes = np.repeat(fold_class_sizes, [mask.sum() for mask in self.held_out_masks], axis=0)

        # The k folds never test a class that has one image, so a b fitted to them would be too small for that class.
        one_shot_bonus = 0.0
        if len(labels) > n_k_fold:
            true_class = np.arange(len(labels)), labels
            token_scores, inverse_sizes = log_likelihoods[true_class] / token_counts, 1 / class_sizes[true_class]
            size_gap = max(inverse_sizes[one_shot].mean() - inverse_sizes[k_fold].mean(), _MIN_INVERSE_SIZE_GAP)
            one_shot_bonus = max(token_scores[k_fold].mean() - token_scores[one_shot].mean(), 0) / size_gap

        def decode_parameters(parameters: np.ndarray, sizes: np.ndarray) -> tuple[float, np.ndarray]:
            """Return E and b / `sizes`. Both `parameters` have a standard normal prior, so log E ~ Norm(3, 4^2)."""
            effective_tokens = float(np.exp(np.clip(3 + 4 * parameters[0], -10, 15)))
            return effective_tokens, (one_shot_bonus or parameters[1]) / sizes

        def compute_logits(parameters: np.ndarray) -> np.ndarray:
            effective_tokens, bonuses = decode_parameters(parameters, class_sizes[k_fold])
            return scale_log_likelihoods(log_likelihoods[k_fold], token_counts[k_fold], effective_tokens, bonuses)

        parameters, _ = fit_calibration(compute_logits, 2, labels[k_fold])
        if parameters[1] < 0:  # A negative b is noise, but would decide between similar classes. Refit with b = 0.
            parameters, _ = fit_calibration(lambda free: compute_logits(np.append(free, 0)), 1, labels[k_fold])
            parameters = np.append(parameters, 0)
        return decode_parameters(parameters, self._compute_class_sizes(self._is_usable)[1])


class FoldCheckpoint(Checkpoint):
    """Wraps `parent`, and saves the scores of the finished calibration folds with the state of the current fit."""

    def __init__(self, parent: Checkpoint, n_classes: int) -> None:
        self._parent = parent
        self._saved_state = dict(parent.load_state() or {})
        self.n_finished_folds = int(self._saved_state.pop("finished_folds", 0))
        self.fold_scores = self._saved_state.pop("fold_scores", np.zeros((0, n_classes)))

    def load_state(self) -> CheckpointState | None:
        return self._saved_state or None

    def save_if_due(self, get_state: Callable[[], CheckpointState], /) -> None:
        fold_state = {"finished_folds": np.array(self.n_finished_folds), "fold_scores": self.fold_scores}
        self._parent.save_if_due(lambda: get_state() | fold_state)

    def record_fold_scores(self, score_chunks: Iterable[np.ndarray]) -> None:
        """Append the held-out log-likelihoods of a finished fold, and discard that fold's saved state."""
        self.fold_scores = np.concatenate([self.fold_scores, *score_chunks])
        self.n_finished_folds += 1
        self._saved_state = {}
