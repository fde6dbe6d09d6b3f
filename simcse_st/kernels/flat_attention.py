"""Attention over one row of consecutive sequences. No mask spans two texts, so the cost follows the real tokens."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from simcse_st.kernels import pytorch_ops
from simcse_st.kernels.attention_masks import FlatMask

BAND_BLOCK_SIZE = 64  # queries that share one slice of keys under a sliding window
# A CPU materializes the attention weights to apply dropout. Beyond this length, it recomputes them by blocks.
MAX_STORED_LENGTH = 1024
# oneDNN caches a half-precision kernel for each shape. A CPU therefore attends to short sequences in fp32, where the
# cost is small, and rounds the lengths of the others in training.
MAX_UPCAST_LENGTH = 64
HALF_LENGTH_MULTIPLE = 64
_MAX_FLASH_HEAD_DIM = 256


def compute_flat_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: FlatMask, scale: float, dropout_p: float
) -> Tensor:
    """Compute attention within each sequence.

    Args:
        query: [tokens, heads, head_dim].
        key: [tokens, key_value_heads, head_dim].
        value: [tokens, key_value_heads, head_dim].
        mask: The boundaries of the sequences, and the attention pattern within each.
        scale: The factor of the query-key products.
        dropout_p: The dropout probability of the attention weights.

    Returns:
        [tokens, heads, head_dim].
    """
    if mask.window_size is not None and mask.window_size >= mask.max_length - 1:
        mask = replace(mask, window_size=None)
    query = query.to(value.dtype)  # Under autocast, rotary embeddings return fp32.
    key = key.to(value.dtype)
    head_dim = query.shape[2]
    is_head_supported = head_dim % 8 == 0 and head_dim <= _MAX_FLASH_HEAD_DIM
    if is_head_supported and supports_flash_attention(value.device, value.dtype):
        return _compute_flash_attention(query, key, value, mask, scale, dropout_p)
    if mask.window_size is not None and mask.max_length > _get_band_width(mask):
        return _compute_banded_attention(query, key, value, mask, scale, dropout_p)
    return _compute_grouped_attention(query, key, value, mask, scale, dropout_p)


@cache
def supports_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Test variable-length FlashAttention against the portable code, since its operator is private and may change."""
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        with torch.inference_mode(False), torch.enable_grad():
            cu_seqlens = torch.tensor([0, 150, 150, 160], dtype=torch.int32, device=device)
            inputs = torch.arange(160 * 6 * 32, device=device).sin().view(160, 6, 32).to(dtype).requires_grad_()
            for mask in (FlatMask(cu_seqlens, 256, False, 3), FlatMask(cu_seqlens, 256, True, 3)):
                results = []
                for attention_function in (_compute_flash_attention, _compute_grouped_attention):
                    query, key, value = inputs.split([4, 1, 1], dim=1)
                    output = attention_function(query, key, value, mask, 0.1, 0.0)
                    (gradient,) = torch.autograd.grad(output, inputs, output.detach())
                    results.append(torch.cat([output.detach(), gradient], dim=1).float())
                actual, expected = results
                if not (actual - expected).norm() < 0.03 * expected.norm():
                    return False
    except (AttributeError, RuntimeError):
        return False
    return True


def _compute_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: FlatMask, scale: float, dropout_p: float
) -> Tensor:
    # The public `varlen_attn` has no dropout.
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        mask.cu_seqlens,
        mask.cu_seqlens,
        mask.max_length,
        mask.max_length,
        dropout_p,
        mask.is_causal,
        False,
        scale=scale,
        window_size_left=mask.window_size,
        window_size_right=0 if mask.is_causal and mask.window_size is not None else mask.window_size,
    )
    return output


