"""sentence-transformers' Trainer, extended with packed batches, a fused step and CUDA graphs."""

import copy
import logging
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from simcse_st.choices import CodePath, ViewKind
from simcse_st.errors import SimCSEError
from simcse_st.kernels.precision import disable_cudnn_attention
from simcse_st.losses.simcse import SimCSELoss
from simcse_st.packing.batch_layout import Batch, get_max_sequence_length
from simcse_st.packing.preprocessing import create_preprocessor, describe_unsupported_input
from simcse_st.training.code_paths import TrainingPath, choose_path, get_token_collator_fallback_reason
from simcse_st.training.collator import LABEL_COLUMNS, TokenCollator
from simcse_st.training.epoch_batches import EpochBatches
from simcse_st.training.fused.skipped_steps import SkippedStepCounter
from simcse_st.training.fused.step_runner import StepRunner
from simcse_st.training.fused.update import INITIAL_LOSS_SCALE, FusedStepAdamW
from simcse_st.training.loss_check import sample_probe_rows, sample_row_indices

logger = logging.getLogger(__name__)

# Steps between reads of the skipped step count, which is also read at each log. A read synchronizes with the device.
OVERFLOW_CHECK_INTERVAL = 100


def _fill_missing_negatives(dataset: Any) -> Any:
    """Replace None with "" in the negative columns, since the stock collator and model card fail on None."""
    if not isinstance(dataset, Dataset):
        return dataset
    for name in dataset.column_names[2:]:
        if name not in LABEL_COLUMNS and dataset.data.column(name).null_count:
            dataset = dataset.map(lambda row, name=name: {name: row[name] or ""}, keep_in_memory=True)
    return dataset


