"""Replay of the encoder's passes and of the update from CUDA graphs, which are first compared with eager mode."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from simcse_st.errors import format_exception
from simcse_st.kernels.flat_attention import supports_flash_attention
from simcse_st.packing.batch_layout import Batch, move_to_device
from simcse_st.packing.checks import compare_tensors, get_coarsest_dtype
from simcse_st.training.fused import cuda_graphs
from simcse_st.training.fused.cuda_graphs import GraphFunction, restore_state_on_exit
from simcse_st.training.fused.encoder_pass import BackwardFunction, ChunkEncoder, EncoderPass, Gradients
from simcse_st.training.fused.gradients import GradientSum
from simcse_st.training.fused.update import FusedUpdate

MAX_GRAPH_COUNT = 64  # Further shapes run eagerly.
SAMPLE_SIZE = 4096  # Elements of each tensor to compare. Full copies would take several times the model's memory.
_PROBE_GRADIENT_SCALES = (1.0, 2.0**-5, 2.0**-10)  # A pass that overflows fp16 would leave nothing to compare.


class _ReplayMismatchError(Exception):
    """A graph's replay differs from eager mode."""


class GraphCache:
    """The graphs of one run, which share a memory pool.

    Args:
        device: The training device.
        on_failure: Called with the reason if a capture or its check fails. Everything then runs eagerly.
    """

    def __init__(self, device: torch.device, on_failure: Callable[[str], None]) -> None:
        self.on_failure = on_failure
        self.capturer = cuda_graphs.create_graph_capturer(device)
        self.graphs: dict[Hashable, Any] = {}
        self.has_failed = False

    def get_or_capture_graph[Graph](self, key: Hashable, capture_graph: Callable[[], Graph]) -> Graph | None:
        """Return the graph for `key`, capturing it on first use, or None if that work must run eagerly."""
        if key not in self.graphs and not self.has_failed and len(self.graphs) < MAX_GRAPH_COUNT:
            try:
                self.graphs[key] = capture_graph()
            except Exception as error:  # Also out of memory, since releasing the graphs frees some.
                self.graphs = {}
                self.has_failed = True
                is_mismatch = isinstance(error, _ReplayMismatchError)
                self.on_failure(str(error) if is_mismatch else f"graph capture failed with {format_exception(error)}")
        return self.graphs.get(key)


@dataclass(frozen=True)
class _EncoderGraphs:
    """The forward and backward graphs for one shape of chunk. This is a `ChunkEncoder` for a single such chunk."""

    static_inputs: Batch
    static_grad_output: Tensor
    replay_forward: GraphFunction
    replay_backward: GraphFunction

    def __call__(self, chunks: Sequence[Batch]) -> tuple[Tensor, BackwardFunction]:
        for name, value in chunks[0].items():
            if torch.is_tensor(value):
                needs_pinning = self.static_grad_output.is_cuda and value.is_cpu
                self.static_inputs[name].copy_(value.pin_memory() if needs_pinning else value, non_blocking=True)
        return self.replay_forward().clone(), self._run_backward

    def _run_backward(self, grad_output: Tensor) -> Gradients:
        self.static_grad_output.copy_(grad_output)
        return self.replay_backward()


