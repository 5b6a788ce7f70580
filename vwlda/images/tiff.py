"""TIFF decoding with tifffile, for every bit depth and layout, including pyramids, channels and Z-stacks.

Reading a window decodes only the segments (tiles or strips) that intersect it, so an image can be larger than memory.
`tiff_layout.py` locates the planes, and defines tifffile's terms.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise, product
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile

from vwlda import limits
from vwlda.images.jpeg import require_intact_jpeg
from vwlda.images.orientation import compute_oriented_size
from vwlda.images.raster import (
    ImageMetadata,
    Raster,
    UnreadableImageError,
    Window,
    require_band_count,
    require_image_size,
)
from vwlda.images.raster_reader import RasterReader
from vwlda.images.signatures import open_binary_stream
from vwlda.images.tiff_layout import TRUNCATED_TIFF_MESSAGE, PyramidLevel, TiffImage, TiffPlane


class TiffReader(RasterReader):
    """A reader of one `image` of a TIFF.

    A Z-stack is reduced to the plane `plane_number`, counted from 1, or to its maximum intensity projection if that is
    None. `has_sidecar` tells that the image may be georeferenced by another file.
    """

    def __init__(self, content: Path | bytes, image: TiffImage, plane_number: int | None, has_sidecar: bool) -> None:
        self._content, self._image = content, image
        self._levels = [_select_z_plane(level, plane_number) for level in image.levels]
        (width, height), (channels, *_), _ = self._levels[0]
        page = image.keyframe
        n_bands = len(channels) * channels[0].n_bands
        if image.band_cube is not None:
            height, width, n_bands = image.band_cube.shape
        require_band_count(n_bands)
        for level in self._levels:
            for plane in filter(None, [*chain.from_iterable(level.planes), level.mask_plane]):
                _validate_plane(plane, image.file_size)
        self.has_windowed_access = image.band_cube is None and image.orientation == 1 and _can_read_windows(page)
        self.bytes_per_pixel = n_bands * np.dtype(page.dtype).itemsize
        is_oversized = self.has_windowed_access and width * height * max(n_bands / 3, 1) > limits.MAX_PIXELS
        is_large_raster = image.has_georeference_tags or image.is_slide or is_oversized or len(self._levels) > 1
        self._is_alpha_nodata = is_large_raster or has_sidecar
        is_standard = n_bands in (1, 3) and page.dtype == np.uint8 and not image.band_names
        sample_format = "" if is_standard else f"TIFF {n_bands} {page.dtype} {list(map(int, page.extrasamples))}"
        size = compute_oriented_size(width, height, image.orientation)
        self._metadata = ImageMetadata(*size, sample_format, is_large_raster, image.is_slide, image.pixel_size)

    @property
    def metadata(self) -> ImageMetadata:
        return self._metadata

    def get_level_size(self, scale: float) -> tuple[int, int]:
        return self._select_level(scale).size

    def _select_level(self, scale: float) -> PyramidLevel:
        # Allow one pixel for rounding: the half-resolution level of 1001 pixels can have 500.
        candidates = [level for level in self._levels if level.size[0] + 1 > scale * self._levels[0].size[0]]
        return min(candidates, key=lambda level: level.size, default=self._levels[0])

    def read_raster(self, max_side: int | None = None) -> Raster:
        if self._image.band_cube is not None:
            return Raster(self._image.band_cube, nodata=self._image.color_model.nodata)
        return self._read_level(self._levels[0], Window(0, 0, *self._levels[0].size))

    def read_windows(self, windows: Sequence[Window], scale: float) -> list[Raster]:
        if not all(a.top == b.top and a.left < b.left <= a.right for a, b in pairwise(windows)):
            return [raster for window in windows for raster in self.read_windows([window], scale)]
        # A row of adjacent windows is read at once, so that each strip is decoded once.
        level = self._select_level(scale)
        windows = [window.rescale_bounds(self._levels[0].size, level.size) for window in windows]
        bounds = windows[0]._replace(width=max(window.right for window in windows) - windows[0].left)
        raster = self._read_level(level, bounds)
        return [
            raster.slice_pixels(*window._replace(left=window.left - bounds.left, top=0).slices) for window in windows
        ]

    def _read_level(self, level: PyramidLevel, window: Window) -> Raster:
        """Read `window`, which is in the pixels of `level`."""
        require_image_size(window.width, window.height)
        image = self._image
        with open_binary_stream(self._content) as stream:
            stacks = zip(*level.planes, strict=True)
            channels, plane_masks = zip(*(_project_maximum(stream, stack, window) for stack in stacks), strict=True)
            masks = [mask for mask in plane_masks if mask is not None]
            if level.mask_plane is not None:
                masks.append(_read_plane_window(stream, level.mask_plane, window)[0][..., 0] != 0)
        if len(channels) == 1:
            raster = image.color_model.make_raster(channels[0], self._is_alpha_nodata)
        else:  # The channels of a microscope are measurements, so their display colors are ignored.
            raster = Raster(np.concatenate(channels, axis=2), nodata=image.color_model.nodata)
        masks += [] if raster.valid_mask is None else [raster.valid_mask]
        raster = replace(raster, valid_mask=np.logical_and.reduce(masks)) if masks else raster
        return replace(raster, orientation=image.orientation, n_frames=image.n_frames, band_names=image.band_names)


def _select_z_plane(level: PyramidLevel, plane_number: int | None) -> PyramidLevel:
    if plane_number is None or (n_planes := len(level.planes)) == 1:
        return level
    if plane_number > n_planes:
        raise UnreadableImageError(
            f"it has {n_planes:,} Z planes, but --plane is {plane_number:,}; give 1 to {n_planes:,}, or max"
        )
    return level._replace(planes=[level.planes[plane_number - 1]])


def _project_maximum(
    stream: BinaryIO, planes: Sequence[TiffPlane], window: Window
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the maximum of `_read_plane_window` over `planes`, which are decoded one at a time. NaN is ignored."""
    samples, valid_mask = _read_plane_window(stream, planes[0], window)
    for plane in planes[1:]:
        plane_samples, plane_mask = _read_plane_window(stream, plane, window)
        np.fmax(samples, plane_samples, out=samples)
        valid_mask = None if valid_mask is None or plane_mask is None else valid_mask | plane_mask
    return samples, valid_mask


