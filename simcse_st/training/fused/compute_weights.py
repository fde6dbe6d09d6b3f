"""Copies of an encoder's linear weights in the compute dtype, with the Q, K and V projections fused.

Autocast would cast each weight and each gradient with a separate kernel and allocation, at every step.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from simcse_st.kernels import pytorch_ops
from simcse_st.packing.packed_model import OneDnnLinear, PackedModel

_QKV_NAMES = (("query", "key", "value"), ("q_lin", "k_lin", "v_lin"), ("q", "k", "v"))


class ConcatenatedWeights:
    """The weights of some layers concatenated into one tensor, and their biases into another.

    Args:
        layers: Layers with a `weight`. Either all or none of them have a `bias`.
        dtype: The compute dtype. With fp32, the copies keep the dtype of the weights.
    """

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        if dtype == torch.float32:
            dtype = layers[0].weight.dtype
        self.output_sizes = [len(layer.weight) for layer in layers]
        self.master_weights: list[Tensor] = []
        self.tensors: list[Tensor] = []
        names = ["weight"] if layers[0].bias is None else ["weight", "bias"]
        for name in names:
            parameters = [getattr(layer, name) for layer in layers]
            self.master_weights += parameters
            casts = [parameter.detach().to(dtype) for parameter in parameters]
            # A single layer that is already in `dtype` shares its storage with the master weight.
            self.tensors.append(torch.cat(casts) if len(casts) > 1 else casts[0])
        self.requires_grad = any(master_weight.requires_grad for master_weight in self.master_weights)
        for tensor in self.tensors:
            tensor.requires_grad_(self.requires_grad)

    def split_by_master_weight(self, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Split concatenated tensors into one view for each master weight.

        Args:
            tensors: `self.tensors`, or their gradients.

        Returns:
            Pairs of a master weight and its view.
        """
        views: list[Tensor] = []
        for tensor in tensors:
            views += tensor.detach().split(self.output_sizes)
        return list(zip(self.master_weights, views, strict=True))


class _FusedProjection:
    """Linear layers that are called in order on the same input. The first call computes the outputs of all."""

    def __init__(self, weights: ConcatenatedWeights, linear_function: Callable[[Tensor], Tensor]) -> None:
        self.output_sizes = weights.output_sizes
        self.dtype = weights.tensors[0].dtype
        self.linear_function = linear_function
        self.pending_outputs: list[Tensor] = []

    def compute_first_output(self, inputs: Tensor) -> Tensor:
        output = self.linear_function(inputs.to(self.dtype))
        if len(self.output_sizes) > 1:
            output, *self.pending_outputs = output.split(self.output_sizes, dim=-1)
        return output

    def pop_next_output(self, inputs: Tensor) -> Tensor:
        return self.pending_outputs.pop(0)


