"""Reading the corpus and the queries of a retrieval run, and holding out queries for validation and test."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from datasets import Dataset

from simcse_st.data.rows import ReadResult
from simcse_st.errors import SimCSEError
from simcse_st.evaluation.beir import is_beir_directory
from simcse_st.evaluation.evaluator import EvaluationTask
from simcse_st.evaluation.near_duplicates import SignatureSet
from simcse_st.evaluation.retrieval import RetrievalEvaluator, require_queries
from simcse_st.evaluation.retrieval_data import CorpusBuilder, JudgedQuery, QuerySet
from simcse_st.evaluation.seen_texts import SeenTexts
from simcse_st.evaluation.splits import MIN_PAIR_GROUP_COUNT, select_subset, split_pairs
from simcse_st.methods.corpus import build_row_index_dataset
from simcse_st.methods.interface import RunData
from simcse_st.methods.splits import select_training_rows
from simcse_st.recipes.retrieval import RetrievalRecipe
from simcse_st.retrieval.passage_index import PassageIndex

log = logging.getLogger(__name__)

MIN_DOCUMENT_COUNT = 50  # among fewer, the first ten hits are too much of the corpus
MIN_QUERY_COUNT = MIN_PAIR_GROUP_COUNT
_SOURCE_SPLIT_NAMES = {"test": "test", "dev": "validation"}


@dataclass(frozen=True)
class RetrievalData:
    """The data of a retrieval run.

    Attributes:
        run_data: Its training rows have the columns `query` and `label`, an index into `queries`. Without queries,
            they have only a `label`, the index of each document.
        queries: All queries of --train.
        index: The corpus, which is not yet embedded.
    """

    run_data: RunData
    queries: list[JudgedQuery]
    index: PassageIndex


def read_retrieval_data(
    recipe: RetrievalRecipe, inherited_texts: SeenTexts, truncated_dimensions: Sequence[int]
) -> RetrievalData:
    """Read --train, --corpus, --dev and --test into one corpus, and split the queries.

    Raises:
        SimCSEError: If there are too few documents or queries.
    """
    builder = CorpusBuilder(recipe.corpus, recipe.corpus_columns, recipe.encoding)
    names_documents = bool(recipe.corpus_columns) and not recipe.corpus
    training_set = None if names_documents else builder.read_queries(recipe.train, "train", columns=recipe.columns)
    if training_set is None:
        document_columns = recipe.corpus_columns if names_documents else recipe.columns
        training_info = builder.add_documents(recipe.train, document_columns)
        log.info("--train %s has no queries, so training uses spans of the documents.", training_info.name)
    else:
        training_info = training_set.info
    query_sets = {name: _read_evaluation_queries(recipe, builder, name) for name in _SOURCE_SPLIT_NAMES}
    index = PassageIndex(*builder.build_table(), recipe.chunking)
    if len(index.documents) < MIN_DOCUMENT_COUNT:
        raise SimCSEError(
            f"--train {training_info.name} and --corpus have {len(index.documents)} distinct documents, and retrieval "
            f"requires at least {MIN_DOCUMENT_COUNT}: add documents with --corpus"
        )

    if training_set is None:
        if recipe.towers == "shared" or recipe.records:
            flag = f"--records {recipe.records}" if recipe.records else "--towers shared"
            raise SimCSEError(f"{flag} requires queries, and --train {training_info.name} has none: omit it")
        training_rows = ReadResult(build_row_index_dataset(len(index.documents)), training_info)
    else:
        training_rows = _sample_query_rows(training_set, recipe)
        split_names = [name for name, query_set in query_sets.items() if not query_set and _is_held_out(recipe, name)]
        training_rows, held_out_sets = _hold_out_queries(training_rows, training_set, split_names, inherited_texts)
        query_sets |= held_out_sets

    tasks = {}
    for name, query_set in query_sets.items():
        if query_set:
            evaluator = RetrievalEvaluator(query_set.queries, index, name, truncated_dimensions)
            is_reported = name == "test" or not (query_set.info.split or "").startswith("held out")
            tasks[name] = EvaluationTask(query_set.info, evaluator, reported=is_reported)
    if training_set and "test" in tasks and recipe.test == "auto" and is_beir_directory(recipe.train):
        tasks["test"] = _drop_training_duplicates(tasks["test"], training_rows)
    run_data = RunData(training_rows, tasks.get("dev"), tasks.get("test"), sources={"corpus": index.digest})
    return RetrievalData(run_data, training_set.queries if training_set else [], index)


def _is_held_out(recipe: RetrievalRecipe, split_name: str) -> bool:
    return getattr(recipe, split_name) == "auto" and recipe.dev == "auto"


def _read_evaluation_queries(recipe: RetrievalRecipe, builder: CorpusBuilder, split_name: str) -> QuerySet | None:
    source = getattr(recipe, split_name)
    source_split = _SOURCE_SPLIT_NAMES[split_name]
    if source == "auto":
        return builder.read_queries(recipe.train, source_split) if is_beir_directory(recipe.train) else None
    if source == "none":
        return None
    columns = getattr(recipe, f"{split_name}_columns")
    flag = f"--{split_name}"
    return require_queries(builder, source, source_split, flag, columns=columns, flag=f"{flag}-columns")


def _sample_query_rows(query_set: QuerySet, recipe: RetrievalRecipe) -> ReadResult:
    """--records counts queries, since a sample of pairs would leave each query with some of its positives."""
    texts = [query.text for query in query_set.queries]
    rows = ReadResult(Dataset.from_dict({"query": texts, "label": np.arange(len(texts))}), query_set.info)
    if not recipe.records or recipe.records >= len(texts):
        return rows
    indices = np.random.default_rng(recipe.seed).choice(len(texts), recipe.records, replace=False)
    sample = select_subset(rows, np.sort(indices), rows.info.split)
    sample.info.sampled = recipe.records
    return sample


def _hold_out_queries(
    rows: ReadResult, query_set: QuerySet, split_names: list[str], inherited_texts: SeenTexts
) -> tuple[ReadResult, dict[str, QuerySet]]:
    query_count = len(rows.table)
    indices_by_split = split_pairs([rows.table["query"][:]], inherited_texts, split_names)
    if query_count < MIN_QUERY_COUNT or (split_names and len(indices_by_split) == 1):
        qualifier = "" if query_count < MIN_QUERY_COUNT else " that are not near-duplicates"
        raise SimCSEError(
            f"--train {rows.info.name} has {query_count} queries, and retrieval requires at least {MIN_QUERY_COUNT}"
            f"{qualifier}: add queries, or pass the documents as --train and these queries as --test"
        )
    held_out_sets = {}
    for name in split_names:
        if name not in indices_by_split:
            log.warning("The base model has seen the queries of %s, so there is no %s set.", rows.info.name, name)
            continue
        held_out_rows = select_subset(rows, indices_by_split[name], f"held out for {name}")
        queries = [query_set.queries[label] for label in held_out_rows.table["label"]]
        held_out_sets[name] = QuerySet(queries, held_out_rows.info)
    return select_training_rows(rows, indices_by_split["train"]), held_out_sets


def _drop_training_duplicates(test_task: EvaluationTask, training_rows: ReadResult) -> EvaluationTask:
    """A BEIR directory's own test split was not asked for, so it must not cost the model any training queries."""
    is_seen = SignatureSet.from_texts(training_rows.table["query"][:]).match_texts(test_task.evaluator.sentences)
    if is_seen.any():
        log.info("%d test queries nearly duplicate training queries, and are not scored.", is_seen.sum())
    return test_task.drop_seen_rows(is_seen) or replace(test_task, reported=False)
