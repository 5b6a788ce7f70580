"""Selection of the reader for an image. rasterio is imported only for a file that has GIS metadata or needs GDAL."""

from pathlib import Path
from typing import TYPE_CHECKING

from vwlda.images.codecs import EncodedImageReader, InMemoryImageReader
from vwlda.images.raster import ImageMetadata, UnreadableImageError
from vwlda.images.raster_reader import RasterReader
from vwlda.images.sidecars import find_sidecar, has_gis_sidecar
from vwlda.images.signatures import (
    GDAL_DRIVERS,
    IMAGE_FORMATS,
    detect_image_format,
    open_binary_stream,
    read_format_header,
)
from vwlda.images.sources import ImageSource
from vwlda.options.extraction import ExtractSettings

if TYPE_CHECKING:
    from vwlda.images.tiff_layout import TiffImage


def detect_input_format(image_input: object) -> str | None:
    """Return the file format, or None for an array or a Pillow image."""
    content = image_input.path if isinstance(image_input, ImageSource) else image_input
    if not isinstance(content, Path | bytes):
        return None
    if format_name := detect_image_format(header := read_format_header(content)):
        return format_name
    message = f"not an image in a known format ({', '.join(IMAGE_FORMATS)})" if header else "the file is empty"
    raise UnreadableImageError(message)


def open_raster_reader(image_input: object, format_name: str | None, settings: ExtractSettings) -> RasterReader:
    """Return the reader of `image_input`, whose format `detect_input_format` has returned."""
    if format_name is None:
        return InMemoryImageReader(image_input, settings.band_counts or ())
    source = ImageSource(image_input) if isinstance(image_input, Path) else image_input
    if isinstance(source, ImageSource) and source.is_band_product:
        from vwlda.images.band_stack import build_band_stack
        from vwlda.images.gis import open_gis_reader

        return open_gis_reader(build_band_stack(source.find_band_files()), settings)
    if format_name == "VRT" and not (isinstance(source, ImageSource) and source.is_vrt):
        raise UnreadableImageError("a VRT must be given as a path that ends with .vrt")
    content, fragment = (source.path, source.fragment) if isinstance(source, ImageSource) else (source, "")
    assert isinstance(content, Path | bytes)
    has_sidecar = isinstance(content, Path) and format_name in GDAL_DRIVERS and has_gis_sidecar(content)
    if format_name == "TIFF":
        return _open_tiff(content, fragment, has_sidecar, settings)
    if fragment:
        raise UnreadableImageError(f"the file has no image {fragment}")
    is_gis_jp2 = format_name == "JPEG 2000" and (has_sidecar or _has_jp2_gis_boxes(content))
    if format_name == "VRT" or is_gis_jp2 or (has_sidecar and _has_mask_file(content)):
        return _decode_with_gdal(content, settings)
    reader = EncodedImageReader(content, format_name, settings.is_format_1)
    return _add_gis_metadata(reader, content, settings) if has_sidecar else reader


def _has_mask_file(content: Path | bytes) -> bool:
    return isinstance(content, Path) and find_sidecar(content, ".msk") is not None


def _has_jp2_gis_boxes(content: Path | bytes) -> bool:
    from vwlda.images.jpeg2000 import has_gis_boxes

    with open_binary_stream(content) as stream:
        return has_gis_boxes(stream)


def _open_tiff(content: Path | bytes, fragment: str, has_sidecar: bool, settings: ExtractSettings) -> RasterReader:
    from vwlda.images.tiff import TiffReader
    from vwlda.images.tiff_axes import choose_page_role
    from vwlda.images.tiff_layout import find_tiff_image

    image = find_tiff_image(content, fragment, settings.is_format_1, choose_page_role(settings))
    plane_number = settings.plane if isinstance(settings.plane, int) else None
    reader = TiffReader(content, image, plane_number, has_sidecar and settings.reading_version >= 3)
    is_single_page = not fragment and [len(channels) for channels in image.levels[0].planes] == [1]
    if is_single_page and (_has_mask_file(content) or _needs_gdal_decoder(image, has_sidecar, settings)):
        return _decode_with_gdal(content, settings, reader.metadata)
    has_gis_metadata = has_sidecar or image.has_georeference_tags or image.has_gdal_metadata
    return _add_gis_metadata(reader, content, settings) if has_gis_metadata else reader


def _needs_gdal_decoder(image: "TiffImage", has_sidecar: bool, settings: ExtractSettings) -> bool:
    """Return whether tifffile would decode a single-page image differently from GDAL."""
    from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG

    page = image.keyframe
    if page.compression != COMPRESSION.JPEG:
        # tifffile drops LERC's validity mask, and a sidecar's nodata value refers to palette indices.
        return page.compression == COMPRESSION.LERC or (has_sidecar and page.photometric == PHOTOMETRIC.PALETTE)
    if page.samplesperpixel > 1 and page.planarconfig == PLANARCONFIG.SEPARATE:
        return True
    if page.samplesperpixel == 3 and page.photometric == PHOTOMETRIC.MINISBLACK:
        return True
    # The two JPEG libraries interpolate chroma differently. Earlier models keep the one that they were trained with,
    # and so do sparse files, whose absent tiles GDAL does not mask.
    is_chroma_subsampled = page.photometric == PHOTOMETRIC.YCBCR and all(page.databytecounts)
    return is_chroma_subsampled and image.has_georeference_tags and settings.reading_version >= 3


def _decode_with_gdal(
    content: Path | bytes, settings: ExtractSettings, tiff_metadata: ImageMetadata | None = None
) -> RasterReader:
    from vwlda.images.gdal_files import GdalFile
    from vwlda.images.gdal_reader import GdalReader
    from vwlda.images.gis import open_gis_reader

    file = GdalFile.from_checked_content(content)
    return open_gis_reader(file, settings, GdalReader(file, tiff_metadata))


def _add_gis_metadata(reader: RasterReader, content: Path | bytes, settings: ExtractSettings) -> RasterReader:
    from vwlda.images.gdal_files import GdalFile
    from vwlda.images.gis import open_gis_reader

    return open_gis_reader(GdalFile.from_content(content), settings, reader)
