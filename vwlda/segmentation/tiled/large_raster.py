"""Part segmentation of a raster that was read in windows, from its tokens to the blocks of its map."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from vwlda import limits
from vwlda.core.batch import ImageTable, WordBatch
from vwlda.core.parallel import split_range
from vwlda.core.session import get_executor
from vwlda.images.decode import ImageReader
from vwlda.images.raster import Window, scale_size
from vwlda.segmentation.blocks import MapBlock
from vwlda.segmentation.cell_model import MAX_WORD_SIGMA, WORD_KERNEL_RADIUS, CellLikelihood
from vwlda.segmentation.label_map import LABEL_MAP_BLUR_SIGMA, choose_label_grid_size
from vwlda.segmentation.segmenter import Segmenter
from vwlda.segmentation.superpixels import SUPERPIXEL_GRID_SIZE
from vwlda.segmentation.tiled import voting
from vwlda.segmentation.tiled.rasterizer import BlockResult, SpatialIndex, TiledRasterizer, track_image_progress

_TILES_PER_TASK = 8


class LargeRaster:
    """The windows of one raster, spooled out of memory.

    Add the windows in order with `add_batch`, call `rasterize_blocks` once, and then close it. `window_side` is in
    pixels, or 0 if it is unknown, as for a word table without a codebook.
    """

    def __init__(self, segmenter: Segmenter, window_side: int) -> None:
        self._segmenter = segmenter
        self._window_side = window_side
        self._n_bands = 1
        self._table_chunks: list[ImageTable] = []
        self._token_index, self._prediction_index = SpatialIndex(), SpatialIndex()
        self.has_words = False

    def close(self) -> None:
        self._token_index.close()
        self._prediction_index.close()

    @property
    def rows(self) -> ImageTable:
        """One row for each window that has been added."""
        return ImageTable.from_chunks(self._table_chunks)

    @property
    def image_size(self) -> tuple[int, int]:
        """The (width, height) of the raster in pixels."""
        return int(self._table_chunks[0].image_widths[0]), int(self._table_chunks[0].image_heights[0])

    @property
    def window_side(self) -> int:
        """The side of a window in pixels. If it was unknown, it is inferred from the largest window."""
        if not self._window_side:
            image_table = self.rows
            self._window_side = int(max(image_table.widths.max(), image_table.heights.max(), limits.MIN_WORKING_SIDE))
        return self._window_side

    def is_continued_by(self, image_table: ImageTable) -> bool:
        """Return whether all rows of `image_table` are further windows of this raster."""
        return ImageTable.from_chunks([self._table_chunks[-1], image_table]).image_indices[-1] == 0

    def add_batch(self, batch: WordBatch) -> None:
        self._table_chunks.append(batch.rows)
        self.has_words |= bool(len(batch.tokens.words))
        for row in range(len(batch)):
            tokens = voting.WindowTokens.from_corpus_row(batch.corpus, batch.rows, row)
            self._n_bands = max(self._n_bands, 1 if tokens.thumbnail is None else tokens.thumbnail.shape[2])
            self._token_index.insert_value(tokens.window, tokens)

    def rasterize_blocks(
        self, process_block: Callable[[MapBlock], BlockResult], reader: ImageReader | None, scale: float = 1
    ) -> Iterator[BlockResult]:
        """Segment the raster, and run `TiledRasterizer.rasterize_blocks` on a map of `scale` times its size.

        Without a `reader`, the thumbnails of the windows guide the boundaries.
        """
        self._index_tile_predictions()
        side = self.window_side * scale
        return TiledRasterizer(
            prediction_index=self._prediction_index,
            superpixel_size=self.window_side / SUPERPIXEL_GRID_SIZE,
            image_size=self.image_size,
            map_size=scale_size(self.image_size, scale),
            cell_size=max(1, round(side / choose_label_grid_size(math.ceil(side), self._n_bands))),
            blur_sigma=LABEL_MAP_BLUR_SIGMA,
            n_bands=self._n_bands,
            guide_source=reader or self._token_index,
            build_likelihood=self._build_likelihood,
        ).rasterize_blocks(process_block)

    def _build_likelihood(self, parts: np.ndarray, window: Window) -> CellLikelihood | None:
        """Return the evidence for `parts` in `window`, with positions measured from the corner of the raster."""
        superpixel_size = self.window_side / SUPERPIXEL_GRID_SIZE
        margin = math.ceil((WORD_KERNEL_RADIUS * MAX_WORD_SIGMA + 1) * superpixel_size)
        words, positions = [np.empty(0, np.int32)], [np.empty((0, 2))]
        for tokens in self._token_index.query_window(window, margin):
            words.append(tokens.words)
            positions.append((tokens.positions * np.array(tokens.window.size) + tokens.window[:2]) / superpixel_size)
        return self._segmenter.build_cell_likelihood(parts, np.concatenate(words), np.concatenate(positions))

    def _index_tile_predictions(self) -> None:
        tiles = voting.plan_overlapping_tiles(*self.image_size, self.window_side)
        batches = [tiles[chunk] for chunk in split_range(len(tiles), _TILES_PER_TASK)]
        with track_image_progress("Segmenting tiles", len(batches)) as advance:
            for results in get_executor().local_executor.map_tasks(self._segment_tiles, batches):
                for tile, predictions in results:
                    self._prediction_index.insert_value(tile, predictions)
                advance(1)

    def _segment_tiles(self, tiles: list[Window]) -> list[tuple[Window, voting.SuperpixelPredictions]]:
        """Return each of `tiles` that has tokens, with its predictions."""
        results = []
        for tile in tiles:
            corpus = voting.build_tile_corpus(tile, self._token_index.query_window(tile), self._segmenter.model.n_words)
            if len(corpus.words) and (segmentation := self._segmenter.segment_images(corpus)[0]):
                results.append((tile, voting.build_tile_predictions(segmentation, tile, *self.image_size)))
        return results
