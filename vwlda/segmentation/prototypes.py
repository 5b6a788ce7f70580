"""What segmentation learns about the parts beside their topics, and the image samples from which it learns that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from vwlda.core.corpus import Corpus
from vwlda.core.serialization import Storable
from vwlda.models.counts import count_pairs
from vwlda.segmentation.cell_model import CellModel
from vwlda.segmentation.embedding import SuperpixelEncoder
from vwlda.segmentation.segmented_image import SegmentedImage
from vwlda.segmentation.superpixels import N_SUPERPIXELS, convert_to_lab

# Colors are amplified, up to the maximum gain, until their mean standard deviation within an image reaches this value.
MIN_COLOR_STD = 15.0  # CIELAB units
MAX_CONTRAST_GAIN = 5.0
_CONTRAST_SAMPLE_SIZE = 100  # images


@dataclass(frozen=True)
class RegionPrototypes(Storable):
    """The appearance of each part: a centroid among the superpixel embeddings, and the colors and words of its cells.

    The rare parts (see `rare_parts`) come last, and have no centroid. A model of format 2 has only the centroids.
    """

    encoder: SuperpixelEncoder
    centroids: np.ndarray  # float32 (n_parts - n_rare_parts, embedding_dim)
    contrast_gain: float  # multiplies all colors
    topic_weight: float  # the exponent of an image's part proportions and of a cell's words
    # The training sample and its assignments, with which a warm start preserves the part indices.
    sample_hashes: np.ndarray  # uint64 (n_images,): pixel hashes
    sample_parts: np.ndarray  # uint16 (n_images, N_SUPERPIXELS)
    cell_model: CellModel

    STORED_KEYS: ClassVar = {
        "centroids": "centres",
        "contrast_gain": "contrast",
        "topic_weight": "trust",
        "sample_hashes": "sampled_keys",
        "sample_parts": "sampled_parts",
    }

    def validate_arrays(self, n_parts: int, n_words: int) -> None:
        """Raise ValueError unless the arrays are valid for a model with `n_parts` parts and `n_words` words."""
        self.encoder.validate_arrays(n_words)
        self.cell_model.validate_arrays(n_parts, n_words)
        n_centroids = n_parts if self.cell_model.is_empty else min(len(self.centroids), n_parts)
        shape = n_centroids, self.encoder.embedding_dim
        if self.centroids.shape != shape or not np.isfinite(self.centroids).all():
            raise ValueError(f"atlas/centres is not a finite array of shape {shape}")
        parts, shape = self.sample_parts, (self.sample_hashes.size, N_SUPERPIXELS)
        if parts.shape != shape or parts.dtype != np.uint16 or parts.max() >= n_centroids:
            raise ValueError(f"atlas/sampled_parts is not a uint16 array of shape {shape} below {n_centroids}")

    def find_sample_indices(self, pixel_hashes: np.ndarray) -> np.ndarray:
        """Return the index of each of `pixel_hashes` in the training sample, or -1 where it is absent."""
        hash_to_index = {pixel_hash: index for index, pixel_hash in enumerate(self.sample_hashes.tolist())}
        return np.array([hash_to_index.get(pixel_hash, -1) for pixel_hash in pixel_hashes.tolist()], np.intp)


def estimate_contrast_gain(corpus: Corpus) -> float:
    """Return the color gain, from 1 to MAX_CONTRAST_GAIN, that makes the edges of low-contrast images detectable."""
    thumbnails = [] if corpus.thumbnails is None else list(corpus.thumbnails[:_CONTRAST_SAMPLE_SIZE])
    valid_colors = (convert_to_lab(thumbnail)[::2, ::2][thumbnail[::2, ::2, 0] > 0] for thumbnail in thumbnails)
    stds = [colors.var(axis=0).sum() ** 0.5 for colors in valid_colors if len(colors)]
    mean_std = max(float(np.mean(stds or MIN_COLOR_STD)), MIN_COLOR_STD / MAX_CONTRAST_GAIN)
    return max(MIN_COLOR_STD / mean_std, 1)


@dataclass(frozen=True)
class SegmentedSample:
    """Training images that have tokens, in random order, with their superpixels."""

    corpus: Corpus
    pixel_hashes: np.ndarray  # uint64 (n_images,)
    contrast_gain: float
    images: Sequence[SegmentedImage]

    @classmethod
    def from_corpus(cls, corpus: Corpus, pixel_hashes: np.ndarray, contrast_gain: float) -> "SegmentedSample":
        images = [SegmentedImage.from_corpus(corpus, index, contrast_gain) for index in range(len(corpus))]
        return SegmentedSample(corpus, pixel_hashes, contrast_gain, images)

    def find_main_modality(self) -> tuple[np.ndarray, list[SegmentedImage]]:
        """Return the indices and the list of the images whose thumbnails have the commonest number of channels."""
        channel_counts = np.array([image.n_channels for image in self.images])
        indices = np.flatnonzero((channel_counts == np.bincount(channel_counts).argmax()) & (channel_counts > 0))
        return indices, [self.images[index] for index in indices.tolist()]

    def expand_to_cells(self, parts: np.ndarray) -> np.ndarray:
        """Convert the (n_images, N_SUPERPIXELS) `parts` of superpixels to the (n_images, n_cells) parts of cells."""
        return np.stack([parts[index, image.cell_superpixels] for index, image in enumerate(self.images)])

    def get_token_values(self, cell_values: np.ndarray) -> np.ndarray:
        """Return the entry of (n_images, n_cells) `cell_values` at each token of the corpus."""
        return np.concatenate([cell_values[index, image.token_cells] for index, image in enumerate(self.images)])

    def count_words_by_part(self, cell_parts: np.ndarray, n_parts: int) -> np.ndarray:
        """Return the (n_words, n_parts) token counts, given the part of each cell."""
        return count_pairs((self.corpus.words, self.get_token_values(cell_parts)), (self.corpus.n_words, n_parts))

    def measure_areas(self, cell_parts: np.ndarray, n_parts: int) -> np.ndarray:
        """Return each part's fraction of the valid cells. One pseudocount makes all fractions positive."""
        counts = np.bincount(cell_parts[np.stack([image.is_valid for image in self.images])], minlength=n_parts) + 1
        return counts / counts.sum()

    def compute_embeddings(self, encoder: SuperpixelEncoder, image_mask: np.ndarray) -> "EmbeddedSample":
        """Embed the superpixels of the images selected by `image_mask`. The other images get zeros."""
        embeddings = np.zeros((len(self.images), N_SUPERPIXELS, encoder.embedding_dim), np.float32)
        for index in np.flatnonzero(image_mask).tolist():
            embeddings[index] = encoder.compute_embeddings(self.images[index])
        areas = np.stack([image.superpixels.areas for image in self.images])
        return EmbeddedSample(
            self.corpus, self.pixel_hashes, self.contrast_gain, self.images, encoder, embeddings, areas
        )


@dataclass(frozen=True)
class EmbeddedSample(SegmentedSample):
    """A `SegmentedSample` with the embedding of each superpixel."""

    encoder: SuperpixelEncoder
    embeddings: np.ndarray  # float32 (n_images, N_SUPERPIXELS, embedding_dim)
    areas: np.ndarray  # (n_images, N_SUPERPIXELS), in thumbnail pixels
