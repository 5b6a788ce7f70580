"""Statistics of an image's exposure, sharpness and words, by which `outliers` finds failed or unrelated images."""

from typing import NamedTuple, Self

import cv2
import numpy as np

from vwlda.analysis.alignment import resize_thumbnails
from vwlda.core.corpus import THUMBNAIL_SIDE, Corpus
from vwlda.core.linalg import augment_for_distance
from vwlda.core.pca import compute_pca
from vwlda.images.thumbnail import convert_thumbnail_to_gray

N_THUMBNAIL_FEATURES = 14
# Added to the scale of each feature, so that smaller differences are insignificant however uniform the sample is.
MIN_FEATURE_SCALE = 0.05
# The same for the features of over- and underexposure, which are 0 in most images although a highlight is normal.
MIN_CLIPPING_SCALE = 0.3
_CLIPPING_FEATURES, _SHARPNESS_FEATURE = [3, 4], 8
_GRADIENT_CROP_SIZE = THUMBNAIL_SIDE - 4  # pixels; leaves space for the largest shift
MAX_CONTAMINATION = 0.2  # A larger fraction of similar images is a normal part of the collection.
_GROSS_DISTANCE_RATIO = 2.5  # relative to the median distance, after whitening
_MIN_GROSS_DISTANCE = 0.7  # before whitening; a factor of 2 in a logarithmic feature
_N_CONCENTRATION_STEPS = 2
_MAX_SHARPNESS_DEFICIT = 0.45  # below the median; the softest photos that are in focus reach about this


