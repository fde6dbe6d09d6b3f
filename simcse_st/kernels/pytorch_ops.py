"""Linear layers, dropout and attention for the packed path, where PyTorch's default kernels are slow on a CPU."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from simcse_st.kernels.cpu_info import get_cpu_name, has_native_bf16

CUDA_TILE_SIZE = 64  # The tile size of PyTorch's memory-efficient attention kernel.
_UINT16_RANGE = 2**16
_MAX_SHORT_ROW_WIDTH = 128
_ATTENTION_BLOCK_ELEMENT_COUNT = 2**19


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear`, with oneDNN where that is faster.

    PyTorch dispatches fp32 matrix multiplication to MKL, which on AMD's CPUs with AVX-512 runs at under half of
    oneDNN's speed.

    Args:
        inputs: [..., in_features].
        weight: [out_features, in_features].
        bias: [out_features], or None.

    Returns:
        [..., out_features].
    """
    if weight.dtype == torch.bfloat16 and inputs.is_cpu and not _has_fast_bf16():
        with torch.autocast("cpu", enabled=False):  # PyTorch's emulation of bf16 is ten times slower than fp32.
            output = functional.linear(inputs.float(), weight.float(), None if bias is None else bias.float())
        return output.to(weight.dtype)
    if not _should_use_onednn(inputs, weight):
        return functional.linear(inputs, weight, bias)
    if torch.is_grad_enabled():
        return _OneDnnLinearFunction.apply(inputs, weight, bias)
    return _run_onednn_linear(inputs, weight, bias)


def apply_linear_gelu(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    """Compute `gelu(layer(inputs))`. In inference, oneDNN applies GELU while the product is still in the cache."""
    if torch.is_grad_enabled() or not _should_use_onednn(inputs, layer.weight):
        return functional.gelu(layer(inputs))
    return _run_onednn_linear(inputs, layer.weight, layer.bias, "gelu")


def caches_kernel_per_shape(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether matrix multiplications use oneDNN, whose memory grows with the number of distinct shapes."""
    return device.type == "cpu" and (dtype != torch.float32 or _is_mkl_slow())


def _should_use_onednn(inputs: Tensor, weight: Tensor) -> bool:
    computes_in_fp32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return inputs.is_cpu and computes_in_fp32 and _is_mkl_slow() and _has_onednn()


def _run_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, activation, [], "none")


_has_fast_bf16 = cache(has_native_bf16)


@cache
def _is_mkl_slow() -> bool:
    """On Intel's CPUs, and on those with only AVX2, training is faster with MKL by a quarter or more."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "Intel" not in get_cpu_name()


@cache
def _has_onednn() -> bool:
    """Test the oneDNN operator on a small input, since it is private and may change."""
    left, right = torch.arange(12.0, dtype=torch.float32, device="cpu").view(2, 2, 3)
    try:
        return torch.equal(_run_onednn_linear(left.T, right.T), left.T @ right)
    except (AttributeError, RuntimeError):
        return False


class _OneDnnLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _run_onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        inputs, weight = ctx.saved_tensors
        needs_grad_inputs, needs_grad_weight, needs_grad_bias = ctx.needs_input_grad
        flat_grad_output = grad_output.flatten(0, -2)
        grad_inputs = _run_onednn_linear(grad_output, weight.T) if needs_grad_inputs else None
        grad_weight = _run_onednn_linear(flat_grad_output.T, inputs.flatten(0, -2).T) if needs_grad_weight else None
        grad_bias = flat_grad_output.sum(0) if needs_grad_bias else None
        return grad_inputs, grad_weight, grad_bias


def apply_dropout(inputs: Tensor, dropout_p: float) -> Tensor:
    """Apply dropout, on a CPU from 16 random bits for each element.

    PyTorch's own dropout takes a fifth of a step on a CPU. The seed is drawn from torch's generator, so seeding and
    resuming cover it.

    Args:
        inputs: A tensor of any shape.
        dropout_p: The probability that an element is zeroed.

    Returns:
        A tensor of the same shape, whose remaining elements are rescaled.
    """
    if not 0 < dropout_p < 1 or inputs.device.type != "cpu":
        return functional.dropout(inputs, dropout_p)
    keep_mask, keep_scale = _draw_keep_mask(inputs.shape, dropout_p)
    return (inputs * keep_mask.to(inputs.dtype)).mul_(keep_scale)


def _draw_keep_mask(shape: torch.Size, dropout_p: float) -> tuple[Tensor, float]:
    """Return a uint8 mask on the CPU, and the scale of the kept elements."""
    seed = int(torch.randint(2**62, ()))
    element_count = shape.numel()
    draw_count = (element_count + 3) // 4  # Each draw has 64 bits.
    random_values = np.random.SFC64(seed).random_raw(draw_count).view(np.int16)[:element_count]
    threshold, keep_scale = compute_dropout_threshold(dropout_p)
    is_kept = random_values >= threshold - _UINT16_RANGE // 2
    return torch.from_numpy(is_kept.view(np.uint8)).view(shape), keep_scale


def compute_dropout_threshold(dropout_p: float) -> tuple[int, float]:
    """Quantize a dropout probability to 16 bits.

    Args:
        dropout_p: The probability that an element is zeroed.

    Returns:
        The minimum unsigned 16-bit random value that keeps an element, and the scale of the kept elements.
    """
    threshold = min(round(dropout_p * _UINT16_RANGE), _UINT16_RANGE - 1)
    return threshold, _UINT16_RANGE / (_UINT16_RANGE - threshold)


def apply_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    dropout_p: float,
    *,
    is_causal: bool = False,
) -> Tensor:
    """Compute scaled dot-product attention with the fastest kernel for the device.

    Args:
        query: [rows, heads, query_count, head_dim].
        key: [rows, key_value_heads, key_count, head_dim].
        value: [rows, key_value_heads, key_count, head_dim].
        mask: An additive mask, or a Boolean one of the allowed keys, or None.
        scale: The factor of the query-key products.
        dropout_p: The dropout probability of the attention weights.
        is_causal: Apply a causal mask in the fused kernel. `mask` must be None.

    Returns:
        [rows, heads, query_count, head_dim].
    """
    # The CPU's fused kernel is slow on short rows in bf16 or in training. It has no dropout, and its fallback is slow.
    has_slow_short_rows = key.shape[2] <= _MAX_SHORT_ROW_WIDTH and (query.dtype != torch.float32 or query.requires_grad)
    is_fused = is_causal or not (query.is_cpu and (dropout_p or has_slow_short_rows))
    group_size = query.shape[1] // key.shape[1]
    if group_size > 1 and not (is_fused and query.is_cpu):  # grouped-query attention
        key = key.repeat_interleave(group_size, 1)
        value = value.repeat_interleave(group_size, 1)
    if is_fused:
        is_grouped = query.shape[1] != key.shape[1]
        return functional.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
        )
    if mask is not None and not mask.is_floating_point():
        mask = mask.to(value.dtype).log_()
    if 0 < dropout_p < 1 and key.shape[2] > _MAX_SHORT_ROW_WIDTH:
        return _DropoutAttentionFunction.apply(query * scale, key, value, mask, dropout_p)
    return apply_dropout(_compute_attention_probs(query * scale, key, mask), dropout_p) @ value


