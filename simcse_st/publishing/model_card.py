"""Model card rendering from a Jinja template and a run record. An undefined variable is an error."""

import re
import shlex
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from simcse_st.errors import SimCSEError, summarize_error
from simcse_st.evaluation.beir import RETRIEVAL_METRIC
from simcse_st.evaluation.classification import CLASSIFICATION_METRIC
from simcse_st.publishing.card_context import (
    PLACEHOLDER_REPO_ID,
    build_card_context,
    build_card_sections,
    render_card_metadata,
)
from simcse_st.publishing.card_sections import CardSections
from simcse_st.reporting import plots
from simcse_st.runs import DataInfo, Difference, Run, Score, Split
from simcse_st.runs.scores import SPEARMAN_METRIC, TOP1_METRIC

CARD_NAME = "README.md"
PLOT_NAME = "dev_curve.png"
_TEMPLATE_NAME = "model_card_template.md"

_HTML_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "\\": "&bsol;"})
_MARKDOWN_SYNTAX_REGEX = re.compile(r"[`*\[\]{}|#~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|-(?=-)")
_LIST_NUMBER_REGEX = re.compile(r"^(\d+)(?=[.)]( |$))")


class _RawMarkdown(str):
    """A string that is inserted into the card without escaping."""


def _escape_markdown(value: Any) -> Any:
    if isinstance(value, _RawMarkdown | int | float | StrictUndefined):
        return value
    text = " ".join(str(value).split())
    text = text.translate(_HTML_ENTITIES)
    text = _MARKDOWN_SYNTAX_REGEX.sub(r"\\\g<0>", text)
    return _LIST_NUMBER_REGEX.sub(r"\1\\", text)


def _format_number(value: float | None, digits: int = 2) -> _RawMarkdown:
    return _RawMarkdown("n/a" if value is None else f"{value:,.{digits}f}")


def _format_count(value: float | None) -> _RawMarkdown:
    return _format_number(value, digits=0)


def read_card_template(path: str | Path | None) -> str:
    """Return the text of the card template at `path`, or of the default template if `path` is None."""
    if path is None:
        # A wheel has the template in this package, and a source checkout has it at the repository root.
        packaged_path = Path(__file__).with_name(_TEMPLATE_NAME)
        path = packaged_path if packaged_path.is_file() else Path(__file__).parents[2] / _TEMPLATE_NAME
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SimCSEError(f"cannot read the card template {path}: {summarize_error(error)}") from error


def render_card(run: Run, repo_id: str = PLACEHOLDER_REPO_ID, sections: CardSections | None = None) -> str:
    """Render the run's card template, or the default template if it has none.

    Args:
        run: The run record.
        repo_id: The repository that the title and the usage example name.
        sections: Overrides the method's description of the run.

    Returns:
        The Markdown text, with YAML front matter.

    Raises:
        SimCSEError: The template has a syntax error or uses an undefined variable.
    """
    sections = sections or build_card_sections(run)
    context = build_card_context(run, repo_id, sections)
    raw_variables = {
        "metadata": render_card_metadata(context),
        # An indented code block, because a file name could close a fenced one.
        "command": "\n".join(f"    {line}" for line in shlex.join(run.command).splitlines()),
        "repo": repo_id,
        "picture": PLOT_NAME,
        "usage": sections.usage,
        "papers": "; ".join(f"[{title}]({url})" for title, url in sections.papers.items()),
    }
    context |= {name: _RawMarkdown(text) for name, text in raw_variables.items()}
    environment = SandboxedEnvironment(
        undefined=StrictUndefined,
        finalize=_escape_markdown,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"figure": _format_number, "count": _format_count}
    try:
        template = environment.from_string(run.card_template or read_card_template(None))
        return template.render(context)
    except (TemplateError, TypeError) as error:
        raise SimCSEError(f"cannot render the card template: {summarize_error(error)}") from error


def render_card_files(run: Run, repo_id: str = PLACEHOLDER_REPO_ID) -> dict[str, bytes]:
    """Render the model card and, if the run reports a validation score, the plot of its validation curve.

    Args:
        run: The run record.
        repo_id: The repository that the card names.

    Returns:
        File contents by file name.
    """
    card_files = {CARD_NAME: render_card(run, repo_id).encode()}
    if run.dev_curve and run.dev and run.dev.reported:
        card_files[PLOT_NAME] = plots.plot_dev_curve(run)
    return card_files


def validate_card_template(template: str, recipe_name: str, settings: dict[str, Any]) -> None:
    """Render a user's template with a dummy run, so that its errors are reported before training.

    Args:
        template: The Jinja source.
        recipe_name: The recipe of the planned run.
        settings: The settings that its run.json will store.

    Raises:
        SimCSEError: The template cannot be rendered.
    """
    dataset = _build_dummy_record(DataInfo, hub_id=None, split=None, skipped={})
    # The run's metric is unknown until its data is read, so the score has the values of every metric.
    value_names: list[str] = []
    for metric in (SPEARMAN_METRIC, TOP1_METRIC, CLASSIFICATION_METRIC, RETRIEVAL_METRIC):
        value_names += [*metric.figures, metric.unit]
    score = Score(metric=SPEARMAN_METRIC, count=1, values=dict.fromkeys(value_names, 1.0))
    difference = Difference(value=0, interval=(0, 0), p_value=1)
    split = Split(data=dataset, trained=score, start=score, difference=difference)
    run = _build_dummy_record(
        Run,
        recipe=recipe_name,
        settings=settings,
        card_template=template,
        train_data=dataset,
        dev=split,
        test=split,
        base_model_id=None,
        prompts={},
        sources={},
        versions=dict.fromkeys(("python", *Run.LIBRARIES), ""),
        learned_temperature=1.0,
    )
    render_card(run, sections=CardSections(subject="", method=[], pooling={"training": "", "inference": ""}))


def _build_dummy_record(record_class: Any, **field_values: Any) -> Any:
    """Construct a pydantic model without validation, with a placeholder for each field that is not given."""
    placeholders = {int: 1, float: 1.0, str: "", int | None: 1, float | None: 1.0}
    defaults = {name: placeholders.get(field.annotation, []) for name, field in record_class.model_fields.items()}
    return record_class.model_construct(**defaults | field_values)
