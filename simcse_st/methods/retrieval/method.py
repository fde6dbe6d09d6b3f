"""The `retrieval` method: a query encoder against a frozen corpus, or one encoder with mined hard negatives."""

import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.losses import DistillKLDivLoss, MultipleNegativesRankingLoss
from sentence_transformers.util import pairwise_cos_sim
from torch import nn

from simcse_st.errors import SimCSEError
from simcse_st.evaluation.near_duplicates import SignatureSet
from simcse_st.evaluation.retrieval import RetrievalEvaluator
from simcse_st.evaluation.retrieval_data import JudgedQuery
from simcse_st.losses.corpus_softmax import CorpusSoftmaxLoss
from simcse_st.methods.extensions import add_lora_adapter, list_truncated_dimensions, wrap_matryoshka_loss
from simcse_st.methods.finetuning import build_training_prompts, require_vocabulary_coverage
from simcse_st.methods.interface import RunData, TrainingMethod, TrainingPlan, TrainingTask
from simcse_st.methods.retrieval.card import describe_retrieval_run
from simcse_st.methods.retrieval.mining import build_mined_dataset, mine_queries
from simcse_st.methods.retrieval.pseudo_queries import sample_pseudo_queries
from simcse_st.methods.retrieval.splits import read_retrieval_data
from simcse_st.methods.retrieval.targets import compute_targets
from simcse_st.methods.retrieval.weights import average_with_base_model, build_principal_rotation
from simcse_st.models.adapters import merge_adapters
from simcse_st.modules.towers import (
    build_query_document_model,
    copy_with_modules,
    extract_tower,
    is_query_document_model,
)
from simcse_st.publishing.card_sections import CardSections
from simcse_st.recipes.retrieval import RetrievalRecipe
from simcse_st.retrieval.passage_index import PassageIndex
from simcse_st.retrieval.rerank import load_reranker
from simcse_st.runs import Run
from simcse_st.storage import read_json, replace_atomically, write_json
from simcse_st.storage.paths import expand_path

_DEFAULT_EPOCHS = {"query": 5, "shared": 2}
_PSEUDO_QUERY_COUNT = 6400  # without queries
_MIXED_PSEUDO_QUERY_COUNT = 1600
# The share of the labels in a target. Hybrid search gets the rest.
_LABEL_WEIGHT = 0.6
_SOURCE_PASSAGE_WEIGHT = 0.3
_TOKEN_EMBEDDING_RATE_FACTOR = 10  # a token's embedding gets a gradient only in the few steps that contain it


