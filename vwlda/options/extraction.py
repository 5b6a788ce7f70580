"""Options of `extract`, the first stage: how images are labelled, split, read and converted to local descriptors.

`ExtractSettings` is the subset that determines the descriptors. It is stored with features and codebooks.
"""

from dataclasses import field, replace
from math import isqrt
from typing import Any, ClassVar

from vwlda import limits
from vwlda.errors import SettingError
from vwlda.options.acquisition import AcquisitionOptions, Length
from vwlda.options.bands import RGB_BAND_COUNT, IntensityRange, normalize_band_count
from vwlda.options.common import SchedulerOptions, SeedOptions, StrictModeOptions
from vwlda.options.declaration import (
    OUTPUT_FLAGS,
    OptionalIntegers,
    OptionalNames,
    OptionalPath,
    Options,
    RequiredPath,
    declare_option,
    require_choice,
)

# The function that builds each descriptor's specs, relative to `vwlda.features`, in the order of their word ranges.
SPEC_BUILDER_PATHS = {
    "dense-sift": "dense_sift:build_specs",
    "texture": "lbp:build_specs",
    "colour": "color:build_specs",
    "sift": "keypoints:build_sift_specs",
    "orb": "keypoints:build_orb_specs",
    "dinov2": "dinov2:build_specs",
    "imported": "imported:build_specs",
}
DESCRIPTOR_NAMES = tuple(SPEC_BUILDER_PATHS)
DEFAULT_DESCRIPTORS = ("dense-sift", "texture", "colour")
DEFAULT_MAX_SIDE = 384  # Pixels.
DEFAULT_TEST_FRACTION = 0.2
DEFAULT_DINOV2_WEIGHTS = "facebook/dinov2-small"
IMAGES_HELP = "An image directory, laid out as CLASS/*, as train/CLASS/* or without classes."

# "imported" is omitted, because --vectors selects it.
_DESCRIPTOR_HELP = {
    "dense-sift": "SIFT on a regular grid, at three patch sizes.",
    "texture": "Histograms of local binary patterns (LBP).",
    "colour": "Color statistics, or band statistics of multiband images. Also spelled color.",
    "sift": "RootSIFT at detected keypoints.",
    "orb": "Binary ORB descriptors at detected keypoints.",
    "dinov2": "Patch tokens of a pretrained DINOv2 network. Needs the `deep` extra.",
}
# The fields of `ExtractSettings` that can be inferred from the training images.
_INFERRED_FIELDS = (
    *("window", "is_window_for_rasters_only", "model_pixel_size", "model_image_side"),
    *("band_counts", "band_names", "intensity_ranges", "accepted_ranges", "has_full_depth_texture"),
)
# The header keys of file format 1, which are written even if their value is None.
_FORMAT_1_KEYS = "descriptors", "max_side", "weights", "vector_length", "weights_digest"


def require_test_fraction(fraction: float) -> None:
    """Raise `SettingError` unless `fraction` is in [0, 1)."""
    if not 0 <= fraction < 1:
        raise SettingError(f"--test-fraction is {fraction}; give a value from 0 up to, but not including, 1.")


def _format_bands(bands: tuple[int, ...]) -> str:
    return ",".join(map(str, bands))


def _convert_sequences(sequence_type: type, value: Any) -> Any:
    """Return `value` with every list and tuple in it, at any depth, converted to `sequence_type`."""
    if isinstance(value, list | tuple):
        return sequence_type(_convert_sequences(sequence_type, element) for element in value)
    return value


