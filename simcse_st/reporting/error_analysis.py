"""A model's largest errors, and its per-class differences from the base model."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from simcse_st.evaluation.classification import LabelEvaluator, QueryRankings
from simcse_st.evaluation.sts import ScoredPairs

MAX_TABLE_ROW_COUNT = 8


@dataclass(frozen=True)
class ClassChange:
    """The MAP of one class under the base model and under the evaluated model."""

    label: str
    text_count: int
    base_map: float
    model_map: float


@dataclass(frozen=True)
class ClassConfusion:
    """An off-diagonal entry of the nearest-neighbor confusion matrix.

    Attributes:
        label: The class of the queries.
        predicted_label: The class of their nearest neighbors.
        error_count: The number of such queries under the evaluated model.
        base_error_count: Their number under the base model, or None if there is no base model.
        example_text: The first such query.
    """

    label: str
    predicted_label: str
    error_count: int
    base_error_count: int | None
    example_text: str


@dataclass(frozen=True)
class PairError:
    """A sentence pair with its reference score, from 0 to 5, and the model's similarity."""

    sentence1: str
    sentence2: str
    reference_score: float
    similarity: float


def find_largest_class_changes(
    evaluator: LabelEvaluator, rankings: QueryRankings, base_rankings: QueryRankings
) -> dict[str, list[ClassChange]]:
    """Find the classes whose MAP differs most between two models.

    Args:
        evaluator: The evaluator that computed both rankings.
        rankings: The evaluated model's rankings.
        base_rankings: The base model's rankings.

    Returns:
        Up to MAX_TABLE_ROW_COUNT classes under each of "gained" and "lost", with the largest change first.
    """
    changes = []
    for label in np.unique(rankings.labels):
        is_in_class = rankings.labels == label
        changes.append(
            ClassChange(
                label=str(evaluator.classes[label]),
                text_count=int(is_in_class.sum()),
                base_map=float(base_rankings.average_precisions[is_in_class].mean()),
                model_map=float(rankings.average_precisions[is_in_class].mean()),
            )
        )
    changes.sort(key=lambda change: change.base_map - change.model_map)
    improvements = [change for change in changes if change.model_map > change.base_map]
    regressions = [change for change in reversed(changes) if change.model_map < change.base_map]
    return {"gained": improvements[:MAX_TABLE_ROW_COUNT], "lost": regressions[:MAX_TABLE_ROW_COUNT]}


def find_top_confusions(
    evaluator: LabelEvaluator, rankings: QueryRankings, base_rankings: QueryRankings | None
) -> list[ClassConfusion]:
    """Find the most frequent pairs of a query's class and a different class of its nearest neighbor.

    Args:
        evaluator: The evaluator that computed the rankings.
        rankings: The evaluated model's rankings.
        base_rankings: The base model's rankings, or None if there is no base model.

    Returns:
        Up to MAX_TABLE_ROW_COUNT confusions, with the most frequent first.
    """
    base_counts = None if base_rankings is None else _count_confusions(base_rankings)
    confusions = []
    for (label, predicted_label), error_count in _count_confusions(rankings).most_common(MAX_TABLE_ROW_COUNT):
        is_confused = (rankings.labels == label) & (rankings.nearest_labels == predicted_label)
        example_index = evaluator.query_indices[np.argmax(is_confused)]
        confusions.append(
            ClassConfusion(
                label=str(evaluator.classes[label]),
                predicted_label=str(evaluator.classes[predicted_label]),
                error_count=error_count,
                base_error_count=None if base_counts is None else base_counts[label, predicted_label],
                example_text=evaluator.texts[example_index],
            )
        )
    return confusions


def find_largest_rank_errors(pairs: ScoredPairs, similarities: np.ndarray) -> list[PairError]:
    """Find the pairs whose rank by similarity differs most from their rank by reference score.

    Args:
        pairs: The scored pairs.
        similarities: The model's similarity of each pair, of shape [pair_count].

    Returns:
        Up to MAX_TABLE_ROW_COUNT pairs, with the largest error first.
    """
    rank_errors = np.abs(rankdata(similarities) - rankdata(pairs.gold_scores))
    return [
        PairError(pairs.sentences1[index], pairs.sentences2[index], 5 * pairs.gold_scores[index], similarities[index])
        for index in np.argsort(-rank_errors, kind="stable")[:MAX_TABLE_ROW_COUNT]
    ]


def _count_confusions(rankings: QueryRankings) -> Counter[tuple[int, int]]:
    label_pairs = zip(rankings.labels, rankings.nearest_labels, strict=True)
    return Counter((label, predicted_label) for label, predicted_label in label_pairs if label != predicted_label)
