"""The author-topic model (Rosen-Zvi and others, 2004), with an image's class as its only author and parts as topics.

A token in an image of class c has a part p ~ Cat(pi_c) and a word f ~ Cat(lambda_p). This is LDA with one long
document per class, so the Gibbs samplers of LDA apply unchanged. With P_cm the expected number of tokens of class c in
part m, the M-step of EM is

    pi_cm = (alpha_m + P_cm) / sum_m (alpha_m + P_cm).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from vwlda.models.base import TrainingContext, require_distributions
from vwlda.models.iteration import FitStats
from vwlda.models.lda.gibbs import fit_gibbs
from vwlda.models.lda.priors import DirichletPriors
from vwlda.models.math.count_blocks import WordCounts, build_count_blocks
from vwlda.models.math.dirichlet import compute_posterior_mean, sample_categorical, sample_dirichlet
from vwlda.models.supervised.count_table import ClassCountTable
from vwlda.models.supervised.em import EmModel, choose_component_count
from vwlda.models.supervised.grid import to_float32_weights
from vwlda.models.supervised.initialization import initialize_spatial_clusters
from vwlda.models.supervised.model import FitConfig
from vwlda.options.fitting import FitSettings


@dataclass(frozen=True)
class ClassMixtureModel(EmModel):
    """The base class of the author-topic and constellation models, in which each class is a mixture of the parts."""

    class_weights_field: ClassVar[str] = "part_given_class"
    parts_per_class: ClassVar[int]  # sets the default number of parts

    part_given_class: np.ndarray  # pi (C, M)

    STORED_KEYS: ClassVar = {"part_given_class": "part_given_class"}

    @classmethod
    def _resolve_sizes(cls, settings: FitSettings, n_classes: int) -> tuple[int, int]:
        return settings.parts or choose_component_count(n_classes, cls.parts_per_class), 1

    def _run_m_step(self, ratio_products: np.ndarray) -> Self:
        class_part_counts = (self.cell_part_given_class * ratio_products).sum(1, dtype=np.float64)
        return replace(self, part_given_class=compute_posterior_mean(class_part_counts, self.alpha))

    def _compute_log_prior(self) -> float:
        return float((self.alpha * np.log(self.part_given_class)).sum())

    @classmethod
    def _sample_cell_part_fields(cls, config: FitConfig, rng: np.random.Generator, std_scale: float) -> dict[str, Any]:
        return {"part_given_class": sample_dirichlet(np.tile(config.alpha, (config.n_class_rows, 1)), rng)}

    def _sample_token_fields(self, token_classes: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        return {"parts": sample_categorical(self.part_given_class, token_classes, rng)}

    def validate_arrays(self) -> None:
        super().validate_arrays()
        require_distributions("part_given_class", self.part_given_class, (self.n_classes, self.n_parts))


@dataclass(frozen=True)
class AuthorTopicModel(ClassMixtureModel):
    """The author-topic model, fitted by EM or by Gibbs sampling. It ignores positions."""

    name: ClassVar[str] = "author-topic"
    supported_methods: ClassVar[tuple[str, ...]] = ("variational", "gibbs")
    parts_per_class: ClassVar[int] = 2

    @classmethod
    def _fit_uncalibrated(
        cls, context: TrainingContext, config: FitConfig, image_mask: np.ndarray, progress_label: str
    ) -> tuple[Self, FitStats]:
        if config.settings.method != "gibbs":
            return super()._fit_uncalibrated(context, config, image_mask, progress_label)
        class_word_counts = ClassCountTable(context, config.grid, config.n_class_rows, image_mask).counts[:, 0]
        blocks = build_count_blocks([WordCounts.from_matrix(class_word_counts)], config.n_parts)
        priors = DirichletPriors.from_settings(config.settings, config.n_parts, context.n_words)
        estimate = fit_gibbs(blocks, priors, config.settings, context)
        model_fields = config.make_initial_fields() | estimate.to_model_fields()
        part_given_class = compute_posterior_mean(estimate.image_counts, estimate.alpha)
        return cls(part_given_class=part_given_class, **model_fields), estimate.fit_stats

    @classmethod
    def _initialize_model(cls, table: ClassCountTable, config: FitConfig, restart_index: int) -> Self:
        clusters = initialize_spatial_clusters(table, config.n_parts, config.settings.seed, restart_index)
        word_given_part = compute_posterior_mean(clusters.word_counts, config.beta)
        return cls(word_given_part, part_given_class=clusters.cluster_given_class, **config.make_initial_fields())

    @cached_property
    def cell_part_given_class(self) -> np.ndarray:
        return to_float32_weights(self.part_given_class[:, None])
