"""CSV files of results keep users' text as text."""

import csv
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simcse_st.storage.csv_output import CsvOutput


def write_and_read_cells(path, values):
    CsvOutput(path, []).write_rows(["value"], [{"value": value} for value in values])
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row["value"] for row in csv.DictReader(file)]


def test_write_rows_escapes_formulas_but_not_numbers(tmp_path):
    expected_cells = {"=1+1": "'=1+1", "\t@A1": "'\t@A1", "a;-A1": "a;'-A1", "-5": "-5", "a=b": "a=b", "退款": "退款"}
    expected_cells |= {None: "", -0.25: "-0.2500"}
    assert write_and_read_cells(tmp_path / "out.csv", expected_cells) == list(expected_cells.values())


@pytest.fixture(scope="module")
def output_path(tmp_path_factory):
    return tmp_path_factory.mktemp("csv") / "out.csv"


@given(st.lists(st.text('=+-@;,"\t\r\n é', min_size=1), max_size=20))
def test_write_rows_only_inserts_apostrophes_and_leaves_no_formula(output_path, texts):
    cells = write_and_read_cells(output_path, texts)
    assert [cell.replace("'", "") for cell in cells] == texts
    assert not any(re.match(r"\s*[-=+@]", part) for cell in cells for part in cell.split(";"))
