"""Parser of the `--labels` file, a CSV table as spreadsheets and annotation tools export it.

Labels are one text column, or one boolean column per class (one-hot). Splits are optional, and are one text column or
boolean columns such as `is_valid`. matching.py assigns the rows to images.
"""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from vwlda.core.messages import escape_control_chars, format_warning
from vwlda.errors import VwldaError
from vwlda.io.datasets import label_columns
from vwlda.io.datasets.label_columns import NA_VALUES, CsvColumn, normalize_column_name, parse_boolean
from vwlda.io.datasets.split_names import extract_split_name
from vwlda.io.datasets.text_table import CsvTable, make_line_error, read_csv_table
from vwlda.options.extraction import LabelOptions

_SINGLE_LABEL_HINT = "An image has one class: keep one label, or leave the row empty."
_MAX_COLUMNS_LISTED = 20  # In an error message.


@dataclass(frozen=True)
class LabelRow:
    """One data row of a labels file. `image_path` is the cell as written, and may match no image."""

    line_number: int
    image_path: str
    label: str | None
    split: str | None


def read_labels_file(path: Path, options: LabelOptions) -> tuple[list[LabelRow], list[str]]:
    """Return the rows of `path`, and warnings about how its columns were interpreted. `options` may name columns."""
    parser = _LabelsFileParser(path, options)
    image_column = parser.extract_column(options.image_column, label_columns.IMAGE_COLUMN_NAMES, "--image-column")
    label_column = parser.extract_column(options.label_column, label_columns.LABEL_COLUMN_NAMES, "--label-column")
    splits = parser.extract_splits(options.split_column)
    if image_column is None:
        raise parser.make_missing_column_error("image", "--image-column")
    labels = parser.parse_one_hot_labels() if label_column is None else parser.parse_label_column(label_column)
    rows = zip(parser.line_numbers, image_column.cells, labels, splits, strict=True)
    return [LabelRow(*row) for row in rows], parser.warnings


class _LabelsFileParser:
    """The columns of a labels file. The `extract_` methods consume columns, so that each has at most one role."""

    def __init__(self, path: Path, options: LabelOptions) -> None:
        self._path = path
        table = _read_labels_table(path, options)
        self._delimiter = table.delimiter
        (self._header_line, self._header), *rows = table.rows
        # Concatenated files repeat the header.
        header_start = list(map(normalize_column_name, self._header[:2]))
        rows = [(line, cells) for line, cells in rows if list(map(normalize_column_name, cells[:2])) != header_start]
        if not rows:
            raise VwldaError(f"{escape_control_chars(path)} has no header, or no rows below it. It needs both.")
        for line, cells in rows:
            if any(cells[len(self._header) :]) and self._header[-1]:
                message = f"more cells than the header has. Quote text that contains {self._delimiter!r}."
                raise make_line_error(path, line, f"{message} {_SINGLE_LABEL_HINT}")
            cells += [""] * (len(self._header) - len(cells))
        self.line_numbers = [line for line, _ in rows]
        self.warnings: list[str] = []
        self._unused_columns = [
            CsvColumn(name, [cells[index] for _, cells in rows]) for index, name in enumerate(self._header) if name
        ]

    def _make_row_error(self, row: int, message: str) -> VwldaError:
        return make_line_error(self._path, self.line_numbers[row], message)

    def make_missing_column_error(self, expected_name: str, flag: str) -> VwldaError:
        names = ", ".join(repr(name[:40]) for name in self._header[:_MAX_COLUMNS_LISTED])
        hint = f"Select the column with {flag} or, if the file has no header, add one: image,label"
        return make_line_error(self._path, self._header_line, f"no column {expected_name!r} among {names}. {hint}")

    def extract_column(self, override: str | None, default_names: tuple[str, ...], flag: str) -> CsvColumn | None:
        """Consume the column `override`, which the option `flag` names, or else the first of `default_names`."""
        header = [column.name for column in self._unused_columns]
        index = label_columns.find_column_index(header, override, default_names)
        if index is None:
            if override:
                raise self.make_missing_column_error(override, flag)
            return None
        column = self._unused_columns.pop(index)
        name = column.normalized_name
        if any(other.normalized_name == name for other in self._unused_columns):
            raise make_line_error(self._path, self._header_line, f"two columns are named {name!r}. Rename one.")
        for row, cell in enumerate(column.cells):
            # A line break indicates an unbalanced quote, although a file name may contain one.
            if "\n" in cell and (self._delimiter in cell or default_names is not label_columns.IMAGE_COLUMN_NAMES):
                raise self._make_row_error(row, "a cell spans several lines. Close its quote, or remove the break.")
        return column

    def extract_splits(self, override: str | None) -> list[str | None]:
        """Consume the split column or the boolean split columns, and return the split of each row."""
        split_column = self.extract_column(override, label_columns.SPLIT_COLUMN_NAMES, "--split-column")
        split_column = split_column or next(filter(label_columns.is_split_column, self._unused_columns), None)
        flag_columns = {}
        for column in [split_column] if split_column else self._unused_columns:
            if split := label_columns.get_flagged_split(column, requires_prefix=not split_column):
                flag_columns[split] = column
        columns = [split_column] if split_column else list(flag_columns.values())
        if not columns:
            ambiguous_names = label_columns.AMBIGUOUS_SPLIT_COLUMN_NAMES
            ignored = [column.name for column in self._unused_columns if column.normalized_name in ambiguous_names]
            self.warnings += format_warning("Columns ignored, as their values are not train, val or test", ignored)
            return [None] * len(self.line_numbers)
        self._unused_columns = [column for column in self._unused_columns if column not in columns]
        if not override and columns[0].normalized_name not in label_columns.SPLIT_COLUMN_NAMES:
            self.warnings.append(escape_control_chars(f"The splits are read from the column {columns[0].name!r}"))
        if flag_columns:
            self._require_boolean_cells(columns)
            return [_resolve_row_split(flag_columns, row) for row in range(len(self.line_numbers))]
        split_by_cell = {cell: extract_split_name(cell)[0] for cell in set(columns[0].cells)}
        for row, cell in enumerate(columns[0].cells):
            if not split_by_cell[cell] and cell not in NA_VALUES:
                raise self._make_row_error(row, f"the split is {cell!r}; expected train, val, test or an empty cell.")
        return [split_by_cell[cell] for cell in columns[0].cells]

    def parse_label_column(self, column: CsvColumn) -> list[str | None]:
        """Return the NFC-normalized label of each row. Raise if a cell lists several labels."""
        values = set(column.cells)
        multilabel_values = _find_multilabel_values(values - NA_VALUES)
        for row, cell in enumerate(column.cells):
            if cell in multilabel_values:
                hint = f"{_SINGLE_LABEL_HINT} If it is one name, join its words with a hyphen."
                raise self._make_row_error(row, f"{cell!r} is several labels. {hint}")
        self.warnings += format_warning("Values treated as missing labels", sorted(values & NA_VALUES - {""}))
        return [None if cell in NA_VALUES else unicodedata.normalize("NFC", cell) for cell in column.cells]

    def parse_one_hot_labels(self) -> list[str | None]:
        """Return the label of each row, which is the name of the boolean column that is true in it."""
        excluded_names = (*label_columns.IMAGE_COLUMN_NAMES, "unnamed:0")  # pandas names an index column "Unnamed: 0".
        candidates = [column for column in self._unused_columns if column.normalized_name not in excluded_names]
        class_columns = list(filter(label_columns.is_boolean_column, candidates))
        rows = range(len(self.line_numbers))
        names_by_row = [[column.name for column in class_columns if parse_boolean(column.cells[row])] for row in rows]
        # If another column could be the label, the boolean columns must have exactly one true value in every row.
        is_ambiguous = len(class_columns) < len(candidates) and set(map(len, names_by_row)) != {1}
        if len(class_columns) < 2 or is_ambiguous:
            raise self.make_missing_column_error("label", "--label-column")
        self._require_boolean_cells(class_columns)
        self.warnings += format_warning("Columns used as classes", [column.name for column in class_columns])
        labels: list[str | None] = []
        for row, names in enumerate(names_by_row):
            if len(names) > 1:
                raise self._make_row_error(row, f"it has several labels ({', '.join(names)}). {_SINGLE_LABEL_HINT}")
            has_label = names and names[0].lower() not in ("unlabeled", "unlabelled")
            labels.append(unicodedata.normalize("NFC", names[0]) if has_label else None)
        return labels

    def _require_boolean_cells(self, columns: list[CsvColumn]) -> None:
        for column in columns:
            for row, cell in enumerate(column.cells):
                if parse_boolean(cell) is None and cell not in NA_VALUES:
                    raise self._make_row_error(row, f"{column.name!r} is {cell!r}; expected 1 or 0.")


