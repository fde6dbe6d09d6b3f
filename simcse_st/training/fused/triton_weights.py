"""Compute weights that install the Triton kernels in a packed encoder."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from simcse_st.kernels.async_gradients import AsyncGradientLinear, GradientBuffer, SideStreams
from simcse_st.kernels.attention import ATTENTION_IMPLEMENTATION
from simcse_st.kernels.triton_adamw import MultiTensorAdamW, verify_adamw_kernel
from simcse_st.kernels.triton_attention import TRITON_ATTENTION_IMPLEMENTATION
from simcse_st.kernels.triton_layer_norm import DropoutAddLayerNorm
from simcse_st.packing.packed_model import FastDropout, OneDnnLinear, PackedModel
from simcse_st.training.fused.compute_weights import ComputeWeights, ConcatenatedWeights

MAX_SMALL_EMBEDDING_ROWS = 1024  # This covers position and token type embeddings.


class TritonWeights(ComputeWeights):
    """Compute weights whose copies the AdamW kernel updates. Layers that no kernel supports are unchanged.

    Args:
        packed_model: The model whose layers are patched.
        dtype: The compute dtype, fp16 or bf16.

    Raises:
        ArithmeticError: If the AdamW kernel gives a wrong result on this device.
        ValueError: If a weight is tied or not contiguous.
    """

    def __init__(self, packed_model: PackedModel, dtype: torch.dtype) -> None:
        transformer: Any = packed_model[0]
        device = transformer.encoder.device
        verify_adamw_kernel(device, dtype)
        self.streams = SideStreams(device)
        self.gradient_buffers: list[GradientBuffer] = []
        self.adamw_updates: dict[tuple[int, ...], MultiTensorAdamW] = {}
        super().__init__(packed_model, dtype)
        if transformer.config._attn_implementation == ATTENTION_IMPLEMENTATION:
            transformer.config._attn_implementation = {"": TRITON_ATTENTION_IMPLEMENTATION}
        for module in transformer.modules():
            if _is_residual_output_block(module):
                weights = ConcatenatedWeights([module.LayerNorm], dtype)
                self.weight_groups.append(weights)
                gradient_buffer = self._create_gradient_buffer(weights)
                vars(module)["forward"] = partial(_run_output_block, module, weights.tensors, gradient_buffer)
            elif _is_small_embedding(module):
                vars(module)["forward"] = partial(_SmallEmbeddingFunction.apply, module.weight, module.padding_idx)
        self.managed_weights = dict(self.master_copy_pairs)
        has_tied_weights = len(self.managed_weights) < len(self.master_copy_pairs)
        is_contiguous = all(weight.is_contiguous() for weight in self.managed_weights)
        if has_tied_weights or not is_contiguous:
            raise ValueError(
                f"the Triton AdamW kernel requires contiguous, untied weights: {is_contiguous=}, {has_tied_weights=}"
            )

    def _create_gradient_buffer(self, weights: ConcatenatedWeights) -> GradientBuffer:
        gradient_buffer = GradientBuffer(weights.tensors, self.streams)
        self.gradient_buffers.append(gradient_buffer)
        return gradient_buffer

    def _create_linear_function(self, weights: ConcatenatedWeights) -> Callable[[Tensor], Tensor]:
        gradient_buffer = self._create_gradient_buffer(weights)

        def apply_linear(inputs: Tensor) -> Tensor:
            output = AsyncGradientLinear.apply(inputs.flatten(0, -2), gradient_buffer, *weights.tensors)
            return output.view(*inputs.shape[:-1], -1)

        return apply_linear

    def compute_gradients(
        self, output: Tensor, parameters: Sequence[Tensor], grad_output: Tensor | None = None
    ) -> dict[Tensor, Tensor]:
        """Run the base class's backward pass, and make the main stream wait for the side streams."""
        self.streams.pending_writes.clear()  # A failed capture can leave some.
        for gradient_buffer in self.gradient_buffers:
            gradient_buffer.is_written = False
        return super().compute_gradients(output, parameters, grad_output)

    def _wait_for_gradients(self) -> None:
        self.streams.wait_for_writes()

    def update_managed_weights(
        self,
        param_group: Mapping[str, Any],
        optimizer_state: Mapping[Tensor, Any],
        gradients: Mapping[Tensor, Tensor],
        learning_rate: Tensor,
        grad_scale: Tensor,
        skip_update: Tensor,
    ) -> None:
        """Update a param group's `managed_weights` and their copies, with one kernel launch per gradient dtype."""
        parameters_by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for parameter in param_group["params"]:
            if parameter in gradients and parameter in self.managed_weights:
                parameters_by_dtype.setdefault(gradients[parameter].dtype, []).append(parameter)
        for parameters in parameters_by_dtype.values():
            cache_key = tuple(gradients[parameter].data_ptr() for parameter in parameters)
            if cache_key not in self.adamw_updates:
                # This must first happen in a warmup, since a capture cannot copy the address table from the host.
                entries = [
                    (parameter, optimizer_state[parameter], gradients[parameter], self.managed_weights[parameter])
                    for parameter in parameters
                ]
                self.adamw_updates[cache_key] = MultiTensorAdamW(entries)
            self.adamw_updates[cache_key](param_group, learning_rate, grad_scale, skip_update)


def _is_residual_output_block(module: nn.Module) -> bool:
    """Return whether `module` has the structure of `BertSelfOutput` and `BertOutput`."""
    child_types = {name: type(child) for name, child in module.named_children()}
    expected_types = {"dense": OneDnnLinear, "LayerNorm": nn.LayerNorm, "dropout": FastDropout}
    return child_types == expected_types and type(module).__name__.endswith("Output")


def _run_output_block(
    module: Any,
    norm_weights: Sequence[Tensor],
    gradient_buffer: GradientBuffer,
    hidden_states: Tensor,
    residual: Tensor,
) -> Tensor:
    hidden_states = module.dense(hidden_states)
    dropout_p = module.dropout.p if module.dropout.training else 0.0
    residual = residual.to(hidden_states.dtype)
    eps = module.LayerNorm.eps
    return DropoutAddLayerNorm.apply(hidden_states, residual, dropout_p, eps, gradient_buffer, *norm_weights)


def _is_small_embedding(module: nn.Module) -> bool:
    if type(module) is not nn.Embedding:
        return False
    return module.num_embeddings <= MAX_SMALL_EMBEDDING_ROWS and module.max_norm is None


class _SmallEmbeddingFunction(torch.autograd.Function):
    """An embedding lookup whose backward pass is one matrix multiplication.

    PyTorch accumulates the gradients of a repeated row serially, and in a small table every row is repeated.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, padding_idx: int | None, ids: Tensor) -> Tensor:
        ctx.ids = ids
        ctx.row_count = len(weight)
        ctx.padding_idx = padding_idx
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        one_hot = torch.arange(ctx.row_count, device=grad_output.device)[:, None] == ctx.ids.flatten()
        if ctx.padding_idx is not None:
            one_hot[ctx.padding_idx].zero_()
        # bf16, because a sum over all tokens could overflow fp16.
        grad_weight = one_hot.bfloat16() @ grad_output.flatten(0, -2).bfloat16()
        return grad_weight.to(grad_output.dtype), None, None
