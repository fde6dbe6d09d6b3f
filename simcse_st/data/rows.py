"""Convert a table's records to rows: sampling, parsing, skip counts, memory-mapped storage and the log summary."""

import hashlib
import logging
import mmap
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched, chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features
from datasets.table import InMemoryTable

from simcse_st.data.schema.cells import MAX_CHARACTERS, ErrorCell, InvalidCellError, count_values, parse_text
from simcse_st.data.schema.columns import Column
from simcse_st.data.schema.roles import ColumnResolver
from simcse_st.data.sources import open_source
from simcse_st.data.tables import BATCH_SIZE, ReadMode, ReadOptions, Record
from simcse_st.errors import SimCSEError, escape_control_characters
from simcse_st.runs import DataInfo

logger = logging.getLogger(__name__)
_BLANK_VALUES: tuple[Any, ...] = (None, "", [])

Row = tuple[Any, ...]  # one parsed value for each field


@dataclass(frozen=True)
class ReadResult:
    """The result of a reader.

    Attributes:
        table: The rows, memory-mapped and without an indices mapping.
        info: The provenance, counts and content hash, as run.json stores them.
        has_ids: Whether the source has an id column. Only `read_documents` sets it.
        blank_ids: The ids of the records whose text is blank. Only `read_documents` sets it.
        unreadable_ids: The ids of the files that could not be read. Only `read_documents` sets it.
    """

    table: Dataset
    info: DataInfo
    has_ids: bool = False
    blank_ids: Sequence[str] = ()
    unreadable_ids: Sequence[str] = ()


@dataclass(frozen=True)
class Field:
    """How to compute one value of a row from a record.

    Attributes:
        columns: The input columns. The texts of several are joined by a space. With none, the input is the
            record's 1-based position.
        parser: Converts the input cell to the value.
        if_blank: If the value is blank, the skip reason under which the record is counted, or the error to report.
            With "", the record is not skipped.
    """

    columns: Sequence[Column]
    parser: Callable[[Any], Any] = parse_text
    if_blank: str | InvalidCellError = ""


