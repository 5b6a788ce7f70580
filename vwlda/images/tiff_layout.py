"""The structure of a TIFF: which pages form which image, pyramid level, Z plane and channel.

Every series, position and time point is a separate image. The terms are tifffile's: a series is a group of pages that
form one n-dimensional array, a keyframe is the page that holds the tags that similar pages share, and a page `is_final`
if it is contiguous and uncompressed.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from vwlda.core.sub_images import format_fragment
from vwlda.images import ome, tiff_metadata
from vwlda.images.arrays import has_bands_last
from vwlda.images.orientation import ORIENTATION_TAG
from vwlda.images.raster import PixelSize, UnreadableImageError, require_band_count, require_image_size
from vwlda.images.signatures import open_binary_stream
from vwlda.images.tiff_axes import (
    PageRole,
    compute_plane_indices,
    count_frames,
    has_planes_in_samples,
    resolve_page_role,
)
from vwlda.images.tiff_colors import TiffColorModel

for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addHandler(logging.NullHandler())

TRUNCATED_TIFF_MESSAGE = "the TIFF is truncated"
# ModelTiepointTag, ModelTransformationTag and RPCCoefficientTag. rasterio interprets them.
_GEOREFERENCE_TAGS = 33922, 34264, 50844
_SUB_IMAGE_AXES = "series", "position", "time"
# The photographs that accompany a slide.
_AUXILIARY_SERIES_PATTERN = re.compile(r"(?:label|macro|overview|preview|thumbnail)(?: image)?", re.IGNORECASE)


class TiffPlane(NamedTuple):
    """The location of one 2-D plane: a page, one depth of a volumetric page, or one sample of a page."""

    keyframe: Any
    offsets: tuple[int, ...]  # of its tiles or strips, in bytes
    byte_counts: tuple[int, ...]
    jpeg_tables: bytes | None
    depth_index: int = 0
    sample_index: int | None = None  # None if the plane has all samples of the page; see `has_planes_in_samples`

    @property
    def n_bands(self) -> int:
        return self.keyframe.samplesperpixel if self.sample_index is None else 1

    @classmethod
    def from_page(cls, page: Any) -> "TiffPlane":
        _ = page.keyframe.decode  # Initialize this cached property while the file is open.
        return cls(page.keyframe, page.dataoffsets, page.databytecounts, page.jpegtables)


class PyramidLevel(NamedTuple):
    """An image at one resolution."""

    size: tuple[int, int]  # (width, height)
    planes: list[list[TiffPlane]]  # by Z index, and then by channel
    mask_plane: TiffPlane | None


@dataclass(frozen=True)
class TiffImage:
    """One image of a TIFF. It has everything that is read from tags, so it outlives the open file."""

    levels: list[PyramidLevel]  # The first has the full resolution.
    color_model: TiffColorModel
    orientation: int
    n_frames: int  # along axes of unspecified meaning, of which only the first frame is read
    band_cube: np.ndarray | None  # the samples, if the pages are not planes; see `_is_band_cube`
    band_names: tuple[str, ...]
    pixel_size: PixelSize | None  # of a specimen
    is_slide: bool
    has_georeference_tags: bool
    has_gdal_metadata: bool
    file_size: int

    @property
    def keyframe(self) -> Any:
        return self.levels[0].planes[0][0].keyframe


def list_tiff_fragments(path: Path) -> list[str]:
    """Return the fragment of each image in the TIFF at `path`."""
    return list(_read_images(path, is_format_1=True, page_role="frames"))


def find_tiff_image(content: Path | bytes, fragment: str, is_format_1: bool, page_role: PageRole) -> TiffImage:
    """Return the image that `fragment` names, or the first if that is empty.

    With `is_format_1`, further channels and pyramid levels are ignored. `page_role` applies to pages without axis
    metadata.
    """
    if not fragment:
        return next(iter(_read_images(content, is_format_1, page_role).values()))
    assert isinstance(content, Path)
    status = content.stat()
    cache_key = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if not (image := _read_images_cached(cache_key, content, is_format_1, page_role).get(fragment)):
        raise UnreadableImageError(f"the file has no image {fragment}")
    return image


@lru_cache(maxsize=8)
def _read_images_cached(_cache_key: tuple[int, ...], *arguments: Any) -> dict[str, TiffImage]:
    """Parse a file once for all its sub-images, because a time series can have thousands."""
    return _read_images(*arguments)


@contextmanager
def _open_tiff(content: Path | bytes) -> Iterator[tuple[Any, Element | None]]:
    """Yield the `TiffFile`, restricted to the planes in this file, and its OME-XML."""
    # Under its real name, a Micro-Manager file would be merged with its siblings.
    name = f"image{content.suffix if isinstance(content, Path) else ''}"
    with open_binary_stream(content) as stream:
        file = tifffile.TiffFile(stream, name=name, _multifile=False)
        if not file.pages:
            raise UnreadableImageError(f"{TRUNCATED_TIFF_MESSAGE}, or contains no image data")
        ome_root = ome.parse_ome_xml(file.ome_metadata)
        if ome_root is not None and (ome_xml := ome.remove_external_planes(ome_root)):
            file = tifffile.TiffFile(stream, name=name, offset=0, omexml=ome_xml, _multifile=False)
        yield file, ome_root


def _read_images(content: Path | bytes, is_format_1: bool, page_role: PageRole) -> dict[str, TiffImage]:
    """Return the images of a file by fragment."""
    images: dict[tuple[int, ...], TiffImage] = {}
    with _open_tiff(content) as (file, ome_root):
        for series_index, (series, ome_pixels) in enumerate(_select_series(file, ome_root)):
            series_images = _read_series(file, series, ome_pixels, is_format_1, page_role)
            images |= {(series_index, *indices): image for indices, image in series_images.items()}
    if not images:
        raise UnreadableImageError(TRUNCATED_TIFF_MESSAGE)
    # An axis along which all images have one index is omitted from the fragments.
    axes = {name: axis for axis, name in enumerate(_SUB_IMAGE_AXES) if len({indices[axis] for indices in images}) > 1}
    return {format_fragment({name: key[axis] for name, axis in axes.items()}): image for key, image in images.items()}


def _select_series(file: Any, ome_root: Element | None) -> list[tuple[Any, Element | None]]:
    """Return the series that are images, with their OME-XML elements."""
    pairs = zip(file.series, ome.list_series_pixels(ome_root, [series.name for series in file.series]), strict=True)
    if not (candidates := [(series, ome_pixels) for series, ome_pixels in pairs if series.size]):
        raise UnreadableImageError("it has no pixels")
    first_series = candidates[0][0]
    if file.is_scn:  # A Leica file starts with a macro photograph.
        return [max(candidates, key=lambda candidate: candidate[0].size)]

    def is_image(series: Any) -> bool:
        if series.kind not in ("ome", "shaped") or _AUXILIARY_SERIES_PATTERN.fullmatch(series.name or ""):
            return False
        return series.kind == "ome" or _is_independent_page(series.keyframe, first_series.keyframe)

    return [candidate for candidate in candidates if is_image(candidate[0])] or candidates[:1]


def _is_independent_page(page: Any, first_page: Any) -> bool:
    """Return whether `page` is an image of the same type as `first_page`, and not its mask, overview or thumbnail."""
    if page.is_mask or page.is_reduced or _has_georeference_tags(first_page):
        return False
    if page.shape == first_page.shape:
        return True
    scale = page.imagewidth / first_page.imagewidth
    is_downscaled_copy = 2 * page.imagewidth <= first_page.imagewidth + 1 and (
        abs(page.imagelength - scale * first_page.imagelength) < 2
    )
    has_same_samples = page.dtype == first_page.dtype and page.samplesperpixel == first_page.samplesperpixel
    return has_same_samples and not is_downscaled_copy


def _has_georeference_tags(page: Any) -> bool:
    return any(code in page.tags for code in _GEOREFERENCE_TAGS)


def _read_series(
    file: Any, series: Any, ome_pixels: Element | None, is_format_1: bool, page_role: PageRole
) -> dict[tuple[int, int], TiffImage]:
    """Return the images of `series` by position index and time index."""
    page, is_cube = series.keyframe, _is_band_cube(series)
    # A GIS reads only the first page of a georeferenced file.
    has_frames = is_cube or (page_role == "auto" and _has_georeference_tags(page))
    page_role = "frames" if has_frames else resolve_page_role(page_role, page)
    overviews = [level for level in series.levels[1:] if level.keyframe.is_tiled or level.keyframe.is_reduced]
    levels_by_series = [_read_levels(file, level, page_role, is_format_1) for level in [series, *overviews]]
    pixel_size = tiff_metadata.read_pixel_size(file, page, ome_pixels)
    color_model, band_cube = TiffColorModel.from_page(page), None
    if has_planes_in_samples(series):
        color_model = replace(color_model, photometric=tifffile.PHOTOMETRIC.MINISBLACK, extra_sample_type=None)
    if is_cube and not is_format_1:
        require_image_size(*series.shape[1::-1])
        band_cube = series.asarray(maxworkers=1)
    n_frames = 1 if band_cube is not None else count_frames(file, series, page_role)
    images, names_by_count = {}, {}
    for indices, base_level in levels_by_series[0].items():
        levels = [levels[indices] for levels in levels_by_series[: 1 if is_format_1 else None] if indices in levels]
        levels = [level for level in levels if _get_structure(level) == _get_structure(base_level)]
        n_channels = len(base_level.planes[0])
        if n_channels not in names_by_count:
            n_bands = n_channels * base_level.planes[0][0].n_bands
            names_by_count[n_channels] = tiff_metadata.read_band_names(file, page, ome_pixels, n_bands)
        images[indices] = TiffImage(
            levels,
            color_model,
            orientation=int(page.tags.valueof(ORIENTATION_TAG, 1)),
            n_frames=n_frames,
            band_cube=band_cube,
            band_names=names_by_count[n_channels],
            pixel_size=pixel_size,
            is_slide=tiff_metadata.is_whole_slide_image(file, page, len(levels) > 1, pixel_size),
            has_georeference_tags=_has_georeference_tags(page),
            has_gdal_metadata=tiff_metadata.GDAL_METADATA_TAG in page.tags,
            file_size=file.filehandle.size,
        )
    return images


def _get_structure(level: PyramidLevel) -> tuple[int, int, bool]:
    """Return the properties in which an overview must match the full-resolution level."""
    return len(level.planes), len(level.planes[0]), bool(level.mask_plane)


def _is_band_cube(series: Any) -> bool:
    """Return whether `series` is a (height, width, n_bands) array with one page per row, as tifffile writes it."""
    if series.kind != "shaped" or len(series.shape) != 3 or series.keyframe.shape != series.shape[1:]:
        return False
    return series.axes.startswith("YX") or (series.axes == "QYX" and has_bands_last(series.shape))


def _read_levels(
    file: Any, series: Any, page_role: PageRole, is_first_channel_only: bool
) -> dict[tuple[int, int], PyramidLevel]:
    """Return the planes of one resolution by position index and time index.

    Planes can be absent, because an acquisition was interrupted or they are in other files. An image has the channels
    that are present, and the Z planes that have all those channels.
    """
    plane_indices, keyframe = compute_plane_indices(series, page_role), series.keyframe
    require_band_count(plane_indices.shape[3])
    size, mask_plane = (keyframe.imagewidth, keyframe.imagelength), None
    if plane_indices[..., 0].size == 1:
        # GDAL writes a mask page either directly after its image or after all overviews.
        pages = [page.aspage() for page in file.pages[1:32]]
        mask_pages = (page for page in pages if page.is_mask and (page.imagewidth, page.imagelength) == size)
        mask_plane = next(map(TiffPlane.from_page, mask_pages), None)
    levels = {}
    for position, time in np.ndindex(plane_indices.shape[:2]):
        located = [
            [_locate_plane(series, index) for index in row] for row in plane_indices[position, time, ..., 0].tolist()
        ]
        stack = [[plane for plane in row if plane] for row in located]
        if n_channels := max(map(len, stack)):
            planes = [
                [plane._replace(depth_index=depth) for plane in row[: 1 if is_first_channel_only else None]]
                for row in stack
                if len(row) == n_channels
                for depth in range(keyframe.imagedepth)
            ]
            levels[position, time] = PyramidLevel(size, planes, mask_plane)
    return levels


def _locate_plane(series: Any, index: int) -> TiffPlane | None:
    if not has_planes_in_samples(series):
        return _locate_page(series, index)
    page_index, sample_index = divmod(index, series.keyframe.samplesperpixel)
    plane = _locate_page(series, page_index)
    return plane and plane._replace(sample_index=sample_index)


def _locate_page(series: Any, index: int) -> TiffPlane | None:
    keyframe = series.keyframe
    # Above 4 GB, ImageJ writes the tags of only the first page.
    if series.is_truncated:
        offsets = tuple(offset + index * keyframe.nbytes for offset in keyframe.dataoffsets)
        return TiffPlane.from_page(keyframe)._replace(offsets=offsets)
    page = series.pages[index] if index < len(series.pages) else None
    return None if page is None else TiffPlane.from_page(page)
