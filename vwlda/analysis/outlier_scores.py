"""The combination of the three components of `outliers` into one anomaly score, and its calibration.

Each component is standardized, so that it is 0 at its median in the training sample, and _SCORE_AT_LIMIT at its
*limit*, which only a few inliers exceed. Below the limit, "look" and "words" then fall steeply: they detect gross
failures, and within their normal range they would only hide small defects.

The anomaly score is the norm of the positive parts of the components, divided by a threshold that FALSE_POSITIVE_RATE
of the sample exceeds.
"""

import numpy as np

FALSE_POSITIVE_RATE = 0.01
INLIER_SLOPES = np.array([5, 5, 0.75])  # of each component below its limit
_SCORE_AT_LIMIT = 3.0
# A component's *spread* is the distance from its median to its 90th percentile, divided by its weight.
_MIN_COMPONENT_SCALES = np.array([0.05, 0.02, 0.3])  # Smaller differences are never significant.
_COMPONENT_WEIGHTS = np.array([1, 0.9, 1.2])  # In normal photographs, "spot" has the shortest tail.
# In spreads. Sample images above the first value are true outliers, and do not count as false positives. The second is
# the lowest limit, for a sample that is too small to show its tail.
_GROSS_OUTLIER_THRESHOLD = 7.0
_MIN_LIMIT = 3.0
_SMALL_SAMPLE_CORRECTION = 10  # The lowest limit is multiplied by 1 + this / n_samples.


def calibrate_components(components: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return medians, scales and a threshold for the (n_samples, 3) `components` of the training sample.

    The anomaly scores are `combine_components((components - medians) / scales, INLIER_SLOPES) / threshold`.
    """
    medians, upper_deciles = np.quantile(components, [0.5, 0.9], axis=0)
    spreads = np.maximum(upper_deciles - medians, _MIN_COMPONENT_SCALES) / _COMPONENT_WEIGHTS
    norms = combine_components((components - medians) / spreads, np.ones(3))
    is_inlier = norms <= max(_GROSS_OUTLIER_THRESHOLD, 2 * np.quantile(norms, 0.95, method="lower"))
    deviations = components[is_inlier] - medians
    min_limits = spreads * _MIN_LIMIT * (1 + _SMALL_SAMPLE_CORRECTION / len(components))
    scales = np.maximum(_compute_upper_quantile(deviations), min_limits) / _SCORE_AT_LIMIT
    threshold = _compute_upper_quantile(combine_components(deviations / scales, INLIER_SLOPES))
    return medians, scales, max(float(threshold), _SCORE_AT_LIMIT)


def combine_components(standardized: np.ndarray, inlier_slopes: np.ndarray) -> np.ndarray:
    """Return the norm of each row's positive part. Softplus replaces max(0, x), so that inliers are still ranked."""
    adjusted = standardized + (inlier_slopes - 1) * np.minimum(standardized - _SCORE_AT_LIMIT, 0)
    return np.linalg.norm(np.logaddexp(0, 4 * adjusted) / 4, axis=1)


def _compute_upper_quantile(values: np.ndarray) -> np.ndarray:
    return np.quantile(values, 1 - FALSE_POSITIVE_RATE, axis=0, method="weibull")
