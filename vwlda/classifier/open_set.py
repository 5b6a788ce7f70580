"""Open-set recognition: detection of images that belong to none of the training classes.

Class probabilities sum to 1 for any image, so they cannot express this. The unknown score is the larger of two
components, each standardized on out-of-fold training images, minus a threshold:

- The negated logit margin. An image of a class that was not trained on has no clear best class.
- The distance between the image's word histogram and the centroid of its predicted class, relative to that of the
  class's members. This detects inputs such as noise, which can be classified as a forest by a wide margin.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from vwlda.classifier.training_set import TrainingSet
from vwlda.core.linalg import normalize_rows
from vwlda.core.serialization import Storable

# The fraction of out-of-fold training images that the threshold flags as unknown.
UNKNOWN_FALSE_POSITIVE_RATE = 0.02
# The number of classes that the logit margin compares the best class with.
RUNNER_UP_COUNT = 4
# Valid members can be far from their centroid, so the z-score of the distance enters as WEIGHT * (z - OFFSET).
DISTANCE_ZSCORE_OFFSET = 3.0
DISTANCE_ZSCORE_WEIGHT = 3.0
# The highest probability that is reported for an unknown image. With two classes, the limit is 0.55.
MAX_UNKNOWN_CONFIDENCE = 0.45
MIN_DETECTOR_IMAGES = 4
_MIN_SCORE_STD = 0.05
# Bounds for sliding windows, which are reached only if the training images are unusually uniform: the highest logit
# margin that is flagged, as a fraction of the mean margin, and the lowest standard deviation of the log distance.
MAX_FLAGGED_WINDOW_MARGIN = 0.5
MIN_WINDOW_DISTANCE_STD = 0.3


def compute_logit_margin(probabilities: np.ndarray) -> np.ndarray:
    """Return the log probability of each row's best class minus the mean of the next RUNNER_UP_COUNT classes."""
    top_logs = np.log(np.sort(probabilities, axis=1)[:, -1 - RUNNER_UP_COUNT :].clip(1e-30))
    return top_logs[:, -1] - top_logs[:, :-1].mean(axis=1)


def cap_unknown_confidence(probabilities: np.ndarray, is_unknown: np.ndarray) -> np.ndarray:
    """Mix each row flagged in `is_unknown` with the uniform distribution, which preserves the class ranking.

    The maximum of such a row becomes at most max(MAX_UNKNOWN_CONFIDENCE, 1.1 / n_classes). The result is a copy.
    """
    uniform, confidence = 1 / probabilities.shape[1], probabilities.max(axis=1)
    max_confidence = max(MAX_UNKNOWN_CONFIDENCE, 1.1 * uniform)
    should_cap = is_unknown & (confidence > max_confidence)
    shrinkage = (max_confidence - uniform) / (confidence[should_cap, None] - uniform)
    capped = probabilities.copy()
    capped[should_cap] = uniform + (probabilities[should_cap] - uniform) * shrinkage
    return capped


