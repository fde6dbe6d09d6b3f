"""Retrieval metrics over a chunked corpus, beside BM25 and hybrid search. A document scores as its best passage."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sentence_transformers import SentenceTransformer

from simcse_st.choices import Precision
from simcse_st.errors import SimCSEError
from simcse_st.evaluation import bootstrap
from simcse_st.evaluation.beir import NDCG_CUTOFF, RETRIEVAL_DEPTH, RETRIEVAL_METRIC, compute_query_metrics
from simcse_st.evaluation.evaluator import EvaluationResult, EvaluationTask, Evaluator
from simcse_st.evaluation.retrieval_data import CorpusBuilder, JudgedQuery, QuerySet
from simcse_st.retrieval.nearest import iter_similarity_rows, select_best_passages
from simcse_st.retrieval.passage_index import PassageIndex
from simcse_st.retrieval.ranking import SearchMode, rank_documents
from simcse_st.retrieval.store.reader import IndexReader
from simcse_st.retrieval.torch_backend import create_torch_encoder
from simcse_st.runs import Figure, Metric, Score

MIN_SUBSET_SIZE = 10  # queries; a bootstrap interval from fewer is unreliable
UNSEEN_SUBSET = "whose documents no training query pointed to"
_POOL_DEPTH = 20  # the base model's best passages for each query, among which checkpoints are compared
_SEARCH_MODE_TITLES: dict[SearchMode, str] = {"keywords": "BM25", "hybrid": "Hybrid"}


def build_retrieval_metric(truncated_dimensions: Sequence[int]) -> Metric:
    """Return the BEIR metrics, with nDCG@10 for each search mode and for each of `truncated_dimensions`."""
    figures = dict(RETRIEVAL_METRIC.figures)
    document_figure = figures.pop("documents")
    figures |= {f"ndcg@10_{size}": Figure(title=f"nDCG@10, {size} dimensions") for size in truncated_dimensions}
    figures |= {f"ndcg@10_{mode}": Figure(title=f"{title} nDCG@10") for mode, title in _SEARCH_MODE_TITLES.items()}
    meaning = f"{RETRIEVAL_METRIC.meaning} BM25 uses keywords and no model. Hybrid search combines it with the model."
    return RETRIEVAL_METRIC.model_copy(update={"figures": figures | {"documents": document_figure}, "meaning": meaning})


class RetrievalEvaluator(Evaluator):
    """Scores how well a model retrieves each query's documents from a corpus.

    Args:
        queries: The queries with their judgments.
        index: The corpus.
        name: A prefix for the metric names.
        truncated_dimensions: Further embedding sizes to score. Checkpoints are selected by the mean over all sizes.

    Attributes:
        seen_documents: The documents that training queries point to. If set, the other queries are also scored apart.
    """

    def __init__(
        self,
        queries: Sequence[JudgedQuery],
        index: PassageIndex,
        name: str = "",
        truncated_dimensions: Sequence[int] = (),
    ) -> None:
        self.metric = build_retrieval_metric(truncated_dimensions)
        super().__init__(name)
        self.queries = queries
        self.index = index
        self.truncated_dimensions = truncated_dimensions
        self.seen_documents: set[int] = set()
        self._frozen_embeddings: np.ndarray | None = None
        self._pool_rows: np.ndarray | None = None

    @property
    def sentences(self) -> list[str]:
        """The text of each query."""
        return [query.text for query in self.queries]

    @property
    def text_columns(self) -> list[Sequence[str]]:
        """The query texts, as the only column. The corpus is known in training, so a document is never a leak."""
        return [self.sentences]

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return an evaluator of the queries at `indices`, against the whole corpus."""
        subset = copy.copy(self)
        subset.queries = [self.queries[index] for index in indices]
        return subset

    def freeze_passages(self, passage_embeddings: np.ndarray) -> None:
        """Make checkpoint selection treat a model as a query encoder only, and search `passage_embeddings`."""
        self._frozen_embeddings = passage_embeddings

    def restrict_passages(self, base_model: SentenceTransformer) -> None:
        """Make checkpoint selection encode only the relevant documents and the best hits of `base_model`."""
        reader = self.index.reader
        query_embeddings = self._encode_queries(base_model, "fp32")
        row_groups = [self.index.get_passage_rows(document) for query in self.queries for document in query.positives]
        for scores in iter_similarity_rows(query_embeddings, reader.embeddings, reader.manifest.similarity):
            row_groups.append(select_best_passages(scores, self.index.passage_documents, _POOL_DEPTH))
        self._pool_rows = np.unique(np.concatenate(row_groups))

    def compute_primary_metric(self, model: SentenceTransformer, precision: Precision = "fp32") -> float:
        """Return the mean of `compute_selection_scores`."""
        return float(self.compute_selection_scores(model, precision).mean())

    def compute_selection_scores(self, model: SentenceTransformer, precision: Precision = "fp32") -> np.ndarray:
        """Return each query's nDCG@10, averaged over the embedding sizes, without encoding the whole corpus."""
        passage_documents = self.index.passage_documents
        if self._frozen_embeddings is not None:
            passage_embeddings = self._frozen_embeddings
        else:
            assert self._pool_rows is not None, "call freeze_passages or restrict_passages first"
            passage_embeddings = self.index.encode_passages(model, self._pool_rows.tolist(), precision)
            passage_documents = passage_documents[self._pool_rows]
        query_embeddings = self._encode_queries(model, precision)
        ndcgs = []
        for dimension in (None, *self.truncated_dimensions):
            score_rows = _iter_scores(query_embeddings, passage_embeddings, model.similarity_fn_name, dimension)
            ndcgs.append(self._score_rankings(_iter_rankings(score_rows, passage_documents))[:, 0])
        return np.mean(ndcgs, axis=0)

    def evaluate_model(self, model: SentenceTransformer, precision: Precision = "fp32") -> EvaluationResult:
        """Search the whole corpus with `model`, with BM25, and with both."""
        return self.aggregate_query_metrics(self.compute_query_metrics(model, precision))

    def compute_query_metrics(self, model: SentenceTransformer, precision: Precision = "fp32") -> dict[str, np.ndarray]:
        """Return each query's value of each metric, by the metric's name."""
        reader = self.index.create_reader(model, precision)
        query_embeddings = self._encode_queries(model, precision)
        values = {}
        for dimension in (None, *self.truncated_dimensions):
            score_rows = _iter_scores(query_embeddings, reader.embeddings, model.similarity_fn_name, dimension)
            metrics = self._score_rankings(_iter_rankings(score_rows, self.index.passage_documents))
            if dimension:
                values[f"ndcg@10_{dimension}"] = metrics[:, 0]
            else:
                values |= dict(zip(("ndcg@10", "recall@10", "recall@100"), metrics.T, strict=True))
        for mode in _SEARCH_MODE_TITLES:
            values[f"ndcg@10_{mode}"] = self._score_rankings(self._search_index(reader, query_embeddings, mode))[:, 0]
        return values

    def aggregate_query_metrics(self, values: dict[str, np.ndarray]) -> EvaluationResult:
        """Average the result of `compute_query_metrics`, and also over the queries whose documents are all unseen."""
        result = self._aggregate_rows(values, np.ones(len(self.queries), bool))
        is_unseen = np.array([self.seen_documents.isdisjoint(query.positives) for query in self.queries])
        if not self.seen_documents or is_unseen.sum() < MIN_SUBSET_SIZE:
            return result
        return replace(result, subsets={UNSEEN_SUBSET: self._aggregate_rows(values, is_unseen)})

    def _aggregate_rows(self, values: dict[str, np.ndarray], mask: np.ndarray) -> EvaluationResult:
        means: dict[str, float | None] = {name: float(column[mask].mean()) for name, column in values.items()}
        score = Score(metric=self.metric, count=mask.sum(), values=means | {"documents": len(self.index.documents)})
        groups = None if self.row_groups is None else self.row_groups[mask]
        return EvaluationResult(score, bootstrap.bootstrap_mean(values[self.metric.name][mask], groups))

    def _encode_queries(self, model: SentenceTransformer, precision: Precision) -> np.ndarray:
        encoder = create_torch_encoder(model, precision, role="query")
        return encoder(self.sentences, normalize=model.similarity_fn_name == "cosine")

    def _search_index(self, reader: IndexReader, query_embeddings: np.ndarray, mode: SearchMode) -> list[list[int]]:
        results = rank_documents(reader, self.sentences, query_embeddings, mode, (), NDCG_CUTOFF + 1)
        return [[int(hit["id"]) for hit in hits] for hits in results]

    def _score_rankings(self, rankings: Any) -> np.ndarray:
        """Return nDCG@10, Recall@10 and Recall@100 for each query's ranked documents, of shape [query_count, 3]."""
        metrics = []
        for query, ranking in zip(self.queries, rankings, strict=True):
            documents = [document for document in ranking if document != query.own_document]
            metrics.append(compute_query_metrics(documents, query.grades))
        return 100 * np.array(metrics)


