"""Batches of two-dimensional Gaussians, for the token positions of the constellation and scene models.

A Gaussian's log density is linear in the monomials (1, x, y, xx, xy, yy) of a point, and their weighted sums (the
moments) are its sufficient statistics. Densities and fits of any number of Gaussians are thus one matrix product each.

The scene model observes x = u + v, with latent u ~ Norm(mu_u, Sigma_u) and v ~ Norm(mu_v, Sigma_v). With the gain
A = Sigma_u (Sigma_u + Sigma_v)^-1,

    u | x ~ Norm(mu_u + A (x - mu_u - mu_v), (I - A) Sigma_u).

That mean is linear in x, so over points x with mean m and covariance S, the summand u has

    mean mu_u + A (m - mu_u - mu_v)    and covariance A S A' + (I - A) Sigma_u.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_WISHART_DEGREES_OF_FREEDOM = 8


def compute_monomials(points: np.ndarray) -> np.ndarray:
    """Return the (n_points, 6) monomials (1, x, y, xx, xy, yy) of the (n_points, 2) `points`."""
    x, y = points.T
    return np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=1)


def _compute_outer_products(vectors: np.ndarray) -> np.ndarray:
    return vectors[..., :, None] * vectors[..., None, :]


def _invert_symmetric_2x2(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the inverses and determinants in closed form, because LAPACK is slow on many small matrices."""
    determinants = matrices[..., 0, 0] * matrices[..., 1, 1] - matrices[..., 0, 1] ** 2
    return matrices[..., ::-1, ::-1] * [[1, -1], [-1, 1]] / determinants[..., None, None], determinants


@dataclass(frozen=True)
class LayoutEllipse:
    """The token positions of one part or object in one class, in the unit square with x rightward and y downward."""

    class_index: int
    component_type: str  # "part" or "object"
    index: int  # of the part or object
    weight: float  # its fraction of the tokens of the class
    mean: np.ndarray  # (2,)
    covariance: np.ndarray  # (2, 2)


class Gaussians(NamedTuple):
    """An array of two-dimensional Gaussians. Its shape is the leading axes of both fields."""

    means: np.ndarray  # (..., 2)
    covariances: np.ndarray  # (..., 2, 2)

    @staticmethod
    def from_moments(moments: np.ndarray) -> "Gaussians":
        """Return the maximum-likelihood fits to `moments`, (..., 6) sums of monomials with positive total weights."""
        averages = moments / moments[..., :1]
        means = averages[..., 1:3]
        return Gaussians(means, averages[..., [[3, 4], [4, 5]]] - _compute_outer_products(means))

    @staticmethod
    def from_prior(count: int, center: float, max_offset: float, std: float, rng: np.random.Generator) -> "Gaussians":
        """Sample means uniformly within `max_offset` of `center`, and Wishart covariances with mean `std`^2 I."""
        factors = rng.normal(0, std / _WISHART_DEGREES_OF_FREEDOM**0.5, (count, 2, _WISHART_DEGREES_OF_FREEDOM))
        return Gaussians(center + rng.uniform(-max_offset, max_offset, (count, 2)), factors @ factors.swapaxes(1, 2))

    def compute_log_density_coefficients(self) -> np.ndarray:
        """Return the (..., 6) coefficients whose dot product with a point's monomials is its log density."""
        precisions, determinants = _invert_symmetric_2x2(self.covariances)
        linear = (precisions * self.means[..., None, :]).sum(-1)
        constant = -np.log(2 * np.pi) - (np.log(determinants) + (linear * self.means).sum(-1)) / 2
        quadratic = precisions[..., [0, 0, 1], [0, 1, 1]] * [-0.5, -1, -0.5]
        return np.concatenate([constant[..., None], linear, quadratic], axis=-1)

    def add_variance(self, variance: float) -> "Gaussians":
        """Add `variance`, which may be negative, to the diagonal of each covariance."""
        return Gaussians(self.means, self.covariances + variance * np.eye(2))

    def clip_eigenvalues(self, min_variance: float) -> "Gaussians":
        """Raise eigenvalues to `min_variance`, which gives the maximum-likelihood covariances under that bound."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.covariances)
        clipped = (eigenvectors * np.maximum(eigenvalues, min_variance)[..., None, :]) @ eigenvectors.swapaxes(-1, -2)
        return Gaussians(self.means, (clipped + clipped.swapaxes(-1, -2)) / 2)

    def swap_axes(self) -> "Gaussians":
        """Transpose a matrix of Gaussians."""
        return Gaussians(self.means.swapaxes(0, 1), self.covariances.swapaxes(0, 1))

    def compute_pairwise_sums(self, other: "Gaussians") -> "Gaussians":
        """Return the (n, m) distributions of u + v, for u from each of these n Gaussians and v from the m `other`."""
        return Gaussians(self.means[:, None] + other.means, self.covariances[:, None] + other.covariances)

    def merge_components(self, weights: np.ndarray) -> "Gaussians":
        """Return the moment-matched Gaussian of each mixture along the last axis of the unnormalized `weights`."""
        weights = weights / weights.sum(-1, keepdims=True)
        means = (weights[..., None] * self.means).sum(-2)
        second_moments = (weights[..., None, None] * (self.covariances + _compute_outer_products(self.means))).sum(-3)
        return Gaussians(means, second_moments - _compute_outer_products(means))

    def infer_summand(self, total: "Gaussians", observed: "Gaussians") -> "Gaussians":
        """Return the posterior mean and covariance of the summand u whose prior is `self`, as derived above.

        `total` is the prior of x = u + v, and `observed` holds the empirical mean and covariance of x.
        """
        gain = self.covariances @ _invert_symmetric_2x2(total.covariances)[0]
        means = self.means + (gain * (observed.means - total.means)[..., None, :]).sum(-1)
        covariances = self.covariances + gain @ (observed.covariances @ gain.swapaxes(-1, -2) - self.covariances)
        return Gaussians(means, covariances)

    def sample_points(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return (len(indices), 2) points, one from the Gaussian at each of `indices`."""
        cholesky_factors = np.linalg.cholesky(self.covariances)[indices]
        return self.means[indices] + (cholesky_factors * rng.standard_normal((len(indices), 1, 2))).sum(-1)

    def validate_arrays(self, name: str, count: int) -> None:
        """Raise ValueError unless there are `count` valid Gaussians. `name` is the prefix of their stored keys."""
        if self.means.shape != (count, 2) or self.covariances.shape != (count, 2, 2):
            raise ValueError(f"{name}_means and {name}_covariances do not have shapes ({count}, 2) and ({count}, 2, 2)")
        if not all(values.dtype.kind == "f" and (np.abs(values) < 1e6).all() for values in self):
            raise ValueError(f"{name}_means or {name}_covariances has a value that is not a float within 1e6 of zero")
        is_symmetric = np.allclose(self.covariances, self.covariances.swapaxes(1, 2))
        if not is_symmetric or np.linalg.eigvalsh(self.covariances).min() < 1e-12:
            raise ValueError(f"{name}_covariances has a matrix that is not symmetric positive definite")
