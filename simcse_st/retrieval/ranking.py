"""Rank documents by embedding similarity, by BM25, or by a hybrid of both.

The constants were tuned on SciFact's training queries, on queries held out of the Banking77 and HWU64 training texts,
and on synthetic identifiers in Banking77's training texts and in STS-B's training sentences mixed with Wikipedia's.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict

import numpy as np

from simcse_st.retrieval.keywords import QueryKeyword, extract_query_identifiers, extract_query_keywords
from simcse_st.retrieval.nearest import iter_similarity_rows, select_best_passages
from simcse_st.retrieval.outline import Outline
from simcse_st.retrieval.store.reader import IndexReader

if TYPE_CHECKING:
    from simcse_st.retrieval.filters import FilterCondition

SearchMode = Literal["hybrid", "vectors", "keywords"]

# BM25 usually has b = 0.75 and an IDF exponent of 1. Passages differ less in length than documents do, and the
# embeddings already account for common words.
_BM25_K1 = 1.2
_BM25_B = 0.4
_IDF_EXPONENT = 1.5
# An embedding represents all of a short message, but not all of a long passage. So the weight of BM25 grows with a
# passage's keyword count, up to _FULL_WEIGHT_LENGTH.
_MIN_KEYWORD_WEIGHT = 0.03
_MAX_KEYWORD_WEIGHT = 0.3
_FULL_WEIGHT_LENGTH = 100
# An identifier, such as E4012, is rare if the passages that contain it are within either limit.
_RARE_IDENTIFIER_MAX_COUNT = 10
_RARE_IDENTIFIER_MAX_FRACTION = 0.01
_MIN_IDENTIFIER_BONUS = 6  # in standard deviations: about the distance of a top hit from the mean
# An identifier gets its full bonus if the query or the passage is this short, and less if both are long.
_SHORT_QUERY_LENGTH = 6
_SHORT_PASSAGE_WEIGHT = 0.1
# Pseudo-relevance feedback: the top documents gain by their similarity to the first one.
_FEEDBACK_CANDIDATE_COUNT = 100
_FEEDBACK_WEIGHT = 0.4
# Reading this many occurrences for each passage of the index takes much less time than scanning the embeddings.
_OCCURRENCE_BUDGET_PER_PASSAGE = 0.2
_MIN_OCCURRENCE_BUDGET = 100_000


class Hit(TypedDict):
    """One search result.

    Attributes:
        id: The document's id.
        text: The whole document, or the path of an image.
        score: The score of its best passage. Higher is better.
        passage: The text of that passage.
        fields: The document's metadata columns (--keep).
        start: In a search for passages, the offset of `passage` in `text`, in characters.
        stop: The offset of its end.
        heading: The headings above it, such as "Guide > Install", or "".
    """

    id: str
    text: str
    score: float
    passage: str
    fields: dict[str, str]
    start: NotRequired[int]
    stop: NotRequired[int]
    heading: NotRequired[str]


def rank_documents(
    reader: IndexReader,
    queries: Sequence[str],
    query_embeddings: np.ndarray,
    mode: SearchMode,
    conditions: Sequence["FilterCondition"],
    top_k: int,
    passages: bool = False,
) -> list[list[Hit]]:
    """Find each query's best documents in one snapshot of the index.

    Args:
        reader: The index.
        queries: The query texts.
        query_embeddings: Their embeddings, of shape [query_count, dimension]. The mode "keywords" ignores them.
        mode: The scoring method.
        conditions: The metadata filters, all of which a document must pass.
        top_k: The maximum number of hits for each query.
        passages: Whether each passage is a hit of its own, and not only the best of each document.

    Returns:
        The hits of each query, best first.
    """
    with reader.open_snapshot():
        if not reader.state.documents:
            return [[] for _ in queries]
        excluded_rows = reader.find_excluded_rows(conditions)
        similarity_rows = iter_similarity_rows(query_embeddings, reader.embeddings, reader.manifest.similarity)
        groups = np.arange(len(reader.document_numbers)) if passages else reader.document_numbers
        select_rows = partial(_select_rows, groups, excluded_rows)
        results = []
        for query in queries:
            scores = _compute_keyword_scores(reader, query) if mode == "keywords" else next(similarity_rows)
            if mode == "hybrid":
                rows = _select_hybrid_rows(reader, query, scores, select_rows, top_k)
            else:
                rows = select_rows(scores, top_k)
            results.append([_build_hit(reader, row, scores[row], passages) for row in rows])
        return results


def _select_rows(groups: np.ndarray, excluded_rows: np.ndarray, scores: np.ndarray, top_k: int) -> np.ndarray:
    scores[excluded_rows] = -np.inf
    return select_best_passages(scores, groups, top_k)


def _build_hit(reader: IndexReader, row: int, score: float, has_location: bool) -> Hit:
    document, passage = reader.read_passage(row)
    fields = {name: document.fields.get(name, "") for name in reader.state.columns}
    hit = Hit(id=document.id, text=document.text, score=float(score), passage=passage, fields=fields)
    if has_location:
        start, stop = document.spans[row - document.number]
        hit.update({"start": start, "stop": stop, "heading": Outline(document.text).get_heading_path(start, stop)})
    return hit


def _compute_keyword_scores(reader: IndexReader, query: str) -> np.ndarray:
    """Return each passage's BM25 score, or minus infinity if it has none of the query's keywords."""
    scores, _ = _compute_bm25(reader, extract_query_keywords(query))
    return np.where(scores > 0, scores, np.float32(-np.inf))


def _select_hybrid_rows(
    reader: IndexReader, query: str, scores: np.ndarray, select_rows: Callable[..., np.ndarray], top_k: int
) -> np.ndarray:
    """Convert `scores` from similarities to hybrid scores in place, and return the best rows."""
    mean, scale = convert_to_hybrid_scores(reader, query, scores)
    rows = select_rows(scores, max(top_k, _FEEDBACK_CANDIDATE_COUNT))
    feedback_rows = rows[:_FEEDBACK_CANDIDATE_COUNT]
    if len(feedback_rows):
        # The top hit describes the topic more fully than the query. Clipping keeps it in first position.
        embeddings = reader.embeddings[feedback_rows]
        (similarities,) = iter_similarity_rows(embeddings[:1], embeddings, reader.manifest.similarity)
        clipped_similarities = np.minimum(similarities, similarities[0])
        scores[feedback_rows] += _FEEDBACK_WEIGHT * scale * np.maximum(clipped_similarities - mean, 0)
    return rows[np.argsort(-scores[rows], kind="stable")[:top_k]]


def convert_to_hybrid_scores(reader: IndexReader, query: str, scores: np.ndarray) -> tuple[float, float]:
    """Standardize the similarities `scores` in place, and add the keyword scores. Return their mean and scale."""
    statistics = _standardize_scores(scores, reader.removed_rows)
    _add_keyword_scores(reader, query, scores)
    return statistics


def _add_keyword_scores(reader: IndexReader, query: str, scores: np.ndarray) -> None:
    """Add each passage's weighted, standardized BM25 score, and a bonus for each rare query identifier in it."""
    keywords = extract_query_keywords(query)
    bm25_scores, rows_by_term = _compute_bm25(reader, _select_keywords_within_postings_limit(reader, keywords))
    # These operations are in place, since copies take measurable time at a million rows.
    weights = np.minimum(reader.passage_lengths, _FULL_WEIGHT_LENGTH)
    weights *= (_MAX_KEYWORD_WEIGHT - _MIN_KEYWORD_WEIGHT) / _FULL_WEIGHT_LENGTH
    weights += _MIN_KEYWORD_WEIGHT
    _standardize_scores(bm25_scores, reader.removed_rows)
    bm25_scores *= weights
    scores += bm25_scores
    max_rare_count = max(_RARE_IDENTIFIER_MAX_COUNT, _RARE_IDENTIFIER_MAX_FRACTION * _count_live_passages(reader))
    for identifier in extract_query_identifiers(query):
        posting_rows = [rows_by_term[keyword[0]] for keyword in identifier if keyword[0] in rows_by_term]
        if not posting_rows:
            continue
        rows = reduce(partial(np.intersect1d, assume_unique=True), posting_rows)
        if len(rows) <= max_rare_count:
            bonus_fractions = np.maximum(_SHORT_QUERY_LENGTH / len(keywords), _SHORT_PASSAGE_WEIGHT / weights[rows])
            bonus = max(_MIN_IDENTIFIER_BONUS, _compute_idf(reader, len(rows)))
            scores[rows] += np.minimum(1, bonus_fractions) * bonus


