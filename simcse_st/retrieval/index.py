"""A search index of embeddings and keywords.

Removal and keyword search need no model, so the modules that import torch, datasets or pandas are imported on use.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from simcse_st.choices import Precision, StockPooling
from simcse_st.encoding.protocol import Encoder
from simcse_st.errors import SimCSEError
from simcse_st.models.options import LoadOptions
from simcse_st.retrieval.documents import Documents, Fields
from simcse_st.retrieval.long_documents import count_long_texts, require_short_texts
from simcse_st.retrieval.ranking import Hit, SearchMode, rank_documents
from simcse_st.retrieval.sources import MissingPolicy, SourceCatalog, SourceRequest, describe_location, relocate_source
from simcse_st.retrieval.store.database import DocumentKey, IndexState, Span
from simcse_st.retrieval.store.directory import IndexDirectory
from simcse_st.retrieval.store.manifest import EmbeddingConfig, Manifest, ModelOverrides, is_index
from simcse_st.retrieval.store.writer import IndexWriter
from simcse_st.retrieval.updates import ChangePlan, ChangeSummary
from simcse_st.storage.paths import expand_path

if TYPE_CHECKING:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    from simcse_st.models.loading import ModelSource
    from simcse_st.retrieval.filters import FilterCondition
    from simcse_st.retrieval.index_encoder import IndexModelLoader, LoadedModel

type Reranker = str | Path | CrossEncoder
type QueryEncoderLoader = Callable[[Manifest], Encoder | None]

RERANK_CANDIDATE_COUNT = 100
_QUERY_BATCH_SIZE = 256  # queries in one read transaction, which blocks writers


class Index:
    """Documents with their ids, metadata, keywords and embeddings, in a directory that the first `add` creates.

    The model is loaded and verified on first use; removal and keyword search never load it. Threads may share an
    index, and it sees what other processes commit.

    >>> tickets = Index("tickets", "sentence-transformers/all-MiniLM-L6-v2")
    >>> tickets.add(["My parcel is late.", "Login fails with E4012."], ids=["T-1", "T-2"])
    2
    >>> tickets.search("E4012", top_k=1)[0]["id"]
    'T-2'
    >>> tickets.remove(["T-2"])
    1

    Args:
        directory: The index's directory.
        model: A run directory, a model directory, a Hub model id or a loaded model. An existing index records its
            model, prompts and pooling, so it needs this only if the model has moved.
        query_prompt: The prefix of each query.
        document_prompt: The prefix of each passage.
        pooling: Overrides the model's pooling mode.
        trust_remote_code: Whether the model and rerankers may run their own code.
        allow_pickle: Whether their weights may be stored as a pickle.

    Attributes:
        directory: The index's directory.
        last_changes: The ids that the most recent addition added, changed and removed.
    """

    def __init__(
        self,
        directory: str | Path,
        model: "ModelSource | None" = None,
        *,
        query_prompt: str | None = None,
        document_prompt: str | None = None,
        pooling: StockPooling | None = None,
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        self.directory = Path(directory)
        self.last_changes = ChangeSummary()
        self._store = IndexDirectory(self.directory)
        self._model_source = model
        self._overrides = ModelOverrides(query_prompt=query_prompt, document_prompt=document_prompt, pooling=pooling)
        self._permissions = LoadOptions(trust_remote_code=trust_remote_code, allow_pickle=allow_pickle)
        self._model_loader: IndexModelLoader | None = None
        self._model_loader_lock = threading.Lock()
        self._rerankers: dict[Reranker, CrossEncoder] = {}
        self._load_query_encoder: QueryEncoderLoader = lambda manifest: None
        self._query_encoder_cache: tuple[Manifest | None, Encoder | None] = (None, None)
        if model is None:
            self._store.get_reader()  # without a model, the index must exist already

    def __len__(self) -> int:
        if not self._store.contains_index():
            return 0
        return self._store.get_reader().read_committed_state().documents

    @property
    def model(self) -> "SentenceTransformer":
        """The model, verified against the index's fingerprint if the index exists."""
        if self._store.contains_index():
            return self._get_model_loader().load_verified_model(self._store.get_reader().manifest).model
        return self._load_unverified_model()

    def list_ids(self) -> list[str]:
        """Return the id of every document, sorted. It loads no model."""
        if not self._store.contains_index():
            return []
        return sorted(document.id for document in self._store.get_reader().list_documents())

    def add(
        self,
        texts: Sequence[str],
        ids: Sequence[str] | None = None,
        *,
        fields: Fields | None = None,
        update: bool = False,
        precision: Precision = "fp32",
    ) -> int:
        """Embed and store texts. Those that the index contains already are skipped.

        Args:
            texts: The documents.
            ids: One id for each text. By default the texts are numbered.
            fields: One metadata dictionary for each text. Its values are stored as strings, for `where` and for hits.
            update: Whether to replace a document whose id has a different text or different fields.
            precision: The precision of the forward pass.

        Returns:
            The number of documents that were added or replaced.
        """
        return self._add_documents(Documents.from_texts(texts, ids, fields), precision, update=update)

    def add_source(
        self,
        source: str | Path | Sequence[str],
        *,
        columns: Sequence[str] = (),
        encoding: str | None = None,
        keep: Sequence[str] | None = None,
        update: bool = False,
        remove_missing: bool = False,
        keep_missing: bool = False,
        previous_source: str | Path | None = None,
        overwrite: bool = False,
        precision: Precision = "fp32",
    ) -> int:
        """Embed and store the documents of a source.

        Args:
            source: A file, a Hub dataset, a directory of texts or images, another index, or a list of texts.
            columns: The source's columns, as TEXT, ID TEXT or ID TITLE TEXT.
            encoding: The file's character encoding.
            keep: The metadata columns to store. The default is those that the index stores already.
            update: Whether to mirror the source: replace changed rows, and remove erased texts and deleted files.
            remove_missing: With `update`, remove the rows that the source no longer has.
            keep_missing: With `update`, keep the rows that the source no longer has.
            previous_source: The indexed file or directory of which `source` is a newer export or a moved copy.
            overwrite: Whether to replace the whole index.
            precision: The precision of the forward pass.

        Returns:
            The number of documents that were added or replaced.
        """
        from simcse_st.retrieval.document_loading import load_documents
        from simcse_st.retrieval.source_reading import SourceReader

        missing_policy = _parse_update_flags(update, overwrite, remove_missing, keep_missing)
        if update and not self._store.contains_index():
            raise SimCSEError(
                f"--update requires an existing index, but --out {self.directory} contains none: correct --out"
            )
        is_incremental = self._store.contains_index() and not overwrite
        if previous_source is not None and not is_incremental:
            raise SimCSEError(
                f"--previous-source {previous_source} requires an existing index, and excludes --overwrite"
            )

        def load_model() -> "SentenceTransformer":
            return self.model if is_incremental else self._load_unverified_model()

        def list_stored_documents() -> list[DocumentKey]:
            # An index that is overwritten may be corrupt, and its documents are irrelevant.
            return self._store.get_reader().list_documents() if is_incremental else []

        if not isinstance(source, str | Path):
            if missing_policy != "default" or previous_source is not None:
                raise SimCSEError(
                    "remove_missing, keep_missing and previous_source require a file or directory as source"
                )
            documents = load_documents(source, load_model, keep=keep or ())
            return self._add_documents(documents, precision, update=update, overwrite=overwrite)

        source_record = describe_location(source, self.directory)
        source_record = source_record.model_copy(update={"columns": list(columns), "encoding": encoding})
        request = SourceRequest(source_record, previous_source, missing_policy)
        if is_index(expand_path(source)):
            return self._add_index(expand_path(source), request, keep, precision, update, overwrite)
        state = self._store.get_reader().read_committed_state() if is_incremental else self._read_replaced_state()
        catalog = SourceCatalog(self.directory, state.sources, list_stored_documents)
        source_reader = SourceReader(source, catalog, load_model, keep, state.columns, overwrite)
        documents, request = source_reader.read_source(request, update)
        return self._add_documents(
            documents, precision, update=update, overwrite=overwrite, request=request, inputs=[source]
        )

    def remove(self, ids: Sequence[str]) -> int:
        """Erase documents, with their keywords and embeddings, from the disk.

        Args:
            ids: The documents' ids. If any of them is unknown, nothing is removed.

        Returns:
            The number of documents that were removed.
        """
        requested_ids = [ids] if isinstance(ids, str) else ids
        unique_ids = list(dict.fromkeys(map(str, requested_ids)))
        self._store.get_reader()  # a directory that is not an index must not get a lock file
        with self._store.acquire_write_lock(), self._store.open_writer() as writer:
            records = []
            for document_id in unique_ids:
                record = writer.find_document(document_id)
                if record is None:
                    raise SimCSEError(f"{self.directory} has no id {document_id!r}, so nothing was removed")
                records.append(record)
            writer.commit_changes(removed=records)
        return len(unique_ids)

    def search(
        self,
        query: str,
        top_k: int = 10,
        *,
        mode: SearchMode | None = None,
        where: str | Sequence[str] = (),
        reranker: Reranker | None = None,
        passages: bool = False,
    ) -> list[Hit]:
        """Find the documents that best match a query.

        Args:
            query: Any text that is not blank.
            top_k: The maximum number of hits.
            mode: "hybrid", "vectors" or "keywords". The default is "hybrid" for texts and "vectors" for images.
            where: Conditions on metadata columns, such as "status=open", all of which must be true.
            reranker: A cross-encoder that reorders the best 100 hits and replaces their scores.
            passages: Whether to return the best passages, with their offsets and headings, several to a document.

        Returns:
            The hits, best first.
        """
        return self.search_many([query], top_k, mode=mode, where=where, reranker=reranker, passages=passages)[0]

    def search_many(
        self,
        queries: Sequence[str],
        top_k: int = 10,
        *,
        mode: SearchMode | None = None,
        where: str | Sequence[str] = (),
        reranker: Reranker | None = None,
        passages: bool = False,
    ) -> list[list[Hit]]:
        """Run `search` for each query. The queries share passes over the embeddings, which is much faster.

        Args:
            queries: At least one query.
            top_k: As for `search`.
            mode: As for `search`.
            where: As for `search`.
            reranker: As for `search`.
            passages: As for `search`.

        Returns:
            The hits of each query.
        """
        query_texts = Documents.from_texts(queries).texts
        _validate_search_arguments(query_texts, top_k, mode)
        conditions = _parse_conditions(where)
        reader = self._store.get_reader()
        has_images = reader.manifest.images
        mode = mode or ("vectors" if has_images else "hybrid")
        if has_images and (mode != "vectors" or reranker is not None):
            raise SimCSEError(f"the index {self.directory} contains images: use --mode vectors, without --reranker")
        if mode == "keywords":
            query_embeddings = np.empty((len(query_texts), 0))
        else:
            query_embeddings = self._encode_queries(query_texts, reader.manifest)
        candidate_count = top_k if reranker is None else max(top_k, RERANK_CANDIDATE_COUNT)
        results = []
        for start in range(0, len(query_texts), _QUERY_BATCH_SIZE):
            batch = slice(start, start + _QUERY_BATCH_SIZE)
            results += rank_documents(
                reader, query_texts[batch], query_embeddings[batch], mode, conditions, candidate_count, passages
            )
        if reranker is None:
            return results
        return self._rerank_results(reranker, query_texts, results, top_k)

    def set_query_encoder_loader(self, load_query_encoder: QueryEncoderLoader) -> None:
        """Encode queries with another backend than PyTorch.

        Args:
            load_query_encoder: Returns an encoder that it has verified against the manifest's fingerprint, or None
                for PyTorch. It is called again whenever the manifest changes.
        """
        self._load_query_encoder = load_query_encoder
        self._query_encoder_cache = (None, None)

    def _get_model_loader(self) -> "IndexModelLoader":
        with self._model_loader_lock:
            if self._model_loader is None:
                from simcse_st.retrieval.index_encoder import IndexModelLoader

                self._model_loader = IndexModelLoader(
                    self.directory, self._model_source, self._overrides, self._permissions
                )
            return self._model_loader

    def _load_unverified_model(self) -> "SentenceTransformer":
        loaded_model, _ = self._get_model_loader().load_for_new_index(None)
        return loaded_model.model

    def _encode_queries(self, queries: Sequence[str], manifest: Manifest) -> np.ndarray:
        cached_manifest, encoder = self._query_encoder_cache
        if cached_manifest != manifest:
            encoder = self._load_query_encoder(manifest)
            self._query_encoder_cache = (manifest, encoder)
        if encoder is not None:
            return encoder(queries, normalize=manifest.similarity == "cosine")
        model_loader = self._get_model_loader()
        encoder = model_loader.load_verified_model(manifest).query_encoder
        embeddings = encoder(queries, normalize=manifest.similarity == "cosine")
        if location := model_loader.find_moved_location(manifest):
            self._store.save_model_location(manifest, location)
        return embeddings

    def _rerank_results(
        self, reranker: Reranker, queries: Sequence[str], results: list[list[Hit]], top_k: int
    ) -> list[list[Hit]]:
        from simcse_st.retrieval.rerank import load_reranker, rerank_hits

        if reranker not in self._rerankers:
            self._rerankers[reranker] = load_reranker(reranker, self._permissions)
        cross_encoder = self._rerankers[reranker]
        return [rerank_hits(cross_encoder, query, hits)[:top_k] for query, hits in zip(queries, results, strict=True)]

    def _read_replaced_state(self) -> IndexState:
        with suppress(SimCSEError):  # there is no index, or --overwrite is repairing it
            _, state = self._store.read_settings()
            return state
        return IndexState()

    def _add_index(
        self,
        source_directory: Path,
        request: SourceRequest,
        keep: Sequence[str] | None,
        precision: Precision,
        update: bool,
        overwrite: bool,
    ) -> int:
        """A new index inherits the sources of the one in `source_directory`. An existing one treats it as a table."""
        if request.source.columns or request.source.encoding:
            raise SimCSEError(f"--columns and --encoding apply to files, and {source_directory} is an index: omit them")
        records, previous_config, state = IndexDirectory(source_directory).read_documents()
        documents = Documents.from_records(records, numbered=not state.has_ids, are_images=previous_config.images)
        if unknown_names := [name for name in keep or () if name not in state.columns]:
            stored_names = ", ".join(map(repr, state.columns)) or "none"
            raise SimCSEError(
                f"--keep {unknown_names[0]!r}: the index {source_directory} has no such column "
                f"(available: {stored_names}); pass its original source instead"
            )
        blank_column = [""] * len(documents.ids)
        column_names = state.columns if keep is None else keep
        columns = {name: documents.columns.get(name, blank_column) for name in column_names}
        documents = replace(documents, columns=columns)
        if self._store.contains_index() and not overwrite:
            if source_directory.samefile(self.directory):
                raise SimCSEError(f"the source {source_directory} is the index itself: to re-embed it, use --overwrite")
            table_record = request.source.model_copy(update={"is_directory": False, "numbered": documents.numbered})
            documents = replace(documents, source_keys=())
            request = replace(request, source=table_record)
            return self._add_documents(documents, precision, update=update, request=request)
        sources = [relocate_source(source, source_directory, self.directory) for source in state.sources]
        initial_state = IndexState(last_number=state.last_number, sources=sources)
        return self._add_documents(
            documents, precision, overwrite=overwrite, previous_config=previous_config, initial_state=initial_state
        )

    def _add_documents(
        self,
        documents: Documents,
        precision: Precision,
        *,
        update: bool = False,
        overwrite: bool = False,
        request: SourceRequest | None = None,
        previous_config: EmbeddingConfig | None = None,
        initial_state: IndexState | None = None,
        inputs: Iterable[Any] = (),
    ) -> int:
        def write_documents(writer: IndexWriter, loaded_model: "LoadedModel", config: EmbeddingConfig) -> ChangeSummary:
            plan = ChangePlan(writer, documents, request, update)
            return _embed_and_commit_documents(plan, documents, loaded_model, config, precision)

        if not len(documents.texts) and not (request and update):
            self.last_changes = ChangeSummary()
            return 0
        model_loader = self._get_model_loader()
        if not self._store.contains_index():  # reject an unsuitable model before the directory is created
            loaded_model, _ = model_loader.load_for_new_index(previous_config)
            if loaded_model.is_short_text_model():
                require_short_texts(count_long_texts(documents.texts[:]), len(documents.texts))
        elif overwrite and previous_config is None:
            with suppress(SimCSEError):  # --overwrite also repairs an index that cannot be read
                previous_config, _ = self._store.read_settings()
        model_location = None
        with self._store.acquire_write_lock():
            if overwrite or not self._store.contains_index():
                loaded_model, config = model_loader.load_for_new_index(previous_config)
                config.images = documents.are_images
                with self._store.replace_index(config, inputs) as writer:
                    writer.state = initial_state or writer.state
                    summary = write_documents(writer, loaded_model, config)
            else:
                manifest = self._store.load_current_manifest()
                loaded_model = model_loader.load_verified_model(manifest)
                if manifest.images != documents.are_images:
                    raise SimCSEError(f"--out {self.directory} cannot contain both texts and images: change --out")
                with self._store.open_writer() as writer:
                    summary = write_documents(writer, loaded_model, manifest)
                manifest = self._store.load_current_manifest()  # compaction renames the store
                model_location = model_loader.get_location(manifest)
        if model_location:
            self._store.save_model_location(manifest, model_location)
        self.last_changes = summary
        return len(summary.added_ids) + len(summary.changed_ids)


