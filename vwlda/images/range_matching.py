"""The choice among a model's intensity ranges for one image, and the refusal of an image that lies outside them."""

from collections.abc import Sequence

import numpy as np

from vwlda.images.intensity import BlackWhiteLevels, compute_quantile_range, get_sample_type
from vwlda.images.raster import UnreadableImageError
from vwlda.options.bands import IntensityRange, normalize_band_count

# As fractions of the range's width: how far most samples of an image, and most of any one band, may lie outside it.
# The first allows for a drift of the background, which is most of a fluorescence image and close to the black level.
_IMAGE_MARGIN, _BAND_MARGIN = 1 / 8, 1
_NOMINAL_RANGES = {(0, 1), (0, 255), (0, 65535)}


def find_matching_levels(pixels: np.ndarray, intensity_ranges: Sequence[IntensityRange]) -> BlackWhiteLevels | None:
    """Return the levels of the range that applies to the valid `pixels` (n_pixels, n_bands), or None if none does."""
    sample_type = get_sample_type(pixels)
    for candidate in _list_candidates(pixels, intensity_ranges):
        if candidate.sample_type == sample_type or _has_compatible_magnitude(candidate, pixels):
            return _get_levels(candidate, pixels.shape[1])
    return None


def _get_levels(intensity_range: IntensityRange, n_bands: int) -> BlackWhiteLevels:
    levels = np.array([intensity_range.black_levels, intensity_range.white_levels])
    return tuple(levels.mean(axis=1) if n_bands == 1 else levels)


def _list_candidates(pixels: np.ndarray, intensity_ranges: Sequence[IntensityRange]) -> list[IntensityRange]:
    """Return the ranges for the band count of `pixels`, starting with that of their sample type."""
    n_bands, sample_type = normalize_band_count(pixels.shape[1]), get_sample_type(pixels)
    candidates = [candidate for candidate in intensity_ranges if len(candidate.black_levels) == n_bands]
    return sorted(candidates, key=lambda candidate: candidate.sample_type != sample_type)


def _has_compatible_magnitude(intensity_range: IntensityRange, pixels: np.ndarray) -> bool:
    """Return whether a range of another sample type applies, as it does to a cast copy of a training image."""
    range_magnitude = _classify_magnitude(max(intensity_range.white_levels), get_sample_type(pixels))
    return range_magnitude == _classify_magnitude(pixels.max(), intensity_range.sample_type)


def _classify_magnitude(max_value: float, other_sample_type: str) -> str:
    """Classify a maximum for comparison with `other_sample_type`. The 8-bit bound allows for outward rounding."""
    if max_value <= 2:
        return "fractions"
    return "too large" if other_sample_type == "bytes" and max_value > 288 else "counts"


def require_values_in_range(pixels: np.ndarray, levels: BlackWhiteLevels) -> None:
    """Raise `UnreadableImageError` if most of `pixels` (n_pixels, n_bands), or of one band, lie outside `levels`."""
    black, white = (np.broadcast_to(level, pixels.shape[1]) for level in levels)
    excess = np.maximum(black - pixels, pixels - white) / (white - black)
    if (excess > _IMAGE_MARGIN).mean() > 1 / 2:
        raise _make_range_error("its values", pixels, black.min(), white.max())
    for band in np.flatnonzero((excess > _BAND_MARGIN).mean(axis=0) > 1 / 2):
        raise _make_range_error(f"the values of its band {band + 1}", pixels[:, band], black[band], white[band])


def require_8bit_values_in_range(pixels: np.ndarray, accepted_ranges: Sequence[IntensityRange]) -> None:
    """Raise `UnreadableImageError` if 8-bit gray or RGB `pixels` lie outside all ranges for their band count.

    8-bit samples are never rescaled, so they are also equivalent to any nominal range, such as 0 to 1.
    """
    candidates = _list_candidates(pixels, accepted_ranges)
    bounds = {(min(candidate.black_levels), max(candidate.white_levels)) for candidate in candidates}
    if pixels.size and candidates and not bounds & _NOMINAL_RANGES:
        require_values_in_range(pixels, _get_levels(candidates[0], pixels.shape[1]))


def require_convertible_range(
    pixels: np.ndarray, stretch_levels: BlackWhiteLevels, intensity_ranges: Sequence[IntensityRange]
) -> None:
    """Raise `UnreadableImageError` if `pixels` match none of the ranges that the model has for their band count.

    The exception is a conversion between nominal ranges, such as 0 to 1 and 0 to 65,535, which `stretch_levels` undo.
    """
    for candidate in _list_candidates(pixels, intensity_ranges)[:1]:
        model_range = min(candidate.black_levels), max(candidate.white_levels)
        if not {model_range, (stretch_levels[0].min(), stretch_levels[1].max())} <= _NOMINAL_RANGES:
            raise _make_range_error("its values", pixels, *model_range)


def _make_range_error(subject: str, values: np.ndarray, black: float, white: float) -> UnreadableImageError:
    low, high = compute_quantile_range(values.astype(np.float64))
    return UnreadableImageError(
        f"{subject} range from {low:g} to {high:g}, but the model's intensity range is {black:g} to {white:g}; "
        "convert it to the units of the training images, or train with --stretch"
    )
