"""Measure the retrieval recipe: nDCG@10 on test queries, from the export as the stock library loads it.

python benchmarks/retrieval.py --data beir --cache retrieval-cache
python benchmarks/retrieval.py --data beir --cache retrieval-cache --parts queries --datasets scifact --seeds 1

--data holds the BEIR directories scifact, nfcorpus, cranfield and fiqa10k. --cache keeps the embeddings, the runs and
each finished measurement, so the same command continues after an interruption. ir_measures computes the scores.

As in BEIR, a document has one embedding, so the runs use --no-chunking. No run reads the test queries. Some of them
nearly duplicate training queries, so each score is given for all test queries and for the others, called "novel".
"""

import hashlib
import itertools
import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_args

import ir_measures
import numpy as np
import pandas as pd
import tyro
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.util import mine_hard_negatives
from tabulate import tabulate

import simcse_st
from simcse_st.evaluation.seen_texts import SeenTexts
from simcse_st.models.fingerprint import Fingerprint
from simcse_st.models.options import LoadOptions
from simcse_st.modules.towers import extract_tower
from simcse_st.storage import read_json, write_json

Part = Literal["queries", "300-queries", "no-queries", "e5", "matryoshka", "shared", "stock"]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5_SETTINGS = {"base_model": "intfloat/e5-small-v2", "query_prompt": "query: ", "document_prompt": "passage: "}
QUARTER_DIMENSION = 96
PART_SETTINGS: dict[str, dict[str, Any]] = {
    "300-queries": {"records": 300},
    "e5": E5_SETTINGS,
    "matryoshka": {"matryoshka_dimensions": [QUARTER_DIMENSION]},
    "shared": {"towers": "shared"},
}
# The qrels that each part's runs may read. With 300 queries, the validation set comes out of those 300.
PART_SPLITS = {"300-queries": ("train",), "no-queries": ()}
SINGLE_DATASET_PARTS = ("e5", "matryoshka")
STOCK_GRID = list(itertools.product((2e-5, 5e-5), (1, 3)))  # learning rate and epochs
STOCK_MAX_POSITIVE_COUNT = 4  # for each query, as --towers shared has


@dataclass
class BeirDataset:
    directory: Path
    cache_directory: Path

    def read_table(self, stem: str) -> pd.DataFrame:
        table = pd.read_json(next(self.directory.glob(f"{stem}.jsonl*")), lines=True, dtype=False)
        return table.set_index(table["_id"].astype(str))

    @cached_property
    def documents(self) -> pd.Series:
        table = self.read_table("corpus")
        return (table.title.fillna("").str.strip() + " " + table.text.str.strip()).str.strip()

    @cached_property
    def queries(self) -> pd.Series:
        return self.read_table("queries").text

    def has_split(self, split: str) -> bool:
        return (self.directory / f"qrels/{split}.tsv").is_file()

    def read_qrels(self, split: str) -> pd.DataFrame:
        names = ["query_id", "doc_id", "relevance"]
        table = pd.read_csv(self.directory / f"qrels/{split}.tsv", sep="\t", header=0, names=names, dtype=str)
        return table.astype({"relevance": int})

    def copy_splits(self, splits: tuple[str, ...]) -> Path:
        """Return a BEIR directory that has only the qrels of `splits`."""
        directory = self.cache_directory / "data" / "-".join(("corpus", *splits)) / self.directory.name
        (directory / "qrels").mkdir(parents=True, exist_ok=True)
        for path in self.directory.glob("*.jsonl*"):
            shutil.copyfile(path, directory / path.name)
        for split in filter(self.has_split, splits):
            shutil.copyfile(self.directory / f"qrels/{split}.tsv", directory / f"qrels/{split}.tsv")
        return directory

    def get_embeddings_path(self, model: SentenceTransformer) -> Path:
        fingerprint = Fingerprint.from_model(extract_tower(model, "document"))
        key = hashlib.sha256((fingerprint.weights + fingerprint.prompts).encode()).hexdigest()[:16]
        return self.cache_directory / "embeddings" / f"{self.directory.name}-{key}.npy"

    def encode_documents(self, model: SentenceTransformer) -> np.ndarray:
        """A frozen document encoder shares its cache entry with the base model. A sample verifies the entry."""
        path = self.get_embeddings_path(model)
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, model.encode_document(self.documents.tolist()))
        embeddings = np.load(path)
        np.testing.assert_allclose(embeddings[:4], model.encode_document(self.documents.tolist()[:4]), atol=1e-4)
        return embeddings

    def score_queries(self, model: SentenceTransformer, qrels: pd.DataFrame, dimension: int | None = None) -> pd.Series:
        """Return nDCG@10 by query id."""
        query_ids = qrels.query_id.unique()
        query_embeddings = model.encode_query(self.queries[query_ids].tolist())[:, :dimension]
        scores, indices = model.similarity(query_embeddings, self.encode_documents(model)[:, :dimension]).topk(10)
        run = {
            query_id: dict(zip(self.documents.index[row_indices], row_scores, strict=True))
            for query_id, row_indices, row_scores in zip(query_ids, indices.tolist(), scores.tolist(), strict=True)
        }
        metrics = ir_measures.iter_calc([ir_measures.nDCG @ 10], qrels, run)
        return pd.Series({metric.query_id: 100 * metric.value for metric in metrics})


