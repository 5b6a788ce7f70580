"""Application of a fitted model to an input, shared by the commands that take a MODEL and by `LoadedModel`."""

import logging
from pathlib import Path

import numpy as np

from vwlda.analysis.inference import InferenceResult, fill_missing_splits
from vwlda.classifier.classifier import Classifier, Predictions
from vwlda.core.batch import WordBatch
from vwlda.errors import VwldaError
from vwlda.io.datasets.image_list import DEFAULT_LABEL_OPTIONS
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.loaders.word_dataset import WordDataset, open_dataset
from vwlda.options.acquisition import DEFAULT_ACQUISITION_OPTIONS, AcquisitionOptions
from vwlda.options.extraction import LabelOptions


def open_dataset_for_model(
    model_file: ModelFile,
    path: Path,
    *,
    label_options: LabelOptions = DEFAULT_LABEL_OPTIONS,
    acquisition: AcquisitionOptions = DEFAULT_ACQUISITION_OPTIONS,
    is_strict: bool = False,
) -> WordDataset:
    """Open the images, features or word table at `path` as words in the vocabulary of `model_file`."""
    model = model_file.model
    dataset = open_dataset(
        path,
        model_file.codebook,
        model.n_words,
        label_options=label_options,
        acquisition=acquisition,
        is_strict=is_strict,
    )
    if model.needs_positions:
        dataset.require_positions(f"The {model.name} model")
    return dataset


def require_classes(model_file: ModelFile, model_name: object) -> None:
    """Raise unless `model_file` can classify. `model_name` identifies it in the error message."""
    if not model_file.classes:
        raise VwldaError(
            f"{model_name} cannot classify: it needs labels of two classes or more when it is fitted. "
            "Put the images in class directories or give --labels, and fit again; `vwlda infer` works without labels."
        )


def get_inference_columns(model_file: ModelFile) -> frozenset[str]:
    """Return the optional columns that the model needs to infer part proportions."""
    return frozenset({"positions"} if model_file.model.needs_positions else ())


def run_inference(model_file: ModelFile, dataset: WordDataset, should_classify: bool = True) -> InferenceResult:
    """Return the part proportions and, if `should_classify`, the class probabilities of each row of `dataset`."""
    should_classify = should_classify and bool(model_file.classes)
    columns = frozenset({"positions", "fisher_vectors"}) if should_classify else get_inference_columns(model_file)
    label = "Classifying" if should_classify else "Inferring parts"
    chunks = dataset.map_batches(
        run_batch_inference, model_file, should_classify, progress_label=label, columns=columns
    )
    result = InferenceResult.from_chunks(list(chunks))
    if should_classify and not model_file.model.is_classifier:
        # Heads are ordered from best to worst.
        used_head = next(iter(result.head_probabilities))
        if used_head != next(iter(model_file.header["cross_validation"]), None):
            logging.getLogger(__name__).warning(
                "%s lacks the Fisher vectors (column `moments`) or positions that the model was trained with, "
                "so it is classified from %s alone.",
                dataset.path,
                used_head.replace("_", " "),
            )
    return result


def run_batch_inference(batch: WordBatch, model_file: ModelFile, should_classify: bool = True) -> InferenceResult:
    """Return the part proportions and, if `should_classify`, the class probabilities of each row of `batch`."""
    proportions = model_file.model.infer_proportions(batch.corpus)
    is_seen = model_file.is_in_training_set(batch)
    predictions = Predictions({}, np.zeros(len(batch)), np.zeros(len(batch), bool))
    if should_classify and model_file.classes:
        predictions = (model_file.classifier or Classifier({})).predict_batch(model_file.model, batch, proportions)
    rows, proportions = fill_missing_splits(batch.rows, is_seen), proportions.astype(np.float32)
    return InferenceResult(rows, batch.corpus.token_counts, is_seen, proportions, model_file.classes, *predictions)
