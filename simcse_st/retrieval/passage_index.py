"""A fixed corpus as a search index, for training and evaluation. Its texts and embeddings stay on the disk."""

import copy
import hashlib
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer

from simcse_st.choices import Precision
from simcse_st.encoding.bulk_encoder import CHUNK_SIZE, copy_to_host
from simcse_st.models.fingerprint import Fingerprint, find_fingerprint_mismatch
from simcse_st.models.loading import copy_leading_modules
from simcse_st.modules.pooling import is_embedding_transform
from simcse_st.modules.towers import extract_tower
from simcse_st.retrieval.chunking import TextChunker
from simcse_st.retrieval.store.database import DocumentRecord, hash_content
from simcse_st.retrieval.store.directory import IndexDirectory
from simcse_st.retrieval.store.manifest import EmbeddingConfig
from simcse_st.retrieval.store.reader import IndexReader
from simcse_st.retrieval.torch_backend import create_torch_encoder

log = logging.getLogger(__name__)


class PassageIndex:
    """The passages of a corpus, with their keywords and one model's embeddings. A document's id is its index.

    Args:
        documents: The column `text`.
        digest: The content digest of `documents`.
        chunking: Whether long documents are split as `index` splits them. Otherwise the model truncates them.

    Attributes:
        reader: The stored index, once `open` has been called.
        passage_documents: The document index of each passage, of shape [passage_count].
        first_rows: Each document's first passage, followed by the passage count, of shape [document_count + 1].
    """

    reader: IndexReader
    passage_documents: np.ndarray
    first_rows: np.ndarray

    def __init__(self, documents: Dataset, digest: str, chunking: bool = True) -> None:
        self.documents = documents
        self.digest = digest
        self.chunking = chunking
        self._module_count = 0  # of the model that computed the stored embeddings

    def open(self, model: SentenceTransformer, cache_directory: Path | None = None) -> None:
        """Chunk and embed the corpus in fp32, unless `cache_directory` holds the result. None is a temporary one."""
        if cache_directory is None:
            self._temporary_directory = tempfile.TemporaryDirectory()
            cache_directory = Path(self._temporary_directory.name)
        model = extract_tower(model, "document")
        fingerprint = Fingerprint.from_model(model)
        similarity = model.similarity_fn_name
        key = [self.digest, self.chunking, similarity, fingerprint.weights, fingerprint.tokenizer, fingerprint.prompts]
        store = IndexDirectory(cache_directory / f"corpus-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}")
        if store.contains_index() and not find_fingerprint_mismatch(
            store.get_reader().manifest.fingerprint, fingerprint
        ):
            log.info("Reusing the stored embeddings of %s documents.", f"{len(self.documents):,}")
        else:
            config = EmbeddingConfig(model=None, similarity=similarity, fingerprint=fingerprint)
            self._write_index(store, config, model)
        self.reader = store.get_reader()
        with self.reader.open_snapshot():
            first_rows, self.passage_documents = np.unique(self.reader.document_numbers, return_inverse=True)
        self.first_rows = np.append(first_rows, len(self.passage_documents))
        self._module_count = len(model)

    def _write_index(self, store: IndexDirectory, config: EmbeddingConfig, model: SentenceTransformer) -> None:
        log.info("Embedding %s documents.", f"{len(self.documents):,}")
        chunker = TextChunker(model)
        encoder = create_torch_encoder(model, "fp32", role="document")
        with store.acquire_write_lock(), store.replace_index(config) as writer:
            for batch in self.documents.iter(CHUNK_SIZE):
                records = []
                for index, text in enumerate(batch["text"], writer.state.documents):
                    spans = chunker.compute_spans(text) if self.chunking else [(0, len(text))]
                    records.append(DocumentRecord(str(index), text, {}, hash_content(text), spans=spans))
                passages = [record.text[start:stop] for record in records for start, stop in record.spans]
                writer.commit_changes(records, encoder.stream(passages, normalize=config.similarity == "cosine"))

    def get_passage_rows(self, document: int) -> np.ndarray:
        """Return the rows of a document's passages."""
        return np.arange(self.first_rows[document], self.first_rows[document + 1])

    def read_passages(self, rows: Iterable[Any]) -> list[str]:
        """Read the texts of the passages at `rows`."""
        passages = []
        document = None
        for row in map(int, rows):
            if document is None or document.number != self.reader.document_numbers[row]:
                document, _ = self.reader.read_passage(row)
            start, stop = document.spans[row - document.number]
            passages.append(document.text[start:stop])
        return passages

    def encode_passages(self, model: SentenceTransformer, rows: Sequence[int], precision: Precision) -> np.ndarray:
        """Encode the passages at `rows` into a memory-mapped array, normalized if the similarity is the cosine."""
        encoder = create_torch_encoder(model, precision, role="document")
        normalize = model.similarity_fn_name == "cosine"
        batches = (self.read_passages(rows[start : start + CHUNK_SIZE]) for start in range(0, len(rows), CHUNK_SIZE))
        return _map_chunks((encoder(batch, normalize=normalize) for batch in batches), len(rows))

    def create_reader(self, model: SentenceTransformer, precision: Precision = "fp32") -> IndexReader:
        """Return a reader with the embeddings of `model`. The stored ones are reused if its document encoder made them.

        The first model opens the index, if nothing else has.
        """
        if not self._module_count:
            self.open(model)
        tower = extract_tower(model, "document")
        head = list(tower)[self._module_count :]
        encoder = copy_leading_modules(tower, self._module_count)
        encoder.truncate_dim = tower.truncate_dim
        manifest = self.reader.manifest
        reader = copy.copy(self.reader)
        reader.manifest = manifest.model_copy(update={"similarity": model.similarity_fn_name})
        if (
            manifest.similarity != model.similarity_fn_name
            or not all(map(_is_linear_projection, head))
            or find_fingerprint_mismatch(manifest.fingerprint, Fingerprint.from_model(encoder))
        ):
            reader.embeddings = self.encode_passages(model, range(len(self.passage_documents)), precision)
        elif head:
            chunks = _project_embeddings(reader.embeddings, head, tower)
            reader.embeddings = _map_chunks(chunks, len(reader.embeddings))
        return reader


def _is_linear_projection(module: Any) -> bool:
    """Such a module commutes with the normalization of the stored embeddings."""
    is_linear = isinstance(getattr(module, "activation_function", None), torch.nn.Identity)
    return is_linear and is_embedding_transform(module) and module.linear.bias is None


def _project_embeddings(embeddings: np.ndarray, head: list[Any], model: SentenceTransformer) -> Iterator[np.ndarray]:
    for start in range(0, len(embeddings), CHUNK_SIZE):
        features = {"sentence_embedding": torch.tensor(embeddings[start : start + CHUNK_SIZE], device=model.device)}
        with torch.no_grad():
            chunk = torch.nn.Sequential(*head)(features)["sentence_embedding"]
        yield copy_to_host(torch.nn.functional.normalize(chunk) if model.similarity_fn_name == "cosine" else chunk)


def _map_chunks(chunks: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """Concatenate float32 chunks in an unlinked temporary file, and map it."""
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            file.write(chunk.tobytes())
        file.flush()
        return np.memmap(file, np.float32, "r").reshape(row_count, -1)
