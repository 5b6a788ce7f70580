"""Band selection: which bands of a raster go to feature extraction, in which order, and which pixels are valid."""

from typing import NamedTuple

import numpy as np

from vwlda.images.band_names import match_band_names
from vwlda.images.foreground import BandProfile
from vwlda.images.intensity import INTENSITY_SAMPLE_SIZE, MAX_VALID_MAGNITUDE, convert_alpha_to_uint8
from vwlda.images.raster import Raster, UnreadableImageError
from vwlda.options.bands import RGB_BAND_COUNT, normalize_band_count
from vwlda.options.extraction import ExtractSettings


class BandSelection(NamedTuple):
    """The bands of a raster that features are extracted from."""

    indices: list[int]  # zero-based, in output order
    has_alpha: bool  # whether the last band of the raster is alpha

    @classmethod
    def from_raster(cls, raster: Raster, settings: ExtractSettings) -> "BandSelection":
        """Select the bands of `raster`, and raise `UnreadableImageError` if they do not match those of `settings`."""
        if (dtype := raster.samples.dtype).kind not in "buif":
            raise UnreadableImageError(f"samples of type {dtype} are not intensities; save it as grayscale or RGB")
        n_bands = np.atleast_3d(raster.samples).shape[2]
        expected_counts = settings.band_counts or (RGB_BAND_COUNT,)
        has_alpha = raster.alpha_status == "yes"
        if raster.alpha_status == "perhaps" and normalize_band_count(n_bands - 1) in expected_counts:
            is_gray_alpha = n_bands == 2 and 2 not in expected_counts
            has_alpha = settings.is_format_1 or is_gray_alpha or is_last_band_alpha(raster)
        n_bands -= has_alpha
        if indices := match_band_names(raster.band_names[:n_bands], settings):
            return cls(indices, has_alpha)
        if n_bands == 4 and raster.starts_with_rgb and 4 not in expected_counts and RGB_BAND_COUNT in expected_counts:
            n_bands = RGB_BAND_COUNT  # Drop a fourth band, such as near infrared, if only RGB is expected.
        if normalize_band_count(n_bands) not in expected_counts:
            raise UnreadableImageError(_format_band_mismatch(n_bands, expected_counts, settings))
        # Grayscale is RGB with three equal bands, so any selection from it is grayscale.
        return cls(
            [band - 1 for band in settings.bands] if settings.bands and n_bands > 1 else list(range(n_bands)), has_alpha
        )

    def select_samples(self, raster: Raster) -> np.ndarray:
        """Return the selected bands as (height, width, n_bands), without a copy if they are the leading bands."""
        samples = np.atleast_3d(raster.samples)
        is_prefix = self.indices == list(range(len(self.indices)))
        return samples[..., : len(self.indices)] if is_prefix else samples[..., self.indices]

    def sample_valid_pixels(self, raster: Raster) -> np.ndarray:
        """Return the valid pixels on a regular subgrid of `raster`, as (n_pixels, n_bands)."""
        subsampled = raster.subsample_pixels(INTENSITY_SAMPLE_SIZE)
        samples = self.select_samples(subsampled)
        valid_mask = self.compute_valid_mask(subsampled, should_mask_transparent=True)
        return samples.reshape(-1, len(self.indices)) if valid_mask is None else samples[valid_mask]

    def measure_profiles(self, raster: Raster) -> list[BandProfile]:
        """Return the spatial statistics of each selected band."""
        valid_mask = self.compute_valid_mask(raster, should_mask_transparent=True)
        return [BandProfile.from_band(np.atleast_3d(raster.samples)[..., index], valid_mask) for index in self.indices]

    def compute_valid_mask(self, raster: Raster, should_mask_transparent: bool) -> np.ndarray | None:
        """Return the boolean (height, width) mask of valid pixels, or None if all pixels are valid.

        A pixel is invalid if the file masks it, if it holds the nodata value, NaN or an extreme float, or, with
        `should_mask_transparent`, if its alpha is 0.
        """
        samples = self.select_samples(raster)
        masks = [] if raster.valid_mask is None else [raster.valid_mask]
        if samples.dtype.kind == "f":
            masks.append((np.abs(samples) < min(MAX_VALID_MAGNITUDE, float(np.finfo(samples.dtype).max))).all(axis=2))
        if raster.nodata is not None:
            with np.errstate(over="ignore"):
                is_data = samples != raster.nodata
            # Real data can be 0 (dark water) or 255 (a white roof) in one band. A nodata value of 0, or any nodata
            # value of 8-bit samples, therefore invalidates a pixel only if all bands have it.
            masks.append(is_data.any(axis=2) if raster.nodata == 0 or samples.itemsize == 1 else is_data.all(axis=2))
        if self.has_alpha and should_mask_transparent:
            masks.append(raster.samples[..., -1] > 0)
        valid_mask = np.logical_and.reduce(masks) if masks else None
        return None if valid_mask is None or valid_mask.all() else valid_mask


def is_last_band_alpha(raster: Raster) -> bool:
    """Return whether the last band is constant or mostly fully opaque where nonzero, unlike a measured band."""
    last_band = raster.subsample_pixels(INTENSITY_SAMPLE_SIZE).samples[..., -1]
    nonzero_alpha = convert_alpha_to_uint8(last_band)[last_band > 0]
    return bool(2 * (nonzero_alpha == 255).sum() >= len(nonzero_alpha) or last_band.min() == last_band.max())


def _format_band_mismatch(n_bands: int, expected_counts: tuple[int, ...], settings: ExtractSettings) -> str:
    actual = f"it has {n_bands} band{'s' * (n_bands > 1)}"
    if settings.bands and n_bands < max(settings.bands):
        return f"{actual}, but --bands names band {max(settings.bands)}"
    expected = ["grayscale or RGB images" if n == RGB_BAND_COUNT else f"images of {n} bands" for n in expected_counts]
    return f"{actual}, but the codebook is for {' or '.join(expected)}; give such images, or train on images like this"
