"""Leave-one-out retrieval and clustering metrics on labeled texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score

from simcse_st.choices import Precision
from simcse_st.data.rows import ReadResult
from simcse_st.errors import SimCSEError
from simcse_st.evaluation import bootstrap
from simcse_st.evaluation.evaluator import EmbeddingEvaluator, EvaluationResult
from simcse_st.evaluation.near_duplicates import group_near_duplicates
from simcse_st.runs import Figure, Metric, Score
from simcse_st.similarity import iter_similarity_blocks, normalize_embeddings

MAX_TEXT_COUNT = 10_000  # the cost is quadratic, and more texts would barely narrow the confidence interval
KMEANS_RUN_COUNT = 3

CLASSIFICATION_METRIC = Metric(
    figures={"map": Figure(title="MAP"), "accuracy": Figure(title="Accuracy"), "nmi": Figure(title="NMI")},
    unit="texts",
    meaning="Each labeled text is a query against the others, and those with its label are the right answers. MAP "
    "is the mean average precision of the whole ranking, with every class weighed equally. Accuracy is how often the "
    "nearest text has the same label. NMI is the agreement of k-means clusters with the labels. All run from 0 to "
    "100, and higher is better.",
    hub_task="text-classification",
)


@dataclass(frozen=True)
class QueryRankings:
    """The result of ranking all other texts for each query. A label is an index into `LabelEvaluator.classes`.

    Attributes:
        labels: Each query's label, of shape [query_count].
        nearest_labels: The label of each query's nearest neighbor, of shape [query_count].
        average_precisions: Multiplied by 100, of shape [query_count].
        influence_values: The derivative of MAP with respect to each text's weight as a retrieved document, of shape
            [text_count]. All zero unless requested.
    """

    labels: np.ndarray
    nearest_labels: np.ndarray
    average_precisions: np.ndarray
    influence_values: np.ndarray


class LabelEvaluator(EmbeddingEvaluator):
    """Computes MAP (the primary metric), nearest-neighbor accuracy and NMI of labeled texts, each multiplied by 100.

    Each text is a query against all the others, and those with its label are relevant. MAP is macro-averaged over
    classes, so that a large class cannot hide a regression on the others. The only text of a class is not a query,
    since it has no relevant document.

    Args:
        texts: The texts. Of more than 10,000, a seeded sample is evaluated.
        labels: The class of each text.
        name: A prefix for the metric names.
        precision: The precision of encoding when the evaluator is called.

    Example:
        >>> from sentence_transformers import SentenceTransformer
        >>> model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
        >>> texts = ["The train is late.", "The train is late again.", "I lost my card.", "I lost my new card."]
        >>> sorted(LabelEvaluator(texts, ["travel", "travel", "cards", "cards"])(model))
        ['accuracy', 'map', 'nmi']
    """

    metric = CLASSIFICATION_METRIC

    def __init__(
        self, texts: Sequence[str], labels: Sequence[Any], name: str = "", precision: Precision = "fp32"
    ) -> None:
        super().__init__(name, precision)
        if len(texts) != len(labels):
            raise SimCSEError(f"texts and labels must have the same length, but have {len(texts)} and {len(labels)}")
        permutation = np.random.default_rng(0).permutation(len(texts))
        sample_indices = np.sort(permutation[:MAX_TEXT_COUNT]).tolist()
        self.texts = [texts[index] for index in sample_indices]
        sampled_labels = [labels[index] for index in sample_indices]
        self.classes, self.labels, class_sizes = np.unique(sampled_labels, return_inverse=True, return_counts=True)
        self.query_indices = np.flatnonzero(class_sizes[self.labels] > 1)
        if len(class_sizes) < 2 or not len(self.query_indices):
            raise SimCSEError(
                "labels must have at least two classes, one of them with two distinct texts, "
                f"but class_count={len(class_sizes)} and max_class_size={max(class_sizes, default=0)}"
            )
        query_class_sizes = class_sizes[self.labels[self.query_indices]]
        self.query_weights = 1 / (query_class_sizes * np.count_nonzero(class_sizes > 1))

    @classmethod
    def from_rows(cls, rows: ReadResult, **kwargs: Any) -> Self:
        """Build an evaluator from the `text` and `label` columns of `rows`. `kwargs` go to the constructor."""
        columns = rows.table.to_dict()
        return cls(columns["text"], columns["label"], **kwargs)

    @cached_property
    def _sentence_indices(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(dict.fromkeys(self.texts))}

    @property
    def sentences(self) -> list[str]:
        """The distinct texts, in order of first occurrence."""
        return list(self._sentence_indices)

    @property
    def text_columns(self) -> list[Sequence[str]]:
        """The texts, as the only column."""
        return [self.texts]

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return an evaluator of the texts at `indices`, which must still have two classes and a query."""
        texts = [self.texts[index] for index in indices]
        labels = self.classes[self.labels[indices]].tolist()
        return type(self)(texts, labels, self.name, self.precision)

    def group_near_duplicate_rows(self) -> Self:
        """Return an evaluator that keeps one text of each group of near-duplicates.

        The others are dropped, not grouped: any model ranks them first for one another, which would hide a difference
        between models.
        """
        return self.select_rows(np.unique(group_near_duplicates(self.texts)))

    def rank_queries(
        self, embeddings: np.ndarray, similarity: str = "cosine", *, compute_influence: bool = False
    ) -> QueryRankings:
        """Rank all other texts for each query.

        Args:
            embeddings: The embeddings of `sentences`, of shape [sentence_count, embedding_dim].
            similarity: A model's `similarity_fn_name`.
            compute_influence: Whether to compute `influence_values`, which only the confidence interval needs.

        Returns:
            Each query's average precision and nearest label.
        """
        text_embeddings = self._gather_text_embeddings(embeddings)
        query_embeddings = text_embeddings[self.query_indices]
        nearest_labels = []
        average_precisions = []
        influence_values = np.zeros(len(self.texts))
        for start, block in iter_similarity_blocks(query_embeddings, text_embeddings, similarity):
            query_indices = self.query_indices[start : start + len(block)]
            query_weights = self.query_weights[start : start + len(block)]
            block[np.arange(len(block)), query_indices] = -np.inf  # a query must not retrieve itself
            nearest_labels.append(self.labels[block.argmax(1)])
            # sort is many times faster than argsort, and only the ranks of the relevant texts are needed.
            block_rows = zip(query_indices, query_weights, block, np.sort(block), strict=True)
            for query_index, weight, scores, sorted_scores in block_rows:
                class_indices = np.flatnonzero(self.labels == self.labels[query_index])
                relevant_indices = class_indices[np.argsort(scores[class_indices])[1:]]  # the query sorts first
                relevant_scores = scores[relevant_indices]
                ranks = len(sorted_scores) - np.searchsorted(sorted_scores, relevant_scores)
                hit_counts = len(relevant_scores) - np.searchsorted(relevant_scores, relevant_scores)
                average_precisions.append(np.mean(hit_counts / ranks))
                if compute_influence:
                    influence_values += weight * _compute_influence_values(scores, relevant_indices, hit_counts, ranks)
        return QueryRankings(
            labels=self.labels[self.query_indices],
            nearest_labels=np.concatenate(nearest_labels),
            average_precisions=100 * np.array(average_precisions),
            influence_values=100 * influence_values,
        )

    def compute_primary_metric_from_embeddings(self, embeddings: np.ndarray, similarity: str = "cosine") -> float:
        """Return MAP from the embeddings of `sentences`, without clustering or bootstrapping."""
        return float(self.rank_queries(embeddings, similarity).average_precisions @ self.query_weights)

    def evaluate_embeddings(self, embeddings: np.ndarray, similarity: str = "cosine") -> EvaluationResult:
        """Return MAP, accuracy and NMI from the embeddings of `sentences`, with bootstrap samples of MAP."""
        rankings = self.rank_queries(embeddings, similarity, compute_influence=True)
        mean_average_precision = float(rankings.average_precisions @ self.query_weights)
        metric_values: dict[str, float | None] = {
            "map": mean_average_precision,
            "accuracy": 100 * float(np.mean(rankings.nearest_labels == rankings.labels)),
            "nmi": self._compute_nmi(embeddings),
        }
        # A text affects MAP as a query and as a document. Resampling only the queries gives too narrow an interval.
        influence_values = rankings.influence_values.copy()
        deviations = rankings.average_precisions - mean_average_precision
        influence_values[self.query_indices] += self.query_weights * deviations
        bootstrap_samples = mean_average_precision + bootstrap.bootstrap_mean(influence_values) * len(influence_values)
        score = Score(metric=CLASSIFICATION_METRIC, count=len(self.query_indices), values=metric_values)
        return EvaluationResult(score, bootstrap_samples)

    def _gather_text_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Map the embeddings of the distinct `sentences` to one row for each of `texts`."""
        return embeddings[[self._sentence_indices[text] for text in self.texts]]

    def _compute_nmi(self, embeddings: np.ndarray) -> float:
        """Return 100 times the normalized mutual information of labels and k-means clusters, averaged over seeds."""
        normalized_embeddings = normalize_embeddings(self._gather_text_embeddings(embeddings))
        nmi_scores = []
        for seed in range(KMEANS_RUN_COUNT):
            cluster_ids = KMeans(len(self.classes), random_state=seed).fit_predict(normalized_embeddings)
            nmi_scores.append(normalized_mutual_info_score(self.labels, cluster_ids))
        return 100 * float(np.mean(nmi_scores))


def _compute_influence_values(
    scores: np.ndarray, relevant_indices: np.ndarray, hit_counts: np.ndarray, ranks: np.ndarray
) -> np.ndarray:
    """Compute the derivative of one query's average precision with respect to the weight of each text.

    Args:
        scores: The query's similarity to each text, of shape [text_count].
        relevant_indices: The indices of the relevant texts in ascending order of score, of shape [relevant_count].
        hit_counts: For each relevant text, the number of relevant texts at or above its rank.
        ranks: The 1-based rank of each relevant text among all texts.

    Returns:
        Derivatives of shape [text_count].
    """
    outranked_counts = np.searchsorted(scores[relevant_indices], scores, "right")
    precisions = hit_counts / ranks
    derivatives = -np.append(0, np.cumsum(hit_counts / ranks**2))[outranked_counts]
    reciprocal_rank_sums = np.cumsum(1 / ranks)[outranked_counts[relevant_indices] - 1]
    derivatives[relevant_indices] += reciprocal_rank_sums + precisions - np.mean(precisions)
    return derivatives / len(relevant_indices)
