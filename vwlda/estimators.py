"""scikit-learn estimators for in-memory data: `VisualWords` (images to counts) and `LDA` (counts to proportions).

They call the same feature extraction, codebook and model code as the commands, and write no files.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from vwlda.core.parallel import open_thread_pool, split_range
from vwlda.encoding.codebook import Codebook
from vwlda.encoding.sampling import SampledImage, compute_max_sample_images, compute_sample_quotas, sample_descriptors
from vwlda.features import resolve_backbone_settings
from vwlda.io.loaders.extractor import DecodedBatch
from vwlda.io.loaders.in_memory import ImageInputs, infer_settings_from_images, map_decoded_batches, to_image_list
from vwlda.models.counts import count_pairs
from vwlda.models.evaluation.perplexity import score_count_matrix
from vwlda.models.lda.model import LdaModel
from vwlda.options.common import DEFAULT_DEVICE, DEFAULT_SEED, CodebookSizeOptions, ThreadOptions
from vwlda.options.declaration import require_choice
from vwlda.options.extraction import DEFAULT_MAX_SIDE, ExtractSettings
from vwlda.options.fitting import FIT_METHODS, FitSettings

RandomState = int | np.random.RandomState | None

_TRANSFORM_BATCH_SIZE = 256  # Rows of the count matrix in one task of `LDA.transform`.


def _resolve_seed(random_state: RandomState) -> int:
    """Return `random_state` if it is an integer, and otherwise a seed drawn from it."""
    if isinstance(random_state, Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31))


def _resolve_job_count(n_jobs: int | None) -> int | None:
    """Validate `n_jobs`, and map scikit-learn's -1 to None, which selects all cores."""
    return ThreadOptions(jobs=None if n_jobs == -1 else n_jobs).jobs


