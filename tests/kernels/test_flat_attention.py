"""Attention over a flat row, compared with its formula on each sequence alone."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from simcse_st.kernels import flat_attention
from simcse_st.kernels.attention_masks import FlatMask
from simcse_st.kernels.flat_attention import compute_flat_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALE = 0.3


def build_mask(lengths, is_causal=False, window_size=None):
    cu_seqlens = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    return FlatMask(cu_seqlens, max(lengths), is_causal, window_size)


def compute_reference(query, key, value, lengths, is_causal, window_size):
    outputs = []
    for queries, keys, values in zip(*(tensor.double().split(lengths) for tensor in (query, key, value)), strict=True):
        distances = torch.arange(len(keys), device=DEVICE)[:, None] - torch.arange(len(keys), device=DEVICE)
        is_blocked = (distances.abs() > (window_size or torch.inf)) | ((distances < 0) & is_causal)
        keys, values = (tensor.repeat_interleave(2, 1) for tensor in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries, keys).masked_fill(is_blocked, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", (SCALE * scores).softmax(-1), values))
    return torch.cat(outputs)


@given(
    st.lists(st.sampled_from([0, 1, 7, 7, 64, 65, 150]), min_size=1, max_size=5).filter(any),
    st.booleans(),
    st.sampled_from([None, 3, 40, 64]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_output_and_gradients_match_formula(lengths, is_causal, window_size, dtype):
    torch.manual_seed(0)
    inputs = torch.randn(sum(lengths), 8, 8, device=DEVICE).to(dtype).requires_grad_()
    query, key, value = inputs.split([4, 2, 2], dim=1)
    actual = compute_flat_attention(query, key, value, build_mask(lengths, is_causal, window_size), SCALE, 0.0)
    expected = compute_reference(query, key, value, lengths, is_causal, window_size)
    grad_output = torch.randn_like(actual)
    (actual_gradient,) = torch.autograd.grad(actual, inputs, grad_output, retain_graph=True)
    (expected_gradient,) = torch.autograd.grad(expected, inputs, grad_output.double())
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    assert (actual - expected).norm() < tolerance * expected.norm()
    assert (actual_gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


@pytest.mark.parametrize(
    ("max_stored_length", "is_causal", "window_size"), [(1024, False, None), (48, True, None), (1024, False, 8)]
)
def test_backward_pass_reuses_forward_dropout_mask(monkeypatch, max_stored_length, is_causal, window_size):
    """With the identity as values, the output is the attention matrix after dropout, which reveals the mask."""
    monkeypatch.setattr(flat_attention, "MAX_STORED_LENGTH", max_stored_length)
    torch.manual_seed(0)
    length = 160
    query = torch.randn(length, 2, length, device=DEVICE).div(8).requires_grad_()
    key = torch.randn(length, 1, length, device=DEVICE, requires_grad=True)
    value = torch.eye(length, device=DEVICE)[:, None].requires_grad_()
    output = compute_flat_attention(query, key, value, build_mask([length], is_causal, window_size), SCALE, 0.3)
    probabilities = compute_reference(query, key, value.detach(), [length], is_causal, window_size).float()
    is_kept = output > 0
    assert is_kept.sum() / (probabilities > 0).sum() == pytest.approx(0.7, abs=0.04)
    expected = (probabilities * is_kept / 0.7) @ value[:, 0]
    grad_output = torch.randn_like(output)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(tensor, [query, key, value], grad_output) for tensor in (output, expected)
    )
    torch.testing.assert_close([output, *actual_gradients], [expected, *expected_gradients], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("dropout_p", "window_size"), [(0.0, None), (0.1, None), (0.0, 16)])
def test_saved_activations_grow_linearly_with_length(monkeypatch, dropout_p, window_size):
    monkeypatch.setattr(flat_attention, "MAX_STORED_LENGTH", 128)

    def count_saved_bytes(length):
        storage_sizes = {}

        def record_tensor(tensor):
            storage_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        inputs = torch.randn(length + 10, 1, 8, device=DEVICE, requires_grad=True)
        mask = build_mask([length, 10], window_size=window_size)
        with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            compute_flat_attention(inputs, inputs, inputs, mask, SCALE, dropout_p)
        return sum(storage_sizes.values())

    assert count_saved_bytes(1024) < 4.5 * count_saved_bytes(256)
