"""The options of the readers, and the table interface that every file format implements."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from simcse_st.errors import SimCSEError, escape_control_characters

HEAD_ROW_COUNT = 200  # the leading rows from which the layout and the column types are inferred
BATCH_SIZE = 400  # small enough that a batch of rows is freed before the garbage collector has to trace it
IMAGE_BATCH_SIZE = 16  # an embedded image may take megabytes
SHEET_PREFIX = "sheet:"  # an entry of `columns` with this prefix selects a workbook's sheet
JSON_KEY_PREFIX = "key:"  # an entry of `columns` with this prefix selects one of a JSON document's record lists
NO_ID_COLUMN = "none"  # as the id column's name, it selects record numbers as ids
SPLIT_ALIASES = {"validation": "dev", "dev": "validation"}

ReadMode = Literal["lines", "documents", "pairs"]  # what a reader builds from the records
Record = tuple[int, Any]  # the line or row number, and the cells by column index


@dataclass(frozen=True)
class ReadOptions:
    """The keyword arguments that every reader accepts.

    Attributes:
        columns: Column names, or 1-based column numbers, in the order of their roles.
        encoding: The encoding of a text file, or None to detect it.
        split: The split of a Hub dataset or a JSON document, used if the source names none.
        flag: The command-line flag that sets `columns`, for error messages.
        records: The size of a uniform sample of the records, drawn before any filtering. None reads all records.
        seed: The random seed of that sample.
    """

    columns: Sequence[str] = ()
    encoding: str | None = None
    split: str = "train"
    flag: str = "--columns"
    records: int | None = None
    seed: int = 0


@dataclass
class Table:
    """A source's records, which can be iterated any number of times.

    Attributes:
        source_name: The source's name in messages.
        column_names: The header's names, or "1", "2", ... if there is no header.
        read_records: `read_records(indices, required_indices)` starts a new pass over the columns at `indices`.
            A record that lacks a column in `required_indices` is an error. Other columns may be absent, because
            writers often omit empty cells.
        record_unit: What a record's number counts, such as "line" or "row".
        has_header: Whether `column_names` come from the source.
        skipped: The counts of rows that are not records, such as a title, by skip reason.
        may_contain_error_cells: Whether a cell may be an `ErrorCell`.
        unreadable_ids: The relative paths of a directory's documents that exist, but could not be read.
    """

    source_name: str
    column_names: Sequence[str]
    read_records: Callable[[Sequence[int], Sequence[int]], Iterable[Record]]
    record_unit: str = "line"
    has_header: bool = True
    skipped: Counter[str] = field(default_factory=Counter)
    may_contain_error_cells: bool = False
    unreadable_ids: Sequence[str] = ()

    def create_record_error(self, record_number: int, problem: str) -> SimCSEError:
        """Return an error that prefixes `problem` with the source's name and `record_number`."""
        location = f"{self.source_name}, {self.record_unit} {record_number}"
        return SimCSEError(escape_control_characters(f"{location}: {problem}"))