def load_base_model(settings: dict[str, Any]) -> SentenceTransformer:
    prompts = {role: settings.get(f"{role}_prompt", "") for role in ("query", "document")}
    return SentenceTransformer(settings.get("base_model", MINILM), prompts=prompts)


def measure_recipe(dataset: BeirDataset, part: str, seed: int, run_directory: Path, share_corpus: bool) -> dict:
    settings = PART_SETTINGS.get(part, {})
    train_directory = dataset.copy_splits(PART_SPLITS.get(part, ("train", "dev")))
    corpus_cache = dataset.cache_directory / "corpora" if share_corpus else None
    options = {"test": "none", "chunking": False, "corpus_cache": corpus_cache, "seed": seed, "resume": True}
    start_time = time.monotonic()
    result = simcse_st.train("retrieval", train=train_directory, **settings, **options, out=run_directory)
    seconds = time.monotonic() - start_time

    model = SentenceTransformer(result.model_path)
    qrels = dataset.read_qrels("test")
    scores = dataset.score_queries(model, qrels)
    base_scores = dataset.score_queries(load_base_model(settings), qrels)
    seen_texts = SeenTexts.from_models([run_directory], LoadOptions())
    is_novel = ~seen_texts.match_rows([dataset.queries[scores.index].tolist()])
    measurement = {"base": base_scores.mean(), "trained": scores.mean(), "seconds": seconds}
    measurement |= {
        "novel queries": int(is_novel.sum()),
        "novel gain": (scores - base_scores)[scores.index[is_novel]].mean(),
    }
    if part == "matryoshka":
        measurement["% kept by a quarter"] = (
            100 * dataset.score_queries(model, qrels, QUARTER_DIMENSION).mean() / scores.mean()
        )
    return measurement


