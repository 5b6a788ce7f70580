"""Affine registration of thumbnail pairs, with which `duplicates` verifies its candidates.

Each thumbnail is reduced to a difference of Gaussians (DoG) divided by its local contrast, which removes brightness and
contrast. An affine warp W is then fitted from coarse to fine by the inverse compositional Lucas-Kanade algorithm (Baker
and Matthews, 2004). With T and I the filtered images, and J the Jacobian of T with respect to the six warp parameters,
a damped Gauss-Newton step is

    d = (J'J + identity)^-1 J'(I(W) - T),    W <- W (identity + d)^-1.

The distance is 1 minus the normalized cross-correlation (NCC) of T and I(W) where they overlap. A small object hardly
changes it, so a pair also has a *local difference*: the largest residual after one image's gray levels are fitted to
those of the other, relative to what resampling and compression can cause at that location. An object can
have the brightness of its background, so the chroma is compared in the same way.
"""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

# For each level: the side in pixels, the number of iterations, and the distance at which a pair is rejected.
ALIGNMENT_PYRAMID_LEVELS = ((16, 5, 0.3), (32, 3, 0.3), (64, 2, 1.0))
_MIN_OVERLAP_FRACTION = 0.55
_MAX_SHEAR = 0.1  # the bound on the off-diagonal entries of a warp
_CONTRAST_NOISE_FLOOR = 4.0  # gray levels. Weaker contrast is noise, and is not amplified.
# Added to the mean square of a filtered image, which is below 1, so that a blob on a plain background never matches
# as well as a textured photograph.
_NCC_ENERGY_EPSILON = 0.003
# The tolerated residual, in gray levels, is this constant plus these multiples of the image's standard deviation and
# of the local gradient magnitude.
_RESIDUAL_TOLERANCE, _RESIDUAL_TOLERANCE_PER_STD, _RESIDUAL_TOLERANCE_PER_GRADIENT = 2.0, 0.16, 0.7
_SATURATED_LEVEL = 245
CHROMA_SIDE = 32  # Chroma is stored at half the resolution, as in JPEG.
# The tolerated chroma residual is this constant plus these multiples of the pair's median residual and of the local
# gradient magnitude.
_CHROMA_TOLERANCE, _CHROMA_TOLERANCE_PER_MEDIAN, _CHROMA_TOLERANCE_PER_GRADIENT = 10.0, 3.0, 0.7
_MAX_MONOCHROME_RESIDUAL = 2.0  # In a gray or tinted copy, the gray level predicts the chroma.


class PairComparison(NamedTuple):
    """The float32 results of `compare_thumbnails`, with one entry per pair."""

    distances: np.ndarray  # near 0 for near-duplicates, and 1 if the pair cannot be aligned
    local_differences: np.ndarray  # above 1 if the content differs somewhere, and infinite if it cannot be aligned


def compare_thumbnails(
    first: np.ndarray, second: np.ndarray, chroma: tuple[np.ndarray, np.ndarray] | None = None
) -> PairComparison:
    """Align and compare each pair of uint8 gray thumbnails.

    `first` and `second` are (n_pairs, 64, 64). There may be at most 500 pairs, because they are stacked into one image
    for `cv2.remap`. `chroma` has the int8 (n_pairs, CHROMA_SIDE, CHROMA_SIDE, 2) Cr and Cb of `first` and of `second`.
    """
    result = PairComparison(np.ones(len(first), np.float32), np.full(len(first), np.inf, np.float32))
    pairs = np.arange(len(first))
    warps = np.tile(np.eye(3, dtype=np.float32), (len(first), 1, 1))
    for side, n_iterations, max_distance in ALIGNMENT_PYRAMID_LEVELS:
        fixed, moving = _compute_normalized_dog(first[pairs], side), _compute_normalized_dog(second[pairs], side)
        warps, distances = _align_lucas_kanade(fixed, moving, warps, n_iterations)
        is_close = distances < max_distance
        pairs, warps = pairs[is_close], warps[is_close]
        if not len(pairs):
            return result
    result.distances[pairs] = distances[is_close]
    result.local_differences[pairs] = _compute_local_differences(first[pairs], second[pairs], warps)
    if chroma:
        differences = _compute_chroma_differences(first[pairs], chroma[0][pairs], chroma[1][pairs], warps)
        result.local_differences[pairs[differences > 1]] = np.inf
    return result


