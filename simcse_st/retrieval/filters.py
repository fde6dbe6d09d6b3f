"""Metadata filters: --where conditions on the columns that --keep stores, such as status=open or priority>=3.

Cells are stored as text. A condition is evaluated under each number or date notation that fits its column, and raises
an error if the results differ.
"""

import ast
import json
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from simcse_st.errors import SimCSEError
from simcse_st.retrieval.date_parsing import (
    DAY_FIRST,
    MONTH_FIRST,
    has_time_of_day,
    infer_field_orders,
    parse_datetime,
    parse_time,
)
from simcse_st.retrieval.number_parsing import (
    NUMBER_NOTATIONS,
    VERSION,
    ValueFormat,
    find_unit_symbols,
    infer_number_notations,
    is_version_column_name,
)

_CONDITION_PATTERN = re.compile(r"\s*([^<>=]+?)\s*(==|!=|<=|>=|=|<|>)\s*(.*?)\s*", re.DOTALL)
_RANGE_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_IDENTIFIER_PATTERN = re.compile(r"0\d+|\+?\d{16,}")  # 007 and a number of 20 digits equal only themselves
_YEAR_OR_MONTH_PATTERN = re.compile(r"(\d{4})(?:-(0[1-9]|1[0-2]))?")
_DIGIT_PATTERN = re.compile(r"\d")
_QUOTED_PATTERN = re.compile(r'"(.*)"', re.DOTALL)
_TAG_SEPARATOR_PATTERN = re.compile(r"[;|]|(?<!\d),|,(?!\d)")
_MAX_TAG_WORD_COUNT = 3  # a column with a longer segment holds prose, whose commas do not separate tags
_MAX_CACHED_CONDITION_COUNT = 32
_INVALID_BOUND_MESSAGE = "a range needs a number, a version, or a date such as 2024-06-30"
_BOOLEAN_LITERALS = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)


@dataclass(frozen=True)
class FilterCondition:
    """A comparison of a column with a value.

    Attributes:
        column: The column's name.
        operator_symbol: One of =, ==, !=, <, <=, > and >=.
        value: The right operand, as text.
    """

    column: str
    operator_symbol: str
    value: str

    @classmethod
    def from_string(cls, text: str) -> "FilterCondition":
        """Parse the value of --where, such as created<2024-06-01.

        Raises:
            SimCSEError: If `text` has no column or operator, or is a range whose bound has no digit.
        """
        match = _CONDITION_PATTERN.fullmatch(text)
        if match is None:
            raise SimCSEError(f"--where {text!r}: expected a column, an operator (= != < <= > >=) and a value")
        condition = cls(*match.groups())
        if condition.is_range and not _DIGIT_PATTERN.search(condition.value):
            raise condition.build_error(_INVALID_BOUND_MESSAGE)
        return condition

    @property
    def is_range(self) -> bool:
        """Whether the operator is one of <, <=, > and >=."""
        return self.operator_symbol in _RANGE_OPERATORS

    @property
    def comparator(self) -> Callable[[Any, Any], bool]:
        """The function that compares an item with the value. For != it is equality, which is negated per cell."""
        return _RANGE_OPERATORS.get(self.operator_symbol, operator.eq)

    def format_with_value(self, value: str) -> str:
        """Return this condition's text with `value` as its value, quoted for a message."""
        return repr(f"{self.column}{self.operator_symbol}{value}")

    def build_error(self, reason: str) -> SimCSEError:
        """Return an error that names this condition and `reason`."""
        return SimCSEError(f"--where {self.format_with_value(self.value)}: {reason}")


class PathColumn:
    """Matches documents' ids, which are the paths of a directory's files, with a pattern such as guides/*.md.

    Args:
        ids: The id in each row.
    """

    def __init__(self, ids: Sequence[str]) -> None:
        self._paths = [unicodedata.normalize("NFC", document_id) for document_id in ids]

    def match_rows(self, condition: FilterCondition) -> np.ndarray:
        """Return a boolean mask [row_count] of the paths that equal the value, match it, or are in that directory."""
        if condition.is_range:
            raise condition.build_error("a path takes only = and !=")
        pattern = unicodedata.normalize("NFC", condition.value).removeprefix("./").rstrip("/")
        matches = [
            f"{path}/".startswith(f"{pattern}/") or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")
            for path in self._paths
        ]
        return np.array(matches, bool) ^ (condition.operator_symbol == "!=")


