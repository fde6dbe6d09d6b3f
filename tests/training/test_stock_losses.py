"""Changing the Trainer's class name keeps a script's results, on the fast path or after a visible fallback."""

import logging
import random
from dataclasses import dataclass, field
from functools import partial

import graph_recording
import peft
import pytest
import torch
from datasets import Dataset, DatasetDict
from factories import HIDDEN_SIZE, SENTENCES
from sentence_models import PROMPTS, build_sentence_model, save_decoder
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses
from torch.nn.utils import parameters_to_vector
from transformers import TrainerCallback

from simcse_st import SimCSELoss, SimCSETrainer
from simcse_st.training.fused import step

HAS_CUDA = torch.cuda.is_available()
FAST_PATH = "graphs" if HAS_CUDA else "packed"
ROW_COUNT = 14  # The last batch of an epoch is smaller.
TEXTS = Dataset.from_dict({"text": SENTENCES[:ROW_COUNT]})
PASSAGES = [" ".join(SENTENCES[20 + index : 21 + index + index % 9]) for index in range(ROW_COUNT)]
PAIRS = Dataset.from_dict({"query": SENTENCES[:ROW_COUNT], "document": PASSAGES})
TRIPLETS = PAIRS.add_column("negative", SENTENCES[50 : 50 + ROW_COUNT])
SCORES = torch.arange(ROW_COUNT * HIDDEN_SIZE).sin().view(ROW_COUNT, -1)
SCORED_PAIRS = PAIRS.add_column("score", SCORES[:, 0].abs().tolist())
CLASS_IDS = [index % 2 for index in range(ROW_COUNT)]
RANKING_LOSS = losses.MultipleNegativesRankingLoss
CACHED_LOSS = partial(losses.CachedMultipleNegativesRankingLoss, mini_batch_size=3)
SOFTMAX_LOSS = partial(losses.SoftmaxLoss, embedding_dimension=HIDDEN_SIZE, num_labels=2)


