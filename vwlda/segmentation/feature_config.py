"""The kernel widths and weights of the superpixel embedding, derived from two statistics of the training images.

- The *correlation length* is the distance over which color stays similar within an image. It is long in photos of a
  few large objects, and short in tissue or in a town seen from above.
- The *color reliability* is the fraction of the variance of color that the visual word at the same position explains.
  It is high where each material has one color and one texture, as a stained cell has. It is low where an object has
  many of both, as a building has.

Where color is reliable, a superpixel's own appearance identifies it: kernels stop at color edges, and little is
smoothed. Where it is not, context must identify it, and is pooled across edges, over about the correlation length.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from vwlda.core.clustering import initialize_kmeans_plusplus
from vwlda.core.corpus import THUMBNAIL_SIDE
from vwlda.core.linalg import compute_rbf_kernel, normalize_rows, sum_by_group
from vwlda.segmentation.segmented_image import SegmentedImage
from vwlda.segmentation.superpixels import SUPERPIXEL_GRID_SIZE

MAX_MEASURED_IMAGES = 96
# Colors are compared by their activations of this many radial basis functions, whose bandwidth is a fraction of the
# standard deviation of the colors.
_N_COLOR_BASIS_FUNCTIONS, _COLOR_BANDWIDTH_FACTOR = 16, 0.6
_CORRELATION_LAGS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 16])  # thumbnail pixels
# Color counts as unreliable up to the first of these reliabilities, and as reliable from the second.
COLOR_RELIABILITY_RANGE = 0.21, 0.28
# Context kernels have their full width from this correlation length, in superpixel widths. They shrink with a shorter
# one, down to the given fraction.
FULL_CONTEXT_LENGTH, MIN_CONTEXT_SCALE = 2.4, 0.15


class CollectionStatistics(NamedTuple):
    """The two statistics of the module docstring. The defaults, those of everyday photos, apply without thumbnails."""

    correlation_length: float = FULL_CONTEXT_LENGTH  # superpixel widths
    color_reliability: float = COLOR_RELIABILITY_RANGE[0]

    @classmethod
    def from_images(cls, images: Sequence[SegmentedImage], n_words: int, rng: np.random.Generator) -> Self:
        """Measure the first of `images`, which must be in random order and have equally many color channels."""
        images = images[:MAX_MEASURED_IMAGES]
        if not images:
            return cls()
        is_valid = np.stack([image.is_valid for image in images])
        codes = _encode_colors(images, rng)
        token_codes = [image_codes[image.token_cells] for image, image_codes in zip(images, codes, strict=True)]
        words = np.concatenate([image.words for image in images])
        reliability = compute_explained_variance(np.concatenate(token_codes), words, n_words)
        grid_shape = len(images), THUMBNAIL_SIDE, THUMBNAIL_SIDE
        length = compute_correlation_length(codes.reshape(*grid_shape, -1), is_valid.reshape(grid_shape))
        return cls(length * SUPERPIXEL_GRID_SIZE / THUMBNAIL_SIDE, reliability)


def _encode_colors(images: Sequence[SegmentedImage], rng: np.random.Generator) -> np.ndarray:
    """Return (n_images, n_cells, _N_COLOR_BASIS_FUNCTIONS): the unit vector of RBF activations of each cell."""
    sample = rng.permutation(
        np.concatenate([image.superpixels.colors[image.superpixels.areas > 0] for image in images])
    )
    bandwidth = np.float32(_COLOR_BANDWIDTH_FACTOR * max(float(sample.var(axis=0).sum()) ** 0.5, 1))
    centers = initialize_kmeans_plusplus(sample / bandwidth, _N_COLOR_BASIS_FUNCTIONS, rng)
    return normalize_rows(
        np.stack([compute_rbf_kernel(image.compute_colors() / bandwidth, centers) for image in images])
    )


def compute_explained_variance(values: np.ndarray, groups: np.ndarray, n_groups: int) -> float:
    """Return the adjusted R^2 of predicting each row of `values` by the mean of its group."""
    values = values - values.mean(axis=0)
    counts = np.bincount(groups, minlength=n_groups)
    total = np.square(values).sum(dtype=np.float64)
    explained = (np.square(sum_by_group(groups, values, n_groups)).sum(axis=1) / np.maximum(counts, 1)).sum()
    residual_variance = (total - explained) / max(len(values) - np.count_nonzero(counts), 1)
    return float(1 - residual_variance * (len(values) - 1) / max(total, 1e-12))


def compute_correlation_length(values: np.ndarray, is_valid: np.ndarray) -> float:
    """Return the lag in pixels at which the autocorrelation within an image falls to 1 / e, at most the largest lag.

    `values` is (n_images, height, width, n_features), and `is_valid` is (n_images, height, width).
    """
    weights = is_valid[..., None].astype(np.float32)
    means = (values * weights).sum(axis=(1, 2), keepdims=True) / weights.sum(axis=(1, 2), keepdims=True).clip(1)
    residuals = (values - means) * weights

    def sum_lagged_products(array: np.ndarray, lag: int) -> float:
        vertical = np.einsum("iyxf,iyxf->", array[:, lag:], array[:, : -lag or None])
        return float(vertical + np.einsum("iyxf,iyxf->", array[:, :, lag:], array[:, :, : -lag or None]))

    covariances = np.array(
        [sum_lagged_products(residuals, lag) / max(sum_lagged_products(weights, lag), 1) for lag in _CORRELATION_LAGS]
    )
    return float(np.interp(-covariances[0] / np.e, -np.minimum.accumulate(covariances), _CORRELATION_LAGS))


class SuperpixelFeatureConfig(NamedTuple):
    """The parameters of the embedding, in the order of the stored array `atlas/numbers`.

    Spatial sigmas are in superpixel widths, and color sigmas are in CIELAB units.
    """

    word_sigma_spatial: float  # pools the word histograms of the context component
    word_sigma_color: float
    smoothing_sigma_spatial: float  # smooths the context component after PCA
    smoothing_sigma_color: float
    local_sigma_spatial: float  # pools the word vectors of the local component
    local_sigma_color: float
    context_weight: float
    local_weight: float
    color_weight: float
    mean_color_fraction: float  # see `ColorNormalization`
    lightness_weight: float
    similarity_sigma_spatial: float  # for the average over similar embeddings
    similarity_precision: float  # 1 / sigma^2 of the distance between embeddings in that average
    topic_weight: float  # the exponent of the image's part proportions and of a cell's words
    n_refinement_iter: float  # has no effect on a fitted model, and is always 0 in a new one
    # Format 2 ends here.
    mean_embedding_fraction: float = 0  # how much of the image's mean embedding is subtracted from each embedding
    edge_weight: float = 0  # from 0 to 1: how much a color edge between two clusters keeps them in separate parts

    @classmethod
    def from_statistics(cls, statistics: CollectionStatistics, has_deep_words: bool, has_windows: bool) -> Self:
        """Derive the parameters for a collection. `has_windows` means that its images were read in windows."""
        reliability = float(np.interp(statistics.color_reliability, COLOR_RELIABILITY_RANGE, (0, 1)))

        def interpolate_value(if_unreliable: float, if_reliable: float) -> float:
            return if_unreliable * (if_reliable / if_unreliable) ** reliability

        # Kernels that stop at color edges cannot mix small objects, so they need not shrink.
        relative_length = min(max(statistics.correlation_length / FULL_CONTEXT_LENGTH, MIN_CONTEXT_SCALE), 1)
        scale = interpolate_value(relative_length, 1)
        config = cls(
            word_sigma_spatial=2 * scale,
            word_sigma_color=interpolate_value(25, 7),
            smoothing_sigma_spatial=interpolate_value(4, 2) * scale,
            smoothing_sigma_color=6,
            local_sigma_spatial=0.8,
            local_sigma_color=8,
            context_weight=1,
            local_weight=interpolate_value(0.3, 0.8),
            color_weight=0.5,
            mean_color_fraction=1,
            lightness_weight=interpolate_value(0.4, 0.8),
            similarity_sigma_spatial=interpolate_value(8, 1) * scale,
            similarity_precision=8,
            topic_weight=interpolate_value(1, 0.3),
            n_refinement_iter=0,
            # If objects are small, every image has all of them, and images differ mainly in lighting and stain.
            mean_embedding_fraction=-0.2 * math.log(scale),
            edge_weight=reliability,
        )
        if has_deep_words:  # The receptive field of a network covers the context and the color of each patch.
            config = config._replace(context_weight=0, local_weight=1, color_weight=0.1)
            config = config._replace(local_sigma_spatial=1.2, local_sigma_color=12, similarity_sigma_spatial=4)
        # The bounds of a window are arbitrary, so its means must have no effect.
        return config._replace(mean_color_fraction=0, mean_embedding_fraction=0) if has_windows else config
