"""The bounded, seeded sample of descriptors that the codebook is fitted to. Every image has the same quota."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from vwlda.core.batch import ImageTable
from vwlda.features import ImageFeatures, build_descriptor_specs
from vwlda.features.dense_sift import SIFT_CELL_SIZE, SIFT_PATCH_SIZE, compute_sift_grid
from vwlda.options.common import DEFAULT_CODEBOOK_SIZE
from vwlda.options.extraction import ExtractSettings

_MIN_SAMPLE_IMAGES, _MAX_SAMPLE_IMAGES = 400, 2000
# The total image area, in pixels, that dense descriptors are sampled from for a codebook of the default size.
_DENSE_PIXEL_BUDGET = _MIN_SAMPLE_IMAGES * 256**2
_SAMPLES_PER_WORD = 200
# Bounds on the sample of one `DescriptorSpec`, which is one descriptor type and patch size.
_MIN_SAMPLE_VECTORS, _MAX_SAMPLE_BYTES = 30_000, 1 << 28


class SampledImage(NamedTuple):
    """The contribution of one training image to the sample."""

    vectors: dict[str, np.ndarray]  # the sampled descriptors, by spec name
    edge_descriptor: np.ndarray | None = None  # the SIFT descriptor of the thumbnail, for `is_rotation_invariant`
    label: str | None = None


def compute_max_sample_images(settings: ExtractSettings, n_words: int | None) -> int:
    """Return the number of images to sample from.

    Dense descriptors give thousands of patches per image, so fewer images fill the sample unless they are small.
    """
    max_images = max(_MAX_SAMPLE_IMAGES, n_words or 0)
    if not (settings.is_cheap_to_extract and settings.typical_image_side):
        return max_images
    pixels_per_image = min(settings.typical_image_side, settings.max_side) ** 2
    codebook_size = max(n_words or 0, DEFAULT_CODEBOOK_SIZE)
    n_images = _DENSE_PIXEL_BUDGET * codebook_size // (DEFAULT_CODEBOOK_SIZE * pixels_per_image)
    return min(max(n_images, _MIN_SAMPLE_IMAGES), max_images)


def compute_sample_quotas(settings: ExtractSettings, n_words: int | None, n_images: int) -> dict[str, int]:
    """Return the number of descriptors to sample from each image, by name, for the specs that produce words."""
    specs = [spec for spec in build_descriptor_specs(settings) if not spec.is_global]
    total_weight = sum(spec.vocabulary_weight for spec in specs)
    quotas = {}
    for spec in specs:
        n_spec_words = (n_words or DEFAULT_CODEBOOK_SIZE) * spec.vocabulary_weight / total_weight
        # A binary descriptor is expanded to one byte per bit.
        vector_bytes = spec.vector_length * (8 if spec.is_binary else np.dtype(spec.dtype).itemsize)
        n_vectors = max(int(n_spec_words * _SAMPLES_PER_WORD), _MIN_SAMPLE_VECTORS)
        quotas[spec.name] = -(-min(n_vectors, _MAX_SAMPLE_BYTES // vector_bytes) // n_images)
    return quotas


def sample_descriptors(
    image_table: ImageTable,
    image_features: Sequence[ImageFeatures],
    thumbnails: Sequence[np.ndarray],
    quotas: dict[str, int],
    seed: int,
) -> list[SampledImage]:
    """Sample each image's descriptors, with a generator that depends only on its pixel hash and `seed`.

    Specs without a quota are copied whole. `thumbnails` is empty for feature stores of format 1, which have none.
    """
    sampled_images = []
    for row, features in enumerate(image_features):
        rng = np.random.default_rng([seed, int(image_table.pixel_hashes[row], 16)])
        samples = {
            name: vectors[rng.permutation(len(vectors))[: quotas[name]]] if name in quotas else vectors.copy()
            for name, (_, vectors) in features.items()
        }
        image_size = image_table.widths[row], image_table.heights[row]
        edge_descriptor = _compute_edge_descriptor(thumbnails[row], image_size) if thumbnails else None
        sampled_images.append(SampledImage(samples, edge_descriptor, image_table.labels[row]))
    return sampled_images


def _compute_edge_descriptor(thumbnail: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Return one SIFT descriptor of the part of `thumbnail` that shows the image's central square.

    A thumbnail does not preserve the aspect ratio, and that distortion would be mistaken for a dominant orientation.
    """
    side = len(thumbnail)
    left, top = (min(round(side * (1 - min(image_size) / length) / 2), side // 2 - 1) for length in image_size)
    gray_crop = thumbnail[top : side - top, left : side - left].mean(axis=2).astype(np.uint8)
    patch = cv2.resize(gray_crop, (SIFT_PATCH_SIZE, SIFT_PATCH_SIZE), interpolation=cv2.INTER_AREA)
    return compute_sift_grid(patch, SIFT_PATCH_SIZE, SIFT_CELL_SIZE).vectors[0, 0]
