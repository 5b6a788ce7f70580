"""Resampling to the pixel size of a model: the scale at which an image, or each of its windows, is read.

A model has a pixel size if its training images state one. An image with a known pixel size is then read at the same
physical resolution as the training images, whatever its dimensions. Window coordinates and image sizes always remain
in the pixels of the file, so maps and areas need no conversion.
"""

import math
from typing import NamedTuple

from vwlda import limits
from vwlda.images.raster import ImageMetadata, UnreadableImageError, scale_size
from vwlda.images.windows import DEFAULT_WINDOW_FACTOR
from vwlda.options.acquisition import Length
from vwlda.options.extraction import ExtractSettings

# Pixel sizes within this factor count as equal, because interpolation would alter textures more than the difference.
PIXEL_SIZE_TOLERANCE = 1.1
# An image that cannot be split is read with at most the area of a square of this multiple of `max_side`.
_MAX_WHOLE_IMAGE_FACTOR = 4
# An image is split beyond this multiple of the typical side, because tiny chips are upscaled for their descriptors.
_MAX_WHOLE_IMAGE_CHIPS = 8


class WindowPlan(NamedTuple):
    """The size and the resolution of the windows of one image."""

    side: int  # in pixels of the image; 0 if images are read whole
    scale: float  # the argument of `ImageReader.read_windows` that gives the model's working resolution


def compute_pixel_size(metadata: ImageMetadata) -> Length | None:
    """Return the side of a square with the area of a typical pixel of the image, or None if that is unknown."""
    if not (size := metadata.pixel_size):
        return None
    side = math.sqrt(size.width * size.height)
    return Length(side, size.unit) if 0 < side < math.inf else None


def has_comparable_pixel_size(metadata: ImageMetadata, settings: ExtractSettings) -> bool:
    """Return whether both the image and the model have a pixel size, and resampling is enabled."""
    return settings.should_resample and compute_pixel_size(metadata) is not None


def compute_resampling_factor(metadata: ImageMetadata, settings: ExtractSettings) -> float:
    """Return the number of model pixels along one side of an image pixel, or 1 if either size is unknown.

    Raise `UnreadableImageError` if the factor is above `limits.MAX_UPSAMPLING` or below 1 / `limits.MAX_DOWNSAMPLING`.
    """
    model_size = settings.model_pixel_size
    if not (settings.should_resample and model_size and (image_size := compute_pixel_size(metadata))):
        return 1
    factor = image_size.meters / model_size.meters
    ratio = max(factor, 1 / factor)
    max_ratio, relation = (limits.MAX_UPSAMPLING, "coarser") if factor > 1 else (limits.MAX_DOWNSAMPLING, "finer")
    if ratio > max_ratio * PIXEL_SIZE_TOLERANCE:
        raise UnreadableImageError(
            f"its pixel size of {image_size} is {ratio:,.1f} times {relation} than the model's {model_size}, and the "
            f"limit is {max_ratio} times; train a model at that pixel size, or give --no-resample to ignore pixel sizes"
        )
    return factor if ratio > PIXEL_SIZE_TOLERANCE else 1


def plan_windows(metadata: ImageMetadata, settings: ExtractSettings) -> WindowPlan:
    """Return windows that have the physical extent of `settings.window_side` model pixels.

    Raise `UnreadableImageError` if the pixel sizes differ too much.
    """
    factor = compute_resampling_factor(metadata, settings)
    if factor == 1 or not settings.window_side:
        return WindowPlan(settings.window_side, settings.window_scale)
    side = max(1, round(settings.window_side / factor))
    return WindowPlan(side, settings.window_scale * settings.window_side / side)


def compute_whole_image_scale(metadata: ImageMetadata, settings: ExtractSettings) -> float:
    """Return the factor that resizes an image with a comparable pixel size to the model's working resolution.

    Raise `UnreadableImageError` if the pixel sizes differ too much.
    """
    assert settings.model_image_side
    scale = compute_resampling_factor(metadata, settings) * min(1, settings.max_side / settings.model_image_side)
    return min(scale, _MAX_WHOLE_IMAGE_FACTOR * settings.max_side / math.sqrt(metadata.width * metadata.height))


def should_read_in_windows(metadata: ImageMetadata, settings: ExtractSettings) -> bool:
    """Return whether the image is too large to be read whole. `settings.window_side` must not be 0.

    Raise `UnreadableImageError` if the pixel sizes differ too much.
    """
    max_whole_side = DEFAULT_WINDOW_FACTOR * settings.max_side
    if has_comparable_pixel_size(metadata, settings):
        max_whole_side = min(max_whole_side, _MAX_WHOLE_IMAGE_CHIPS * settings.window_side)
    if settings.splits_only_large_rasters and not metadata.is_large_raster:
        if not has_comparable_pixel_size(metadata, settings):
            return False
        if settings.window is None:  # A typical image can be large, and is downscaled.
            scale = compute_whole_image_scale(metadata, settings)
            return math.prod(scale_size((metadata.width, metadata.height), scale)) > max_whole_side**2
    longer_side = round(max(metadata.width, metadata.height) * compute_resampling_factor(metadata, settings))
    return longer_side > (settings.window or max(settings.window_side, max_whole_side))
