"""The report's JSON entries for objects and parts, and the mean composition of clusters and classes.

`page_indices` maps each image of the input to its index among the page's listed images, or to `MISSING_INDEX`.
"""

from typing import Any

import numpy as np

from vwlda.analysis.neighbors import select_top_k
from vwlda.models.base import PartModel
from vwlda.models.lda.diagnostics import MIN_PART_SIMILARITY
from vwlda.report.data import ReportData
from vwlda.report.packing import MISSING_INDEX, list_top_entries
from vwlda.report.selection import select_top_rows
from vwlda.segmentation.legend import LabelSet

DEAD_PART_THRESHOLD = 0.05  # A part is dead if its mean proportion is below this multiple of 1 / n_parts.
_MIN_DEAD_CHECK_IMAGES = 20
_MIN_PRESENCE_PROPORTION = 0.05
_N_SIMILAR_PARTS = 6
_N_TOP_IMAGES = 12
_N_TOP_ENTRIES = 8
_MAX_PARTS_PER_CATEGORY = 16
# With more parts or classes than this, their lists are halved, so that they do not displace the previews.
_MAX_DETAILED_CATEGORIES = 1024


def summarize_label_set(data: ReportData, label_set: LabelSet, page_indices: np.ndarray) -> list[dict[str, Any]]:
    """Return the name, mean proportion, top images and top classes of each object or part in `label_set`."""
    proportions = data.image_results.proportions * data.has_words[:, None]
    class_means = data.compute_mean_proportions(data.labels, len(data.classes))
    if label_set.level == "object":
        proportions, class_means = data.sum_by_object(proportions), data.sum_by_object(class_means)
    means = proportions.sum(axis=0, dtype=np.float64) / max(data.has_words.sum(), 1)
    presence_counts = (proportions >= _MIN_PRESENCE_PROPORTION).sum(axis=0)
    listed_proportions = proportions[page_indices != MISSING_INDEX]
    length_divisor = 2 if label_set.n_labels > _MAX_DETAILED_CATEGORIES else 1
    return [
        {
            "name": label_set.names.get(index, ""),
            "proportion": round(float(means[index]), 6),
            "imageCount": int(presence_counts[index]),
            "topImages": [(image, round(float(listed_proportions[image, index]), 4)) for image in top_images.tolist()],
            "topClasses": list_top_entries(class_means[:, index], _N_TOP_ENTRIES // length_divisor),
        }
        for index, top_images in enumerate(select_top_rows(listed_proportions, _N_TOP_IMAGES // length_divisor))
    ]


def summarize_parts(data: ReportData, label_set: LabelSet, page_indices: np.ndarray) -> list[dict[str, Any]]:
    """Extend `summarize_label_set` with each part's object, diagnostics, most similar parts and typical words."""
    model_file, model = data.model_file, data.model_file.model
    entries = summarize_label_set(data, label_set, page_indices)
    can_detect_dead = data.has_words.sum() >= _MIN_DEAD_CHECK_IMAGES
    similarities = _compute_part_similarity(model)
    for part, (entry, word_probabilities) in enumerate(zip(entries, model.word_given_part, strict=True)):
        neighbors = list_top_entries(similarities[part], _N_SIMILAR_PARTS, 0)
        # A typical word is both frequent in the part and rare outside it.
        typical_words = select_top_k(word_probabilities / np.sqrt(model_file.word_frequencies), _N_TOP_ENTRIES)
        entry |= {
            "name": entry["name"] or (model_file.classes[part] if model.has_part_per_class else ""),
            "object": int(model_file.segmenter.dendrogram.part_to_object[part]),
            "isDead": bool(can_detect_dead and entry["proportion"] < DEAD_PART_THRESHOLD / model.n_parts),
            "duplicateOf": neighbors[0][0] if neighbors and neighbors[0][1] >= MIN_PART_SIMILARITY else None,
            "neighbors": neighbors,
            "typicalWords": [(word, round(float(word_probabilities[word]), 4)) for word in typical_words.tolist()],
        }
    return entries


def _compute_part_similarity(model: PartModel) -> np.ndarray:
    """Return the (n_parts, n_parts) Bhattacharyya coefficients between parts, with -1 on the diagonal.

    Where a part has several distributions, such as over words and over positions, their coefficients are multiplied.
    """
    roots = [np.sqrt(distribution, dtype=np.float32) for distribution in model.get_part_distributions()]
    similarities = np.prod([np.minimum(root @ root.T, 1) for root in roots], axis=0)
    np.fill_diagonal(similarities, -1)
    return similarities


def summarize_categories(data: ReportData, category_ids: np.ndarray, n_categories: int) -> list[dict[str, Any]]:
    """Return the size of each cluster or class, and the parts and objects with the largest mean proportions in it.

    `category_ids` has the category of each image, or `MISSING_INDEX`.
    """
    sizes = np.bincount(category_ids[category_ids != MISSING_INDEX], minlength=n_categories)
    means = data.compute_mean_proportions(category_ids, n_categories)
    max_parts = _MAX_PARTS_PER_CATEGORY // (2 if n_categories > _MAX_DETAILED_CATEGORIES else 1)
    return [
        {
            "size": int(size),
            "topParts": list_top_entries(part_means, max_parts, 0.002),
            "topObjects": list_top_entries(object_means, max_parts // 2, 0.005),
        }
        for size, part_means, object_means in zip(sizes, means, data.sum_by_object(means), strict=True)
    ]
