"""Retrieval metrics on a data set in the BEIR layout, computed as BEIR and trec_eval compute them."""

import copy
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from sentence_transformers import SentenceTransformer

from simcse_st.choices import Precision
from simcse_st.data.readers import read_documents
from simcse_st.encoding.bulk_encoder import BulkEncoder
from simcse_st.errors import SimCSEError, summarize_error
from simcse_st.evaluation.evaluator import EvaluationResult, Evaluator
from simcse_st.evaluation.suite import find_file_by_stem
from simcse_st.modules.towers import get_text_route
from simcse_st.runs import Figure, Metric
from simcse_st.similarity import find_top_k, select_top_k
from simcse_st.storage.paths import expand_path

# Relevance grades by query id and then by document id.
Qrels = dict[str, dict[str, float]]

RETRIEVAL_DEPTH = 100
NDCG_CUTOFF = 10
_RANK_DISCOUNTS = 1 / np.log2(np.arange(2, NDCG_CUTOFF + 2))

RETRIEVAL_METRIC = Metric(
    figures={
        "ndcg@10": Figure(title="nDCG@10"),
        "recall@10": Figure(title="Recall@10"),
        "recall@100": Figure(title="Recall@100"),
        "documents": Figure(title="Documents", digits=0),
    },
    unit="queries",
    meaning="nDCG@10 rewards putting the most relevant documents first among ten hits. Recall is the percentage of "
    "the relevant documents that are found among so many hits. Higher is better.",
    hub_task="text-retrieval",
)


def is_beir_directory(source: str | Path) -> bool:
    """Return whether `source` is a local directory that has a `qrels` subdirectory."""
    return (expand_path(source) / "qrels").is_dir()


class BeirEvaluator(Evaluator):
    """Computes nDCG@10 (the primary metric), Recall@10 and Recall@100, each multiplied by 100.

    A document's gain is its relevance grade. A document that has the query's id is the query itself, and is excluded
    from the ranking.

    Args:
        directory: Holds `corpus.*`, `queries.*` and `qrels/SPLIT.tsv`.
        split: The stem of the qrels file.
        name: A prefix for the metric names.
        encoding: The character encoding of the corpus and the queries, or None to detect it.
    """

    metric = RETRIEVAL_METRIC

    def __init__(self, directory: Path, split: str = "test", name: str = "", encoding: str | None = None) -> None:
        super().__init__(name)
        corpus = read_documents(find_file_by_stem(directory, "corpus"), encoding=encoding)
        corpus_ids = corpus.table["id"][:]
        require_unique_ids(directory, "corpus", corpus_ids)
        self.qrels, self.queries = read_beir_queries(directory, split, corpus_ids, encoding)
        self.document_ids = np.array(corpus_ids, object)
        self.documents = corpus.table["text"]

        digest = hashlib.sha256(json.dumps([corpus.info.sha256, self.queries, self.qrels]).encode()).hexdigest()
        self.info = corpus.info.model_copy(update={"name": directory.absolute().name, "split": split, "sha256": digest})

    @property
    def sentences(self) -> list[str]:
        """The distinct query texts."""
        return list(dict.fromkeys(self.queries))

    @property
    def text_columns(self) -> list[Sequence[str]]:
        """The query texts, as the only column. A row is a query."""
        return [self.queries]

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return an evaluator of the queries at `indices`, against the whole corpus."""
        query_ids = list(self.qrels)
        subset = copy.copy(self)
        subset.qrels = {query_ids[index]: self.qrels[query_ids[index]] for index in indices}
        subset.queries = [self.queries[index] for index in indices]
        return subset

    def evaluate_model(self, model: SentenceTransformer, precision: Precision = "fp32") -> EvaluationResult:
        """Retrieve documents for each query by the similarity function of `model`, and average the queries' metrics."""
        top_indices = self._retrieve_top_documents(model, precision)
        query_metrics = []
        for (query_id, grades), document_indices in zip(self.qrels.items(), top_indices, strict=True):
            ranked_ids = [document_id for document_id in self.document_ids[document_indices] if document_id != query_id]
            query_metrics.append(compute_query_metrics(ranked_ids, grades))
        ndcgs, recalls_at_10, recalls_at_100 = 100 * np.array(query_metrics).T
        recalls = {"recall@10": recalls_at_10.mean(), "recall@100": recalls_at_100.mean()}
        return self.aggregate_row_scores(ndcgs, **recalls, documents=len(self.document_ids))

    def _retrieve_top_documents(self, model: SentenceTransformer, precision: Precision) -> np.ndarray:
        """Return document indices of shape [query_count, top_k], in descending order of similarity."""
        top_k = RETRIEVAL_DEPTH + 1  # one hit may be the query itself
        query_embeddings = BulkEncoder(model, precision, get_text_route(model, "query"))(self.queries)
        document_encoder = BulkEncoder(model, precision, get_text_route(model, "document"))
        top_scores = np.empty((len(query_embeddings), 0), np.float32)
        top_indices = np.empty((len(query_embeddings), 0), np.int64)
        chunk_start = 0
        for chunk_embeddings in document_encoder.stream(self.documents):
            scores, indices = find_top_k(query_embeddings, chunk_embeddings, top_k, model.similarity_fn_name)
            candidate_indices = np.hstack([top_indices, chunk_start + indices])
            top_scores, selected_columns = select_top_k(np.hstack([top_scores, scores]), top_k)
            top_indices = np.take_along_axis(candidate_indices, selected_columns, axis=1)
            chunk_start += len(chunk_embeddings)
        return top_indices


