"""Reader of the `--names` file, a CSV table that assigns names to parts and objects for maps and reports.

A row has an index (`3`, `part 3` or `object 2`) and a name, in that order unless a header says otherwise. An optional
column `model` identifies the model that the index refers to.
"""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vwlda.io.datasets.text_table import make_line_error, read_csv_table
from vwlda.segmentation.dendrogram import Dendrogram
from vwlda.segmentation.legend import Legend

MAX_LEGEND_NAME_LENGTH = 100  # In characters.
_LEGEND_INDEX_PATTERN = re.compile(r"(?:(part|object)[ _]?|#)?([0-9]{1,9})", re.IGNORECASE)
_INDEX_COLUMN_NAMES = ("part", "object", "number", "no", "no.", "nr", "num", "id", "item", "index", "idx", "topic")
_NAMES_FORMAT_HINT = "Write lines such as 3,sky for part 3 and object 2,sea for object 2."


class NameRow(NamedTuple):
    """One data row. It has not been checked against a model."""

    line_number: int
    level: str  # "part" or "object".
    label_index: int
    name: str  # May be empty.
    model_tag: str | None


def format_model_tag(model_family_id: str, level: str, n_objects: int) -> str:
    """Return the value of the column `model`. An object index is only valid for one cut, so it includes `n_objects`."""
    return f"{model_family_id}-{n_objects}" if level == "object" else model_family_id


def read_legend(path: Path | None, dendrogram: Dendrogram, model_family_id: str) -> Legend:
    """Return the legend of `dendrogram` with the names in `path`, or without names if `path` is None."""
    if path is None:
        return Legend.from_dendrogram(dendrogram)
    return build_legend(path, read_name_rows(path), dendrogram, model_family_id)


def build_legend(path: Path, rows: list[NameRow], dendrogram: Dendrogram, model_family_id: str) -> Legend:
    """Return the legend of `dendrogram` with the `rows` of `path`. Raise VwldaError if a row is for another model."""
    counts = {"part": len(dendrogram.part_to_object), "object": dendrogram.n_objects}
    names: dict[str, dict[int, str]] = {level: {} for level in counts}
    for line_number, level, index, name, model_tag in rows:
        make_error = partial(make_line_error, path, line_number)
        if model_tag and model_tag != format_model_tag(model_family_id, level, dendrogram.n_objects):
            raise make_error(_format_model_mismatch(model_tag, model_family_id))
        if index >= counts[level]:
            raise make_error(f"{level} {index} is named, but {level}s run from 0 to {counts[level] - 1}. Correct it.")
        if name:
            names[level][index] = name
    return Legend.from_dendrogram(dendrogram, names)


def read_name_rows(path: Path) -> list[NameRow]:
    """Return the data rows of `path`. Raise VwldaError if one is malformed or repeats an index."""
    preamble_lines, delimiter, rows = read_csv_table(path, "--names", _is_table_start)
    _validate_preamble(path, preamble_lines, is_table_empty=not rows)
    has_header = rows and not _LEGEND_INDEX_PATTERN.fullmatch(rows[0][1][0])
    header = [cell.lower() for cell in rows.pop(0)[1]] if has_header else []
    index_column, name_column = _find_columns(header, rows[0][1]) if header and rows else (0, 1)
    default_level = "object" if header[index_column:][:1] == ["object"] else "part"
    is_name_last = len(header) <= 2 and index_column == 0
    name_rows: dict[tuple[str, int], NameRow] = {}
    for line_number, cells in rows:
        make_error = partial(make_line_error, path, line_number)
        if not is_name_last and any(cells[len(header) :]):
            raise make_error(f"it has more cells than the header. Put a name with a {delimiter!r} in quotes.")
        cells += [""] * (len(header) - len(cells))
        if not (match := _LEGEND_INDEX_PATTERN.fullmatch(index_cell := cells[index_column])):
            raise make_error(f"{index_cell[:MAX_LEGEND_NAME_LENGTH]!r} is not a part's number. {_NAMES_FORMAT_HINT}")
        level, index = (match[1] or default_level).lower(), int(match[2])
        if (level, index) in name_rows:
            raise make_error(f"{level} {index} is named twice. Remove one of the rows.")
        name = " ".join((_join_name_cells(cells[1:], delimiter) if is_name_last else cells[name_column]).split())
        if len(name) > MAX_LEGEND_NAME_LENGTH:
            raise make_error(f"the name has over {MAX_LEGEND_NAME_LENGTH} characters. Shorten it.")
        model_tag = dict(zip(header, cells, strict=False)).get("model")
        name_rows[level, index] = NameRow(line_number, level, index, name, model_tag)
    return list(name_rows.values())


def _is_table_start(cells: list[str]) -> bool:
    """Return whether `cells` are a header or a data row."""
    is_header = len(cells) > 1 and any(cell.lower() in ("name", *_INDEX_COLUMN_NAMES) for cell in cells)
    return is_header or bool(_LEGEND_INDEX_PATTERN.fullmatch(cells[0]))


def _find_columns(header: list[str], first_row: list[str]) -> tuple[int, int]:
    """Return the positions of the index column and the name column. A known heading has priority over position."""
    columns = [column for column, heading in enumerate(header) if heading not in ("name", "model")]
    numeric_columns = {column for column, cell in enumerate(first_row) if _LEGEND_INDEX_PATTERN.fullmatch(cell)}
    columns.sort(key=lambda column: (column not in numeric_columns, header[column] not in _INDEX_COLUMN_NAMES))
    index_column, *other_columns = columns or [0]
    return index_column, header.index("name") if "name" in header else min(other_columns, default=1)


def _validate_preamble(path: Path, preamble_lines: list[str], is_table_empty: bool) -> None:
    """Raise if a line above the table resembles a malformed row rather than a title, or if no table follows."""
    titles = [(line_number, line.strip()) for line_number, line in enumerate(preamble_lines, 1) if line.strip()]
    for line_number, title in titles:
        if re.match(r'\W*((part|object)[ _]?)?[0-9]|.*[,;\t|] *"?[0-9]+"?$', title, re.IGNORECASE):
            message = f"{title[:MAX_LEGEND_NAME_LENGTH]!r} is not a part's number and then a name."
            raise make_line_error(path, line_number, f"{message} {_NAMES_FORMAT_HINT}")
    if is_table_empty and titles:
        raise make_line_error(path, titles[-1][0], f"no line so far begins with a number. {_NAMES_FORMAT_HINT}")


def _format_model_mismatch(model_tag: str, model_family_id: str) -> str:
    tagged_id, _, n_objects = model_tag.partition("-")
    if tagged_id == model_family_id:
        return f"this name is for a cut into {n_objects} objects. Give --objects {n_objects}, or rename the objects."
    return (
        f"this name is for another model ({tagged_id[:MAX_LEGEND_NAME_LENGTH]}, not {model_family_id}), whose indices "
        "do not correspond. Fit with --like that model, or write new names."
    )


def _join_name_cells(cells: list[str], delimiter: str) -> str:
    """Restore a name that contains an unquoted `delimiter`. A space follows it, unless it separates thousands."""
    name = f"{delimiter} ".join(filter(None, cells))
    return re.sub(r"(?<=[0-9]), (?=[0-9]{3}\b)", ",", name)
