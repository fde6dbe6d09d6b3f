"""Capture of CUDA graphs that share one memory pool."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

WARMUP_STEP_COUNT = 2  # Libraries select kernels and allocate workspaces on first use, which must not be captured.

GraphFunction = Callable[[], Any]
GraphCapturer = Callable[[Sequence[GraphFunction], AbstractContextManager[Any]], list[GraphFunction]]


@contextmanager
def restore_state_on_exit(tensors: Sequence[Tensor], device: torch.device) -> Iterator[None]:
    """Restore the values of `tensors`, and the RNG state of the CPU and of `device`, when the block exits."""
    saved_values = [tensor.detach().clone() for tensor in tensors]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for tensor, saved_value in zip(tensors, saved_values, strict=True):
            tensor.detach().copy_(saved_value)


class CudaGraphCapturer:
    """Captures functions that read static input buffers.

    Graphs can share memory, provided that those of one call are replayed in order with no other between them, and
    that their outputs are copied before another is replayed.

    Args:
        device: A CUDA device.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.capture_stream = torch.cuda.Stream(device)

    def __call__(
        self, functions: Sequence[GraphFunction], warmup_context: AbstractContextManager[Any]
    ) -> list[GraphFunction]:
        """Warm up some functions, and capture each in a graph of its own.

        Args:
            functions: Functions that run in this order, such as a forward and a backward pass.
            warmup_context: Reverts the side effects of the warmup.

        Returns:
            For each function, one that replays its graph and returns its static output.
        """
        main_stream = torch.cuda.current_stream(self.device)
        self.capture_stream.wait_stream(main_stream)
        try:
            # torch.cuda.graph stays on its stream if the capture fails. This outer block restores the main stream.
            with torch.cuda.stream(self.capture_stream):
                with warmup_context:
                    for function in [*functions] * WARMUP_STEP_COUNT:
                        function()
                return [self._capture_graph(function) for function in functions]
        except Exception:
            # A failed capture can leave the generator in capture mode, and then dropout raises an error.
            generator = torch.cuda.default_generators[main_stream.device.index]
            generator.graphsafe_set_state(generator.clone_state())
            raise
        finally:
            main_stream.wait_stream(self.capture_stream)

    def _capture_graph(self, function: GraphFunction) -> GraphFunction:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.memory_pool, self.capture_stream, capture_error_mode="thread_local"):
            static_output = function()

        def replay_graph() -> Any:
            graph.replay()
            return static_output

        return replay_graph


def create_graph_capturer(device: torch.device) -> GraphCapturer:
    """Return a `CudaGraphCapturer` on CUDA, and elsewhere the identity, so that the functions run eagerly."""
    if device.type == "cuda":
        return CudaGraphCapturer(device)
    return lambda functions, warmup_context: list(functions)
