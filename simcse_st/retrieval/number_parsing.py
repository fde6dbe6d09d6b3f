"""Parsing of numbers and versions in a metadata column. The notation is inferred per column."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import regex
from packaging.version import Version

_UNIT_PATTERN = regex.compile(r"[\p{Sc}%]")
_VERSION_COLUMN_PATTERN = regex.compile(
    r"(?:(?<!con|di|in)versi[oó]n|release|firmware|(?<!\p{L})ver)(?:/?s|[ _-]?(?:number|no|name))?\W*$", regex.I
)
_VERSION_PATTERN = re.compile(r"[vV]\d.*|\d+(?:\.\d.*)?")  # packaging would also accept 3b and 2024-06
_DOTTED_DATE_PATTERN = re.compile(
    r"\d\d?\.\d\d?\.(?:19|20)\d\d|0\d\.\d\d\.\d\d"
)  # valid as a version, but not used as one
_PLAIN_DECIMAL_PATTERN = re.compile(r"\d+\.(\d+)")
_INTEGER_PATTERN = re.compile(r"[-+]?\d+")


class ValueFormat(NamedTuple):
    """A textual format of comparable values.

    Attributes:
        description: A noun phrase for error messages.
        parse_text: Returns the value of a text, or None if the text is not in this notation.
        format_value: Returns a text that no other notation parses as a different value.
    """

    description: str
    parse_text: Callable[[str], Any]
    format_value: Callable[[Any], str]


def _compile_number_pattern(decimal_separator: str, group_separator: str) -> re.Pattern[str]:
    point = re.escape(decimal_separator)
    group = rf"[{group_separator} '’\u00a0\u202f]"
    thousands_grouping = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+"
    indian_grouping = rf"[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    integer = rf"\d+|{thousands_grouping}|{indian_grouping}"
    return re.compile(rf"([-+]?)(?={point}?\d)({integer})?(?:{point}(\d*))?([eE][-+]?\d{{1,4}})?")


def _parse_number(pattern: re.Pattern[str], text: str) -> Decimal | None:
    if text.isdecimal():
        return Decimal(text)
    match = pattern.fullmatch(_UNIT_PATTERN.sub("", text).strip().replace("−", "-"))
    if match is None:
        return None
    sign, integer, fraction, exponent = match.groups("")
    digits = re.sub(r"\D", "", integer)
    return Decimal(f"{sign}{digits or 0}.{fraction or 0}{exponent}")


def _format_number(decimal_separator: str, number: Decimal) -> str:
    integer, _, fraction = f"{number.normalize():+f}".partition(".")
    if len(fraction) in (0, 3):  # three fraction digits would be ambiguous with a thousands group
        fraction += "0"
    return f"{integer}{decimal_separator}{fraction}"


def _parse_version(text: str) -> Version | None:
    try:
        return Version(text) if _VERSION_PATTERN.fullmatch(text) else None
    except ValueError:
        return None


DECIMAL_POINT = ValueFormat(
    "a number with a decimal point",
    partial(_parse_number, _compile_number_pattern(".", ",")),
    partial(_format_number, "."),
)
DECIMAL_COMMA = ValueFormat(
    "a number with a decimal comma",
    partial(_parse_number, _compile_number_pattern(",", ".")),
    partial(_format_number, ","),
)
VERSION = ValueFormat("a version", _parse_version, "v{}".format)
NUMBER_NOTATIONS = (DECIMAL_POINT, DECIMAL_COMMA, VERSION)


def is_version_column_name(column_name: str) -> bool:
    """Return whether `column_name` is one such as "Version", "app_version" or "Fix Version/s"."""
    return bool(_VERSION_COLUMN_PATTERN.search(column_name))


def find_unit_symbols(texts: Sequence[str]) -> set[str]:
    """Return the currency and percent signs that occur in `texts`."""
    return set(_UNIT_PATTERN.findall("".join(texts)))


def infer_number_notations(column_name: str, texts: Sequence[str]) -> dict[ValueFormat, list[Any]]:
    """Find the notations that fit a column best.

    Args:
        column_name: The column's name. One such as "Version" makes 1.10 a version.
        texts: The column's distinct values.

    Returns:
        For each notation that the column does not rule out, the parsed `texts`, with None for each unparsable one.
    """
    values_by_notation = {
        notation: list(map(notation.parse_text, texts)) for notation in (DECIMAL_POINT, DECIMAL_COMMA)
    }
    number_count = max(_count_parsed_values(values) for values in values_by_notation.values())
    if not any(_DOTTED_DATE_PATTERN.fullmatch(text) for text in texts):
        versions = [VERSION.parse_text(text) for text in texts]
        version_count = _count_parsed_values(versions)
        if version_count > number_count or (is_version_column_name(column_name) and version_count == number_count > 0):
            return {VERSION: versions}
        if version_count == number_count and _has_significant_trailing_zero(texts):
            values_by_notation[VERSION] = versions
    values_by_notation = {
        notation: values
        for notation, values in values_by_notation.items()
        if _count_parsed_values(values) == number_count
    }
    is_ambiguous = DECIMAL_POINT in values_by_notation and DECIMAL_COMMA in values_by_notation
    if is_ambiguous and any(_INTEGER_PATTERN.fullmatch(text) for text in texts):
        # A program that writes 980 without decimals does not write twelve as 12.000, so that is twelve thousand.
        for separator, notation in ((".", DECIMAL_COMMA), (",", DECIMAL_POINT)):
            if any(separator in text and text.endswith("0") for text in texts):
                return {notation: values_by_notation[notation]}
    return values_by_notation


def _count_parsed_values(values: Sequence[Any]) -> int:
    return sum(value is not None for value in values)


def _has_significant_trailing_zero(texts: Sequence[str]) -> bool:
    """Return whether values such as 1.10 and 1.9 both occur. Decimals would be all zero-padded or all trimmed."""
    matches = map(_PLAIN_DECIMAL_PATTERN.fullmatch, texts)
    fractions = {match[1] for match in matches if match}
    min_length = min(map(len, fractions), default=0)
    return any(len(fraction) > min_length and re.fullmatch(r"[1-9]\d*0", fraction) for fraction in fractions)