def _embed_and_commit_documents(
    plan: ChangePlan, documents: Documents, loaded_model: "LoadedModel", config: EmbeddingConfig, precision: Precision
) -> ChangeSummary:
    def split_document(text: str) -> Sequence[Span]:
        return [(0, len(text))] if config.images else loaded_model.chunker.compute_spans(text)

    def encode_passages(passages: Sequence[str]) -> Iterator[np.ndarray]:
        encoder = loaded_model.create_document_encoder(precision, documents.are_images)
        return replace(documents, texts=passages).iter_embeddings(encoder, normalize=config.similarity == "cosine")

    if loaded_model.is_short_text_model():
        plan.require_short_texts()
    return plan.commit_changes(split_document, encode_passages)


def _validate_search_arguments(queries: Sequence[str], top_k: int, mode: SearchMode | None) -> None:
    if top_k < 1:
        raise SimCSEError(f"--top-k {top_k} must be at least 1")
    if not queries or not all(query.strip() for query in queries):
        raise SimCSEError("query is blank or missing: pass a query that contains text")
    if mode not in (None, *get_args(SearchMode)):
        raise SimCSEError(f"mode={mode!r} must be one of {', '.join(get_args(SearchMode))}")


def _parse_conditions(where: str | Sequence[str]) -> list["FilterCondition"]:
    expressions = [where] if isinstance(where, str) else list(where)
    if not expressions:
        return []
    from simcse_st.retrieval.filters import FilterCondition

    return [FilterCondition.from_string(expression) for expression in expressions]


def _parse_update_flags(update: bool, overwrite: bool, remove_missing: bool, keep_missing: bool) -> MissingPolicy:
    if update and overwrite:
        raise SimCSEError("--update and --overwrite are mutually exclusive: choose one")
    if remove_missing and keep_missing:
        raise SimCSEError("--remove-missing and --keep-missing are mutually exclusive: choose one")
    if not (remove_missing or keep_missing):
        return "default"
    policy: MissingPolicy = "remove" if remove_missing else "keep"
    if not update:
        raise SimCSEError(f"--{policy}-missing requires --update")
    return policy
