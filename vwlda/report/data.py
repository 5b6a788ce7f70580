"""The analysis results that the pipeline passes to the report, and the arrays derived from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vwlda import limits
from vwlda.analysis.checks import CheckResult
from vwlda.analysis.clusters import ImageClusters
from vwlda.analysis.inference import InferenceResult
from vwlda.analysis.neighbors import select_top_k
from vwlda.io.formats.model_file import ModelFile
from vwlda.models.evaluation.recovery import PartRecovery
from vwlda.report.packing import MISSING_INDEX


@dataclass(frozen=True)
class ReportData:
    """The results of one model on one data set. Arrays have one row per image unless stated otherwise."""

    model_file: ModelFile
    window_results: InferenceResult  # One row per window of a large raster, and one per other image.
    checks: CheckResult
    clusters: ImageClusters | None  # None if no image has words.
    recovery: PartRecovery | None = None  # None unless the data set has ground-truth parts.

    @cached_property
    def image_results(self) -> InferenceResult:
        return self.window_results.aggregate_by_image()

    @cached_property
    def has_words(self) -> np.ndarray:
        return self.image_results.token_counts > 0

    @cached_property
    def classes(self) -> list[str]:
        """The model's class names, followed by those that occur only in the data set."""
        new_classes = sorted(set(self.image_results.rows.classes) - set(self.model_file.classes))
        return [*self.model_file.classes, *new_classes][: limits.MAX_CLASSES]

    @cached_property
    def labels(self) -> np.ndarray:
        """Each image's label as an index into `classes`, or `MISSING_INDEX`."""
        return self.image_results.rows.encode_labels(self.classes)

    @cached_property
    def predicted_labels(self) -> np.ndarray:
        """Each image's most probable class, or `MISSING_INDEX` without words or without a classifier."""
        if not self.image_results.head_probabilities:
            return np.full(len(self.has_words), MISSING_INDEX)
        return np.where(self.has_words, self.image_results.probabilities.argmax(axis=1), MISSING_INDEX)

    @cached_property
    def test_indices(self) -> np.ndarray:
        """The indices of the images that count toward accuracy, by descending confidence."""
        if not self.image_results.metrics:
            return np.empty(0, np.intp)
        indices = np.flatnonzero(self.image_results.is_scored & (self.labels != MISSING_INDEX))
        return indices[select_top_k(self.image_results.probabilities[indices].max(axis=1), len(indices))]

    @cached_property
    def misclassified_indices(self) -> np.ndarray:
        """The `test_indices` whose prediction is wrong."""
        return self.test_indices[self.labels[self.test_indices] != self.predicted_labels[self.test_indices]]

    @cached_property
    def label_mismatches(self) -> np.ndarray:
        """The indices of the images whose label differs from their prediction, including training images."""
        is_comparable = (self.labels != MISSING_INDEX) & (self.predicted_labels != MISSING_INDEX)
        return np.flatnonzero(is_comparable & (self.labels != self.predicted_labels))

    def sum_by_object(self, part_values: np.ndarray) -> np.ndarray:
        """Sum the (n, n_parts) `part_values` over the parts of each object, which gives (n, n_objects)."""
        dendrogram = self.model_file.segmenter.dendrogram
        return part_values @ np.eye(dendrogram.n_objects, dtype=np.float32)[dendrogram.part_to_object]

    def compute_mean_proportions(self, category_ids: np.ndarray, n_categories: int) -> np.ndarray:
        """Return the (n_categories, n_parts) mean part proportions of each category's images that have words."""
        means = np.zeros((n_categories, self.model_file.model.n_parts))
        for category in np.unique(category_ids[self.has_words & (category_ids != MISSING_INDEX)]):
            means[category] = self.image_results.proportions[self.has_words & (category_ids == category)].mean(axis=0)
        return means
