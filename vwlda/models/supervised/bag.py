"""The bag-of-words model (`--model bag`), which is multinomial naive Bayes with one part (topic) per class.

A token in an image of class c has the word f ~ Cat(lambda_c). There are no latent variables, so with n_ck tokens of
word k in class c, the fit is the posterior mean

    lambda_ck = (beta_k + n_ck) / sum_k (beta_k + n_ck).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from vwlda.core.corpus import Corpus
from vwlda.models.base import TrainingContext
from vwlda.models.iteration import FitStats
from vwlda.models.math.dirichlet import compute_posterior_mean
from vwlda.models.supervised.count_table import ClassCountTable
from vwlda.models.supervised.grid import to_float32_weights
from vwlda.models.supervised.model import EM_OBJECTIVE_NAME, FitConfig, SupervisedModel
from vwlda.options.fitting import FitSettings


@dataclass(frozen=True)
class BagModel(SupervisedModel):
    """Multinomial naive Bayes. An image's part proportions are its class probabilities."""

    name: ClassVar[str] = "bag"
    unused_settings: ClassVar[tuple[str, ...]] = ("parts", "objects", "alpha")
    has_part_per_class: ClassVar[bool] = True
    class_weights_field: ClassVar[str] = "word_given_part"

    @classmethod
    def _resolve_sizes(cls, settings: FitSettings, n_classes: int) -> tuple[int, int]:
        return n_classes, 1

    @classmethod
    def _fit_uncalibrated(
        cls, context: TrainingContext, config: FitConfig, image_mask: np.ndarray, progress_label: str
    ) -> tuple[Self, FitStats]:
        counts = ClassCountTable(context, config.grid, config.n_class_rows, image_mask).counts[:, 0]
        model = cls(compute_posterior_mean(counts, config.beta), **config.make_initial_fields())
        objective = float(((counts + config.beta) * np.log(model.word_given_part)).sum())
        # One step reaches the optimum, so further iterations only repeat the objective.
        trace = np.full((1, config.settings.iterations or 1), objective)
        fit_stats = {"objective": EM_OBJECTIVE_NAME, "iterations": trace.size, "converged": True}
        return replace(model, trace=trace), fit_stats

    @cached_property
    def cell_part_given_class(self) -> np.ndarray:
        return to_float32_weights(np.eye(self.n_classes)[:, None])

    @classmethod
    def _sample_cell_part_fields(cls, config: FitConfig, rng: np.random.Generator, std_scale: float) -> dict[str, Any]:
        return {}

    def _sample_token_fields(self, token_classes: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        return {"parts": token_classes}

    def validate_arrays(self) -> None:
        super().validate_arrays()
        if self.n_parts != self.n_classes:
            raise ValueError(f"word_given_part has {self.n_parts:,} rows for {self.n_classes:,} classes")

    def get_object_assignment(self) -> tuple[np.ndarray, int]:
        return np.arange(self.n_parts, dtype=np.int32), self.n_parts

    def infer_proportions(self, corpus: Corpus) -> np.ndarray:
        return self.predict_class_probabilities(corpus)

    def assign_tokens(self, corpus: Corpus) -> Corpus:
        classes = self.predict_class_probabilities(corpus).argmax(1).astype(np.int32)
        return replace(corpus, parts=np.repeat(classes, corpus.token_counts), objects=None)
