"""Base classes of evaluators. A subclass declares its `metric` and implements `evaluate_model`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.evaluation import BaseEvaluator

from simcse_st.choices import Precision
from simcse_st.data.rows import ReadResult
from simcse_st.encoding.bulk_encoder import BulkEncoder, NonFiniteEmbeddingError, PretokenizedTexts
from simcse_st.errors import SimCSEError
from simcse_st.evaluation import bootstrap
from simcse_st.evaluation.near_duplicates import group_near_duplicates
from simcse_st.runs import DataInfo, Difference, Metric, Score


@dataclass(frozen=True)
class EvaluationResult:
    """One model's result on one data set.

    Attributes:
        score: The value of each metric.
        bootstrap_samples: The primary metric on each resample of the data, of shape [RESAMPLE_COUNT].
        subsets: The results on some of the rows, by a relative clause that describes those rows.
    """

    score: Score
    bootstrap_samples: np.ndarray
    subsets: dict[str, "EvaluationResult"] = field(default_factory=dict)

    def compute_difference(self, baseline: "EvaluationResult") -> Difference:
        """Compare this result with `baseline` by a paired bootstrap test.

        Args:
            baseline: Another model's result on the same data.

        Returns:
            This primary metric minus the baseline's, with a 95% confidence interval and a two-sided p-value.
        """
        differences = self.bootstrap_samples - baseline.bootstrap_samples
        lower_bound, upper_bound = bootstrap.compute_confidence_interval(differences)
        return Difference(
            value=self.score.headline - baseline.score.headline,
            interval=(lower_bound, upper_bound),
            p_value=bootstrap.compute_p_value(differences),
        )


class Evaluator(BaseEvaluator):
    """A sentence-transformers evaluator that also computes bootstrap samples of its primary metric.

    Args:
        name: If not empty, a call prefixes each metric name with `NAME_`.
        precision: The precision of encoding when the evaluator is called, as by a Trainer or `fit`.

    Attributes:
        metric: The names and descriptions of the values that the evaluator computes.
        row_groups: A group id for each row, or None. The bootstrap draws the rows of a group together.
    """

    metric: Metric
    row_groups: np.ndarray | None = None

    def __init__(self, name: str = "", precision: Precision = "fp32") -> None:
        super().__init__()
        self.name = name
        self.precision = precision
        self.primary_metric = f"{name}_{self.metric.name}" if name else self.metric.name

    @property
    def sentences(self) -> list[str]:
        """The distinct texts of the evaluation data."""
        return []

    @property
    def text_columns(self) -> list[Sequence[str]]:
        """The columns of texts by which leaked and duplicate rows are detected. Empty if rows have no such texts."""
        return []

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return an evaluator of the rows of `text_columns` at `indices`.

        Raises:
            SimCSEError: If the metric is undefined on those rows.
        """
        raise NotImplementedError

    def group_near_duplicate_rows(self) -> Self:
        """Return an evaluator whose confidence interval counts near-duplicate rows once. It may be `self`, modified."""
        if columns := self.text_columns:
            row_texts = [" ".join(row) for row in zip(*columns, strict=True)]
            self.row_groups = group_near_duplicates(row_texts)
        return self

    def evaluate_model(self, model: SentenceTransformer, precision: Precision = "fp32") -> EvaluationResult:
        """Return all metrics of `model`, encoding in `precision`, with bootstrap samples of the primary metric."""
        raise NotImplementedError

    def compute_primary_metric(self, model: SentenceTransformer, precision: Precision = "fp32") -> float:
        """Return the metric that selects the best checkpoint. A subclass may override this with a faster path."""
        return self.evaluate_model(model, precision).score.headline

    def aggregate_row_scores(self, row_scores: np.ndarray, **secondary_metrics: float | None) -> EvaluationResult:
        """Build the result of a primary metric that is a mean over rows.

        Args:
            row_scores: The primary metric of each row, of shape [row_count].
            **secondary_metrics: The other values of `metric`, already aggregated.

        Returns:
            The score, with bootstrap samples of the mean.
        """
        metric_values = {self.metric.name: float(row_scores.mean()), **secondary_metrics}
        score = Score(metric=self.metric, count=len(row_scores), values=metric_values)
        return EvaluationResult(score, bootstrap.bootstrap_mean(row_scores, self.row_groups))

    def __call__(
        self, model: SentenceTransformer, output_path: str | None = None, epoch: float = -1, steps: int = -1
    ) -> dict[str, Any]:
        """Evaluate `model`, and store the metrics in its model card data.

        Args:
            model: The model to evaluate.
            output_path: Unused; part of the sentence-transformers interface.
            epoch: The training epoch, for the model card.
            steps: The training step, for the model card.

        Returns:
            The defined metrics by name. If an embedding is not finite, only the primary metric, as NaN.
        """
        try:
            metric_values = self.evaluate_model(model, self.precision).score.values
        except NonFiniteEmbeddingError:
            metric_values = {self.metric.name: math.nan}
        defined_values = {name: value for name, value in metric_values.items() if value is not None}
        metrics = self.prefix_name_to_metrics(defined_values, self.name)
        self.store_metrics_in_model_card_data(model, metrics, epoch, steps)
        return metrics


