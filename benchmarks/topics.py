"""Compare `cluster` with BERTopic's defaults on the same embeddings of test texts. It needs `pip install bertopic`.

Neither method gets the number of classes. Times exclude encoding, imports, and a first call that compiles BERTopic's
Numba code. BERTopic is scored as it is, with its outliers as one cluster, and after it has assigned them to topics.

    python benchmarks/topics.py DATA_DIRECTORY
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from bertopic import BERTopic
from intents import BASE_MODEL, DATASET_NAMES, read_dataset, sample_long_tail
from sklearn.metrics import adjusted_rand_score

from simcse_st import encode
from simcse_st.retrieval.topics import find_topics

UNEVEN_CLASS_COUNT = 15


def iter_corpora(data_directory: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    for name in DATASET_NAMES:
        _, test = read_dataset(data_directory, name)
        test = test.assign(embedding=list(encode(BASE_MODEL, list(test.text), normalize=True, precision="fp32")))
        yield name, test
        for seed in range(3):
            classes = np.random.default_rng(seed).permutation(sorted(set(test.label)))[:UNEVEN_CLASS_COUNT]
            yield f"{name}, {UNEVEN_CLASS_COUNT} uneven classes", sample_long_tail(test[test.label.isin(classes)], seed)


def compare_methods(corpus: pd.DataFrame) -> dict[str, float]:
    texts = list(corpus.text)
    embeddings = np.stack(corpus.embedding.tolist())
    start = time.perf_counter()
    topics, clusters = find_topics(texts, embeddings)
    seconds = time.perf_counter() - start

    start = time.perf_counter()
    baseline = BERTopic()
    baseline_clusters, _ = baseline.fit_transform(texts, embeddings)
    baseline_seconds = time.perf_counter() - start
    assigned_clusters = baseline_clusters
    if min(baseline_clusters) < 0 <= max(baseline_clusters):
        assigned_clusters = baseline.reduce_outliers(
            texts, baseline_clusters, strategy="embeddings", embeddings=embeddings
        )
    return {
        "texts": len(texts),
        "clusters": len(topics),
        "ARI": adjusted_rand_score(corpus.label, clusters),
        "BERTopic clusters": max(baseline_clusters) + 1,
        "BERTopic ARI": adjusted_rand_score(corpus.label, baseline_clusters),
        "with outliers assigned": adjusted_rand_score(corpus.label, assigned_clusters),
        "seconds": seconds,
        "time ratio": seconds / baseline_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    corpora = list(iter_corpora(parser.parse_args().data_directory))
    compare_methods(corpora[0][1][:500])
    results = pd.DataFrame({"corpus": name, **compare_methods(corpus)} for name, corpus in corpora)
    print(results.groupby("corpus").mean().round(3).to_string())


if __name__ == "__main__":
    main()
