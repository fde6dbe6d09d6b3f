"""Rendering of the HTML report: scores and error analysis for labeled data, and topics for unlabeled data."""

import base64
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from sentence_transformers import SentenceTransformer

from simcse_st.evaluation import bootstrap
from simcse_st.evaluation.baselines import TFIDF_NAME, compute_tfidf_cosines
from simcse_st.evaluation.classification import LabelEvaluator
from simcse_st.evaluation.encoder_cache import SharedEncoderCache
from simcse_st.evaluation.evaluator import EvaluationResult
from simcse_st.evaluation.geometry import (
    CosineStatistics,
    compute_cosine_histogram,
    compute_cosine_statistics,
    compute_singular_spectrum,
)
from simcse_st.evaluation.retrieval import RetrievalEvaluator
from simcse_st.evaluation.sts import ScoredPairs, STSBEvaluator
from simcse_st.models.loading import ModelSource
from simcse_st.models.sources import find_run
from simcse_st.modules.towers import extract_tower
from simcse_st.reporting import error_analysis, plots
from simcse_st.reporting.projection import project_embeddings
from simcse_st.reporting.query_changes import compare_queries
from simcse_st.reporting.report_data import ReportData
from simcse_st.retrieval.topics import find_topics
from simcse_st.retrieval.torch_backend import create_torch_encoder
from simcse_st.runs import Run
from simcse_st.similarity import find_top_k, normalize_embeddings

logger = logging.getLogger(__name__)

_MODEL_NAME = "this model"
_BASE_MODEL_NAME = "the base model"
_NEIGHBOR_QUERY_COUNT = 8
_NEIGHBOR_COUNT = 3
_MIN_TOPIC_TEXT_COUNT = 50
MAX_SAMPLE_SIZE = 10_000  # of unlabeled texts, for all but the topics; more would not visibly change a plot
# Above these mean cosines, the report calls an embedding space collapsed or anisotropic.
_COLLAPSE_THRESHOLD = 0.9
_ANISOTROPY_THRESHOLD = 0.5

# (text, cosine) of each neighbor, by query text and then by model name.
_NeighborTable = dict[str, dict[str, list[tuple[str, float]]]]


@dataclass(frozen=True)
class _EmbeddingSpace:
    """One model's embeddings of the report's texts."""

    embeddings: np.ndarray
    similarity_fn_name: str
    cosine_statistics: CosineStatistics


def render_report(
    report_data: ReportData, source: ModelSource, model: SentenceTransformer, base_model: SentenceTransformer | None
) -> str:
    """Evaluate a model and render its report.

    Args:
        report_data: The texts, and their evaluator if they have one.
        source: What `model` was loaded from. It gives the title and, for a run directory, the training curves.
        model: The evaluated model.
        base_model: The model to compare with, if any.

    Returns:
        An HTML document with embedded images, which loads no external resource.
    """
    models = {_MODEL_NAME: model} if base_model is None else {_MODEL_NAME: model, _BASE_MODEL_NAME: base_model}
    evaluator = report_data.evaluator
    texts = report_data.texts
    if evaluator is None and len(texts) > MAX_SAMPLE_SIZE:
        texts = [texts[index] for index in np.random.default_rng(0).permutation(len(texts))[:MAX_SAMPLE_SIZE]]
    role = "query" if isinstance(evaluator, RetrievalEvaluator) else "document"
    spaces = _compute_embedding_spaces(texts, {name: extract_tower(models[name], role) for name in models})
    model_space = spaces[_MODEL_NAME]
    run = find_run(source)
    results: dict[str, EvaluationResult] = {}
    query_changes: dict[str, Any] = {}
    if isinstance(evaluator, RetrievalEvaluator):
        results, query_changes = compare_queries(evaluator, models)
    elif evaluator is not None:
        for name, space in spaces.items():
            results[name] = evaluator.evaluate_embeddings(space.embeddings, space.similarity_fn_name)

    images = _plot_training_curves(run) | _plot_geometry(spaces)
    sections: dict[str, Any] = {"topics": [], "class_changes": {}, "confusions": [], "pair_errors": []}
    if isinstance(evaluator, STSBEvaluator):
        pairs = evaluator.pairs
        images |= _plot_sts_results(pairs, model_space, results)
        results[TFIDF_NAME] = pairs.evaluate_similarities(compute_tfidf_cosines(pairs), evaluator.row_groups)
        similarities = pairs.compute_similarities(model_space.embeddings, model_space.similarity_fn_name)
        sections["pair_errors"] = error_analysis.find_largest_rank_errors(pairs, similarities)
    elif isinstance(evaluator, LabelEvaluator):
        sections |= _build_label_sections(evaluator, spaces)
    elif evaluator is None and len(texts) == len(report_data.texts):
        sections |= _build_topic_sections(texts, normalize_embeddings(model_space.embeddings))
    elif evaluator is None:
        logger.info("Encoding all %d texts for the topics.", len(report_data.texts))
        embeddings = create_torch_encoder(extract_tower(model, role), "fp32", role=None)(
            report_data.texts, normalize=True
        )
        sections |= _build_topic_sections(report_data.texts, embeddings)

    scores = {}
    intervals = {}
    differences = {}
    for name, result in results.items():
        scores[name] = result.score
        intervals[name] = bootstrap.compute_confidence_interval(result.bootstrap_samples)
        if name != _MODEL_NAME:
            differences[name] = results[_MODEL_NAME].compute_difference(result)

    return _load_template().render(
        title=Path(source).absolute().name if isinstance(source, str | Path) else "the model",
        data_info=report_data.info,
        is_seen_by_model=report_data.is_seen_by_model,
        run=run,
        spaces=spaces,
        mean_cosine=model_space.cosine_statistics.mean_cosine,
        collapse_threshold=_COLLAPSE_THRESHOLD,
        anisotropy_threshold=_ANISOTROPY_THRESHOLD,
        model_score=scores.get(_MODEL_NAME),
        scores=scores,
        intervals=intervals,
        differences=differences,
        images=images,
        query_changes=query_changes,
        neighbor_table=_sample_nearest_neighbors(texts, spaces),
        sample_size=len(texts) if len(texts) < len(report_data.texts) else None,
        **sections,
    )


