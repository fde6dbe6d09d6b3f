"""SimCSE (Gao, Yao and Chen, 2021) on sentences, pairs or labeled texts, with optional text augmentation."""

import dataclasses
from typing import Any

from datasets import Dataset

from simcse_st.data.readers import read_pairs, read_sentences
from simcse_st.data.rows import ReadResult
from simcse_st.losses.class_contrastive import ClassLoss
from simcse_st.losses.simcse import SimCSELoss
from simcse_st.methods.extensions import wrap_matryoshka_loss
from simcse_st.methods.finetuning import (
    EncoderMethod,
    build_training_prompts,
    describe_encoder,
    sample_same_class_pairs,
)
from simcse_st.methods.interface import RunData, TrainingPlan, TrainingTask
from simcse_st.methods.lengths import SENTENCE_MAX_LENGTH, infer_max_length
from simcse_st.methods.splits import (
    get_reader_options,
    is_nli,
    read_splits_with_stsb_default,
    read_supervised_data,
    sample_rows,
)
from simcse_st.publishing.card_sections import CardSections
from simcse_st.recipes.finetuning import SimCSERecipe
from simcse_st.runs import Run


class SimCSEMethod[RecipeT: SimCSERecipe](EncoderMethod[RecipeT]):
    """Fine-tunes an encoder with InfoNCE and in-batch negatives, unsupervised or supervised."""

    def read_data(self) -> RunData:
        """Read sentences or pairs, or build same-class pairs from labeled texts."""
        recipe = self.recipe
        if not recipe.supervised:
            # The evaluation sets are small, so an error in them is reported before a large corpus is read.
            validation_task, test_task = read_splits_with_stsb_default(recipe)
            return RunData(read_sentences(recipe.train, **get_reader_options(recipe)), validation_task, test_task)
        data = read_supervised_data(self, read_pairs)
        if data.train.info.kind != "labelled":
            return data
        pairs = _build_class_pairs(data.train.table, recipe.seed)
        return dataclasses.replace(data, train=ReadResult(pairs, data.train.info))

    def resolve_defaults(self, data: RunData) -> RecipeT:
        """Resolve the pooling and `max_length`: the paper's for sentences and NLI, or else one that fits the data."""
        recipe = super().resolve_defaults(data)
        if recipe.max_length:
            return recipe
        if not recipe.supervised or is_nli(data.train.info) or self.split_version == 1:
            return dataclasses.replace(recipe, max_length=SENTENCE_MAX_LENGTH)
        return infer_max_length(recipe, self.load_base_model("cpu"), data.train.table)

    def build_task(self, data: RunData, plan: TrainingPlan) -> TrainingTask:
        """Build the model with its projection head, and the contrastive loss."""
        recipe = self.recipe
        dataset = sample_rows(data.train.table, plan.step_count * recipe.batch_size, recipe.seed)
        if not recipe.hard_negatives and "negative" in dataset.column_names:
            dataset = dataset.remove_columns("negative")
        model = self.build_trainable_model(dataset, plan.device, recipe.head)
        loss_class = ClassLoss if "label" in dataset.column_names else SimCSELoss
        text_columns = [name for name in dataset.column_names if name != "label"]
        is_asymmetric = recipe.supervised and data.train.info.kind == "pairs"
        return TrainingTask(
            model,
            wrap_matryoshka_loss(model, loss_class(model, **self.loss_options), recipe.matryoshka_dimensions),
            dataset,
            trainer_options={"max_length": self.get_max_length(model), "views": recipe.views},
            training_arguments=build_training_prompts(model, text_columns, asymmetric=is_asymmetric),
        )

    @property
    def loss_options(self) -> dict[str, Any]:
        """The recipe's keyword arguments for `SimCSELoss` and its subclasses."""
        return {name: getattr(self.recipe, name) for name in ("temperature", "hard_negative_weight", "mini_batch_size")}

    @classmethod
    def describe_run(cls, run: Run) -> CardSections:
        """Describe the objective, with any augmentation and prompt template."""
        settings = run.settings
        method_paragraphs = [_describe_objective(run)]
        papers = {"SimCSE (Gao, Yao and Chen, 2021)": "https://arxiv.org/abs/2104.08821"}
        if settings["views"].startswith("altered"):
            augmentation = (
                "Unlike in the paper, the second view is augmented: tokens are dropped and repeated (as in ESimCSE), "
                "punctuation is inserted, and positions are shifted."
            )
            if settings["views"] == "altered":
                augmentation += " It may also be rotated, or have a common word inserted."
            method_paragraphs.append(augmentation)
            papers["ESimCSE (Wu et al., 2022)"] = "https://arxiv.org/abs/2109.04380"
        if settings["pooling"] == "mask":
            method_paragraphs.append("The tokenizer wraps each text in a prompt template, as in PromptBERT.")
            papers["PromptBERT (Jiang et al., 2022)"] = "https://arxiv.org/abs/2201.04337"
        return CardSections(
            method=method_paragraphs,
            method_name="supervised SimCSE" if settings["supervised"] else "unsupervised SimCSE",
            papers=papers,
            rows="pairs" if settings["supervised"] else "sentences",
            data=_describe_data_usage(run),
            **describe_encoder(settings, {"Temperature": settings["temperature"]}),
        )


def _build_class_pairs(labeled_table: Dataset, seed: int) -> Dataset:
    texts = labeled_table["text"][:]
    class_ids, (anchor_indices, positive_indices) = sample_same_class_pairs(labeled_table["label"][:], seed)
    return Dataset.from_dict(
        {
            "anchor": [texts[index] for index in anchor_indices],
            "positive": [texts[index] for index in positive_indices],
            "label": class_ids[anchor_indices],
        }
    )


def _describe_objective(run: Run) -> str:
    if run.settings["supervised"]:
        description = "In SimCSE, each anchor is trained to rank its positive above the in-batch negatives."
        if run.settings["hard_negatives"] and run.train_data.kind != "labelled":
            description += " These include any hard negatives."
        return description
    if run.settings["views"] == "same-mask":
        return "Each sentence's positive is its own embedding. This ablation of SimCSE uses one dropout mask."
    return (
        "In SimCSE, each sentence is encoded twice with dropout. The two views are a positive pair, and the other "
        "sentences of the batch are negatives."
    )


def _describe_data_usage(run: Run) -> list[str]:
    if not run.settings["supervised"]:
        label_usage = "Training used no labels."
        if run.dev:
            label_usage += " The labels of the validation set selected the checkpoint."
        return [
            label_usage,
            "The paper's unsupervised model was trained on a million sentences of English Wikipedia, so its scores "
            "are not comparable with those from other data.",
        ]
    if run.train_data.kind == "nli":
        label_usage = "to take entailments as positives"
        if run.settings["hard_negatives"]:
            label_usage += " and contradictions as hard negatives"
    elif run.train_data.kind == "labelled":
        label_usage = "to pair texts of the same class"
    else:
        label_usage = "as the pairing of the sentences"
    return [
        f"Labels were used, {label_usage}.",
        "The paper's supervised model was trained on SNLI and MNLI together, with a hard negative for every pair.",
    ]
