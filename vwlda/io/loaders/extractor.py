"""Batched decoding and feature extraction, through which every command and the Python API read their input images."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from vwlda.core.batch import ImageTable
from vwlda.core.session import get_device
from vwlda.core.sub_images import split_image_id
from vwlda.errors import VwldaError
from vwlda.features import ImageFeatures, extract_features, imported
from vwlda.images.codecs import read_image_bytes
from vwlda.images.decode import ImageReader
from vwlda.images.preprocessing import PreprocessedImage, compute_downscaled_size
from vwlda.images.raster import UnreadableImageError, Window, scale_size
from vwlda.images.resolution import compute_whole_image_scale, has_comparable_pixel_size, plan_windows
from vwlda.images.sources import ImageSource
from vwlda.images.thumbnail import make_thumbnail
from vwlda.io.formats import fingerprints
from vwlda.io.formats.feature_store import FeatureStore
from vwlda.io.formats.fingerprints import SourceFileInfo
from vwlda.io.formats.imported_vectors import parse_imported_features, resolve_vectors_path
from vwlda.options.extraction import ExtractSettings

EMPTY_WINDOW_HASH = "0" * 16  # The pixel hash of a window that contains only nodata or slide background.
_MAX_BUFFERED_FILE_BYTES = 1 << 28  # A larger file, such as a Z-stack, is decoded from the disk.


class ImageRef(NamedTuple):
    """A request to decode an image or one window of it. It locates pixels, and has no label or split."""

    id: str
    source: Any = None  # A path, bytes or an in-memory image. None means the file `id` under the extractor's root.
    window: Window | None = None
    image_size: tuple[int, int] = (0, 0)  # Width and height of the image that contains the window.
    file_hash: str = ""  # Precomputed for a window, to avoid hashing the whole file once per window.
    skip_reason: str = ""  # Set if the image is known to be unusable before it is decoded.

    @property
    def window_geometry(self) -> tuple[int, int, int, int]:
        """The window's left and top, and the image's width and height, in pixels. All are 0 for a whole image."""
        return (*self.window[:2], *self.image_size) if self.window else (0, 0, 0, 0)


class DecodedBatch(NamedTuple):
    """Parallel lists with one item per readable image or window, and the reason for each skipped image, by id."""

    image_refs: list[ImageRef]
    source_infos: list[SourceFileInfo]
    images: list[PreprocessedImage]
    image_features: list[ImageFeatures]
    thumbnails: list[np.ndarray]
    skip_reasons: dict[str, str]

    def to_image_table(self, **columns: Sequence) -> ImageTable:
        """Return the ids, pixel hashes and geometry as a table, with additional `columns` such as `labels`."""
        for column, attribute in {"pixel_hashes": "pixel_hash", "widths": "width", "heights": "height"}.items():
            columns[column] = [getattr(source_info, attribute) for source_info in self.source_infos]
        for index, column in enumerate(("lefts", "tops", "image_widths", "image_heights")):
            columns[column] = [image_ref.window_geometry[index] for image_ref in self.image_refs]
        return ImageTable.from_columns([image_ref.id for image_ref in self.image_refs], **columns)


class _DecodedImage(NamedTuple):
    """One item of a batch, before descriptors are computed."""

    image_ref: ImageRef
    source_info: SourceFileInfo
    image: PreprocessedImage
    imported_features: ImageFeatures


@dataclass(frozen=True)
class FeatureExtractor:
    """Decoder and descriptor extractor for images whose ids are relative to `root`."""

    root: Path
    settings: ExtractSettings
    vectors_directory: Path | None = None  # The directory of imported vectors.
    device: str = field(default_factory=get_device)

    @classmethod
    def from_store(cls, store: FeatureStore, settings: ExtractSettings) -> Self:
        """Return an extractor for the source images and imported vectors of `store`."""
        return cls(Path(store.header["images"]), settings, store.header["vectors"] and Path(store.header["vectors"]))

    def __reduce__(self) -> tuple:
        """Exclude the cache of open images from pickling."""
        return FeatureExtractor, (self.root, self.settings, self.vectors_directory, self.device)

    def get_input_paths(self, image_id: str) -> list[Path]:
        """Return the paths of all files that determine the image, followed by that of its imported vectors, if any."""
        vectors_paths = [resolve_vectors_path(self.vectors_directory, image_id)] if self.vectors_directory else []
        return [*ImageSource.from_id(self.root, image_id).list_files(), *vectors_paths]

    def hash_input_files(self, image_id: str) -> str:
        """Hash the contents of the input files of an image and, for a sub-image, the fragment of its id."""
        paths, (_, fragment) = self.get_input_paths(image_id), split_image_id(image_id)
        if not fragment:
            return fingerprints.hash_files(*paths)
        return fingerprints.hash_values(self._hash_files_cached(*paths), fragment)

    @cached_property
    def _hash_files_cached(self) -> Callable[..., str]:
        """An LRU cache of file hashes, so that the sub-images of a file share one pass over its bytes."""
        return lru_cache(maxsize=256)(fingerprints.hash_files)

    def resolve_image_source(self, image_ref: ImageRef) -> ImageSource | None:
        """Return the location of the image on disk, or None for an in-memory image."""
        if image_ref.source is None:
            return ImageSource.from_id(self.root, image_ref.id)
        return ImageSource.from_user_path(image_ref.source) if isinstance(image_ref.source, str | os.PathLike) else None

    def open_image(self, image_ref: ImageRef) -> ImageReader:
        """Return a reader of the whole image, regardless of `image_ref.window`."""
        source = self.resolve_image_source(image_ref)
        return self._open_file_cached(source) if source else ImageReader(image_ref.source, self.settings)

    @cached_property
    def _open_file_cached(self) -> Callable[[ImageSource], ImageReader]:
        """An LRU cache of readers, so that a file without random access is not decoded again for every window."""
        return lru_cache(maxsize=2)(partial(ImageReader, settings=self.settings))

    def load_image(self, image_ref: ImageRef, is_full_size: bool = False) -> PreprocessedImage:
        """Decode at the extraction resolution, unless `is_full_size`. Raise UnreadableImageError or OSError."""
        reader = self.open_image(image_ref)
        if image_ref.window:
            scale = 1 if is_full_size else plan_windows(reader.metadata, self.settings).scale
            return next(reader.read_windows([image_ref.window], scale))
        return reader.read_image(None) if is_full_size else self._read_at_working_resolution(reader)

    def _read_at_working_resolution(self, reader: ImageReader) -> PreprocessedImage:
        """Read a whole image at the physical resolution of the model if possible, or else limited to `max_side`."""
        max_side = self.settings.max_side
        # The first test avoids reading the metadata of every photo.
        if self.settings.should_resample and has_comparable_pixel_size(reader.metadata, self.settings):
            size = reader.metadata.width, reader.metadata.height
            scale = compute_whole_image_scale(reader.metadata, self.settings)
            if scale_size(size, scale) != compute_downscaled_size(*size, max_side, should_limit_short_side=True):
                return replace(next(reader.read_windows([Window(0, 0, *size)], scale)), is_window=False)
        return reader.read_image(max_side)

    def read_batch(self, image_refs: Sequence[ImageRef], should_compute_features: bool = True) -> DecodedBatch:
        """Decode `image_refs` and compute thumbnails and, optionally, descriptors. Skip unreadable images."""
        items: list[_DecodedImage] = []
        skip_reasons = {}
        for (image_id, is_whole), group in groupby(image_refs, lambda ref: (ref.id, ref.window is None)):
            refs = list(group)
            try:
                items += list(map(self._decode_whole_image, refs)) if is_whole else self._decode_windows(refs)
            except UnreadableImageError as error:
                skip_reasons[image_id] = str(error)
            except OSError as error:
                skip_reasons[image_id] = f"cannot read {Path(error.filename or image_id).name}: {error.strerror}"
        images = [item.image for item in items]
        features: list[ImageFeatures] = [{} for _ in items]
        if should_compute_features:
            extracted = extract_features(images, self.settings, self.device)
            features = [computed | item.imported_features for computed, item in zip(extracted, items, strict=True)]
        thumbnails = [make_thumbnail(image.all_bands, image.valid_mask) for image in images]
        readable_refs, source_infos = [item.image_ref for item in items], [item.source_info for item in items]
        return DecodedBatch(readable_refs, source_infos, images, features, thumbnails, skip_reasons)

    def _decode_whole_image(self, image_ref: ImageRef) -> _DecodedImage:
        """Decode and hash one image. A standalone file is read once, so the hash covers exactly the decoded bytes."""
        if image_ref.skip_reason:
            raise UnreadableImageError(image_ref.skip_reason)
        if image_ref.source is not None:
            image = self.load_image(image_ref)
            return _DecodedImage(image_ref, _make_source_info(image, fingerprints.hash_buffers()), image, {})
        paths = self.get_input_paths(image_ref.id)
        file_size, signature = fingerprints.get_size_and_signature(image_ref.id, paths)
        vectors_buffers = [read_image_bytes(paths[-1])] if self.vectors_directory else []
        if ImageSource.from_id(self.root, image_ref.id).is_standalone and file_size <= _MAX_BUFFERED_FILE_BYTES:
            contents = read_image_bytes(paths[0])
            file_hash = fingerprints.hash_buffers(contents, *vectors_buffers)
            image = self.load_image(image_ref._replace(source=contents))
        else:
            file_hash = self.hash_input_files(image_ref.id)
            image = self.load_image(image_ref)
        source_info = _make_source_info(image, file_hash, file_size, signature)
        if not vectors_buffers:
            return _DecodedImage(image_ref, source_info, image, {})
        vector_length = self.settings.vector_length or 0
        features = parse_imported_features(vectors_buffers[0], vector_length, image.width, image.height)
        return _DecodedImage(image_ref, source_info, image, {imported.IMPORTED_DESCRIPTOR_NAME: features})

    def _decode_windows(self, image_refs: list[ImageRef]) -> list[_DecodedImage]:
        """Decode windows of the same image together."""
        windows = [image_ref.window for image_ref in image_refs if image_ref.window]
        reader = self.open_image(image_refs[0])
        images = reader.read_windows(windows, plan_windows(reader.metadata, self.settings).scale)
        return [
            _DecodedImage(image_ref, _make_source_info(image, image_ref.file_hash), image, {})
            for image_ref, image in zip(image_refs, images, strict=True)
        ]


def compute_pixel_hash(image: PreprocessedImage) -> str:
    if image.is_window and image.is_empty:
        return EMPTY_WINDOW_HASH
    # Different dim images can have equal 8-bit pixels.
    return fingerprints.hash_pixels(
        image.all_bands if image.texture is None else np.dstack([image.all_bands, image.texture])
    )


def _make_source_info(image: PreprocessedImage, file_hash: str, size: int = 0, signature: str = "") -> SourceFileInfo:
    pixel_hash = compute_pixel_hash(image)
    return SourceFileInfo(file_hash, size, signature, pixel_hash, image.width, image.height, image.n_frames)


def report_skipped_images(root: Path, skip_reasons: dict[str, str], is_strict: bool) -> None:
    """Log a warning for each skipped image or, if `is_strict`, raise VwldaError for the first."""
    for image_id, reason in skip_reasons.items():
        if is_strict:
            raise VwldaError(f"Cannot use {root / image_id}: {reason}. Repair or remove it, or omit --strict.")
        logging.getLogger(__name__).warning("Skipped %s: %s.", image_id, reason)


def make_all_unreadable_error(root: Path, skip_reasons: dict[str, str]) -> VwldaError:
    image_id, reason = next(iter(skip_reasons.items()))
    return VwldaError(f"No image could be read, of {len(skip_reasons):,}; {root / image_id}: {reason}. Check them.")
