"""Part maps, object maps and areas for `infer`, rendered from a stream of batches.

An image that was read whole is rendered in memory. The windows of a large raster are accumulated across batches, and
the raster is then rendered block by block into tiled TIFF files.
"""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import numpy as np

from vwlda.core.batch import WordBatch
from vwlda.images.pixel_areas import get_area_unit
from vwlda.images.raster import Window
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.pipeline.map_output import MapOutput, MapTask, RenderedMap, open_map_output, require_valid_map_size
from vwlda.segmentation.blocks import MapBlock
from vwlda.segmentation.label_map import ImageSegmentation, LabelMap
from vwlda.segmentation.legend import Legend
from vwlda.segmentation.rendering.map_files import MapOutputSpec, TiledMapSet
from vwlda.segmentation.segmenter import Segmenter
from vwlda.segmentation.tiled.large_raster import LargeRaster

logger = logging.getLogger(__name__)

_OVERLAY_SUFFIX = ".overlay.jpg"


@contextmanager
def open_part_map_writer(
    dataset: WordDataset, segmenter: Segmenter, legend: Legend, directory: Path | None, image_root: Path | None
) -> Iterator["PartMapWriter"]:
    """Yield a writer for the batches of `dataset`. If `directory` is None, it only measures areas."""
    dataset.require_positions("--maps" if directory else "--areas")
    if directory and not (image_root or dataset.image_root):
        logger.warning("%s names no images, so there are no overlays; give --images.", dataset.path)
    output_spec = MapOutputSpec({"parts": legend.parts, "objects": legend.objects}, _OVERLAY_SUFFIX)
    with (
        open_map_output(directory, dataset, output_spec.suffixes, image_root=image_root) as output,
        closing(PartMapWriter(segmenter, legend, output_spec, output)) as writer,
    ):
        yield writer
        writer.flush_pending_raster()


