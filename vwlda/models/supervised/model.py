"""The base class of the supervised models: cross-validated fitting, classification and inference of the parts.

A part is a topic, as in LDA, and an image is a document. Positions are quantized to the cells of a grid. Given the
class c of an image, its tokens are independent, each with

    Pr(cell g, word k | c) = sum_m B_cgm lambda_mk,    B_cgm = Pr(cell g, part m | c).

The models differ only in how they parameterize B. Those without positions have a single cell. Bayes' rule, calibrated
as in `tempering`, gives an image's class probabilities q, under which the part of a token has

    Pr(m | g, k, image)  proportional to  lambda_mk sum_c q_c B_cgm.
"""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import softmax

from vwlda import limits
from vwlda.core.corpus import UNLABELLED, Corpus, compute_offsets
from vwlda.core.linalg import sum_by_group
from vwlda.core.parallel import split_range
from vwlda.errors import VwldaError
from vwlda.models.base import PartModel, TrainingContext, require_distributions, require_prior_range
from vwlda.models.counts import require_gibbs_token_limit, require_table_size
from vwlda.models.iteration import FitStats
from vwlda.models.math.dirichlet import make_prior_vector, sample_categorical, sample_dirichlet
from vwlda.models.supervised import kernels, tempering
from vwlda.models.supervised.count_table import TrainingSetStats, iter_masked_batches, require_vocabulary
from vwlda.models.supervised.grid import FINEST_RESOLUTION, PositionGrid, to_float32_weights
from vwlda.options.declaration import PriorValue
from vwlda.options.fitting import FitSettings

EM_OBJECTIVE_NAME = "log-posterior"
# The default pseudocounts. Cross-validated accuracy is insensitive to beta between 0.01 and 1.
DEFAULT_SUPERVISED_ALPHA = 1.0
DEFAULT_SUPERVISED_BETA = 0.1
# A calibration fold only needs about the accuracy of the final fit, which EM reaches early. Folds never use Gibbs.
MAX_FOLD_ITERATIONS = 10
# The size limit of the temporary (n_images, n_cells, M) array of sum_c q_c B_c, unless it has only 8 images.
MAX_MIXTURE_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class FitConfig:
    """The resolved settings, sizes and priors of one fit."""

    settings: FitSettings
    n_parts: int
    n_objects: int
    grid: PositionGrid
    n_class_rows: int  # C, plus one for the pseudo-class of unlabelled images if the fit uses them
    alpha: np.ndarray
    beta: np.ndarray
    is_final_fit: bool = True  # False for a calibration fold

    def make_initial_fields(self) -> dict[str, Any]:
        """Return the model's priors, and placeholders for the fields that are set when the fit ends."""
        return {
            "alpha": self.alpha,
            "beta": self.beta,
            "trace": np.zeros((1, 0)),
            "class_prior": np.ones(self.n_class_rows) / self.n_class_rows,
            "effective_tokens": np.array(tempering.DEFAULT_EFFECTIVE_TOKENS),
        }


def _make_priors(alpha: PriorValue, beta: PriorValue, n_parts: int, n_words: int) -> tuple[np.ndarray, np.ndarray]:
    require_table_size("lower --parts or --words", parts=n_parts, words=n_words)
    alpha_vector = make_prior_vector(alpha, n_parts, DEFAULT_SUPERVISED_ALPHA, "--alpha")
    return alpha_vector, make_prior_vector(beta, n_words, DEFAULT_SUPERVISED_BETA, "--beta")


