"""Read access to an index, including the changes that writers commit after it is opened."""

import json
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from simcse_st.errors import SimCSEError
from simcse_st.retrieval.store.database import (
    DocumentKey,
    DocumentRecord,
    IndexDatabase,
    IndexState,
    get_frequency_bucket,
)
from simcse_st.retrieval.store.manifest import Manifest

if TYPE_CHECKING:
    from simcse_st.retrieval.filters import FilterCondition, MetadataColumn, PathColumn


class IndexReader:
    """An open store, which threads may share. Its attributes are current inside `open_snapshot`.

    Args:
        index_directory: The directory of the store files.
        manifest: The manifest that names them.

    Attributes:
        state: The state that the arrays reflect.
        embeddings: float32 of shape [passage_count, dimension], memory-mapped.
        document_numbers: The number of each passage's document, of shape [passage_count].
        passage_lengths: The keyword count of each passage, of shape [passage_count].
        removed_rows: The rows of removed passages.
    """

    def __init__(self, index_directory: Path, manifest: Manifest) -> None:
        paths = manifest.get_store_paths(index_directory)
        self.manifest = manifest
        self._database = IndexDatabase(paths.database)
        self._lock = threading.Lock()
        self._embedding_file = paths.embeddings.open("rb")  # it stays readable if the index is replaced
        weakref.finalize(self, self._embedding_file.close)
        self._column_cache: dict[str, MetadataColumn | PathColumn] = {}
        self.state = IndexState()
        self.embeddings = np.empty((0, 0), np.float32)
        self.document_numbers = np.empty(0, np.int64)
        self.passage_lengths = np.empty(0, np.float32)
        self.removed_rows = np.empty(0, np.int64)

    def read_committed_state(self) -> IndexState:
        """Read the latest state, without refreshing the arrays."""
        with self._lock, self._database.open_transaction():
            return self._database.read_state()

    def list_documents(self) -> list[DocumentKey]:
        """List every committed document, without its text."""
        with self._lock, self._database.open_transaction():
            return self._database.list_documents()

    @contextmanager
    def open_snapshot(self) -> Iterator[None]:
        """Refresh the arrays, and block commits until the block ends."""
        with self._lock, self._database.open_transaction():
            state = self._database.read_state()
            if state != self.state:
                self._refresh_arrays(state)
            yield

    def _refresh_arrays(self, state: IndexState) -> None:
        """Rows are only appended, so only the new ones are read."""
        database = self._database
        embeddings = database.map_embeddings(self._embedding_file, state)
        new_numbers = database.fetch_integers("document", "passages WHERE row >= ?", self.state.passages)
        new_lengths = database.fetch_integers("keywords", "passages WHERE row >= ?", self.state.passages)
        new_removed_rows = database.fetch_integers("row", "removals WHERE sequence >= ?", self.state.removals)
        self.document_numbers = np.concatenate([self.document_numbers, new_numbers])
        self.passage_lengths = np.concatenate([self.passage_lengths, new_lengths], dtype=np.float32)
        self.passage_lengths[new_removed_rows] = 0
        self.removed_rows = np.concatenate([self.removed_rows, new_removed_rows])
        self.state = state
        self.embeddings = embeddings
        self._column_cache = {}

    def read_passage(self, row: int) -> tuple[DocumentRecord, str]:
        """Return the document of the passage at `row`, and the passage's text."""
        (document,) = self._database.iter_documents("number = ?", int(self.document_numbers[row]))
        start, stop = document.spans[row - document.number]
        return document, document.text[start:stop]

    def read_term_frequency(self, term: str) -> int:
        """Return an upper bound on the occurrences of `term` in the index. Terms may share a counter."""
        query = "SELECT occurrences FROM frequencies WHERE bucket = ?"
        return self._database.fetch_value(query, get_frequency_bucket(term)) or 0

    def read_postings(self, term: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted rows that contain `term`, and its count in each."""
        rows = self._database.fetch_integers("doc", "occurrences WHERE term = ?", term)
        run_starts = np.flatnonzero(np.diff(rows, prepend=-1))
        return rows[run_starts], np.diff(run_starts, append=len(rows))

    def find_excluded_rows(self, conditions: Sequence["FilterCondition"]) -> np.ndarray:
        """Return the rows that were removed, or whose documents fail any of `conditions`."""
        if not conditions:
            return self.removed_rows
        live_rows = np.delete(np.arange(self.state.passages), self.removed_rows)
        live_numbers = live_rows[self.document_numbers[live_rows] == live_rows]
        condition_masks = [self._load_column(condition.column).match_rows(condition) for condition in conditions]
        is_match = np.zeros(self.state.passages, bool)
        is_match[live_numbers] = np.all(condition_masks, axis=0)
        return np.flatnonzero(~is_match[self.document_numbers])

    def _load_column(self, name: str) -> "MetadataColumn | PathColumn":
        from simcse_st.retrieval.filters import MetadataColumn, PathColumn  # it imports pandas, for --where only

        if name == "path" and name not in self.state.columns:
            if name not in self._column_cache:
                documents = sorted(self._database.list_documents())  # by number
                self._column_cache[name] = PathColumn([document.id for document in documents])
            return self._column_cache[name]
        if name not in self.state.columns:
            column_names = ", ".join(map(repr, self.state.columns)) or "none"
            raise SimCSEError(
                f"--where: the index has no metadata column {name!r} (available: {column_names}): "
                "index the source again with --keep and --update"
            )
        if name not in self._column_cache:
            query = "SELECT coalesce(fields ->> ?, '') FROM documents WHERE fields NOT NULL ORDER BY number"
            cursor = self._database.connection.execute(query, (f"$.{json.dumps(name)}",))
            self._column_cache[name] = MetadataColumn(name, [cell for (cell,) in cursor])
        return self._column_cache[name]
