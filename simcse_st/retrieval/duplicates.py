"""Near-duplicate detection by the cosine of embeddings, in one pass over the rows."""

import math

import numpy as np
from sklearn.cluster import MiniBatchKMeans

from simcse_st.similarity import find_top_k, normalize_embeddings

MAX_EXACT_ROW_COUNT = 50_000
BLOCK_SIZE = 4096
_PROBE_COUNT = 8
_SAMPLE_ROWS_PER_CELL = 32
_COSINE_TOLERANCE = 1e-5  # so that equal texts reach a threshold of 1 despite rounding


class _InvertedFile:
    """The originals found so far, partitioned into k-means cells. A query searches only its nearest cells.

    Args:
        embeddings: The normalized embeddings of all rows. Up to `MAX_EXACT_ROW_COUNT` of them share one cell.
    """

    def __init__(self, embeddings: np.ndarray) -> None:
        self._embeddings = embeddings
        self._centroids = embeddings[:1]
        if len(embeddings) > MAX_EXACT_ROW_COUNT:
            cell_count = math.isqrt(len(embeddings))
            sample_rows = np.random.default_rng(0).permutation(len(embeddings))[: _SAMPLE_ROWS_PER_CELL * cell_count]
            k_means = MiniBatchKMeans(cell_count, init="random", n_init=1, max_iter=5, random_state=0)
            self._centroids = normalize_embeddings(k_means.fit(embeddings[sample_rows]).cluster_centers_)
        self._rows_by_cell = [np.empty(0, np.int64)] * len(self._centroids)

    def find_nearest_cells(self, queries: np.ndarray) -> np.ndarray:
        """Return the cells [query_count, probe_count] to search, nearest first."""
        return find_top_k(queries, self._centroids, _PROBE_COUNT, "dot")[1]

    def find_nearest_rows(self, queries: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the cosine and the row of each query's nearest original in its `cells`, or -inf and -1."""
        best_cosines = np.full(len(queries), -np.inf, np.float32)
        best_rows = np.full(len(queries), -1)
        for cell in np.unique(cells):
            rows = self._rows_by_cell[cell]
            if len(rows):
                query_indices, _ = np.nonzero(cells == cell)
                cosines, indices = find_top_k(queries[query_indices], self._embeddings[rows], 1, "dot")
                is_better = cosines[:, 0] > best_cosines[query_indices]
                best_cosines[query_indices[is_better]] = cosines[is_better, 0]
                best_rows[query_indices[is_better]] = rows[indices[is_better, 0]]
        return best_cosines, best_rows

    def add_rows(self, rows: np.ndarray, cells: np.ndarray) -> None:
        """Store each of `rows` in the corresponding one of `cells`."""
        for cell in np.unique(cells):
            self._rows_by_cell[cell] = np.concatenate([self._rows_by_cell[cell], rows[cells == cell]])


def find_originals(embeddings: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Match each row with the most similar earlier row that is not itself a duplicate.

    Rows are compared with originals only, so duplicates form no chains, and a large group of them takes linear time.
    Above `MAX_EXACT_ROW_COUNT` rows the search is approximate: it may miss a match, but never reports a false one.

    Args:
        embeddings: Normalized embeddings of shape [row_count, dimension].
        threshold: The minimum cosine of a duplicate with its original.

    Returns:
        The row of each row's original, and their cosine. A row that is no duplicate is its own original, at cosine 1.
    """
    min_cosine = threshold - _COSINE_TOLERANCE
    inverted_file = _InvertedFile(embeddings)
    original_rows = np.arange(len(embeddings))
    original_cosines = np.ones(len(embeddings), np.float32)
    for start in range(0, len(embeddings), BLOCK_SIZE):
        block = embeddings[start : start + BLOCK_SIZE]
        cells = inverted_file.find_nearest_cells(block)
        cosines, rows = inverted_file.find_nearest_rows(block, cells)
        is_original = cosines < min_cosine
        # Only these rows can be originals, and each depends on the earlier ones, so they are resolved in order.
        candidates = np.flatnonzero(is_original)
        candidate_cosines = block @ block[candidates].T
        candidate_cosines[np.arange(len(block))[:, None] <= candidates] = -np.inf
        for index in np.flatnonzero((candidate_cosines >= min_cosine).any(1)):
            row_cosines = np.where(is_original[candidates], candidate_cosines[index], -np.inf)
            best = row_cosines.argmax()
            if row_cosines[best] >= max(min_cosine, cosines[index]):
                cosines[index] = row_cosines[best]
                rows[index] = start + candidates[best]
                is_original[index] = False
        duplicate_indices = np.flatnonzero(~is_original)
        original_rows[start + duplicate_indices] = rows[duplicate_indices]
        original_cosines[start + duplicate_indices] = cosines[duplicate_indices].clip(max=1)
        inverted_file.add_rows(start + np.flatnonzero(is_original), cells[is_original, 0])
    return original_rows, original_cosines
