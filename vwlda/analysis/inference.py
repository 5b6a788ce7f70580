"""A model's predictions for a set of images, and the accuracy metrics that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from vwlda.classifier.metrics import compute_classification_metrics
from vwlda.classifier.open_set import cap_unknown_confidence
from vwlda.core.batch import ImageTable, average_by_image

_ARRAY_FIELDS = ("token_counts", "is_seen", "proportions", "unknown_score", "is_out_of_fold")


@dataclass(frozen=True)
class InferenceResult:
    """Part proportions and class probabilities. Each array has one row per row of `rows`: an image or a window."""

    rows: ImageTable
    token_counts: np.ndarray
    is_seen: np.ndarray  # whether the model or its codebook was trained on the image
    proportions: np.ndarray  # float32 (n_images, n_parts)
    classes: list[str]
    # The (n_images, n_classes) probabilities of each classifier head, best head first; empty without classes.
    head_probabilities: dict[str, np.ndarray]
    unknown_score: np.ndarray  # positive for an image that belongs to none of the classes
    is_out_of_fold: np.ndarray  # whether the probabilities of a training image come from a fit that excluded it

    @classmethod
    def from_chunks(cls, chunks: Sequence[Self]) -> Self:
        """Concatenate `chunks`. Only the heads that all of them have are retained."""
        arrays = {name: np.concatenate([getattr(chunk, name) for chunk in chunks]) for name in _ARRAY_FIELDS}
        head_probabilities = {
            head: np.concatenate([chunk.head_probabilities[head] for chunk in chunks])
            for head in chunks[0].head_probabilities
            if all(head in chunk.head_probabilities for chunk in chunks)
        }
        image_table = ImageTable.from_chunks([chunk.rows for chunk in chunks])
        return cls(image_table, classes=chunks[0].classes, head_probabilities=head_probabilities, **arrays)

    def select_rows(self, indices: np.ndarray) -> Self:
        arrays = {name: getattr(self, name)[indices] for name in _ARRAY_FIELDS}
        head_probabilities = {head: values[indices] for head, values in self.head_probabilities.items()}
        return replace(self, rows=self.rows.select_rows(indices), head_probabilities=head_probabilities, **arrays)

    def aggregate_by_image(self) -> Self:
        """Merge the windows of each large raster into one row. Averages are weighted by token count."""
        start_rows = self.rows.image_start_rows

        def average_windows(values: np.ndarray) -> np.ndarray:
            return average_by_image(self.rows, values, self.token_counts)

        return replace(
            self,
            rows=self.rows.aggregate_by_image(),
            token_counts=np.add.reduceat(self.token_counts, start_rows),
            is_seen=np.logical_or.reduceat(self.is_seen, start_rows),
            proportions=average_windows(self.proportions),
            head_probabilities={head: average_windows(values) for head, values in self.head_probabilities.items()},
            unknown_score=average_windows(self.unknown_score[:, None])[:, 0],
            is_out_of_fold=np.logical_or.reduceat(self.is_out_of_fold, start_rows),
        )

    @property
    def is_unknown(self) -> np.ndarray:
        return self.unknown_score > 0

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The probabilities of the best head, with the confidence of unknown images capped."""
        return cap_unknown_confidence(next(iter(self.head_probabilities.values())), self.is_unknown)

    def predict_labels(self, head: str | None = None) -> np.ndarray:
        """Return each image's most probable class name, or None if it has no words. `head` defaults to the best."""
        class_indices = (self.head_probabilities[head] if head else self.probabilities).argmax(axis=1)
        return np.array([*self.classes, None], object)[np.where(self.token_counts > 0, class_indices, -1)]

    @property
    def is_scored(self) -> np.ndarray:
        """A mask of the images that count toward accuracy: those that are labelled and were not trained on."""
        return self.rows.is_labelled & ~self.is_seen

    @cached_property
    def metrics(self) -> dict[str, Any] | None:
        """The classification metrics of the scored images, or None if there is no such image or no classifier."""
        is_scored, splits = self.is_scored, self.rows.splits
        if not (self.head_probabilities and is_scored.any()):
            return None
        metrics = {**self._compute_metrics(is_scored), "n_seen": int((self.rows.is_labelled & self.is_seen).sum())}
        for head in ("parts", "words"):
            if head in self.head_probabilities:
                metrics[f"{head}_alone"] = self._summarize_accuracy(is_scored, head)
        split_names = sorted(set(splits[is_scored]))
        metrics["by_split"] = {name: self._summarize_accuracy(is_scored & (splits == name)) for name in split_names}
        # The user's own split may have put near-duplicates of training images among the test images.
        group_ids = self.rows.duplicate_group_ids
        is_leaked = is_scored & np.isin(group_ids, group_ids[self.is_seen])
        if is_leaked.any():
            is_independent = is_scored & ~is_leaked
            metrics["n_near_copies"] = int(is_leaked.sum())
            metrics["without_near_copies"] = self._summarize_accuracy(is_independent) if is_independent.any() else None
        return metrics

    def _compute_metrics(self, mask: np.ndarray, head: str | None = None) -> dict[str, Any]:
        confidences = (self.head_probabilities[head] if head else self.probabilities)[mask].max(axis=1)
        predictions = self.predict_labels(head)[mask]
        return compute_classification_metrics(self.rows.labels[mask], predictions, confidences, self.classes)

    def _summarize_accuracy(self, mask: np.ndarray, head: str | None = None) -> dict[str, Any]:
        metrics = self._compute_metrics(mask, head)
        return {name: metrics[name] for name in ("accuracy", "mean_class_accuracy", "n_images")}


def fill_missing_splits(image_table: ImageTable, is_seen: np.ndarray) -> ImageTable:
    """Set each missing split to "train" if the model was trained on the image, and otherwise to "test"."""
    defaults = np.where(is_seen, "train", "test").tolist()
    splits = [split or default for split, default in zip(image_table.splits, defaults, strict=True)]
    return replace(image_table, splits=np.array(splits, object))
