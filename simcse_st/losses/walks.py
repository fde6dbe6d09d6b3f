"""The SimCSE loss on cached embeddings, where the positive is the end of a random walk on the neighbor graph."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from simcse_st.losses.infonce import compute_info_nce
from simcse_st.modules.residual import ResidualHead


class WalkLoss(nn.Module):
    """InfoNCE between the start and the end of random walks, plus a smoothness penalty.

    The walks are sampled from PyTorch's global generator, whose state is saved in checkpoints.

    Args:
        head: The module to train.
        centered_embeddings: The output of `head.center_embeddings` for every text [text_count, dimension].
        neighbor_indices: The texts that a walk can reach from each text in one step [text_count, neighbor_count].
        walk_length: The number of steps per walk.
        temperature: The softmax temperature.
        smoothness: The weight of the squared distance between the residuals of a walk's start and end.
    """

    def __init__(
        self,
        head: ResidualHead,
        centered_embeddings: Tensor,
        neighbor_indices: Tensor,
        walk_length: int,
        temperature: float,
        smoothness: float,
    ) -> None:
        super().__init__()
        self.head = head
        self.walk_length = walk_length
        self.temperature = temperature
        self.smoothness = smoothness
        self.centered_embeddings = nn.Buffer(centered_embeddings, persistent=False)
        self.neighbor_indices = nn.Buffer(neighbor_indices, persistent=False)

    def sample_walk_ends(self, start_indices: Tensor) -> Tensor:
        """Return the text index at the end of one random walk from each of `start_indices` [batch_size]."""
        indices = start_indices
        for _ in range(self.walk_length):
            neighbor_ranks = torch.randint_like(indices, self.neighbor_indices.shape[1])
            indices = self.neighbor_indices[indices, neighbor_ranks]
        return indices

    def select_walk_starts(self, batch_indices: Tensor) -> tuple[Tensor, int]:
        """Return the start indices [batch_size], and how many leading walks are exempt from the smoothness penalty."""
        return batch_indices, 0

    def forward(self, batch_indices: Tensor) -> Tensor:
        """Compute the scalar loss for a batch of text indices [batch_size]."""
        # The loss of a `TrialHead` has fewer texts than the run's dataset.
        start_indices, exempt_count = self.select_walk_starts(batch_indices % len(self.centered_embeddings))
        text_indices = torch.cat([start_indices, self.sample_walk_ends(start_indices)])
        inputs = self.centered_embeddings[text_indices]
        residuals = self.head.compute_residual(inputs)
        # Similar residuals preserve the order of neighbors, so clusters form without changing the nearest neighbor.
        start_residuals, end_residuals = residuals.chunk(2)
        smoothness_penalty = (start_residuals - end_residuals)[exempt_count:].square().sum(dim=1).mean()
        embeddings = functional.normalize(inputs + residuals)
        return self.compute_contrastive_loss(embeddings, text_indices) + self.smoothness * smoothness_penalty

    def compute_contrastive_loss(self, embeddings: Tensor, text_indices: Tensor) -> Tensor:
        """Compute the contrastive term.

        Args:
            embeddings: Normalized embeddings of the walks' starts, followed by their ends [2 * batch_size, dimension].
            text_indices: The text index of each embedding [2 * batch_size].

        Returns:
            The scalar loss.
        """
        anchors, positives = embeddings.chunk(2)
        return compute_info_nce((anchors @ positives.T).float() / self.temperature)


class ClassWalkLoss(WalkLoss):
    """A `WalkLoss` in which every text of the batch is a positive, weighted by the probability of the same class.

    For a text that belongs to no class, the positive is the other end of its walk, as in `WalkLoss`.

    Args:
        *walk_args: The arguments of `WalkLoss`.
        class_probabilities: Class probabilities [text_count, class_count]. A row may sum to less than 1.
        labeled_indices: The indices of the texts whose class is known.
    """

    def __init__(self, *walk_args: Any, class_probabilities: Tensor, labeled_indices: Tensor) -> None:
        super().__init__(*walk_args)
        self.class_probabilities = nn.Buffer(class_probabilities, persistent=False)
        self.labeled_indices = nn.Buffer(labeled_indices, persistent=False)

    def select_walk_starts(self, batch_indices: Tensor) -> tuple[Tensor, int]:
        """Start half of the walks at labeled texts. They are exempt, so that they can move to their class centroid."""
        first_half, second_half = batch_indices.chunk(2)
        labeled_starts = self.labeled_indices[torch.randint_like(first_half, len(self.labeled_indices))]
        return torch.cat([labeled_starts, second_half]), len(labeled_starts)

    def compute_contrastive_loss(self, embeddings: Tensor, text_indices: Tensor) -> Tensor:
        """Compute the cross-entropy to soft targets over all other texts of the batch."""
        same_text_mask = text_indices[:, None] == text_indices
        probabilities = self.class_probabilities[text_indices]
        logits = ((embeddings @ embeddings.T).float() / self.temperature).masked_fill(same_text_mask, -1e4)
        same_walk_mask = torch.eye(len(text_indices), device=text_indices.device).roll(len(text_indices) // 2, dims=1)
        no_class_probabilities = (1 - probabilities.sum(dim=1, keepdim=True)).clamp(min=0)
        target_weights = (probabilities @ probabilities.T).float() + same_walk_mask * no_class_probabilities
        targets = functional.normalize(target_weights.masked_fill(same_text_mask, 0), p=1)
        return functional.cross_entropy(logits, targets)


class HeadsLoss(nn.Module):
    """Adapts a sum of `WalkLoss` modules to the Trainer's loss interface.

    Args:
        model: The model that contains the heads. It is never called.
        losses: One loss per head.
        autocast: The context in which the losses are computed.
    """

    def __init__(self, model: nn.Module, losses: list[WalkLoss], autocast: torch.autocast) -> None:
        super().__init__()
        self.model = model
        self.losses = nn.ModuleList(losses)
        self.autocast = autocast

    def forward(self, sentence_features: Any, labels: Tensor) -> Tensor:
        """Sum the losses for the text indices in `labels` [batch_size]. `sentence_features` is ignored."""
        with self.autocast:
            return torch.stack([loss(labels) for loss in self.losses]).sum()
