"""Writers of the per-image result tables, such as predictions and part proportions, as CSV or Parquet."""

import csv
import json
import re
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from vwlda.core.batch import ImageTable
from vwlda.core.parallel import split_range
from vwlda.io.formats.file_types import PARQUET_MAGIC
from vwlda.io.formats.header import HEADER_KEY, create_header, wrap_read_errors
from vwlda.io.formats.outputs import write_atomically

TableColumns = dict[str, np.ndarray]

_CSV_BATCH_SIZE = 1024  # Rows that are formatted at a time.
_SPREADSHEET_FORMULA_PATTERN = re.compile(r"\s*[=@]|[\t\r]|\s*[-+](?!\d+(\.\d+)?$)")


def escape_csv_cell(text: str | None) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text and _SPREADSHEET_FORMULA_PATTERN.match(text) else text or ""


def get_leading_columns(image_table: ImageTable) -> TableColumns:
    return {"image": image_table.ids, "split": image_table.splits, "label": image_table.labels}


def write_columns(path: Path, file_type: str, columns: TableColumns) -> None:
    """Write text, boolean or numeric `columns` atomically, as Parquet if `path` ends in .parquet and otherwise as CSV.

    In CSV, None, NaN and masked values become empty cells.
    """
    with write_atomically(path, file_type) as temp_path:
        if path.suffix.lower() == ".parquet":
            _write_parquet(temp_path, file_type, columns)
        else:
            write_csv(temp_path, columns)


def _write_parquet(path: Path, file_type: str, columns: TableColumns) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    arrays = [pa.array(column, pa.string() if _is_text_column(column) else None) for column in columns.values()]
    table = pa.table(arrays, list(columns), metadata={HEADER_KEY: json.dumps(create_header(file_type))})
    with path.open("wb") as file:
        pq.write_table(table, file)


def write_csv(path: Path, columns: TableColumns) -> None:
    """Write `columns` directly to `path`, with 8 significant digits for floats."""
    strings = chain(columns, *filter(_is_text_column, columns.values()))
    # Excel needs a byte order mark to decode UTF-8, but other programs mishandle it, so ASCII files omit it.
    encoding = "ascii" if all(map(str.isascii, filter(None, strings))) else "utf-8-sig"
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_csv_cell, columns))
        for block in split_range(len(next(iter(columns.values()))), _CSV_BATCH_SIZE):
            writer.writerows(zip(*(_format_csv_cells(column[block]) for column in columns.values()), strict=True))


def _is_text_column(column: np.ndarray) -> bool:
    return column.dtype.kind in "OU"


def _format_csv_cells(column: np.ndarray) -> list[str]:
    if _is_text_column(column):
        return list(map(escape_csv_cell, column))
    if column.dtype.kind == "f":
        values = np.ma.filled(column, np.nan).tolist()
        return ("%.8g," * len(values) % tuple(values)).replace("nan", "").split(",")[:-1]  # One call formats all cells.
    return [str(value).lower() if value is not None else "" for value in column.tolist()]


def summarize_result_table(path: Path) -> dict[str, Any]:
    """Return the row count and column names of a result table, for `vwlda info`."""
    with wrap_read_errors(path, "result table", "Recreate it."), path.open("rb") as file:
        if file.peek(4).startswith(PARQUET_MAGIC):
            import pyarrow.parquet as pq

            footer = pq.read_metadata(file)
            return {"n_images": footer.num_rows, "columns": footer.schema.names}
        rows = csv.reader(line.decode("utf-8-sig") for line in file)
        return {"columns": next(rows), "n_images": sum(1 for _ in rows)}
