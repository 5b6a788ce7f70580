"""Initialization of the parts (LDA topics) from clusters of images (documents).

From a random initialization, a fit with few parts often converges to parts that mix the image categories. The images
are therefore clustered first, by spherical k-means on these features of their word counts C_i:

    x_i = normalize(normalize(sqrt(C_i)) - mean)

The square root keeps a frequent word from dominating, and centering removes what all images have in common.

A fit can still split one true part in two and miss another. Where it is cheap, the fit therefore starts with twice as
many parts, and after a few steps merges the pairs that are similar in both their words and their images. With n tokens
in a part and the squared Hellinger distance H, each merge takes the pair (a, b) that minimizes

    n_a n_b / (n_a + n_b) * H(words of a, words of b) * H(images of a, images of b)
"""

import numpy as np

from vwlda.core.clustering import initialize_kmeans_plusplus, iter_agglomerative_merges, run_kmeans
from vwlda.core.hashing import hash_words
from vwlda.core.linalg import normalize_rows
from vwlda.models.math.count_blocks import CountBlock

KMEANS_SAMPLE_SIZE = 2048  # images
# A larger vocabulary is hashed to this many features.
MAX_HASHED_FEATURES = 2048
# The number of candidates for each centroid in greedy k-means++.
N_SEED_CANDIDATES = 32
KMEANS_ITERATIONS = 5
# k-means with few clusters is cheap and sensitive to its seeds, so it restarts until it has fitted this many clusters.
KMEANS_CLUSTER_BUDGET = 64
MAX_KMEANS_RESTARTS = 16


def _compute_hellinger_features(block: CountBlock, n_features: int) -> np.ndarray:
    """Return the float32 (n_images, `n_features`) square roots of the counts, hashed and L2-normalized."""
    sparse = block.to_word_counts()
    flat_indices = sparse.image_indices * n_features + hash_words(sparse.words, n_features)
    features = np.bincount(flat_indices, np.sqrt(sparse.counts), len(sparse) * n_features)
    return normalize_rows(features.reshape(-1, n_features).astype(np.float32))


def cluster_images(blocks: list[CountBlock], n_words: int, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return each image's cluster index. The centroids are fitted to a sample, and some clusters may be empty."""
    n_features = min(n_words, MAX_HASHED_FEATURES)
    token_counts = np.concatenate([block.token_counts for block in blocks])
    is_sampled = np.zeros(len(token_counts), bool)
    is_sampled[rng.permutation(np.flatnonzero(token_counts))[:KMEANS_SAMPLE_SIZE]] = True
    masks = np.split(is_sampled, np.cumsum([len(block) for block in blocks])[:-1])
    samples = [_compute_hellinger_features(block, n_features)[mask] for block, mask in zip(blocks, masks, strict=True)]
    points = np.concatenate(samples)
    mean = points.mean(0)
    points = normalize_rows(points - mean)

    n_clusters = min(n_clusters, len(points))
    gram = points @ points.T
    solutions = []
    for _ in range(np.clip(KMEANS_CLUSTER_BUDGET // n_clusters, 1, MAX_KMEANS_RESTARTS)):
        seeds = initialize_kmeans_plusplus(points, n_clusters, rng, n_trials=N_SEED_CANDIDATES, gram=gram)
        solutions.append(run_kmeans(points, seeds, KMEANS_ITERATIONS))
    centroids = max(solutions, key=lambda solution: (points @ solution.T).max(1).sum())
    labels = [((_compute_hellinger_features(block, n_features) - mean) @ centroids.T).argmax(1) for block in blocks]
    return np.concatenate(labels)


def merge_parts(image_counts: np.ndarray, word_counts: np.ndarray, n_parts: int) -> tuple[np.ndarray, np.ndarray]:
    """Merge the columns of (n_images, M) `image_counts` and (K, M) `word_counts` until `n_parts` remain."""
    matrices = image_counts.T.copy(), word_counts.T.copy()
    # The dot product of two such rows is the Bhattacharyya coefficient, which is 1 - H.
    unit_roots = [normalize_rows(np.sqrt(matrix)) for matrix in matrices]
    part_sizes = word_counts.sum(0, dtype=np.float64) + 1e-9

    def compute_costs(parts: np.ndarray) -> np.ndarray:
        image_distances, word_distances = (np.maximum(1 - roots[parts] @ roots.T, 0) for roots in unit_roots)
        return image_distances * word_distances / np.add.outer(1 / part_sizes[parts], 1 / part_sizes)

    def merge_pair(target: int, source: int, other_parts: np.ndarray) -> np.ndarray:
        part_sizes[target] += part_sizes[source]
        for matrix, roots in zip(matrices, unit_roots, strict=True):
            matrix[target] += matrix[source]
            roots[target] = normalize_rows(np.sqrt(matrix[target]))
        return compute_costs(np.array([target]))[0, other_parts]

    merges = iter_agglomerative_merges(compute_costs(np.arange(len(part_sizes))), merge_pair, n_parts)
    removed_parts = [source for _, source in merges]
    image_counts, word_counts = (np.ascontiguousarray(np.delete(matrix, removed_parts, 0).T) for matrix in matrices)
    return image_counts, word_counts