def _compute_attention_probs(scaled_query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    scores = scaled_query @ key.contiguous().mT
    return (scores if mask is None else scores.add_(mask)).softmax(-1)


class _DropoutAttentionFunction(torch.autograd.Function):
    """Attention with dropout on a CPU, by blocks of heads that stay in the cache.

    It saves the attention weights and a byte mask, where autograd would save three float tensors of that size.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float) -> Tensor:
        row_count, head_count, query_count, _ = query.shape
        head_step = max(1, _ATTENTION_BLOCK_ELEMENT_COUNT // (query_count * key.shape[2]))
        ctx.blocks = [
            (row, slice(head, head + head_step)) for row in range(row_count) for head in range(0, head_count, head_step)
        ]
        output = value.new_empty(row_count, query_count, head_count, value.shape[3]).transpose(1, 2)
        if mask is not None:
            mask = mask.expand(*query.shape[:3], -1)
        saved_blocks = []
        for block in ctx.blocks:
            probs = _compute_attention_probs(query[block], key[block], None if mask is None else mask[block])
            keep_mask, ctx.keep_scale = _draw_keep_mask(probs.shape, dropout_p)
            output[block] = keep_mask.to(probs.dtype).mul_(probs) @ value[block]
            saved_blocks += [probs, keep_mask]
        output.mul_(ctx.keep_scale)
        ctx.save_for_backward(query, key, value, output, *saved_blocks)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, output, *saved_blocks = ctx.saved_tensors
        grad_query, grad_key, grad_value = map(torch.empty_like, (query, key, value))
        row_sums = (grad_output * output).sum(-1, keepdim=True)
        grad_output = grad_output * ctx.keep_scale
        for block, probs, keep_mask in zip(ctx.blocks, saved_blocks[::2], saved_blocks[1::2], strict=True):
            kept_probs = keep_mask.to(probs.dtype).mul_(probs)
            grad_value[block] = kept_probs.mT @ grad_output[block]
            grad_scores = (grad_output[block] @ value[block].mT).mul_(kept_probs)
            grad_scores.addcmul_(probs, row_sums[block], value=-1)
            grad_query[block] = grad_scores @ key[block].to(probs.dtype)
            grad_key[block] = grad_scores.mT @ query[block].to(probs.dtype)
        return grad_query, grad_key, grad_value, None, None
