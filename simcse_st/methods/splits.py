"""Reading a run's data, and splitting it into training, validation ("dev") and test sets."""

import logging
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from datasets import Dataset

from simcse_st.data.readers import has_class_labels, read_labeled_texts
from simcse_st.data.rows import ReadResult
from simcse_st.errors import SimCSEError
from simcse_st.evaluation.classification import LabelEvaluator
from simcse_st.evaluation.evaluator import EvaluationTask, Evaluator
from simcse_st.evaluation.matching import MatchingEvaluator
from simcse_st.evaluation.seen_texts import SeenTexts
from simcse_st.evaluation.splits import LabelSplitter, select_subset, split_pairs
from simcse_st.evaluation.sts import STSBEvaluator
from simcse_st.evaluation.task_loading import read_evaluation_task
from simcse_st.methods.interface import RunData, TrainingMethod
from simcse_st.recipes import SNLI, SNLI_SAMPLE_SIZE, STSB, Recipe
from simcse_st.runs import DataInfo

log = logging.getLogger(__name__)

_HUB_SPLIT_NAMES = {"dev": "validation", "test": "test"}
_NLI_NAME_PATTERN = re.compile(r"(?<![a-z])(?:[amsx]|all|multi)?nli(?![a-z])", re.IGNORECASE)


def get_reader_options(recipe: Recipe) -> dict[str, Any]:
    """Return the keyword arguments with which any reader reads --train."""
    max_record_count = recipe.records or (SNLI_SAMPLE_SIZE if recipe.train == SNLI else None)
    return {"columns": recipe.columns, "encoding": recipe.encoding, "records": max_record_count, "seed": recipe.seed}


def read_explicit_split(
    recipe: Recipe, split_name: str, read_task: Callable[..., EvaluationTask] = read_evaluation_task
) -> EvaluationTask | None:
    """Read the data that --dev or --test names.

    Args:
        recipe: The run's settings.
        split_name: "dev" or "test".
        read_task: The reader, with the signature of `read_evaluation_task`.

    Returns:
        The evaluation task, or None if the setting is "auto" or "none".
    """
    source = getattr(recipe, split_name)
    if source in ("auto", "none"):
        return None
    return read_task(
        source,
        _HUB_SPLIT_NAMES[split_name],
        name=split_name,
        columns=getattr(recipe, f"{split_name}_columns"),
        encoding=recipe.encoding,
        flag=f"--{split_name}-columns",
    )


def read_splits_with_stsb_default(recipe: Recipe) -> tuple[EvaluationTask | None, EvaluationTask | None]:
    """Return the validation and test tasks. "auto" means STS-B, unless --dev is "none" or names other data."""
    return _read_split_with_stsb_default(recipe, "dev"), _read_split_with_stsb_default(recipe, "test")


def _read_split_with_stsb_default(recipe: Recipe, split_name: str) -> EvaluationTask | None:
    if getattr(recipe, split_name) != "auto" or recipe.dev not in ("auto", STSB):
        return read_explicit_split(recipe, split_name)
    try:
        return read_evaluation_task(STSB, _HUB_SPLIT_NAMES[split_name], name=split_name)
    except SimCSEError as error:
        raise SimCSEError(
            f"{error}. It is the default --{split_name}: pass your own data, or --{split_name} none"
        ) from error


def read_supervised_data(method: TrainingMethod[Any], read_pairs: Callable[..., ReadResult]) -> RunData:
    """Read --train as labeled texts if it has class labels, and otherwise as pairs.

    By default, NLI data is evaluated on STS-B, and any other data on a held-out part of itself.

    Args:
        method: The method, which provides the recipe, the split version and the inherited texts.
        read_pairs: The reader for pairs, which takes a source and the result of `get_reader_options`.
    """
    recipe = method.recipe
    if has_class_labels(recipe.train, columns=recipe.columns, encoding=recipe.encoding):
        labeled_rows = read_labeled_texts(recipe.train, **get_reader_options(recipe))
        splitter = LabelSplitter(labeled_rows, method.inherited_texts, method.split_version)
        training_rows, validation_task, test_task = hold_out_labels(recipe, splitter)
        return RunData(training_rows, validation_task, test_task, sources={"train": labeled_rows.info.sha256})
    pairs = read_pairs(recipe.train, **get_reader_options(recipe))
    if recipe.dev != "auto" or is_nli(pairs.info) or method.split_version == 1:
        validation_task, test_task = read_splits_with_stsb_default(recipe)
        return RunData(pairs, validation_task, test_task)
    return _hold_out_pairs(recipe, pairs, method.inherited_texts)


