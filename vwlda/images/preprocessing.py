"""Conversion of a decoded `Raster` to the `PreprocessedImage` that feature extraction and display use.

The steps are, in order: orientation, band selection, rescaling to uint8, alpha compositing, inpainting of nodata,
resizing, and tissue detection. `nodata` and `resampling` import OpenCV and numba, so they are imported on demand.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from vwlda.images import intensity, range_matching
from vwlda.images.bands import BandSelection
from vwlda.images.orientation import apply_raster_orientation
from vwlda.images.raster import Raster, scale_size
from vwlda.images.texture_depth import TextureConversion
from vwlda.options.bands import RGB_BAND_COUNT, normalize_band_count
from vwlda.options.extraction import ExtractSettings

# Bounds on the sides of an elongated image after downscaling, as multiples of `max_side`.
_MIN_SHORT_SIDE_FRACTION = 1 / 6
_MAX_LONG_SIDE_FACTOR = 64
# The background color of a slide is estimated from at most about this many samples.
_BACKGROUND_SAMPLE_SIZE = 1 << 17


@dataclass(frozen=True)
class PreprocessedImage:
    """An oriented, downscaled 8-bit image or window."""

    pixels: np.ndarray  # C-contiguous uint8: (height, width) for grayscale, otherwise (height, width, 3) RGB
    width: int  # of the oriented image or window, before downscaling
    height: int
    n_frames: int = 1  # in the file; `pixels` holds the first frame
    bands: np.ndarray | None = None  # uint8 (height, width, n_bands), unless grayscale or RGB; `pixels` shows up to 3
    valid_mask: np.ndarray | None = None  # bool (height, width), False for nodata and glass; None if all are valid
    is_window: bool = False
    texture: np.ndarray | None = None  # uint8 (height, width) grayscale, if `pixels` are too dim or clipped for texture

    @property
    def all_bands(self) -> np.ndarray:
        """All selected bands: `bands` for a multiband image, and `pixels` otherwise."""
        return self.pixels if self.bands is None else self.bands

    @property
    def is_empty(self) -> bool:
        """Whether no pixel is valid."""
        return self.valid_mask is not None and not self.valid_mask.any()


def compute_downscaled_size(
    width: int, height: int, max_side: int | None, should_limit_short_side: bool
) -> tuple[int, int]:
    """Return (width, height) after downscaling to a longer side of `max_side`. Images are never upscaled.

    With `should_limit_short_side`, an elongated image keeps a shorter side of `max_side / 6`, so that it still contains
    patches, as long as its longer side does not exceed `64 * max_side`.
    """
    if max_side is None:
        return width, height
    scale = max_side / max(width, height)
    if should_limit_short_side:
        scale = min(max(scale, max_side * _MIN_SHORT_SIDE_FRACTION / min(width, height)), scale * _MAX_LONG_SIDE_FACTOR)
    return scale_size((width, height), min(scale, 1))


@dataclass(frozen=True)
class ConversionParams:
    """The preprocessing parameters of one image. They are computed once, so that all its windows are consistent."""

    band_selection: BandSelection
    levels: intensity.BlackWhiteLevels | None  # None for standard 8-bit images and for format version 1
    is_format_1: bool
    is_large_raster: bool  # If so, transparent pixels are nodata; otherwise they are composited over white.
    background_color: np.ndarray | None = None  # uint8 RGB of the glass of a bright-field slide
    # A function of the selected samples and the valid mask of an image or window. Set only for full-depth texture.
    get_texture_conversion: Callable[[np.ndarray, np.ndarray | None], TextureConversion | None] | None = None

    @classmethod
    def from_raster(
        cls, raster: Raster, settings: ExtractSettings, is_large_raster: bool, is_slide: bool
    ) -> "ConversionParams":
        """Compute the parameters from `raster`, which is the whole image or a representative sample of it."""
        selection = BandSelection.from_raster(raster, settings)
        if settings.is_format_1:
            return cls(selection, levels=None, is_format_1=True, is_large_raster=False)
        params = cls(selection, levels=None, is_format_1=False, is_large_raster=is_large_raster)
        if not intensity.is_standard_8bit(raster.samples.dtype, len(selection.indices)):
            params = params._fit_levels(raster, settings)
        elif settings.intensity_ranges and settings.should_verify_intensities and settings.reading_version >= 3:
            accepted_ranges = settings.accepted_ranges or settings.intensity_ranges
            range_matching.require_8bit_values_in_range(selection.sample_valid_pixels(raster), accepted_ranges)
        if not (is_slide and raster.starts_with_rgb and len(selection.indices) == RGB_BAND_COUNT):
            return params
        from vwlda.images.nodata import estimate_background_color

        rgb = selection.sample_valid_pixels(raster.subsample_pixels(_BACKGROUND_SAMPLE_SIZE))
        return replace(params, background_color=estimate_background_color(params._convert_to_uint8(rgb[:, None])[:, 0]))

    def _fit_levels(self, raster: Raster, settings: ExtractSettings) -> "ConversionParams":
        """Return a copy with levels that undo an upcast from 8 bits, come from the model, or else stretch `raster`."""
        selection, intensity_ranges = self.band_selection, settings.intensity_ranges or ()
        pixels = selection.sample_valid_pixels(raster)
        if white := intensity.detect_upcast_white_level(pixels) if pixels.size else 1.0:
            return replace(self, levels=(np.array(0.0), np.array(white)))
        levels = range_matching.find_matching_levels(pixels, intensity_ranges)
        if levels is None:
            sparse_peaks = [-math.inf] * len(selection.indices)
            if settings.reading_version >= 3:
                sparse_peaks = [profile.sparse_peak for profile in selection.measure_profiles(raster)]
            levels = intensity.compute_stretch_levels(pixels, sparse_peaks)
            if settings.should_verify_intensities:
                range_matching.require_convertible_range(pixels, levels, intensity_ranges)
            return replace(self, levels=levels)
        if settings.should_verify_intensities:
            accepted_levels = range_matching.find_matching_levels(pixels, settings.accepted_ranges or ())
            range_matching.require_values_in_range(pixels, accepted_levels or levels)
        if not settings.has_full_depth_texture:
            return replace(self, levels=levels)
        fit_conversion = partial(TextureConversion.fit, levels=levels)
        if not settings.window:  # The model was trained on whole images, so each window is converted like one of them.
            return replace(self, levels=levels, get_texture_conversion=fit_conversion)
        valid_mask = selection.compute_valid_mask(raster, should_mask_transparent=True)
        conversion = fit_conversion(selection.select_samples(raster), valid_mask)
        return replace(self, levels=levels, get_texture_conversion=lambda *_: conversion)

    def preprocess_raster(self, raster: Raster, size: tuple[int, int], full_size: tuple[int, int]) -> PreprocessedImage:
        """Convert `raster` and resize it to `size`. `full_size` is the (width, height) that the result records."""
        raster = apply_raster_orientation(raster)
        valid_mask = None if self.is_format_1 else self.band_selection.compute_valid_mask(raster, self.is_large_raster)
        samples, texture = self.band_selection.select_samples(raster), None
        pixels = self._apply_alpha_and_resize(self._convert_to_uint8(samples), raster, valid_mask, size)
        if conversion := self.get_texture_conversion and self.get_texture_conversion(samples, valid_mask):
            texture = self._apply_alpha_and_resize(conversion.convert_samples(samples), raster, valid_mask, size)
            texture = _ensure_contiguous_writable(texture[..., 0])
        if valid_mask is not None:
            from vwlda.images.nodata import resize_valid_mask

            valid_mask = resize_valid_mask(valid_mask, *size)
        if self.background_color is not None:
            from vwlda.images.nodata import detect_slide_background

            is_tissue = ~detect_slide_background(np.ascontiguousarray(pixels), self.background_color)
            valid_mask = is_tissue if valid_mask is None else is_tissue & valid_mask
        valid_mask = None if valid_mask is None or valid_mask.all() else valid_mask
        bands = None if normalize_band_count(pixels.shape[2]) == RGB_BAND_COUNT else _ensure_contiguous_writable(pixels)
        display_pixels = _ensure_contiguous_writable(_select_display_bands(pixels))
        return PreprocessedImage(display_pixels, *full_size, raster.n_frames, bands, valid_mask, texture=texture)

    def _apply_alpha_and_resize(
        self, pixels: np.ndarray, raster: Raster, valid_mask: np.ndarray | None, size: tuple[int, int]
    ) -> np.ndarray:
        """Apply the polarity, the alpha and the nodata of `raster` to its uint8 `pixels`, and resize them to `size`."""
        if raster.is_inverted:
            pixels = ~pixels
        if self.band_selection.has_alpha and not self.is_large_raster:
            pixels = _blend_over_white(pixels, intensity.convert_alpha_to_uint8(raster.samples[..., -1:]))
        if valid_mask is not None:
            from vwlda.images.nodata import inpaint_nodata

            pixels = inpaint_nodata(pixels, valid_mask)
        if pixels.shape[1::-1] != size:
            from vwlda.images.resampling import resize_image

            pixels = resize_image(pixels, *size)
        return pixels

    def _convert_to_uint8(self, samples: np.ndarray) -> np.ndarray:
        if self.levels is not None:
            return intensity.rescale_to_uint8(samples, *self.levels)
        if samples.dtype == bool:
            return samples * np.uint8(255)
        return samples if samples.dtype == np.uint8 else intensity.rescale_intensity_format_1(samples)


def _select_display_bands(pixels: np.ndarray) -> np.ndarray:
    """Return the first three bands as RGB, or a 2-D array if they are all equal."""
    if pixels.shape[2] == 2:  # Two channels are shown in magenta and green, as is conventional in microscopy.
        return pixels[..., [0, 1, 0]]
    rgb = pixels[..., :RGB_BAND_COUNT]
    # Testing the middle row first rejects most color images quickly.
    return rgb[..., 0] if rgb.shape[2] == 1 or (_is_grayscale(rgb[len(rgb) // 2]) and _is_grayscale(rgb)) else rgb


def _is_grayscale(rgb: np.ndarray) -> bool:
    return np.array_equal(rgb[..., 0], rgb[..., 1]) and np.array_equal(rgb[..., 0], rgb[..., 2])


def _ensure_contiguous_writable(pixels: np.ndarray) -> np.ndarray:
    """Copy `pixels` if necessary, because numba compiles a kernel again for a read-only or strided array."""
    return np.require(pixels, requirements=["C", "W"])


def _blend_over_white(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return `255 - round((255 - pixels) * alpha / 255)` for uint8 inputs."""
    if alpha.min() == 255:
        return pixels
    inverted = np.multiply(~pixels, alpha, dtype=np.uint16)
    inverted += 127
    inverted //= 255
    return ~inverted.astype(np.uint8)
