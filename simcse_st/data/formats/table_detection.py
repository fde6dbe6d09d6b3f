"""Locate a table within rows of cells: its header, and the title above it and the footer below it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, chain, islice, pairwise
from statistics import mode

from simcse_st.data.schema.column_names import (
    BODY_NAMES,
    KNOWN_NAMES,
    PAIR_NAMES,
    UNAMBIGUOUS_NAMES,
    normalize_column_name,
)
from simcse_st.data.schema.columns import SENTENCE_TERMINATORS, TEXT_KINDS, VALUE_KINDS, Column, infer_cell_kind
from simcse_st.data.tables import BATCH_SIZE, HEAD_ROW_COUNT, ReadOptions, Record, Table
from simcse_st.errors import SimCSEError

_MAX_MARGIN_ROW_COUNT = 30  # of a title or a footer
_NON_HEADER_VALUES = {
    *("na", "n/a", "nan", "null", "none", "yes", "true", "false"),
    *("entailment", "neutral", "contradiction"),
}
# A cell in the last header row of a Qualtrics or SurveyMonkey export.
_SURVEY_HEADER_PATTERN = re.compile(r'\{"ImportId".*|Open-Ended Response')
_TOTAL_PATTERN = re.compile(r"```|((grand |sub)?totals?|sum|summe|average)[\d\W]*", re.IGNORECASE)
# Export metadata is a row count, a page number, or the date and author of the export.
_METADATA_PATTERN = re.compile(
    r"(?i)\W*((total|count|generated|exported|printed|page)\b.{0,12}(\d|:| by )|\d+ (rows|records))"
)
# Any other lowercase word indicates a sentence, such as "Page 2 of my statement is missing".
_METADATA_WORD_PATTERN = re.compile(
    r"(total|count|number|row|record|item|line|ticket|case|result|page|entrie|affected|selected|returned|found"
    r"|generated|exported|printed|date|time|on|at|of|in|from|[ap]m|st|nd|rd|th)s?"
)
_METADATA_AUTHOR_PATTERN = re.compile(r"(?i)\bby\W+[\w@.-]+(?: [\w-]+){0,2}?(?=\W*$|\W+(?:on|at)\b|\W+\d)")
_NOTICE_PATTERN = re.compile(r"(?i)\W*(confidential( information\b|\s*[^\w\s]|$)|copyright\W+\d|(sources?|notes?):)|©")


def detect_table(
    source_name: str, options: ReadOptions, iter_rows: Callable[[], Iterable[Record]], record_unit: str = "line"
) -> Table:
    """Detect the header, title and footer of a delimited file or a sheet.

    Args:
        source_name: The source's name in messages.
        options: The reader's options.
        iter_rows: Starts a new pass over all rows, including blank ones.
        record_unit: "line" for a text file, or "row" for a sheet.

    Returns:
        The table of the records. Rows of the title and the footer are counted in `skipped`.
    """
    head_rows = [row for _, row in islice(iter_rows(), HEAD_ROW_COUNT)]
    column_names, start_index, has_header = _detect_layout(head_rows, source_name, options)
    width = len(column_names)
    header = head_rows[start_index - 1] if has_header else None
    body_rows = [row for row in head_rows[start_index:] if _get_nonblank_cells(row)]
    typical_cell_count = mode([len(_get_nonblank_cells(row)) for row in body_rows] or [1])
    column_kinds = _infer_column_kinds(body_rows, width)

    def iter_batches(required_indices: Sequence[int]) -> Iterator[Sequence[Record]]:
        batches = batched(islice(iter_rows(), start_index, None), BATCH_SIZE)
        for batch, next_batch in pairwise(chain(batches, [()])):
            if len(next_batch) < _MAX_MARGIN_ROW_COUNT:  # the footer may start in this batch
                last_batch = batch + next_batch
                last_rows = [row for _, row in last_batch]
                footer_index = _find_footer_start(last_rows, column_kinds, typical_cell_count)
                table.skipped["below the table"] = _count_nonblank_rows(last_rows[footer_index:])
                yield [normalize_record(*record, required_indices) for record in last_batch[:footer_index]]
                return
            irregular_rows = [row for _, row in batch if len(row) != width or row == header]
            yield [normalize_record(*record, required_indices) for record in batch] if irregular_rows else batch

    def normalize_record(record_number: int, row: list[str], required_indices: Sequence[int]) -> Record:
        is_too_wide = _get_row_width(row) > width and record_unit == "line"  # a sheet may have notes beside its table
        is_too_narrow = len(row) <= max(required_indices, default=-1) and _get_nonblank_cells(row)
        if is_too_wide or is_too_narrow:
            problem = f"found {len(row)} cells where the table has {width}"
            remedy = "complete the row, and quote any text that contains the delimiter"
            raise table.create_record_error(record_number, f"{problem}: {remedy}")
        if row == header:  # concatenated exports repeat the header
            return record_number, [""] * width
        return record_number, row + [""] * (width - len(row))

    def read_records(indices: Sequence[int], required_indices: Sequence[int]) -> Iterator[Record]:
        return chain.from_iterable(iter_batches(required_indices))

    table = Table(source_name, column_names, read_records, record_unit, has_header)
    title_end = start_index - 1 if has_header else start_index
    table.skipped["above the table"] = _count_nonblank_rows(head_rows[:title_end])
    return table


def count_known_names(row: Sequence[str], known_names: frozenset[str] = KNOWN_NAMES) -> int:
    """Count the distinct members of `known_names` among the normalized cells of `row` that are not sentences."""
    cells = [cell for cell in _get_nonblank_cells(row) if not cell.endswith(SENTENCE_TERMINATORS)]
    return len(set(map(normalize_column_name, cells)) & known_names)


def may_be_header(row: Sequence[str]) -> bool:
    """Return whether every nonblank cell of `row` has the form of a column name."""
    return all(
        infer_cell_kind(cell) in ("words", "code") and cell.lower() not in _NON_HEADER_VALUES
        for cell in _get_nonblank_cells(row)
    )


def _detect_layout(rows: list[list[str]], source_name: str, options: ReadOptions) -> tuple[list[str], int, bool]:
    """Return the column names, the index of the first record, and whether the names come from a header."""
    nonblank_indices = [index for index, row in enumerate(rows) if _get_nonblank_cells(row)]
    if not nonblank_indices:
        return ["1"], 0, False
    widths = [_get_row_width(rows[index]) for index in nonblank_indices]
    typical_width = mode(reversed(widths))
    if sum(width > 1 for width in widths) > 1:  # the table has several columns even if most rows lack their label
        typical_width = max(typical_width, 2)

    requested_names = {normalize_column_name(name) for name in options.columns if not name.isdecimal()}
    unambiguous_names = UNAMBIGUOUS_NAMES | (requested_names - {""})
    wide_indices = [index for index in nonblank_indices if _get_row_width(rows[index]) >= typical_width]
    top_index = _find_top_row(rows, wide_indices, unambiguous_names, source_name)
    top_cells = [cell.strip() for cell in rows[top_index]]
    last_header_index = top_index
    for index in nonblank_indices:
        if top_index < index <= top_index + 2 and any(map(_SURVEY_HEADER_PATTERN.fullmatch, rows[index])):
            last_header_index = index
    body_rows = [
        rows[index] for index in nonblank_indices if index > last_header_index and rows[index] != rows[top_index]
    ]
    columns = [Column(index, name, _get_column_cells(body_rows, index)) for index, name in enumerate(top_cells)]
    if last_header_index > top_index or _is_header(columns, unambiguous_names):
        return top_cells, last_header_index + 1, True

    first_cell = top_cells[0]
    is_ambiguous = may_be_header(top_cells) and (" " not in first_cell or not any(map(may_be_header, body_rows)))
    if typical_width == 1 and columns[0].kind == "prose" and is_ambiguous and not options.columns:
        remedy = f"use {options.flag} {first_cell!r} if it is the header, or {options.flag} 1 if it is a text"
        raise SimCSEError(f"{source_name}: the first row is ambiguous (header or data): {remedy}")

    # Without a header, only a title of one cell can be distinguished from a record that lacks its last cells.
    column_kinds = _infer_column_kinds(body_rows, typical_width)
    start_index = top_index
    for index in nonblank_indices:
        cells = _get_nonblank_cells(rows[index])
        is_sparse_record = cells[0].endswith(SENTENCE_TERMINATORS) and _is_record(rows[index], column_kinds)
        if len(cells) >= min(typical_width, 2) or is_sparse_record:
            start_index = index
            break
    if start_index <= nonblank_indices[0]:
        start_index = 0
    typical_length = mode(len(rows[index]) for index in reversed(nonblank_indices))
    column_count = max(typical_width, min(max(widths), typical_length))
    return [str(index + 1) for index in range(column_count)], start_index, False


def _find_top_row(
    rows: list[list[str]], wide_indices: list[int], unambiguous_names: frozenset[str], source_name: str
) -> int:
    """Return the index of the table's first row.

    That is the first of `wide_indices`, unless it is a title such as "Owner,Ann", which is as wide as a narrow table
    but is separated from it.
    """
    top_index = wide_indices[0]
    top_row = rows[top_index]
    for index in wide_indices[1:_MAX_MARGIN_ROW_COUNT]:
        row = rows[index]
        if not may_be_header(row):
            continue
        follows_blank_row = not _get_nonblank_cells(rows[index - 1])
        has_more_names = count_known_names(row, unambiguous_names) > count_known_names(top_row, unambiguous_names)
        follows_title = index == top_index + 1 and _get_row_width(row) == 1 and not count_known_names(top_row)
        if has_more_names and (follows_blank_row or follows_title):
            return index
        starts_table = follows_blank_row and index + 1 in wide_indices[:10] and len(_get_nonblank_cells(row)) > 1
        header_names = unambiguous_names.union(BODY_NAMES, *PAIR_NAMES)
        if (has_more_names or starts_table) and not count_known_names(top_row, header_names):
            problem = f"row {index + 1} is a header candidate, but row {top_index + 1} has the same column count"
            raise SimCSEError(f"{source_name}: {problem}: remove the rows above the header")
    return top_index


def _is_header(columns: list[Column], unambiguous_names: frozenset[str]) -> bool:
    """Return whether the columns' names are known, or differ in kind from the cells below them."""
    names = [column.name for column in columns]
    # A word such as "Question" is a value, not a name, if it occurs again in its column.
    unrepeated_names = [column.name for column in columns if column.name.lower() not in column.distinct_values]
    known_names = unambiguous_names | KNOWN_NAMES if may_be_header(names) else unambiguous_names
    if count_known_names(unrepeated_names, known_names):
        return True
    nonblank_names = _get_nonblank_cells(names)
    if nonblank_names == [str(index) for index in range(len(nonblank_names))]:  # the default names of pandas
        return all(column.kind != "number" for column in columns if column.name)
    if unrepeated_names != names or any(infer_cell_kind(name) in ("number", "value") for name in names):
        return False
    for column in columns:
        has_text_name = infer_cell_kind(column.name) in TEXT_KINDS
        if column.kind in VALUE_KINDS and has_text_name and column.name.lower() not in {"", *_NON_HEADER_VALUES}:
            return True
    has_prose = any(column.kind == "prose" for column in columns)
    return may_be_header(names) and has_prose and (len(names) > 1 or "_" in names[0])


