"""Near-duplicate detection against a row-by-row reference, and the `deduplicate` command."""

import numpy as np
import pytest
import torch
from factories import SENTENCES, write_jsonl
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize
from sklearn.preprocessing import normalize

from simcse_st import SimCSEError, deduplicate
from simcse_st.cli.main import main
from simcse_st.retrieval import duplicates


@pytest.fixture(scope="module")
def model(encoder_paths):
    return SentenceTransformer(encoder_paths["learner"], device="cpu")


def find_reference_originals(embeddings, threshold):
    originals = []
    for row, embedding in enumerate(embeddings):
        best_row = max(sorted(set(originals)), key=lambda other: embeddings[other] @ embedding, default=row)
        originals.append(best_row if embeddings[best_row] @ embedding >= threshold else row)
    return originals


@pytest.mark.parametrize("block_size", [1, 16, 4096])
@pytest.mark.parametrize("seed", range(3))
def test_find_originals_matches_the_reference(monkeypatch, block_size, seed):
    monkeypatch.setattr(duplicates, "BLOCK_SIZE", block_size)
    embeddings = normalize(np.random.default_rng(seed).normal(size=(150, 3))).astype(np.float32)  # dense, with chains
    originals, cosines = duplicates.find_originals(embeddings, 0.9)
    assert originals.tolist() == find_reference_originals(embeddings, 0.9)
    np.testing.assert_allclose(cosines, (embeddings * embeddings[originals]).sum(1), atol=1e-6)


def test_find_originals_finds_planted_copies_with_approximate_search(monkeypatch):
    monkeypatch.setattr(duplicates, "MAX_EXACT_ROW_COUNT", 100)
    monkeypatch.setattr(duplicates, "BLOCK_SIZE", 256)
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(1000, 32))
    embeddings = normalize(np.concatenate([embeddings, embeddings + rng.normal(0, 0.15, embeddings.shape)]))
    originals, _ = duplicates.find_originals(embeddings.astype(np.float32), 0.95)
    assert originals.tolist() == [*range(1000)] * 2


def test_main_deduplicate_writes_the_original_of_each_duplicate(encoder_paths, tmp_path):
    rows = [("A", "train"), ("B", "water"), ("A", "train"), ("C", "train"), ("D", "Water"), ("E", "Water")]
    source = write_jsonl(tmp_path / "in.jsonl", [{"id": row_id, "text": text} for row_id, text in rows])
    arguments = [encoder_paths["learner"], source, "--threshold", 1, "--out", tmp_path / "out.csv"]
    assert main(["deduplicate", *map(str, arguments)]) == 0
    lines = (tmp_path / "out.csv").read_text("utf-8-sig").split()
    assert lines == ["id,duplicate_of,score", "C,A,1.0000", "D,B,1.0000", "E,B,1.0000"]


def test_deduplicate_compares_long_texts_beyond_the_maximum_length(model):
    header = "the man " * model.max_seq_length
    texts = [header + f"{word} " * 4 * model.max_seq_length for word in ("train", "water")]
    np.testing.assert_allclose(*model.encode(texts), atol=1e-6)
    assert [(row["id"], row["duplicate_of"]) for row in deduplicate(model, [*texts, texts[1] + "dog"])] == [("3", "2")]


def test_deduplicate_matches_texts_of_unknown_tokens_only_with_exact_copies(model):
    texts = ["พัสดุ", "เงิน", "พัสดุ"]
    np.testing.assert_allclose(*model.encode(texts[:2]), atol=1e-6)
    assert deduplicate(model, texts) == [{"id": "3", "duplicate_of": "1", "score": 1}]


def test_deduplicate_requires_threshold_for_an_adapted_model(model):
    dimension = model.get_embedding_dimension()
    layers = [Dense(dimension, dimension, activation_function=act) for act in (torch.nn.ReLU(), torch.nn.Identity())]
    adapted_model = SentenceTransformer(modules=[*model, Normalize(), *layers, Normalize()], device="cpu")
    with pytest.raises(SimCSEError, match="use its base model, or pass --threshold"):
        deduplicate(adapted_model, SENTENCES[:2])
    assert len(deduplicate(adapted_model, SENTENCES[:1] * 2, threshold=0.99)) == 1


def test_deduplicate_rejects_invalid_threshold_and_ambiguous_ids(tmp_path):
    for threshold in (0, 95, float("nan")):
        with pytest.raises(SimCSEError, match=f"--threshold {threshold} must be"):
            deduplicate("unused-model", ["a"], threshold=threshold)
    source = write_jsonl(tmp_path / "in.jsonl", [{"id": "A", "text": text} for text in SENTENCES[:2]])
    with pytest.raises(SimCSEError, match="'A' to different texts"):
        deduplicate("unused-model", source, columns=["id", "text"])
