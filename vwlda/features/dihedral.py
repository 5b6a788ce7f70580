"""The dihedral group D4 (four rotations and their reflections), acting on images, positions and descriptors.

With `--orientation any`, it makes feature extraction and quantization invariant to these eight transforms.
"""

from typing import NamedTuple

import numpy as np


def build_dihedral_permutations(mirror: np.ndarray, transpose: np.ndarray) -> np.ndarray:
    """Return the (8, vector_length) permutations that the transforms of a patch apply to its descriptor.

    They are generated from the permutations for a left-right `mirror` and for a `transpose`. The row index is
    `is_mirrored + 2 * is_flipped + 4 * is_transposed`.
    """
    flip = transpose[mirror][transpose]
    untransposed = np.array([np.arange(len(mirror)), mirror, flip, mirror[flip]])
    return np.concatenate([untransposed, untransposed[:, transpose]])


class DihedralTransform(NamedTuple):
    """An element of D4: a left-right mirror, a top-bottom flip and a transpose, each optional, in that order."""

    is_mirrored: bool = False
    is_flipped: bool = False
    is_transposed: bool = False

    @classmethod
    def find_canonical_transform(cls, gray: np.ndarray) -> "DihedralTransform":
        """Return the transform after which `gray` is landscape, with its intensity centroid in the lower right.

        A square image is transposed if its centroid is further from the center in y than in x. The moments are
        integers, so they are exact in every orientation.
        """
        height, width = gray.shape
        x_moment = int(gray.sum(axis=0, dtype=np.int64) @ np.arange(1 - width, width, 2))
        y_moment = int(gray.sum(axis=1, dtype=np.int64) @ np.arange(1 - height, height, 2))
        return cls(x_moment < 0, y_moment < 0, (height, abs(y_moment)) > (width, abs(x_moment)))

    def transform_image(self, pixels: np.ndarray) -> np.ndarray:
        """Apply the transform to the first two axes of `pixels`, and return a C-contiguous array."""
        pixels = pixels[:: -1 if self.is_flipped else 1, :: -1 if self.is_mirrored else 1]
        return np.ascontiguousarray(pixels.swapaxes(0, 1) if self.is_transposed else pixels)

    def restore_positions(self, positions: np.ndarray) -> np.ndarray:
        """Apply the inverse transform to (n, 2) `positions`, which are (x, y) in the unit square."""
        positions = positions[:, ::-1] if self.is_transposed else positions
        return np.ascontiguousarray(np.where([self.is_mirrored, self.is_flipped], 1 - positions, positions))

    def restore_vectors(self, vectors: np.ndarray, permutations: np.ndarray) -> np.ndarray:
        """Apply the inverse transform to descriptors, given their `permutations` from `build_dihedral_permutations`."""
        permutation = permutations[self.is_mirrored + 2 * self.is_flipped + 4 * self.is_transposed]
        return vectors.take(np.argsort(permutation), axis=1)