def _compute_grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: FlatMask, scale: float, dropout_p: float
) -> Tensor:
    """Attend to each run of equally long sequences as one batch, which needs no padding mask."""
    group_sizes = [length * count for length, count in mask.length_groups]
    groups = zip(mask.length_groups, *(tensor.split(group_sizes) for tensor in (query, key, value)), strict=True)
    outputs = []
    for (length, count), *tensors in groups:
        query, key, value = (tensor.unflatten(0, (count, length)).transpose(1, 2) for tensor in tensors)
        output = _attend_to_sequences(query, key, value, mask, scale, dropout_p)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _attend_to_sequences(
    query: Tensor, key: Tensor, value: Tensor, mask: FlatMask, scale: float, dropout_p: float
) -> Tensor:
    """Each tensor is [count, heads, length, head_dim]."""
    length = query.shape[2]
    if query.is_cpu and query.dtype != torch.float32 and length <= MAX_UPCAST_LENGTH:
        with torch.autocast("cpu", enabled=False):
            output = _attend_to_sequences(query.float(), key.float(), value.float(), mask, scale, dropout_p)
        return output.to(value.dtype)
    needs_padding = query.is_cpu and query.dtype != torch.float32 and torch.is_grad_enabled()
    padding = -length % HALF_LENGTH_MULTIPLE if needs_padding else 0
    if padding:
        query, key, value = (functional.pad(tensor, (0, 0, 0, padding)) for tensor in (query, key, value))

    def attend_from_block(query_block: Tensor, start: int) -> Tensor:
        key_indices = torch.arange(length + padding, device=query.device)
        is_allowed = (key_indices < length)[None] if padding else None
        if mask.window_size is not None or mask.is_causal:
            # A padding query takes the last token's keys, since a row without any key would give NaN.
            query_indices = key_indices[start : start + query_block.shape[2], None].clamp(max=length - 1)
            is_allowed = _is_in_window(query_indices - key_indices, mask) & (key_indices < length)
        return pytorch_ops.apply_attention(query_block, key, value, is_allowed, scale, dropout_p)

    if query.is_cpu and dropout_p and length > MAX_STORED_LENGTH:
        block_size = max(1, MAX_STORED_LENGTH**2 // length)
        blocks = enumerate(query.split(block_size, dim=2))
        outputs = [
            checkpoint(attend_from_block, block, index * block_size, use_reentrant=False) for index, block in blocks
        ]
        output = torch.cat(outputs, dim=2)
    elif mask.is_causal and mask.window_size is None and not (query.is_cpu and dropout_p):
        output = pytorch_ops.apply_attention(query, key, value, None, scale, dropout_p, is_causal=True)
    else:
        output = attend_from_block(query, 0)
    return output[:, :, :length] if padding else output


def _is_in_window(distances: Tensor, mask: FlatMask) -> Tensor:
    """`distances` are query indices minus key indices."""
    is_allowed = distances.abs() <= (mask.max_length if mask.window_size is None else mask.window_size)
    return is_allowed & (distances >= 0) if mask.is_causal else is_allowed


def _get_band_width(mask: FlatMask) -> int:
    """Return the number of keys that a block of queries can reach."""
    assert mask.window_size is not None
    return BAND_BLOCK_SIZE + mask.window_size * (1 if mask.is_causal else 2)


def _compute_banded_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: FlatMask, scale: float, dropout_p: float
) -> Tensor:
    """Attend from each block of queries to only the keys that its sliding windows reach."""
    assert mask.window_size is not None
    token_count = len(query)
    band_width = _get_band_width(mask)
    query_padding = -token_count % BAND_BLOCK_SIZE
    key_padding = (mask.window_size, band_width - BAND_BLOCK_SIZE - mask.window_size + query_padding)

    def unfold_bands(tensor: Tensor) -> Tensor:
        padded = functional.pad(tensor, (0, 0, 0, 0, *key_padding))
        return padded.unfold(0, band_width, BAND_BLOCK_SIZE).transpose(2, 3)  # [blocks, heads, band_width, head_dim]

    token_indices = torch.arange(-key_padding[0], token_count + key_padding[1], device=query.device, dtype=torch.int32)
    key_segments = torch.bucketize(token_indices, mask.cu_seqlens, right=True).unfold(0, band_width, BAND_BLOCK_SIZE)
    query_segments = key_segments[:, mask.window_size : mask.window_size + BAND_BLOCK_SIZE]
    distances = token_indices[:BAND_BLOCK_SIZE, None] + mask.window_size - token_indices[:band_width]
    is_allowed = (query_segments[:, None, :, None] == key_segments[:, None, None, :]) & _is_in_window(distances, mask)

    if query_padding:
        query = functional.pad(query, (0, 0, 0, 0, 0, query_padding))
    query_blocks = query.unflatten(0, (-1, BAND_BLOCK_SIZE)).transpose(1, 2)
    output = pytorch_ops.apply_attention(
        query_blocks, unfold_bands(key), unfold_bands(value), is_allowed, scale, dropout_p
    )
    output = output.transpose(1, 2).flatten(0, 1)
    return output[:token_count] if query_padding else output
