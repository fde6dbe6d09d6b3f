"""The attention implementation that a packed model registers with transformers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from simcse_st.kernels import pytorch_ops
from simcse_st.kernels.attention_masks import FlatMask, build_layer_mask, has_local_attention
from simcse_st.kernels.flat_attention import compute_flat_attention

ATTENTION_IMPLEMENTATION = "simcse_packed"


def compute_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | FlatMask, **kwargs: Any
) -> tuple[Tensor, None]:
    """Compute attention over a packed batch. This implements transformers' attention interface.

    Args:
        module: The attention layer.
        query: [rows, heads, width, head_dim].
        key: [rows, key_value_heads, width, head_dim].
        value: [rows, key_value_heads, width, head_dim].
        attention_mask: An additive mask [rows, 1, width, width], or the `FlatMask` of a single row.
        **kwargs: `dropout`, `scaling` and `sliding_window` are read, and the others are ignored.

    Returns:
        The output [rows, width, heads, head_dim], and None for the attention weights.
    """
    _, _, width, head_dim = query.shape
    dropout_p = kwargs.get("dropout", 0.0)
    scale = kwargs.get("scaling") or head_dim**-0.5
    window_size = kwargs.get("sliding_window")
    # If the config declares the window, the mask already has it, with the model's own convention for its edge.
    if window_size and (window_size >= width or has_local_attention(getattr(module, "config", None))):
        window_size = None
    if isinstance(attention_mask, FlatMask):
        if window_size:
            attention_mask = replace(attention_mask, window_size=window_size - 1)
        query, key, value = (tensor.transpose(1, 2).squeeze(0) for tensor in (query, key, value))
        return compute_flat_attention(query, key, value, attention_mask, scale, dropout_p).unsqueeze(0), None
    if window_size:
        columns = torch.arange(width, device=query.device)
        attention_mask = attention_mask.masked_fill((columns[:, None] - columns).abs() >= window_size, -torch.inf)
    return pytorch_ops.apply_attention(query, key, value, attention_mask, scale, dropout_p).transpose(1, 2), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, compute_attention)
AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, build_layer_mask)
