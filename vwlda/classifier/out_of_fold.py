"""Out-of-fold predictions for the training images.

The final classifier reproduces the labels that it was trained on, so its output for a training image is
uninformative. The model file therefore stores what the classifier predicts with that image's group left out, and
inference substitutes this prediction whenever it recognizes the image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from vwlda.core.hashing import find_sorted_keys
from vwlda.core.serialization import Storable

# The number of class probabilities that are stored per image. The other classes divide the remainder equally.
MAX_STORED_CLASSES = 32


class TopKPredictions(NamedTuple):
    """The k = min(n_classes, MAX_STORED_CLASSES) highest class probabilities of a subset of images."""

    image_indices: np.ndarray  # (n_images,)
    class_indices: np.ndarray  # uint16 (n_images, k), in order of decreasing probability
    probabilities: np.ndarray  # float32 (n_images, k)

    @classmethod
    def from_probabilities(cls, image_indices: np.ndarray, probabilities: np.ndarray) -> "TopKPredictions":
        class_indices = np.argsort(-probabilities, axis=1, kind="stable")[:, :MAX_STORED_CLASSES]
        top_probabilities = np.take_along_axis(probabilities, class_indices, 1)
        return cls(image_indices, class_indices.astype(np.uint16), top_probabilities.astype(np.float32))

    @classmethod
    def from_chunks(cls, chunks: Sequence["TopKPredictions"]) -> "TopKPredictions":
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))

    def select_rows(self, rows: np.ndarray) -> "TopKPredictions":
        return TopKPredictions(*(array[rows] for array in self))

    def to_dense_probabilities(self, n_classes: int) -> np.ndarray:
        """Return float64 (n_images, n_classes) probabilities whose rows sum to 1."""
        remainders = (1 - self.probabilities.sum(axis=1, dtype=np.float64)).clip(0)
        n_omitted = max(n_classes - self.probabilities.shape[1], 1)
        dense = np.repeat((remainders / n_omitted)[:, None], n_classes, axis=1)
        np.put_along_axis(dense, self.class_indices, self.probabilities, 1)
        return dense / dense.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class OutOfFoldPredictions(Storable):
    """A lookup table from the key of a training image to its `TopKPredictions` row and its unknown score."""

    image_keys: np.ndarray  # uint64, sorted
    class_indices: np.ndarray
    probabilities: np.ndarray
    unknown_scores: np.ndarray  # NaN for an image that the detector was not fitted to

    STORED_KEYS: ClassVar = {
        "image_keys": "keys",
        "class_indices": "classes",
        "probabilities": "chances",
        "unknown_scores": "unknown_scores",
    }

    @classmethod
    def from_predictions(
        cls, predictions: TopKPredictions, image_keys: np.ndarray, groups: np.ndarray, unknown_scores: np.ndarray
    ) -> "OutOfFoldPredictions":
        """Build the table. `image_keys`, `groups` and `unknown_scores` have an entry for every training image.

        A key that occurs in several groups is ambiguous, and is omitted.
        """
        key_group_pairs = np.unique(np.column_stack([image_keys, groups.astype(np.uint64)]), axis=0)
        unique_keys, n_groups = np.unique(key_group_pairs[:, 0], return_counts=True)
        is_unambiguous = np.isin(image_keys[predictions.image_indices], unique_keys[n_groups == 1])
        predictions = predictions.select_rows(is_unambiguous)
        sorted_keys, first_rows = np.unique(image_keys[predictions.image_indices], return_index=True)
        image_indices, class_indices, probabilities = predictions.select_rows(first_rows)
        return cls(sorted_keys, class_indices, probabilities, unknown_scores[image_indices])

    def find_predictions(self, image_keys: np.ndarray) -> tuple[TopKPredictions, np.ndarray]:
        """Return the predictions and unknown scores of the stored keys. Image indices refer to `image_keys`."""
        is_stored, rows = find_sorted_keys(self.image_keys, image_keys)
        predictions = TopKPredictions(np.flatnonzero(is_stored), self.class_indices[rows], self.probabilities[rows])
        return predictions, self.unknown_scores[rows]

    def validate_arrays(self, n_classes: int) -> None:
        """Raise ValueError unless the shapes, dtypes and values are valid for `n_classes` classes."""
        shape = (len(self.image_keys), min(n_classes, MAX_STORED_CLASSES))
        if not (
            self.image_keys.shape == self.unknown_scores.shape == shape[:1]
            and self.class_indices.shape == self.probabilities.shape == shape
            and (self.image_keys.dtype, self.class_indices.dtype) == (np.uint64, np.uint16)
            and (self.class_indices < n_classes).all()
            and (self.probabilities >= 0).all()
        ):
            raise ValueError(f"classifier/out_of_fold has invalid shapes, dtypes or values for {n_classes} classes")
