"""Reading the texts of a report, and choosing its evaluator."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from simcse_st.data.readers import has_class_labels, read_sentences
from simcse_st.evaluation.beir import is_beir_directory
from simcse_st.evaluation.evaluator import EmbeddingEvaluator
from simcse_st.evaluation.retrieval import RetrievalEvaluator, read_retrieval_task
from simcse_st.evaluation.task_loading import SeenDataError, read_evaluation_task, select_unseen_rows
from simcse_st.models.loading import ModelSource
from simcse_st.models.options import LoadOptions
from simcse_st.models.sources import find_run
from simcse_st.recipes import STSB
from simcse_st.runs import DataInfo
from simcse_st.storage.paths import is_local_path


@dataclass(frozen=True)
class ReportData:
    """The data set of a report.

    Attributes:
        info: The provenance of the data.
        texts: The distinct texts.
        evaluator: Scores the embeddings of `texts`. None if the data is unlabeled or `is_seen_by_model`.
        is_seen_by_model: Whether the data has labels or scores that are ignored, because it was the model's training
            or dev data.
    """

    info: DataInfo
    texts: list[str]
    evaluator: EmbeddingEvaluator | RetrievalEvaluator | None = None
    is_seen_by_model: bool = False


def read_report_data(
    model: ModelSource,
    data: str | Path | None,
    corpus: str | Path | None,
    sentences: str | Path | None,
    columns: Sequence[str],
    encoding: str | None,
    options: LoadOptions,
) -> ReportData:
    """Read the data set of a report, by default the test split of STS-B.

    Args:
        model: The evaluated model. Rows that it has seen are not scored.
        data: A source of labeled texts, scored pairs, queries or unlabeled texts.
        corpus: The documents to search, if `data` has queries.
        sentences: A source to read as unlabeled texts, instead of `data`.
        columns: The column names in the order of their roles, or empty to infer them.
        encoding: The character encoding, or None to detect it.
        options: The options with which `model` is resolved.

    Returns:
        The texts, with an evaluator if they can score `model`.
    """
    source = sentences or data or STSB
    run = find_run(model)
    if data and (corpus or is_beir_directory(data) or (run and run.recipe == "retrieval")):
        chunking = run.settings.get("chunking", True) if run else True
        task = select_unseen_rows(read_retrieval_task(data, corpus, columns, encoding, chunking), [model], options)
        assert isinstance(task.evaluator, RetrievalEvaluator)
        return ReportData(task.info, task.evaluator.sentences, task.evaluator)
    if sentences or _may_be_unlabeled(source, columns, encoding):
        rows = read_sentences(source, columns=columns, encoding=encoding)
        if sentences or rows.info.kind == "sentences":
            return ReportData(rows.info, rows.table["text"][:])
    task = read_evaluation_task(source, "validation" if data else "test", columns=columns, encoding=encoding)
    unscored_data = ReportData(task.info, task.evaluator.sentences, is_seen_by_model=True)
    if run and run.dev and run.dev.data.sha256 == task.info.sha256:
        return unscored_data
    try:
        task = select_unseen_rows(task, [model], options)
    except SeenDataError:
        return unscored_data
    assert isinstance(task.evaluator, EmbeddingEvaluator)
    return ReportData(task.info, task.evaluator.sentences, task.evaluator)


def _may_be_unlabeled(source: str | Path, columns: Sequence[str], encoding: str | None) -> bool:
    if not is_local_path(source) or len(columns) >= 2:
        return False
    return not has_class_labels(source, columns=columns, encoding=encoding)
