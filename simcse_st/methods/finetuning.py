"""The base class and helpers of the methods that fine-tune a text encoder."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from simcse_st.choices import Head
from simcse_st.errors import SimCSEError
from simcse_st.methods.extensions import add_lora_adapter, describe_extensions
from simcse_st.methods.interface import RunData, TrainingMethod
from simcse_st.models.loading import get_default_pooling, require_compatible_pooling, set_pooling
from simcse_st.modules.pooling import SimCSEPooling
from simcse_st.recipes.finetuning import PoolingRecipe
from simcse_st.tokenization.prompts import get_prompt

_MAX_UNKNOWN_TOKEN_FRACTION = 0.2  # Emoji and names stay far below this, and an unsupported script goes far above.
_COVERAGE_SAMPLE_SIZE = 500
_COVERAGE_PREFIX_LENGTH = 500
_TARGET_PAIR_COUNT = 4000  # From few labeled texts, so that a run of a few epochs has enough steps.
_MAX_PAIRS_PER_TEXT = 20
_POOLING_DESCRIPTIONS = {
    "cls": "[CLS]",
    "cls_mlp": "[CLS]",
    "cls_mlp_keep": "[CLS] through Linear + tanh",
    "mean": "the mean of the tokens",
    "max": "the maximum over the tokens",
    "first_last": "the mean of the tokens over the first and last layers",
    "mask": "the mask token of a template",
    "own": "the base model's pooling",
}
_HEAD_DESCRIPTIONS = {"mlp": " through Linear + tanh", "batchnorm": " through a two-layer BatchNorm head", "none": ""}


class EncoderMethod[RecipeT: PoolingRecipe](TrainingMethod[RecipeT]):
    """A method that updates the weights of the base model's text encoder."""

    def resolve_defaults(self, data: RunData) -> RecipeT:
        """Default to the base model's pooling, or to `encoder_pooling` if the base model is a plain encoder."""
        if self.recipe.pooling:
            return self.recipe
        is_plain_encoder = get_default_pooling(self.recipe.base_model, self.load_options) == "mean"
        return dataclasses.replace(self.recipe, pooling=self.recipe.encoder_pooling if is_plain_encoder else "own")

    def build_trainable_model(self, dataset: Dataset, device: str, head: Head | None = None) -> SentenceTransformer:
        """Load the base model with all its modules and settings, and apply the recipe's dropout and pooling.

        Args:
            dataset: The training rows. The model's vocabulary must cover the first column.
            device: The device to load the model on.
            head: The projection head that is active only in training, or None for the pooling mode's default.

        Raises:
            SimCSEError: If the base model is not a text encoder, or does not support the pooling or the texts.
        """
        recipe = self.recipe
        pooling_mode = recipe.pooling or "own"
        model = self.load_base_model(device, dropout=recipe.dropout)
        if not isinstance(model[0], Transformer) or model.tokenizer is None:
            raise SimCSEError(f"--base-model {recipe.base_model} is not a text encoder that {recipe.name} can train")
        require_vocabulary_coverage(model.tokenizer, dataset[dataset.column_names[0]], recipe.base_model)
        if pooling_mode != "own" and (len(model) < 2 or not isinstance(model[1], Pooling)):
            raise SimCSEError(
                f"--base-model {recipe.base_model} has no standard Pooling module for --pooling {pooling_mode} to "
                "replace: pass --pooling own"
            )
        require_compatible_pooling(model, pooling_mode)
        if pooling_mode in ("cls", "mean", "max") and len(model) > 2:  # The head must follow the later modules.
            set_pooling(model, pooling_mode)
            pooling_mode = "own"
        if pooling_mode == "own":
            pooling = SimCSEPooling(model.get_embedding_dimension(), pooling_mode, head)
            model.append(pooling)
        else:
            pooling = SimCSEPooling(model[0].get_embedding_dimension(), pooling_mode, head)
            model[1] = pooling
        pooling.on_model_ready(model)
        add_lora_adapter(model, recipe.lora_rank)
        return model.to(device)

    def get_max_length(self, model: SentenceTransformer) -> int:
        """Return the training length in tokens: --max-length, capped at the model's limit."""
        return min(self.recipe.max_length, model.max_seq_length)


