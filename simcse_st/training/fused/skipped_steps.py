"""Count the steps that were skipped because their gradients were not finite."""

import torch
from torch import Tensor

MAX_CONSECUTIVE_SKIPS = 12  # fp16 halves its loss scale at each skip, so by then the scale is below 1.


class SkippedStepCounter:
    """Counts skipped steps on the device, so that no step synchronizes with the host.

    Args:
        optimizer: The counts are stored in its first param group, so that checkpoints include them.
        device: The training device.
        resumed: Continue from the counts that `optimizer` already holds.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device, *, resumed: bool = False) -> None:
        param_group = optimizer.param_groups[0]
        saved_counts = param_group.get("skipped_steps") if resumed else None
        if saved_counts is None:
            self.counts = torch.zeros(2, dtype=torch.long, device=device)  # [total, consecutive]
        else:
            self.counts = saved_counts.to(device)
        param_group["skipped_steps"] = self.counts
        self._last_finite_loss = torch.zeros((), device=device)
        # No loss scale can prevent an overflow in the forward pass, unlike one in the gradients.
        self.all_losses_finite = torch.ones((), dtype=torch.bool, device=device)

    @staticmethod
    def get_total_count(optimizer: torch.optim.Optimizer) -> int:
        """Return the number of skipped steps that is stored in `optimizer`, or 0 if there is none."""
        return int(optimizer.param_groups[0].get("skipped_steps", [0])[0])

    @property
    def consecutive_count(self) -> int:
        """The number of steps skipped since the last update. Reading it synchronizes with the device."""
        return int(self.counts[1])

    def record_step(self, was_skipped: Tensor) -> None:
        """Update the counts from `was_skipped`, a Boolean scalar on the device."""
        self.counts.add_(was_skipped)
        self.counts[1].mul_(was_skipped)

    def record_loss(self, loss: Tensor) -> Tensor:
        """Record whether `loss` is finite.

        Args:
            loss: A scalar on the device.

        Returns:
            The last finite loss, to be logged: one NaN would permanently corrupt the Trainer's running sum.
        """
        is_finite = loss.isfinite()
        self.all_losses_finite.logical_and_(is_finite)
        return self._last_finite_loss.copy_(torch.where(is_finite, loss, self._last_finite_loss))

    def has_reached_skip_limit(self, max_steps: int) -> bool:
        """Return whether so many consecutive steps were skipped that a run of `max_steps` steps should stop.

        This synchronizes with the device.
        """
        return self.consecutive_count >= min(MAX_CONSECUTIVE_SKIPS, max_steps)
