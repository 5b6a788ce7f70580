"""The map files of one image: PNGs if the map is in memory as a whole, and tiled TIFFs if it arrives in blocks."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from vwlda.core.session import get_executor
from vwlda.images.raster import ImageMetadata, scale_size
from vwlda.images.tiled_map import TiledTiffWriter
from vwlda.segmentation.blocks import MapBlock, map_local_labels
from vwlda.segmentation.label_map import NODATA_LABEL
from vwlda.segmentation.legend import LabelSet
from vwlda.segmentation.rendering.overlay import NODATA_LABEL_UINT16, encode_label_png, render_overlay_jpeg
from vwlda.segmentation.rendering.palette import get_label_colors

_MAX_OVERLAY_JPEG_SIDE = 65_500  # pixels; the limit of libjpeg
# Bounds on the area and the longer side of the overlay of a large raster, in pixels.
_MAX_DOWNSAMPLED_OVERLAY_PIXELS, _MAX_DOWNSAMPLED_OVERLAY_SIDE = 2048**2, 8192


@dataclass(frozen=True)
class MapOutputSpec:
    """The files that a command writes for each image: one label map per label set, and one overlay."""

    label_sets: Mapping[str, LabelSet]  # by the name in the file suffix, as in ".parts.png"
    overlay_suffix: str

    @property
    def overlay_label_set(self) -> LabelSet:
        """The label set that the overlay shows, which is the last."""
        return list(self.label_sets.values())[-1]

    @property
    def suffixes(self) -> list[str]:
        """Every file suffix that may be written."""
        map_suffixes = (f".{name}.{extension}" for name in self.label_sets for extension in ("png", "tif"))
        return [self.overlay_suffix, *map_suffixes]

    def encode_map_files(self, block: MapBlock, metadata: ImageMetadata | None) -> dict[str, bytes]:
        """Return the contents of each file by suffix, for a `block` that covers the whole image.

        A georeferenced image also gets TIFFs, because a PNG cannot store the georeferencing.
        """
        files = {}
        for name, label_set in self.label_sets.items():
            label_ids = label_set.part_to_canonical_id[block.label_ids]
            files[f".{name}.png"] = encode_label_png(block.local_labels, label_ids, label_set)
            if metadata and metadata.georeference:
                with closing(_TiledLabelLayer(label_set, *block.window.size)) as layer:
                    layer.add_block(block)
                    files[f".{name}.tif"] = layer.encode_tiff(metadata)
        if max(block.local_labels.shape) <= _MAX_OVERLAY_JPEG_SIDE and (gray := block.to_grayscale()) is not None:
            label_set = self.overlay_label_set
            label_ids = label_set.part_to_canonical_id[block.label_ids]
            files[self.overlay_suffix] = render_overlay_jpeg(block.local_labels, label_ids, label_set, gray)
        return files


class _TiledLabelLayer:
    """The tiled TIFF of one label set, assembled from blocks. It is 8-bit if all labels and nodata fit in a byte."""

    def __init__(self, label_set: LabelSet, width: int, height: int) -> None:
        self._label_set = label_set
        self._nodata = np.uint8(NODATA_LABEL) if label_set.n_labels <= NODATA_LABEL else np.uint16(NODATA_LABEL_UINT16)
        self._writer = TiledTiffWriter(width, height, self._nodata.dtype, int(self._nodata))

    def close(self) -> None:
        self._writer.close()

    def add_block(self, block: MapBlock) -> None:
        label_ids = self._label_set.part_to_canonical_id[block.label_ids]
        labels = map_local_labels(block.local_labels, label_ids, self._nodata)
        self._writer.set_window(block.window.left, block.window.top, labels)

    def encode_tiff(self, metadata: ImageMetadata) -> bytes:
        with TemporaryDirectory() as directory:
            self.write_tiff(path := Path(directory, "map.tif"), metadata)
            return path.read_bytes()

    def write_tiff(self, path: Path, metadata: ImageMetadata | None) -> None:
        names = {f"{self._label_set.level}_{label_id}": name for label_id, name in self._label_set.names.items()}
        palette = get_label_colors(self._label_set, int(self._nodata) + 1)
        self._writer.write_file(path, metadata, get_executor().local_executor, palette, names)


class DownsampledOverlay:
    """The overlay of a large raster at a viewable size, assembled from blocks. Several threads may add blocks."""

    def __init__(self, spec: MapOutputSpec, size: tuple[int, int]) -> None:
        area_scale = (_MAX_DOWNSAMPLED_OVERLAY_PIXELS / (size[0] * size[1])) ** 0.5
        width, height = scale_size(size, min(1, area_scale, _MAX_DOWNSAMPLED_OVERLAY_SIDE / max(size)))
        self._spec = spec
        # The column and the row of the full-size map that each column and row of the overlay samples.
        self._source_columns = ((np.arange(width) + 0.5) * size[0] / width).astype(int)
        self._source_rows = ((np.arange(height) + 0.5) * size[1] / height).astype(int)
        self._labels = np.full((height, width), -1, np.int16)
        self._gray_image = np.full((height, width), 255, np.uint8)

    def add_block(self, block: MapBlock) -> None:
        """Sample the labels and the pixels of `block`. A block without pixels is ignored."""
        left, top, width, height = block.window
        columns = slice(*np.searchsorted(self._source_columns, [left, left + width]))
        rows = slice(*np.searchsorted(self._source_rows, [top, top + height]))
        labels = block.local_labels[self._source_rows[rows] - top].take(self._source_columns[columns] - left, axis=1)
        if labels.size and (gray := block.to_grayscale()) is not None:
            gray = cv2.resize(gray, labels.shape[::-1], interpolation=cv2.INTER_AREA)
            np.copyto(self._gray_image[rows, columns], gray, where=labels != NODATA_LABEL)
            label_ids = self._spec.overlay_label_set.part_to_canonical_id[block.label_ids]
            self._labels[rows, columns] = map_local_labels(labels, label_ids, np.int16(-1))

    def encode_files(self) -> dict[str, bytes]:
        """Return the JPEG by its suffix, or an empty dict if no block had pixels."""
        block = MapBlock.from_label_array(self._labels)
        if not len(block.label_ids):
            return {}
        jpeg = render_overlay_jpeg(block.local_labels, block.label_ids, self._spec.overlay_label_set, self._gray_image)
        return {self._spec.overlay_suffix: jpeg}


class TiledMapSet:
    """The label TIFFs and the overlay of one large raster. Several threads may add blocks. Close it after use."""

    def __init__(self, spec: MapOutputSpec, size: tuple[int, int]) -> None:
        self._layers = {name: _TiledLabelLayer(label_set, *size) for name, label_set in spec.label_sets.items()}
        self.overlay = DownsampledOverlay(spec, size)

    def close(self) -> None:
        for layer in self._layers.values():
            layer.close()

    def add_block(self, block: MapBlock) -> None:
        self.overlay.add_block(block)
        for layer in self._layers.values():
            layer.add_block(block)

    def write_tiffs(
        self, open_output: Callable[[str], AbstractContextManager[Path]], stem: str, metadata: ImageMetadata | None
    ) -> None:
        """Write each label set to the path that `open_output` yields for the file name `<stem>.<name>.tif`."""
        for name, layer in self._layers.items():
            with open_output(f"{stem}.{name}.tif") as path:
                layer.write_tiff(path, metadata)
