"""The input of `duplicates`: thumbnails without their padding, and coarse signatures that propose similar pairs."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import cv2
import numpy as np

from vwlda.analysis.alignment import CHROMA_SIDE, build_gaussian_filter_matrix, resize_thumbnails
from vwlda.core.corpus import THUMBNAIL_SIDE
from vwlda.core.linalg import normalize_rows
from vwlda.core.parallel import Executor, split_range
from vwlda.core.pca import compute_whitening_matrix
from vwlda.images.thumbnail import convert_thumbnail_to_gray

THUMBNAIL_BATCH_SIZE = 128
_SIGNATURE_DIM = 48
_SIGNATURE_GRID_SIZE = 8
# The signs by which a reflection and a rotation by 90 degrees multiply the four maps of `_compute_signature_maps`.
_MIRROR_SIGNS, _ROTATION_SIGNS = np.array([[1, 1, 1, -1], [1, 1, -1, -1]], np.float32)[..., None, None]
_PADDING_TOLERANCE = 4  # gray levels, for JPEG artifacts
# In thumbnail pixels. The alignment tolerates a narrower border.
_MIN_PADDING_WIDTH, _MIN_CONTENT_SIDE = 1, 16


class Signatures(NamedTuple):
    """Unit vectors whose inner product is high for similar thumbnails."""

    rotated: np.ndarray  # (4, n_images, _SIGNATURE_DIM): of each thumbnail after 0 to 3 applications of `np.rot90`
    mirrored: np.ndarray  # (n_images, _SIGNATURE_DIM): of each thumbnail with its columns reversed


class ThumbnailStack(NamedTuple):
    """Thumbnails as gray levels and subsampled chroma, which takes half the memory of RGB."""

    gray: np.ndarray  # uint8 (n_images, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    chroma: np.ndarray  # int8 (n_images, CHROMA_SIDE, CHROMA_SIDE, 2): Cr and Cb, or 0 unless there are three bands

    @classmethod
    def from_thumbnails(cls, thumbnails: Iterable[np.ndarray]) -> Self:
        gray, chroma = [], []
        for thumbnail in thumbnails:
            gray.append(convert_thumbnail_to_gray(thumbnail)[..., 0])
            chroma.append(np.zeros((CHROMA_SIDE, CHROMA_SIDE, 2), np.int8))
            if thumbnail.shape[2] == 3:
                reduced = cv2.resize(thumbnail, (CHROMA_SIDE, CHROMA_SIDE), interpolation=cv2.INTER_AREA)
                chroma[-1][:] = cv2.cvtColor(reduced, cv2.COLOR_RGB2YCrCb)[..., 1:] - np.int16(128)
        return cls(np.array(gray), np.array(chroma))

    def select_images(self, indices: np.ndarray) -> Self:
        return type(self)(self.gray[indices], self.chroma[indices])


def append_unpadded_copies(thumbnails: ThumbnailStack) -> tuple[ThumbnailStack, np.ndarray]:
    """Return `thumbnails` followed by the resized content of the padded ones, and the indices of the padded ones.

    Padding is a uniform border on any of the sides. The content must fill a rectangle, which distinguishes padding from
    the plain background of an object.
    """
    borders = (np.rot90(thumbnails.gray, turns, axes=(1, 2))[:, :_MIN_PADDING_WIDTH] for turns in range(4))
    has_uniform_border = np.any([np.ptp(border, axis=(1, 2)) <= 2 * _PADDING_TOLERANCE for border in borders], axis=0)
    boxes = {
        index: box for index in np.flatnonzero(has_uniform_border) if (box := _find_content(thumbnails.gray[index]))
    }
    padded_indices, size = np.array(list(boxes), np.intp), (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    gray, chroma = extended = thumbnails.select_images(np.append(np.arange(len(thumbnails.gray)), padded_indices))
    for index, box in enumerate(boxes.values(), len(thumbnails.gray)):
        gray[index] = cv2.resize(gray[index][box], size, interpolation=cv2.INTER_CUBIC)
        chroma_content = cv2.resize(chroma[index].astype(np.int16), size)[box]
        chroma[index] = cv2.resize(chroma_content, (CHROMA_SIDE, CHROMA_SIDE), interpolation=cv2.INTER_AREA)
    return extended, padded_indices


def _find_content(thumbnail: np.ndarray) -> tuple[slice, slice] | None:
    """Return the rows and columns inside the padding of the gray `thumbnail`, or None if it has no padding."""
    sides = [np.rot90(thumbnail, turns) for turns in range(4)]  # The top, right, bottom and left side is the first row.
    differs = np.array([np.abs(side - np.int16(side[0, 0])) > _PADDING_TOLERANCE for side in sides])
    widths = differs.any(axis=2).argmax(axis=1)
    widths += widths > 0  # The first row that differs is a mixture of padding and content.
    top, right, bottom, left = widths
    box = np.s_[top : THUMBNAIL_SIDE - bottom, left : THUMBNAIL_SIDE - right]
    if min(thumbnail[box].shape) < _MIN_CONTENT_SIDE:
        return None
    for side in np.flatnonzero(widths > _MIN_PADDING_WIDTH):
        first_content_row = differs[side, widths[side], widths[side - 1] : THUMBNAIL_SIDE - widths[(side + 1) % 4]]
        if first_content_row.mean() > 2 / 3:
            return box
    return None


def compute_signatures(thumbnails: np.ndarray, executor: Executor) -> Signatures:
    """Return the whitened PCA of the feature maps of the gray `thumbnails`."""
    batches = (thumbnails[batch] for batch in split_range(len(thumbnails), THUMBNAIL_BATCH_SIZE))
    maps = np.concatenate(list(executor.map_tasks(_compute_signature_maps, batches)))
    features = np.concatenate([maps, maps[..., ::-1] * _MIRROR_SIGNS])
    mean = features.mean(axis=0)
    features -= mean
    scales = np.sqrt(np.einsum("imyx,imyx->m", features, features) + 1e-6)[:, None, None]
    features = (features / scales).reshape(len(features), -1)
    projection = compute_whitening_matrix(features, _SIGNATURE_DIM, len(maps) // 4 + 1, 0.5)
    original, mirrored = np.split(normalize_rows(features @ projection), 2)
    rotated = [original]
    for _ in range(3):
        maps = np.rot90(maps, axes=(2, 3)) * _ROTATION_SIGNS
        rotated.append(normalize_rows(((maps - mean) / scales).reshape(len(maps), -1) @ projection))
    return Signatures(np.stack(rotated), mirrored)


def _compute_signature_maps(thumbnails: np.ndarray) -> np.ndarray:
    """Return (n_images, 4, 8, 8): intensity, gradient magnitude, and its axial and diagonal anisotropy."""
    images = resize_thumbnails(thumbnails, 32)

    def pool_to_grid(maps: np.ndarray) -> np.ndarray:
        side = maps.shape[-1]
        centers = np.linspace(0.12, 0.88, _SIGNATURE_GRID_SIZE) * (side - 1)
        matrix = build_gaussian_filter_matrix(side, centers, 0.07 * side)
        return matrix @ (maps.reshape(-1, side) @ matrix.T).reshape(len(maps), side, _SIGNATURE_GRID_SIZE)

    def normalize_maps(maps: np.ndarray) -> np.ndarray:
        flat_maps = maps.reshape(len(maps), -1)
        return normalize_rows(flat_maps - flat_maps.mean(axis=1, keepdims=True)).reshape(maps.shape)

    # The Roberts cross gives the two diagonal gradients. Their sum and difference are the horizontal and vertical ones.
    diagonal, antidiagonal = images[:, 1:, 1:] - images[:, :-1, :-1], images[:, :-1, 1:] - images[:, 1:, :-1]
    gradients = diagonal + antidiagonal, diagonal - antidiagonal, diagonal, antidiagonal
    energies = [np.log1p(pool_to_grid(np.abs(gradient))) for gradient in gradients]
    intensity = normalize_maps(pool_to_grid(images))
    magnitude = normalize_maps(energies[0] + energies[1] + energies[2] + energies[3])
    return np.stack([intensity, magnitude, energies[0] - energies[1], energies[2] - energies[3]], axis=1)