class VisualWords(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Bag-of-visual-words transformer: images (paths, arrays or Pillow images) to word counts.

    The parameters are the options of `vwlda extract` and `vwlda codebook`, with `n_words` for `--words`,
    `random_state` for `--seed` and `n_jobs` for `--jobs`.

    Attributes:
        codebook_: The fitted k-means codebook.
        n_words_: The vocabulary size, which is the number of output columns.
    """

    def __init__(
        self,
        n_words: int | None = None,
        *,
        descriptors: str | Sequence[str] | None = None,
        max_side: int = DEFAULT_MAX_SIDE,
        weights: str | None = None,
        orientation: str | None = None,
        device: str = DEFAULT_DEVICE,
        random_state: RandomState = DEFAULT_SEED,
        n_jobs: int | None = None,
    ) -> None:
        self.n_words = n_words
        self.descriptors = descriptors
        self.max_side = max_side
        self.weights = weights
        self.orientation = orientation
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: ImageInputs, y: object = None) -> Self:
        """Fit the codebook to descriptors sampled from the images `X`.

        The optional labels `y` only inform the choice of `orientation` when that is None.
        """
        CodebookSizeOptions(words=self.n_words)  # Validates `n_words`.
        images = to_image_list(X)
        seed = _resolve_seed(self.random_state)
        n_jobs = _resolve_job_count(self.n_jobs)
        options = {name: getattr(self, name) for name in ("descriptors", "max_side", "weights", "orientation")}
        settings = ExtractSettings(window=0, **options)  # Without windows, each row is one image.
        settings = infer_settings_from_images(images, resolve_backbone_settings(settings))
        max_images = compute_max_sample_images(settings, self.n_words)
        indices = np.random.default_rng(seed).permutation(len(images))[:max_images]
        quotas = compute_sample_quotas(settings, self.n_words, len(indices))

        def sample_batch(batch: DecodedBatch) -> list[SampledImage]:
            return sample_descriptors(batch.to_image_table(), batch.image_features, batch.thumbnails, quotas, seed)

        batches = map_decoded_batches(sample_batch, images, settings, self.device, n_jobs, indices)
        samples = [sample for batch in batches for sample in batch]
        if y is not None:
            labels = np.asarray(y)[indices]
            samples = [sample._replace(label=str(label)) for sample, label in zip(samples, labels, strict=True)]
        with open_thread_pool(n_jobs) as executor:
            self.codebook_ = Codebook.fit(settings, samples, self.n_words, seed, executor)
        self.n_words_ = self._n_features_out = self.codebook_.n_words
        return self

    def transform(self, X: ImageInputs) -> np.ndarray:
        """Return the word counts of the images `X`, as int32 of shape (n_images, n_words_)."""
        check_is_fitted(self)

        def count_words(batch: DecodedBatch) -> np.ndarray:
            corpus, _ = self.codebook_.encode_images(batch.image_features)
            return count_pairs((corpus.image_indices, corpus.words), (len(corpus), corpus.n_words)).astype(np.int32)

        settings = self.codebook_.settings
        n_jobs = _resolve_job_count(self.n_jobs)
        batch_counts = map_decoded_batches(count_words, to_image_list(X, settings), settings, self.device, n_jobs)
        return np.concatenate(list(batch_counts))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = tags.input_tags.string = True
        return tags


class LDA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Latent Dirichlet allocation (Blei, Ng and Jordan, 2003): dense or sparse word counts to part proportions.

    The parameters are the options of `vwlda fit`, with `n_components` for `--parts`, `random_state` for `--seed`
    and `n_jobs` for `--jobs`. `method` is "variational" or "gibbs".

    Attributes:
        components_: The word distribution of each part, of shape (n_parts, n_words). Rows sum to 1.
        alpha_: The Dirichlet prior on the part proportions of an image.
        beta_: The Dirichlet prior on the word distribution of a part.
        n_iter_: The number of iterations that were run.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        method: str = FIT_METHODS[0],
        iterations: int | None = None,
        alpha: float | Sequence[float] | None = None,
        beta: float | Sequence[float] | None = None,
        random_state: RandomState = DEFAULT_SEED,
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.iterations = iterations
        self.alpha = alpha
        self.beta = beta
        self.random_state = random_state
        self.n_jobs = n_jobs

    def _validate_counts(self, X: Any, reset: bool) -> Any:
        counts = validate_data(self, X, accept_sparse="csr", reset=reset)
        check_non_negative(counts, type(self).__name__)
        return counts

    def fit(self, X: Any, y: object = None) -> Self:
        """Fit the model to the counts `X`, of shape (n_images, n_words). `y` is ignored."""
        require_choice("method", self.method, ("variational", "gibbs"))
        settings = FitSettings(
            parts=self.n_components,
            method=self.method,
            iterations=self.iterations,
            seed=_resolve_seed(self.random_state),
            alpha=self.alpha,
            beta=self.beta,
        )
        counts = self._validate_counts(X, reset=True)
        with open_thread_pool(_resolve_job_count(self.n_jobs)) as executor:
            self.model_, fit_stats = LdaModel.fit_count_matrix(counts, settings, executor)
        self.components_ = self.model_.word_given_part
        self.alpha_, self.beta_ = self.model_.alpha, self.model_.beta
        self.n_iter_ = fit_stats["iterations"]
        self._n_features_out = self.model_.n_parts
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the part proportions of the counts `X`, of shape (n_images, n_parts). Rows sum to 1."""
        check_is_fitted(self)
        counts = self._validate_counts(X, reset=False)
        batches = (counts[rows] for rows in split_range(counts.shape[0], _TRANSFORM_BATCH_SIZE))
        with open_thread_pool(_resolve_job_count(self.n_jobs)) as executor:
            return np.concatenate(list(executor.map_tasks(self.model_.transform_count_matrix, batches)))

    def score(self, X: Any, y: object = None) -> float:
        """Return the held-out log-likelihood per token of `X`, by document completion. Higher is better.

        A random half of the tokens of each row is predicted from the other half. The result is NaN if no row has
        two tokens. `y` is ignored.
        """
        check_is_fitted(self)
        return score_count_matrix(self.model_, self._validate_counts(X, reset=False), _resolve_seed(self.random_state))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.input_tags.sparse = True
        return tags
