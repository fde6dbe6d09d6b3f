"""--where returns the expected rows or raises an error, for each notation of numbers, dates, booleans and lists."""

import csv
import operator
import random
import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from simcse_st import SimCSEError, index
from simcse_st.retrieval.filters import FilterCondition, MetadataColumn

CASE_FILE_PATH = Path(__file__).parents[1] / "fixtures/cases" / "where.csv"
COMPARATORS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, "!=": operator.ne, ">": operator.gt}


def select_rows(condition_text, cells):
    condition = FilterCondition.from_string(condition_text)
    return np.flatnonzero(MetadataColumn(condition.column, cells).match_rows(condition)).tolist()


@pytest.fixture(scope="module")
def case_index(encoder_paths, tmp_path_factory):
    with CASE_FILE_PATH.open() as file:
        kept_columns = next(csv.reader(file))[2:]
    return index(encoder_paths["bert"], CASE_FILE_PATH, tmp_path_factory.mktemp("where"), keep=kept_columns)


@pytest.mark.parametrize(
    ("condition", "expected_ids"),
    [
        ("Version=1.10", "b"),
        ("Version=1.1", "a"),
        ("Version>1.9", "b"),
        ("Version!=1.10", "ac"),
        ("Menge>1000", "ac"),
        ("Menge=12000", "c"),
        ("Menge<=1.250", "ab"),
        ("Amount>1000", "ac"),
        ("Amount=1250", "a"),
        ("Zoned=2024-06-01", "ab"),
        ("Zoned<2024-06-01", "c"),
        ("Zoned<2024-06-01T00:00Z", "a"),
        ("ExcelPM>=2024-06-01", "ab"),
        ("ExcelPM>2024-06-15T14:00", "a"),
        ("ExcelPM=6/15/2024", "a"),
        ("ExcelPM>12:00", "a"),
        ("Short>=2024-06-01", "ab"),
        ("Jira>=2024-06-01", "ab"),
        ("Jira=2024-06-15 14:05", "b"),
        ("MayFirst>=2024-06-01", "bc"),
        ("Iso=2024-06", "ab"),
    ],
)
def test_search_where_returns_expected_ids(case_index, condition, expected_ids):
    hits = case_index.search("card", mode="keywords", where=condition)
    assert "".join(sorted(hit["id"] for hit in hits)) == expected_ids


@pytest.mark.parametrize(
    ("condition", "cells", "expected_rows"),
    [
        ("x>=1.10.0", ["1.9.5", "1.10.0", "1.10.0-beta.1", "v2.0", ""], [1, 3]),
        ("x>1.2.24", ["1.2.3", "1.10.1"], [1]),
        ("Fix Version/s>1.9", ["1.12", "1.8"], [0]),
        ("appVersion=2.10", ["2.1"], []),
        ("conversion>0.3", ["0.25", "0.5"], [1]),
        ("Release price>1.3", ["1.25", "1.5"], [1]),
        ("x=1.5", ["1.50", "2.00"], [0]),
        ('x="1.10"', ["1.1", "1.10"], [1]),
        ("x>1", ["2", "1,5", "0,5"], [0, 1]),
        ("x>1.5", ["1,25", "2,5"], [1]),
        ("x=1,5", ["1.5", "15"], [0]),
        ("x>1000", ["1.250,50 €", "999,99 €"], [0]),
        ("x=1250", ["$1,250.00", "$1.25"], [0]),
        ("x>99999", ["1,00,000", "99,999.5"], [0, 1]),
        ("x>1000", ["1\u202f250", "1'250", "250"], [0, 1]),
        ("x>1", ["0.500", "1.250"], [1]),
        ("x>2.000", ["1.125", "2.375"], [1]),
        ("x<0", ["−5", "5"], [0]),
        ("x=7", ["7", "A7", "7b"], [0]),
        ("x>2000", ["1999", "2024"], [1]),
        ("x=2024", ["2024-06-01", "2023-06-01"], [0]),
        ("x>2023", ["01.06.2024", "31.12.2023"], [0]),
        ("x>=01.06.2024", ["02.05.2024", "01.07.2024"], [1]),
        ("Release>01.06.2024", ["02.05.2024", "01.07.2024"], [1]),
        ("x>v15.6.24", ["1.7.24", "20.5.24"], [1]),
        ("x>2024-06-15", ["1.7.24", "20.5.24"], [0]),
        ("x<2000-01-01", ["12/31/65", "1/15/05"], [0]),
        ("x=2024-06-01", ["Sat, 01 Jun 2024 23:00:00 -0700", "June 1st, 2024 at 2:05 p.m.", "2 Sept 2024"], [0, 1]),
        ("x<2024-06-01T01:00", ["6/1/2024 12:30 AM", "6/1/2024 12:30 PM", "6/13/2024"], [0]),
        ("x=2024-06-01T10:00Z", ["2024-06-01T12:00+02:00", "2024-06-01 10:00", "2024-06-01T10:00+02:00"], [0, 1]),
        ("x>2020-01-01", ["99/06/01", "24/06/15"], [1]),
        ("x>=2024-01-01", ["03/04/2024", "05/06/2023"], [0]),
        ("x=10-11-12", ["10-11-12", "99-99-99"], [0]),
        ("x=14:05", ["2:05 PM", "2:05 AM"], [0]),
        ("open=true", ["true", "True", "TRUE", "false", ""], [0, 1, 2]),
        ("open=False", ["true", "false", "unknown"], [1]),
        ("open=true", ["1", "0"], [0]),
        ("open!=yes", ["True", "False"], [1]),
        ("x=1", ["1", "2", "yes"], [0]),
        ("tags=billing", ['["billing", "refund"]', "['billing']", '["billing issue"]', "[]", "billing"], [0, 1, 4]),
        ("tags!=billing", ['["billing", "refund"]', '["refund"]', "[]"], [1, 2]),
        ("tags=", ['["a"]', "[]", ""], [1, 2]),
        ("tags=Größe", ['["Gr\\u00f6\\u00dfe"]', '["a"]'], [0]),
        ("tags=a", ['["a, b"]', '["a"]'], [1]),
        ("x>5", ["[1, 9]", "[2, 3]"], [0]),
        ("x=[urgent]", ["[urgent]", "urgent"], [0]),
        ("tags=refund", ["billing, refund", "refund;card lost", "refunds"], [0, 1]),
        ('city="Paris"', ["Paris", "Paris, Texas"], [0]),
        ("x=Hello", ["Hello", "Hello, my card has not come"], [0]),
        ("x=café", ["cafe\u0301 ", "cafe"], [0]),
    ],
)
def test_match_rows_returns_expected_rows(condition, cells, expected_rows):
    assert select_rows(condition, cells) == expected_rows


