"""Principal component analysis (PCA): exact, randomized and whitened.

Callers center their data, or deliberately do not. Components are columns, in order of decreasing variance.
"""

import numpy as np

_POWER_ITERATIONS = 2


def compute_pca(scatter: np.ndarray, n_components: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading eigenvectors (n, n_components) and eigenvalues (n_components,) of a symmetric (n, n) matrix.

    Given the scatter matrix X'X, these are the principal axes of X. Given the Gram matrix XX', they are the
    normalized coordinates of its rows, as in kernel PCA.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(scatter)
    return eigenvectors[:, ::-1][:, :n_components], eigenvalues[::-1][:n_components]


def compute_randomized_pca(
    samples: np.ndarray, n_components: int, rng: np.random.Generator, n_oversamples: int = 16
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `n_components` principal axes (n_features, n_components), and the variance along each.

    `samples` is float32 (n_samples, n_features). The method is randomized subspace iteration (Halko, Martinsson and
    Tropp, 2011).
    """
    basis = rng.standard_normal((samples.shape[1], n_components + n_oversamples), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(samples.T @ (samples @ basis))[0]
    projected = samples @ basis
    rotation, variances = compute_pca(projected.T @ projected / len(samples))
    return (basis @ rotation)[:, :n_components], np.maximum(variances[:n_components], 0)


def compute_whitening_matrix(samples: np.ndarray, n_components: int, n_whitened: int, exponent: float) -> np.ndarray:
    """Return the (n_features, n_components) projection onto principal axes divided by eigenvalue ** `exponent`.

    An exponent of 0.5 gives equal variances. Axes after the first `n_whitened` share the scale of the last whitened
    one: in a small sample they describe single rows, and amplifying them would make all rows equally far apart.
    """
    axes, eigenvalues = compute_pca(samples.T @ samples, n_components)
    return axes / np.maximum(eigenvalues, eigenvalues[:n_whitened][-1] + 1e-6) ** exponent
