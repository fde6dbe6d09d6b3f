"""The evaluate and report commands."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from simcse_st.choices import Precision, StockPooling
from simcse_st.commands.arguments import Location, Locations, Model, Positional
from simcse_st.errors import SimCSEError
from simcse_st.hub.scope import enter_hub_scope
from simcse_st.models.options import LoadOptions

logger = logging.getLogger(__name__)


@enter_hub_scope()
def evaluate(
    *models: Model,
    data: Locations = (),
    corpus: Location | None = None,
    suite: Literal["sts"] | None = None,
    data_dir: Location | None = None,
    pairs: Locations = (),
    geometry: Locations = (),
    baselines: Sequence[Literal["start", "tfidf", "untrained"]] = (),
    record: bool = False,
    before: Model | None = None,
    include_seen: bool = False,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    pooling: StockPooling | None = None,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    precision: Precision = "fp32",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> dict[str, Any]:
    """Evaluate models, by default on STS-B.

    The result holds the metrics by data set. With several models or a baseline, it holds those by model.

    Args:
        models: Each is a run directory, a model directory or a Hub model id.
        data: Scored pairs, labeled texts, or a BEIR directory. With --corpus, queries and their documents.
        corpus: The documents to search for the queries of --data: a table or a directory of text files.
        suite: A benchmark suite. sts is STS12 to STS16, STS-B and SICK-R, with their mean.
        data_dir: A directory with the suite's files, to use instead of downloading them from the Hub.
        pairs: Paired items, for top-1 retrieval accuracy in both directions.
        geometry: Unlabeled sentences, for uniformity and anisotropy.
        baselines: Baselines to evaluate too: the run's base model (start or untrained), and character TF-IDF (tfidf).
        record: Add the scores, and their differences from the base model's, to the run and to its model card.
        before: The run's base model, if it cannot be found automatically.
        include_seen: Also score rows from a model's training or dev data. Such a score does not measure generalization.
        columns: The data's column names in the order of their roles, if they cannot be inferred.
        encoding: The data's character encoding, if it is not detected correctly.
        pooling: Overrides the model's pooling, or the mean pooling of a checkpoint that defines none.
        query_prompt: The prefix that the model expects before a query or a single text, such as 'query: '.
        document_prompt: The prefix that the model expects before a document.
        precision: The precision of encoding. auto selects half precision on devices where it is fast.
        trust_remote_code: Allow the models to run custom code.
        allow_pickle: Allow weights that are stored as a pickle.
    """
    _validate_evaluation_choices(models, suite, baselines)
    _require_queries(corpus, data)
    options = LoadOptions(
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
        pooling=pooling,
        query_prompt=query_prompt,
        document_prompt=document_prompt,
    )
    if record:
        _validate_record_options(len(models), precision, options, include_seen)
    from simcse_st.evaluation.baselines import BASE_MODEL_NAME, TFIDF_NAME, load_baseline_models
    from simcse_st.evaluation.runner import EvaluationRunner, compare_results
    from simcse_st.evaluation.suite import read_sts_suite
    from simcse_st.evaluation.task_loading import select_unseen_rows
    from simcse_st.models.loading import load_model
    from simcse_st.models.sources import resolve_model_directory
    from simcse_st.pipeline import recorded_evaluations

    suite_tasks = read_sts_suite(data_dir) if suite or data_dir else {}
    runner = EvaluationRunner.from_sources(
        suite_tasks, data, pairs, geometry, corpus=corpus, columns=columns, encoding=encoding
    )
    if record:
        recorded_evaluations.validate_evaluation_recording(models[0], runner.tasks, before, options)

    models_by_name: dict[str, Model] = {}
    for position, model in enumerate(models, 1):
        if isinstance(model, str | Path):
            resolve_model_directory(model, options)  # so that an invalid name fails before any model is evaluated
            models_by_name[str(model)] = model
        else:
            models_by_name[f"model {position}"] = model
    leakage_sources = () if include_seen else models
    runner.tasks = {name: select_unseen_rows(task, leakage_sources, options) for name, task in runner.tasks.items()}

    tfidf_results = {TFIDF_NAME: runner.evaluate_tfidf()} if "tfidf" in baselines else {}
    is_base_model_requested = before is not None or "start" in baselines or "untrained" in baselines
    base_models = load_baseline_models(models_by_name, before, options) if is_base_model_requested or record else {}
    if is_base_model_requested and not base_models:
        raise SimCSEError(f"the base model of {', '.join(models_by_name)} was not found: pass it as --before")

    results_by_model = {}
    geometry_by_model = {}
    for name, source in (models_by_name | base_models).items():
        logger.info("Scoring %s.", name)
        loaded_model = load_model(source, options if name in models_by_name else options.copy_permissions())
        results_by_model[name] = runner.evaluate_model(loaded_model, precision)
        geometry_by_model[name] = runner.compute_geometry(loaded_model, precision)
    if record:
        run_results = next(iter(results_by_model.values()))
        base_results = results_by_model.get(BASE_MODEL_NAME)
        recorded_evaluations.add_evaluations(models[0], runner.tasks, run_results, base_results)

    comparison = compare_results(results_by_model | tfidf_results)
    metrics_by_model = {name: metrics | geometry_by_model.get(name, {}) for name, metrics in comparison.items()}
    return metrics_by_model if len(metrics_by_model) > 1 else next(iter(metrics_by_model.values()))


@enter_hub_scope()
def report(
    model: Positional[Model],
    data: Location | None = None,
    out: Location = "report.html",
    *,
    corpus: Location | None = None,
    sentences: Location | None = None,
    before: Model | None = None,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    pooling: StockPooling | None = None,
    query_prompt: str | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Path:
    """Write a self-contained HTML report on a model. The report quotes some of your texts.

    Args:
        model: A run directory, a model directory or a Hub model id.
        data: Labeled texts, scored pairs, unlabeled texts, a BEIR directory, or for a retrieval run or with --corpus,
            queries and their documents. Without this or --sentences, the test split of STS-B.
        out: The HTML file to write.
        corpus: The documents to search for the queries of --data: a table or a directory of text files.
        sentences: Texts to read as unlabeled, ignoring any labels or scores.
        before: The model to compare with. For a run, the default is its base model.
        columns: The data's column names in the order of their roles, if they cannot be inferred.
        encoding: The data's character encoding, if it is not detected correctly.
        pooling: Overrides the model's pooling, or the mean pooling of a checkpoint that defines none.
        query_prompt: The prefix that the model expects before a text, such as 'query: '.
        trust_remote_code: Allow the models to run custom code.
        allow_pickle: Allow weights that are stored as a pickle.

    Returns:
        The path of the report.
    """
    if data and sentences:
        raise SimCSEError(f"--data {data} and --sentences {sentences} are mutually exclusive: pass only one")
    _require_queries(corpus, data)
    output_path = Path(out)
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise SimCSEError(f"--out {out} must end in .html or .htm")
    from simcse_st.evaluation.baselines import load_baseline_model
    from simcse_st.models.loading import load_model
    from simcse_st.reporting.page import render_report
    from simcse_st.reporting.report_data import read_report_data
    from simcse_st.storage import ManagedOutput

    options = LoadOptions(
        trust_remote_code=trust_remote_code, allow_pickle=allow_pickle, pooling=pooling, query_prompt=query_prompt
    )
    with ManagedOutput.from_files(out, inputs=[data, corpus, sentences]).stage_files() as staging_directory:
        report_data = read_report_data(model, data, corpus, sentences, columns, encoding, options)
        loaded_model = load_model(model, options)
        base_model = load_baseline_model(model, before, options)
        html = render_report(report_data, model, loaded_model, base_model)
        (staging_directory / output_path.name).write_text(html, encoding="utf-8")
    return output_path


def _require_queries(corpus: Location | None, data: Locations | None) -> None:
    if corpus and not data:
        raise SimCSEError(f"--corpus {corpus} requires --data: pass queries with their documents")


def _validate_evaluation_choices(models: Sequence[Model], suite: str | None, baselines: Sequence[str]) -> None:
    """Validate the arguments of a call from Python, which bypasses the command line's parser."""
    if not models:
        raise SimCSEError("evaluate requires at least one model: a run directory, a model directory or a Hub model id")
    if suite not in (None, "sts"):
        raise SimCSEError(f"--suite {suite} is not supported: the only suite is sts")
    for baseline in baselines:
        if baseline not in ("start", "tfidf", "untrained"):
            raise SimCSEError(f"--baselines {baseline} is not supported: use start, untrained or tfidf")


def _validate_record_options(model_count: int, precision: Precision, options: LoadOptions, include_seen: bool) -> None:
    if model_count > 1:
        raise SimCSEError(f"--record requires exactly one run, but model_count={model_count}")
    if precision != "fp32":
        raise SimCSEError(f"--record stores only fp32 scores: omit --precision {precision}")
    if options.has_overrides:
        raise SimCSEError("--record scores the model as exported: omit --pooling, --query-prompt and --document-prompt")
    if include_seen:
        raise SimCSEError("--record stores only scores on unseen rows: omit --include-seen")
