"""Select a file's parser from its extension and its content."""

import re

from simcse_st.data.formats.arrow import read_parquet
from simcse_st.data.formats.delimited import read_delimited_file
from simcse_st.data.formats.json_files import read_json
from simcse_st.data.formats.text_files import DECOMPRESSORS, DataFile
from simcse_st.data.formats.workbooks import OLE_SIGNATURE, ZIP_SIGNATURE, read_workbook
from simcse_st.data.tables import ReadMode, ReadOptions, Table
from simcse_st.errors import SimCSEError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SUPPORTED_SUFFIXES = (".txt", ".csv", ".tsv", ".parquet", *_JSON_SUFFIXES, *_WORKBOOK_SUFFIXES, *DECOMPRESSORS)
_UNSUPPORTED_SUFFIXES = (
    *(".tar", ".tgz", ".7z", ".rar", ".zst"),
    *(".doc", ".docx", ".pdf", ".rtf", ".html", ".xml", ".numbers"),
)
_MARKUP_START_PATTERN = re.compile(r"(?i)<(!doctype|!--|\?xml|html|head|meta|body|style|table|div)|MIME-Version:")
_JSON_OBJECT_PATTERN = re.compile(r'\s*\{\s*"[^"]+"\s*:.*\}\s*')


def read_file(file: DataFile, options: ReadOptions, mode: ReadMode) -> Table:
    """Parse a file of any supported format. A file with an unknown extension is read as text.

    Args:
        file: The file.
        options: The reader's options.
        mode: What the reader builds from the records.

    Returns:
        The file's table.
    """
    if file.suffix in _UNSUPPORTED_SUFFIXES:
        remedy = "extract it first, or save it as .txt"
        raise SimCSEError(f"{file.source_name}: {file.suffix} files are not supported: {remedy}")
    if file.suffix == ".parquet":
        return read_parquet(file)
    if file.suffix in _WORKBOOK_SUFFIXES:
        return _read_spreadsheet(file, options, mode)
    if file.suffix in _JSON_SUFFIXES or _JSON_OBJECT_PATTERN.fullmatch(next(file.iter_lines(), "")):
        return read_json(file, options, mode)
    return read_delimited_file(file, options, allow_whole_lines=mode != "pairs")


def _read_spreadsheet(file: DataFile, options: ReadOptions, mode: ReadMode) -> Table:
    # Web applications save HTML and tab-separated text with a workbook's extension, since Excel opens those too.
    if file.read_prefix(4) in (ZIP_SIGNATURE, OLE_SIGNATURE):
        return read_workbook(file, options)
    if _MARKUP_START_PATTERN.match(file.read_ascii_prefix()):
        problem = f"is HTML or XML with the extension {file.suffix}, not a workbook"
        remedy = "open it in a spreadsheet program, and save it as .xlsx or .csv"
        raise SimCSEError(f"{file.source_name} {problem}: {remedy}")
    file.suffix = ".csv"
    return read_delimited_file(file, options, allow_whole_lines=mode != "pairs")
