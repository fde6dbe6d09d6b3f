"""Each metric against a reference implementation or its definition."""

import math
from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from factories import DEV_PATH
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import pdist, squareform
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from sklearn.metrics import average_precision_score

from simcse_st import LabelEvaluator, SimCSEError, STSBEvaluator
from simcse_st.evaluation import bootstrap, classification, geometry
from simcse_st.evaluation.matching import compute_top1_hits
from simcse_st.similarity import normalize_embeddings


def build_distinct_texts(text_count):
    return [str(index) for index in range(text_count)]


def compute_all_metrics(embeddings, scores):
    """Return the STS, geometry and top-1 metrics of pairs that consist of the two halves of `embeddings`."""
    pair_count = len(scores)
    texts = build_distinct_texts(2 * pair_count)
    evaluator = STSBEvaluator(texts[:pair_count], texts[pair_count:], scores)
    return [
        *evaluator.evaluate_embeddings(embeddings).score.values.values(),
        *astuple(geometry.compute_cosine_statistics(embeddings)),
        *geometry.compute_singular_spectrum(embeddings),
        *compute_top1_hits(embeddings[:pair_count], embeddings[pair_count:]).astype(float),
    ]


def test_stsb_evaluator_matches_stock_evaluator_and_definitions(encoder_paths):
    model = SentenceTransformer(encoder_paths["bert"], device="cpu")
    table = pd.read_csv(DEV_PATH, sep="\t", quoting=3)
    columns = [table[name].tolist() for name in ("sentence1", "sentence2", "score")]
    embeddings1 = model.encode(columns[0], normalize_embeddings=True)
    embeddings2 = model.encode(columns[1], normalize_embeddings=True)
    squared_distances = pdist(np.vstack([embeddings1, embeddings2]), "sqeuclidean")
    expected = {
        "spearman": 100 * EmbeddingSimilarityEvaluator(*columns)(model)["spearman_cosine"],
        "alignment": ((embeddings1 - embeddings2) ** 2).sum(1)[table.score >= 4].mean(),
        "uniformity": math.log(np.exp(-2 * squared_distances).mean()),
    }
    assert STSBEvaluator(*columns)(model) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("scores", "message"),
    [([1], "have 2, 2 and 1"), ([1, math.nan], "include nan"), ([3, 3], r"they are \[3\.0\]")],
)
def test_stsb_evaluator_rejects_invalid_scores(scores, message):
    with pytest.raises(SimCSEError, match=message):
        STSBEvaluator(["a", "b"], ["c", "d"], scores)


@given(st.integers(0, 10**6))
@settings(max_examples=15)
def test_metrics_are_invariant_to_embedding_and_score_scale(seed):
    rng = np.random.default_rng(seed)
    embeddings = rng.normal(size=(40, 6))
    scores = rng.permutation(20) % 6
    expected = compute_all_metrics(embeddings, scores)
    assert compute_all_metrics(10 * embeddings, np.float32(scores / 5)) == pytest.approx(expected, abs=1e-5)


def test_geometry_in_blocks_matches_dense_computation(monkeypatch):
    monkeypatch.setattr(geometry, "_BLOCK_SIZE", 7)
    embeddings = np.random.default_rng(0).normal(0.5, size=(50, 9))
    cosines = 1 - pdist(embeddings, "cosine")
    expected_statistics = (math.log(np.exp(4 * cosines - 4).mean()), cosines.mean(), cosines.min(), cosines.max())
    assert astuple(geometry.compute_cosine_statistics(embeddings)) == pytest.approx(expected_statistics, abs=1e-5)
    singular_values = np.linalg.svd(normalize_embeddings(embeddings), compute_uv=False)
    np.testing.assert_allclose(geometry.compute_singular_spectrum(embeddings), singular_values / singular_values[0])
    expected_histogram, _ = np.histogram(cosines, 10, (-1, 1))
    assert geometry.compute_cosine_histogram(embeddings, 10).tolist() == expected_histogram.tolist()


def test_bootstrap_spearman_matches_scipy_on_each_resample():
    rng = np.random.default_rng(1)
    scores = rng.integers(0, 6, 60).astype(float)
    similarities = (scores + rng.normal(0, 2, 60)).round()
    resamples = np.random.default_rng(60).integers(60, size=(bootstrap.RESAMPLE_COUNT, 60))[:50]
    expected = [100 * stats.spearmanr(similarities[indices], scores[indices]).statistic for indices in resamples]
    samples = bootstrap.bootstrap_spearman(similarities, scores)
    np.testing.assert_allclose(samples[:50], expected)

    oracle_samples = bootstrap.bootstrap_spearman(scores, scores)
    repeated_samples = bootstrap.bootstrap_spearman(similarities, scores)
    assert bootstrap.compute_p_value(oracle_samples - samples) < 0.01
    assert bootstrap.compute_p_value(samples - repeated_samples) == 1


@given(st.integers(0, 10**6))
@settings(max_examples=10)
def test_label_evaluator_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = np.append(rng.integers(4, size=40), 4)  # the last class has one text, which is not a query
    embeddings = np.float32(rng.normal(size=(41, 5)) + np.eye(5)[labels])
    embeddings[1] = embeddings[0]  # a tie
    cosines = (1 - squareform(pdist(embeddings, "cosine"))).round(9)
    query_indices = [index for index in range(41) if (labels == labels[index]).sum() > 1]
    average_precisions = []
    top1_hits = []
    for index in query_indices:
        is_relevant = np.delete(labels == labels[index], index)
        similarities = np.delete(cosines[index], index)
        average_precisions.append(average_precision_score(is_relevant, similarities))
        top1_hits.append(is_relevant[similarities.argmax()])
    class_means = pd.Series(average_precisions).groupby(labels[query_indices]).mean()

    score = LabelEvaluator(build_distinct_texts(41), labels).evaluate_embeddings(embeddings).score
    assert score.map == pytest.approx(100 * class_means.mean(), abs=1e-3)
    assert score.accuracy == pytest.approx(100 * np.mean(top1_hits))
    assert score.texts == len(query_indices)


def test_label_evaluator_nmi_is_100_for_separated_classes_and_low_for_shuffled_labels():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 4
    texts = build_distinct_texts(200)
    embeddings = np.float32(np.eye(4)[labels] + rng.normal(0, 0.01, (200, 4)))
    assert LabelEvaluator(texts, labels).evaluate_embeddings(embeddings).score.nmi == pytest.approx(100)
    assert LabelEvaluator(texts, rng.permutation(labels)).evaluate_embeddings(embeddings).score.nmi < 10


def test_map_difference_interval_matches_sampling_deviation(monkeypatch):
    # k-means dominates the run time, and does not affect MAP.
    monkeypatch.setattr(classification.LabelEvaluator, "_compute_nmi", lambda self, embeddings: 0.0)
    rng = np.random.default_rng(0)
    differences = []
    standard_errors = []
    for _ in range(80):
        labels = rng.integers(4, size=80)
        embeddings = np.float32(rng.normal(size=(80, 6)) + 2 * np.eye(6)[labels])
        evaluator = LabelEvaluator(build_distinct_texts(80), labels)
        truncated_result = evaluator.evaluate_embeddings(embeddings[:, :4])
        difference = truncated_result.compute_difference(evaluator.evaluate_embeddings(embeddings))
        differences.append(difference.value)
        standard_errors.append(np.ptp(difference.interval) / (2 * 1.96))
    assert np.mean(standard_errors) == pytest.approx(np.std(differences), rel=0.2)