@dataclass(frozen=True)
class UnknownDetector(Storable):
    """Computes unknown scores from class probabilities and word histograms (the feature "bag")."""

    centroids: np.ndarray  # (n_classes, n_bins): the normalized mean histogram of each class
    mean_log_distances: np.ndarray  # (n_classes,): the mean log cosine distance of the members from the centroid
    score_means: np.ndarray  # (2,): of the margin and distance components
    score_stds: np.ndarray  # (2,)
    threshold: np.ndarray  # scalar

    STORED_KEYS: ClassVar = {
        "centroids": "centres",
        "mean_log_distances": "usual",
        "score_means": "means",
        "score_stds": "spreads",
        "threshold": "threshold",
    }

    @classmethod
    def fit(
        cls, histograms: np.ndarray, training_set: TrainingSet, test_indices: np.ndarray, probabilities: np.ndarray
    ) -> tuple["UnknownDetector", np.ndarray]:
        """Return the fitted detector, and the out-of-fold unknown scores of the images at `test_indices`.

        `histograms` has a row for each image of `training_set`. `probabilities` has the out-of-fold class
        probabilities of the images at `test_indices`.
        """
        histograms = normalize_rows(histograms.astype(np.float32))
        labels, groups, n_classes = training_set.labels, training_set.groups, len(training_set.classes)

        def compute_distances(class_indices: np.ndarray) -> np.ndarray:
            """Return each test image's log distance to the centroid of a class, computed without the image's group."""
            distances = np.zeros(len(test_indices))
            for label in np.unique(class_indices):
                images, is_member = test_indices[class_indices == label], labels == label
                is_other_group = np.not_equal.outer(groups[images], groups[is_member]).astype(np.float32)
                fold_centroids = normalize_rows(is_other_group @ histograms[is_member])
                distances[class_indices == label] = _compute_log_cosine_distances(histograms[images], fold_centroids)
            return distances

        test_labels = labels[test_indices]
        member_distances = compute_distances(test_labels)
        class_counts = np.bincount(test_labels, minlength=n_classes)
        # One pseudo-observation at the overall mean stabilizes the estimate for a small class.
        distance_sums = np.bincount(test_labels, member_distances, n_classes) + member_distances.mean()
        baselines = distance_sums / (class_counts + 1)
        baselines[class_counts == 0] = baselines.max()
        predicted = probabilities.argmax(axis=1)
        excess_distances = compute_distances(predicted) - baselines[predicted]
        components = np.column_stack([-compute_logit_margin(probabilities), excess_distances])

        centroids = normalize_rows(training_set.one_hot_labels.T @ histograms)
        score_stds = components.std(axis=0).clip(_MIN_SCORE_STD)
        detector = cls(centroids, baselines, components.mean(axis=0), score_stds, threshold=np.zeros(()))
        scores = detector._combine_score_components(components)
        threshold = np.quantile(scores, 1 - UNKNOWN_FALSE_POSITIVE_RATE, method="weibull")
        n_groups = len(np.unique(groups[test_indices]))
        if n_groups * UNKNOWN_FALSE_POSITIVE_RATE < 1:
            # There are too few groups to estimate the quantile. Assume a normal tail, widened for the sample size.
            threshold = max(threshold, 2 + 10 / n_groups)
        return replace(detector, threshold=np.array(threshold)), scores - threshold

    def score_samples(self, histograms: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return the unknown score of each image, which is positive if the image is unknown."""
        predicted = probabilities.argmax(axis=1)
        histograms = normalize_rows(histograms.astype(np.float32))
        distances = _compute_log_cosine_distances(histograms, self.centroids[predicted])
        excess_distances = distances - self.mean_log_distances[predicted]
        return self._combine_score_components(np.column_stack([-compute_logit_margin(probabilities), excess_distances]))

    def with_window_tolerance(self, is_upsampled: bool) -> "UnknownDetector":
        """Return a detector for sliding windows, whose patches are arranged slightly unlike those of whole images.

        That shifts both components a little, which must not count as unknown however small their variance is.
        If the windows are upsampled, the distance is ignored, because it would flag their blur.
        """
        min_margin_std = (1 - MAX_FLAGGED_WINDOW_MARGIN) * -self.score_means[0] / max(float(self.threshold), 1)
        min_distance_std = np.inf if is_upsampled else MIN_WINDOW_DISTANCE_STD
        return replace(self, score_stds=np.maximum(self.score_stds, [min_margin_std, min_distance_std]))

    def _combine_score_components(self, components: np.ndarray) -> np.ndarray:
        margin_z, distance_z = ((components - self.score_means) / self.score_stds).T
        return np.maximum(margin_z, DISTANCE_ZSCORE_WEIGHT * (distance_z - DISTANCE_ZSCORE_OFFSET)) - self.threshold

    @staticmethod
    def get_expected_shapes(n_bins: int, n_classes: int) -> dict[str, tuple[int, ...]]:
        """Return the required shape of each array, by stored key."""
        return {"centres": (n_classes, n_bins), "usual": (n_classes,), "means": (2,), "spreads": (2,), "threshold": ()}


def _compute_log_cosine_distances(rows: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return log(1 - cosine similarity) between corresponding unit-length rows."""
    return np.log((1 - np.einsum("ij,ij->i", rows, centroids)).clip(1e-4))
