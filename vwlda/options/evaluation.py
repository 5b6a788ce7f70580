"""Options of `score`, `sample`, `tune` and `evaluate`, the commands that measure and compare models."""

import math

from vwlda import limits
from vwlda.errors import SettingError
from vwlda.options.common import INPUT_HELP, CodebookSizeOptions, DeviceOptions, ModelInputOptions, SeedOptions
from vwlda.options.declaration import (
    OUTPUT_FLAGS,
    OptionalIntegers,
    OptionalNames,
    OptionalPath,
    RequiredPath,
    declare_option,
)
from vwlda.options.extraction import IMAGES_HELP, FeatureExtractionOptions
from vwlda.options.fitting import MODEL_HELP, MODEL_NAMES, ModelOptions, PriorOptions

DEFAULT_SAMPLE_TOKEN_COUNT = 200  # Mean tokens per synthetic image.
DEFAULT_SAMPLE_CLASS_COUNT = 4


class ScoreOptions(SeedOptions, ModelInputOptions):
    """Measure held-out perplexity, and part recovery if the true parts are known.

    Half of each image's tokens are predicted from the other half. Lower perplexity is better.
    """

    output: OptionalPath = declare_option(
        "SCORES", "A .csv or .parquet file of per-image perplexity.", default=None, flags=OUTPUT_FLAGS, kw_only=False
    )


class SampleOptions(PriorOptions, SeedOptions):
    """Generate a synthetic word table, with its true parts, from a model or from priors."""

    model: OptionalPath = declare_option("MODEL", "A model file. If omitted, one is drawn from priors.", kw_only=False)
    output: RequiredPath = declare_option("WORDS", "The Parquet file to write.", flags=OUTPUT_FLAGS, kw_only=False)
    images: int = declare_option("N", "Number of images to generate.", bounds=(1, limits.MAX_SAMPLED_IMAGES))
    length: float | None = declare_option(
        "J",
        "Mean number of tokens per image.",
        default=None,
        bounds=(0.0, limits.MAX_TOKENS_PER_IMAGE // 2),
        default_help=f"as in training, or {DEFAULT_SAMPLE_TOKEN_COUNT}",
    )
    model_name: str | None = declare_option(
        "NAME",
        "Without MODEL: the model type.",
        default=None,
        default_help=MODEL_NAMES[0],
        flags=("--model",),
        choices=MODEL_NAMES,
        choice_help=MODEL_HELP,
    )
    words: int | None = declare_option("K", "Without MODEL: word count.", default=None, bounds=(1, limits.MAX_WORDS))
    parts: int | None = declare_option("M", "Without MODEL: part count.", default=None, bounds=(1, limits.MAX_PARTS))
    classes: int | None = declare_option(
        "C",
        "Without MODEL: class count.",
        default=None,
        bounds=(2, limits.MAX_CLASSES),
        default_help=str(DEFAULT_SAMPLE_CLASS_COUNT),
    )
    objects: int | None = declare_option(
        "L",
        "Without MODEL: object count of the scene model.",
        default=None,
        bounds=(1, limits.MAX_OBJECTS),
        default_help="one per class",
    )
    bars: bool = declare_option(
        "", "Without MODEL: use the rows and columns of a square grid of --words (or 25) words as parts.", default=False
    )


class TuneOptions(SeedOptions, DeviceOptions):
    """Compare numbers of parts and words, and recommend a combination.

    The criteria are held-out perplexity, stability across seeds and cross-validated accuracy, on training images only.
    """

    input: RequiredPath = declare_option("INPUT", INPUT_HELP, kw_only=False)
    parts: OptionalIntegers = declare_option(
        "M,M,...", "Numbers of parts to compare.", default=None, bounds=(1, limits.MAX_PARTS), is_repeatable=True
    )
    words: OptionalIntegers = declare_option(
        "K,K,...",
        "Codebook sizes to compare, if INPUT is features or images.",
        default=None,
        bounds=(1, limits.MAX_WORDS),
        is_repeatable=True,
    )
    plot: OptionalPath = declare_option("FILE.svg", "Also plot the curves.", default=None, flags=("--plot", "-o"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plot and self.plot.suffix.lower() != ".svg":
            raise SettingError(f"--plot is {self.plot}; give a file name that ends in .svg.")


class EvaluateOptions(ModelOptions, CodebookSizeOptions, FeatureExtractionOptions, DeviceOptions):
    """Compare the accuracy of models over repeated random train/test splits.

    Features are extracted once. The codebook, the parts and the classifier are refitted for each split.
    """

    images: RequiredPath = declare_option("IMAGES", IMAGES_HELP, kw_only=False)
    train_per_class: int = declare_option("N", "Training images per class; the rest are tested.", bounds=(1, math.inf))
    repeats: int = declare_option("R", "Number of random splits.", default=5, bounds=(1, 1000))
    models: OptionalNames = declare_option(
        "NAME",
        "Model type. Repeat the option to compare several.",
        default=None,
        default_help=MODEL_NAMES[0],
        is_repeatable=True,
        flags=("--model",),
        choices=MODEL_NAMES,
        choice_help=MODEL_HELP,
    )
