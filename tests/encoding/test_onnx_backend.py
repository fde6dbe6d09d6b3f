"""`search` and `classify` in ONNX Runtime give PyTorch's results, and fall back to PyTorch whenever that is in doubt.

Conversion is slow, so the module converts one static model, and each test works on a copy of that cache.
tests/publishing covers the conversion of transformers.
"""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from factories import SENTENCES
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from tokenizers import Tokenizer

from simcse_st import Index, SimCSEError, classify, search
from simcse_st.commands import backends
from simcse_st.commands import search as search_commands
from simcse_st.encoding import onnx_cache
from simcse_st.models.options import LoadOptions
from simcse_st.publishing import onnx_conversion

PROMPTS = {"query_prompt": "the dog ", "document_prompt": "a man "}
OPTIONS = LoadOptions(**PROMPTS)
SCRIPT = """
import sys
sys.modules["torch"] = None  # importing it raises an error
from simcse_st.cli.main import main
sys.exit(main(["search", *sys.argv[1:], "--json"]))
"""


@pytest.fixture(scope="module")
def workspace(encoder_paths, tmp_path_factory):
    """A directory with a model, an index of it, and a cache that contains its conversion."""
    directory = tmp_path_factory.mktemp("onnx")
    model_directory = directory / "model"
    tokenizer = Tokenizer.from_file(f"{encoder_paths['bert']}/tokenizer.json")
    tokenizer.enable_truncation(128)
    embedding_weights = np.random.default_rng(0).normal(size=(tokenizer.get_vocab_size(), 16)).astype(np.float32)
    SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_weights)], device="cpu").save(
        str(model_directory)
    )
    Index(directory / "index", model_directory, **PROMPTS).add(SENTENCES[:20])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        assert backends.load_onnx_model(model_directory, OPTIONS)
    return directory


@pytest.fixture
def conversions(workspace, tmp_path, monkeypatch):
    """Use a copy of the cache although torch is imported, and make each further conversion fail and be recorded."""
    attempts = []

    def fail_conversion(model, staging_directory):
        attempts.append(model)
        raise SimCSEError("unsupported operator; omit --onnx")

    monkeypatch.setenv("XDG_CACHE_HOME", str(shutil.copytree(workspace / "cache", tmp_path / "cache")))
    monkeypatch.setattr(search_commands, "should_use_onnx", lambda backend, options: backend == "auto")
    monkeypatch.setattr(onnx_conversion, "write_onnx", fail_conversion)
    return attempts


def assert_same_hits(hits, expected_hits):
    assert hits == [hit | {"score": pytest.approx(hit["score"], abs=1e-3)} for hit in expected_hits]


def test_main_search_returns_the_hits_of_pytorch_without_importing_it(workspace):
    command = [sys.executable, "-c", SCRIPT, workspace / "index", SENTENCES[30]]
    output = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": str(workspace / "cache")})
    assert_same_hits(json.loads(output), search(workspace / "index", SENTENCES[30], backend="torch"))


@pytest.mark.parametrize("role", ["query", "document"])
def test_onnx_encoder_matches_stock_encode(workspace, conversions, role, caplog):
    texts = [*SENTENCES[:20], "water " * 1000, ""]
    with caplog.at_level(logging.INFO):
        embeddings = backends.load_onnx_model(workspace / "model", OPTIONS).create_encoder(role=role)(texts)
    expected = SentenceTransformer(str(workspace / "model")).encode(texts, prompt=PROMPTS[f"{role}_prompt"])
    np.testing.assert_allclose(embeddings, expected, atol=1e-4)
    assert "1 of 22 texts were truncated" in caplog.text


def test_classify_gives_the_scores_of_pytorch_without_loading_its_model(workspace, conversions, monkeypatch):
    arguments = (workspace / "model", SENTENCES[:3], ["train", "water"])
    expected_predictions = classify(*arguments, **PROMPTS, backend="torch")
    monkeypatch.setattr("simcse_st.models.loading.load_model", None)
    for prediction, expected in zip(classify(*arguments, **PROMPTS), expected_predictions, strict=True):
        assert prediction["scores"] == pytest.approx(expected["scores"], abs=1e-5)


def test_search_refuses_a_cached_model_with_another_fingerprint(workspace, conversions, tmp_path):
    manifest_path = shutil.copytree(workspace / "index", tmp_path / "index") / "index.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["fingerprint"]["weights"] = "0" * 64
    manifest_path.write_text(json.dumps(manifest))
    with pytest.raises(SimCSEError, match="another model"):
        search(manifest_path.parent, "train")


def test_search_discards_a_corrupt_conversion(workspace, conversions, tmp_path):
    (graph_path,) = (tmp_path / "cache").rglob("model.onnx")
    graph_path.write_bytes(graph_path.read_bytes()[:-100])
    assert_same_hits(search(workspace / "index", "train"), search(workspace / "index", "train", backend="torch"))
    assert not graph_path.exists()


def test_failed_conversion_is_tried_once_for_each_version_of_a_model(workspace, conversions, tmp_path):
    model_directory = shutil.copytree(workspace / "model", tmp_path / "model")
    for expected_count in (1, 1):
        assert backends.load_onnx_model(model_directory, OPTIONS) is None
        assert len(conversions) == expected_count
    weights_path = model_directory / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes())
    assert backends.load_onnx_model(model_directory, OPTIONS) is None
    assert len(conversions) == 2


def test_unwritable_cache_falls_back_before_converting(workspace, conversions, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace / "index/index.json"))
    assert backends.load_onnx_model(workspace / "model", OPTIONS) is None
    assert not conversions


def test_cache_evicts_deleted_models_and_old_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(onnx_cache, "MAX_ENTRY_COUNT", 2)
    entries = []
    for location in ("a/old@1", "a/newer@1", "a/newest@1", Path(tmp_path, "deleted")):
        entries.append(onnx_cache.CacheEntry.from_model(location, OPTIONS))
        with entries[-1].stage_entry() as staging_directory:
            entries[-1].write_record(staging_directory, None)
            os.utime(staging_directory, (len(entries), len(entries)))
    assert [entry.directory.exists() for entry in entries] == [False, False, True, False]


def test_should_use_onnx_only_without_torch_or_permissions(monkeypatch):
    assert not backends.should_use_onnx("auto", OPTIONS)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert backends.should_use_onnx("auto", OPTIONS)
    assert not backends.should_use_onnx("torch", OPTIONS)
    assert not backends.should_use_onnx("auto", LoadOptions(trust_remote_code=True))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert not backends.should_use_onnx("auto", OPTIONS)
