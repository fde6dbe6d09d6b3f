"""Removal of the overlap between a run's training data and its evaluation data, for every method."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from datasets import Dataset

from simcse_st.data.rows import ReadResult
from simcse_st.errors import SimCSEError
from simcse_st.evaluation.evaluator import EvaluationTask
from simcse_st.evaluation.near_duplicates import SignatureHasher, SignatureSet, select_deduplication_columns
from simcse_st.evaluation.seen_texts import SeenTexts
from simcse_st.evaluation.splits import select_subset
from simcse_st.methods.interface import RunData

log = logging.getLogger(__name__)

_MIN_REMAINING_FRACTION = 0.1
_HASHER_SAMPLE_SIZE = 5000
_NEGATIVE_COLUMN = "negative"  # Optional in each row, so a leaked value is blanked and the row stays.


def remove_leakage(data: RunData, inherited_texts: SeenTexts, split_version: int) -> RunData:
    """Drop training rows that nearly duplicate evaluation rows, and test rows that a model has already seen.

    Args:
        data: The data as the method read it.
        inherited_texts: The texts that the base model and any teachers have seen.
        split_version: Version 1 occurs only on resume. Its training rows must not change, so test rows are dropped.

    Returns:
        The filtered data, with `hasher` fitted to its texts.

    Raises:
        SimCSEError: If too few training rows remain, or too few rows of a user's test set.
    """
    data = replace(data, hasher=_fit_hasher(data))
    is_legacy_split = split_version == 1
    seen_texts = inherited_texts.with_signature_sets(*_hash_validation_texts(data))
    if is_legacy_split:
        training_texts = _collect_unique_texts(_get_text_columns(data.train.table))
        seen_texts = seen_texts.with_signature_sets(SignatureSet.from_texts(training_texts, data.hasher))
    test_task = data.test and _select_unseen_test_rows(data.test, seen_texts, is_resumed=is_legacy_split)
    if is_legacy_split:
        return replace(data, test=test_task and test_task.group_near_duplicate_rows())

    evaluation_columns: list[Sequence[str]] = []
    for task in (data.dev, test_task):
        if task and not task.is_benchmark:
            evaluation_columns.extend(task.evaluator.text_columns)
    if evaluation_columns:
        evaluation_signatures = SignatureSet.from_texts(_collect_unique_texts(evaluation_columns), data.hasher)
        data = replace(data, train=_drop_matching_rows(data.train, evaluation_signatures))
    return replace(data, dev=_group_evaluation_duplicates(data.dev), test=_group_evaluation_duplicates(test_task))


def collect_seen_texts(data: RunData, trainer_dataset: Dataset, inherited_texts: SeenTexts) -> SeenTexts:
    """Collect every text that the trained model has seen, in training or in checkpoint selection.

    Args:
        data: The run's data, after `remove_leakage`.
        trainer_dataset: The rows that the Trainer received. If they hold no texts, all of `data.train` counts.
        inherited_texts: The texts that the base model and any teachers have seen.
    """
    columns = _get_text_columns(trainer_dataset) or _get_text_columns(data.train.table)
    training_signatures = SignatureSet.from_texts(_collect_unique_texts(columns), data.hasher)
    return inherited_texts.with_signature_sets(training_signatures, *_hash_validation_texts(data))


def _fit_hasher(data: RunData) -> SignatureHasher:
    table = data.train.table
    stride = max(1, len(table) // _HASHER_SAMPLE_SIZE)
    columns = _get_text_columns(table.select(range(0, len(table), stride)))
    for task in (data.dev, data.test):
        if task:
            columns.extend(task.evaluator.text_columns)
    return SignatureHasher.fit(_collect_unique_texts(columns))


def _group_evaluation_duplicates(task: EvaluationTask | None) -> EvaluationTask | None:
    return task if task is None or _is_held_out(task) else task.group_near_duplicate_rows()


def _is_held_out(task: EvaluationTask) -> bool:
    return (task.info.split or "").startswith("held out")


def _hash_validation_texts(data: RunData) -> list[SignatureSet]:
    texts = _collect_unique_texts(data.dev.evaluator.text_columns) if data.dev else []
    return [SignatureSet.from_texts(texts, data.hasher)] if texts else []


def _select_unseen_test_rows(test_task: EvaluationTask, seen_texts: SeenTexts, *, is_resumed: bool) -> EvaluationTask:
    columns = [] if test_task.is_benchmark else test_task.evaluator.text_columns
    if not columns:
        return test_task
    is_seen = seen_texts.match_rows(columns)
    unseen_task = test_task.drop_seen_rows(is_seen)
    summary = (
        f"{is_seen.sum():,} of the {len(is_seen):,} test rows of {test_task.info.name} are duplicates or "
        "near-duplicates of the validation set, or of the training data of a model that this run builds on"
    )
    if unseen_task is None and not (is_resumed or _is_held_out(test_task)):
        raise SimCSEError(f"{summary}, and the remaining rows cannot be scored: pass other data as --test")
    if is_seen.any():
        log.info("%s. They are not scored.", summary)
    return unseen_task or replace(test_task, reported=False)


def _drop_matching_rows(training_rows: ReadResult, evaluation_signatures: SignatureSet) -> ReadResult:
    table = training_rows.table
    required_columns = table.select_columns([name for name in table.column_names if name != _NEGATIVE_COLUMN])
    is_leaked = np.zeros(len(table), bool)
    for column in _get_text_columns(required_columns):
        is_leaked |= evaluation_signatures.match_texts(column)
    leaked_count = int(is_leaked.sum())
    if len(table) - leaked_count < max(2, _MIN_REMAINING_FRACTION * len(table)):
        raise SimCSEError(
            f"{leaked_count:,} of the {len(table):,} training rows of {training_rows.info.name} are duplicates or "
            "near-duplicates of the validation or test set: pass other data as --dev and --test, or pass --dev none"
        )
    if _NEGATIVE_COLUMN in table.column_names:
        negatives = table[_NEGATIVE_COLUMN][:]
        is_negative_leaked = evaluation_signatures.match_texts(negatives)
        if is_negative_leaked.any():
            negatives = ["" if is_match else text for text, is_match in zip(negatives, is_negative_leaked, strict=True)]
            columns = required_columns.to_dict() | {_NEGATIVE_COLUMN: negatives}
            training_rows = replace(training_rows, table=Dataset.from_dict(columns))
    if not leaked_count:
        return training_rows
    log.info("Dropping %d training rows that duplicate or nearly duplicate the validation or test set.", leaked_count)
    training_rows = select_subset(training_rows, np.flatnonzero(~is_leaked), training_rows.info.split)
    training_rows.info.skipped = training_rows.info.skipped | {"near-duplicates of dev or test": leaked_count}
    return training_rows


def _get_text_columns(table: Dataset) -> list[Sequence[str]]:
    columns = [table[name] for name in table.column_names if name != "label"]
    return [column[:] for column in select_deduplication_columns(columns)]


def _collect_unique_texts(columns: Sequence[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(text for column in columns for text in column if text))
