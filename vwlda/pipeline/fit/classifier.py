"""Classifier training for `fit` and `tune`, with the feature matrices buffered on disk.

The features that do not depend on the part model are computed on a background thread while that model is fitted.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vwlda.classifier.classifier import Classifier
from vwlda.classifier.feature_space import FeatureSpace
from vwlda.classifier.features import (
    N_PYRAMID_CELLS,
    FeatureArrays,
    compute_histogram_features,
    compute_part_features,
    compute_word_features,
)
from vwlda.classifier.out_of_fold import TopKPredictions
from vwlda.classifier.training import TrainedHeads, train_heads
from vwlda.classifier.training_set import TrainingSet
from vwlda.core.batch import ImageTable, WordBatch
from vwlda.core.session import get_executor, run_in_background
from vwlda.io.formats.outputs import create_temp_directory, wrap_write_errors
from vwlda.io.formats.spool import DiskRowBuffer
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.models.base import PartModel
from vwlda.models.counts import require_table_size

logger = logging.getLogger(__name__)


class _PrecomputedFeatures(NamedTuple):
    """The training examples, and their features that do not depend on the part model."""

    dataset: WordDataset  # Its row mask selects the examples.
    row_indices: np.ndarray  # The indices of the examples among the rows that the part model is fitted to.
    training_set: TrainingSet
    image_keys: np.ndarray
    buffers: dict[str, DiskRowBuffer]  # By feature name.
    feature_space: FeatureSpace | None  # None for a part model that is itself a classifier.
    temp_directory: Path


@contextmanager
def open_classifier_trainer(
    dataset: WordDataset, classes: list[str], model_class: type[PartModel], seed: int, temp_sibling_path: Path | None
) -> Iterator["ClassifierTrainer"]:
    """Start computing the features of the selected rows of `dataset`, and yield a trainer for them.

    Within the context, the caller fits a `model_class` to the same rows and passes it to `train_classifier`.
    """
    if not classes:
        yield ClassifierTrainer(None, seed)
        return
    is_upright = dataset.codebook is None or dataset.codebook.codebook.is_upright
    has_pyramid = is_upright and "positions" in dataset.columns
    if not model_class.is_classifier:
        n_features = dataset.n_words * (1 + N_PYRAMID_CELLS * has_pyramid)
        require_table_size("lower --words", classes=len(classes), features=n_features)
    with create_temp_directory(temp_sibling_path) as directory:
        task = partial(_build_word_features, dataset, classes, model_class.is_classifier, has_pyramid, seed, directory)
        with run_in_background(task) as wait_for_features:
            yield ClassifierTrainer(wait_for_features, seed)


@dataclass
class ClassifierTrainer:
    """Completes the classifier once the part model is fitted. Create it with `open_classifier_trainer`."""

    wait_for_features: Callable[[], _PrecomputedFeatures | None] | None  # None if there are no classes.
    seed: int
    _out_of_fold: tuple[np.ndarray, np.ndarray] | None = None

    def record_out_of_fold(self, row_indices: np.ndarray, probabilities: np.ndarray) -> None:
        """Store the out-of-fold class probabilities that a generative classifier computes while it is fitted."""
        self._out_of_fold = row_indices, probabilities

    def train_classifier(self, model: PartModel) -> tuple[Classifier, dict[str, Any]] | tuple[None, None]:
        """Return the classifier and its cross-validation results, or (None, None) if there are no examples."""
        if not self.wait_for_features:
            return None, None
        if not (features := self.wait_for_features()):
            logger.warning("No labelled training image has any words, so the model will not classify.")
            return None, None
        training_set = features.training_set
        if features.feature_space:
            part_buffer = DiskRowBuffer(features.temp_directory / "parts")
            for part_features in features.dataset.map_batches(
                _infer_part_features, model, progress_label="Inferring parts", columns=frozenset()
            ):
                with wrap_write_errors(features.temp_directory):
                    part_buffer.append_rows(part_features)
            heads = train_heads(features.feature_space, part_buffer, training_set, get_executor().local_executor)
        else:
            heads = self._evaluate_out_of_fold(features.row_indices, training_set)
        classifier = Classifier.from_heads(
            heads.arrays, heads.out_of_fold, features.buffers, training_set, features.image_keys, self.seed
        )
        return classifier, heads.cv_results

    def _evaluate_out_of_fold(self, example_rows: np.ndarray, training_set: TrainingSet) -> TrainedHeads:
        """Return heads without weights, which hold the recorded out-of-fold predictions and their accuracy."""
        rows, probabilities = self._out_of_fold or (np.empty(0, np.intp), np.empty((0, len(training_set.classes))))
        _, example_indices, prediction_indices = np.intersect1d(example_rows, rows, return_indices=True)
        probabilities = probabilities[prediction_indices]
        cv_results = {"bayes": training_set.select_rows(example_indices).compute_accuracy_metrics(probabilities)}
        return TrainedHeads({}, cv_results, TopKPredictions.from_probabilities(example_indices, probabilities))


def _build_word_features(
    dataset: WordDataset, classes: list[str], is_generative: bool, has_pyramid: bool, seed: int, temp_directory: Path
) -> _PrecomputedFeatures | None:
    """Compute the features of the distinct labelled rows that have words. Return None if there are no such rows.

    A model that `is_generative` classifies by Bayes' rule, and needs only word histograms.
    """
    all_rows, selected_rows = np.arange(sum(dataset.chunk_sizes)), np.flatnonzero(dataset.is_selected)
    rows = dataset.load_image_table().select_rows(selected_rows)
    example_rows = _find_distinct_labelled_rows(rows)
    columns = frozenset([] if is_generative else ["fisher_vectors"] + ["positions"] * has_pyramid)
    buffers: dict[str, DiskRowBuffer] = {}
    key_chunks, mask_chunks = [], []
    dataset = dataset.with_row_mask(np.isin(all_rows, selected_rows[example_rows]))
    for features, image_keys, has_words in dataset.map_batches(
        _compute_batch_features, is_generative, has_pyramid, progress_label="Computing features", columns=columns
    ):
        key_chunks.append(image_keys[has_words])
        mask_chunks.append(has_words)
        with wrap_write_errors(temp_directory):
            for name, values in features.items():
                buffers.setdefault(name, DiskRowBuffer(temp_directory / name)).append_rows(values[has_words])
    if not any(map(len, key_chunks)):
        return None
    example_rows, image_keys = example_rows[np.concatenate(mask_chunks)], np.concatenate(key_chunks)
    training_set = TrainingSet(classes, rows.encode_labels(classes), rows.split_group_ids).select_rows(example_rows)
    feature_space = None if is_generative else FeatureSpace(buffers, training_set, seed, get_executor().local_executor)
    dataset = dataset.with_row_mask(np.isin(all_rows, selected_rows[example_rows]))
    return _PrecomputedFeatures(dataset, example_rows, training_set, image_keys, buffers, feature_space, temp_directory)


def _find_distinct_labelled_rows(rows: ImageTable) -> np.ndarray:
    """Return the sorted indices of the labelled rows, without repetitions of the same pixel hash and label."""
    keys = [f"{pixel_hash or row}:{rows.labels[row]}" for row, pixel_hash in enumerate(rows.pixel_hashes)]
    return np.intersect1d(np.flatnonzero(rows.is_labelled), np.unique(keys, return_index=True)[1])


def _compute_batch_features(
    batch: WordBatch, is_generative: bool, has_pyramid: bool
) -> tuple[FeatureArrays, np.ndarray, np.ndarray]:
    """Return the features, the image keys and the mask of the rows that have words."""
    if is_generative:
        features = compute_histogram_features(batch.corpus)
    else:
        corpus = batch.corpus if has_pyramid else replace(batch.corpus, positions=None)
        features = compute_word_features(corpus, batch.fisher_vectors)
    return features, batch.index_keys[:, 0], batch.corpus.token_counts > 0


def _infer_part_features(batch: WordBatch, model: PartModel) -> np.ndarray:
    return compute_part_features(model.infer_proportions(batch.corpus))
