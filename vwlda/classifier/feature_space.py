"""The kernels that the ridge regression is trained on.

For each feature and each block of training images, a `KernelBlock` provides the Gram matrix and the products with
the feature matrix. Words and Fisher vectors use a linear kernel. Part proportions and the principal components of
the Fisher vectors use an RBF kernel, whose landmarks are the images of the main block.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from vwlda.classifier.features import FISHER_FEATURE_NAME, RowStore, StoredFeatures, compute_inverse_norms
from vwlda.classifier.heads import LINEAR_FEATURE_NAMES, compute_landmark_similarities
from vwlda.classifier.ridge import TrainingBlock, compute_inverse_cholesky
from vwlda.classifier.training_set import TrainingSet
from vwlda.core.int16_gemm import compute_gram_matrix
from vwlda.core.linalg import normalize_rows
from vwlda.core.parallel import Executor, split_range
from vwlda.core.pca import compute_randomized_pca
from vwlda.core.serialization import Arrays, Storable
from vwlda.encoding.fisher_vector import unpack_fisher_vectors

N_FISHER_PCA_AXES = 128
# With fewer images, the principal axes are too noisy to improve accuracy.
MIN_IMAGES_FOR_PCA = 400
# By feature name. Two images at the mean squared distance have the similarity exp(-scale).
RBF_GAMMA_SCALES = {"parts": 1.5, "axes": 2.0}
# The number of columns that one task converts to float32.
_COLUMN_CHUNK_SIZE = 4096


class LinearKernelBlock:
    """A linear kernel on L2-normalized rows. The rows stay uint8, and are converted to float32 in column chunks."""

    def __init__(self, feature_name: str, rows: np.ndarray, executor: Executor) -> None:
        self._rows, self._executor = rows, executor
        self._is_4bit = feature_name == FISHER_FEATURE_NAME
        gram = compute_gram_matrix(rows, self._is_4bit, executor)
        self._inverse_norms = compute_inverse_norms(gram.diagonal())[:, None]
        self.gram = np.multiply(gram, self._inverse_norms * self._inverse_norms.T, out=gram)

    def _map_column_chunks(self, function: Callable[[np.ndarray, slice], np.ndarray]) -> Iterator[np.ndarray]:
        """Yield `function(chunk, columns)` for consecutive float32 column chunks of the unnormalized rows."""
        values_per_byte = 2 if self._is_4bit else 1

        def process_chunk(byte_columns: slice) -> np.ndarray:
            chunk = self._rows[:, byte_columns]
            chunk = unpack_fisher_vectors(np.ascontiguousarray(chunk)) if self._is_4bit else chunk.astype(np.float32)
            return function(chunk, slice(values_per_byte * byte_columns.start, values_per_byte * byte_columns.stop))

        chunk_slices = split_range(self._rows.shape[1], _COLUMN_CHUNK_SIZE // values_per_byte)
        return self._executor.map_tasks(process_chunk, chunk_slices)

    def apply_weights(self, weights: np.ndarray) -> np.ndarray:
        return sum(self._map_column_chunks(lambda chunk, columns: chunk @ weights[columns])) * self._inverse_norms

    def compute_primal_weights(self, duals: np.ndarray) -> np.ndarray:
        scaled_duals = np.ascontiguousarray((duals * self._inverse_norms).T, np.float32)
        return np.concatenate(list(self._map_column_chunks(lambda chunk, _: (scaled_duals @ chunk).T)))


class Landmarks:
    """The main block under an RBF kernel. Its images are the landmarks, and each has one row of weights."""

    def __init__(self, rows: np.ndarray, gamma_scale: float) -> None:
        self.points = normalize_rows(rows.astype(np.float32, copy=False))
        # For unit vectors, 1 - |mean|^2 is half the mean squared distance between two of them.
        self.gamma = gamma_scale / max(1 - float((self.points.mean(axis=0) ** 2).sum()), 0.01)
        self.gram = compute_landmark_similarities(self.points, self.points, self.gamma)

    @cached_property
    def whitening(self) -> np.ndarray:
        """The matrix that maps similarities to the landmarks to Nystroem features."""
        return compute_inverse_cholesky(self.gram.astype(np.float64), 0.01).astype(np.float32)

    def apply_weights(self, weights: np.ndarray) -> np.ndarray:
        return self.gram @ weights

    def compute_primal_weights(self, duals: np.ndarray) -> np.ndarray:
        return duals


class NystroemBlock:
    """An extra block under the Nystroem approximation (Williams and Seeger, 2001) of the kernel of `landmarks`."""

    def __init__(self, rows: np.ndarray, landmarks: Landmarks) -> None:
        self._similarities = compute_landmark_similarities(rows, landmarks.points, landmarks.gamma)
        self._whitening = landmarks.whitening
        self._features = self._similarities @ self._whitening
        self.gram = self._features @ self._features.T

    def apply_weights(self, weights: np.ndarray) -> np.ndarray:
        return self._similarities @ weights

    def compute_primal_weights(self, duals: np.ndarray) -> np.ndarray:
        return self._whitening @ (self._features.T @ duals)


@dataclass(frozen=True)
class FisherPCA(Storable):
    """Whitened PCA of the normalized Fisher vectors, which gives the feature "axes".

    In the full space, all images are nearly equidistant. An RBF kernel adds to the linear one only in this subspace.
    """

    directions: np.ndarray  # int8 (n_fisher_values, n_axes)
    scales: np.ndarray  # (n_axes,): the value of one unit of `directions`
    center: np.ndarray  # (n_axes,): the projection of the mean

    STORED_KEYS: ClassVar = {"directions": "axes/directions", "scales": "axes/scales", "center": "axes/centre"}

    @staticmethod
    def fit(fisher_block: LinearKernelBlock, groups: np.ndarray) -> tuple["FisherPCA", np.ndarray]:
        """Fit by kernel PCA. Return the projection, and the (n_images, n_axes) coordinates of the block's images.

        The coordinates exclude the similarities within each of the `groups`, since new images have no such term.
        """
        means = fisher_block.gram.mean(axis=0)
        centered = fisher_block.gram - means - means[:, None] + means.mean()
        # With the Gram matrix as the samples, the axes are its eigenvectors and the variances are eigenvalue^2 / n.
        rng = np.random.default_rng(0)
        eigenvectors, variances = compute_randomized_pca(centered, N_FISHER_PCA_AXES, rng, N_FISHER_PCA_AXES // 2)
        duals = eigenvectors / np.sqrt(variances * len(centered)).clip(0.1)
        duals -= duals.mean(axis=0)

        directions = fisher_block.compute_primal_weights(duals)
        scales = np.abs(directions).max(axis=0).clip(1e-20) / 127
        pca = FisherPCA((directions / scales).round().astype(np.int8, order="C"), scales, means @ duals)
        centered[np.equal.outer(groups, groups)] = 0
        return pca, centered @ duals

    def project_rows(self, fisher_block: LinearKernelBlock) -> np.ndarray:
        """Return the (n_images, n_axes) coordinates of a block that the axes were not fitted to."""
        return fisher_block.apply_weights(self.directions * self.scales) - self.center


class FeatureSpace:
    """Builds the kernels of the training blocks. The main block determines the PCA axes and the landmarks.

    The constructor does the expensive work, which needs no topic model and can run while one is fitted.
    `add_part_features` must be called before the blocks are used.
    """

    def __init__(self, features: StoredFeatures, training_set: TrainingSet, seed: int, executor: Executor) -> None:
        self._features, self._executor = dict(features), executor
        self.main_indices, self.extra_block_indices = training_set.split_into_blocks(seed)
        self._main_linear_blocks = self._build_linear_blocks(self.main_indices)
        self._landmarks: dict[str, Landmarks] = {}
        self._fisher_pca: FisherPCA | None = None
        fisher_block = self._main_linear_blocks.get(FISHER_FEATURE_NAME)
        if fisher_block and len(self.main_indices) >= MIN_IMAGES_FOR_PCA:
            self._fisher_pca, coordinates = FisherPCA.fit(fisher_block, training_set.groups[self.main_indices])
            self._landmarks["axes"] = Landmarks(coordinates, RBF_GAMMA_SCALES["axes"])

    def add_part_features(self, part_features: RowStore) -> None:
        """Add the output of `compute_part_features`, with one row for each training image."""
        self._features["parts"] = part_features
        self._landmarks["parts"] = Landmarks(part_features[self.main_indices], RBF_GAMMA_SCALES["parts"])

    @property
    def main_block(self) -> TrainingBlock:
        return {**self._main_linear_blocks, **self._landmarks}

    def _build_linear_blocks(self, image_indices: np.ndarray) -> dict[str, LinearKernelBlock]:
        names = [name for name in LINEAR_FEATURE_NAMES if name in self._features]
        return {name: LinearKernelBlock(name, self._features[name][image_indices], self._executor) for name in names}

    def build_extra_block(self, image_indices: np.ndarray) -> TrainingBlock:
        """Load the features of one entry of `extra_block_indices`, and compute their kernels."""
        linear_blocks = self._build_linear_blocks(image_indices)
        rbf_rows = {"parts": self._features["parts"][image_indices]}
        if self._fisher_pca:
            rbf_rows["axes"] = self._fisher_pca.project_rows(linear_blocks[FISHER_FEATURE_NAME])
        landmarks = [self._landmarks[name] for name in rbf_rows]
        rbf_blocks = self._executor.map_tasks(NystroemBlock, rbf_rows.values(), landmarks)
        return {**linear_blocks, **dict(zip(rbf_rows, rbf_blocks, strict=True))}

    def to_arrays(self) -> Arrays:
        """Return the PCA and the landmarks under the keys that `ClassifierHeads` reads."""
        arrays = self._fisher_pca.to_arrays() if self._fisher_pca else {}
        for name, landmarks in self._landmarks.items():
            arrays |= {f"{name}/landmarks": landmarks.points, f"{name}/gamma": np.array(landmarks.gamma)}
        return arrays
