"""The `sbert` method (Reimers and Gurevych, 2019): a classifier over NLI pairs, or cosine similarity regression."""

import dataclasses

import numpy as np
from datasets import Dataset

from simcse_st.data.readers import read_labeled_pairs
from simcse_st.data.rows import ReadResult
from simcse_st.losses.sbert import SentenceBertLoss
from simcse_st.methods.extensions import wrap_matryoshka_loss
from simcse_st.methods.finetuning import (
    EncoderMethod,
    build_training_prompts,
    describe_encoder,
    sample_same_class_pairs,
)
from simcse_st.methods.interface import RunData, TrainingPlan, TrainingTask
from simcse_st.methods.splits import read_supervised_data, sample_rows
from simcse_st.modules.heads import PairClassifier
from simcse_st.publishing.card_sections import CardSections
from simcse_st.recipes.finetuning import SentenceBertRecipe
from simcse_st.runs import Run

_OBJECTIVE_DESCRIPTIONS = {
    "nli": "a classifier over (u, v, |u − v|), which is not part of this model, predicts the pair's label",
    "scored": "their cosine similarity is regressed on the pair's score",
    "labelled": "their cosine similarity is regressed on 1 if they have the same class, and on 0 otherwise",
}


class SbertMethod(EncoderMethod[SentenceBertRecipe]):
    """Fine-tunes an encoder with Sentence-BERT's objectives, on NLI pairs, scored pairs or labeled texts."""

    def read_data(self) -> RunData:
        """Read pairs, or build pairs with scores of 0 and 1 from labeled texts."""
        data = read_supervised_data(self, read_labeled_pairs)
        if data.train.info.kind != "labelled":
            return data
        pairs = _build_binary_pairs(data.train.table, self.recipe.seed)
        return dataclasses.replace(data, train=ReadResult(pairs, data.train.info))

    def build_task(self, data: RunData, plan: TrainingPlan) -> TrainingTask:
        """Build the model, with a classifier that is not exported if the pairs have NLI labels."""
        dataset = sample_rows(data.train.table, plan.step_count * self.recipe.batch_size, self.recipe.seed)
        model = self.build_trainable_model(dataset, plan.device)
        if data.train.info.kind == "nli":
            model.append(PairClassifier(model.get_embedding_dimension()).to(plan.device))
        return TrainingTask(
            model,
            wrap_matryoshka_loss(model, SentenceBertLoss(model), self.recipe.matryoshka_dimensions),
            dataset,
            trainer_options={"max_length": self.get_max_length(model)},
            training_arguments=build_training_prompts(model, ["sentence1", "sentence2"], asymmetric=False),
        )

    @classmethod
    def describe_run(cls, run: Run) -> CardSections:
        """Describe the objective that the kind of training data selected."""
        objective = _OBJECTIVE_DESCRIPTIONS[run.train_data.kind]
        return CardSections(
            method=[f"In Sentence-BERT, one encoder embeds both texts of a pair, and {objective}."],
            method_name="Sentence-BERT's objective",
            papers={"Sentence-BERT (Reimers and Gurevych, 2019)": "https://arxiv.org/abs/1908.10084"},
            rows="pairs",
            data=[
                "Labels were used, as the target of the loss.",
                "The paper's models were trained on SNLI and MNLI together, and some of them on STS-B.",
            ],
            **describe_encoder(run.settings),
        )


def _build_binary_pairs(labeled_table: Dataset, seed: int) -> Dataset:
    """Return same-class pairs, and as many random pairs, which mostly have different classes."""
    texts = labeled_table["text"][:]
    class_ids, (anchor_indices, positive_indices) = sample_same_class_pairs(labeled_table["label"][:], seed)
    random_indices = np.random.default_rng(seed).integers(len(texts), size=len(anchor_indices))
    first_indices = np.tile(anchor_indices, 2)
    second_indices = np.concatenate([positive_indices, random_indices])
    return Dataset.from_dict(
        {
            "sentence1": [texts[index] for index in first_indices],
            "sentence2": [texts[index] for index in second_indices],
            "label": (class_ids[first_indices] == class_ids[second_indices]).astype(float),
        }
    )
