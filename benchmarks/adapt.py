"""Measure every figure of docs/adapt.md except SetFit's. Scores are means over seeds, using the stock library.

python benchmarks/adapt.py DIRECTORY --stsb stsb-test.jsonl.gz

benchmarks/intents.py describes the files in DIRECTORY. Runs and embeddings already in --cache-directory are reused.
"""

import gc
import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import intents
import numpy as np
import pandas as pd
import torch
import tyro
from intents import BASE_MODEL
from memory import get_peak_memory_gib, run_in_subprocess
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

import simcse_st
import simcse_st.methods.adapt  # imported here, so that no timed run includes the import
import simcse_st.pipeline.runner
from simcse_st.cli.console import silence_library_logs
from simcse_st.errors import SimCSEError

E5_SETTINGS = {"base_model": "intfloat/e5-small-v2", "query_prompt": "query: "}
PartName = Literal["unlabelled", "labels", "static", "small", "e5", "sts", "speed"]
ResultRow = dict[str, Any]


class AdaptBenchmark:
    """The measurements on one dataset. Each `PartName` has a method `measure_NAME` that yields result rows."""

    def __init__(
        self,
        dataset_name: str,
        data_directory: Path,
        cache_directory: Path,
        seeds: tuple[int, ...],
        stsb_path: Path | None,
    ) -> None:
        self.dataset_name = dataset_name
        self.cache_directory = cache_directory
        self.seeds = seeds
        self.stsb_path = stsb_path
        self.corpus, self.queries = intents.read_dataset(data_directory, dataset_name)
        self.texts = pd.Index(sorted({*self.corpus.text, *self.queries.text}))

    def write_table(self, table: pd.DataFrame) -> Path:
        content = table.to_json(orient="records", lines=True).encode()
        path = self.cache_directory / f"{hashlib.sha256(content).hexdigest()[:12]}.jsonl"
        path.write_bytes(content)
        return path

    def train_model(self, recipe: str, case_name: str, seed: int, corpus: pd.DataFrame, **settings: Any) -> str:
        """Train unless the run is cached, and return the path of its export."""
        run_directory = self.cache_directory / f"{self.dataset_name}-{case_name}-{seed}"
        if not (run_directory / "run.json").is_file():
            corpus_path = self.write_table(corpus[["text"]])
            simcse_st.train(recipe, train=corpus_path, out=run_directory, seed=seed, overwrite=True, **settings)
        return str(run_directory / "model")

    def train_static_model(self, seed: int) -> str:
        teacher_directory = Path(self.train_model("adapt", "adapt", seed, self.corpus)).parent
        return self.train_model("static", "static", seed, self.corpus, base_model=teacher_directory)

    def load_base_embeddings(self, base_model: str = BASE_MODEL, query_prompt: str = "") -> np.ndarray:
        path = self.cache_directory / f"{self.dataset_name}-{Path(base_model).name}.npy"
        if not path.is_file():
            np.save(path, _encode_texts(base_model, [query_prompt + text for text in self.texts]))
        return np.load(path)

    def compute_adapted_embeddings(self, model_path: str, **base_settings: str) -> np.ndarray:
        """Apply the export's modules after pooling to the cached base embeddings, since the encoder is frozen."""
        model = SentenceTransformer(model_path)
        features = {"sentence_embedding": torch.tensor(self.load_base_embeddings(**base_settings))}
        head = torch.nn.Sequential(*list(model.cpu())[2:])
        with torch.no_grad():
            embeddings = head(features)["sentence_embedding"].numpy()
        if np.abs(model.encode(list(self.texts[::200])) - embeddings[::200]).max() > 1e-4:
            raise SystemExit(f"the encoder of {model_path} differs from the base model's: clear --cache-directory")
        return embeddings

    def compute_metrics(
        self, embeddings: np.ndarray, corpus: pd.DataFrame, *few_shot_samples: pd.DataFrame
    ) -> ResultRow:
        """Return MAP and accuracy. With `few_shot_samples` of labeled texts, add NMI and the 5-shot accuracy."""
        classes = pd.Index(self.corpus.label.unique())

        def select_rows(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
            return embeddings[self.texts.get_indexer(table.text)], classes.get_indexer(table.label)

        queries = select_rows(self.queries)
        metrics = intents.compute_ranking_metrics(*select_rows(corpus), *queries)
        if few_shot_samples:
            metrics["NMI"] = intents.compute_nmi(*queries)
            accuracies = [
                intents.compute_centroid_accuracy(*select_rows(sample), *queries) for sample in few_shot_samples
            ]
            metrics["5-shot"] = float(np.mean(accuracies))
        return metrics

    def compute_full_corpus_metrics(self, embeddings: np.ndarray) -> ResultRow:
        few_shot_samples = [intents.sample_few_shot(self.corpus, seed) for seed in range(100, 110)]
        return self.compute_metrics(embeddings, self.corpus, *few_shot_samples)

    def measure_without_labels(self, case_name: str = "adapt", **base_settings: str) -> Iterator[ResultRow]:
        yield {"model": "base"} | self.compute_full_corpus_metrics(self.load_base_embeddings(**base_settings))
        for seed in self.seeds:
            model_path = self.train_model("adapt", case_name, seed, self.corpus, **base_settings)
            embeddings = self.compute_adapted_embeddings(model_path, **base_settings)
            yield {"model": "adapt"} | self.compute_full_corpus_metrics(embeddings)

    def measure_e5_base_model(self) -> Iterator[ResultRow]:
        if self.dataset_name == "hwu64":
            yield from self.measure_without_labels("e5", **E5_SETTINGS)

    def measure_small_corpus(self) -> Iterator[ResultRow]:
        for seed in self.seeds:
            corpora = {str(size): self.corpus.sample(size, random_state=seed) for size in (500, 1000, 3000)}
            corpora["long-tail"] = intents.sample_long_tail(self.corpus, seed)
            for case_name, corpus in corpora.items():
                base_metrics = self.compute_metrics(self.load_base_embeddings(), corpus)
                yield {"model": f"{case_name}, base", "texts": len(corpus)} | base_metrics
                try:
                    embeddings = self.compute_adapted_embeddings(self.train_model("adapt", case_name, seed, corpus))
                except SimCSEError:
                    yield {"model": f"{case_name}, refused"}
                else:
                    yield {"model": f"{case_name}, adapt"} | self.compute_metrics(embeddings, corpus)

    def measure_with_labels(self) -> Iterator[ResultRow]:
        """Measure `adapt --labels`. The 5-shot accuracy uses the labels that the run trained on."""
        for seed in self.seeds:
            sample = intents.sample_few_shot(self.corpus, seed)
            model_path = self.train_model("adapt", "labels", seed, self.corpus, labels=self.write_table(sample))
            yield {"model": "base"} | self.compute_metrics(self.load_base_embeddings(), self.corpus, sample)
            embeddings = self.compute_adapted_embeddings(model_path)
            yield {"model": "adapt --labels"} | self.compute_metrics(embeddings, self.corpus, sample)

    def measure_static_model(self) -> Iterator[ResultRow]:
        for seed in self.seeds:
            model_path = self.train_static_model(seed)
            agreement = simcse_st.load_run(Path(model_path).parent).agreement
            row = {"model": "static", "cosine with teacher x100": 100 * agreement["cosine"]}
            yield row | self.compute_full_corpus_metrics(_encode_texts(model_path, list(self.texts)))

    def measure_sts(self) -> Iterator[ResultRow]:
        if not self.stsb_path:
            return
        pairs = pd.read_json(self.stsb_path, lines=True)
        models = [("base", BASE_MODEL)]
        models += [("adapt", self.train_model("adapt", "adapt", seed, self.corpus)) for seed in self.seeds]
        models += [("static", self.train_static_model(seed)) for seed in self.seeds]
        for name, model_path in models:
            embeddings1, embeddings2 = np.split(_encode_texts(model_path, [*pairs.sentence1, *pairs.sentence2]), 2)
            cosines = (embeddings1 * embeddings2).sum(axis=1)
            yield {"model": name, "STS-B": 100 * spearmanr(cosines, pairs.score).statistic}

    def measure_speed(self) -> Iterator[ResultRow]:
        """Time encoding without model loading, and `adapt` with it. Imports are never counted."""
        if self.dataset_name != "banking77":
            return
        texts = list(self.corpus.text)
        stock_model = SentenceTransformer(BASE_MODEL)
        static_model = SentenceTransformer(self.train_static_model(self.seeds[0]))
        corpus_path = self.write_table(self.corpus[["text"]])
        run_directory = self.cache_directory / "timed"
        stock_model.encode(texts[:100])
        simcse_st.encode(static_model, texts[:100])
        for _ in self.seeds:
            yield {"model": "stock encode, 10,000"} | _time_call(lambda: stock_model.encode(texts))
            yield {"model": "static encode, 10,000"} | _time_call(lambda: simcse_st.encode(static_model, texts))
            yield {"model": "adapt, 10,000"} | run_in_subprocess(_measure_adapt_run, corpus_path, run_directory)
        large_corpus_path = self.write_table(pd.DataFrame({"text": _splice_texts(texts, 100_000)}))
        yield {"model": "adapt, 100,000"} | run_in_subprocess(_measure_adapt_run, large_corpus_path, run_directory)


def _splice_texts(texts: list[str], text_count: int) -> list[str]:
    """Return `text_count` texts that each join the first half of one random text to the second half of another."""
    word_lists = [text.split() for text in texts]
    spliced_texts = []
    for first_index, second_index in np.random.default_rng(0).integers(len(texts), size=(text_count, 2)):
        first_words = word_lists[first_index]
        second_words = word_lists[second_index]
        spliced_texts.append(" ".join(first_words[: len(first_words) // 2] + second_words[len(second_words) // 2 :]))
    return spliced_texts


def _measure_adapt_run(corpus_path: Path, run_directory: Path) -> ResultRow:
    silence_library_logs()
    timing = _time_call(lambda: simcse_st.train("adapt", train=corpus_path, out=run_directory, overwrite=True))
    return timing | {"peak GiB": get_peak_memory_gib()}


def _encode_texts(model_path: str, texts: list[str]) -> np.ndarray:
    return SentenceTransformer(model_path).encode(texts, normalize_embeddings=True, show_progress_bar=False)


def _time_call(function: Callable[[], Any]) -> ResultRow:
    gc.collect()  # a collection takes longer than the static model's encoding, so keep it out of the timing
    start_time = time.perf_counter()
    function()
    return {"seconds": time.perf_counter() - start_time}


MEASUREMENTS = {
    "unlabelled": AdaptBenchmark.measure_without_labels,
    "e5": AdaptBenchmark.measure_e5_base_model,
    "small": AdaptBenchmark.measure_small_corpus,
    "labels": AdaptBenchmark.measure_with_labels,
    "static": AdaptBenchmark.measure_static_model,
    "sts": AdaptBenchmark.measure_sts,
    "speed": AdaptBenchmark.measure_speed,
}


def main(
    data_directory: Path,
    /,
    parts: tuple[PartName, ...] = get_args(PartName),
    seeds: tuple[int, ...] = (1, 2, 3),
    stsb: Path | None = None,
    cache_directory: Path | None = None,
) -> None:
    """Print one table for each part and dataset. Without --stsb, the part `sts` is skipped."""
    silence_library_logs()
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = cache_directory or Path(temporary_directory)
        cache_directory.mkdir(parents=True, exist_ok=True)
        for part in parts:
            for dataset_name in intents.DATASET_NAMES:
                benchmark = AdaptBenchmark(dataset_name, data_directory, cache_directory, seeds, stsb)
                rows = list(MEASUREMENTS[part](benchmark))
                if rows:
                    means = pd.DataFrame(rows).groupby("model", sort=False).mean()
                    table = means.to_string(na_rep="", float_format="{:.2f}".format)
                    print(f"{part}, {dataset_name}\n{table}\n", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
