"""Options of `similar`, `group` and `check`, the commands that compare whole images by their embeddings."""

import math

from vwlda import limits
from vwlda.errors import SettingError
from vwlda.options.common import (
    ImageDirectoryOptions,
    ModelInputOptions,
    SchedulerOptions,
    SeedOptions,
    StrictModeOptions,
)
from vwlda.options.declaration import OUTPUT_FLAGS, OptionalImage, OptionalPath, Options, declare_option
from vwlda.options.extraction import LabelOptions

OUTPUT_TABLE_HELP = "A .csv or .parquet file."


class CollectionOptions(StrictModeOptions, LabelOptions, ModelInputOptions, SchedulerOptions):
    """The options that `similar`, `group` and `check` share."""


class SimilarOptions(CollectionOptions):
    """Find the nearest neighbors of one image or of every image, or rank the images by a part."""

    output: OptionalPath = declare_option(
        "NEIGHBORS",
        f"{OUTPUT_TABLE_HELP} Without --to, it lists the neighbors of every image.",
        default=None,
        flags=OUTPUT_FLAGS,
        kw_only=False,
    )
    to: OptionalImage = declare_option("IMAGE", "The query: an image file, or an image id in INPUT.", default=None)
    part: int | None = declare_option("N", "List the images with the highest proportion of this part.", default=None)
    top: int = declare_option("N", "Number of matches to list.", default=10, bounds=(1, math.inf))
    among: OptionalPath = declare_option("INPUT", "Search this collection for the matches.", default=None)
    by: str = declare_option(
        "NAME", "Compare embeddings (look) or part proportions (parts).", default="look", choices=("look", "parts")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.part is not None and (self.to is not None or self.output or self.among):
            raise SettingError("--part cannot be combined with --to, -o or --among; omit them, or omit --part.")
        if self.part is None and self.to is None and not self.output:
            raise SettingError("No query was specified; give --to IMAGE, --part N or -o NEIGHBORS.")


class ClusterCountOptions(Options):
    """The number of image clusters, which the command line and the output tables call groups."""

    groups: int | None = declare_option(
        "N", "Number of image clusters.", default=None, bounds=(1, limits.MAX_CLASSES), default_help="automatic"
    )


class GroupOptions(SeedOptions, ImageDirectoryOptions, ClusterCountOptions, CollectionOptions):
    """Cluster the images into groups by appearance, and rank each group's images by typicality."""

    output: OptionalPath = declare_option("GROUPS", OUTPUT_TABLE_HELP, default=None, flags=OUTPUT_FLAGS, kw_only=False)
    links: OptionalPath = declare_option(
        "DIR", "Also create one directory of links per group, to rename and use as classes.", default=None
    )


class CheckOptions(CollectionOptions):
    """Find outliers, near-duplicates and likely label errors.

    No image is moved or deleted.
    """

    output: OptionalPath = declare_option("CHECKS", OUTPUT_TABLE_HELP, default=None, flags=OUTPUT_FLAGS, kw_only=False)
    maps: OptionalPath = declare_option("DIR", "Also write anomaly maps; brighter is more anomalous.", default=None)
    top: int = declare_option("N", "Number of findings to list per check.", default=5, bounds=(0, math.inf))
