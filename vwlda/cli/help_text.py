"""The layout of `--help`: panels of commands and options, examples, and the descriptions of choices.

The help of each option is declared in `vwlda.options`. Typer renders all help as Rich markup, so it must not contain
square brackets. It never includes text from the user.
"""

import textwrap
from dataclasses import Field
from inspect import get_annotations
from typing import Any

from vwlda.options import acquisition, common, extraction, fitting
from vwlda.options.declaration import Options, OptionSpec, get_option_flags

APP_HELP = """Find the recurring visual parts in a directory of images, show where they are, and classify scenes.

Start with `vwlda run IMAGES -o out`, and open out/report.html."""

# The commands under each title of `vwlda --help`, in order.
COMMAND_PANELS = {
    "Whole pipeline": ("run",),
    "Pipeline stages": ("extract", "codebook", "words", "fit"),
    "Apply a model": ("classify", "infer", "report", "similar", "group", "check"),
    "Evaluate models": ("score", "sample", "tune", "evaluate"),
    "Files": ("export", "info"),
}

# The option groups under each title of `vwlda COMMAND --help`, in order. Other options precede them, under "Options".
_OPTION_PANELS: dict[str, tuple[type[Options], ...]] = {
    "Labels and splits": (extraction.LabelOptions, extraction.ExtractAndSplitOptions),
    "Acquisition": (acquisition.AcquisitionOptions,),
    "Features": (extraction.DescriptorOptions, extraction.FeatureExtractionOptions, common.CodebookSizeOptions),
    "Feature storage": (extraction.StorageOptions,),
    "Model": (fitting.FitSettings, fitting.ModelOptions, fitting.PriorOptions, fitting.TrainingOptions),
    "Gibbs sampling": (fitting.GibbsOptions,),
    "Execution": (
        common.StrictModeOptions,
        common.SeedOptions,
        common.ThreadOptions,
        common.DeviceOptions,
        common.SchedulerOptions,
    ),
}

# The arguments of one example for each command.
_EXAMPLES = {
    "run": "photos -o out",
    "extract": "photos -o features --max-side 256",
    "codebook": "features -o codebook.npz --words 500",
    "words": "features --codebook codebook.npz -o words.parquet",
    "fit": "words.parquet -o model.npz --parts 16",
    "classify": "model.npz photos -o predictions.csv",
    "infer": "model.npz photos --maps maps --areas areas.csv",
    "report": "model.npz words.parquet -o report.html",
    "similar": "model.npz words.parquet --to photos/coast/coast_000.jpg",
    "group": "model.npz words.parquet --groups 3 --links sorted",
    "check": "model.npz words.parquet -o checks.csv",
    "score": "model.npz words.parquet",
    "sample": "-o bars.parquet --images 500 --bars",
    "tune": "words.parquet --parts 8,16 --plot tune.svg",
    "evaluate": "photos --train-per-class 5 --model lda --model bag",
    "export": "words.parquet -o words.ldac",
    "info": "model.npz",
}

_DEFAULT_FIT_HELP = (
    "The default fit is --model lda --method variational. On images, it clusters superpixels by appearance, seeds one "
    "part (topic) with the visual words of each cluster, refines the parts by LDA, and merges them into objects. With "
    "labels, it also trains a classifier. --tiles 1 fits standard LDA instead."
)


def assign_option_panels(options_class: type[Options]) -> list[tuple[Field[Any], str | None]]:
    """Return each option of `options_class` with the title of its panel, or None for the default one, in help order."""
    remaining = {option.name: option for option in options_class.get_option_fields()}
    titles = {group: title for title, groups in _OPTION_PANELS.items() for group in groups}
    groups = [group for group in options_class.__mro__ if group not in titles]
    groups += [group for group in titles if issubclass(options_class, group)]
    return [
        (remaining.pop(name), titles.get(group))
        for group in groups
        for name in get_annotations(group)
        if name in remaining
    ]


def format_epilog(command_name: str, options_class: type[Options]) -> str:
    """Return the text below the option panels: the descriptions of choices, the default fit and an example."""
    paragraphs = []
    for option, _ in assign_option_panels(options_class):
        if choice_help := option.metadata[OptionSpec].choice_help:
            lines = [
                textwrap.fill(description, 78, initial_indent=f"  {choice:15}", subsequent_indent=" " * 17)
                for choice, description in choice_help.items()
            ]
            paragraphs.append("\n".join([f"Values of {get_option_flags(option)[0]}:", *lines]))
    if issubclass(options_class, fitting.ModelOptions):
        paragraphs.append(_DEFAULT_FIT_HELP)
    paragraphs.append(f"Example: vwlda {command_name} {_EXAMPLES[command_name]}")
    return "\n\n".join(paragraphs)
