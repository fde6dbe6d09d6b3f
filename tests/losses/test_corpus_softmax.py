"""`CorpusSoftmaxLoss` against PyTorch's cross-entropy over a dense target."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from simcse_st.losses.corpus_softmax import CorpusSoftmaxLoss


class IdentityModel(torch.nn.Module):
    similarity_fn_name = "cosine"

    def forward(self, features):
        return features


def build_problem(seed, passage_count, query_count=4):
    torch.manual_seed(seed)
    candidates = torch.rand(query_count, passage_count).argsort()[:, :3]
    return torch.randn(passage_count, 8), candidates, torch.rand(query_count, 3).softmax(1), torch.randn(query_count, 8)


def compute_logits(queries, passages):
    return functional.cosine_similarity(queries[:, None], passages[None, :, : queries.shape[1]], dim=2) / 0.05


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(3, 40), st.integers(2, 8))
def test_loss_equals_dense_cross_entropy_at_any_dimension(seed, passage_count, dimension):
    passages, candidates, targets, queries = build_problem(seed, passage_count)
    labels = torch.tensor([2, 0, 3, 2])
    queries = queries[:, :dimension]
    dense_targets = torch.zeros(4, passage_count).scatter(1, candidates, targets)
    expected = functional.cross_entropy(compute_logits(queries, passages), dense_targets[labels])
    actual = CorpusSoftmaxLoss(IdentityModel(), passages, candidates, targets)(
        [{"sentence_embedding": queries}], labels
    )
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(31, 40))
def test_sampled_denominator_is_unbiased_over_the_offsets(seed, passage_count):
    passages, candidates, targets, queries = build_problem(seed, passage_count, query_count=1)
    loss = CorpusSoftmaxLoss(
        IdentityModel(), passages, candidates.repeat(4, 1), targets.repeat(4, 1), max_sample_size=10
    )
    logits = compute_logits(queries, passages)
    target_term = (logits.gather(1, candidates) * targets).sum()
    losses = torch.stack([loss([{"sentence_embedding": queries}], torch.tensor([label])) for label in range(4)])
    assert (losses + target_term).exp().mean().item() == pytest.approx(logits.exp().sum().item(), rel=1e-3)