def _iter_scores(
    query_embeddings: np.ndarray, passage_embeddings: np.ndarray, similarity: Any, dimension: int | None
) -> Iterator[np.ndarray]:
    """Yield each query's passage scores from the first `dimension` components, without copying the embeddings."""
    passages = passage_embeddings[:, :dimension]
    score_rows = iter_similarity_rows(query_embeddings[:, :dimension], passages, similarity)
    if dimension is None or similarity != "cosine":
        return score_rows
    norms = np.sqrt(np.einsum("ij,ij->i", passages, passages)).clip(min=1e-30)
    return (scores / norms for scores in score_rows)


def _iter_rankings(score_rows: Iterator[np.ndarray], passage_documents: np.ndarray) -> Iterator[list[int]]:
    for scores in score_rows:
        # One hit may be the query itself.
        yield passage_documents[select_best_passages(scores, passage_documents, RETRIEVAL_DEPTH + 1)].tolist()


def require_queries(builder: CorpusBuilder, source: str | Path, split: str, name: str, **options: Any) -> QuerySet:
    """Read queries as `CorpusBuilder.read_queries` does, and raise `SimCSEError` if the flag `name` gave none."""
    query_set = builder.read_queries(source, split, **options)
    if query_set is None:
        raise SimCSEError(
            f"{name} {source} has no {split} queries: pass a table of queries and their documents, or a BEIR directory"
        )
    return query_set


def read_retrieval_task(
    source: str | Path, corpus: str | Path | None, columns: Sequence[str], encoding: str | None, chunking: bool = True
) -> EvaluationTask:
    """Read the queries of --data, to be searched for among their own documents and those of `corpus`."""
    builder = CorpusBuilder(corpus, (), encoding)
    query_set = require_queries(builder, source, "test", "--data", columns=columns)
    index = PassageIndex(*builder.build_table(), chunking)
    return EvaluationTask(query_set.info, RetrievalEvaluator(query_set.queries, index))
