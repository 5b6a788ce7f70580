"""Fitting of region prototypes and their dendrogram, and of the token assignments that initialize a part model.

Plain k-means would split the largest objects and miss the small ones. The superpixels are therefore over-clustered,
and the fine clusters are merged into parts by the same linkage that merges parts into objects (see `dendrogram`). For a
supervised model each class is clustered separately, so classes share a part or an object only if it is very similar in
both.

The clusters and the rare parts give every cell of the sample a part, from which the cell model is estimated.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vwlda.core.clustering import find_nearest_centroids, initialize_kmeans_plusplus, run_kmeans
from vwlda.core.corpus import Corpus
from vwlda.core.linalg import normalize_rows, sum_by_group
from vwlda.segmentation.cell_model import CellModel, choose_word_sigma, estimate_word_log_ratios
from vwlda.segmentation.dendrogram import BOUNDARY_CONTRAST_WEIGHT, Dendrogram, compute_linkage, cut_dendrogram
from vwlda.segmentation.part_colors import PartColors, sample_cell_colors
from vwlda.segmentation.part_similarity import compute_boundary_contrast, compute_part_similarities
from vwlda.segmentation.prototypes import EmbeddedSample, RegionPrototypes
from vwlda.segmentation.rare_parts import find_rare_parts

N_FINE_CLUSTERS = 128
MAX_CLUSTERED_SUPERPIXELS = 30_000
SUPERPIXEL_KMEANS_ITERATIONS = 10
# The linkage of fine clusters. A part has a single centroid, so it must be more compact than an object.
PART_LINKAGE_INVERSE_TEMPERATURE, PART_LINKAGE_SIZE_EXPONENT = 6.0, 0.4
# The probability that a cell's part is drawn from the whole collection, and not from the superpixels around it.
CONTEXT_FREE_PROBABILITY = 0.01
# For supervised models: fine clusters per part, and the weight of a cluster's one-hot class beside its embedding.
CLUSTERS_PER_PART = 1.5
CLASS_INDICATOR_WEIGHT = 0.7
SUPERVISED_TOPIC_WEIGHT = 1.5


class PartInitialization(NamedTuple):
    """The starting point of a part model's fit."""

    assigned_corpus: Corpus  # a sample of images, with a part and an object for each token
    dendrogram: Dendrogram
    prototypes: RegionPrototypes | None