class CustomLoss(torch.nn.Module):
    """It has a parameter, state, named terms, a regularizer on the encoder's weights, and a read on the host."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.call_count = 0

    def forward(self, sentence_features, labels):
        self.call_count += 1
        queries, documents = (self.model(features)["sentence_embedding"] for features in sentence_features)
        distance = (queries - self.scale * documents).square().mean()
        weight = self.model[0].model.encoder.layer[0].output.dense.weight
        return {"distance": self.call_count * distance / max(1, distance.item()), "decay": weight.square().mean()}


class TwoViewLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, sentence_features, labels):
        first_view, second_view = (self.model(dict(sentence_features[0]))["sentence_embedding"] for _ in range(2))
        return (first_view - second_view).abs().sum(1).min() + 0 * first_view.sum()


class TokenLoss(TwoViewLoss):
    def forward(self, sentence_features, labels):
        return self.model(sentence_features[0])["token_embeddings"][:, 1].square().mean()


class TwoPassLoss(TwoViewLoss):
    def forward(self, sentence_features, labels):
        with torch.no_grad():
            targets = self.model(dict(sentence_features[0]))["sentence_embedding"].roll(1, 0)
        return (self.model(sentence_features[0])["sentence_embedding"] - targets).square().mean()


class TokenMaskingLoss(RANKING_LOSS):
    def forward(self, sentence_features, labels):
        if self.model.training:
            sentence_features[0]["input_ids"][:, 1] = 4
        return super().forward(sentence_features, labels)


def wrap_in_matryoshka(create_loss, **options):
    return lambda model: losses.MatryoshkaLoss(model, create_loss(model), [HIDDEN_SIZE, 16, 8], **options)


def add_lora(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["query", "dense"], init_lora_weights=False, **options)
    model.add_adapter(config)


class FreezingCallback(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        model[0].model.encoder.layer[0].requires_grad_(False)


@dataclass
class Script:
    create_loss: object = RANKING_LOSS
    dataset: object = field(default_factory=lambda: TRIPLETS)
    arguments: dict = field(default_factory=dict)
    architecture: str = "bert"
    model_options: dict = field(default_factory=dict)
    modify_model: object = None
    callbacks: list = field(default_factory=list)


SCRIPTS = {
    "ranking": Script(),
    "symmetric": Script(losses.MultipleNegativesSymmetricRankingLoss, PAIRS),
    "cached": Script(CACHED_LOSS),
    "cached symmetric": Script(partial(losses.CachedMultipleNegativesSymmetricRankingLoss, mini_batch_size=2), PAIRS),
    "matryoshka": Script(wrap_in_matryoshka(RANKING_LOSS, n_dims_per_step=2)),
    "cached matryoshka": Script(wrap_in_matryoshka(partial(CACHED_LOSS, mini_batch_num_tokens=100))),
    "cosent": Script(losses.CoSENTLoss, SCORED_PAIRS),
    "angle": Script(losses.AnglELoss, SCORED_PAIRS),
    "cosine": Script(losses.CosineSimilarityLoss, SCORED_PAIRS, model_options={"mode": "cls", "dense": True}),
    "triplet": Script(losses.TripletLoss, arguments={"optim": "sgd", "learning_rate": 0.01}),
    "batch triplet": Script(
        losses.BatchHardTripletLoss, TEXTS.add_column("label", CLASS_IDS), {"batch_sampler": "group_by_label"}
    ),
    "contrastive": Script(losses.ContrastiveLoss, PAIRS.add_column("label", CLASS_IDS), architecture="roberta"),
    "margin mse": Script(losses.MarginMSELoss, TRIPLETS.add_column("label", SCORES[:, 0].tolist())),
    "kl": Script(losses.DistillKLDivLoss, TRIPLETS.add_column("label", SCORES[:, :2].tolist())),
    "mse": Script(losses.MSELoss, TEXTS.add_column("label", SCORES.tolist()), architecture="modernbert"),
    "softmax": Script(SOFTMAX_LOSS, PAIRS.add_column("label", CLASS_IDS)),
    "custom": Script(CustomLoss, PAIRS),
    "no duplicates": Script(SimCSELoss, TEXTS.select([0, 0, 1, 1, *range(2, 12)]), {"batch_sampler": "no_duplicates"}),
    "datasets": Script(
        lambda model: {"nli": SOFTMAX_LOSS(model), "search": CACHED_LOSS(model)},
        {"nli": PAIRS.add_column("label", CLASS_IDS), "search": TRIPLETS},
        {"prompts": {"search": PROMPTS}, "max_steps": 5, "weight_decay": 0.1},
        model_options={"include_prompt": False},
    ),
    "stream": Script(dataset=TRIPLETS.to_iterable_dataset(), arguments={"prompts": "query: "}),
    "accumulation": Script(arguments={"gradient_accumulation_steps": 3}, callbacks=[FreezingCallback]),
    "checkpointing": Script(arguments={"gradient_checkpointing": True}, model_options={"mode": "cls"}),
    "lora": Script(modify_model=add_lora),
    "dora": Script(modify_model=partial(add_lora, use_dora=True), arguments={"gradient_checkpointing": True}),
    "mpnet": Script(architecture="mpnet"),
    "qwen3": Script(architecture="qwen3", model_options={"mode": "lasttoken"}),
}
FALLBACK_SCRIPTS = {
    "token_embeddings": Script(TokenLoss, TEXTS),
    "with and without gradients": Script(TwoPassLoss, TEXTS),
    "losses differ": Script(TokenMaskingLoss),
    "startup check": Script(lambda model: losses.AdaptiveLayerLoss(model, RANKING_LOSS(model))),
}


@pytest.fixture(scope="module")
def model_paths(encoder_paths, tmp_path_factory):
    configs = {"mpnet": {}, "qwen3": {"num_key_value_heads": 1, "head_dim": 16}}
    return encoder_paths | {
        name: save_decoder(
            name, encoder_paths["roberta"], tmp_path_factory.mktemp(name), intermediate_size=32, **config
        )
        for name, config in configs.items()
    }


@pytest.fixture
def run_script(model_paths, tmp_path):
    def train_model(script, trainer_class, dropout=0.0, **trainer_options):
        """With this epsilon, AdamW's update is nearly proportional to the gradient."""
        model = build_sentence_model(model_paths[script.architecture], **script.model_options)
        model.max_seq_length = 100
        model.model_card_data.generate_widget_examples = False
        model.model_card_data.local_files_only = True
        if script.modify_model:
            script.modify_model(model)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = dropout
        loss = script.create_loss(model)
        trained_modules = torch.nn.ModuleList(loss.values() if isinstance(loss, dict) else [loss])
        initial_weights = parameters_to_vector(trained_modules.parameters()).detach()
        arguments = {"max_steps": 3, "per_device_train_batch_size": 6, "learning_rate": 0.1, "adam_epsilon": 1.0}
        args = SentenceTransformerTrainingArguments(
            tmp_path, logging_steps=1, save_strategy="no", disable_tqdm=True, **arguments | script.arguments
        )
        dataset = DatasetDict(script.dataset) if isinstance(script.dataset, dict) else script.dataset
        trainer = trainer_class(model, args, dataset, loss=loss, callbacks=script.callbacks, **trainer_options)
        random.seed(0)
        trainer.train()
        return trainer, parameters_to_vector(trained_modules.parameters()).detach().cpu() - initial_weights

    return train_model


