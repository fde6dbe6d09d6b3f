"""Score each search mode on documents, short messages, exact codes and deep paragraphs.

python benchmarks/search_quality.py --beir scifact cranfield --train banking77-train.jsonl --test banking77-test.jsonl

A BEIR directory contains corpus.jsonl, queries.jsonl (either may be gzipped) and qrels/test.tsv; ir_measures scores it.
The messages have the columns `text` and `label`. Encoding SciFact takes about five minutes on one CPU core.
"""

import random
import string
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ir_measures
import numpy as np
import pandas as pd
import tyro
from tabulate import tabulate

from simcse_st import Index, index

MODES = ["vectors", "keywords", "hybrid"]
CODE_PATTERNS = ["E####", "ERR-####", "0x8007####", "######", "@@-##-##", "@@@@@@"]  # # is a digit, @ is a letter


def read_jsonl(path: Path) -> pd.DataFrame:
    return pd.read_json(path, lines=True, dtype=False)


def search_top_ids(search_index: Index, queries: Sequence[str], mode: str) -> np.ndarray:
    return np.array([hits[0]["id"] if hits else "" for hits in search_index.search_many(queries, 1, mode=mode)])


def count_correct_top_hits(search_index: Index, queries: Sequence[str], expected_ids: list[str]) -> list[int]:
    return [sum(search_top_ids(search_index, queries, mode) == expected_ids) for mode in MODES]


def generate_code(rng: random.Random, pattern: str) -> str:
    alphabets = {"#": string.digits, "@": string.ascii_uppercase}
    return "".join(rng.choice(alphabets.get(character, character)) for character in pattern)


def score_beir_dataset(model: str, dataset_directory: Path, index_directory: Path) -> list:
    search_index = index(model, next(dataset_directory.glob("corpus.jsonl*")), index_directory)
    judgments = pd.read_csv(dataset_directory / "qrels/test.tsv", sep="\t", dtype=str).to_numpy()
    qrels = [ir_measures.Qrel(query_id, document_id, int(grade)) for query_id, document_id, grade in judgments]
    all_queries = read_jsonl(next(dataset_directory.glob("queries.jsonl*"))).set_index("_id").text
    queries = all_queries[sorted(set(judgments[:, 0]))]
    metric = ir_measures.nDCG @ 10
    row = [f"{dataset_directory.name}, nDCG@10"]
    for mode in MODES:
        run = {}
        for query_id, hits in zip(queries.index, search_index.search_many(queries.tolist(), mode=mode), strict=True):
            run[query_id] = {hit["id"]: hit["score"] for hit in hits}
        row.append(100 * ir_measures.calc_aggregate([metric], qrels, run)[metric])
    return row


def score_messages(model: str, train: pd.DataFrame, test: pd.DataFrame, index_directory: Path) -> list[list]:
    """Score an index of the training messages, then add codes and long documents to it and score those."""
    rng = random.Random(0)
    search_index = Index(index_directory, model)
    texts = train.text.str.strip().tolist()
    search_index.add(texts, range(len(texts)))
    labels_by_id = train.label.rename(str)
    test_texts = test.text.str.strip().tolist()
    is_correct = [
        labels_by_id.reindex(search_top_ids(search_index, test_texts, mode)).to_numpy() == test.label for mode in MODES
    ]
    rows = [["messages, % of first hits with the right label", *(100 * np.mean(is_correct, axis=1))]]

    codes = [generate_code(rng, pattern) for pattern in CODE_PATTERNS * 10]
    code_ids = [f"T-{code}" for code in codes]
    search_index.add([f"{rng.choice(texts)} The app shows {code}." for code in codes], code_ids)
    for template in ("{}", "what does error {} mean?"):
        queries = [template.format(code) for code in codes]
        rows.append([f"60 codes first, as '{template}'", *count_correct_top_hits(search_index, queries, code_ids)])

    answers_by_question = {
        "where is the spare office key kept?": "The second key to the office lies under the flowerpot by the door.",
        "how often must the kettle be descaled?": "Remove the limescale from the kettle once a month, with vinegar.",
        "who waters the plants?": "The night porter looks after the ferns and gives them water on Fridays.",
    }
    for question, answer in answers_by_question.items():
        filler_words = " ".join(rng.sample(texts, 400)).split()
        paragraphs = [" ".join(filler_words[:2000]), answer, " ".join(filler_words[2000:2500])]
        search_index.add(["\n\n".join(paragraphs)], [question])
    questions = list(answers_by_question)
    correct_counts = count_correct_top_hits(search_index, questions, questions)
    rows.append([f"{len(questions)} paragraphs at word 2,000 first", *correct_counts])
    return rows


def main(
    beir: tuple[Path, ...] = (),
    train: Path | None = None,
    test: Path | None = None,
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = [score_beir_dataset(model, directory, Path(temporary_directory, directory.name)) for directory in beir]
        if train and test:
            rows += score_messages(model, read_jsonl(train), read_jsonl(test), Path(temporary_directory, "messages"))
    print(tabulate(rows, ["", *MODES], floatfmt=".2f"))


if __name__ == "__main__":
    tyro.cli(main)
