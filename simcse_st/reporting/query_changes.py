"""The report on a retrieval model: its scores, and the queries that gained and lost against the base model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

from simcse_st.evaluation.evaluator import EvaluationResult
from simcse_st.evaluation.retrieval import RetrievalEvaluator

_MAX_LISTED_QUERY_COUNT = 20


@dataclass(frozen=True)
class QueryChange:
    """One query's nDCG@10 under the base model and under the evaluated model, with its most relevant document."""

    query: str
    document: str
    base_ndcg: float
    model_ndcg: float


def compare_queries(
    evaluator: RetrievalEvaluator, models: dict[str, SentenceTransformer]
) -> tuple[dict[str, EvaluationResult], dict[str, Any]]:
    """Search with each model.

    Args:
        evaluator: The queries and the corpus.
        models: The evaluated model and then any base model, by display name.

    Returns:
        The result of each model. With a base model, also the number of queries and the largest changes under the keys
        "gained" and "lost".
    """
    values = {name: evaluator.compute_query_metrics(model) for name, model in models.items()}
    results = {name: evaluator.aggregate_query_metrics(model_values) for name, model_values in values.items()}
    if len(models) == 1:
        return results, {}
    model_ndcgs, base_ndcgs = (model_values[evaluator.metric.name] for model_values in values.values())

    def build_change(index: int) -> QueryChange:
        query = evaluator.queries[index]
        document = evaluator.index.documents[max(query.positives, key=query.grades.__getitem__)]["text"]
        return QueryChange(query.text, document, base_ndcgs[index], model_ndcgs[index])

    changes = {}
    for direction, gains in (("gained", model_ndcgs - base_ndcgs), ("lost", base_ndcgs - model_ndcgs)):
        indices = np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > 0)]
        changes[direction] = (len(indices), [build_change(index) for index in indices[:_MAX_LISTED_QUERY_COUNT]])
    return results, changes
