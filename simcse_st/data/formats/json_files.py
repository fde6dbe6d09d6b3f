"""Read JSON and JSON Lines files as tables."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice, repeat
from typing import Any

from simcse_st.data.formats.json_layouts import JsonRecordFinder
from simcse_st.data.formats.text_files import DataFile, LineTooLongError
from simcse_st.data.tables import ReadMode, ReadOptions, Record, Table
from simcse_st.errors import SimCSEError

_MAX_DOCUMENT_CHARACTERS = 256 << 20  # a JSON document is parsed in memory
_DECODER = json.JSONDecoder(strict=False)  # an unescaped tab in a string is harmless


def read_json(file: DataFile, options: ReadOptions, mode: ReadMode) -> Table:
    """Parse a file that contains either one JSON document or JSON Lines.

    Args:
        file: The file.
        options: The reader's options.
        mode: What the reader builds from the records.

    Returns:
        The file's table. JSON Lines are streamed, and a document is loaded into memory.
    """
    if _is_json_lines(file):

        def iter_items() -> Iterator[Any]:
            return map(_parse_json, file.iter_lines(), repeat(file), count(1))

        return _create_json_table(file.source_name, "line", iter_items)
    text = file.read_text(_MAX_DOCUMENT_CHARACTERS, "save it as JSON Lines (.jsonl)")
    document = _parse_json(text, file, first_line_number=1)
    del text  # it may take hundreds of megabytes
    record_finder = JsonRecordFinder(file.source_name, options, mode)
    items = record_finder.find_records(document)
    table = _create_json_table(file.source_name, "item", lambda: items)
    table.skipped.update(record_finder.skipped)
    return table


def _is_json_lines(file: DataFile) -> bool:
    # Either format is saved with either extension, so look for a complete value that more lines follow.
    lines = file.iter_lines(remedy="split it, or use the extension .json if the file is one JSON document")
    nonblank_lines = filter(None, map(str.strip, lines))
    try:
        first_lines = list(islice(nonblank_lines, 2))
    except LineTooLongError:
        if file.suffix != ".json" and not re.match(r"\[\s*[\[{]", file.read_ascii_prefix()):
            raise
        return False  # only a whole document may exceed the line limit
    if len(first_lines) < 2:
        return False
    outer_characters = first_lines[0][0] + first_lines[0][-1]
    if file.suffix == ".json":
        return outer_characters in ("{}", "[]", '""')
    return outer_characters not in ("[[", "{{")


def _parse_json(text: str, file: DataFile, first_line_number: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip() or "null")
    except (ValueError, RecursionError) as error:
        line_number = first_line_number + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "the nesting is too deep, or a number is too long")
        raise SimCSEError(f"{file.source_name}, line {line_number}: not valid JSON ({cause}): correct it") from error


def _create_json_table(source_name: str, record_unit: str, iter_items: Callable[[], Iterable[Any]]) -> Table:
    def read_records(indices: Sequence[int], required_indices: Sequence[int]) -> Iterator[Record]:
        required_names = [column_names[index] for index in required_indices]
        for record_number, cells in enumerate(map(_get_cells_by_name, iter_items()), 1):
            for name in required_names:
                if cells and name not in cells:
                    raise table.create_record_error(
                        record_number, f"the record has no field {name!r}: add it to the record"
                    )
            yield record_number, {index: cells.get(column_names[index]) for index in indices}

    # An optional key, such as a negative, may first appear on the last line.
    all_keys = (name for item in iter_items() for name in _get_cells_by_name(item))
    column_names = list(dict.fromkeys(all_keys)) or ["text"]
    first_item = next(filter(None, iter_items()), None)
    table = Table(source_name, column_names, read_records, record_unit, has_header=isinstance(first_item, dict))
    return table


def _get_cells_by_name(item: Any) -> dict[str, Any]:
    """Return the cells of an item, which is an object, a list of cells, or a single text."""
    if isinstance(item, list):
        return {str(column_number): cell for column_number, cell in enumerate(item, 1)}
    if isinstance(item, dict):
        return item
    return {} if item is None else {"text": item}
