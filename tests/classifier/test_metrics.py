"""Classification metrics."""

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from vwlda.classifier.metrics import compute_classification_metrics, compute_expected_calibration_error


def test_calibration_error_weights_bins_by_size():
    confidence, is_correct = np.array([0.9, 0.9, 0.5]), np.array([True, False, True])
    assert compute_expected_calibration_error(confidence, is_correct) == pytest.approx(1.3 / 3)


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_metrics_match_scikit_learn_with_unseen_classes_and_missing_predictions():
    rng = np.random.default_rng(0)
    labels = rng.choice(np.array(["a", "b", "z"], object), 99)
    predicted = rng.choice(np.array(["a", "b", "c", None]), 99)
    metrics = compute_classification_metrics(labels, predicted, np.ones(99), ["a", "b", "c"])
    predicted_names = [name or "none" for name in predicted]
    assert metrics["accuracy"] == (labels == predicted).mean()
    assert metrics["mean_class_accuracy"] == pytest.approx(balanced_accuracy_score(labels, predicted_names))
    assert metrics["confusion_matrix"] == confusion_matrix(labels, predicted_names, labels=metrics["classes"]).tolist()
    assert metrics["per_class"]["c"] == {"n_images": 0, "accuracy": None, "precision": 0}
