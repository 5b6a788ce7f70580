"""The report's pass over the data set, which renders and scores the requested rows.

A row is an ordinary image or one window of a large raster. `budget` builds the request, and `previews` converts the
results to JSON.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vwlda.analysis.inference import InferenceResult
from vwlda.core.batch import ImageTable, WordBatch
from vwlda.core.corpus import Corpus
from vwlda.images.raster import UnreadableImageError
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.loaders.source_images import SourceImageResolver
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.models.evaluation.perplexity import score_document_completion
from vwlda.options.common import DEFAULT_SEED
from vwlda.report.coarse_maps import compute_coarse_map
from vwlda.report.image_encoding import encode_preview_jpeg, resize_by_area
from vwlda.report.packing import MISSING_INDEX
from vwlda.segmentation.label_map import LabelMap

MAX_PREVIEW_SIDE = 768  # Pixels.
RENDER_COLUMNS = frozenset({"positions", "thumbnails"})


class RenderRequest(NamedTuple):
    """The assets to render, as arrays with one entry per row. An entry of 0 or False skips that asset."""

    max_preview_bytes: np.ndarray
    map_side: np.ndarray
    needs_coarse_map: np.ndarray
    thumbnail_side: np.ndarray
    needs_score: np.ndarray


@dataclass
class RenderedAssets:
    """The assets of one row or one large raster. Those that were not requested or are unavailable are None."""

    jpeg: str | None = None  # Base64.
    error: str | None = None  # Why the source image could not be read.
    part_map: np.ndarray | None = None  # int16 (height, width): the part of each cell, or MISSING_INDEX.
    is_coarse: bool = False
    thumbnail: np.ndarray | None = None  # RGB.
    completion_score: tuple[float, float, int] | None = None  # One image's values from `score_document_completion`.


def render_row_assets(
    model_file: ModelFile,
    dataset: WordDataset,
    results: InferenceResult,
    resolver: SourceImageResolver | None,
    request: RenderRequest,
) -> dict[int, RenderedAssets]:
    """Return the assets in `request`, keyed by row index in `results`. Previews need a `resolver`."""
    is_requested = np.any(request, axis=0)
    keys = _build_row_keys(results.rows, results.token_counts)
    # The order is reversed so that the first of several rows with equal keys wins.
    row_by_key = {keys[row]: row for row in np.flatnonzero(is_requested)[::-1].tolist()}

    def render_batch(batch: WordBatch) -> dict[int, RenderedAssets]:
        rows = [row_by_key[key] for key in _build_row_keys(batch.rows, batch.tokens.token_counts)]
        batch_request = RenderRequest(*(column[rows] for column in request))
        batch_assets = _render_batch_assets(batch, model_file, results.proportions[rows], resolver, batch_request)
        return dict(zip(rows, batch_assets, strict=True))

    batches = dataset.with_row_mask(is_requested).map_batches(
        render_batch, progress_label="Rendering the report", columns=RENDER_COLUMNS, is_local=True
    )
    return {row: assets for assets_by_row in batches for row, assets in assets_by_row.items()}


def _build_row_keys(image_table: ImageTable, token_counts: np.ndarray) -> list[tuple]:
    """Return a key that identifies each row. Image IDs need not be unique in an externally written word table."""
    integer_columns = (column.tolist() for column in (image_table.lefts, image_table.tops, token_counts))
    return list(zip(image_table.ids, image_table.pixel_hashes, *integer_columns, strict=True))


def _render_batch_assets(
    batch: WordBatch,
    model_file: ModelFile,
    proportions: np.ndarray,
    resolver: SourceImageResolver | None,
    request: RenderRequest,
) -> list[RenderedAssets]:
    """Return the assets of each row of `batch`, to which `proportions` and `request` are aligned."""
    tokens, segmentations = batch.tokens, {}
    batch_assets = [RenderedAssets() for _ in range(len(batch))]
    if tokens.positions is not None and len(map_rows := np.flatnonzero(request.map_side)):
        segmented = model_file.segmenter.segment_images(batch.select_rows(map_rows).corpus, proportions[map_rows])
        segmentations = dict(zip(map_rows.tolist(), segmented, strict=True))
    for row, assets in enumerate(batch_assets):
        # The guide image for upsampling the map is the source image if that is loaded, and otherwise the thumbnail.
        guide = valid_mask = None
        if tokens.thumbnails is not None:
            guide = tokens.thumbnails[row]
            valid_mask = guide[..., 0] > 0
            if side := int(request.thumbnail_side[row]):
                assets.thumbnail = resize_by_area(guide[..., np.arange(3) % guide.shape[2]], side, side)
        if resolver and request.max_preview_bytes[row]:
            try:
                image = resolver.load_verified_image(batch.rows, row)
                guide, valid_mask = image.all_bands, image.valid_mask
                assets.jpeg = encode_preview_jpeg(image.pixels, MAX_PREVIEW_SIDE, int(request.max_preview_bytes[row]))
            except UnreadableImageError as error:
                assets.error = str(error)
        size = int(batch.rows.widths[row]), int(batch.rows.heights[row])
        if segmentation := segmentations.get(row):
            label_map = LabelMap.from_segmentation(segmentation, size, guide, int(request.map_side[row]))
            assets.part_map = label_map.parts.astype(np.int16)[label_map.local_labels]
        elif request.needs_coarse_map[row] and tokens.positions is not None and tokens.token_counts[row]:
            span = slice(*tokens.offsets[row : row + 2])
            words, positions = tokens.words[span], tokens.positions[span]
            assets.part_map = compute_coarse_map(model_file.model, proportions[row], words, positions, size)
            assets.is_coarse = True
        if assets.part_map is not None and valid_mask is not None and not valid_mask.all():
            coverage = resize_by_area(valid_mask * np.uint8(255), *assets.part_map.shape[::-1])
            assets.part_map[coverage < 128] = MISSING_INDEX
    if len(scored_rows := np.flatnonzero(request.needs_score * (tokens.token_counts > 1))):
        scores = _compute_completion_scores(model_file, batch.select_rows(scored_rows))
        for row, score in zip(scored_rows.tolist(), scores, strict=True):
            batch_assets[row].completion_score = score
    return batch_assets


def _compute_completion_scores(model_file: ModelFile, batch: WordBatch) -> list[tuple[float, float, int]]:
    """Return each row's held-out log-probability, baseline log-probability and held-out token count."""
    positions = batch.corpus.positions if model_file.model.needs_positions else None
    corpus = Corpus(batch.tokens.n_words, batch.tokens.offsets, batch.tokens.words, positions=positions)
    columns = score_document_completion(model_file.model, corpus, DEFAULT_SEED, model_file.word_frequencies)
    return list(zip(*(column.tolist() for column in columns), strict=True))