class MetadataColumn:
    """Evaluates conditions on one metadata column. A cell has one item, or one for each element if it is a list.

    Args:
        name: The column's name, which error messages quote and which may mark the values as versions.
        cells: The column's text in each row.
    """

    def __init__(self, name: str, cells: Sequence[str]) -> None:
        self._name = name
        self._cell_codes, distinct_cells = pd.factorize(np.array(cells, object))
        self._cells = [_normalize_text(cell) for cell in distinct_cells]
        item_lists = [_parse_list_cell(cell) for cell in self._cells]
        self._items = list(chain.from_iterable(item_lists))
        self._item_cell_indices = np.repeat(np.arange(len(item_lists)), [len(items) for items in item_lists])
        self._cached_matches: dict[FilterCondition, np.ndarray] = {}
        self._has_list_cells = any(items != [cell] for cell, items in zip(self._cells, item_lists, strict=True))

    def match_rows(self, condition: FilterCondition) -> np.ndarray:
        """Return a boolean mask, of shape [row_count], of the rows that satisfy `condition`.

        Raises:
            SimCSEError: If the value or the cells cannot be parsed for the comparison, or if the result is ambiguous.
        """
        matches = self._cached_matches.get(condition)
        if matches is None:
            matches = self._match_range(condition) if condition.is_range else self._match_equality(condition)
            if len(self._cached_matches) == _MAX_CACHED_CONDITION_COUNT:
                self._cached_matches.clear()
            self._cached_matches[condition] = matches
        if condition.operator_symbol == "!=":
            matches = ~matches
        return matches[self._cell_codes]

    def _match_range(self, condition: FilterCondition) -> np.ndarray:
        matches = self._match_typed_value(condition)
        if matches is None:
            raise condition.build_error(_INVALID_BOUND_MESSAGE)
        return matches

    def _match_equality(self, condition: FilterCondition) -> np.ndarray:
        value = _normalize_text(condition.value)
        matches = np.array([cell == value for cell in self._cells], bool)
        if quoted_match := _QUOTED_PATTERN.fullmatch(value):
            literal = quoted_match[1]
            matches |= np.array([cell == literal for cell in self._cells], bool)
            return matches | self._reduce_to_cells(item == literal for item in self._items)
        matches |= self._reduce_to_cells(value in tags for tags in self._item_tags)
        if value.casefold() in _BOOLEAN_LITERALS:
            matches |= self._match_booleans(value)
        if not _IDENTIFIER_PATTERN.fullmatch(value):
            typed_matches = self._match_typed_value(condition)
            if typed_matches is not None:
                matches |= typed_matches
        if not matches.any():
            self._reject_case_mismatch(condition, value)
        return matches

    def _match_booleans(self, value: str) -> np.ndarray:
        """Match `true` with `True` in any column, and with `yes` and `1` only if all items are boolean literals."""
        expected = _BOOLEAN_LITERALS[value.casefold()]
        if self._is_boolean_column:
            return self._reduce_to_cells(_BOOLEAN_LITERALS.get(item.casefold()) is expected for item in self._items)
        return self._reduce_to_cells(item.casefold() == value.casefold() for item in self._items)

    def _reject_case_mismatch(self, condition: FilterCondition, value: str) -> None:
        folded_value = value.casefold()
        for tags in self._item_tags:
            for tag in tags:
                if tag.casefold() == folded_value:
                    raise condition.build_error(
                        f"text is compared case-sensitively, and the column has {tag!r}: "
                        f"write {condition.format_with_value(tag)}"
                    )

    def _match_typed_value(self, condition: FilterCondition) -> np.ndarray | None:
        """Compare as times, dates or numbers. Return None if the condition's value is none of these."""
        value = condition.value
        if parse_time(value) is not None:
            return self._match_times(condition)
        is_number = any(notation.parse_text(value) is not None for notation in NUMBER_NOTATIONS)
        is_date = _is_date(value)
        # 1.2.24 is a date or a version, and 2024 a year or a number: the column decides.
        if (is_date or _YEAR_OR_MONTH_PATTERN.fullmatch(value)) and (not is_number or self._is_date_column):
            return self._match_dates(condition)
        if is_date and condition.is_range and self._has_date_like_versions:
            raise condition.build_error(
                f"the column type is ambiguous (date or version): use 2024-06-30 for a date, or v{value} for a version"
            )
        return self._match_numbers(condition) if is_number else None

    def _match_times(self, condition: FilterCondition) -> np.ndarray:
        """Compare the time of day as it is written in each cell."""
        bound = parse_time(condition.value)
        if bound is None or bound.tzinfo:
            raise condition.build_error("a time with a UTC offset requires a date, as in 2024-06-30T12:00+02:00")
        timestamps = next(iter(self._dates_by_field_order.values()))
        times = [
            timestamp.time() if timestamp and has_time_of_day(item) else parse_time(item)
            for item, timestamp in zip(self._items, timestamps, strict=True)
        ]
        self._require_parsed_items(condition, times, "a time such as 14:05")
        return self._reduce_to_cells(
            value is not None and condition.comparator(value.replace(tzinfo=None), bound) for value in times
        )

    def _match_dates(self, condition: FilterCondition) -> np.ndarray:
        comparator = condition.comparator
        results = []
        for field_order, timestamps in self._dates_by_field_order.items():
            self._require_parsed_items(condition, timestamps, "a date such as 2024-06-30")
            if bound_and_key := _parse_date_bound(condition.value, field_order):
                bound, key_fn = bound_and_key
                item_matches = (bool(timestamp and comparator(key_fn(timestamp), bound)) for timestamp in timestamps)
                results.append(self._reduce_to_cells(item_matches))
        if not results:
            raise condition.build_error(
                "the value does not match the column's date format: use ISO 8601, as in 2024-06-30"
            )
        if not _are_masks_equal(results):
            first_timestamps, *other_timestamps = self._dates_by_field_order.values()
            if all(timestamps == first_timestamps for timestamps in other_timestamps):
                raise condition.build_error(
                    "the date format is ambiguous (DD/MM or MM/DD): use ISO 8601, as in 2024-06-30"
                )
            raise condition.build_error(
                f"column {self._name!r} has an ambiguous date format (DMY, MDY or YMD): convert it to ISO 8601, "
                "as in 2024-06-30, and re-index with --update"
            )
        return results[0]

    def _match_numbers(self, condition: FilterCondition) -> np.ndarray:
        units = self._unit_symbols | find_unit_symbols([condition.value])
        if len(units) > 1:
            if not condition.is_range:
                return np.zeros(len(self._cells), bool)
            raise condition.build_error(f"amounts in {' and '.join(sorted(units))} cannot be compared")
        bounds = {notation: notation.parse_text(condition.value) for notation in self._numbers_by_notation}
        if all(bound is None for bound in bounds.values()):
            # The value is in another notation than the column, such as 1.5 for a column that has 2,5.
            swapped_value = _swap_decimal_and_group_separators(condition.value)
            bounds = {notation: notation.parse_text(swapped_value) for notation in self._numbers_by_notation}
        results = {}
        for notation, numbers in self._numbers_by_notation.items():
            if condition.is_range:  # equality also applies to a column of codes, such as 7 and A7
                self._require_parsed_items(condition, numbers, "a number")
            bound = bounds[notation]
            if bound is not None:
                results[notation] = self._compare_numbers(condition, numbers, bound)
        if not results and condition.is_range:
            expected = " or ".join(notation.description for notation in self._numbers_by_notation)
            raise condition.build_error(f"the value is not {expected}, the notation of the column {self._name!r}")
        if not _are_masks_equal(list(results.values())):
            suggestions = []
            for notation in results:
                unambiguous_value = notation.format_value(bounds[notation])
                suggestions.append(f"{condition.format_with_value(unambiguous_value)} for {notation.description}")
            raise condition.build_error(f"the number notation is ambiguous: write {', or '.join(suggestions)}")
        return next(iter(results.values()), np.zeros(len(self._cells), bool))

    def _compare_numbers(self, condition: FilterCondition, numbers: Sequence[Any], bound: Any) -> np.ndarray:
        comparator = condition.comparator
        return self._reduce_to_cells(
            number is not None
            and comparator(number, bound)
            and (condition.is_range or not _IDENTIFIER_PATTERN.fullmatch(item))
            for item, number in zip(self._items, numbers, strict=True)
        )

    def _require_parsed_items(self, condition: FilterCondition, values: Sequence[Any], expected: str) -> None:
        """Raise if an item was not parsed. One with no digit, such as N/A, is allowed if any other item was parsed."""
        if not condition.is_range and condition.value in self._items:
            return  # the value may be a code that only resembles a date, such as 10-11-12
        unparsed_items = [item for item, value in zip(self._items, values, strict=True) if value is None and item]
        if any(value is not None for value in values):
            unparsed_items = [item for item in unparsed_items if _DIGIT_PATTERN.search(item)]
        if unparsed_items:
            raise condition.build_error(
                f"the column {self._name!r} contains {unparsed_items[0]!r}, which is not {expected}"
            )

    def _reduce_to_cells(self, item_matches: Iterable[bool]) -> np.ndarray:
        """Return, for each distinct cell, whether any of its items matches."""
        matches = np.zeros(len(self._cells), bool)
        matches[self._item_cell_indices[np.fromiter(item_matches, bool, len(self._items))]] = True
        return matches

    @cached_property
    def _item_tags(self) -> list[tuple[str, ...]]:
        """The texts that each item equals: itself and, in a column of cells such as `billing, refund`, its tags."""
        segment_lists = [_split_tags(item) for item in self._items]
        word_counts = (len(segment.split()) for segment in chain.from_iterable(segment_lists))
        if self._has_list_cells or any(word_count > _MAX_TAG_WORD_COUNT for word_count in word_counts):
            return [(item,) for item in self._items]
        item_tags: list[tuple[str, ...]] = []
        for item, segments in zip(self._items, segment_lists, strict=True):
            is_single_value = len(segments) == 1 or parse_datetime(item, DAY_FIRST)
            item_tags.append((item,) if is_single_value else (item, *filter(None, segments)))
        return item_tags

    @cached_property
    def _is_boolean_column(self) -> bool:
        return all(item.casefold() in _BOOLEAN_LITERALS for item in self._items if item)

    @cached_property
    def _is_date_column(self) -> bool:
        numbers = next(iter(self._numbers_by_notation.values()))
        non_numbers = [item for item, number in zip(self._items, numbers, strict=True) if number is None]
        return any(map(_is_date, non_numbers))

    @cached_property
    def _has_date_like_versions(self) -> bool:
        """Whether every version in the column is also a date, such as 15.6.24, and the name does not decide."""
        if VERSION not in self._numbers_by_notation or is_version_column_name(self._name):
            return False
        return all(parse_datetime(item, DAY_FIRST) for item in self._items if _DIGIT_PATTERN.search(item))

    @cached_property
    def _unit_symbols(self) -> set[str]:
        return find_unit_symbols(self._items)

    @cached_property
    def _numbers_by_notation(self) -> dict[ValueFormat, list[Any]]:
        return infer_number_notations(self._name, self._items)

    @cached_property
    def _dates_by_field_order(self) -> dict[str, list[datetime | None]]:
        return infer_field_orders(self._items)


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _split_tags(item: str) -> list[str]:
    return [segment.strip() for segment in _TAG_SEPARATOR_PATTERN.split(item)]


