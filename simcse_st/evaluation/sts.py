"""Semantic textual similarity: Spearman's correlation between a model's similarities and reference scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from scipy.stats import rankdata
from sentence_transformers import SentenceTransformer

from simcse_st.choices import Precision
from simcse_st.data.readers import read_scored_pairs
from simcse_st.data.rows import ReadResult
from simcse_st.data.schema.cells import scale_to_unit_interval
from simcse_st.errors import SimCSEError
from simcse_st.evaluation import bootstrap
from simcse_st.evaluation.evaluator import EmbeddingEvaluator, EvaluationResult
from simcse_st.evaluation.geometry import compute_alignment, compute_cosine_statistics, compute_paired_similarities
from simcse_st.recipes import STSB
from simcse_st.runs import Score
from simcse_st.runs.scores import SPEARMAN_METRIC


def compute_spearman(similarities: np.ndarray, scores: np.ndarray) -> float:
    """Return 100 times Spearman's correlation of two [pair_count] arrays, or 0 if `similarities` is constant."""
    if not np.ptp(similarities):
        return 0.0
    return 100 * float(np.corrcoef(rankdata(similarities), rankdata(scores))[0, 1])


@dataclass(frozen=True)
class ScoredPairs:
    """Sentence pairs, with their reference similarity scores in [0, 1] as `gold_scores`."""

    sentences1: list[str]
    sentences2: list[str]
    gold_scores: np.ndarray

    @cached_property
    def sentences(self) -> list[str]:
        """The distinct sentences of both columns, in order of first occurrence."""
        return list(dict.fromkeys(self.sentences1 + self.sentences2))

    @cached_property
    def sentence_indices(self) -> np.ndarray:
        """The indices into `sentences` of each pair's first and second sentence, of shape [2, pair_count]."""
        index_by_sentence = {sentence: index for index, sentence in enumerate(self.sentences)}
        first_indices = [index_by_sentence[sentence] for sentence in self.sentences1]
        second_indices = [index_by_sentence[sentence] for sentence in self.sentences2]
        return np.array([first_indices, second_indices])

    def compute_similarities(self, embeddings: np.ndarray, similarity: str = "cosine") -> np.ndarray:
        """Compute the similarity of each pair.

        Args:
            embeddings: The embeddings of `sentences`, of shape [sentence_count, embedding_dim].
            similarity: A model's `similarity_fn_name`.

        Returns:
            Similarities of shape [pair_count].
        """
        first_indices, second_indices = self.sentence_indices
        return compute_paired_similarities(embeddings[first_indices], embeddings[second_indices], similarity)

    def evaluate_similarities(
        self, similarities: np.ndarray, groups: np.ndarray | None, **secondary_metrics: float | None
    ) -> EvaluationResult:
        """Correlate predicted similarities with the reference scores.

        Args:
            similarities: One prediction for each pair, of shape [pair_count].
            groups: A group id for each pair, or None. The bootstrap draws the pairs of a group together.
            **secondary_metrics: Further values for the score, such as `alignment` and `uniformity`.

        Returns:
            The score, with bootstrap samples of Spearman's correlation.
        """
        metric_values = {"spearman": compute_spearman(similarities, self.gold_scores), **secondary_metrics}
        score = Score(metric=SPEARMAN_METRIC, count=len(self.gold_scores), values=metric_values)
        return EvaluationResult(score, bootstrap.bootstrap_spearman(similarities, self.gold_scores, groups))


