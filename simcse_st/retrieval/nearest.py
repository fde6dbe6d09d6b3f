"""Exact nearest-neighbor search over passages, with one result for each document."""

from collections.abc import Iterator

import numpy as np

from simcse_st.choices import Similarity
from simcse_st.similarity import iter_similarity_blocks

_MAX_BLOCK_ELEMENTS = 2**26  # queries share a pass over the embeddings up to this many scores
_SAMPLE_STRIDE = 64


def iter_similarity_rows(queries: np.ndarray, embeddings: np.ndarray, similarity: Similarity) -> Iterator[np.ndarray]:
    """Compute what `SentenceTransformer.similarity` does, one query at a time.

    Args:
        queries: Embeddings of shape [query_count, dimension].
        embeddings: Embeddings of shape [row_count, dimension].
        similarity: The similarity function. For "cosine", all embeddings must have unit length.

    Yields:
        Each query's similarities, of shape [row_count].
    """
    blocks = iter_similarity_blocks(
        queries, embeddings, similarity, is_normalized=True, max_block_elements=_MAX_BLOCK_ELEMENTS
    )
    for _, block in blocks:
        yield from block


def select_best_passages(scores: np.ndarray, document_numbers: np.ndarray, top_k: int) -> np.ndarray:
    """Select the best passage of each of the best documents.

    Args:
        scores: Passage scores of shape [row_count]. A score of minus infinity excludes its row.
        document_numbers: The document of each passage, of shape [row_count].
        top_k: The maximum number of documents.

    Returns:
        The passages' rows, best first. Ties go to the earlier row.
    """
    candidate_count = top_k
    while True:
        rows = _select_top_rows(scores, candidate_count)
        _, first_indices = np.unique(document_numbers[rows], return_index=True)
        first_indices.sort()
        if len(first_indices) >= top_k or len(rows) < candidate_count:
            return rows[first_indices[:top_k]]
        candidate_count *= 8


def _select_top_rows(scores: np.ndarray, top_k: int) -> np.ndarray:
    # The k-th best score of a sample is a lower bound that few rows reach, so only those rows are sorted.
    sample = scores[::_SAMPLE_STRIDE]
    threshold = np.partition(sample, -top_k)[-top_k] if len(sample) > top_k else -np.inf
    rows = np.flatnonzero(scores >= max(threshold, np.finfo(scores.dtype).min))
    return rows[np.argsort(-scores[rows], kind="stable")[:top_k]]
