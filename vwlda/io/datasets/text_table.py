"""Lenient CSV reader for labels files and names files. It detects the encoding, the delimiter and title lines."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from vwlda.core.messages import escape_control_chars
from vwlda.errors import VwldaError

_CSV_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 100
# Exports and pasting leave these around cells, where they would make identical-looking names differ.
_INVISIBLE_CHARS = " \0\u200b\ufeff"


class CsvTable(NamedTuple):
    """The lines above a table, its delimiter, and the line number and stripped cells of each non-empty row."""

    preamble_lines: list[str]
    delimiter: str
    rows: list[tuple[int, list[str]]]


def make_line_error(path: Path, line_number: int, message: str) -> VwldaError:
    return VwldaError(escape_control_chars(f"{path}, line {line_number}: {message}"))


def read_csv_table(path: Path, flag: str, is_first_row: Callable[[list[str]], object]) -> CsvTable:
    """Read the table that starts at the first line whose cells satisfy `is_first_row` under any delimiter.

    The table has no rows if no such line is near the start. `flag` is the option that named `path`, for messages.
    """
    try:
        data = path.read_bytes()
        lines = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).readlines()
    except OSError as error:
        raise VwldaError(f"Cannot read {escape_control_chars(path)}: {error.strerror}. Check {flag}.") from error
    except UnicodeDecodeError as error:
        raise VwldaError(f'{escape_control_chars(path)} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    # Lines are parsed separately, so that an unbalanced quote in a title cannot extend into the table.
    for index, line in enumerate(lines[:_MAX_PREAMBLE_LINES]):
        candidates = [(delimiter, _parse_line(line, delimiter)) for delimiter in _CSV_DELIMITERS]
        # Delimiters that split the line have priority.
        for delimiter, cells in sorted(candidates, key=lambda candidate: len(candidate[1]) < 2):
            if any(cells) and is_first_row(cells):
                return CsvTable(lines[:index], delimiter, list(_iter_rows(path, lines[index:], index + 1, delimiter)))
    return CsvTable(lines[:_MAX_PREAMBLE_LINES], ",", [])


def _parse_line(line: str, delimiter: str) -> list[str]:
    return _strip_cells(next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)))


def _strip_cells(cells: list[str]) -> list[str]:
    return [cell.strip().strip(_INVISIBLE_CHARS) for cell in cells]


def _iter_rows(path: Path, lines: list[str], first_line_number: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # The appended empty line is a sentinel: it parses as an empty record unless a quote is still open.
    reader = csv.reader([*lines, "\n"], delimiter=delimiter, skipinitialspace=True)
    line_number = first_line_number
    try:
        for cells in map(_strip_cells, reader):
            if cells and reader.line_num > len(lines):
                raise make_line_error(path, line_number, "a quote is never closed. Close or remove it.")
            if any(cells):
                yield line_number, cells
            line_number = first_line_number + reader.line_num
    except csv.Error as error:
        raise make_line_error(path, line_number, f"{error}. Check for a quote that is not closed.") from error
