"""The `sample` command: a synthetic word table, with the true part of each token, from a generative model.

The model is either a fitted one or is itself sampled from the priors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from vwlda import limits
from vwlda.core.batch import ImageTable, WordBatch
from vwlda.core.parallel import split_range
from vwlda.core.progress import track_progress
from vwlda.errors import SettingError
from vwlda.io.formats import fingerprints
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.outputs import require_writable_output
from vwlda.io.formats.word_table import to_arrow_table
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.models import bars, get_model_class
from vwlda.models.base import PartModel
from vwlda.options.declaration import get_option_flags
from vwlda.options.evaluation import DEFAULT_SAMPLE_CLASS_COUNT, DEFAULT_SAMPLE_TOKEN_COUNT, SampleOptions
from vwlda.options.fitting import MODEL_NAMES
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.words import write_dataset_table

# The width and height in pixels that the table records for each synthetic image.
_SYNTHETIC_IMAGE_SIDE = 256
# The approximate number of tokens, and the maximum number of images, that are sampled at a time.
_TOKENS_PER_BATCH = 1 << 19
_MAX_BATCH_SIZE = 4096
_PRIOR_OPTIONS = ("model_name", "words", "parts", "classes", "objects", "bars", "alpha", "beta")


@declare_command(SampleOptions)
def sample(options: SampleOptions) -> Summary:
    model_path, n_images, length = options.model, options.images, options.length
    require_writable_output(options.output, "words", model_path)
    rng = np.random.default_rng(options.seed)
    model_file = None
    if model_path is None:
        model, classes = _sample_model_from_priors(options, rng)
    else:
        _reject_options(options, _PRIOR_OPTIONS, "describes priors; omit it, or omit MODEL")
        if (name := str(model_path)) in MODEL_NAMES and not model_path.exists():
            raise SettingError(f"MODEL is a file. To sample from the priors of the {name} model, give --model {name}.")
        model_file = ModelFile.from_file(model_path)
        model, classes = model_file.model, model_file.classes
    if length is None:
        header = model_file.header if model_file else None
        length = header["n_tokens"] / header["n_images"] if header else DEFAULT_SAMPLE_TOKEN_COUNT
    if n_images * length > limits.MAX_TOKENS:
        raise SettingError(
            f"{n_images:,} images of {length:,.0f} tokens are over the limit of {limits.MAX_TOKENS:,} tokens; "
            "lower --images or --length."
        )
    empty_dataset = WordDataset(options.output, [], [], model.n_words, model_file.codebook if model_file else None)
    settings = {"length": length, "seed": options.seed, "parts": model.n_parts}
    settings |= {"alpha": options.alpha, "beta": options.beta, "model": model.name, "bars": options.bars}
    tables = _sample_tables(model, classes, n_images, length, rng)
    model_hash = model_path and fingerprints.hash_files(model_path)
    return write_dataset_table(options.output, empty_dataset, tables, made_from=model_hash, settings=settings)


def _sample_model_from_priors(options: SampleOptions, rng: np.random.Generator) -> tuple[PartModel, list[str]]:
    """Return a model sampled from the priors in `options`, and the names of its classes."""
    model_class = get_model_class(options.model_name or MODEL_NAMES[0])
    name, has_part_per_class = model_class.name, model_class.has_part_per_class
    applies = {"classes": model_class.needs_labels, "objects": model_class.has_objects, "alpha": not has_part_per_class}
    invalid_options = [option for option in applies if not applies[option]]
    _reject_options(options, invalid_options, f"has no meaning for the {name} model; omit it, or give another --model")
    n_words, n_parts, alpha = options.words, options.parts, options.alpha
    n_classes = options.classes or DEFAULT_SAMPLE_CLASS_COUNT
    if options.bars:
        _reject_options(options, ["beta"], "is the prior of random parts, and --bars sets fixed parts; give only one")
        n_words, alpha = n_words or bars.BARS_N_WORDS, alpha or bars.BARS_ALPHA
        n_parts = bars.count_bars(n_words)
        if options.parts not in (None, n_parts):
            raise SettingError(f"{n_words:,} words make {n_parts:,} bars; omit --parts, or change --words.")
    if has_part_per_class:
        n_classes = n_parts = n_parts or n_classes
        if options.classes not in (None, n_parts):
            raise SettingError(f"The {name} model's {n_parts:,} parts are its classes; omit --classes.")
    if n_words is None or n_parts is None:
        raise SettingError("Give a MODEL, or --words and --parts to sample from the priors, or --bars.")
    sizes = {"n_classes": n_classes, "n_objects": options.objects or n_classes}
    model = model_class.from_priors(n_words, n_parts, alpha, options.beta, rng, **sizes)
    if options.bars:
        model = replace(model, word_given_part=bars.make_bar_parts(n_words))
    return model, [f"class_{index:0{len(str(n_classes - 1))}}" for index in range(n_classes)]


def _reject_options(options: SampleOptions, names: Sequence[str], reason: str) -> None:
    """Raise if an option in `names` is set. The message is its flag followed by `reason`."""
    for option_field in options.get_option_fields():
        if option_field.name in names and getattr(options, option_field.name):
            raise SettingError(f"{get_option_flags(option_field)[0]} {reason}.")


def _sample_tables(
    model: PartModel, classes: list[str], n_images: int, mean_length: float, rng: np.random.Generator
) -> Iterator[pa.Table]:
    """Yield `n_images` images in batches. The token count of an image is Poisson with mean `mean_length`."""
    batch_size = int(np.clip(_TOKENS_PER_BATCH / (mean_length + 1), 1, _MAX_BATCH_SIZE))
    with track_progress("Sampling", n_images) as advance:
        for block in split_range(n_images, batch_size):
            ids = [f"sample-{index:0{len(str(n_images - 1))}}" for index in range(block.start, block.stop)]
            corpus = model.sample(rng.poisson(mean_length, len(ids)), rng)
            if corpus.positions is None:  # A model without a spatial component gets uniform positions.
                corpus = replace(corpus, positions=rng.random((len(corpus.words), 2), np.float32))
            labels = [None] * len(ids) if corpus.labels is None else [classes[label] for label in corpus.labels]
            sides = [_SYNTHETIC_IMAGE_SIDE] * len(ids)
            rows = ImageTable.from_columns(ids, labels=labels, splits=["train"] * len(ids), widths=sides, heights=sides)
            yield to_arrow_table(WordBatch.from_corpus(rows, corpus))
            advance(len(ids))
