"""Options of `classify`, `infer` and `report`, the commands that apply a fitted model to images."""

from vwlda.errors import SettingError
from vwlda.options.analysis import ClusterCountOptions
from vwlda.options.common import (
    ImageDirectoryOptions,
    ModelInputOptions,
    NamesFileOptions,
    ObjectCountOptions,
    SchedulerOptions,
    SeedOptions,
    StrictModeOptions,
)
from vwlda.options.declaration import OUTPUT_FLAGS, OptionalPath, RequiredPath, declare_option
from vwlda.options.extraction import LabelOptions


class ClassifyOptions(StrictModeOptions, ImageDirectoryOptions, LabelOptions, ModelInputOptions, SchedulerOptions):
    """Predict the class of each image, with calibrated probabilities.

    If there are labels, the accuracy on the images that were not used for training is reported.
    """

    output: OptionalPath = declare_option(
        "PREDICTIONS", "A .csv or .parquet file; printed if omitted.", default=None, flags=OUTPUT_FLAGS, kw_only=False
    )
    metrics: OptionalPath = declare_option("FILE.json", "Also write the accuracy metrics.", default=None)
    maps: OptionalPath = declare_option(
        "DIR", "Write per-pixel class maps, classified at the scale of the training images, and a legend.", default=None
    )


class InferOptions(
    StrictModeOptions, ImageDirectoryOptions, NamesFileOptions, ObjectCountOptions, ModelInputOptions, SchedulerOptions
):
    """Write part proportions, token assignments, segmentation maps or areas for each image."""

    output: OptionalPath = declare_option(
        "PARTS", "A .csv or .parquet file of part proportions.", default=None, flags=OUTPUT_FLAGS, kw_only=False
    )
    tokens: OptionalPath = declare_option("FILE.parquet", "Write each token's word, part and object.", default=None)
    maps: OptionalPath = declare_option("DIR", "Write each image's part map, object map and overlay.", default=None)
    areas: OptionalPath = declare_option("FILE", "Write the pixel fraction of each object and part.", default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.output or self.tokens or self.maps or self.areas):
            raise SettingError("No output was specified; give -o, --tokens, --maps or --areas.")


class ReportOptions(
    NamesFileOptions, ObjectCountOptions, ClusterCountOptions, SeedOptions, ImageDirectoryOptions, ModelInputOptions
):
    """Write one HTML page that shows the objects, the clusters and every image."""

    output: RequiredPath = declare_option("REPORT.html", "The HTML file to write.", flags=OUTPUT_FLAGS, kw_only=False)
