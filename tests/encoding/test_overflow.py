"""`auto` precision for a model that overflows fp16. The tests use fp16 on the CPU in place of CUDA."""

from functools import partial

import numpy as np
import pytest
import torch
from datasets import Dataset
from factories import SENTENCES, build_toy_model, load_run_weights
from sentence_models import RARE_WORD, save_overflowing_encoder
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments

from simcse_st import BulkEncoder, SimCSEError, SimCSETrainer, train
from simcse_st.encoding import bulk_encoder, overflow
from simcse_st.encoding.bulk_encoder import NonFiniteEmbeddingError, PretokenizedTexts
from simcse_st.encoding.overflow import resolve_precision
from simcse_st.kernels import precision
from simcse_st.packing import packed_model
from simcse_st.packing.checks import check_packing
from simcse_st.training.fused.weights_factory import create_compute_weights

TEXTS = [*SENTENCES[:25], f"A {RARE_WORD} here.", *SENTENCES[25:50]]


@pytest.fixture(autouse=True)
def fp16_default_precision(monkeypatch):
    def choose_precision(device, requested):
        return "fp16" if requested == "auto" else requested

    for module in (bulk_encoder, overflow):
        monkeypatch.setattr(module, "choose_precision", choose_precision)
    monkeypatch.setattr(precision, "has_native_bf16", lambda: False)


@pytest.fixture(scope="module")
def model_paths(encoder_paths, tmp_path_factory):
    """Model directories, keyed by how often the model overflows fp16."""
    directory = tmp_path_factory.mktemp("overflow")
    return {
        "never": encoder_paths["bert"],
        "always": save_overflowing_encoder(encoder_paths["bert"], directory / "always"),
        "sometimes": save_overflowing_encoder(encoder_paths["bert"], directory / "sometimes", RARE_WORD),
    }


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "fp32"), ((8, 0), "bf16"), ((9, 0), "bf16")])
def test_choose_fallback_precision_depends_on_compute_capability(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert precision.choose_fallback_precision(torch.device("cuda")) == expected


@pytest.mark.parametrize("has_bf16", [False, True])
def test_resolve_precision_probes_model(model_paths, monkeypatch, has_bf16):
    monkeypatch.setattr(precision, "has_native_bf16", lambda: has_bf16)
    actual = {name: resolve_precision(SentenceTransformer(path, device="cpu")) for name, path in model_paths.items()}
    assert actual == {"never": "fp16", "sometimes": "fp16", "always": "bf16" if has_bf16 else "fp32"}


@pytest.mark.parametrize("can_pack", [True, False])
@pytest.mark.parametrize(("model_name", "chunk_size"), [("always", 20), ("sometimes", 20), ("sometimes", 100)])
def test_bulk_encoder_auto_precision_recovers_from_overflow(model_paths, monkeypatch, model_name, chunk_size, can_pack):
    monkeypatch.setattr(bulk_encoder, "CHUNK_SIZE", chunk_size)
    if not can_pack:
        monkeypatch.setattr(BulkEncoder, "_find_layout", lambda self, dtype: None)
    model = SentenceTransformer(model_paths[model_name], device="cpu")
    with pytest.raises(NonFiniteEmbeddingError, match="precision=fp16"):
        BulkEncoder(model, "fp16")(TEXTS)
    expected = model.encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(BulkEncoder(model)(TEXTS, normalize=True), expected, atol=5e-3)
    assert resolve_precision(model) == "fp32"


def test_pretokenized_texts_auto_precision_recovers_from_overflow(model_paths):
    model = SentenceTransformer(model_paths["sometimes"], device="cpu")
    actual = PretokenizedTexts(TEXTS).compute_embeddings(model, "auto")
    np.testing.assert_allclose(actual, model.encode(TEXTS), atol=1e-4)


def test_bulk_encoder_does_not_record_diverged_weights_as_overflow(model_paths):
    model = SentenceTransformer(model_paths["never"], device="cpu")
    model[0].model.embeddings.LayerNorm.bias.data[0] = torch.nan
    with pytest.raises(NonFiniteEmbeddingError, match="diverged"):
        BulkEncoder(model)(TEXTS)
    assert resolve_precision(model) == "fp16"


@pytest.mark.parametrize("check_gradients", [False, True])
def test_check_packing_distinguishes_overflow_from_wrong_mask(model_paths, monkeypatch, check_gradients):
    model = build_toy_model(model_paths["always"], "mean")
    create_weights = partial(create_compute_weights, triton=False) if check_gradients else None
    assert check_packing(model, torch.float16, create_weights=create_weights) is None
    build_mask = packed_model._build_block_diagonal_mask

    def build_full_attention_mask(segment_ids, dtype, causal):
        return build_mask(torch.zeros_like(segment_ids), dtype, causal=False)

    monkeypatch.setattr(packed_model, "_build_block_diagonal_mask", build_full_attention_mask)
    assert "differ" in check_packing(model, torch.float16, create_weights=create_weights)


@pytest.mark.parametrize(("model_name", "code_path"), [("always", "packed"), ("sometimes", "graphs")])
def test_train_auto_precision_matches_fallback_run(model_paths, fast_train_kwargs, tmp_path, model_name, code_path):
    train_path = tmp_path / "texts.txt"
    train_path.write_text("\n".join(TEXTS[:48]), encoding="utf-8")  # one of the six batches overflows
    train_kwargs = fast_train_kwargs | {
        "base_model": model_paths[model_name],
        "train": train_path,
        "dev": "none",
        "test": "none",
        "path": code_path,
    }
    run = train("unsup", **train_kwargs | {"precision": "auto"}, out=tmp_path / "auto").run
    train("unsup", **train_kwargs, out=tmp_path / "fp32")
    assert (run.precision, run.skipped_steps, run.code_path, run.code_path_notes) == ("fp32", 0, code_path, [])
    assert torch.equal(load_run_weights(tmp_path / "auto"), load_run_weights(tmp_path / "fp32"))


def test_train_auto_precision_keeps_fp16_without_overflow(fast_train_kwargs, tmp_path):
    train_kwargs = fast_train_kwargs | {"precision": "auto", "test": "none", "max_steps": 1}
    assert train("unsup", **train_kwargs, out=tmp_path).run.precision == "fp16"


def test_train_divergence_error_suggests_only_common_flags(fast_train_kwargs, tmp_path):
    with pytest.raises(SimCSEError, match=r"not been finite .*: lower --learning-rate from 0.001$"):
        train(**fast_train_kwargs | {"precision": "auto", "dev": "none"}, temperature=1e-45, out=tmp_path)


def test_trainer_divergence_error_suggests_training_arguments(model_paths, tmp_path):
    args = SentenceTransformerTrainingArguments(
        tmp_path, report_to=[], max_steps=2, fp16=True, use_cpu=True, disable_tqdm=True, save_strategy="no"
    )
    model = build_toy_model(model_paths["always"])
    model.model_card_data.generate_widget_examples = False
    model.model_card_data.local_files_only = True
    trainer = SimCSETrainer(model, args, Dataset.from_dict({"text": TEXTS}))
    with pytest.raises(SimCSEError, match=r"lower learning_rate=5e-05 in the training arguments, or set fp16=False$"):
        trainer.train()
    assert trainer.code_path_notes == []