def _read_labels_table(path: Path, options: LabelOptions) -> CsvTable:
    """Read from the first line that names an image and a label column, else one of them, else any two columns."""

    def count_recognized_columns(cells: list[str]) -> int:
        image_index = label_columns.find_column_index(cells, options.image_column, label_columns.IMAGE_COLUMN_NAMES)
        label_index = label_columns.find_column_index(cells, options.label_column, label_columns.LABEL_COLUMN_NAMES)
        return (image_index is not None) + (label_index is not None)

    for is_header in (
        lambda cells: count_recognized_columns(cells) == 2,
        lambda cells: count_recognized_columns(cells) and sum(map(bool, cells)) > 1,
        lambda cells: sum(map(bool, cells)) > 1,
    ):
        if (table := read_csv_table(path, "--labels", is_header)).rows:
            return table
    raise VwldaError(f"{escape_control_chars(path)} has no header with image and label columns. Add one: image,label")


def _resolve_row_split(flag_columns: dict[str, CsvColumn], row: int) -> str | None:
    """Return the first flagged split. An empty cell counts as false, and any other missing value as unknown."""
    if all(column.cells[row] in NA_VALUES - {""} for column in flag_columns.values()):
        return None
    default_split = "test" if "train" in flag_columns else "train"
    return next((split for split, column in flag_columns.items() if parse_boolean(column.cells[row])), default_split)


def _find_multilabel_values(labels: set[str]) -> set[str]:
    """Return the values that list several classes.

    `desert,sea` and `['desert', 'sea']` always do. `Paris, France` does only if one item is itself a label, or if all
    items occur in other labels. `sea lion` does only if both words are labels and, among 10 or more labels, another
    value is composed in the same way.
    """
    items_by_label = {label: re.split(r"\s*[,;|]\s*", label) for label in labels}
    item_counts = Counter(item for items in items_by_label.values() for item in set(items))
    delimited = set()
    for label, items in items_by_label.items():
        has_list_syntax = re.search(r"\D[,;|]\S|[;|]\S|^[\[{(]", label)
        has_shared_items = not labels.isdisjoint(items) or all(item_counts[item] > 1 for item in items)
        if len(items) > 1 and (has_list_syntax or has_shared_items):
            delimited.add(label)
    space_separated = {label for label in labels if " " in label and labels.issuperset(label.split())}
    return delimited | space_separated if len(space_separated) > 1 or len(labels) < 10 else delimited
