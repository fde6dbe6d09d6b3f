"""Time a training step against the stock Trainer's, on the same sentences, in one process.

python benchmarks/step.py --train snli-train.jsonl.gz
"""

import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tyro
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Pooling
from tabulate import tabulate
from timing import HAS_CUDA, StepTimer, StopTraining, build_training_arguments, hook_training_step, train_with_step_hook

from simcse_st.cli.console import silence_library_logs
from simcse_st.data.readers import read_sentences
from simcse_st.kernels.precision import DTYPES, choose_precision
from simcse_st.models.loading import load_encoder
from simcse_st.pipeline.provenance import describe_hardware
from simcse_st.recipes import SNLI

DEVICE = torch.device("cuda" if HAS_CUDA else "cpu")
DEFAULT_PRECISION = choose_precision(DEVICE)


def build_stock_model(base_model: str, max_length: int) -> SentenceTransformer:
    encoder = load_encoder(base_model)
    encoder.max_seq_length = max_length
    pooling = Pooling(encoder.get_embedding_dimension(), "cls")
    model = SentenceTransformer(modules=[encoder, pooling], device=DEVICE.type)
    model.model_card_data.generate_widget_examples = False
    model.model_card_data.local_files_only = True
    return model


def run_stock_trainer(
    base_model: str, max_length: int, texts: list[str], batch_size: int, precision: str, timer: StepTimer
) -> None:
    model = build_stock_model(base_model, max_length)
    with tempfile.TemporaryDirectory() as temporary_directory, hook_training_step(SentenceTransformerTrainer, timer):
        args = build_training_arguments(temporary_directory, timer, batch_size, precision, learning_rate=3e-5)
        dataset = Dataset.from_dict({"anchor": texts, "positive": texts})
        SentenceTransformerTrainer(model, args, dataset, loss=MultipleNegativesRankingLoss(model, scale=20)).train()


def run_compiled_loop(base_model: str, max_length: int, texts: list[str], batch_size: int, timer: StepTimer) -> None:
    """Run the fastest loop of stock parts: pre-tokenized, padded to one shape, both views in one compiled pass."""
    model = build_stock_model(base_model, max_length)
    tokens = model.tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").to(DEVICE)
    encoder = model[0].model.train()
    optimizer = torch.optim.AdamW(encoder.parameters(), 3e-5, fused=True)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=DEFAULT_PRECISION == "fp16")

    @torch.compile(mode="reduce-overhead")
    def compute_loss(input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE.type, DTYPES[DEFAULT_PRECISION], enabled=DEFAULT_PRECISION != "fp32"):
            output = encoder(input_ids.repeat(2, 1), attention_mask=attention_mask.repeat(2, 1))
        anchors, positives = torch.nn.functional.normalize(output.last_hidden_state[:, 0].float()).chunk(2)
        return torch.nn.functional.cross_entropy(20 * anchors @ positives.T, torch.arange(batch_size, device=DEVICE))

    batches = zip(tokens["input_ids"].split(batch_size), tokens["attention_mask"].split(batch_size), strict=True)
    with suppress(StopTraining):
        for step, (input_ids, attention_mask) in enumerate(batches):
            timer(step)
            scaler.scale(compute_loss(input_ids, attention_mask)).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(encoder.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def run_recipe(recipe: str, settings: dict[str, Any], timer: StepTimer) -> None:
    # The step time of distil does not depend on the teacher, so the base model saves training one.
    teacher_settings = {"teachers": [settings["base_model"]]} if recipe == "distil" else {}
    train_with_step_hook(recipe, timer, **settings | teacher_settings, max_steps=timer.last_step + 1)


def main(
    train: str = SNLI,
    base_model: str = "google-bert/bert-base-uncased",
    batch_size: int = 64,
    max_length: int = 32,
    join: int = 1,
    warmup: int = 100 if HAS_CUDA else 2,
    steps: int = 300 if HAS_CUDA else 4,
    precisions: tuple[str, ...] = tuple(dict.fromkeys([DEFAULT_PRECISION, "fp32"])),
    compiled: bool = HAS_CUDA,
    recipes: tuple[str, ...] = (),
    cpu_time: bool = False,
) -> None:
    """Time the unsup recipe's step.

    Args:
        train: The file or Hub dataset that supplies the sentences.
        base_model: The encoder to train.
        batch_size: The number of texts in a step.
        max_length: The maximum number of tokens in a text.
        join: The number of sentences concatenated into each text, to time longer texts.
        warmup: The number of untimed steps. On a GPU, they capture the CUDA graph of each batch shape.
        steps: The number of timed steps.
        precisions: simcse_st and the stock Trainer are timed in each. Ratios are relative to simcse_st in the first.
        compiled: Also time a plain training loop under torch.compile.
        recipes: Further recipes to time, at their default settings.
        cpu_time: Measure process CPU time instead of wall time, for one thread on a busy machine.
    """
    silence_library_logs()
    sentences = read_sentences(train).table.shuffle(0)["text"][: (warmup + steps + 1) * batch_size * join]
    texts = [" ".join(sentences[start : start + join]) for start in range(0, len(sentences), join)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        texts_path = Path(temporary_directory, "texts.parquet")
        Dataset.from_dict({"text": texts}).to_parquet(texts_path)
        recipe_settings = {
            "train": texts_path,
            "base_model": base_model,
            "batch_size": batch_size,
            "max_length": max_length,
        }
        baseline_arguments = (base_model, max_length, texts, batch_size)
        implementations: dict[str, Callable[[StepTimer], None]] = {}
        for precision in precisions:
            implementations[f"simcse_st, {precision}"] = partial(
                run_recipe, "unsup", recipe_settings | {"precision": precision}
            )
            implementations[f"stock Trainer, {precision}"] = partial(run_stock_trainer, *baseline_arguments, precision)
        if compiled:
            implementations[f"compiled loop, {DEFAULT_PRECISION}"] = partial(run_compiled_loop, *baseline_arguments)
        for name in recipes:
            implementations[f"simcse_st {name}"] = partial(run_recipe, name, {"train": train, "base_model": base_model})
        seconds = {}
        for name, run_implementation in implementations.items():
            timer = StepTimer(warmup, steps, time.process_time if cpu_time else time.perf_counter)
            run_implementation(timer)
            seconds[name] = timer.mean_step_seconds

    reference_seconds = next(iter(seconds.values()))
    print(
        f"{describe_hardware(DEVICE)}; {base_model}; batch {batch_size}; at most {max_length} tokens; {steps} steps\n"
    )
    rows = [(name, 1000 * step_seconds, step_seconds / reference_seconds) for name, step_seconds in seconds.items()]
    print(tabulate(rows, ["", "ms per step", "ratio to the first row"], "pipe", floatfmt=("", ".1f", ".2f")))


if __name__ == "__main__":
    tyro.cli(main)
