"""Encoding of overlapping windows of a large raster, for sliding-window classification.

A patch's word and PCA coordinates do not depend on the window that contains it; only its relative position does. So
each tile's descriptors are extracted and quantized once, and a window costs only the sums of its Fisher vector.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vwlda.core.corpus import Corpus, compute_offsets
from vwlda.encoding.codebook import Codebook, interleave_by_image
from vwlda.encoding.vocabulary import Vocabulary
from vwlda.features import ImageFeatures, LocalFeatures
from vwlda.images.raster import Window

# Positions in the unit square: the first is farther from the center in x than in y, and the second the reverse.
_PROBE_POSITIONS = np.array([[1, 0.5], [0.5, 1]], np.float32)


class QuantizedFeatures(NamedTuple):
    """The patches of one descriptor spec, with all results that are independent of the window."""

    pixel_positions: np.ndarray  # (n, 2): x and y in pixels of the raster
    words: np.ndarray
    coordinates: np.ndarray  # from `IntegerPCA`
    component_keys: np.ndarray  # from `FisherEncoder.find_nearest_components`
    is_transposed: np.ndarray  # bool (n, 2): whether canonicalization swaps x and y at each of _PROBE_POSITIONS


class QuantizedTile(NamedTuple):
    """The quantized patches of one tile of a raster."""

    window: Window
    features: list[QuantizedFeatures]  # one entry per vocabulary
    global_embedding: np.ndarray  # empty if there is none


def quantize_tile(codebook: Codebook, features: ImageFeatures, window: Window) -> QuantizedTile:
    """Quantize the `features` that were extracted from `window`."""
    quantized = [
        _quantize_features(vocabulary, features[vocabulary.spec.name], word_offset, window)
        for vocabulary, word_offset in zip(codebook.vocabularies, codebook.word_offsets.tolist(), strict=False)
    ]
    return QuantizedTile(window, quantized, codebook.get_global_embedding(features))


def _quantize_features(
    vocabulary: Vocabulary, features: LocalFeatures, word_offset: int, window: Window
) -> QuantizedFeatures:
    n_patches, preprocessor = len(features.vectors), vocabulary.preprocessor
    vectors, _ = preprocessor.transform_with_positions(features.vectors, features.positions, is_upright=True)
    is_transposed = np.tile([False, True], (n_patches, 1))  # As in `canonicalize_positions`.
    if preprocessor.canonicalizer:
        for probe_index, probe in enumerate(_PROBE_POSITIONS):
            _, canonical_positions = preprocessor.canonicalizer(features.vectors, np.tile(probe, (n_patches, 1)))
            # Unless the axes were swapped, the y distance of a probe from the center equals its index.
            is_transposed[:, probe_index] = canonical_positions[:, 1] != probe_index
    words, _, coordinates, component_keys = vocabulary.quantize_descriptors(vectors)
    pixel_positions = features.positions * window[2:] + window[:2]
    return QuantizedFeatures(pixel_positions, words + word_offset, coordinates, component_keys, is_transposed)


def encode_windows(
    codebook: Codebook, tiles: Sequence[QuantizedTile], windows: Sequence[Window]
) -> tuple[Corpus, np.ndarray]:
    """Return the tokens and packed Fisher vectors of `windows` within `tiles`, like `Codebook.encode_images`."""
    words, positions, fisher_blocks = [], [], []
    token_counts = np.zeros(len(windows), np.int64)
    origins, sizes = np.split(np.array(windows), 2, axis=1)
    for spec_index, vocabulary in enumerate(codebook.vocabularies):
        tile_features = [tile.features[spec_index] for tile in tiles]
        features = QuantizedFeatures(*map(np.concatenate, zip(*tile_features, strict=True)))
        indices_by_window = _find_patches_in_windows(features.pixel_positions, windows)
        indices, counts = np.concatenate(indices_by_window), list(map(len, indices_by_window))
        offsets = compute_offsets(counts)
        local_pixels = features.pixel_positions.take(indices, axis=0) - origins.repeat(counts, axis=0)
        unit_positions = fisher_positions = (local_pixels / sizes.repeat(counts, axis=0)).astype(np.float32)
        if not codebook.is_upright:
            fisher_positions = _canonicalize_positions(unit_positions, features.is_transposed.take(indices, axis=0))
        coordinates, keys = features.coordinates.take(indices, axis=0), features.component_keys.take(indices, axis=0)
        fisher_block = vocabulary.fisher_encoder.compute_fisher_vectors(coordinates, keys, fisher_positions, offsets)
        fisher_blocks.append(fisher_block)
        words.append([features.words[window_indices] for window_indices in indices_by_window])
        positions.append([unit_positions[start:stop] for start, stop in pairwise(offsets)])
        token_counts += counts
    fisher_blocks += codebook.encode_global_embeddings([_average_embeddings(tiles, window) for window in windows])
    token_arrays = np.concatenate(interleave_by_image(words)), np.concatenate(interleave_by_image(positions))
    return Corpus(codebook.n_words, compute_offsets(token_counts), *token_arrays), np.hstack(fisher_blocks)


def _average_embeddings(tiles: Sequence[QuantizedTile], window: Window) -> np.ndarray:
    """Approximate the global embedding of `window` by those of the tiles, weighted by their area of overlap."""
    embeddings, areas = [], []
    for (left, top, width, height), _, embedding in tiles:
        overlap_width = min(left + width, window.left + window.width) - max(left, window.left)
        overlap_height = min(top + height, window.top + window.height) - max(top, window.top)
        if len(embedding) and overlap_width > 0 and overlap_height > 0:
            embeddings.append(embedding)
            areas.append(float(overlap_width * overlap_height))
    return np.average(embeddings, axis=0, weights=areas) if embeddings else np.empty(0)


def _canonicalize_positions(positions: np.ndarray, is_transposed: np.ndarray) -> np.ndarray:
    """Return the positions that `DescriptorPreprocessor.transform_with_positions` gives if `is_upright` is False."""
    x, y = np.abs(2 * positions - 1).T
    should_swap = np.where(y > x, is_transposed[:, 1], is_transposed[:, 0])
    return np.column_stack([(np.where(should_swap, y, x) + 1) / 2, np.where(should_swap, x, y)])


def _find_patches_in_windows(pixel_positions: np.ndarray, windows: Sequence[Window]) -> list[np.ndarray]:
    """Return the indices of the patches centered in each window. Windows in the same row share the test on y."""
    x, y = pixel_positions.T.copy()
    rows = {(window.top, window.height) for window in windows}
    row_indices = {(top, height): np.flatnonzero((y >= top) & (y < top + height)) for top, height in rows}
    row_x = {row: x[indices] for row, indices in row_indices.items()}
    return [
        row_indices[top, height][(row_x[top, height] >= left) & (row_x[top, height] < left + width)]
        for left, top, width, height in windows
    ]
