"""The Triton kernels against PyTorch: on a GPU if there is one, and otherwise in Triton's interpreter."""

import copy
import os
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import transformers
from factories import ARCHITECTURES, REPOSITORY_ROOT, build_toy_model, load_run_weights
from packed_batches import build_training_loop
from torch.nn import functional

pytest.importorskip("triton")
if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
    pytest.skip("Triton needs Ampere or newer", allow_module_level=True)

from simcse_st import train
from simcse_st.kernels import triton_adamw, triton_layer_norm
from simcse_st.kernels.async_gradients import GradientBuffer, SideStreams
from simcse_st.kernels.triton_adamw import MultiTensorAdamW
from simcse_st.kernels.triton_attention import ShortRowAttention
from simcse_st.kernels.triton_layer_norm import DropoutAddLayerNorm
from simcse_st.packing.checks import check_packing
from simcse_st.training import code_paths
from simcse_st.training.fused import step_runner
from simcse_st.training.fused.weights_factory import create_compute_weights

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
HALF_DTYPES = [torch.float16, torch.bfloat16] if torch.cuda.is_available() else [torch.float16]  # NumPy has no bf16.


@pytest.fixture
def large_interpreter_blocks(monkeypatch):
    """The interpreter's time grows with the number of programs. The tests of single kernels use the real sizes."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(triton_layer_norm, "BLOCK_ROWS", 256)
        monkeypatch.setattr(triton_adamw, "BLOCK_SIZE", 2048)


def create_random_tensor(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_()


def assert_close_in_norm(actual_tensors, expected_tensors, dtype):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        error = (actual.double() - expected.double()).norm()
        assert error <= 2 * torch.finfo(dtype).eps * expected.double().norm()


def assert_valid_dropout_mask(keep_mask, dropout_p):
    """The mask has the right density, and its rows and columns do not repeat."""
    assert keep_mask.float().mean().item() == pytest.approx(1 - dropout_p, abs=0.03)
    if dropout_p:
        rows = keep_mask.flatten(0, -2)
        assert len(rows.unique(dim=0)) > 0.99 * len(rows)
        assert len(rows.T.unique(dim=0)) > 0.9 * len(rows.T)


def check_triton_packing(model):
    create_weights = partial(create_compute_weights, triton=True)
    return check_packing(model, torch.float16, create_weights=create_weights, static=True, triton=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("head_dim", "dropout_p"), [(64, 0.0), (64, 0.3), (16, 0.3)])
def test_attention_output_and_gradients_match_reference(dtype, head_dim, dropout_p):
    row_count = 2
    head_count = 3
    width = 64
    scale = 0.2

    def run_seeded_attention(qkv, attention_mask):
        torch.manual_seed(1)
        return ShortRowAttention.apply(qkv, attention_mask, scale, dropout_p)

    segment_ids = torch.randint(5, (row_count, width), device=DEVICE).sort().values
    attention_mask = (segment_ids[:, None, :, None] == segment_ids[:, None, None, :]).log().to(dtype)
    # With uniform attention, and columns of the identity matrix as values, the output reveals the dropout mask.
    probe_outputs = []
    for identity_columns in torch.eye(width).split(head_dim, 1):
        probe_qkv = torch.zeros(row_count, width, 3, head_count, head_dim, device=DEVICE, dtype=dtype)
        probe_qkv[:, :, 2] = identity_columns[:, None]
        probe_outputs.append(run_seeded_attention(probe_qkv, torch.zeros_like(attention_mask)))
    keep_mask = torch.cat(probe_outputs, -1).transpose(1, 2) > 0
    assert_valid_dropout_mask(keep_mask, dropout_p)

    qkv = create_random_tensor(row_count, width, 3, head_count, head_dim, dtype=dtype)
    grad_output = create_random_tensor(row_count, width, head_count, head_dim, dtype=dtype)
    query, key, value = qkv.double().permute(2, 0, 3, 1, 4)
    attention_probs = (scale * query @ key.mT + attention_mask).softmax(-1)
    expected = ((attention_probs * keep_mask / (1 - dropout_p)) @ value).transpose(1, 2)
    actual = run_seeded_attention(qkv, attention_mask)
    actual_gradients = torch.autograd.grad(actual, qkv, grad_output)[0].unbind(2)
    expected_gradients = torch.autograd.grad(expected, qkv, grad_output)[0].unbind(2)
    assert_close_in_norm([actual, *actual_gradients], [expected, *expected_gradients], dtype)
    unseeded_output = ShortRowAttention.apply(qkv, attention_mask, scale, dropout_p)
    assert torch.equal(actual, unseeded_output) == (dropout_p == 0)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("token_count", "hidden_size", "dropout_p"), [(37, 768, 0.0), (37, 768, 0.3), (61, 100, 0.3)])
def test_layer_norm_output_and_gradients_match_reference(dtype, token_count, hidden_size, dropout_p):
    streams = SideStreams(DEVICE)

    def run_seeded_layer_norm(inputs, residual, weight, bias):
        torch.manual_seed(1)
        gradient_buffer = GradientBuffer([weight, bias], streams)
        return DropoutAddLayerNorm.apply(inputs, residual, dropout_p, 1e-5, gradient_buffer, weight, bias)

    ones = torch.ones(token_count, hidden_size, device=DEVICE, dtype=dtype)
    zeros = torch.zeros_like(ones)
    keep_mask = run_seeded_layer_norm(ones, zeros, ones[0], zeros[0]) > -0.5
    assert_valid_dropout_mask(keep_mask, dropout_p)

    inputs = create_random_tensor(token_count, hidden_size, dtype=dtype)
    residual = create_random_tensor(token_count, hidden_size, dtype=dtype)
    weight = create_random_tensor(hidden_size, dtype=dtype)
    bias = create_random_tensor(hidden_size, dtype=dtype)
    leaves = [inputs, residual, weight, bias]
    hidden_states = inputs * keep_mask.double() / (1 - dropout_p) + residual
    expected = functional.layer_norm(hidden_states, [hidden_size], weight.double(), bias.double(), 1e-5)
    actual = run_seeded_layer_norm(*leaves)
    grad_output = create_random_tensor(token_count, hidden_size, dtype=dtype)
    actual_gradients = torch.autograd.grad(actual, leaves, grad_output)
    expected_gradients = torch.autograd.grad(expected, leaves, grad_output)
    streams.wait_for_writes()
    assert_close_in_norm([actual, *actual_gradients], [expected, *expected_gradients], dtype)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("shapes", "is_summed"), [([(70, 64), (64,)], False), ([(3, 701), (5,)], True)])
def test_adamw_matches_pytorch_and_ignores_skipped_steps(dtype, shapes, is_summed):
    expected_weights = [create_random_tensor(*shape, dtype=torch.float32) for shape in shapes]
    optimizer = torch.optim.AdamW(expected_weights, lr=0.01, weight_decay=0.1)
    weights = [weight.detach().clone() for weight in expected_weights]
    states = [{"step": weight.new_zeros(()), "exp_avg": 0 * weight, "exp_avg_sq": 0 * weight} for weight in weights]
    gradients = [weight.to(torch.float32 if is_summed else dtype, copy=True) for weight in weights]
    half_weights = [weight.to(dtype) for weight in weights]
    apply_update = MultiTensorAdamW(list(zip(weights, states, gradients, half_weights, strict=True)))
    for skip_update in (0, 1, 0, 0):
        for expected_weight, gradient in zip(expected_weights, gradients, strict=True):
            expected_weight.grad = gradient.normal_().float() / 8
            if skip_update:
                gradient.fill_(torch.inf)
        apply_update(optimizer.param_groups[0], *torch.tensor([0.01, 8, skip_update], device=DEVICE))
        if not skip_update:
            optimizer.step()
        torch.testing.assert_close(weights, expected_weights)
        torch.testing.assert_close(half_weights, [weight.to(dtype) for weight in weights], rtol=0, atol=0)
    torch.testing.assert_close(states, [optimizer.state[weight] for weight in expected_weights], check_device=False)


@pytest.mark.usefixtures("large_interpreter_blocks")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_check_packing_passes_for_each_architecture(encoder_paths, architecture, monkeypatch):
    attention_spy = Mock(wraps=ShortRowAttention.apply)
    monkeypatch.setattr(ShortRowAttention, "apply", attention_spy)
    assert check_triton_packing(build_toy_model(encoder_paths[architecture], device=DEVICE)) is None
    # ModernBERT's rotary embedding makes new queries, which are not views of the fused QKV tensor.
    assert attention_spy.call_count == (0 if architecture == "modernbert" else 2)


@pytest.mark.usefixtures("large_interpreter_blocks")
@pytest.mark.parametrize("case", ["bert", "shared layers", "frozen layer"])
def test_fused_step_gradients_match_without_triton(encoder_paths, case):
    model = build_toy_model(encoder_paths["bert"], "mean", device=DEVICE)
    if case == "shared layers":
        sizes = {"hidden_size": 32, "embedding_size": 16, "num_attention_heads": 2, "intermediate_size": 64}
        config = transformers.AlbertConfig(vocab_size=3000, num_hidden_layers=3, initializer_range=0.2, **sizes)
        model[0].model = transformers.AlbertModel(config).to(DEVICE)
    elif case == "frozen layer":
        model[0].model.encoder.layer[1].requires_grad_(False)

    def run_two_steps(triton):
        loop = build_training_loop(copy.deepcopy(model), torch.float16, triton)
        grad_norms = [loop.train_on_batch(loop.batch)[1] for _ in range(2)]
        exp_avgs = [state["exp_avg"].flatten() for state in loop.update.optimizer.state.values()]
        return grad_norms, torch.cat(exp_avgs)

    expected_grad_norms, expected_exp_avg = run_two_steps(triton=False)
    grad_norms, exp_avg = run_two_steps(triton=True)
    assert grad_norms == pytest.approx(expected_grad_norms, rel=0.05)
    assert (exp_avg - expected_exp_avg).norm() < 0.05 * expected_exp_avg.norm()


@pytest.mark.usefixtures("large_interpreter_blocks")
def test_triton_weights_track_updates_and_external_changes(encoder_paths):
    model = build_toy_model(encoder_paths["bert"], dropout=0.1, device=DEVICE)
    loop = build_training_loop(model, torch.float16, triton=True, on_graph_failure=pytest.fail)
    weights = loop.update.weights

    def count_stale_copies():
        pairs = weights.managed_weights.items()
        return sum(not torch.equal(master_weight.half(), half_weight) for master_weight, half_weight in pairs)

    loop.train_on_batch(loop.batch)
    assert count_stale_copies() == 0
    model[0].model.encoder.layer[0].output.dense.weight.detach().mul_(2)
    assert count_stale_copies() == 1
    weights.refresh_copies(are_managed_copies_current=True)
    assert count_stale_copies() == 0


def test_check_packing_detects_faulty_adamw_kernel(encoder_paths, monkeypatch):
    monkeypatch.setattr(MultiTensorAdamW, "__call__", lambda *args, **kwargs: None)
    reason = check_triton_packing(build_toy_model(encoder_paths["bert"], device=DEVICE))
    assert "differs from torch.optim.AdamW" in reason


@pytest.mark.usefixtures("large_interpreter_blocks")
def test_train_with_triton_matches_plain_path(fast_train_kwargs, toy_data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(code_paths, "_supports_triton", lambda args: True)
    for module in (code_paths, step_runner):  # The Trainer rejects fp16 on a CPU.
        monkeypatch.setattr(module, "get_compute_dtype", lambda args: torch.float16)
    train_kwargs = fast_train_kwargs | {
        "train": toy_data_directory / "nli.jsonl",
        "dev": "none",
        "test": "none",
        "dropout": 0,
        "max_steps": 3,
        "device": "auto",
    }

    def train_weights(path, learning_rate):
        run = train("sup-robust", **train_kwargs | {"learning_rate": learning_rate}, path=path, out=tmp_path / path).run
        assert (run.code_path, run.code_path_notes) == (path, [])
        return load_run_weights(tmp_path / path)

    actual = train_weights("graphs", 1e-3)
    expected = train_weights("plain", 1e-3)
    initial = train_weights("packed", 1e-9)
    assert (actual - expected).abs().mean() < 0.05 * (expected - initial).abs().mean()


def test_kernels_compile_for_ampere_and_hopper(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path)
    command = [sys.executable, REPOSITORY_ROOT / "tests/helpers/compile_kernels.py"]
    output = subprocess.check_output(command, env=environment, text=True)
    shared_memory_bytes = [int(line) for line in output.split()]
    assert len(shared_memory_bytes) == 10
    assert max(shared_memory_bytes) <= 99 * 1024  # the limit of a consumer GPU
