"""Time queries and single changes on an index of a million rows, compared with the scan of release 0.1.0.

python benchmarks/search.py

Run it in a git checkout, whose history has the released scan. It needs 4 GB of memory and 4 GB of disk. Each text has
20 synthetic words with a Zipf distribution. The model is a random static embedding table, whose encoding time is
negligible; even so, that time is subtracted from every result.
"""

import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from tabulate import tabulate
from tokenizers import Tokenizer, models, pre_tokenizers

from simcse_st import BulkEncoder, Index

RELEASED_SCAN = "489e3d5:simcse_st/retrieval/nearest.py"
DIGITS_TO_LETTERS = str.maketrans("0123456789", "abcdefghij")
WORDS = np.array([str(rank).translate(DIGITS_TO_LETTERS) + "x" for rank in range(100_000)])
QUERY_RANKS = {  # the word of rank r is about 8% / (r + 1) of all words
    "rare words": [2000, 5000, 9000, 20_000, 40_000, 80_000],
    "common words": [0, 1, 2, 9, 20, 40],
    "both": [0, 1, 3, 30, 60, 200, 900, 20_000],
    "30 words": np.geomspace(1, 50_000, 30).astype(int).tolist(),
}


def generate_texts(rng: np.random.Generator, text_count: int) -> list[str]:
    weights = 1 / np.arange(1, len(WORDS) + 1)
    word_rows = rng.choice(WORDS.astype(object), (text_count, 20), p=weights / weights.sum())
    return [" ".join(words) for words in word_rows]


def save_model(model_directory: Path, dimension: int) -> Path:
    tokenizer = Tokenizer(models.WordLevel({word: rank for rank, word in enumerate(WORDS.tolist())}, WORDS[-1]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=dimension)]).save(str(model_directory))
    return model_directory


def measure_milliseconds(call: Callable[[], Any], clock: Callable[[], float]) -> float:
    start = clock()
    call()
    return 1000 * (clock() - start)


def main(rows: int = 1_000_000, dimension: int = 384, repeats: int = 21, cpu_time: bool = False) -> None:
    rng = np.random.default_rng(0)
    time_call = partial(measure_milliseconds, clock=time.process_time if cpu_time else time.monotonic)
    released_namespace: dict[str, Any] = {}
    exec(subprocess.check_output(["git", "show", RELEASED_SCAN], cwd=Path(__file__).parent), released_namespace)
    with tempfile.TemporaryDirectory() as temporary_directory:
        index_directory = Path(temporary_directory, "index")
        texts = generate_texts(rng, rows)
        index = Index(index_directory, save_model(Path(temporary_directory, "model"), dimension))
        print(f"Building {rows:,} x {dimension}: {time_call(lambda: index.add(texts, range(rows))) / 1000:.0f} s")
        encode = partial(BulkEncoder(index.model, "fp32"), normalize=True)
        print(f"First query: {time_call(lambda: index.search(texts[0])):.0f} ms")
        embedding_path = next(index_directory.glob("*.f32"))
        embeddings = np.asarray(np.memmap(embedding_path, "<f4", "r", offset=64, shape=(rows, dimension)))

        def run_released_scan(query: str) -> Any:
            return released_namespace["nearest"](encode([query]), embeddings, 10)

        table = []
        for name, ranks in QUERY_RANKS.items():
            query = " ".join(WORDS[ranks])
            hit_rows = [int(hit["id"]) for hit in index.search(query, mode="vectors")]
            assert run_released_scan(query)[0][0].tolist() == hit_rows
            calls = [
                partial(encode, [query]),
                partial(run_released_scan, query),
                partial(index.search, query, mode="vectors"),
                partial(index.search, query),
            ]
            encoding_ms, *total_ms = np.median([list(map(time_call, calls)) for _ in range(repeats)], axis=0)
            released_ms, vector_ms, hybrid_ms = np.array(total_ms) - encoding_ms
            table.append([name, released_ms, vector_ms, hybrid_ms, hybrid_ms / vector_ms])
        print(tabulate(table, ["query", "0.1.0's scan, ms", "vectors", "hybrid", "hybrid / vectors"], floatfmt=".2f"))

        timings = []
        rows_per_repeat = rows // repeats
        for number, text in enumerate(generate_texts(rng, repeats)):
            add_ms = time_call(partial(index.add, [text], [f"new-{number}"])) - time_call(partial(encode, [text]))
            removed_id = str(rng.integers(rows_per_repeat) + number * rows_per_repeat)
            remove_ms = time_call(partial(index.remove, [removed_id]))
            search_ms = time_call(partial(index.search, text, mode="vectors"))
            timings.append([add_ms, remove_ms, search_ms])
        operation_names = ["add one row", "remove one row", "the vector query after them"]
        table = list(zip(operation_names, np.median(timings, axis=0), np.max(timings, axis=0), strict=True))
        print(tabulate(table, ["", "median, ms", "slowest"], floatfmt=".1f"))


if __name__ == "__main__":
    tyro.cli(main)
