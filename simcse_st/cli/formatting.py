"""Render each command's result as text. In every public function, `kwargs` holds the flags that were given."""

import re
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from tabulate import tabulate

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]+")  # a user's text must not inject terminal control codes
_DECIMAL_PLACES = dict.fromkeys(("alignment", "uniformity", "mean_cosine", "least_cosine", "greatest_cosine"), 4)
_DECIMAL_PLACES["p_value"] = 3
_COLUMN_TITLES = {
    "interval": "95% interval",
    "difference": "minus the first",
    "difference_interval": "its interval",
    "spectrum": "singular 2, 10, 100",
}
_MAX_PREVIEW_LENGTH = 200
_MAX_LISTED_CLUSTER_COUNT = 20
_NO_LABEL = "(no label)"


def _sanitize_text(value: Any) -> str:
    return _CONTROL_CHARACTERS.sub(" ", str(value))


def _format_table(rows: list[list[Any]], headers: list[str]) -> str:
    sanitized_rows = [list(map(_sanitize_text, row)) for row in rows]
    return tabulate(sanitized_rows, list(map(_sanitize_text, headers)), disable_numparse=True)


def _format_metric_value(name: str, value: Any) -> str:
    if value is None:
        return ""
    if name == "spectrum":
        return " ".join(f"{value[index]:.2f}" for index in (1, 9, 99) if index < len(value))
    if isinstance(value, list):
        return "{:.1f} to {:.1f}".format(*value)
    if isinstance(value, int) or name == "documents":
        return f"{value:,.0f}"
    return f"{value:.{_DECIMAL_PLACES.get(name, 2)}f}"


def format_training_result(result: Any, kwargs: dict[str, Any]) -> str:
    """Render a run's verdict, its scores, and the commands that load and publish its model."""
    run = result.run
    run_directory = shlex.quote(str(result.folder))
    no_verdict_message = (
        "The model's quality was not measured. To measure it, give labeled texts or scored pairs that it has not "
        f"seen:\n  simcse-st evaluate {run_directory} --data FILE --record"
    )
    if advice := result.card_sections.measuring_advice:
        no_verdict_message = f"The model's quality was not measured. {advice}"
    paragraphs = ["\n".join(map(_sanitize_text, run.verdicts)) or no_verdict_message, _format_training_summary(run)]
    if not run.kept_start:
        paragraphs += map(_sanitize_text, result.card_sections.purpose)
    paragraphs += [_format_split_scores(role, split) for role, split in run.reported]

    trust_argument = ", trust_remote_code=True" if run.needs_remote_code else ""
    usage_lines = [
        "Load it:",
        "  from sentence_transformers import SentenceTransformer",
        f"  model = SentenceTransformer({result.model_path!r}{trust_argument})",
    ]
    if result.publish_result:
        usage_lines.append(format_publish_result(result.publish_result, kwargs))
    elif not run.kept_start and not run.is_worse:
        usage_lines += ["Publish it:", f"  simcse-st publish {run_directory} OWNER/NAME"]
    return "\n\n".join([*paragraphs, "\n".join(usage_lines)])


def _format_training_summary(run: Any) -> str:
    duration = f"{run.train_seconds:.0f} s" if run.train_seconds < 120 else f"{run.train_seconds / 60:.1f} min"
    summary = f"Trained {run.recipe} for {run.steps:,} steps in {duration} ({run.precision}, {run.code_path} path)"
    summary += "." if run.kept_start else f", and kept step {run.best_step:,}."
    if run.skipped_steps:
        summary += f" The gradients of {run.skipped_steps:,} steps were not finite, so those were skipped."
    return summary


def _format_split_scores(role: str, split: Any) -> str:
    metric = split.trained.metric
    rows = []
    for model_name, score in (("the base model", split.start), ("this model", split.trained)):
        if score:
            values = [figure.format(score.values.get(name)) for name, figure in metric.figures.items()]
            rows.append([model_name, *values])
    description = f"{role}: {split.trained.count:,} {metric.unit} of {split.data.name}"
    return _format_table(rows, [description, *(figure.title for figure in metric.figures.values())])


def format_publish_result(result: Any, kwargs: dict[str, Any]) -> str:
    """Render the repository's URL, or after a dry run the model card and the file list."""
    if result.url:
        visibility = "private" if result.private else "public"
        return f"Published {result.url} ({visibility}), revision {result.revision}"
    rows = [[name, f"{size:,}"] for name, size in result.files.items()]
    return f"{result.card}\n{_format_table(rows, ['would upload', 'bytes'])}"


def format_evaluation_results(results: dict[str, Any], kwargs: dict[str, Any]) -> str:
    """Render one table for each primary metric, with a row for each data set and model."""
    first_entry = next(iter(results.values()))
    has_several_models = isinstance(next(iter(first_entry.values())), dict)
    results_by_model = results if has_several_models else {"": results}
    rows_by_metric: dict[str, list[dict[str, str]]] = {}
    for data_name, reference_scores in next(iter(results_by_model.values())).items():
        primary_metric = next(iter(reference_scores))
        for model_name, model_results in results_by_model.items():
            if data_name not in model_results:
                continue
            row = {"data": data_name, "model": model_name} if has_several_models else {"data": data_name}
            row |= {name: _format_metric_value(name, value) for name, value in model_results[data_name].items()}
            rows_by_metric.setdefault(primary_metric, []).append(row)
    return "\n\n".join(_format_metric_table(metric, rows) for metric, rows in rows_by_metric.items())


