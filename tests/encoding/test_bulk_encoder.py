"""`BulkEncoder` and `PretokenizedTexts`, compared with the stock `encode`."""

import logging
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from factories import ARCHITECTURES, HIDDEN_SIZE, SENTENCES, build_toy_model
from sentence_models import PROMPTS, build_sentence_model, save_decoder
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from transformers import AutoTokenizer

from simcse_st import BulkEncoder
from simcse_st.encoding import backends, bulk_encoder
from simcse_st.encoding.bulk_encoder import NonFiniteEmbeddingError, PretokenizedTexts
from simcse_st.models.loading import copy_with_prompts
from simcse_st.tokenization.bulk_tokenizer import BulkTokenizer

LONG_TEXT = "word " * 300
TEXTS = [*SENTENCES[:110], "", "  padded ", "[MASK] <mask>", SENTENCES[0], LONG_TEXT]


def assert_matches_stock_encode(model, task=None, backend_class=backends.PackedBackend):
    encoder = BulkEncoder(model, "fp32", task)
    stock_encode = getattr(model, f"encode_{task}" if task else "encode")
    np.testing.assert_allclose(encoder(TEXTS), stock_encode(TEXTS), atol=2e-5)
    assert isinstance(encoder._text_backend, backend_class)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bulk_encoder_matches_stock_for_every_architecture(encoder_paths, architecture, monkeypatch):
    monkeypatch.setattr(bulk_encoder, "CHUNK_SIZE", 50)
    model = SentenceTransformer(encoder_paths[architecture], device="cpu", prompts={"query": "find: "})
    model.max_seq_length = 100
    assert_matches_stock_encode(model, "query")


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
@pytest.mark.parametrize(
    "options",
    [
        {"include_prompt": False},
        {"include_prompt": False, "mode": "cls"},
        {"dense": True, "truncate_dim": 8, "mode": "lasttoken"},
        {"mode": "max", "transformer": {"do_lower_case": True, "max_seq_length": 20}},
    ],
    ids=str,
)
def test_bulk_encoder_applies_model_settings(encoder_paths, architecture, options):
    model_kwargs = {"transformer": {"max_seq_length": 100}} | options
    model = build_sentence_model(encoder_paths[architecture], prompts=PROMPTS, **model_kwargs)
    assert_matches_stock_encode(model, "document")


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("mode", ["lasttoken", "weightedmean"])
def test_bulk_encoder_packs_decoders_with_causal_mask(encoder_paths, tmp_path, architecture, mode):
    model = build_sentence_model(save_decoder(architecture, encoder_paths["roberta"], tmp_path), mode)
    assert_matches_stock_encode(model)
    model.tokenizer.padding_side = "left"
    np.testing.assert_allclose(BulkEncoder(model, "fp32")(TEXTS[:9]), model.encode(TEXTS[:9], batch_size=1), atol=2e-5)


@pytest.mark.parametrize("task", [None, "query", "document"])
def test_bulk_encoder_selects_stock_prompt(encoder_paths, task):
    model = SentenceTransformer(encoder_paths["bert"], device="cpu")
    assert_matches_stock_encode(copy_with_prompts(model, "find: ", None), task)
    assert_matches_stock_encode(copy_with_prompts(model, None, "text: "), task)
    assert_matches_stock_encode(model, task)


@pytest.mark.parametrize("max_length", [None, 7])
def test_bulk_encoder_matches_stock_for_static_model(encoder_paths, max_length):
    table = StaticEmbedding(AutoTokenizer.from_pretrained(encoder_paths["bert"]), embedding_dim=HIDDEN_SIZE)
    if max_length:
        table.tokenizer.enable_truncation(max_length)
    model = SentenceTransformer(modules=[table, Dense(HIDDEN_SIZE, 16), Normalize()], device="cpu", prompts=PROMPTS)
    for task in (None, "query"):
        assert_matches_stock_encode(model, task, backends.StaticBackend)


@pytest.mark.parametrize("can_pack", [True, False])
def test_bulk_encoder_truncates_to_position_limit_and_logs_once(encoder_paths, monkeypatch, caplog, can_pack):
    if not can_pack:
        monkeypatch.setattr(BulkEncoder, "_find_layout", lambda self, dtype: None)
    monkeypatch.setattr(bulk_encoder, "CHUNK_SIZE", 2)
    model = SentenceTransformer(encoder_paths["roberta"], device="cpu")
    texts = [LONG_TEXT, "Short.", "other " * 300]
    assert model.max_seq_length == 130
    caplog.clear()
    with caplog.at_level(logging.INFO, "simcse_st"):
        actual = BulkEncoder(model, "fp32")(texts)
        PretokenizedTexts(texts).compute_embeddings(model)
    assert caplog.messages == ["2 of 3 texts were truncated to the model's maximum length of 128 tokens."]
    model.max_seq_length = 128
    np.testing.assert_allclose(actual, model.encode(texts), atol=2e-5)


