"""Invalid pixels during preprocessing: inpainting of nodata, and detection of the empty glass of a microscope slide.

All intensity thresholds are in 8-bit levels. Chroma is the largest of red, green and blue minus the smallest.
"""

import cv2
import numpy as np

# Glass is at least this bright in every channel, with at most this chroma and this mean deviation from a local mean.
_MIN_GLASS_BRIGHTNESS = 200
_MAX_GLASS_CHROMA = 12
_MAX_GLASS_NOISE = 10
# Glass can also match the estimated background color of the slide. That color must be within these bounds, and cover
# at least this fraction of the slide.
_MIN_BACKGROUND_BRIGHTNESS = 160
_MAX_BACKGROUND_CHROMA = 28
_MIN_BACKGROUND_FRACTION = 0.1
# A gap that is narrower than this many pixels counts as part of the surrounding tissue.
_MIN_GLASS_WIDTH = 15


def inpaint_nodata(pixels: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Fill the invalid pixels of a uint8 (height, width, n_bands) image smoothly, so that they create no edges."""
    if not valid_mask.any():
        return np.zeros_like(pixels)
    weights = valid_mask.astype(np.float32)
    interpolated = [_interpolate_push_pull(band * weights, weights) for band in np.moveaxis(pixels, 2, 0)]
    return np.where(valid_mask[..., None], pixels, np.rint(np.dstack(interpolated)).clip(0, 255).astype(np.uint8))


def _interpolate_push_pull(weighted_values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Interpolate one band by the pull-push pyramid algorithm (Gortler et al., 1996).

    Each pixel becomes `weighted_values / weights`. Where the weight is low, that is blended with the result at half
    the resolution.
    """
    if weighted_values.size == 1:
        return weighted_values / weights
    height, width = weights.shape
    half_size = (width + 1) // 2, (height + 1) // 2
    downscaled = [cv2.resize(plane, half_size, interpolation=cv2.INTER_AREA) for plane in (weighted_values, weights)]
    coarse_values = cv2.resize(_interpolate_push_pull(*downscaled), (width, height))
    confidence = np.minimum(4 * weights, 1)
    return weighted_values * (confidence / np.maximum(weights, 1e-12)) + (1 - confidence) * coarse_values


def resize_valid_mask(valid_mask: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize a boolean mask. An output pixel is valid if at least half of its area is."""
    return cv2.resize(valid_mask * np.uint8(255), (width, height), interpolation=cv2.INTER_AREA) >= 128


def estimate_background_color(rgb: np.ndarray) -> np.ndarray:
    """Estimate the glass color of a bright-field slide from a uint8 (n_pixels, 3) sample.

    The estimate is the median of the brightest pixels if that color is pale and frequent, and white otherwise.
    """
    if len(rgb):
        brightness = rgb.sum(axis=1, dtype=int)
        color = np.median(rgb[brightness >= np.quantile(brightness, 1 - _MIN_BACKGROUND_FRACTION)], axis=0)
        is_frequent = (np.abs(rgb - color).max(axis=1) <= _MAX_GLASS_CHROMA / 2).mean() >= _MIN_BACKGROUND_FRACTION
        if is_frequent and color.min() >= _MIN_BACKGROUND_BRIGHTNESS and np.ptp(color) <= _MAX_BACKGROUND_CHROMA:
            return color.astype(np.uint8)
    return np.full(3, 255, np.uint8)


def detect_slide_background(rgb: np.ndarray, background_color: np.ndarray) -> np.ndarray:
    """Return the boolean mask of the glass in a uint8 (height, width, 3) image of a bright-field slide.

    Glass is smooth, and either nearly white or close to `background_color`.
    """
    blurred = cv2.blur(rgb, (5, 5))
    red, green, blue = cv2.split(blurred)
    min_channel, max_channel = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    noise = cv2.blur(cv2.absdiff(rgb[..., 1], green), (5, 5))
    is_white = (min_channel >= _MIN_GLASS_BRIGHTNESS) & (max_channel - min_channel <= _MAX_GLASS_CHROMA)
    color_bounds = background_color + np.array([[-1.0], [1.0]]) * _MAX_GLASS_CHROMA / 2
    is_glass = (is_white | (cv2.inRange(blurred, *color_bounds) > 0)) & (noise <= _MAX_GLASS_NOISE)
    despeckled = cv2.medianBlur(is_glass.view(np.uint8), 9)  # This keeps dust from counting as tissue.
    disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (_MIN_GLASS_WIDTH, _MIN_GLASS_WIDTH))
    return cv2.morphologyEx(despeckled, cv2.MORPH_OPEN, disk) > 0
