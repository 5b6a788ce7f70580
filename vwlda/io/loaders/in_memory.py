"""Loader for the images passed to the Python API: any mix of paths, bytes, binary files, arrays and Pillow images."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from vwlda.core.batch import ImageTable
from vwlda.core.parallel import SERIAL_EXECUTOR, open_thread_pool, split_range
from vwlda.errors import VwldaError
from vwlda.features import compute_image_batch_size
from vwlda.images.arrays import is_image_stack
from vwlda.images.sources import require_single_image
from vwlda.io.loaders.dataset_stats import infer_extract_settings, split_into_windows
from vwlda.io.loaders.extractor import DecodedBatch, FeatureExtractor, ImageRef
from vwlda.options.extraction import ExtractSettings

if TYPE_CHECKING:
    from PIL.Image import Image

ImageLike: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes] | np.ndarray | Image"
ImageInputs: TypeAlias = "ImageLike | Iterable[ImageLike]"
ResultT = TypeVar("ResultT")


def to_image_list(images: ImageInputs, settings: ExtractSettings | None = None) -> list[ImageLike]:
    """Convert one image, an iterable or a stacked array to a list of images, and read open files into bytes.

    The band counts of `settings` help to distinguish one multiband image from a stack.
    """
    items: list[Any]
    if isinstance(images, np.ndarray) and images.dtype.kind in "buif":
        items = list(images) if is_image_stack(images, (settings and settings.band_counts) or ()) else [images]
    else:
        is_single_image = isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read")
        items = list(images) if isinstance(images, Iterable) and not is_single_image else [images]
    if not items:
        raise VwldaError("No images were passed. Pass a path, an array or a Pillow image, or a list of them.")
    return list(map(_read_if_file_object, items))


def _read_if_file_object(image: Any) -> ImageLike:
    if image is None:
        raise VwldaError("An image is None. Pass a path, an array or a Pillow image for each item.")
    if hasattr(image, "read") and not isinstance(image, os.PathLike):
        if not isinstance(image.read(0), bytes):
            raise VwldaError('A file was opened as text. Open it with "rb", or pass its path.')
        if hasattr(image, "seekable") and image.seekable():
            image.seek(0)  # A buffer that was just written is positioned at its end.
        return image.read()
    return bytes(image) if isinstance(image, bytearray | memoryview) else image


def _make_image_refs(images: Sequence[ImageLike]) -> list[ImageRef]:
    for image in images:
        if isinstance(image, str | os.PathLike):
            require_single_image(image)  # The results have one row for each of `images`.
    return [
        ImageRef(os.fspath(image) if isinstance(image, str | os.PathLike) else f"image {index}", image)
        for index, image in enumerate(images)
    ]


def infer_settings_from_images(images: Sequence[ImageLike], settings: ExtractSettings) -> ExtractSettings:
    """Return `settings` with the window size, bands and intensity ranges inferred from the training `images`."""
    extractor, image_refs = FeatureExtractor(Path(), settings), _make_image_refs(images)
    image_table = ImageTable.from_columns([image_ref.id for image_ref in image_refs])
    return infer_extract_settings(extractor, image_refs, image_table, should_stretch=False)


def map_decoded_batches(
    function: Callable[[DecodedBatch], ResultT],
    images: Sequence[ImageLike],
    settings: ExtractSettings,
    device: str,
    jobs: int | None,
    indices: Iterable[int] | None = None,
) -> Iterator[ResultT]:
    """Decode `images` in batches on `jobs` threads, and yield `function(batch)` for each, in input order.

    `indices` selects and orders the images. A large image is split into windows, which get one row each.
    An unreadable image raises VwldaError, because skipping it would misalign the results with the inputs.
    """
    if "imported" in settings.descriptors:
        raise VwldaError("Only `extract` reads imported vectors. Call it first, and then the other stage functions.")
    extractor = FeatureExtractor(Path(), settings, device=device)
    image_refs = _make_image_refs(images)
    image_refs = split_into_windows(extractor, image_refs if indices is None else [image_refs[i] for i in indices])

    def process_block(block: slice) -> ResultT:
        decoded = extractor.read_batch(image_refs[block])
        for image_id, reason in decoded.skip_reasons.items():
            raise VwldaError(f"Cannot use {image_id}: {reason}.")
        return function(decoded)

    blocks = split_range(len(image_refs), min(16, compute_image_batch_size(settings)))
    # For a single batch, starting a thread pool can take longer than the work itself.
    with open_thread_pool(jobs) if len(blocks) > 1 else nullcontext(SERIAL_EXECUTOR) as executor:
        yield from executor.map_tasks(process_block, blocks)