@dataclass
class PartMapWriter:
    """Renders and measures the images of `output.dataset`, given its batches in order."""

    segmenter: Segmenter
    legend: Legend
    output_spec: MapOutputSpec
    output: MapOutput
    _n_empty: int = 0
    _results: list[RenderedMap] = field(default_factory=list)  # One per image.
    _pending_raster: LargeRaster | None = None  # The large raster whose windows are being accumulated.

    def add_batch(self, batch: WordBatch, segmentations: list[ImageSegmentation | None]) -> None:
        """Process the next `batch`. `segmentations` has an entry per row, unless all rows are windows."""
        raster_indices = np.where(batch.rows.is_window, batch.rows.image_indices, -1)
        for raster_index, row_indices in groupby(range(len(batch)), raster_indices.__getitem__):
            if raster_index >= 0:
                self._add_windows(batch.select_rows(np.array(list(row_indices))))
            else:
                self.flush_pending_raster()
                self._write_maps([self._create_image_task(batch, row, segmentations[row]) for row in row_indices])

    def flush_pending_raster(self) -> None:
        """Render the large raster whose windows have been accumulated, if there is one."""
        if raster := self._pending_raster:
            self._pending_raster = None
            with closing(raster):
                render = partial(self._render_large_raster, raster) if raster.has_words else None
                self._write_maps([MapTask(raster.rows.ids[0], render, is_parallel=False)])

    def close(self) -> None:
        if self._pending_raster:
            self._pending_raster.close()

    def compute_area_columns(self) -> dict[str, np.ndarray]:
        """Return the columns of the areas table, with one row per image and NaN for missing values.

        The columns are the fraction of valid pixels in each object and part, followed by the total, object and part
        areas in each physical unit that occurs in the image metadata.
        """
        pixel_counts, areas = np.stack([cast(np.ndarray, result.part_areas) for result in self._results], axis=1)
        totals = pixel_counts.sum(axis=1, keepdims=True)
        columns = self._build_label_columns(pixel_counts / np.where(totals > 0, totals, np.nan))
        for unit in sorted({result.area_unit for result in self._results if result.area_unit}):
            unit_areas = np.where([[result.area_unit == unit] for result in self._results], areas, np.nan)
            columns[f"area_{unit}"] = unit_areas.sum(axis=1)
            columns |= {f"area_{unit}_{name}": values for name, values in self._build_label_columns(unit_areas).items()}
        return columns

    def get_summary(self) -> dict[str, Any]:
        n_maps, n_overlays = self.output.n_maps, self.output.file_counts[_OVERLAY_SUFFIX]
        return {"n_maps": n_maps, "n_overlays": n_overlays, "n_empty": self._n_empty, "not_drawn": self.output.errors}

    def _build_label_columns(self, part_values: np.ndarray) -> dict[str, np.ndarray]:
        object_columns = self.legend.build_proportion_columns(self.legend.objects, part_values)
        return object_columns | self.legend.build_proportion_columns(self.legend.parts, part_values)

    def _add_windows(self, batch: WordBatch) -> None:
        if self._pending_raster and not self._pending_raster.is_continued_by(batch.rows):
            self.flush_pending_raster()
        self._pending_raster = self._pending_raster or LargeRaster(self.segmenter, self.output.dataset.window_side)
        self._pending_raster.add_batch(batch)

    def _create_image_task(self, batch: WordBatch, row: int, segmentation: ImageSegmentation | None) -> MapTask:
        render = None if segmentation is None else lambda _stem: self._render_whole_image(batch, row, segmentation)
        return MapTask(batch.rows.ids[row], render, is_parallel=True)

    def _write_maps(self, tasks: list[MapTask]) -> None:
        empty_result = RenderedMap({}, np.zeros((2, self.legend.parts.n_labels)))
        self._results += [result or empty_result for result in self.output.write_maps(tasks)]
        self._n_empty += sum(task.render is None for task in tasks)

    def _render_whole_image(self, batch: WordBatch, row: int, segmentation: ImageSegmentation) -> RenderedMap:
        """Upsample `segmentation` to full size, guided by the source image or else by its thumbnail."""
        require_valid_map_size(batch.rows.select_rows(np.array([row])))
        metadata = pixels = valid_mask = None
        if image_resolver := self.output.image_resolver:
            image = image_resolver.load_verified_image(batch.rows, row, is_full_size=True)
            pixels, valid_mask = image.all_bands, image.valid_mask
            metadata = image_resolver.open_image(batch.rows.ids[row]).metadata
        elif batch.tokens.thumbnails is not None:
            pixels = batch.tokens.thumbnails[row]
            valid_mask = pixels[..., 0] > 0
        width, height = int(batch.rows.widths[row]), int(batch.rows.heights[row])
        label_map = LabelMap.from_segmentation(segmentation, (width, height), pixels)
        local_labels = label_map.upsample_labels(width, height, pixels, valid_mask)
        block = MapBlock(Window(0, 0, width, height), label_map.parts, local_labels, pixels if image_resolver else None)
        files = self.output_spec.encode_map_files(block, metadata) if self.output.directory else {}
        part_areas = block.measure_part_areas(self.legend.parts.n_labels, metadata)
        return RenderedMap(files, part_areas, get_area_unit(metadata))

    def _render_large_raster(self, raster: LargeRaster, stem: str) -> RenderedMap:
        """Write the tiled TIFF files of `raster`, and return its overlay and its areas."""
        require_valid_map_size(raster.rows)
        directory = self.output.directory
        image = self.output.open_verified_image(raster.rows) if self.output.image_resolver else None
        metadata = image.metadata if image else None
        n_parts = self.legend.parts.n_labels
        with closing(TiledMapSet(self.output_spec, raster.image_size)) as tiled_maps:

            def process_block(block: MapBlock) -> np.ndarray:
                if directory:
                    tiled_maps.add_block(block)
                return block.measure_part_areas(n_parts, metadata)

            part_areas = sum(raster.rasterize_blocks(process_block, image), np.zeros((2, n_parts)))
            if directory:
                tiled_maps.write_tiffs(directory.write_atomically, stem, metadata)
            files = tiled_maps.overlay.encode_files() if directory else {}
        return RenderedMap(files, part_areas, get_area_unit(metadata))
