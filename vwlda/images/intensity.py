"""Intensity rescaling: convert samples of any dtype to the uint8 values that the descriptors take.

The conversion is linear between a black level and a white level. The levels preferably come from an `IntensityRange`
that was fitted to the training images, so that brightness stays comparable between images. If no range matches, each
image is contrast-stretched by its own quantiles. An 8-bit image that was upcast to a wider dtype is detected, and
converted back exactly.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vwlda.options.bands import RGB_BAND_COUNT, IntensityRange, normalize_band_count

# The statistics of one image are computed from at most about this many samples.
INTENSITY_SAMPLE_SIZE = 1 << 20
# Larger magnitudes are nodata markers, as in elevation models.
MAX_VALID_MAGNITUDE = 1e30
# This fraction of the samples is ignored at each end of the range, because they may be hot or dead pixels.
CLIP_QUANTILE = 0.001
# The values of white after an 8-bit image is upcast: divided by 255, unchanged, shifted left, or multiplied by 257.
_NOMINAL_WHITE_LEVELS = (1, 255, 255 << 8, 65535)
# Outlier images, such as a saturated one, can extend a fitted range to at most this multiple of the typical range.
_MAX_RANGE_EXPANSION = 4
# Red, green and blue share one range, which preserves hue, unless one of them would use less than this fraction of it.
_MIN_SHARED_RANGE_FRACTION = 1 / 4

STANDARD_8BIT_RANGE = IntensityRange("bytes", (0.0,) * RGB_BAND_COUNT, (255.0,) * RGB_BAND_COUNT)

# The sample values that map to 0 and to 255: either two scalars, or two arrays of shape (n_bands,).
BlackWhiteLevels = tuple[np.ndarray, np.ndarray]


class IntensityStats(NamedTuple):
    """The statistics of one image that `fit_intensity_range` needs. A grayscale image counts as three equal bands."""

    sample_type: str  # "bytes", "integers" or "floats"
    low: np.ndarray  # the lower quantile of each band
    high: np.ndarray  # the upper quantile of each band, or the peak of its sparse foreground
    is_empty: np.ndarray  # whether each band is constant or contains only noise
    has_8bit_values: bool  # all samples are integers from 0 to 255

    @classmethod
    def from_pixels(
        cls, pixels: np.ndarray, sparse_peaks: Sequence[float], is_empty: Sequence[bool]
    ) -> "IntensityStats":
        """Compute the statistics of valid `pixels` (n_pixels, n_bands). The other arguments have one item per band."""
        low, high = compute_quantile_range(pixels.astype(np.float64), axis=0)
        n_bands = normalize_band_count(pixels.shape[1])
        low, high, empty_mask = (
            np.resize(values, n_bands) for values in (low, np.maximum(high, sparse_peaks), is_empty)
        )
        has_8bit_values = _is_upcast_8bit(pixels, 255) and max(sparse_peaks) <= 255
        return cls(get_sample_type(pixels), low, high, empty_mask, has_8bit_values)


def is_standard_8bit(dtype: np.dtype, n_bands: int) -> bool:
    """Return whether the samples are boolean, or 8-bit grayscale or RGB, and therefore need no rescaling."""
    return dtype.kind == "b" or (dtype == np.uint8 and normalize_band_count(n_bands) == RGB_BAND_COUNT)


def detect_upcast_white_level(pixels: np.ndarray) -> float | None:
    """Return the white level if `pixels` (n_pixels, n_bands) are clearly upcast 8-bit grayscale or RGB, else None.

    The level 255 is never returned, because small integers can also be a dark high-bit-depth image.
    """
    is_gray_or_rgb = normalize_band_count(pixels.shape[1]) == RGB_BAND_COUNT
    if not is_gray_or_rgb or len(np.unique(pixels[:: len(pixels) // 4096 + 1])) <= 2:
        return None
    return next((white for white in _NOMINAL_WHITE_LEVELS if white != 255 and _is_upcast_8bit(pixels, white)), None)


def fit_intensity_range(image_stats: Sequence[IntensityStats], should_cover_outliers: bool = False) -> IntensityRange:
    """Fit one range to the statistics of images that have the same band count and sample type.

    The range covers all images except, by default, extreme outliers. It is rounded, so that adding images rarely
    changes it.
    """
    lows = np.array([stats.low for stats in image_stats])
    highs = np.array([stats.high for stats in image_stats])
    # Empty images are not typical even if they are the majority, or the few with a foreground would be outliers.
    is_empty = np.array([stats.is_empty for stats in image_stats])
    typical_low = np.quantile(lows, 0.1, 0, method="lower")
    typical_high = np.nanquantile(np.where(is_empty & ~is_empty.all(axis=0), np.nan, highs), 0.9, 0, method="higher")
    typical_high = np.maximum(typical_high, np.quantile(highs, 0.9, 0, method="higher"))
    is_bounded = (typical_high > typical_low) & (not should_cover_outliers)
    margin = np.where(is_bounded, (_MAX_RANGE_EXPANSION - 1) * (typical_high - typical_low), np.inf)
    low, high = np.maximum(lows.min(axis=0), typical_low - margin), np.minimum(highs.max(axis=0), typical_high + margin)
    sample_type = image_stats[0].sample_type
    if len(low) == RGB_BAND_COUNT and all(stats.has_8bit_values for stats in image_stats) and high.max() > 1:
        return STANDARD_8BIT_RANGE._replace(sample_type=sample_type)
    if len(low) == RGB_BAND_COUNT and (high - low).min() >= _MIN_SHARED_RANGE_FRACTION * (high.max() - low.min()):
        low, high = np.full(RGB_BAND_COUNT, low.min()), np.full(RGB_BAND_COUNT, high.max())
    black_levels, white_levels = zip(*map(_round_range_outward, low.tolist(), high.tolist()), strict=True)
    return IntensityRange(sample_type, black_levels, white_levels)


def _round_range_outward(low: float, high: float) -> tuple[float, float]:
    """Extend a range to a nearby nominal range, or else to multiples of a power of two of 1/16 to 1/8 of its width."""
    if 0 <= low <= high / 4:  # With a black level of 0, the output is proportional to the exposure.
        low = 0.0
        if nominal_whites := [white for white in (1.0, 255.0, 65535.0) if 0.75 * white < high <= white]:
            return 0.0, nominal_whites[0]
    step = 2.0 ** (math.floor(math.log2(high - low or abs(high) or 1)) - 3)
    return math.floor(low / step) * step, (math.floor(high / step) + 1) * step


def compute_stretch_levels(pixels: np.ndarray, sparse_peaks: Sequence[float]) -> BlackWhiteLevels:
    """Return the levels that stretch one image: jointly for grayscale and RGB, and otherwise band by band.

    `pixels` (n_pixels, n_bands) are a sample of the valid ones. The levels include `sparse_peaks`, one for each band.
    """
    if normalize_band_count(pixels.shape[1]) == RGB_BAND_COUNT:
        return tuple(np.array(_compute_stretch_range(pixels.ravel(), is_gradual=True, sparse_peak=max(sparse_peaks))))
    lows, highs = compute_quantile_range(pixels.astype(np.float64), axis=0)
    return tuple(np.array(list(map(_ensure_nonempty_range, lows, np.maximum(highs, sparse_peaks)))).T)


def get_sample_type(samples: np.ndarray) -> str:
    return "floats" if samples.dtype.kind == "f" else "bytes" if samples.dtype == np.uint8 else "integers"


def rescale_intensity_format_1(samples: np.ndarray) -> np.ndarray:
    """Convert to uint8 as format version 1 does: all bands share one range, and invalid samples become the median."""
    valid_samples = _sample_valid_values(samples)
    if valid_samples.size == 0:
        return np.zeros(samples.shape, np.uint8)
    black, white = _compute_stretch_range(valid_samples, is_gradual=False)
    return rescale_to_uint8(samples, black, white, fill_value=float(np.median(valid_samples.astype(np.float64))))


def _sample_valid_values(samples: np.ndarray) -> np.ndarray:
    stride = int((samples.size / INTENSITY_SAMPLE_SIZE) ** 0.5) + 1
    values = samples[::stride, ::stride].ravel()
    with np.errstate(invalid="ignore"):
        return values[np.abs(values.astype(np.float64)) < MAX_VALID_MAGNITUDE]


def _compute_stretch_range(
    samples: np.ndarray, is_gradual: bool, sparse_peak: float = -math.inf
) -> tuple[float, float]:
    """Return the black and white levels of one image: its nominal range if it uses enough of it, else its quantiles.

    Without `is_gradual`, the threshold is 1/4 of the nominal range. With it, the levels are interpolated between 1/8
    and 1/2 of the nominal range, so that a small change in exposure causes only a small change in the output.
    """
    values = samples.astype(np.float64)
    min_value, max_value = values.min(), max(values.max(), sparse_peak)
    white_levels = _NOMINAL_WHITE_LEVELS if samples.dtype.kind == "f" else _NOMINAL_WHITE_LEVELS[1:]
    nominal_whites = [white for white in white_levels if min_value >= 0 and max_value <= white]
    for white in nominal_whites:
        if _is_upcast_8bit(samples, white):
            return 0, white
    low, high = compute_quantile_range(values)
    high = max(high, sparse_peak)
    if not nominal_whites:
        return _ensure_nonempty_range(low, high)
    white = nominal_whites[0] if nominal_whites[0] <= 255 else 65535
    used_fraction = (high - low) / nominal_whites[0]
    if low == high or used_fraction >= (1 / 2 if is_gradual else 1 / 4):
        return 0, white
    weight = max(0, math.log(8 * used_fraction, 4)) if is_gradual else 0  # of the nominal range
    black = low * (1 - weight)
    return (black, black + (high - black) ** (1 - weight) * (white - black) ** weight) if weight else (low, high)


def compute_quantile_range(values: np.ndarray, axis: int | None = None) -> tuple:
    """Return the lower and upper clipping quantiles, or the minimum and maximum where the two are equal."""
    low, high = np.quantile(values, [CLIP_QUANTILE, 1 - CLIP_QUANTILE], axis)
    return np.where(low == high, values.min(axis), low)[()], np.where(low == high, values.max(axis), high)[()]


def _ensure_nonempty_range(low: float, high: float) -> tuple[float, float]:
    return (low, high) if low < high else (-abs(low), abs(low) or 1)


def _is_upcast_8bit(samples: np.ndarray, white: float) -> bool:
    """Return whether every sample equals `k * white / 255` for an integer k from 0 to 255, up to float rounding."""
    tolerance = np.finfo(np.float16 if samples.dtype == np.float16 else np.float32).eps
    for values in (samples[::97], samples):  # A small subsample rejects most images quickly.
        levels = values.astype(np.float64) * (255 / white)
        rounded = np.rint(levels)
        if not ((np.abs(levels - rounded) <= rounded * tolerance) & (rounded <= 255)).all():
            return False
    return True


def rescale_to_uint8(
    samples: np.ndarray, black: np.ndarray | float, white: np.ndarray | float, fill_value: float = 0
) -> np.ndarray:
    """Map `samples` linearly from [`black`, `white`] to [0, 255], with clipping and rounding.

    NaN and extreme floats are first replaced by `fill_value`. Blocks of rows keep the float64 temporaries small.
    """
    pixels = np.empty(samples.shape, np.uint8)
    block_height = max(1, (INTENSITY_SAMPLE_SIZE >> 4) // math.prod(samples.shape[1:]))
    for top in range(0, len(samples), block_height):
        with np.errstate(invalid="ignore"):
            values = samples[top : top + block_height].astype(np.float64)
        if samples.dtype.kind == "f":
            values[~(np.abs(values) < MAX_VALID_MAGNITUDE)] = fill_value
        pixels[top : top + block_height] = np.rint((values.clip(black, white) - black) / (white - black) * 255)
    return pixels


def convert_alpha_to_uint8(alpha: np.ndarray) -> np.ndarray:
    """Rescale an alpha band of any dtype so that 255 is opaque."""
    if alpha.dtype in (np.uint8, bool):
        return alpha if alpha.dtype == np.uint8 else alpha * np.uint8(255)
    max_alpha = float(_sample_valid_values(alpha).max(initial=0))
    if alpha.dtype.kind == "f" and max_alpha < 2:
        return rescale_to_uint8(alpha, 0, 1)
    # Alpha has the bit depth of the data (8, 10, 12 or 14), which can be less than that of the dtype.
    opaque_value = max_alpha if max_alpha in (255, 1023, 4095, 16383) else 65535 if max_alpha > 255 else 255
    return rescale_to_uint8(alpha, 0, opaque_value)