class RetrievalMethod(TrainingMethod[RetrievalRecipe]):
    """Fine-tunes a model for search over one corpus, and averages the result with the base model.

    Attributes:
        queries: All queries of --train, which the training rows index. Empty if there are none.
        index: The corpus. `build_task` embeds it with the base model.
        rotation: The frozen last module of a Matryoshka model.
    """

    queries: list[JudgedQuery]
    index: PassageIndex
    rotation: Dense | None = None

    @cached_property
    def _base_model(self) -> SentenceTransformer:
        """A copy of --base-model that is never trained."""
        recipe = self.recipe
        model = self.load_base_model("cpu")
        encoder = extract_tower(model, "query")[0]
        is_text_encoder = isinstance(encoder, Transformer) and encoder.tokenizer is not None
        if not is_text_encoder or (recipe.towers == "shared" and is_query_document_model(model)):
            raise SimCSEError(
                f"--base-model {recipe.base_model} is not a text encoder that --towers {recipe.towers} can train"
            )
        if model.similarity_fn_name not in ("cosine", "dot"):
            raise SimCSEError(
                f"--base-model {recipe.base_model} has similarity_fn_name={model.similarity_fn_name!r}, and retrieval "
                "requires cosine or dot"
            )
        if recipe.matryoshka_dimensions and model.truncate_dim:
            raise SimCSEError(
                f"--matryoshka-dimensions does not support a model with truncate_dim={model.truncate_dim}"
            )
        return model

    def read_data(self) -> RunData:
        """Read the corpus and the queries, and hold out queries for validation and test."""
        recipe = self.recipe
        # Loading is deferred otherwise, so that an error in the data is reported before a model is downloaded.
        dimensions = recipe.matryoshka_dimensions
        truncated_dimensions = list_truncated_dimensions(self._base_model, dimensions) if dimensions else []
        data = read_retrieval_data(recipe, self.inherited_texts, truncated_dimensions)
        self.queries = data.queries
        self.index = data.index
        require_vocabulary_coverage(self._base_model.tokenizer, data.index.documents["text"], recipe.base_model)
        if recipe.teacher:
            load_reranker(recipe.teacher, self.load_options.copy_permissions(), flag="--teacher")
        # The base model is no substitute for one whose embeddings can be truncated.
        self.can_keep_base_model = not truncated_dimensions
        return data.run_data

    def resolve_defaults(self, data: RunData) -> RetrievalRecipe:
        """Set `max_steps`, since an epoch is a pass over the queries, to which pseudo-queries are added."""
        recipe = self.recipe
        batch_size = min(recipe.batch_size, len(data.train.table))
        step_count = max(1, round(sum(self._count_planned_rows(data)) / batch_size))
        return dataclasses.replace(recipe, max_steps=recipe.max_steps or step_count)

    def _count_planned_rows(self, data: RunData) -> tuple[float, float]:
        """Return the numbers of queries, with repetition, and of pseudo-queries in a run without --max-steps."""
        recipe = self.recipe
        row_count = len(data.train.table)
        if not self.queries:
            return 0, recipe.epochs * row_count if recipe.epochs else _PSEUDO_QUERY_COUNT
        query_count = (recipe.epochs or _DEFAULT_EPOCHS[recipe.towers]) * row_count
        return query_count, _MIXED_PSEUDO_QUERY_COUNT if recipe.towers == "query" else 0

    def _count_query_rows(self, data: RunData, row_count: int) -> int:
        """Return how many of a run's `row_count` rows are queries. --max-steps does not change their share."""
        query_count, pseudo_query_count = self._count_planned_rows(data)
        return math.ceil(row_count * (query_count / (query_count + pseudo_query_count)))

    def build_task(self, data: RunData, plan: TrainingPlan) -> TrainingTask:
        """Embed the corpus and compute the targets or negatives, unless an interrupted run has stored them."""
        recipe = self.recipe
        base_model = self._base_model.to(plan.device)
        queries = [self.queries[label] for label in data.train.table["label"]] if self.queries else []
        for evaluator in _list_evaluators(data):
            evaluator.seen_documents = {document for query in queries for document in query.positives}
        with PartialState().main_process_first():
            cache_directory = expand_path(recipe.corpus_cache) if recipe.corpus_cache else plan.prepared_directory
            self.index.open(base_model, cache_directory)
            if recipe.matryoshka_dimensions:
                self.rotation = build_principal_rotation(self.index.reader.embeddings).to(plan.device)
            model = self._append_rotation(extract_tower(self.load_base_model(plan.device, recipe.dropout), "query"))
            build_task = self._build_query_task if recipe.towers == "query" else self._build_shared_task
            task = build_task(model, queries, data, plan)
        base_model.cpu()
        # Whether the preparation was computed or loaded must not affect the adapter's initial weights.
        torch.manual_seed(recipe.seed)
        add_lora_adapter(model, recipe.lora_rank)
        text_columns = [name for name in task.dataset.column_names if name != "label"]
        return dataclasses.replace(
            task,
            loss=wrap_matryoshka_loss(model, task.loss, recipe.matryoshka_dimensions).to(plan.device),
            trainer_options={"max_length": min(recipe.max_length, model.max_seq_length)},
            training_arguments=task.training_arguments | build_training_prompts(model, text_columns, asymmetric=True),
        )

    def _append_rotation(self, model: SentenceTransformer) -> SentenceTransformer:
        return copy_with_modules(model, [*model, self.rotation]) if self.rotation else model

    def _build_query_task(
        self, model: SentenceTransformer, queries: Sequence[JudgedQuery], data: RunData, plan: TrainingPlan
    ) -> TrainingTask:
        """The dataset has a row for each use of a query, so that every pseudo-query is seen only once."""
        recipe = self.recipe
        row_count = plan.step_count * recipe.batch_size
        query_row_count = self._count_query_rows(data, row_count)
        queries = _sample_queries(queries, query_row_count, recipe.seed)
        pseudo_texts, source_rows = self._sample_pseudo_queries(data, row_count - query_row_count)
        texts = [query.text for query in queries] + pseudo_texts

        def compute_all_targets() -> dict[str, np.ndarray]:
            candidates = []
            probabilities = []
            groups = (
                (texts[: len(queries)], queries, _LABEL_WEIGHT),
                (pseudo_texts, source_rows, _SOURCE_PASSAGE_WEIGHT),
            )
            for group_texts, labels, label_weight in groups:
                if group_texts:
                    targets = compute_targets(self.index, self._base_model, group_texts, labels)
                    candidates.append(targets.candidates)
                    probabilities.append(targets.mix_probabilities(label_weight))
            return {"candidates": np.concatenate(candidates), "probabilities": np.concatenate(probabilities)}

        arrays = _load_or_compute_arrays(plan.prepared_directory / "targets.npz", compute_all_targets)
        query_labels = np.resize(np.arange(len(queries)), query_row_count)
        labels = np.resize(np.concatenate([query_labels, np.arange(len(queries), len(texts))]), row_count)
        dataset = Dataset.from_dict({"query": [texts[label] for label in labels], "label": labels})

        document_model = self._append_rotation(extract_tower(self._base_model, "document"))
        passage_embeddings = self.index.create_reader(document_model).embeddings
        for evaluator in _list_evaluators(data):
            evaluator.freeze_passages(passage_embeddings)
        with warnings.catch_warnings(
            action="ignore"
        ):  # PyTorch warns of any read-only array, and this one is only read
            passage_tensor = torch.from_numpy(passage_embeddings)
        candidates = torch.from_numpy(arrays["candidates"])
        probabilities = torch.from_numpy(arrays["probabilities"])
        loss = CorpusSoftmaxLoss(model, passage_tensor, candidates, probabilities, recipe.temperature)
        return TrainingTask(model, loss, dataset, training_arguments=self._build_learning_rate_arguments(model))

    def _sample_pseudo_queries(self, data: RunData, count: int) -> tuple[list[str], np.ndarray]:
        """A corpus may contain its queries, as an FAQ does, so near-duplicates of held-out ones are dropped."""
        texts, source_rows = sample_pseudo_queries(self.index, count, self.recipe.seed)
        held_out_texts = [text for evaluator in _list_evaluators(data) for text in evaluator.sentences]
        if not (texts and held_out_texts):
            return texts, source_rows
        indices = np.flatnonzero(~SignatureSet.from_texts(held_out_texts, data.hasher).match_texts(texts))
        if not (len(indices) or self.queries):
            raise SimCSEError(f"all spans of --train {data.train.info.name} duplicate --dev or --test: add documents")
        return [texts[index] for index in indices], source_rows[indices]

    def _build_learning_rate_arguments(self, model: SentenceTransformer) -> dict[str, Any]:
        if self.recipe.lora_rank:
            return {}
        table = model[0].model.get_input_embeddings().weight
        name = next(name for name, parameter in model[0].model.named_parameters() if parameter is table)
        return {"learning_rate_mapping": {re.escape(name): _TOKEN_EMBEDDING_RATE_FACTOR * self.recipe.learning_rate}}

    def _build_shared_task(
        self, model: SentenceTransformer, queries: Sequence[JudgedQuery], data: RunData, plan: TrainingPlan
    ) -> TrainingTask:
        recipe = self.recipe
        row_count = plan.step_count * recipe.batch_size
        queries = _sample_queries(queries, row_count, recipe.seed)
        path = plan.prepared_directory / "negatives.json"
        if not path.is_file():
            permissions = self.load_options.copy_permissions()
            teacher = load_reranker(recipe.teacher, permissions).to(plan.device) if recipe.teacher else None
            write_json(
                path, mine_queries(self.index, self._base_model, queries, recipe.negative_count, teacher, recipe.seed)
            )
        dataset = build_mined_dataset(self.index, queries, read_json(path), math.ceil(row_count / len(queries)))
        if data.dev:
            _list_evaluators(data)[0].restrict_passages(self._base_model)
        loss: nn.Module
        if "label" in dataset.column_names:
            loss = DistillKLDivLoss(model, pairwise_cos_sim, student_temperature=recipe.temperature)
        else:
            loss = MultipleNegativesRankingLoss(model, scale=1 / recipe.temperature)
        model.similarity_fn_name = "cosine"  # which both losses train
        return TrainingTask(model, loss, dataset)

    def finalize_model(self, task: TrainingTask, data: RunData) -> dict[str, Any]:
        """Merge any adapter, and average the weights with the base model's."""
        merge_adapters(task.model)
        base_model = self._append_rotation(extract_tower(self._base_model, "query"))
        evaluator = _list_evaluators(data)[0] if data.dev else None
        base_weight = average_with_base_model(task.model, base_model, self.recipe.base_weight, evaluator)
        row_count = (self.recipe.max_steps or 0) * self.recipe.batch_size
        return {
            "epoch_count": (self._count_query_rows(data, row_count) or row_count) / len(data.train.table),
            "base_weight": base_weight,
            "has_queries": bool(self.queries),
            "document_count": len(self.index.documents),
            "passage_count": len(self.index.passage_documents),
        }

    def build_export_model(self, task: TrainingTask) -> SentenceTransformer:
        """Pair a query encoder with the base model's document encoder."""
        model = task.model
        if self.recipe.towers == "query":
            document_model = self._append_rotation(extract_tower(self._base_model, "document"))
            return build_query_document_model(model, document_model)
        if self.rotation and type(model[-2]) is Normalize:
            # The two commute, and embedding servers require Normalize to be last.
            return copy_with_modules(model, [*list(model)[:-2], model[-1], model[-2]])
        return model

    @classmethod
    def describe_run(cls, run: Run) -> CardSections:
        """Describe the towers, the use of labels, and whether stored document embeddings stay valid."""
        return describe_retrieval_run(run)


def _list_evaluators(data: RunData) -> list[RetrievalEvaluator]:
    """Return the evaluators of the validation and test sets that exist, in that order."""
    evaluators = (task.evaluator for task in (data.dev, data.test) if task)
    return [evaluator for evaluator in evaluators if isinstance(evaluator, RetrievalEvaluator)]


def _sample_queries(queries: Sequence[JudgedQuery], max_count: int, seed: int) -> list[JudgedQuery]:
    """A run of less than one epoch prepares only the queries that it uses."""
    return [queries[index] for index in np.random.default_rng(seed).permutation(len(queries))[:max_count].tolist()]


def _load_or_compute_arrays(path: Path, compute_arrays: Callable[[], dict[str, Any]]) -> dict[str, np.ndarray]:
    if not path.is_file():
        arrays = compute_arrays()
        with replace_atomically(path) as temporary_path:
            np.savez(temporary_path, **arrays)
    with np.load(path) as stored_arrays:
        return dict(stored_arrays)
