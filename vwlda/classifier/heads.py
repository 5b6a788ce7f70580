"""Prediction with the trained regressions. A head's logits are a sum of one linear term per feature.

There are several heads, each for a subset of the features. They show users what each feature contributes, and let a
word table that lacks a feature be classified. The words and the Fisher vectors enter directly. The other features
enter through their RBF similarities to a set of training images, the landmarks.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap

import numpy as np
from scipy.special import softmax

from vwlda.classifier.features import FISHER_FEATURE_NAME, N_PYRAMID_CELLS, FeatureArrays, compute_inverse_norms
from vwlda.core.corpus import compute_offsets
from vwlda.core.int16_gemm import PackedMatrix
from vwlda.core.linalg import normalize_rows

# In order of preference. The last two are also reported separately.
HEAD_NAMES = ("all", "parts_and_words", "words", "parts")
LINEAR_FEATURE_NAMES = ("words", FISHER_FEATURE_NAME)
# "axes" is the projection of the Fisher vector by `FisherPCA`.
RBF_FEATURE_NAMES = ("parts", "regions", "axes")
_PCA_DIRECTIONS_KEY = "axes/directions"

ArrayShapes = dict[str, tuple[int, ...]]


def compute_landmark_similarities(rows: np.ndarray, landmarks: np.ndarray, gamma: float) -> np.ndarray:
    """Return exp(-gamma |x - l|^2 / 2) for each of the `rows` x, once normalized, and each unit-length landmark l."""
    return np.exp(np.float32(gamma) * (normalize_rows(rows.astype(np.float32, copy=False)) @ landmarks.T - 1))


@dataclass(frozen=True)
class ClassifierHeads:
    """The weights of all heads, under their keys in the model file.

    "<head>/<feature>" is an (n_columns, n_classes) weight matrix, and "<head>/constant" is the intercept.
    "<feature>/landmarks" and "<feature>/gamma" define an RBF kernel. The other "axes/*" keys belong to `FisherPCA`.
    """

    arrays: dict[str, np.ndarray]

    def predict_probabilities(self, features: FeatureArrays) -> dict[str, np.ndarray]:
        """Return (n_images, n_classes) probabilities for each head whose `features` are present, preferred first."""
        products: dict[str, np.ndarray] = {}  # by the key of the weight matrix
        for name, (weights, columns_by_key) in self._packed_linear_weights.items():
            rows = PackedMatrix.from_bytes(features[name], name == FISHER_FEATURE_NAME) if name in features else None
            if rows and rows.n_columns == weights.n_columns:
                stacked = rows.multiply_transposed(weights) * compute_inverse_norms(rows.squared_norms)[:, None]
                products |= {key: stacked[:, columns] for key, columns in columns_by_key.items()}
        if _PCA_DIRECTIONS_KEY in products:
            coordinates = products[_PCA_DIRECTIONS_KEY] * self.arrays["axes/scales"] - self.arrays["axes/centre"]
            features = features | {"axes": coordinates}
        for name in RBF_FEATURE_NAMES:
            if name in features and f"{name}/landmarks" in self.arrays:
                landmarks, gamma = self.arrays[f"{name}/landmarks"], self.arrays[f"{name}/gamma"].item()
                similarities = compute_landmark_similarities(features[name], landmarks, gamma)
                products |= {key: similarities @ self.arrays[key] for key in self._list_weight_keys(name)}
        probabilities_by_head = {}
        for head in HEAD_NAMES:
            keys = [f"{head}/{name}" for name in self._list_feature_names(head)]
            if keys and all(key in products for key in keys):
                intercept = self.arrays[f"{head}/constant"].astype(np.float64)
                probabilities_by_head[head] = softmax(sum(products[key] for key in keys) + intercept, axis=1)
        return probabilities_by_head

    def _list_weight_keys(self, feature_name: str) -> list[str]:
        """Return the keys of the stored matrices that multiply this feature."""
        pca_keys = [_PCA_DIRECTIONS_KEY] if feature_name == FISHER_FEATURE_NAME else []
        return [key for key in [f"{head}/{feature_name}" for head in HEAD_NAMES] + pca_keys if key in self.arrays]

    def _list_feature_names(self, head: str) -> list[str]:
        return [name for name in RBF_FEATURE_NAMES + LINEAR_FEATURE_NAMES if f"{head}/{name}" in self.arrays]

    @cached_property
    def _packed_linear_weights(self) -> dict[str, tuple[PackedMatrix, dict[str, slice]]]:
        """For each linear feature, all its weight matrices stacked, and the output columns of each matrix by key.

        These features are long, and stacking the matrices lets one pass over them serve all heads.
        """
        packed_weights = {}
        for name in LINEAR_FEATURE_NAMES:
            if keys := self._list_weight_keys(name):
                matrices = [self.arrays[key].T for key in keys]
                columns = starmap(slice, pairwise(compute_offsets(list(map(len, matrices)))))
                packed_weights[name] = PackedMatrix.from_weights(*matrices), dict(zip(keys, columns, strict=True))
        return packed_weights

    def has_spatial_pyramid(self, n_words: int) -> bool:
        """Return whether the heads were trained on the word counts of each pyramid cell."""
        return len(self.arrays["words/words"]) > n_words

    def get_expected_shapes(self, n_parts: int, n_words: int, n_fisher_bytes: int, n_classes: int) -> ArrayShapes:
        """Return the required shape of each array, by key.

        `n_fisher_bytes` is 0 if it is unknown, as for a model fitted to a word table that has no codebook.
        """
        n_fisher_values = 2 * n_fisher_bytes or len(self.arrays.get(f"all/{FISHER_FEATURE_NAME}", ()))
        n_cells = N_PYRAMID_CELLS if self.has_spatial_pyramid(n_words) else 0
        n_weight_rows = {"words": n_words * (1 + n_cells), FISHER_FEATURE_NAME: n_fisher_values}
        n_axes = len(self.arrays.get("axes/scales", ()))
        shapes: ArrayShapes = {}
        if "all/axes" in self.arrays or _PCA_DIRECTIONS_KEY in self.arrays:
            shapes = {_PCA_DIRECTIONS_KEY: (n_fisher_values, n_axes), "axes/scales": (n_axes,)}
            shapes["axes/centre"] = (n_axes,)
        for name, n_columns in {"parts": n_parts, "regions": N_PYRAMID_CELLS * n_parts, "axes": n_axes}.items():
            if self._list_weight_keys(name):
                n_weight_rows[name] = len(self.arrays[f"{name}/landmarks"])
                shapes |= {f"{name}/landmarks": (n_weight_rows[name], n_columns), f"{name}/gamma": ()}
        shapes["parts/parts"] = (len(self.arrays["parts/landmarks"]), n_classes)
        for head in HEAD_NAMES:
            for name in self._list_feature_names(head):
                shapes |= {f"{head}/{name}": (n_weight_rows[name], n_classes), f"{head}/constant": (n_classes,)}
        return shapes
