"""Time the stock Trainer and SimCSETrainer on the same batches, for each model, workload and loss (Linux).

python benchmarks/matrix.py --snli snli-train.jsonl.gz
"""

import gc
import itertools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
import tyro
from datasets import Dataset
from encoders import ModelName, load_encoder, save_encoder
from memory import measure_peak_memory
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
from sentence_transformers.sentence_transformer import losses
from tabulate import tabulate
from timing import HAS_CUDA, StepTimer, build_training_arguments, hook_training_step

from simcse_st import SimCSETrainer
from simcse_st.cli.console import silence_library_logs
from simcse_st.data.readers import read_pairs
from simcse_st.kernels.precision import choose_precision
from simcse_st.pipeline.provenance import describe_hardware
from simcse_st.recipes import SNLI

Workload = Literal["triplets", "passages", "documents"]
LossName = Literal["ranking", "cached", "cosent"]

DEVICE = torch.device("cuda" if HAS_CUDA else "cpu")
MAX_LENGTH = 512
# Passage lengths in words are log-normal, with the median and the spread of FiQA's answers.
PASSAGE_MEDIAN_WORD_COUNT = 108
PASSAGE_LOG_STANDARD_DEVIATION = 0.8
BATCH_SIZES = {
    "cuda": {"triplets": 64, "passages": 32, "documents": 16},
    "cpu": {"triplets": 32, "passages": 16, "documents": 4},
}


@dataclass(frozen=True)
class MatrixOptions:
    """The cells to measure."""

    snli: str = SNLI
    """The source of every text. Passages and documents join its sentences."""
    tokenizer: str = "google-bert/bert-base-uncased"
    models: tuple[ModelName, ...] = ("minilm", "bert", "modernbert", "qwen3")
    workloads: tuple[Workload, ...] = get_args(Workload)
    losses: tuple[LossName, ...] = get_args(LossName)
    """MultipleNegativesRankingLoss; MatryoshkaLoss around its cached form, with 4 mini-batches; CoSENTLoss."""
    reduced: bool = not HAS_CUDA
    """Use fewer layers, as encoders.py lists them."""
    precisions: tuple[str, ...] = ("fp16", "bf16") if HAS_CUDA else tuple({"fp32", choose_precision(DEVICE)})
    """The stock Trainer is timed in each, and its fastest counts. SimCSETrainer uses the device's default."""
    warmup: int = 40 if HAS_CUDA else 1
    """Untimed steps. The stock Trainer has at most 5, since it captures no graphs."""
    steps: int = 40 if HAS_CUDA else 2
    toy: bool = False
    """Use tiny models and batches, to test the script."""


def build_dataset(triplets: Dataset, workload: Workload, loss_name: LossName, row_count: int) -> Dataset:
    rng = np.random.default_rng(0)
    columns = triplets.select(rng.integers(len(triplets), size=row_count)).to_dict()
    if workload != "triplets":
        words = " ".join(triplets["anchor"][:5000]).split()
        word_counts = np.full(row_count, MAX_LENGTH)
        if workload == "passages":
            word_counts = rng.lognormal(np.log(PASSAGE_MEDIAN_WORD_COUNT), PASSAGE_LOG_STANDARD_DEVIATION, row_count)
        starts = rng.integers(max(1, len(words) - MAX_LENGTH), size=row_count)
        texts = [
            " ".join(words[start : start + 1 + int(count)]) for start, count in zip(starts, word_counts, strict=True)
        ]
        columns = {"anchor": columns["positive"], "positive": texts}
    if loss_name == "cosent":
        columns = {"anchor": columns["anchor"], "positive": columns["positive"], "score": rng.random(row_count)}
    return Dataset.from_dict(columns)


def build_loss(model: SentenceTransformer, loss_name: LossName, batch_size: int) -> torch.nn.Module:
    if loss_name == "cached":
        dimension = model.get_embedding_dimension()
        cached_loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=max(1, batch_size // 4))
        return losses.MatryoshkaLoss(model, cached_loss, [dimension, dimension // 2, dimension // 4])
    return losses.CoSENTLoss(model) if loss_name == "cosent" else losses.MultipleNegativesRankingLoss(model)


def time_trainer(
    trainer_class: Callable[..., Any],
    model_path: Path,
    dataset: Dataset,
    loss_name: LossName,
    batch_size: int,
    precision: str,
    timer: StepTimer,
) -> float:
    """Return the mean seconds of a step."""
    silence_library_logs()
    model = load_encoder(model_path, MAX_LENGTH)
    with tempfile.TemporaryDirectory() as output_directory, hook_training_step(trainer_class, timer):
        args = build_training_arguments(output_directory, timer, batch_size, precision, dataloader_drop_last=True)
        trainer = trainer_class(model, args, dataset, loss=build_loss(model, loss_name, batch_size))
        trainer.train()
    if notes := getattr(trainer, "code_path_notes", None):
        raise RuntimeError(f"SimCSETrainer left the fast path: {notes}")
    return timer.mean_step_seconds


def measure_cell(
    options: MatrixOptions, model_path: Path, triplets: Dataset, workload: Workload, loss_name: LossName
) -> list[float]:
    """Return the milliseconds of both steps, their ratio, and both peaks of memory in GiB."""
    batch_size = 2 if options.toy else BATCH_SIZES[DEVICE.type][workload]
    dataset = build_dataset(triplets, workload, loss_name, (options.warmup + options.steps + 1) * batch_size)

    def measure_trainer(trainer_class: Any, precision: str, warmup: int) -> tuple[float, float]:
        gc.collect()
        arguments = (
            trainer_class,
            model_path,
            dataset,
            loss_name,
            batch_size,
            precision,
            StepTimer(warmup, options.steps),
        )
        return measure_peak_memory(time_trainer, *arguments, in_this_process=options.toy)

    stock_seconds, stock_gib = min(
        measure_trainer(SentenceTransformerTrainer, precision, min(5, options.warmup))
        for precision in options.precisions
    )
    seconds, gib = measure_trainer(SimCSETrainer, choose_precision(DEVICE), options.warmup)
    return [1000 * stock_seconds, 1000 * seconds, stock_seconds / seconds, stock_gib, gib]


def main(options: MatrixOptions) -> None:
    silence_library_logs()
    triplets = read_pairs(options.snli).table.filter(lambda row: bool(row["negative"]), keep_in_memory=True)
    toy_sizes = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1} if options.toy else {}
    print(f"{describe_hardware(DEVICE)}; {options.steps} steps; reduced layers: {options.reduced}\n")
    headers = ["model", "workload", "loss", "stock ms", "simcse_st ms", "speed-up", "stock GiB", "simcse_st GiB"]
    print(tabulate([], headers, "github"), flush=True)
    for model_name in options.models:
        with tempfile.TemporaryDirectory() as directory:
            model_path = save_encoder(
                model_name, options.tokenizer, Path(directory), is_reduced=options.reduced, **toy_sizes
            )
            for workload, loss_name in itertools.product(options.workloads, options.losses):
                values = [f"{value:.2f}" for value in measure_cell(options, model_path, triplets, workload, loss_name)]
                print(f"| {' | '.join([model_name, workload, loss_name, *values])} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(MatrixOptions, description=__doc__))
