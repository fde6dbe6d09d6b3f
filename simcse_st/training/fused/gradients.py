"""The sum of the gradients of one update, over mini-batches, accumulation steps and processes."""

from collections.abc import Container, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from simcse_st.errors import SimCSEError
from simcse_st.training.fused.encoder_pass import Gradients


class GradientSum:
    """Sums gradients in buffers with fixed addresses, and with their parameters' dtypes and strides.

    Args:
        parameters: The parameters that require gradients.
        is_distributed: Whether `average_over_processes` will be called.
    """

    def __init__(self, parameters: Sequence[Tensor], *, is_distributed: bool = False) -> None:
        self.parameters = parameters
        self.gradients: Gradients = {}
        self.buffers: Gradients = {}
        self.flat_buffers: list[Tensor] = []  # Each is reduced with one collective call.
        self.unused_parameters: set[Tensor] | None = None
        if is_distributed:
            for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
                self._allocate_flat_buffer([parameter for parameter in parameters if parameter.dtype == dtype])

    def _allocate_flat_buffer(self, parameters: list[Tensor]) -> None:
        sizes = [-(-parameter.numel() // 8) * 8 for parameter in parameters]  # Aligned views get vectorized kernels.
        flat_buffer = parameters[0].new_zeros(sum(sizes))
        self.flat_buffers.append(flat_buffer)
        for parameter, view in zip(parameters, flat_buffer.split(sizes), strict=True):
            self.buffers[parameter] = view[: parameter.numel()].view_as(parameter)

    @torch.no_grad()
    def add_gradients(
        self, gradients: Gradients, *, can_borrow: bool = False, half_parameters: Container[Tensor] = ()
    ) -> None:
        """Add the gradients of one backward pass.

        Args:
            gradients: Dense or sparse gradients, in any dtype.
            can_borrow: Whether the tensors stay valid until the update, which saves copying those of the right type.
            half_parameters: The parameters whose update reads a gradient in half precision.
        """
        sources = []
        destinations = []
        for parameter, gradient in gradients.items():
            if parameter in self.gradients:
                self.gradients[parameter].add_(gradient)
                continue
            if can_borrow and not gradient.is_sparse and gradient.stride() == parameter.stride():
                is_half = gradient.dtype != parameter.dtype
                if is_half == (parameter in half_parameters):
                    self.gradients[parameter] = gradient
                    continue
            buffer = self.gradients[parameter] = self._get_buffer(parameter)
            if gradient.is_sparse:
                buffer.zero_().add_(gradient)
            else:
                sources.append(gradient)
                destinations.append(buffer)
        if sources:
            torch._foreach_copy_(destinations, sources)

    def _get_buffer(self, parameter: Tensor) -> Tensor:
        if parameter not in self.buffers:
            self.buffers[parameter] = torch.empty_like(parameter)
        return self.buffers[parameter]

    def collect_grad_attributes(self) -> None:
        """Add and clear each `.grad`, which the loss's own backward pass sets."""
        gradients = {parameter: parameter.grad for parameter in self.parameters if parameter.grad is not None}
        self.add_gradients(gradients)
        for parameter in gradients:
            parameter.grad = None

    @torch.no_grad()
    def average_over_processes(self, encoder_parameters: Container[Tensor]) -> None:
        """Replace the gradients by their mean over all processes, which must update the same parameters.

        Args:
            encoder_parameters: Those of these that no process uses in the first update, such as BERT's pooler, are
                never updated. Any other parameter that this process did not use contributes zeros.

        Raises:
            SimCSEError: If such an unused parameter gets a gradient later.
        """
        if self.unused_parameters is None:
            is_used = [
                parameter in self.gradients or parameter not in encoder_parameters for parameter in self.parameters
            ]
            use_counts = torch.tensor(is_used, dtype=torch.int32, device=self.parameters[0].device)
            dist.all_reduce(use_counts)
            self.unused_parameters = {self.parameters[index] for index in (use_counts == 0).nonzero()[:, 0].tolist()}
        if not self.unused_parameters.isdisjoint(self.gradients):
            raise SimCSEError("an encoder parameter that the first step did not use has a gradient; set path='plain'")
        for parameter in self.parameters:
            if parameter not in self.gradients and parameter not in self.unused_parameters:
                self.gradients[parameter] = self.buffers[parameter].zero_()
        # The gradient norm must be summed in the same order in every process.
        self.gradients = {
            parameter: self.buffers[parameter] for parameter in self.parameters if parameter in self.gradients
        }
        for flat_buffer in self.flat_buffers:
            dist.all_reduce(flat_buffer.div_(dist.get_world_size()))

    def pop_gradients(self) -> Gradients:
        """Return the sum, and start a new one, which will overwrite its tensors."""
        gradients = self.gradients
        self.gradients = {}
        return gradients
