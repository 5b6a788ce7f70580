"""Image embeddings: uncentered PCA of the Fisher vector or, if there is none, of the word histogram.

A sample X of unit rows has far fewer rows than columns, so the axes are computed from its Gram matrix: with
X X' = U L U', they are X' U L^(-1/2). The rows are not centered, because relative to the sample mean all images from
another day or camera would point in the same direction. The first axis is therefore close to that mean, and it is
scaled down so that it carries no more variance than all other axes together.

The words of images without an upright orientation are invariant to rotations by 90 degrees, but not to smaller ones: a
rotated harbor would be more similar to an equally rotated airport than to other harbors. The component of the embedding
that a linear regression predicts from the dominant edge orientation is therefore subtracted.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import cv2
import numpy as np

from vwlda.core.corpus import Corpus, compute_grid_cells
from vwlda.core.hashing import hash_words
from vwlda.core.int16_gemm import PackedMatrix, compute_gram_matrix
from vwlda.core.linalg import normalize_rows
from vwlda.core.parallel import Executor, split_range
from vwlda.core.pca import compute_pca
from vwlda.core.serialization import Storable
from vwlda.encoding.fisher_vector import unpack_fisher_vectors
from vwlda.errors import VwldaError
from vwlda.images.thumbnail import convert_thumbnail_to_gray

IMAGE_EMBEDDING_DIM = 96
EMBEDDING_PCA_SAMPLE_SIZE = 640  # images. A larger sample does not improve retrieval.
# The stored name of each input feature, best first, with the data set column that it needs. "moments" is the Fisher
# vector, "bands" is one word histogram per horizontal strip, and "words" is a single word histogram.
EMBEDDING_FEATURE_COLUMNS = {"moments": "fisher_vectors", "bands": "positions", "words": None}
_N_HORIZONTAL_STRIPS = 3
_MAX_EMBEDDING_HASH_BINS = 4096  # A larger vocabulary is hashed into this many histogram bins.
_COLUMN_BLOCK_SIZE = 2048
_MIN_ORIENTATION_SAMPLE_SIZE = 50  # images needed for the regression on edge orientation


def compute_word_histograms(corpus: Corpus, n_bins: int, n_strips: int = 1) -> np.ndarray:
    """Return float32 (n_images, n_strips * n_bins) counts per horizontal strip. Word k is in bin k mod `n_bins`."""
    strips = corpus.image_indices * n_strips
    if n_strips > 1:
        assert corpus.positions is not None
        strips += compute_grid_cells(corpus.positions, 1, n_strips)
    counts = np.bincount(strips * n_bins + hash_words(corpus.words, n_bins), minlength=len(corpus) * n_strips * n_bins)
    return counts.reshape(len(corpus), n_strips * n_bins).astype(np.float32)


def compute_embedding_features(feature_name: str, corpus: Corpus, fisher_vectors: np.ndarray | None) -> np.ndarray:
    """Return the uint8 input rows of `EmbeddingPCA`: packed Fisher vectors, or square roots of word histograms."""
    if feature_name == "moments":
        assert fisher_vectors is not None
        return fisher_vectors
    n_strips = _N_HORIZONTAL_STRIPS if feature_name == "bands" else 1
    histograms = compute_word_histograms(corpus, min(corpus.n_words, _MAX_EMBEDDING_HASH_BINS), n_strips)
    return quantize_rows_to_int8(np.sqrt(histograms)).view(np.uint8)


def get_embedding_columns(feature_name: str, needs_orientation: bool | np.bool_ = False) -> frozenset[str]:
    """Return the data set columns, besides the words, that an embedding of `feature_name` needs."""
    columns = EMBEDDING_FEATURE_COLUMNS[feature_name], "thumbnails" if needs_orientation else None
    return frozenset(filter(None, columns))


def compute_edge_orientations(thumbnails: np.ndarray) -> np.ndarray:
    """Return (n_images, 3): s cos 4a, s cos 8a and s.

    Here a is the dominant gradient orientation modulo 90 degrees, and s^2, from 0 to 1, is its coherence.
    """
    gray = np.stack([convert_thumbnail_to_gray(thumbnail)[..., 0] for thumbnail in thumbnails])
    stacked = gray.reshape(-1, gray.shape[2])
    dx, dy = (cv2.Scharr(stacked, cv2.CV_32F, *order).reshape(gray.shape)[:, 1:-1, 1:-1] for order in ((1, 0), (0, 1)))
    gradients = dx + 1j * dy
    weights = np.abs(gradients) + np.float32(1e-3)
    # The fourth power of a unit complex number identifies directions that are 90 degrees apart.
    means = (np.square(np.square(gradients / weights)) * weights).sum(axis=(1, 2)) / weights.sum(axis=(1, 2))
    angles = np.angle(means)
    return np.sqrt(np.abs(means))[:, None] * np.column_stack([np.cos(angles), np.cos(2 * angles), np.ones_like(angles)])


def quantize_rows_to_int8(rows: np.ndarray) -> np.ndarray:
    """Scale each row to a maximum magnitude of 127, and round it. Only the direction of a row is preserved."""
    return (rows * (127 / np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-12))).round().astype(np.int8)


@dataclass(frozen=True)
class EmbeddingPCA(Storable):
    """The fitted projection from the rows of `compute_embedding_features` to embeddings."""

    feature_name: str  # a key of EMBEDDING_FEATURE_COLUMNS
    components: np.ndarray  # int8 (IMAGE_EMBEDDING_DIM, n_features): the directions of the axes
    component_scales: np.ndarray  # float32 (IMAGE_EMBEDDING_DIM,)
    n_samples: int  # the number of images that it was fitted to
    orientation_coefficients: np.ndarray  # float32 (2, IMAGE_EMBEDDING_DIM); zeros for upright images

    STORED_KEYS: ClassVar = {
        "feature_name": "basis",
        "components": "directions",
        "component_scales": "scales",
        "n_samples": "n_images",
        "orientation_coefficients": "by_tilt",
    }

    @classmethod
    def fit(cls, feature_name: str, sample: np.ndarray, orientations: np.ndarray, executor: Executor) -> Self:
        """Fit to `sample`, the feature rows of images that have words.

        `orientations` is the result of `compute_edge_orientations`, or zeros for upright images.
        """
        is_4bit = feature_name == "moments"
        gram = compute_gram_matrix(sample, is_4bit, executor)
        inverse_norms = 1 / np.sqrt(np.maximum(gram.diagonal(), 1e-12))
        eigenvectors, variances = compute_pca(gram * np.outer(inverse_norms, inverse_norms), IMAGE_EMBEDDING_DIM)
        nonzero = np.flatnonzero(variances > 1e-4)
        eigenvectors, variances, rank = eigenvectors[:, nonzero], variances[nonzero], len(nonzero)
        weights = np.pad(eigenvectors.T * inverse_norms, ((0, IMAGE_EMBEDDING_DIM - rank), (0, 0)))

        def compute_component_block(columns: slice) -> np.ndarray:
            block = np.ascontiguousarray(sample[:, columns])
            return weights @ (unpack_fisher_vectors(block) if is_4bit else block)

        blocks = executor.map_tasks(compute_component_block, split_range(sample.shape[1], _COLUMN_BLOCK_SIZE))
        components = quantize_rows_to_int8(np.hstack(list(blocks)))
        scales = np.ones(IMAGE_EMBEDDING_DIM, np.float32)
        scales[0] = np.sqrt(variances[1:].sum() / variances.max(initial=1)).clip(0.1, 1)
        coefficients = np.zeros((2, IMAGE_EMBEDDING_DIM), np.float32)
        if orientations.any() and len(sample) >= _MIN_ORIENTATION_SAMPLE_SIZE:
            # Having straight edges at all is informative. Coherence is thus a covariate whose effect is not subtracted.
            covariates = np.column_stack([orientations, orientations[:, 2] ** 2, np.ones(len(sample))])
            embeddings = normalize_rows(eigenvectors * np.sqrt(variances) * scales[:rank])
            coefficients[:, :rank] = np.linalg.lstsq(covariates, embeddings)[0][:2]
        return cls(feature_name, components, scales, len(sample), coefficients)

    @property
    def required_columns(self) -> frozenset[str]:
        """The data set columns that it needs besides the words."""
        return get_embedding_columns(self.feature_name, needs_orientation=self.orientation_coefficients.any())

    @cached_property
    def _packed_components(self) -> PackedMatrix:
        norms = np.sqrt(np.einsum("ij,ij->i", self.components, self.components, dtype=np.float32))
        row_scales = self.component_scales / np.maximum(norms, 1)
        return replace(PackedMatrix.from_weights(self.components), row_scales=row_scales)

    def compute_embeddings(self, features: np.ndarray, orientations: np.ndarray) -> np.ndarray:
        """Return int8 (n_images, IMAGE_EMBEDDING_DIM), for `features` and `orientations` as in `fit`."""
        packed = PackedMatrix.from_bytes(features, self.feature_name == "moments")
        if packed.n_columns != self.components.shape[1]:
            raise VwldaError("The input's Fisher vectors are not from the model's codebook. Pass the images instead.")
        embeddings = normalize_rows(packed.multiply_transposed(self._packed_components))
        return quantize_rows_to_int8(embeddings - orientations[:, :2] @ self.orientation_coefficients)
