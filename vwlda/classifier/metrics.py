"""Classification metrics, for cross-validation results and for the summary of predictions on labelled images."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def compute_expected_calibration_error(confidence: np.ndarray, is_correct: np.ndarray, n_bins: int = 15) -> float:
    """Return the mean of |confidence - accuracy| over `n_bins` equal-width confidence bins, weighted by bin size."""
    bins = np.minimum((confidence * n_bins).astype(int), n_bins - 1)
    return float(np.abs(np.bincount(bins, confidence - is_correct, n_bins)).sum() / len(confidence))


def compute_accuracy_metrics(labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Return the overall, mean per-class and per-class accuracy of class indices. An accuracy of no images is None."""
    is_correct = predicted == labels
    n_images, n_correct = (np.bincount(subset, minlength=len(classes)) for subset in (labels, labels[is_correct]))
    recalls = n_correct[n_images > 0] / n_images[n_images > 0]
    return {
        "accuracy": float(is_correct.mean()) if len(labels) else None,
        "mean_class_accuracy": float(recalls.mean()) if len(labels) else None,
        "per_class": {
            name: {"n_images": total, "accuracy": correct / total if total else None}
            for name, total, correct in zip(classes, n_images.tolist(), n_correct.tolist(), strict=True)
        },
    }


def compute_classification_metrics(
    labels: np.ndarray, predicted: np.ndarray, confidence: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    """Return accuracy, precision, calibration error and the confusion matrix for arrays of class names.

    `predicted` is None for an image without a prediction. Such an image counts as misclassified, as does one whose
    label is not in `classes`. The confusion matrix has a row per true class and a column per predicted class.
    """
    names = [*classes, *sorted(set(labels) - set(classes))]
    index_by_name = {name: index for index, name in enumerate([*names, None])}
    true_indices = np.array([index_by_name[name] for name in labels])
    predicted_indices = np.array([index_by_name[name] for name in predicted])
    confusion = np.zeros((len(names), len(names) + 1), np.int64)  # The last column counts the missing predictions.
    np.add.at(confusion, (true_indices, predicted_indices), 1)
    metrics = compute_accuracy_metrics(true_indices, predicted_indices, names)
    n_correct, n_predicted = confusion.diagonal().tolist(), confusion.sum(axis=0).tolist()
    for index, name in enumerate(names):
        metrics["per_class"][name]["precision"] = n_correct[index] / n_predicted[index] if n_predicted[index] else None
    return {
        "accuracy": metrics["accuracy"],
        "mean_class_accuracy": metrics["mean_class_accuracy"],
        "calibration_error": compute_expected_calibration_error(confidence, labels == predicted),
        "n_images": len(labels),
        "n_unanswered": n_predicted[-1],
        "classes": names,
        "per_class": metrics["per_class"],
        "confusion_matrix": confusion[:, :-1].tolist(),
    }