def _get_segment_size(page: Any) -> tuple[int, int]:
    return (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)


def _can_read_windows(page: Any) -> bool:
    return page.is_final or page.is_tiled or 4 * page.rowsperstrip <= page.imagelength


def _validate_plane(plane: TiffPlane, file_size: int) -> None:
    """Raise if `plane` is empty, has oversized segments, or is truncated, which tifffile would hide by zero-filling."""
    keyframe = plane.keyframe
    if not keyframe.is_final:
        width, height = _get_segment_size(keyframe)
        require_image_size(width, height * keyframe.tiledepth)
    require_image_size(min(keyframe.imagewidth, 1), min(keyframe.imagelength, 1))
    offsets, byte_counts = plane.offsets, plane.byte_counts
    end_offsets = [offsets[0] + keyframe.nbytes] if keyframe.is_final else np.add(offsets, byte_counts, dtype=np.int64)
    if len(offsets) < math.prod(keyframe.chunked) or np.max(end_offsets) > file_size:
        raise UnreadableImageError(TRUNCATED_TIFF_MESSAGE)


def _read_plane_window(stream: BinaryIO, plane: TiffPlane, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the (height, width, n_bands) samples of `window`, and a valid mask if segments are absent."""
    n_separate, _, _, _, n_interleaved = plane.keyframe.shaped
    samples = np.zeros((n_separate, window.height, window.width, n_interleaved), plane.keyframe.dtype)
    valid_mask = None
    if plane.keyframe.is_final:
        _read_uncompressed_rows(stream, plane, window, samples)
    else:
        valid_mask = _read_segments(stream, plane, window, samples)
    if plane.sample_index is not None:
        samples = samples[[plane.sample_index]]
    return np.moveaxis(samples, 0, -1).reshape(window.height, window.width, -1), valid_mask


def _read_uncompressed_rows(stream: BinaryIO, plane: TiffPlane, window: Window, samples: np.ndarray) -> None:
    """Fill `samples` by seeking to each row, because an uncompressed page is often a single large strip."""
    _, depth, height, width, _ = plane.keyframe.shaped
    for band, rows in enumerate(samples):
        # Full-width rows are contiguous in the file, and are read in one call.
        for row, buffer in enumerate([rows] if window.width == width else rows, window.top):
            pixel_index = ((band * depth + plane.depth_index) * height + row) * width + window.left
            stream.seek(plane.offsets[0] + pixel_index * rows[0, 0].nbytes)
            if stream.readinto(buffer.reshape(-1).view(np.uint8)) != buffer.nbytes:  # type: ignore[attr-defined]
                raise UnreadableImageError(TRUNCATED_TIFF_MESSAGE)
    if not samples.dtype.newbyteorder(plane.keyframe.parent.byteorder).isnative:
        samples.byteswap(inplace=True)


def _read_segments(stream: BinaryIO, plane: TiffPlane, window: Window, samples: np.ndarray) -> np.ndarray | None:
    """Fill `samples` from the segments that intersect `window`. Return a valid mask if a sparse file omits any."""
    keyframe = plane.keyframe
    width, height = _get_segment_size(keyframe)
    n_columns, n_rows = -(-keyframe.imagewidth // width), -(-keyframe.imagelength // height)
    n_layers = -(-keyframe.imagedepth // keyframe.tiledepth)
    layer, depth_in_segment = divmod(plane.depth_index, keyframe.tiledepth)
    rows = range(window.top // height, (window.bottom - 1) // height + 1)
    columns = range(window.left // width, (window.right - 1) // width + 1)
    valid_mask = None
    for band, row, column in product(range(len(samples)), rows, columns):
        x, y = column * width - window.left, row * height - window.top  # the segment's origin in the window
        overlap = slice(max(y, 0), y + height), slice(max(x, 0), x + width)
        segment = _decode_segment(stream, plane, ((band * n_layers + layer) * n_rows + row) * n_columns + column)
        if segment is None:
            valid_mask = np.ones(samples.shape[1:3], bool) if valid_mask is None else valid_mask
            valid_mask[overlap] = False
        else:
            target = samples[band][overlap]
            target[:] = segment[depth_in_segment, max(-y, 0) :, max(-x, 0) :][: target.shape[0], : target.shape[1]]
    return valid_mask


def _decode_segment(stream: BinaryIO, plane: TiffPlane, index: int) -> np.ndarray | None:
    """Return a tile or strip as (depth, height, width, n_interleaved), or None if it was never written."""
    if not (plane.offsets[index] and plane.byte_counts[index]):
        return None
    stream.seek(plane.offsets[index])
    data = stream.read(plane.byte_counts[index])
    keyframe, jpeg_tables = plane.keyframe, plane.jpeg_tables
    if keyframe.compression == tifffile.COMPRESSION.JPEG and keyframe.jpegheader is None:
        # tifffile's decoder ignores damage. The shared tables are prepended without the EOI and SOI markers in between.
        require_intact_jpeg(jpeg_tables[:-2] + data[2:] if jpeg_tables else data)
    return keyframe.decode(data, index, jpegtables=jpeg_tables, jpegheader=keyframe.jpegheader)[0]
