"""Inference of the part probabilities of superpixels, for any part model. `label_map` upsamples the result.

The method depends on the model:

- With region prototypes, a superpixel with the embedding x, in an image or tile with the part proportions theta, has

      P(part m)  proportional to  exp(beta x . centroid_m) (theta_m + epsilon / n_parts)^topic_weight,

  where beta is PROTOTYPE_INVERSE_TEMPERATURE and epsilon is TOPIC_PRIOR_SMOOTHING. Each part's floor is then added (see
  `cell_model`), which is the only probability that a rare part has.
- With one part per class, the superpixels are divided among the parts in the proportions theta by Sinkhorn scaling.
- Otherwise the model assigns a part to each token, and the tokens in and around a superpixel vote.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import softmax

from vwlda.core.corpus import Corpus
from vwlda.core.linalg import MIN_FLOAT32_LOG, normalize_rows, sum_by_group
from vwlda.models.base import PartModel
from vwlda.segmentation.bilateral import SIGMA_COLOR
from vwlda.segmentation.cell_model import CellLikelihood
from vwlda.segmentation.dendrogram import Dendrogram
from vwlda.segmentation.label_map import ImageSegmentation
from vwlda.segmentation.part_colors import PartColors
from vwlda.segmentation.prototypes import RegionPrototypes
from vwlda.segmentation.segmented_image import SegmentedImage
from vwlda.segmentation.superpixels import N_SUPERPIXELS, SUPERPIXEL_GRID_SIZE

MAX_PARTS_PER_IMAGE = 48
# A part that has no superpixel in an image is considered only if it beats the others in some cell by this much.
MIN_CANDIDATE_LOG_ODDS = 3.0
PROTOTYPE_INVERSE_TEMPERATURE = 20.0
TOPIC_PRIOR_SMOOTHING = 0.1
# The bilateral kernel that pools tokens for a model without prototypes.
TOKEN_VOTE_SIGMA_SPATIAL = 1.5  # superpixel widths
TOKEN_VOTE_SIGMA_COLOR = 10.0  # CIELAB units
# A vote is divided by its part's token count to this power. Otherwise the commonest part would win everywhere.
TOKEN_VOTE_BALANCE_EXPONENT = 0.4
_SINKHORN_ANNEALING_STEPS = 30


def compute_part_probabilities(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of (n_superpixels, n_parts) `logits` in their own dtype, with no subnormal value."""
    return softmax(np.maximum(logits - logits.max(axis=-1, keepdims=True), MIN_FLOAT32_LOG), axis=-1)


def build_dendrogram_from_topics(model: PartModel, n_objects: int | None) -> Dendrogram:
    """Cluster the parts of a model without prototypes by the square roots of their word distributions."""
    # The proportions inferred for an image without tokens are the prior mean, which serves as the part sizes.
    empty_image = Corpus(model.n_words, np.zeros(2, np.int64), np.empty(0, np.int32), np.empty((0, 2), np.float32))
    sizes = model.infer_proportions(empty_image)[0]
    sqrt_topics = np.sqrt(model.word_given_part, dtype=np.float32)
    embeddings = normalize_rows(sqrt_topics - sqrt_topics.mean(axis=0))
    if (object_assignment := model.get_object_assignment()) is None:
        return Dendrogram.from_similarities(embeddings @ embeddings.T, sizes, n_objects)
    return Dendrogram.from_object_assignment(*object_assignment, embeddings, sizes)


