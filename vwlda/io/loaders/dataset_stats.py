"""A scan of a data set before feature extraction, which infers its bands, intensity ranges and geometry."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vwlda.core.batch import ImageTable
from vwlda.core.parallel import split_range
from vwlda.core.session import get_executor
from vwlda.errors import SettingError
from vwlda.images import windows
from vwlda.images.band_names import BandNames, choose_band_names
from vwlda.images.bands import BandSelection, is_last_band_alpha
from vwlda.images.foreground import BandProfile
from vwlda.images.intensity import (
    STANDARD_8BIT_RANGE,
    IntensityStats,
    detect_upcast_white_level,
    fit_intensity_range,
    is_standard_8bit,
)
from vwlda.images.raster import ImageMetadata, Raster, UnreadableImageError, Window
from vwlda.images.resolution import plan_windows, should_read_in_windows
from vwlda.images.signatures import has_standard_8bit_header, read_format_header
from vwlda.io.formats import fingerprints
from vwlda.io.loaders.extractor import FeatureExtractor, ImageRef
from vwlda.io.loaders.geometry_stats import infer_geometry_settings
from vwlda.options.bands import RGB_BAND_COUNT, normalize_band_count
from vwlda.options.extraction import ExtractSettings

ResultT = TypeVar("ResultT")

_MAX_SAMPLED_IMAGES = 128  # Per sample format.
_MAX_PIXEL_SAMPLES = 1 << 18  # Per sampled image.
_STANDARD_IMAGE_METADATA = ImageMetadata(0, 0)  # Represents an 8-bit gray or RGB image whose size was not read.


class _SampledImage(NamedTuple):
    raster: Raster  # A subsample of the pixels.
    profiles: list[BandProfile]  # Of each stored band except alpha, at full resolution.


def infer_extract_settings(
    extractor: FeatureExtractor, image_refs: Sequence[ImageRef], image_table: ImageTable, should_stretch: bool
) -> ExtractSettings:
    """Return `extractor.settings` with the fields that depend on the data set filled in.

    `image_table` has the label and the split of each of `image_refs`. The window size depends on all images, bands and
    intensity ranges on the training images, and the pixel size on the labelled ones among those. An empty subset is
    replaced by the next larger one. If `should_stretch`, each image is rescaled separately, so no range is fitted.
    """
    settings = extractor.settings
    needs_size = len(image_refs) < windows.MIN_WHOLE_IMAGE_COUNT or settings.pixel_size is not None
    all_metadata = _map_in_threads(partial(_read_image_metadata, extractor, needs_size=needs_size), image_refs)
    training_mask = image_table.is_training | ~image_table.is_training.any()
    labelled_mask = training_mask & image_table.is_labelled
    reference_metadata = compress(all_metadata, labelled_mask if labelled_mask.any() else training_mask)
    settings = infer_geometry_settings(
        settings, list(filter(None, all_metadata)), list(filter(None, reference_metadata))
    )
    refs_by_format = defaultdict(list)
    for image_ref, metadata, is_training in zip(image_refs, all_metadata, training_mask, strict=True):
        if metadata and is_training:
            refs_by_format[metadata.sample_format].append(image_ref)
    n_standard_bands = _count_standard_bands(extractor, refs_by_format.pop("", []))
    image_groups = [_sample_images(extractor, refs_by_format[name]) for name in sorted(refs_by_format)]
    raster_groups = [[image.raster for image in images] for images in image_groups]
    settings = _infer_band_settings(settings, raster_groups, n_standard_bands)
    if should_stretch:
        return settings
    return _infer_intensity_settings(settings, chain.from_iterable(image_groups), has_8bit_images=n_standard_bands > 0)


def split_into_windows(
    extractor: FeatureExtractor, image_refs: Sequence[ImageRef], should_hash_files: bool = False
) -> list[ImageRef]:
    """Replace each image that the settings require to be read in windows with one reference per window.

    An image that cannot be opened is kept whole, so that decoding reports the error. A large image that the model
    refuses gets one reference with a `skip_reason`, so that it is not read. If `should_hash_files`, the `file_hash`
    of a window covers the file's bytes as well as the window's position.
    """
    settings = extractor.settings
    if not settings.window_side:
        return list(image_refs)
    may_split_any_image = settings.should_resample or not settings.splits_only_large_rasters

    def split_image(image_ref: ImageRef) -> list[ImageRef]:
        if not (may_split_any_image or isinstance(image_ref.source, str | os.PathLike | bytes | None)):
            return [image_ref]
        if not (metadata := _read_image_metadata(extractor, image_ref, needs_size=may_split_any_image)):
            return [image_ref]
        try:
            if not should_read_in_windows(metadata, settings):
                return [image_ref]
            if settings.should_verify_intensities and metadata.sample_format and metadata.is_large_raster:
                next(extractor.open_image(image_ref).read_windows([Window(0, 0, 1, 1)]))
        except UnreadableImageError as error:
            return [image_ref._replace(skip_reason=str(error))]
        size = metadata.width, metadata.height
        file_hash = should_hash_files and extractor.hash_input_files(image_ref.id)
        return [
            image_ref._replace(window=window, image_size=size, file_hash=fingerprints.hash_values(file_hash, window))
            for window in windows.split_into_windows(*size, plan_windows(metadata, settings).side)
        ]

    return list(chain.from_iterable(_map_in_threads(split_image, image_refs)))


def _map_in_threads(function: Callable[[Any], ResultT], items: Sequence[Any]) -> list[ResultT]:
    """Apply a cheap `function` to `items` in order, in batches that amortize the cost of a task."""
    batches = (items[block] for block in split_range(len(items), 64))
    batch_results = get_executor().local_executor.map_tasks(lambda batch: list(map(function, batch)), batches)
    return list(chain.from_iterable(batch_results))


def _read_image_metadata(extractor: FeatureExtractor, image_ref: ImageRef, needs_size: bool) -> ImageMetadata | None:
    """Return None for an unreadable image. Unless `needs_size`, the header of a standard image is not parsed."""
    with suppress(UnreadableImageError, OSError):
        if not needs_size and _is_standard_image(extractor, image_ref):
            return _STANDARD_IMAGE_METADATA
        return extractor.open_image(image_ref).metadata
    return None


def _is_standard_image(extractor: FeatureExtractor, image_ref: ImageRef) -> bool:
    """Return whether the suffix or the signature identifies an 8-bit gray or RGB image without a georeference."""
    if not (source := extractor.resolve_image_source(image_ref)):
        return isinstance(image_ref.source, bytes) and has_standard_8bit_header(image_ref.source)
    is_jpeg = image_ref.id.lower().endswith((".jpg", ".jpeg"))
    return source.is_standalone and (is_jpeg or has_standard_8bit_header(read_format_header(source.path)))


def _count_standard_bands(extractor: FeatureExtractor, image_refs: list[ImageRef]) -> int:
    """Return the number of bands that --bands can select from 8-bit grayscale or RGB images, or 0 if there are none."""

    def is_grayscale(image_ref: ImageRef) -> bool:
        with suppress(UnreadableImageError, OSError):
            return np.atleast_3d(extractor.open_image(image_ref).sample_raster().samples).shape[2] < RGB_BAND_COUNT
        return True

    if not image_refs:
        return 0
    # This stops at the first color image.
    return 1 if max(extractor.settings.bands or (1,)) > 1 and all(map(is_grayscale, image_refs)) else RGB_BAND_COUNT


def _sample_images(extractor: FeatureExtractor, image_refs: list[ImageRef]) -> list[_SampledImage]:
    """Return pixel samples of a subset of the images. Files are selected by content, not by name or order."""

    def hash_middle_bytes(image_ref: ImageRef) -> str:
        with suppress(OSError):
            if source := extractor.resolve_image_source(image_ref):
                with source.path.open("rb") as file:
                    file.seek(offset := source.path.stat().st_size // 2)
                    return fingerprints.hash_buffers(b"%d" % offset, file.read(1 << 14), source.fragment.encode())
        return ""

    def sample_pixels(image_ref: ImageRef) -> _SampledImage | None:
        with suppress(UnreadableImageError, OSError):
            raster = extractor.open_image(image_ref).sample_raster()
            if raster.samples.dtype.kind in "buif":
                n_bands, has_alpha = np.atleast_3d(raster.samples).shape[2], raster.alpha_status == "yes"
                profiles = BandSelection(list(range(n_bands - has_alpha)), has_alpha).measure_profiles(raster)
                raster = raster.subsample_pixels(_MAX_PIXEL_SAMPLES)
                return _SampledImage(replace(raster, samples=np.atleast_3d(raster.samples).copy()), profiles)
        return None

    order = np.argsort(_map_in_threads(hash_middle_bytes, image_refs), kind="stable")
    selected_refs = [image_refs[index] for index in order[:_MAX_SAMPLED_IMAGES]]
    return list(filter(None, get_executor().local_executor.map_tasks(sample_pixels, selected_refs)))


def _infer_band_settings(
    settings: ExtractSettings, raster_groups: list[list[Raster]], n_standard_bands: int
) -> ExtractSettings:
    """Record the band counts that occur, excluding alpha, and the band names of the images with each count."""
    names_by_count: dict[int, list[BandNames]] = defaultdict(list, {RGB_BAND_COUNT: []} if n_standard_bands else {})
    max_band, max_count = max(settings.bands or (0,)), n_standard_bands
    for rasters in raster_groups:
        # A majority vote decides on an undeclared last band, because infrared resembles alpha in a cloudy image.
        votes = [is_last_band_alpha(raster) for raster in rasters if raster.alpha_status == "perhaps"]
        for raster in rasters:
            n_bands = raster.samples.shape[2]
            is_voted_alpha = raster.alpha_status == "perhaps" and 2 * sum(votes) > len(votes) and max_band != n_bands
            n_bands -= raster.alpha_status == "yes" or is_voted_alpha
            max_count = max(max_count, n_bands)
            names_by_count[normalize_band_count(n_bands)].append(raster.band_names[:n_bands] if n_bands > 1 else ())
    if 0 < max_count < max_band:
        raise SettingError(f"--bands names band {max_band}, and no image has more than {max_count}. Count from 1.")
    counts = tuple(sorted(count for count in names_by_count if count >= max_band))
    names = tuple(chain.from_iterable(choose_band_names(names_by_count[count]) for count in counts))
    band_counts = None if counts in ((), (RGB_BAND_COUNT,)) else counts
    return replace(settings, band_counts=band_counts, band_names=names or None)


def _infer_intensity_settings(
    settings: ExtractSettings, images: Iterable[_SampledImage], has_8bit_images: bool
) -> ExtractSettings:
    """Fit one range per band count and sample type. Images that are 8-bit, or upcast from 8-bit, need none.

    `has_8bit_images` tells that the training set also has 8-bit images, which are not among `images`.
    """
    stats_by_format = defaultdict(list)
    for raster, all_profiles in images:
        with suppress(UnreadableImageError):
            selection = BandSelection.from_raster(raster, settings)
            pixels = selection.sample_valid_pixels(raster)
            if not pixels.size:
                continue
            if is_standard_8bit(pixels.dtype, pixels.shape[1]) or detect_upcast_white_level(pixels):
                has_8bit_images = True
                continue
            profiles = [all_profiles[index] for index in selection.indices]
            sparse_peaks, is_empty = zip(
                *((profile.sparse_peak, profile.is_empty) for profile in profiles), strict=True
            )
            stats = IntensityStats.from_pixels(pixels, sparse_peaks, is_empty)
            stats_by_format[len(stats.low), stats.sample_type].append(stats)
    stats_groups = [stats_by_format[key] for key in sorted(stats_by_format)]
    ranges = tuple(map(fit_intensity_range, stats_groups))
    accepted_ranges = tuple(fit_intensity_range(group, should_cover_outliers=True) for group in stats_groups)
    accepted_ranges += (STANDARD_8BIT_RANGE,) if ranges and has_8bit_images else ()
    has_high_bit_depth = not all(stats.has_8bit_values for stats in chain.from_iterable(stats_groups))
    return replace(
        settings,
        intensity_ranges=ranges or None,
        accepted_ranges=None if accepted_ranges == ranges else accepted_ranges,
        has_full_depth_texture=has_high_bit_depth or None,
    )
