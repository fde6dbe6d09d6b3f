"""Each loss, compared with a reference implementation that iterates over rows."""

import math

import numpy as np
import pytest
import torch
from factories import HIDDEN_SIZE, SENTENCES, build_toy_model
from scipy.special import log_softmax, softmax
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from simcse_st import ClipLoss, SimCSELoss
from simcse_st.losses.sbert import SentenceBertLoss
from simcse_st.losses.simcse import DistilLoss
from simcse_st.modules.heads import BatchNormHead, PairClassifier

ANCHORS = SENTENCES[:4]
POSITIVES = SENTENCES[4:8]
NEGATIVES = SENTENCES[8:12]
COLUMNS_WITH_DUPLICATES = [
    [ANCHORS[0], ANCHORS[0], ANCHORS[1], ANCHORS[2]],
    [POSITIVES[0], POSITIVES[1], POSITIVES[1], ANCHORS[0]],
    [POSITIVES[0], ANCHORS[1], "", NEGATIVES[0]],
]


@pytest.fixture
def model(encoder_paths):
    return build_toy_model(encoder_paths["bert"], "mean")


def compute_loss(loss_module, *columns, labels=None):
    return loss_module([loss_module.model.preprocess(column) for column in columns], labels)


def compute_cosine(model, first_text, second_text):
    return float(np.dot(*model.encode([first_text, second_text], normalize_embeddings=True)))


def compute_reference_loss(model, anchors, positives, negatives=(), hard_negative_weight=1.0, temperature=0.05):
    total_loss = 0.0
    for row_index, (anchor, positive) in enumerate(zip(anchors, positives, strict=True)):
        weighted_candidates = [(1, text) for index, text in enumerate(positives) if anchors[index] != anchor]
        for index, text in enumerate(negatives):
            if text:
                weighted_candidates.append((hard_negative_weight if index == row_index else 1, text))
        numerator = math.exp(compute_cosine(model, anchor, positive) / temperature)
        denominator = numerator
        for weight, text in weighted_candidates:
            if text not in (anchor, positive):
                denominator += weight * math.exp(compute_cosine(model, anchor, text) / temperature)
        total_loss -= math.log(numerator / denominator)
    return total_loss / len(anchors)


@pytest.mark.parametrize(
    ("columns", "weight"),
    [
        ([ANCHORS, POSITIVES], 1),
        ([ANCHORS, POSITIVES, NEGATIVES], 1),
        ([ANCHORS, POSITIVES, [NEGATIVES[0], "", "", NEGATIVES[3]]], 3),
        ([ANCHORS, POSITIVES, [""] * 4], 1),
        (COLUMNS_WITH_DUPLICATES, 2),
    ],
)
def test_simcse_loss_matches_reference(model, columns, weight):
    actual = compute_loss(SimCSELoss(model, hard_negative_weight=weight), *columns).item()
    assert actual == pytest.approx(compute_reference_loss(model, *columns, hard_negative_weight=weight), rel=1e-3)


def test_simcse_loss_excludes_duplicates_from_negatives(model):
    texts = [ANCHORS[0], ANCHORS[1], ANCHORS[0], ANCHORS[2]]
    expected = compute_reference_loss(model, texts, texts, temperature=0.2)
    assert compute_loss(SimCSELoss(model, temperature=0.2), texts).item() == pytest.approx(expected, rel=1e-4)
    assert compute_loss(SimCSELoss(model), [ANCHORS[0]] * 4).item() == 0


def test_simcse_loss_matches_stock_loss(model):
    expected = compute_loss(MultipleNegativesRankingLoss(model, scale=20), ANCHORS, POSITIVES, NEGATIVES)
    torch.testing.assert_close(compute_loss(SimCSELoss(model), ANCHORS, POSITIVES, NEGATIVES), expected)


def test_simcse_loss_encodes_both_views_in_one_pass_and_returns_fp32(model):
    batch_sizes = []
    model[0].register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output["input_ids"])))
    with torch.autocast("cpu", torch.bfloat16):
        assert compute_loss(SimCSELoss(model), ANCHORS).dtype == torch.float32
    assert batch_sizes == [8]