def _compute_chroma_differences(
    first_gray: np.ndarray, first: np.ndarray, second: np.ndarray, warps: np.ndarray
) -> np.ndarray:
    """Return the peak of each pair's chroma residual, in units of the tolerance, or 0 if an image is monochrome.

    The residual is that of a linear fit, which absorbs changes of exposure, saturation and white balance.
    """
    levels = resize_thumbnails(first_gray, CHROMA_SIDE).reshape(len(first), 1, -1)
    planes = [_apply_affine_warp(second[..., channel].astype(np.float32), warps) for channel in range(2)]
    warped, is_inside = np.stack([plane for plane, _ in planes], axis=1), planes[0][1][:, None]
    fixed = first.reshape(len(first), -1, 2).mT.astype(np.float32)
    plane_shape = len(first), 2, CHROMA_SIDE, CHROMA_SIDE
    is_usable = is_inside & (levels < _SATURATED_LEVEL)
    tone_terms = np.hstack([np.ones_like(levels), levels / 128 - 1, (levels / 128 - 1) ** 2])

    def compute_residual_norms(predictors: np.ndarray, target: np.ndarray) -> np.ndarray:
        residuals = (_compute_linear_prediction(predictors, target, is_usable) - target) * is_usable
        return np.linalg.norm(_apply_gaussian_blur(residuals.reshape(plane_shape), 0.7), axis=1)

    peaks, is_colored = [], np.ones(len(first), bool)
    for source, target in (fixed, warped), (warped, fixed):
        is_colored &= compute_residual_norms(tone_terms, target).max(axis=(1, 2)) > _MAX_MONOCHROME_RESIDUAL
        residuals = compute_residual_norms(np.hstack([tone_terms, source]), target)
        gradients = np.gradient(source.reshape(plane_shape), axis=(2, 3))
        tolerance = _CHROMA_TOLERANCE + _CHROMA_TOLERANCE_PER_MEDIAN * np.median(residuals, axis=(1, 2), keepdims=True)
        tolerance = tolerance + _CHROMA_TOLERANCE_PER_GRADIENT * np.sqrt(np.square(gradients).sum(axis=(0, 2)))
        peaks.append((residuals / tolerance).max(axis=(1, 2)))
    return np.maximum(*peaks) * is_colored