@dataclass(frozen=True)
class Segmenter:
    """Assigns parts and objects to the superpixels and tokens of images."""

    model: PartModel
    prototypes: RegionPrototypes | None
    dendrogram: Dendrogram

    @property
    def has_learned_objects(self) -> bool:
        """Whether the objects were fitted with the parts. If not, they only group parts that have similar words."""
        return bool(self.prototypes or (self.model.get_object_assignment() and not self.model.has_part_per_class))

    @cached_property
    def _word_likelihoods(self) -> np.ndarray:
        """P(word | part) as strictly positive float32 (n_words, n_parts)."""
        return np.maximum(self.model.word_given_part.T, 1e-20).astype(np.float32, order="C")

    @cached_property
    def _word_log_likelihoods(self) -> np.ndarray:
        return np.log(self._word_likelihoods)

    def segment_images(self, corpus: Corpus, proportions: np.ndarray | None = None) -> list[ImageSegmentation | None]:
        """Return the segmentation of each image, or None for an image without tokens.

        Pass the model's (n_images, n_parts) `proportions`, if they are available, to avoid inferring them again.
        """
        proportions = self.model.infer_proportions(corpus) if proportions is None else proportions
        has_token_votes = not (self.prototypes or self.model.has_part_per_class)
        token_parts = self.model.assign_tokens(corpus).parts if has_token_votes else None
        contrast_gain = self.prototypes.contrast_gain if self.prototypes else 1
        segmentations: list[ImageSegmentation | None] = [None] * len(corpus)
        for index in np.flatnonzero(corpus.token_counts).tolist():
            image = SegmentedImage.from_corpus(corpus, index, contrast_gain)
            if self.prototypes:
                probabilities = _classify_superpixels(image, self.prototypes, proportions[index].astype(np.float32))
            elif token_parts is None:
                probabilities = self._assign_by_sinkhorn(image, proportions[index].astype(np.float32))
            else:
                probabilities = _aggregate_token_votes(image, token_parts[slice(*corpus.offsets[index : index + 2])])
            segmentations[index] = self._build_segmentation(image, probabilities)
        return segmentations

    def build_cell_likelihood(
        self, parts: np.ndarray, words: np.ndarray, positions: np.ndarray, part_colors: PartColors | None = None
    ) -> CellLikelihood | None:
        """Return the evidence for `parts`, or None if the model has none. `positions` are in superpixel widths.

        `part_colors` replaces the stored colors of all parts.
        """
        if not self.prototypes or (cell_model := self.prototypes.cell_model).is_empty:
            return None
        cell_model = replace(cell_model, part_colors=part_colors or cell_model.part_colors).select_parts(parts)
        return CellLikelihood(cell_model, self.prototypes.contrast_gain, self.prototypes.topic_weight, words, positions)

    def _build_segmentation(self, image: SegmentedImage, probabilities: np.ndarray) -> ImageSegmentation:
        """Select the parts that can appear in the map, given the (N_SUPERPIXELS, n_parts) `probabilities`.

        They are those that are the most probable in a superpixel or a distinct cell, and the rare parts, which may be
        too small to show in the thumbnail.
        """
        superpixel_parts, part_colors = probabilities.argmax(axis=1), None
        areas = np.bincount(superpixel_parts, image.superpixels.areas, probabilities.shape[1])
        if self.prototypes and 0 < image.n_channels == self.prototypes.cell_model.part_colors.n_channels:
            part_colors = self.prototypes.cell_model.part_colors
            if self.prototypes.encoder.config.mean_color_fraction:  # The image is not a window.
                part_colors = part_colors.apply_lighting_offset(image.superpixels, superpixel_parts)
            log_priors = np.log(probabilities) - np.float32(MIN_CANDIDATE_LOG_ODDS) * (areas == 0)
            # From here on, `areas` only ranks the parts, and a positive value makes a part a candidate.
            areas += np.bincount(_classify_distinct_cells(image, log_priors, part_colors), minlength=len(areas))
            areas[len(self.prototypes.centroids) :] += 1
        parts = np.argsort(-areas, kind="stable")[: min(MAX_PARTS_PER_IMAGE, np.count_nonzero(areas))].astype(np.int32)
        positions = image.token_positions * SUPERPIXEL_GRID_SIZE
        likelihood = self.build_cell_likelihood(parts, image.words, positions, part_colors)
        return ImageSegmentation.from_probabilities(image, probabilities, parts, likelihood)

    def _assign_by_sinkhorn(self, image: SegmentedImage, proportions: np.ndarray) -> np.ndarray:
        """Return probabilities that give each part its proportion of the area, where its words are most likely."""
        areas, token_superpixels = image.superpixels.areas, image.token_superpixels
        affinity = image.superpixels.compute_bilateral_affinity(TOKEN_VOTE_SIGMA_SPATIAL, TOKEN_VOTE_SIGMA_COLOR)
        log_likelihoods = sum_by_group(token_superpixels, self._word_log_likelihoods, N_SUPERPIXELS, image.words)
        token_counts = affinity @ np.bincount(token_superpixels, minlength=N_SUPERPIXELS)
        scores = affinity @ log_likelihoods / np.maximum(token_counts, 1e-20)[:, None]
        scores -= scores.mean(axis=0) + scores.mean(axis=1, keepdims=True) - scores.mean()
        scores /= scores.std() + 1e-6
        # The temperature is annealed, so that nearly every superpixel ends with a single part.
        for inverse_temperature in np.geomspace(1, 30, _SINKHORN_ANNEALING_STEPS).repeat(3):
            area_fractions = areas @ compute_part_probabilities(inverse_temperature * scores) / areas.sum()
            scores += np.log((proportions + 1e-9) / area_fractions) / inverse_temperature
        return compute_part_probabilities(inverse_temperature * scores).astype(np.float32)

    def assign_tokens(self, corpus: Corpus, segmentations: list[ImageSegmentation | None] | None = None) -> Corpus:
        """Return `corpus` with the most probable part of each token, and its object.

        Unless the maps are themselves made from token votes, a token's part maximizes P(word | part) times the
        probability of the part in the token's superpixel and the density of the color at the token.
        `segmentations` are computed if they are not passed.
        """
        if corpus.positions is None or not (self.prototypes or self.model.has_part_per_class):
            corpus = self.model.assign_tokens(replace(corpus, objects=None))
        else:
            token_parts = [np.empty(0, np.int32)]
            for index, segmentation in enumerate(segmentations or self.segment_images(corpus)):
                if segmentation:
                    words = corpus.words[slice(*corpus.offsets[index : index + 2])]
                    likelihoods = self._word_likelihoods[:, segmentation.parts][words]
                    priors = segmentation.probabilities[segmentation.token_superpixels]
                    scores = np.log(likelihoods) + np.log(priors + np.float32(1e-30))
                    if segmentation.likelihood and corpus.thumbnails is not None:
                        scores += segmentation.likelihood.compute_token_color_terms(corpus.thumbnails[index])
                    token_parts.append(segmentation.parts[scores.argmax(axis=1)])
            corpus = replace(corpus, parts=np.concatenate(token_parts), objects=None)
        object_assignment = self.model.get_object_assignment()
        if object_assignment and object_assignment[1] == self.dendrogram.n_objects and corpus.objects is not None:
            return corpus  # The model has assigned its own objects, and the dendrogram was not cut elsewhere.
        return replace(corpus, objects=self.dendrogram.part_to_object[corpus.parts])


