"""The `clip` method: two towers without shared weights, trained into one embedding space (Radford et al., 2021)."""

import hashlib
from typing import Any

import numpy as np
from datasets import Dataset, Image, Value
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Module
from transformers import set_seed

from simcse_st.data.readers import read_tower_pairs
from simcse_st.errors import SimCSEError
from simcse_st.evaluation.evaluator import EvaluationTask
from simcse_st.evaluation.matching import MatchingEvaluator
from simcse_st.evaluation.splits import select_subset
from simcse_st.evaluation.task_loading import read_matching_task
from simcse_st.losses.clip import ClipLoss
from simcse_st.methods.finetuning import require_vocabulary_coverage
from simcse_st.methods.interface import RunData, TrainingMethod, TrainingPlan, TrainingTask
from simcse_st.methods.splits import get_reader_options, read_explicit_split, sample_rows, select_training_rows
from simcse_st.models.loading import load_encoder
from simcse_st.modules.heads import LearnedTemperature
from simcse_st.modules.pooling import find_module
from simcse_st.modules.towers import build_encoder_tower, build_two_tower_model, build_vector_tower, set_image_size
from simcse_st.publishing.card_sections import CardSections
from simcse_st.recipes.finetuning import ClipRecipe
from simcse_st.runs import Run

_COLUMN_NAMES = ("left", "right")
# Matches the towers' Dense modules, and the temperature, which is the model's third module.
_PROJECTION_PARAMETER_PATTERN = r"sub_modules\.\w+\.\d\.linear\.|^model\.2\."

_IMAGE_USAGE_SNIPPET = """\
from PIL import Image

images = model.encode([Image.new("RGB", (64, 64), "red")])
texts = model.encode(["a red square", "a cat"])
print(model.similarity(images, texts))"""


