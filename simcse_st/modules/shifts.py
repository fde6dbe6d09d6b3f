"""The per-token offsets that the `static` recipe trains while the embedding table is frozen."""

from typing import Any, ClassVar

import torch
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from torch import Tensor, nn
from torch.nn import functional

from simcse_st.modules.heads import SerializableModule

# The probability of omitting a token's shift in training, so that the head generalizes to tokens outside the corpus.
SHIFT_DROPOUT = 0.25


class TokenShifts(SerializableModule):
    """Follows a frozen `StaticEmbedding`, and is equivalent to adding a learned shift to each corpus token's row.

    A corpus uses a small part of a vocabulary, so a training step is many times faster than one on the whole table.

    Args:
        vocabulary: The number of rows in the embedding table.
        tokens: The number of tokens that have a shift.
        dimension: The embedding size.
    """

    config_keys: ClassVar = ["vocabulary", "tokens", "dimension"]
    places: Tensor  # [vocabulary]: each token's row index in `shifts`, or -1 if it has none

    def __init__(self, vocabulary: int, tokens: int, dimension: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.tokens = tokens
        self.dimension = dimension
        self.shifts = nn.Parameter(torch.zeros(tokens, dimension))
        self.register_buffer("places", torch.full((vocabulary,), -1))

    @classmethod
    def from_table(cls, table: StaticEmbedding, token_ids: Tensor) -> "TokenShifts":
        """Create a zero shift for each of the distinct `token_ids` of `table`."""
        module = cls(table.num_embeddings, len(token_ids), table.embedding_dim)
        module.places[token_ids] = torch.arange(len(token_ids))
        return module

    def forward(self, features: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """Add the mean shift of each text's tokens to `features["sentence_embedding"]` [batch_size, dimension]."""
        shift_indices = self.places[features["input_ids"]]
        offsets = features["offsets"].long()
        is_shifted = shift_indices >= 0
        if self.training:
            is_shifted &= torch.rand(len(shift_indices), device=shift_indices.device) >= SHIFT_DROPOUT
        token_weights = is_shifted.to(self.shifts.dtype)
        shift_sums = functional.embedding_bag(
            shift_indices.clamp(min=0), self.shifts, offsets, mode="sum", per_sample_weights=token_weights
        )
        lengths = offsets.diff(append=offsets.new_tensor([len(shift_indices)])).clamp(min=1)
        features["sentence_embedding"] = features["sentence_embedding"] + shift_sums / lengths[:, None]
        return features

    @torch.no_grad()
    def merge_into_table(self, table: StaticEmbedding) -> None:
        """Add the shifts to the weights of `table` in place, so that this module can be removed."""
        has_shift = self.places >= 0
        table.embedding.weight[has_shift] += self.shifts[self.places[has_shift]]
