"""Top-1 retrieval accuracy on paired items, in both directions."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from sentence_transformers import SentenceTransformer

from simcse_st.choices import Precision
from simcse_st.encoding.bulk_encoder import BulkEncoder
from simcse_st.errors import SimCSEError
from simcse_st.evaluation.evaluator import EvaluationResult, Evaluator
from simcse_st.evaluation.near_duplicates import select_deduplication_columns
from simcse_st.modules.towers import get_route_names
from simcse_st.runs.scores import TOP1_METRIC
from simcse_st.similarity import find_top_k


def compute_top1_hits(
    query_embeddings: np.ndarray,
    item_embeddings: np.ndarray,
    pair_keys: Sequence[tuple[Hashable, Hashable]] | None = None,
    similarity: str = "cosine",
) -> np.ndarray:
    """Check for each query whether its nearest item is paired with it.

    Args:
        query_embeddings: An array of shape [pair_count, embedding_dim].
        item_embeddings: An array of the same shape. Row i is paired with row i of `query_embeddings`.
        pair_keys: A (query key, item key) for each row, so that a repeated query or item matches in any of its pairs.
            By default all queries and items are distinct.
        similarity: A model's `similarity_fn_name`.

    Returns:
        A boolean array of shape [pair_count].
    """
    pair_keys = pair_keys or [(index, index) for index in range(len(item_embeddings))]
    positive_pairs = set(pair_keys)
    _, top_indices = find_top_k(query_embeddings, item_embeddings, 1, similarity)
    query_keys = [query_key for query_key, _ in pair_keys]
    retrieved_keys = [pair_keys[index][1] for index in top_indices[:, 0]]
    return np.array([pair in positive_pairs for pair in zip(query_keys, retrieved_keys, strict=True)])


class MatchingEvaluator(Evaluator):
    """Computes top-1 accuracy from `left` to `right` and back, multiplied by 100. The primary metric is their mean.

    Args:
        left: The first item of each pair: a text, an image or a feature vector.
        right: The second item of each pair.
        name: A prefix for the metric names.
        precision: The precision of encoding when the evaluator is called.

    Example:
        >>> from sentence_transformers import SentenceTransformer
        >>> model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
        >>> MatchingEvaluator(["A man sings.", "It rains."], ["A man sings.", "It rains."])(model)["top1"]
        100.0
    """

    metric = TOP1_METRIC

    def __init__(
        self, left: Sequence[Any], right: Sequence[Any], name: str = "", precision: Precision = "fp32"
    ) -> None:
        super().__init__(name, precision)
        self.left = list(left)
        self.right = list(right)
        self._pair_keys = [
            (_compute_item_key(left_item), _compute_item_key(right_item))
            for left_item, right_item in zip(self.left, self.right, strict=True)
        ]

    @property
    def sentences(self) -> list[str]:
        """The distinct items that are texts."""
        return list(dict.fromkeys(item for item in self.left + self.right if isinstance(item, str)))

    @property
    def text_columns(self) -> list[Sequence[str]]:
        """The digests of the columns that are not text, or both columns if both are text."""
        return select_deduplication_columns([self.left, self.right])

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return an evaluator of the pairs at `indices`, of which there must be at least two."""
        if len(indices) < 2:
            raise SimCSEError(f"top-1 accuracy requires at least two pairs, but pair_count={len(indices)}")
        left = [self.left[index] for index in indices]
        right = [self.right[index] for index in indices]
        return type(self)(left, right, self.name, self.precision)

    def evaluate_model(self, model: SentenceTransformer, precision: Precision = "fp32") -> EvaluationResult:
        """Encode each side with its route of `model`, and return the accuracies and the chance level."""
        left_route, right_route = get_route_names(model)
        left_embeddings = BulkEncoder(model, precision, left_route)(self.left)
        right_embeddings = BulkEncoder(model, precision, right_route)(self.right)
        similarity = model.similarity_fn_name
        reversed_keys = [(right_key, left_key) for left_key, right_key in self._pair_keys]
        forward_scores = 100.0 * compute_top1_hits(left_embeddings, right_embeddings, self._pair_keys, similarity)
        backward_scores = 100.0 * compute_top1_hits(right_embeddings, left_embeddings, reversed_keys, similarity)
        return self.aggregate_row_scores(
            (forward_scores + backward_scores) / 2,
            top1_forward=float(forward_scores.mean()),
            top1_backward=float(backward_scores.mean()),
            chance=100 / len(left_embeddings),
        )


def _compute_item_key(item: Any) -> Hashable:
    """Return a hashable value that is equal for equal texts, images or vectors."""
    return item if isinstance(item, str) else hash(np.asarray(item).tobytes())
