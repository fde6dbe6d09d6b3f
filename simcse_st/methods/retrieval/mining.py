"""The rows of --towers shared: each query with its positives, its hard negatives and any teacher scores."""

import copy
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.util import mine_hard_negatives

from simcse_st.evaluation.retrieval_data import JudgedQuery
from simcse_st.methods.retrieval.targets import scale_teacher_scores
from simcse_st.retrieval.nearest import iter_similarity_rows, select_best_passages
from simcse_st.retrieval.passage_index import PassageIndex
from simcse_st.retrieval.torch_backend import create_torch_encoder

log = logging.getLogger(__name__)

_MAX_POSITIVE_COUNT = 4
_SEARCH_DEPTH = 50
_QUERY_BLOCK_SIZE = 512  # the miner holds the hits of this many queries in memory
# A hit that scores within this fraction of a positive is often relevant too (NV-Retriever, Moreira et al., 2024).
_RELATIVE_MARGIN = 0.05


class MinedQuery(TypedDict):
    """The passages of one query, as rows of the index. `scores` is empty, or has a logit for each of them."""

    positives: list[int]
    negatives: list[int]
    scores: list[float]


def mine_queries(
    index: PassageIndex,
    model: SentenceTransformer,
    queries: Sequence[JudgedQuery],
    negative_count: int,
    teacher: CrossEncoder | None,
    seed: int,
) -> list[MinedQuery]:
    """Choose each query's passages. The data's own negatives come first, then mined ones, and then random ones.

    Args:
        index: The corpus, with the embeddings of `model`.
        model: The base model.
        queries: The training queries.
        negative_count: The number of negatives for each query.
        teacher: Scores the passages. Its scores correct false negatives, so the miner then filters none.
        seed: Seeds the random negatives.
    """
    rng = np.random.default_rng(seed)
    uses_given_scores = teacher is None and all(_has_teacher_scores(query) for query in queries)
    mined_queries = []
    for start in range(0, len(queries), _QUERY_BLOCK_SIZE):
        block = queries[start : start + _QUERY_BLOCK_SIZE]
        embeddings = create_torch_encoder(model, "fp32", role="query")([query.text for query in block], normalize=True)
        block_rows, hit_rows = _select_judged_passages(index, block, embeddings, negative_count)
        if not uses_given_scores:
            margin = None if teacher else _RELATIVE_MARGIN
            hard_negatives = _run_miner(index, model, block, embeddings, block_rows, hit_rows, margin)
        for number, (query, rows) in enumerate(zip(block, block_rows, strict=True)):
            if uses_given_scores:
                rows["negatives"] = np.resize(rows["negatives"], negative_count).tolist()
                documents = index.passage_documents[rows["positives"] + rows["negatives"]]
                scores = np.array([query.teacher_scores[document] for document in documents])
                rows["scores"] = scale_teacher_scores(scores).tolist()
            else:
                _fill_negatives(index, query, rows, hard_negatives[number], negative_count, rng)
        if teacher:
            _add_teacher_scores(index, teacher, block, block_rows)
        mined_queries += block_rows
    return mined_queries


def _has_teacher_scores(query: JudgedQuery) -> bool:
    return len(query.grades) > len(query.positives) and query.grades.keys() <= query.teacher_scores.keys()


def _select_judged_passages(
    index: PassageIndex, queries: Sequence[JudgedQuery], embeddings: np.ndarray, negative_count: int
) -> tuple[list[MinedQuery], np.ndarray]:
    """Return the best passage of each query's judged documents, and the rows of all the queries' best hits."""
    reader = index.reader
    selected_rows = []
    hit_groups: list[Any] = []
    score_rows = iter_similarity_rows(embeddings, reader.embeddings, reader.manifest.similarity)
    for query, scores in zip(queries, score_rows, strict=True):
        judged_rows = []
        for document, grade in query.grades.items():
            if document >= 0:
                rows = index.get_passage_rows(document)
                judged_rows.append((grade, scores[rows].max(), int(rows[scores[rows].argmax()])))
        judged_rows.sort(reverse=True)
        positives = [row for grade, _, row in judged_rows if grade][:_MAX_POSITIVE_COUNT]
        negatives = [row for grade, _, row in judged_rows if not grade][:negative_count]
        selected_rows.append(MinedQuery(positives=positives, negatives=negatives, scores=[]))
        hit_groups += [positives, select_best_passages(scores, index.passage_documents, _SEARCH_DEPTH)]
    return selected_rows, np.unique(np.concatenate(hit_groups))