class TableScanner(ColumnResolver):
    """Reads one source: call `iter_rows`, `store_rows` and `build_result`, once each and in that order.

    Args:
        source: A local file or directory, or a Hub dataset.
        options: The reader's options.
        mode: What the reader builds from the records.
        usage: The arguments of `options.flag`, as error messages show them.
        column_counts: The valid numbers of columns in `options.columns`. Empty allows any number.

    Attributes:
        skipped: The counts of skipped records and values, by skip reason.
        on_skip: A callback that receives the values of each skipped record.
        extra_columns: The unused columns whose values are counted as skipped, with their skip reasons.
        log_suffix: An additional clause of the log summary.
    """

    def __init__(
        self, source: str | Path, options: ReadOptions, mode: ReadMode, usage: str, column_counts: Sequence[int] = ()
    ) -> None:
        table, self._provenance = open_source(source, options, mode)
        super().__init__(table, options, usage, column_counts)
        self.options = options
        self.skipped = Counter[str]()
        self.batch_size = BATCH_SIZE
        self.on_skip: Callable[[list[Any]], None] = lambda values: None
        self.extra_columns: dict[Column, str] = {}
        self.log_suffix = ""
        self._used_columns: list[Column] = []
        self._first_skipped_numbers: dict[str, int] = {}  # the first record's number, by skip reason
        self._record_count = 0  # read so far, or excluded by the sample
        self._sample_size: int | None = None

    def iter_rows(self, *fields: Field, required_columns: Sequence[Column] = ()) -> Iterator[Row]:
        """Parse all records, or a sample of `options.records` records.

        Args:
            *fields: The values to compute from each record.
            required_columns: The columns that every record must have.

        Returns:
            A tuple of the fields' values for each record that is not skipped.
        """
        self._used_columns = list(dict.fromkeys(column for field in fields for column in field.columns))
        indices = [column.index for column in [*self._used_columns, *self.extra_columns]]
        required_indices = [column.index for column in required_columns]
        records = self._sample_records(indices, required_indices)
        return chain.from_iterable(self._parse_batch(batch, fields) for batch in batched(records, self.batch_size))

    def store_rows(
        self, rows: Iterable[Row], features: dict[str, Any], hash_row: Callable[[Row], int] | None = hash
    ) -> pa.Table:
        """Stream rows into a memory-mapped table.

        Args:
            rows: The rows.
            features: The name and `datasets` feature type of each value in a row.
            hash_row: A row is dropped as a duplicate if an earlier row has the same hash. None keeps duplicates.

        Returns:
            The table, which has at least one row.
        """
        schema = Features(features).arrow_schema
        hash_batches = []

        def iter_record_batches() -> Iterator[pa.RecordBatch]:
            for batch in batched(rows, self.batch_size):
                hash_batches.append(np.fromiter(map(hash_row, batch) if hash_row else (), np.int64))
                yield pa.record_batch(list(zip(*batch, strict=True)), schema=schema)

        table = _write_memory_mapped_table(iter_record_batches(), schema)
        if not len(table):
            problem = f"has no valid rows (skipped: {self._format_skip_counts()})"
            raise SimCSEError(f"{self.table.source_name} {problem}: check the column selection")
        is_duplicate = pd.Index(np.concatenate(hash_batches)).duplicated()
        if is_duplicate.any():
            self.skipped["repeated"] = int(is_duplicate.sum())
            masked_batches = table.append_column("is_first_occurrence", pa.array(~is_duplicate)).to_batches()
            unique_batches = (batch.filter(batch[-1]).select(schema.names) for batch in masked_batches)
            table = _write_memory_mapped_table(unique_batches, schema)
        return table

    def build_result(
        self, kind: str, table: pa.Table, table_to_hash: pa.Table | None = None, has_ids: bool = False
    ) -> ReadResult:
        """Log a summary of the source, and return its rows with their `DataInfo`.

        Args:
            kind: The value of `DataInfo.kind`.
            table: The table from `store_rows`.
            table_to_hash: The input of the content hash, if it is not `table`.
            has_ids: Whether the source has an id column.
        """
        sha256 = _compute_content_hash(table_to_hash or table)
        info = DataInfo.model_validate(
            {
                **self._provenance,
                "kind": kind,
                "sha256": sha256,
                "records": self._record_count,
                "sampled": self._sample_size,
                "rows": len(table),
                "skipped": dict(self.table.skipped + self.skipped),
            }
        )
        self._log_summary(info)
        # InMemoryTable only wraps the mapped buffers. MemoryMappedTable would need a path, and would make
        # `Dataset.map` write cache files with the user's text beside it.
        return ReadResult(Dataset(InMemoryTable(table), fingerprint=sha256[:16]), info, has_ids)

    def _sample_records(self, indices: Sequence[int], required_indices: Sequence[int]) -> Iterable[Record]:
        records = self.table.read_records(indices, required_indices)
        sample_size = self.options.records
        if sample_size is None:
            return records
        if sample_size < 1:
            raise SimCSEError(f"cannot sample records={sample_size} from {self.table.source_name}: use at least 1")
        total_count = sum(1 for _ in self.table.read_records(indices, required_indices))
        if sample_size >= total_count:
            return records
        generator = np.random.default_rng(self.options.seed % 2**64)
        is_sampled = np.zeros(total_count, bool)
        is_sampled[generator.choice(total_count, sample_size, replace=False)] = True
        self._record_count = total_count - sample_size
        self._sample_size = sample_size
        return compress(records, is_sampled)

    def _parse_batch(self, batch: Sequence[Record], fields: Sequence[Field]) -> Iterable[Row]:
        values_by_field = [self._parse_field(batch, field) for field in fields]
        self._record_count += len(batch)
        skip_reasons: dict[int, str | InvalidCellError] = {}  # by index in the batch
        for field, values in zip(fields, values_by_field, strict=True):
            if field.if_blank and not all(values):
                skip_reasons |= {index: field.if_blank for index, value in enumerate(values) if value in _BLANK_VALUES}
        for column, extra_reason in self.extra_columns.items():
            self.skipped[extra_reason] += sum(count_values(cells[column.index]) for _, cells in batch)
        error_indices = self._record_error_cells(batch) if self.table.may_contain_error_cells else set()
        for index in sorted(skip_reasons):
            record_number = batch[index][0]
            row_values = [values[index] for values in values_by_field]
            reason = "blank" if all(value in _BLANK_VALUES for value in row_values) else skip_reasons[index]
            if isinstance(reason, InvalidCellError):
                raise self.table.create_record_error(record_number, str(reason))
            if index not in error_indices:
                self._record_skipped_row(reason, record_number)
                self.on_skip(row_values)
        rows = zip(*values_by_field, strict=True)
        if not skip_reasons:
            return rows
        return [row for index, row in enumerate(rows) if index not in skip_reasons]

    def _parse_field(self, batch: Sequence[Record], field: Field) -> list[Any]:
        if not field.columns:
            first_position = self._record_count + 1
            return list(map(field.parser, range(first_position, first_position + len(batch))))
        if len(field.columns) > 1:
            texts_by_column = [self._parse_field(batch, Field([column])) for column in field.columns]
            return [" ".join(texts).strip() for texts in zip(*texts_by_column, strict=True)]
        column_index = field.columns[0].index
        cells = [record_cells[column_index] for _, record_cells in batch]
        if field.parser is parse_text:
            # Fast path: validate the whole batch at once, without a Python call for each cell.
            with suppress(TypeError, UnicodeError):
                joined_text = "".join(cells)
                if len(joined_text.encode()) <= MAX_CHARACTERS and "\ufeff" not in joined_text:
                    return list(map(str.strip, cells))
        values: list[Any] = []
        try:
            values.extend(map(field.parser, cells))
        except InvalidCellError as error:
            record_number = batch[len(values)][0]  # `extend` has appended the values before the invalid cell
            raise self.table.create_record_error(record_number, str(error)) from error
        return values

    def _record_error_cells(self, batch: Sequence[Record]) -> set[int]:
        """Count the spreadsheet errors in the used columns by code, and return the indices of their records."""
        error_indices = set()
        for index, (record_number, cells) in enumerate(batch):
            for column in self._used_columns:
                cell = cells[column.index]
                if isinstance(cell, ErrorCell):
                    self._record_skipped_row(f"cells with the spreadsheet error {cell.code}", record_number)
                    error_indices.add(index)
        return error_indices

    def _record_skipped_row(self, reason: str, record_number: int) -> None:
        self.skipped[reason] += 1
        self._first_skipped_numbers.setdefault(reason, record_number)

    def _log_summary(self, info: DataInfo) -> None:
        sample_clause = f"a sample of {self._sample_size:,} of " if self._sample_size else ""
        summary = f"{info.name}: {info.rows:,} rows from {sample_clause}{info.records:,} records"
        if len(self.columns) > 1 or self.table.has_header:
            summary += f" (columns: {', '.join(column.name for column in self._used_columns)})"
        if self.log_suffix:
            summary += f"; {self.log_suffix}"
        if info.skipped:
            summary += f"; skipped {self._format_skip_counts()}"
        logger.info(escape_control_characters(summary))

    def _format_skip_counts(self) -> str:
        descriptions = []
        for reason, count in (self.table.skipped + self.skipped).items():
            description = f"{count:,} {reason}"
            if reason in self._first_skipped_numbers and (reason == "incomplete" or "error" in reason):
                description += f" (first at {self.table.record_unit} {self._first_skipped_numbers[reason]})"
            descriptions.append(description)
        return ", ".join(descriptions)


