"""Options of `fit`, the stage that fits a topic model to visual words. A part is a topic of that model.

A value of None leaves the choice to the model: it selects its own size, learns its priors and stops on convergence.
"""

import math
from typing import Any, ClassVar

from vwlda import limits
from vwlda.options.common import INPUT_HELP, SchedulerOptions, SeedOptions
from vwlda.options.declaration import OUTPUT_FLAGS, OptionalPath, OptionalPrior, Options, RequiredPath, declare_option

# The class of each model type, relative to `vwlda.models`. The first is the default.
MODEL_CLASS_PATHS = {
    "lda": "lda.LdaModel",
    "bag": "supervised.bag.BagModel",
    "author-topic": "supervised.author_topic.AuthorTopicModel",
    "constellation": "supervised.constellation.ConstellationModel",
    "scene": "supervised.scene.SceneModel",
}
MODEL_NAMES = tuple(MODEL_CLASS_PATHS)
MODEL_HELP = {
    "lda": "Latent Dirichlet allocation: each image is its own mixture of parts (topics). Needs no labels.",
    "bag": "Naive Bayes: one word distribution per class. The fastest baseline. Needs labels.",
    "author-topic": "Each class is a mixture of parts that all classes share. Needs labels.",
    "constellation": "Author-topic with a Gaussian position for each part. Needs labels and positions.",
    "scene": "Each class is a mixture of objects, and each object of positioned parts. Needs labels and positions.",
}
_METHOD_HELP = {
    "variational": "Variational EM, or plain EM for the models that need labels. The fastest method.",
    "gibbs": "Gibbs sampling, to check the variational approximation. For lda and author-topic.",
    "known": "Count the observed parts in the `part` column of a word table, as `sample` writes it. For lda.",
}
FIT_METHODS = tuple(_METHOD_HELP)  # The first is the default.
_PRIOR_BOUNDS = (limits.MIN_PRIOR, limits.MAX_PRIOR)


class PriorOptions(Options):
    """Fixed Dirichlet priors: a scalar for a symmetric prior, or one value per part (`alpha`) or word (`beta`)."""

    alpha: OptionalPrior = declare_option(
        "A", "Fixed prior on part proportions: 1 or M comma-separated values.", default=None, bounds=_PRIOR_BOUNDS
    )
    beta: OptionalPrior = declare_option(
        "B", "Fixed prior on a part's words: 1 or K comma-separated values.", default=None, bounds=_PRIOR_BOUNDS
    )


class GibbsOptions(Options):
    """The options that apply only to `--method gibbs`."""

    burn_in: int | None = declare_option("N", "Sweeps to discard before averaging.", default=None, bounds=(0, math.inf))
    thin: int | None = declare_option("N", "Average every Nth sweep.", default=None, bounds=(1, math.inf))
    chains: int = declare_option("N", "Independent chains to compare.", default=1, bounds=(1, limits.MAX_CHAINS))
    collapsed: bool = declare_option("", "Use the single-threaded collapsed sampler.", default=False)


class ModelOptions(GibbsOptions, PriorOptions, SeedOptions):
    """The size of a model and its inference method, for any model type."""

    parts: int | None = declare_option(
        "M", "Number of parts (topics).", default=None, bounds=(1, limits.MAX_PARTS), default_help="automatic"
    )
    objects: int | None = declare_option(
        "L",
        "Number of objects that the parts are merged into.",
        default=None,
        bounds=(1, limits.MAX_OBJECTS),
        default_help="automatic, at most 20; for scene, 4 per class",
    )
    tiles: int | None = declare_option(
        "N",
        "Fit standard LDA with the N x N tiles of each image as documents. 1 uses whole images.",
        default=None,
        bounds=(1, limits.MAX_TILES),
        default_help="seeded by superpixels, for images",
    )
    method: str = declare_option(
        "NAME", "Inference method.", default=FIT_METHODS[0], choices=FIT_METHODS, choice_help=_METHOD_HELP
    )
    start: str = declare_option(
        "NAME",
        "Initialization: clusters, or random for random parts and no warm-up, to observe convergence.",
        default="clusters",
        choices=("clusters", "random"),
    )
    iterations: int | None = declare_option(
        "N", "Exact number of iterations.", default=None, bounds=(1, math.inf), default_help="until convergence"
    )


class FitSettings(ModelOptions):
    """All settings that determine which model is fitted to the training images, as stored in the model file."""

    model: str = declare_option(
        "NAME", "Model type.", default=MODEL_NAMES[0], choices=MODEL_NAMES, choice_help=MODEL_HELP
    )

    # The header key of each field. The keys are part of the file format.
    STORED_KEYS: ClassVar = {
        "seed": "seed",
        "alpha": "alpha",
        "beta": "beta",
        "parts": "parts",
        "objects": "objects",
        "tiles": "tiles",
        "method": "method",
        "start": "start",
        "iterations": "iterations",
        "burn_in": "burn_in",
        "thin": "thin",
        "chains": "chains",
        "collapsed": "collapsed",
        "model": "model",
    }

    def to_header(self) -> dict[str, Any]:
        """Return the settings as a JSON-serializable dict."""
        return {key: getattr(self, name) for name, key in self.STORED_KEYS.items()}


class TrainingOptions(FitSettings):
    """The training options that `fit` and `run` share."""

    all: bool = declare_option("", "Train on all images, including the test split, for a final model.", default=False)
    like: OptionalPath = declare_option(
        "MODEL", "Warm-start from this model, and keep its part and object indices, colors and names.", default=None
    )


class FitOptions(TrainingOptions, SchedulerOptions):
    """Fit a topic model and, if there are labels, a classifier.

    An interrupted fit resumes from its checkpoint.
    """

    input: RequiredPath = declare_option("INPUT", INPUT_HELP, kw_only=False)
    output: RequiredPath = declare_option("MODEL", "The .npz file to write.", flags=OUTPUT_FLAGS, kw_only=False)
    codebook: OptionalPath = declare_option(
        "FILE", "Codebook for features or images.", default=None, default_help="fitted to INPUT"
    )
    words: int | None = declare_option(
        "K", "Vocabulary size, if INPUT has no codebook.", default=None, bounds=(1, limits.MAX_WORDS)
    )
