"""Trainer callbacks for a run's progress bar and its time-based checkpoints."""

import logging
import time
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, wait_for_everyone
from safetensors.torch import load_file, save_file
from tqdm import tqdm
from transformers import TrainerCallback

from simcse_st.pipeline.run_directory import RunDirectory
from simcse_st.training.best_weights import KeepBest

log = logging.getLogger(__name__)

_BEST_WEIGHTS_NAME = "best.safetensors"
_LOG_FILE_REFRESH_SECONDS = 30


class ProgressBarCallback(TrainerCallback):
    """Shows the steps and the loss in a progress bar, and logs each validation score.

    Args:
        best_tracker: The evaluator that records the validation scores, or None if there is no validation set.
    """

    def __init__(self, best_tracker: KeepBest | None) -> None:
        self.best_tracker = best_tracker
        self.progress_bar = tqdm(disable=True)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Open the progress bar on the main process, if the log level is INFO or lower."""
        is_visible = state.is_world_process_zero and log.isEnabledFor(logging.INFO)
        self.progress_bar = tqdm(
            desc="Training",
            total=state.max_steps,
            initial=state.global_step,
            unit="step",
            smoothing=0,  # With the mean rate, the remaining time includes the validation passes.
            disable=not is_visible,
        )
        if is_visible and not self.progress_bar.fp.isatty():
            self.progress_bar.mininterval = _LOG_FILE_REFRESH_SECONDS
            self.progress_bar.maxinterval = _LOG_FILE_REFRESH_SECONDS

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Advance the progress bar, and request logging and validation after the last step."""
        self.progress_bar.update()
        if state.global_step >= state.max_steps:
            control.should_log = True
            control.should_evaluate = self.best_tracker is not None

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        """Show the latest training loss beside the progress bar."""
        if "loss" in logs:
            self.progress_bar.set_postfix(loss=f"{logs['loss']:.4f}", refresh=False)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Log the latest validation score above the progress bar."""
        if self.best_tracker is None or not self.best_tracker.curve or self.progress_bar.disable:
            return
        step, score = self.best_tracker.curve[-1]
        score_text = "is not finite" if score is None else f"{score:.2f}"
        suffix = " (best so far)" if self.best_tracker.best == (step, score) else ""
        with self.progress_bar.external_write_mode(self.progress_bar.fp):
            log.info("Step %d: validation score %s%s", step, score_text, suffix)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Close the progress bar."""
        self.progress_bar.close()


class TimedCheckpointCallback(TrainerCallback):
    """Requests checkpoints at a fixed time interval, adds the best weights to each, and commits it.

    Args:
        run_directory: The directory that stores the checkpoints.
        best_tracker: The evaluator that holds the best weights, or None if there is no validation set.
        interval_seconds: The minimum time between two checkpoints.
    """

    def __init__(self, run_directory: RunDirectory, best_tracker: KeepBest | None, interval_seconds: float) -> None:
        self.run_directory = run_directory
        self.best_tracker = best_tracker
        self.interval_seconds = interval_seconds
        self._seconds_before_resume = 0.0
        self._start_time = time.monotonic()
        self._last_save_time = self._start_time

    @property
    def elapsed_seconds(self) -> float:
        """The training time so far, including the time before any resume."""
        return self._seconds_before_resume + time.monotonic() - self._start_time

    def restore_state(self, checkpoint_directory: Path) -> None:
        """Load the elapsed time, the validation scores and the best weights from a committed checkpoint."""
        metadata = self.run_directory.read_checkpoint_metadata(checkpoint_directory)
        self._seconds_before_resume = metadata["seconds"]
        if self.best_tracker is not None:
            self.best_tracker.curve = [(step, score) for step, score in metadata["dev_curve"]]
            self.best_tracker.weights = load_file(checkpoint_directory / _BEST_WEIGHTS_NAME)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Start the timers."""
        self._start_time = time.monotonic()
        self._last_save_time = self._start_time

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Request a checkpoint if `interval_seconds` have passed and this is not the last step."""
        is_due = time.monotonic() - self._last_save_time >= self.interval_seconds
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # Rank 0 decides for all ranks. The broadcast synchronizes the host, so it runs only at logging steps.
            is_due = state.global_step % args.logging_steps == 0 and broadcast_object_list([is_due])[0]
        control.should_save = is_due and state.global_step < state.max_steps

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Add the best weights to the checkpoint that the Trainer has written, and commit it."""
        wait_for_everyone()  # Each rank writes its RNG state into the checkpoint.
        if state.is_world_process_zero:
            checkpoint_directory = self.run_directory.get_staged_checkpoint_path(state.global_step)
            validation_curve = []
            if self.best_tracker is not None:
                save_file(self.best_tracker.weights, checkpoint_directory / _BEST_WEIGHTS_NAME)
                validation_curve = self.best_tracker.curve
            metadata = {"seconds": self.elapsed_seconds, "dev_curve": validation_curve}
            self.run_directory.commit_checkpoint(checkpoint_directory, metadata)
        self._last_save_time = time.monotonic()
