"""The entry point for reading images, which every stage of the pipeline uses.

`ImageReader` takes an `ImageSource`, a path, the contents of a file, a NumPy array or a Pillow image. It returns
oriented 8-bit pixels, either for the whole image or window by window.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from vwlda.images.dispatch import detect_input_format, open_raster_reader
from vwlda.images.orientation import apply_raster_orientation, compute_oriented_size
from vwlda.images.preprocessing import ConversionParams, PreprocessedImage, compute_downscaled_size
from vwlda.images.raster import ImageMetadata, PixelSize, Raster, UnreadableImageError, Window, scale_size
from vwlda.images.raster_reader import RasterReader
from vwlda.images.sources import ImageSource
from vwlda.images.windows import split_into_windows
from vwlda.options.extraction import ExtractSettings

if TYPE_CHECKING:
    from PIL.Image import Image

ImageInput: TypeAlias = "ImageSource | Path | bytes | np.ndarray | Image"

_DEFAULT_SETTINGS = ExtractSettings()
# Adjacent windows are read together up to this decoded size, so that the strips of a TIFF are decoded less often.
_MAX_WINDOW_BATCH_BYTES = 1 << 25
# An overview is computed in tiles of this side, in pixels of the pyramid level that is read.
_OVERVIEW_TILE_SIZE = 2048


def decode_image(
    image_input: ImageInput, max_side: int | None, settings: ExtractSettings = _DEFAULT_SETTINGS
) -> PreprocessedImage:
    """Read a whole image in one call. See `ImageReader.read_image`."""
    return ImageReader(image_input, settings).read_image(max_side)


class ImageReader:
    """A lazy, thread-safe reader for one image.

    The constructor does no I/O. The other methods raise `UnreadableImageError` or `OSError`. `settings` gives the
    expected bands and the intensity ranges.
    """

    def __init__(self, image_input: ImageInput, settings: ExtractSettings = _DEFAULT_SETTINGS) -> None:
        self._image_input = image_input
        self._settings = settings
        self._lock = threading.Lock()
        self._raster_cache: dict[int | None, Raster] = {}  # keyed by `max_side`

    @cached_property
    def metadata(self) -> ImageMetadata:
        """The size, sample format and georeference of the image. The settings supply a missing pixel size."""
        with self._wrap_decode_errors():
            metadata = self._reader.metadata
        if metadata.pixel_size or not (length := self._settings.pixel_size):
            return metadata
        return replace(metadata, pixel_size=PixelSize(length.value, length.value, length.unit))

    def read_image(self, max_side: int | None) -> PreprocessedImage:
        """Read the whole image, downscaled to a longer side of `max_side` pixels, or at full size if that is None.

        A very elongated image can exceed `max_side`; see `compute_downscaled_size`.
        """
        with self._wrap_decode_errors():
            raster = self._reader.read_raster(max_side)
            stored_width, stored_height = raster.full_size or raster.samples.shape[1::-1]
            full_size = compute_oriented_size(stored_width, stored_height, raster.orientation)
            size = compute_downscaled_size(*full_size, max_side, should_limit_short_side=not self._settings.is_format_1)
            return self._compute_conversion(raster).preprocess_raster(raster, size, full_size)

    def read_windows(self, windows: Sequence[Window], scale: float = 1) -> Iterator[PreprocessedImage]:
        """Yield each of `windows`, resized by the factor `scale`. Adjacent windows in one row are read fastest."""
        for batch in self._group_adjacent_windows(windows, scale):
            with self._wrap_decode_errors():
                rasters = self._read_window_rasters(batch, scale)
            for window, raster in zip(batch, rasters, strict=True):
                size = scale_size(window.size, scale)
                with self._wrap_decode_errors():
                    image = self._get_window_conversion(raster).preprocess_raster(raster, size, window.size)
                yield replace(image, is_window=True)

    def read_overview(self, max_side: int) -> PreprocessedImage:
        """Read an image of any size as RGB, downscaled to a longer side of `max_side` pixels.

        It is read tile by tile from the smallest sufficient pyramid level, which keeps memory use low.
        """
        full_size = self.metadata.width, self.metadata.height
        width, height = compute_downscaled_size(*full_size, max_side, should_limit_short_side=False)
        scale = width / full_size[0]
        level_width, _ = self._reader.get_level_size(scale)
        pixels = np.empty((height, width, 3), np.uint8)
        valid_mask = np.ones((height, width), bool)
        for window in split_into_windows(width, height, max(1, _OVERVIEW_TILE_SIZE * width // level_width)):
            with self._wrap_decode_errors():
                (raster,) = self._read_window_rasters([window.rescale_bounds((width, height), full_size)], scale)
                tile = self._get_window_conversion(raster).preprocess_raster(raster, window.size, full_size)
            pixels[window.slices] = np.atleast_3d(tile.pixels)
            valid_mask[window.slices] = True if tile.valid_mask is None else tile.valid_mask
        return PreprocessedImage(pixels, *full_size, valid_mask=None if valid_mask.all() else valid_mask)

    def sample_raster(self) -> Raster:
        """Return enough of the image to determine its bands and its intensity range."""
        with self._wrap_decode_errors():
            if self._reader.has_windowed_access:
                return self._reader.sample_raster()
            return self._get_full_raster(None)

    @cached_property
    def _format_name(self) -> str | None:
        return detect_input_format(self._image_input)

    @cached_property
    def _reader(self) -> RasterReader:
        return open_raster_reader(self._image_input, self._format_name, self._settings)

    def _get_window_conversion(self, raster: Raster) -> ConversionParams:
        """Return the conversion for one window. Only slides and non-standard samples need whole-image statistics."""
        if self.metadata.sample_format or self.metadata.is_slide:
            return self._image_conversion
        return self._compute_conversion(raster)

    @cached_property
    def _image_conversion(self) -> ConversionParams:
        return self._compute_conversion(self.sample_raster())

    def _compute_conversion(self, raster: Raster) -> ConversionParams:
        if self._reader.is_plain:
            return ConversionParams.from_raster(raster, self._settings, is_large_raster=False, is_slide=False)
        metadata = self._reader.metadata
        return ConversionParams.from_raster(raster, self._settings, metadata.is_large_raster, metadata.is_slide)

    def _group_adjacent_windows(self, windows: Sequence[Window], scale: float) -> Iterator[list[Window]]:
        """Split `windows`, in order, into batches that each form one contiguous row and can be read at once."""
        # This is the number of decoded bytes per full-resolution pixel.
        pixel_bytes = self._get_level_fraction(scale) ** 2 * self._reader.bytes_per_pixel
        batch: list[Window] = []
        for window in windows:
            if batch:
                previous = batch[-1]
                is_same_row = (window.top, window.height) == (previous.top, previous.height)
                is_adjacent = is_same_row and previous.left < window.left <= previous.right
                batch_bytes = (window.right - batch[0].left) * window.height * pixel_bytes
                if not is_adjacent or batch_bytes > _MAX_WINDOW_BATCH_BYTES:
                    yield batch
                    batch = []
            batch.append(window)
        if batch:
            yield batch

    def _get_level_fraction(self, scale: float) -> float:
        """Return the width of the pyramid level that is read for `scale`, as a fraction of the full width."""
        full_width = self.metadata.width
        return self._reader.get_level_size(scale)[0] / full_width

    def _read_window_rasters(self, batch: list[Window], scale: float) -> list[Raster]:
        """Read a row of adjacent windows, at a resolution that suffices for `scale`."""
        full_size = width, height = self.metadata.width, self.metadata.height
        if any(min(window.left, window.top) < 0 or window.right > width or window.bottom > height for window in batch):
            raise UnreadableImageError(f"it is {width:,} x {height:,} pixels, and a window lies outside it")
        if self._reader.has_windowed_access:
            return self._reader.read_windows(batch, scale)
        can_decode_downscaled = self._format_name == "JPEG" and scale <= 1 / 2
        raster = self._get_full_raster(math.floor(scale * max(full_size)) if can_decode_downscaled else None)
        windows = [window.rescale_bounds(full_size, raster.samples.shape[1::-1]) for window in batch]
        return [raster.slice_pixels(*window.slices) for window in windows]

    def _get_full_raster(self, max_side: int | None) -> Raster:
        """Return the whole oriented raster, which is cached for later windows."""
        with self._lock:
            if max_side not in self._raster_cache:
                self._raster_cache[max_side] = apply_raster_orientation(self._reader.read_raster(max_side))
            return self._raster_cache[max_side]

    @contextmanager
    def _wrap_decode_errors(self) -> Iterator[None]:
        """Convert the exceptions of a decoder to `UnreadableImageError` with a one-line message."""
        format_name = self._format_name or "image"
        try:
            yield
        except (UnreadableImageError, ImportError):  # A broken installation must not be reported as a damaged file.
            raise
        except MemoryError as error:
            raise UnreadableImageError("not enough memory to decode it; downscale it, or lower --jobs") from error
        except Exception as error:  # Decoders raise many different exception types for damaged data.
            detail = " ".join(str(error).split())[:200] or type(error).__name__
            raise UnreadableImageError(f"the {format_name} is damaged or of an unsupported type ({detail})") from error
