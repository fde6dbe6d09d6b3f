"""Sliding-window and chunked attention on the packed path, compared with the masks of transformers."""

import graph_recording
import numpy as np
import pytest
from factories import SENTENCES, build_toy_model
from packed_batches import build_batch, build_training_loop, compute_loss_and_gradient
from sentence_models import build_sentence_model, save_decoder

from simcse_st import BulkEncoder
from simcse_st.encoding.backends import PackedBackend

WINDOW_SIZE = 48  # longer than the probe texts of the startup check
BASE_CONFIG = {"num_key_value_heads": 1, "intermediate_size": 32, "head_dim": 16, "pad_token_id": 0}
SLIDING_CONFIG = {"sliding_window": WINDOW_SIZE, "layer_types": ["sliding_attention", "full_attention"]}
MOE_CONFIG = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
CHUNKED_CONFIG = {"attention_chunk_size": WINDOW_SIZE, "moe_layers": [], "intermediate_size_mlp": 32}
DECODER_CONFIGS = {
    "qwen2_moe": ("qwen2_moe", SLIDING_CONFIG | MOE_CONFIG | {"use_sliding_window": True}),
    "phimoe": ("phimoe", {"sliding_window": WINDOW_SIZE, "num_local_experts": 2}),
    "mistral": ("mistral", {"sliding_window": WINDOW_SIZE}),
    "bidirectional mistral": ("mistral", {"sliding_window": WINDOW_SIZE, "is_causal": False}),
    "gemma3": ("gemma3_text", SLIDING_CONFIG),
    "bidirectional gemma3": ("gemma3_text", SLIDING_CONFIG | {"use_bidirectional_attention": True}),
    "chunked llama4": ("llama4_text", CHUNKED_CONFIG),
}
TEXTS = [" ".join(SENTENCES[index : index + 1 + index % 9]) for index in range(27)]


@pytest.fixture(scope="module", params=DECODER_CONFIGS)
def decoder_path(request, encoder_paths, tmp_path_factory):
    model_type, config = DECODER_CONFIGS[request.param]
    directory = tmp_path_factory.mktemp(model_type)
    return save_decoder(model_type, encoder_paths["roberta"], directory, **BASE_CONFIG | config)


def test_bulk_encoder_matches_stock_at_every_length(decoder_path):
    model = build_sentence_model(decoder_path)
    lengths = model.preprocess(TEXTS)["attention_mask"].sum(1)
    assert lengths.min() < WINDOW_SIZE < 2 * WINDOW_SIZE < lengths.max()
    encoder = BulkEncoder(model, "fp32")
    np.testing.assert_allclose(encoder(TEXTS), model.encode(TEXTS), atol=1e-4)
    assert isinstance(encoder._text_backend, PackedBackend)


def test_packed_model_matches_padded_gradients(decoder_path):
    model = build_toy_model(decoder_path, "mean").eval()  # PhiMoE's router is stochastic in training mode
    batch = build_batch(model, {"first": TEXTS[:6], "second": TEXTS[6:12]}, max_length=128)
    _, expected = compute_loss_and_gradient(model, batch)
    is_chunked = getattr(model[0].config, "attention_chunk_size", None)
    for layout_name in ["static rows"] if is_chunked else ["static rows", "flat"]:
        _, actual = compute_loss_and_gradient(model, batch, layout_name)
        assert (actual - expected).norm() < 2e-3 * expected.norm()


def test_build_layer_mask_supports_graph_capture(encoder_paths, monkeypatch):
    graph_recording.simulate_cuda(monkeypatch)
    loop = build_training_loop(build_toy_model(encoder_paths["modernbert"]), on_graph_failure=pytest.fail)
    loop.train_on_batch(loop.batch)
    assert len(loop.cache.graphs) == 2
