"""Weight gradients, computed concurrently with the backward pass into tensors with fixed addresses.

No later part of the backward pass reads them, and on short texts one matrix multiplication does not saturate a large
GPU, so they run on side streams. Since their addresses are fixed, one kernel can then update all the weights.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

MAX_PENDING_WRITES = 12  # Each pending write keeps its operands in memory.


class SideStreams:
    """One stream for matrices and one for vectors, so that two writes to a tensor keep their order.

    Args:
        device: The device of the streams.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.device_module = torch.get_device_module(device)
        with torch.accelerator.device_index(device.index):
            self.streams_by_ndim = {ndim: self.device_module.Stream() for ndim in (1, 2)}
        self.pending_writes: deque[tuple[Any, Sequence[Tensor]]] = deque()

    def write_gradient(self, output: Tensor, operands: Sequence[Tensor], *, accumulate: bool) -> None:
        """Compute a gradient on a side stream.

        Args:
            output: The destination, a matrix or a vector.
            operands: Two matrices to multiply, or one matrix whose rows are summed.
            accumulate: Add to `output` instead of overwriting it.
        """
        main_stream = self.device_module.current_stream(self.device)
        side_stream = self.streams_by_ndim[output.ndim]
        side_stream.wait_stream(main_stream)
        with self.device_module.stream(side_stream):
            if len(operands) == 2:
                output.addmm_(*operands, beta=int(accumulate))
            elif accumulate:
                output.add_(operands[0].sum(0))
            else:
                torch.sum(operands[0], 0, out=output)
        self.pending_writes.append((side_stream.record_event(), operands))
        self.wait_for_writes(max_pending=MAX_PENDING_WRITES)

    def wait_for_writes(self, max_pending: int = 0) -> None:
        """Make the main stream wait for the oldest pending writes. The host does not block.

        Args:
            max_pending: The number of writes that may stay pending.
        """
        while len(self.pending_writes) > max_pending:
            event = self.pending_writes.popleft()[0]
            self.device_module.current_stream(self.device).wait_event(event)


class GradientBuffer:
    """Accumulates one layer's weight gradients, which are complete after `SideStreams.wait_for_writes`.

    Args:
        weights: The layer's weight, and its bias if it has one.
        streams: The streams that compute the gradients.
    """

    def __init__(self, weights: Sequence[Tensor], streams: SideStreams) -> None:
        self.gradients = [torch.zeros_like(weight) for weight in weights if weight.requires_grad]
        self.weight_count = len(weights)
        self.streams = streams
        self.is_written = False  # in the current backward pass

    def accumulate_gradients(self, *operands_by_weight: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Start computing the gradients from one use of the layer.

        Args:
            *operands_by_weight: For each weight, the operands of `SideStreams.write_gradient`.

        Returns:
            The gradients to return to autograd. They are None after the layer's first use in a backward pass, since
            autograd would otherwise add tensors that are still being written.
        """
        was_written = self.is_written
        self.is_written = True
        for gradient, operands in zip(self.gradients, operands_by_weight, strict=False):
            self.streams.write_gradient(gradient, operands, accumulate=was_written)
        if was_written or not self.gradients:
            return [None] * self.weight_count
        return self.gradients


class AsyncGradientLinear(torch.autograd.Function):
    """A linear layer whose weight and bias gradients are written to a `GradientBuffer`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gradient_buffer: GradientBuffer, weight: Tensor, *bias: Tensor) -> Tensor:
        """Map `inputs` [tokens, in_features] to [tokens, out_features]. `bias` has at most one tensor."""
        ctx.save_for_backward(inputs, weight)
        ctx.gradient_buffer = gradient_buffer
        return functional.linear(inputs, weight, *bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        """Compute the input gradient on the main stream, and the weight gradients on the side streams."""
        inputs, weight = ctx.saved_tensors
        grad_weights = ctx.gradient_buffer.accumulate_gradients((grad_output.T, inputs), (grad_output[:],))
        grad_inputs = grad_output @ weight if ctx.needs_input_grad[0] else None
        return grad_inputs, None, *grad_weights
