"""Warm starts, which update the prototypes of a previous model and keep its part indices."""

from dataclasses import replace

import numpy as np

from vwlda.core.clustering import find_nearest_centroids
from vwlda.core.linalg import normalize_rows, sum_by_group
from vwlda.segmentation.cell_model import estimate_word_log_ratios
from vwlda.segmentation.dendrogram import Dendrogram
from vwlda.segmentation.prototypes import EmbeddedSample, RegionPrototypes
from vwlda.segmentation.segmenter import PROTOTYPE_INVERSE_TEMPERATURE, compute_part_probabilities
from vwlda.segmentation.training import PartInitialization, build_initialization

# The gradient descent that trains centroids in a new vocabulary to reproduce the assignments of the previous model.
DISTILLATION_STEPS = 20
DISTILLATION_LEARNING_RATE = 0.5


def update_prototypes(sample: EmbeddedSample, previous: RegionPrototypes, dendrogram: Dendrogram) -> PartInitialization:
    """Warm-start from `previous`, whose encoder embedded `sample`. Only images new to it move the centroids."""
    previous_indices = previous.find_sample_indices(sample.pixel_hashes)
    is_shared = previous_indices >= 0
    parts = find_nearest_centroids(sample.embeddings, previous.centroids)
    parts[is_shared] = previous.sample_parts[previous_indices[is_shared]]
    is_new = ~is_shared[:, None] & (sample.areas > 0)
    counts = np.bincount(previous.sample_parts.ravel(), minlength=len(previous.centroids)).astype(np.float32)
    updates = sum_by_group(parts[is_new], sample.embeddings[is_new], len(counts)) / (counts[:, None] + 1)
    centroids = normalize_rows(previous.centroids + updates) if is_new.any() else previous.centroids
    return _replace_centroids(sample, previous, centroids, parts, dendrogram)


def map_prototypes_to_vocabulary(
    sample: EmbeddedSample, previous: RegionPrototypes, dendrogram: Dendrogram
) -> PartInitialization:
    """Warm-start from `previous` in another vocabulary. `sample` must include some of its training images.

    The new centroids are fitted by softmax regression to the parts that `previous` assigned in the shared images.
    """
    n_parts = len(previous.centroids)
    previous_indices = previous.find_sample_indices(sample.pixel_hashes)
    is_shared = previous_indices >= 0
    embeddings = sample.embeddings[is_shared].reshape(-1, sample.embeddings.shape[2])
    targets = previous.sample_parts[previous_indices[is_shared]].ravel()
    centroids = normalize_rows(sum_by_group(targets, embeddings, n_parts))
    counts = np.bincount(targets, minlength=n_parts)[:, None] + 1
    for _ in range(DISTILLATION_STEPS):
        residuals = -compute_part_probabilities(PROTOTYPE_INVERSE_TEMPERATURE * embeddings @ centroids.T)
        residuals[np.arange(len(targets)), targets] += 1
        centroids += (DISTILLATION_LEARNING_RATE * residuals.T @ embeddings / counts).astype(np.float32)
    parts = find_nearest_centroids(sample.embeddings, centroids)
    parts[is_shared] = targets.reshape(-1, parts.shape[1])
    return _replace_centroids(sample, previous, centroids, parts, dendrogram)


def _replace_centroids(
    sample: EmbeddedSample, previous: RegionPrototypes, centroids: np.ndarray, parts: np.ndarray, dendrogram: Dendrogram
) -> PartInitialization:
    """Replace the centroids and the sample of `previous`. Its colors remain, and find the cells of its rare parts."""
    n_parts, cell_parts, cell_model = len(dendrogram.part_to_object), sample.expand_to_cells(parts), previous.cell_model
    for image, image_parts in zip(sample.images, cell_parts, strict=True):
        if n_parts > len(centroids) and image.n_channels == cell_model.part_colors.n_channels:
            log_densities = cell_model.part_colors.compute_log_densities(image.compute_colors())
            rare_scores = (log_densities + np.log(cell_model.probability_floors))[:, len(centroids) :]
            is_rare = rare_scores.max(axis=1) > log_densities[:, : len(centroids)].max(axis=1)
            image_parts[is_rare] = len(centroids) + rare_scores[is_rare].argmax(axis=1)
    if sample.encoder is not previous.encoder and not cell_model.is_empty:
        word_log_ratios = estimate_word_log_ratios(sample.count_words_by_part(cell_parts, n_parts))
        cell_model = replace(cell_model, word_log_ratios=word_log_ratios)
    prototypes = replace(previous, encoder=sample.encoder, centroids=centroids, cell_model=cell_model)
    prototypes = replace(prototypes, sample_hashes=sample.pixel_hashes, sample_parts=parts.astype(np.uint16))
    return build_initialization(sample, prototypes, cell_parts, dendrogram)
