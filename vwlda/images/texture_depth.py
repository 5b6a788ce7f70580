"""The grayscale image from which texture is computed, for an image that the collection's intensity range serves badly.

On that range, a dim 16-bit image keeps only a few gray levels, and an overexposed one is clipped. Its brightness and
color are still taken from that conversion, but its texture comes from a second one, of its own range. For an image that
spans the fraction u of the collection's range, the gain relative to that range is

    min(1 / u, max(1, (_MIN_USED_FRACTION / u) ** 2)),

so it is continuous in the exposure: 1 down to u = 1/3, and a full contrast stretch below u = 1/9.
"""

from typing import NamedTuple, Self

import numpy as np

from vwlda.images.foreground import BandProfile
from vwlda.images.intensity import CLIP_QUANTILE, BlackWhiteLevels, rescale_to_uint8
from vwlda.options.bands import RGB_BAND_COUNT

_MIN_USED_FRACTION = 1 / 3
# The gain raises white noise to at most this standard deviation, so that an empty background does not become a texture.
_MAX_NOISE_LEVEL = 4 / 255
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in OpenCV's conversion to grayscale
_QUICK_SAMPLE_SIZE = 1 << 14  # pixels


class TextureConversion(NamedTuple):
    """A linear map from samples to a uint8 grayscale image."""

    levels: BlackWhiteLevels  # of the collection
    black: float  # in the units of `_compute_relative_gray`
    white: float

    @classmethod
    def fit(cls, samples: np.ndarray, valid_mask: np.ndarray | None, levels: BlackWhiteLevels) -> Self | None:
        """Fit the conversion to `samples` (height, width, n_bands), or return None if `levels` preserve the texture."""
        strided = np.s_[:: int((samples[..., 0].size / _QUICK_SAMPLE_SIZE) ** 0.5) + 1]
        values = _compute_relative_gray(samples[strided, strided], levels)
        values = values if valid_mask is None else values[valid_mask[strided, strided]]
        if not values.size:
            return None
        low, median, high = np.quantile(values, [CLIP_QUANTILE, 0.5, 1 - CLIP_QUANTILE])
        is_clipped = not 0 <= median <= 1
        if high - low >= _MIN_USED_FRACTION and not is_clipped:
            return None
        profile = BandProfile.from_band(_compute_relative_gray(samples, levels), valid_mask)
        used_fraction = max(profile.high, profile.sparse_peak) - profile.low
        if not used_fraction:
            return None
        gain = (_MIN_USED_FRACTION / used_fraction) ** 2
        if profile.noise_level:
            gain = min(gain, _MAX_NOISE_LEVEL / profile.noise_level)
        if gain <= 1 and not is_clipped:
            return None
        center, width = profile.low + used_fraction / 2, max(used_fraction, min(1, 1 / gain))
        return cls(levels, center - width / 2, center + width / 2)

    def convert_samples(self, samples: np.ndarray) -> np.ndarray:
        """Return uint8 (height, width, 1)."""
        return rescale_to_uint8(_compute_relative_gray(samples, self.levels)[..., None], self.black, self.white)


def _compute_relative_gray(samples: np.ndarray, levels: BlackWhiteLevels) -> np.ndarray:
    """Return the luma of RGB, or else the band mean, unclipped: 0 is the black level and 1 is the white level."""
    n_bands = samples.shape[2]
    weights = _LUMA_WEIGHTS if n_bands == RGB_BAND_COUNT else [1 / n_bands] * n_bands
    black_levels, white_levels = (np.broadcast_to(level, n_bands) for level in levels)
    gray = np.zeros(samples.shape[:2])
    with np.errstate(invalid="ignore", over="ignore"):  # Nodata can be infinite.
        for band, (weight, black, white) in enumerate(zip(weights, black_levels, white_levels, strict=True)):
            gray += (samples[..., band] - black) * (weight / (white - black))
    return gray
