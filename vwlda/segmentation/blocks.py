"""The unit in which label maps pass from rasterization to the file writers and the area measurements."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from vwlda.core.parallel import split_range
from vwlda.images.pixel_areas import compute_pixel_areas, get_area_unit
from vwlda.images.raster import ImageMetadata, Window
from vwlda.segmentation.label_map import NODATA_LABEL

# `cv2.calcHist` returns float32 counts, which are exact up to this many pixels.
_HISTOGRAM_CHUNK_PIXELS = 1 << 24


@dataclass(frozen=True)
class MapBlock:
    """A rectangle of a label map, or the whole map.

    A block stores one byte per pixel however many labels the model has: a *local label* is an index into `label_ids`.
    Only `from_label_array` can return two bytes per pixel, for a map with more distinct labels than fit in one.
    """

    window: Window  # in map pixels
    label_ids: np.ndarray  # the part or class index of each local label
    local_labels: np.ndarray  # uint8 (height, width): an index into `label_ids`, or NODATA_LABEL
    pixels: np.ndarray | None  # all bands of the image under `window`, if the image was read

    @classmethod
    def from_label_array(cls, labels: np.ndarray) -> Self:
        """Convert a whole map of int16 `labels`, with -1 for nodata."""
        n_bins = labels.max() + 2
        counts = sum((np.bincount(row + 1, minlength=n_bins) for row in labels), np.zeros(n_bins, int))[1:]
        label_ids = np.flatnonzero(counts)
        if len(label_ids) > NODATA_LABEL:  # The local label NODATA_LABEL gets an entry that no pixel uses.
            label_ids = np.insert(label_ids, NODATA_LABEL, label_ids[0])
        dtype = np.uint8 if len(label_ids) <= NODATA_LABEL else np.uint16
        local_ids = np.setdiff1d(np.arange(len(label_ids)), [NODATA_LABEL])
        lookup_table = np.full(n_bins, NODATA_LABEL, dtype)  # The label -1 reads the spare last entry.
        lookup_table[label_ids[local_ids]] = local_ids
        return cls(Window(0, 0, *labels.shape[::-1]), label_ids, lookup_table[labels], None)

    def to_grayscale(self) -> np.ndarray | None:
        """Return `pixels` as one band. A multiband image uses all bands, since its first three may show little."""
        if self.pixels is None or self.pixels.ndim == 2:
            return self.pixels
        if self.pixels.shape[2] == 3:
            return cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY)
        return self.pixels.mean(axis=2, dtype=np.float32).astype(np.uint8)

    def copy_to_canvas(self, canvas: np.ndarray) -> None:
        """Write the label ids into `canvas`, an int16 array of the whole map, with -1 for nodata."""
        canvas[self.window.slices] = map_local_labels(self.local_labels, self.label_ids, np.int16(-1))

    def measure_part_areas(self, n_parts: int, metadata: ImageMetadata | None) -> np.ndarray:
        """Return (2, n_parts): each part's pixel count, and its physical area if `metadata` gives a pixel size."""
        local_areas = np.zeros((2, 256))
        local_areas[0] = _count_local_labels(self.local_labels)
        if metadata and get_area_unit(metadata):
            pixel_areas = compute_pixel_areas(metadata, self.window)
            if isinstance(pixel_areas, float):
                local_areas[1] = pixel_areas * local_areas[0]
            else:
                local_areas[1] = np.bincount(self.local_labels.ravel(), pixel_areas.ravel(), 256)
        part_areas = np.zeros((2, n_parts))
        part_areas[:, self.label_ids] = local_areas[:, : min(len(self.label_ids), NODATA_LABEL)]
        return part_areas


def map_local_labels(local_labels: np.ndarray, values: np.ndarray, nodata_value: np.integer) -> np.ndarray:
    """Return `values[local_labels]` in the dtype of `nodata_value`, which replaces NODATA_LABEL."""
    lookup_table = np.full(max(256, len(values)), nodata_value)
    lookup_table[: len(values)] = values
    lookup_table[NODATA_LABEL] = nodata_value
    return cv2.LUT(local_labels, lookup_table) if local_labels.dtype == np.uint8 else lookup_table[local_labels]


def _count_local_labels(local_labels: np.ndarray) -> np.ndarray:
    """Return the float64 (256,) histogram of a uint8 array."""
    flat_labels = local_labels.ravel()
    chunks = (flat_labels[chunk] for chunk in split_range(len(flat_labels), _HISTOGRAM_CHUNK_PIXELS))
    return np.sum([cv2.calcHist([chunk], [0], None, [256], [0, 256]).ravel() for chunk in chunks], axis=0, dtype=float)
