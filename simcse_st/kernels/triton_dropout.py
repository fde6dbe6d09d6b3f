"""Dropout masks that are never stored: the backward pass regenerates them from the forward pass's seed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from simcse_st.kernels.pytorch_ops import compute_dropout_threshold


def create_dropout_arguments(dropout_p: float, device: torch.device) -> tuple[Tensor | None, int, float]:
    """Create the first three arguments of `generate_dropout_mask`.

    Args:
        dropout_p: The probability that an element is zeroed.
        device: The kernel's device. The seed is drawn there, so that each replay of a CUDA graph has a new one.

    Returns:
        The seed, which is None if `dropout_p` is 0, the threshold, and the scale of the kept elements.
    """
    seed = torch.randint(2**62, (), device=device) if dropout_p else None
    threshold, keep_scale = compute_dropout_threshold(dropout_p)
    return seed, threshold, keep_scale


@triton.jit
def generate_dropout_mask(
    seed_ptr: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    block_index: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Return one block's mask [BLOCK_ROWS, BLOCK_COLUMNS], whose elements are 0 or `keep_scale`."""
    # Philox is slow compared with a memory access, so each 128-bit draw is split among eight elements.
    row_indices = block_index * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    draw_offsets = row_indices[:, None] * (BLOCK_COLUMNS // 8) + tl.arange(0, BLOCK_COLUMNS // 8)[None, :]
    word0, word1, word2, word3 = tl.randint4x(tl.load(seed_ptr), draw_offsets)
    words = tl.interleave(tl.interleave(word0, word1), tl.interleave(word2, word3))
    random_values = tl.interleave(words & 0xFFFF, (words >> 16) & 0xFFFF).to(tl.int32)
    return tl.where(random_values >= threshold, keep_scale, 0.0)
