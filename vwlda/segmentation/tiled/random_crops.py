"""Random crops of large rasters, from which region prototypes are fitted.

Superpixel features are pooled only within a window. On homogeneous terrain, parts fitted to the windows themselves
would each represent one window, and the map would be a checkerboard. Crops at random offsets avoid this.
"""

from dataclasses import replace

import numpy as np

from vwlda.core.batch import ImageTable
from vwlda.core.corpus import Corpus
from vwlda.images.raster import Window
from vwlda.segmentation.tiled.voting import WindowTokens, build_tile_corpus


def sample_random_crops(corpus: Corpus, image_table: ImageTable, seeds: np.ndarray) -> Corpus:
    """Shift each window of `corpus` by a random offset of up to half its size, drawn from its entry in `seeds`.

    Whole images are left as they are, and so is a window whose crop the windows in `corpus` would not cover.
    """
    if not image_table.is_window.any():
        return corpus
    corners = np.column_stack([image_table.lefts, image_table.tops])
    sizes = np.column_stack([image_table.widths, image_table.heights])
    max_corners = np.maximum(np.column_stack([image_table.image_widths, image_table.image_heights]) - sizes, 0)

    def sample_crop(row: int) -> Corpus:
        offset = (np.random.default_rng(seeds[row]).random(2) - 0.5) * sizes[row]
        corner, size = np.clip(corners[row] + offset.astype(int), 0, max_corners[row]), sizes[row]
        overlap_areas = (np.minimum(corners + sizes, corner + size) - np.maximum(corners, corner)).clip(0).prod(axis=1)
        overlapping_rows = np.flatnonzero(overlap_areas * (image_table.ids == image_table.ids[row]))
        original = corpus.select_images(np.array([row]))
        if not image_table.is_window[row] or overlap_areas[overlapping_rows].sum() != size.prod():
            return replace(original, parts=None, objects=None, quantization_errors=None)
        windows = [WindowTokens.from_corpus_row(corpus, image_table, index) for index in overlapping_rows.tolist()]
        crop = build_tile_corpus(Window(*corner.tolist(), *size.tolist()), windows, corpus.n_words)
        return replace(crop, labels=original.labels)

    return Corpus.from_chunks(map(sample_crop, range(len(image_table))))
