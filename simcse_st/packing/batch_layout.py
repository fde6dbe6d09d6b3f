"""Conversion of token sequences to model input: padded, with one per row, or packed, with no padding between them.

Short texts are packed into ordinary [row_count, width] input with a block-diagonal attention mask, which works for
every encoder and every GPU, and fills 64-token tiles. Longer texts form one flat row with `cu_seqlens`.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from simcse_st.kernels.flat_attention import supports_flash_attention
from simcse_st.kernels.pytorch_ops import CUDA_TILE_SIZE
from simcse_st.models.integrity import count_embedding_rows
from simcse_st.models.loading import get_position_range
from simcse_st.modules.pooling import SimCSEPooling
from simcse_st.tokenization.sequences import TokenSequences

Batch = dict[str, Any]

ATTENTION_BREAK_EVEN_WIDTH = 1024  # at about this row width, attention takes as long as the rest of a layer
# A static batch's sizes are multiples of these, so that a run needs few CUDA graphs or oneDNN kernels.
STATIC_TOKEN_MULTIPLES = {"cuda": 256, "cpu": 64}
STATIC_SEQUENCE_MULTIPLE = 32
STATIC_SIZES_PER_OCTAVE = 16  # A larger batch is rounded more coarsely, by at most this fraction's reciprocal.
MAX_MASKED_ROW_WIDTH = 512  # On a GPU without FlashAttention, masked rows beat one launch per length up to here.


def get_max_sequence_length(transformer: Transformer) -> int:
    """Return the maximum tokens per text. RoBERTa's tokenizer may allow more than its position embeddings do."""
    return min(transformer.max_seq_length, len(get_position_range(transformer)))


def pack_sequences(lengths: np.ndarray, width: int) -> tuple[np.ndarray, int]:
    """Assign sequences to rows, repeatedly adding the longest sequence that fits in the current row.

    Args:
        lengths: Tokens per sequence [sequence_count], each at most `width`.
        width: Tokens per row.

    Returns:
        Each sequence's first slot [sequence_count], and the row count. A slot is an index into the flattened rows.
        An empty sequence has slot 0.
    """
    empty_count = len(lengths) - np.count_nonzero(lengths)
    order = lengths.argsort(kind="stable")[empty_count:]
    pending_indices = order.tolist()
    pending_lengths = lengths[order].tolist()
    start_slots = [0] * len(lengths)
    row_count = 0
    while pending_lengths:
        row_count += 1
        row_end = row_count * width
        free_slot_count = width
        while candidate_count := bisect_right(pending_lengths, free_slot_count):
            start_slots[pending_indices.pop(candidate_count - 1)] = row_end - free_slot_count
            free_slot_count -= pending_lengths.pop(candidate_count - 1)
    return np.array(start_slots), row_count


def move_to_device(batch: Batch, device: torch.device) -> Batch:
    """Return `batch` with its tensors on `device`. Copies to CUDA use pinned memory and do not block the host."""

    def move_tensor(tensor: torch.Tensor) -> torch.Tensor:
        should_pin = device.type == "cuda" and tensor.is_cpu
        if should_pin:
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=should_pin)

    return {name: move_tensor(value) if torch.is_tensor(value) else value for name, value in batch.items()}