def measure_stock_recipe(dataset: BeirDataset, seed: int, run_directory: Path) -> dict:
    """The time is that of mining and of the selected setting's training, without the search over settings."""
    qrels = dataset.read_qrels("train").query("relevance > 0")
    if dataset.has_split("dev"):
        dev_qrels = dataset.read_qrels("dev")
    else:
        is_dev = qrels.query_id.isin(qrels.query_id.drop_duplicates().sample(frac=0.1, random_state=0))
        dev_qrels = qrels[is_dev]
        qrels = qrels[~is_dev]
    qrels = qrels[qrels.doc_id.isin(dataset.documents.index)]
    pairs = pd.DataFrame(
        {"query": dataset.queries[qrels.query_id].array, "positive": dataset.documents[qrels.doc_id].array}
    )
    start_time = time.monotonic()
    triplets = mine_hard_negatives(
        Dataset.from_pandas(pairs), load_base_model({}), corpus=dataset.documents.tolist(), num_negatives=1
    ).to_pandas()
    triplets = triplets.sample(frac=1, random_state=seed).groupby("query").head(STOCK_MAX_POSITIVE_COUNT)
    mining_seconds = time.monotonic() - start_time

    def train_setting(learning_rate: float, epochs: int, output_directory: Path) -> dict:
        model = load_base_model({})
        arguments = SentenceTransformerTrainingArguments(
            str(output_directory),
            learning_rate=learning_rate,
            num_train_epochs=epochs,
            per_device_train_batch_size=32,
            warmup_steps=0.1,
            batch_sampler="no_duplicates",
            save_strategy="no",
            seed=seed,
        )
        rows = Dataset.from_pandas(triplets, preserve_index=False)
        start_time = time.monotonic()
        SentenceTransformerTrainer(model, arguments, rows, loss=MultipleNegativesRankingLoss(model)).train()
        seconds = time.monotonic() - start_time
        model.save(str(output_directory), create_model_card=False)
        return {"dev": dataset.score_queries(model, dev_qrels).mean(), "seconds": seconds}

    trials = {}
    for learning_rate, epochs in STOCK_GRID:
        output_directory = run_directory / f"{learning_rate}-{epochs}"
        train = partial(train_setting, learning_rate, epochs, output_directory)
        trials[output_directory] = load_or_measure(output_directory / "trial.json", train)
    best_directory = max(trials, key=lambda directory: trials[directory]["dev"])
    test_qrels = dataset.read_qrels("test")
    return {
        "base": dataset.score_queries(load_base_model({}), test_qrels).mean(),
        "trained": dataset.score_queries(SentenceTransformer(str(best_directory)), test_qrels).mean(),
        "seconds": mining_seconds + trials[best_directory]["seconds"],
    }


def load_or_measure(path: Path, measure: Callable[[], dict]) -> dict:
    if not path.is_file():
        write_json(path, measure())
    return read_json(path)


def main(
    data: Path,
    cache: Path,
    parts: tuple[Part, ...] = get_args(Part),
    datasets: tuple[str, ...] = ("scifact", "nfcorpus", "cranfield", "fiqa10k"),
    seeds: tuple[int, ...] = (1, 2),
    share_corpus: bool = False,
) -> None:
    """Print each part's scores by data set, as means over the seeds, and each part's mean gain and time.

    Args:
        data: The directory of the BEIR directories.
        cache: The directory of the embeddings, runs and measurements.
        parts: The measurements. e5 and matryoshka use only the first data set, and stock only the first seed.
        datasets: The names of the BEIR directories. One without training queries serves only no-queries.
        seeds: The seeds of the runs.
        share_corpus: Embed each corpus once for all runs. It is faster, but the times are then not comparable.
    """
    rows = []
    for part, name, seed in itertools.product(parts, datasets, seeds):
        dataset = BeirDataset(data / name, cache)
        is_skipped = (
            (part != "no-queries" and not dataset.has_split("train"))
            or (part in SINGLE_DATASET_PARTS and name != datasets[0])
            or (part == "stock" and seed != seeds[0])
        )
        if is_skipped:
            continue
        key = f"{part}-{name}-{seed}"
        if part == "stock":
            measure = partial(measure_stock_recipe, dataset, seed, cache / "runs" / key)
        else:
            measure = partial(measure_recipe, dataset, part, seed, cache / "runs" / key, share_corpus)
        measurement = load_or_measure(cache / "measurements" / f"{key}.json", measure)
        print(key, json.dumps(measurement), flush=True)
        rows.append({"part": part, "data": name, "gain": measurement["trained"] - measurement["base"]} | measurement)
    means = pd.DataFrame(rows).groupby(["part", "data"], sort=False, as_index=False).mean()
    print(tabulate(means.replace(np.nan, None), "keys", showindex=False, floatfmt=".1f"), end="\n\n")
    print(tabulate(means.groupby("part", sort=False)[["gain", "seconds"]].mean(), "keys", floatfmt=".1f"))


if __name__ == "__main__":
    tyro.cli(main)
