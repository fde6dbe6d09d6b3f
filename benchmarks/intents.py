"""Two intent datasets and the metrics of benchmarks/adapt.py, implemented independently of simcse_st.

A data directory holds NAME-train.jsonl.gz and NAME-test.jsonl.gz, with the keys `text` and `label`, for each of
`DATASET_NAMES`. All embeddings passed to this module have shape [row_count, dimension] and unit norm.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score

BASE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DATASET_NAMES = ("banking77", "hwu64")
SHOT_COUNT = 5


def read_dataset(data_directory: Path, dataset_name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return up to 10,000 training texts as the corpus, and up to 3,000 test texts as queries."""
    train = pd.read_json(data_directory / f"{dataset_name}-train.jsonl.gz", lines=True)
    test = pd.read_json(data_directory / f"{dataset_name}-test.jsonl.gz", lines=True)
    return train.sample(frac=1, random_state=0)[:10_000], test.sample(frac=1, random_state=0)[:3000]


def sample_few_shot(corpus: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return `SHOT_COUNT` random rows of each class."""
    return corpus.sample(frac=1, random_state=seed).groupby("label").head(SHOT_COUNT)


def sample_long_tail(corpus: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Subsample the classes, in a random order, at rates that fall geometrically from 1 to 0.05."""
    rng = np.random.default_rng(seed)
    classes = rng.permutation(sorted(set(corpus.label)))
    sampling_rates = dict(zip(classes, np.geomspace(1, 0.05, len(classes)), strict=True))
    return corpus[rng.random(len(corpus)) < corpus.label.map(sampling_rates)]


def compute_ranking_metrics(
    corpus_embeddings: np.ndarray, corpus_labels: np.ndarray, query_embeddings: np.ndarray, query_labels: np.ndarray
) -> dict[str, float]:
    """Return MAP over the whole ranking and nearest-neighbor accuracy, both in percent."""
    average_precisions = []
    top1_hits = []
    for cosines, query_label in zip(query_embeddings @ corpus_embeddings.T, query_labels, strict=True):
        ranks = 1 + np.flatnonzero(corpus_labels[np.argsort(-cosines)] == query_label)
        if len(ranks):  # a small corpus may lack a class
            average_precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
            top1_hits.append(ranks[0] == 1)
    return {"MAP": float(100 * np.mean(average_precisions)), "accuracy": float(100 * np.mean(top1_hits))}


def compute_nmi(embeddings: np.ndarray, labels: np.ndarray) -> float:
    """Return the NMI of k-means clusters with `labels`, in percent, averaged over three seeds."""
    clusterings = (KMeans(len(set(labels)), random_state=seed).fit_predict(embeddings) for seed in range(3))
    return float(100 * np.mean([normalized_mutual_info_score(labels, clusters) for clusters in clusterings]))


def compute_centroid_accuracy(
    example_embeddings: np.ndarray, example_labels: np.ndarray, query_embeddings: np.ndarray, query_labels: np.ndarray
) -> float:
    """Return the accuracy of a nearest-centroid classifier, in percent."""
    classes = np.unique(example_labels)
    centroids = np.stack([example_embeddings[example_labels == label].mean(axis=0) for label in classes])
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True)
    return 100 * np.mean(classes[(query_embeddings @ centroids.T).argmax(axis=1)] == query_labels)