class ComputeWeights:
    """Patches a packed model to compute with copies of its weights. It is not thread-safe, and never sets `.grad`.

    Args:
        packed_model: The model whose linear layers are patched.
        dtype: The compute dtype.
    """

    def __init__(self, packed_model: PackedModel, dtype: torch.dtype) -> None:
        self.weight_groups: list[ConcatenatedWeights] = []
        # The parameters that `update_managed_weights` updates, each with its copy.
        self.managed_weights: dict[Tensor, Tensor] = {}
        self._copied_versions: dict[int, int] = {}
        for layers in _iter_linear_groups(packed_model[0]):
            weights = ConcatenatedWeights(layers, dtype)
            self.weight_groups.append(weights)
            projection = _FusedProjection(weights, self._create_linear_function(weights))
            vars(layers[0])["forward"] = projection.compute_first_output
            for layer in layers[1:]:
                vars(layer)["forward"] = projection.pop_next_output

    def _create_linear_function(self, weights: ConcatenatedWeights) -> Callable[[Tensor], Tensor]:
        return lambda inputs: pytorch_ops.apply_linear(inputs, *weights.tensors)

    @cached_property
    def master_copy_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each master weight that has a copy in separate storage, with that copy."""
        pairs = []
        for weights in self.weight_groups:
            pairs += weights.split_by_master_weight(weights.tensors)
        return [(master, copy) for master, copy in pairs if copy.data_ptr() != master.data_ptr()]

    @torch.no_grad()
    def refresh_copies(self, *, are_managed_copies_current: bool = False) -> None:
        """Copy the master weights that may have changed. Call this before the first pass of each update.

        Args:
            are_managed_copies_current: Whether `update_managed_weights` applied the last update, and so wrote them.
        """
        master_weights = []
        copies = []
        for index, (master_weight, copy) in enumerate(self.master_copy_pairs):
            # PyTorch increments the version at an in-place change, for example by a callback.
            is_modified = self._copied_versions.get(index) != master_weight._version
            is_current = are_managed_copies_current and master_weight in self.managed_weights
            if is_modified or (master_weight.requires_grad and not is_current):
                self._copied_versions[index] = master_weight._version
                master_weights.append(master_weight)
                copies.append(copy)
        if copies:
            torch._foreach_copy_(copies, master_weights)

    def update_managed_weights(
        self,
        param_group: Mapping[str, Any],
        optimizer_state: Mapping[Tensor, Any],
        gradients: Mapping[Tensor, Tensor],
        learning_rate: Tensor,
        grad_scale: Tensor,
        skip_update: Tensor,
    ) -> None:
        """Apply AdamW to a param group's `managed_weights`. This base class has none.

        Args:
            param_group: One of the optimizer's param groups.
            optimizer_state: The optimizer's state, by parameter.
            gradients: The result of `compute_gradients`.
            learning_rate: An fp32 scalar on the device.
            grad_scale: An fp32 scalar on the device, by which the gradients are divided.
            skip_update: An fp32 scalar on the device: 1 to change nothing, and otherwise 0.
        """

    def compute_gradients(
        self, output: Tensor, parameters: Sequence[Tensor], grad_output: Tensor | None = None
    ) -> dict[Tensor, Tensor]:
        """Run the backward pass.

        Args:
            output: A tensor computed by the packed model.
            parameters: Master weights that require gradients.
            grad_output: The gradient of `output`, unless that is a scalar loss.

        Returns:
            The gradient of each parameter on which `output` depends, directly or through its copy. A copy's gradient
            has the compute dtype.
        """
        trainable_groups = [weights for weights in self.weight_groups if weights.requires_grad]
        leaves = list(parameters)
        for weights in trainable_groups:
            leaves += weights.tensors
        leaf_gradients = torch.autograd.grad(output, leaves, grad_output, allow_unused=True)
        self._wait_for_gradients()
        gradients = dict(zip(leaves, leaf_gradients, strict=True))
        for weights in trainable_groups:
            group_gradients = [gradients[tensor] for tensor in weights.tensors]
            if group_gradients[0] is None:
                continue
            for master_weight, gradient in weights.split_by_master_weight(group_gradients):
                direct_gradient = gradients.get(master_weight)  # DoRA also reads a layer's weight outside its forward.
                gradients[master_weight] = gradient if direct_gradient is None else direct_gradient + gradient
        return {parameter: gradients[parameter] for parameter in parameters if gradients[parameter] is not None}

    def _wait_for_gradients(self) -> None:
        """Order later work after gradients that are computed asynchronously. This base class has none."""


def _iter_linear_groups(encoder: nn.Module) -> Iterator[list[OneDnnLinear]]:
    """Yield the Q, K and V projections of each attention layer together, and every other linear layer alone."""
    for parent in encoder.modules():
        layers = {name: child for name, child in parent.named_children() if type(child) is OneDnnLinear}
        for names in _QKV_NAMES:
            if layers.keys() >= set(names) and len({layers[name].bias is None for name in names}) == 1:
                yield [layers.pop(name) for name in names]
        for layer in layers.values():
            yield [layer]
