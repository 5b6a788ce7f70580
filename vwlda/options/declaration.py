"""Declaration, conversion and validation of options.

An option is a dataclass field that `declare_option` creates in a subclass of `Options`. The field name is the Python
keyword, and with hyphens for underscores it is the command-line flag. The docstring of a command's options class is
the help text of that command.
"""

import math
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, TypeVar, dataclass_transform, get_args

from vwlda.errors import SettingError

InputType = TypeVar("InputType")
StoredType = TypeVar("StoredType")
OptionsType = TypeVar("OptionsType", bound="Options")
PathLike = str | os.PathLike[str]
OUTPUT_FLAGS = ("--output", "-o")


class OptionSpec(NamedTuple):
    """The help text and constraints of an option, stored in its field's metadata under the key `OptionSpec`."""

    metavar: str  # The placeholder for the value in help. Empty for a boolean flag.
    help: str
    flags: tuple[str, ...] = ()  # Replaces the flag that is derived from the field name.
    bounds: tuple[float, float] | None = None  # Inclusive. An int lower bound requires integer values.
    choices: tuple[str, ...] = ()
    choice_help: Mapping[str, str] = {}  # A description of each value, for help and shell completion.
    default_help: str | None = None  # Describes a default that is resolved at run time.
    is_repeatable: bool = False


def declare_option(metavar: str, help: str, *, default: Any = MISSING, kw_only: bool = True, **spec: Any) -> Any:
    """Return the dataclass field for an option. `spec` holds the remaining fields of `OptionSpec`.

    With `kw_only=False` the option is positional in Python, and also on the command line unless it has `flags`.
    """
    return field(default=default, kw_only=kw_only, metadata={OptionSpec: OptionSpec(metavar, help, **spec)})


def get_option_flags(option: Field[Any]) -> tuple[str, ...]:
    """Return the command-line flags of `option`, with the long flag first."""
    return option.metadata[OptionSpec].flags or (f"--{option.name.replace('_', '-')}",)


def require_range(flag: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Raise `SettingError` unless `value` is None or in [`low`, `high`]. If `low` is an int, `value` must be too."""
    if value is None:
        return
    is_integer = isinstance(low, int)
    if not isinstance(value, Integral if is_integer else Real):
        raise SettingError(f"{flag} is {value!r}; give a {'whole number' if is_integer else 'number'}.")
    if not low <= value <= high:
        valid_range = f"of {low:,} or more" if high == math.inf else f"from {low:,} to {high:,}"
        raise SettingError(f"{flag} is {value:,}; give a value {valid_range}.")


def require_choice(flag: str, value: str, choices: tuple[str, ...]) -> None:
    """Raise `SettingError` unless `value` is one of `choices`."""
    if value not in choices:
        raise SettingError(f"{flag} is {value!r}; give one of {', '.join(choices)}.")


# `frozen_default=True` is omitted, because mypy would then lose the converted type of an inherited field.
@dataclass_transform(kw_only_default=True, field_specifiers=(declare_option,))
class Options:
    """Base class of option groups. Every subclass is a frozen dataclass that converts and validates its options."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for option in self.get_option_fields():
            value = getattr(self, option.name)
            if value is not None or not (option.default is None or option.type is OptionalPath):
                object.__setattr__(self, option.name, _parse_option_value(option, value))

    @classmethod
    def get_option_fields(cls) -> list[Field[Any]]:
        """Return the fields that `declare_option` created, including inherited ones."""
        return [option for option in fields(cls) if OptionSpec in option.metadata]  # type: ignore[arg-type]

    def convert_to(self, options_class: type[OptionsType], **overrides: Any) -> OptionsType:
        """Return an `options_class` with the values of the options that both classes have, updated by `overrides`."""
        names = [option.name for option in options_class.get_option_fields() if hasattr(self, option.name)]
        return options_class(**{name: getattr(self, name) for name in names} | overrides)


def get_scalar_type(option: Field[Any]) -> type:
    """Return bool, int or float if `option` is annotated with that type, with or without None, and otherwise str."""
    return next((scalar for scalar in (bool, int, float) if scalar in (option.type, *get_args(option.type))), str)


def _parse_option_value(option: Field[Any], value: Any) -> Any:
    """Convert `value` to the stored type of `option`, and check every element against its bounds and choices."""
    spec = option.metadata[OptionSpec]
    flag = get_option_flags(option)[0] if option.kw_only or spec.flags else spec.metavar
    # Settings are stored in JSON headers, which cannot hold NumPy values. An array with more axes can be an image.
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) < 2:
        value = value.tolist()
    parse_value, expected = getattr(option.type, "__metadata__", None) or _SCALAR_PARSERS[get_scalar_type(option)]
    try:
        value = parse_value(value)
    except (TypeError, ValueError):
        expected = f"one of {', '.join(spec.choices)}" if spec.choices else expected
        raise SettingError(f"{flag} is {_describe_value(value)}; give {expected}.") from None
    for element in value if isinstance(value, tuple) else (value,):
        if spec.bounds:
            require_range(flag, element, *spec.bounds)
        if spec.choices:
            require_choice(flag, element, spec.choices)
    return value


