"""The interface between the pipeline and a training method. The pipeline does not depend on any concrete method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import Dataset
from sentence_transformers import SentenceTransformer
from torch import nn

from simcse_st.data.rows import ReadResult
from simcse_st.evaluation.evaluator import EvaluationTask
from simcse_st.evaluation.near_duplicates import SignatureHasher
from simcse_st.evaluation.seen_texts import SeenTexts
from simcse_st.models.loading import load_base_model
from simcse_st.models.options import LoadOptions
from simcse_st.publishing.card_sections import CardSections
from simcse_st.recipes import Recipe
from simcse_st.runs import SPLIT_VERSION, Run
from simcse_st.storage.paths import is_local_path

PREPARED_DIRECTORY = "prepared"


@dataclass(frozen=True)
class RunData:
    """The data of one run.

    Attributes:
        train: The training rows.
        dev: The validation set, which selects the checkpoint.
        test: The test set, which is scored once, after training.
        sources: The content digest of any further data, by the recipe field that names it.
        hasher: The near-duplicate hasher. The pipeline fits it to the run's texts when it removes leakage.
    """

    train: ReadResult
    dev: EvaluationTask | None = None
    test: EvaluationTask | None = None
    sources: dict[str, str] = field(default_factory=dict)
    hasher: SignatureHasher | None = None


@dataclass(frozen=True)
class TrainingPlan:
    """The decisions and services of the pipeline that a method needs to build its task.

    Attributes:
        step_count: The total number of optimizer steps.
        device: The device to train on.
        scratch_directory: A directory that persists across resumes, and is deleted when the run finishes.
        run_recipe: Trains a further model that the method needs, such as a teacher.
    """

    step_count: int
    device: str
    scratch_directory: Path
    run_recipe: Callable[[Recipe], object]

    @property
    def prepared_directory(self) -> Path:
        """Holds what a method computes once before training. A run with files here resumes without a checkpoint."""
        return self.scratch_directory / PREPARED_DIRECTORY


@dataclass(frozen=True)
class TrainingTask:
    """The inputs of the Trainer.

    Attributes:
        model: The model. It must hold every trainable parameter, since checkpoints do not save the loss.
        loss: The loss module.
        dataset: The training dataset.
        trainer_options: Further keyword arguments for `SimCSETrainer`.
        training_arguments: Further keyword arguments for `SentenceTransformerTrainingArguments`.
    """

    model: SentenceTransformer
    loss: nn.Module
    dataset: Dataset
    trainer_options: dict[str, Any] = field(default_factory=dict)
    training_arguments: dict[str, Any] = field(default_factory=dict)


class TrainingMethod[RecipeT: Recipe](ABC):
    """A training method.

    The pipeline calls `read_data`, `resolve_defaults`, `build_task` and, after training, `finalize_model`.

    Attributes:
        recipe: The run's settings.
        split_version: The version of the data split. A resumed run keeps the version that it started with.
        can_keep_base_model: Whether the base model is exported if training does not improve on it. Set it to False
            if the base model is no substitute for the result, as a teacher is none for its student.
    """

    can_keep_base_model = True

    def __init__(self, recipe: RecipeT, split_version: int = SPLIT_VERSION) -> None:
        self.recipe = recipe
        self.split_version = split_version

    @cached_property
    def inherited_texts(self) -> SeenTexts:
        """The texts that the base model and any teachers have seen."""
        model_sources: list[str] = []
        for name in self.recipe.MODEL_FIELDS:
            value = getattr(self.recipe, name)
            model_sources.extend([value] if isinstance(value, str) else value or ())
        # MODEL_FIELDS omits `base_model` in a recipe that may not use it.
        if is_local_path(self.recipe.base_model):
            model_sources.append(self.recipe.base_model)
        return SeenTexts.from_models(model_sources, self.load_options)

    @property
    def load_options(self) -> LoadOptions:
        """The options for loading --base-model."""
        return LoadOptions.from_recipe(self.recipe)

    @abstractmethod
    def read_data(self) -> RunData:
        """Read and split the data. Raise `SimCSEError` here for unusable data, since no file has been written yet."""

    def resolve_defaults(self, data: RunData) -> RecipeT:
        """Return the recipe with the defaults that depend on the data or the base model. It becomes `self.recipe`."""
        return self.recipe

    @abstractmethod
    def build_task(self, data: RunData, plan: TrainingPlan) -> TrainingTask:
        """Build the model, the loss and the dataset. The random number generators have just been seeded."""

    def finalize_model(self, task: TrainingTask, data: RunData) -> dict[str, Any]:
        """Post-process the best weights, which are in `task.model`, before the export.

        Returns:
            Further fields of the run record. A `best_step` of 0 among them exports the base model.
        """
        return {}

    def build_export_model(self, task: TrainingTask) -> SentenceTransformer:
        """Return the model to export, after `finalize_model`. It may add modules that training did not need."""
        return task.model

    def load_baseline(self, device: str) -> SentenceTransformer:
        """Load the model that the trained model is compared with."""
        return self.load_base_model(device)

    @classmethod
    @abstractmethod
    def describe_run(cls, run: Run) -> CardSections:
        """Build the method's sections of the model card. Use only `run`, since each publish regenerates the card."""

    def load_base_model(self, device: str, dropout: float | None = None) -> SentenceTransformer:
        """Load a new copy of --base-model with the run's prompts, and with `dropout` if it is given."""
        return load_base_model(self.recipe.base_model, self.load_options, device=device, dropout=dropout)
