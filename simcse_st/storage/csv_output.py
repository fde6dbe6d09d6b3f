"""The CSV file of a command's results, which is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from simcse_st.errors import SimCSEError
from simcse_st.storage.outputs import ManagedOutput

# A spreadsheet whose locale separates cells with semicolons also starts a cell after each semicolon.
_FORMULA_START_PATTERN = re.compile(r"(?:^|(?<=;))(?=\s*[-=+@＝＋－＠])")
_NUMBER_PATTERN = re.compile(r"[-+]?\d+(?:\.\d+)?")


class CsvOutput:
    """A CSV file that is replaced atomically. The constructor rejects unwritable paths, so that no encoding is wasted.

    Args:
        path: The .csv file, or None to write nothing.
        inputs: The command's inputs, which must not be overwritten.
    """

    def __init__(self, path: str | Path | None, inputs: Iterable[object]) -> None:
        self._output = None if path is None else ManagedOutput.from_files(path, inputs=inputs)
        if self._output is not None:
            if not self._output.label.lower().endswith(".csv"):
                raise SimCSEError(f"--out {path} must end in .csv")
            self._output.require_writable_output()

    def write_rows(self, column_names: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
        """Write a header, and the values of `column_names` in each row. None becomes an empty cell."""
        if self._output is None:
            return
        # A file that appeared since the constructor's check is renamed, so that the results are not lost.
        with self._output.stage_files(check_conflicts=False) as staging_directory:
            path = staging_directory / self._output.label
            # Excel detects UTF-8 only by its byte order mark.
            with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(column_names)
                writer.writerows([_format_cell(row[name]) for name in column_names] for row in rows)


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4f}"
    text = ", ".join(value) if isinstance(value, list) else str(value)
    return text if _NUMBER_PATTERN.fullmatch(text) else _FORMULA_START_PATTERN.sub("'", text)