def _find_footer_start(rows: list[list[str]], column_kinds: Sequence[str], typical_cell_count: int) -> int:
    """Return the index of the footer's first row, or `len(rows)` if there is no footer.

    A footer is a total, or rows that differ from records and either follow a blank row or are export metadata.
    """
    width = len(column_kinds)
    footer_index = len(rows)
    starts_with_value = any(infer_cell_kind(cell) in VALUE_KINDS for cell in rows[0][:1])
    is_double_spaced = not (any(map(_get_nonblank_cells, rows[::2])) and any(map(_get_nonblank_cells, rows[1::2])))
    for index in range(len(rows) - 1, max(0, len(rows) - _MAX_MARGIN_ROW_COUNT), -1):
        row = rows[index]
        cells = _get_nonblank_cells(row)
        if not cells:
            continue
        is_total = _is_totals_row(cells, width)
        if not is_total and _is_record(row, column_kinds):
            break
        follows_blank_row = not (is_double_spaced or _get_nonblank_cells(rows[index - 1]))
        is_metadata = _METADATA_PATTERN.match(" ".join(cells))
        is_narrow = 2 * len(cells) <= (width if len(row) < width else typical_cell_count)
        is_irregular = is_narrow or (width > 1 and starts_with_value and infer_cell_kind(cells[0]) in TEXT_KINDS)
        if not (is_total or is_irregular or (follows_blank_row and is_metadata)):
            break
        if is_total or follows_blank_row or is_metadata:
            footer_index = index
    return footer_index