class SimCSETrainer(SentenceTransformerTrainer):
    """A `SentenceTransformerTrainer` that packs its batches and, on CUDA, replays the encoder from captured graphs.

    It does so with any loss whose value and gradients it reproduces at start-up, and otherwise logs why and uses the
    stock step. A step whose gradients are not finite is skipped, and many consecutive skipped steps stop the run. A
    process uses one GPU; use `torchrun` for several.

    Args:
        model: The model to train.
        args: The `SentenceTransformerTrainingArguments`.
        train_dataset: The training data. A missing negative may be None or "".
        eval_dataset: The data for the evaluation loss.
        *trainer_args: The further positional arguments of `SentenceTransformerTrainer`.
        views: How the views after the first are made.
        max_length: The maximum tokens of a training text. The default is the model's limit.
        path: The fastest code path to try.
        **kwargs: The further keyword arguments of `SentenceTransformerTrainer`.

    >>> from datasets import Dataset
    >>> from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
    >>> model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    >>> sentences = Dataset.from_dict({"text": ["A dog runs.", "It is raining.", "She sings.", "We left early."]})
    >>> args = SentenceTransformerTrainingArguments("scratch", max_steps=1, save_strategy="no", disable_tqdm=True)
    >>> SimCSETrainer(model, args, sentences, views="altered").train().global_step  # doctest: +ELLIPSIS
    {...}
    1
    """

    data_collator: Any
    # Whether to sample with `EpochBatches` even under a loss for which the stock Trainer's order would be expected.
    _always_uses_epoch_batches = False

    def __init__(
        self,
        model: SentenceTransformer | None = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *trainer_args: Any,
        views: ViewKind = "dropout",
        max_length: int | None = None,
        path: CodePath = "auto",
        **kwargs: Any,
    ) -> None:
        train_dataset = _fill_missing_negatives(train_dataset)
        eval_dataset = _fill_missing_negatives(eval_dataset)
        super().__init__(model, args, train_dataset, eval_dataset, *trainer_args, **kwargs)
        self.views = views
        self.max_length = max_length
        self.path = path
        self._training_path: TrainingPath | None = None
        self._skip_counter: SkippedStepCounter | None = None
        self._step_runner: StepRunner | None = None
        self.args.logging_nan_inf_filter = False  # It synchronizes with the device at each step, and hides a NaN.
        self.args._n_gpu = min(self.args.n_gpu, 1)  # No public setting disables DataParallel.
        self._train_batch_size = self.args.train_batch_size

        model_max_length = None if describe_unsupported_input(self.model) else get_max_sequence_length(self.model[0])
        max_length = min(filter(None, (max_length, model_max_length)), default=None)
        if max_length != self.model.max_seq_length and max_length and hasattr(self.data_collator, "max_length"):
            self.data_collator.max_length = max_length
        stock_collator_reason = get_token_collator_fallback_reason(self)
        self._token_collator: TokenCollator | None = None
        if stock_collator_reason:
            self._require_dropout_views(stock_collator_reason)
        elif max_length:
            collator = TokenCollator(self.model, self.train_dataset, views, max_length, self.args.prompts)
            self._token_collator = collator
            if collator.truncated_count and self.is_world_process_zero():
                logger.info(
                    "%d of %d training texts were truncated to max_length=%d tokens.",
                    collator.truncated_count,
                    collator.text_count,
                    max_length,
                )

    @property
    def code_path(self) -> str:
        """After `train()`, the path that was used: "plain", "packed" or "graphs"."""
        return self._training_path.name if self._training_path else "plain"

    @property
    def code_path_notes(self) -> list[str]:
        """After `train()`, why each faster path was not used."""
        return list(self._training_path.notes) if self._training_path else []

    @property
    def skipped_steps(self) -> int:
        """The number of steps whose gradients were not finite, including those before a resumed checkpoint."""
        return SkippedStepCounter.get_total_count(self.optimizer) if self.optimizer else 0

    def get_default_loss(self, model: SentenceTransformer) -> SimCSELoss:
        """Return the loss to use if the constructor was given none."""
        return SimCSELoss(model)

    def _require_dropout_views(self, reason: str) -> None:
        if self.views != "dropout":
            raise SimCSEError(f"views={self.views!r} is not supported, because {reason}; use views='dropout'")

    def _resolve_training_path(self) -> TrainingPath:
        """Choose the path on first use, and cache it."""
        if self._training_path is None:
            datasets = self.train_dataset if isinstance(self.train_dataset, dict) else {None: self.train_dataset}
            probe_collators = {name: partial(self._collate_probe, dataset) for name, dataset in datasets.items()}
            path = choose_path(self, self.path, probe_collators)  # type: ignore[arg-type]
            if path.name == "plain" and self._token_collator and not self._token_collator.supports_plain_path:
                self._require_dropout_views("pooling on the plain path can exclude only one prompt length")
                self._token_collator = None
            if type(self.accelerator.scaler) is torch.amp.GradScaler:
                # A fused update scales its own loss.
                self.accelerator.scaler = torch.amp.GradScaler(
                    self.args.device.type, INITIAL_LOSS_SCALE, enabled=not path.uses_fused_update
                )
            self._training_path = path
        return self._training_path

    @cached_property
    def _fast_collator(self) -> Any:
        """The stock collator with faster tokenization, or a user's collator as it is."""
        if type(self.data_collator) is not self.data_collator_class:
            return self.data_collator
        collator = copy.copy(self.data_collator)
        if collator.preprocess_fn == self.model.preprocess:
            collator.preprocess_fn = create_preprocessor(self.model)
        return collator

    def _collate_probe(self, dataset: Any, row_count: int) -> tuple[Batch, Batch]:
        """Return rows for the startup check, as the stock step and as the fused step would get them."""
        collator = self._token_collator
        if collator is None or not collator.supports_plain_path:
            rows = sample_probe_rows(dataset, row_count)
            return self.data_collator(rows), self._fast_collator(rows)
        row_indices = np.array(sample_row_indices(len(dataset), row_count + 1)[1:])
        row_indices[1] = np.max([column.sequences.lengths for column in collator.columns], axis=0).argmax()
        batch = collator(row_indices, np.random.default_rng(0))
        return batch, batch

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train on the fastest supported path. The arguments and the result are those of `Trainer.train`."""
        try:
            with disable_cudnn_attention(self.args.device):
                return super().train(*args, **kwargs)
        finally:
            self._skip_counter = None
            self._step_runner = None
            if self.code_path != "plain":
                self.model_wrapped = self.model
            # Otherwise autocast stays enabled, and the model's embeddings differ from those of its saved copy.
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
            self.model._is_accelerate_prepared = False  # The next call then enables autocast again.

    def get_optimizer_cls_and_kwargs(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Return the stock optimizer class and its arguments, with `FusedStepAdamW` as the class for a fused update."""
        optimizer_class, optimizer_kwargs = super().get_optimizer_cls_and_kwargs(*args, **kwargs)
        if self._resolve_training_path().uses_fused_update:
            optimizer_class = FusedStepAdamW
        return optimizer_class, optimizer_kwargs

    def get_train_dataloader(self) -> DataLoader[Batch]:
        """Return a loader over `EpochBatches` for this package's losses, and otherwise one in the stock order."""
        args = self.args
        path = self._resolve_training_path()
        has_default_sampling = isinstance(self.train_dataset, Dataset) and args.batch_sampler == "batch_sampler"
        if not (self._token_collator or (self._always_uses_epoch_batches and has_default_sampling)):
            return super().get_train_dataloader() if path.name == "plain" else self._build_host_dataloader()
        batches = EpochBatches(
            self._collate_rows,
            row_count=len(self.train_dataset),
            batch_size=self._train_batch_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
            get_epoch=lambda: int(self.state.epoch or 0),
            rank=args.process_index,
            world_size=args.world_size,
            drop_last=args.dataloader_drop_last,
        )
        # A separate generator keeps the loader from advancing the global RNG, which dropout uses.
        return DataLoader(batches, collate_fn=itemgetter(0), generator=torch.Generator())

    def _build_host_dataloader(self) -> DataLoader[Batch]:
        """Build the stock loader, but keep its batches on the host, where they are packed."""
        stock_collator = self.data_collator
        device_placement = self.accelerator.device_placement
        self.data_collator = self._fast_collator
        self.accelerator.device_placement = bool(self.accelerator.dispatch_batches)
        try:
            return super().get_train_dataloader()
        finally:
            self.data_collator = stock_collator
            self.accelerator.device_placement = device_placement

    def _collate_rows(self, row_indices: np.ndarray, rng: np.random.Generator) -> Batch:
        if self._token_collator:
            return self._token_collator(row_indices, rng)
        collator = self.data_collator if self.code_path == "plain" else self._fast_collator
        return collator(self.train_dataset.__getitems__(row_indices.tolist()))

    def collect_features(self, inputs: Batch) -> tuple[list[Batch], Tensor | None]:
        """Split a batch into features and labels. A `TokenCollator` batch gives one feature dict for all columns."""
        if "sentence_keys" not in inputs:
            return super().collect_features(inputs)
        features = {name: value for name, value in inputs.items() if name != "label"}
        return [features], inputs.get("label")

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        """Run the stock forward and backward passes, or the fused step, which may also update the weights.

        Args:
            model: The wrapped model. The fused step does not use it.
            inputs: One batch.
            num_items_in_batch: Passed to the stock step.

        Returns:
            The last finite loss.

        Raises:
            SimCSEError: If too many consecutive steps were skipped.
        """
        # This state is created at the first step, since a checkpoint's optimizer state is not loaded before then.
        if self._skip_counter is None:
            is_resumed = self.state.global_step > 0
            self._skip_counter = SkippedStepCounter(self.optimizer, self.args.device, resumed=is_resumed)
        if self.state.global_step % OVERFLOW_CHECK_INTERVAL == 0:
            self._require_finite_steps(self._skip_counter)
        path = self._resolve_training_path()
        if path.name == "plain":
            return self._skip_counter.record_loss(super().training_step(model, inputs, num_items_in_batch))
        if self._step_runner is None or self._step_runner.is_stale:
            self._step_runner = None  # Release its memory first.
            self._step_runner = StepRunner(self, path, self._skip_counter, self._disable_graphs)
        return self._skip_counter.record_loss(self._step_runner(inputs))

    def _disable_graphs(self, reason: str) -> None:
        packed_path = replace(self._resolve_training_path(), name="packed")
        self._training_path = packed_path.record_fallback("graphs", reason)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Raise `SimCSEError` if too many consecutive steps were skipped, and otherwise call `Trainer.log`."""
        if self._skip_counter:
            self._require_finite_steps(self._skip_counter)
        super().log(logs, start_time)

    def _require_finite_steps(self, skip_counter: SkippedStepCounter) -> None:
        """Raise if too many consecutive steps were skipped. This synchronizes with the device."""
        if skip_counter.has_reached_skip_limit(self.state.max_steps):
            raise SimCSEError(
                f"the loss or its gradients have not been finite for {skip_counter.consecutive_count} steps, "
                f"up to step {self.state.global_step}: {self._format_overflow_advice()}"
            )

    def _format_overflow_advice(self) -> str:
        advice = f"lower learning_rate={self.args.learning_rate:g} in the training arguments"
        return f"{advice}, or set fp16=False" if self.args.fp16 else advice

    # The next five methods override private ones, for which the Trainer has no public hook.

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._skip_counter = None  # `auto_find_batch_size` restarts the loop.
        self._step_runner = None
        path = self._resolve_training_path()
        if path.name != "plain":
            # The fused step averages the gradients itself, so DDP must not wrap the model. After a fused update,
            # the Trainer need not traverse the model for gradients either.
            self.model_wrapped = nn.ModuleList([] if path.uses_fused_update else [self.model])
        return super()._prepare_for_training(*args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if self._step_runner and self._step_runner.update:
            return self._step_runner.grad_norm
        return super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if self._skip_counter is None:
            return None
        if self._step_runner and self._step_runner.update:
            return self._step_runner.grad_norm
        grad_norm = super()._get_grad_norm(model, grad_norm)
        if torch.is_tensor(grad_norm):
            has_overflow = ~grad_norm.isfinite()
            self._skip_counter.record_step(has_overflow)
            if not self._has_scaler and has_overflow:  # A GradScaler skips the step by itself.
                self.optimizer.zero_grad()
        return grad_norm

    def _save_scaler(self, output_dir: str) -> None:
        if self._has_scaler:
            super()._save_scaler(output_dir)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self._has_scaler:  # The run may have begun in fp16, on another machine.
            super()._load_scaler(checkpoint)

    @property
    def _has_scaler(self) -> bool:
        return self.accelerator.scaler is not None and self.accelerator.scaler.is_enabled()
