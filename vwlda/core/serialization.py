"""Conversion between dataclasses and the named arrays of an .npz file."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from inspect import isclass
from typing import Any, ClassVar, Self

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Storable:
    """A dataclass whose fields are arrays, scalars or other Storables.

    `STORED_KEYS` maps each field name to its key in the file. The keys are the file format and never change; the
    field names may. A subclass lists only the fields that it adds. A nested Storable has no key of its own: its arrays
    are stored next to those of its parent.
    """

    STORED_KEYS: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def get_stored_key(cls, field_name: str) -> str:
        tables = (vars(base).get("STORED_KEYS", {}) for base in cls.__mro__)
        return {name: key for table in tables for name, key in table.items()}[field_name]

    def to_arrays(self) -> Arrays:
        arrays: Arrays = {}
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), Storable):
                arrays |= value.to_arrays()
            else:
                arrays[self.get_stored_key(field.name)] = np.asarray(value)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Raise KeyError for a missing key, unless its field has a default factory because older formats lack it."""
        values: dict[str, Any] = {}
        for field in fields(cls):
            if isclass(field.type) and issubclass(field.type, Storable):
                values[field.name] = field.type.from_arrays(arrays)
            elif (key := cls.get_stored_key(field.name)) in arrays or field.default_factory is MISSING:
                values[field.name] = arrays[key].item() if field.type in (int, float, str) else arrays[key]
        return cls(**values)