def _run_miner(
    index: PassageIndex,
    model: SentenceTransformer,
    queries: Sequence[JudgedQuery],
    query_embeddings: np.ndarray,
    selected_rows: list[MinedQuery],
    hit_rows: np.ndarray,
    relative_margin: float | None,
) -> dict[int, list[int]]:
    """Return each query's hard negatives, best first. The miner gets keys for texts, and looks their embeddings up."""

    def look_up_embeddings(embeddings: np.ndarray) -> Any:
        return lambda keys, **options: np.array(embeddings[[int(key[1:]) for key in keys]])

    lookup_model = copy.copy(model)
    lookup_model.encode_query = look_up_embeddings(query_embeddings)
    lookup_model.encode_document = look_up_embeddings(index.reader.embeddings)
    pairs = [
        {"query": f"q{number}", "positive": f"p{row}"}
        for number, rows in enumerate(selected_rows)
        for row in rows["positives"]
    ]
    triplets = mine_hard_negatives(
        Dataset.from_list(pairs),
        lookup_model,
        corpus=[f"p{row}" for row in hit_rows],
        range_max=_SEARCH_DEPTH,
        num_negatives=_SEARCH_DEPTH,
        relative_margin=relative_margin,
        verbose=False,
    ).to_dict()
    negatives = defaultdict(list)
    for query_key, passage_key in zip(triplets["query"], triplets["negative"], strict=True):
        negatives[int(query_key[1:])].append(int(passage_key[1:]))
    return negatives


def _fill_negatives(
    index: PassageIndex,
    query: JudgedQuery,
    rows: MinedQuery,
    hard_negatives: list[int],
    negative_count: int,
    rng: np.random.Generator,
) -> None:
    """No passage of a relevant document is a negative, unless the query is relevant to the whole sample."""
    random_rows = rng.integers(len(index.passage_documents), size=_SEARCH_DEPTH + negative_count).tolist()
    candidates = dict.fromkeys(rows["negatives"] + hard_negatives + random_rows)
    negatives = [row for row in candidates if not query.grades.get(index.passage_documents[row])]
    rows["negatives"] = np.resize(negatives or random_rows, negative_count).tolist()


def _add_teacher_scores(
    index: PassageIndex, teacher: CrossEncoder, queries: Sequence[JudgedQuery], selected_rows: list[MinedQuery]
) -> None:
    passage_lists = [index.read_passages(rows["positives"] + rows["negatives"]) for rows in selected_rows]
    pairs = [(query.text, text) for query, texts in zip(queries, passage_lists, strict=True) for text in texts]
    log.info("The teacher is scoring %s passages.", f"{len(pairs):,}")
    logits = iter(teacher.predict(pairs, activation_fn=torch.nn.Identity(), show_progress_bar=False).tolist())
    for rows, texts in zip(selected_rows, passage_lists, strict=True):
        rows["scores"] = [next(logits) for _ in texts]


def build_mined_dataset(
    index: PassageIndex, queries: Sequence[JudgedQuery], mined_queries: list[MinedQuery], epoch_count: int
) -> Dataset:
    """Build a row for each query and epoch, which takes its positives in turn.

    Returns:
        With teacher scores, the columns `query`, `positive`, every `negative_N` and `label`, the scores. Otherwise
        `query`, `positive` and `negative_1`, which takes the negatives in turn.
    """
    records = []
    for query, mined in zip(queries, mined_queries, strict=True):
        positives = index.read_passages(mined["positives"])
        negatives = index.read_passages(mined["negatives"])
        scores = mined["scores"]
        for epoch in range(epoch_count):
            positive_index = epoch % len(positives)
            record: dict[str, Any] = {"query": query.text, "positive": positives[positive_index]}
            row_negatives = negatives if scores else [negatives[epoch % len(negatives)]]
            record |= {f"negative_{number}": text for number, text in enumerate(row_negatives, 1)}
            if scores:
                record["label"] = [scores[positive_index], *scores[len(positives) :]]
            records.append(record)
    return Dataset.from_list(records)
