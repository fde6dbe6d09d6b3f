"""Time a whole `python train.py` by phase.

python benchmarks/phases.py --train snli-train.jsonl.gz --dev stsb-dev.jsonl.gz --test stsb-test.jsonl.gz
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
import tyro
from tabulate import tabulate
from timing import HAS_CUDA

import simcse_st
from simcse_st.cli.console import silence_library_logs
from simcse_st.methods.simcse import SimCSEMethod
from simcse_st.pipeline import runner
from simcse_st.recipes import SNLI, STSB
from simcse_st.training import trainer
from simcse_st.training.fused.graphed_step import GraphedEncoder, GraphedUpdate

# Each function's time, less that of the listed functions that it calls, goes to its phase.
PHASES = [
    ("reading the data", SimCSEMethod, "read_data"),
    ("removing leakage", runner, "remove_leakage"),
    ("loading the model", SimCSEMethod, "build_task"),
    ("tokenizing", trainer.SimCSETrainer, "__init__"),
    ("startup checks", trainer, "choose_path"),
    ("graph capture", GraphedEncoder, "_capture_graphs"),
    ("graph capture", GraphedUpdate, "_capture_graph"),
    ("training steps", trainer.SimCSETrainer, "train"),
    ("validation", trainer.SimCSETrainer, "evaluate"),
    ("export and test", runner, "export_and_evaluate_model"),
    ("the rest", simcse_st, "train"),
]


class PhaseTimer:
    """Sums the exclusive time of nested phases."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.stack: list[str] = []
        self.last_time = time.perf_counter()

    def charge_current_phase(self) -> None:
        if HAS_CUDA:
            torch.cuda.synchronize()
        now = time.perf_counter()
        if self.stack:
            self.seconds[self.stack[-1]] += now - self.last_time
        self.last_time = now

    def wrap_function(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run_phase(*args: Any, **kwargs: Any) -> Any:
            self.charge_current_phase()
            self.stack.append(phase)
            try:
                return function(*args, **kwargs)
            finally:
                self.charge_current_phase()
                self.stack.pop()

        return run_phase


def time_imports() -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import simcse_st.pipeline.runner, simcse_st.methods.simcse"], check=True)
    return time.perf_counter() - start_time


def main(
    train: str = SNLI,
    dev: str = STSB,
    test: str = STSB,
    base_model: str = "google-bert/bert-base-uncased",
    max_steps: int | None = None,
    imports: bool = True,
) -> None:
    """Run the default recipe. With `imports`, those are timed too, in a new process."""
    silence_library_logs()
    timer = PhaseTimer()
    if imports:
        timer.seconds["imports"] = time_imports()
    with ExitStack() as exit_stack:
        for phase, owner, name in PHASES:
            exit_stack.enter_context(patch.object(owner, name, timer.wrap_function(phase, getattr(owner, name))))
        run_directory = exit_stack.enter_context(tempfile.TemporaryDirectory())
        settings = {"train": train, "dev": dev, "test": test, "base_model": base_model, "max_steps": max_steps}
        run = simcse_st.train("unsup", **settings, out=run_directory).run
    print(f"{run.recipe}: {run.steps} steps on the {run.code_path} path in {run.precision}\n")
    print(
        tabulate(
            [*timer.seconds.items(), ("total", timer.seconds.total())], ["phase", "seconds"], "pipe", floatfmt=".1f"
        )
    )


if __name__ == "__main__":
    tyro.cli(main)