def _compute_local_differences(first: np.ndarray, second: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Return the peak of each pair's band-pass filtered residual, in units of the tolerance."""
    fixed = first.astype(np.float32)
    warped, is_inside = (array.reshape(first.shape) for array in _apply_affine_warp(second.astype(np.float32), warps))
    # A tone curve can absorb an object that has its own gray level, but only in the direction from that image.
    residuals = _compute_tone_residuals(fixed, warped, is_inside), _compute_tone_residuals(warped, fixed, is_inside)
    peaks = []
    for residual, image in zip(residuals, (warped * is_inside + fixed * ~is_inside, fixed), strict=True):
        gradients = _apply_gaussian_blur(np.sqrt(np.square(np.gradient(image, axis=(1, 2))).sum(axis=0)), 1.5)
        tolerance = _RESIDUAL_TOLERANCE + _RESIDUAL_TOLERANCE_PER_STD * image.std(axis=(1, 2), keepdims=True)
        filtered = np.abs(_apply_gaussian_blur(residual, 1) - _apply_gaussian_blur(residual, 4))
        peaks.append((filtered / (tolerance + _RESIDUAL_TOLERANCE_PER_GRADIENT * gradients)).max(axis=(1, 2)))
    return np.maximum(*peaks)


def _compute_tone_residuals(source: np.ndarray, target: np.ndarray, is_inside: np.ndarray) -> np.ndarray:
    """Return the error of predicting `target` by a quadratic of `source`. A saturated `source` pixel has none."""
    is_usable = is_inside & (source < _SATURATED_LEVEL)
    levels = source.reshape(len(source), -1) / 128 - 1
    powers = np.stack([np.ones_like(levels), levels, levels**2], axis=1)
    mask = (is_usable & (target < _SATURATED_LEVEL)).reshape(len(source), 1, -1)
    predicted = _compute_linear_prediction(powers, target.reshape(len(target), 1, -1), mask)
    return (predicted.reshape(source.shape).clip(0, 255) - target) * is_usable


def _compute_linear_prediction(predictors: np.ndarray, targets: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the linear prediction of `targets`, fitted where `mask` is true. All are (n_pairs, n_planes, n_pixels)."""
    weighted = predictors * mask
    normal_matrices = (weighted @ predictors.mT).astype(float) + np.eye(predictors.shape[1]) / 100
    return np.linalg.solve(normal_matrices, weighted @ targets.mT).astype(np.float32).mT @ predictors


def resize_thumbnails(thumbnails: np.ndarray, side: int) -> np.ndarray:
    """Shrink a stack of square gray images to float32 (n_images, side, side) by averaging."""
    stacked = thumbnails.reshape(-1, thumbnails.shape[-1])
    resized = cv2.resize(stacked, (side, side * len(thumbnails)), interpolation=cv2.INTER_AREA)
    return resized.reshape(-1, side, side).astype(np.float32)


def build_gaussian_filter_matrix(length: int, centers: np.ndarray, sigma: float) -> np.ndarray:
    """Return the float32 (len(centers), length) matrix that takes a Gaussian-weighted mean at each of `centers`."""
    weights = np.exp(-0.5 * ((np.arange(length) - centers[:, None]) / sigma) ** 2).round(9)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _apply_gaussian_blur(images: np.ndarray, sigma: float) -> np.ndarray:
    side = images.shape[-1]
    matrix = build_gaussian_filter_matrix(side, np.arange(side), sigma)
    return matrix @ (images.reshape(-1, side) @ matrix.T).reshape(images.shape)


def _compute_normalized_dog(thumbnails: np.ndarray, side: int) -> np.ndarray:
    images = resize_thumbnails(thumbnails, side)
    dog = _apply_gaussian_blur(images, 0.7) - _apply_gaussian_blur(images, 2)
    return dog / np.sqrt(_apply_gaussian_blur(dog**2, 2) + _CONTRAST_NOISE_FLOOR**2)


@cache
def _build_homogeneous_grid(side: int) -> np.ndarray:
    """Return the (3, side^2) coordinates x, y and 1 of the pixel centers, with x and y between -1 and 1."""
    coordinates = (np.arange(side) + 0.5) * 2 / side - 1
    return np.array([np.tile(coordinates, side), np.repeat(coordinates, side), np.ones(side**2)], np.float32)


def _apply_affine_warp(images: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n_images, side^2) warped pixels, and a mask of those that are interior before and after the warp."""
    n_images, side, _ = images.shape
    grid = _build_homogeneous_grid(side)
    x, y = warps[:, 0] @ grid, warps[:, 1] @ grid
    bound = 1 - 2 / side
    is_inside = (np.maximum(np.abs(x), np.abs(y)) < bound) & (np.abs(grid[:2]).max(axis=0) < bound)
    # One call warps all the images, stacked vertically.
    center, row_offsets = (side - 1) / 2, side * np.arange(n_images, dtype=np.float32)[:, None]
    columns, rows = x * (side / 2) + center, y * (side / 2) + (center + row_offsets)
    return cv2.remap(images.reshape(-1, side), columns, rows, cv2.INTER_LINEAR), is_inside


def _align_lucas_kanade(
    fixed: np.ndarray, moving: np.ndarray, warps: np.ndarray, n_iterations: int
) -> tuple[np.ndarray, np.ndarray]:
    """Refine the (n_pairs, 3, 3) `warps` from `fixed` to `moving` coordinates. Return them with the distances."""
    n_pairs, side, _ = fixed.shape
    gradients = np.stack(np.gradient(fixed, 2 / side, axis=(2, 1)), axis=1).reshape(n_pairs, 2, 1, -1)
    jacobians = (gradients * _build_homogeneous_grid(side)).reshape(n_pairs, 6, -1)
    inverse_hessians = np.linalg.inv(jacobians @ jacobians.mT + np.eye(6, dtype=np.float32))
    fixed = fixed.reshape(n_pairs, -1)
    for _ in range(n_iterations):
        warped, is_inside = _apply_affine_warp(moving, warps)
        residuals = (warped - fixed) * is_inside
        updates = np.tile(np.eye(3, dtype=np.float32), (n_pairs, 1, 1))
        updates[:, :2] += (inverse_hessians @ (jacobians @ residuals[..., None])).reshape(-1, 2, 3).clip(-0.2, 0.2)
        warps = warps @ np.linalg.inv(updates)
    warped, is_inside = _apply_affine_warp(moving, warps)
    fixed, warped = fixed * is_inside, warped * is_inside
    energies = [np.vecdot(image, image) + _NCC_ENERGY_EPSILON * side**2 for image in (fixed, warped)]
    ncc = np.vecdot(fixed, warped) / np.sqrt(energies[0] * energies[1])
    shear = np.maximum(np.abs(warps[:, 0, 1]), np.abs(warps[:, 1, 0]))
    overlap = is_inside.mean(axis=1) * np.minimum(np.linalg.det(warps), 1) / (1 - 2 / side) ** 2
    return warps, np.where((overlap > _MIN_OVERLAP_FRACTION) & (shear < _MAX_SHEAR), 1 - ncc, 1)
