"""The names of objects, parts and classes, as applied to maps and table columns.

Objects or parts with the same name, ignoring case, are merged. The merged label's *canonical id* is the lowest of their
ids. Classes are never merged.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from vwlda.segmentation.dendrogram import Dendrogram

LabelNames = Mapping[str, Mapping[int, str]]  # by level ("object" or "part"), then by label id

# A name that could be mistaken for another column gets its level as a prefix.
_RESERVED_COLUMN_PATTERN = re.compile(r"image|split|label|(part|object|area)_.*", re.IGNORECASE)


def _normalize_label_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@dataclass(frozen=True)
class LabelSet:
    """The labels of one level of a map, and their names."""

    level: str  # such as "object" or "part"
    part_to_label: np.ndarray  # (n_parts,): each part's label id, before labels are merged by name
    n_labels: int
    names: Mapping[int, str] = field(default_factory=dict)
    should_merge_names: bool = True
    unknown_id: int | None = None  # the label of pixels that belong to no class

    @classmethod
    def from_classes(cls, classes: Sequence[str]) -> Self:
        """Return one label per class, and a last one named "unknown", in parentheses if a class has that name."""
        unknown_name, class_names = "unknown", set(map(_normalize_label_name, classes))
        while unknown_name in class_names:
            unknown_name = f"({unknown_name})"
        names = dict(enumerate([*classes, unknown_name]))
        return cls("class", np.arange(len(names)), len(names), names, should_merge_names=False, unknown_id=len(classes))

    @cached_property
    def canonical_ids(self) -> np.ndarray:
        """The int32 (n_labels,) canonical id of each label."""
        canonical_ids = np.arange(self.n_labels, dtype=np.int32)
        name_to_id: dict[str, int] = {}
        for label_id, name in sorted(self.names.items()) if self.should_merge_names else ():
            canonical_ids[label_id] = name_to_id.setdefault(_normalize_label_name(name), label_id)
        return canonical_ids

    @property
    def part_to_canonical_id(self) -> np.ndarray:
        """The (n_parts,) value that each part has in a map of this level."""
        return self.canonical_ids[self.part_to_label]


@dataclass(frozen=True)
class Legend:
    """The label sets of a model's two levels."""

    objects: LabelSet
    parts: LabelSet

    @classmethod
    def from_dendrogram(cls, dendrogram: Dendrogram, names: LabelNames | None = None) -> Self:
        names = names or {}
        n_parts = len(dendrogram.part_to_object)
        objects = LabelSet("object", dendrogram.part_to_object, dendrogram.n_objects, names.get("object", {}))
        return cls(objects, LabelSet("part", np.arange(n_parts), n_parts, names.get("part", {})))

    def build_proportion_columns(self, label_set: LabelSet, part_values: np.ndarray) -> dict[str, np.ndarray]:
        """Sum (n_images, n_parts) `part_values` into one named table column per canonical id of `label_set`."""
        part_ids = label_set.part_to_canonical_id
        return {
            self._format_column_name(label_set, label_id): part_values[:, part_ids == label_id].sum(axis=1)
            for label_id in np.unique(label_set.canonical_ids).tolist()
        }

    def _format_column_name(self, label_set: LabelSet, label_id: int) -> str:
        if (name := label_set.names.get(label_id)) is None:
            return f"{label_set.level}_{label_id}"
        object_names = map(_normalize_label_name, self.objects.names.values())
        is_ambiguous = label_set is self.parts and _normalize_label_name(name) in object_names
        return f"{label_set.level}:{name}" if is_ambiguous or _RESERVED_COLUMN_PATTERN.fullmatch(name) else name
