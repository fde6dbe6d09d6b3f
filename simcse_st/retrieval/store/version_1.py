"""Indexes of format version 1, which are read only to be migrated.

vectors-G.f32    [rows, dimension], little-endian float32 of unit length
texts-G.jsonl    a line of [id, text] for each row
rows-G.i64       offsets and hashes, which can be derived from the other two

G is the generation. A killed writer may have appended more rows to each file than index.json counts.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from simcse_st.retrieval.store.database import FLOAT32_BYTES, DocumentRecord, hash_content
from simcse_st.retrieval.store.manifest import CorruptIndexError, EmbeddingConfig
from simcse_st.retrieval.store.writer import IndexWriter

_COPY_CHUNK_SIZE = 8192
_ROW_RECORD_BYTES = 24


class ManifestV1(EmbeddingConfig):
    """The contents of index.json in format version 1."""

    format_version: Literal[1]
    default_prompt_fills_in: bool = True
    generation: int
    rows: int
    dimension: int
    text_bytes: int
    last_number: int
    has_ids: bool

    def check_file_sizes(self, index_directory: Path) -> dict[str, bool]:
        """Return, by file name, whether each file exists and has at least its committed size."""
        min_sizes = (FLOAT32_BYTES * self.rows * self.dimension, self.text_bytes, _ROW_RECORD_BYTES * self.rows)
        is_complete = {}
        for name, min_size in zip(get_file_names(self.generation), min_sizes, strict=True):
            path = index_directory / name
            is_complete[name] = path.is_file() and path.stat().st_size >= min_size
        return is_complete

    def copy_documents(self, index_directory: Path, writer: IndexWriter) -> None:
        """Commit every document to `writer`. Each text has one embedding, so it becomes a single passage."""
        embedding_file_name, _, _ = get_file_names(self.generation)
        if not self.check_file_sizes(index_directory)[embedding_file_name]:
            raise CorruptIndexError(index_directory, f"{embedding_file_name} is missing or truncated")
        embeddings = np.memmap(index_directory / embedding_file_name, "<f4", "r", shape=(self.rows, self.dimension))
        writer.state.last_number = self.last_number
        writer.state.has_ids = self.has_ids
        chunks = (embeddings[start : start + _COPY_CHUNK_SIZE] for start in range(0, self.rows, _COPY_CHUNK_SIZE))
        writer.commit_changes(self.iter_documents(index_directory), chunks)

    def iter_documents(self, index_directory: Path) -> Iterator[DocumentRecord]:
        """Yield the committed documents in row order."""
        text_file_name = get_file_names(self.generation)[1]
        try:
            with (index_directory / text_file_name).open("rb") as text_file:
                for _ in range(self.rows):
                    document_id, text = json.loads(text_file.readline())
                    yield DocumentRecord(document_id, text, {}, hash_content(text), [(0, len(text))])
        except (ValueError, TypeError, FileNotFoundError) as error:
            raise CorruptIndexError(index_directory, f"{text_file_name} cannot be read") from error


def get_file_names(generation: int | str) -> list[str]:
    """Return the names of a generation's embedding, text and row files."""
    return [f"vectors-{generation}.f32", f"texts-{generation}.jsonl", f"rows-{generation}.i64"]