class EmbeddingEvaluator(Evaluator):
    """An evaluator that needs only the embeddings of its `sentences`, all encoded with the same prompt and route."""

    def evaluate_embeddings(self, embeddings: np.ndarray, similarity: str = "cosine") -> EvaluationResult:
        """Compute all metrics from precomputed embeddings.

        Args:
            embeddings: The embeddings of `sentences`, of shape [sentence_count, embedding_dim].
            similarity: A model's `similarity_fn_name`.

        Returns:
            The score, with bootstrap samples of the primary metric.
        """
        raise NotImplementedError

    def compute_primary_metric_from_embeddings(self, embeddings: np.ndarray, similarity: str = "cosine") -> float:
        """Return only the primary metric of `evaluate_embeddings`. A subclass may override this with a faster path."""
        return self.evaluate_embeddings(embeddings, similarity).score.headline

    def evaluate_model(self, model: SentenceTransformer, precision: Precision = "fp32") -> EvaluationResult:
        """Encode `sentences` in `precision`, and evaluate them under the similarity function of `model`."""
        embeddings = BulkEncoder(model, precision)(self.sentences)
        return self.evaluate_embeddings(embeddings, model.similarity_fn_name)

    def compute_primary_metric(self, model: SentenceTransformer, precision: Precision = "fp32") -> float:
        """Return the primary metric of `model`, reusing the tokenization of earlier calls."""
        embeddings = self.pretokenized_texts.compute_embeddings(model, precision).cpu().numpy()
        return self.compute_primary_metric_from_embeddings(embeddings, model.similarity_fn_name)

    @cached_property
    def pretokenized_texts(self) -> PretokenizedTexts:
        """The `sentences`, with their token ids cached for repeated evaluation during training."""
        return PretokenizedTexts(self.sentences)


class PrimaryMetricEvaluator(BaseEvaluator):
    """Computes only the primary metric of another evaluator, which is all that checkpoint selection needs.

    Args:
        evaluator: The evaluator to wrap.
        precision: The precision of encoding.
    """

    def __init__(self, evaluator: Evaluator, precision: Precision) -> None:
        super().__init__()
        self.evaluator = evaluator
        self.precision = precision
        self.primary_metric = evaluator.primary_metric

    def __call__(self, model: SentenceTransformer, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Return the primary metric of `model` by name. It is NaN if an embedding is not finite."""
        try:
            return {self.primary_metric: self.evaluator.compute_primary_metric(model, self.precision)}
        except NonFiniteEmbeddingError:
            return {self.primary_metric: math.nan}


@dataclass(frozen=True)
class EvaluationTask:
    """An evaluation data set and its evaluator.

    Attributes:
        info: The provenance of the data.
        evaluator: Scores a model on the data.
        reported: The value of `Split.reported` in the run record.
        is_benchmark: Whether the data is a published benchmark. No row of one is dropped or grouped, so that scores
            are comparable with published ones.
        labeled_rows: All rows of a labeled source, of which `evaluator` may hold only a sample.
    """

    info: DataInfo
    evaluator: Evaluator
    reported: bool = True
    is_benchmark: bool = False
    labeled_rows: ReadResult | None = None

    def drop_seen_rows(self, is_seen: np.ndarray) -> "EvaluationTask | None":
        """Return the task without the rows in the boolean mask `is_seen`, or None if the metric is then undefined."""
        if not is_seen.any():
            return self
        if is_seen.all():
            return None
        try:
            evaluator = self.evaluator.select_rows(np.flatnonzero(~is_seen))
        except SimCSEError:
            return None
        skipped_counts = self.info.skipped | {"seen by the model": int(is_seen.sum())}
        return replace(self, info=self.info.model_copy(update={"skipped": skipped_counts}), evaluator=evaluator)

    def group_near_duplicate_rows(self) -> "EvaluationTask":
        """Return the task with near-duplicate rows counted once. A benchmark is returned unchanged."""
        return self if self.is_benchmark else replace(self, evaluator=self.evaluator.group_near_duplicate_rows())
