"""Clusters and their keywords, on synthetic embeddings with known clusters, and the `cluster` command."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import silhouette_score
from sklearn.preprocessing import normalize

from simcse_st import SimCSEError, cluster
from simcse_st.cli.main import main
from simcse_st.retrieval import clustering
from simcse_st.retrieval.topics import find_topics


def build_clustered_embeddings(cluster_sizes, shared_offset=0):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(cluster_sizes)), cluster_sizes)
    return normalize(np.eye(64)[labels] + rng.normal(0, 0.08, (len(labels), 64)) + shared_offset)


@pytest.mark.parametrize("shared_offset", [0, 1])
def test_find_topics_recovers_uneven_cluster_sizes(shared_offset):
    cluster_sizes = [200, 120, 60, 40, *[25] * 10]
    embeddings = build_clustered_embeddings(cluster_sizes, shared_offset)
    texts = [str(index) for index in range(len(embeddings))]
    corpus_topics, topic_indices = find_topics(texts, embeddings)
    assert [topic.size for topic in corpus_topics] == np.bincount(topic_indices).tolist() == cluster_sizes


def test_find_topics_accepts_identical_embeddings_and_no_words():
    corpus_topics, _ = find_topics(["?" * length for length in range(1, 51)], np.full((50, 4), 0.5))
    assert [topic.size for topic in corpus_topics] == [50]


@pytest.mark.parametrize(
    ("template", "keywords"),
    [
        ("我想知道{}的问题", ["退款", "密码"]),
        ("मुझे {} चाहिए", ["किताब", "पैसा"]),
        ("{}について教えて", ["パスワード", "配送"]),
        ("ฉันต้องการ{}", ["พัสดุ", "เงิน"]),
        ("I got {}!", ["🙂", "refund"]),
    ],
)
def test_find_topics_keywords_are_words(template, keywords):
    texts = [template.format(keywords[0])] * 30 + [template.format(keywords[1])] * 20
    corpus_topics, _ = find_topics(texts, build_clustered_embeddings([30, 20]))
    assert [topic.keywords for topic in corpus_topics] == [[keyword] for keyword in keywords]


def test_compute_silhouette_matches_scikit_learn():
    embeddings = build_clustered_embeddings([20, 10, 5])
    clusters = np.append(np.random.default_rng(0).integers(0, 3, 34), 3)
    expected = silhouette_score(embeddings, clusters, metric="cosine")
    assert clustering.compute_silhouette(embeddings, clusters) == pytest.approx(expected)


def test_cluster_embeddings_assigns_rows_outside_the_sample(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_SAMPLE_SIZE", 100)
    clusters = clustering.cluster_embeddings(build_clustered_embeddings([100, 300, 200], shared_offset=1))
    assert clusters.tolist() == np.repeat([2, 0, 1], [100, 300, 200]).tolist()


@pytest.mark.parametrize("row_count", [1, 2, 3, 9, 10, 25])
def test_cluster_embeddings_honors_cluster_count_on_few_rows(row_count):
    embeddings = build_clustered_embeddings([row_count])
    assert len(clustering.cluster_embeddings(embeddings)) == row_count
    for cluster_count in (1, (row_count + 1) // 2, row_count):
        assert set(clustering.cluster_embeddings(embeddings, cluster_count)) == set(range(cluster_count))


def test_main_cluster_writes_the_topic_of_each_row(encoder_paths, tmp_path, capsys):
    texts = [f"{word} {word} {word} {word} the {number}" for word in ("water", "train") for number in range(20)][5:]
    tickets = pd.DataFrame({"id": [f"T-{number}" for number in range(36)], "text": [*texts, texts[0]]})
    tickets.to_csv(tmp_path / "tickets.csv", index=False)
    arguments = [encoder_paths["learner"], tmp_path / "tickets.csv", "--out", tmp_path / "clusters.csv"]
    assert main(["cluster", *map(str, arguments)]) == 0
    rows = pd.read_csv(tmp_path / "clusters.csv")
    assert list(rows.id) == list(tickets.id)
    assert list(rows.cluster) == [2] * 15 + [1] * 20 + [2]
    assert list(rows.keywords.str[:5]) == list(tickets.text.str[:5])
    assert "Wrote 36 rows in 2 clusters" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("texts", "cluster_count", "message"),
    [(["a"], 0, "--cluster-count 0"), (["a", "a", "b"], 3, "exceeds the 2 distinct texts"), ([], None, "empty list")],
)
def test_cluster_rejects_invalid_arguments_before_loading_the_model(texts, cluster_count, message):
    with pytest.raises(SimCSEError, match=message):
        cluster("unused-model", texts, cluster_count=cluster_count)
