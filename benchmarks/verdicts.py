"""Check that `adapt`'s verdict predicts the gain on new texts when the data holds near-duplicates.

python benchmarks/verdicts.py DIRECTORY    # it holds banking77-train.jsonl.gz and banking77-test.jsonl.gz
"""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from sentence_transformers import SentenceTransformer
from sklearn.metrics import average_precision_score

import simcse_st
from simcse_st.cli.console import silence_library_logs
from simcse_st.runs import Run

BASE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
COPY_COUNT = 4
GREETINGS = ["Hi,", "Hello team,", "Dear support,", "Good morning.", ""]
NAMES = ["Ana Silva", "Ben Okafor", "Chen Wei", "Dana Levi", "Emil Berg", "Fatima Khan", "Greg Hall", "Hana Sato"]


def make_copies(messages: pd.DataFrame, rng: np.random.Generator, *, templated: bool) -> pd.DataFrame:
    """Repeat each message with another reference number and, if `templated`, another greeting and signature."""
    copies = messages.loc[messages.index.repeat(COPY_COUNT)]
    texts = [f"{text} (ref {rng.integers(10**6)})" for text in copies.text]
    if templated:
        texts = [f"{rng.choice(GREETINGS)} {text} Thanks, {rng.choice(NAMES)}".strip() for text in texts]
    return copies.assign(text=texts).sample(frac=1, random_state=rng)


def train_adapt(labels: pd.DataFrame, directory: Path) -> Run:
    labels.to_csv(directory / "labels.csv", index=False)
    sources = {"train": directory / "labels.csv", "labels": directory / "labels.csv"}
    return simcse_st.train("adapt", **sources, out=directory / "run", overwrite=True).run


def compute_map(model_name: str, messages: pd.DataFrame) -> float:
    """Return class-balanced MAP, computed with the stock library and scikit-learn."""
    embeddings = SentenceTransformer(model_name).encode(messages.text.tolist(), normalize_embeddings=True)
    labels = messages.label.to_numpy()
    precisions = [
        average_precision_score(np.delete(labels == labels[row], row), np.delete(embeddings @ embeddings[row], row))
        for row in range(len(labels))
    ]
    return 100 * pd.Series(precisions).groupby(labels).mean().mean()


def check_random_labels(train: pd.DataFrame, directory: Path, draw_count: int) -> None:
    verdict_counts: Counter[str] = Counter()
    for seed in range(draw_count):
        rng = np.random.default_rng(seed)
        class_count = [10, 40][seed // 2 % 2]  # with 40, labels are few and a trial head gives the verdict
        messages = train.sample(400, random_state=rng).assign(label=rng.integers(class_count, size=400))
        run = train_adapt(make_copies(messages, rng, templated=seed % 2 == 1), directory)
        difference = (run.test or run.trial).difference
        verdict = "kept the base model" if run.kept_start else difference.verdict
        verdict_counts[verdict] += 1
        print(f"seed {seed}, {class_count} classes: {verdict} ({difference.value:+.2f})", flush=True)
    print(dict(verdict_counts))


def check_true_labels(train: pd.DataFrame, test: pd.DataFrame, directory: Path, texts_per_class: int) -> None:
    rng = np.random.default_rng(0)
    messages = train.groupby("label").sample(texts_per_class, random_state=rng)
    run = train_adapt(make_copies(messages, rng, templated=False), directory)
    new_messages = test.assign(text=[f"{text} (ref {rng.integers(10**6)})" for text in test.text])
    actual_gain = compute_map(str(directory / "run/model"), new_messages) - compute_map(BASE_MODEL, new_messages)
    claimed_gain = (run.test or run.trial).difference.value
    print(f"{texts_per_class} texts per class: claimed {claimed_gain:+.2f}, actual {actual_gain:+.2f}", flush=True)


def main(data_directory: Path, /, draw_count: int = 20, texts_per_class: tuple[int, ...] = (10, 30)) -> None:
    silence_library_logs()
    train = pd.read_json(data_directory / "banking77-train.jsonl.gz", lines=True)
    test = pd.read_json(data_directory / "banking77-test.jsonl.gz", lines=True)
    with tempfile.TemporaryDirectory() as directory:
        for text_count in texts_per_class:
            check_true_labels(train, test, Path(directory), text_count)
        check_random_labels(train, Path(directory), draw_count)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
