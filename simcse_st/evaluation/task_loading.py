"""Reading an evaluation source, choosing its evaluator, and removing the rows that a model has seen."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from simcse_st.data.readers import has_class_labels, read_labeled_texts, read_scored_pairs, read_tower_pairs
from simcse_st.errors import SimCSEError
from simcse_st.evaluation.beir import BeirEvaluator, is_beir_directory
from simcse_st.evaluation.classification import LabelEvaluator
from simcse_st.evaluation.evaluator import EvaluationTask
from simcse_st.evaluation.matching import MatchingEvaluator
from simcse_st.evaluation.seen_texts import SeenTexts
from simcse_st.evaluation.splits import recover_seen_labels
from simcse_st.evaluation.sts import STSBEvaluator
from simcse_st.models.loading import ModelSource
from simcse_st.models.options import LoadOptions
from simcse_st.models.sources import find_run
from simcse_st.recipes import STSB
from simcse_st.storage.paths import expand_path

logger = logging.getLogger(__name__)

# These identify local copies of the dev and test splits of STS-B.
_STSB_DIGESTS = (
    "7a703655ba138c8fe0ecff1fc03cf441bfed89f0048b9bb56ca80b368fe3aef4",
    "aa3b1c4b454a484bc889c3844dec3ac34011ff4aad45151e71000862079de2c4",
)


class SeenDataError(SimCSEError):
    """The metric is undefined on the rows that the model has not seen."""


def read_evaluation_task(
    source: str | Path,
    split: str,
    *,
    name: str = "",
    columns: Sequence[str] = (),
    encoding: str | None = None,
    flag: str = "--columns",
) -> EvaluationTask:
    """Read scored pairs, labeled texts or a BEIR directory, and choose the evaluator by the type of the data.

    Args:
        source: A local file or directory, or a Hub dataset id.
        split: The split of a source that has several.
        name: A prefix for the metric names in a Trainer's logs.
        columns: The column names in the order of their roles, or empty to infer them.
        encoding: The character encoding, or None to detect it.
        flag: The command-line flag that error messages name for `columns`.

    Returns:
        The task. The dev and test splits of STS-B are marked as benchmarks.
    """
    if is_beir_directory(source):
        qrels_split = "dev" if split == "validation" else split
        beir_evaluator = BeirEvaluator(expand_path(source), qrels_split, name, encoding)
        return EvaluationTask(beir_evaluator.info, beir_evaluator)
    read_options: dict[str, Any] = {"split": split, "columns": columns, "encoding": encoding}
    if has_class_labels(source, **read_options):
        rows = read_labeled_texts(source, **read_options, flag=flag)
        return EvaluationTask(rows.info, LabelEvaluator.from_rows(rows, name=name), labeled_rows=rows)
    rows = read_scored_pairs(source, **read_options, flag=flag)
    evaluator = STSBEvaluator.from_rows(rows, name=name)
    is_hub_stsb = rows.info.hub_id == STSB and rows.info.split != "train"
    return EvaluationTask(rows.info, evaluator, is_benchmark=is_hub_stsb or rows.info.sha256 in _STSB_DIGESTS)


def read_matching_task(source: str | Path, split: str, *, name: str = "", **read_options: Any) -> EvaluationTask:
    """Read paired items for top-1 retrieval.

    Args:
        source: A local file or directory, or a Hub dataset id.
        split: The split of a source that has several.
        name: A prefix for the metric names in a Trainer's logs.
        **read_options: Further arguments of `read_tower_pairs`.

    Returns:
        A task with a `MatchingEvaluator`.
    """
    rows = read_tower_pairs(source, split=split, **read_options)
    return EvaluationTask(rows.info, MatchingEvaluator(rows.table["left"], rows.table["right"], name=name))


def select_unseen_rows(task: EvaluationTask, models: Sequence[ModelSource], options: LoadOptions) -> EvaluationTask:
    """Drop the rows that were in the training or dev data of any model, and count near-duplicates once.

    Args:
        task: The task to filter. A benchmark is returned unchanged.
        models: The models to be evaluated.
        options: The options with which `models` are resolved.

    Returns:
        The task on the remaining rows.

    Raises:
        SeenDataError: If the metric is undefined on the remaining rows.
    """
    if task.is_benchmark:
        return task
    seen_texts = SeenTexts.from_models(models, options)
    if task.labeled_rows:
        for model in models:
            if run := find_run(model):
                seen_texts = seen_texts.with_signature_sets(*recover_seen_labels(task.labeled_rows, run))
    is_seen = seen_texts.match_rows(task.evaluator.text_columns)
    summary = (
        f"{is_seen.sum():,} of the {len(is_seen):,} rows of {task.info.name} were training or validation data of "
        "this model, or are near-duplicates of such rows"
    )
    unseen_task = task.drop_seen_rows(is_seen)
    if unseen_task is None:
        raise SeenDataError(
            f"{summary}, and the remaining rows cannot be scored: pass unseen data, or retrain with it as --test"
        )
    if is_seen.any():
        logger.info("%s. Only the remaining rows are scored.", summary)
    return unseen_task.group_near_duplicate_rows()
