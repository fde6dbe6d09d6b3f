"""Similarities of embeddings in blocks of bounded size, and exact top-k search. It needs no torch."""

from collections.abc import Iterator

import numpy as np

MAX_BLOCK_ELEMENTS = 2**24
_DISTANCE_CHUNK_SIZE = 8192  # items that scipy copies to float64 at a time


def normalize_embeddings(embeddings: np.ndarray) -> np.ndarray:
    """Scale each row of [row_count, dimension] to unit length. A row of zeros stays zero."""
    embeddings = np.asarray(embeddings)
    return embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-30)


def iter_similarity_blocks(
    queries: np.ndarray,
    items: np.ndarray,
    similarity: str,
    *,
    is_normalized: bool = False,
    max_block_elements: int | None = None,
) -> Iterator[tuple[int, np.ndarray]]:
    """Compute what `SentenceTransformer.similarity` does, for some queries at a time.

    Args:
        queries: Embeddings of shape [query_count, dimension].
        items: Embeddings of shape [item_count, dimension].
        similarity: "cosine", "dot", "euclidean" or "manhattan". Distances are negated.
        is_normalized: Whether all rows have unit length already, which spares the cosine a copy of them.
        max_block_elements: The size limit of a block. The default is `MAX_BLOCK_ELEMENTS`.

    Yields:
        The index of the block's first query, and similarities of shape [block_query_count, item_count].
    """
    if similarity == "cosine" and not is_normalized:
        queries = normalize_embeddings(queries)
        items = normalize_embeddings(items)
    block_size = max(1, (max_block_elements or MAX_BLOCK_ELEMENTS) // len(items))
    for start in range(0, len(queries), block_size):
        block = queries[start : start + block_size]
        if similarity in ("cosine", "dot"):
            yield start, block @ items.T
        else:
            yield start, -_compute_distances(block, items, similarity)


def find_top_k(
    queries: np.ndarray, items: np.ndarray, k: int, similarity: str = "cosine", *, exclude_self: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Find each query's most similar items.

    Args:
        queries: Embeddings of shape [query_count, dimension].
        items: Embeddings of shape [item_count, dimension].
        k: How many items to find. At most `item_count` are found.
        similarity: As for `iter_similarity_blocks`.
        exclude_self: Whether query i is item i, which then ranks last.

    Returns:
        The similarities and the item indices, each of shape [query_count, k], best first.
    """
    results = []
    for start, block in iter_similarity_blocks(queries, items, similarity):
        if exclude_self:
            np.fill_diagonal(block[:, start:], -np.inf)
        results.append(select_top_k(block, k))
    scores, indices = zip(*results, strict=True)
    return np.concatenate(scores), np.concatenate(indices)


def select_top_k(scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `k` greatest values of each row of `scores`, and their column indices, greatest first."""
    k = min(k, scores.shape[1])
    indices = scores.argmax(axis=1)[:, None] if k == 1 else np.sort(np.argpartition(scores, -k)[:, -k:])
    top_scores = np.take_along_axis(scores, indices, axis=1)
    order = np.argsort(-top_scores, kind="stable")
    return np.take_along_axis(top_scores, order, axis=1), np.take_along_axis(indices, order, axis=1)


def _compute_distances(queries: np.ndarray, items: np.ndarray, similarity: str) -> np.ndarray:
    from scipy.spatial.distance import cdist  # slow to import, and keyword search never needs it

    metric = "cityblock" if similarity == "manhattan" else similarity
    chunks = np.split(items, range(_DISTANCE_CHUNK_SIZE, len(items), _DISTANCE_CHUNK_SIZE))
    return np.hstack([cdist(queries, chunk, metric).astype(np.float32) for chunk in chunks])