def _format_metric_table(primary_metric: str, rows: list[dict[str, str]]) -> str:
    present_columns = [name for row in rows for name in row]
    leading_columns = ["data", "model", primary_metric, "interval", "difference", "difference_interval", "p_value"]
    columns = [name for name in dict.fromkeys(leading_columns + present_columns) if name in present_columns]
    cells = [[row.get(name, "") for name in columns] for row in rows]
    return _format_table(cells, [_COLUMN_TITLES.get(name, name) for name in columns])


def format_sweep_results(cells: list[Any], kwargs: dict[str, Any]) -> str:
    """Render each combination's mean scores and their standard deviations."""
    rows = []
    for cell in cells:
        scores = [_format_mean_and_deviation(*cell.compute_score_statistics(role)) for role in ("dev", "test")]
        rows.append([cell.label, len(cell.runs), *scores])
    table = _format_table(rows, ["settings", "runs", "dev", "test"])
    return f"{table}\n\nSee {Path(kwargs['out'], 'sweep.csv')} and sweep.png."


def _format_mean_and_deviation(mean: float | None, deviation: float | None) -> str:
    mean_text = _format_metric_value("", mean)
    return mean_text if deviation is None else f"{mean_text} ± {deviation:.2f}"


def format_hits(hits: list[Any], kwargs: dict[str, Any]) -> str:
    """Render search hits with their kept columns and the start of their best passage."""
    if not hits:
        return "Nothing matches."
    if kwargs.get("passages"):
        return "\n\n".join(map(_format_passage, hits))
    rows = [
        [f"{hit['score']:.4f}", hit["id"], *hit["fields"].values(), hit["passage"][:_MAX_PREVIEW_LENGTH]]
        for hit in hits
    ]
    return _format_table(rows, ["score", "id", *hits[0]["fields"], "text"])


def _format_passage(hit: Any) -> str:
    header = f"{hit['score']:.4f}  {hit['id']} [{hit['start']}:{hit['stop']}]  {hit['heading']}"
    lines = [header, *(f"    {line}" for line in hit["passage"].splitlines())]
    return "\n".join(_sanitize_text(line).rstrip() for line in lines)


def format_predictions(predictions: list[Any], kwargs: dict[str, Any]) -> str:
    """Render each input's predicted label and its score, or with --out the number of inputs of each label."""
    if "out" in kwargs:
        label_counts = Counter(prediction["label"] or _NO_LABEL for prediction in predictions)
        table = _format_table([[label, f"{count:,}"] for label, count in label_counts.most_common()], ["label", "rows"])
        return f"{table}\n\nWrote {len(predictions):,} predictions to {kwargs['out']}"
    rows = []
    for prediction in predictions:
        preview = prediction["input"][:_MAX_PREVIEW_LENGTH]
        rows.append([prediction["label"] or _NO_LABEL, f"{prediction['score']:.4f}", prediction["id"], preview])
    return _format_table(rows, ["label", "score", "id", "input"])


def format_clusters(assignments: list[Any], kwargs: dict[str, Any]) -> str:
    """Render the sizes and keywords of the largest clusters."""
    sizes = Counter(assignment["cluster"] for assignment in assignments)
    keywords = {assignment["cluster"]: assignment["keywords"] for assignment in assignments}
    largest_clusters = sizes.most_common(_MAX_LISTED_CLUSTER_COUNT)
    rows = [[cluster, f"{size:,}", ", ".join(keywords[cluster])] for cluster, size in largest_clusters]
    table = _format_table(rows, ["cluster", "rows", "keywords"])
    return f"{table}\n\nWrote {len(assignments):,} rows in {len(sizes):,} clusters to {kwargs['out']}"


def format_duplicates(duplicates: list[Any], kwargs: dict[str, Any]) -> str:
    """Render the numbers of duplicates and of their originals."""
    original_count = len({duplicate["duplicate_of"] for duplicate in duplicates})
    return f"Wrote {len(duplicates):,} duplicates of {original_count:,} originals to {kwargs['out']}"


def format_encode_result(embeddings: Any, kwargs: dict[str, Any]) -> str:
    """Render the shape and the path of the written embeddings."""
    return f"Wrote {len(embeddings):,} embeddings of dimension {embeddings.shape[1]} to {kwargs['out']}"


def format_remove_result(removed_count: int, kwargs: dict[str, Any]) -> str:
    """Render how many documents were removed."""
    return f"Removed {removed_count:,} {'entry' if removed_count == 1 else 'entries'}"


def format_output_path(path: Any, kwargs: dict[str, Any]) -> str:
    """Render the path that a command wrote."""
    return f"Wrote {path}"