class DescriptorOptions(AcquisitionOptions):
    """The choice of descriptors, and the preprocessing of the images that they are computed from."""

    descriptors: OptionalNames = declare_option(
        "NAME",
        "Local descriptor. Repeat the option to combine several.",
        default=None,
        flags=("--descriptor",),
        choice_help=_DESCRIPTOR_HELP,
        default_help=" + ".join(DEFAULT_DESCRIPTORS),
        is_repeatable=True,
    )
    max_side: int = declare_option(
        "PX",
        "Downscale larger images so that the longer side has this length.",
        default=DEFAULT_MAX_SIDE,
        bounds=(limits.MIN_WORKING_SIDE, limits.MAX_WORKING_SIDE),
    )
    weights: str | None = declare_option(
        "NAME", "Hugging Face name or directory of the dinov2 model.", default=None, default_help=DEFAULT_DINOV2_WEIGHTS
    )
    window: int | None = declare_option(
        "PX",
        "Split larger images into square windows with this side, in original pixels. 0 disables windows.",
        default=None,
        bounds=(0, isqrt(limits.MAX_PIXELS)),
        default_help="for large rasters, slides and sets of a few large images",
    )
    bands: OptionalIntegers = declare_option(
        "N,N,...",
        "Bands to use, numbered from 1. The first three are displayed as red, green and blue.",
        default=None,
        bounds=(1, limits.MAX_BANDS),
        default_help="all",
    )
    orientation: str | None = declare_option(
        "NAME",
        "upright, or any for words that are invariant to 90-degree rotations and reflections.",
        default=None,
        choices=("upright", "any"),
        default_help="inferred from the training images",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window and self.window < limits.MIN_WORKING_SIDE:
            raise SettingError(f"--window is {self.window}; give {limits.MIN_WORKING_SIDE} or more, or 0 for none.")
        if self.bands is not None and (not self.bands or len(set(self.bands)) < len(self.bands)):
            raise SettingError(f"--bands is {_format_bands(self.bands)!r}; name each band once, as in 4,3,2.")


class ExtractSettings(DescriptorOptions):
    """All settings that determine the descriptors of an image, as stored in features and codebooks.

    In addition to the user's options, it holds values that are read from the backbone network or inferred from the
    training images. Fields with `compare=False` do not make two instances unequal.
    """

    # Dimensions of a dinov2 or imported descriptor, read from the network or the files.
    vector_length: int | None = None
    # Hash of the dinov2 weights, which detects different weights under the same name.
    weights_digest: str | None = None
    # Vectors in the dinov2 global embedding of an image. A format 1 codebook has none and ignores those of features.
    n_global_embedding_rows: int | None = field(default=None, compare=False)
    # Distinct band counts of the training files, or None if all are grayscale or RGB.
    band_counts: tuple[int, ...] | None = None
    band_names: tuple[tuple[str, ...], ...] | None = None
    # A high-bit-depth image that matches none of these ranges is rescaled by its own intensities.
    intensity_ranges: tuple[IntensityRange, ...] | None = None
    # The ranges of all training images, including outliers and 8-bit images. None if equal to `intensity_ranges`.
    accepted_ranges: tuple[IntensityRange, ...] | None = None
    # True if `window` applies only to large rasters, and other images are read whole.
    is_window_for_rasters_only: bool | None = None
    # The pixel size of the training images, to which other images are resampled. None if most of them state none.
    model_pixel_size: Length | None = None
    # The longer side of a typical training image or window, in pixels of `model_pixel_size`, with which it is set.
    model_image_side: int | None = None
    # True if texture is computed from the original samples of an image that uses little of its intensity range.
    has_full_depth_texture: bool | None = None
    # Whether an image with most values outside `intensity_ranges` is refused. It is set to apply a model, not stored.
    should_verify_intensities: bool = field(default=False, compare=False)
    # The file format whose preprocessing is reproduced, so that a stored model reads images as it did in training.
    reading_version: int = field(default=3, compare=False)
    # Selects the preprocessing of file format 1 (no masks, microscope channels or strips), to reproduce its words.
    is_format_1: bool = field(default=False, compare=False)
    # Longer side of a typical training image, in pixels. It is the window side for large rasters if `window` is None.
    typical_image_side: int | None = field(default=None, compare=False)

    # The header key of each field. The keys are part of the file format.
    STORED_KEYS: ClassVar = {
        "descriptors": "descriptors",
        "max_side": "max_side",
        "weights": "weights",
        "window": "window",
        "bands": "bands",
        "orientation": "orientation",
        "pixel_size": "pixel_size",
        "resample": "resample",
        "plane": "plane",
        "model_pixel_size": "model_pixel_size",
        "model_image_side": "model_image_side",
        "has_full_depth_texture": "full_depth_texture",
        "vector_length": "vector_length",
        "weights_digest": "weights_digest",
        "n_global_embedding_rows": "summary_rows",
        "band_counts": "band_counts",
        "band_names": "band_names",
        "intensity_ranges": "scales",
        "accepted_ranges": "accepted_scales",
        "is_window_for_rasters_only": "windows_for_scenes_only",
        "typical_image_side": "usual_side",
    }

    def __post_init__(self) -> None:
        """Validate `descriptors`, and normalize them to their stored spelling and order."""
        super().__post_init__()
        requested = ["colour" if name == "color" else name for name in self.descriptors or DEFAULT_DESCRIPTORS]
        for name in requested:
            require_choice("--descriptor", name, DESCRIPTOR_NAMES)
        if "dinov2" in requested and "imported" in requested:
            raise SettingError("--vectors cannot be combined with --descriptor dinov2; give one of them.")
        if self.weights is not None and "dinov2" not in requested:
            raise SettingError("--weights requires --descriptor dinov2; add that option or omit --weights.")
        object.__setattr__(self, "descriptors", tuple(name for name in DESCRIPTOR_NAMES if name in requested))

    def __str__(self) -> str:
        weights = f" ({self.weights})" if self.weights else ""
        window = f", --window {self.window}" if self.window else ""
        bands = f", --bands {_format_bands(self.bands)}" if self.bands else ""
        orientation = f", --orientation {self.orientation}" if self.orientation else ""
        return f"{' + '.join(self.descriptors)}{weights}, --max-side {self.max_side}{window}{bands}{orientation}"

    @property
    def multiband_counts(self) -> list[int]:
        """The band counts that descriptors are computed for, other than 1 (grayscale) and 3 (RGB)."""
        band_counts = [len(self.bands)] if self.bands else self.band_counts or ()
        return [n_bands for n_bands in band_counts if normalize_band_count(n_bands) != RGB_BAND_COUNT]

    @property
    def is_cheap_to_extract(self) -> bool:
        """Whether only the default dense descriptors are computed, and only on 8-bit grayscale or RGB pixels."""
        needs_more_planes = self.multiband_counts or self.has_full_depth_texture
        return set(self.descriptors) <= set(DEFAULT_DESCRIPTORS) and not needs_more_planes

    @property
    def should_resample(self) -> bool:
        """Whether images with a known pixel size are resampled to `model_pixel_size`."""
        return self.model_pixel_size is not None and self.resample is not False

    @property
    def window_side(self) -> int:
        """The side of a window in pixels of the training images, or 0 if every image is read whole."""
        if self.window is None and self.typical_image_side:
            return max(self.typical_image_side, limits.MIN_CHIP_SIDE)
        return self.window or 0

    @property
    def splits_only_large_rasters(self) -> bool:
        """Whether an image that is neither a large raster nor resampled is read whole, whatever its size."""
        return self.window is None or bool(self.is_window_for_rasters_only)

    @property
    def window_scale(self) -> float:
        """The factor, at most 1, by which a window is resized before its descriptors are computed."""
        return min(1, self.max_side / (self.window_side or 1))

    def reset_inferred_fields(self) -> "ExtractSettings":
        """Return a copy in which the fields that describe the images, rather than the descriptors, are None."""
        overrides: dict[str, Any] = dict.fromkeys([*_INFERRED_FIELDS, *self.get_acquisition_values()])
        return replace(self, **overrides)

    def apply_input_options(self, acquisition: AcquisitionOptions) -> "ExtractSettings":
        """Return the settings for new input: the values set in `acquisition` replace the stored ones."""
        return replace(self, should_verify_intensities=True, **acquisition.get_acquisition_values())

    def to_header(self) -> dict[str, Any]:
        """Return the settings as a JSON-serializable dict.

        Keys that format 1 lacks are omitted if None, so that the fingerprints of format 1 files do not change. The
        key "reading" is the preprocessing version, and its absence means format 1.
        """
        header = {key: _convert_sequences(list, getattr(self, name)) for name, key in self.STORED_KEYS.items()}
        header["reading"] = None if self.is_format_1 else self.reading_version
        return {key: value for key, value in header.items() if value is not None or key in _FORMAT_1_KEYS}

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> "ExtractSettings":
        """Restore settings from the output of `to_header`. An unknown key raises `KeyError`."""
        field_names = {key: name for name, key in cls.STORED_KEYS.items()}
        values = {field_names[key]: _convert_sequences(tuple, header[key]) for key in header if key != "reading"}
        for name in filter(values.get, ("intensity_ranges", "accepted_ranges")):
            values[name] = tuple(IntensityRange(*stored) for stored in values[name])
        values |= {name: Length(*values[name]) for name in ("pixel_size", "model_pixel_size") if name in values}
        version = header.get("reading") or 1
        return cls(is_format_1=version == 1, reading_version=version, **values)


class LabelOptions(Options):
    """The source of labels and splits. By default they are taken from directory names."""

    labels: OptionalPath = declare_option("FILE", "CSV or TSV of image, label and optionally split.", default=None)
    no_labels: bool = declare_option(
        "", "Use no class labels: neither directory names nor the labels file that `run` remembers.", default=False
    )
    image_column: str | None = declare_option("NAME", "Image column of the labels file, if not detected.", default=None)
    label_column: str | None = declare_option("NAME", "Label column of the labels file, if not detected.", default=None)
    split_column: str | None = declare_option("NAME", "Split column of the labels file, if not detected.", default=None)


class StorageOptions(Options):
    """The contents of a features directory. The choice affects only speed and disk space, not results."""

    store_descriptors: bool | None = declare_option(
        "",
        "Without stored descriptors the features need almost no disk space, and later stages read the images again.",
        default=None,
        default_help="stored; `run` stores the resized images instead if that is faster",
    )


class FeatureExtractionOptions(StorageOptions, StrictModeOptions, LabelOptions, DescriptorOptions, SeedOptions):
    """The extraction options that `extract`, `run` and `evaluate` share."""

    vectors: OptionalPath = declare_option("DIR", "Import descriptors from one .npz file per image.", default=None)
    stretch: bool = declare_option(
        "", "Rescale each high-bit-depth image separately, instead of with one intensity range for all.", default=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.vectors and self.window:
            raise SettingError("--vectors describe whole images, so they cannot be combined with --window.")
        self.to_extract_settings()  # Validates the descriptors.

    def to_extract_settings(self) -> ExtractSettings:
        """Return the settings to store. Imported vectors replace the default descriptors, or add to explicit ones."""
        if self.vectors:
            return self.convert_to(ExtractSettings, descriptors=(*(self.descriptors or ()), "imported"), window=0)
        return self.convert_to(ExtractSettings)


class ExtractAndSplitOptions(FeatureExtractionOptions):
    """The extraction options and the train/test split, which `evaluate` replaces with its own splits."""

    test_fraction: float | None = declare_option(
        "F",
        "Fraction of each class to hold out for testing, if the data set has no split.",
        default=None,
        default_help=str(DEFAULT_TEST_FRACTION),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.test_fraction is not None:
            require_test_fraction(self.test_fraction)


class ExtractOptions(ExtractAndSplitOptions, SchedulerOptions):
    """Extract local descriptors from every image.

    A repeated run processes only the images that are new or have changed.
    """

    images: RequiredPath = declare_option("IMAGES", IMAGES_HELP, kw_only=False)
    output: RequiredPath = declare_option("FEATURES", "The directory to write.", flags=OUTPUT_FLAGS, kw_only=False)
