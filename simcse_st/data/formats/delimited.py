"""Read plain text, CSV and TSV as tables.

Python's csv module parses them because, unlike the parsers of Arrow and pandas, it reports an unclosed quote.
"""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from statistics import mode
from typing import Any

from simcse_st.data.formats.table_detection import count_known_names, detect_table, may_be_header
from simcse_st.data.formats.text_files import DataFile
from simcse_st.data.schema.cells import MAX_CHARACTERS, parse_number
from simcse_st.data.schema.column_names import KNOWN_NAMES, UNAMBIGUOUS_NAMES
from simcse_st.data.schema.columns import SENTENCE_TERMINATORS, VALUE_KINDS, Column, infer_cell_kind
from simcse_st.data.tables import HEAD_ROW_COUNT, ReadOptions, Record, Table
from simcse_st.errors import SimCSEError

_NO_DELIMITER = "\0"  # no line contains it, so each line is one cell
_DELIMITERS = "\t;,|"  # in order of precedence, so that neither a decimal comma nor punctuation wins a tie
_STS_BENCHMARK_HEADER = ["genre", "file", "year", "index", "score", "sentence1", "sentence2", "source1", "source2"]
_STS_BENCHMARK_LINE_PATTERN = re.compile(r"\s*[\w-]+\t[^\t]+\t\d{4}\w*\t\d+\t[\d.]+\t[^\t]*\t")

_RowsByDelimiter = dict[str, list[list[str]]]  # the start of the file, as parsed with each candidate delimiter


class _OversizedCellError(SimCSEError):
    """A properly quoted cell exceeds MAX_CHARACTERS."""


