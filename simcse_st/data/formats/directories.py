"""Read a directory of text files or documents as a table."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from simcse_st.data.formats import converted_files
from simcse_st.data.formats.text_files import DataFile
from simcse_st.data.schema.cells import MAX_CHARACTERS
from simcse_st.data.tables import ReadMode, ReadOptions, Record, Table
from simcse_st.errors import SimCSEError, escape_control_characters

logger = logging.getLogger(__name__)

_TEXT_SUFFIXES = (".txt", ".md")
# reStructuredText is read as it is, like Markdown, since MarkItDown has no converter for it.
_DOCUMENT_SUFFIXES = (*_TEXT_SUFFIXES, ".rst", *converted_files.CONVERTED_SUFFIXES)


def read_directory(directory: Path, source_name: str, options: ReadOptions, mode: ReadMode) -> Table:
    """Read the supported files below a directory, sorted by relative path.

    Args:
        directory: The directory, which is searched recursively.
        source_name: The directory's name in messages.
        options: The reader's options.
        mode: With "documents", each readable file is a record whose id is its relative path. Otherwise each line of
            the .txt and .md files is a record.

    Returns:
        The table. Files that are not read are counted in `skipped`.
    """
    suffixes = _DOCUMENT_SUFFIXES if mode == "documents" else _TEXT_SUFFIXES
    relative_paths, skipped = _list_files(directory, suffixes)
    files = {}
    for relative_path in relative_paths:
        file_source_name = escape_control_characters(f"{source_name}/{relative_path}")
        files[relative_path] = DataFile(directory / relative_path, file_source_name, options.encoding)
    reader = _DocumentReader(skipped)
    if mode == "documents":
        files = reader.select_readable_files(files)
    skipped = Counter(dict(sorted(skipped.items(), key=lambda item: (-item[1], item[0]))))
    if not files:
        problem = f"{source_name} is a directory with no readable {', '.join(suffixes)} files"
        if skipped:
            problem += ", only " + ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
        remedy = "convert its documents to .txt, or pass the path of one table in it"
        raise SimCSEError(f"{problem}: {next(iter(reader.errors.values()), remedy)}")
    for message in dict.fromkeys(reader.errors.values()):
        logger.warning("Skipped: %s.", message)

    def read_records(indices: Sequence[int], required_indices: Sequence[int]) -> Iterator[Record]:
        for file_number, (relative_path, file) in enumerate(files.items(), 1):
            for text in [reader.read_text(file)] if mode == "documents" else file.iter_lines():
                yield file_number, [text, relative_path]

    column_names = ["text", "id"] if mode == "documents" else ["text"]
    table = Table(source_name, column_names, read_records, record_unit="file", has_header=False, skipped=skipped)
    table.unreadable_ids = list(reader.errors)
    return table


class _DocumentReader:
    """Reads whole files. It caches converted text, since a table is read in several passes.

    Args:
        skipped: The counts by skip reason, to which the unreadable files are added.

    Attributes:
        errors: Why each unreadable file was skipped, by relative path.
    """

    def __init__(self, skipped: Counter[str]) -> None:
        self.errors: dict[str, str] = {}
        self._skipped = skipped
        self._converted_texts: dict[Path, str] = {}

    def read_text(self, file: DataFile) -> str:
        """Return a file's text, or raise `SimCSEError`."""
        if file.suffix not in converted_files.CONVERTED_SUFFIXES:
            return file.read_text(MAX_CHARACTERS, "split it")
        if file.path not in self._converted_texts:
            self._converted_texts[file.path] = converted_files.convert_file(file)
        return self._converted_texts[file.path]

    def select_readable_files(self, files: dict[str, DataFile]) -> dict[str, DataFile]:
        """Read each file once, so that a damaged one is counted and does not stop the others."""
        has_converter = converted_files.has_converter()
        disable = None if logger.isEnabledFor(logging.INFO) else True  # with None, tqdm requires a terminal
        for relative_path, file in tqdm(files.items(), "Reading", unit="file", delay=5, leave=False, disable=disable):
            if file.suffix in converted_files.CONVERTED_SUFFIXES and not has_converter:
                self._skip_file(relative_path, f"{file.suffix} files", converted_files.MISSING_EXTRA_MESSAGE)
                continue
            try:
                text = self.read_text(file)
            except SimCSEError as error:
                self._skip_file(relative_path, f"unreadable {file.suffix} files", str(error))
                continue
            if file.suffix == ".pdf" and not text.strip():
                message = f"{file.source_name} has no text: if it is a scan, run OCR on it"
                self._skip_file(relative_path, ".pdf files without text", message)
        return {relative_path: file for relative_path, file in files.items() if relative_path not in self.errors}

    def _skip_file(self, relative_path: str, reason: str, message: str) -> None:
        self._skipped[reason] += 1
        self.errors[relative_path] = message


def _list_files(directory: Path, suffixes: Sequence[str]) -> tuple[list[str], Counter[str]]:
    """Return the sorted relative paths of the files that have one of `suffixes`, and the counts of the others."""
    relative_paths = []
    skipped = Counter[str]()
    for path in directory.rglob("*"):
        if path.is_dir() and not path.is_symlink():
            continue
        relative_path = path.relative_to(directory).as_posix()
        if reason := _get_skip_reason(path, relative_path, suffixes):
            skipped[reason] += 1
        else:
            relative_paths.append(relative_path)
    return sorted(relative_paths), skipped


def _get_skip_reason(path: Path, relative_path: str, suffixes: Sequence[str]) -> str:
    """Return the skip reason under which a directory entry is counted, or "" if the entry is read."""
    suffix = path.suffix.lower()
    if "/." in f"/{relative_path}":
        return "hidden files"
    if not path.is_file():
        return "links to directories" if path.is_dir() else "broken links or special files"
    if suffix in suffixes:
        return ""
    # The reasons are stored in run.json, so the end of a name such as "Dr. Lee's notes" must not count as a suffix.
    return f"{suffix} files" if re.fullmatch(r"\.[a-z0-9]{1,10}", suffix) else "files without an extension"
