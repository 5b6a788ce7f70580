"""The color component of a superpixel embedding: radial basis function (RBF) activations of prototype colors.

A data set may mix *modalities*, meaning images with different numbers of color channels. Each modality has its own
prototype colors and its own columns in the code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from vwlda.core.clustering import initialize_kmeans_plusplus
from vwlda.core.linalg import compute_rbf_kernel, normalize_rows
from vwlda.core.serialization import Storable
from vwlda.segmentation.superpixels import N_SUPERPIXELS, Superpixels

COLOR_CODEBOOK_SIZE = 24  # prototype colors per modality
COLOR_SAMPLE_SIZE = 5000  # superpixels per modality
COLOR_BANDWIDTH_FACTOR = 0.75  # the RBF bandwidth, as a fraction of the standard deviation of the colors


class ColorNormalization(NamedTuple):
    """Adjustments that make superpixel colors comparable between images."""

    mean_color_fraction: float  # how much of the image's mean color is subtracted, since lighting and staining vary
    lightness_weight: float  # the weight of L* relative to a* and b*, since shading changes L* within one object


@dataclass(frozen=True)
class ColorCodebook(Storable):
    """Prototype colors for each modality, sampled from the training superpixels by k-means++."""

    channel_counts: np.ndarray  # (n_modalities,)
    bandwidths: np.ndarray  # (n_modalities,)
    centers: np.ndarray  # (COLOR_CODEBOOK_SIZE, sum of `channel_counts`), in units of the modality's bandwidth
    mean_activations: np.ndarray  # (n_modalities * COLOR_CODEBOOK_SIZE,); empty if fitted without thumbnails

    STORED_KEYS: ClassVar = {
        "channel_counts": "kinds",
        "bandwidths": "widths",
        "centers": "colours",
        "mean_activations": "usual_likeness",
    }

    @classmethod
    def fit(cls, images: Sequence[Superpixels], normalization: ColorNormalization, rng: np.random.Generator) -> Self:
        """Select the prototype colors and the bandwidth of each modality that occurs in `images`."""
        image_colors = [_normalize_colors(image, normalization)[image.areas > 0] for image in images]
        channel_counts = np.unique([colors.shape[1] for colors in image_colors])
        bandwidths, centers, means = [], [], []
        for n_channels in channel_counts:
            sample = np.concatenate([colors for colors in image_colors if colors.shape[1] == n_channels])
            sample = sample[rng.permutation(len(sample))[:COLOR_SAMPLE_SIZE]]
            bandwidths.append(COLOR_BANDWIDTH_FACTOR * max(float(sample.var(axis=0).sum()) ** 0.5, 1))
            sample = sample / bandwidths[-1]
            centers.append(initialize_kmeans_plusplus(sample, COLOR_CODEBOOK_SIZE, rng))
            means.append(normalize_rows(compute_rbf_kernel(sample, centers[-1])).mean(axis=0))
        mean_activations = np.zeros(0, np.float32) if images[0].is_regular_grid else np.concatenate(means)
        return cls(channel_counts, np.array(bandwidths), np.hstack(centers), mean_activations)

    def validate_arrays(self) -> None:
        """Raise ValueError unless the shapes of the arrays agree with `channel_counts`."""
        if (
            self.channel_counts.dtype.kind != "i"
            or self.bandwidths.shape != (self.channel_counts.size,)
            or self.centers.shape != (COLOR_CODEBOOK_SIZE, self.channel_counts.sum())
            or self.mean_activations.shape not in ((0,), (COLOR_CODEBOOK_SIZE * self.channel_counts.size,))
        ):
            raise ValueError(f"the color codebook does not match atlas/kinds, which is {self.channel_counts.tolist()}")

    def find_modality(self, image: Superpixels) -> int | None:
        """Return the modality index of `image`, or None if it has no colors or the codebook has none to match them."""
        matches = np.flatnonzero(self.channel_counts == image.colors.shape[1])
        return int(matches[0]) if len(matches) and len(self.mean_activations) and not image.is_regular_grid else None

    def encode_colors(self, image: Superpixels, normalization: ColorNormalization) -> np.ndarray:
        """Return float32 (N_SUPERPIXELS, n_activations) centered unit rows, or zeros if `image` has no modality."""
        codes = np.zeros((N_SUPERPIXELS, len(self.mean_activations)), np.float32)
        if (modality := self.find_modality(image)) is not None:
            columns = slice(modality * COLOR_CODEBOOK_SIZE, (modality + 1) * COLOR_CODEBOOK_SIZE)
            centers = np.split(self.centers, self.channel_counts.cumsum(), axis=1)[modality]
            colors = _normalize_colors(image, normalization) / float(self.bandwidths[modality])
            activations = normalize_rows(compute_rbf_kernel(colors, centers))
            codes[:, columns] = normalize_rows(activations - self.mean_activations[columns])
        return codes


def _normalize_colors(image: Superpixels, normalization: ColorNormalization) -> np.ndarray:
    colors = image.colors - normalization.mean_color_fraction * (image.areas @ image.colors / image.areas.sum())
    if colors.shape[1] == 3:
        colors[:, 0] *= normalization.lightness_weight
    return colors
