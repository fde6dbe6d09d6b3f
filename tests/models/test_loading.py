"""A checkpoint loads completely, or is rejected with a one-line error."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from checkpoint_edits import EDITED_WEIGHT_NAME, WEIGHT_TRANSFORMS, edit_weights, save_model
from datasets import Dataset
from factories import HIDDEN_SIZE, SENTENCES, build_toy_model
from safetensors.torch import load_file
from sentence_models import build_sentence_model, save_decoder
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from simcse_st import BulkEncoder, SimCSEError, train
from simcse_st.methods.finetuning import build_training_prompts
from simcse_st.models.loading import load_base_model, load_encoder, load_model
from simcse_st.models.options import LoadOptions
from simcse_st.modules.towers import build_encoder_tower, build_two_tower_model
from simcse_st.training.collator import TokenCollator

TEXTS = SENTENCES[:4]


@pytest.mark.parametrize("load_function", [load_model, load_encoder])
@pytest.mark.parametrize(
    ("transform_name", "expected"),
    [("renamed", r"word_embeddings.* and \d+ more"), ("removed", EDITED_WEIGHT_NAME), ("reshaped", EDITED_WEIGHT_NAME)],
)
def test_load_checkpoint_names_missing_weights(encoder_paths, tmp_path, load_function, transform_name, expected):
    directory = shutil.copytree(encoder_paths["bert"], tmp_path / "model")
    edit_weights(directory, WEIGHT_TRANSFORMS[transform_name])
    with pytest.raises(SimCSEError, match=f"^cannot load .*{expected}.*$"):
        load_function(str(directory))


def test_load_checkpoint_rejects_other_shapes_with_trust(encoder_paths, tmp_path):
    directory = shutil.copytree(encoder_paths["bert"], tmp_path / "model")
    edit_weights(directory, WEIGHT_TRANSFORMS["reshaped"])
    with pytest.raises(SimCSEError, match="shapes of its weights"):
        load_model(directory, LoadOptions(trust_remote_code=True))


def test_load_model_accepts_a_pretraining_head_and_no_pooler(encoder_paths, tmp_path):
    directory = shutil.copytree(encoder_paths["bert"], tmp_path / "model")
    transformers.AutoModelForMaskedLM.from_pretrained(encoder_paths["bert"]).save_pretrained(directory)
    assert not any("pooler" in name for name in load_file(directory / "model.safetensors"))
    np.testing.assert_array_equal(load_model(directory).encode(TEXTS), load_model(encoder_paths["bert"]).encode(TEXTS))


def test_load_model_names_missing_weights_of_later_modules(encoder_paths, tmp_path):
    dense_directory = save_model(build_sentence_model(encoder_paths["bert"], dense=True), tmp_path / "dense")
    edit_weights(dense_directory / "2_Dense", WEIGHT_TRANSFORMS["renamed"])
    with pytest.raises(SimCSEError, match=r'^cannot load .*Dense.*Missing.*"linear.weight".*$'):
        load_model(dense_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder_paths["bert"])
    static_embedding = StaticEmbedding(tokenizer, embedding_dim=HIDDEN_SIZE)
    static_directory = save_model(SentenceTransformer(modules=[static_embedding]), tmp_path / "static")
    edit_weights(static_directory, WEIGHT_TRANSFORMS["renamed"])
    with pytest.raises(SimCSEError, match=r"^cannot load .*embedding"):
        load_model(static_directory)


def test_load_model_checks_each_tower(encoder_paths, tmp_path):
    towers = {name: build_encoder_tower(load_encoder(encoder_paths["bert"]), 8) for name in ("query", "document")}
    directory = save_model(build_two_tower_model(towers), tmp_path / "model")
    edit_weights(directory / "document_0_Transformer", WEIGHT_TRANSFORMS["removed"])
    with pytest.raises(SimCSEError, match=EDITED_WEIGHT_NAME):
        load_model(directory)
    shutil.rmtree(directory / "query_1_Pooling")
    with pytest.raises(SimCSEError, match="module directory query_1_Pooling"):
        load_model(directory)


@pytest.mark.parametrize("name", ["1_Pooling", "2_Dense"])
def test_load_model_names_a_missing_module_directory(encoder_paths, tmp_path, name):
    model = build_sentence_model(encoder_paths["bert"], dense=True)
    directory = save_model(model, tmp_path / "model")
    shutil.rmtree(directory / "3_Normalize")  # as on the Hub
    np.testing.assert_allclose(load_model(directory).encode(TEXTS), model.encode(TEXTS), atol=1e-6)
    for remove_config in (lambda path: (path / "config.json").unlink(), shutil.rmtree):
        remove_config(directory / name)
        with pytest.raises(SimCSEError, match=f"module directory {name}"):
            load_model(directory)


def test_load_model_rejects_a_module_outside_its_directory(encoder_paths, tmp_path):
    modules_path = save_model(build_sentence_model(encoder_paths["bert"]), tmp_path / "model") / "modules.json"
    modules_path.write_text(modules_path.read_text().replace("1_Pooling", "../1_Pooling"))
    with pytest.raises(SimCSEError, match="outside its directory"):
        load_model(modules_path.parent)


@pytest.mark.parametrize("can_pack", [True, False])
def test_require_embedding_rows_rejects_only_texts_with_the_token(encoder_paths, monkeypatch, can_pack):
    if not can_pack:
        monkeypatch.setattr(BulkEncoder, "_find_layout", lambda self, dtype: None)
    model = build_toy_model(encoder_paths["bert"], "mean")
    model.tokenizer.add_tokens(["<extra>"])
    np.testing.assert_allclose(BulkEncoder(model, "fp32")(TEXTS), model.encode(TEXTS), atol=2e-5)
    texts = [*TEXTS, "An <extra> token."]
    with pytest.raises(SimCSEError, match=r"token '<extra>' has id (\d+).* only \1 rows"):
        BulkEncoder(model, "fp32")(texts)
    with pytest.raises(SimCSEError, match="token '<extra>'"):
        TokenCollator(model, Dataset.from_dict({"text": texts}), "dropout", 32)


def test_load_model_replaces_a_pad_token_without_a_row(encoder_paths, tmp_path):
    directory = save_decoder("gpt2", encoder_paths["roberta"], tmp_path)
    expected = load_model(directory).encode(TEXTS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(directory)
    np.testing.assert_allclose(load_model(directory).encode(TEXTS), expected, atol=1e-6)


def test_train_robust_ignores_a_bare_decoder_chat_template(encoder_paths, fast_train_kwargs, tmp_path):
    directory = Path(save_decoder("llama", encoder_paths["roberta"], tmp_path / "base"))
    expected = load_model(directory).encode(TEXTS)
    template = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}.{% endfor %}"
    (directory / "chat_template.jinja").write_text(template, encoding="utf-8")
    assert "message" in SentenceTransformer(str(directory)).modalities
    settings = {"base_model": directory, "dev": "none", "test": "none", "max_steps": 2, "learning_rate": 1e-9}
    result = train("robust", **fast_train_kwargs | settings, out=tmp_path / "run")
    assert result.run.code_path == "packed"
    np.testing.assert_allclose(SentenceTransformer(result.model_path).encode(TEXTS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("prompts", "default_prompt_name", "expected"),
    [
        ({"query": "q: ", "document": "d: ", "passage": "p: "}, None, ("q: ", "d: ")),
        ({"query": "q: ", "passage": "p: ", "corpus": "c: "}, None, ("q: ", "p: ")),
        ({"corpus": "c: "}, None, ("", "c: ")),
        ({"query": "q: "}, None, ("q: ", "")),
        ({"query": "q: "}, "query", ("q: ", "")),
        ({"other": "o: "}, "other", ("", "")),
    ],
    ids=str,
)
def test_get_prompt_agrees_in_training_and_inference(encoder_paths, tmp_path, prompts, default_prompt_name, expected):
    base_model = build_sentence_model(encoder_paths["bert"], prompts=prompts, default_prompt_name=default_prompt_name)
    model = load_base_model(save_model(base_model, tmp_path / "base"))
    training_prompts = build_training_prompts(model, ["anchor", "positive"], asymmetric=True).get("prompts", {})
    assert (training_prompts.get("anchor", ""), training_prompts.get("positive", "")) == expected
    reloaded_model = SentenceTransformer(str(save_model(model, tmp_path / "export")))
    for task, prompt in zip(("query", "document"), expected, strict=True):
        expected_embeddings = model.encode([prompt + text for text in TEXTS], prompt="")
        np.testing.assert_allclose(getattr(reloaded_model, f"encode_{task}")(TEXTS), expected_embeddings, atol=2e-5)
        np.testing.assert_allclose(BulkEncoder(reloaded_model, "fp32", task)(TEXTS), expected_embeddings, atol=2e-5)
