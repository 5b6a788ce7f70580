"""The `check` command: an anomaly score, the near-duplicates and a label error score for each image."""

import logging
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vwlda.analysis import checks
from vwlda.analysis.checks import CheckResult
from vwlda.analysis.collection import NO_INDEX, EmbeddedBatch, merge_embedded_batches
from vwlda.analysis.inference import InferenceResult
from vwlda.analysis.neighbors import select_top_k
from vwlda.analysis.outliers import ANOMALY_COMPONENTS, AnomalyResult, OutlierDetector
from vwlda.analysis.reference import EmbeddingCache
from vwlda.core.batch import ImageTable, WordBatch
from vwlda.errors import VwldaError
from vwlda.images.thumbnail import convert_thumbnail_to_gray
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.outputs import require_writable_table
from vwlda.io.formats.result_tables import get_leading_columns, write_columns
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.options.analysis import CheckOptions
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.anomaly_maps import write_anomaly_maps
from vwlda.pipeline.embedding import compute_batch_embeddings, open_embedding_cache
from vwlda.pipeline.fit.reference import fit_outlier_detector, get_batch_image_keys, sample_reference_dataset
from vwlda.pipeline.inference import open_dataset_for_model, run_batch_inference

# The default number of outliers, of duplicate sets and of label errors that a summary lists.
_DEFAULT_LISTED_COUNT = 5


@declare_command(CheckOptions)
def check(options: CheckOptions) -> Summary:
    inputs = options.model, options.input, options.labels
    require_writable_table(options.output, "checks", *inputs)
    model_file = ModelFile.from_file(options.model)
    dataset = open_dataset_for_model(
        model_file, options.input, label_options=options, is_strict=options.strict, acquisition=options
    )
    if options.maps:
        dataset.require_positions("--maps")
    result = check_images(model_file, dataset)
    if options.output:
        write_check_result(options.output, result)
    if options.maps:
        if result.anomaly_maps is None:
            raise VwldaError(f"--maps needs word position statistics, and {options.model} has none. Fit again.")
        write_anomaly_maps(options.maps, dataset, result.window_rows, result.anomaly_maps, inputs)
    return {**_summarize_check_result(result, options.top), "skipped": dataset.skip_reasons}


class _BatchCheckResult(NamedTuple):
    embedded_batch: EmbeddedBatch
    anomaly_result: AnomalyResult
    image_keys: np.ndarray
    thumbnails: list[np.ndarray]  # Empty unless near-duplicates are searched.
    inference_result: InferenceResult | None


def check_images(model_file: ModelFile, dataset: WordDataset, should_run_inference: bool = False) -> CheckResult:
    """Score the images of `dataset` for anomalies and label errors, and group their near-duplicates.

    With `should_run_inference`, the result always includes the inference result, and near-duplicates that `extract`
    recorded are used as they are. Otherwise they are searched again, because a table may be a concatenation of several.
    """
    has_stored_duplicates = dataset.image_table_loader and should_run_inference
    should_search = not (has_stored_duplicates and all(dataset.load_image_table().canonical_hashes))
    with open_embedding_cache(model_file, dataset) as (dataset, embedding_cache):
        detector = _resolve_outlier_detector(model_file, dataset)
        may_have_labels = not dataset.image_table_loader or dataset.load_image_table().is_labelled.any()
        should_infer = should_run_inference or bool(model_file.classes and may_have_labels)
        shared_args = model_file, embedding_cache, detector, should_infer, should_search
        batch_results = list(dataset.map_batches(_check_batch, *shared_args, progress_label="Checking"))
    batches, anomaly_results, image_keys, thumbnail_lists, inference_results = zip(*batch_results, strict=True)
    collection = merge_embedded_batches(list(batches))
    rows = ImageTable.from_chunks([batch.rows for batch in batches])

    # The anomaly score of a large raster is that of its highest-scoring window.
    scores, components, anomaly_maps = map(np.concatenate, zip(*anomaly_results, strict=True))
    token_counts = np.concatenate([batch.token_counts for batch in batches])
    scores = checks.adjust_window_anomaly_scores(scores, rows, token_counts)
    top_rows = np.lexsort((-scores, rows.image_indices))[rows.image_start_rows]

    thumbnails = list(chain.from_iterable(thumbnail_lists))
    representatives = checks.find_duplicate_representatives(rows, np.concatenate(image_keys), thumbnails)
    inference_result = InferenceResult.from_chunks(inference_results) if should_infer else None
    image_result = inference_result and inference_result.aggregate_by_image()
    return CheckResult(
        collection,
        scores[top_rows],
        np.array(ANOMALY_COMPONENTS, object)[components[top_rows]],
        checks.assign_duplicate_set_ids(representatives),
        *checks.score_collection_labels(collection, representatives, image_result),
        rows,
        anomaly_maps if "positions" in detector.required_columns else None,
        inference_result,
    )


