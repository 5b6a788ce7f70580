"""Reader of local features that another program extracted, for `vwlda extract --vectors`.

Each image has one .npz file with the arrays `positions`, (n, 2) x and y in pixels, and `vectors`, (n, length).
"""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from vwlda import limits
from vwlda.core.sub_images import join_image_id, split_image_id
from vwlda.errors import VwldaError
from vwlda.features import LocalFeatures
from vwlda.images.ids import path_of
from vwlda.images.raster import UnreadableImageError


def resolve_vectors_path(directory: Path, image_id: str) -> Path:
    """For the image `a/b.jpg`, return `a/b.jpg.npz` in `directory` if it exists, and otherwise `a/b.npz`.

    A sub-image has only the first form, with its fragment: `a/b.tif#time=3.npz`.
    """
    image_path, fragment = path_of(directory, image_id), split_image_id(image_id)[1]
    preferred_path = image_path.with_name(f"{join_image_id(image_path.name, fragment)}.npz")
    return preferred_path if fragment or preferred_path.exists() else image_path.with_suffix(".npz")


def _parse_vectors_npz(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the validated positions and vectors as float32."""
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            positions = archive["positions"].astype(np.float32, casting="same_kind")
            vectors = archive["vectors"].astype(np.float32, casting="same_kind")
    except Exception as error:  # zipfile and numpy raise many exception types for corrupt data.
        raise UnreadableImageError("its .npz file must hold the numeric arrays `positions` and `vectors`") from error
    if positions.size == 0 and vectors.size == 0:
        return positions.reshape(0, 2), vectors.reshape(0, 0)
    if vectors.ndim != 2 or positions.shape != (len(vectors), 2) or not vectors.size:
        shapes = f"positions {positions.shape} and vectors {vectors.shape}"
        raise UnreadableImageError(f"{shapes} must be (n, 2) and (n, length)")
    if len(vectors) > limits.MAX_TOKENS_PER_IMAGE or vectors.shape[1] > limits.MAX_DESCRIPTOR_LENGTH:
        limit = f"{limits.MAX_TOKENS_PER_IMAGE:,} by {limits.MAX_DESCRIPTOR_LENGTH:,}"
        raise UnreadableImageError(f"its vectors {vectors.shape} are over the limit of {limit}")
    if not (np.isfinite(positions).all() and np.isfinite(vectors).all()):
        raise UnreadableImageError("its positions or vectors contain NaN or infinity")
    return positions, vectors


def detect_vector_length(directory: Path, image_ids: Iterable[str]) -> int:
    """Return the vector length in the first valid, non-empty file of `image_ids`."""
    first_error = ""
    for image_id in image_ids:
        path = resolve_vectors_path(directory, image_id)
        try:
            if length := _parse_vectors_npz(path.read_bytes())[1].shape[1]:
                return length
        except (OSError, UnreadableImageError) as error:
            first_error = first_error or f" For {path}: {getattr(error, 'strerror', error)}."
    raise VwldaError(f"{directory} has no vectors. For the image a/b.jpg, save a/b.jpg.npz or a/b.npz.{first_error}")


def parse_imported_features(data: bytes, length: int, width: int, height: int) -> LocalFeatures:
    """Parse the .npz `data` of a `width` x `height` image, and scale the positions to the unit square.

    Raise UnreadableImageError if the vectors are not of the expected `length`, or if a position is more than one pixel
    outside the image.
    """
    positions, vectors = _parse_vectors_npz(data)
    if not len(vectors):
        return LocalFeatures.create_empty(length, "float32")
    if vectors.shape[1] != length:
        raise UnreadableImageError(f"its vectors have length {vectors.shape[1]:,}, and the first image's {length:,}")
    if positions.min() < -1 or (positions > (width + 1, height + 1)).any():
        raise UnreadableImageError(f"its positions must be x, y in pixels of the upright {width} x {height} image")
    return LocalFeatures((positions / (width, height)).clip(0, 1).astype(np.float32), np.ascontiguousarray(vectors))
