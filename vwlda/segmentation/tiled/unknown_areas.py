"""Detection of the areas of a raster that belong to no class, from the open-set scores of overlapping windows.

The scores cannot be thresholded one by one. A window across a boundary between two known classes has no clear best
class either, so its score is as high as that of an unknown class. But a point near such a boundary also lies in a
window on its own side, which has a low score. Each point therefore takes the *lowest* score of the windows that contain
it. These minima are smoothed and thresholded, and the windows around the remaining points are unknown. This is a
morphological opening by one chip, with a Gaussian filter between the erosion and the dilation.
"""

import cv2
import numpy as np

# Added to each minimum, which is lower than a typical score in the same area. With this offset, the share of an
# unknown class that is detected in a map is about the same as among separate chips.
MINIMUM_SCORE_OFFSET = 0.6
# Scores have no upper bound, and an extreme one must not spread into the known areas around it.
MAX_SCORE = 1.0
# In a uniform area the minimum is typical, and the offset too large. So this share of the scores must be positive too.
MIN_POSITIVE_SCORE_SHARE = 1 / 3
SMOOTHING_SIGMA_IN_CHIPS = 0.4
# Upsampling blurs an image. Beyond this factor, each further unit raises the scores of known classes by this much.
MAX_HARMLESS_UPSAMPLING, SCORE_INCREASE_PER_UPSAMPLING = 2, 0.6


def detect_unknown_windows(scores: np.ndarray, steps_per_chip: float, scale: float = 1) -> np.ndarray:
    """Return a mask of the windows that lie in an unknown area.

    `scores` is float32 (n_rows, n_columns): the unknown score of each window, or NaN if it has too few valid pixels.
    Adjacent windows are 1 / `steps_per_chip` of their side apart, and their pixels were resized by `scale`.
    """
    scores = scores - np.float32(SCORE_INCREASE_PER_UPSAMPLING * max(scale - MAX_HARMLESS_UPSAMPLING, 0))
    has_score, sigma = ~np.isnan(scores), SMOOTHING_SIGMA_IN_CHIPS * steps_per_chip

    def has_positive_mean(values: np.ndarray) -> np.ndarray:
        masked_values = np.where(has_score, values, 0).astype(np.float32)
        return cv2.GaussianBlur(masked_values, (0, 0), sigma, borderType=cv2.BORDER_REPLICATE) > 0

    kernel = np.ones((2 * round(steps_per_chip / 2) + 1,) * 2, np.uint8)
    minima = cv2.erode(np.where(has_score, scores, np.float32(np.inf)), kernel)
    is_seed = has_score & has_positive_mean(np.minimum(minima + MINIMUM_SCORE_OFFSET, MAX_SCORE))
    is_seed &= has_positive_mean((scores > 0) - np.float32(MIN_POSITIVE_SCORE_SHARE))
    return cv2.dilate(is_seed.view(np.uint8), kernel).view(bool)
