"""Attention masks for packed batches: dense ones for short rows, and sequence boundaries for a flat row."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

# The sizes from which transformers.masking_utils builds local masks, whatever the architecture.
_LOCAL_SIZE_FIELDS = ("sliding_window", "attention_chunk_size")


@dataclass(frozen=True)
class FlatMask:
    """Describes attention over one row of consecutive sequences, in place of a dense mask.

    Attributes:
        cu_seqlens: The int32 offsets of the sequences' boundaries [sequence_count + 1]. They cover the whole row.
        max_length: An upper bound of the sequences' lengths.
        is_causal: Whether a token attends to no later token.
        window_size: The greatest distance between a query and its keys, or None for no limit.
        window_size_cache: The window size of each `local_size`. One model's masks share it.
    """

    cu_seqlens: Tensor
    max_length: int
    is_causal: bool
    window_size: int | None = None
    window_size_cache: dict[int, int] = field(default_factory=dict)

    @cached_property
    def length_groups(self) -> list[tuple[int, int]]:
        """The length and the count of each run of equally long sequences. Reading it synchronizes with the device."""
        lengths, counts = self.cu_seqlens.diff().unique_consecutive(return_counts=True)
        return [group for group in zip(lengths.tolist(), counts.tolist(), strict=True) if group[0]]


# The mask of the batch that this thread is encoding: a `FlatMask`, or segment ids with their block-diagonal mask.
CURRENT_MASK: ContextVar[FlatMask | tuple[Tensor, Tensor]] = ContextVar("current_mask")


def has_local_attention(config: Any) -> bool:
    """Tell whether some layers may attend to only a part of a sequence.

    Args:
        config: A transformers config.

    Returns:
        True if the model must request its masks through `build_layer_mask`.
    """
    return any(getattr(config, name, None) for name in _LOCAL_SIZE_FIELDS)


def build_layer_mask(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Tensor | FlatMask:
    """Restrict the current mask by the model's own rule. This is transformers' mask interface.

    Args:
        mask_function: The model's rule, from (batch, head, query, key) indices to whether attention is allowed.
        local_size: The window or chunk size, or None for a layer with full attention.

    Returns:
        A `FlatMask`, or an additive mask [rows, 1, width, width].
    """
    current_mask = CURRENT_MASK.get()
    if isinstance(current_mask, FlatMask):
        return _restrict_flat_mask(current_mask, mask_function, local_size) if local_size else current_mask
    segment_ids, mask = current_mask
    row_count, width = segment_ids.shape
    if not local_size or local_size >= width:
        return mask
    # A chunk's boundaries count from the start of its sequence, not of its row.
    columns = torch.arange(width, device=segment_ids.device)
    is_sequence_start = segment_ids != segment_ids.roll(1, dims=1)
    sequence_starts = (columns * is_sequence_start).cummax(dim=1).values
    positions = columns - sequence_starts
    row_indices = torch.arange(row_count, device=segment_ids.device).view(-1, 1, 1, 1)
    is_allowed = mask_function(row_indices, row_indices[:1], positions[:, None, :, None], positions[:, None, None, :])
    return mask.masked_fill(~is_allowed, -torch.inf)


def _restrict_flat_mask(mask: FlatMask, mask_function: Callable[..., Tensor], local_size: int) -> FlatMask:
    if local_size not in mask.window_size_cache:
        # Models differ in whether a window includes its edge, so the keys of one query are counted.
        key_indices = torch.arange(2 * local_size, device="cpu")
        is_allowed = mask_function(key_indices[0], key_indices[0], key_indices[-1], key_indices)
        mask.window_size_cache[local_size] = int(is_allowed.sum()) - 1
    return replace(mask, window_size=mask.window_size_cache[local_size])
