"""The storage format of an index: a SQLite database, and a file with one embedding for each passage.

Rows are only appended or set to NULL, so SQLite never moves one. A moved row could leave a copy in its old page,
which a later removal would not erase. For the same reason, SQLite's own indexes contain only hashes.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import apsw  # it bundles SQLite; Python's is often too old for the secure-delete option of FTS5
import numpy as np
from pydantic import BaseModel, ValidationError

from simcse_st.errors import DISK_FULL_ERRNOS, SimCSEError, summarize_error
from simcse_st.retrieval.store.manifest import CorruptIndexError, DiskFullError

APPLICATION_ID = b"SCSE"  # at byte 68 of the database
EMBEDDING_FILE_HEADER = b"simcse_st vectors".ljust(64)  # followed by little-endian float32 [passage_count, dimension]
FLOAT32_BYTES = 4
NO_SOURCE = 0  # the source key of a text that a program passed in a list
UNKNOWN_SOURCE = -1  # the source key of a document that was migrated from format version 1 or 2
_BUSY_TIMEOUT_MILLISECONDS = 600_000  # readers wait while a very large addition is committed
_CORRUPTION_ERRORS = (apsw.CorruptError, apsw.NotADBError, apsw.SQLError, ValidationError)

SCHEMA = f"""
PRAGMA application_id = {int.from_bytes(APPLICATION_ID)};
CREATE TABLE state (json TEXT);
-- A document's number is the row of its first passage, and a passage's row is that of its vector.
CREATE TABLE documents (number INTEGER PRIMARY KEY, id_hash INT, digest INT, fields TEXT, id BLOB, text BLOB);
CREATE INDEX by_id ON documents (id_hash);
CREATE INDEX by_digest ON documents (digest);
-- A document's source can change, so it is stored apart from the row that must not move.
CREATE TABLE document_sources (number INTEGER PRIMARY KEY, source INT);
CREATE TABLE passages (row INTEGER PRIMARY KEY, document INT, start INT, stop INT, keywords INT);
CREATE TABLE removals (sequence INTEGER PRIMARY KEY, row INT);
CREATE VIRTUAL TABLE keywords USING fts5 (terms, content = '', columnsize = 0, tokenize = ascii);
INSERT INTO keywords (keywords, rank) VALUES ('secure-delete', 1);
CREATE VIRTUAL TABLE occurrences USING fts5vocab (keywords, instance);
-- FTS5 can count a keyword only by reading all its occurrences, which is the cost that a query needs to foresee.
CREATE TABLE frequencies (bucket INTEGER PRIMARY KEY, occurrences INT);
"""

Span = tuple[int, int]  # the start and stop character offsets of a passage


class SourceRecord(BaseModel):
    """A table, Hub dataset or directory from which documents were added.

    Attributes:
        key: The value by which documents refer to this source.
        location: An absolute path or a Hub dataset id.
        location_from_index: The path relative to the index, for a source that moves with it.
        is_directory: Whether each file is a document.
        columns: The --columns with which it was read.
        encoding: The --encoding with which it was read.
        id_prefix: The prefix that turns a directory's relative paths into ids.
        numbered: Whether it has no id column.
        number_offset: The offset that turns its record numbers into ids.
        has_resolved_unknown_rows: Whether an update has already kept or removed the documents of UNKNOWN_SOURCE.
    """

    key: int = NO_SOURCE
    location: str
    location_from_index: str | None = None
    is_directory: bool = False
    columns: list[str] = []
    encoding: str | None = None
    id_prefix: str = ""
    numbered: bool = False
    number_offset: int = 0
    has_resolved_unknown_rows: bool = False


class IndexState(BaseModel):
    """The counters and settings that each transaction commits.

    Attributes:
        documents: The number of documents, without removed ones.
        passages: The number of passage rows, including removed ones.
        removals: The number of removed passages.
        erased: The number of removed passages whose embeddings are known to be zeroed.
        dimension: The embedding dimension.
        last_number: The greatest id that is a record number.
        has_ids: Whether any document was added with an explicit id.
        columns: The names of the metadata columns (--keep).
        sources: The sources, the most recently added last.
    """

    documents: int = 0
    passages: int = 0
    removals: int = 0
    erased: int = 0
    dimension: int = 0
    last_number: int = 0
    has_ids: bool = False
    columns: list[str] = []
    sources: list[SourceRecord] = []


class DocumentRecord(NamedTuple):
    """One document, as it is written to and read from the database.

    Attributes:
        id: The user's id.
        text: The text, or the path of an image.
        fields: The values of the metadata columns.
        digest: The hash of the text or the image file.
        spans: The offsets of its passages.
        number: The row of its first passage, once it is stored.
        source: The key of its `SourceRecord`.
    """

    id: str
    text: str
    fields: Mapping[str, str]
    digest: int
    spans: Sequence[Span] = ()
    number: int = -1
    source: int = UNKNOWN_SOURCE


class DocumentKey(NamedTuple):
    """The identifying fields of a `DocumentRecord`, without its text."""

    number: int
    id: str
    digest: int
    source: int


def encode_utf8(text: str) -> bytes:
    """Encode `text`, including lone surrogates, since a file name need not be valid Unicode."""
    return text.encode(errors="surrogatepass")


def _decode_utf8(content: bytes) -> str:
    return content.decode(errors="surrogatepass")


def hash_content(content: str | bytes) -> int:
    """Return a signed 64-bit hash, which fits a SQLite integer."""
    content = encode_utf8(content) if isinstance(content, str) else content
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def get_frequency_bucket(term: str) -> int:
    """Return the key under which a hashed term is counted: a prefix that is too short to identify the word."""
    return int(term[:6], 16)


def _lacks_space_for_file(directory: Path) -> bool:
    """SQLite retries a journal that it cannot create as read-only, which overwrites the first errno."""
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        return error.errno in DISK_FULL_ERRNOS
    return False


class IndexDatabase:
    """A connection to the SQLite database of an index.

    Args:
        path: The database file.
        create: Whether to create the file and its schema.
        has_sources: False for format version 2, which is read only to be migrated or embedded again.
    """

    def __init__(self, path: Path, *, create: bool = False, has_sources: bool = True) -> None:
        self.directory = path.parent
        self._has_sources = has_sources
        with self.translate_errors():
            flags = apsw.SQLITE_OPEN_READWRITE | (apsw.SQLITE_OPEN_CREATE if create else 0)
            self.connection = apsw.Connection(str(path), flags)
            self.connection.set_busy_timeout(_BUSY_TIMEOUT_MILLISECONDS)
            # The default journal is deleted at each commit, whereas a write-ahead log would retain removed text.
            # Readers are blocked only once a transaction exceeds the cache of 256 MB.
            self.connection.execute("PRAGMA secure_delete = ON; PRAGMA cache_size = -262144").fetchall()
            if create:
                with self.connection:
                    self.connection.execute(SCHEMA + "INSERT INTO state VALUES ('{}')")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert SQLite and validation errors in the block to `SimCSEError`."""
        try:
            yield
        except (apsw.Error, ValidationError) as error:
            if self._is_disk_full(error):
                raise DiskFullError(self.directory) from error
            if isinstance(error, _CORRUPTION_ERRORS):
                raise CorruptIndexError(self.directory, summarize_error(error)) from error
            raise SimCSEError(f"cannot use the index {self.directory}: {summarize_error(error)}") from error

    def _is_disk_full(self, error: BaseException | None) -> bool:
        """SQLite rolls back by itself on a full disk, so the last error may be that of apsw's own rollback."""
        while error is not None:
            if isinstance(error, apsw.FullError):
                return True
            if isinstance(error, apsw.CantOpenError):
                return _lacks_space_for_file(self.directory)
            if isinstance(error, apsw.IOError) and hasattr(self, "connection"):
                return self.connection.system_errno in DISK_FULL_ERRNOS
            error = error.__context__
        return False

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Run the block in one transaction, which an exception rolls back."""
        with self.translate_errors(), self.connection:
            yield

    def fetch_value(self, query: str, *parameters: Any) -> Any:
        """Return the single value or row that `query` selects, or None if it selects nothing."""
        return self.connection.execute(query, parameters).get

    def fetch_integers(self, column: str, from_clause: str, *parameters: Any) -> np.ndarray:
        """Read an integer column as one string, which is several times faster than reading it row by row.

        Args:
            column: The column's name.
            from_clause: The SQL after FROM: a table and an optional condition.
            *parameters: The values of the condition's placeholders.

        Returns:
            int64 values of shape [row_count].
        """
        joined_values = self.fetch_value(f"SELECT group_concat({column}) FROM {from_clause}", *parameters)
        return np.fromstring(joined_values or "", np.int64, sep=",")

    def read_state(self) -> IndexState:
        """Read the state that the last transaction committed."""
        return IndexState.model_validate_json(self.fetch_value("SELECT json FROM state"))

    def iter_documents(
        self, condition: str = "fields NOT NULL ORDER BY number", *parameters: Any
    ) -> Iterator[DocumentRecord]:
        """Read documents with their passage offsets.

        Args:
            condition: The SQL after WHERE. The default selects every document that is not removed.
            *parameters: The values of its placeholders.

        Yields:
            Each matching document.
        """
        if self._has_sources:
            source_column = "(SELECT source FROM document_sources AS s WHERE s.number = documents.number)"
        else:
            source_column = str(UNKNOWN_SOURCE)
        query = f"SELECT number, {source_column}, digest, fields, id, text FROM documents WHERE {condition}"
        # A document's passages end at the next document's number, or else at the last row.
        span_query = """SELECT start, stop FROM passages WHERE row >= ?1 AND row < coalesce(
            (SELECT min(number) FROM documents WHERE number > ?1), (SELECT max(row) + 1 FROM passages))"""
        for number, source, digest, fields, id_bytes, text_bytes in self.connection.execute(query, parameters):
            spans: list[Any] = self.connection.execute(span_query, (number,)).fetchall()
            document_id = _decode_utf8(id_bytes)
            text = _decode_utf8(text_bytes)
            yield DocumentRecord(document_id, text, json.loads(fields), digest, spans, number, source)

    def list_documents(self) -> list[DocumentKey]:
        """List every document, without reading its text."""
        query = "SELECT number, id, digest, source FROM document_sources JOIN documents USING (number)"
        return [
            DocumentKey(number, _decode_utf8(id_bytes), digest, source)
            for number, id_bytes, digest, source in self.connection.execute(query)
        ]

    def map_embeddings(self, embedding_file: BinaryIO, state: IndexState) -> np.ndarray:
        """Memory-map the committed embeddings. A killed writer may have appended more.

        Args:
            embedding_file: The open embedding file.
            state: The committed state.

        Returns:
            Read-only float32 embeddings of shape [state.passages, state.dimension].
        """
        header_size = len(EMBEDDING_FILE_HEADER)
        byte_count = header_size + FLOAT32_BYTES * state.passages * state.dimension
        try:
            mapped_bytes = np.memmap(embedding_file, np.uint8, "r", shape=byte_count)
        except ValueError as error:
            reason = f"the embedding file is truncated: expected at least {byte_count:,} bytes"
            raise CorruptIndexError(self.directory, reason) from error
        return np.asarray(mapped_bytes)[header_size:].view("<f4").reshape(state.passages, state.dimension)
