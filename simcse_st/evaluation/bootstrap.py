"""Bootstrap confidence intervals for a score, and paired significance tests between models.

The random seed depends only on the size of the data, so every model is scored on the same resamples. The difference
of two models' bootstrap samples is therefore a paired test.
"""

from collections.abc import Iterator

import numpy as np

RESAMPLE_COUNT = 1000
_BLOCK_ELEMENT_COUNT = 2**18  # resamples times rows in one block, small enough for the CPU cache


class _ResampleRanker:
    """Ranks a fixed array of values within any resample. The values are sorted only once."""

    def __init__(self, values: np.ndarray) -> None:
        self._sort_order = np.argsort(values)
        _, self._tie_starts, tie_sizes = np.unique(values[self._sort_order], return_index=True, return_counts=True)
        sorted_tie_indices = np.repeat(np.arange(len(tie_sizes)), tie_sizes)
        self._tie_indices = sorted_tie_indices[np.argsort(self._sort_order)]

    def compute_centered_ranks(self, draw_counts: np.ndarray) -> np.ndarray:
        """Return each value's rank minus the resample's mean rank. Tied values share their average rank.

        Args:
            draw_counts: How often each value is drawn, of shape [resample_count, row_count].

        Returns:
            Ranks of shape [resample_count, row_count].
        """
        tie_counts = np.add.reduceat(draw_counts[:, self._sort_order], self._tie_starts, axis=1)
        tie_ranks = tie_counts.cumsum(1) - (tie_counts + draw_counts.sum(1, keepdims=True)) / 2
        return tie_ranks[:, self._tie_indices]


def bootstrap_spearman(similarities: np.ndarray, scores: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Compute Spearman's correlation on each resample.

    Args:
        similarities: The predicted similarities, of shape [row_count].
        scores: The reference scores, of shape [row_count].
        groups: A group id for each row. The rows of a group are drawn together. By default each row is a group.

    Returns:
        Correlations multiplied by 100, of shape [RESAMPLE_COUNT].
    """
    similarity_ranker = _ResampleRanker(similarities)
    score_ranker = _ResampleRanker(scores)
    correlations = []
    for draw_counts in _iter_draw_counts(len(scores), groups):
        similarity_ranks = similarity_ranker.compute_centered_ranks(draw_counts)
        score_ranks = score_ranker.compute_centered_ranks(draw_counts)
        correlations.append(_compute_weighted_correlation(similarity_ranks, score_ranks, draw_counts))
    return np.concatenate(correlations)


def bootstrap_mean(values: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Compute the mean on each resample.

    Args:
        values: One value for each row, of shape [row_count].
        groups: A group id for each row. The rows of a group are drawn together. By default each row is a group.

    Returns:
        Means of shape [RESAMPLE_COUNT].
    """
    means = [draw_counts @ values / draw_counts.sum(1) for draw_counts in _iter_draw_counts(len(values), groups)]
    return np.concatenate(means)


def compute_confidence_interval(bootstrap_samples: np.ndarray) -> list[float]:
    """Return the lower and upper bounds of the 95% percentile interval of `bootstrap_samples`."""
    return np.percentile(bootstrap_samples, [2.5, 97.5]).tolist()


def compute_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value of a true difference of 0, given the paired `differences` on each resample."""
    tail_count = min(np.count_nonzero(differences <= 0), np.count_nonzero(differences >= 0))
    return min(1.0, 2 * (int(tail_count) + 1) / (len(differences) + 1))


def _compute_weighted_correlation(first_ranks: np.ndarray, second_ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return 100 times Pearson's correlation of centered ranks. Each argument is [resample_count, row_count]."""
    first_variance = np.einsum("ij,ij,ij->i", weights, first_ranks, first_ranks)
    second_variance = np.einsum("ij,ij,ij->i", weights, second_ranks, second_ranks)
    covariance = np.einsum("ij,ij,ij->i", weights, first_ranks, second_ranks)
    return 100 * covariance / np.maximum(np.sqrt(first_variance * second_variance), 1e-30)


def _iter_draw_counts(row_count: int, groups: np.ndarray | None) -> Iterator[np.ndarray]:
    """Yield how often each row is drawn, in blocks of shape [block_resample_count, row_count]."""
    group_indices = np.arange(row_count) if groups is None else np.unique(groups, return_inverse=True)[1]
    group_count = int(group_indices.max()) + 1
    rng = np.random.default_rng(group_count)
    block_count = min(RESAMPLE_COUNT, 1 + RESAMPLE_COUNT * row_count // _BLOCK_ELEMENT_COUNT)
    for block in np.array_split(range(RESAMPLE_COUNT), block_count):
        draw_counts = [np.bincount(rng.integers(group_count, size=group_count), minlength=group_count) for _ in block]
        yield np.array(draw_counts, float)[:, group_indices]