def _is_totals_row(cells: list[str], table_width: int) -> bool:
    if not _TOTAL_PATTERN.fullmatch(cells[0]):
        return False
    if table_width == 1 and cells[0].isalpha():  # "Average" is also an answer in a survey
        return False
    return all(infer_cell_kind(cell) in VALUE_KINDS for cell in cells[1:])


def _is_record(row: list[str], column_kinds: Sequence[str]) -> bool:
    """Return whether a row, however sparse, has a text or an id in the column where the records have theirs."""
    if _is_export_metadata(" ".join(_get_nonblank_cells(row))):
        return False
    cells = [cell.strip() for cell in row[: len(column_kinds)]]
    has_full_width = len(cells) == len(column_kinds)
    first_kind = infer_cell_kind(cells[0]) if cells[0] else "empty"
    if column_kinds[0] in VALUE_KINDS and first_kind in TEXT_KINDS:
        return False  # a caption such as "Source", in the column of ids or dates
    text_kind = "prose" if "prose" in column_kinds else "words"
    if any(cell and kind == text_kind for cell, kind in zip(cells[1:], column_kinds[1:], strict=False)):
        return True
    if column_kinds[0] == text_kind:  # footers start in this column too
        is_text = first_kind == "prose" or (first_kind == "words" and has_full_width)
        return len(column_kinds) == 1 or (is_text and not _NOTICE_PATTERN.match(cells[0]))
    return first_kind == column_kinds[0] and first_kind in ("number", "code") and has_full_width


