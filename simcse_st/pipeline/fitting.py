"""Training of one task with the Trainer, which leaves the best weights in the model."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sentence_transformers import SentenceTransformerTrainingArguments
from transformers import PrinterCallback, set_seed
from transformers.integrations import TensorBoardCallback

from simcse_st.encoding.overflow import record_overflow, resolve_precision
from simcse_st.errors import SimCSEError, summarize_error
from simcse_st.evaluation.evaluator import EvaluationTask, PrimaryMetricEvaluator
from simcse_st.methods.interface import TrainingTask
from simcse_st.pipeline.callbacks import ProgressBarCallback, TimedCheckpointCallback
from simcse_st.pipeline.run_directory import RunDirectory
from simcse_st.recipes import Recipe
from simcse_st.training.best_weights import KeepBest
from simcse_st.training.fused.skipped_steps import SkippedStepCounter
from simcse_st.training.trainer import SimCSETrainer

log = logging.getLogger(__name__)

_TARGET_LOSS_POINT_COUNT = 200
_MAX_LOGGING_STEPS = 50


@dataclass(frozen=True)
class TrainingSummary:
    """The fields of the run record that training determines, under their names in run.json."""

    steps: int
    skipped_steps: int
    best_step: int
    dev_curve: list[tuple[int, float | None]]
    loss_curve: list[tuple[int, float]]
    train_seconds: float
    precision: str
    code_path: str
    code_path_notes: list[str]


class _Fp16OverflowError(Exception):
    """A run with precision "auto" cannot continue in fp16."""


class _RunTrainer(SimCSETrainer):
    """A trainer without the stock model card, which would quote training texts and query the Hub for local paths."""

    has_precision_fallback = False
    _always_uses_epoch_batches = True

    def _require_finite_steps(self, skip_counter: SkippedStepCounter) -> None:
        if self.has_precision_fallback:
            # The sum over all ranks makes them restart together.
            overflow_count = self.accelerator.reduce((~skip_counter.all_losses_finite).long(), "sum")
            if overflow_count or skip_counter.has_reached_skip_limit(self.state.max_steps):
                raise _Fp16OverflowError
        super()._require_finite_steps(skip_counter)

    def _format_overflow_advice(self) -> str:
        advice = f"lower --learning-rate from {self.args.learning_rate:g}"
        return f"{advice}, or pass --precision fp32" if self.args.fp16 or self.args.bf16 else advice

    def add_model_card_callback(self, default_args_dict: dict[str, Any]) -> None:
        return

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        if self.has_precision_fallback and self._skip_counter:
            # A checkpoint must not include steps that were skipped because of an overflow.
            self._require_finite_steps(self._skip_counter)
        if self.args.should_save:
            self.model.save(output_dir, create_model_card=False)


def train_task(
    recipe: Recipe,
    task: TrainingTask,
    rebuild_task: Callable[[], TrainingTask],
    validation_task: EvaluationTask | None,
    run_directory: RunDirectory,
    step_count: int,
    process_count: int,
) -> tuple[TrainingTask, TrainingSummary]:
    """Train a task. If precision "auto" selected fp16 and a batch overflows, restart from the last checkpoint.

    Args:
        recipe: The run's settings.
        task: The model, the loss and the dataset.
        rebuild_task: Builds `task` again, with its initial weights.
        validation_task: The data that selects the checkpoint, if any.
        run_directory: The directory that stores the checkpoints.
        step_count: The total number of optimizer steps.
        process_count: The number of processes that share each batch.

    Returns:
        The task whose model holds the best weights, and the summary of its training.
    """
    try:
        return task, _run_trainer(recipe, task, validation_task, run_directory, step_count, process_count)
    except _Fp16OverflowError:
        log.info("A batch overflowed in fp16. Restarting in a wider precision from the last checkpoint, if any.")
    task.model.cpu()  # The caller still holds a reference to this model.
    gc.collect()  # A Trainer's reference cycles keep its optimizer state on the device.
    set_seed(recipe.seed)
    task = rebuild_task()
    record_overflow(task.model)
    return task, _run_trainer(recipe, task, validation_task, run_directory, step_count, process_count)


def _run_trainer(
    recipe: Recipe,
    task: TrainingTask,
    validation_task: EvaluationTask | None,
    run_directory: RunDirectory,
    step_count: int,
    process_count: int,
) -> TrainingSummary:
    precision = resolve_precision(task.model, recipe.precision)
    best_tracker = None
    if validation_task:
        best_tracker = KeepBest(PrimaryMetricEvaluator(validation_task.evaluator, recipe.precision))
    progress_callback = ProgressBarCallback(best_tracker)
    checkpoint_callback = TimedCheckpointCallback(run_directory, best_tracker, recipe.save_seconds)
    training_arguments = _build_training_arguments(
        recipe, task, run_directory, step_count, process_count, precision, has_validation=best_tracker is not None
    )
    trainer = _RunTrainer(
        model=task.model,
        args=training_arguments,
        train_dataset=task.dataset,
        loss=task.loss,
        evaluator=best_tracker,
        callbacks=[progress_callback, checkpoint_callback],
        path=recipe.path,
        **task.trainer_options,
    )
    trainer.has_precision_fallback = recipe.precision == "auto" and precision == "fp16"
    trainer.remove_callback(PrinterCallback)
    for callback in trainer.callback_handler.callbacks:
        # By default TensorBoard writes to the scratch directory, which is deleted when the run finishes.
        if isinstance(callback, TensorBoardCallback):
            callback.logging_dir = callback.logging_dir or str(run_directory.path / "logs")
    if process_count > 1:
        # With one seed, every rank would draw the same dropout masks.
        torch.manual_seed(recipe.seed + training_arguments.process_index)

    checkpoint_directory = run_directory.find_latest_checkpoint()
    if checkpoint_directory:
        checkpoint_callback.restore_state(checkpoint_directory)
    try:
        trainer.train(resume_from_checkpoint=str(checkpoint_directory) if checkpoint_directory else None)
    finally:
        progress_callback.progress_bar.close()
    train_seconds = checkpoint_callback.elapsed_seconds
    if best_tracker is not None and trainer.is_world_process_zero():
        best_tracker.restore(task.model)
    return TrainingSummary(
        steps=trainer.state.global_step,
        skipped_steps=trainer.skipped_steps,
        best_step=best_tracker.best[0] if best_tracker and best_tracker.best else step_count,
        dev_curve=best_tracker.curve if best_tracker else [],
        loss_curve=[(entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry],
        train_seconds=train_seconds,
        precision=precision,
        code_path=trainer.code_path,
        code_path_notes=trainer.code_path_notes,
    )


def _build_training_arguments(
    recipe: Recipe,
    task: TrainingTask,
    run_directory: RunDirectory,
    step_count: int,
    process_count: int,
    precision: str,
    *,
    has_validation: bool,
) -> SentenceTransformerTrainingArguments:
    device_type = task.model.device.type
    # Logging synchronizes with the device, which leaves a GPU idle until the next step is launched.
    min_logging_steps = 25 if device_type == "cuda" else 5
    logging_steps = min(_MAX_LOGGING_STEPS, max(min_logging_steps, step_count // _TARGET_LOSS_POINT_COUNT))
    try:
        return SentenceTransformerTrainingArguments(
            output_dir=str(run_directory.scratch_directory),
            max_steps=step_count,
            per_device_train_batch_size=recipe.batch_size // process_count,
            dataloader_drop_last=True,
            learning_rate=recipe.learning_rate,
            warmup_steps=round(recipe.warmup * step_count),
            weight_decay=recipe.weight_decay,
            seed=recipe.seed,
            fp16=precision == "fp16",
            bf16=precision == "bf16",
            use_cpu=device_type == "cpu",
            eval_strategy="steps" if has_validation else "no",
            eval_steps=recipe.eval_steps,
            save_strategy="no",
            logging_steps=logging_steps,
            report_to=list(recipe.report_to),
            disable_tqdm=True,
            # GradCache computes the head's gradients in a separate backward pass from the encoder's.
            ddp_find_unused_parameters=getattr(task.loss, "uses_gradient_cache", False),
            **task.training_arguments,
        )
    except ValueError as error:
        raise SimCSEError(f"the Trainer rejects these settings on {device_type}: {summarize_error(error)}") from error
