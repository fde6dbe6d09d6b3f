"""The host's time for a training step and for a dev evaluation, with the device's work stubbed out.

OMP_NUM_THREADS=1 RAYON_NUM_THREADS=1 python benchmarks/host.py --train snli-train.jsonl.gz --dev stsb-dev.jsonl.gz

The host's time is a lower bound on a GPU's step time. This runs the `graphs` path on the CPU, with an encoder that has
the base model's layers and tokenizer but a hidden size of 8. A replay returns immediately, while the loss really runs.
An evaluation's forward pass runs the layers on one row, which costs the host what launching them would, and returns
embeddings of the real dimension. What a GPU would then do with those is not stubbed out, and counts as the host's time.
"""

import statistics
import tempfile
import time
from typing import Any

import torch
import transformers
import tyro
from tabulate import tabulate
from timing import StepTimer, train_with_step_hook

from simcse_st.cli.console import silence_library_logs
from simcse_st.encoding import backends, bulk_encoder
from simcse_st.packing import packed_model
from simcse_st.packing.batch_layout import BatchLayout
from simcse_st.recipes import SNLI, STSB
from simcse_st.training.fused import cuda_graphs, graphed_step

RECIPES = ("unsup", "robust")
EVAL_STEPS = 125


def stub_device_work(embedding_dimension: int) -> None:
    embeddings = torch.randn(8192, embedding_dimension)
    original_forward = packed_model.PackedModel.forward

    def forward_first_row(model: Any, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if model.training or len(batch["token_slots"]) < 256:
            return original_forward(model, batch)
        token_slots = batch["token_slots"]
        first_row = {name: tensor[:1] for name, tensor in batch.items()}
        first_row["token_slots"] = token_slots[:1] * 0
        original_forward(model, first_row)
        return {"sentence_embedding": embeddings[: len(token_slots)]}

    def capture_stub_graphs(functions: Any, warmup_context: Any) -> list[cuda_graphs.GraphFunction]:
        with warmup_context:
            outputs = [function() for function in functions]
        return [lambda output=output: output for output in outputs]

    cuda_graphs.create_graph_capturer = lambda device: capture_stub_graphs
    graphed_step._require_same_results = lambda *args: None
    packed_model.PackedModel.forward = forward_first_row
    backends.get_cpu_token_budget = lambda: backends.CUDA_TOKEN_BUDGET
    bulk_encoder.choose_layout = lambda model, *args, **kwargs: (BatchLayout.from_model(model), None)


def measure_host_time(recipe: str, evaluation_count: int, **train_kwargs: str) -> tuple[float, float]:
    """Return the milliseconds for a training step and for a dev evaluation."""
    # The first evaluation packs the dev set for all the others, and is excluded.
    step_timer = StepTimer(EVAL_STEPS + 5, evaluation_count * EVAL_STEPS, time.process_time)
    overrides = {"eval_steps": EVAL_STEPS, "path": "graphs", "device": "cpu", "precision": "fp32"}
    train_with_step_hook(recipe, step_timer, **train_kwargs, **overrides, max_steps=step_timer.last_step + 1)
    intervals = step_timer.step_durations.items()
    step_seconds = statistics.mean(seconds for step, seconds in intervals if step % EVAL_STEPS != 0)
    evaluated_step_seconds = statistics.median(seconds for step, seconds in intervals if step % EVAL_STEPS == 0)
    return 1000 * step_seconds, 1000 * (evaluated_step_seconds - step_seconds)


def main(
    train: str = SNLI, dev: str = STSB, base_model: str = "google-bert/bert-base-uncased", evaluation_count: int = 12
) -> None:
    silence_library_logs()
    config = transformers.AutoConfig.from_pretrained(base_model)
    stub_device_work(config.hidden_size)
    config.update({"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1})
    rows = []
    with tempfile.TemporaryDirectory() as model_directory:
        transformers.AutoModel.from_config(config).save_pretrained(model_directory)
        transformers.AutoTokenizer.from_pretrained(base_model).save_pretrained(model_directory)
        for recipe in RECIPES:
            milliseconds = measure_host_time(recipe, evaluation_count, train=train, dev=dev, base_model=model_directory)
            rows.append((recipe, *milliseconds))
    print(tabulate(rows, ["", "ms per step", "ms per dev evaluation"], "pipe", floatfmt=".2f"))


if __name__ == "__main__":
    tyro.cli(main)