def _is_export_metadata(text: str) -> bool:
    """Return whether the text is only a row count, a page number, or an export's date and author."""
    words = re.findall(r"[^\W\d_]+", _METADATA_AUTHOR_PATTERN.sub("", text))
    other_words = [word for word in words if not _METADATA_WORD_PATTERN.fullmatch(word.lower())]
    are_proper_nouns = len(other_words) <= 3 and all(word[0].isupper() for word in other_words)  # months, time zones
    return bool(_METADATA_PATTERN.match(text)) and are_proper_nouns


def _infer_column_kinds(rows: list[list[str]], column_count: int) -> list[str]:
    columns = (_get_column_cells(rows, index) for index in range(column_count))
    # A sheet may have thousands of empty columns, which need no inference.
    return [Column(0, "", cells).kind if any(cells) else "empty" for cells in columns]


def _get_column_cells(rows: list[list[str]], column_index: int) -> list[str]:
    return [row[column_index] for row in rows if column_index < len(row)]


def _get_nonblank_cells(row: Sequence[str]) -> list[str]:
    return [text for text in map(str.strip, row) if text]


def _count_nonblank_rows(rows: list[list[str]]) -> int:
    return sum(1 for row in rows if _get_nonblank_cells(row))


def _get_row_width(row: Sequence[str]) -> int:
    """Return the number of cells up to the last nonblank one."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)