def require_vocabulary_coverage(tokenizer: Any, texts: Sequence[str], model_name: str) -> None:
    """Raise `SimCSEError` if `tokenizer` maps a large fraction of a sample of `texts` to its unknown token."""
    unknown_token_id = getattr(tokenizer, "unk_token_id", None)
    if unknown_token_id is None:
        return
    stride = max(1, len(texts) // _COVERAGE_SAMPLE_SIZE)
    sample = [text[:_COVERAGE_PREFIX_LENGTH] for text in texts[::stride]]
    sequences = tokenizer(sample, add_special_tokens=False, verbose=False)["input_ids"]
    unknown_count = sum(token_ids.count(unknown_token_id) for token_ids in sequences)
    token_count = sum(len(token_ids) for token_ids in sequences)
    unknown_fraction = unknown_count / max(1, token_count)
    if unknown_fraction > _MAX_UNKNOWN_TOKEN_FRACTION:
        raise SimCSEError(
            f"{model_name} does not support this text: {unknown_fraction:.0%} of the tokens are out of "
            "vocabulary: use a "
            "multilingual model, such as --base-model sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
        )


def build_training_prompts(model: SentenceTransformer, columns: Sequence[str], *, asymmetric: bool) -> dict[str, Any]:
    """Build the training arguments that give each column the prompt that the model uses at inference.

    Args:
        model: The model that stores the prompts.
        columns: The names of the dataset's text columns.
        asymmetric: If True, the first column gets the prompt of `encode_query`, and the others that of
            `encode_document`. If False, all get the prompt of `encode`.

    Returns:
        `{"prompts": {column: prompt}}`, or an empty dictionary if no column has a prompt.
    """
    prompts = dict.fromkeys(columns, get_prompt(model, "document" if asymmetric else None))
    if asymmetric:
        prompts[columns[0]] = get_prompt(model, "query")
    return {"prompts": prompts} if any(prompts.values()) else {}


def sample_same_class_pairs(labels: Sequence[str], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Pair each row with a random row of its class, or with several if there are few rows.

    Returns:
        The class id of each row [row_count], and the row indices of the pairs [2, pair_count].

    Raises:
        SimCSEError: If no class has two rows.
    """
    _, class_ids = np.unique(labels, return_inverse=True)
    random_keys = np.random.default_rng(seed).random(len(class_ids))
    sorted_indices = np.lexsort((random_keys, class_ids))
    class_boundaries = np.flatnonzero(np.diff(class_ids[sorted_indices])) + 1
    pairs_per_text = min(_MAX_PAIRS_PER_TEXT, math.ceil(_TARGET_PAIR_COUNT / len(class_ids)))
    pair_blocks = []
    for member_indices in np.split(sorted_indices, class_boundaries):
        for shift in range(1, min(pairs_per_text + 1, len(member_indices))):
            pair_blocks.append(np.stack([member_indices, np.roll(member_indices, shift)]))
    if not pair_blocks:
        raise SimCSEError(
            f"--train has {len(class_ids):,} texts, each in its own class: positive pairs require a class with at "
            "least 2 texts"
        )
    return class_ids, np.concatenate(pair_blocks, axis=1)


def describe_encoder(settings: dict[str, Any], extra_table_rows: dict[str, object] | None = None) -> dict[str, Any]:
    """Build the fields of `CardSections` that all fine-tuning methods share.

    Args:
        settings: The settings in the run record.
        extra_table_rows: Further rows for the card's table of settings.
    """
    max_length = settings["max_length"]
    return {
        "subject": f"Sentence embeddings from {settings['base_model']}",
        "pooling": _describe_pooling(settings),
        "settings": {
            "Encoder": settings["base_model"],
            **(extra_table_rows or {}),
            **describe_extensions(settings),
            "Dropout": settings["dropout"],
            "Length in training": f"{max_length} tokens",
        },
        "limits": [f"Training truncated texts to {max_length} tokens. Expect lower quality on much longer texts."],
    }


def _describe_pooling(settings: dict[str, Any]) -> dict[str, str]:
    mode = settings["pooling"]
    head = settings.get("head") or ("mlp" if mode == "cls_mlp" else "none")
    training_description = _POOLING_DESCRIPTIONS[mode]
    if mode == "mask":
        training_description += ", minus that of the empty template,"
    if mode != "cls_mlp_keep":
        training_description += _HEAD_DESCRIPTIONS[head]
    return {"training": training_description.removesuffix(","), "inference": _POOLING_DESCRIPTIONS[mode]}
