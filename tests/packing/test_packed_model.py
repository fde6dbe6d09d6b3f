"""The packed path and its CPU kernels, compared with the padded path."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from factories import ARCHITECTURES, SENTENCES, build_toy_model, load_run_weights
from hypothesis import given
from hypothesis import strategies as st
from packed_batches import LAYOUT_NAMES, build_batch, compute_loss_and_gradient, pack_batch

import simcse_st
from simcse_st.kernels import pytorch_ops
from simcse_st.packing import packed_model
from simcse_st.packing.batch_layout import STATIC_TOKEN_MULTIPLES, BatchLayout
from simcse_st.packing.chunking import pack_chunks
from simcse_st.packing.packed_model import PackedModel
from simcse_st.tokenization.sequences import TokenSequences

TRIPLETS = {
    "anchor": SENTENCES[:8],
    "positive": SENTENCES[8:16],
    "negative": [SENTENCES[20 + index] if index % 2 else "" for index in range(8)],
}
REQUIRES_ONEDNN = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")


def patch_onednn(monkeypatch, enabled):
    """Force oneDNN on or off, and return a spy on its operator."""
    if enabled:
        assert pytorch_ops._has_onednn()  # this build has oneDNN, so a failed probe means that the operator has changed
    spy = Mock(wraps=pytorch_ops._run_onednn_linear)
    monkeypatch.setattr(pytorch_ops, "_has_onednn", lambda: enabled)
    monkeypatch.setattr(pytorch_ops, "_is_mkl_slow", lambda: True)
    monkeypatch.setattr(pytorch_ops, "_run_onednn_linear", spy)
    return spy


@given(st.lists(st.integers(0, 90), min_size=1, max_size=60), st.booleans(), st.sampled_from([0, 64, np.inf]))
def test_pack_batch_keeps_sequences_intact_and_disjoint(lengths, static, max_row_width):
    sequences = TokenSequences(np.arange(1, sum(lengths) + 1), np.array(lengths))
    layout = BatchLayout(0, range(2, 200), pooled_token_index=None, max_row_width=max_row_width)
    batch = {name: np.asarray(value) for name, value in layout.pack_batch(sequences, static=static).items()}
    width = batch["input_ids"].shape[1]
    assert np.count_nonzero(batch["input_ids"]) == sum(lengths)
    for index, length in enumerate(lengths):
        slots = batch["token_slots"][index][batch["attention_mask"][index] == 1]
        assert batch["input_ids"].ravel()[slots].tolist() == sequences.select_sequences(np.array([index])).ids.tolist()
        assert batch["position_ids"].ravel()[slots].tolist() == list(range(2, 2 + length))
        assert np.flatnonzero(batch["segment_ids"] == index).tolist() == slots.tolist()
        assert len(set(slots // width)) <= 1
    assert ("cu_seqlens" in batch) == (max(1, *lengths) > max_row_width)
    if "cu_seqlens" in batch:
        covered_lengths = np.diff(batch["cu_seqlens"])
        assert covered_lengths[: len(lengths)].tolist() == lengths
        assert covered_lengths.sum() == width
        assert 0 <= covered_lengths.min() <= covered_lengths.max() <= batch["max_length"]


@given(st.lists(st.integers(1, 90), min_size=1, max_size=60), st.booleans(), st.sampled_from([40, 200, np.inf]))
def test_pack_chunks_respects_token_budget_and_locates_each_sequence(lengths, static, token_budget):
    sequences = TokenSequences(np.arange(1, sum(lengths) + 1), np.array(lengths))
    layout = BatchLayout(0, range(200), pooled_token_index=0, max_row_width=32)
    chunks, output_indices = pack_chunks(layout, sequences, 0, token_budget, static=static)
    first_ids = torch.cat([chunk["input_ids"].flatten()[chunk["token_slots"][:, 0]] for chunk in chunks])
    assert first_ids[output_indices].tolist() == (sequences.starts + 1).tolist()
    for chunk in chunks:
        assert chunk["input_ids"].count_nonzero() <= token_budget or chunk["segment_ids"].max() == 0


def test_static_chunks_have_few_shapes():
    rng = np.random.default_rng(0)
    layout = BatchLayout(0, range(512), None, max_row_width=0, static_token_multiple=STATIC_TOKEN_MULTIPLES["cpu"])
    token_counts = set()
    for _ in range(100):
        lengths = rng.integers(3, 300, rng.integers(2, 64))
        chunks, _ = pack_chunks(layout, TokenSequences(np.ones(lengths.sum()), lengths), 0, 1024, static=True)
        token_counts |= {chunk["input_ids"].numel() for chunk in chunks}
    assert len(token_counts) <= 1024 // STATIC_TOKEN_MULTIPLES["cpu"]


def test_pack_batch_rounds_width_up_to_tile_size():
    sequences = TokenSequences(np.arange(100), np.array([70, 20, 10]))
    layout = BatchLayout(pad_token_id=0, position_range=range(200), pooled_token_index=None, tile_size=64)
    assert layout.pack_batch(sequences)["input_ids"].shape == (1, 128)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("mode", "head", "views", "columns"),
    [
        ("cls_mlp", None, "dropout", {"text": SENTENCES[:8]}),
        ("mean", "batchnorm", "altered", TRIPLETS),
        ("mask", "mlp", "altered-in-order", {"text": SENTENCES[:8]}),
        ("first_last", None, "dropout", TRIPLETS),
        ("max", None, "dropout", TRIPLETS),
    ],
)
def test_packed_model_matches_padded_loss_and_gradients(encoder_paths, architecture, mode, head, views, columns):
    model = build_toy_model(encoder_paths[architecture], mode, head).train()
    batch = build_batch(model, columns, views)
    expected_loss, expected_gradient = compute_loss_and_gradient(model, batch)
    for layout_name in LAYOUT_NAMES:
        actual_loss, actual_gradient = compute_loss_and_gradient(model, batch, layout_name)
        assert actual_loss == pytest.approx(expected_loss, rel=1e-4)
        assert (actual_gradient - expected_gradient).norm() < 2e-3 * expected_gradient.norm()


@pytest.mark.parametrize("layout_name", ["rows", "flat"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_model_applies_attention_dropout(encoder_paths, architecture, layout_name):
    attention_dropout_names = ("attention.self.dropout", "attention.dropout")
    for dropout_rate in (0.0, 0.1):
        model = build_toy_model(encoder_paths[architecture], "cls", dropout=dropout_rate).train()
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Dropout) and not name.endswith(attention_dropout_names):
                module.p = 0.0
        batch = pack_batch(model, build_batch(model, {"text": SENTENCES[:8]}), layout_name)
        embeddings = PackedModel(model).train()(batch.chunks[0])["sentence_embedding"]
        first_view, second_view = embeddings[batch.output_indices].chunk(2)
        is_different = (first_view - second_view).abs().amax(1) > 1e-5
        assert is_different.tolist() == [dropout_rate > 0] * 8


def test_train_gives_same_weights_on_every_code_path(fast_train_kwargs, tmp_path):
    train_kwargs = fast_train_kwargs | {"dropout": 0, "dev": "none", "test": "none", "weight_decay": 0.1, "warmup": 0.3}
    for code_path in ("plain", "packed", "graphs"):
        run = simcse_st.train("robust", **train_kwargs, path=code_path, out=tmp_path / code_path).run
        assert (run.code_path, run.code_path_notes) == (code_path, [])
        assert (load_run_weights(tmp_path / code_path) - load_run_weights(tmp_path / "plain")).abs().mean() < 2e-6


def test_train_falls_back_to_plain_path_on_packing_mismatch(fast_train_kwargs, tmp_path, monkeypatch):
    build_mask = packed_model._build_block_diagonal_mask

    def build_full_attention_mask(segment_ids, dtype, causal):
        return build_mask(torch.zeros_like(segment_ids), dtype, causal=False)

    monkeypatch.setattr(packed_model, "_build_block_diagonal_mask", build_full_attention_mask)
    run = simcse_st.train(**fast_train_kwargs | {"dev": "none", "test": "none"}, out=tmp_path).run
    assert run.code_path == "plain"
    assert "differ from the plain path's" in run.code_path_notes[0]


def test_dropout_preserves_rate_mean_and_backward_mask():
    torch.manual_seed(0)
    inputs = torch.ones(200_001, requires_grad=True)
    outputs = pytorch_ops.apply_dropout(inputs, 0.15)
    outputs.sum().backward()
    assert (outputs == 0).float().mean().item() == pytest.approx(0.15, abs=0.004)
    assert outputs.mean().item() == pytest.approx(1, abs=0.005)
    assert torch.equal(inputs.grad, outputs)
    assert not torch.equal(outputs, pytorch_ops.apply_dropout(inputs, 0.15))


@pytest.mark.parametrize(
    ("cpu_name", "capability", "expected"),
    [("AMD EPYC", "AVX512", True), ("AMD EPYC", "AVX2", False), ("Intel Xeon", "AVX512", False)],
)
def test_mkl_is_replaced_only_on_amd_with_avx512(monkeypatch, cpu_name, capability, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu_name}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert pytorch_ops._is_mkl_slow.__wrapped__() is expected


@pytest.mark.parametrize("has_onednn", [pytest.param(True, marks=REQUIRES_ONEDNN), False])
def test_linear_matches_pytorch_values_and_gradients(monkeypatch, has_onednn):
    onednn_spy = patch_onednn(monkeypatch, has_onednn)
    torch.manual_seed(0)
    inputs = torch.randn(3, 5, 7, requires_grad=True)
    weight = torch.randn(4, 7, requires_grad=True)
    bias = torch.randn(4, requires_grad=True)
    actual = pytorch_ops.apply_linear(inputs, weight, bias)
    expected = inputs @ weight.T + bias
    torch.testing.assert_close(actual, expected)
    actual_gradients = torch.autograd.grad(actual.sin().sum(), [inputs, weight, bias])
    expected_gradients = torch.autograd.grad(expected.sin().sum(), [inputs, weight, bias])
    torch.testing.assert_close(actual_gradients, expected_gradients)
    # One call each for the output, the input gradient and the weight gradient.
    assert onednn_spy.call_count == (3 if has_onednn else 0)


@pytest.mark.parametrize("has_onednn", [pytest.param(True, marks=REQUIRES_ONEDNN), False])
def test_linear_gelu_computes_exact_gelu(monkeypatch, has_onednn):
    onednn_spy = patch_onednn(monkeypatch, has_onednn)
    torch.manual_seed(0)
    layer = torch.nn.Linear(7, 4)
    inputs = 4 * torch.randn(3, 5, 7)
    with torch.no_grad():
        preactivations = inputs @ layer.weight.T + layer.bias
        expected = preactivations * torch.special.ndtr(preactivations)
        torch.testing.assert_close(pytorch_ops.apply_linear_gelu(layer, inputs), expected)
    assert onednn_spy.call_count == (1 if has_onednn else 0)
