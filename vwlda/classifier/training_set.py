"""The labels and cross-validation groups of the classifier's training images, and their division into blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vwlda.classifier.metrics import compute_accuracy_metrics
from vwlda.core.calibration import compute_effective_class_sizes

# Up to this many images, the regression is solved exactly, in one block.
MAIN_BLOCK_SIZE = 2048
# The approximate number of images in each additional block.
EXTRA_BLOCK_SIZE = 1024
# A group is never split across blocks. A larger group is subsampled, since further near-duplicates add little.
MAX_GROUP_SIZE = 512


@dataclass(frozen=True)
class TrainingSet:
    """The class and the cross-validation group of each training image."""

    classes: Sequence[str]
    labels: np.ndarray  # indices into `classes`
    groups: np.ndarray  # near-duplicates have the same group id, and are always left out together

    def select_rows(self, rows: np.ndarray) -> "TrainingSet":
        return TrainingSet(self.classes, self.labels[rows], self.groups[rows])

    @cached_property
    def class_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of groups in each class, and its effective number of images."""
        return compute_effective_class_sizes(self.labels, self.groups, len(self.classes))

    @property
    def is_testable(self) -> np.ndarray:
        """Whether each image's class has another group, without which cross-validation cannot predict the image."""
        return self.class_sizes[0][self.labels] > 1

    @property
    def one_hot_labels(self) -> np.ndarray:
        return np.equal.outer(self.labels, np.arange(len(self.classes))).astype(np.float32)

    def split_into_blocks(self, seed: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the image indices of the main block, and of each extra block.

        The main block takes whole groups from the classes in round-robin order, so rare classes are represented. The
        remaining groups are divided into extra blocks of about equal size.
        """
        indices = np.random.default_rng(seed).permutation(len(self.labels))
        indices = indices[_count_prior_occurrences(self.groups[indices]) < MAX_GROUP_SIZE]
        # Make each group contiguous, with the groups in the random order of their first images.
        _, first_occurrences, groups = np.unique(self.groups[indices], return_index=True, return_inverse=True)
        order = np.argsort(first_occurrences[groups], kind="stable")
        indices, groups = indices[order], groups[order]
        group_starts = np.flatnonzero(np.diff(groups, prepend=-1))
        group_sizes = np.diff(group_starts, append=len(indices))

        round_robin = np.argsort(_count_prior_occurrences(self.labels[indices])[group_starts], kind="stable")
        is_main_group = np.zeros(len(group_starts), bool)
        is_main_group[round_robin] = group_sizes[round_robin].cumsum() <= MAIN_BLOCK_SIZE
        is_main = np.repeat(is_main_group, group_sizes)
        if is_main.all():
            return indices, []
        extra_indices, extra_sizes = indices[~is_main], group_sizes[~is_main_group]
        n_blocks = -(-len(extra_indices) // EXTRA_BLOCK_SIZE)
        block_ids = np.repeat((extra_sizes.cumsum() - 1) * n_blocks // len(extra_indices), extra_sizes)
        return indices[is_main], [extra_indices[block_ids == block_id] for block_id in np.unique(block_ids)]

    def restore_class_priors(self, out_of_fold_scores: np.ndarray) -> np.ndarray:
        """Add back the class frequency that each image's fold loses when its group is left out.

        Without this correction, a small training set with weak features would have a cross-validated accuracy near 0.
        """
        targets = self.one_hot_labels
        _, group_indices, group_sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        group_class_counts = np.zeros((len(group_sizes), targets.shape[1]), np.float32)
        np.add.at(group_class_counts, (group_indices, self.labels), 1)
        fold_priors = (targets.sum(axis=0) - group_class_counts) / (len(targets) - group_sizes[:, None]).clip(1)
        return out_of_fold_scores + (targets.mean(axis=0) - fold_priors[group_indices]) * self.is_testable[:, None]

    def compute_accuracy_metrics(self, probabilities: np.ndarray) -> dict[str, Any]:
        """Return the accuracy metrics of (n_images, n_classes) out-of-fold `probabilities` for these images."""
        return compute_accuracy_metrics(self.labels, probabilities.argmax(axis=1), self.classes)


def _count_prior_occurrences(values: np.ndarray) -> np.ndarray:
    """Return, for each entry of `values`, the number of preceding entries that are equal to it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.intp)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
