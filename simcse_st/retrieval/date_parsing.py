"""Parsing of dates and times in a metadata column. The order of day, month and year is inferred per column."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, time
from functools import lru_cache

DAY_FIRST = "day first"
MONTH_FIRST = "month first"
YEAR_FIRST = "year first"

_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y")
_FORMATS_BY_FIELD_ORDER = {
    DAY_FIRST: ("%d %m %Y", "%d %m %y"),
    MONTH_FIRST: ("%m %d %Y", "%m %d %y"),
    YEAR_FIRST: ("%y %m %d",),
}
_MAX_YEARS_AHEAD = 20  # a two-digit year that would lie further in the future is in the previous century
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]|$)|\d{8}(?:T|$)")
_ISO_MONTH_PATTERN = re.compile(r"\d{4}-\d\d")
_TIME_PATTERN = re.compile(
    r"T?(?<!\d)(?P<hour>\d\d?)(?P<minutes_and_seconds>:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*+(?:(?P<meridiem>[ap])\.?m\.?)?"
    r"\s*+(?P<utc>Z|UTC|GMT)?\s*+(?P<offset>[-+]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_WEEKDAY_OR_FILLER_PATTERN = re.compile(
    r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|\bat\b|(?<=\d)(?:st|nd|rd|th)\b", re.IGNORECASE
)
_MONTH_NAME_PATTERN = re.compile(r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", re.IGNORECASE)
_SEPARATORS_PATTERN = re.compile(r"[-/.,\s]+")
_TWO_DIGIT_FIELDS_PATTERN = re.compile(r"(\d\d)[-/.]\d\d[-/.](\d\d)(?!\d)")
_DOTTED_FIELDS_PATTERN = re.compile(r"\d\d?\.\d\d?\.\d")


def parse_time(text: str) -> time | None:
    """Parse a time of day, such as 14:05 or 2:05 PM.

    Args:
        text: The time, without a date.

    Returns:
        The time, with its time zone if `text` has one, or None if `text` is not a time.
    """
    match = _TIME_PATTERN.fullmatch(text)
    if match is None:
        return None
    hour = int(match["hour"])
    if match["meridiem"]:
        hour = hour % 12 + (12 if match["meridiem"].lower() == "p" else 0)
    utc_offset = match["offset"] or ("Z" if match["utc"] else "")
    try:
        return time.fromisoformat(f"{hour:02}{match['minutes_and_seconds']}{utc_offset}")
    except ValueError:
        return None


def has_time_of_day(text: str) -> bool:
    """Return whether the date in `text` is accompanied by a time of day."""
    return bool(_TIME_PATTERN.search(text) or re.search(r"\dT\d", text))


def parse_datetime(text: str, field_order: str) -> datetime | None:
    """Parse a date with an optional time.

    Args:
        text: A date such as 2024-06-30T12:00+02:00, 6/30/24 or 30/Jun/24 2:05 PM.
        field_order: DAY_FIRST, MONTH_FIRST or YEAR_FIRST, for a date that does not show its order.

    Returns:
        The date and time as written, with its time zone if `text` has one, or None if `text` is not a date.
    """
    if _ISO_MONTH_PATTERN.fullmatch(text):
        text += "-01"
    if _ISO_DATE_PATTERN.match(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    match = _TIME_PATTERN.search(text)
    time_of_day = parse_time(match[0]) if match else time()
    parsed_date = _parse_date(_TIME_PATTERN.sub(" ", text, count=1), field_order)
    if parsed_date is None or time_of_day is None:
        return None
    return datetime.combine(parsed_date, time_of_day)


def infer_field_orders(texts: Sequence[str]) -> dict[str, list[datetime | None]]:
    """Find the orders of day, month and year that fit a column best.

    Args:
        texts: The column's distinct values.

    Returns:
        For each order that the column does not rule out, the parsed `texts`, with None for each unparsable one.
    """
    field_orders = [DAY_FIRST, MONTH_FIRST]
    # Nearly every dd/mm/yy is also a valid yy/mm/dd. The year is the field that varies less.
    first_fields = set()
    last_fields = set()
    for text in texts:
        if match := _TWO_DIGIT_FIELDS_PATTERN.match(text):
            first_fields.add(int(match[1]))
            last_fields.add(match[2])
    if len(first_fields) < len(last_fields) or max(first_fields, default=0) > 31:
        field_orders.append(YEAR_FIRST)
    dates_by_order = {}
    for field_order in field_orders:
        dates_by_order[field_order] = [parse_datetime(text, field_order) for text in texts]
    min_failure_count = min(dates.count(None) for dates in dates_by_order.values())
    dates_by_order = {order: dates for order, dates in dates_by_order.items() if dates.count(None) == min_failure_count}
    if DAY_FIRST in dates_by_order and any(_DOTTED_FIELDS_PATTERN.match(text) for text in texts):
        dates_by_order.pop(MONTH_FIRST, None)  # locales that write dots put the day before the month
    return dates_by_order


@lru_cache(2**16)
def _parse_date(text: str, field_order: str) -> date | None:
    text = _MONTH_NAME_PATTERN.sub(r"\1", _WEEKDAY_OR_FILLER_PATTERN.sub(" ", text))
    text = _SEPARATORS_PATTERN.sub(" ", text).strip()
    if text.count(" ") != 2:
        return None
    for date_format in (*_UNAMBIGUOUS_FORMATS, *_FORMATS_BY_FIELD_ORDER[field_order]):
        with suppress(ValueError):
            parsed_date = datetime.strptime(text, date_format).date()
            if "%y" in date_format and parsed_date.year > date.today().year + _MAX_YEARS_AHEAD:
                return parsed_date.replace(year=parsed_date.year - 100)
            return parsed_date
    return None
