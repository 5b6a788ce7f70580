"""Latent Dirichlet allocation (Blei, Ng and Jordan, 2003), the default model.

A part is an LDA topic, and an image is a document. Token j of image i has a latent part p_ij and a visual word f_ij:

    lambda_m ~ Dir(beta),    pi_i ~ Dir(alpha),    p_ij ~ Cat(pi_i),    f_ij ~ Cat(lambda_{p_ij})

This module dispatches to the fitting methods in `variational`, `seeded`, `gibbs` and `observed`. Each estimates the
counts F_mk of word k in part m, and the model stores the posterior mean of lambda:

    word_given_part[m, k] = (beta_k + F_mk) / sum_k (beta_k + F_mk)
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from vwlda import limits
from vwlda.core.corpus import Corpus, compute_offsets
from vwlda.core.parallel import SERIAL_EXECUTOR, Executor, split_range
from vwlda.errors import SettingError, VwldaError
from vwlda.models.base import ModelSizes, PartModel, TrainingContext
from vwlda.models.counts import require_table_size
from vwlda.models.iteration import FitStats
from vwlda.models.lda.gibbs import fit_gibbs
from vwlda.models.lda.observed import fit_observed_parts
from vwlda.models.lda.priors import DirichletPriors, LdaEstimate
from vwlda.models.lda.proportions import compute_relative_word_weights, infer_part_proportions
from vwlda.models.lda.seeded import fit_seeded_lda
from vwlda.models.lda.tiles import MIN_LOCAL_PARTS, choose_tiles_per_side, split_into_tiles
from vwlda.models.lda.variational import fit_variational
from vwlda.models.math.count_blocks import WordCounts, build_count_blocks
from vwlda.models.math.dirichlet import sample_categorical, sample_dirichlet
from vwlda.options.declaration import PriorValue, require_range
from vwlda.options.fitting import FIT_METHODS, FitSettings

# The default is one part per IMAGES_PER_PART images, within these bounds. More parts would each fit a single image.
IMAGES_PER_PART = 4
MIN_DEFAULT_PARTS = 4
MAX_DEFAULT_PARTS = 128
# The lower bound is higher when superpixel clusters initialize the parts, because one image has many types of region.
MIN_SEGMENTATION_PARTS = 16
# The size limit of a temporary (n_images, K) matrix.
_MAX_CHUNK_ELEMENTS = 1 << 20


def _choose_part_count(n_images: int, min_parts: int) -> int:
    return min(max(n_images // IMAGES_PER_PART, min_parts), MAX_DEFAULT_PARTS)


@dataclass(frozen=True)
class LdaModel(PartModel):
    """A fitted LDA model. It is unsupervised, and has no fields beyond those of `PartModel`."""

    name: ClassVar[str] = "lda"
    supported_methods: ClassVar[tuple[str, ...]] = FIT_METHODS
    supports_tiles: ClassVar[bool] = True

    @classmethod
    def choose_segmentation_sizes(cls, settings: FitSettings, n_images: int, n_classes: int) -> ModelSizes | None:
        is_plain_lda = settings.tiles or settings.alpha is not None
        has_image_level_parts = settings.parts and settings.parts < MIN_LOCAL_PARTS and not settings.objects
        if is_plain_lda or has_image_level_parts or not cls.can_use_initial_assignments(settings):
            return None
        default_n_parts = max(_choose_part_count(n_images, MIN_SEGMENTATION_PARTS), 2 * (settings.objects or 0))
        return settings.parts or default_n_parts, settings.objects

    @classmethod
    def can_use_initial_assignments(cls, settings: FitSettings) -> bool:
        return settings.method == "variational" and settings.start != "random"

    @classmethod
    def resolve_image_settings(cls, settings: FitSettings, n_images: int) -> FitSettings:
        return replace(settings, tiles=settings.tiles or choose_tiles_per_side(settings, n_images))

    @classmethod
    def fit(cls, context: TrainingContext, settings: FitSettings) -> tuple[Self, FitStats]:
        cls.validate_settings(settings)
        if settings.method == "known":
            return cls._from_estimate(fit_observed_parts(context, settings))
        batches = (WordCounts.from_corpus(split_into_tiles(batch, settings.tiles or 1)) for batch in context.batches())
        return cls._from_estimate(_fit_latent_parts(batches, context, settings))

    @classmethod
    def fit_count_matrix(
        cls, matrix: Any, settings: FitSettings, executor: Executor = SERIAL_EXECUTOR
    ) -> tuple[Self, FitStats]:
        """Fit a model to a dense or SciPy sparse (n_images, K) `matrix`. Only Gibbs sampling needs integer counts."""
        cls.validate_settings(settings)
        if settings.method == "known":
            raise SettingError("A count matrix has no known parts; use the method variational or gibbs.")
        context = TrainingContext(lambda: [], matrix.shape[1], executor=executor)
        return cls._from_estimate(_fit_latent_parts([WordCounts.from_matrix(matrix)], context, settings))

    @classmethod
    def _from_estimate(cls, estimate: LdaEstimate) -> tuple[Self, FitStats]:
        return cls(**estimate.to_model_fields()), estimate.fit_stats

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
        """Sample each of `n_parts` parts from Dir(`beta`). `n_classes` and `n_objects` are ignored."""
        require_range("--words", n_words, 1, limits.MAX_WORDS)
        priors = DirichletPriors.from_settings(FitSettings(parts=n_parts, alpha=alpha, beta=beta), n_parts, n_words)
        word_given_part = sample_dirichlet(np.tile(priors.beta, (n_parts, 1)), rng)
        return cls(word_given_part, priors.alpha, priors.beta, np.empty((0, 0)))

    @cached_property
    def _word_weights(self) -> np.ndarray:
        return compute_relative_word_weights(self.word_given_part)

    def _require_vocabulary_size(self, n_words: int) -> None:
        if n_words != self.n_words:
            raise VwldaError(f"The input has {n_words:,} words and the model {self.n_words:,}; use one vocabulary.")

    def infer_proportions(self, corpus: Corpus) -> np.ndarray:
        self._require_vocabulary_size(corpus.n_words)
        return infer_part_proportions(WordCounts.from_corpus(corpus), self._word_weights, self.alpha)

    def transform_count_matrix(self, matrix: Any) -> np.ndarray:
        """Return the (n_images, M) part proportions of a dense or SciPy sparse (n_images, K) `matrix`."""
        self._require_vocabulary_size(matrix.shape[1])
        return infer_part_proportions(WordCounts.from_matrix(matrix), self._word_weights, self.alpha)

    def assign_tokens(self, corpus: Corpus) -> Corpus:
        """Assign each token of word k in image i to the part m that maximizes pi_im lambda_mk."""
        parts, word_to_part = np.empty(len(corpus.words), np.int32), np.empty(self.n_words, np.int32)
        word_counts = WordCounts.from_corpus(corpus)
        for image, proportions in enumerate(self.infer_proportions(corpus).astype(np.float32)):
            distinct_words = word_counts.slice_images(image, image + 1).words
            word_to_part[distinct_words] = (self._word_weights[distinct_words] * proportions).argmax(1)
            tokens = slice(corpus.offsets[image], corpus.offsets[image + 1])
            parts[tokens] = word_to_part[corpus.words[tokens]]
        return replace(corpus, parts=parts)

    def score_held_out_words(self, observed: Corpus, held_out: Corpus) -> np.ndarray:
        return self.score_word_counts(self.infer_proportions(observed), WordCounts.from_corpus(held_out))

    def score_word_counts(self, proportions: np.ndarray, word_counts: WordCounts) -> np.ndarray:
        """Return each image's total log-probability of `word_counts` under its row of `proportions`."""
        scores = np.zeros(len(word_counts))
        for images in split_range(len(word_counts), max(1, _MAX_CHUNK_ELEMENTS // self.n_words)):
            chunk = word_counts.slice_images(images.start, images.stop)
            probabilities = (proportions[images] @ self.word_given_part)[chunk.image_indices, chunk.words]
            log_probabilities = np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
            scores[images] = np.bincount(chunk.image_indices, chunk.counts * log_probabilities, len(chunk))
        return scores

    def sample(self, lengths: np.ndarray, rng: np.random.Generator) -> Corpus:
        require_table_size("lower --images", images=len(lengths), parts=self.n_parts)
        proportions = sample_dirichlet(np.tile(self.alpha, (len(lengths), 1)), rng)
        parts = sample_categorical(proportions, np.repeat(np.arange(len(lengths)), lengths), rng)
        words = sample_categorical(self.word_given_part, parts, rng)
        return Corpus(self.n_words, compute_offsets(lengths), words, parts=parts)


def _fit_latent_parts(batches: Iterable[WordCounts], context: TrainingContext, settings: FitSettings) -> LdaEstimate:
    """Choose the number of parts, and fit them to the documents in `batches`. `context.batches` is not read."""
    requested_parts = settings.parts or (len(settings.alpha) if isinstance(settings.alpha, tuple) else None)
    require_table_size("lower --parts or --words", parts=requested_parts or 1, words=context.n_words)
    blocks = build_count_blocks(batches, requested_parts or MAX_DEFAULT_PARTS)
    n_images = sum(map(len, blocks)) // (settings.tiles or 1) ** 2
    n_parts = requested_parts or _choose_part_count(n_images, MIN_DEFAULT_PARTS)
    priors = DirichletPriors.from_settings(settings, n_parts, context.n_words)
    if context.initial_assignments is not None:
        return fit_seeded_lda(blocks, priors, settings, context)
    return (fit_gibbs if settings.method == "gibbs" else fit_variational)(blocks, priors, settings, context)