def _load_template() -> Template:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters["base64"] = lambda png_bytes: base64.b64encode(png_bytes).decode()
    return environment.get_template("page.html")


def _compute_embedding_spaces(texts: list[str], models: dict[str, SentenceTransformer]) -> dict[str, _EmbeddingSpace]:
    encoder_cache = SharedEncoderCache(texts)
    spaces = {}
    for name, model in models.items():
        logger.info("Encoding %d texts with %s.", len(texts), name)
        embeddings = encoder_cache.encode_texts(model)
        spaces[name] = _EmbeddingSpace(embeddings, model.similarity_fn_name, compute_cosine_statistics(embeddings))
    return spaces


def _build_label_sections(evaluator: LabelEvaluator, spaces: dict[str, _EmbeddingSpace]) -> dict[str, Any]:
    rankings_by_model = {
        name: evaluator.rank_queries(space.embeddings, space.similarity_fn_name) for name, space in spaces.items()
    }
    rankings = rankings_by_model[_MODEL_NAME]
    base_rankings = rankings_by_model.get(_BASE_MODEL_NAME)
    sections: dict[str, Any] = {"confusions": error_analysis.find_top_confusions(evaluator, rankings, base_rankings)}
    if base_rankings is not None:
        sections["class_changes"] = error_analysis.find_largest_class_changes(evaluator, rankings, base_rankings)
    return sections


def _build_topic_sections(texts: list[str], embeddings: np.ndarray) -> dict[str, Any]:
    if len(texts) < _MIN_TOPIC_TEXT_COUNT:
        return {}
    corpus_topics, topic_indices = find_topics(texts, embeddings)
    sample_indices, points = project_embeddings(embeddings)
    return {
        "topics": corpus_topics,
        "topic_map": plots.plot_topic_map(points, topic_indices[sample_indices]),
        "topic_colors": plots.TOPIC_COLORS,
    }


def _plot_training_curves(run: Run | None) -> dict[str, bytes]:
    images = {}
    if run and run.loss_curve:
        images["loss"] = plots.plot_loss_curve(run)
    if run and run.dev and run.dev.reported and run.dev_curve:
        images["dev"] = plots.plot_dev_curve(run)
    return images


def _plot_geometry(spaces: dict[str, _EmbeddingSpace]) -> dict[str, bytes]:
    histograms = {name: compute_cosine_histogram(space.embeddings) for name, space in spaces.items()}
    spectra = {name: compute_singular_spectrum(space.embeddings) for name, space in spaces.items()}
    return {"histogram": plots.plot_cosine_histograms(histograms), "spectrum": plots.plot_singular_spectra(spectra)}


def _plot_sts_results(
    pairs: ScoredPairs, model_space: _EmbeddingSpace, results: dict[str, EvaluationResult]
) -> dict[str, bytes]:
    cosines = pairs.compute_similarities(model_space.embeddings)
    images = {"ratings": plots.plot_cosines_by_score(cosines, pairs.gold_scores)}
    if results[_MODEL_NAME].score.alignment is not None:
        points = {name: (result.score.uniformity, result.score.alignment) for name, result in results.items()}
        images["balance"] = plots.plot_alignment_and_uniformity(points)
    return images


def _sample_nearest_neighbors(texts: list[str], spaces: dict[str, _EmbeddingSpace]) -> _NeighborTable:
    """Find the nearest neighbors by cosine of a seeded sample of `texts`, with the base model's listed first."""
    query_indices = np.random.default_rng(0).permutation(len(texts))[:_NEIGHBOR_QUERY_COUNT]
    neighbor_table: _NeighborTable = {texts[index]: {} for index in query_indices}
    for model_name, space in reversed(spaces.items()):
        # One of the hits is the query itself.
        top_cosines, top_indices = find_top_k(space.embeddings[query_indices], space.embeddings, _NEIGHBOR_COUNT + 1)
        for query_index, cosines, indices in zip(query_indices, top_cosines, top_indices, strict=True):
            hits = zip(indices, cosines, strict=True)
            neighbors = [(texts[index], cosine) for index, cosine in hits if index != query_index]
            neighbor_table[texts[query_index]][model_name] = neighbors[:_NEIGHBOR_COUNT]
    return neighbor_table
