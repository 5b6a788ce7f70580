"""All-or-nothing reading of large rasters: one unreadable window excludes the other windows of its image.

A chunk skips an image as a whole. An image with too many windows for one chunk gets chunks of its own, whose results
are withheld until the last of them has been read.
"""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from tempfile import SpooledTemporaryFile
from typing import Any

from vwlda.core.parallel import split_range
from vwlda.io.loaders.chunks import Chunk, ImageChunk
from vwlda.io.loaders.extractor import ImageRef

_MAX_IN_MEMORY_BYTES = 1 << 26  # Withheld results beyond this size are written to a temporary file.

ChunkOutput = tuple[Iterable[Any], dict[str, str]]  # The results of a chunk, and its skip reasons by image id.


def group_refs_into_chunks(image_refs: Sequence[ImageRef], max_size: int) -> list[list[ImageRef]]:
    """Split `image_refs` into groups of up to `max_size`. An image that spans several groups shares none of them."""
    groups: list[list[ImageRef]] = [[]]
    for _, ref_group in groupby(image_refs, lambda ref: ref.id):
        refs = list(ref_group)
        if len(refs) > max_size:
            groups += [*(refs[block] for block in split_range(len(refs), max_size)), []]
        elif len(groups[-1]) + len(refs) > max_size:
            groups.append(refs)
        else:
            groups[-1] += refs
    return list(filter(None, groups))


def drop_partial_images(chunks: Sequence[Chunk], outputs: Iterator[ChunkOutput]) -> Iterator[ChunkOutput]:
    """Yield one of `outputs` per chunk, without the results of any image that has an unreadable window.

    The results of an image that spans several chunks are all in the output of its last chunk. They must be consumed
    before the next output is requested.
    """
    for image_id, chunk_group in groupby(chunks, _get_first_windowed_id):
        n_chunks = len(list(chunk_group))
        group_outputs = (next(outputs) for _ in range(n_chunks))
        yield from _collect_results(group_outputs, n_chunks) if image_id and n_chunks > 1 else group_outputs


def _get_first_windowed_id(chunk: Chunk) -> str | None:
    """Return the image id of the first row of `chunk`, if that row is a window that has yet to be decoded."""
    return chunk.image_refs[0].id if isinstance(chunk, ImageChunk) and chunk.image_refs[0].window else None


def _collect_results(outputs: Iterator[ChunkOutput], n_chunks: int) -> Iterator[ChunkOutput]:
    """Yield the `n_chunks` outputs of one image, with all results moved to the last, or dropped if a chunk failed."""
    is_readable = True
    with SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES) as spool:
        for chunk_number, (results, skip_reasons) in enumerate(outputs, 1):
            is_readable &= not skip_reasons
            pickle.dump(results, spool, pickle.HIGHEST_PROTOCOL)
            if is_readable and chunk_number == n_chunks:
                spool.seek(0)
                yield (result for _ in range(n_chunks) for result in pickle.load(spool)), {}
            else:
                yield [], skip_reasons
