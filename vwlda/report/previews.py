"""Conversion of the assets of rows to the report's previews and sprite sheets.

A preview is the JSON entry of one item (see `selection`): its JPEG and its run-length encoded part map. Large rasters
span many rows, so they are rendered here and not in `row_assets`.
"""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np

from vwlda.core.corpus import THUMBNAIL_SIDE
from vwlda.core.parallel import split_range
from vwlda.core.session import get_executor
from vwlda.images.decode import ImageReader
from vwlda.images.raster import UnreadableImageError, scale_size
from vwlda.io.loaders.source_images import SourceImageResolver
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.report.budget import RASTER_MAP_SIDE, RASTER_PREVIEW_SIDE, AssetBudget
from vwlda.report.image_encoding import THUMBNAILS_PER_SHEET, encode_preview_jpeg, make_mosaic, make_sprite_sheet
from vwlda.report.packing import MISSING_INDEX, encode_run_lengths
from vwlda.report.row_assets import MAX_PREVIEW_SIDE, RENDER_COLUMNS, RenderedAssets
from vwlda.segmentation.label_map import MAX_LABEL_GRID_SIZE
from vwlda.segmentation.segmenter import Segmenter
from vwlda.segmentation.superpixels import SUPERPIXEL_GRID_SIZE
from vwlda.segmentation.tiled.large_raster import LargeRaster


@dataclass(frozen=True)
class PreviewRenderer:
    """Builds the previews and sprite sheets that `budget` selects from the result of `render_row_assets`."""

    budget: AssetBudget
    dataset: WordDataset
    row_assets: dict[int, RenderedAssets]
    resolver: SourceImageResolver | None
    max_preview_bytes: int  # For an item of weight 1.

    def render_previews(self, page_indices: np.ndarray) -> list[dict[str, Any]]:
        """Return a preview for each of `budget.items`, in order of priority.

        The preview of a window has its `bounds` in the image as [left, top, width, height], in pixels.
        """
        budget, image_table = self.budget, self.budget.image_table
        bound_columns = image_table.lefts, image_table.tops, image_table.widths, image_table.heights
        previews = []
        for item, image in zip(budget.items.tolist(), page_indices[budget.image_indices].tolist(), strict=True):
            row = int(budget.get_row_indices(item)[0])
            if budget.is_large_raster(item):
                assets = self._render_large_raster(item)
            else:
                assets = self.row_assets.get(row, RenderedAssets())
            bounds = [int(column[row]) for column in bound_columns] if item >= budget.n_images else None
            preview = {"image": image, "bounds": bounds, "jpeg": assets.jpeg, "error": assets.error, "map": None}
            if assets.part_map is not None:
                preview["map"] = encode_run_lengths(assets.part_map) | {"isCoarse": assets.is_coarse}
            previews.append(preview)
        return previews

    def render_sprite_sheets(self, image_indices: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Return base64 sprite sheets, and those of `image_indices` that have a thumbnail in them, in order."""
        candidates = {image: self._assemble_thumbnail(image, 4 * THUMBNAIL_SIDE) for image in image_indices.tolist()}
        thumbnail_by_image = {image: thumbnail for image, thumbnail in candidates.items() if thumbnail is not None}
        thumbnails = list(thumbnail_by_image.values())
        chunks = [thumbnails[block] for block in split_range(len(thumbnails), THUMBNAILS_PER_SHEET)]
        sheets = get_executor().local_executor.map_tasks(make_sprite_sheet, chunks)
        return list(sheets), np.array(list(thumbnail_by_image), np.intp)

    def _assemble_thumbnail(self, image: int, mosaic_side: int) -> np.ndarray | None:
        """Return the thumbnail of `image`, as a mosaic for a large raster, or None if any of its rows has none."""
        rows = self.budget.get_row_indices(image)
        candidates = [self.row_assets[row].thumbnail for row in rows.tolist() if row in self.row_assets]
        thumbnails = [thumbnail for thumbnail in candidates if thumbnail is not None]
        if len(thumbnails) < len(rows):
            return None
        if self.budget.is_large_raster(image):
            return make_mosaic(self.budget.image_table.select_rows(rows), thumbnails, mosaic_side)
        return thumbnails[0]

    def _render_large_raster(self, image: int) -> RenderedAssets:
        """Return the JPEG and the part map of the whole raster `image`, where the budget includes them."""
        budget, assets, reader = self.budget, RenderedAssets(), None
        rows, windows_per_side = budget.get_row_indices(image), budget.count_windows_per_side(image)
        window_table = budget.image_table.select_rows(rows)
        if self.resolver and image in budget.preview_items:
            side = min(RASTER_PREVIEW_SIDE, MAX_PREVIEW_SIDE * windows_per_side)
            # If the thumbnails together reach the preview's resolution, the file need not be decoded again.
            pixels = self._assemble_thumbnail(image, side) if THUMBNAIL_SIDE * windows_per_side >= side else None
            try:
                self.resolver.load_verified_image(window_table, len(rows) // 2)  # Raises if the file has changed.
                reader = self.resolver.open_image(window_table.ids[0])
                pixels = reader.read_overview(side).pixels if pixels is None else pixels
                max_bytes = int(self.max_preview_bytes * budget.item_weights[image])
                assets.jpeg = encode_preview_jpeg(pixels, side, max_bytes)
            except UnreadableImageError as error:
                assets.error, reader = str(error), None
        if "positions" in self.dataset.columns and budget.data.has_words[image] and image in budget.raster_map_items:
            size = int(window_table.image_widths[0]), int(window_table.image_heights[0])
            map_size = scale_size(size, min(RASTER_MAP_SIDE, MAX_LABEL_GRID_SIZE * windows_per_side) / max(size))
            window_dataset = self.dataset.with_row_mask(np.isin(np.arange(len(budget.image_table)), rows))
            compute_map = partial(_compute_raster_map, window_dataset, budget.data.model_file.segmenter, map_size)
            try:
                assets.part_map = compute_map(reader)
            except UnreadableImageError as error:  # The thumbnails guide the map instead.
                assets.error, assets.part_map = str(error), compute_map(None)
        return assets


def _compute_raster_map(
    dataset: WordDataset, segmenter: Segmenter, map_size: tuple[int, int], reader: ImageReader | None
) -> np.ndarray:
    """Return the int16 part map of the large raster whose windows `dataset` selects, at `map_size` (width, height).

    Pixels without a part are `MISSING_INDEX`.
    """
    with closing(LargeRaster(segmenter, dataset.window_side)) as raster:
        batches = dataset.map_batches(
            lambda batch: batch, progress_label="Reading words", columns=RENDER_COLUMNS, is_local=True
        )
        for batch in batches:
            raster.add_batch(batch)
        # The scale must leave at least one pixel per superpixel.
        scale = min(1, max(max(map_size) / max(raster.image_size), SUPERPIXEL_GRID_SIZE / raster.window_side))
        if raster.window_side * scale <= THUMBNAIL_SIDE:
            reader = None  # The file shows no more detail than the thumbnails at this scale.
        part_map = np.full(scale_size(raster.image_size, scale)[::-1], MISSING_INDEX, np.int16)
        for block in raster.rasterize_blocks(lambda block: block, reader, scale):
            block.copy_to_canvas(part_map)
    return cv2.resize(part_map, map_size, interpolation=cv2.INTER_NEAREST_EXACT)
