"""The fused step of one `train` call, with its accumulation, its synchronization and its update."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from simcse_st.packing.batch_layout import Batch
from simcse_st.training.code_paths import TrainingPath, get_compute_dtype
from simcse_st.training.fused.encoder_pass import Gradients
from simcse_st.training.fused.graphed_step import GraphCache, GraphedEncoder, GraphedUpdate
from simcse_st.training.fused.skipped_steps import SkippedStepCounter
from simcse_st.training.fused.step import FusedStep
from simcse_st.training.fused.update import FusedUpdate
from simcse_st.training.loss_check import combine_losses, list_trainer_parameters


class StepRunner:
    """Replaces `Trainer.training_step`. With the default optimizer, it also replaces clipping and the optimizer's step.

    Args:
        trainer: A `SimCSETrainer` whose optimizer holds the state of any checkpoint.
        path: The trainer's path, other than "plain".
        skip_counter: Records the skipped updates.
        on_graph_failure: Called with the reason if CUDA graphs are abandoned.

    Attributes:
        grad_norm: The gradient norm of the last fused update.
    """

    def __init__(
        self,
        trainer: Any,
        path: TrainingPath,
        skip_counter: SkippedStepCounter,
        on_graph_failure: Callable[[str], None],
    ) -> None:
        assert path.packer is not None
        self.trainer = trainer
        self.packer = path.packer
        self.loss_plans = path.loss_plans
        self.is_distributed = trainer.args.world_size > 1
        self.grad_norm: Tensor | None = None
        self.is_first_batch = True  # of an update
        model = trainer.model
        loss = combine_losses(trainer.loss)
        dtype = get_compute_dtype(trainer.args)
        self.parameters = list_trainer_parameters(trainer)
        self.requires_grad_flags = [parameter.requires_grad for parameter in self.parameters]
        if self.is_distributed:
            for parameter in self.parameters:  # As in DDP, since each process may have initialized a head differently.
                dist.broadcast(parameter.detach(), 0)
        self.step = FusedStep(
            model, loss, trainer.compute_loss, dtype, triton=path.uses_triton, is_distributed=self.is_distributed
        )
        self.weights = self.step.encoder_pass.weights
        self.encoder_parameters = set(self.step.encoder_pass.parameters)
        self.update: FusedUpdate | None = None
        self.apply_update: Callable[[Gradients], Tensor] | None = None
        if path.uses_fused_update:
            self.apply_update = self.update = FusedUpdate(
                self.weights, trainer.optimizer, skip_counter, dtype, trainer.args.max_grad_norm, model.parameters()
            )
        if path.name == "graphs":
            graph_cache = GraphCache(model.device, on_graph_failure)
            self.step.encode_chunks = GraphedEncoder(self.step.encoder_pass, graph_cache)
            if self.update:
                self.apply_update = GraphedUpdate(self.update, graph_cache)

    @property
    def is_stale(self) -> bool:
        """Whether a callback has frozen or unfrozen parameters since the last update."""
        flags = [parameter.requires_grad for parameter in self.parameters]
        return self.is_first_batch and flags != self.requires_grad_flags

    def __call__(self, inputs: Batch) -> Tensor:
        """Train on a collator's batch, and return its loss divided by the number of batches in the update."""
        trainer = self.trainer
        if not trainer.model.training:
            trainer.model.train()
        if callable(getattr(trainer.optimizer, "train", None)):  # a schedule-free optimizer
            trainer.optimizer.train()
        if self.is_first_batch:
            self.weights.refresh_copies(are_managed_copies_current=self.update is not None)
        batch_count = trainer.current_gradient_accumulation_steps
        plan = self.loss_plans[inputs["dataset_name"] if isinstance(trainer.loss, dict) else None]
        is_whole_update = batch_count == 1 and self.update is not None and not self.is_distributed
        loss = self.step(
            self.packer(inputs, plan),
            lambda loss: self._scale_loss(loss / batch_count if batch_count > 1 else loss),
            is_whole_update=is_whole_update,
        )
        self.is_first_batch = trainer.accelerator.sync_gradients
        if trainer.accelerator.sync_gradients:
            self._finish_update()
        return loss / batch_count if batch_count > 1 else loss

    def _scale_loss(self, loss: Tensor) -> Tensor:
        if self.update:
            return loss * self.update.loss_scale if self.update.dtype == torch.float16 else loss
        scaler = self.trainer.accelerator.scaler
        return scaler.scale(loss) if scaler else loss

    def _finish_update(self) -> None:
        if self.is_distributed:
            self.step.gradient_sum.average_over_processes(self.encoder_parameters)
        gradients = self.step.gradient_sum.pop_gradients()
        if self.update and self.apply_update:
            self.update.sync_learning_rates()
            self.grad_norm = self.apply_update(gradients)
        else:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
