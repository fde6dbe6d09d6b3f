"""AdamW for many tensors in one kernel, which can read half-precision gradients and also writes half weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 1024  # elements for each program


@triton.jit
def _load_block_pointers(
    address_ptr: tl.tensor, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    block_ptr = tl.load(address_ptr).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(block_ptr, ALIGNMENT) + tl.arange(0, BLOCK_SIZE)


@triton.jit
def _adamw_kernel(
    table_ptr: tl.tensor,  # [blocks, 7], from `_build_address_table`
    learning_rate_ptr: tl.tensor,  # []
    grad_scale_ptr: tl.tensor,  # []
    skip_update_ptr: tl.tensor,  # []
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPS: tl.constexpr,
    WEIGHT_DECAY: tl.constexpr,
    GRADIENT_DTYPE: tl.constexpr,
    HALF_DTYPE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row_ptr = table_ptr + 7 * tl.program_id(0)
    weight_ptrs = _load_block_pointers(row_ptr, tl.float32, ALIGNMENT, BLOCK_SIZE)
    exp_avg_ptrs = _load_block_pointers(row_ptr + 1, tl.float32, ALIGNMENT, BLOCK_SIZE)
    exp_avg_sq_ptrs = _load_block_pointers(row_ptr + 2, tl.float32, ALIGNMENT, BLOCK_SIZE)
    gradient_ptrs = _load_block_pointers(row_ptr + 3, GRADIENT_DTYPE, ALIGNMENT, BLOCK_SIZE)
    half_weight_ptrs = _load_block_pointers(row_ptr + 4, HALF_DTYPE, ALIGNMENT, BLOCK_SIZE)
    step = tl.load(tl.load(row_ptr + 5).to(tl.pointer_type(tl.float32)))
    element_count = tl.multiple_of(tl.load(row_ptr + 6).to(tl.int32), ALIGNMENT // 2)
    mask = tl.arange(0, BLOCK_SIZE) < element_count
    if tl.load(skip_update_ptr) == 0:
        gradient = tl.load(gradient_ptrs, mask).to(tl.float32) / tl.load(grad_scale_ptr)
        exp_avg = BETA1 * tl.load(exp_avg_ptrs, mask) + (1 - BETA1) * gradient
        exp_avg_sq = BETA2 * tl.load(exp_avg_sq_ptrs, mask) + (1 - BETA2) * gradient * gradient
        bias_correction1 = 1 - tl.exp(step * tl.log(BETA1))
        bias_correction2 = 1 - tl.exp(step * tl.log(BETA2))
        update = exp_avg / bias_correction1 / (tl.sqrt(exp_avg_sq / bias_correction2) + EPS)
        weight = tl.load(weight_ptrs, mask)
        weight -= tl.load(learning_rate_ptr) * (update + WEIGHT_DECAY * weight)
        tl.store(weight_ptrs, weight, mask)
        tl.store(exp_avg_ptrs, exp_avg, mask)
        tl.store(exp_avg_sq_ptrs, exp_avg_sq, mask)
        tl.store(half_weight_ptrs, weight, mask)


def _build_address_table(
    parameter: Tensor, state: Mapping[str, Tensor], gradient: Tensor, half_weight: Tensor
) -> np.ndarray:
    """Return [blocks, 7]: each block's five addresses, the address of the step count, and its element count."""
    block_starts = np.arange(0, parameter.numel(), BLOCK_SIZE)
    tensors = [parameter, state["exp_avg"], state["exp_avg_sq"], gradient, half_weight]
    block_addresses = [tensor.data_ptr() + block_starts * tensor.element_size() for tensor in tensors]
    step_addresses = np.full_like(block_starts, state["step"].data_ptr())
    element_counts = np.minimum(parameter.numel() - block_starts, BLOCK_SIZE)
    return np.stack([*block_addresses, step_addresses, element_counts], axis=1)