def _fit_fine_clusters(embeddings: np.ndarray, n_clusters: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Run spherical k-means on a subsample. Return the centroids and their estimated sizes, which are positive."""
    sample = embeddings[rng.permutation(len(embeddings))[:MAX_CLUSTERED_SUPERPIXELS]]
    centroids = run_kmeans(sample, initialize_kmeans_plusplus(sample, n_clusters, rng), SUPERPIXEL_KMEANS_ITERATIONS)
    counts = np.bincount(find_nearest_centroids(sample, centroids), minlength=n_clusters)
    return centroids, counts * (len(embeddings) / len(sample)) + 1e-3


def _merge_fine_clusters(
    centroids: np.ndarray, sizes: np.ndarray, n_parts: int, contrast: np.ndarray | float = 0
) -> np.ndarray:
    """Return the part of each fine cluster."""
    cosines = centroids @ centroids.T - BOUNDARY_CONTRAST_WEIGHT * contrast
    merges, _ = compute_linkage(cosines, sizes, PART_LINKAGE_INVERSE_TEMPERATURE, PART_LINKAGE_SIZE_EXPONENT)
    return cut_dendrogram(merges, sizes, n_parts)


def fit_prototypes(sample: EmbeddedSample, n_parts: int, n_objects: int | None, seed: int) -> PartInitialization:
    """Divide the cells of `sample` among `n_parts` parts. `n_objects` of None selects the default cut."""
    rng = np.random.default_rng(seed)
    fine_centroids, sizes = _fit_fine_clusters(sample.embeddings[sample.areas > 0], max(n_parts, N_FINE_CLUSTERS), rng)
    superpixels = [image.superpixels for image in sample.images]
    fine_contrast: np.ndarray | float = 0
    if edge_weight := sample.encoder.config.edge_weight:
        fine_clusters = find_nearest_centroids(sample.embeddings, fine_centroids)
        fine_contrast = edge_weight * compute_boundary_contrast(superpixels, fine_clusters, len(sizes))

    def cluster_superpixels(n_clusters: int) -> tuple[np.ndarray, np.ndarray]:
        cluster_to_part = _merge_fine_clusters(fine_centroids, sizes, n_clusters, fine_contrast)
        centroids = normalize_rows(sum_by_group(cluster_to_part, fine_centroids * sizes[:, None], n_clusters))
        return centroids, find_nearest_centroids(sample.embeddings, centroids)

    centroids, parts = cluster_superpixels(n_parts)
    cell_parts = sample.expand_to_cells(parts)
    indices, images = sample.find_main_modality()
    rare_parts = np.full(cell_parts.shape, -1)
    if images:
        rare_parts[indices] = find_rare_parts(images, cell_parts[indices], n_parts, rng)
    if n_rare_parts := rare_parts.max() + 1:
        centroids, parts = cluster_superpixels(n_parts - n_rare_parts)
        cell_parts = np.where(rare_parts < 0, sample.expand_to_cells(parts), len(centroids) + rare_parts)
    prototypes = _build_prototypes(sample, centroids, parts, cell_parts, n_parts)
    contrast = compute_boundary_contrast(superpixels, parts, n_parts)
    similarities = compute_part_similarities(sample, centroids, cell_parts, n_parts)
    areas = sample.measure_areas(cell_parts, n_parts)
    dendrogram = Dendrogram.from_similarities(similarities, areas, n_objects, contrast)
    return build_initialization(sample, prototypes, cell_parts, dendrogram)


def fit_supervised_prototypes(
    sample: EmbeddedSample, n_parts: int, n_objects: int | None, seed: int
) -> PartInitialization:
    """Cluster each class separately, and merge the clusters into parts. Unlabelled images form one more class."""
    assert sample.corpus.labels is not None
    rng = np.random.default_rng(seed)
    classes, class_indices = np.unique(sample.corpus.labels, return_inverse=True)
    n_per_class = int(np.ceil(CLUSTERS_PER_PART * n_parts / len(classes)))
    clusters, class_fits = np.empty(sample.areas.shape, np.intp), []
    for class_index in range(len(classes)):
        is_member = class_indices == class_index
        embeddings = sample.embeddings[is_member]
        class_centroids, class_sizes = _fit_fine_clusters(embeddings[sample.areas[is_member] > 0], n_per_class, rng)
        clusters[is_member] = class_index * n_per_class + find_nearest_centroids(embeddings, class_centroids)
        class_fits.append((class_centroids, class_sizes))
    fine_centroids, sizes = map(np.concatenate, zip(*class_fits, strict=True))
    class_indicators = np.eye(len(classes), dtype=np.float32).repeat(n_per_class, axis=0)
    augmented_centroids = normalize_rows(np.hstack([fine_centroids, CLASS_INDICATOR_WEIGHT * class_indicators]))
    cluster_to_part = _merge_fine_clusters(augmented_centroids, sizes, n_parts)
    sums = sum_by_group(cluster_to_part, augmented_centroids * sizes[:, None], n_parts)
    part_sizes = np.bincount(cluster_to_part, sizes) / sizes.sum()
    dendrogram = Dendrogram.from_similarities(normalize_rows(sums) @ normalize_rows(sums).T, part_sizes, n_objects)
    centroids = normalize_rows(sums[:, : fine_centroids.shape[1]])
    parts = cluster_to_part[clusters]
    cell_parts = sample.expand_to_cells(parts)
    prototypes = _build_prototypes(sample, centroids, parts, cell_parts, n_parts)
    prototypes = replace(prototypes, topic_weight=SUPERVISED_TOPIC_WEIGHT)
    return build_initialization(sample, prototypes, cell_parts, dendrogram)


def _build_prototypes(
    sample: EmbeddedSample, centroids: np.ndarray, parts: np.ndarray, cell_parts: np.ndarray, n_parts: int
) -> RegionPrototypes:
    """Complete `centroids` with the colors of the parts. `parts` is per superpixel, and `cell_parts` is per cell."""
    indices, images = sample.find_main_modality()
    part_colors = PartColors.fit(*sample_cell_colors(images, cell_parts[indices]), n_parts) if images else PartColors()
    floors = sample.measure_areas(cell_parts, n_parts).astype(np.float32)
    floors[: len(centroids)] *= CONTEXT_FREE_PROBABILITY  # A rare part is always free of context.
    word_log_ratios = estimate_word_log_ratios(sample.count_words_by_part(cell_parts, n_parts))
    word_sigma = choose_word_sigma(float(sample.corpus.token_counts.mean()))
    return RegionPrototypes(
        encoder=sample.encoder,
        centroids=centroids,
        contrast_gain=sample.contrast_gain,
        topic_weight=sample.encoder.config.topic_weight,
        sample_hashes=sample.pixel_hashes,
        sample_parts=parts.astype(np.uint16),
        cell_model=CellModel(part_colors, word_log_ratios, word_sigma, floors),
    )


def build_initialization(
    sample: EmbeddedSample, prototypes: RegionPrototypes, cell_parts: np.ndarray, dendrogram: Dendrogram
) -> PartInitialization:
    """Give each token the part of its cell, from (n_images, n_cells) `cell_parts`, and bundle the results."""
    token_parts = sample.get_token_values(cell_parts)
    corpus = replace(sample.corpus, parts=token_parts.astype(np.int32), objects=dendrogram.part_to_object[token_parts])
    return PartInitialization(corpus, dendrogram, prototypes)
