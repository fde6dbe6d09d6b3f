"""Simulate CUDA graphs on a CPU: record a step's ATen calls once, then replay exactly those on the same memory."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from simcse_st.kernels import pytorch_ops
from simcse_st.training.fused import cuda_graphs, encoder_pass

# Reading a value, a data-dependent shape and a tensor from the host would each break a capture.
UNCAPTURABLE_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten_values = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__
        indices = tree_leaves(args[1:2]) if "index" in name else []
        has_boolean_index = any(torch.is_tensor(index) and index.dtype == torch.bool for index in indices)
        if name in UNCAPTURABLE_OPERATIONS or has_boolean_index:
            raise RuntimeError(f"{name} is not permitted in a capture")
        for index, argument in enumerate(operation._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write and torch.Tag.inplace_view not in operation.tags:
                written_tensors = tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name, []))
                self.overwritten_values += [(tensor.detach(), tensor.detach().clone()) for tensor in written_tensors]
        result = operation(*args, **kwargs)
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            detached_values = tree_map_only(torch.Tensor, torch.detach, (args, kwargs, result))
            self.calls.append((operation, *detached_values))
        return result

    def revert_writes(self):
        for tensor, value in reversed(self.overwritten_values):
            tensor.data.copy_(value)

    @torch.no_grad()
    def replay_calls(self):
        for operation, args, kwargs, recorded_result in self.calls:
            result = operation(*args, **kwargs)
            for static_output, output in zip(tree_leaves(recorded_result), tree_leaves(result), strict=True):
                if torch.is_tensor(static_output) and static_output.data_ptr() != output.data_ptr():
                    static_output.data.copy_(output)


def capture_graphs(functions, warmup_context):
    with warmup_context:
        for function in functions:
            function()
    recorders = [OperationRecorder() for _ in functions]
    static_outputs = []
    # A real capture executes nothing, so the effects of these calls are reverted.
    with torch.random.fork_rng([]):
        try:
            for recorder, function in zip(recorders, functions, strict=True):
                with recorder:
                    static_outputs.append(function())
        finally:
            for recorder in reversed(recorders):
                recorder.revert_writes()

    def replay_graph(recorder, static_output):
        recorder.replay_calls()
        return static_output

    return [partial(replay_graph, *graph) for graph in zip(recorders, static_outputs, strict=True)]


def use_native_dropout(monkeypatch):
    """The package's CPU dropout draws its bits with NumPy, which a recording does not see."""
    monkeypatch.setattr(pytorch_ops, "apply_dropout", torch.nn.functional.dropout)


def simulate_cuda(monkeypatch, native_dropout=True):
    if native_dropout:
        use_native_dropout(monkeypatch)
    monkeypatch.setattr(encoder_pass, "MIN_SPARSE_EMBEDDING_ROWS", torch.inf)  # CUDA's gradients are dense.
    monkeypatch.setattr(cuda_graphs, "create_graph_capturer", lambda device: capture_graphs)
