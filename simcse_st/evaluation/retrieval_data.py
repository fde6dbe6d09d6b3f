"""Assembly of one corpus, and of the queries that point into it, from several sources."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from datasets import Dataset, concatenate_datasets

from simcse_st.data.judgments import Judgments, read_judgments
from simcse_st.data.readers import read_documents
from simcse_st.errors import SimCSEError
from simcse_st.evaluation.beir import is_beir_directory, read_beir_queries, require_unique_ids
from simcse_st.evaluation.suite import find_file_by_stem
from simcse_st.retrieval.store.database import hash_content
from simcse_st.runs import DataInfo
from simcse_st.storage.paths import expand_path

_READ_BATCH_SIZE = 8192


@dataclass(frozen=True)
class JudgedQuery:
    """A query with its judgments, by index in the corpus.

    Attributes:
        text: The query.
        grades: The relevance of each judged document, where 0 marks a negative. A negative index stands for a
            document that the corpus lacks, which counts as not retrieved.
        teacher_scores: The scores that the source gives to documents, on any scale.
        own_document: The document that is the query itself, which a ranking excludes as BEIR does.
    """

    text: str
    grades: dict[int, float] = field(default_factory=dict)
    teacher_scores: dict[int, float] = field(default_factory=dict)
    own_document: int | None = None

    @property
    def positives(self) -> list[int]:
        """The relevant documents that the corpus contains."""
        return [document for document, grade in self.grades.items() if grade > 0 and document >= 0]


@dataclass(frozen=True)
class QuerySet:
    """The distinct queries of a source that have a relevant document, with their provenance."""

    queries: list[JudgedQuery]
    info: DataInfo


@dataclass(frozen=True)
class _DocumentSource:
    info: DataInfo
    indices_by_id: dict[str, int]
    has_ids: bool


class CorpusBuilder:
    """Collects the distinct documents of several sources. The texts of document sources stay memory-mapped.

    Args:
        corpus: The value of --corpus, whose ids a table of queries may use.
        corpus_columns: The columns of that source.
        encoding: The character encoding of all files, or None to detect it.
    """

    def __init__(self, corpus: str | Path | None, corpus_columns: Sequence[str], encoding: str | None) -> None:
        self._encoding = encoding
        self._tables: list[Dataset] = []
        self._indices_by_digest: dict[int, int] = {}
        self._sources: dict[str, _DocumentSource] = {}
        self._corpus = self._add_source(corpus, corpus_columns) if corpus else None

    def build_table(self) -> tuple[Dataset, str]:
        """Return the column `text` of all documents so far, and its content digest."""
        digest = hashlib.sha256(json.dumps(list(self._indices_by_digest)).encode()).hexdigest()
        return concatenate_datasets(self._tables), digest

    def add_documents(self, source: str | Path, columns: Sequence[str] = ()) -> DataInfo:
        """Add the documents of a table, a directory of text files or a BEIR directory, and return their provenance."""
        return self._add_source(source, columns).info

    def read_queries(self, source: str | Path, split: str, **read_options: Any) -> QuerySet | None:
        """Read the queries of a source, and add its documents.

        Args:
            source: A table or a BEIR directory.
            split: "train", "validation" or "test", for a source that has several.
            **read_options: `columns` and `flag`, for a table.

        Returns:
            The queries, or None if the source has none for `split`.
        """
        if is_beir_directory(source):
            return self._read_beir_queries(expand_path(source), "dev" if split == "validation" else split)
        if expand_path(source).is_dir():
            return None
        has_corpus = self._corpus is not None
        judgments = read_judgments(source, has_corpus=has_corpus, split=split, encoding=self._encoding, **read_options)
        if judgments is None:
            return None
        if judgments.has_unjudged_documents:
            self._add_source(source, ())
        return _build_query_set(self._merge_rows(judgments), judgments.rows.info)

    def _add_source(self, source: str | Path, columns: Sequence[str]) -> _DocumentSource:
        path = expand_path(source)
        key = str(path.resolve())
        if key in self._sources:
            return self._sources[key]
        is_beir = is_beir_directory(source)
        table_source = find_file_by_stem(path, "corpus") if is_beir else source
        rows = read_documents(table_source, columns=columns, encoding=self._encoding, flag="--corpus-columns")
        ids = rows.table["id"][:]
        info = rows.info
        if is_beir:
            require_unique_ids(path, "corpus", ids)
            info = info.model_copy(update={"name": path.resolve().name})
        indices_by_id: dict[str, int] = {}
        for document_id, index in zip(ids, self._add_texts(rows.table.select_columns("text")), strict=True):
            if indices_by_id.setdefault(document_id, index) != index:
                raise SimCSEError(f"{info.name} gives the id {document_id!r} to different texts: change one of them")
        self._sources[key] = _DocumentSource(info, indices_by_id, rows.has_ids)
        return self._sources[key]

    def _add_texts(self, table: Dataset) -> list[int]:
        """Append the texts that are new, and return the corpus index of each row of `table`."""
        indices: list[int] = []
        new_rows = []
        for batch in table.iter(_READ_BATCH_SIZE):
            for digest in map(hash_content, batch["text"]):
                if digest not in self._indices_by_digest:
                    self._indices_by_digest[digest] = len(self._indices_by_digest)
                    new_rows.append(len(indices))
                indices.append(self._indices_by_digest[digest])
        if new_rows:
            self._tables.append(table.select(new_rows))
        return indices

    def _read_beir_queries(self, directory: Path, split: str) -> QuerySet | None:
        if not any((directory / "qrels").glob(f"{split}.*")):
            return None
        documents = self._add_source(directory, ())
        qrels, texts = read_beir_queries(directory, split, list(documents.indices_by_id), self._encoding)
        queries = []
        for (query_id, grades_by_id), text in zip(qrels.items(), texts, strict=True):
            grades: dict[int, float] = {}
            for number, (document_id, grade) in enumerate(grades_by_id.items(), 1):
                index = documents.indices_by_id.get(document_id, -number)
                grades[index] = max(grade, grades.get(index, 0))
            # Numeric ids of queries and documents often coincide, so a relevant document is never excluded.
            own_document = documents.indices_by_id.get(query_id)
            queries.append(JudgedQuery(text, grades, own_document=None if own_document in grades else own_document))
        info = documents.info.model_copy(update={"kind": "pairs", "split": split, "records": len(qrels), "skipped": {}})
        return _build_query_set(queries, info)

    def _resolve_documents(self, judgments: Judgments) -> dict[str, int]:
        """Return the corpus index of each value in the column `documents`, all of which are ids or all texts."""
        rows = judgments.rows
        values = list(dict.fromkeys(value for documents in rows.table["documents"] for value in documents))
        corpus = self._corpus
        if judgments.id_column_name and not (corpus and corpus.has_ids):
            raise SimCSEError(
                f"the column {judgments.id_column_name!r} of {rows.info.name} holds document ids: pass documents "
                "that have ids as --corpus"
            )
        if corpus and corpus.has_ids:
            unknown_ids = [value for value in values if value not in corpus.indices_by_id]
            if not unknown_ids:
                return corpus.indices_by_id
            # A column of single words holds mistyped ids, which must not become documents.
            has_only_words = not any(" " in value or not value.isascii() for value in unknown_ids)
            if judgments.id_column_name or has_only_words or 2 * len(unknown_ids) <= len(values):
                raise SimCSEError(
                    f"{rows.info.name} names {len(unknown_ids):,} documents that --corpus {corpus.info.name} lacks, "
                    f"such as {unknown_ids[0][:80]!r}: use its ids, such as {next(iter(corpus.indices_by_id))!r}"
                )
        if all(value.lower().endswith((".md", ".txt")) for value in values):
            raise SimCSEError(f"{rows.info.name} names files, such as {values[0]!r}: pass their directory as --corpus")
        return dict(zip(values, self._add_texts(Dataset.from_dict({"text": values})), strict=True))

    def _merge_rows(self, judgments: Judgments) -> list[JudgedQuery]:
        """Merge the rows of each query. A document's highest grade counts."""
        indices_by_value = self._resolve_documents(judgments)
        table = judgments.rows.table
        are_scores_grades = all(score >= 0 and score.is_integer() for scores in table["scores"] for score in scores)
        queries: dict[str, JudgedQuery] = {}
        for row in table:
            query = queries.setdefault(row["query"], JudgedQuery(row["query"]))
            documents = [indices_by_value[value] for value in row["documents"]]
            grades = row["grades"]
            if not grades and are_scores_grades:
                grades = row["scores"]
            else:
                query.teacher_scores.update(zip(documents, row["scores"], strict=False))
            for document, grade in zip(documents, grades, strict=False):
                query.grades[document] = max(grade, query.grades.get(document, 0))
        return [query if query.grades else _grade_by_teacher(query) for query in queries.values()]


def _grade_by_teacher(query: JudgedQuery) -> JudgedQuery:
    best_score = max(query.teacher_scores.values())
    grades = {document: float(score == best_score) for document, score in query.teacher_scores.items()}
    return replace(query, grades=grades)


def _build_query_set(all_queries: list[JudgedQuery], info: DataInfo) -> QuerySet:
    queries = [query for query in all_queries if query.positives]
    if not queries:
        raise SimCSEError(f"{info.name} marks no document as relevant: at least one grade must be greater than 0")
    skipped = dict(info.skipped)
    skipped.pop("documents without a query", None)  # they are in the corpus
    if len(queries) < len(all_queries):
        skipped["queries without a relevant document"] = len(all_queries) - len(queries)
    digest = hashlib.sha256(json.dumps([vars(query) for query in queries]).encode()).hexdigest()
    return QuerySet(queries, info.model_copy(update={"rows": len(queries), "skipped": skipped, "sha256": digest}))
