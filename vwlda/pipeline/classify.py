"""The `classify` command: a class and calibrated probabilities for each image, and accuracy if there are labels."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from vwlda import __version__
from vwlda.analysis.inference import InferenceResult
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.outputs import require_writable_output, require_writable_table, write_atomically
from vwlda.io.formats.result_tables import get_leading_columns, write_columns
from vwlda.options.inference import ClassifyOptions
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.class_maps import open_class_map_writer
from vwlda.pipeline.inference import open_dataset_for_model, require_classes, run_inference

# The summary lists the individual predictions of up to this many images.
_MAX_LISTED_PREDICTIONS = 10


@declare_command(ClassifyOptions)
def classify(options: ClassifyOptions) -> Summary:
    inputs = options.model, options.input, options.labels
    require_writable_table(options.output, "predictions", *inputs)
    require_writable_output(options.metrics, "metrics", *inputs, options.output)
    model_file = ModelFile.from_file(options.model)
    require_classes(model_file, options.model)
    dataset = open_dataset_for_model(
        model_file, options.input, label_options=options, acquisition=options, is_strict=options.strict
    )
    map_context = options.maps and open_class_map_writer(model_file, dataset, options.maps, options.images)
    with map_context or nullcontext() as map_writer:
        row_result = run_inference(model_file, dataset)
        map_summary = map_writer.write_maps(row_result) if map_writer else None
    result = row_result.aggregate_by_image()
    if options.output:
        write_predictions(options.output, result)
    if options.metrics:
        write_metrics(options.metrics, result)
    summary = _summarize_predictions(result, should_list_all=options.output is None)
    return {**summary, "maps": map_summary, "skipped": dataset.skip_reasons}


def write_predictions(output: Path, result: InferenceResult) -> Summary:
    """Write the predictions table and return its summary. `result` has one row per image."""
    columns = get_leading_columns(result.rows) | {
        "predicted": result.predict_labels(),
        "confidence": result.probabilities.max(axis=1),
        **{f"p_{name}": column for name, column in zip(result.classes, result.probabilities.T, strict=True)},
        "unknown_score": result.unknown_score,
        "unknown": result.is_unknown,
        "out_of_fold": np.ma.masked_array(result.is_out_of_fold, ~result.is_seen),
    }
    write_columns(output, "predictions", columns)
    return _summarize_predictions(result)


def write_metrics(output: Path, result: InferenceResult) -> None:
    """Write the classification metrics as JSON. The accuracies are null if no labelled image is held out."""
    null_metrics = {"accuracy": None, "mean_class_accuracy": None, "n_images": 0, "n_seen": int(result.is_seen.sum())}
    text = json.dumps({"vwlda": __version__, **(result.metrics or null_metrics)}, indent=1)
    with write_atomically(output) as temp_path:
        temp_path.write_text(text + "\n", encoding="utf-8", newline="")


def _summarize_predictions(result: InferenceResult, should_list_all: bool = False) -> Summary:
    rows = result.rows
    should_list = should_list_all or len(rows) <= _MAX_LISTED_PREDICTIONS
    predictions = zip(rows.ids, result.predict_labels(), result.probabilities.max(axis=1).tolist(), strict=True)
    return {
        "n_images": len(rows),
        "n_labelled": int(rows.is_labelled.sum()),
        "n_empty": int((result.token_counts == 0).sum()),
        "metrics": result.metrics,
        "unknown_classes": sorted(set(rows.classes) - set(result.classes)),
        "answers": list(predictions) if should_list else [],
        "n_unknown": int(result.is_unknown.sum()),
        "unknown": rows.ids[result.is_unknown].tolist() if should_list else [],
    }
