"""Kernel ridge regression on one-hot class labels, with closed-form leave-one-group-out cross-validation.

With Gram matrix K, targets Y, ridge r and P = (K + r I)^-1, the dual coefficients are A = P Y. A regression that is
fitted without the images S predicts them exactly as

    Y_S - (P_SS)^-1 A_S,

so one Cholesky factorization cross-validates a hyperparameter setting. Training proceeds one block of images at a
time. A block can correct a regression that was fitted to other images: Y then holds the residuals of that regression,
and the formula still applies.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from scipy.linalg import cholesky, get_lapack_funcs


class KernelBlock(Protocol):
    """One feature of a block of images. X is its (n_images, n_columns) feature matrix."""

    gram: np.ndarray  # float32 (n_images, n_images)

    def apply_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return the scores X W for (n_columns, n_classes) `weights` W."""

    def compute_primal_weights(self, duals: np.ndarray) -> np.ndarray:
        """Return the weights W with X W = `gram` A, for (n_images, n_classes) `duals` A. A linear kernel gives X'A."""


# The kernels of one block of images, by feature name.
TrainingBlock = Mapping[str, KernelBlock]


def compute_inverse_cholesky(gram: np.ndarray, ridge: float | np.ndarray) -> np.ndarray:
    """Return the upper triangular R with R R' = (`gram` + diag(`ridge`))^-1. `gram` is overwritten."""
    gram.flat[:: len(gram) + 1] += ridge
    (invert_triangular,) = get_lapack_funcs(["trtri"], [gram])
    return invert_triangular(cholesky(gram.T, overwrite_a=True, check_finite=False), overwrite_c=True)[0]


@dataclass(frozen=True)
class KernelRidgeRegression:
    """The hyperparameters and the accumulated primal weights of a regression on a weighted sum of kernels."""

    kernel_weights: dict[str, float]  # the factor on each Gram matrix, by feature name
    ridge: float
    weights: dict[str, np.ndarray] = field(default_factory=dict)  # (n_columns, n_classes), by feature name
    intercept: np.ndarray | float = 0.0

    def predict_scores(self, block: TrainingBlock) -> np.ndarray:
        """Return the (n_images, n_classes) scores of `block`, or a scalar 0 if no block has been fitted."""
        return np.add(sum(block[name].apply_weights(weights) for name, weights in self.weights.items()), self.intercept)

    def solve_duals(
        self, block: TrainingBlock, residuals: np.ndarray, groups: np.ndarray, ridge_weights: np.ndarray | float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the dual coefficients that fit `residuals`, and each image's error with its group left out.

        `residuals` is the targets minus `predict_scores(block)`. `ridge_weights` multiplies the ridge for each image,
        so it is the inverse of a sample weight.
        """
        gram = np.ones((len(residuals), len(residuals)), np.float32)  # A constant kernel provides the intercept.
        for name, kernel_weight in self.kernel_weights.items():
            gram += np.float32(kernel_weight) * block[name].gram
        factor = compute_inverse_cholesky(gram, self.ridge * ridge_weights)
        duals = factor @ (factor.T @ residuals.astype(np.float32))
        errors = duals / np.einsum("ij,ij->i", factor, factor)[:, None]  # This is exact for groups of one image.
        group_ids, group_sizes = np.unique(groups, return_counts=True)
        for group_id in group_ids[group_sizes > 1]:
            is_member = groups == group_id
            rows = factor[is_member].astype(np.float64)
            errors[is_member] = np.linalg.solve(rows @ rows.T, duals[is_member])
        return duals, errors

    def apply_dual_update(self, block: TrainingBlock, duals: np.ndarray) -> "KernelRidgeRegression":
        """Return a copy of this regression with the solution from `solve_duals` added to its weights."""
        weights = {
            name: self.weights.get(name, 0) + block[name].compute_primal_weights(np.float32(kernel_weight) * duals)
            for name, kernel_weight in self.kernel_weights.items()
        }
        return replace(self, weights=weights, intercept=self.intercept + duals.sum(axis=0))

    def interpolate_weights(self, other: "KernelRidgeRegression", t: float) -> "KernelRidgeRegression":
        """Return the regression (1 - `t`) * self + `t` * `other`."""
        weights = {name: (1 - t) * self.weights.get(name, 0) + t * other.weights[name] for name in other.weights}
        return replace(self, weights=weights, intercept=(1 - t) * self.intercept + t * other.intercept)
