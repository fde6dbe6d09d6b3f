"""The `distil` method: SimCSE with distillation of the teachers' in-batch rankings (RankCSE, Liu et al., 2023)."""

import dataclasses
import logging
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from tqdm import tqdm

from simcse_st.encoding.bulk_encoder import BulkEncoder
from simcse_st.losses.simcse import DistilLoss
from simcse_st.methods.extensions import wrap_matryoshka_loss
from simcse_st.methods.interface import RunData, TrainingPlan, TrainingTask
from simcse_st.methods.simcse import SimCSEMethod
from simcse_st.models.loading import load_base_model
from simcse_st.publishing.card_sections import CardSections
from simcse_st.recipes import make_recipe
from simcse_st.recipes.finetuning import DistilRecipe
from simcse_st.runs import Run
from simcse_st.storage.paths import redact_local_path

log = logging.getLogger(__name__)

# The settings that a `prompt` teacher inherits from the student's recipe.
_INHERITED_FIELDS = (
    "train",
    "dev",
    "columns",
    "dev_columns",
    "encoding",
    "records",
    "base_model",
    "batch_size",
    "mini_batch_size",
    "epochs",
    "max_steps",
    "eval_steps",
    "max_length",
    "device",
    "precision",
    "path",
    "save_seconds",
    "query_prompt",
    "document_prompt",
    "trust_remote_code",
    "allow_pickle",
)


class DistilMethod(SimCSEMethod[DistilRecipe]):
    """Trains a student on the models in --teachers, or else on teachers that it first trains with `prompt`."""

    def build_task(self, data: RunData, plan: TrainingPlan) -> TrainingTask:
        """Build the SimCSE task with the distillation loss. Each row's label is its index in the teacher embeddings."""
        task = super().build_task(data, plan)
        teacher_sources = list(self.recipe.teachers) or self._train_teachers(plan)
        teacher_embeddings = self._compute_teacher_embeddings(teacher_sources, task.dataset, plan.device)
        loss = DistilLoss(task.model, teacher_embeddings, self.recipe.teacher_temperature, **self.loss_options)
        dataset = task.dataset.flatten_indices(keep_in_memory=True)
        dataset = dataset.add_column("label", np.arange(len(teacher_embeddings)))
        wrapped_loss = wrap_matryoshka_loss(task.model, loss, self.recipe.matryoshka_dimensions)
        return dataclasses.replace(task, loss=wrapped_loss, dataset=dataset)

    @property
    def _teacher_seeds(self) -> list[int]:
        return [(self.recipe.seed + offset) % 2**31 for offset in range(1, self.recipe.teacher_count + 1)]

    def _train_teachers(self, plan: TrainingPlan) -> list[str]:
        """Train or resume each teacher in the scratch directory, and return their run directories."""
        settings = {name: getattr(self.recipe, name) for name in _INHERITED_FIELDS}
        run_directories = []
        for teacher_number, seed in enumerate(self._teacher_seeds, 1):
            log.info("Teacher %d of %d.", teacher_number, self.recipe.teacher_count)
            run_directory = str(plan.scratch_directory / f"teacher-{teacher_number}")
            plan.run_recipe(make_recipe("prompt", **settings, test="none", resume=True, seed=seed, out=run_directory))
            run_directories.append(run_directory)
        return run_directories

    def _compute_teacher_embeddings(self, teacher_sources: list[str], dataset: Dataset, device: str) -> torch.Tensor:
        """Concatenate the teachers' normalized embeddings, so that their cosine is the mean of the teachers'."""
        embeddings_by_teacher = []
        for source in tqdm(teacher_sources, "Embedding the corpus with each teacher", leave=False):
            teacher = load_base_model(source, self.load_options.copy_permissions(), device=device)
            chunks = BulkEncoder(teacher, self.recipe.precision).stream(dataset["text"], normalize=True)
            embeddings_by_teacher.append(torch.cat([torch.from_numpy(chunk).half() for chunk in chunks]))
        return torch.cat(embeddings_by_teacher, dim=1)

    def finalize_model(self, task: TrainingTask, data: RunData) -> dict[str, Any]:
        """Return a description of each teacher, without local paths."""
        if self.recipe.teachers:
            return {"teachers": [redact_local_path(source) for source in self.recipe.teachers]}
        descriptions = [f"the prompt recipe on the same encoder and data, seed {seed}" for seed in self._teacher_seeds]
        return {"teachers": descriptions}

    @classmethod
    def describe_run(cls, run: Run) -> CardSections:
        """Add the distillation and its teachers to the description of SimCSE."""
        sections = super().describe_run(run)
        distillation_paragraph = (
            "The model was also trained to match its teachers' ranking of each batch, as in RankCSE. "
            f"The teachers were: {'; '.join(run.teachers)}."
        )
        data_notes = list(sections.data)
        if run.settings["teachers"]:
            data_notes.append("The teachers may have been trained on labels.")
        return dataclasses.replace(
            sections,
            method_name="unsupervised SimCSE and ranking distillation",
            method=[*sections.method, distillation_paragraph],
            papers=sections.papers | {"RankCSE (Liu et al., 2023)": "https://arxiv.org/abs/2305.16726"},
            data=data_notes,
        )