def _select_keywords_within_postings_limit(reader: IndexReader, keywords: Sequence[QueryKeyword]) -> list[QueryKeyword]:
    """Return the rarest keywords. The most frequent ones are the slowest to read and the least informative."""
    budget = max(_MIN_OCCURRENCE_BUDGET, _OCCURRENCE_BUDGET_PER_PASSAGE * _count_live_passages(reader))
    frequencies = {keyword: sum(map(reader.read_term_frequency, keyword)) for keyword in keywords}
    sorted_keywords = sorted(keywords, key=frequencies.__getitem__)
    cumulative_frequencies = np.cumsum([frequencies[keyword] for keyword in sorted_keywords])
    return sorted_keywords[: np.searchsorted(cumulative_frequencies, budget, side="right")]


def _compute_bm25(reader: IndexReader, keywords: Sequence[QueryKeyword]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the scores, and each keyword's rows by its first term. FTS5's bm25() is slower and not configurable."""
    scores = np.zeros(reader.state.passages, np.float32)
    rows_by_term = {}
    # Relative to the mean length of many short messages, a passage of an article would score almost 0.
    reference_length = max(_FULL_WEIGHT_LENGTH, float(reader.passage_lengths.sum()) / _count_live_passages(reader))
    for keyword in keywords:
        rows, counts = _read_keyword_postings(reader, keyword)
        rows_by_term[keyword[0]] = rows
        if len(rows):
            length_norms = _BM25_K1 * (1 - _BM25_B + _BM25_B * reader.passage_lengths[rows] / reference_length)
            idf_weight = _compute_idf(reader, len(rows)) ** _IDF_EXPONENT
            scores[rows] += idf_weight * counts * (_BM25_K1 + 1) / (counts + length_norms)
    return scores, rows_by_term


def _read_keyword_postings(reader: IndexReader, keyword: QueryKeyword) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted rows that contain any term of `keyword`, and each row's count of its most frequent one."""
    # Most terms are of languages that the index lacks, and a frequency is cheaper to read than an empty posting list.
    postings = [reader.read_postings(term) for term in keyword if reader.read_term_frequency(term)]
    if not postings:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    if len(postings) == 1:
        return postings[0]
    all_rows, all_counts = np.concatenate(postings, axis=1)
    rows, row_indices = np.unique(all_rows, return_inverse=True)
    counts = np.zeros_like(rows)
    np.maximum.at(counts, row_indices, all_counts)  # not a sum: one word can yield two of the terms
    return rows, counts


def _standardize_scores(scores: np.ndarray, removed_rows: np.ndarray) -> tuple[float, float]:
    """Convert the live rows' scores to z-scores in place. Return the subtracted mean and the applied scale."""
    live_count = len(scores) - len(removed_rows)
    scores[removed_rows] = 0
    mean = float(scores.sum()) / live_count
    scores -= mean
    scores[removed_rows] = 0
    standard_deviation = (float(scores @ scores) / live_count) ** 0.5
    scale = 1 / standard_deviation if standard_deviation > 1e-6 else 0  # rounding error must not rank equal rows
    scores *= scale
    return mean, scale


def _count_live_passages(reader: IndexReader) -> int:
    return reader.state.passages - reader.state.removals


def _compute_idf(reader: IndexReader, passage_frequency: int) -> float:
    """Return the inverse document frequency, in the form that is never negative."""
    return float(np.log1p((_count_live_passages(reader) - passage_frequency + 0.5) / (passage_frequency + 0.5)))