class ClipMethod(TrainingMethod[ClipRecipe]):
    """Trains one tower for each column of a table of pairs. A column holds images, texts or feature vectors.

    Attributes:
        training_table: The training pairs, whose column types determine the towers. `read_data` sets it.
    """

    training_table: Dataset

    def read_data(self) -> RunData:
        """Read the pairs, and hold out validation and test pairs unless --dev and --test name other data."""
        recipe = self.recipe
        pairs = read_tower_pairs(recipe.train, **get_reader_options(recipe))
        held_out_count = min(recipe.held_out, len(pairs.table) // 5)
        # Rows that share their left item, such as an image with five captions, stay in the same split.
        group_ids = _assign_group_ids(pairs.table)
        group_ranks = np.random.default_rng(0).permutation(group_ids.max() + 1)
        remaining_indices = np.argsort(group_ranks[group_ids], kind="stable")
        tasks = {name: read_explicit_split(recipe, name, read_matching_task) for name in ("test", "dev")}
        for split_name in tasks:
            if getattr(recipe, split_name) != "auto":
                continue
            _, group_starts = np.unique(group_ids[remaining_indices], return_index=True)
            group_starts = np.sort(group_starts)
            if held_out_count < 2 or len(group_starts) <= held_out_count + 1:
                raise SimCSEError(
                    f"--train {pairs.info.name} has pair_count={len(pairs.table)}, too small for a held-out "
                    f"{split_name} split of at least 2 distinct pairs: pass a file as --{split_name}, or pass "
                    f"--{split_name} none"
                )
            held_out_indices = remaining_indices[group_starts[:held_out_count]]
            remaining_indices = remaining_indices[group_starts[held_out_count] :]
            held_out_pairs = select_subset(pairs, held_out_indices, f"held out for {split_name}")
            evaluator = MatchingEvaluator(held_out_pairs.table["left"], held_out_pairs.table["right"], name=split_name)
            tasks[split_name] = EvaluationTask(held_out_pairs.info, evaluator)
        training_rows = select_training_rows(pairs, np.sort(remaining_indices))
        self.training_table = training_rows.table
        return RunData(training_rows, tasks["dev"], tasks["test"])

    @property
    def _modalities(self) -> list[str]:
        return [_get_modality(self.training_table.features[name]) for name in _COLUMN_NAMES]

    @property
    def _route_names(self) -> tuple[str, str]:
        return ("image", "text") if self._modalities[0] == "image" else ("query", "document")

    def _build_tower(self, column_name: str, modality: str) -> list[Module]:
        recipe = self.recipe
        if modality == "vector":
            return build_vector_tower(len(self.training_table[0][column_name]), recipe.dimension)
        source = recipe.image_model if modality == "image" else recipe.base_model
        encoder = load_encoder(source, self.load_options, dropout=recipe.dropout if modality == "text" else None)
        if modality not in encoder.modalities:
            flag = "--image-model" if modality == "image" else "--base-model"
            raise SimCSEError(f"{flag} {source} is not an encoder of {modality}s: choose another model")
        if modality == "text":
            require_vocabulary_coverage(encoder.tokenizer, self.training_table[column_name], source)
        elif recipe.image_size:
            set_image_size(encoder, recipe.image_size)
        return build_encoder_tower(encoder, recipe.dimension)

    def load_baseline(self, device: str) -> SentenceTransformer:
        """Build the untrained towers, with the random projections that training starts from."""
        set_seed(self.recipe.seed)
        towers = {}
        for route_name, column_name, modality in zip(self._route_names, _COLUMN_NAMES, self._modalities, strict=True):
            towers[route_name] = self._build_tower(column_name, modality)
        return build_two_tower_model(towers, device)

    def build_task(self, data: RunData, plan: TrainingPlan) -> TrainingTask:
        """Build the towers and the symmetric loss, with a separate learning rate for the projections."""
        recipe = self.recipe
        model = self.load_baseline(plan.device)
        dataset = sample_rows(self.training_table, plan.step_count * recipe.batch_size, recipe.seed)
        return TrainingTask(
            model,
            ClipLoss(model, recipe.temperature),
            dataset,
            trainer_options={"max_length": recipe.max_length},
            training_arguments={
                "router_mapping": dict(zip(_COLUMN_NAMES, self._route_names, strict=True)),
                "learning_rate_mapping": {_PROJECTION_PARAMETER_PATTERN: recipe.projection_learning_rate},
            },
        )

    def finalize_model(self, task: TrainingTask, data: RunData) -> dict[str, Any]:
        """Return the modality of each tower and the learned temperature."""
        logit_scale = find_module(task.model, LearnedTemperature).get_logit_scale().item()
        return {"towers": self._modalities, "learned_temperature": 1 / logit_scale}

    @classmethod
    def describe_run(cls, run: Run) -> CardSections:
        """Describe the towers, with a usage snippet for their modalities."""
        settings = run.settings
        learned_temperature = (run.model_extra or {})["learned_temperature"]
        method_paragraph = (
            "Two towers that share no weights project into one normalized embedding space. The loss is symmetric "
            "InfoNCE with a learned temperature, as in CLIP. The model requires sentence-transformers 6."
        )
        if "vector" in run.towers:
            method_paragraph += " A tower for feature vectors also requires the simcse_st package."
        encoder_names = {"image": settings["image_model"], "text": settings["base_model"]}
        table_rows: dict[str, object] = {
            f"{modality.title()} encoder": name for modality, name in encoder_names.items() if modality in run.towers
        }
        table_rows |= {
            "Learning rate of the projections": settings["projection_learning_rate"],
            "Temperature": f"{settings['temperature']} initially, {learned_temperature:.4f} after training",
            "Dropout": settings["dropout"],
            "Length in training": f"{settings['max_length']} tokens",
        }
        return CardSections(
            subject=f"Two-tower {' and '.join(run.towers)} embeddings",
            method=[method_paragraph],
            method_name="CLIP's contrastive objective",
            papers={"CLIP (Radford et al., 2021)": "https://arxiv.org/abs/2103.00020"},
            rows="pairs",
            data=[
                "The only supervision was the pairing of the items.",
                "CLIP itself was trained from scratch on 400 million captioned images.",
            ],
            pooling=dict.fromkeys(("training", "inference"), "each tower's mean, projected and normalized"),
            settings=table_rows,
            start="the same towers with their random projections",
            hub_task="feature-extraction",
            usage=_IMAGE_USAGE_SNIPPET if "image" in run.towers else _build_usage_snippet(run.towers),
        )


def _get_modality(feature: Any) -> str:
    if isinstance(feature, Image):
        return "image"
    return "text" if isinstance(feature, Value) else "vector"


def _build_usage_snippet(modalities: list[str]) -> str:
    lines = []
    for route_name, modality in zip(("query", "document"), modalities, strict=True):
        if modality == "vector":
            example_input = f'[0.5] * model[0].sub_modules["{route_name}"][0].features'
        else:
            example_input = '"The parcel has not arrived."'
        lines.append(f"{route_name} = model.encode_{route_name}([{example_input}])")
    lines.append("print(model.similarity(query, document))")
    return "\n".join(lines)


def _assign_group_ids(table: Dataset) -> np.ndarray:
    """Return an id for each row, which is equal for rows with the same left item."""
    group_id_by_digest: dict[bytes, int] = {}
    group_ids = []
    for batch in table.with_format("arrow").iter(1024):
        for item in batch["left"].to_pylist():
            digest = hashlib.sha256(repr(item).encode()).digest()
            group_ids.append(group_id_by_digest.setdefault(digest, len(group_id_by_digest)))
    return np.array(group_ids)