def _describe_value(value: object) -> str:
    """Return the abbreviated repr of a built-in value, and otherwise the type, since a repr can be of any length."""
    if value is None or isinstance(value, str | Real | list | tuple):
        return reprlib.repr(value)
    return f"of type {type(value).__name__}"


class ConvertedField(Generic[InputType, StoredType]):
    """A descriptor type that tells type checkers that a field accepts `InputType` and holds `StoredType`."""

    if TYPE_CHECKING:

        def __set__(self, options: object, value: InputType) -> None: ...
        def __get__(self, options: object, owner: Callable[..., object]) -> StoredType: ...


def _parse_boolean(value: object) -> bool:
    """Reject strings and containers, whose truth value is misleading: "false" is true."""
    if not isinstance(value, Integral | None) or value not in (None, 0, 1):
        raise TypeError
    return bool(value)


def _parse_number(number_type: type, value: object) -> object:
    if isinstance(value, bool) or not isinstance(value, number_type):
        raise TypeError
    return value


def _parse_string(value: PathLike) -> str:
    if not isinstance(text := os.fspath(value), str):
        raise TypeError
    return text


def _parse_device_name(device: object) -> str:
    """Accept a name or a `torch.device`, which is recognized by its attribute `type` to avoid importing torch."""
    _parse_string(getattr(device, "type", device))  # type: ignore[arg-type]
    return str(device)


def _parse_image(image: Any) -> Any:
    """Return a path as a string, and bytes, a file object, an array or a Pillow image unchanged."""
    is_in_memory = isinstance(image, bytes | bytearray | memoryview) or hasattr(type(image), "__array_interface__")
    return image if is_in_memory or hasattr(image, "read") else _parse_string(image)


def _parse_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _parse_names(names: str | Sequence[str]) -> tuple[str, ...]:
    """Return `names` as a tuple in the original order, without duplicates."""
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(map(_parse_string, names)))


def _parse_floats(value: Any) -> float | tuple[float, ...]:
    """Parse a number, a sequence or a comma-separated string. A single element is returned as a scalar."""
    if isinstance(value, str):
        value = value.replace(",", " ").split() or [""]  # `float("")` rejects a string with no numbers.
    floats = (float(value),) if isinstance(value, Real) else tuple(map(float, value))
    return floats[0] if len(floats) == 1 else floats


def _parse_integers(value: Any) -> tuple[int, ...]:
    """Parse an integer, a comma-separated string, or a sequence of either."""
    elements = [value] if isinstance(value, str | Integral) else value
    return tuple(int(token) for element in elements for token in str(element).replace(",", " ").split())


# The parser of each scalar type, and the description of valid input for the error message.
_SCALAR_PARSERS: dict[type, tuple[Callable[[Any], Any], str]] = {
    bool: (_parse_boolean, "True or False"),
    int: (partial(_parse_number, Integral), "a whole number"),
    float: (partial(_parse_number, Real), "a number"),
    str: (_parse_string, "a string"),
}

# Field types that convert their input: Annotated[types, parser, description of valid input for the error message].
PriorValue = float | tuple[float, ...] | None
RequiredPath = Annotated[ConvertedField[PathLike, Path], _parse_path, "a path"]
OptionalPath = Annotated[ConvertedField[PathLike | None, Path | None], _parse_path, "a path"]
DeviceName = Annotated[ConvertedField[object, str], _parse_device_name, "a device name, such as cpu or cuda:1"]
OptionalImage = Annotated[
    ConvertedField[Any, Any], _parse_image, "one image: an id, a path, bytes, a binary file, an array or a Pillow image"
]
OptionalNames = Annotated[
    ConvertedField[str | Sequence[str] | None, tuple[str, ...]], _parse_names, "a name or a list of names"
]
OptionalPrior = Annotated[
    ConvertedField[str | float | Sequence[float] | None, PriorValue], _parse_floats, "comma-separated numbers"
]
OptionalIntegers = Annotated[
    ConvertedField[str | int | Sequence[int] | None, tuple[int, ...] | None],
    _parse_integers,
    "comma-separated integers",
]