def _is_date(text: str) -> bool:
    return any(parse_datetime(text, field_order) for field_order in (DAY_FIRST, MONTH_FIRST))


def _parse_list_cell(cell: str) -> list[str]:
    """Return the elements of a list in JSON or, as older indexes have it, in Python's syntax; or else the cell."""
    if cell.startswith("[") and cell.endswith("]"):
        for parser in (json.loads, ast.literal_eval):
            try:
                elements = parser(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(elements, list):
                return [_normalize_text("" if element is None else str(element)) for element in elements] or [""]
    return [cell]


def _parse_date_bound(value: str, field_order: str) -> tuple[Any, Callable[[datetime], Any]] | None:
    """Return a condition's date, and the function that reduces a cell's date to the same precision and time zone."""
    if match := _YEAR_OR_MONTH_PATTERN.fullmatch(value):
        fields = tuple(int(field) for field in match.groups() if field)
        return fields, lambda timestamp: (timestamp.year, timestamp.month)[: len(fields)]
    bound = parse_datetime(value, field_order)
    if bound is None:
        return None
    if not has_time_of_day(value):
        return bound.date(), datetime.date
    if bound.tzinfo is None:
        return bound, lambda timestamp: timestamp.replace(tzinfo=None)
    return bound, lambda timestamp: timestamp.replace(tzinfo=timestamp.tzinfo or UTC)


def _swap_decimal_and_group_separators(value: str) -> str:
    return value.translate(str.maketrans(".,", ",."))


def _are_masks_equal(results: Sequence[np.ndarray]) -> bool:
    return all(np.array_equal(result, results[0]) for result in results[1:])
