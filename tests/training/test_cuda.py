"""Tests that require a CUDA device."""

import sys

import numpy as np
import pytest
import torch
from factories import ARCHITECTURES, COLORS, SENTENCES, build_toy_model, load_run_weights
from interruptions import raise_on_call
from packed_batches import build_batch, build_training_loop, pack_batch
from PIL import Image
from sentence_models import RARE_WORD, save_overflowing_encoder
from sentence_transformers import SentenceTransformer
from topic_messages import build_messages, compute_mean_average_precision

from simcse_st import BulkEncoder, SimCSETrainer, train
from simcse_st.kernels.attention import compute_attention
from simcse_st.kernels.attention_masks import FlatMask
from simcse_st.kernels.flat_attention import supports_flash_attention
from simcse_st.kernels.precision import disable_cudnn_attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("recipe", ["unsup", "sup", "robust", "sup-robust", "prompt", "distil", "sbert"])
def test_train_captures_each_text_recipe_in_fp16(fast_train_kwargs, toy_data_directory, tmp_path, recipe):
    overrides = {"train": toy_data_directory / "nli.jsonl", "device": "auto", "precision": "auto"}
    run = train(recipe, **fast_train_kwargs | overrides, out=tmp_path).run
    assert (run.code_path, run.code_path_notes, run.precision) == ("graphs", [], "fp16")


def test_graphs_path_matches_plain_path_weights(fast_train_kwargs, tmp_path):
    settings = fast_train_kwargs | {"device": "auto", "dev": "none"}
    for path in ("plain", "graphs"):
        train("robust", **settings, dropout=0, path=path, out=tmp_path / path)
    assert (load_run_weights(tmp_path / "graphs") - load_run_weights(tmp_path / "plain")).abs().mean() < 1e-5


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_resumed_run_matches_uninterrupted_run(fast_train_kwargs, tmp_path, monkeypatch, precision):
    settings = fast_train_kwargs | {"device": "auto", "precision": precision, "dev": "none", "save_seconds": 1e-3}
    assert train("robust", **settings, out=tmp_path / "uninterrupted").run.code_path_notes == []
    raise_on_call(monkeypatch, SimCSETrainer, "training_step", 4)
    with pytest.raises(KeyboardInterrupt):
        train("robust", **settings, out=tmp_path / "resumed")
    train("robust", **settings, out=tmp_path / "resumed", resume=True)
    assert torch.equal(load_run_weights(tmp_path / "resumed"), load_run_weights(tmp_path / "uninterrupted"))


@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs Ampere")
def test_train_captures_graphs_when_triton_import_fails(fast_train_kwargs, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "simcse_st.training.fused.triton_weights", None)
    run = train(**fast_train_kwargs | {"device": "auto", "precision": "auto"}, out=tmp_path).run
    assert run.code_path == "graphs"
    assert run.code_path_notes[0].startswith("not Triton")


@pytest.mark.parametrize("has_labels", [False, True])
def test_adapt_and_static_outperform_base_model(encoder_paths, tmp_path, has_labels):
    build_messages(900)[["text"]].to_csv(tmp_path / "tickets.csv", index=False)
    build_messages(30).to_csv(tmp_path / "labels.csv", index=False)
    settings = {"train": tmp_path / "tickets.csv", "hidden_units": 64, "batch_size": 64, "learning_rate": 1e-2}
    label_settings = {"labels": tmp_path / "labels.csv"} if has_labels else {}
    adapt_result = train(
        "adapt", **settings | label_settings, max_steps=40, base_model=encoder_paths["learner"], out=tmp_path / "adapt"
    )
    static_result = train("static", **settings, max_steps=100, base_model=tmp_path / "adapt", out=tmp_path / "static")
    base_precision = compute_mean_average_precision(encoder_paths["learner"])
    assert compute_mean_average_precision(adapt_result.model_path) > base_precision
    assert compute_mean_average_precision(static_result.model_path) > base_precision


def test_clip_converges_in_fp16(fast_train_kwargs, toy_data_directory, encoder_paths, tmp_path):
    data_settings = {
        "train": toy_data_directory / "images",
        "image_model": encoder_paths["dinov2"],
        "dev": "auto",
        "test": "auto",
    }
    hyperparameters = {"max_steps": 40, "eval_steps": 10, "batch_size": 16, "learning_rate": 3e-3, "dimension": 16}
    settings = fast_train_kwargs | data_settings | hyperparameters | {"device": "auto", "precision": "auto"}
    run = train("clip", **settings, out=tmp_path).run
    assert run.precision == "fp16"
    # Repeated captions are not negatives, so even a collapsed model is below log(16), at about log(13).
    assert run.loss_curve[-1][1] < np.log(16) / 2
    model = SentenceTransformer(str(tmp_path / "model"), device="cpu")
    images = [Image.new("RGB", (16, 16), color) for color in COLORS.values()]
    captions = [f"a {name} square" for name in COLORS]
    similarities = model.similarity(model.encode(images, task="image"), model.encode(captions, task="text"))
    assert (similarities.argmax(dim=1) == torch.arange(len(COLORS))).sum() >= 4


