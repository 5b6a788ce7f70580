"""NumPy arrays as image input: find the band axis, and distinguish one multiband image from a stack of images."""

from collections.abc import Collection

import numpy as np

from vwlda.images.raster import Raster, UnreadableImageError, require_band_count, require_image_size
from vwlda.options.bands import RGB_BAND_COUNT

# A shorter axis is assumed to index bands: useful images have more pixels per side, and few sensors have more bands.
_MIN_SPATIAL_AXIS_LENGTH = 16
# The gradient magnitudes of two bands of one image correlate above this value, and those of two images below it.
_MIN_BAND_EDGE_CORRELATION = 0.5
_RGBA_BANDS = 4


def convert_array_to_raster(array: np.ndarray, band_counts: Collection[int]) -> Raster:
    """Wrap an array of shape (height, width) or (height, width, n_bands) in a `Raster`.

    The layout (n_bands, height, width) is accepted only if n_bands is one of the expected `band_counts`. If `array` is
    a masked array, a pixel is invalid where any of its bands is masked.
    """
    if array.ndim not in (2, 3):
        raise UnreadableImageError(f"an array of shape {array.shape} is not an image; give (h, w) or (h, w, bands)")
    if array.ndim == 3 and _has_expected_bands_first(array, band_counts):
        array = np.moveaxis(array, 0, 2)
    elif array.ndim == 3 and array.shape[2] not in band_counts:
        min_image_side = min(_MIN_SPATIAL_AXIS_LENGTH, *array.shape[1:])
        if min_image_side > max(len(array), _RGBA_BANDS):
            raise UnreadableImageError(
                f"an array of shape {array.shape} seems to have its bands first; give np.moveaxis(array, 0, -1) for "
                "one image, or list(array) for several grayscale images"
            )
    samples = np.atleast_3d(np.ma.getdata(array, subok=False))
    height, width, n_bands = samples.shape
    require_image_size(width, height)
    require_band_count(n_bands)
    valid_mask = np.atleast_3d(np.ma.getmaskarray(array)).sum(axis=2) == 0 if np.ma.is_masked(array) else None
    return Raster.from_untagged_bands(samples, n_bands, valid_mask)


def is_image_stack(array: np.ndarray, band_counts: Collection[int]) -> bool:
    """Return whether the first axis of `array` indexes separate images, given the expected `band_counts`.

    If the shape is ambiguous, a few planes with edges at the same positions are taken as the bands of one image.
    """
    if array.ndim != 3:
        return array.ndim > 3
    n_planes, height, width = array.shape
    is_bands_last = width <= _RGBA_BANDS or width in band_counts or has_bands_last(array.shape)
    if is_bands_last or _has_expected_bands_first(array, band_counts):
        return False
    return not (1 < n_planes < min(_MIN_SPATIAL_AXIS_LENGTH, height, width) and _has_correlated_edges(array))


def has_bands_last(shape: tuple[int, ...]) -> bool:
    """Return whether the last of three axes is too short to be the width of a stack of images."""
    return shape[2] < min(shape[:2]) and (shape[2] < _MIN_SPATIAL_AXIS_LENGTH or 2 * shape[2] < min(shape[:2]))


def _has_expected_bands_first(array: np.ndarray, band_counts: Collection[int]) -> bool:
    n_bands, _, width = array.shape
    return n_bands != RGB_BAND_COUNT and n_bands in band_counts and width not in band_counts and width > _RGBA_BANDS


def _has_correlated_edges(planes: np.ndarray) -> bool:
    """Return whether the horizontal gradient magnitudes of consecutive planes correlate, on a sample of the rows."""
    sample = np.asarray(planes[:, :: planes.shape[1] // 64 + 1, :1024], np.float64)
    gradients = np.abs(np.diff(np.nan_to_num(sample, posinf=0, neginf=0), axis=2)).reshape(len(planes), -1)
    gradients -= gradients.mean(axis=1, keepdims=True)
    gradients /= np.linalg.norm(gradients, axis=1, keepdims=True) + 1e-300
    return bool(np.median((gradients[:-1] * gradients[1:]).sum(axis=1)) > _MIN_BAND_EDGE_CORRELATION)
