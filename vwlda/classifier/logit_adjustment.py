"""Calibration of regression scores to logits under which rare and frequent classes have equal weight.

Ridge regression shrinks the scores of a class with few images, and with this many features, weighting its images
helps little. The scores s are therefore corrected after training. With r_c the size of class c divided by the
geometric mean of the class sizes,

    logit_c = inverse_temperature * (s_c / r_c^exponent - shift * log r_c).

The three parameters are fitted to out-of-fold scores. Classes of equal size retain their ranking.
"""

from typing import NamedTuple

import numpy as np

from vwlda.classifier.training_set import TrainingSet
from vwlda.core.calibration import fit_calibration

# Used if no class has two groups, so that none can be left out. A one-hot score vector then means odds of 7 to 1.
UNCALIBRATED_LOG_ODDS = 2.0
# A class with one group has no informative out-of-fold score. Its members are assumed to score this many times the
# RMS score of non-members. Values from 2 to 4 give about the same accuracy.
SINGLETON_CLASS_MARGIN = 3.0
# The offset of a class without training images.
_ABSENT_CLASS_LOGIT = -50.0


class LogitAdjustment(NamedTuple):
    """A per-class affine map from scores to logits."""

    scales: np.ndarray  # (n_classes,)
    offsets: np.ndarray  # (n_classes,)

    def compute_logits(self, scores: np.ndarray) -> np.ndarray:
        return scores * self.scales + self.offsets


def compute_class_ridge_weights(training_set: TrainingSet) -> np.ndarray:
    """Return a ridge multiplier of at least 1 for each class, which down-weights the images of frequent classes.

    All multipliers are 1 if a class has a single group, because weighting would then only blur the scores.
    """
    n_groups, class_sizes = training_set.class_sizes
    if 1 in n_groups:
        return np.ones(len(class_sizes))
    # The reference is the lower quartile, so that one tiny class among many does not down-weight all the others.
    return np.sqrt(class_sizes / np.quantile(class_sizes[n_groups > 0], 0.25, method="lower")).clip(1)


def fit_logit_adjustment(
    out_of_fold_scores: np.ndarray, test_set: TrainingSet, training_set: TrainingSet
) -> tuple[LogitAdjustment, float]:
    """Return the fitted adjustment and its class-balanced log loss.

    `out_of_fold_scores` is (n_images, n_classes) for `test_set`, from a regression on `training_set`.
    """
    n_groups, class_sizes = training_set.class_sizes
    is_present, targets, labels = n_groups > 0, test_set.one_hot_labels, test_set.labels
    log_ratios = np.log(class_sizes) - np.log(class_sizes[is_present]).mean()
    # Impute the scores of the images of single-group classes by moving them toward their targets.
    non_member_rms = np.sqrt((out_of_fold_scores**2 * (1 - targets)).sum(axis=0) / (1 - targets).sum(axis=0).clip(1))
    margins = np.minimum(SINGLETON_CLASS_MARGIN * non_member_rms, 1) * (n_groups == 1)
    scores = out_of_fold_scores + margins[labels, None] * (targets - out_of_fold_scores)

    def build_adjustment(params: np.ndarray) -> LogitAdjustment:
        """Build the adjustment from three parameters that have a standard normal prior."""
        inverse_temperature, exponent, shift = np.exp(2 + 4 * params[0]), 0.5 + 0.3 * params[1], 0.1 * params[2]
        scales = inverse_temperature * np.exp(-exponent * log_ratios)
        return LogitAdjustment(scales, -inverse_temperature * shift * log_ratios)

    params, loss = fit_calibration(lambda trial: build_adjustment(trial).compute_logits(scores), 3, labels)
    is_testable = n_groups[labels] > 1
    if not is_testable.any():
        params[0] = (np.log(UNCALIBRATED_LOG_ODDS + np.log(len(class_sizes) - 1)) - 2) / 4
        loss = 0.0
    elif not is_testable.all():
        # Imputed scores may determine the decision boundaries, but not the temperature, so it is refitted without them.
        logits = build_adjustment(params).compute_logits(scores[is_testable]) / np.exp(4 * params[0])
        params[:1], loss = fit_calibration(lambda trial: np.exp(4 * trial[0]) * logits, 1, labels[is_testable])
    scales, offsets = build_adjustment(params)
    return LogitAdjustment(scales, np.where(is_present, offsets, _ABSENT_CLASS_LOGIT)), loss
