"""The report's JSON entries for the model: fit statistics, perplexity, and the parts' word distributions."""

import math
from typing import Any

import numpy as np

from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.models.base import PartModel
from vwlda.models.evaluation.perplexity import compute_perplexity
from vwlda.models.evaluation.recovery import PartRecovery
from vwlda.report.data import ReportData
from vwlda.report.packing import MISSING_INDEX, PackedArray, pack_integers
from vwlda.report.row_assets import RenderedAssets

_MAX_TRACE_POINTS = 400
_MAX_PLOTTED_CHAINS = 8
_MAX_HEATMAP_ENTRIES = 1 << 18  # Limits n_parts * n_words.
_MAX_SMALL_VOCABULARY_SIZE = 100  # A larger vocabulary gets a bar chart only if there is another to compare it with.


def summarize_model_fit(
    data: ReportData, dataset: WordDataset, row_assets: dict[int, RenderedAssets], page_indices: np.ndarray
) -> dict[str, Any]:
    """Return the statistics of the model and of its fit to `dataset`.

    The perplexity comes from the completion scores in `row_assets`. It covers the scored images that are not training
    images, or all scored images if there are no such images.
    """
    model_file, results = data.model_file, data.image_results
    metrics, image_indices = results.metrics or {}, data.window_results.rows.image_indices
    scores = np.zeros((len(page_indices), 3))  # The sums of `completion_score` over each image's rows.
    for row, assets in row_assets.items():
        scores[image_indices[row]] += assets.completion_score or 0
    scored_images = np.flatnonzero(scores[:, 2])
    test_images = scored_images[~results.is_seen[scored_images]]
    log_probabilities, baselines, token_counts = scores[test_images if len(test_images) else scored_images].T
    return {
        "modelName": model_file.model.name,
        "method": model_file.header["settings"].get("method"),
        "descriptors": dataset.codebook.codebook.settings.descriptors if dataset.codebook else [],
        "vocabularySize": model_file.model.n_words,
        "hasLearnedObjects": model_file.segmenter.has_learned_objects,
        "hasPartPerClass": model_file.model.has_part_per_class,
        "modelClassCount": len(model_file.classes),
        "imageCount": len(page_indices),
        "tokenCount": int(results.token_counts.sum()),
        "trainingImageCount": model_file.header["n_images"],
        "fitStats": model_file.header["fit"],
        "trace": _subsample_trace(model_file.model.trace),
        "testImageCount": metrics.get("n_images"),
        "accuracy": metrics.get("accuracy"),
        "meanClassAccuracy": metrics.get("mean_class_accuracy"),
        "partsOnlyAccuracy": metrics.get("parts_alone", {}).get("accuracy"),
        "perplexity": compute_perplexity(log_probabilities, token_counts) if len(token_counts) else None,
        "baselinePerplexity": compute_perplexity(baselines, token_counts) if len(token_counts) else None,
        "perplexityImageCount": len(token_counts),
        "isPerplexityHeldOut": bool(len(test_images)),
        "imagePerplexities": [
            (int(page_indices[image]), round(compute_perplexity(scores[image, :1], scores[image, 2:]), 1))
            for image in scored_images[page_indices[scored_images] != MISSING_INDEX]
        ],
    }


def _subsample_trace(trace: np.ndarray) -> list[list[tuple[int, float]]]:
    """Return evenly spaced (1-based iteration, objective) pairs for each chain of a (n_chains, n_steps) `trace`."""
    steps = np.unique(np.linspace(0, trace.shape[1] - 1, min(trace.shape[1], _MAX_TRACE_POINTS)).astype(int)).tolist()
    chains = trace[:_MAX_PLOTTED_CHAINS]
    return [[(step + 1, float(f"{chain[step]:.8g}")) for step in steps if np.isfinite(chain[step])] for chain in chains]


def summarize_word_distributions(model: PartModel, recovery: PartRecovery | None) -> dict[str, Any] | None:
    """Return heatmaps of P(word | part) for the fitted model, its Gibbs snapshots and the matched true parts.

    The page shows these when the input has no source images. Return None if they would be too large, or less
    informative than each part's typical words.
    """
    side = math.isqrt(model.n_words)
    is_square = side**2 == model.n_words
    is_informative = is_square or recovery or len(model.snapshots) or model.n_words <= _MAX_SMALL_VOCABULARY_SIZE
    if model.word_given_part.size > _MAX_HEATMAP_ENTRIES or not is_informative:
        return None
    ground_truth = recovery and {
        "tokenAccuracy": recovery.token_accuracy,
        "matchedParts": recovery.matched_true_parts.tolist(),
        "similarities": recovery.similarities.round(3).tolist(),
        "heatmap": _pack_heatmap(recovery.true_word_given_part[recovery.matched_true_parts]),
    }
    return {
        "gridSide": side if is_square else None,
        "heatmap": _pack_heatmap(model.word_given_part),
        "snapshots": list(zip(model.snapshot_sweeps.tolist(), map(_pack_heatmap, model.snapshots), strict=True)),
        "groundTruth": ground_truth,
    }


def _pack_heatmap(distributions: np.ndarray) -> PackedArray:
    """Pack the (n_parts, n_words) `distributions`, with each row scaled to a maximum of 255."""
    return pack_integers(255 * distributions / np.maximum(distributions.max(axis=1, keepdims=True), 1e-30))