@dataclass(frozen=True)
class SupervisedModel(PartModel):
    """A generative classifier. A subclass defines B as `cell_part_given_class`, and how to fit and sample it."""

    needs_labels: ClassVar[bool] = True
    is_classifier: ClassVar[bool] = True
    unused_settings: ClassVar[tuple[str, ...]] = ()  # fields of FitSettings that are ignored with a warning
    class_weights_field: ClassVar[str]  # the name of the field that has one row per class

    class_prior: np.ndarray  # nu (C,): the class frequencies of the training images
    effective_tokens: np.ndarray  # E, a scalar: the limit of an image's effective number of independent tokens
    # b_c (C,). It is empty in file format 1, whose models classify with the prior nu and no bonus.
    class_bonuses: np.ndarray = field(default_factory=lambda: np.empty(0), kw_only=True)

    STORED_KEYS: ClassVar = {
        "class_prior": "class_prior",
        "effective_tokens": "effective_tokens",
        "class_bonuses": "class_bonuses",
    }

    @property
    def n_classes(self) -> int:
        return len(self.class_prior)

    @property
    def cell_grid(self) -> PositionGrid:
        return PositionGrid()

    @property
    @abstractmethod
    def cell_part_given_class(self) -> np.ndarray:
        """B, as float32 (C, n_cells, M) with no value below MIN_PROBABILITY."""

    @classmethod
    @abstractmethod
    def _resolve_sizes(cls, settings: FitSettings, n_classes: int) -> tuple[int, int]:
        """Return (n_parts, n_objects). A model without objects has an n_objects of 1."""

    @classmethod
    @abstractmethod
    def _fit_uncalibrated(
        cls, context: TrainingContext, config: FitConfig, image_mask: np.ndarray, progress_label: str
    ) -> tuple[Self, FitStats]:
        """Fit the generative parameters to the training images in `image_mask`."""

    @classmethod
    @abstractmethod
    def _sample_cell_part_fields(cls, config: FitConfig, rng: np.random.Generator, std_scale: float) -> dict[str, Any]:
        """Sample the fields that define B from their priors, with standard deviations multiplied by `std_scale`."""

    @abstractmethod
    def _sample_token_fields(self, token_classes: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        """Sample the per-token fields of a `Corpus`, except for the words, given the class of each token."""

    @classmethod
    def _sample_model(cls, config: FitConfig, rng: np.random.Generator, std_scale: float = 1) -> Self:
        word_given_part = sample_dirichlet(np.tile(config.beta, (config.n_parts, 1)), rng)
        cell_part_fields = cls._sample_cell_part_fields(config, rng, std_scale)
        return cls(word_given_part, **cell_part_fields, **config.make_initial_fields())

    @classmethod
    def from_priors(
        cls,
        n_words: int,
        n_parts: int,
        alpha: PriorValue,
        beta: PriorValue,
        rng: np.random.Generator,
        *,
        n_classes: int = 1,
        n_objects: int = 1,
    ) -> Self:
        priors = _make_priors(alpha, beta, n_parts, n_words)
        config = FitConfig(FitSettings(), n_parts, n_objects, PositionGrid(FINEST_RESOLUTION), n_classes, *priors)
        return cls._sample_model(config, rng)

    @classmethod
    def fit(cls, context: TrainingContext, settings: FitSettings) -> tuple[Self, FitStats]:
        """Calibrate on short cross-validation fits, and then fit the final model to all training images."""
        config, stats = cls._prepare_fit(context, settings)
        is_labelled = stats.labels != UNLABELLED
        class_prior = np.bincount(stats.labels[is_labelled], minlength=context.n_classes) / is_labelled.sum()
        image_mask = is_labelled | (config.n_class_rows > context.n_classes)

        checkpoint = tempering.FoldCheckpoint(context.checkpoint, context.n_classes)
        context = replace(context, checkpoint=checkpoint)
        groups = np.arange(len(is_labelled)) if context.duplicate_groups is None else context.duplicate_groups
        folds = tempering.CalibrationFolds(stats.labels, stats.token_counts, groups, context.n_classes)
        iterations = min(settings.iterations or MAX_FOLD_ITERATIONS, MAX_FOLD_ITERATIONS)
        fold_settings = FitSettings(iterations=iterations, seed=settings.seed)
        fold_config = replace(config, settings=fold_settings, is_final_fit=False)
        for is_held_out in folds.held_out_masks[checkpoint.n_finished_folds :]:
            progress_label = f"Calibrating, fold {checkpoint.n_finished_folds + 1} of {len(folds.held_out_masks)}"
            model, _ = cls._fit_uncalibrated(context, fold_config, image_mask & ~is_held_out, progress_label)
            model = model._with_class_prior(class_prior)
            batches = (batch.select_images(mask) for batch, mask in iter_masked_batches(context, is_held_out))
            checkpoint.record_fold_scores(map(model.compute_class_log_likelihoods, batches))
        effective_tokens, bonuses = folds.fit_tempering(checkpoint.fold_scores)

        model, fit_stats = cls._fit_uncalibrated(context, config, image_mask, f"Fitting {cls.name}")
        model = model._with_class_prior(class_prior)
        model = replace(model, effective_tokens=np.array(effective_tokens), class_bonuses=bonuses)
        indices = folds.out_of_fold_indices
        posterior = model._compute_class_posterior(checkpoint.fold_scores[: len(indices)], stats.token_counts[indices])
        context.record_out_of_fold(indices, posterior)
        return model, fit_stats | {"calibration_images": len(indices), "effective_tokens": effective_tokens}

    @classmethod
    def _prepare_fit(cls, context: TrainingContext, settings: FitSettings) -> tuple[FitConfig, TrainingSetStats]:
        """Validate `settings`, scan the images once, choose the grid, and check the sizes of all large arrays."""
        n_classes, n_words = context.n_classes, context.n_words
        cls.validate_settings(settings)
        if not 1 <= n_classes <= (max_classes := limits.MAX_CLASSES):
            raise VwldaError(f"{cls.name} takes 1 to {max_classes:,} classes, not {n_classes:,}; use --model lda.")
        for name in cls.unused_settings:
            if getattr(settings, name) is not None:
                logging.getLogger(__name__).warning("The %s model ignores --%s.", cls.name, name)
                settings = replace(settings, **{name: None})  # type: ignore[arg-type]
        n_parts, n_objects = cls._resolve_sizes(settings, n_classes)
        require_table_size("lower --words", classes=n_classes, words=n_words)
        alpha, beta = _make_priors(settings.alpha, settings.beta, n_parts, n_words)

        stats = TrainingSetStats.from_context(context, cls.needs_positions)
        if settings.method == "gibbs":
            require_gibbs_token_limit(stats.token_counts.sum())
        has_unlabelled_tokens = stats.token_counts[stats.labels == UNLABELLED].any()
        n_rows = n_classes + 1 if has_unlabelled_tokens and not cls.has_part_per_class else n_classes
        grid = PositionGrid()
        if cls.needs_positions:
            elements_per_cell = max(n_rows * n_words, n_rows * n_parts, n_objects * n_parts, n_objects * n_rows)
            grid = PositionGrid.from_margin_histogram(stats.margin_histogram, elements_per_cell)
            require_table_size("lower --words", classes=n_rows, cells=grid.n_cells, words=n_words)
            require_table_size("lower --parts", classes=n_rows, cells=grid.n_cells, parts=n_parts)
            require_table_size("lower --objects or --words", objects=n_objects, words=n_words)
            require_table_size("lower --objects or --parts", objects=n_objects, cells=grid.n_cells, parts=n_parts)
        return FitConfig(settings, n_parts, n_objects, grid, n_rows, alpha, beta), stats

    def _with_class_prior(self, class_prior: np.ndarray) -> Self:
        """Return the model with `class_prior`, and without the pseudo-class of unlabelled images."""
        weights = getattr(self, self.class_weights_field)[: len(class_prior)]
        return replace(self, class_prior=class_prior, **{self.class_weights_field: weights})

    def validate_arrays(self) -> None:
        super().validate_arrays()
        require_distributions("class_prior", self.class_prior, (self.class_prior.size,))
        require_prior_range("effective_tokens", self.effective_tokens, ())
        bonuses = self.class_bonuses
        has_valid_type = bonuses.shape in ((0,), (self.n_classes,)) and bonuses.dtype == np.float64
        if not (has_valid_type and (abs(bonuses) < 1e3).all()):
            raise ValueError("class_bonuses does not hold one float64 between -1,000 and 1,000 for each class")
        if self.n_classes * self.cell_grid.n_cells * max(self.n_words, self.n_parts) > limits.MAX_PARAMETER_ARRAY_SIZE:
            raise ValueError(f"its class-by-cell tables would hold over {limits.MAX_PARAMETER_ARRAY_SIZE:,} values")

    def is_valid_class_count(self, n_classes: int) -> bool:
        return n_classes == self.n_classes

    @cached_property
    def _word_weights(self) -> np.ndarray:
        return to_float32_weights(self.word_given_part.T)

    @cached_property
    def _log_likelihood_table(self) -> np.ndarray:
        """log Pr(cell, word | class), as float32 (n_cells * K, C)."""
        table = self._word_weights @ np.ascontiguousarray(self.cell_part_given_class.transpose(1, 2, 0))
        return np.log(table, out=table).reshape(-1, self.n_classes)

    def compute_class_log_likelihoods(self, corpus: Corpus) -> np.ndarray:
        """Return the (n_images, C) log-probability of each image's words and cells under each class."""
        require_vocabulary(corpus, self.n_words)
        row_indices = self.cell_grid.compute_token_cells(corpus) * np.int32(self.n_words) + corpus.words
        return sum_by_group(corpus.image_indices, self._log_likelihood_table, len(corpus), row_indices, np.float64)

    def predict_class_probabilities(self, corpus: Corpus) -> np.ndarray:
        return self._compute_class_posterior(self.compute_class_log_likelihoods(corpus), corpus.token_counts)

    def _compute_class_posterior(self, log_likelihoods: np.ndarray, token_counts: np.ndarray) -> np.ndarray:
        """Apply the tempered Bayes' rule. With bonuses, the prior is uniform over the classes with training images."""
        prior = np.sign(self.class_prior) if self.class_bonuses.size else self.class_prior
        bonuses = self.class_bonuses if self.class_bonuses.size else 0.0
        logits = tempering.scale_log_likelihoods(log_likelihoods, token_counts, float(self.effective_tokens), bonuses)
        with np.errstate(divide="ignore"):  # A class without training images has a prior of 0.
            return softmax(np.log(prior) + logits, axis=1)

    def compute_part_given_class(self) -> np.ndarray:
        part_weights = self.cell_part_given_class.sum(1, dtype=np.float64)
        return part_weights / part_weights.sum(1, keepdims=True)

    def _iter_mixtures(self, observed: Corpus, query: Corpus) -> Iterator[tuple[Corpus, np.ndarray, np.ndarray]]:
        """Yield (block, mixture, row_indices) for blocks of `query`, with q inferred from `observed`.

        `mixture` is sum_c q_c B_c, with shape (len(block) * n_cells, M). `row_indices` holds the row of each token.
        """
        require_vocabulary(query, self.n_words)
        class_probabilities = to_float32_weights(self.predict_class_probabilities(observed))
        block_size = max(8, MAX_MIXTURE_ELEMENTS // self.cell_part_given_class[0].size)
        for images in split_range(len(query), block_size) or [slice(0, 0)]:
            block = query.select_images(np.arange(images.start, images.stop))
            mixture = np.tensordot(class_probabilities[images], self.cell_part_given_class, 1)
            row_indices = block.image_indices * self.cell_grid.n_cells + self.cell_grid.compute_token_cells(block)
            yield block, mixture.reshape(-1, self.n_parts), row_indices

    def infer_proportions(self, corpus: Corpus) -> np.ndarray:
        """Return the expected fraction of each image's tokens in each part, or its prior mean for an empty image."""
        count_chunks = [
            kernels.sum_normalized_products(self._word_weights, block.words, mixture, row_indices, block.offsets)[0]
            for block, mixture, row_indices in self._iter_mixtures(corpus, corpus)
        ]
        counts = np.concatenate(count_chunks)
        if not corpus.token_counts.all():
            counts[corpus.token_counts == 0] = self.class_prior @ self.cell_part_given_class.sum(1)
        return counts / counts.sum(1, keepdims=True)

    def assign_tokens(self, corpus: Corpus) -> Corpus:
        part_chunks = [
            kernels.find_argmax_products(self._word_weights, block.words, mixture, row_indices)
            for block, mixture, row_indices in self._iter_mixtures(corpus, corpus)
        ]
        return replace(corpus, parts=np.concatenate(part_chunks), objects=None)

    def score_held_out_words(self, observed: Corpus, held_out: Corpus) -> np.ndarray:
        """Return each image's total log Pr(word | cell, observed tokens) over its tokens in `held_out`."""
        score_chunks = []
        for block, mixture, rows in self._iter_mixtures(observed, held_out):
            _, joint = kernels.sum_normalized_products(self._word_weights, block.words, mixture, rows, block.offsets)
            word_given_cell = joint / mixture.sum(1)[rows]
            score_chunks.append(np.bincount(block.image_indices, np.log(word_given_cell), len(block)))
        return np.concatenate(score_chunks, dtype=np.float64)

    def sample(self, lengths: np.ndarray, rng: np.random.Generator) -> Corpus:
        labels = sample_categorical(self.class_prior[None], np.zeros(len(lengths), np.intp), rng)
        token_fields = self._sample_token_fields(np.repeat(labels, lengths), rng)
        words = sample_categorical(self.word_given_part, token_fields["parts"], rng)
        return Corpus(self.n_words, compute_offsets(lengths), words, labels=labels, **token_fields)
