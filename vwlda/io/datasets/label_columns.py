"""Heuristics that identify the image, label and split columns of a labels file by their names and values."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from vwlda.io.datasets.split_names import extract_split_name, split_identifier

# Normalized column names, in order of precedence.
IMAGE_COLUMN_NAMES = (
    *("image", "imagepath", "filepath", "path", "filename", "file", "imagename", "imageid", "images"),
    *("filenames", "filepaths", "paths", "files", "imagefile", "imagefilename", "fname"),
    *("img", "imgpath", "imgname", "imgid", "name", "id"),
)
LABEL_COLUMN_NAMES = (
    *("label", "class", "classname", "category", "labels"),
    *("classes", "labelname", "choice", "target", "tags"),
)
SPLIT_COLUMN_NAMES = ("split", "subset")
# A column with one of these names is a split column only if its values are split names.
AMBIGUOUS_SPLIT_COLUMN_NAMES = ("set", "dataset", "partition", "fold", "phase", "usage", "splits")
_TRUE_PATTERN = re.compile(r"1([.,]0*)?(e[+-]?0+)?|true|t|yes", re.IGNORECASE)
_FALSE_PATTERN = re.compile(r"0([.,]0*)?(e[+-]?0+)?|false|f|no", re.IGNORECASE)
# Missing values as R, pandas, databases and spreadsheets write them. "None" is excluded, as it is often a class name.
NA_VALUES = frozenset({"", "NA", "N/A", "n/a", "#N/A", "#NV", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?"})


class CsvColumn(NamedTuple):
    """The header name and the data cells of one column."""

    name: str
    cells: list[str]

    @property
    def normalized_name(self) -> str:
        return normalize_column_name(self.name)


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def find_column_index(header: Sequence[str], override: str | None, default_names: Sequence[str]) -> int | None:
    """Return the index of the column `override` or, without one, of the first of `default_names` in `header`."""
    names = list(map(normalize_column_name, header))
    candidates = [normalize_column_name(override)] if override else default_names
    return next((names.index(name) for name in candidates if name in names), None)


@lru_cache(maxsize=64)
def parse_boolean(cell: str) -> bool | None:
    """Return the value of a cell such as `1`, `0.0`, `TRUE` or `no`, or None if it is not a boolean."""
    return True if _TRUE_PATTERN.fullmatch(cell) else False if _FALSE_PATTERN.fullmatch(cell) else None


def is_boolean_column(column: CsvColumn) -> bool:
    """Return whether the majority of the non-missing cells are booleans."""
    values = [cell for cell in column.cells if cell not in NA_VALUES]
    return 2 * sum(parse_boolean(value) is not None for value in values) > len(values)


def get_flagged_split(column: CsvColumn, requires_prefix: bool) -> str | None:
    """Return the split that a boolean column such as `is_valid` flags. `is` is optional unless `requires_prefix`."""
    has_valid_name = not requires_prefix or split_identifier(column.name)[:1] == ["is"]
    return extract_split_name(column.name)[0] if has_valid_name and is_boolean_column(column) else None


def is_split_column(column: CsvColumn) -> bool:
    """Return whether the majority of the non-missing cells name a split.

    Unless the column has one of AMBIGUOUS_SPLIT_COLUMN_NAMES, only cells without other words count, and they must
    include the training split and at least one other.
    """
    parsed = {cell: extract_split_name(cell) for cell in set(column.cells) - NA_VALUES}
    has_split_name = column.normalized_name in AMBIGUOUS_SPLIT_COLUMN_NAMES
    splits = {cell: split for cell, (split, words) in parsed.items() if split and (has_split_name or not words)}
    is_majority = 2 * sum(cell in splits for cell in column.cells) > sum(cell in parsed for cell in column.cells)
    return is_majority and (has_split_name or {"train"} < set(splits.values()))
