"""The results of `check`, and the steps that apply the detectors of this package to a whole collection."""

from dataclasses import dataclass

import numpy as np

from vwlda.analysis.collection import NO_INDEX, EmbeddedCollection
from vwlda.analysis.duplicates import find_first_occurrences, find_near_duplicates
from vwlda.analysis.inference import InferenceResult
from vwlda.analysis.label_errors import compute_label_error_scores, compute_neighbor_votes
from vwlda.core.batch import ImageTable
from vwlda.core.session import get_executor
from vwlda.images.raster import Window
from vwlda.images.thumbnail import stitch_window_thumbnails


@dataclass(frozen=True)
class CheckResult:
    """Outliers, near-duplicates and label errors. The arrays, except `anomaly_maps`, have one row per image."""

    collection: EmbeddedCollection
    anomaly_scores: np.ndarray  # An outlier scores above 1.
    anomaly_components: np.ndarray  # str: the name of the largest of `outliers.ANOMALY_COMPONENTS`
    duplicate_set_ids: np.ndarray  # an id from 0 that near-duplicates share, or NO_INDEX
    label_error_scores: np.ndarray  # positive if another class is far more probable; NaN without a label or words
    suggested_labels: np.ndarray  # str or None
    window_rows: ImageTable  # one row per window; an image that was read whole is one window
    anomaly_maps: np.ndarray | None  # uint8 (n_windows, side, side); None without token positions
    inference_result: InferenceResult | None  # None unless the label error scores or the caller needed it

    @property
    def is_outlier(self) -> np.ndarray:
        return self.anomaly_scores > 1


def adjust_window_anomaly_scores(scores: np.ndarray, window_table: ImageTable, token_counts: np.ndarray) -> np.ndarray:
    """Correct the anomaly `scores` of windows, so that they can represent their images.

    Among n windows one is an outlier by chance, so scores are divided by 1 + log(n) / 4. A window that is mostly nodata
    or slide background is always an outlier, so it scores 0 below a fifth of the highest token count in its image.
    """
    image_indices = window_table.image_indices
    max_token_counts = np.maximum.reduceat(token_counts, window_table.image_start_rows)[image_indices]
    return scores * (5 * token_counts >= max_token_counts) / (1 + np.log(np.bincount(image_indices)[image_indices]) / 4)


def find_duplicate_representatives(
    window_table: ImageTable, window_hashes: np.ndarray, thumbnails: list[np.ndarray]
) -> np.ndarray:
    """Return, for each image, the index of the first of its near-duplicates, which may be the image itself.

    The duplicate groups in `window_table` are reused if every row has one, and there are windows or no thumbnails.
    Otherwise the thumbnails are compared or, if there are none, exact duplicates are found from `window_hashes`.
    """
    start_rows = window_table.image_start_rows
    if all(window_table.canonical_hashes) and (window_table.is_window.any() or not thumbnails):
        return find_first_occurrences(window_table.duplicate_group_ids[start_rows])
    if not thumbnails:
        return find_first_occurrences(np.add.reduceat(window_hashes, start_rows))
    bounds = np.column_stack([window_table.lefts, window_table.tops, window_table.widths, window_table.heights])

    def build_thumbnail(rows: np.ndarray) -> np.ndarray:
        if not window_table.is_window[rows[0]]:
            return thumbnails[rows[0]]
        size = int(window_table.image_widths[rows[0]]), int(window_table.image_heights[rows[0]])
        return stitch_window_thumbnails({Window(*bounds[row].tolist()): thumbnails[row] for row in rows}, size)

    rows_by_image = np.split(np.arange(len(window_table)), start_rows[1:])
    return find_near_duplicates([build_thumbnail(rows) for rows in rows_by_image], get_executor())


def assign_duplicate_set_ids(representatives: np.ndarray) -> np.ndarray:
    """Number the sets of two or more images that share a representative. Other images get NO_INDEX."""
    has_duplicates = np.bincount(representatives)[representatives] > 1
    set_ids = np.full(len(representatives), NO_INDEX)
    set_ids[has_duplicates] = np.unique(representatives[has_duplicates], return_inverse=True)[1]
    return set_ids


def score_collection_labels(
    collection: EmbeddedCollection, representatives: np.ndarray, result: InferenceResult | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's label error score and most probable label: NaN and None if it has no label or no words.

    `representatives` identifies near-duplicates. Without class probabilities in `result`, only neighbors are used.
    """
    image_table = collection.rows
    scores, suggested_labels = np.full(len(image_table), np.nan), np.full(len(image_table), None, object)
    is_labelled = image_table.is_labelled[collection.nonempty_indices]
    if not is_labelled.any():
        return scores, suggested_labels
    indices = collection.nonempty_indices[is_labelled]
    model_classes = result.classes if result and result.head_probabilities else []
    classes = [*model_classes, *sorted(set(image_table.classes) - set(model_classes))]
    labels = image_table.encode_labels(classes)[indices]
    vectors = collection.similarity.similarity_vectors[is_labelled]
    votes = compute_neighbor_votes(vectors, labels, representatives[indices], len(classes), get_executor())
    probabilities = np.ones_like(votes)
    if result and model_classes:
        # A classifier only repeats the label of an image that it was trained on, and cannot assess other classes.
        is_informative = (~result.is_seen | result.is_out_of_fold)[indices] & (labels < len(model_classes))
        padding = (0, 0), (0, len(classes) - len(model_classes))
        probabilities[is_informative] = np.pad(result.probabilities[indices[is_informative]], padding)
    scores[indices], best_classes = compute_label_error_scores(labels, votes, probabilities)
    suggested_labels[indices] = np.array(classes, object)[best_classes]
    return scores, suggested_labels