def read_beir_queries(
    directory: Path, split: str, corpus_ids: Sequence[str], encoding: str | None
) -> tuple[Qrels, list[str]]:
    """Read the judgments in `qrels/SPLIT.tsv` and the text of each of their queries, and check their ids."""
    queries = read_documents(find_file_by_stem(directory, "queries"), encoding=encoding)
    qrels = _read_qrels(find_file_by_stem(directory / "qrels", split))
    require_unique_ids(directory, "queries", queries.table["id"][:])
    query_texts_by_id = dict(zip(queries.table["id"][:], queries.table["text"][:], strict=True))
    if missing_query_ids := qrels.keys() - query_texts_by_id.keys():
        raise SimCSEError(
            f"{directory}/qrels has query-id {min(missing_query_ids)!r}, which is not in the queries file: "
            "add the query, or remove its qrels rows"
        )
    _require_relevant_documents(directory, corpus_ids, qrels)
    return qrels, [query_texts_by_id[query_id] for query_id in qrels]


def compute_query_metrics[Id](ranked_ids: Sequence[Id], grades: dict[Id, float]) -> tuple[float, float, float]:
    """Return one query's nDCG@10, Recall@10 and Recall@100, each in [0, 1]."""
    gains = np.array([grades.get(document_id, 0) for document_id in ranked_ids])
    ideal_gains = np.sort(list(grades.values()))[::-1]
    relevant_count = sum(map(bool, grades.values()))
    ndcg = _compute_dcg(gains) / (_compute_dcg(ideal_gains) or 1)
    recall_at_10 = int(np.count_nonzero(gains[:10])) / max(relevant_count, 1)
    recall_at_100 = int(np.count_nonzero(gains[:RETRIEVAL_DEPTH])) / max(relevant_count, 1)
    return ndcg, recall_at_10, recall_at_100


def _compute_dcg(gains: np.ndarray) -> float:
    return float(gains[:NDCG_CUTOFF] @ _RANK_DISCOUNTS[: len(gains)])


def require_unique_ids(directory: Path, file_stem: str, ids: Sequence[str]) -> None:
    """Raise `SimCSEError` if the `ids` of a BEIR directory's file are not distinct."""
    id_index = pd.Index(ids)
    if id_index.has_duplicates:
        duplicate_id = id_index[id_index.duplicated()][0]
        raise SimCSEError(f"{directory}/{file_stem} has id {duplicate_id!r} more than once: give each row a unique id")


def _require_relevant_documents(directory: Path, corpus_ids: Sequence[str], qrels: Qrels) -> None:
    """Raise if the corpus lacks more than half of the relevant documents, which indicates mismatched ids.

    Published data sets lack a few relevant documents. Those count as not retrieved.
    """
    relevant_ids: set[str] = set()
    for grades in qrels.values():
        relevant_ids.update(document_id for document_id, grade in grades.items() if grade)
    missing_ids = relevant_ids.difference(corpus_ids)
    if 2 * len(missing_ids) > len(relevant_ids):
        raise SimCSEError(
            f"{directory}/corpus lacks {len(missing_ids):,} of the {len(relevant_ids):,} documents that qrels marks as "
            f"relevant, such as {min(missing_ids)!r}: make corpus-id match the corpus's ids, such as {corpus_ids[0]!r}"
        )


def _read_qrels(path: Path) -> Qrels:
    qrels: Qrels = {}
    try:
        table = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)
        for query_id, document_id, grade in table[["query-id", "corpus-id", "score"]].itertuples(index=False):
            qrels.setdefault(query_id, {})[document_id] = max(0.0, float(grade))
    except (KeyError, ValueError) as error:
        raise SimCSEError(
            f"{path} must have the tab-separated columns query-id, corpus-id and score ({summarize_error(error)})"
        ) from None
    if not any(any(grades.values()) for grades in qrels.values()):
        raise SimCSEError(f"{path} marks no document as relevant: at least one row must have score > 0")
    return qrels
