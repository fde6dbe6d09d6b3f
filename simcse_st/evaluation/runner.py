"""Evaluation of several models on several data sets, and their comparison with the first model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, Self

import numpy as np
from sentence_transformers import SentenceTransformer

from simcse_st.choices import Precision
from simcse_st.data.readers import read_sentences
from simcse_st.encoding.bulk_encoder import BulkEncoder
from simcse_st.errors import SimCSEError
from simcse_st.evaluation import bootstrap
from simcse_st.evaluation.baselines import compute_tfidf_cosines
from simcse_st.evaluation.encoder_cache import SharedEncoderCache
from simcse_st.evaluation.evaluator import EmbeddingEvaluator, EvaluationResult, EvaluationTask
from simcse_st.evaluation.geometry import compute_cosine_statistics, compute_singular_spectrum
from simcse_st.evaluation.retrieval import read_retrieval_task
from simcse_st.evaluation.sts import STSBEvaluator
from simcse_st.evaluation.suite import STS_TASK_SIZES
from simcse_st.evaluation.task_loading import read_evaluation_task, read_matching_task
from simcse_st.recipes import STSB
from simcse_st.runs import Score
from simcse_st.runs.scores import SPEARMAN_METRIC
from simcse_st.storage.paths import is_local_path

MetricValues = dict[str, Any]
DataSources = str | Path | Sequence[str | Path]

SUITE_MEAN_NAME = "mean"
_FILE_EXTENSIONS_PATTERN = re.compile(r"(\.[A-Za-z]\w{0,6})+$")


@dataclass
class EvaluationRunner:
    """Evaluates models on a fixed collection of data sets.

    Attributes:
        tasks: The data sets that have scores or labels, by name.
        include_suite_mean: Whether `tasks` includes the STS suite, whose mean is then added to the results.
        geometry_texts: The unlabeled data sets, by name.
    """

    tasks: dict[str, EvaluationTask]
    include_suite_mean: bool
    geometry_texts: dict[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def from_sources(
        cls,
        suite_tasks: dict[str, EvaluationTask],
        data: DataSources,
        pairs: DataSources,
        geometry: DataSources,
        corpus: str | Path | None = None,
        **read_options: Any,
    ) -> Self:
        """Read the data sets of an evaluation. If none is given, read the dev and test splits of STS-B.

        Args:
            suite_tasks: The tasks of the STS suite, or an empty dict.
            data: Sources of scored pairs or labeled texts, or BEIR directories.
            pairs: Sources of paired items.
            geometry: Sources of unlabeled texts.
            corpus: The documents to search. If it is given, each of `data` is a source of queries.
            **read_options: `columns` and `encoding`, for the readers.

        Returns:
            A runner in which each data set has a unique name.
        """
        runner = cls(dict(suite_tasks), include_suite_mean=bool(suite_tasks))
        if not (suite_tasks or data or pairs or geometry):
            runner.tasks = {f"stsb-{split}": read_evaluation_task(STSB, split) for split in ("dev", "test")}
        for source in _to_source_list(data):
            name = runner._choose_unique_name(source, "data")
            if corpus:
                runner.tasks[name] = read_retrieval_task(source, corpus, **read_options)
            else:
                runner.tasks[name] = read_evaluation_task(source, "test", **read_options)
        for source in _to_source_list(pairs):
            name = runner._choose_unique_name(source, "pairs")
            runner.tasks[name] = read_matching_task(source, "test", **read_options)
        for source in _to_source_list(geometry):
            name = runner._choose_unique_name(source, "geometry")
            runner.geometry_texts[name] = read_sentences(source, **read_options).table["text"]
        return runner

    def evaluate_model(self, model: SentenceTransformer, precision: Precision) -> dict[str, EvaluationResult]:
        """Return the result of `model` on each of `tasks`, by task name, encoding in `precision`."""
        embeddings = self._encoder_cache.encode_texts(model, precision)
        index_by_text = {text: index for index, text in enumerate(self._encoder_cache.texts)}
        results = {}
        for name, task in self.tasks.items():
            evaluator = task.evaluator
            if isinstance(evaluator, EmbeddingEvaluator):
                task_embeddings = embeddings[[index_by_text[text] for text in evaluator.sentences]]
                results[name] = evaluator.evaluate_embeddings(task_embeddings, model.similarity_fn_name)
            else:
                results[name] = evaluator.evaluate_model(model, precision)
        return self._add_suite_mean(results)

    def evaluate_tfidf(self) -> dict[str, EvaluationResult]:
        """Return the result of the TF-IDF baseline on each task of scored pairs. It is undefined for other tasks."""
        results = {}
        for name, task in self.tasks.items():
            evaluator = task.evaluator
            if isinstance(evaluator, STSBEvaluator):
                cosines = compute_tfidf_cosines(evaluator.pairs)
                results[name] = evaluator.pairs.evaluate_similarities(cosines, evaluator.row_groups)
        if not results:
            raise SimCSEError("--baselines tfidf requires scored pairs: pass them as --data or --suite, or omit tfidf")
        return self._add_suite_mean(results)

    def compute_geometry(self, model: SentenceTransformer, precision: Precision) -> dict[str, MetricValues]:
        """Return the cosine statistics and the singular values of `model` on each of `geometry_texts`, by name."""
        results = {}
        for name, texts in self.geometry_texts.items():
            embeddings = BulkEncoder(model, precision)(texts)
            statistics = compute_cosine_statistics(embeddings)
            # These keys are part of the result of `evaluate`.
            results[name] = {
                "sentences": len(texts),
                "uniformity": statistics.uniformity,
                "mean_cosine": statistics.mean_cosine,
                "least_cosine": statistics.min_cosine,
                "greatest_cosine": statistics.max_cosine,
                "spectrum": compute_singular_spectrum(embeddings).tolist(),
            }
        return results

    @cached_property
    def _encoder_cache(self) -> SharedEncoderCache:
        # The suite's tasks share a third of their sentences, so each distinct text is encoded once.
        texts = []
        for task in self.tasks.values():
            if isinstance(task.evaluator, EmbeddingEvaluator):
                texts += task.evaluator.sentences
        return SharedEncoderCache(list(dict.fromkeys(texts)))

    def _choose_unique_name(self, source: str | Path, source_type: str) -> str:
        """Return the first unused name of: the file's stem, the whole source, and the source with a suffix."""
        used_names = (*self.tasks, *self.geometry_texts, SUITE_MEAN_NAME)
        short_name = _FILE_EXTENSIONS_PATTERN.sub("", PurePath(source).name) if is_local_path(source) else str(source)
        candidates = (short_name, str(source), f"{source} ({source_type} {len(used_names)})")
        return next(name for name in candidates if name and name not in used_names)

    def _add_suite_mean(self, results: dict[str, EvaluationResult]) -> dict[str, EvaluationResult]:
        if not self.include_suite_mean:
            return results
        suite_results = [results[name] for name in STS_TASK_SIZES]
        mean_spearman = np.mean([result.score.headline for result in suite_results])
        pair_count = sum(result.score.count for result in suite_results)
        score = Score(metric=SPEARMAN_METRIC, count=pair_count, values={SPEARMAN_METRIC.name: float(mean_spearman)})
        bootstrap_samples = np.mean([result.bootstrap_samples for result in suite_results], axis=0)
        return results | {SUITE_MEAN_NAME: EvaluationResult(score, bootstrap_samples)}


def compare_results(results_by_model: dict[str, dict[str, EvaluationResult]]) -> dict[str, dict[str, MetricValues]]:
    """Compare each model's results with those of the first model.

    Args:
        results_by_model: Results by model name and then by task name.

    Returns:
        By model name and task name: the metrics and the 95% `interval` of the primary metric. Each model after the
        first also has `difference`, `difference_interval` and `p_value`.
    """
    reference_results = next(iter(results_by_model.values()))
    summaries = {}
    for model_name, results in results_by_model.items():
        summaries[model_name] = {
            task_name: _summarize_result(result, reference_results[task_name]) for task_name, result in results.items()
        }
    return summaries


def _summarize_result(result: EvaluationResult, reference: EvaluationResult) -> MetricValues:
    summary: MetricValues = dict(result.score.figures)
    summary["interval"] = bootstrap.compute_confidence_interval(result.bootstrap_samples)
    if result is not reference:
        difference = result.compute_difference(reference)
        summary["difference"] = difference.value
        summary["difference_interval"] = list(difference.interval)
        summary["p_value"] = difference.p_value
    return summary


def _to_source_list(sources: DataSources) -> Sequence[str | Path]:
    return [sources] if isinstance(sources, str | Path) else sources
