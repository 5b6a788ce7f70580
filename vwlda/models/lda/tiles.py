"""Training on a grid of tiles, so that each LDA document is a tile instead of a whole image (`--tiles`).

LDA learns its parts (topics) from the words that co-occur in a document. In a small collection, sky and sea co-occur
in nearly every image that has either, and become one part, but they rarely share a tile. Inference still treats each
whole image as one document.
"""

import numpy as np

from vwlda.core.corpus import Corpus, compute_grid_cells, compute_offsets
from vwlda.options.fitting import FitSettings

# Fewer parts than this should be image categories, which are best learned from whole images.
MIN_LOCAL_PARTS = 8
# The tiles per side for up to each number of training images. Larger collections vary enough without tiles.
TILES_PER_SIDE_BY_MAX_IMAGES = {400: 3, 1000: 2}


def choose_tiles_per_side(settings: FitSettings, n_images: int) -> int | None:
    """Return the default `tiles` for `n_images` training images, or None if `settings` call for whole images.

    An explicit alpha rules out tiles, because it describes the proportions of a whole image.
    """
    has_image_level_parts = settings.parts and settings.parts < MIN_LOCAL_PARTS
    if settings.model != "lda" or settings.method == "known" or settings.alpha is not None or has_image_level_parts:
        return None
    return next((side for max_images, side in TILES_PER_SIDE_BY_MAX_IMAGES.items() if n_images <= max_images), 1)


def split_into_tiles(corpus: Corpus, side: int) -> Corpus:
    """Return a corpus with `side` x `side` documents for each image of `corpus`, in row-major order."""
    if side == 1:
        return corpus
    assert corpus.positions is not None
    tile_indices = corpus.image_indices * side**2 + compute_grid_cells(corpus.positions, side, side)
    token_counts = np.bincount(tile_indices, minlength=len(corpus) * side**2)
    return Corpus(corpus.n_words, compute_offsets(token_counts), corpus.words[np.argsort(tile_indices, kind="stable")])