def is_nli(info: DataInfo) -> bool:
    """Return whether the data has NLI labels, or has the name of NLI triplets, such as nli_for_simcse or AllNLI."""
    return info.kind == "nli" or (info.kind == "pairs" and bool(_NLI_NAME_PATTERN.search(info.name)))


def _hold_out_pairs(recipe: Recipe, pairs: ReadResult, inherited_texts: SeenTexts) -> RunData:
    first_column, second_column, score_column = pairs.table.column_names
    tasks = {"dev": None, "test": read_explicit_split(recipe, "test")}
    split_names = [name for name in ("test", "dev") if getattr(recipe, name) == "auto"]
    text_columns = [pairs.table[first_column][:], pairs.table[second_column][:]]
    indices_by_split = split_pairs(text_columns, inherited_texts, split_names)
    for split_name in split_names:
        if split_name not in indices_by_split:
            log.warning("%s has too few independent, unseen pairs to hold out a %s set.", pairs.info.name, split_name)
            continue
        held_out_pairs = select_subset(pairs, indices_by_split[split_name], f"held out for {split_name}")
        columns = held_out_pairs.table.to_dict()
        first_texts = columns[first_column]
        second_texts = columns[second_column]
        evaluator: Evaluator
        if pairs.info.kind == "scored":
            evaluator = STSBEvaluator(first_texts, second_texts, columns[score_column], name=split_name)
        else:
            evaluator = MatchingEvaluator(first_texts, second_texts, name=split_name)
        tasks[split_name] = EvaluationTask(held_out_pairs.info, evaluator, reported=split_name == "test")
    training_rows = select_training_rows(pairs, indices_by_split["train"])
    return RunData(training_rows, tasks["dev"], tasks["test"], sources={"train": pairs.info.sha256})


def hold_out_labels(
    recipe: Recipe, splitter: LabelSplitter
) -> tuple[ReadResult, EvaluationTask | None, EvaluationTask | None]:
    """Split labeled texts. With the default --dev, the validation and test sets are stratified samples of them.

    The score of a held-out validation set is not reported, because that set selects the checkpoint.

    Args:
        recipe: The run's settings.
        splitter: The labeled rows. Those that this function holds out or excludes become unavailable in it.

    Returns:
        The training rows, the validation task and the test task.

    Raises:
        SimCSEError: If fewer than two classes remain for training.
    """
    labeled_rows = splitter.labeled_rows
    tasks = {name: read_explicit_split(recipe, name) for name in ("test", "dev")}
    for split_name, explicit_task in tasks.items():
        if explicit_task:
            splitter.exclude_texts(explicit_task.evaluator.sentences)
        elif recipe.dev == "auto" and getattr(recipe, split_name) == "auto":
            held_out_rows = splitter.sample_split(split_name)
            if held_out_rows:
                evaluator = LabelEvaluator.from_rows(held_out_rows, name=split_name)
                tasks[split_name] = EvaluationTask(held_out_rows.info, evaluator, reported=split_name == "test")
    if splitter.labels[splitter.is_available].nunique() < 2:
        raise SimCSEError(
            f"{labeled_rows.info.name} has fewer than 2 classes after removing the texts that are also in --dev or "
            "--test: omit those flags"
        )
    training_rows = select_training_rows(labeled_rows, np.flatnonzero(splitter.is_available))
    return training_rows, tasks["dev"], tasks["test"]


def select_training_rows(rows: ReadResult, training_indices: np.ndarray) -> ReadResult:
    """Select the rows at `training_indices`, and record the number of other rows as held out."""
    training_rows = select_subset(rows, training_indices, rows.info.split)
    held_out_count = len(rows.table) - len(training_indices)
    if held_out_count:
        training_rows.info.skipped = training_rows.info.skipped | {"held out": held_out_count}
    return training_rows


def sample_rows(table: Dataset, max_row_count: int, seed: int) -> Dataset:
    """Return a random sample of at most `max_row_count` rows, in their original order.

    A run of less than one epoch uses this to avoid tokenizing the other rows, or embedding them with teachers.
    """
    if max_row_count >= len(table):
        return table
    indices = np.random.default_rng(seed).choice(len(table), max_row_count, replace=False)
    return table.select(np.sort(indices))
