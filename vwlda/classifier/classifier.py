"""The classifier that a model file stores: regression heads, out-of-fold predictions and the open-set detector.

The `fit` command builds it from the output of `train_heads`. At inference time, it receives each batch of visual words
after the topic model has inferred the part proportions.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from vwlda.classifier.features import (
    MAX_HISTOGRAM_BINS,
    FeatureArrays,
    StoredFeatures,
    compute_histogram_features,
    compute_part_features,
    compute_part_pyramid_features,
    compute_word_features,
)
from vwlda.classifier.heads import ClassifierHeads
from vwlda.classifier.open_set import MIN_DETECTOR_IMAGES, UnknownDetector, compute_logit_margin
from vwlda.classifier.out_of_fold import OutOfFoldPredictions, TopKPredictions
from vwlda.classifier.training_set import TrainingSet
from vwlda.core.batch import WordBatch
from vwlda.core.serialization import Arrays, Storable
from vwlda.models.base import PartModel

# The unknown score of an image without tokens.
EMPTY_IMAGE_UNKNOWN_SCORE = 10.0

StorableT = TypeVar("StorableT", bound=Storable)


class Predictions(NamedTuple):
    """The classifier's output for a batch of images."""

    probabilities_by_head: dict[str, np.ndarray]  # (n_images, n_classes) for each head, the preferred head first
    unknown_scores: np.ndarray  # positive for an image that resembles none of the classes
    is_out_of_fold: np.ndarray  # whether the preferred head's row is a training image's stored out-of-fold prediction


@dataclass(frozen=True)
class Classifier:
    """Wraps the arrays under "classifier/" in a model file.

    A model with `is_classifier` predicts classes itself and has no heads. Files of format 1 have neither out-of-fold
    predictions nor a detector.
    """

    arrays: Arrays

    @classmethod
    def from_heads(
        cls,
        head_arrays: Arrays,
        out_of_fold: TopKPredictions,
        features: StoredFeatures,
        training_set: TrainingSet,
        image_keys: np.ndarray,
        seed: int,
    ) -> "Classifier":
        """Combine trained heads with their `out_of_fold` predictions and a detector fitted to the main block.

        `image_keys` identifies each image of `training_set`. `seed` must be the one that `FeatureSpace` was given.
        """
        components: dict[str, Storable] = {}
        main_indices = np.sort(training_set.split_into_blocks(seed)[0])
        unknown_scores = np.full(len(image_keys), np.nan)
        main_predictions = out_of_fold.select_rows(np.isin(out_of_fold.image_indices, main_indices))
        if len(main_predictions.image_indices) >= MIN_DETECTOR_IMAGES:
            test_indices = np.searchsorted(main_indices, main_predictions.image_indices)
            probabilities = main_predictions.to_dense_probabilities(len(training_set.classes))
            components["unknown"], unknown_scores[main_predictions.image_indices] = UnknownDetector.fit(
                features["bag"][main_indices], training_set.select_rows(main_indices), test_indices, probabilities
            )
        components["out_of_fold"] = OutOfFoldPredictions.from_predictions(
            out_of_fold, image_keys, training_set.groups, unknown_scores
        )
        arrays = dict(head_arrays)
        for prefix, component in components.items():
            arrays |= {f"{prefix}/{key}": array for key, array in component.to_arrays().items()}
        return cls(arrays)

    def _load_component(self, prefix: str, component_class: type[StorableT]) -> StorableT | None:
        arrays = {key.removeprefix(prefix): array for key, array in self.arrays.items() if key.startswith(prefix)}
        return component_class.from_arrays(arrays) if arrays else None

    @cached_property
    def heads(self) -> ClassifierHeads:
        return ClassifierHeads(self.arrays)

    @cached_property
    def out_of_fold(self) -> OutOfFoldPredictions | None:
        return self._load_component("out_of_fold/", OutOfFoldPredictions)

    @cached_property
    def unknown_detector(self) -> UnknownDetector | None:
        return self._load_component("unknown/", UnknownDetector)

    def with_window_tolerance(self, is_upsampled: bool) -> "Classifier":
        """Return the classifier with the detector of `UnknownDetector.with_window_tolerance`."""
        detector = self.unknown_detector
        arrays = detector.with_window_tolerance(is_upsampled).to_arrays() if detector else {}
        return Classifier({**self.arrays, **{f"unknown/{key}": array for key, array in arrays.items()}})

    def predict_batch(self, model: PartModel, batch: WordBatch, proportions: np.ndarray) -> Predictions:
        """Classify `batch`, given its (n_images, n_parts) part `proportions`.

        Training images get their stored out-of-fold results. Images without tokens get uniform probabilities.
        """
        if model.is_classifier:
            features = compute_histogram_features(batch.corpus)
            probabilities_by_head = {"bayes": model.predict_class_probabilities(batch.corpus)}
        else:
            features = self._compute_features(model, batch, proportions)
            probabilities_by_head = self.heads.predict_probabilities(features)
        probabilities = next(iter(probabilities_by_head.values()))
        n_classes = probabilities.shape[1]
        is_out_of_fold, stored_scores = np.zeros(len(batch), bool), np.full(len(batch), np.nan)
        if self.out_of_fold:
            stored, scores = self.out_of_fold.find_predictions(batch.index_keys[:, 0])
            probabilities[stored.image_indices] = stored.to_dense_probabilities(n_classes)
            is_out_of_fold[stored.image_indices], stored_scores[stored.image_indices] = True, scores
        is_empty = batch.corpus.token_counts == 0
        for head_probabilities in probabilities_by_head.values():
            head_probabilities[is_empty] = 1 / n_classes
        if self.unknown_detector:
            scores = self.unknown_detector.score_samples(features["bag"], probabilities)
        else:  # These scores rank the images, but are never positive.
            scores = np.minimum(-compute_logit_margin(probabilities), 0)
        scores = np.select([is_empty, np.isnan(stored_scores)], [EMPTY_IMAGE_UNKNOWN_SCORE, scores], stored_scores)
        return Predictions(probabilities_by_head, scores, is_out_of_fold)

    def _compute_features(self, model: PartModel, batch: WordBatch, proportions: np.ndarray) -> FeatureArrays:
        has_pyramid = self.heads.has_spatial_pyramid(model.n_words)
        corpus = batch.corpus if has_pyramid else replace(batch.corpus, positions=None)
        features = compute_word_features(corpus, batch.fisher_vectors) | {"parts": compute_part_features(proportions)}
        if "regions/landmarks" in self.arrays and corpus.positions is not None:
            features |= compute_part_pyramid_features(corpus, proportions, model.word_given_part)
        return features

    def validate_arrays(self, n_parts: int, n_words: int, n_fisher_bytes: int, n_classes: int) -> None:
        """Raise ValueError or KeyError unless the arrays match these sizes. `n_parts` is 0 if there are no heads."""
        shapes = self.heads.get_expected_shapes(n_parts, n_words, n_fisher_bytes, n_classes) if n_parts else {}
        if self.unknown_detector:
            detector_shapes = self.unknown_detector.get_expected_shapes(min(n_words, MAX_HISTOGRAM_BINS), n_classes)
            shapes |= {f"unknown/{key}": shape for key, shape in detector_shapes.items()}
        for key, shape in shapes.items():
            if self.arrays[key].shape != shape or not np.isfinite(self.arrays[key]).all():
                raise ValueError(f"classifier/{key} is not a finite array of shape {shape}")
        if self.out_of_fold:
            self.out_of_fold.validate_arrays(n_classes)