class STSBEvaluator(EmbeddingEvaluator):
    """Computes Spearman's correlation multiplied by 100 (the primary metric), alignment and uniformity.

    Args:
        sentences1: The first sentence of each pair.
        sentences2: The second sentence of each pair.
        scores: The reference similarity of each pair, from 0 to 5 or from 0 to 1.
        name: A prefix for the metric names.
        precision: The precision of encoding when the evaluator is called.

    Example:
        >>> from sentence_transformers import SentenceTransformer
        >>> model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
        >>> evaluator = STSBEvaluator(["A man sings.", "A man sings."], ["A man sings.", "It rains."], [5, 0])
        >>> round(evaluator(model)["spearman"])
        100
    """

    metric = SPEARMAN_METRIC

    def __init__(
        self,
        sentences1: Sequence[str],
        sentences2: Sequence[str],
        scores: Sequence[float] | np.ndarray,
        name: str = "",
        precision: Precision = "fp32",
    ) -> None:
        super().__init__(name, precision)
        score_array = np.array(list(scores), dtype=np.float64)
        if not len(sentences1) == len(sentences2) == len(score_array):
            raise SimCSEError(
                "sentences1, sentences2 and scores must have the same length, "
                f"but have {len(sentences1)}, {len(sentences2)} and {len(score_array)}"
            )
        non_finite_scores = score_array[~np.isfinite(score_array)]
        if len(non_finite_scores):
            raise SimCSEError(f"scores must be finite, but include {non_finite_scores[0]}")
        distinct_scores = np.unique(score_array)
        if len(distinct_scores) < 2:
            raise SimCSEError(
                "Spearman's correlation requires at least two distinct values in scores, "
                f"but they are {distinct_scores.tolist()}"
            )
        self.pairs = ScoredPairs(list(sentences1), list(sentences2), scale_to_unit_interval(score_array))

    @classmethod
    def from_rows(cls, rows: ReadResult, **kwargs: Any) -> Self:
        """Build an evaluator from the columns `sentence1`, `sentence2` and `score`. `kwargs` go to the constructor."""
        columns = rows.table.to_dict()
        return cls(columns["sentence1"], columns["sentence2"], columns["score"], **kwargs)

    @classmethod
    def load(cls, source: str | Path = STSB, split: str = "validation", **kwargs: Any) -> Self:
        """Read scored pairs, by default the dev split of STS-B.

        Args:
            source: A local file or a Hub dataset id.
            split: The split of a source that has several.
            **kwargs: `name` and `precision`, for the constructor.

        Returns:
            An evaluator of the pairs.
        """
        return cls.from_rows(read_scored_pairs(source, split=split), **kwargs)

    @property
    def sentences(self) -> list[str]:
        """The distinct sentences of both columns."""
        return self.pairs.sentences

    @property
    def text_columns(self) -> list[Sequence[str]]:
        """The first and the second sentence of each pair."""
        return [self.pairs.sentences1, self.pairs.sentences2]

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return an evaluator of the pairs at `indices`, which must have at least two distinct scores."""
        sentences1 = [self.pairs.sentences1[index] for index in indices]
        sentences2 = [self.pairs.sentences2[index] for index in indices]
        return type(self)(sentences1, sentences2, self.pairs.gold_scores[indices], self.name, self.precision)

    def evaluate_embeddings(self, embeddings: np.ndarray, similarity: str = "cosine") -> EvaluationResult:
        """Evaluate the embeddings of `sentences`. Alignment and uniformity use cosine, regardless of `similarity`."""
        pairs = self.pairs
        return pairs.evaluate_similarities(
            pairs.compute_similarities(embeddings, similarity),
            self.row_groups,
            alignment=compute_alignment(pairs.compute_similarities(embeddings), pairs.gold_scores),
            uniformity=compute_cosine_statistics(embeddings[pairs.sentence_indices.ravel()]).uniformity,
        )

    def compute_primary_metric_from_embeddings(self, embeddings: np.ndarray, similarity: str = "cosine") -> float:
        """Return Spearman's correlation from the embeddings of `sentences`, without geometry or bootstrapping."""
        return compute_spearman(self.pairs.compute_similarities(embeddings, similarity), self.pairs.gold_scores)

    def compute_primary_metric(self, model: SentenceTransformer, precision: Precision = "fp32") -> float:
        """Return Spearman's correlation of `model`, reusing the tokenization of earlier calls."""
        # Similarities are computed on the device, so that one scalar per pair is copied to the host, not two vectors.
        embeddings = self.pretokenized_texts.compute_embeddings(model, precision)
        first_indices, second_indices = torch.from_numpy(self.pairs.sentence_indices).to(embeddings.device)
        first_embeddings = embeddings.index_select(0, first_indices)
        second_embeddings = embeddings.index_select(0, second_indices)
        similarities = model.similarity_pairwise(first_embeddings, second_embeddings).cpu().numpy()
        return compute_spearman(similarities, self.pairs.gold_scores)
