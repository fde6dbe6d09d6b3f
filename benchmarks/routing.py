"""Measure how many correct predictions `Classifier`'s default threshold keeps, and how many off-topic texts it rejects.

The examples are ten training texts for each of a random third of one dataset's classes. The inputs are the test texts
of those classes, of its other classes, and of the other dataset.

    python benchmarks/routing.py DATA_DIRECTORY
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from intents import BASE_MODEL, DATASET_NAMES, read_dataset
from sentence_transformers import SentenceTransformer

from simcse_st import Classifier

EXAMPLES_PER_CLASS = 10
OTHER_CLASS_SAMPLE_SIZE = 300


def measure_rates(
    model: SentenceTransformer, train: pd.DataFrame, test: pd.DataFrame, off_topic: pd.DataFrame, seed: int
) -> dict[str, float]:
    all_classes = np.random.default_rng(seed).permutation(sorted(set(train.label)))
    classes = all_classes[: len(all_classes) // 3]
    examples = train[train.label.isin(classes)].groupby("label").sample(EXAMPLES_PER_CLASS, random_state=seed)
    classifier = Classifier(model, list(zip(examples.text, examples.label, strict=True)))

    def compute_rejection_rate(texts: pd.Series) -> float:
        return float(np.mean([result["label"] is None for result in classifier.predict(list(texts))]))

    on_topic = test[test.label.isin(classes)]
    results = pd.DataFrame(classifier.predict(list(on_topic.text)), index=on_topic.index)
    is_correct = results.scores.map(lambda scores: max(scores, key=scores.get)) == on_topic.label
    return {
        "correct kept": results.label[is_correct].notna().mean(),
        "off-topic rejected": compute_rejection_rate(off_topic.text),
        "other classes rejected": compute_rejection_rate(
            test.text[~test.label.isin(classes)][:OTHER_CLASS_SAMPLE_SIZE]
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seed-count", type=int, default=3)
    arguments = parser.parse_args()
    model = SentenceTransformer(BASE_MODEL)
    datasets = {name: read_dataset(arguments.data_directory, name) for name in DATASET_NAMES}
    for name, other_name in (DATASET_NAMES, DATASET_NAMES[::-1]):
        off_topic = datasets[other_name][1][:1076]  # the size of HWU64's test set
        rates = pd.DataFrame(
            measure_rates(model, *datasets[name], off_topic, seed) for seed in range(arguments.seed_count)
        )
        print(f"examples from {name}, off-topic texts from {other_name}, in percent")
        print((100 * rates.agg(["mean", "min"])).round(1), flush=True)


if __name__ == "__main__":
    main()
