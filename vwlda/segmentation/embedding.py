"""Superpixel embeddings: one unit vector per superpixel, which `training` clusters and `segmenter` classifies.

An embedding concatenates three components, each of unit length before it is weighted.

| Component | Definition |
| --- | --- |
| context | The square root of the word histogram in and around the superpixel, after partly whitened PCA |
| local | The mean vector of the superpixel's words. A word's vector is a network's, or else the word's mean context |
| color | The RBF activations of the prototype colors (see `color_codebook`) |

A superpixel holds too few tokens to be classified alone, so the word components are pooled over its neighbors with a
bilateral kernel on position and color. Finally, each embedding is averaged with the similar embeddings near it in the
same image, so that one object tends to get one part. `feature_config` sets the kernels and weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from vwlda.core.hashing import hash_words
from vwlda.core.linalg import normalize_rows, sum_by_group
from vwlda.core.pca import compute_randomized_pca
from vwlda.core.serialization import Storable
from vwlda.segmentation.color_codebook import ColorCodebook, ColorNormalization
from vwlda.segmentation.feature_config import SuperpixelFeatureConfig
from vwlda.segmentation.segmented_image import SegmentedImage
from vwlda.segmentation.superpixels import N_SUPERPIXELS

CONTEXT_PCA_DIM = 64
WORD_VECTOR_DIM = 32
DEEP_WORD_VECTOR_DIM = 128
CONTEXT_WHITENING_EXPONENT = 0.25  # Each principal axis is divided by its variance to this power.
MAX_CONTEXT_HASH_BINS = 4096  # A larger vocabulary is hashed into this many histogram bins.
CONTEXT_PCA_SAMPLE_SIZE = 5000  # superpixels
MAX_ENCODER_FIT_IMAGES = 96  # for the word vectors, and for each modality's mean
# Rare words identify locations, not materials. At this many training tokens per word, as in one small raster, the
# weight of the word components is halved.
HALF_WEIGHT_TOKENS_PER_WORD = 10


@dataclass(frozen=True)
class SuperpixelEncoder(Storable):
    """The fitted transform from a `SegmentedImage` to its superpixel embeddings."""

    config_values: np.ndarray  # the values of `config`
    context_projection: np.ndarray  # (n_bins, context_dim); context_dim is 0 for deep words
    context_offset: np.ndarray  # (context_dim,): the projected mean
    word_vectors: np.ndarray  # (n_words, word_vector_dim)
    modality_word_weights: np.ndarray  # (n_modalities,): the weight of the two word components
    modality_means: np.ndarray  # (n_modalities, embedding_dim); (0, 0) if there is one modality
    color_codebook: ColorCodebook

    STORED_KEYS: ClassVar = {
        "config_values": "numbers",
        "context_projection": "axes",
        "context_offset": "origin",
        "word_vectors": "word_vectors",
        "modality_word_weights": "word_weights",
        "modality_means": "kind_means",
    }

    @property
    def config(self) -> SuperpixelFeatureConfig:
        return SuperpixelFeatureConfig(*self.config_values.tolist())

    @property
    def embedding_dim(self) -> int:
        return len(self.context_offset) + self.word_vectors.shape[1] + len(self.color_codebook.mean_activations)

    @classmethod
    def fit(
        cls,
        images: Sequence[SegmentedImage],
        n_words: int,
        config: SuperpixelFeatureConfig,
        deep_word_vectors: np.ndarray | None,
        rng: np.random.Generator,
    ) -> Self:
        """Fit an encoder to `images`, which must be in random order.

        `deep_word_vectors` has the network's vector for each word, or a row of zeros for a word that has none.
        """
        normalization = ColorNormalization(config.mean_color_fraction, config.lightness_weight)
        color_codebook = ColorCodebook.fit([image.superpixels for image in images], normalization, rng)
        modalities = [color_codebook.find_modality(image.superpixels) or 0 for image in images]
        tokens_per_word = np.bincount(modalities, [len(image.words) / n_words for image in images])
        word_weights = tokens_per_word / (tokens_per_word + HALF_WEIGHT_TOKENS_PER_WORD * (deep_word_vectors is None))
        config_values = np.array(config, np.float64)
        # The arrays that are still to be fitted start with no columns.
        empty = np.zeros((min(n_words, MAX_CONTEXT_HASH_BINS), 0), np.float32)
        encoder = cls(config_values, empty, empty[0], empty, word_weights, empty[:0], color_codebook)
        if deep_word_vectors is None:
            encoder = encoder._fit_context_projection(images, rng)
            word_vectors = encoder._compute_word_vectors(images[:MAX_ENCODER_FIT_IMAGES], n_words)
        else:
            unit_vectors = normalize_rows(deep_word_vectors)
            word_vectors = unit_vectors @ compute_randomized_pca(unit_vectors, DEEP_WORD_VECTOR_DIM, rng)[0]
        encoder = replace(encoder, word_vectors=word_vectors)
        return encoder._fit_modality_means(images) if len(word_weights) > 1 else encoder

    def _fit_context_projection(self, images: Sequence[SegmentedImage], rng: np.random.Generator) -> Self:
        """Fit partly whitened PCA to the square-root histograms of equally many superpixels from each image."""
        n_per_image = -(-CONTEXT_PCA_SAMPLE_SIZE // len(images))

        def sample_histograms(image: SegmentedImage) -> np.ndarray:
            indices = rng.permutation(np.flatnonzero(image.superpixels.areas))[:n_per_image]
            bins, sqrt_counts, norms = self._compute_sqrt_histograms(image, indices)
            histograms = np.zeros((len(indices), len(self.context_projection)), np.float32)
            histograms[:, bins] = (sqrt_counts / norms).T
            return histograms

        sample = np.concatenate([sample_histograms(image) for image in images])
        mean = sample.mean(axis=0)
        axes, variances = compute_randomized_pca(sample - mean, CONTEXT_PCA_DIM, rng)
        projection = axes / (variances + np.float32(1e-6)) ** np.float32(CONTEXT_WHITENING_EXPONENT)
        return replace(self, context_projection=projection, context_offset=mean @ projection)

    def _compute_word_vectors(self, images: Sequence[SegmentedImage], n_words: int) -> np.ndarray:
        """Return each word's centered mean context, shrunk toward zero by one pseudocount."""

        def sum_contexts(image: SegmentedImage) -> np.ndarray:
            contexts = self._compute_context_features(image)[:, :WORD_VECTOR_DIM]
            return sum_by_group(image.words, contexts, n_words, image.token_superpixels)

        counts = np.bincount(np.concatenate([image.words for image in images]), minlength=n_words)
        sums = np.asarray(sum(map(sum_contexts, images)))
        centered_sums = sums - counts[:, None] * (sums.sum(axis=0) / counts.sum())
        return (centered_sums / (counts[:, None] + 1)).astype(np.float32)

    def _fit_modality_means(self, images: Sequence[SegmentedImage]) -> Self:
        """Fit each modality's mean embedding. Unless it is subtracted, a whole modality would get a single part."""
        means = []
        for modality in range(len(self.modality_word_weights)):
            members = [image for image in images if self.color_codebook.find_modality(image.superpixels) == modality]
            members = members[:MAX_ENCODER_FIT_IMAGES]
            embeddings = [self.compute_embeddings(image)[image.superpixels.areas > 0] for image in members]
            means.append(np.concatenate(embeddings).mean(axis=0))
        return replace(self, modality_means=np.stack(means))

    def validate_arrays(self, n_words: int) -> None:
        """Raise ValueError unless the arrays are finite and their shapes agree with each other and with `n_words`."""
        self.color_codebook.validate_arrays()
        n_modalities = len(self.color_codebook.channel_counts)
        n_fields, n_optional = len(SuperpixelFeatureConfig._fields), len(SuperpixelFeatureConfig._field_defaults)
        n_config_values = n_fields if self.config_values.size == n_fields else n_fields - n_optional
        expected_shapes = {
            "config_values": (n_config_values,),
            "context_projection": (min(n_words, MAX_CONTEXT_HASH_BINS), self.context_offset.size),
            "context_offset": (self.context_offset.size,),
            "word_vectors": (n_words, self.word_vectors.size // n_words),
            "modality_word_weights": (n_modalities,),
            "modality_means": (n_modalities, self.embedding_dim) if n_modalities > 1 else (0, 0),
        }
        for name, shape in expected_shapes.items():
            if getattr(self, name).shape != shape or not np.isfinite(getattr(self, name)).all():
                raise ValueError(f"atlas/{self.STORED_KEYS[name]} is not a finite array of shape {shape}")

    def compute_embeddings(self, image: SegmentedImage) -> np.ndarray:
        """Return the float32 (N_SUPERPIXELS, embedding_dim) unit embeddings of the superpixels of `image`."""
        config, superpixels = self.config, image.superpixels
        modality = self.color_codebook.find_modality(superpixels)
        word_weight = 1 if modality is None else float(self.modality_word_weights[modality])
        vector_sums = sum_by_group(image.token_superpixels, self.word_vectors, N_SUPERPIXELS, image.words)
        affinity = superpixels.compute_bilateral_affinity(config.local_sigma_spatial, config.local_sigma_color)
        normalization = ColorNormalization(config.mean_color_fraction, config.lightness_weight)
        components = [
            word_weight * config.context_weight * self._compute_context_features(image),
            word_weight * config.local_weight * normalize_rows(affinity @ vector_sums),
            config.color_weight * self.color_codebook.encode_colors(superpixels, normalization),
        ]
        embeddings = normalize_rows(np.hstack(components))
        if len(self.modality_means) and modality is not None:
            embeddings = normalize_rows(embeddings - self.modality_means[modality])
        sigma_range = config.similarity_precision**-0.5
        affinity = superpixels.compute_bilateral_affinity(config.similarity_sigma_spatial, sigma_range, embeddings)
        embeddings = normalize_rows(affinity @ embeddings)
        image_mean = superpixels.areas @ embeddings / superpixels.areas.sum()
        return normalize_rows(embeddings - np.float32(config.mean_embedding_fraction) * image_mean)

    def _compute_sqrt_histograms(
        self, image: SegmentedImage, indices: np.ndarray | slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pool the word histograms around the superpixels `indices`, over only the bins that occur in `image`.

        Return those bins, the (n_bins, n_indices) square roots of the pooled counts, and the L2 norm of each column.
        """
        config, superpixels = self.config, image.superpixels
        affinity = superpixels.compute_bilateral_affinity(config.word_sigma_spatial, config.word_sigma_color)[indices]
        token_bins = hash_words(image.words, len(self.context_projection))
        is_present = np.bincount(token_bins) > 0
        compact_bins = (np.cumsum(is_present) - 1)[token_bins]
        counts = sum_by_group(compact_bins, affinity.T, int(is_present.sum()), image.token_superpixels)
        totals = affinity @ np.bincount(image.token_superpixels, minlength=N_SUPERPIXELS).astype(np.float32)
        return np.flatnonzero(is_present), np.sqrt(counts, out=counts), np.sqrt(totals + np.float32(1e-20))

    def _compute_context_features(self, image: SegmentedImage) -> np.ndarray:
        """Return the (N_SUPERPIXELS, context_dim) context component."""
        if not self.context_offset.size:
            return np.zeros((N_SUPERPIXELS, 0), np.float32)
        config, superpixels = self.config, image.superpixels
        affinity = superpixels.compute_bilateral_affinity(config.smoothing_sigma_spatial, config.smoothing_sigma_color)
        bins, sqrt_counts, norms = self._compute_sqrt_histograms(image)
        projected = (self.context_projection[bins].T @ sqrt_counts / norms).T - self.context_offset
        return normalize_rows(affinity @ normalize_rows(projected))
