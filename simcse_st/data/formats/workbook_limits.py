"""A streaming pass over a zipped workbook that enforces the size limits before calamine loads it.

calamine allocates the whole rectangle around a sheet's values and copies a shared string into every cell that uses
it, so a file of a few kilobytes can need gigabytes. A failed allocation aborts the process.
"""

import re
import zipfile
from collections import defaultdict
from functools import cache
from typing import IO
from xml.parsers import expat

from simcse_st.errors import SimCSEError

MAX_XML_BYTES = 256 << 20
MAX_CELL_COUNT = 10_000_000
MAX_TEXT_CHARACTERS = 200_000_000

MergedRange = tuple[tuple[int, int], tuple[int, int]]  # the 0-based (row, column) of the first and the last cell
_SHEET_PART_PATTERN = re.compile(r"(?i)xl/worksheets/[^/]+\.xml")


def scan_workbook(stream: IO[bytes], source_name: str) -> dict[str, list[MergedRange]]:
    """Raise `SimCSEError` if an XLSX or ODS workbook exceeds a size limit.

    Args:
        stream: The workbook's ZIP archive.
        source_name: The file's name in messages.

    Returns:
        The merged ranges of each sheet of an ODS file, which calamine does not report. Empty for XLSX.
    """
    scanner = _WorkbookScanner(source_name)
    with zipfile.ZipFile(stream) as archive:
        parts = [part for part in archive.infolist() if part.filename.lower().endswith((".xml", ".rels"))]
        byte_count = sum(part.file_size for part in parts if "pivotCache" not in part.filename)
        if byte_count > MAX_XML_BYTES:
            problem = f"decompresses to {byte_count:,} bytes of XML, above the limit of {MAX_XML_BYTES:,}"
            raise SimCSEError(f"{source_name} {problem}: save the sheet as .csv")
        # The shared strings come first, because the sheets refer to them.
        part_names = [name for name in archive.namelist() if name.lower() in ("xl/sharedstrings.xml", "content.xml")]
        part_names += filter(_SHEET_PART_PATTERN.fullmatch, archive.namelist())
        for name in part_names:
            parser = expat.ParserCreate()
            parser.buffer_text = True
            is_ods = name == "content.xml"
            parser.StartElementHandler = scanner.start_ods_element if is_ods else scanner.start_xlsx_element
            parser.CharacterDataHandler = scanner.count_characters
            with archive.open(name) as part:
                parser.ParseFile(part)
    return scanner.merged_ranges


@cache
def _parse_column_letters(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters.upper())))


class _WorkbookScanner:
    """Expat handlers that track each sheet's extent and the length of the expanded text."""

    def __init__(self, source_name: str) -> None:
        self.source_name = source_name
        self.merged_ranges: dict[str, list[MergedRange]] = defaultdict(list)
        self.string_lengths: list[int] = []
        self.text_role = ""  # "shared string", "shared index" or "cell text"; "" for character data to ignore
        self.is_shared_cell = False
        self.sheet_name = ""
        self.character_count = 0
        self.previous_cell_count = 0  # in the sheets before the current one
        # The 1-based position of the current cell, or of its last copy if ODS repeats it.
        self.row_number = 0
        self.column_number = 0
        self.row_repeat_count = 1
        self.column_repeat_count = 1
        self.sheet_height = 0
        self.sheet_width = 0

    def start_xlsx_element(self, tag: str, attributes: dict[str, str]) -> None:
        match tag.rpartition(":")[2]:
            case "c":
                letters = attributes.get("r", "").rstrip("0123456789")
                self.column_number = _parse_column_letters(letters[:4]) if letters else self.column_number + 1
                self.row_number = int(attributes["r"][len(letters) :]) if letters else self.row_number
                self.is_shared_cell = attributes.get("t") == "s"
                self.text_role = ""
            case "v" | "is":
                self.text_role = "shared index" if self.is_shared_cell else "cell text"
                self._extend_sheet()
            case "row":
                self.row_number = int(attributes.get("r", self.row_number + 1))
                self.column_number = 0
                self.text_role = ""
            case "si":
                self.string_lengths.append(0)
                self.text_role = "shared string"
            case "worksheet":
                self._start_sheet("")

    def start_ods_element(self, tag: str, attributes: dict[str, str]) -> None:
        match tag:
            case "table:table-cell" | "table:covered-table-cell":
                self.column_repeat_count = int(attributes.get("table:number-columns-repeated", 1))
                self.column_number += self.column_repeat_count
                self.text_role = "cell text"
                if "office:value-type" in attributes:
                    self._extend_sheet()
                if (row_span := int(attributes.get("table:number-rows-spanned", 1))) > 1:
                    first_cell = (self.row_number - 1, self.column_number - 1)
                    last_cell = (self.row_number + row_span - 2, self.column_number - 1)
                    self.merged_ranges[self.sheet_name].append((first_cell, last_cell))
            case "table:table-row":
                self.row_repeat_count = int(attributes.get("table:number-rows-repeated", 1))
                self.row_number += self.row_repeat_count
                self.column_number = 0
                self.text_role = ""
            case "table:table":
                self._start_sheet(attributes.get("table:name", ""))

    def count_characters(self, text: str) -> None:
        if self.text_role == "shared string":
            self.string_lengths[-1] += len(text)
        elif self.text_role == "shared index" and text.isdecimal() and int(text) < len(self.string_lengths):
            self.character_count += self.string_lengths[int(text)]
        elif self.text_role == "cell text" and not text.isspace():
            self.character_count += len(text) * self.row_repeat_count * self.column_repeat_count
        if self.character_count > MAX_TEXT_CHARACTERS:
            problem = f"its cells contain more than the limit of {MAX_TEXT_CHARACTERS:,} characters"
            raise SimCSEError(f"{self.source_name}: {problem}: save the sheet as .csv")

    def _start_sheet(self, name: str) -> None:
        self.previous_cell_count += self.sheet_height * self.sheet_width
        self.sheet_name = name
        self.text_role = ""
        self.row_number = 0
        self.sheet_height = 0
        self.sheet_width = 0

    def _extend_sheet(self) -> None:
        self.sheet_height = max(self.sheet_height, self.row_number)
        self.sheet_width = max(self.sheet_width, self.column_number)
        if self.previous_cell_count + self.sheet_height * self.sheet_width > MAX_CELL_COUNT:
            problem = (
                f"the value in row {self.row_number:,}, column {self.column_number:,} extends a sheet to"
                f" {self.sheet_height:,} rows of {self.sheet_width:,} columns,"
                f" and the workbook beyond the limit of {MAX_CELL_COUNT:,} cells"
            )
            raise SimCSEError(f"{self.source_name}: {problem}: delete any unintended cells, or save the sheet as .csv")
