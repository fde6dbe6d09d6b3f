"""The `adapt` method: a head on a frozen model, trained to move each text of a corpus toward its nearest neighbors."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer

from simcse_st.data.readers import read_documents, read_labeled_texts
from simcse_st.data.rows import ReadResult
from simcse_st.encoding.bulk_encoder import BulkEncoder
from simcse_st.encoding.overflow import resolve_precision
from simcse_st.errors import SimCSEError
from simcse_st.evaluation.classification import LabelEvaluator
from simcse_st.evaluation.evaluator import EmbeddingEvaluator, Evaluator
from simcse_st.evaluation.near_duplicates import SignatureSet
from simcse_st.evaluation.splits import LabelSplitter, normalize_texts, select_subset
from simcse_st.kernels.precision import DTYPES, create_autocast
from simcse_st.losses.walks import ClassWalkLoss, HeadsLoss, WalkLoss
from simcse_st.methods.corpus import CorpusMethod, build_row_index_dataset
from simcse_st.methods.interface import RunData, TrainingPlan, TrainingTask
from simcse_st.methods.neighbors import CANDIDATE_COUNT, find_nearest_neighbors, propagate_labels
from simcse_st.methods.splits import hold_out_labels, read_explicit_split
from simcse_st.models.loading import copy_leading_modules
from simcse_st.modules.residual import ResidualHead, TrialHead
from simcse_st.publishing.card_sections import CardSections
from simcse_st.recipes.corpus import AdaptRecipe
from simcse_st.retrieval.long_documents import LONG_TEXT_LENGTH, MAX_LONG_TEXT_SHARE, count_long_texts
from simcse_st.runs import Run, Split
from simcse_st.storage.paths import expand_path

log = logging.getLogger(__name__)

_MAX_CLASS_COUNT = 1000  # Label propagation stores a probability for each text and class.
# Below this median class size, the model needs the labels that the validation and test sets would take.
_MIN_CLASS_SIZE_FOR_HOLDOUT = 20
# Strength 0 is the base model, with which the pipeline compares the best of these.
_CANDIDATE_STRENGTHS = (0.25, 0.5, 0.75, 1.0)


@dataclasses.dataclass(frozen=True)
class TrialSplit:
    """The labeled rows that train a trial head, and the disjoint rows that score it."""

    training_rows: ReadResult
    test_rows: ReadResult


class AdaptMethod(CorpusMethod[AdaptRecipe]):
    """Trains a residual head on the cached embeddings of a corpus, with optional class labels.

    If labels are too few to hold any out, the exported head trains on all of them. A trial head, which is not
    exported, then trains on a part and is scored on the rest.

    Attributes:
        labeled_rows: The labeled rows that train the exported head.
        trial_split: The data of the trial head, if there is one.
        head: The exported head, which `build_task` creates.
    """

    labeled_rows: ReadResult | None = None
    trial_split: TrialSplit | None = None
    head: ResidualHead

    def read_data(self) -> RunData:
        """Read the corpus and any labels, and reject a corpus that is too small or consists of long documents."""
        recipe = self.recipe
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        if world_size > 1:
            raise SimCSEError(f"adapt trains in one process, but WORLD_SIZE={world_size}: run it without torchrun")
        # The corpus of a directory is the lines of its files, which would pass the length check as short texts.
        if expand_path(recipe.train).is_dir():
            documents = read_documents(recipe.train, encoding=recipe.encoding)
            _require_short_texts(documents.table["text"][:], f"files of {documents.info.name}")
        if recipe.labels:
            return self._read_labeled_data(recipe.labels)
        validation_task = read_explicit_split(recipe, "dev")
        test_task = read_explicit_split(recipe, "test")
        corpus = self.read_corpus()
        self._validate_corpus(corpus)
        return RunData(corpus, validation_task, test_task)

    def _validate_corpus(self, corpus: ReadResult) -> None:
        _require_short_texts(corpus.table["text"][:], f"texts of {corpus.info.name}")
        self.require_min_corpus_size(corpus)

    def _read_labeled_data(self, labels_source: str) -> RunData:
        recipe = self.recipe
        all_rows = read_labeled_texts(
            labels_source, columns=recipe.label_columns, encoding=recipe.encoding, flag="--label-columns"
        )
        class_sizes = pd.Series(all_rows.table["label"][:]).value_counts()
        if len(class_sizes) > _MAX_CLASS_COUNT:
            raise SimCSEError(
                f"--labels {all_rows.info.name} has {len(class_sizes):,} classes; adapt supports at most "
                f"{_MAX_CLASS_COUNT:,}"
            )
        splitter = LabelSplitter(all_rows, self.inherited_texts, self.split_version)
        median_class_size = class_sizes.median() if self.split_version == 1 else splitter.median_class_size
        is_few_shot = recipe.dev == "auto" and median_class_size < _MIN_CLASS_SIZE_FOR_HOLDOUT
        split_recipe = dataclasses.replace(recipe, dev="none") if is_few_shot else recipe
        labeled_rows, validation_task, test_task = hold_out_labels(split_recipe, splitter)
        source_digests = {"labels": all_rows.info.sha256}
        if is_few_shot and recipe.test == "auto":
            trial_test_rows = splitter.sample_split("test")
            if trial_test_rows:
                trial_training_rows = select_subset(all_rows, np.flatnonzero(splitter.is_available), None)
                self.trial_split = TrialSplit(trial_training_rows, trial_test_rows)
                source_digests["trial"] = trial_test_rows.info.sha256
        self.labeled_rows = _sample_labeled_rows(labeled_rows, recipe.records, recipe.seed)

        held_out_texts: list[str] = []
        for split_name, task in (("dev", validation_task), ("test", test_task)):
            if task and getattr(recipe, split_name) == "auto":
                held_out_texts.extend(task.evaluator.sentences)
        corpus = self._read_merged_corpus(self.labeled_rows, held_out_texts)
        return RunData(corpus, validation_task, test_task, source_digests)

    def _read_merged_corpus(self, labeled_rows: ReadResult, held_out_texts: list[str]) -> ReadResult:
        """Return the corpus with the labeled texts added and the held-out texts removed."""
        corpus = self.read_corpus()
        texts = pd.Series([*corpus.table["text"][:], *labeled_rows.table["text"][:]]).drop_duplicates()
        all_texts = list(dict.fromkeys([*texts, *held_out_texts]))
        self._validate_corpus(_replace_texts(corpus, all_texts))
        # Held-out texts must be as unseen as the texts that the model gets in production.
        is_held_out = normalize_texts(texts).isin(normalize_texts(held_out_texts)).to_numpy()
        return _replace_texts(corpus, texts[~is_held_out].tolist())

    def resolve_defaults(self, data: RunData) -> AdaptRecipe:
        """Scale unset settings with the corpus size. A small corpus has few texts per topic, so walks stay short."""
        text_count = len(data.train.table)
        sqrt_text_count = math.sqrt(text_count)
        if data.dev:
            strength = None  # The validation set selects it after training.
        elif self.labeled_rows:
            strength = 1.0
        else:
            strength = round(min(1.0, 0.4 + sqrt_text_count / 150), 2)
        defaults: dict[str, Any] = {
            "neighbours": min(max(4, round(sqrt_text_count / 9)), 15),
            "walk": 2 if text_count < 2000 else 3,
            "temperature": 0.2 if self.labeled_rows else 0.25,
            "smoothness": round((30 if self.labeled_rows else 60) / sqrt_text_count, 2),
            "strength": strength,
        }
        updates = {name: value for name, value in defaults.items() if getattr(self.recipe, name) is None}
        return dataclasses.replace(self.recipe, **updates)

    def build_task(self, data: RunData, plan: TrainingPlan) -> TrainingTask:
        """Embed the corpus once, and append the head and any trial head to the frozen base model."""
        recipe = self.recipe
        texts = data.train.table["text"][:]
        model, embeddings = self.embed_with_frozen_base_model(texts, plan.device)
        self.head = ResidualHead(embeddings.shape[1], recipe.hidden_units, recipe.strength or 1.0)
        self.head.fit_centering(embeddings)
        if self.labeled_rows:
            self.labeled_rows = _select_rows_in_corpus(self.labeled_rows, texts)
        head_losses = [self._build_loss(self.head, embeddings, texts, self.labeled_rows)]
        model.append(self.head)
        model.similarity_fn_name = "cosine"
        if self.trial_split:
            trial_module = TrialHead(self.head.dimension, self.head.hidden_units)
            trial_module.head.load_state_dict(self.head.state_dict())
            model.append(trial_module)
            trial_indices = self._select_trial_indices(texts, data)
            trial_texts = [texts[index] for index in trial_indices]
            trial_embeddings = embeddings[trial_indices]
            trial_module.head.fit_centering(trial_embeddings)
            trial_labeled_rows = _select_rows_in_corpus(self.trial_split.training_rows, trial_texts)
            head_losses.append(self._build_loss(trial_module.head, trial_embeddings, trial_texts, trial_labeled_rows))
        device = torch.device(plan.device)
        autocast = create_autocast(device, DTYPES[resolve_precision(model, recipe.precision)])
        loss = HeadsLoss(model, head_losses, autocast).to(device)
        # Clipping by the global gradient norm would let one head's labels affect the other head's updates.
        return TrainingTask(model, loss, build_row_index_dataset(len(texts)), training_arguments={"max_grad_norm": 0})

    def _build_loss(
        self, head: ResidualHead, embeddings: torch.Tensor, texts: list[str], labeled_rows: ReadResult | None
    ) -> WalkLoss:
        recipe = self.recipe
        assert recipe.neighbours and recipe.walk and recipe.temperature and recipe.smoothness is not None
        centered_embeddings = head.center_embeddings(embeddings)
        neighbor_indices = find_nearest_neighbors(centered_embeddings.numpy(), texts)
        walk_neighbors = torch.from_numpy(neighbor_indices[:, : recipe.neighbours])
        walk_arguments = (centered_embeddings, walk_neighbors, recipe.walk, recipe.temperature, recipe.smoothness)
        if labeled_rows is None:
            return WalkLoss(head, *walk_arguments)
        labeled_indices = pd.Index(texts).get_indexer(labeled_rows.table["text"][:])
        _, class_ids = np.unique(labeled_rows.table["label"][:], return_inverse=True)
        probabilities = propagate_labels(
            centered_embeddings.numpy(), neighbor_indices[:, : 2 * recipe.neighbours], labeled_indices, class_ids
        )
        return ClassWalkLoss(
            head,
            *walk_arguments,
            class_probabilities=torch.from_numpy(probabilities),
            labeled_indices=torch.from_numpy(labeled_indices),
        )

    def _select_trial_indices(self, texts: list[str], data: RunData) -> np.ndarray:
        """Return the corpus indices that train the trial head: all but its test texts and their near-duplicates."""
        assert self.trial_split and self.labeled_rows
        if self.split_version == 1:
            return np.arange(len(texts))
        training_texts = set(self.trial_split.training_rows.table["text"][:])
        test_texts = set(self.trial_split.test_rows.table["text"][:])
        excluded_texts = list(test_texts.union(self.labeled_rows.table["text"][:]) - training_texts)
        is_excluded = SignatureSet.from_texts(excluded_texts, data.hasher).match_texts(texts)
        indices = np.flatnonzero(~is_excluded)
        if len(indices) <= CANDIDATE_COUNT:
            raise SimCSEError(
                f"{len(texts) - len(indices):,} of the {len(texts):,} training texts are near-duplicates of the "
                f"labeled evaluation texts, and more than {CANDIDATE_COUNT} must remain: add distinct texts to "
                "--train, or pass --dev none"
            )
        return indices

    def finalize_model(self, task: TrainingTask, data: RunData) -> dict[str, Any]:
        """Score any trial head, and select the head's strength on the validation set unless --strength is given."""
        record_fields: dict[str, Any] = {}
        # With split version 1, the trial head has trained on its test texts.
        if self.trial_split and self.split_version > 1:
            record_fields["trial"] = self._evaluate_trial_head(task.model, self.trial_split.test_rows)
        if data.dev and self.recipe.strength is None:
            self._tune_strength(task.model, data.dev.evaluator)
        labels = self.labeled_rows.table["label"][:] if self.labeled_rows else []
        return record_fields | {"strength": self.head.strength, "labels": len(labels), "classes": len(set(labels))}

    def _tune_strength(self, model: SentenceTransformer, evaluator: Evaluator) -> None:
        compute_score = self._create_score_function(model, evaluator)
        scores = {}
        for strength in _CANDIDATE_STRENGTHS:
            self.head.strength = strength
            scores[strength] = compute_score()
        self.head.strength = max(scores, key=lambda strength: scores[strength])
        summary = ", ".join(f"{score:.2f} at {strength}" for strength, score in scores.items())
        log.info("Validation score by strength: %s.", summary)

    def _compute_base_embeddings(self, model: SentenceTransformer, texts: list[str]) -> np.ndarray:
        base_model = copy_leading_modules(model, list(model).index(self.head))
        return BulkEncoder(base_model, "fp32")(texts)

    def _create_score_function(self, model: SentenceTransformer, evaluator: Evaluator) -> Callable[[], float]:
        """Return a function that scores the head's current state. The encoder runs once, if the evaluator allows."""
        if not isinstance(evaluator, EmbeddingEvaluator):
            return lambda: evaluator.compute_primary_metric(model)
        embeddings = self._compute_base_embeddings(model, evaluator.sentences)
        return lambda: evaluator.compute_primary_metric_from_embeddings(self.head.transform_embeddings(embeddings))

    def _evaluate_trial_head(self, model: SentenceTransformer, test_rows: ReadResult) -> Split:
        evaluator = LabelEvaluator.from_rows(test_rows)
        trial_head = model[-1].head
        trial_head.strength = self.head.strength
        embeddings = self._compute_base_embeddings(model, evaluator.sentences)
        baseline_result = evaluator.evaluate_embeddings(embeddings)
        result = evaluator.evaluate_embeddings(trial_head.transform_embeddings(embeddings))
        return Split(
            data=test_rows.info,
            trained=result.score,
            start=baseline_result.score,
            difference=result.compute_difference(baseline_result),
        )

    @classmethod
    def describe_run(cls, run: Run) -> CardSections:
        """Describe the head, the random walks and the use of labels."""
        settings = run.settings
        extra_fields = run.model_extra or {}
        method_paragraphs = [
            "The encoder is frozen. A residual head on its embeddings was trained with SimCSE's loss. The positive is "
            "not a second view but a neighbor: the end of a random walk on the nearest-neighbor graph of the corpus. "
            "A smoothness term gives neighbors similar residuals, which preserves their ranking."
        ]
        label_usage = "Training used no labels."
        if extra_fields["labels"]:
            label_usage = (
                f"Training used {extra_fields['labels']:,} labels of {extra_fields['classes']:,} classes, from "
                f"{settings['labels']}."
            )
            method_paragraphs.append(
                "The labels were propagated over the same graph, and texts of the same predicted class were positives."
            )
        if run.dev and settings["strength"] is None:
            label_usage += " The labels of the validation set selected the strength."
        return CardSections(
            subject=f"An adaptation of {settings['base_model']}",
            purpose=[
                "This model is for clustering, routing and finding similar messages among texts like those of its "
                "corpus. Expect it to be worse than its base model at graded similarity, at document retrieval and "
                "in other domains."
            ],
            method=method_paragraphs,
            method_name="SimCSE's loss on nearest neighbors",
            papers={"SimCSE (Gao, Yao and Chen, 2021)": "https://arxiv.org/abs/2104.08821"},
            rows="texts",
            data=[label_usage],
            settings={
                "Frozen model": settings["base_model"],
                "Head": f"{settings['hidden_units']:,} hidden units",
                "Walk": f"{settings['walk']} steps among {settings['neighbours']} neighbors",
                "Temperature": settings["temperature"],
                "Smoothness": settings["smoothness"],
                "Strength": 0 if run.kept_start else extra_fields["strength"],
            },
            limits=[
                "Texts on one topic have much higher similarities than under the base model, so recalibrate any "
                "similarity threshold."
            ],
        )


