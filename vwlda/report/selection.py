"""Ranking of images by their priority for the report, whose size limit allows previews of only some of them.

An *item* is what one preview shows. Item `i < n_images` is the whole image `i`, and item `n_images + row` is the window
in that row of the data set, so that a window of a large raster can have its own preview.
"""

from collections.abc import Iterable
from itertools import zip_longest

import numpy as np

from vwlda.analysis.neighbors import select_top_k
from vwlda.options.common import DEFAULT_SEED
from vwlda.report.data import ReportData
from vwlda.report.packing import MISSING_INDEX

_EXEMPLARS_PER_CATEGORY = 12
MAX_PRIORITY_RASTERS = 16  # This many large rasters rank before all other items.


def select_top_rows(proportions: np.ndarray, count: int) -> list[np.ndarray]:
    """Return for each column of `proportions` the rows of its `count` largest positive values, in descending order.

    Ties go to the lower row index.
    """
    n_rows, n_columns = proportions.shape
    thresholds = np.partition(proportions, -count, axis=0)[-count] if count < n_rows else np.zeros(n_columns)
    top_rows = []
    for column, threshold in zip(proportions.T, thresholds, strict=True):
        candidates = np.flatnonzero((column >= threshold) & (column > 0))
        top_rows.append(candidates[select_top_k(column[candidates], count)])
    return top_rows


def rank_exemplars(data: ReportData) -> np.ndarray:
    """Return the first large rasters, and then the items with the largest proportions of each part and object."""
    results, image_table = data.window_results, data.window_results.rows
    window_items = len(data.has_words) + np.arange(len(image_table))
    item_by_row = np.where(image_table.is_window, window_items, image_table.image_indices)

    def rank_top_items(proportions: np.ndarray) -> list[int]:
        top_rows = select_top_rows(proportions, _EXEMPLARS_PER_CATEGORY)
        column_order = select_top_k(proportions.sum(axis=0), len(top_rows))
        return _interleave_round_robin(item_by_row[top_rows[column]] for column in column_order)

    part_proportions = results.proportions * (results.token_counts > 0)[:, None]
    queues = [(rank_top_items(part_proportions), 6), (rank_top_items(data.sum_by_object(part_proportions)), 1)]
    large_rasters = np.flatnonzero(image_table.is_window[image_table.image_start_rows])
    return concatenate_unique(large_rasters[:MAX_PRIORITY_RASTERS], _interleave_weighted(queues))


def rank_by_priority(data: ReportData, exemplars: np.ndarray) -> np.ndarray:
    """Return all images, and the windows among `exemplars`, in order of descending priority.

    The candidates of the page's views are interleaved by weight. The remaining images follow in random order.
    """
    images, checks = np.arange(len(data.has_words)), data.checks
    queues: list[tuple[list[int], float]] = [
        (exemplars.tolist(), 14),
        (data.misclassified_indices[: 10 * _EXEMPLARS_PER_CATEGORY].tolist(), 1),
        (_select_category_exemplars(data.labels, images), 0.5),
    ]
    if data.clusters:
        centrality_order = np.argsort(data.clusters.centrality_ranks, kind="stable")
        n_label_errors = min(_EXEMPLARS_PER_CATEGORY, (checks.label_error_scores > 0).sum())
        queues += [
            (_select_category_exemplars(data.clusters.cluster_ids, centrality_order), 4.5),
            (select_top_k(checks.anomaly_scores, 4 * _EXEMPLARS_PER_CATEGORY).tolist(), 1),
            (_select_category_exemplars(checks.duplicate_set_ids, images)[: 2 * _EXEMPLARS_PER_CATEGORY], 0.25),
            (select_top_k(np.nan_to_num(checks.label_error_scores), n_label_errors).tolist(), 0.5),
        ]
    return concatenate_unique(_interleave_weighted(queues), np.random.default_rng(DEFAULT_SEED).permutation(images))


def select_listed_images(data: ReportData, required_images: np.ndarray, max_count: int) -> np.ndarray:
    """Return the sorted indices of up to `max_count` images for the page to list.

    `required_images` are selected first, then up to `max_count // 2` images that are misclassified or flagged by a
    check, and then random images.
    """
    checks = data.checks
    is_flagged = checks.is_outlier | (checks.label_error_scores > 0) | (checks.duplicate_set_ids != MISSING_INDEX)
    flagged_images = concatenate_unique(data.misclassified_indices, np.flatnonzero(is_flagged))[: max_count // 2]
    shuffled_images = np.random.default_rng(DEFAULT_SEED).permutation(len(data.has_words))
    return np.sort(concatenate_unique(required_images, flagged_images, shuffled_images)[:max_count])


def concatenate_unique(*arrays: np.ndarray) -> np.ndarray:
    """Concatenate `arrays`, keeping only the first occurrence of each value."""
    values = np.concatenate(arrays)
    return values[np.sort(np.unique(values, return_index=True)[1])]


def _select_category_exemplars(category_ids: np.ndarray, image_order: np.ndarray) -> list[int]:
    """Return the first images of each category in `image_order`, interleaved across the categories."""
    images = image_order[category_ids[image_order] != MISSING_INDEX]
    images = images[np.argsort(category_ids[images], kind="stable")]
    categories = np.split(images, np.flatnonzero(np.diff(category_ids[images])) + 1)
    return _interleave_round_robin(members[:_EXEMPLARS_PER_CATEGORY] for members in categories)


def _interleave_weighted(queues: Iterable[tuple[list[int], float]]) -> np.ndarray:
    """Merge (items, weight) `queues` by weighted fair queuing: each contributes items at a rate set by its weight."""
    schedule = sorted(((rank + 1) / weight, item) for items, weight in queues for rank, item in enumerate(items))
    return np.array([item for _, item in schedule], np.intp)


def _interleave_round_robin(queues: Iterable[np.ndarray]) -> list[int]:
    return [item for items in zip_longest(*(queue.tolist() for queue in queues)) for item in items if item is not None]
