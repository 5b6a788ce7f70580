"""The report's JSON entries for classes: accuracy, spatial layout, confusion matrix and expected part proportions."""

from collections import Counter
from typing import Any

import numpy as np

from vwlda.io.formats.model_file import ModelFile
from vwlda.models.math.gaussian import LayoutEllipse
from vwlda.report.data import ReportData
from vwlda.report.packing import BASIS_POINT_SCALE, PackedArray, pack_top_k
from vwlda.report.parts import summarize_categories

# Limits on the totals over all classes.
_MAX_CONFUSION_CELLS = 4000
_MAX_ELLIPSES = 20_000
_MAX_PROFILE_ENTRIES = 100_000


def summarize_classes(data: ReportData) -> list[dict[str, Any]]:
    """Return the name, size, composition, test accuracy and layout ellipses of each class in `data.classes`."""
    metrics = data.image_results.metrics
    entries = summarize_categories(data, data.labels, len(data.classes))
    for name, entry in zip(data.classes, entries, strict=True):
        scores = metrics["per_class"].get(name, {}) if metrics else {}
        entry.update(name=name, testCount=scores.get("n_images", 0), accuracy=scores.get("accuracy"), ellipses=[])
    ellipse_counts: Counter[tuple[int, str]] = Counter()
    for ellipse in data.model_file.model.compute_layout_ellipses():
        key = ellipse.class_index, ellipse.component_type
        ellipse_counts[key] += 1
        if ellipse_counts[key] <= min(16, _MAX_ELLIPSES // (2 * len(entries))):
            entries[ellipse.class_index]["ellipses"].append(_serialize_ellipse(ellipse))
    return entries


def _serialize_ellipse(ellipse: LayoutEllipse) -> list[Any]:
    """Return [level, index, weight, x, y, sigma_1, sigma_2, angle].

    The level is "part" or "object". The sigmas are the standard deviations along the principal axes, and the angle is
    that of the first axis in degrees.
    """
    variances, axes = np.linalg.eigh(ellipse.covariance)
    angle = np.degrees(np.arctan2(axes[1, 0], axes[0, 0]))
    parameters = np.round([ellipse.weight, *ellipse.mean, *np.sqrt(variances.clip(0))], 3).tolist()
    return [ellipse.component_type, ellipse.index, *parameters, round(float(angle))]


def summarize_confusion_matrix(data: ReportData) -> list[dict[str, int]]:
    """Return the nonzero cells of the confusion matrix: the diagonal first, and otherwise by descending count."""
    labels, predictions = data.labels[data.test_indices], data.predicted_labels[data.test_indices]
    counts = Counter(zip(labels.tolist(), predictions.tolist(), strict=True))
    cells = sorted(counts, key=lambda cell: (cell[0] != cell[1], -counts[cell]))[:_MAX_CONFUSION_CELLS]
    return [{"label": label, "predicted": predicted, "count": counts[label, predicted]} for label, predicted in cells]


def pack_class_profiles(model_file: ModelFile) -> dict[str, PackedArray] | None:
    """Return the largest part proportions that the model expects in each class, or None if it has no classes.

    The page explains predictions with these profiles. They do not depend on the report's input.
    """
    if not model_file.classes:
        return None
    if model_file.model.is_classifier:
        profiles = model_file.model.compute_part_given_class()
    else:
        # The landmarks of the parts head are square roots of training proportions, whose classes it predicts well.
        assert model_file.classifier
        landmarks = model_file.classifier.arrays["parts/landmarks"]
        memberships = model_file.classifier.heads.predict_probabilities({"parts": landmarks})["parts"] ** 4 + 1e-30
        profiles = memberships.T @ landmarks**2 / memberships.sum(axis=0)[:, None]
    return pack_top_k(profiles, _MAX_PROFILE_ENTRIES // len(profiles), BASIS_POINT_SCALE)