def test_train_auto_precision_falls_back_on_fp16_overflow(fast_train_kwargs, encoder_paths, tmp_path):
    base_model = save_overflowing_encoder(encoder_paths["bert"], tmp_path / "base", RARE_WORD)
    texts = [f"{text} {RARE_WORD}" if index % 4 == 0 else text for index, text in enumerate(SENTENCES[:200])]
    (tmp_path / "texts.txt").write_text("\n".join(texts), encoding="utf-8")
    settings = {"base_model": base_model, "train": tmp_path / "texts.txt", "device": "auto", "precision": "auto"}
    run = train("robust", **fast_train_kwargs | settings, out=tmp_path / "run").run
    expected = "bf16" if torch.cuda.get_device_capability() >= (8, 0) else "fp32"
    assert (run.precision, run.skipped_steps, run.code_path) == (expected, 0, "graphs")
    assert np.isfinite(BulkEncoder(SentenceTransformer(base_model, device="cuda"))(texts)).all()


@pytest.mark.parametrize("layout_name", ["static rows", "static flat"])
@pytest.mark.parametrize("triton", [False, True])
def test_graphs_draw_new_attention_dropout_masks(encoder_paths, triton, layout_name):
    model = build_toy_model(encoder_paths["bert"], device="cuda")
    for layer in model[0].model.encoder.layer:
        layer.attention.self.dropout.p = 0.2
    loop = build_training_loop(model, torch.float16, triton, pytest.fail)
    loop.update.is_dry_run.fill_(True)
    batch = pack_batch(model, build_batch(model, {"text": SENTENCES[:8]}), layout_name)
    assert len({loop.train_on_batch(batch)[0] for _ in range(4)}) == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_flash_attention_passes_its_check_on_ampere(dtype):
    assert supports_flash_attention(torch.device("cuda"), dtype) == (torch.cuda.get_device_capability() >= (8, 0))


def test_train_selects_device_for_each_run(fast_train_kwargs, tmp_path):
    code_paths = []
    for index, device in enumerate(("cpu", "auto", "cpu")):
        settings = fast_train_kwargs | {"device": device, "precision": "auto"}
        code_paths.append(train(**settings, out=tmp_path / str(index)).run.code_path)
    assert code_paths == ["packed", "graphs", "packed"]


@pytest.mark.parametrize("is_flat", [False, True])
def test_attention_backward_reuses_forward_dropout_mask(is_flat):
    # With the identity as values, the output is the attention matrix after dropout, which determines value.grad.
    query, key = torch.randn(2, 1, 1, 64, 64, device="cuda", dtype=torch.half)
    value = torch.eye(64, device="cuda", dtype=torch.half)[None, None].requires_grad_()
    cu_seqlens = torch.tensor([0, 64], device="cuda", dtype=torch.int32)
    mask = FlatMask(cu_seqlens, 64, is_causal=False) if is_flat else torch.zeros_like(query)
    with disable_cudnn_attention(query.device):
        outputs, _ = compute_attention(None, query, key, value, mask, dropout=0.3)
    output = outputs[0, :, 0]
    output.sum().backward()
    assert 0.2 < (output == 0).float().mean() < 0.4
    torch.testing.assert_close(value.grad[0, 0, :, 0], output.sum(0), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bulk_encoder_fp16_matches_fp32(encoder_paths, architecture):
    model = SentenceTransformer(encoder_paths[architecture], device="cuda")
    actual = BulkEncoder(model)(SENTENCES, normalize=True)
    expected = model.encode(SENTENCES, normalize_embeddings=True)
    cosines = np.sum(actual * expected, 1)
    assert cosines.min() >= 0.9999


# This test is last, since it may leave CUDA's allocator in a state that fails further captures.
def test_graphed_step_runs_eagerly_with_dropout_after_failed_capture(encoder_paths):
    model = build_toy_model(encoder_paths["bert"], dropout=0.1, device="cuda")
    # `item` synchronizes with the host, which a capture does not permit.
    model[0].model.register_forward_pre_hook(lambda *_: torch.ones((), device="cuda").item() and None)
    reasons = []
    main_stream = torch.cuda.current_stream()
    loop = build_training_loop(model, torch.float16, on_graph_failure=reasons.append)
    loop.update.is_dry_run.fill_(True)
    assert len({loop.train_on_batch(loop.batch)[0] for _ in range(3)}) == 3
    assert len(reasons) == 1
    assert torch.cuda.current_stream() == main_stream