class GraphedEncoder:
    """A `ChunkEncoder` that replays one pair of graphs for each shape. All shapes write to the same gradient buffers.

    Args:
        encoder_pass: The pass to capture.
        cache: The run's graphs.
    """

    def __init__(self, encoder_pass: EncoderPass, cache: GraphCache) -> None:
        self.encoder_pass = encoder_pass
        self.cache = cache
        self.static_gradients = GradientSum(encoder_pass.parameters)
        self.checked_layouts: set[bool] = set()

    def __call__(self, chunks: Sequence[Batch]) -> tuple[Tensor, BackwardFunction]:
        """See `ChunkEncoder`. There must be one chunk, in the static format."""
        (chunk,) = chunks
        # Without FlashAttention, a flat row's lengths are read on the host.
        if "cu_seqlens" not in chunk or supports_flash_attention(self.encoder_pass.device, self.encoder_pass.dtype):
            key = tuple(value.shape if torch.is_tensor(value) else value for value in chunk.values())
            if graphs := self.cache.get_or_capture_graph(key, lambda: self._capture_graphs(chunk)):
                return graphs(chunks)
        return self._run_eagerly(chunks)

    def _run_eagerly(self, chunks: Sequence[Batch]) -> tuple[Tensor, BackwardFunction]:
        embeddings, run_backward = self.encoder_pass(chunks)

        def write_static_gradients(grad_output: Tensor) -> Gradients:
            gradients = run_backward(grad_output)
            managed_weights = self.encoder_pass.weights.managed_weights
            # Triton's half-precision gradients already have fixed addresses.
            static_gradients = {
                weight: gradient
                for weight, gradient in gradients.items()
                if weight in managed_weights and gradient.dtype != weight.dtype
            }
            self.static_gradients.add_gradients(
                {weight: gradient for weight, gradient in gradients.items() if weight not in static_gradients}
            )
            return static_gradients | self.static_gradients.pop_gradients()

        return embeddings, write_static_gradients

    def _capture_graphs(self, chunk: Batch) -> _EncoderGraphs:
        device = self.encoder_pass.device
        static_inputs = {name: value.clone() if torch.is_tensor(value) else value for name, value in chunk.items()}
        static_inputs = move_to_device(static_inputs, device)
        with restore_state_on_exit([], device):
            static_grad_output = torch.zeros_like(self.encoder_pass([static_inputs])[0])
        pending_backward_functions = []

        def run_forward() -> Tensor:
            embeddings, run_backward = self._run_eagerly([static_inputs])
            pending_backward_functions.append(run_backward)
            return embeddings

        def run_backward() -> Gradients:
            return pending_backward_functions.pop()(static_grad_output)

        replay_functions = self.cache.capturer([run_forward, run_backward], restore_state_on_exit([], device))
        graphs = _EncoderGraphs(static_inputs, static_grad_output, *replay_functions)
        is_flat = "cu_seqlens" in chunk
        if is_flat not in self.checked_layouts:
            self._check_replay(graphs, chunk)
            self.checked_layouts.add(is_flat)
        return graphs

    def _check_replay(self, graphs: _EncoderGraphs, chunk: Batch) -> None:
        """Compare on other inputs than those of the capture, with the same dropout masks."""
        device = self.encoder_pass.device
        dtype = get_coarsest_dtype(self.encoder_pass.dtype, graphs.static_grad_output.dtype)
        shifted_chunk = chunk | {"input_ids": chunk["input_ids"].roll(1)}

        def measure_passes(encode_chunks: ChunkEncoder, gradient_scale: float) -> dict[str, list[Tensor]]:
            with restore_state_on_exit([], device):
                torch.rand(1, device=device)  # Advance the RNG, to detect dropout masks that were fixed at capture.
                embeddings, run_backward = encode_chunks([shifted_chunk])
                grad_output = torch.arange(embeddings.numel(), device=device).view_as(embeddings).sin()
                grad_output = (grad_output * gradient_scale / len(embeddings)).to(embeddings.dtype)
                samples = [_sample_elements(gradient) for gradient in run_backward(grad_output).values()]
                return {"embeddings": [embeddings], "gradients": samples or [embeddings]}

        for gradient_scale in _PROBE_GRADIENT_SCALES:
            expected = measure_passes(self._run_eagerly, gradient_scale)
            if all(tensor.isfinite().all() for tensors in expected.values() for tensor in tensors):
                _require_same_results(measure_passes(graphs, gradient_scale), expected, dtype)
                return
        raise _ReplayMismatchError("the gradients of the first batch are not finite")


class GraphedUpdate:
    """Replays a `FusedUpdate` from one graph for each set of gradient buffers.

    Args:
        update: The update to capture.
        cache: The run's graphs.
    """

    def __init__(self, update: FusedUpdate, cache: GraphCache) -> None:
        self.update = update
        self.cache = cache
        self.is_checked = False

    def __call__(self, gradients: Gradients) -> Tensor:
        """Apply the update to gradients with fixed addresses, and return their norm."""
        if not gradients:
            return self.update(gradients)
        key = tuple(gradient.data_ptr() for gradient in gradients.values())
        replay_graph = self.cache.get_or_capture_graph(key, lambda: self._capture_graph(gradients))
        return replay_graph().clone() if replay_graph else self.update(gradients)

    def _capture_graph(self, gradients: Gradients) -> GraphFunction:
        update = self.update  # A closure over self would form a reference cycle that keeps the graphs alive.
        (replay_graph,) = self.cache.capturer([lambda: update(gradients)], dry_run_updates(update))
        if not self.is_checked:
            expected = self._measure_update(lambda: update(gradients), gradients)
            _require_same_results(self._measure_update(replay_graph, gradients), expected, torch.float32)
            self.is_checked = True
        return replay_graph

    def _measure_update(self, run_update: GraphFunction, gradients: Gradients) -> dict[str, list[Tensor]]:
        """Apply a real update at another learning rate than that of the capture, sample it, and revert it."""
        update = self.update
        parameters = [parameter for parameter in update.parameters if parameter in gradients]
        modified_tensors = [*parameters, *gradients.values(), *update.counter_tensors, *update.learning_rates]
        for parameter in parameters:
            modified_tensors += update.optimizer.state[parameter].values()
        with restore_state_on_exit(modified_tensors, update.device):
            for gradient in gradients.values():
                gradient.fill_(1)  # The real gradients may have overflowed.
            for learning_rate in update.learning_rates:
                learning_rate.fill_(1)
            grad_norm = run_update().clone()
            return {"gradient norms": [grad_norm], "updated weights": list(map(_sample_elements, parameters))}


@contextmanager
def dry_run_updates(update: FusedUpdate) -> Iterator[None]:
    """Make `update` change no weight in the block, and restore its counters afterward."""
    with restore_state_on_exit([update.is_dry_run, *update.counter_tensors], update.device):
        update.is_dry_run.fill_(True)
        yield


def _sample_elements(tensor: Tensor) -> Tensor:
    odd_stride = (tensor.numel() // SAMPLE_SIZE) | 1
    return tensor.detach().flatten()[::odd_stride].clone()


def _require_same_results(
    actual: dict[str, list[Tensor]], expected: dict[str, list[Tensor]], dtype: torch.dtype
) -> None:
    for quantity in expected:
        if mismatch := compare_tensors(quantity, actual[quantity], expected[quantity], dtype):
            raise _ReplayMismatchError(mismatch)
