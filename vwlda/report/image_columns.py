"""The report's JSON table of images, stored by column with one row per listed image."""

from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from vwlda.analysis.checks import CheckResult
from vwlda.core.batch import ImageTable
from vwlda.report.data import ReportData
from vwlda.report.packing import BASIS_POINT_SCALE, MISSING_INDEX, PERCENT_SCALE, pack_integers, pack_top_k

N_LISTED_NEIGHBORS = 10
_N_TOP_PREDICTIONS = 4
_OBJECTS_PER_IMAGE = 6
_PARTS_PER_IMAGE = 24
_REDUCED_PARTS_PER_IMAGE = 8  # Applies with more than _MAX_DETAILED_IMAGES listed images.
_MAX_DETAILED_IMAGES = 10_000


def build_image_columns(data: ReportData, listed_images: np.ndarray, page_indices: np.ndarray) -> dict[str, Any]:
    """Return the packed columns for the image indices in `listed_images`.

    `page_indices` maps each image of the input to its index in `listed_images`, or to `MISSING_INDEX`. The prediction
    columns need a classifier, and the cluster, neighbor and check columns need at least one image with words.
    """
    results, window_table = data.image_results, data.window_results.rows
    image_table, labels = results.rows.select_rows(listed_images), data.labels[listed_images]
    proportions = results.proportions[listed_images] * data.has_words[listed_images, None]
    window_counts = np.add.reduceat(window_table.is_window.astype(int), window_table.image_start_rows)
    n_top_parts = _PARTS_PER_IMAGE if len(listed_images) <= _MAX_DETAILED_IMAGES else _REDUCED_PARTS_PER_IMAGE
    split_ids = (_strip_absolute_directory(image_id).rpartition("/") for image_id in image_table.ids)
    directories, separators, file_names = zip(*split_ids, strict=True)
    columns = {
        "directory": _encode_categorical(np.array(directories, object) + separators),
        "fileName": file_names,
        "split": _encode_categorical(image_table.splits),
        "size": pack_integers(np.column_stack([image_table.widths, image_table.heights]).clip(0)),
        "windowCount": pack_integers(window_counts[listed_images]),
        "tokenCount": pack_integers(results.token_counts[listed_images].clip(max=2**31 - 1)),
        "label": pack_integers(labels),
        "isSeen": pack_integers(results.is_seen[listed_images]),
        "topParts": pack_top_k(proportions, n_top_parts, PERCENT_SCALE),
        "topObjects": pack_top_k(data.sum_by_object(proportions), _OBJECTS_PER_IMAGE, PERCENT_SCALE),
    }
    if results.head_probabilities:
        probabilities = results.probabilities[listed_images]
        is_model_class = (labels != MISSING_INDEX) & (labels < probabilities.shape[1])
        label_probabilities = probabilities[np.arange(len(labels)), np.where(is_model_class, labels, 0)]
        columns |= {
            "predictions": pack_top_k(probabilities, _N_TOP_PREDICTIONS, BASIS_POINT_SCALE),
            "labelProbability": pack_integers(BASIS_POINT_SCALE * label_probabilities * is_model_class),
            "isUnknown": pack_integers(results.is_unknown[listed_images]),
            "isOutOfFold": pack_integers(results.is_out_of_fold[listed_images]),
        }
    if data.clusters:
        collection = data.checks.collection
        neighbors, similarities = (column[listed_images] for column in collection.find_neighbors(N_LISTED_NEIGHBORS))
        columns |= {
            "cluster": pack_integers(data.clusters.cluster_ids[listed_images]),
            "centralityRank": pack_integers(data.clusters.centrality_ranks[listed_images]),
            "neighbors": {
                "indices": pack_integers(np.where(neighbors == MISSING_INDEX, MISSING_INDEX, page_indices[neighbors])),
                "values": pack_integers(PERCENT_SCALE * np.nan_to_num(similarities)),
            },
            "layout": pack_integers(BASIS_POINT_SCALE * np.nan_to_num(collection.compute_layout()[listed_images])),
            **_build_check_columns(data.checks, data.classes, listed_images),
        }
    return columns


def _strip_absolute_directory(image_id: str) -> str:
    """Reduce `image_id` to its file name if it is an absolute POSIX or Windows path.

    An externally written word table may have such IDs, and a shared report must not reveal them.
    """
    is_absolute = image_id[:1] in "/\\" or image_id[1:3] in (":/", ":\\")
    return PureWindowsPath(image_id).name if is_absolute else image_id


def _encode_categorical(strings: np.ndarray) -> dict[str, Any]:
    """Dictionary-encode `strings` as their distinct values and a packed index into those for each string."""
    code_by_string: dict[str, int] = {}
    codes = [code_by_string.setdefault(string, len(code_by_string)) for string in strings]
    return {"categories": list(code_by_string), "codes": pack_integers(codes)}


def _build_check_columns(checks: CheckResult, classes: list[str], listed_images: np.ndarray) -> dict[str, Any]:
    """Return the columns for outliers, near-duplicates and label errors.

    The scores are in hundredths, rounded up so that rounding moves no image across a threshold.
    """
    class_indices = {name: index for index, name in enumerate(classes)}
    suggestions = np.array([class_indices.get(name, MISSING_INDEX) for name in checks.suggested_labels[listed_images]])
    anomaly_scores = np.nan_to_num(checks.anomaly_scores[listed_images]).clip(0, 600)
    error_scores = checks.label_error_scores[listed_images]
    is_label_error = (error_scores > 0) & (suggestions != MISSING_INDEX)
    columns = {
        "anomalyScore": pack_integers(np.ceil(PERCENT_SCALE * anomaly_scores)),
        "anomalyComponent": _encode_categorical(checks.anomaly_components[listed_images]),
        "duplicateSet": pack_integers(checks.duplicate_set_ids[listed_images]),
        "labelErrorScore": pack_integers(np.where(is_label_error, np.ceil(PERCENT_SCALE * error_scores), 0)),
        "suggestedLabel": pack_integers(np.where(is_label_error, suggestions, MISSING_INDEX)),
    }
    if checks.anomaly_maps is not None:
        peaks = _locate_anomaly_peaks(checks.window_rows, checks.anomaly_maps)
        columns["anomalyPeak"] = pack_integers(PERCENT_SCALE * peaks[listed_images])
    return columns


def _locate_anomaly_peaks(window_table: ImageTable, anomaly_maps: np.ndarray) -> np.ndarray:
    """Return the (n_images, 2) position (x, y) of each image's largest anomaly value, in the unit square.

    `anomaly_maps` is uint8 (n_rows, side, side), with one map per row of `window_table`.
    """
    flat_maps = anomaly_maps.reshape(len(anomaly_maps), -1)
    # The bitwise complement sorts each image's rows by descending maximum.
    peak_rows = np.lexsort((~flat_maps.max(axis=1), window_table.image_indices))[window_table.image_start_rows]
    cell_y, cell_x = np.unravel_index(flat_maps[peak_rows].argmax(axis=1), anomaly_maps.shape[1:])
    windows, images = window_table.select_rows(peak_rows), window_table.aggregate_by_image()
    x = (windows.lefts + (cell_x + 0.5) / anomaly_maps.shape[2] * windows.widths) / np.maximum(images.widths, 1)
    y = (windows.tops + (cell_y + 0.5) / anomaly_maps.shape[1] * windows.heights) / np.maximum(images.heights, 1)
    return np.column_stack([x, y]).clip(0, 1)
