"""Write access to an index. New embeddings are appended to their file, and then one transaction commits them."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import BinaryIO

import numpy as np

from simcse_st.retrieval.keywords import compute_passage_terms
from simcse_st.retrieval.store.database import (
    EMBEDDING_FILE_HEADER,
    FLOAT32_BYTES,
    DocumentRecord,
    IndexDatabase,
    encode_utf8,
    get_frequency_bucket,
    hash_content,
)
from simcse_st.retrieval.store.manifest import StorePaths

_INSERT_BATCH_SIZE = 20_000  # documents


class IndexWriter:
    """A store that is open for writing. The caller must hold the lock of the index directory.

    Args:
        database: The store's database.
        embedding_file: The store's embedding file, open for reading and writing.
        has_images: Whether the documents are images, which have no keywords.

    Attributes:
        state: The index's state. `commit_changes` saves the caller's changes to it.
        embeddings: The embeddings that were committed when the writer was opened, of shape [passage_count, dimension].
    """

    def __init__(self, database: IndexDatabase, embedding_file: BinaryIO, has_images: bool) -> None:
        self.database = database
        self._embedding_file = embedding_file
        self._has_images = has_images
        self.state = database.read_state()
        # Recover from a killed writer. Windows cannot truncate a mapped file, so truncation comes first.
        committed_size = self._get_byte_offset(self.state.passages)
        if embedding_file.seek(0, os.SEEK_END) > committed_size:
            embedding_file.truncate(committed_size)
        self.embeddings = database.map_embeddings(embedding_file, self.state)
        self._erase_removed_embeddings()

    def find_document(self, document_id: str) -> DocumentRecord | None:
        """Return the stored document with this id, or None."""
        if not self.state.documents:
            return None
        candidates = list(self.database.iter_documents("id_hash = ?", hash_content(document_id)))
        return next((document for document in candidates if document.id == document_id), None)

    def find_duplicates(self, digest: int) -> list[tuple[int, dict[str, str]]]:
        """Return the number and fields of each document whose content has this digest."""
        rows = self.database.connection.execute("SELECT number, fields FROM documents WHERE digest = ?", (digest,))
        return [(number, json.loads(fields)) for number, fields in rows]

    def commit_changes(
        self,
        added: Iterable[DocumentRecord] = (),
        embedding_chunks: Iterable[np.ndarray] = (),
        removed: Sequence[DocumentRecord] = (),
        new_sources: Mapping[int, int] | None = None,
    ) -> None:
        """Apply all these changes atomically.

        Args:
            added: The documents to append.
            embedding_chunks: The embeddings of their passages, in chunks of shape [chunk_size, dimension].
            removed: The stored documents to erase.
            new_sources: The new source key of stored documents, by document number.
        """
        self._append_embeddings(embedding_chunks)
        connection = self.database.connection
        previous_passage_count = self.state.passages
        frequency_deltas: Counter[str] = Counter()
        with self.database.open_transaction():
            update_source = "UPDATE document_sources SET source = ?2 WHERE number = ?1"
            connection.executemany(update_source, list((new_sources or {}).items()))
            for document in removed:
                self._erase_document(document, frequency_deltas)
            remaining_documents = iter(added)
            while batch := list(islice(remaining_documents, _INSERT_BATCH_SIZE)):
                self._insert_documents(batch, frequency_deltas)
            self._update_frequencies(frequency_deltas)
            # Merge the FTS5 segments after a large addition, or later small changes would pay for it.
            if self.state.passages > 2 * previous_passage_count:
                connection.execute("INSERT INTO keywords (keywords) VALUES ('optimize')")
            connection.execute("UPDATE state SET json = ?", (self.state.model_dump_json(),))
        self._erase_removed_embeddings()

    def _get_byte_offset(self, row: int) -> int:
        return len(EMBEDDING_FILE_HEADER) + FLOAT32_BYTES * row * self.state.dimension

    def _append_embeddings(self, chunks: Iterable[np.ndarray]) -> None:
        start_offset = self._embedding_file.seek(self._get_byte_offset(self.state.passages))
        for chunk in chunks:
            self.state.dimension = chunk.shape[1]
            self._embedding_file.write(chunk.astype("<f4", copy=False).tobytes())
        if self._embedding_file.tell() > start_offset:
            self._sync_embedding_file()

    def _erase_removed_embeddings(self) -> None:
        """This runs after the commit, since a crash before the commit must leave the old embeddings intact."""
        removed_rows = self.database.fetch_integers("row", "removals WHERE sequence >= ?", self.state.erased)
        needs_sync = False
        for row in removed_rows.tolist():
            if self.embeddings[row].any():
                self._embedding_file.seek(self._get_byte_offset(row))
                self._embedding_file.write(bytes(FLOAT32_BYTES * self.state.dimension))
                needs_sync = True
        if needs_sync:
            self._sync_embedding_file()
        self.state.erased = self.state.removals

    def _sync_embedding_file(self) -> None:
        self._embedding_file.flush()
        os.fsync(self._embedding_file.fileno())

    def _compute_passage_terms(self, document: DocumentRecord) -> list[list[str]]:
        """Each passage's terms are sorted, so that FTS5 does not record the word order."""
        if self._has_images:
            return [[] for _ in document.spans]
        return [sorted(compute_passage_terms(document.text[start:stop])) for start, stop in document.spans]

    def _insert_documents(self, documents: Sequence[DocumentRecord], frequency_deltas: Counter[str]) -> None:
        state = self.state
        document_rows = []
        source_rows = []
        passage_rows = []
        keyword_rows = []
        for document in documents:
            number = state.passages
            fields = json.dumps(document.fields) if document.fields else "{}"
            id_hash = hash_content(document.id)
            document_rows.append(
                (number, id_hash, document.digest, fields, encode_utf8(document.id), encode_utf8(document.text))
            )
            source_rows.append((number, document.source))
            for span, passage_terms in zip(document.spans, self._compute_passage_terms(document), strict=True):
                passage_rows.append((state.passages, number, *span, len(passage_terms)))
                keyword_rows.append((state.passages, " ".join(passage_terms)))
                frequency_deltas.update(passage_terms)
                state.passages += 1
        state.documents += len(documents)
        connection = self.database.connection
        connection.executemany("INSERT INTO documents VALUES (?, ?, ?, ?, ?, ?)", document_rows)
        connection.executemany("INSERT INTO document_sources VALUES (?, ?)", source_rows)
        connection.executemany("INSERT INTO passages VALUES (?, ?, ?, ?, ?)", passage_rows)
        connection.executemany("INSERT INTO keywords (rowid, terms) VALUES (?, ?)", keyword_rows)

    def _erase_document(self, document: DocumentRecord, frequency_deltas: Counter[str]) -> None:
        connection = self.database.connection
        assignments = "id_hash = NULL, digest = NULL, fields = NULL, id = NULL, text = NULL"
        connection.execute(f"UPDATE documents SET {assignments} WHERE number = ?", (document.number,))
        connection.execute("DELETE FROM document_sources WHERE number = ?", (document.number,))
        delete_terms = "INSERT INTO keywords (keywords, rowid, terms) VALUES ('delete', ?, ?)"
        for row, passage_terms in enumerate(self._compute_passage_terms(document), document.number):
            connection.execute(delete_terms, (row, " ".join(passage_terms)))
            connection.execute("UPDATE passages SET start = 0, stop = 0, keywords = 0 WHERE row = ?", (row,))
            connection.execute("INSERT INTO removals VALUES (?, ?)", (self.state.removals, row))
            frequency_deltas.subtract(passage_terms)
            self.state.removals += 1
        self.state.documents -= 1

    def _update_frequencies(self, frequency_deltas: Counter[str]) -> None:
        bucket_deltas = sorted((get_frequency_bucket(term), delta) for term, delta in frequency_deltas.items() if delta)
        connection = self.database.connection
        upsert = "INSERT INTO frequencies VALUES (?1, ?2) ON CONFLICT DO UPDATE SET occurrences = occurrences + ?2"
        connection.executemany(upsert, bucket_deltas)
        decremented_buckets = [(bucket,) for bucket, delta in bucket_deltas if delta < 0]
        connection.executemany("DELETE FROM frequencies WHERE bucket = ? AND occurrences = 0", decremented_buckets)


@contextmanager
def open_store_writer(paths: StorePaths, has_images: bool, *, create: bool = False) -> Iterator[IndexWriter]:
    """Open the store files for writing, and close them when the block ends.

    Args:
        paths: The store files.
        has_images: Whether the documents are images.
        create: Whether to create an empty store.

    Yields:
        The writer.
    """
    if create:
        paths.embeddings.write_bytes(EMBEDDING_FILE_HEADER)
    database = IndexDatabase(paths.database, create=create)
    with closing(database.connection), paths.embeddings.open("rb+") as embedding_file, database.translate_errors():
        writer = IndexWriter(database, embedding_file, has_images)
        try:
            yield writer
        finally:
            del writer.embeddings  # unmap the file, which Windows could otherwise not rename or delete