@pytest.mark.parametrize(
    ("condition", "cells", "message"),
    [
        ("x>1", ["1.5", "2,5"], "which is not a number"),
        ("x>1", ["$5", "€5"], "cannot be compared"),
        ("x>1.2.3", ["1.5", "2"], "the value is not a number"),
        ("x>2024-06-10", ["24/06/01", "24/06/15"], "DMY, MDY or YMD"),
        ("x>03/04/2024", ["2024-03-20"], "the date format is ambiguous"),
        ("x=2024-06-01", ["2024-06-01 12:00 PST", "2024-06-02"], "which is not a date"),
        ("x>2024-13-45", ["2024-06-01"], "a range needs"),
        ("x>15.6.24", ["1.7.24", "20.5.24"], "date or version"),
        ("x>12:00", ["2024-06-01"], "which is not a time"),
    ],
)
def test_match_rows_rejects_unparsable_values(condition, cells, message):
    with pytest.raises(SimCSEError, match=message):
        select_rows(condition, cells)


@pytest.mark.parametrize(
    ("condition", "cells", "expected_results"),
    [
        ("x>1000", ["1.125", "980"], [[], [0]]),
        ("x>1000", ["1,250", "12,000"], [[0, 1], []]),
        ("x>1.000", ["5", "5000"], [[0, 1], [1]]),
        ("x=1.10", ["1.1", "1.10", "1.9"], [[0, 1], [1]]),
        ("x>1.9", ["1.10", "1.9"], [[], [0]]),
        ("x=open", ["Open", "Closed"], [[0]]),
    ],
)
def test_match_rows_suggests_unambiguous_conditions(condition, cells, expected_results):
    with pytest.raises(SimCSEError) as error:
        select_rows(condition, cells)
    suggestions = re.findall(r"'(x[^']+)'", str(error.value).partition(": write ")[2])
    assert [select_rows(suggestion, cells) for suggestion in suggestions] == expected_results


@pytest.mark.parametrize(
    "date_format",
    ["%m/%d/%y", "%d/%m/%Y %H:%M", "%d.%m.%y", "%d/%b/%y %I:%M %p", "%B %d, %Y", "%Y/%m/%d", "%c", "%FT%T-11:00"],
)
def test_match_rows_agrees_with_formatted_dates(date_format):
    rng = random.Random(0)
    timestamps = [datetime(2023, 1, 1) + timedelta(minutes=rng.randrange(10**6)) for _ in range(60)]
    cells = [timestamp.strftime(date_format) for timestamp in timestamps]
    for operator_symbol, comparator in COMPARATORS.items():
        bound = rng.choice(timestamps).date()
        expected_rows = [row for row, timestamp in enumerate(timestamps) if comparator(timestamp.date(), bound)]
        assert select_rows(f"x{operator_symbol}{bound}", cells) == expected_rows


@pytest.mark.parametrize("separators", [",.", ".,", " ,", "'."])
@pytest.mark.parametrize("decimal_count", [0, 1, 2, 3])
def test_match_rows_returns_correct_rows_or_raises_for_formatted_numbers(separators, decimal_count):
    rng = random.Random(0)
    unambiguous_count = 0
    for _ in range(20):
        numbers = [round(10 ** rng.uniform(0, 7), decimal_count) for _ in range(4)]
        cells = [f"{number:,.{decimal_count}f}".translate(str.maketrans(",.", separators)) for number in numbers]
        bound = int(rng.choice(numbers))
        operator_symbol = rng.choice(list(COMPARATORS))
        try:
            rows = select_rows(f"x{operator_symbol}{bound}", cells)
        except SimCSEError:
            continue
        assert rows == [row for row, number in enumerate(numbers) if COMPARATORS[operator_symbol](number, bound)]
        unambiguous_count += 1
    assert unambiguous_count >= 10
