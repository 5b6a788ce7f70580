"""Options of `run`, which chains all stages, and of `codebook`, `words`, `export` and `info`."""

from vwlda.errors import SettingError
from vwlda.options.analysis import ClusterCountOptions
from vwlda.options.common import (
    CodebookSizeOptions,
    DeviceOptions,
    NamesFileOptions,
    SchedulerOptions,
    SeedOptions,
    ThreadOptions,
)
from vwlda.options.declaration import OUTPUT_FLAGS, Options, RequiredPath, declare_option
from vwlda.options.extraction import IMAGES_HELP, ExtractAndSplitOptions
from vwlda.options.fitting import TrainingOptions

_FEATURES_HELP = "A features directory from `extract`."


class RunOptions(
    ExtractAndSplitOptions,
    CodebookSizeOptions,
    TrainingOptions,
    ClusterCountOptions,
    NamesFileOptions,
    SchedulerOptions,
):
    """Run every stage, from feature extraction to the HTML report.

    A repeated run recomputes only the stages whose inputs or settings have changed. The directory remembers the file
    of --labels until --no-labels drops it.
    """

    images: RequiredPath = declare_option("IMAGES", IMAGES_HELP, kw_only=False)
    output: RequiredPath = declare_option("DIR", "The directory to write.", flags=OUTPUT_FLAGS, kw_only=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method == "known":
            raise SettingError("--method known needs a word table with a `part` column, not images; use `vwlda fit`.")


class CodebookOptions(CodebookSizeOptions, SeedOptions, DeviceOptions):
    """Fit a codebook of visual words to the training descriptors, by k-means."""

    features: RequiredPath = declare_option("FEATURES", _FEATURES_HELP, kw_only=False)
    output: RequiredPath = declare_option("CODEBOOK", "The .npz file to write.", flags=OUTPUT_FLAGS, kw_only=False)


class WordsOptions(SchedulerOptions):
    """Quantize the descriptors, and write each image's visual words and their positions."""

    features: RequiredPath = declare_option("FEATURES", _FEATURES_HELP, kw_only=False)
    codebook: RequiredPath = declare_option("FILE", "A file from `codebook`.", flags=("--codebook",), kw_only=False)
    output: RequiredPath = declare_option("WORDS", "The Parquet file to write.", flags=OUTPUT_FLAGS, kw_only=False)


class ExportOptions(ThreadOptions):
    """Convert a word table to LDA-C text, for gensim and lda-c."""

    words: RequiredPath = declare_option("WORDS", "A word table.", kw_only=False)
    output: RequiredPath = declare_option("FILE.ldac", "The text file to write.", flags=OUTPUT_FLAGS, kw_only=False)


class InfoOptions(Options):
    """Show the contents, settings and provenance of a vwlda output."""

    file: RequiredPath = declare_option("FILE", "Any file or directory that vwlda wrote.", kw_only=False)
