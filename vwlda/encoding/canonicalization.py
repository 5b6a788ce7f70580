"""Orientation canonicalization, for images without a dominant orientation, such as aerial and microscope images.

A patch should map to the same visual word under all eight rotations and reflections of the dihedral group D4. Such a
transform g only permutes the patch's descriptor x, so descriptors are computed once. Each one is then permuted by the
transform that maximizes its dot product with a learned template t:

    g(x) = argmax_g  t . (g x)

The patch's position is transformed with it, and its signs are dropped. What remains is the distance from the image
center along each of the patch's own axes. This step precedes whitening and quantization.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vwlda.core.int16_gemm import GEMM_TILE_HEIGHT, GEMM_TILE_WIDTH, multiply_tile, pack_right_operand
from vwlda.core.jit import compile_kernel
from vwlda.core.simd import cast_vector, load_vector, store_vector
from vwlda.encoding.sampling import SampledImage
from vwlda.features.dense_sift import SIFT_PERMUTATIONS

_TEMPLATE_SAMPLE_SIZE = 4000
_TEMPLATE_ITERATIONS = 15
# The largest absolute value in the int16 template.
_TEMPLATE_MAX_MAGNITUDE = 1 << 12
# The bias is below 0.02 for aerial images and cells, and above 0.08 for photographs, even without labels.
MAX_ORIENTATION_BIAS = 0.04
_MAX_ORIENTATION_IMAGES = 1000


def is_rotation_invariant(sampled_images: Sequence[SampledImage]) -> bool:
    """Return whether the images of each class lack a common orientation. Inconclusive samples return False."""
    images = [image for image in sampled_images[:_MAX_ORIENTATION_IMAGES] if image.edge_descriptor is not None]
    if len(images) < 2:
        return False
    bias, error_margin = compute_orientation_bias(images)
    return bias + error_margin < MAX_ORIENTATION_BIAS


def compute_orientation_bias(images: Sequence[SampledImage]) -> tuple[float, float]:
    """Return the orientation bias of `images`, and twice its standard error.

    An image's residual is its edge descriptor minus the mean of that descriptor's eight transforms. The bias is the
    mean cosine similarity between the residuals of two images with the same label, or 1 if there is no such pair.
    """
    descriptors = np.array([image.edge_descriptor for image in images], np.float32)
    residuals = descriptors - descriptors[:, SIFT_PERMUTATIONS].mean(axis=1)
    residuals /= np.maximum(np.linalg.norm(residuals, axis=1, keepdims=True), 1e-6)
    labels = np.unique([repr(image.label) for image in images], return_inverse=True)[1]
    is_pair = (labels[:, None] == labels) & ~np.eye(len(labels), dtype=bool)
    if not is_pair.any():
        return 1, 0
    cosines = (residuals @ residuals.T)[is_pair]
    return float(cosines.mean()), float(2 * max(cosines.std(), 0.1) / np.sqrt(len(cosines) / 2))


def canonicalize_positions(positions: np.ndarray) -> np.ndarray:
    """Canonicalize the (n, 2) `positions` of unoriented descriptors: x becomes the larger distance from the center."""
    return _convert_to_fisher_positions(-np.sort(-np.abs(2 * positions - 1), axis=1))


def _convert_to_fisher_positions(center_distances: np.ndarray) -> np.ndarray:
    """Map the x column to (x + 1) / 2 in place, because `FisherEncoder` applies |2x - 1| to x and leaves y as it is."""
    center_distances[:, 0] = (center_distances[:, 0] + 1) / 2
    return center_distances


@dataclass(frozen=True)
class OrientationCanonicalizer:
    """Permutes each descriptor to the one of its eight dihedral transforms that best matches a template."""

    permutations: np.ndarray  # (8, length); the last four transforms exchange x and y
    template: np.ndarray  # int16 (length,)

    @classmethod
    def fit(cls, sample: np.ndarray, permutations: np.ndarray) -> "OrientationCanonicalizer":
        """Learn the template from uint8 descriptors by alternating between aligning them and averaging them.

        The mean of a descriptor's eight transforms is subtracted first, since it does not distinguish between them.
        """
        transformed = sample[:_TEMPLATE_SAMPLE_SIZE].take(permutations, axis=1).astype(np.float32)
        transformed -= transformed.mean(axis=1, keepdims=True)
        template = transformed[:8, 0].sum(axis=0)
        for _ in range(_TEMPLATE_ITERATIONS):
            scores = (transformed.reshape(-1, len(template)) @ template).reshape(len(transformed), -1)
            template = transformed[np.arange(len(transformed)), scores.argmax(axis=1)].mean(axis=0)
        template *= _TEMPLATE_MAX_MAGNITUDE / max(np.abs(template).max(), 1e-6)
        return cls(permutations, template.round().astype(np.int16))

    @cached_property
    def _kernel_arguments(self) -> tuple[np.ndarray, np.ndarray]:
        # Applying the inverse permutation to the template gives the same dot product as permuting the descriptor.
        templates = self.template[np.argsort(self.permutations, axis=1)]
        return pack_right_operand(templates), self.permutations.astype(np.uint16)

    def canonicalize_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return the canonical form of descriptors whose positions are not needed."""
        return self(vectors, np.zeros((len(vectors), 2), np.float32))[0]

    def __call__(self, vectors: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the canonical uint8 (n, length) descriptors, and their (n, 2) positions for `FisherEncoder`."""
        center_distances = np.abs(2 * positions - 1)
        vectors = np.require(vectors, requirements=["C", "W"])
        canonical = _canonicalize_orientations(vectors, center_distances, *self._kernel_arguments)
        return canonical, _convert_to_fisher_positions(center_distances)


@compile_kernel
def _canonicalize_orientations(
    vectors: np.ndarray, center_distances: np.ndarray, packed_templates: np.ndarray, permutations: np.ndarray
) -> np.ndarray:
    """Return the permuted `vectors`. For each transposed one, swap its row of `center_distances` in place."""
    n_vectors, length = vectors.shape
    canonical = np.empty_like(vectors)
    int16_rows = np.zeros((GEMM_TILE_HEIGHT, length), np.int16)
    scores = np.empty(GEMM_TILE_WIDTH, np.int32)
    zero = int(np.intp(0))  # A literal 0 would make numba compile another specialization of `multiply_tile`.
    for start in range(0, n_vectors, GEMM_TILE_HEIGHT):
        for offset in range(0, min(GEMM_TILE_HEIGHT, n_vectors - start) * length, 8):
            store_vector(int16_rows, offset, cast_vector(load_vector(vectors, start * length + offset, 8), np.int16))
        tile = multiply_tile(int16_rows, zero, packed_templates, zero)
        for row in range(start, min(start + GEMM_TILE_HEIGHT, n_vectors)):
            store_vector(scores, 0, tile[row - start])
            # Unsigned indices let numba skip its handling of negative ones.
            best_direct, best_transposed, unsigned_row = np.uint64(0), np.uint64(4), np.uint64(row)
            for index in range(1, 4):
                best_direct = np.uint64(index) if scores[index] > scores[best_direct] else best_direct
                is_better = scores[index + 4] > scores[best_transposed]
                best_transposed = np.uint64(index + 4) if is_better else best_transposed
            x, y = center_distances[row, 0], center_distances[row, 1]
            # The scores of a uniform patch are tied, so its position decides.
            is_tied = scores[best_transposed] == scores[best_direct]
            should_transpose = (scores[best_transposed] > scores[best_direct]) | (is_tied & (y > x))
            center_distances[row, 0], center_distances[row, 1] = (y, x) if should_transpose else (x, y)
            best = best_transposed if should_transpose else best_direct
            for column in range(length):
                canonical[unsigned_row, column] = vectors[unsigned_row, permutations[best, column]]
    return canonical
