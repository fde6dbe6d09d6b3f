"""SimCSETrainer as a library class."""

import logging
from types import SimpleNamespace

import graph_recording
import numpy as np
import pytest
import torch
from datasets import Dataset
from factories import SENTENCES, build_toy_model
from sentence_models import PROMPTS, build_sentence_model, save_decoder
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from transformers import TrainerCallback

from simcse_st import SimCSEError, SimCSELoss, SimCSETrainer
from simcse_st.pipeline import devices
from simcse_st.training.collator import TokenCollator
from simcse_st.training.epoch_batches import EpochBatches

TEXTS = Dataset.from_dict({"text": SENTENCES[:32]})
PAIRS = Dataset.from_dict({"query": SENTENCES[:8], "document": SENTENCES[8:16]})
TRIPLETS = PAIRS.add_column("negative", [text if index % 2 else "" for index, text in enumerate(SENTENCES[16:24])])
CODE_PATH_BY_MODE = {"fused": "packed", "other optimizer": "packed", "plain": "plain", "graphs": "graphs"}
EAGER_MODES = ["fused", "other optimizer", "plain"]


@pytest.fixture
def trainer_factory(tmp_path):
    def create_trainer(
        model, dataset=TEXTS, mode="fused", trainer_class=SimCSETrainer, trainer_kwargs=None, **training_arguments
    ):
        default_arguments = {"max_steps": 4, "learning_rate": 1e-3, "save_strategy": "no"}
        if mode == "other optimizer":
            default_arguments["optim"] = "adamw_torch"  # The fused update requires the default optimizer.
        args = SentenceTransformerTrainingArguments(
            tmp_path, use_cpu=True, disable_tqdm=True, report_to=[], **default_arguments | training_arguments
        )
        default_kwargs = {"loss": SimCSELoss(model)}
        if trainer_class is SimCSETrainer:
            default_kwargs["path"] = CODE_PATH_BY_MODE[mode]
        model.model_card_data.generate_widget_examples = False
        model.model_card_data.local_files_only = True
        trainer = trainer_class(model, args, dataset, **default_kwargs | (trainer_kwargs or {}))
        if args.fp16:  # as accelerate does on CUDA
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
            trainer.accelerator.native_amp = True
        return trainer

    return create_trainer


def flatten_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def inject_nan_gradients(model, trainer, steps):
    """The loss stays finite."""

    def corrupt_gradient(gradient):
        if trainer.is_in_train and trainer.state.global_step in steps:
            return gradient * torch.nan
        return gradient

    model[0].model.embeddings.LayerNorm.weight.register_hook(corrupt_gradient)


