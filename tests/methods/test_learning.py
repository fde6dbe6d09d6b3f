"""On a synthetic language, each recipe outperforms its base model on unseen pairs.

The meaning of a sentence is its set of three letters. It also has one of two stop words, which mislead the base model.
"""

import string

import numpy as np
import pytest
from factories import write_jsonl

from simcse_st import train

LETTERS = np.array(list(string.ascii_lowercase[1:]))
STOP_WORDS = ["the", "of"]
SHARED_COUNT_BY_NLI_LABEL = {0: 3, 1: 1, 2: 0}  # Entailment, neutral and contradiction.


def generate_sentence(rng, letters):
    stop_word = rng.choice(STOP_WORDS)
    return " ".join(rng.permutation([*letters, stop_word, stop_word]))


def generate_pair(rng, shared_count):
    """Return two sentences that have `shared_count` of their three letters in common."""
    letters = rng.permutation(LETTERS)
    return generate_sentence(rng, letters[:3]), generate_sentence(rng, letters[3 - shared_count : 6 - shared_count])


def generate_scored_rows(rng, row_count):
    rows = []
    for index in range(row_count):
        shared_count = index % 4
        first, second = generate_pair(rng, shared_count)
        rows.append({"sentence1": first, "sentence2": second, "score": shared_count})
    return rows


def generate_nli_rows(rng, rows_per_label):
    rows = []
    for _ in range(rows_per_label):
        for label, shared_count in SHARED_COUNT_BY_NLI_LABEL.items():
            premise, hypothesis = generate_pair(rng, shared_count)
            rows.append({"premise": premise, "hypothesis": hypothesis, "label": label})
    return rows


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("language")
    rng = np.random.default_rng(0)
    test_rows = generate_scored_rows(rng, 200)
    write_jsonl(directory / "test.jsonl", test_rows)
    test_sentences = {row[column] for row in test_rows for column in ("sentence1", "sentence2")}
    training_sets = {"train.jsonl": generate_nli_rows(rng, 700), "scored.jsonl": generate_scored_rows(rng, 2000)}
    for file_name, rows in training_sets.items():
        write_jsonl(directory / file_name, [row for row in rows if test_sentences.isdisjoint(row.values())])
    return directory


@pytest.mark.parametrize(
    ("recipe", "training_file_name"),
    [
        ("unsup", "train.jsonl"),
        ("sup", "train.jsonl"),
        ("robust", "train.jsonl"),
        ("sup-robust", "train.jsonl"),
        ("prompt", "train.jsonl"),
        ("distil", "train.jsonl"),
        ("sbert", "train.jsonl"),
        ("sbert", "scored.jsonl"),
    ],
)
def test_recipe_outperforms_its_base_model(data_directory, encoder_paths, tmp_path, recipe, training_file_name):
    settings = {
        "base_model": encoder_paths["learner"],
        "train": data_directory / training_file_name,
        "dev": "none",  # Otherwise checkpoint selection could restore the base model, or pick a step by chance.
        "test": data_directory / "test.jsonl",
        "max_steps": 60,
        "batch_size": 32,
        "learning_rate": 5e-3,
        "dropout": 0.02,
        "precision": "fp32",
        "device": "cpu",
    }
    if recipe != "sbert":
        settings["temperature"] = 0.3
    if recipe == "distil":
        settings["teacher_count"] = 1
    test_split = train(recipe, **settings, out=tmp_path).run.test
    assert test_split.sentences_in_training == 0
    assert test_split.difference.verdict == "better"
