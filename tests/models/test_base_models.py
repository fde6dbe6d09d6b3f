"""Training preserves a base model's modules and settings, and loading rejects a model that is incomplete."""

import json
import shutil
import socket

import datasets
import numpy as np
import pytest
import torch
import transformers
from factories import DEV_PATH, HIDDEN_SIZE, SENTENCES, load_run_weights, read_directory_contents
from loopback_hub import MockRepository
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from simcse_st import SimCSEError, STSBEvaluator, encode, evaluate, load_run, publish, train
from simcse_st.cli.main import main
from simcse_st.hub import connectivity
from simcse_st.models.loading import load_model
from simcse_st.models.options import LoadOptions
from simcse_st.publishing.model_card import render_card

TEXTS = ["A DOG runs.", "A cat sleeps.", "word " * 200, *SENTENCES[:3]]
PROMPT_KWARGS = {"query_prompt": "query: ", "document_prompt": "passage: "}
# Each recipe that preserves the base model's modules, with the kinds of base model that it is tested on.
BASE_KINDS_BY_RECIPE = {
    "unsup": ["normalized", "prompted", "dense", "decoder"],
    "sup": ["prompted", "dense"],
    "robust": ["normalized", "dense"],
    "sup-robust": ["prompted", "decoder"],
    "distil": ["prompted", "dense", "decoder"],
    "sbert": ["prompted", "dense", "decoder"],
}