def _require_short_texts(texts: list[str], description: str) -> None:
    long_text_fraction = count_long_texts(texts) / max(1, len(texts))
    if long_text_fraction > MAX_LONG_TEXT_SHARE:
        raise SimCSEError(
            f"{long_text_fraction:.0%} of the {description} are longer than {LONG_TEXT_LENGTH} characters, and adapt "
            "degrades document retrieval: search them with `simcse-st index` and `simcse-st search`"
        )


def _sample_labeled_rows(labeled_rows: ReadResult, max_row_count: int | None, seed: int) -> ReadResult:
    row_count = len(labeled_rows.table)
    if not max_row_count or row_count <= max_row_count:
        return labeled_rows
    indices = np.random.default_rng(seed).choice(row_count, max_row_count, replace=False)
    return select_subset(labeled_rows, np.sort(indices), None)


def _select_rows_in_corpus(labeled_rows: ReadResult, corpus_texts: list[str]) -> ReadResult | None:
    """Return the labeled rows whose texts remain in the corpus after sampling and leakage removal, if any do."""
    indices = np.flatnonzero(pd.Index(labeled_rows.table["text"][:]).isin(corpus_texts))
    return select_subset(labeled_rows, indices, None) if len(indices) else None


def _replace_texts(corpus: ReadResult, texts: list[str]) -> ReadResult:
    """Keep the digest of `corpus`. The digest of the labels, which the run also records, covers the difference."""
    return ReadResult(Dataset.from_dict({"text": texts}), corpus.info)
