"""Dropout, the residual sum and layer norm in one pass over memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from simcse_st.kernels.async_gradients import GradientBuffer
from simcse_st.kernels.triton_dropout import create_dropout_arguments, generate_dropout_mask

BLOCK_ROWS = 4  # tokens for each program


@triton.jit
def _compute_block_indices(
    token_count: tl.tensor, HIDDEN_SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return this program's token indices, column indices, element offsets and bounds mask."""
    token_indices = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]
    offsets = token_indices.to(tl.int64)[:, None] * HIDDEN_SIZE + columns
    mask = (token_indices < token_count)[:, None] & (columns < HIDDEN_SIZE)
    return token_indices, columns, offsets, mask


@triton.jit(do_not_specialize=["token_count", "dropout_threshold"])
def _layer_norm_forward_kernel(
    input_ptr: tl.tensor,  # [token_count, HIDDEN_SIZE]
    residual_ptr: tl.tensor,  # [token_count, HIDDEN_SIZE]
    weight_ptr: tl.tensor,  # [HIDDEN_SIZE]
    bias_ptr: tl.tensor,  # [HIDDEN_SIZE]
    output_ptr: tl.tensor,  # [token_count, HIDDEN_SIZE]
    normalized_ptr: tl.tensor,  # [token_count, HIDDEN_SIZE], the output before the weight and bias
    rstd_ptr: tl.tensor,  # [token_count], reciprocal standard deviations
    eps: tl.tensor,
    token_count: tl.tensor,
    seed_ptr: tl.tensor,  # [], or None for no dropout
    dropout_threshold: tl.tensor,
    keep_scale: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    token_indices, columns, offsets, mask = _compute_block_indices(token_count, HIDDEN_SIZE, BLOCK_ROWS, BLOCK_COLUMNS)
    hidden_states = tl.load(input_ptr + offsets, mask, 0.0).to(tl.float32)
    if seed_ptr is not None:
        hidden_states *= generate_dropout_mask(
            seed_ptr, dropout_threshold, keep_scale, tl.program_id(0), BLOCK_ROWS, BLOCK_COLUMNS
        )
    hidden_states += tl.load(residual_ptr + offsets, mask, 0.0).to(tl.float32)
    mean = tl.sum(hidden_states, 1) / HIDDEN_SIZE
    centered = tl.where(mask, hidden_states - mean[:, None], 0.0)
    rstd = tl.rsqrt(tl.sum(centered * centered, 1) / HIDDEN_SIZE + eps)
    normalized = centered * rstd[:, None]
    tl.store(rstd_ptr + token_indices, rstd, token_indices < token_count)
    tl.store(normalized_ptr + offsets, normalized, mask)
    output = normalized * tl.load(weight_ptr + columns, columns < HIDDEN_SIZE).to(tl.float32)
    output += tl.load(bias_ptr + columns, columns < HIDDEN_SIZE).to(tl.float32)
    tl.store(output_ptr + offsets, output, mask)


@triton.jit(do_not_specialize=["token_count", "dropout_threshold"])
def _layer_norm_backward_kernel(
    grad_output_ptr: tl.tensor,  # [token_count, HIDDEN_SIZE]
    weight_ptr: tl.tensor,  # [HIDDEN_SIZE]
    normalized_ptr: tl.tensor,  # [token_count, HIDDEN_SIZE]
    rstd_ptr: tl.tensor,  # [token_count]
    grad_input_ptr: tl.tensor,  # [token_count, HIDDEN_SIZE]
    grad_residual_ptr: tl.tensor,  # [token_count, HIDDEN_SIZE]
    partial_grads_ptr: tl.tensor,  # [2, programs, HIDDEN_SIZE], each program's weight and bias gradients
    token_count: tl.tensor,
    seed_ptr: tl.tensor,  # [], or None for no dropout
    dropout_threshold: tl.tensor,
    keep_scale: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    token_indices, columns, offsets, mask = _compute_block_indices(token_count, HIDDEN_SIZE, BLOCK_ROWS, BLOCK_COLUMNS)
    gradient = tl.load(grad_output_ptr + offsets, mask, 0.0).to(tl.float32)
    normalized = tl.load(normalized_ptr + offsets, mask, 0.0).to(tl.float32)
    grad_weight_ptrs = partial_grads_ptr + tl.program_id(0) * HIDDEN_SIZE + columns
    tl.store(grad_weight_ptrs, tl.sum(gradient * normalized, 0)[None, :], columns < HIDDEN_SIZE)
    grad_bias_ptrs = grad_weight_ptrs + tl.num_programs(0) * HIDDEN_SIZE
    tl.store(grad_bias_ptrs, tl.sum(gradient, 0)[None, :], columns < HIDDEN_SIZE)
    gradient *= tl.load(weight_ptr + columns, columns < HIDDEN_SIZE, 0.0).to(tl.float32)
    mean_gradient = (tl.sum(gradient, 1) / HIDDEN_SIZE)[:, None]
    projection = (tl.sum(gradient * normalized, 1) / HIDDEN_SIZE)[:, None]
    gradient -= mean_gradient + normalized * projection
    gradient *= tl.load(rstd_ptr + token_indices, token_indices < token_count, 0.0)[:, None]
    tl.store(grad_residual_ptr + offsets, gradient, mask)
    if seed_ptr is not None:
        gradient *= generate_dropout_mask(
            seed_ptr, dropout_threshold, keep_scale, tl.program_id(0), BLOCK_ROWS, BLOCK_COLUMNS
        )
    tl.store(grad_input_ptr + offsets, gradient, mask)


class DropoutAddLayerNorm(torch.autograd.Function):
    """`layer_norm(dropout(inputs) + residual)`, computed in fp32."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        residual: Tensor,
        dropout_p: float,
        eps: float,
        gradient_buffer: GradientBuffer,
        weight: Tensor,
        bias: Tensor,
    ) -> Tensor:
        """Compute the normalized sum.

        Args:
            ctx: The autograd context.
            inputs: [..., hidden_size].
            residual: [..., hidden_size].
            dropout_p: The dropout probability of `inputs`.
            eps: The constant added to the variance.
            gradient_buffer: The destination of the gradients of `weight` and `bias`.
            weight: [hidden_size].
            bias: [hidden_size].

        Returns:
            A tensor with the shape and dtype of `inputs`.
        """
        inputs = inputs.contiguous()
        residual = residual.contiguous()
        hidden_size = len(weight)
        token_count = inputs.numel() // hidden_size
        output = torch.empty_like(inputs)
        normalized = torch.empty_like(inputs)
        rstd = inputs.new_empty(token_count, dtype=torch.float32)
        dropout_arguments = create_dropout_arguments(dropout_p, inputs.device)
        block_columns = triton.next_power_of_2(hidden_size)
        ctx.gradient_buffer = gradient_buffer
        ctx.program_count = triton.cdiv(token_count, BLOCK_ROWS)
        ctx.kernel_arguments = (token_count, *dropout_arguments, hidden_size, BLOCK_ROWS, block_columns)
        ctx.save_for_backward(weight, normalized, rstd)
        _layer_norm_forward_kernel[(ctx.program_count,)](
            inputs,
            residual,
            weight,
            bias,
            output,
            normalized,
            rstd,
            eps,
            *ctx.kernel_arguments,
            enable_fp_fusion=True,
        )
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        """Compute the gradients. Those of the weight and the bias are reduced over programs on a side stream."""
        weight, normalized, rstd = ctx.saved_tensors
        grad_inputs = torch.empty_like(normalized)
        grad_residual = torch.empty_like(normalized)
        partial_grads = weight.new_empty(2, ctx.program_count, len(weight))
        _layer_norm_backward_kernel[(ctx.program_count,)](
            grad_output.contiguous(),
            weight,
            normalized,
            rstd,
            grad_inputs,
            grad_residual,
            partial_grads,
            *ctx.kernel_arguments,
            enable_fp_fusion=True,
        )
        partial_grad_weight, partial_grad_bias = partial_grads
        grad_weights = ctx.gradient_buffer.accumulate_gradients((partial_grad_weight,), (partial_grad_bias,))
        return grad_inputs, grad_residual, None, None, None, *grad_weights
