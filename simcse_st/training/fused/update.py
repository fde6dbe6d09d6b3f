"""Loss scaling, gradient clipping and AdamW without host synchronization, so that a CUDA graph can capture them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from simcse_st.training.fused.compute_weights import ComputeWeights
from simcse_st.training.fused.encoder_pass import Gradients
from simcse_st.training.fused.skipped_steps import SkippedStepCounter

INITIAL_LOSS_SCALE = 2.0**10  # bert-base overflows at 2**14.
LOSS_SCALE_GROWTH_INTERVAL = 2000  # GradScaler's default


class FusedStepAdamW(torch.optim.AdamW):
    """Holds the learning rates and state of a `FusedUpdate`, for schedulers and checkpoints."""

    # accelerate's wrapper adds nothing here, and takes a third of the host's time for a step. If accelerate ever
    # ignores this flag, the step is only slower.
    _is_accelerate_prepared = True
    step_was_skipped = False

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Do nothing, since the `FusedUpdate` applies the update."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Do nothing, since the `FusedStep` leaves no `.grad`."""


class FusedUpdate:
    """Updates the weights from scaled gradients. An update whose gradients are not finite is skipped.

    Args:
        weights: The compute weights, which may update some parameters themselves.
        optimizer: An AdamW optimizer, which holds the hyperparameters and the state. Its `step` is not called.
        skip_counter: Records the skipped updates.
        dtype: The compute dtype.
        max_grad_norm: The gradient clipping threshold, or 0 for no clipping.
        clipped_parameters: The model's parameters. Like the stock Trainer, this does not clip those of the loss.
    """

    def __init__(
        self,
        weights: ComputeWeights,
        optimizer: torch.optim.Optimizer,
        skip_counter: SkippedStepCounter,
        dtype: torch.dtype,
        max_grad_norm: float,
        clipped_parameters: Iterable[Tensor],
    ) -> None:
        self.weights = weights
        self.optimizer = optimizer
        self.skip_counter = skip_counter
        self.dtype = dtype
        self.max_grad_norm = max_grad_norm
        self.clipped_parameters = set(clipped_parameters)
        self.param_groups = optimizer.param_groups
        self.device = skip_counter.counts.device
        self.learning_rates = [torch.zeros((), device=self.device) for _ in self.param_groups]
        self.is_dry_run = torch.zeros((), dtype=torch.bool, device=self.device)  # While true, no weight is updated.
        self.loss_scale = torch.ones((), device=self.device)
        self.growth_tracker = torch.zeros((), dtype=torch.long, device=self.device)  # steps at this loss scale
        self.parameters: list[Tensor] = [parameter for group in self.param_groups for parameter in group["params"]]
        for parameter in self.parameters:
            if not optimizer.state[parameter]:
                optimizer.state[parameter].update(
                    step=torch.zeros((), device=self.device),
                    exp_avg=torch.zeros_like(parameter),
                    exp_avg_sq=torch.zeros_like(parameter),
                )
        if dtype == torch.float16:
            # Stored in a param group, so that checkpoints include them. Other precisions neither read nor set them.
            first_group = self.param_groups[0]
            self.loss_scale.fill_(float(first_group.get("fp16_scale", INITIAL_LOSS_SCALE)))
            self.growth_tracker.fill_(int(first_group.get("fp16_good_steps", 0)))
            first_group.update(fp16_scale=self.loss_scale, fp16_good_steps=self.growth_tracker)

    @property
    def counter_tensors(self) -> list[Tensor]:
        """The tensors that an update modifies even in a dry run."""
        return [self.loss_scale, self.growth_tracker, self.skip_counter.counts]

    def sync_learning_rates(self) -> None:
        """Copy each param group's lr into its device tensor before an update. A CUDA graph cannot read the host's."""
        for learning_rate, param_group in zip(self.learning_rates, self.param_groups, strict=True):
            learning_rate.fill_(param_group["lr"])

    @torch.no_grad()
    def __call__(self, gradients: Gradients) -> Tensor:
        """Apply one update.

        Args:
            gradients: The gradients of the loss times `loss_scale`, from a `GradientSum`. They may be overwritten.

        Returns:
            The norm of the model's gradients before clipping.
        """
        clipped = {weight: gradient for weight, gradient in gradients.items() if weight in self.clipped_parameters}
        unclipped = {weight: gradient for weight, gradient in gradients.items() if weight not in clipped}
        grad_norm = self._compute_total_norm(clipped) / self.loss_scale
        has_overflow = ~(grad_norm + self._compute_total_norm(unclipped) if unclipped else grad_norm).isfinite()
        grad_scale = self.loss_scale.clone()
        if self.max_grad_norm > 0:
            grad_scale *= ((grad_norm + 1e-6) / self.max_grad_norm).clamp(min=1)
        skip_update = (has_overflow | self.is_dry_run).float()
        self._update_parameters(clipped, grad_scale, skip_update)
        if unclipped:
            self._update_parameters(unclipped, self.loss_scale, skip_update)
        self.skip_counter.record_step(has_overflow)
        if self.dtype == torch.float16:
            self._update_loss_scale(has_overflow)
        return grad_norm

    def _compute_total_norm(self, gradients: Gradients) -> Tensor:
        """Return the L2 norm in fp32. PyTorch's `get_total_norm` keeps the tensors' dtype, so fp16 would overflow."""
        norms: list[Tensor] = []
        for dtype in dict.fromkeys(gradient.dtype for gradient in gradients.values()):
            gradients_of_dtype = [gradient for gradient in gradients.values() if gradient.dtype == dtype]
            norms += torch._foreach_norm(gradients_of_dtype, 2, torch.float32)
        return torch.stack(norms).norm() if norms else torch.zeros_like(self.loss_scale)

    def _update_loss_scale(self, has_overflow: Tensor) -> None:
        self.growth_tracker.add_(1).mul_(~has_overflow)
        should_grow = self.growth_tracker == LOSS_SCALE_GROWTH_INTERVAL
        self.loss_scale.mul_(1 + should_grow.float() - has_overflow.float() / 2)
        self.growth_tracker.mul_(~should_grow)

    def _update_parameters(self, gradients: dict[Tensor, Tensor], grad_scale: Tensor, skip_update: Tensor) -> None:
        for param_group, learning_rate in zip(self.param_groups, self.learning_rates, strict=True):
            self.weights.update_managed_weights(
                param_group, self.optimizer.state, gradients, learning_rate, grad_scale, skip_update
            )
            parameters = [
                parameter
                for parameter in param_group["params"]
                if parameter in gradients and parameter not in self.weights.managed_weights
            ]
            states = [self.optimizer.state[parameter] for parameter in parameters]
            adamw(
                parameters,
                [gradients[parameter] for parameter in parameters],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                [state["step"] for state in states],
                fused=True,
                grad_scale=grad_scale,
                found_inf=skip_update,
                lr=learning_rate,
                beta1=param_group["betas"][0],
                beta2=param_group["betas"][1],
                eps=param_group["eps"],
                weight_decay=param_group["weight_decay"],
                amsgrad=False,
                maximize=False,
            )