def _classify_superpixels(image: SegmentedImage, prototypes: RegionPrototypes, proportions: np.ndarray) -> np.ndarray:
    """Return the (N_SUPERPIXELS, n_parts) probabilities given by the formula in the module docstring."""
    logits = PROTOTYPE_INVERSE_TEMPERATURE * prototypes.encoder.compute_embeddings(image) @ prototypes.centroids.T
    log_prior = np.log(proportions[: logits.shape[1]] + TOPIC_PRIOR_SMOOTHING / len(proportions))
    probabilities = np.zeros((N_SUPERPIXELS, len(proportions)), np.float32)
    probabilities[:, : logits.shape[1]] = compute_part_probabilities(logits + prototypes.topic_weight * log_prior)
    return probabilities if prototypes.cell_model.is_empty else probabilities + prototypes.cell_model.probability_floors


def _classify_distinct_cells(image: SegmentedImage, log_priors: np.ndarray, part_colors: PartColors) -> np.ndarray:
    """Return the most probable part of each cell whose color differs from that of its superpixel."""
    colors, superpixels = image.compute_colors(), image.cell_superpixels
    residuals = colors - image.superpixels.colors[superpixels]
    cells = np.flatnonzero(image.is_valid & (np.einsum("ij,ij->i", residuals, residuals) > SIGMA_COLOR**2))
    return (part_colors.compute_log_densities(colors[cells]) + log_priors[superpixels[cells]]).argmax(axis=1)


def _aggregate_token_votes(image: SegmentedImage, token_parts: np.ndarray) -> np.ndarray:
    """Return probabilities proportional to the square of each superpixel's pooled votes."""
    n_parts = token_parts.max() + 1
    weights = np.bincount(token_parts)[token_parts] ** -TOKEN_VOTE_BALANCE_EXPONENT
    votes = np.bincount(image.token_superpixels * n_parts + token_parts, weights, N_SUPERPIXELS * n_parts)
    affinity = image.superpixels.compute_bilateral_affinity(TOKEN_VOTE_SIGMA_SPATIAL, TOKEN_VOTE_SIGMA_COLOR)
    return (normalize_rows(affinity @ votes.reshape(N_SUPERPIXELS, -1)) ** 2).astype(np.float32)