@pytest.mark.parametrize("mode", EAGER_MODES)
def test_train_runs_twice_without_patching_model(encoder_paths, trainer_factory, mode):
    model = build_toy_model(encoder_paths["bert"])
    observations = []

    class PatchObserver(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            is_patched = any("forward" in vars(module) for module in model[0].modules())
            observations.append((model[0].config._attn_implementation, is_patched))

    trainer_kwargs = {"callbacks": [PatchObserver()], "eval_dataset": PAIRS}
    trainer = trainer_factory(model, mode=mode, trainer_kwargs=trainer_kwargs, eval_strategy="epoch")
    for _ in range(2):
        previous_weights = flatten_weights(model)
        trainer.train()
        assert not torch.equal(flatten_weights(model), previous_weights)
    assert trainer.loss.model is model
    assert observations == [("sdpa", False)] * 8
    assert (trainer.code_path, trainer.code_path_notes) == (CODE_PATH_BY_MODE[mode], [])
    assert any("eval_loss" in entry for entry in trainer.state.log_history)


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("mode", EAGER_MODES)
def test_train_raises_after_consecutive_skipped_steps(encoder_paths, trainer_factory, mode, fp16):
    model = build_toy_model(encoder_paths["bert"])
    trainer = trainer_factory(model, mode=mode, fp16=fp16, max_steps=3)
    initial_weights = flatten_weights(model)
    inject_nan_gradients(model, trainer, range(3))
    with pytest.raises(SimCSEError, match="not been finite for 3 steps"):
        trainer.train()
    assert torch.equal(flatten_weights(model), initial_weights)


@pytest.mark.parametrize("mode", ["fused", "plain"])
@pytest.mark.parametrize("resume_in_fp16", [False, True])
def test_resume_in_other_precision_keeps_skipped_step_count(
    encoder_paths, trainer_factory, tmp_path, mode, resume_in_fp16
):
    def train_with_nan_step(fp16, nan_step, checkpoint=None):
        model = build_toy_model(encoder_paths["bert"])
        trainer = trainer_factory(model, mode=mode, fp16=fp16, save_strategy="steps", save_steps=2)
        inject_nan_gradients(model, trainer, [nan_step])
        trainer.train(checkpoint)
        return trainer

    train_with_nan_step(not resume_in_fp16, nan_step=0)
    trainer = train_with_nan_step(resume_in_fp16, nan_step=3, checkpoint=str(tmp_path / "checkpoint-2"))
    assert trainer.skipped_steps == 2
    assert flatten_weights(trainer.model).isfinite().all()
    if resume_in_fp16 and mode == "fused":
        assert trainer.optimizer.param_groups[0]["fp16_scale"] == 2**9
    elif resume_in_fp16:
        assert trainer.accelerator.scaler.get_scale() == 2**9


def test_fp16_graphs_path_matches_stock_grad_scaler(encoder_paths, trainer_factory, monkeypatch):
    graph_recording.simulate_cuda(monkeypatch)
    updates = {}
    for mode in ("plain", "graphs"):
        model = build_toy_model(encoder_paths["bert"])
        initial_weights = flatten_weights(model)
        trainer = trainer_factory(model, mode=mode, fp16=True, adam_epsilon=1e-2)
        trainer.train()
        assert (trainer.code_path, trainer.skipped_steps) == (mode, 0)
        updates[mode] = flatten_weights(model) - initial_weights
    assert (updates["graphs"] - updates["plain"]).norm() < 0.05 * updates["plain"].norm()


@pytest.mark.parametrize(("drop_last", "expected_steps"), [(False, 3), (True, 2)])
def test_train_uses_one_of_two_gpus_and_honors_drop_last(
    encoder_paths, trainer_factory, monkeypatch, drop_last, expected_steps
):
    monkeypatch.setattr(SentenceTransformerTrainingArguments, "n_gpu", property(lambda args: args._n_gpu or 2))
    trainer = trainer_factory(
        build_toy_model(encoder_paths["bert"]),
        TEXTS.select(range(20)),
        trainer_kwargs={"views": "altered"},
        max_steps=-1,
        num_train_epochs=1,
        dataloader_drop_last=drop_last,
    )
    assert trainer.train().global_step == expected_steps
    assert trainer.code_path == "packed"


@pytest.mark.parametrize(
    ("row_count", "world_size", "expected_count"), [(22, 1, 22), (17, 1, 16), (3, 1, 3), (21, 2, 20)]
)
def test_epoch_batches_include_remaining_rows(row_count, world_size, expected_count):
    sampled_indices = []
    for rank in range(world_size):
        batches = EpochBatches(
            lambda row_indices, rng: row_indices,
            row_count=row_count,
            batch_size=4,
            seed=0,
            get_epoch=lambda: 0,
            rank=rank,
            world_size=world_size,
            drop_last=False,
        )
        for batch_index in range(len(batches)):
            sampled_indices.extend(batches[batch_index])
    assert len(sampled_indices) == len(set(sampled_indices)) == expected_count


@pytest.mark.parametrize(
    ("architecture", "include_prompt", "prompts", "mode"),
    [
        ("bert", True, "query: ", "fused"),
        ("roberta", False, PROMPTS, "fused"),
        ("bert", False, "query: ", "plain"),
        ("bert", False, {"query": "query: "}, "plain"),
    ],
)
def test_loss_with_prompts_matches_stock_trainer(
    encoder_paths, trainer_factory, architecture, include_prompt, prompts, mode
):
    losses = {}
    for trainer_class in (SentenceTransformerTrainer, SimCSETrainer):
        no_dropout = {"config_kwargs": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}}
        model = build_sentence_model(
            encoder_paths[architecture], include_prompt=include_prompt, dense=True, transformer=no_dropout
        )
        trainer = trainer_factory(model, TRIPLETS, mode, trainer_class, prompts=prompts, max_steps=1)
        losses[trainer_class] = trainer.train().training_loss
    assert losses[SimCSETrainer] == pytest.approx(losses[SentenceTransformerTrainer], rel=1e-4)
    assert trainer.code_path == CODE_PATH_BY_MODE[mode]


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_token_collator_never_augments_prompt(encoder_paths, architecture):
    model = build_sentence_model(encoder_paths[architecture])
    collator = TokenCollator(model, TEXTS, "altered", 32, "query:; ")
    prefix_ids = model.tokenizer("query:;")["input_ids"][:-1]
    input_ids = collator(np.arange(32), np.random.default_rng(0))["input_ids"]
    assert (input_ids[:, : len(prefix_ids)] == torch.tensor(prefix_ids)).all()
    assert not torch.equal(input_ids[:32], input_ids[32:])
    assert prefix_ids[1] not in collator.augmenter.filler_ids


