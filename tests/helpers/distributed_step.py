"""A script for torchrun: one step on 8 triplets for each case, then a whole run."""

import os
import sys
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from factories import DEV_PATH, SAMPLE_DIRECTORY, SENTENCES, build_toy_model
from sentence_transformers import SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses
from torch.nn.utils import parameters_to_vector

from simcse_st import SimCSELoss, SimCSETrainer, train
from simcse_st.training.fused.update import FusedStepAdamW

RANKING_OPTIONS = {"scale": 2, "gather_across_devices": True}
FUSED_UPDATE = {"optim": "adamw_torch_fused", "adam_epsilon": 1e3, "learning_rate": 1e3}
# For each case: the head, the loss, and training arguments.
CASES = [
    ("mlp", partial(SimCSELoss, temperature=0.5, hard_negative_weight=2), {}),
    ("batchnorm", partial(SimCSELoss, temperature=0.5), FUSED_UPDATE),
    ("batchnorm", partial(SimCSELoss, temperature=0.5, mini_batch_size=5), {}),
    ("none", partial(losses.MultipleNegativesRankingLoss, **RANKING_OPTIONS), FUSED_UPDATE),
    ("none", partial(losses.CachedMultipleNegativesRankingLoss, mini_batch_size=3, **RANKING_OPTIONS), FUSED_UPDATE),
    ("none", losses.TripletLoss, FUSED_UPDATE | {"gradient_accumulation_steps": 2}),
]


def compute_loss_and_gradient(encoder_path, output_directory, head, create_loss, arguments):
    """With no clipping, the weights decrease by the gradient. One process alone takes the stock step."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    model = build_toy_model(encoder_path, "mean", head)
    initial_weights = parameters_to_vector(model.parameters()).detach()
    negatives = [SENTENCES[20 + index] if index % 3 else "" for index in range(8)]
    dataset = Dataset.from_dict({"a": SENTENCES[:8], "b": [*SENTENCES[8:15], SENTENCES[8]], "c": negatives})
    args = SentenceTransformerTrainingArguments(
        str(output_directory),
        max_steps=1,
        per_device_train_batch_size=8 // world_size // arguments.get("gradient_accumulation_steps", 1),
        max_grad_norm=0,
        use_cpu=True,
        save_strategy="no",
        **{"optim": "sgd", "learning_rate": 1} | arguments,
    )
    trainer = SimCSETrainer(model, args, dataset, loss=create_loss(model), path="auto" if world_size > 1 else "plain")
    result = trainer.train()
    if world_size > 1:
        assert trainer.code_path == "packed"
        assert isinstance(trainer.optimizer, FusedStepAdamW) == ("optim" in arguments)
    gradient = initial_weights - parameters_to_vector(model.parameters()).detach()
    return torch.tensor(result.training_loss), gradient


def main(encoder_path, output_directory):
    results = [compute_loss_and_gradient(encoder_path, output_directory, *case) for case in CASES]
    torch.save(results, output_directory / f"{os.environ['RANK']}.pt")
    train(
        "distil",
        train=SAMPLE_DIRECTORY / "sentences.txt",
        dev=DEV_PATH,
        base_model=encoder_path,
        device="cpu",
        teacher_count=1,
        max_steps=6,
        batch_size=8,
        save_seconds=0,
        out=output_directory / "run",
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
