"""k-means on uint8 descriptors, which learns the visual words and the Fisher components.

Lloyd's algorithm (Lloyd, 1982) moves each centroid c to the mean of its vectors. Early iterations need only an
approximate mean, so they use a growing fraction of the sample. Successive updates point in nearly the same direction,
so all iterations except the first and the last are over-relaxed:

    c <- c + OVER_RELAXATION (mean - c).

Cluster sums are integers, so the result does not depend on how the work is divided among threads.
"""

import numpy as np

from vwlda.core.linalg import sum_by_group
from vwlda.core.parallel import SERIAL_EXECUTOR, Executor, split_range
from vwlda.encoding.integer_pca import IntegerPCA
from vwlda.encoding.quantizer import VectorQuantizer
from vwlda.errors import VwldaError

OVER_RELAXATION = 1.7
# The fraction of the sample that each iteration uses.
SAMPLE_FRACTION_SCHEDULE = (1 / 8, 1 / 8, 1 / 4, 1 / 4, 1 / 4, 1 / 2, 1 / 2, 1 / 2, 1, 1, 1, 1)
_MIN_SAMPLES_PER_CENTROID = 32
_VECTORS_PER_TASK = 8192
_MAX_RESEED_ATTEMPTS = 50


class TooFewVectorsError(VwldaError):
    """More centroids were requested than there are distinct vectors."""

    def __init__(self, n_requested: int, n_available: int) -> None:
        super().__init__(
            f"{n_requested:,} words need as many distinct descriptors, and the training images give {n_available:,}. "
            "Lower --words, or add images."
        )


def fit_kmeans(
    sample: np.ndarray,
    n_clusters: int,
    rng: np.random.Generator,
    executor: Executor = SERIAL_EXECUTOR,
    *,
    pca: IntegerPCA | None = None,
    is_binary: bool = False,
    schedule: tuple[float, ...] = SAMPLE_FRACTION_SCHEDULE,
) -> np.ndarray:
    """Return uint8 (n_clusters, length) centroids, none of whose clusters is empty, or raise TooFewVectorsError.

    `sample` must be shuffled, and padded by `pad_to_simd_width`. Its first distinct rows are the initial centroids.
    If `is_binary`, its values are 0 or 255 and each centroid is the majority vote of its vectors, without
    over-relaxation. Squared distances are then proportional to Hamming distances.
    """
    pca = pca or IntegerPCA.fit(sample)
    centroids = select_unique_rows(sample, n_clusters)
    if len(centroids) < n_clusters:
        raise TooFewVectorsError(n_clusters, len(centroids))
    unrounded = centroids.astype(np.float32)
    for iteration, fraction in enumerate(schedule):
        batch_size = min(len(sample), max(int(fraction * len(sample)), _MIN_SAMPLES_PER_CENTROID * n_clusters))
        start = rng.integers(len(sample) - batch_size + 1)
        batch = sample[start : start + batch_size]
        labels, squared_distances = _assign_clusters(batch, centroids, pca, executor)
        cluster_sizes = np.bincount(labels, minlength=n_clusters)[:, None]
        means = sum_by_group(labels, batch, n_clusters, dtype=np.uint32) / np.maximum(cluster_sizes, 1)
        step_size = 1 if is_binary or iteration in (0, len(schedule) - 1) else OVER_RELAXATION
        unrounded += step_size * (means - unrounded)
        centroids = np.uint8(255) * (unrounded > 127.5) if is_binary else unrounded.clip(0, 255).round()
        centroids = centroids.astype(np.uint8)
        reseeded = _reseed_empty_clusters(centroids, batch, labels, squared_distances, rng)
        unrounded[reseeded] = centroids[reseeded]
    for _ in range(_MAX_RESEED_ATTEMPTS):
        # A quarter of the sample is nearly always enough to show that no cluster is empty.
        for batch in (sample[: len(sample) // 4], sample):
            labels, squared_distances = _assign_clusters(batch, centroids, pca, executor)
            if np.bincount(labels, minlength=n_clusters).all():
                return centroids
        _reseed_empty_clusters(centroids, sample, labels, squared_distances, rng)
    raise TooFewVectorsError(n_clusters, len(np.unique(labels)))


def select_unique_rows(vectors: np.ndarray, max_rows: int) -> np.ndarray:
    """Return up to `max_rows` distinct rows of `vectors`, in order of first occurrence."""
    first_indices: dict[bytes, int] = {}
    for index, vector in enumerate(vectors):
        if len(first_indices) == max_rows:
            break
        first_indices.setdefault(vector.tobytes(), index)
    return vectors[list(first_indices.values())]


def _assign_clusters(
    vectors: np.ndarray, centroids: np.ndarray, pca: IntegerPCA, executor: Executor
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each vector's nearest centroid, and the squared distance to it."""
    chunks = [vectors[rows] for rows in split_range(len(vectors), _VECTORS_PER_TASK)] or [vectors]
    labels, squared_distances = zip(*executor.map_tasks(VectorQuantizer(centroids, pca), chunks), strict=True)
    return np.concatenate(labels), np.concatenate(squared_distances)


def _reseed_empty_clusters(
    centroids: np.ndarray, vectors: np.ndarray, labels: np.ndarray, errors: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Replace the centroids of empty clusters in place, and return their indices.

    The new centroids are distinct `vectors`, sampled without replacement in proportion to their squared quantization
    `errors`. Dividing by exponential variates and sorting gives such a sample.
    """
    empty_clusters = np.flatnonzero(np.bincount(labels, minlength=len(centroids)) == 0)
    if len(empty_clusters):
        priorities = errors / rng.exponential(size=len(vectors))
        replacements = select_unique_rows(vectors[np.argsort(-priorities)], len(empty_clusters))
        empty_clusters = empty_clusters[: len(replacements)]
        centroids[empty_clusters] = replacements
    return empty_clusters