@pytest.mark.parametrize("head", ["mlp", "batchnorm"])
def test_gradient_cache_matches_full_batch_gradients(encoder_paths, head):
    def compute_loss_and_gradients(mini_batch_size):
        model = build_toy_model(encoder_paths["bert"], "cls", head).train()
        negatives = [NEGATIVES[0], "", NEGATIVES[2], ""]
        loss = compute_loss(SimCSELoss(model, mini_batch_size=mini_batch_size), ANCHORS, POSITIVES, negatives)
        (7 * loss).backward()  # simulates loss scaling
        gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
        return loss.detach(), gradients

    torch.testing.assert_close(compute_loss_and_gradients(None), compute_loss_and_gradients(3), atol=1e-3, rtol=1e-3)


def test_batch_norm_head_matches_pytorch_on_valid_rows():
    torch.manual_seed(0)
    head = BatchNormHead(8)
    embeddings = torch.randn(10, 8)
    valid_mask = torch.arange(10) % 3 > 0
    reference_head = torch.nn.Sequential(
        head.widen, torch.nn.BatchNorm1d(16), torch.nn.ReLU(), head.narrow, torch.nn.BatchNorm1d(8, affine=False)
    )
    torch.testing.assert_close(head(embeddings, valid_mask)[valid_mask], reference_head(embeddings[valid_mask]))


def test_distil_loss_adds_cross_entropy_to_mean_teacher_similarity(model):
    # [teacher_count, row_count, dimension]
    teacher_embeddings = torch.nn.functional.normalize(torch.randn(2, 9, 5, generator=torch.manual_seed(0)), dim=2)
    row_indices = [7, 2, 4, 0]
    batch_embeddings = teacher_embeddings[:, row_indices]
    teacher_similarities = (batch_embeddings @ batch_embeddings.mT).mean(0).numpy()
    expected = compute_reference_loss(model, ANCHORS, ANCHORS)
    for anchor_index, anchor in enumerate(ANCHORS):
        negative_indices = [index for index in range(4) if index != anchor_index]
        student_logits = [compute_cosine(model, anchor, ANCHORS[index]) / 0.05 for index in negative_indices]
        teacher_probs = softmax(teacher_similarities[anchor_index, negative_indices] / 0.025)
        expected -= teacher_probs @ log_softmax(student_logits) / 4
    loss_module = DistilLoss(model, torch.cat(list(teacher_embeddings), dim=1))
    actual = compute_loss(loss_module, ANCHORS, labels=torch.tensor(row_indices))
    assert actual.item() == pytest.approx(expected, rel=1e-3)


def test_clip_loss_is_symmetric_and_clamps_logit_scale(model):
    loss_module = ClipLoss(model)
    anchor_loss = compute_reference_loss(model, ANCHORS, POSITIVES, temperature=0.07)
    positive_loss = compute_reference_loss(model, POSITIVES, ANCHORS, temperature=0.07)
    expected = (anchor_loss + positive_loss) / 2
    assert compute_loss(loss_module, ANCHORS, POSITIVES).item() == pytest.approx(expected, rel=1e-4)

    learned_temperature = model[-1]
    learned_temperature.bias.data.fill_(9)
    compute_loss(loss_module, ANCHORS, POSITIVES).backward()
    assert learned_temperature.get_logit_scale().item() == pytest.approx(100)
    assert learned_temperature.bias.grad != 0


def test_sentence_bert_loss_without_classifier_is_cosine_mse(model):
    target_scores = [0.1, 0.9, 0.5, 0.0]
    squared_errors = [
        (compute_cosine(model, anchor, positive) - score) ** 2
        for anchor, positive, score in zip(ANCHORS, POSITIVES, target_scores, strict=True)
    ]
    actual = compute_loss(SentenceBertLoss(model), ANCHORS, POSITIVES, labels=torch.tensor(target_scores))
    assert actual.item() == pytest.approx(np.mean(squared_errors), rel=1e-4)


def test_sentence_bert_loss_with_classifier_is_cross_entropy(model):
    classifier = PairClassifier(HIDDEN_SIZE)
    model.append(classifier)
    labels = [0, 2, 1, 0]
    first_embeddings = model.encode(ANCHORS)
    second_embeddings = model.encode(POSITIVES)
    features = np.hstack([first_embeddings, second_embeddings, abs(first_embeddings - second_embeddings)])
    logits = features @ classifier.linear.weight.data.numpy().T + classifier.linear.bias.data.numpy()
    expected = -log_softmax(logits, axis=1)[range(4), labels].mean()
    actual = compute_loss(SentenceBertLoss(model), ANCHORS, POSITIVES, labels=torch.tensor(labels))
    assert actual.item() == pytest.approx(expected, rel=1e-4)
