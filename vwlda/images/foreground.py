"""Spatial statistics of one band, which distinguish a sparse foreground from hot pixels, and noise from texture.

Quantiles alone cannot: fluorescent spots that cover under 0.1% of an image lie above its 99.9th percentile, as hot
pixels do. But a spot covers a block of 2 x 2 pixels, and so survives a grayscale erosion that removes hot pixels.
Noise is recognized by its flat variogram: adjacent pixels differ as much as distant ones.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from vwlda.images.intensity import CLIP_QUANTILE

# Quantiles and the variogram are computed from whole rows, with at most about this many samples.
_ROW_SAMPLE_SIZE = 1 << 18
# A band is mostly white noise if its mean absolute difference at lag 1 is at least this fraction of that at a long lag.
_MIN_WHITE_NOISE_RATIO = 0.8
_LONG_LAG = 4  # pixels
# The mean absolute difference of two independent samples of the standard normal distribution.
_NORMAL_MEAN_DIFFERENCE = 2 / math.sqrt(math.pi)
# Gaussian noise spans 6.2 standard deviations between the clipping quantiles. Above this many, there is a signal.
_MAX_EMPTY_RANGE_SIGMAS = 12
# A peak is at most this many times as high as the eroded peak, which excludes a hot pixel inside a spot.
_MAX_PEAK_SHARPNESS = 3


class BandProfile(NamedTuple):
    """The range and the noise of one band, in the units of its samples. The default describes no valid pixels."""

    low: float = 0  # the lower clipping quantile
    high: float = 0  # the upper clipping quantile
    sparse_peak: float = -math.inf  # the maximum of a foreground above `high`, if that is the main content
    noise_level: float | None = 0  # the standard deviation of white noise, or None if texture dominates it

    @classmethod
    def from_band(cls, band: np.ndarray, valid_mask: np.ndarray | None) -> Self:
        """Measure `band`, of shape (height, width), at its full resolution."""
        plane = np.where(True if valid_mask is None else valid_mask, band, np.float32("nan"))
        rows = plane[:: plane.size // _ROW_SAMPLE_SIZE + 1].astype(np.float64)
        values = rows[~np.isnan(rows)]
        if not values.size:
            return cls()
        low, high = np.quantile(values, [CLIP_QUANTILE, 1 - CLIP_QUANTILE]).tolist()
        short_difference, long_difference = (
            _compute_mean_difference(rows.clip(low, high), lag) for lag in (1, _LONG_LAG)
        )
        is_noise = short_difference >= _MIN_WHITE_NOISE_RATIO * long_difference
        profile = cls(low, high, noise_level=short_difference / _NORMAL_MEAN_DIFFERENCE if is_noise else None)

        corners = plane[:-1, :-1], plane[:-1, 1:], plane[1:, :-1], plane[1:, 1:]
        is_foreground = (corners[0] > high) & (corners[1] > high) & (corners[2] > high) & (corners[3] > high)
        if not is_foreground.any():
            return profile
        blocks = np.array([corner[is_foreground] for corner in corners], np.float64)  # (4, n_blocks)
        eroded_values = blocks.min(axis=0)
        # In a textured image, clipping a few highlights is harmless unless they account for most of the variance.
        clipped_variance = ((eroded_values - high) ** 2).sum() / np.count_nonzero(~np.isnan(plane))
        if not is_noise and clipped_variance <= values.clip(low, high).var():
            return profile
        return profile._replace(sparse_peak=min(blocks.max(), low + _MAX_PEAK_SHARPNESS * (eroded_values.max() - low)))

    @property
    def is_empty(self) -> bool:
        """Whether the band is constant or contains only noise."""
        if self.noise_level is None or self.sparse_peak > self.high:
            return False
        return self.high - self.low <= _MAX_EMPTY_RANGE_SIGMAS * self.noise_level


def _compute_mean_difference(rows: np.ndarray, lag: int) -> float:
    """Return the mean absolute difference of the samples that are `lag` columns apart, ignoring NaN."""
    differences = np.abs(rows[:, lag:] - rows[:, :-lag])
    return float(np.nansum(differences) / max(1, np.count_nonzero(~np.isnan(differences))))