@pytest.fixture(scope="module")
def base_models_directory(encoder_paths, tmp_path_factory):
    directory = tmp_path_factory.mktemp("base_models")
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder_paths["roberta"])
    config = transformers.GPT2Config(
        vocab_size=700, n_positions=128, n_embd=HIDDEN_SIZE, n_layer=2, n_head=2, eos_token_id=2
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(directory / "bare-decoder")
    merges = [tuple(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    decoder_tokenizer = transformers.GPT2Tokenizer(
        vocab=tokenizer.get_vocab(), merges=merges, eos_token="</s>", bos_token="</s>", unk_token="</s>"
    )
    decoder_tokenizer.save_pretrained(directory / "bare-decoder")
    decoder = Transformer(str(directory / "bare-decoder"))
    decoder.tokenizer.pad_token = decoder.tokenizer.eos_token

    lowercasing_encoder = Transformer(encoder_paths["roberta"], max_seq_length=24, do_lower_case=True)
    dense_modules = [lowercasing_encoder, Pooling(HIDDEN_SIZE, "cls"), Dense(HIDDEN_SIZE, 20)]
    models = {
        "normalized": SentenceTransformer(
            modules=[Transformer(encoder_paths["bert"]), Pooling(HIDDEN_SIZE, "mean"), Normalize()]
        ),
        "dense": SentenceTransformer(
            modules=dense_modules, truncate_dim=12, similarity_fn_name="dot", prompts={"query": "q: "}
        ),
        "decoder": SentenceTransformer(modules=[decoder, Pooling(HIDDEN_SIZE, "lasttoken"), Normalize()]),
    }
    for name, model in models.items():
        model.save(str(directory / name), create_model_card=False)
    return directory


@pytest.fixture
def noop_train_kwargs(fast_train_kwargs, toy_data_directory, tmp_path):
    """A negligible learning rate, and no validation set that could restore the base model's weights."""
    return fast_train_kwargs | {
        "train": toy_data_directory / "nli.jsonl",
        "dev": "none",
        "test": "none",
        "max_steps": 2,
        "learning_rate": 1e-9,
        "out": tmp_path / "run",
    }


def assert_equivalent_models(actual, expected):
    for name in ("encode_query", "encode_document"):
        np.testing.assert_allclose(getattr(actual, name)(TEXTS), getattr(expected, name)(TEXTS), atol=1e-4)
    for name in ("max_seq_length", "truncate_dim", "similarity_fn_name"):
        assert getattr(actual, name) == getattr(expected, name)


def format_flags(kwargs):
    return [f"--{name.replace('_', '-')}={value}" for name, value in kwargs.items()]


def add_query_prefix(texts):
    return [f"query: {text}" for text in texts]


@pytest.mark.parametrize(
    ("recipe", "base_kind"), [(recipe, kind) for recipe, kinds in BASE_KINDS_BY_RECIPE.items() for kind in kinds]
)
def test_train_preserves_base_model_modules(base_models_directory, noop_train_kwargs, encoder_paths, recipe, base_kind):
    base_model_path = str(base_models_directory / base_kind.replace("prompted", "normalized"))
    train_kwargs = noop_train_kwargs | {"base_model": base_model_path}
    expected_prompts = None
    if base_kind == "prompted":
        train_kwargs |= PROMPT_KWARGS
        expected_prompts = {"query": "query: ", "document": "passage: "}
    if recipe == "distil":
        train_kwargs["teachers"] = encoder_paths["bert"]
    result = train(recipe, **train_kwargs)
    expected_model = SentenceTransformer(base_model_path, prompts=expected_prompts)
    assert_equivalent_models(SentenceTransformer(result.model_path), expected_model)
    assert result.run.best_step == 2


def test_train_pooling_flag_changes_only_the_pooling(base_models_directory, noop_train_kwargs):
    result = train("robust", **noop_train_kwargs | {"base_model": base_models_directory / "dense"}, pooling="max")
    expected_model = SentenceTransformer(str(base_models_directory / "dense"))
    expected_model[1].pooling_mode = "max"
    assert_equivalent_models(SentenceTransformer(result.model_path), expected_model)


def test_prompt_flags_match_prefixed_texts_in_train_and_evaluate(base_models_directory, fast_train_kwargs, tmp_path):
    base_model_path = base_models_directory / "normalized"
    (tmp_path / "prefixed.txt").write_text("\n".join(add_query_prefix(SENTENCES[:200])))
    train_kwargs = fast_train_kwargs | {
        "base_model": base_model_path,
        "dev": "none",
        "test": "none",
        "dropout": 0,
        "max_length": 64,
    }
    train(**train_kwargs, **PROMPT_KWARGS, out=tmp_path / "flag")
    train(**train_kwargs | {"train": tmp_path / "prefixed.txt"}, out=tmp_path / "prefixed")
    assert (load_run_weights(tmp_path / "flag") - load_run_weights(tmp_path / "prefixed")).abs().mean() < 1e-5

    pairs = STSBEvaluator.load(DEV_PATH).pairs
    evaluator = STSBEvaluator(add_query_prefix(pairs.sentences1), add_query_prefix(pairs.sentences2), pairs.gold_scores)
    expected = evaluator(SentenceTransformer(str(base_model_path)))["spearman"]
    actual = evaluate(base_model_path, data=DEV_PATH, **PROMPT_KWARGS)["dev"]["spearman"]
    assert actual == pytest.approx(expected, abs=0.01)


def test_train_gives_a_bare_decoder_last_token_pooling_and_a_pad_token(base_models_directory, noop_train_kwargs):
    train_kwargs = noop_train_kwargs | {"base_model": base_models_directory / "bare-decoder"}
    result = train("robust", **train_kwargs)
    actual = SentenceTransformer(result.model_path).encode(TEXTS, normalize_embeddings=True)
    expected = SentenceTransformer(str(base_models_directory / "decoder")).encode(TEXTS)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    with pytest.raises(SimCSEError, match="first token"):
        train("unsup", **train_kwargs, pooling="cls", overwrite=True)
    with pytest.raises(SimCSEError, match="no mask token"):
        train("prompt", **train_kwargs, overwrite=True)


def test_train_restores_base_model_and_skips_push_without_improvement(
    hub, fast_train_kwargs, encoder_paths, tmp_path, capsys
):
    # These scores equal the base model's similarities, so any training lowers the correlation.
    dev_path = tmp_path / "base_similarities.tsv"
    pairs = STSBEvaluator.load(fast_train_kwargs["dev"]).pairs
    rows = zip(pairs.sentences1, pairs.sentences2, 1 - pairs.gold_scores, strict=True)
    lines = [f"{first}\t{second}\t{score}\n" for first, second, score in rows]
    dev_path.write_text("sentence1\tsentence2\tscore\n" + "".join(lines))
    flags = format_flags(fast_train_kwargs | {"dev": dev_path})
    assert main(["train", "robust", *flags, "--push-to-hub", "me/worse", "--out", str(tmp_path / "run")]) == 0

    summary = capsys.readouterr().out
    assert summary.startswith("No checkpoint beat the base model")
    assert "Publish" not in summary
    run = load_run(tmp_path / "run")
    assert run.best_step == 0
    assert run.dev_spearman == pytest.approx(100, abs=0.01)
    assert run.test.trained == run.test.start
    exported_model = SentenceTransformer(str(tmp_path / "run/model"))
    assert_equivalent_models(exported_model, SentenceTransformer(encoder_paths["bert"]))
    for repo in hub.repos.values():
        assert not any(name.endswith(".safetensors") for name in repo.files)
    card_text = render_card(run)
    assert "**No checkpoint beat" in card_text
    assert "ntrained" not in card_text


def test_train_without_validation_set_reports_unmeasured_quality(noop_train_kwargs, capsys):
    assert main(["train", *format_flags(noop_train_kwargs)]) == 0
    summary = capsys.readouterr().out
    assert summary.startswith("The model's quality was not measured")
    assert "--record" in summary
    assert "was not measured" in (noop_train_kwargs["out"] / "model/README.md").read_text()


def test_train_rejects_text_outside_the_tokenizer_vocabulary(noop_train_kwargs, tmp_path):
    (tmp_path / "zh.txt").write_text("\n".join(f"我的订单还没有到 {number}" for number in range(30)), encoding="utf-8")
    with pytest.raises(SimCSEError, match=r"does not support this text.*multilingual"):
        train("robust", **noop_train_kwargs | {"train": tmp_path / "zh.txt"})


def test_load_model_logs_default_pooling_and_accepts_an_override(encoder_paths, caplog):
    with caplog.at_level("INFO"):
        load_model(encoder_paths["bert"])
    assert "has no pooling module" in caplog.text
    token_embeddings = SentenceTransformer(encoder_paths["bert"]).encode(TEXTS[0], output_value="token_embeddings")
    actual = load_model(encoder_paths["bert"], LoadOptions(pooling="cls")).encode(TEXTS[0])
    np.testing.assert_allclose(actual, token_embeddings[0], atol=1e-6)


def test_train_on_pickled_weights_omits_trust_remote_code_from_the_card(encoder_paths, noop_train_kwargs, tmp_path):
    model_directory = shutil.copytree(encoder_paths["bert"], tmp_path / "pickled")
    state_dict = transformers.AutoModel.from_pretrained(model_directory).state_dict()
    torch.save(state_dict, model_directory / "pytorch_model.bin")
    (model_directory / "model.safetensors").unlink()
    for permission in ("allow_pickle", "trust_remote_code"):
        result = train(**noop_train_kwargs | {"base_model": model_directory, permission: True}, overwrite=True)
        assert "trust_remote_code" not in render_card(result.run).partition("## Method")[0]


@pytest.mark.parametrize("deleted_name", ["tokenizer.json", "modules.json"])
def test_evaluate_rejects_a_run_with_a_missing_file(get_run, tmp_path, deleted_name):
    run_directory = shutil.copytree(get_run("robust").folder, tmp_path / "run")
    (run_directory / "model" / deleted_name).unlink()
    for source in (run_directory, run_directory / "model"):
        with pytest.raises(SimCSEError, match=r"is corrupt|cannot load"):
            evaluate(source, data=DEV_PATH, include_seen=True)


def test_resume_distinguishes_base_models_with_the_same_name(get_run, noop_train_kwargs):
    train(**noop_train_kwargs | {"base_model": get_run("unsup").model_path})
    with pytest.raises(SimCSEError, match="--base-model has changed"):
        train(**noop_train_kwargs | {"base_model": get_run("robust").model_path}, resume=True)


def test_train_omits_local_directories_from_record_and_card(noop_train_kwargs, encoder_paths, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(encoder_paths["bert"], tmp_path / "acme/encoder")
    shutil.copy(noop_train_kwargs["train"], tmp_path / "acme/t.jsonl")
    paths = {"train": "~/acme/t.jsonl", "base_model": "~/acme/encoder", "teachers": "~/acme/encoder"}
    result = train("distil", **noop_train_kwargs | paths)
    assert result.run.settings["train"] == "t.jsonl"
    assert result.run.base_model_id is None
    assert b"acme" not in b"".join(read_directory_contents(result.folder).values())
    assert "acme" not in publish(result.folder, "me/model", dry_run=True).card


@pytest.mark.parametrize("fault", ["drop", 503])
def test_encode_loads_a_cached_model_while_the_hub_is_down(hub, encoder_paths, fault):
    hub.repos["me/cached"] = MockRepository(read_directory_contents(encoder_paths["bert"]))
    expected = encode("me/cached", TEXTS)
    hub.faults = {"/": fault}
    np.testing.assert_array_equal(encode("me/cached", TEXTS), expected)
    with pytest.raises(SimCSEError, match="did not return a model"):
        encode("me/other", TEXTS)


def test_encode_probes_an_unresponsive_hub_only_once(hub, encoder_paths, monkeypatch):
    hub.repos["me/cached"] = MockRepository(read_directory_contents(encoder_paths["bert"]))
    expected = encode("me/cached", TEXTS)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}")
        monkeypatch.setattr(connectivity, "_PROBE_TIMEOUT_SECONDS", 0.2)
        monkeypatch.setattr(connectivity, "_next_probe_time", 0.0)
        hub.requests.clear()
        for _ in range(2):
            np.testing.assert_array_equal(encode("me/cached", TEXTS), expected)
        unresponsive_server.setblocking(False)
        connection, _ = unresponsive_server.accept()
        connection.close()
        with pytest.raises(BlockingIOError):
            unresponsive_server.accept()
    assert not hub.requests