def _resolve_outlier_detector(model_file: ModelFile, dataset: WordDataset) -> OutlierDetector:
    """Return the model's outlier detector if it can score `dataset`. Otherwise warn, and fit one to `dataset`."""
    if not model_file.reference:
        reason, remedy = "The model is from an earlier release", "Fit again"
    elif missing_columns := model_file.reference.outlier_detector.required_columns - dataset.columns:
        reason, remedy = f"The input has no {' or '.join(sorted(missing_columns)).replace('_', ' ')}", "Give the images"
    else:
        return model_file.reference.outlier_detector
    logging.getLogger(__name__).warning(
        "%s, so anomaly scores are relative to the training images of the input. %s to use those of the model.",
        reason,
        remedy,
    )
    is_training = dataset.load_image_table().is_training
    return fit_outlier_detector(sample_reference_dataset(dataset.with_row_mask(is_training | ~is_training.any())))


def _check_batch(
    batch: WordBatch,
    model_file: ModelFile,
    embedding_cache: EmbeddingCache,
    detector: OutlierDetector,
    should_infer: bool,
    should_search: bool,
) -> _BatchCheckResult:
    image_keys, thumbnails = get_batch_image_keys(batch), batch.tokens.thumbnails
    return _BatchCheckResult(
        compute_batch_embeddings(batch, embedding_cache, model_file),
        detector.score_samples(batch.corpus, image_keys),
        image_keys,
        list(map(_reduce_thumbnail, thumbnails, batch.rows.is_window))
        if should_search and thumbnails is not None
        else [],
        run_batch_inference(batch, model_file) if should_infer else None,
    )


def _reduce_thumbnail(thumbnail: np.ndarray, is_window: bool) -> np.ndarray:
    """Return `thumbnail` in gray, which saves memory, unless it is that of a whole RGB image."""
    return thumbnail if thumbnail.shape[2] == 3 and not is_window else convert_thumbnail_to_gray(thumbnail)


def write_check_result(output: Path, result: CheckResult) -> Summary:
    """Write the checks table, with one row per image, and return its summary."""
    columns = {
        "oddness": result.anomaly_scores.astype(np.float32),
        "odd": result.is_outlier,
        "copies": np.ma.masked_equal(result.duplicate_set_ids, NO_INDEX),
        "doubt": np.ma.masked_invalid(result.label_error_scores.astype(np.float32)),
        "suggested": result.suggested_labels,
        "odd_in": result.anomaly_components,
    }
    write_columns(output, "checks", get_leading_columns(result.collection.rows) | columns)
    return _summarize_check_result(result)


def _summarize_check_result(result: CheckResult, top_k: int = _DEFAULT_LISTED_COUNT) -> Summary:
    """Return the counts, and the `top_k` highest anomaly scores, largest duplicate sets and likeliest label errors."""
    rows, set_ids = result.collection.rows, result.duplicate_set_ids
    anomaly_scores, error_scores = result.anomaly_scores, result.label_error_scores
    set_sizes = np.bincount(set_ids[set_ids != NO_INDEX])
    error_rows = np.flatnonzero(error_scores > 0)
    return {
        "n_images": len(rows),
        "n_odd": int(result.is_outlier.sum()),
        "n_copies": int(set_sizes.sum()),
        "n_sets_of_copies": len(set_sizes),
        "n_labelled": int(np.isfinite(error_scores).sum()),
        "n_doubted": len(error_rows),
        "oddest": [
            {"image": rows.ids[row], "oddness": float(anomaly_scores[row]), "odd_in": result.anomaly_components[row]}
            for row in select_top_k(anomaly_scores, top_k)
        ],
        "copies": [rows.ids[set_ids == set_id].tolist() for set_id in select_top_k(set_sizes, top_k)],
        "doubted": [
            {
                "image": rows.ids[row],
                "label": rows.labels[row],
                "suggested": result.suggested_labels[row],
                "doubt": float(error_scores[row]),
            }
            for row in error_rows[select_top_k(error_scores[error_rows], top_k)]
        ],
    }
