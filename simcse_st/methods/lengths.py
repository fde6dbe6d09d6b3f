"""The default `max_length` for a user's pairs, and a default `mini_batch_size` that keeps long texts within memory."""

import dataclasses
import logging
import math

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer

from simcse_st.recipes.finetuning import SimCSERecipe
from simcse_st.tokenization.bulk_tokenizer import tokenize_texts
from simcse_st.training.collator import SPECIAL_TOKEN_COUNT

log = logging.getLogger(__name__)

SENTENCE_MAX_LENGTH = 32  # In tokens, as in the SimCSE paper.
_MAX_DEFAULT_LENGTH = 512
_COVERED_PERCENTILE = 95
_SAMPLE_SIZE = 2000
_ACTIVATION_BYTES = 100  # Per token, layer and hidden unit, in fp32 and including attention.
_CPU_ACTIVATION_BUDGET_BYTES = 6 * 2**30


def infer_max_length[RecipeT: SimCSERecipe](recipe: RecipeT, model: SentenceTransformer, table: Dataset) -> RecipeT:
    """Choose a `max_length` that covers most texts of each column, and a `mini_batch_size` if memory requires one.

    Args:
        recipe: The run's settings. A `mini_batch_size` that is already set is preserved.
        model: The base model, which provides the tokenizer and the size of the activations.
        table: The training pairs.

    Returns:
        A copy of `recipe` with these settings.
    """
    if not isinstance(model[0], Transformer) or model.tokenizer is None:
        return dataclasses.replace(recipe, max_length=SENTENCE_MAX_LENGTH)  # `build_task` rejects this model.
    length_limit = min(_MAX_DEFAULT_LENGTH, model.max_seq_length)
    sample = table[:: max(1, len(table) // _SAMPLE_SIZE)]
    column_lengths = [
        tokenize_texts(model.tokenizer, texts, length_limit).lengths
        for name, texts in sample.items()
        if name != "label"
    ]
    covering_length = max(np.percentile(lengths, _COVERED_PERCENTILE) for lengths in column_lengths)
    rounded_length = 8 * math.ceil((covering_length + SPECIAL_TOKEN_COUNT) / 8)
    max_length = max(SENTENCE_MAX_LENGTH, min(length_limit, rounded_length))
    recipe = dataclasses.replace(recipe, max_length=max_length)

    config = model[0].config
    bytes_per_token = _ACTIVATION_BYTES * config.num_hidden_layers * config.hidden_size
    uses_cuda = recipe.device != "cpu" and torch.cuda.is_available()
    budget_bytes = torch.cuda.get_device_properties().total_memory if uses_cuda else _CPU_ACTIVATION_BUDGET_BYTES
    token_budget = budget_bytes // bytes_per_token
    batch_token_count = recipe.batch_size * sum(lengths.clip(max=max_length).mean() for lengths in column_lengths)
    if recipe.mini_batch_size is None and max_length > SENTENCE_MAX_LENGTH and batch_token_count > token_budget:
        recipe = dataclasses.replace(recipe, mini_batch_size=max(1, token_budget // (2 * max_length)))
        log.info("A batch of these texts would not fit in memory: using --mini-batch-size %d.", recipe.mini_batch_size)
    return recipe
