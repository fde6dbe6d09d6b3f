"""Hooks that time the training steps of any Trainer without changing its code."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, pairwise
from typing import Any
from unittest.mock import patch

import torch
from sentence_transformers import SentenceTransformerTrainingArguments

import simcse_st

HAS_CUDA = torch.cuda.is_available()


class StopTraining(BaseException):
    """Raised by a step hook to end a run before its export."""


@contextmanager
def hook_training_step(trainer_class: Any, step_hook: Callable[[int], Any]) -> Iterator[None]:
    """Call `step_hook` with the zero-based step index before each step of `trainer_class`."""
    original_step = trainer_class.training_step
    step_indices = count()

    def run_hooked_step(*args: Any, **kwargs: Any) -> torch.Tensor:
        step_hook(next(step_indices))
        return original_step(*args, **kwargs)

    with patch.object(trainer_class, "training_step", run_hooked_step), suppress(StopTraining):
        yield


def train_with_step_hook(recipe: str, step_hook: Callable[[int], Any], **settings: Any) -> None:
    """Train `recipe` in a temporary directory, calling `step_hook` before each step."""
    with tempfile.TemporaryDirectory() as output_directory, hook_training_step(simcse_st.SimCSETrainer, step_hook):
        simcse_st.train(recipe, **{"dev": "none", "test": "none", "out": output_directory} | settings)


class StepTimer:
    """A step hook that times from the start of one step to the next, so loading, collation and logging all count."""

    def __init__(self, warmup_steps: int, timed_steps: int, get_time: Callable[[], float] = time.perf_counter) -> None:
        self.warmup_steps = warmup_steps
        self.last_step = warmup_steps + timed_steps
        self.get_time = get_time
        self.timestamps: list[float] = []

    def __call__(self, step: int) -> None:
        # Synchronize only at both ends. Synchronizing at every step would stall the GPU and change the timing.
        if HAS_CUDA and step in (self.warmup_steps, self.last_step):
            torch.cuda.synchronize()
        self.timestamps.append(self.get_time())
        if step == self.last_step:
            raise StopTraining

    @property
    def step_durations(self) -> dict[int, float]:
        """The seconds of each timed step, keyed by the number of steps completed at its end."""
        durations = (end - start for start, end in pairwise(self.timestamps[self.warmup_steps :]))
        return dict(enumerate(durations, self.warmup_steps + 1))

    @property
    def mean_step_seconds(self) -> float:
        return statistics.mean(self.step_durations.values())


def build_training_arguments(
    output_directory: str, timer: StepTimer, batch_size: int, precision: str, **overrides: Any
) -> SentenceTransformerTrainingArguments:
    """Return the arguments of a timed run on one device, which saves and reports nothing."""
    args = SentenceTransformerTrainingArguments(
        output_directory,
        max_steps=timer.last_step + 1,
        per_device_train_batch_size=batch_size,
        fp16=precision == "fp16",
        bf16=precision == "bf16",
        use_cpu=not HAS_CUDA,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **overrides,
    )
    args._n_gpu = min(args.n_gpu, 1)
    return args