def read_delimited_file(file: DataFile, options: ReadOptions, allow_whole_lines: bool) -> Table:
    """Detect a text file's delimiter and quoting, and parse it.

    Args:
        file: The file.
        options: The reader's options.
        allow_whole_lines: Whether the reader accepts one text per line, in which case a comma may be punctuation.

    Returns:
        The file's table.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    head_text = "".join(islice(file.iter_lines(), HEAD_ROW_COUNT))[:MAX_CHARACTERS]
    if _STS_BENCHMARK_LINE_PATTERN.match(head_text):

        def iter_rows_with_header() -> Iterator[Record]:
            return chain([(0, _STS_BENCHMARK_HEADER)], _iter_rows(file, "\t", is_quoted=False))

        return detect_table(file.source_name, options, iter_rows_with_header)

    is_tsv_quoted = _uses_tsv_quoting(file, head_text)
    rows_by_delimiter = {
        candidate: _parse_head(head_text, candidate, is_quoted=candidate != "\t" or is_tsv_quoted)
        for candidate in _DELIMITERS
    }
    if excel_directive := re.match(r"sep=(.)\n", head_text):
        delimiter = excel_directive[1]
    elif options.columns or file.suffix in (".csv", ".tsv") or not allow_whole_lines:
        delimiter = _detect_delimiter(rows_by_delimiter, file.source_name, options, allow_whole_lines)
    else:
        delimiter = _detect_delimiter_in_plain_text(rows_by_delimiter)
    if not delimiter:
        return Table(file.source_name, ["text"], lambda *_: enumerate(zip(file.iter_lines()), 1), has_header=False)
    is_quoted = delimiter != "\t" or is_tsv_quoted
    return detect_table(file.source_name, options, lambda: _iter_rows(file, delimiter, is_quoted))


def _parse_head(head_text: str, delimiter: str, is_quoted: bool) -> list[list[str]]:
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    rows = csv.reader(head_text.split("\n"), delimiter=delimiter, quoting=quoting)
    return list(filter(any, rows)) or [[""]]


def _detect_delimiter_in_plain_text(rows_by_delimiter: _RowsByDelimiter) -> str | None:
    """Return the delimiter of a file without a tabular extension, or None if each line is one text."""
    for delimiter, rows in rows_by_delimiter.items():
        # A header alone is insufficient: the sentence "Title, text, and more" contains known names too.
        if _count_header_names(rows) > 1 and _are_most_rows_split(rows):
            return delimiter
    widths = [len(row) for row in rows_by_delimiter["\t"]]
    return "\t" if len(widths) > 2 and min(widths) == max(widths) > 1 else None


def _detect_delimiter(
    rows_by_delimiter: _RowsByDelimiter, source_name: str, options: ReadOptions, allow_whole_lines: bool
) -> str:
    """Return the delimiter that yields a header of known names, or else the first that is not punctuation."""
    name_counts = {delimiter: _count_header_names(rows) for delimiter, rows in rows_by_delimiter.items()}
    best_delimiter = max(name_counts, key=name_counts.__getitem__)
    if name_counts[best_delimiter]:
        return best_delimiter
    first_row, *other_rows = rows_by_delimiter[","]
    is_first_row_title = not other_rows or may_be_header(other_rows[0])
    if len(first_row) == 1 and count_known_names(first_row) and not is_first_row_title:
        return _NO_DELIMITER
    for delimiter, rows in rows_by_delimiter.items():
        may_be_punctuation = allow_whole_lines and delimiter in ",;"
        if _are_most_rows_split(rows, _has_cell_boundary) or (_are_most_rows_split(rows) and not may_be_punctuation):
            return delimiter
        if _are_most_rows_split(rows, lambda row: not row[1].startswith(" ")):
            last_cells = [row[-1] for row in rows]
            if options.columns or delimiter == ";" or Column(0, "", last_cells).may_be_class_label():
                return delimiter
            problem = f"commas may be delimiters, as in {repr(rows[0])[:80]}, or punctuation"
            remedy = f"use {options.flag} 1 (or 2, ...) for a column, or the extension .txt for whole lines"
            raise SimCSEError(f"{source_name}: {problem}: {remedy}")
    return _NO_DELIMITER


def _are_most_rows_split(rows: list[list[str]], predicate: Callable[[list[str]], Any] = any) -> bool:
    """Return whether more than half of the rows have several cells and satisfy `predicate`."""
    split_row_count = sum(1 for row in rows if len(row) > 1 and predicate(row))
    return 2 * split_row_count > len(rows)


def _count_header_names(rows: list[list[str]]) -> int:
    """Count the known column names in the first row that is as wide as the table; 0 if it has one cell."""
    typical_width = mode(map(len, reversed(rows)))
    top_row = next((row for row in rows if len(row) >= typical_width), [])
    if len(top_row) < 2:
        return 0
    return count_known_names(top_row, KNOWN_NAMES if may_be_header(top_row) else UNAMBIGUOUS_NAMES)


def _has_cell_boundary(row: list[str]) -> bool:
    """Return whether the row was split at a delimiter, not at punctuation.

    A comma within a sentence does not follow a period, directly precede a capital, or delimit a bare value.
    """
    if row[0].endswith(SENTENCE_TERMINATORS) or row[1][:1].isupper():
        return True
    return any(infer_cell_kind(cell) in VALUE_KINDS for cell in row)


def _uses_tsv_quoting(file: DataFile, head_text: str) -> bool:
    """Return whether quotes enclose TSV cells, as spreadsheets write them. In GLUE, SICK and SNLI they are text."""
    if "\t" not in head_text:
        return True
    width = next(line.count("\t") + 1 for line in head_text.split("\n") if "\t" in line)
    try:
        for _, cells in _iter_rows(file, "\t", is_quoted=True):
            if "\t" in "".join(cells):
                # If all lines of the row have the same cell types, two literal quotes have merged whole records.
                lines = "\t".join(cells).split("\n")
                masks = {_get_numeric_cell_mask(line) for line in lines}
                if len(masks) == 1 and len(masks.pop()) == width:
                    return False
    except _OversizedCellError:
        raise
    except SimCSEError:
        return False
    return True


def _get_numeric_cell_mask(line: str) -> tuple[bool, ...]:
    return tuple(parse_number(cell) is not None for cell in line.split("\t"))


def _iter_rows(file: DataFile, delimiter: str, is_quoted: bool) -> Iterator[Record]:
    """Yield each row's cells with the number of its first line."""
    last_line = ""  # tracked only in a file of one column, where an unparsable line is kept whole

    def iter_tracked_lines() -> Iterator[str]:
        nonlocal last_line
        for line in file.iter_lines():
            last_line = line
            yield line

    lines = iter_tracked_lines() if delimiter == _NO_DELIMITER else file.iter_lines()
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line_number = 1
    while True:
        try:
            for cells in reader:
                yield line_number, cells
                line_number = reader.line_num + 1
            return
        except csv.Error as error:
            location = f"{file.source_name}, line {line_number}"
            if "field limit" in str(error) and _is_cell_closed(file, reader.line_num, delimiter):
                problem = f"a cell is longer than the limit of {MAX_CHARACTERS:,} characters: split it"
                raise _OversizedCellError(f"{location}: {problem}") from error
            if reader.line_num != line_number or last_line.count('"') < 2:
                remedy = 'enclose the whole cell in quotes, and double ("") those inside it'
                raise SimCSEError(f"{location}: a quoted cell has no closing quote: {remedy}") from error
            yield line_number, [last_line]  # a sentence that starts with a quotation
            line_number += 1


def _is_cell_closed(file: DataFile, line_number: int, delimiter: str) -> bool:
    """Return whether the quoted cell that continues on `line_number` has a valid closing quote.

    The csv module reports an unclosed quote in a large file as an oversized cell too.
    """
    for line in islice(file.iter_lines(), line_number - 1, None):
        cell_text, quote, remainder = line.replace('""', "").partition('"')
        if delimiter == "\t" and delimiter in cell_text:  # a literal quote has merged several records
            return False
        if quote:
            return remainder[:1] in (delimiter, "\n", "")
    return False
