"""Read one sheet of a workbook as a table, including merged cells and spreadsheet errors."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from xml.parsers.expat import ExpatError

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetVisibleEnum

from simcse_st.data.formats.table_detection import count_known_names, detect_table
from simcse_st.data.formats.text_files import DataFile
from simcse_st.data.formats.workbook_limits import MergedRange, scan_workbook
from simcse_st.data.schema.cells import BooleanCell, ErrorCell, parse_text
from simcse_st.data.tables import HEAD_ROW_COUNT, SHEET_PREFIX, ReadOptions, Record, Table
from simcse_st.errors import SimCSEError

ZIP_SIGNATURE = b"PK\x03\x04"
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"


def read_workbook(file: DataFile, options: ReadOptions) -> Table:
    """Read the sheet that `options.columns` names, or else the only visible sheet with data.

    Args:
        file: An XLSX, XLS or ODS workbook.
        options: The reader's options.

    Returns:
        The sheet's table. Rows of other sheets are counted in `skipped`.
    """
    sheets, merged_ranges = _load_sheets(file)
    sheet_name = _select_sheet(sheets, file.source_name, options)
    rows = sheets[sheet_name]
    table = detect_table(file.source_name, options, lambda: enumerate(rows, 1), record_unit="row")
    table.skipped["on other sheets"] = sum(map(len, sheets.values())) - len(rows)
    table.may_contain_error_cells = True
    if merged_ranges.get(sheet_name):
        return _fill_merged_cells(table, rows, merged_ranges[sheet_name])
    return table


def _load_sheets(file: DataFile) -> tuple[dict[str, list[list[str]]], dict[str, list[MergedRange]]]:
    """Return the rows and the merged ranges of each visible sheet with data, by sheet name."""
    with file.open_stream(CalamineError, ExpatError, ValueError) as stream:
        content = stream.read()
        merged_ranges = {}
        if content.startswith(ZIP_SIGNATURE):
            merged_ranges = scan_workbook(io.BytesIO(content), file.source_name)
        is_ods = b"opendocument.spreadsheet" in content[:128] or file.suffix == ".ods"
        sheets = {}
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
            for metadata in workbook.sheets_metadata:
                if metadata.visible != SheetVisibleEnum.Visible:
                    continue
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=not is_ods)
                if rows := _read_rows(sheet):
                    sheets[metadata.name] = rows
                if not is_ods:
                    merged_ranges[metadata.name] = sheet.merged_cell_ranges
    return sheets or {"": []}, merged_ranges


def _select_sheet(sheets: dict[str, list[list[str]]], source_name: str, options: ReadOptions) -> str:
    candidates = [name.removeprefix(SHEET_PREFIX) for name in options.columns if name.startswith(SHEET_PREFIX)]
    has_multicolumn_sheet = any(rows and len(rows[0]) > 1 for rows in sheets.values())
    if not candidates and has_multicolumn_sheet:
        candidates = [name for name, rows in sheets.items() if not _is_notes_sheet(rows)]
    candidates = candidates or list(sheets)
    if len(candidates) > 1 or candidates[0] not in sheets:
        sheet_list = ", ".join(f"{name!r} ({len(rows):,} rows)" for name, rows in sheets.items())
        remedy = f"select one with {options.flag} {SHEET_PREFIX}NAME"
        raise SimCSEError(f"{source_name} has no unique matching sheet among {sheet_list}: {remedy}")
    return candidates[0]


def _read_rows(sheet: CalamineSheet) -> list[list[str]]:
    """Return the rows as text, without the columns that are empty in the first HEAD_ROW_COUNT nonempty rows."""
    rows = sheet.to_python(False, preserve_errors=True)
    head_rows = [row for row in rows if row.count("") < len(row)][:HEAD_ROW_COUNT]
    width = max((index + 1 for row in head_rows for index, cell in enumerate(row) if cell != ""), default=0)
    return [["" if cell == "" else _format_cell(cell) for cell in row[:width]] for row in rows]


def _format_cell(cell: Any) -> str:
    if isinstance(cell, str):
        return re.sub("\r\n?", "\n", cell) if "\r" in cell else cell
    if isinstance(cell, CellError):
        return ErrorCell(cell.value)
    return BooleanCell(cell) if isinstance(cell, bool) else parse_text(cell)


def _is_notes_sheet(rows: list[list[str]]) -> bool:
    """Return whether a sheet has only a few rows of one column, and no known column name."""
    return len(rows) <= 5 and len(rows[0]) == 1 and not any(map(count_known_names, rows))


def _fill_merged_cells(table: Table, rows: list[list[str]], merged_ranges: Sequence[MergedRange]) -> Table:
    """Repeat the value of each vertically merged range in the records that it spans."""
    first_record_number = next((row_number for row_number, _ in table.read_records((), ())), 0)
    merged_values: dict[int, dict[int, str]] = {}  # by 1-based row number, then by column index
    for (top, left), (bottom, _) in merged_ranges:
        if first_record_number - 1 <= top < len(rows) and left < len(rows[top]):  # a merged header is not a value
            for row_number in range(top + 2, min(bottom + 1, len(rows)) + 1):
                merged_values.setdefault(row_number, {})[left] = rows[top][left]

    def read_records(indices: Sequence[int], required_indices: Sequence[int]) -> Iterator[Record]:
        for row_number, cells in table.read_records(indices, required_indices):
            # A row whose selected cells are all blank only continues the record above it.
            if row_number in merged_values and any(cells[index].strip() for index in indices):
                yield row_number, [merged_values[row_number].get(index, cell) for index, cell in enumerate(cells)]
            else:
                yield row_number, cells

    return replace(table, read_records=read_records)
