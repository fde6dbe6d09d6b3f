"""The `encode` and `classify` commands."""

import json
from pathlib import Path

import numpy as np
import pytest
from factories import SENTENCES, read_directory_contents, write_jsonl
from sentence_transformers import SentenceTransformer

from simcse_st import SimCSEError, classify, encode, index
from simcse_st.cli.main import main
from simcse_st.encoding import bulk_encoder


@pytest.fixture(scope="module")
def model(encoder_paths):
    return SentenceTransformer(encoder_paths["bert"], device="cpu")


def test_encode_streams_embeddings_and_ids(encoder_paths, tmp_path, monkeypatch):
    monkeypatch.setattr(bulk_encoder, "CHUNK_SIZE", 16)
    (tmp_path / "in.txt").write_text("\n".join([SENTENCES[0], "", *SENTENCES[1:40]]))
    encode(encoder_paths["bert"], tmp_path / "in.txt", tmp_path / "out.npy", precision="fp32")
    expected = SentenceTransformer(encoder_paths["bert"], device="cpu").encode(SENTENCES[:40])
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)
    assert (tmp_path / "out.ids.jsonl").read_text().split()[:3] == ['"1"', '"3"', '"4"']


def test_classify_selects_the_nearest_filled_template(encoder_paths, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "It is {a} train."}])
    predictions = classify(
        encoder_paths["bert"], ["It is {a} dog.", source], ["train", "dog"], template="It is {a} {}."
    )
    assert [(row["label"], max(row["scores"].values())) for row in predictions] == [
        (label, pytest.approx(1)) for label in ("dog", "train")
    ]
    with pytest.raises(SimCSEError, match="no such file"):
        classify(encoder_paths["bert"], [tmp_path / "missing.csv"], ["a", "b"])


def test_encode_overwrites_only_its_previous_output(model, tmp_path):
    source = write_jsonl(tmp_path / "v.ids.jsonl", [{"text": "Mine."}])
    (tmp_path / "foreign.npy").write_bytes(b"foreign")
    original_files = read_directory_contents(tmp_path)
    for name, message in (("v.npy", "is an input"), ("foreign.npy", "was not written by simcse_st")):
        with pytest.raises(SimCSEError, match=message):
            encode(model, source, tmp_path / name)
    assert read_directory_contents(tmp_path) == original_files
    encode(model, source, tmp_path / "output.npy")
    assert len(encode(model, ["a", "b"], tmp_path / "output.npy")) == 2
    assert (tmp_path / "output.ids.jsonl").read_text().split() == ['"1"', '"2"']


def test_encode_applies_prompts(model):
    texts = SENTENCES[:3]
    for prompt in ("query_prompt", "document_prompt"):
        embeddings = encode(model, texts, precision="fp32", **{prompt: "a "})
        np.testing.assert_allclose(embeddings, model.encode(texts, prompt="a "), atol=1e-5)
    with pytest.raises(SimCSEError, match="--role"):
        encode(model, texts, query_prompt="a", document_prompt="b")


def test_classify_with_examples_averages_centroid_and_nearest_example(model, tmp_path):
    rows = [{"text": text, "label": "cab"[number % 3]} for number, text in enumerate(SENTENCES[:20])]
    examples = write_jsonl(tmp_path / "examples.jsonl", rows)
    for result in classify(model, SENTENCES[18:24], examples=examples):
        input_embedding = model.encode(result["input"], normalize_embeddings=True)
        for name, score in result["scores"].items():
            class_texts = [row["text"] for row in rows if row["label"] == name]
            class_embeddings = model.encode(class_texts, normalize_embeddings=True)
            centroid = class_embeddings.sum(0) / np.linalg.norm(class_embeddings.sum(0))
            expected_score = (centroid @ input_embedding + max(class_embeddings @ input_embedding)) / 2
            assert score == pytest.approx(expected_score, abs=1e-5)
        assert result["scores"][result["label"]] == max(result["scores"].values())
    for invalid_arguments in ({}, {"labels": ["a", "b"], "examples": examples}):
        with pytest.raises(SimCSEError, match="either --labels or --examples"):
            classify(model, ["a"], **invalid_arguments)


@pytest.fixture
def local_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("inbox").mkdir()
    Path("inbox/a.txt").write_text("A private note.")
    Path("new.csv").write_text("id,text\nT-1,A private ticket.\n")
    Path("photo.png").write_bytes(b"")


def test_classify_encode_and_index_treat_strings_in_a_list_as_texts(model, local_files):
    texts = ["new.csv", "inbox/", "./inbox/a.txt", str(Path("new.csv").absolute()), "photo.png", "missing.csv", "~/"]
    assert [row["input"] for row in classify(model, texts, ["a", "b"])] == texts
    np.testing.assert_allclose(encode(model, texts[:1], precision="fp32"), model.encode(texts[:1]), atol=1e-5)
    assert [hit["text"] for hit in index(model, texts[:1], "index").search("ticket")] == texts[:1]


def test_classify_reads_only_path_objects(model, local_files):
    results = classify(model, [Path("new.csv"), Path("inbox")], ["a", "b"])
    assert [row["input"] for row in results] == ["A private ticket.", "A private note."]
    assert classify(model, Path("new.csv"), ["a", "b"])[0]["id"] == "T-1"
    assert classify(model, "inbox", ["a", "b"])[0]["input"] == "inbox"
    for name in ("new.csv", "missing.csv", "inbox/"):
        with pytest.raises(SimCSEError, match="text or path"):
            classify(model, name, ["a", "b"])


def test_main_classify_reads_existing_paths(encoder_paths, local_files, capsys):
    texts = ["inbox", "Is it open 24/7?", "missing.csv ", "https://example.com/a.png", "1.25"]
    arguments = ["classify", str(encoder_paths["bert"]), "new.csv", "inbox/", *texts, "--labels", "a", "b", "--json"]
    assert main(arguments) == 0
    inputs = [row["input"] for row in json.loads(capsys.readouterr().out)]
    assert inputs == ["A private ticket.", "A private note.", *texts]


@pytest.mark.parametrize("path", ["old.csv", "my tickets.xlsx", "new.cvs", "outbox/", "inbox/b", "./my notes", "a.jpg"])
def test_main_classify_rejects_missing_paths(local_files, capsys, path):
    assert main(["classify", "unused-model", path, "--labels", "a", "b"]) == 1
    assert capsys.readouterr().err.startswith(f"error: {path}: no such file")
