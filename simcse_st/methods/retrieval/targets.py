"""The target distribution of each training query over the passages: its labels, mixed with hybrid search's ranking."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import softmax
from sentence_transformers import SentenceTransformer
from tqdm import tqdm

from simcse_st.evaluation.retrieval_data import JudgedQuery
from simcse_st.retrieval.nearest import iter_similarity_rows
from simcse_st.retrieval.passage_index import PassageIndex
from simcse_st.retrieval.ranking import convert_to_hybrid_scores
from simcse_st.retrieval.torch_backend import create_torch_encoder
from simcse_st.similarity import select_top_k

CANDIDATE_COUNT = 128
_MAX_LABELED_CANDIDATE_COUNT = 96
_MAX_PASSAGES_PER_POSITIVE = 4
_POSTINGS_CACHE_SIZE = 2048
_FREQUENCY_CACHE_SIZE = 2**17
# The temperatures divide scores that are standardized over the corpus.
_PASSAGE_TEMPERATURE = 1.0
_HYBRID_TEMPERATURE = 0.5
_SOURCE_SIMILARITY_WEIGHT = 0.6  # relative to a pseudo-query's own similarity
_TEACHER_SCORE_SCALE = 2.0  # the standard deviation of a query's scores before the softmax


@dataclass(frozen=True)
class Targets:
    """Two sparse distributions for each query. Each array has shape [query_count, candidate_count].

    Attributes:
        candidates: Distinct passage rows: the labeled ones, and then the best ones of hybrid search.
        label_probabilities: The distribution of the labels. A pseudo-query's label is its source passage.
        hybrid_probabilities: The distribution of hybrid search with the base model.
    """

    candidates: np.ndarray
    label_probabilities: np.ndarray
    hybrid_probabilities: np.ndarray

    def mix_probabilities(self, label_weight: float) -> np.ndarray:
        """Return the mixture of the two distributions in which the labels have `label_weight`."""
        return label_weight * self.label_probabilities + (1 - label_weight) * self.hybrid_probabilities


def compute_targets(
    index: PassageIndex,
    model: SentenceTransformer,
    texts: Sequence[str],
    labels: Sequence[JudgedQuery] | np.ndarray,
) -> Targets:
    """Search the corpus for each text, with memory that is linear in the passage count.

    Args:
        index: The corpus, with the embeddings of `model`.
        model: The base model.
        texts: The queries or the pseudo-queries.
        labels: The judgments of each query, or the source passage of each pseudo-query.
    """
    # The index does not change, and reading postings takes most of a search's time.
    reader: Any = copy.copy(index.reader)
    reader.read_postings = lru_cache(_POSTINGS_CACHE_SIZE)(reader.read_postings)
    reader.read_term_frequency = lru_cache(_FREQUENCY_CACHE_SIZE)(reader.read_term_frequency)
    similarity = reader.manifest.similarity
    shape = (len(texts), min(CANDIDATE_COUNT, len(reader.embeddings)))
    targets = Targets(np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(shape, np.float32))
    embeddings = create_torch_encoder(model, "fp32", role="query")(texts, normalize=similarity == "cosine")
    similarity_rows = iter_similarity_rows(embeddings, reader.embeddings, similarity)
    if isinstance(labels, np.ndarray):
        source_similarity_rows = iter_similarity_rows(reader.embeddings[labels], reader.embeddings, similarity)
    with reader.open_snapshot():
        for number, text in enumerate(tqdm(texts, desc="Searching", unit="query", delay=5, leave=False, disable=None)):
            scores = next(similarity_rows)
            convert_to_hybrid_scores(reader, text, scores)
            label = labels[number]
            if isinstance(label, JudgedQuery):
                labeled_rows, label_weights = distribute_grades(index, label, scores)
            else:
                # Passages that resemble the source are likely to answer the query that the span stands for.
                scores += _SOURCE_SIMILARITY_WEIGHT * _standardize(next(source_similarity_rows))
                labeled_rows, label_weights = np.array([label]), np.ones(1)
            scores = _standardize(scores)
            labeled_count = len(labeled_rows)
            selection_scores = scores.copy()
            selection_scores[labeled_rows] = -np.inf
            (_,), (best_rows,) = select_top_k(selection_scores[None], shape[1])
            candidates = np.concatenate([labeled_rows, best_rows])[: shape[1]]
            targets.candidates[number] = candidates
            targets.label_probabilities[number, :labeled_count] = label_weights
            # A span matches its own source trivially, which would leave no probability for any other passage.
            start = 0 if isinstance(label, JudgedQuery) else labeled_count
            targets.hybrid_probabilities[number, start:] = softmax(scores[candidates[start:]] / _HYBRID_TEMPERATURE)
    return targets


def distribute_grades(index: PassageIndex, query: JudgedQuery, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Divide each relevant document's weight among its passages that match the query best.

    Args:
        index: The corpus.
        query: A query with at least one relevant document. Any teacher scores get half of the weight.
        scores: The query's standardized score for each passage, of shape [passage_count].

    Returns:
        Distinct passage rows, and their weights, which sum to 1.
    """
    grade_sum = sum(query.grades[document] for document in query.positives)
    document_weights = {document: query.grades[document] / grade_sum for document in query.positives}
    if len(query.teacher_scores) > 1:
        probabilities = softmax(scale_teacher_scores(np.array(list(query.teacher_scores.values()))))
        for document, probability in zip(query.teacher_scores, probabilities, strict=True):
            document_weights[document] = document_weights.get(document, 0) + probability
    row_groups = []
    weight_groups = []
    for document, weight in document_weights.items():
        rows = index.get_passage_rows(document)
        rows = rows[np.argsort(-scores[rows], kind="stable")[:_MAX_PASSAGES_PER_POSITIVE]]
        row_groups.append(rows)
        weight_groups.append(weight * softmax(scores[rows] / _PASSAGE_TEMPERATURE))
    rows = np.concatenate(row_groups)
    weights = np.concatenate(weight_groups)
    order = np.lexsort((-scores[rows], -weights))[:_MAX_LABELED_CANDIDATE_COUNT]
    return rows[order], weights[order] / weights[order].sum()


def scale_teacher_scores(scores: np.ndarray) -> np.ndarray:
    """Convert one query's scores to logits of a fixed spread, since they may be cosines, probabilities or logits."""
    return _TEACHER_SCORE_SCALE * _standardize(scores)


def _standardize(scores: np.ndarray) -> np.ndarray:
    return (scores - scores.mean()) / max(scores.std(), 1e-6)