def test_last_token_decoder_trains_on_altered_views(encoder_paths, trainer_factory, tmp_path):
    decoder_path = save_decoder("gpt2", encoder_paths["roberta"], tmp_path / "gpt2")
    model = build_sentence_model(decoder_path, "lasttoken").eval()
    trainer = trainer_factory(model, trainer_kwargs={"views": "altered"}, max_steps=30, logging_steps=10)
    trainer.train()
    assert trainer.code_path == "packed"
    assert trainer.state.log_history[2]["loss"] < trainer.state.log_history[0]["loss"]


def test_trainer_logs_truncated_text_count_once(encoder_paths, trainer_factory, caplog):
    model = build_toy_model(encoder_paths["bert"])
    truncated_count = sum(len(ids) > 12 for ids in model.tokenizer(SENTENCES[:32])["input_ids"])
    with caplog.at_level(logging.INFO, "simcse_st"):
        trainer_factory(model, trainer_kwargs={"max_length": 12}).train()
    assert caplog.messages == [f"{truncated_count} of 32 training texts were truncated to max_length=12 tokens."]


def test_custom_loss_receives_rows_in_stock_order(encoder_paths, trainer_factory):
    received_labels = []

    class LabelRecordingLoss(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, features, labels):
            received_labels.extend(labels.tolist())
            return self.model[0].model.embeddings.word_embeddings(labels).square().mean()

    model = build_toy_model(encoder_paths["bert"])
    dataset = Dataset.from_dict({"label": range(32)})
    trainer_kwargs = {"loss": LabelRecordingLoss(model)}
    trainer_factory(model, dataset, "plain", trainer_kwargs=trainer_kwargs, dataloader_drop_last=True, seed=5).train()
    expected_labels = received_labels[:]
    received_labels.clear()
    trainer_factory(
        model, dataset, "plain", SentenceTransformerTrainer, trainer_kwargs, dataloader_drop_last=True, seed=5
    ).train()
    assert sorted(received_labels) == list(range(32))
    assert received_labels == expected_labels


def test_gradient_cache_uses_eager_attention_on_mps(encoder_paths, monkeypatch):
    model = build_toy_model(encoder_paths["bert"])
    loss = SimCSELoss(model, mini_batch_size=2)
    sentence_keys = SimpleNamespace(device=torch.device("mps"))
    monkeypatch.setattr("sentence_transformers.base.losses.CachedLossMixin.forward_cached", lambda *args: 0)
    loss._compute_loss_with_gradient_cache([], sentence_keys, None, None)
    assert model[0].config._attn_implementation == "eager"


def test_create_process_state_selects_device_for_each_run(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr("accelerate.PartialState.default_device", torch.device("meta"))
    device_types = [devices.create_process_state(device).device.type for device in ("cpu", "auto", "cpu")]
    assert device_types == ["cpu", "meta", "cpu"]


@pytest.mark.parametrize(
    ("cuda_version", "device", "visible_devices", "expected_warning"),
    [
        (None, "auto", "0", "CUDA build"),
        ("13.0", "auto", "0", "driver"),
        (None, "cpu", "0", None),
        (None, "auto", "", None),
    ],
)
def test_create_process_state_warns_about_unused_nvidia_gpu(
    monkeypatch, tmp_path, caplog, cuda_version, device, visible_devices, expected_warning
):
    fake_nvidia_smi = tmp_path / "nvidia-smi"
    fake_nvidia_smi.write_text("#!/bin/sh\necho GPU 0: NVIDIA T4\n")
    fake_nvidia_smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    with caplog.at_level(logging.WARNING, "simcse_st"):
        devices.create_process_state(device)
    if expected_warning is None:
        assert caplog.messages == []
    else:
        assert len(caplog.messages) == 1
        assert expected_warning in caplog.messages[0]
