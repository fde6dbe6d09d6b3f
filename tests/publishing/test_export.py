"""`export` preserves a model's embeddings and settings, in PyTorch and in ONNX Runtime."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from factories import HIDDEN_SIZE, SENTENCES, read_directory_contents
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding
from tokenizers import Tokenizer

from simcse_st import SimCSEError, export, publish
from simcse_st.publishing import onnx

TEXTS = [*SENTENCES[:9], "UPPER Case", " ".join(SENTENCES[:30])]


def build_head_modules():
    return [
        Normalize(),
        Dense(HIDDEN_SIZE, 48, activation_function=torch.nn.ReLU()),
        Dense(48, HIDDEN_SIZE, bias=False, activation_function=None),
        Normalize(),
    ]


@pytest.fixture(scope="module")
def models_by_kind(encoder_paths, tmp_path_factory):
    decoder_directory = tmp_path_factory.mktemp("decoder")
    bpe_config = json.loads(Tokenizer.from_file(f"{encoder_paths['roberta']}/tokenizer.json").to_str())["model"]
    tokenizer = transformers.GPT2Tokenizer(bpe_config["vocab"], [tuple(pair) for pair in bpe_config["merges"]])
    tokenizer.save_pretrained(decoder_directory)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_embd=HIDDEN_SIZE, n_layer=1, n_head=2)
    transformers.GPT2Model(config).save_pretrained(decoder_directory)
    decoder = Transformer(str(decoder_directory))
    decoder.tokenizer.pad_token = decoder.tokenizer.eos_token
    decoder.tokenizer.padding_side = "left"
    bert_tokenizer = Tokenizer.from_file(f"{encoder_paths['bert']}/tokenizer.json")
    static_embedding = StaticEmbedding(bert_tokenizer, embedding_dim=HIDDEN_SIZE)
    lowercasing_encoder = Transformer(encoder_paths["roberta"], max_seq_length=40, do_lower_case=True)
    return {
        "dense": SentenceTransformer(
            modules=[lowercasing_encoder, Pooling(HIDDEN_SIZE, "mean"), *build_head_modules()],
            device="cpu",
            prompts={"query": "q: ", "document": "d: "},
            default_prompt_name="query",
            truncate_dim=20,
            similarity_fn_name="dot",
        ),
        "decoder": SentenceTransformer(modules=[decoder, Pooling(HIDDEN_SIZE, "lasttoken")], device="cpu"),
        "static": SentenceTransformer(modules=[static_embedding, *build_head_modules()], device="cpu"),
    }


def encode_with_onnx(model_directory, texts):
    encodings = Tokenizer.from_file(f"{model_directory}/onnx/tokenizer.json").encode_batch(texts)
    inputs = {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": [encoding.attention_mask for encoding in encodings],
    }
    return onnxruntime.InferenceSession(f"{model_directory}/onnx/model.onnx").run(["sentence_embedding"], inputs)[0]


def assert_any_pooling_returns_embedding(model_directory, expected, output_name):
    """Feed the graph as transformers.js does: it adds the special tokens first, and truncates afterward."""
    tokenizer = Tokenizer.from_file(f"{model_directory}/onnx/tokenizer.json")
    max_length = tokenizer.truncation["max_length"]
    tokenizer.no_truncation()
    encodings = tokenizer.encode_batch(TEXTS)
    assert len(encodings[-1]) > max_length
    inputs = {
        "input_ids": [encoding.ids[:max_length] for encoding in encodings],
        "attention_mask": [encoding.attention_mask[:max_length] for encoding in encodings],
    }
    session = onnxruntime.InferenceSession(f"{model_directory}/onnx/model.onnx")
    assert [output.name for output in session.get_outputs()] == [output_name, "sentence_embedding", "token_states"]
    repeated_embeddings, _, token_states = session.run(None, inputs)
    np.testing.assert_allclose(repeated_embeddings, expected[:, None].repeat(max_length, axis=1), atol=1e-4)
    assert not np.allclose(token_states[:, 0], token_states[:, 1])


@pytest.mark.parametrize("kind", ["dense", "decoder", "static"])
def test_export_preserves_embeddings_and_settings_in_pytorch_and_onnx(models_by_kind, kind, tmp_path):
    model = models_by_kind[kind]
    exported_model = SentenceTransformer(str(export(model, folder=tmp_path, onnx=True)), device="cpu")
    for name in ("truncate_dim", "similarity_fn_name", "prompts", "default_prompt_name", "max_seq_length"):
        assert getattr(exported_model, name) == getattr(model, name)
    for name in ("encode", "encode_query", "encode_document"):
        np.testing.assert_allclose(getattr(exported_model, name)(TEXTS), getattr(model, name)(TEXTS), atol=1e-6)
    assert len({path.stat().st_mode for path in tmp_path.glob("[!.]*.*")}) == 1
    class_paths = [entry["type"] for entry in json.loads((tmp_path / "modules.json").read_text())]
    assert class_paths == [f"sentence_transformers.models.{type(module).__name__}" for module in model]
    assert (tmp_path / "0_TokenEmbedding/model.safetensors").is_file() == (kind == "static")
    prompt = "q: " if kind == "dense" else ""
    onnx_embeddings = encode_with_onnx(tmp_path, [prompt + text for text in TEXTS])
    np.testing.assert_allclose(onnx_embeddings, model.encode(TEXTS), atol=1e-4)
    for content in read_directory_contents(tmp_path).values():
        assert b"site-packages" not in content
        assert bytes(tmp_path.parent) not in content


def test_export_includes_the_card_and_removes_stale_files(get_run, tmp_path):
    robust_directory = get_run("robust").folder
    export(get_run("prompt").folder, tmp_path, onnx=True)
    expected = SentenceTransformer(get_run("prompt").model_path, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(encode_with_onnx(tmp_path, TEXTS), expected, atol=1e-4)
    assert_any_pooling_returns_embedding(tmp_path, expected, "logits")
    foreign_path = tmp_path / "onnx/model_O2.onnx"
    shutil.copy(tmp_path / "onnx/model.onnx", foreign_path)
    with pytest.raises(SimCSEError, match=r"model_O2\.onnx exists and was not written by simcse_st"):
        export(robust_directory, tmp_path)
    foreign_path.unlink()
    export(robust_directory, tmp_path)
    visible_names = {name for name in read_directory_contents(tmp_path) if not name.startswith(".")}
    assert visible_names == set(read_directory_contents(robust_directory / "model"))
    export(robust_directory, tmp_path, query_prompt="query: ", document_prompt="passage: ")
    assert SentenceTransformer(str(tmp_path)).prompts == {"query": "query: ", "document": "passage: "}
    assert not (tmp_path / "README.md").exists()


def test_publish_retains_onnx_files_while_the_weights_are_unchanged(hub, get_run, tmp_path):
    publish(get_run("robust").folder, "me/model", onnx=True)
    publish(get_run("robust").folder, "me/model")
    (tmp_path / "onnx").mkdir()
    for name in ("onnx/model.onnx", "onnx/tokenizer.json"):
        (tmp_path / name).write_bytes(hub.repos["me/model"].files[name])
    expected = SentenceTransformer("me/model", device="cpu").encode(TEXTS)
    np.testing.assert_allclose(encode_with_onnx(tmp_path, TEXTS), expected, atol=1e-4)
    assert_any_pooling_returns_embedding(tmp_path, expected, "last_hidden_state")


def test_export_discards_an_onnx_model_with_different_embeddings(models_by_kind, tmp_path, monkeypatch):
    original_forward = onnx._OnnxWrapper.forward

    def forward_without_mask(self, input_ids, attention_mask):
        return original_forward(self, input_ids, attention_mask.clamp(min=1))

    monkeypatch.setattr(onnx._OnnxWrapper, "forward", forward_without_mask)
    with pytest.raises(SimCSEError, match="was discarded"):
        export(models_by_kind["static"], tmp_path / "out", onnx=True)
    assert not list(tmp_path.iterdir())


def test_export_rejects_a_conflicting_output_or_an_unconvertible_model(get_run, tmp_path):
    run_directory = shutil.copytree(get_run("unsup").folder, tmp_path / "run")
    for source, output_directory, expected_message in [
        (run_directory / "model", run_directory / "model", "is an input"),
        (run_directory, run_directory / "model", "was not written by simcse_st"),
        (get_run("robust").folder, run_directory, "contains a run"),
        (get_run("robust").folder, run_directory / "run.json", "is a file"),
        (get_run("clip").folder, tmp_path / "clip", "text models"),
    ]:
        with pytest.raises(SimCSEError, match=expected_message):
            export(source, output_directory, onnx=True)
    assert read_directory_contents(run_directory) == read_directory_contents(get_run("unsup").folder)