@pytest.mark.parametrize("can_pack", [True, False])
@pytest.mark.parametrize("text_count", [1, 40])
def test_bulk_encoder_explicit_precision_is_independent_of_text_count(encoder_paths, monkeypatch, can_pack, text_count):
    if not can_pack:
        monkeypatch.setattr(BulkEncoder, "_find_layout", lambda self, dtype: None)
    model = SentenceTransformer(encoder_paths["bert"], device="cpu")
    output_dtypes = set()
    feed_forward = model[0].model.encoder.layer[0].intermediate
    feed_forward.register_forward_hook(lambda module, inputs, output: output_dtypes.add(output.dtype))
    BulkEncoder(model, "bf16")(SENTENCES[:1])  # The startup check also computes in fp32.
    output_dtypes.clear()
    BulkEncoder(model, "bf16")(SENTENCES[:text_count])
    assert output_dtypes == {torch.bfloat16}


@pytest.mark.parametrize("text", ["Is it OK?", "", "a " * 127])
def test_bulk_encoder_gives_stock_fp32_embedding_for_single_query(encoder_paths, monkeypatch, text):
    monkeypatch.setattr("simcse_st.kernels.precision.has_native_bf16", lambda: len(text) < 100)
    options = {"prompts": {"query": "find: "}, "default_prompt_name": "query"}
    model = build_sentence_model(encoder_paths["bert"], include_prompt=False, dense=True, **options).train()
    actual = BulkEncoder(model)([text], normalize=True)
    assert model.training
    np.testing.assert_allclose(actual, model.encode([text], normalize_embeddings=True), atol=2e-6)


def test_bulk_encoder_does_not_pad_short_texts_to_longest(encoder_paths, monkeypatch):
    monkeypatch.setattr(backends, "get_cpu_token_budget", lambda: 4096)
    model = SentenceTransformer(encoder_paths["bert"], device="cpu")
    padded_sizes = []
    model[1].register_forward_pre_hook(lambda module, inputs: padded_sizes.append(inputs[0]["attention_mask"].numel()))
    BulkEncoder(model, "fp32")([LONG_TEXT, *map(str, range(1000))])
    assert max(padded_sizes) <= 3 * 4096 < 128 * 800  # about 800 short texts would fit in the long text's batch


def test_bulk_encoder_is_thread_safe(encoder_paths):
    repeat_count = 40
    # If any thread ran the model in training mode, dropout would change its embeddings.
    model = build_toy_model(encoder_paths["bert"], "cls", dropout=0.5).train()
    shared_encoder = BulkEncoder(model, "fp32")
    other_model = build_toy_model(encoder_paths["bert"], "mean")
    jobs = [
        lambda: shared_encoder(SENTENCES[:1]),
        lambda: shared_encoder(SENTENCES[:40]),
        lambda: BulkEncoder(model, "bf16")(SENTENCES[5:9]),
        lambda: BulkEncoder(copy_with_prompts(model, "find: ", None), "fp32", "query")(SENTENCES[:3]),
        lambda: BulkEncoder(other_model, "fp32")([*SENTENCES[:3], LONG_TEXT]),
        lambda: other_model.encode([*SENTENCES[:3], LONG_TEXT]),
    ]
    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as executor:
            actual = list(executor.map(lambda job: job(), jobs * repeat_count))
    finally:
        sys.setswitchinterval(original_interval)
    expected = [job() for job in jobs] * repeat_count
    for actual_embeddings, expected_embeddings in zip(actual, expected, strict=True):
        assert np.array_equal(actual_embeddings, expected_embeddings)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


def test_pretokenized_texts_tokenize_once_and_use_current_weights(encoder_paths, monkeypatch):
    model = build_toy_model(encoder_paths["bert"], "mean")
    pretokenized = PretokenizedTexts(TEXTS)
    initial_embeddings = pretokenized.compute_embeddings(model)
    word_embeddings = model[0].model.embeddings.word_embeddings.weight.data
    word_embeddings.copy_(word_embeddings.roll(1, 0))
    with monkeypatch.context() as patch:
        patch.delattr(BulkTokenizer, "__call__")
        updated_embeddings = pretokenized.compute_embeddings(model)
    np.testing.assert_allclose(updated_embeddings, model.encode(TEXTS), atol=2e-5)
    assert not torch.allclose(initial_embeddings, updated_embeddings, atol=0.01)

    other_model = build_toy_model(encoder_paths["roberta"], "cls")
    np.testing.assert_allclose(pretokenized.compute_embeddings(other_model), other_model.encode(TEXTS), atol=2e-5)
    other_model[0].model.embeddings.LayerNorm.bias.data[0] = torch.nan
    with pytest.raises(NonFiniteEmbeddingError):
        pretokenized.compute_embeddings(other_model)


def test_packed_backend_releases_batch_outputs(encoder_paths):
    encoder = BulkEncoder(SentenceTransformer(encoder_paths["bert"], device="cpu"))
    output_references = []
    live_counts = []

    def record_live_outputs(module, inputs, features):
        live_counts.append(sum(reference() is not None for reference in output_references))
        output_references.append(weakref.ref(features["sentence_embedding"]))

    encoder._text_backend.packed_model.register_forward_hook(record_live_outputs)
    encoder(SENTENCES)
    assert len(live_counts) > 3
    assert max(live_counts) <= 1