def _write_memory_mapped_table(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    try:
        # The file is unlinked, so the system frees it with its last mapping, even after SIGKILL.
        with tempfile.TemporaryFile(buffering=1 << 20) as file:
            with pa.ipc.new_stream(file, schema) as writer:
                for batch in filter(len, batches):
                    writer.write_batch(batch)
            file.flush()
            memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return pa.ipc.open_stream(pa.py_buffer(memory_map)).read_all()
    except OSError as error:
        problem = f"cannot write the rows to the temporary directory {tempfile.gettempdir()} ({error.strerror})"
        raise SimCSEError(f"{problem}: free disk space there, or set TMPDIR to another directory") from error


def _compute_content_hash(table: pa.Table) -> str:
    """Return the SHA-256 of columns of text, numbers or vectors. It does not depend on the chunk boundaries."""
    table_hash = hashlib.sha256()
    for column in table.columns:
        length_hash = hashlib.sha256()
        value_hash = hashlib.sha256()
        for chunk in column.chunks:
            if pa.types.is_string(chunk.type):
                byte_lengths = pc.binary_length(chunk).to_numpy()
                length_hash.update(byte_lengths)
                data_buffer = chunk.buffers()[2]
                value_hash.update(data_buffer[: int(byte_lengths.sum())])
            else:
                numbers = chunk.flatten() if pa.types.is_list(chunk.type) else chunk
                value_hash.update(numbers.to_numpy())
        table_hash.update(length_hash.digest() + value_hash.digest())
    return table_hash.hexdigest()
