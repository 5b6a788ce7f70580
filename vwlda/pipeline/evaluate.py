"""The `evaluate` command: mean per-class accuracy over random splits with a fixed number of training images per class.

Features are extracted once. The codebook, the model and the classifier are fitted again in each split.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from vwlda.core.progress import track_progress
from vwlda.core.sub_images import merge_sub_image_groups
from vwlda.errors import SettingError, VwldaError
from vwlda.io.datasets.splits import sample_training_mask
from vwlda.io.formats.feature_store import ManifestRecord
from vwlda.io.formats.file_types import detect_input_type
from vwlda.io.formats.outputs import create_temp_directory
from vwlda.io.loaders.word_dataset import open_dataset
from vwlda.models import get_model_class
from vwlda.options.evaluation import EvaluateOptions
from vwlda.options.extraction import ExtractSettings
from vwlda.options.fitting import MODEL_NAMES, FitSettings
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.codebook import fit_codebook_file
from vwlda.pipeline.extract import open_feature_store
from vwlda.pipeline.fit.command import fit_model_file
from vwlda.pipeline.inference import run_inference
from vwlda.pipeline.words import encode_and_write_words


@declare_command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Summary:
    model_settings = []
    for name in options.models or MODEL_NAMES[:1]:
        n_parts = None if get_model_class(name).has_part_per_class else options.parts
        model_settings.append(options.convert_to(FitSettings, model=name, parts=n_parts))
    for settings in model_settings:
        get_model_class(settings.model).validate_settings(settings)
    path, input_type = options.images, detect_input_type(options.images)
    if input_type not in ("images", "features"):
        raise VwldaError(f"{path} contains words, and each split needs its own codebook. Give images or features.")
    if input_type == "features" and (options.to_extract_settings() != ExtractSettings() or options.labels):
        raise SettingError(f"{path} is extracted already; omit the options for extraction and labels.")
    accuracies = defaultdict(list)
    with open_feature_store(path, options) as store, create_temp_directory() as temp_directory:
        records = [record for record in store.records if record.label is not None]
        if len(store.header["classes"]) < 2:
            raise VwldaError(f"{path} needs labels of two classes or more. Use class directories, or give --labels.")
        with track_progress("Evaluating", options.repeats, "split") as advance:
            for split_index in range(options.repeats):
                seed = int(np.random.SeedSequence([options.seed, split_index]).generate_state(1)[0])
                split_store = replace(store, records=_sample_split(records, options.train_per_class, seed))
                table_path = temp_directory / f"words-{split_index}.parquet"
                encode_and_write_words(split_store, fit_codebook_file(split_store, options.words, seed), table_path)
                for settings in model_settings:
                    for name, accuracy in _compute_split_accuracies(table_path, replace(settings, seed=seed)).items():
                        accuracies[name].append(accuracy)
                table_path.unlink()
                advance(1)
    return {
        "n_images": len(records),
        "n_classes": len(store.header["classes"]),
        "train_per_class": options.train_per_class,
        "repeats": options.repeats,
        "models": {
            name: {
                "mean": float(np.mean(values)),
                "std": float(np.std(values, ddof=1)) if options.repeats > 1 else None,
                "splits": values,
            }
            for name, values in accuracies.items()
        },
    }


def _sample_split(records: list[ManifestRecord], train_per_class: int, seed: int) -> list[ManifestRecord]:
    """Return `records` with a random assignment to the train and test splits."""
    duplicate_keys = [record.duplicate_of or record.pixel_hash for record in records]
    labels = [record.label for record in records]
    groups = merge_sub_image_groups(duplicate_keys, [record.id for record in records], labels)
    training_mask = sample_training_mask(labels, groups, train_per_class, seed)
    splits = ["train" if is_training else "test" for is_training in training_mask]
    return [record._replace(split=split) for record, split in zip(records, splits, strict=True)]


def _compute_split_accuracies(table_path: Path, settings: FitSettings) -> dict[str, float]:
    """Fit a model to the training split. Return the test accuracy of the model and of its parts and words heads."""
    dataset = open_dataset(table_path)
    model_file = fit_model_file(dataset, settings)
    metrics = run_inference(model_file, dataset.with_row_mask(~dataset.load_image_table().is_training)).metrics
    if metrics is None:
        raise VwldaError("No test image differs from the training images. Add images, or lower --train-per-class.")
    metrics_by_name = {settings.model: metrics}
    for head in ("parts", "words"):
        metrics_by_name[f"{settings.model}, {head} alone"] = metrics.get(f"{head}_alone", {})
    return {name: values["mean_class_accuracy"] for name, values in metrics_by_name.items() if values}
