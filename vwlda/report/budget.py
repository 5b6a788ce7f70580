"""Allocation of the report's bytes and rendering time to the items that `selection` ranks.

| Asset | Content | Rendered for |
| --- | --- | --- |
| preview JPEG | The item's pixels as the descriptors saw them | The few hundred items of highest priority |
| map | The part of each grid cell, as in `infer` | The exemplars of the parts and objects |
| coarse map | An approximation from the tokens alone | Other previews, misclassified images, and further items |
| thumbnail | The word table's 64 x 64 copy of the image | As many images as fit |

Limits on numbers of items apply to their total weight (see `AssetBudget.item_weights`).
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vwlda.core.batch import ImageTable
from vwlda.core.corpus import THUMBNAIL_SIDE
from vwlda.options.common import DEFAULT_SEED
from vwlda.report.data import ReportData
from vwlda.report.row_assets import RenderRequest
from vwlda.report.selection import MAX_PRIORITY_RASTERS, concatenate_unique, rank_by_priority, rank_exemplars
from vwlda.segmentation.label_map import MAX_LABEL_GRID_SIZE

MAX_ITEMS_FULLY_PREVIEWED = 640  # Up to this many items, all get a JPEG. With more, only MAX_PREVIEWS do.
MAX_PREVIEWS = 280
MAX_PRIORITY_ITEMS = 900
MAX_MISCLASSIFIED_ITEMS = 2500
MAX_PERPLEXITY_ROWS = 256
MAX_REPORT_MAPS = 256  # A map takes about 8 ms.
_MAX_DECODED_PIXELS = 2e9  # Decoding time is proportional to the pixel count, so large images get fewer JPEGs.
_MIN_PREVIEWS = 60
_MIN_PREVIEW_BYTES = 4000
_MAX_FULL_RESOLUTION_MAPS = 64  # With more maps, their side is _REDUCED_MAP_SIDE cells, which is less than in `infer`.
_REDUCED_MAP_SIDE = 72
# The longer sides of a large raster's JPEG and map, in pixels, and the weight that the prioritized rasters share.
RASTER_PREVIEW_SIDE = 2048
RASTER_MAP_SIDE = 512
_TOTAL_RASTER_WEIGHT = 128
# The maximum fractions of the asset bytes.
MAP_BUDGET_FRACTION = 0.3
_THUMBNAIL_BUDGET_FRACTION = 0.36
_ESTIMATED_MAP_BYTES = 2500
_ESTIMATED_COARSE_MAP_BYTES = 700
_ESTIMATED_RASTER_MAP_BYTES = 100_000
_ESTIMATED_THUMBNAIL_BYTES = 1000


@dataclass(frozen=True)
class AssetBudget:
    """Decides which items get which assets. Arrays of items are in order of descending priority."""

    data: ReportData

    @cached_property
    def image_table(self) -> ImageTable:
        """The data set's rows: one per window of a large raster, and one per other image."""
        return self.data.window_results.rows

    @cached_property
    def _row_offsets(self) -> np.ndarray:
        return np.append(self.image_table.image_start_rows, len(self.image_table))

    @property
    def n_images(self) -> int:
        return len(self._row_offsets) - 1

    def get_row_indices(self, item: int) -> np.ndarray:
        """Return the rows of `image_table` that `item` covers."""
        if item < self.n_images:
            return np.arange(*self._row_offsets[item : item + 2])
        return np.array([item - self.n_images])

    def is_large_raster(self, item: int) -> bool:
        """Return whether `item` is the whole of an image that was read in windows."""
        return item < self.n_images and bool(self.image_table.image_widths[self._row_offsets[item]])

    def count_windows_per_side(self, item: int) -> int:
        """Return the number of window columns or of window rows in `item`, whichever is larger."""
        rows = self.get_row_indices(item)
        return max(len(set(self.image_table.lefts[rows])), len(set(self.image_table.tops[rows])))

    @cached_property
    def _exemplars(self) -> np.ndarray:
        return rank_exemplars(self.data)

    @cached_property
    def _ranked_items(self) -> np.ndarray:
        return rank_by_priority(self.data, self._exemplars)

    @cached_property
    def item_weights(self) -> np.ndarray:
        """The cost of each item in ordinary images: 1, or the capped window count of a large raster."""
        n_rasters = np.count_nonzero(self.image_table.image_widths[self._row_offsets[:-1]])
        max_weight = _TOTAL_RASTER_WEIGHT // np.clip(n_rasters, 4, MAX_PRIORITY_RASTERS)
        return np.concatenate([np.minimum(np.diff(self._row_offsets), max_weight), np.ones(len(self.image_table), int)])

    def _truncate_by_weight(self, items: np.ndarray, max_weight: float) -> np.ndarray:
        return items[: np.searchsorted(np.cumsum(self.item_weights[items]), max_weight, "right")]

    @cached_property
    def preview_items(self) -> np.ndarray:
        """The items that get a JPEG."""
        total_weight = self.item_weights[self._ranked_items].sum()
        size_limit = MAX_ITEMS_FULLY_PREVIEWED if total_weight <= MAX_ITEMS_FULLY_PREVIEWED else MAX_PREVIEWS
        mean_pixel_count = max(float(np.mean(self.image_table.widths.astype(float) * self.image_table.heights)), 1)
        decoding_limit = max(_MAX_DECODED_PIXELS / mean_pixel_count, _MIN_PREVIEWS)
        return self._truncate_by_weight(self._ranked_items, min(size_limit, decoding_limit))

    @cached_property
    def _map_items(self) -> np.ndarray:
        """The items that get a map from superpixel segmentation.

        Data sets of a few thousand rows get the fewest, because there the maps take as long as all other work.
        """
        n_rows = len(self.image_table)
        max_maps = max(MAX_REPORT_MAPS - n_rows / 16, MAX_REPORT_MAPS / 2, min(n_rows / 150, MAX_REPORT_MAPS))
        return self._truncate_by_weight(concatenate_unique(self._exemplars, self._ranked_items), max_maps)

    @cached_property
    def items(self) -> np.ndarray:
        """The items that get a JPEG, a map or a coarse map."""
        misclassified = concatenate_unique(self.data.misclassified_indices, self.data.label_mismatches)
        misclassified = self._truncate_by_weight(misclassified, MAX_MISCLASSIFIED_ITEMS)
        priority_items = self._truncate_by_weight(self._ranked_items, MAX_PRIORITY_ITEMS)
        return concatenate_unique(self.preview_items, self._map_items, misclassified, priority_items)

    @cached_property
    def raster_map_items(self) -> list[int]:
        """The large rasters that get a map of their whole extent."""
        return [item for item in self.items.tolist() if self.is_large_raster(item)][: 2 * MAX_PRIORITY_RASTERS]

    @cached_property
    def image_indices(self) -> np.ndarray:
        """The image index of each of `items`."""
        return np.concatenate([np.arange(self.n_images), self.image_table.image_indices])[self.items]

    def select_thumbnail_images(self, listed_images: np.ndarray, asset_bytes: int) -> np.ndarray:
        """Return the images that get a thumbnail, if all assets together may take `asset_bytes`."""
        images = concatenate_unique(self.image_indices, self._ranked_items[np.isin(self._ranked_items, listed_images)])
        return self._truncate_by_weight(images, _THUMBNAIL_BUDGET_FRACTION * asset_bytes / _ESTIMATED_THUMBNAIL_BYTES)

    def build_render_request(self, thumbnail_images: np.ndarray, asset_bytes: int) -> tuple[RenderRequest, int]:
        """Return the request for `render_row_assets`, and the byte limit for the JPEG of an item of weight 1.

        The JPEGs share what the estimated maps and thumbnails leave of `asset_bytes`.
        """
        map_bytes = _ESTIMATED_MAP_BYTES * len(self._map_items) + _ESTIMATED_COARSE_MAP_BYTES * len(self.items)
        map_bytes += _ESTIMATED_RASTER_MAP_BYTES * len(self.raster_map_items)
        thumbnail_bytes = _ESTIMATED_THUMBNAIL_BYTES * len(thumbnail_images)
        jpeg_bytes = asset_bytes - min(map_bytes, MAP_BUDGET_FRACTION * asset_bytes) - thumbnail_bytes
        preview_weight = max(self.item_weights[self.preview_items].sum(), 1)
        max_preview_bytes = max(int(jpeg_bytes / preview_weight), _MIN_PREVIEW_BYTES)
        map_side = MAX_LABEL_GRID_SIZE if len(self._map_items) <= _MAX_FULL_RESOLUTION_MAPS else _REDUCED_MAP_SIDE

        thumbnail_sides = np.zeros(len(self.image_table), np.intp)
        for image in thumbnail_images.tolist():
            windows_per_side = self.count_windows_per_side(image) if self.is_large_raster(image) else 1
            side = min(math.ceil(RASTER_PREVIEW_SIDE / windows_per_side), THUMBNAIL_SIDE)
            thumbnail_sides[self.get_row_indices(image)] = side
        request = RenderRequest(
            max_preview_bytes=max_preview_bytes * self._build_row_mask(self.preview_items),
            map_side=map_side * self._build_row_mask(self._map_items),
            needs_coarse_map=self._build_row_mask(self.items),
            thumbnail_side=thumbnail_sides,
            needs_score=np.random.default_rng(DEFAULT_SEED).permutation(len(self.image_table)) < MAX_PERPLEXITY_ROWS,
        )
        return request, max_preview_bytes

    def _build_row_mask(self, items: np.ndarray) -> np.ndarray:
        """Return the mask of the rows of `items`, except for large rasters, which `PreviewRenderer` renders."""
        rows = [self.get_row_indices(item)[0] for item in items.tolist() if not self.is_large_raster(item)]
        return np.isin(np.arange(len(self.image_table)), rows)