class MultiTensorAdamW:
    """An AdamW update that finds its tensors in a table of addresses, so none of them may be reallocated.

    Args:
        entries: For each fp32 parameter: the parameter, its optimizer state, its gradient and its half-precision
            copy. All tensors must be contiguous. The gradients are all in fp32, or all in that half precision.
    """

    def __init__(self, entries: Sequence[tuple[Tensor, Mapping[str, Tensor], Tensor, Tensor]]) -> None:
        self.entries = entries  # These references keep the table's addresses valid.
        self.step_counts = [state["step"] for _, state, _, _ in entries]
        table = np.concatenate([_build_address_table(*entry) for entry in entries])
        address_alignment = np.gcd.reduce(table[:, :5], None)
        size_alignment = 2 * np.gcd.reduce(table[:, 6])
        self.alignment = math.gcd(16, address_alignment, size_alignment)  # in bytes
        *_, gradient, half_weight = entries[-1]
        self.address_table = torch.from_numpy(table).to(half_weight.device)
        self.half_dtype = tl.float16 if half_weight.dtype == torch.float16 else tl.bfloat16
        self.gradient_dtype = tl.float32 if gradient.dtype == torch.float32 else self.half_dtype

    def __call__(
        self, param_group: Mapping[str, Any], learning_rate: Tensor, grad_scale: Tensor, skip_update: Tensor
    ) -> None:
        """Update the parameters, their optimizer state and their half-precision copies.

        Args:
            param_group: The source of `betas`, `eps` and `weight_decay`.
            learning_rate: An fp32 scalar on the device.
            grad_scale: An fp32 scalar on the device, by which the gradients are divided.
            skip_update: An fp32 scalar on the device: 1 to change nothing, and otherwise 0.
        """
        torch._foreach_add_(self.step_counts, 1 - skip_update, alpha=1)
        beta1, beta2 = param_group["betas"]
        grid = (len(self.address_table),)
        _adamw_kernel[grid](
            self.address_table,
            learning_rate,
            grad_scale,
            skip_update,
            float(beta1),
            float(beta2),
            float(param_group["eps"]),
            float(param_group["weight_decay"]),
            self.gradient_dtype,
            self.half_dtype,
            self.alignment,
            BLOCK_SIZE,
            num_warps=8,
            enable_fp_fusion=True,
        )


def verify_adamw_kernel(device: torch.device, dtype: torch.dtype) -> None:
    """Compare two updates by the kernel with PyTorch's. The other kernels' startup check ends at the gradients.

    Args:
        device: The device to test.
        dtype: The half-precision dtype.

    Raises:
        ArithmeticError: If the results differ.
    """
    expected = torch.arange(2.5 * BLOCK_SIZE, device=device).sin()
    actual = expected.clone()
    gradient = expected.flip(0).to(dtype)
    half_weight = torch.zeros_like(expected, dtype=dtype)
    learning_rate = 0.1
    optimizer = torch.optim.AdamW([expected], learning_rate, weight_decay=0)
    state = {"step": actual.new_zeros(()), "exp_avg": torch.zeros_like(actual), "exp_avg_sq": torch.zeros_like(actual)}
    for grad_scale, gradient_dtype in ((1, dtype), (2, torch.float32)):
        apply_update = MultiTensorAdamW([(actual, state, gradient.to(gradient_dtype), half_weight)])
        expected.grad = gradient.float() / grad_scale
        optimizer.step()
        apply_update(
            optimizer.param_groups[0],
            learning_rate=actual.new_tensor(learning_rate),
            grad_scale=actual.new_tensor(grad_scale),
            skip_update=actual.new_tensor(0),
        )
    if not (torch.allclose(actual, expected, atol=1e-4) and torch.equal(half_weight, actual.to(dtype))):
        raise ArithmeticError(f"the Triton AdamW kernel differs from torch.optim.AdamW with dtype={dtype}")
