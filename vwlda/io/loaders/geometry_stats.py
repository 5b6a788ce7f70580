"""The pixel size and the window size of a model, inferred from the metadata of a data set before extraction."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median, median_high

from vwlda.images import windows
from vwlda.images.preprocessing import compute_downscaled_size
from vwlda.images.raster import ImageMetadata, UnreadableImageError, scale_size
from vwlda.images.resolution import compute_pixel_size, compute_resampling_factor, has_comparable_pixel_size
from vwlda.options.acquisition import Length
from vwlda.options.extraction import ExtractSettings

# If a smaller fraction of the stated pixel sizes can be resampled to their median, the model gets no pixel size.
_MIN_RESAMPLABLE_FRACTION = 3 / 4


def infer_geometry_settings(
    settings: ExtractSettings, images: list[ImageMetadata], reference_images: list[ImageMetadata]
) -> ExtractSettings:
    """Return `settings` with the pixel size of `reference_images` and, unless it is set, a window size for `images`.

    If the model has a pixel size and its typical image is read whole, `window` remains None. Larger images are then
    split into windows of that typical size, so that all training images have the same working resolution.
    """
    if settings.resample is not False:
        settings = replace(settings, model_pixel_size=_choose_pixel_size(settings, reference_images))
    windowed = settings
    if settings.window is None:
        windowed = _infer_window_settings(settings, _convert_to_model_pixels(images, settings))
    if not settings.should_resample:
        return windowed
    references = [image for image in reference_images if has_comparable_pixel_size(image, settings)]
    references = _convert_to_model_pixels(references, settings)
    if windowed.window and 2 * sum(_is_split(image, windowed) for image in references) >= len(references):
        return replace(windowed, model_image_side=windowed.window)
    side = round(_compute_stable_median([_compute_effective_side(image, settings.max_side) for image in references]))
    return replace(settings, model_image_side=side, typical_image_side=side)


def _choose_pixel_size(settings: ExtractSettings, images: list[ImageMetadata]) -> Length | None:
    """Return the median pixel size, or None if most `images` state none or the sizes are too different to resample.

    Of two equally frequent sizes it is the larger, because upsampling cannot restore detail.
    """
    calibrated_images = [image for image in images if compute_pixel_size(image)]
    if not calibrated_images or 2 * len(calibrated_images) < len(images):
        return None
    sizes = sorted(filter(None, map(compute_pixel_size, calibrated_images)), key=lambda size: size.meters)
    unit = sizes[len(sizes) // 2].unit
    pixel_size = Length(_compute_stable_median([size.meters / Length(1, unit).meters for size in sizes]), unit)
    n_resamplable = len(_convert_to_model_pixels(calibrated_images, replace(settings, model_pixel_size=pixel_size)))
    if n_resamplable >= _MIN_RESAMPLABLE_FRACTION * len(sizes):
        return pixel_size
    logging.getLogger(__name__).warning(
        "The pixel sizes range from %s to %s, which is too wide for resampling, so the model ignores pixel sizes. "
        "Train one model per pixel size, or give --no-resample.",
        sizes[0],
        sizes[-1],
    )
    return None


def _compute_stable_median(values: Sequence[float]) -> float:
    """Return the high median, rounded to two significant digits unless at least a third of `values` equal it.

    The rounding keeps a few added images from changing the settings, which would require a new extraction.
    """
    rounded_values = [float(f"{value:.6g}") for value in values]
    middle = median_high(rounded_values)
    return middle if 3 * rounded_values.count(middle) >= len(values) else float(f"{middle:.2g}")


def _convert_to_model_pixels(images: list[ImageMetadata], settings: ExtractSettings) -> list[ImageMetadata]:
    """Return `images` with their dimensions after resampling. Omit those whose pixel size is beyond the limits."""
    converted = []
    for image in images:
        with suppress(UnreadableImageError):
            width, height = scale_size((image.width, image.height), compute_resampling_factor(image, settings))
            converted.append(replace(image, width=width, height=height))
    return converted


def _is_split(image: ImageMetadata, settings: ExtractSettings) -> bool:
    is_candidate = image.is_large_raster or not settings.is_window_for_rasters_only
    return is_candidate and max(image.width, image.height) > settings.window_side


def _compute_effective_side(image: ImageMetadata, max_side: int) -> float:
    """Return the longer side of `image` or, if it is very elongated, the length that is downscaled to `max_side`."""
    downscaled_side = max(compute_downscaled_size(image.width, image.height, max_side, should_limit_short_side=True))
    return max(image.width, image.height) * min(1, max_side / downscaled_side)


def _infer_window_settings(settings: ExtractSettings, images: list[ImageMetadata]) -> ExtractSettings:
    """Enable windows for large rasters, and for all images if there are few and their median area is large."""
    has_few_images = 0 < len(images) < windows.MIN_WHOLE_IMAGE_COUNT
    min_large_area = (windows.LARGE_IMAGE_FACTOR * settings.max_side) ** 2
    should_split_all = has_few_images and median(image.width * image.height for image in images) >= min_large_area
    max_whole_side = settings.max_side * (1 if has_few_images else windows.DEFAULT_WINDOW_FACTOR)
    candidates = [image for image in images if should_split_all or image.is_large_raster]
    sizes = [(image.width, image.height) for image in candidates if max(image.width, image.height) > max_whole_side]
    if not sizes:
        return settings
    window = windows.choose_window_size(sizes, len(images), settings.max_side)
    # The flag is None rather than False, so that headers omit it.
    return replace(settings, window=window, is_window_for_rasters_only=len(candidates) < len(images) or None)
