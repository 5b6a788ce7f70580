"""Output of label maps and anomaly maps of any size, as tiled pyramidal TIFF files for a GIS or a slide viewer."""

import threading
from collections.abc import Iterator, Mapping
from functools import partial
from html import escape
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from vwlda.core.blob_store import SpooledBlobStore
from vwlda.core.parallel import Executor
from vwlda.images.raster import ImageMetadata, Window
from vwlda.images.tiff_metadata import GDAL_METADATA_TAG, GDAL_NODATA_TAG

TIFF_TILE_SIZE = 256  # pixels per side
_DEFLATE_LEVEL = 3
_MICROMETERS_PER_CENTIMETER = 10_000
# More tile data requires BigTIFF. This is the range of 32-bit offsets, minus a margin for the tags.
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**28


class TiledTiffWriter:
    """Assembles a single-band image from windows, and writes it as a TIFF with overviews.

    Tiles are stored compressed until `write_file`. Pixels that are never set have the value `nodata`, or 0 if that is
    None. Threads may set non-overlapping windows concurrently. Call `close` to release the storage.
    """

    def __init__(self, width: int, height: int, dtype: Any, nodata: int | None) -> None:
        self._nodata = nodata
        self._blank_tile = np.full((TIFF_TILE_SIZE, TIFF_TILE_SIZE), nodata or 0, dtype)
        self._level_sizes = [(width, height)]
        while max(width, height) > TIFF_TILE_SIZE:
            width, height = (width + 1) // 2, (height + 1) // 2
            self._level_sizes.append((width, height))
        self._compressed_tiles = SpooledBlobStore()  # keyed by (level, row, column)
        self._lock = threading.Lock()

    def close(self) -> None:
        self._compressed_tiles.close()

    def set_window(self, left: int, top: int, values: np.ndarray) -> None:
        """Copy the 2-D array `values` into the image, with its first element at the pixel (`left`, `top`)."""
        for row, column in _list_intersecting_tiles(Window(left, top, *values.shape[::-1])):
            y, x = row * TIFF_TILE_SIZE - top, column * TIFF_TILE_SIZE - left  # the tile's origin in `values`
            overlap = values[max(y, 0) : y + TIFF_TILE_SIZE, max(x, 0) : x + TIFF_TILE_SIZE]
            if overlap.shape == self._blank_tile.shape:
                self._compressed_tiles[0, row, column] = _compress_tile(overlap)
                continue
            with self._lock:
                tile = self._load_tile(0, row, column).copy()
                tile[max(-y, 0) :, max(-x, 0) :][: overlap.shape[0], : overlap.shape[1]] = overlap
                self._compressed_tiles[0, row, column] = _compress_tile(tile)

    def write_file(
        self,
        path: Path,
        metadata: ImageMetadata | None,
        executor: Executor,
        palette: np.ndarray | None = None,
        names: Mapping[str, str] | None = None,
    ) -> None:
        """Build the overviews on `executor`, and write the TIFF to `path`.

        The georeference or pixel size is copied from `metadata`, which describes the source image. `palette` has one
        uint8 RGB row for every possible pixel value. `names` is stored as GDAL metadata items.
        """
        import tifffile

        for level, (_, height) in enumerate(self._level_sizes[1:], start=1):
            list(executor.map_tasks(partial(self._build_overview_row, level), range(-(-height // TIFF_TILE_SIZE))))
        options: dict[str, Any] = {"dtype": self._blank_tile.dtype, "tile": self._blank_tile.shape}
        options |= {"compression": "zlib", "photometric": "minisblack", "metadata": None, "software": "vwlda"}
        if palette is not None:
            options |= {"photometric": "palette", "colormap": palette.T * np.uint16(257)}
        nodata_tags = [] if self._nodata is None else [(GDAL_NODATA_TAG, "s", 0, str(self._nodata), True)]
        base_tags = [*nodata_tags, *_build_gdal_metadata_tags(names)]
        base_options = options | {"extratags": base_tags} | _build_resolution_options(metadata)
        overview_options = options | {"subfiletype": 1, "extratags": nodata_tags}
        n_bytes = sum(len(tile) for level in range(len(self._level_sizes)) for tile in self._iter_level_tiles(level))
        with tifffile.TiffWriter(path, bigtiff=n_bytes > _MAX_CLASSIC_TIFF_BYTES) as writer:
            for level, (width, height) in enumerate(self._level_sizes):
                level_options = overview_options if level else base_options
                writer.write(self._iter_level_tiles(level), shape=(height, width), **level_options)
        if metadata and metadata.georeference:
            from vwlda.images.georeference import write_georeference

            write_georeference(path, metadata.georeference)

    def _iter_level_tiles(self, level: int) -> Iterator[bytes]:
        """Yield the compressed tiles of a pyramid level in row-major order."""
        blank_tile = _compress_tile(self._blank_tile)
        for row, column in _list_intersecting_tiles(Window(0, 0, *self._level_sizes[level])):
            yield self._compressed_tiles[level, row, column] or blank_tile

    def _build_overview_row(self, level: int, row: int) -> None:
        """Build one row of tiles from the level below. It subsamples, because labels must not be averaged."""
        for column in range(-(-self._level_sizes[level][0] // TIFF_TILE_SIZE)):
            children = [[self._load_tile(level - 1, 2 * row + y, 2 * column + x) for x in (0, 1)] for y in (0, 1)]
            if any(tile is not self._blank_tile for pair in children for tile in pair):
                quadrants = [[tile[::2, ::2] for tile in pair] for pair in children]
                self._compressed_tiles[level, row, column] = _compress_tile(np.block(quadrants))

    def _load_tile(self, level: int, row: int, column: int) -> np.ndarray:
        from imagecodecs import deflate_decode

        if not (compressed := self._compressed_tiles[level, row, column]):
            return self._blank_tile
        data = deflate_decode(compressed, out=self._blank_tile.nbytes)
        return np.frombuffer(data, self._blank_tile.dtype).reshape(self._blank_tile.shape)


def _compress_tile(tile: np.ndarray) -> bytes:
    from imagecodecs import deflate_encode

    return bytes(deflate_encode(tile.tobytes(), level=_DEFLATE_LEVEL))


def _list_intersecting_tiles(window: Window) -> list[tuple[int, ...]]:
    """Return the (row, column) of each tile that intersects `window`, in row-major order."""
    rows, columns = (range(axis.start // TIFF_TILE_SIZE, -(-axis.stop // TIFF_TILE_SIZE)) for axis in window.slices)
    return list(product(rows, columns))


def _build_gdal_metadata_tags(names: Mapping[str, str] | None) -> list[tuple]:
    # GDAL unescapes each item twice.
    items = "".join(f'<Item name="{key}">{escape(escape(name))}</Item>' for key, name in (names or {}).items())
    return [(GDAL_METADATA_TAG, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>".encode(), True)] if items else []


def _build_resolution_options(metadata: ImageMetadata | None) -> dict[str, Any]:
    """Return the tifffile options that record the pixel size of a microscope image, if it fits a TIFF rational."""
    pixel_size = metadata.pixel_size if metadata else None
    if not pixel_size or pixel_size.unit != "micrometre":
        return {}
    resolution = _MICROMETERS_PER_CENTIMETER / pixel_size.width, _MICROMETERS_PER_CENTIMETER / pixel_size.height
    return {"resolution": resolution, "resolutionunit": "CENTIMETER"} if max(resolution) < 2**32 else {}