@dataclass(frozen=True)
class BatchLayout:
    """Builds padded or packed batches for one model.

    Attributes:
        pad_token_id: The token id of unused slots.
        position_range: The model's valid position ids.
        pooled_token_index: The index, possibly negative, of the only token that pooling reads. None if it reads all.
        includes_prompt: Whether pooling includes the prompt's tokens.
        tile_size: The width of a packed row is a multiple of this.
        max_row_width: A batch with a longer sequence is packed into one flat row.
        static_token_multiple: The token count of a static batch is a multiple of this.
    """

    pad_token_id: int
    position_range: range
    pooled_token_index: int | None
    includes_prompt: bool = True
    tile_size: int = 1
    max_row_width: float = math.inf
    static_token_multiple: int = STATIC_TOKEN_MULTIPLES["cuda"]

    @classmethod
    def from_model(cls, model: SentenceTransformer) -> Self:
        """Derive the layout of masked rows from a model that starts with a `Transformer` and is on its final device."""
        transformer, *later_modules = model
        includes_prompt = all(
            getattr(submodule, "include_prompt", True) for module in later_modules for submodule in module.modules()
        )
        pooling = later_modules[0] if later_modules else None
        pooled_token_index = None
        if isinstance(pooling, SimCSEPooling) and pooling.mode == "mask":
            pooled_token_index = -1 - pooling.tokens_after_mask
        elif isinstance(pooling, SimCSEPooling):
            pooling = pooling.pooling
        if isinstance(pooling, Pooling) and includes_prompt:
            pooled_token_index = {"cls": 0, "lasttoken": -1}.get(pooling.pooling_mode)
        tile_size = CUDA_TILE_SIZE if model.device.type == "cuda" else 1
        pad_token_id = model.tokenizer.pad_token_id or 0
        if pad_token_id >= (count_embedding_rows(transformer) or math.inf):
            pad_token_id = 0  # padding is masked, so any id in the embedding table is valid
        return cls(
            pad_token_id,
            get_position_range(transformer),
            pooled_token_index,
            includes_prompt,
            tile_size,
            static_token_multiple=STATIC_TOKEN_MULTIPLES["cuda" if model.device.type == "cuda" else "cpu"],
        )

    def enable_flat_rows(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Return a layout that uses a flat row wherever that is faster. The model must pass `check_packing` with it."""
        if device.type == "cpu":
            return replace(self, max_row_width=0)
        has_flash_attention = supports_flash_attention(device, dtype)
        return replace(self, max_row_width=CUDA_TILE_SIZE if has_flash_attention else MAX_MASKED_ROW_WIDTH)

    def pad_batch(self, sequences: TokenSequences) -> Batch:
        """Build a right-padded batch on the CPU.

        Args:
            sequences: Sequences that include their special tokens.

        Returns:
            `input_ids`, `attention_mask` and, if the sequences have explicit positions, `position_ids`. Each is
            [sequence_count, max_length].
        """
        arrays = {
            "input_ids": sequences.pad_values(sequences.ids, self.pad_token_id),
            "attention_mask": sequences.pad_values(np.ones_like(sequences.ids)),
        }
        if sequences.positions is not None:
            arrays["position_ids"] = sequences.pad_values(self._compute_position_ids(sequences))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def unpad_batch(self, features: Batch) -> TokenSequences:
        """Extract the sequences of a batch that is padded on either side. This inverts `pad_batch`."""
        is_token = features["attention_mask"].numpy(force=True).astype(bool)
        positions = None
        if "position_ids" in features:
            positions = features["position_ids"].numpy(force=True)[is_token] - self.position_range.start
        return TokenSequences(features["input_ids"].numpy(force=True)[is_token], is_token.sum(1), positions)

    def pack_batch(
        self, sequences: TokenSequences, prompt_lengths: np.ndarray | int = 0, *, static: bool = False
    ) -> Batch:
        """Build a packed batch on the CPU, as input for `PackedModel`.

        Args:
            sequences: Sequences that include their special tokens. A flat row is fastest if they are sorted by length.
            prompt_lengths: The leading tokens that pooling skips unless `includes_prompt`: one count, or one for
                each sequence.
            static: Whether to round every shape up, so that CUDA graphs and oneDNN kernels can be reused. The
                model's output then has further rows after those of `sequences`.

        Returns:
            `input_ids`, `position_ids` and `segment_ids` [row_count, width], where a segment id is the index of the
            token's sequence, or -1 for padding. `token_slots` indexes each sequence's tokens in the flattened rows,
            and `attention_mask` selects those that are pooled. These two are [sequence_count, max_length], or
            [sequence_count, 1] if pooling reads one token. A flat row also has `cu_seqlens` and `max_length`.
        """
        lengths = sequences.lengths
        max_length = max(1, int(lengths.max()))
        sequence_count = _round_up(len(lengths), STATIC_SEQUENCE_MULTIPLE if static else 1)
        flat_entries: Batch = {}
        if max_length > self.max_row_width:
            start_slots = sequences.starts
            row_count = 1
            width = max(1, len(sequences.ids))
            padding_sequence_count = 0
            if static:
                max_length = max(CUDA_TILE_SIZE, 1 << (max_length - 1).bit_length())
                multiple = self._get_static_multiple(width)
                width = _round_up(width, multiple)
                padding_sequence_count = sequence_count - len(lengths) + math.ceil(multiple / max_length)
            # Padding forms sequences of its own, since FlashAttention leaves other tokens' outputs uninitialized.
            padding_ends = len(sequences.ids) + max_length * np.arange(1, max(1, padding_sequence_count) + 1)
            cu_seqlens = np.concatenate([[0], lengths.cumsum(), np.minimum(padding_ends, width)])
            flat_entries = {"cu_seqlens": torch.from_numpy(cu_seqlens.astype(np.int32)), "max_length": max_length}
        else:
            max_length = _round_up(max_length, CUDA_TILE_SIZE if static else 1)
            start_slots, row_count, width = _find_min_cost_packing(lengths, _round_up(max_length, self.tile_size))
            if static:
                row_count = _round_up(row_count, max(1, self._get_static_multiple(row_count * width) // width))
        slots = start_slots.repeat(lengths) + sequences.token_offsets

        def scatter_to_rows(values: np.ndarray, pad_value: int) -> np.ndarray:
            flat_rows = np.full(row_count * width, pad_value, dtype=np.int64)
            flat_rows[slots] = values
            return flat_rows.reshape(row_count, width)

        if self.pooled_token_index is None:
            is_after_prompt = sequences.token_offsets >= np.broadcast_to(prompt_lengths, lengths.shape).repeat(lengths)
            token_slots = sequences.pad_values(slots, width=max_length)
            pooling_mask = sequences.pad_values(is_after_prompt | self.includes_prompt, width=max_length)
        else:
            last_slot = row_count * width - 1  # An empty sequence may start at the end of a flat row.
            token_slots = np.minimum(start_slots + self.pooled_token_index % np.maximum(lengths, 1), last_slot)[:, None]
            pooling_mask = np.minimum(lengths, 1)[:, None]
        if sequence_count > len(lengths):
            repeated_indices = np.arange(sequence_count) % len(lengths)
            token_slots = token_slots[repeated_indices]
            pooling_mask = pooling_mask[repeated_indices]
        arrays = {
            "input_ids": scatter_to_rows(sequences.ids, self.pad_token_id),
            "position_ids": scatter_to_rows(self._compute_position_ids(sequences), self.position_range.start),
            "segment_ids": scatter_to_rows(sequences.sequence_indices, -1),
            "token_slots": token_slots,
            "attention_mask": pooling_mask,
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()} | flat_entries

    def _get_static_multiple(self, token_count: int) -> int:
        octave_start = 1 << (token_count - 1).bit_length() >> 1
        return max(self.static_token_multiple, octave_start // STATIC_SIZES_PER_OCTAVE)

    def _compute_position_ids(self, sequences: TokenSequences) -> np.ndarray:
        return np.minimum(sequences.position_ids + self.position_range.start, self.position_range[-1])


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _find_min_cost_packing(lengths: np.ndarray, width: int) -> tuple[np.ndarray, int, int]:
    """Double `width` while that lowers the estimated cost, and return the start slots, row count and width.

    Wider rows need less padding, but each token attends to more slots.
    """
    token_count = max(1, int(lengths.sum()))
    min_cost = math.inf
    # The left side is the cost without any padding, which is a lower bound for this width.
    while token_count * (ATTENTION_BREAK_EVEN_WIDTH + width) < min_cost:
        start_slots, row_count = pack_sequences(lengths, width)
        row_count = max(1, row_count)
        cost = row_count * width * (ATTENTION_BREAK_EVEN_WIDTH + width)
        if cost >= min_cost:
            break
        min_cost = cost
        cheapest_packing = (start_slots, row_count, width)
        width *= 2
    return cheapest_packing