class RobustWhitening(NamedTuple):
    """Scaling by quantiles followed by PCA whitening, which amplifies combinations that no inlier has."""

    medians: np.ndarray
    scales: np.ndarray
    whitening_matrix: np.ndarray

    @classmethod
    def from_sample(cls, sample: np.ndarray, min_clipping_scale: float = MIN_CLIPPING_SCALE) -> Self:
        """Fit to (n_images, n_features), which may contain NaN. The covariance omits the most extreme 3% of rows."""
        columns = [column[np.isfinite(column)] for column in sample.T]
        quantiles = [np.quantile(column, [0.05, 0.5, 0.95]) if len(column) else [np.nan] * 3 for column in columns]
        lower, medians, upper = np.array(quantiles).T
        min_scales = np.full(len(medians), MIN_FEATURE_SCALE)
        min_scales[_CLIPPING_FEATURES] = min_clipping_scale
        scaler = cls(medians, upper - lower + min_scales, np.eye(len(medians)))
        scaled = scaler.transform(sample)
        inliers = scaled[np.argsort(np.vecdot(scaled, scaled))[: 1 + int(0.97 * len(scaled))]]
        axes, variances = compute_pca(inliers.T @ inliers / len(inliers))
        # Whitening would overfit a small sample, so its regularization is stronger.
        return scaler._replace(whitening_matrix=axes / np.sqrt(variances + 0.01 + 5 / len(scaled)))

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Return the whitened `features` as float32. NaN is treated as the median."""
        return (np.nan_to_num((features - self.medians) / self.scales) @ self.whitening_matrix).astype(np.float32)


def compute_quality_features(
    corpus: Corpus, histograms: np.ndarray, distances: np.ndarray | None, word_to_descriptor: np.ndarray
) -> np.ndarray:
    """Return float32 (n_images, N_THUMBNAIL_FEATURES + 2 n_descriptors), with NaN for unavailable features.

    After the thumbnail features come each descriptor's mean quantization error, and then its word diversity. Most
    features are logarithms, so that differences are relative. `histograms` is (n_images, n_words), and `distances`
    has the quantization error of each token.
    """
    word_offsets = np.flatnonzero(np.diff(word_to_descriptor, prepend=-1))
    token_counts = np.add.reduceat(histograms, word_offsets, axis=1)
    token_counts[token_counts == 0] = np.nan
    diversities = np.log1p(np.add.reduceat(np.sqrt(histograms), word_offsets, axis=1) / np.sqrt(token_counts))
    log_errors = np.full_like(diversities, np.nan)
    if distances is not None:
        flat_indices = corpus.image_indices * len(word_offsets) + word_to_descriptor.take(corpus.words)
        error_sums = np.bincount(flat_indices, distances, token_counts.size).reshape(token_counts.shape)
        log_errors = np.log(error_sums / token_counts)
    thumbnail_features = np.full((len(corpus), N_THUMBNAIL_FEATURES), np.nan)
    if corpus.thumbnails is not None:
        thumbnail_features = compute_thumbnail_features(corpus.thumbnails)
    return np.hstack([thumbnail_features, log_errors, diversities], dtype=np.float32)


def find_gross_outliers(thumbnail_features: np.ndarray) -> np.ndarray:
    """Return a mask of the images that are far from the majority, even if many of them resemble each other.

    An image's distance is that to its k-th nearest neighbor, with k = MAX_CONTAMINATION n_images. The whitening is
    refitted to the images with the smallest distances, as in the concentration steps of the minimum covariance
    determinant estimator (Rousseeuw and Van Driessen, 1999). Blurred images of different subjects differ from each
    other as much as sharp ones do, so they are found by their sharpness alone.
    """
    k = int(MAX_CONTAMINATION * len(thumbnail_features))
    if k < 2:
        return np.zeros(len(thumbnail_features), bool)

    def compute_distance_quantiles(points: np.ndarray) -> np.ndarray:
        """Return (2, n_images): the distances to the k-th nearest point and to the median point."""
        squared_distances = -2 * augment_for_distance(points) @ augment_for_distance(points, is_right_operand=True).T
        return np.sqrt(np.sort(squared_distances)[:, [k, len(points) // 2]].T.clip(0))

    distances, median_distances = compute_distance_quantiles(thumbnail_features)
    # Several cameras or products give tight clusters. A small one is normal if it is no farther than the others.
    is_distant = distances > max(np.median(median_distances), _MIN_GROSS_DISTANCE)
    for _ in range(_N_CONCENTRATION_STEPS if is_distant.any() else 0):
        inliers = thumbnail_features[distances <= np.quantile(distances, 1 - MAX_CONTAMINATION)]
        distances = compute_distance_quantiles(RobustWhitening.from_sample(inliers).transform(thumbnail_features))[0]
    sharpness = thumbnail_features[:, _SHARPNESS_FEATURE]
    is_blurred = sharpness < np.median(sharpness) - _MAX_SHARPNESS_DEFICIT
    is_blurred &= is_blurred.sum() <= k
    return is_blurred | (is_distant & (distances > _GROSS_DISTANCE_RATIO * np.median(distances)))


def compute_thumbnail_features(thumbnails: np.ndarray) -> np.ndarray:
    """Return (n_images, N_THUMBNAIL_FEATURES) statistics of exposure, color, sharpness and layout."""
    gray = np.stack([convert_thumbnail_to_gray(thumbnail)[..., 0] for thumbnail in thumbnails])
    for index in np.flatnonzero(gray.any(axis=(1, 2)) & ~gray.all(axis=(1, 2))):
        gray[index][gray[index] == 0] = gray[index][gray[index] > 0].mean()  # Nodata pixels are 0.
    intensities = np.sort(gray[:, ::2, ::2].reshape(len(gray), -1).astype(np.float32))
    intensity_std = intensities.std(axis=1)
    brightness_grid = resize_thumbnails(gray, 4) / 64
    gradient_grid = _compute_mean_abs_gradients(gray, 1)
    log_gradient_grid = np.log1p(gradient_grid)
    fine_gradient = gradient_grid.mean(axis=(1, 2))
    coarse_gradient = _compute_mean_abs_gradients(gray, 4).mean(axis=(1, 2))
    # In Gaussian white noise, the mean absolute difference at any distance is 2 / sqrt(pi) standard deviations.
    noise_gradient = 1.128 * intensity_std + 1e-3
    structure = np.abs(1 - fine_gradient / noise_gradient) + np.abs(1 - coarse_gradient / noise_gradient)
    features = [
        brightness_grid.mean(axis=(1, 2)),
        np.log(intensities[:, -intensities.shape[1] // 50] + 8),  # from the 98th percentile
        np.log(263 - intensities[:, intensities.shape[1] // 50]),  # from the 2nd percentile
        np.sqrt((intensities > 245).mean(axis=1)),  # overexposure
        np.sqrt((intensities < 12).mean(axis=1)),  # underexposure
        np.log1p(intensity_std),
        np.log(_compute_colorfulness(thumbnails) + 10),
        np.log(fine_gradient + 0.25),
        np.log((fine_gradient + 0.05) / (coarse_gradient + 0.1)),  # sharpness
        np.log(structure + 0.05),
        # The spatial layout: top minus bottom, center minus mean, and nonuniformity.
        (brightness_grid[:, 0] - brightness_grid[:, -1]).mean(axis=1),
        (log_gradient_grid[:, 0] - log_gradient_grid[:, -1]).mean(axis=1),
        log_gradient_grid[:, 1:3, 1:3].mean(axis=(1, 2)) - log_gradient_grid.mean(axis=(1, 2)),
        log_gradient_grid.std(axis=(1, 2)),
    ]
    return np.column_stack(features)


def _compute_colorfulness(thumbnails: np.ndarray) -> np.ndarray:
    """Return each thumbnail's mean difference between the highest and the lowest band of a pixel."""
    colorfulness = np.zeros(len(thumbnails))
    band_counts = np.array([thumbnail.shape[2] for thumbnail in thumbnails])
    for n_bands in set(band_counts) - {1}:
        bands = np.stack([thumbnail[2::8, 2::8].T for thumbnail in thumbnails[band_counts == n_bands]], axis=1)
        colorfulness[band_counts == n_bands] = np.ptp(np.ascontiguousarray(bands), axis=0).mean(axis=(1, 2))
    return colorfulness


def _compute_mean_abs_gradients(gray: np.ndarray, shift: int) -> np.ndarray:
    """Return (n_images, 4, 4): the mean absolute difference of pixels `shift` apart, vertically or horizontally."""
    side = _GRADIENT_CROP_SIZE
    corners = (0, 0), (shift, 0), (0, shift)
    origin, below, right = (gray[:, y : y + side, x : x + side].reshape(-1, side) for y, x in corners)
    differences = np.add(cv2.absdiff(origin, below), cv2.absdiff(origin, right), dtype=np.float32)
    return resize_thumbnails(differences.reshape(-1, side, side), 4) / 2