def get_logged_values(trainer):
    return [entry[name] for entry in trainer.state.log_history if "loss" in entry for name in ("loss", "grad_norm")]


def assert_matches_stock_trainer(run_script, script, tolerance=2e-3, **trainer_options):
    stock_trainer, expected_update = run_script(script, SentenceTransformerTrainer)
    trainer, update = run_script(script, SimCSETrainer, **trainer_options)
    assert get_logged_values(trainer) == pytest.approx(get_logged_values(stock_trainer), rel=tolerance, abs=1e-4)
    assert (update - expected_update).norm() < tolerance * expected_update.norm()
    return trainer


@pytest.mark.parametrize("name", SCRIPTS)
def test_fast_path_matches_stock_losses_and_updates(run_script, name):
    trainer = assert_matches_stock_trainer(run_script, SCRIPTS[name])
    if "gradient_checkpointing" in SCRIPTS[name].arguments:
        assert trainer.code_path == "packed"
    else:
        assert (trainer.code_path, trainer.code_path_notes) == (FAST_PATH, [])


@pytest.mark.parametrize("name", ["custom", "datasets", "accumulation"])
def test_replayed_graphs_match_stock_losses_and_updates(run_script, monkeypatch, name):
    if not HAS_CUDA:
        graph_recording.simulate_cuda(monkeypatch)
    trainer = assert_matches_stock_trainer(run_script, SCRIPTS[name], path="graphs")
    assert (trainer.code_path, trainer.code_path_notes) == ("graphs", [])


@pytest.mark.skipif(not HAS_CUDA, reason="needs CUDA")
@pytest.mark.parametrize(
    "name", ["ranking", "cached", "custom", "triplet", "mse", "datasets", "accumulation", "lora", "mpnet", "qwen3"]
)
def test_fp16_kernels_match_stock_updates_in_fp32(run_script, name):
    script = SCRIPTS[name]
    _, expected_update = run_script(script, SentenceTransformerTrainer)
    trainer, update = run_script(
        Script(**vars(script) | {"arguments": script.arguments | {"fp16": True}}), SimCSETrainer
    )
    assert (trainer.code_path, trainer.code_path_notes, trainer.skipped_steps) == ("graphs", [], 0)
    assert (update - expected_update).norm() < 0.1 * expected_update.norm()


@pytest.mark.parametrize("reason", FALLBACK_SCRIPTS)
def test_unsupported_script_falls_back_visibly_with_stock_results(run_script, caplog, reason):
    with caplog.at_level(logging.WARNING, "simcse_st"):
        trainer = assert_matches_stock_trainer(run_script, FALLBACK_SCRIPTS[reason])
    assert trainer.code_path == "plain"
    assert reason in trainer.code_path_notes[0]
    assert reason in caplog.text


def test_loss_that_encodes_a_column_twice_gets_two_dropout_masks(run_script):
    trainer, _ = run_script(Script(TwoViewLoss, TEXTS), SimCSETrainer, dropout=0.1)
    assert trainer.code_path == FAST_PATH
    assert min(get_logged_values(trainer)) > 0.1


def test_gradient_cache_repeats_dropout_masks_in_its_second_pass(run_script, monkeypatch):
    """Both losses get the same chunks, and so draw the same masks."""
    monkeypatch.setattr(step, "get_cpu_token_budget", lambda: 120)
    _, expected_update = run_script(Script(), SimCSETrainer, dropout=0.3)
    _, update = run_script(Script(partial(CACHED_LOSS, mini_batch_size=64)), SimCSETrainer, dropout=0.3)
    assert (update - expected_update).norm() < 2e-3 * expected_update.norm()


def test_startup_check_reads_the_longest_text(run_script):
    def corrupt_long_batches(model):
        def scale_output(module, inputs, features):
            return features | {"token_embeddings": features["token_embeddings"] + (features["input_ids"].shape[1] > 99)}

        model[0].register_forward_hook(scale_output)

    documents = [*SENTENCES[20:23], "word " * 200, *SENTENCES[23:33]]
    dataset = Dataset.from_dict({"query": SENTENCES[:ROW_COUNT], "document": documents})
    trainer, _ = run_script(Script(dataset=dataset, modify_model=corrupt_long_batches), SimCSETrainer)
    assert trainer.code_path == "plain"
    assert "differ" in trainer.code_path_notes[0]
