"""Options that describe how the input images were acquired: their pixel size, and the plane of a Z-stack."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from vwlda import limits
from vwlda.options.declaration import ConvertedField, Options, declare_option

_MICROMETERS_PER_METER = 1e6
_MICROMETERS_PER_UNIT = {
    "nm": 1e-3,
    **dict.fromkeys(("um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m"), 1.0),
    "mm": 1e3,
    "cm": 1e4,
    "m": 1e6,
    "km": 1e9,
    "ft": 304_800.0,
}


class Length(NamedTuple):
    """A physical length. The unit also determines whether areas are in square meters or square micrometers."""

    value: float
    unit: Literal["metre", "micrometre"]

    @property
    def meters(self) -> float:
        return self.value if self.unit == "metre" else self.value / _MICROMETERS_PER_METER

    def __str__(self) -> str:
        return f"{self.value:.4g}{'m' if self.unit == 'metre' else 'um'}"


def _parse_length(text: str | Length) -> Length:
    """Parse a number with a unit, such as "0.5um" or "30 cm". Units up to millimeters give micrometers."""
    if isinstance(text, Length):
        return text
    match = re.fullmatch(r"\s*([\d.,]+(?:e[-+]?\d+)?)\s*(\w+)\s*", text, re.IGNORECASE)
    if not match or match[2] not in _MICROMETERS_PER_UNIT:
        raise ValueError(text)
    value, unit_size = float(match[1].replace(",", ".")), _MICROMETERS_PER_UNIT[match[2]]
    if not limits.MIN_PIXEL_SIZE <= value * unit_size / _MICROMETERS_PER_METER <= limits.MAX_PIXEL_SIZE:
        raise ValueError(text)
    if unit_size <= _MICROMETERS_PER_UNIT["mm"]:
        return Length(value * unit_size, "micrometre")
    return Length(value * (unit_size / _MICROMETERS_PER_METER), "metre")


def _parse_plane(plane: str | int) -> Literal["max"] | int:
    if plane == "max":
        return "max"
    if (number := int(str(plane))) < 1:
        raise ValueError(plane)
    return number


OptionalLength = Annotated[
    ConvertedField[str | Length | None, Length | None],
    _parse_length,
    "a positive length with a unit (nm, um, mm, cm, m, km or ft), such as 0.5um or 0.3m",
]
OptionalPlane = Annotated[
    ConvertedField[str | int | None, Literal["max"] | int | None], _parse_plane, "max, or a plane number from 1"
]


class AcquisitionOptions(Options):
    """Properties of the input images, for the commands that train on images and those that apply a model to them."""

    pixel_size: OptionalLength = declare_option(
        "SIZE", "Pixel size of the images whose files state none, such as 0.5um or 0.3m.", default=None
    )
    resample: bool | None = declare_option(
        "",
        "Resample images to the pixel size of the training images, if both are known.",
        default=None,
        default_help="resample, or as in training",
    )
    plane: OptionalPlane = declare_option(
        "max|N",
        "Read a Z-stack as its maximum intensity projection, or as plane N, numbered from 1.",
        default=None,
        default_help="max, or as in training",
    )

    def get_acquisition_values(self) -> dict[str, Any]:
        """Return the options of this class that are set, by field name."""
        values = {option.name: getattr(self, option.name) for option in AcquisitionOptions.get_option_fields()}
        return {name: value for name, value in values.items() if value is not None}


DEFAULT_ACQUISITION_OPTIONS = AcquisitionOptions()
