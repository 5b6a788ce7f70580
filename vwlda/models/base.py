"""The interface through which the pipeline fits and applies every model.

Each model is a topic model: a part is an LDA topic, and an image is a document. `vwlda.models` defines the symbols.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from vwlda import limits
from vwlda.core.corpus import Corpus, CorpusBatchFactory
from vwlda.core.parallel import SERIAL_EXECUTOR, Executor
from vwlda.core.serialization import Storable
from vwlda.errors import SettingError
from vwlda.models.iteration import Checkpoint, FitStats
from vwlda.models.math.gaussian import LayoutEllipse
from vwlda.options.declaration import PriorValue
from vwlda.options.fitting import FitSettings

# (n_parts, n_objects). An n_objects of None leaves the choice to the segmentation.
ModelSizes = tuple[int, int | None]


def require_distributions(name: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    """Raise ValueError unless `values` is float64, has `shape`, and holds distributions along its last axis."""
    if values.shape != shape or values.dtype != np.float64 or not values.size:
        raise ValueError(f"{name} has shape {values.shape} and dtype {values.dtype}; expected {shape} and float64")
    if not ((values >= 0).all() and np.allclose(values.sum(-1), 1)):
        raise ValueError(f"{name} does not hold probabilities that sum to 1")


def require_prior_range(name: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    """Raise ValueError unless `values` is float64, has `shape`, and lies within the limits of a Dirichlet prior."""
    low, high = limits.MIN_PRIOR, limits.MAX_PRIOR
    if values.shape != shape or values.dtype != np.float64 or not ((values >= low) & (values <= high)).all():
        raise ValueError(f"{name} is not a float64 array of shape {shape} with values from {low:g} to {high:g}")


@dataclass(frozen=True)
class TrainingContext:
    """The training images, with the executor, checkpoint and callback that a fit uses."""

    batches: CorpusBatchFactory
    n_words: int
    n_classes: int = 0
    executor: Executor = SERIAL_EXECUTOR
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    # One group index per image. Near-duplicates share an index, and are held out together.
    duplicate_groups: np.ndarray | None = None
    # A supervised model calls this with the indices of its held-out images and their class probabilities.
    record_out_of_fold: Callable[[np.ndarray, np.ndarray], None] = lambda image_indices, probabilities: None
    # A subset of the images, with the initial part and object of each token.
    initial_assignments: Corpus | None = None


@dataclass(frozen=True)
class PartModel(Storable, ABC):
    """A fitted topic model. Every field is an array, and is stored in the model file.

    The inference methods process one batch in the calling thread, and treat its images independently.
    """

    name: ClassVar[str]  # the value of `--model`
    needs_labels: ClassVar[bool] = False
    needs_positions: ClassVar[bool] = False
    # Whether `predict_class_probabilities` is implemented. Otherwise, the pipeline trains a separate classifier.
    is_classifier: ClassVar[bool] = False
    has_part_per_class: ClassVar[bool] = False
    has_objects: ClassVar[bool] = False  # as latent variables of the generative process
    supports_tiles: ClassVar[bool] = False
    supported_methods: ClassVar[tuple[str, ...]] = ("variational",)

    word_given_part: np.ndarray  # lambda: float64 (M, K), rows sum to 1
    alpha: np.ndarray  # float64 (M,)
    beta: np.ndarray  # float64 (K,)
    trace: np.ndarray  # (n_chains, n_iterations): the objective at each iteration
    # Gibbs fits of small models only: sweep numbers (0 is the initial state), and float32 (n_snapshots, M, K) lambda.
    snapshot_sweeps: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64), kw_only=True)
    snapshots: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32), kw_only=True)

    STORED_KEYS: ClassVar = {
        "word_given_part": "word_given_part",
        "alpha": "alpha",
        "beta": "beta",
        "trace": "trace",
        "snapshot_sweeps": "snapshot_sweeps",
        "snapshots": "snapshots",
    }

    @property
    def n_parts(self) -> int:
        return self.word_given_part.shape[0]

    @property
    def n_words(self) -> int:
        return self.word_given_part.shape[1]

    @classmethod
    def validate_settings(cls, settings: FitSettings) -> None:
        """Raise SettingError for `settings` that this model would ignore or cannot satisfy. No image is read."""
        method = settings.method
        if method not in cls.supported_methods:
            raise SettingError(f"--method is {method!r}; for {cls.name}, give {' or '.join(cls.supported_methods)}.")
        if (settings.tiles or 1) > 1 and (not cls.supports_tiles or method == "known"):
            raise SettingError("--tiles is for --model lda with --method variational or gibbs; leave it out.")
        gibbs_flags = {
            "--burn-in": settings.burn_in is not None,
            "--thin": settings.thin is not None,
            "--chains": settings.chains > 1,
            "--collapsed": settings.collapsed,
        }
        for flag, is_set in gibbs_flags.items():
            if is_set and method != "gibbs":
                raise SettingError(f"{flag} does not apply to --method {method}; drop it or use --method gibbs.")
        if settings.iterations and settings.burn_in and settings.burn_in >= settings.iterations:
            raise SettingError(
                f"--burn-in is {settings.burn_in:,}, which leaves none of {settings.iterations:,} sweeps to average; "
                "lower it or raise --iterations."
            )

    @classmethod
    def choose_segmentation_sizes(cls, settings: FitSettings, n_images: int, n_classes: int) -> ModelSizes | None:
        """Return (n_parts, n_objects) if `settings` let superpixel clusters initialize the parts, or else None."""
        return None

    @classmethod
    def can_use_initial_assignments(cls, settings: FitSettings) -> bool:
        """Return whether a fit with `settings` starts from `TrainingContext.initial_assignments` and stays near it."""
        return False

    @classmethod
    def resolve_image_settings(cls, settings: FitSettings, n_images: int) -> FitSettings:
        """Return `settings` with the defaults for tokens extracted from `n_images` images, not read from a table."""
        return settings

    @classmethod
    def get_required_columns(cls, settings: FitSettings) -> frozenset[str]:
        """Return the subset of {"positions", "parts"} that a fit with `settings` reads in addition to the words."""
        needs_positions = cls.needs_positions or (settings.tiles or 1) > 1
        is_required = {"positions": needs_positions, "parts": settings.method == "known"}
        return frozenset(column for column in is_required if is_required[column])

    @classmethod
    @abstractmethod
    def fit(cls, context: TrainingContext, settings: FitSettings) -> tuple[Self, FitStats]:
        """Fit a model to the images of `context`, and return it with the statistics of the fit."""

    @classmethod
    @abstractmethod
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
        """Sample a model's parameters from their priors. A model without classes or objects ignores those counts."""

    def validate_arrays(self) -> None:
        """Raise ValueError unless shapes and values are safe for the kernels. Call this on a model read from a file."""
        shape = self.word_given_part.shape
        if len(shape) != 2 or self.n_parts > limits.MAX_PARTS:
            raise ValueError(f"word_given_part has shape {shape}; expected 2-D with at most {limits.MAX_PARTS:,} rows")
        require_distributions("word_given_part", self.word_given_part, shape)
        require_prior_range("alpha", self.alpha, (self.n_parts,))
        require_prior_range("beta", self.beta, (self.n_words,))
        if self.trace.ndim != 2 or self.trace.dtype.kind != "f":
            raise ValueError(f"trace has shape {self.trace.shape} and dtype {self.trace.dtype}; expected 2-D floats")
        sweeps, snapshots = self.snapshot_sweeps, self.snapshots
        has_valid_shapes = sweeps.ndim == 1 and snapshots.shape == ((sweeps.size, *shape) if sweeps.size else (0,))
        has_valid_dtypes = sweeps.dtype.kind == "i" and snapshots.dtype.kind == "f"
        if not (has_valid_shapes and has_valid_dtypes and (abs(snapshots) <= 1).all()):
            raise ValueError("snapshots does not hold a word_given_part for each of snapshot_sweeps")

    @abstractmethod
    def infer_proportions(self, corpus: Corpus) -> np.ndarray:
        """Return the (n_images, M) part proportions, whose rows sum to 1. Labels and observed parts are ignored."""

    @abstractmethod
    def assign_tokens(self, corpus: Corpus) -> Corpus:
        """Return `corpus` with each token's most probable part, and its object if the model has objects."""

    @abstractmethod
    def score_held_out_words(self, observed: Corpus, held_out: Corpus) -> np.ndarray:
        """Return, per image, the total log-probability of its words in `held_out` given its tokens in `observed`."""

    @abstractmethod
    def sample(self, lengths: np.ndarray, rng: np.random.Generator) -> Corpus:
        """Sample images of `lengths` tokens from the generative process, including their latent variables."""

    def get_object_assignment(self) -> tuple[np.ndarray, int] | None:
        """Return each part's object index and the number of objects, or None if the model defines no objects."""
        return None

    def is_valid_class_count(self, n_classes: int) -> bool:
        """Return whether the arrays are consistent with a model file that lists `n_classes` classes."""
        return True

    def predict_class_probabilities(self, corpus: Corpus) -> np.ndarray:
        """Return the calibrated (n_images, C) class probabilities. This requires `is_classifier`."""
        raise NotImplementedError

    def compute_part_given_class(self) -> np.ndarray:
        """Return the (C, M) distribution of each class over the parts. This requires `is_classifier`."""
        raise NotImplementedError

    def get_part_distributions(self) -> list[np.ndarray]:
        """Return matrices with one distribution per part. Two parts are similar if they are similar in every matrix."""
        return [self.word_given_part]

    def compute_layout_ellipses(self) -> list[LayoutEllipse]:
        """Return the spatial layout, if any, ordered by class, then objects before parts, then decreasing weight."""
        return []
