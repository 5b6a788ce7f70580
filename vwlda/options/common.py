"""Option groups that several commands share. A command's options class inherits the groups that it accepts."""

from vwlda import limits
from vwlda.options.acquisition import AcquisitionOptions
from vwlda.options.declaration import DeviceName, OptionalPath, Options, RequiredPath, declare_option

DEFAULT_SEED = 0
DEFAULT_DEVICE = "cpu"
DEFAULT_CODEBOOK_SIZE = 1280  # Visual words.
INPUT_HELP = "A word table, LDA-C text, a features directory, an image directory or one image."


class SeedOptions(Options):
    """The seed of all random number generators."""

    seed: int = declare_option("N", "Random seed.", default=DEFAULT_SEED, bounds=(0, 2**32 - 1))


class ThreadOptions(Options):
    """The size of the thread pool."""

    jobs: int | None = declare_option(
        "N", "Threads.", default=None, flags=("--jobs", "-j"), bounds=(1, limits.MAX_JOBS), default_help="all cores"
    )


class DeviceOptions(ThreadOptions):
    """Local compute resources, for commands that may extract descriptors."""

    device: DeviceName = declare_option(
        "NAME", "Torch device for dinov2: cpu, cuda, cuda:1 or mps.", default=DEFAULT_DEVICE
    )


class SchedulerOptions(DeviceOptions):
    """Compute resources, for commands that can also run on a Dask cluster."""

    scheduler: str | None = declare_option("ADDRESS", "Run on the Dask cluster with this scheduler.", default=None)


class StrictModeOptions(Options):
    """The handling of unreadable images."""

    strict: bool = declare_option("", "Fail on an unreadable image instead of skipping it.", default=False)


class CodebookSizeOptions(Options):
    """The size of a new codebook."""

    words: int | None = declare_option(
        "K",
        "Number of visual words.",
        default=None,
        bounds=(1, limits.MAX_CODEBOOK_WORDS),
        default_help=f"{DEFAULT_CODEBOOK_SIZE}, fewer for very small data sets",
    )


class ModelInputOptions(AcquisitionOptions, DeviceOptions):
    """The positional arguments of commands that apply a fitted model to a data set."""

    model: RequiredPath = declare_option("MODEL", "A model file from `fit` or `run`.", kw_only=False)
    input: RequiredPath = declare_option("INPUT", INPUT_HELP, kw_only=False)


class ImageDirectoryOptions(Options):
    """An override of the image directory that is recorded in features and word tables."""

    images: OptionalPath = declare_option("DIR", "Directory of the source images, if they have moved.", default=None)


class NamesFileOptions(Options):
    """User-defined names for the objects and parts of a model."""

    names: OptionalPath = declare_option("FILE", "Object and part names, in lines such as: object 2,sky", default=None)


class ObjectCountOptions(Options):
    """An override of the number of objects of a fitted model."""

    objects: int | None = declare_option(
        "L", "Merge the parts into L objects.", default=None, bounds=(1, limits.MAX_OBJECTS), default_help="as fitted"
    )
