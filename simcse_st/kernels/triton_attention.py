"""Attention with dropout for rows so short that one head's whole row fits in registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from simcse_st.kernels import attention
from simcse_st.kernels.attention_masks import FlatMask, build_layer_mask
from simcse_st.kernels.pytorch_ops import CUDA_TILE_SIZE
from simcse_st.kernels.triton_dropout import create_dropout_arguments, generate_dropout_mask

TRITON_ATTENTION_IMPLEMENTATION = "simcse_triton"
SUPPORTED_HEAD_DIMS = (16, 32, 64)  # Larger heads, like wider rows, need more shared memory than most GPUs have.


@triton.jit
def _get_head_pointers(
    tensor_ptr: tl.tensor,  # [rows, WIDTH, PART_COUNT, HEAD_COUNT, HEAD_DIM]
    PART_COUNT: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Return pointers [WIDTH, HEAD_DIM] to this program's row and head, in the tensor's first part."""
    row_index = tl.program_id(0) // HEAD_COUNT
    head_index = tl.program_id(0) % HEAD_COUNT
    head_ptr = tensor_ptr + row_index.to(tl.int64) * (WIDTH * PART_COUNT * HEAD_COUNT * HEAD_DIM)
    head_ptr += head_index * HEAD_DIM
    token_offsets = tl.arange(0, WIDTH)[:, None] * (PART_COUNT * HEAD_COUNT * HEAD_DIM)
    return head_ptr + token_offsets + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit
