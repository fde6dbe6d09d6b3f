"""Models that share an encoder run it once, and each still matches `SentenceTransformer.encode`."""

import numpy as np
import pytest
from factories import DEV_PATH, HIDDEN_SIZE, SENTENCES
from sentence_models import PROMPTS, build_sentence_model
from sentence_transformers.base.modules import Dense

from simcse_st import SimCSEError, evaluate, report
from simcse_st.encoding.bulk_encoder import BulkEncoder
from simcse_st.evaluation import encoder_cache
from simcse_st.evaluation.encoder_cache import SharedEncoderCache

TEXTS = [*SENTENCES[:20], " ".join(SENTENCES[:5])]


@pytest.fixture
def encoder_calls(monkeypatch):
    """The texts of each call of a BulkEncoder."""
    calls = []
    original_call = BulkEncoder.__call__

    def record_call(self, texts):
        calls.append(texts)
        return original_call(self, texts)

    monkeypatch.setattr(BulkEncoder, "__call__", record_call)
    return calls


def assert_cache_matches_encode(*models):
    cache = SharedEncoderCache(TEXTS)
    for model in models:
        np.testing.assert_allclose(cache.encode_texts(model), model.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("dense_flags", [(False, True), (True, False)])
@pytest.mark.parametrize("options", [{}, {"truncate_dim": 5}, {"prompts": PROMPTS, "default_prompt_name": "query"}])
def test_encode_texts_reuses_shared_encoder(encoder_paths, encoder_calls, monkeypatch, dense_flags, options):
    monkeypatch.setattr(encoder_cache, "CHUNK_SIZE", 8)
    models = [build_sentence_model(encoder_paths["bert"], dense=dense, **options) for dense in dense_flags]
    assert_cache_matches_encode(*models)
    assert len(encoder_calls) == 1


@pytest.mark.parametrize(
    "overrides",
    [
        {"mode": "cls"},
        {"prompts": PROMPTS, "default_prompt_name": "query"},
        {"transformer": {"max_seq_length": 30}},
    ],
)
def test_encode_texts_misses_cache_when_settings_differ(encoder_paths, encoder_calls, overrides):
    base_model = build_sentence_model(encoder_paths["bert"])
    modified_model = build_sentence_model(encoder_paths["bert"], dense=True, **overrides)
    assert_cache_matches_encode(base_model, modified_model)
    assert len(encoder_calls) == 2


def test_encode_texts_misses_cache_when_one_token_embedding_differs(encoder_paths, encoder_calls):
    base_model = build_sentence_model(encoder_paths["bert"])
    modified_model = build_sentence_model(encoder_paths["bert"], dense=True)
    token_id = modified_model.tokenizer.encode(TEXTS[7])[2]
    modified_model[0].model.get_input_embeddings().weight.data[token_id, 0] += 1
    assert_cache_matches_encode(base_model, modified_model)
    assert len(encoder_calls) == 2


def test_encode_texts_keeps_token_level_module_in_encoder(encoder_paths):
    model = build_sentence_model(encoder_paths["bert"])
    model.append(Dense(HIDDEN_SIZE, 4, module_input_name="token_embeddings"))
    assert_cache_matches_encode(model)


def test_encode_texts_rejects_non_finite_head_output(encoder_paths):
    model = build_sentence_model(encoder_paths["bert"], dense=True)
    model[2].linear.bias.data[0] = np.nan
    with pytest.raises(SimCSEError, match="not finite"):
        SharedEncoderCache(TEXTS).encode_texts(model)


def test_evaluate_and_report_each_run_shared_encoder_once(encoder_paths, encoder_calls, tmp_path):
    base_model = build_sentence_model(encoder_paths["bert"])
    adapted_model = build_sentence_model(encoder_paths["bert"], dense=True)
    evaluate(base_model, adapted_model, data=DEV_PATH)
    report(adapted_model, DEV_PATH, tmp_path / "page.html", before=base_model)
    assert len(encoder_calls) == 2
