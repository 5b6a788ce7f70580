"""Probability calibration: a few parameters map held-out class scores to logits, as in temperature scaling.

The parameters minimize the class-balanced log loss, so the probabilities assume equally frequent classes. Targets are
smoothed by Laplace's rule of succession (Platt, 1999): n correct predictions out of n justify a confidence of (n + 1) /
(n + 2), not 1.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

_FINITE_DIFFERENCE_STEP = 1e-4


def compute_effective_class_sizes(
    labels: np.ndarray, groups: np.ndarray, n_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's number of near-duplicate groups, and the geometric mean of that and its number of images."""
    n_groups = np.bincount(np.unique(groups * n_classes + labels) % n_classes, minlength=n_classes)
    return n_groups, np.sqrt(n_groups * np.bincount(labels, minlength=n_classes)).clip(1)


def fit_calibration(
    compute_logits: Callable[[np.ndarray], np.ndarray], n_parameters: int, labels: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the MAP parameters under a standard normal prior, found by L-BFGS, and their mean log loss.

    `compute_logits(parameters)` returns (n_images, n_classes) logits, and `labels` holds the true class indices.
    """
    from scipy.optimize import minimize  # Only training needs it, and it takes 0.2 s to import.

    initial_parameters, class_counts = np.zeros(n_parameters), np.bincount(labels)
    n_classes = compute_logits(initial_parameters).shape[1]
    weights = 1 / class_counts[labels]
    weights *= weights.sum() / (weights @ weights)  # They now sum to the effective sample size.
    smoothing = 1 / (np.count_nonzero(class_counts) * class_counts[labels] + 2)
    targets = np.repeat(smoothing[:, None] / (n_classes - 1), n_classes, axis=1)
    targets[np.arange(len(labels)), labels] = 1 - smoothing

    def compute_loss(logits: np.ndarray) -> float:
        shifted = logits - logits.max(axis=1, keepdims=True)
        return float(weights @ (np.log(np.exp(shifted).sum(axis=1)) - np.einsum("ic,ic->i", targets, shifted)))

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the penalized mean loss and its gradient. The logits are differentiated by finite differences."""
        logits = compute_logits(parameters)
        residuals = weights[:, None] * (softmax(logits, axis=1) - targets)
        steps = _FINITE_DIFFERENCE_STEP * np.eye(n_parameters)
        differences = np.array([np.vdot(residuals, compute_logits(parameters + step) - logits) for step in steps])
        gradient = differences / _FINITE_DIFFERENCE_STEP + parameters
        return (compute_loss(logits) + parameters @ parameters / 2) / weights.sum(), gradient / weights.sum()

    optimum = minimize(compute_objective, initial_parameters, jac=True, method="L-BFGS-B", options={"ftol": 1e-6}).x
    return optimum, compute_loss(compute_logits(optimum)) / weights.sum()
