"""The CSV and Parquet writers of result tables."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from vwlda.io.formats.file_types import detect_file_type
from vwlda.io.formats.result_tables import escape_csv_cell, write_columns

COLUMNS = {
    "image": np.array(["=a.jpg", "b, c.jpg"], object),
    "rank": np.ma.masked_equal([1, -1], -1),
    "match": np.array([None, None]),
    "score": np.array([0.25, np.nan], np.float32),
    "odd": np.array([True, False]),
}


def test_every_column_type_is_written_in_both_formats(tmp_path):
    for name in ("t.csv", "t.parquet"):
        write_columns(tmp_path / name, "neighbours", COLUMNS)
        assert detect_file_type(tmp_path / name) == "neighbours"
    expected_csv = b'image,rank,match,score,odd\r\n\'=a.jpg,1,,0.25,true\r\n"b, c.jpg",,,,false\r\n'
    assert (tmp_path / "t.csv").read_bytes() == expected_csv
    columns = pq.read_table(tmp_path / "t.parquet").drop_columns("score").to_pydict()
    assert columns == {"image": ["=a.jpg", "b, c.jpg"], "rank": [1, None], "match": [None, None], "odd": [True, False]}


@pytest.mark.parametrize("extra_column", [{"p_été": np.zeros(2)}, {"label": np.array([None, "été"])}])
def test_non_ascii_csv_has_a_byte_order_mark(extra_column, tmp_path):
    write_columns(tmp_path / "t.csv", "neighbours", COLUMNS | extra_column)
    text = (tmp_path / "t.csv").read_text("utf-8")
    assert text.startswith("\ufeffimage,") and "été" in text
    assert detect_file_type(tmp_path / "t.csv") == "neighbours"


@pytest.mark.parametrize("formula", ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\tx", " =1"])
def test_spreadsheet_formula_is_escaped(formula):
    assert escape_csv_cell(formula) == f"'{formula}"


def test_numbers_and_plain_text_are_not_escaped():
    assert [escape_csv_cell(text) for text in ("-1", "+2.5", "a=b", None)] == ["-1", "+2.5", "a=b", ""]