def _compute_attention_probs(
    query: tl.tensor,  # [WIDTH, HEAD_DIM]
    key: tl.tensor,  # [WIDTH, HEAD_DIM]
    mask_ptr: tl.tensor,  # [rows, 1, WIDTH, WIDTH], additive
    scale: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    token_indices = tl.arange(0, WIDTH)
    row_mask_ptr = mask_ptr + (tl.program_id(0) // HEAD_COUNT) * (WIDTH * WIDTH)
    mask_ptrs = row_mask_ptr + token_indices[:, None] * WIDTH + token_indices[None, :]
    scores = tl.dot(query, tl.trans(key)) * scale + tl.load(mask_ptrs).to(tl.float32)
    exp_scores = tl.exp(scores - tl.max(scores, 1)[:, None])
    return exp_scores * (1 / tl.sum(exp_scores, 1))[:, None]


@triton.jit(do_not_specialize=["dropout_threshold"])
def _attention_forward_kernel(
    qkv_ptr: tl.tensor,  # [rows, WIDTH, 3, HEAD_COUNT, HEAD_DIM]
    mask_ptr: tl.tensor,  # [rows, 1, WIDTH, WIDTH], additive
    output_ptr: tl.tensor,  # [rows, WIDTH, HEAD_COUNT, HEAD_DIM]
    scale: tl.tensor,
    seed_ptr: tl.tensor,  # [], or None for no dropout
    dropout_threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    query_ptrs = _get_head_pointers(qkv_ptr, 3, HEAD_COUNT, WIDTH, HEAD_DIM)
    query = tl.load(query_ptrs)
    key = tl.load(query_ptrs + HEAD_COUNT * HEAD_DIM)
    value = tl.load(query_ptrs + 2 * HEAD_COUNT * HEAD_DIM)
    attention_probs = _compute_attention_probs(query, key, mask_ptr, scale, HEAD_COUNT, WIDTH)
    if seed_ptr is not None:
        attention_probs *= generate_dropout_mask(
            seed_ptr, dropout_threshold, keep_scale, tl.program_id(0), WIDTH, WIDTH
        )
    output_ptrs = _get_head_pointers(output_ptr, 1, HEAD_COUNT, WIDTH, HEAD_DIM)
    tl.store(output_ptrs, tl.dot(attention_probs.to(value.dtype), value))


@triton.jit(do_not_specialize=["dropout_threshold"])
def _attention_backward_kernel(
    qkv_ptr: tl.tensor,  # [rows, WIDTH, 3, HEAD_COUNT, HEAD_DIM]
    mask_ptr: tl.tensor,  # [rows, 1, WIDTH, WIDTH], additive
    grad_output_ptr: tl.tensor,  # [rows, WIDTH, HEAD_COUNT, HEAD_DIM]
    grad_qkv_ptr: tl.tensor,  # [rows, WIDTH, 3, HEAD_COUNT, HEAD_DIM]
    scale: tl.tensor,
    seed_ptr: tl.tensor,  # [], or None for no dropout
    dropout_threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    query_ptrs = _get_head_pointers(qkv_ptr, 3, HEAD_COUNT, WIDTH, HEAD_DIM)
    grad_query_ptrs = _get_head_pointers(grad_qkv_ptr, 3, HEAD_COUNT, WIDTH, HEAD_DIM)
    query = tl.load(query_ptrs)
    key = tl.load(query_ptrs + HEAD_COUNT * HEAD_DIM)
    value = tl.load(query_ptrs + 2 * HEAD_COUNT * HEAD_DIM)
    grad_output = tl.load(_get_head_pointers(grad_output_ptr, 1, HEAD_COUNT, WIDTH, HEAD_DIM))
    attention_probs = _compute_attention_probs(query, key, mask_ptr, scale, HEAD_COUNT, WIDTH)
    dropped_probs = attention_probs
    if seed_ptr is not None:
        dropped_probs *= generate_dropout_mask(seed_ptr, dropout_threshold, keep_scale, tl.program_id(0), WIDTH, WIDTH)
    grad_value_ptrs = grad_query_ptrs + 2 * HEAD_COUNT * HEAD_DIM
    tl.store(grad_value_ptrs, tl.dot(tl.trans(dropped_probs.to(value.dtype)), grad_output))
    grad_log_probs = dropped_probs * tl.dot(grad_output, tl.trans(value))
    grad_scores = (grad_log_probs - attention_probs * tl.sum(grad_log_probs, 1)[:, None]) * scale
    grad_scores = grad_scores.to(query.dtype)
    tl.store(grad_query_ptrs, tl.dot(grad_scores, key))
    grad_key_ptrs = grad_query_ptrs + HEAD_COUNT * HEAD_DIM
    tl.store(grad_key_ptrs, tl.dot(tl.trans(grad_scores), query))


class ShortRowAttention(torch.autograd.Function):
    """Scaled dot-product attention with one Triton program for each row and head."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, attention_mask: Tensor, scale: float, dropout_p: float) -> Tensor:
        """Compute the attention output.

        Args:
            ctx: The autograd context.
            qkv: Contiguous queries, keys and values [rows, width, 3, heads, head_dim].
            attention_mask: A contiguous additive mask [rows, 1, width, width].
            scale: The factor of the query-key products.
            dropout_p: The dropout probability of the attention weights.

        Returns:
            [rows, width, heads, head_dim].
        """
        row_count, width, _, head_count, head_dim = qkv.shape
        output = qkv.new_empty(row_count, width, head_count, head_dim)
        dropout_arguments = create_dropout_arguments(dropout_p, qkv.device)
        ctx.grid = (row_count * head_count,)
        ctx.kernel_arguments = (scale, *dropout_arguments, head_count, width, head_dim)
        ctx.save_for_backward(qkv, attention_mask)
        _attention_forward_kernel[ctx.grid](qkv, attention_mask, output, *ctx.kernel_arguments, enable_fp_fusion=True)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        """Compute the gradient of `qkv`, recomputing the attention weights and the dropout mask."""
        qkv, attention_mask = ctx.saved_tensors
        grad_qkv = torch.empty_like(qkv)
        _attention_backward_kernel[ctx.grid](
            qkv, attention_mask, grad_output.contiguous(), grad_qkv, *ctx.kernel_arguments, enable_fp_fusion=True
        )
        return grad_qkv, None, None, None


def _find_fused_qkv(query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
    """Return the tensor of which all three are views, or None. Its gradient then needs no concatenation."""
    base = query._base
    if base is None or base.numel() != 3 * query.numel() or not base.is_contiguous():
        return None
    row_count, head_count, width, head_dim = query.shape
    qkv = base.view(row_count, width, 3, head_count, head_dim)
    expected_views = qkv.detach().permute(2, 0, 3, 1, 4)
    for view, expected_view in zip((query, key, value), expected_views, strict=True):
        if view._base is not base or not view.is_set_to(expected_view):
            return None
    return qkv


def compute_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | FlatMask, **kwargs: Any
) -> tuple[Tensor, None]:
    """Run `ShortRowAttention` if it supports the inputs, and otherwise `attention.compute_attention`.

    The arguments and the result are those of the latter.
    """
    if isinstance(attention_mask, FlatMask):
        return attention.compute_attention(module, query, key, value, attention_mask, **kwargs)
    row_count, _, width, head_dim = query.shape
    is_mask_supported = attention_mask.shape == (row_count, 1, width, width) and not attention_mask.requires_grad
    is_shape_supported = width == CUDA_TILE_SIZE and head_dim in SUPPORTED_HEAD_DIMS
    is_supported = is_shape_supported and is_mask_supported and not kwargs.get("sliding_window")
    qkv = _find_fused_qkv(query, key, value) if is_supported else None
    if qkv is None:
        return attention.compute_attention(module, query, key, value, attention_mask, **kwargs)
    scale = kwargs.get("scaling") or head_dim**-0.5
    dropout_p = kwargs.get("dropout", 0.0)
    return ShortRowAttention.apply(qkv, attention_mask.contiguous(), scale, dropout_p), None


AttentionInterface.register(TRITON_ATTENTION_IMPLEMENTATION, compute_attention)
AttentionMaskInterface.register(TRITON_ATTENTION_IMPLEMENTATION, build_layer_mask)
