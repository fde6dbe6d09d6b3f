"""A complete method in one file, with its own recipe and metric. It trains the embedding norm toward a target."""

import numpy as np
import torch
from pydantic.dataclasses import dataclass

from simcse_st.data.readers import read_sentences
from simcse_st.evaluation.evaluator import EvaluationTask, Evaluator
from simcse_st.evaluation.splits import select_subset
from simcse_st.methods.interface import RunData, TrainingMethod, TrainingTask
from simcse_st.publishing.card_sections import CardSections
from simcse_st.recipes import Recipe
from simcse_st.recipes.base import STRICT_CONFIG
from simcse_st.runs import Figure, Metric


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class TargetNormRecipe(Recipe):
    target_norm: float = 1.0
    """The L2 norm that embeddings should have."""


class NormEvaluator(Evaluator):
    metric = Metric(
        figures={"norm_score": Figure(title="Norm score")},
        unit="embeddings",
        meaning="The negative absolute error of the norm. Zero is the maximum.",
    )

    def __init__(self, texts, target_norm):
        super().__init__("dev")
        self.texts = texts
        self.target_norm = target_norm

    def evaluate_model(self, model, precision="fp32"):
        norms = np.linalg.norm(model.encode(self.texts), axis=1)
        return self.aggregate_row_scores(-np.abs(norms - self.target_norm))


class NormLoss(torch.nn.Module):
    def __init__(self, model, target_norm):
        super().__init__()
        self.model = model
        self.target_norm = target_norm

    def forward(self, sentence_features, labels=None):
        embeddings = self.model(sentence_features[0])["sentence_embedding"]
        return (embeddings.norm(dim=1) - self.target_norm).square().mean()


class TargetNormMethod(TrainingMethod):
    def read_data(self):
        rows = read_sentences(self.recipe.train)
        validation_indices, test_indices, training_indices = np.split(np.arange(len(rows.table)), [20, 40])
        return RunData(
            train=select_subset(rows, training_indices, None),
            dev=self._build_evaluation_task(rows, validation_indices),
            test=self._build_evaluation_task(rows, test_indices),
        )

    def _build_evaluation_task(self, rows, indices):
        subset = select_subset(rows, indices, None)
        return EvaluationTask(subset.info, NormEvaluator(subset.table["text"][:], self.recipe.target_norm))

    def build_task(self, data, plan):
        model = self.load_base_model(plan.device)
        return TrainingTask(model, NormLoss(model, self.recipe.target_norm), data.train.table)

    def finalize_model(self, task, data):
        return {"is_finalized": True}  # Any further field goes into run.json.

    @classmethod
    def describe_run(cls, run):
        return CardSections(
            subject="Fixed-norm embeddings",
            method=["The loss is the squared error of each embedding's norm."],
            settings={"Target norm": run.settings["target_norm"]},
        )
