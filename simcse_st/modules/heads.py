"""Heads that are used only in training.

They are part of the model, so that the Trainer saves them, and clips and synchronizes their gradients.
"""

import math
from typing import Any, ClassVar, Self

import torch
from sentence_transformers.base.modules import Module
from sentence_transformers.util import all_gather_with_grad
from torch import Tensor, nn

MAX_LOGIT_SCALE = 100.0  # as in CLIP


def all_gather_rows(rows: Tensor) -> Tensor:
    """Concatenate a tensor from every process in rank order, preserving gradients.

    Args:
        rows: This process's tensor [row_count, ...]. Its shape must be the same in every process.

    Returns:
        A tensor [world_size * row_count, ...], or `rows` itself outside distributed training.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return rows
    # The tensor is flattened because gloo sends a transposed gradient in memory order.
    return all_gather_with_grad(rows.flatten()).view(-1, *rows.shape[1:])


class MlpHead(nn.Module):
    """SimCSE's projection head: Linear and tanh."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.linear = nn.Linear(dimension, dimension)
        nn.init.normal_(self.linear.weight, std=0.02)
        nn.init.zeros_(self.linear.bias)

    def forward(self, embeddings: Tensor, valid_mask: Tensor | None) -> Tensor:
        """Project `embeddings` [batch_size, dimension] to the same shape. `valid_mask` is ignored."""
        return self.linear(embeddings).tanh()


class BatchNormHead(nn.Module):
    """A projection head of Linear, BatchNorm, ReLU, Linear and BatchNorm, with statistics from all processes."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.widen = nn.Linear(dimension, 2 * dimension, bias=False)
        self.gain = nn.Parameter(torch.ones(2 * dimension))
        self.bias = nn.Parameter(torch.zeros(2 * dimension))
        self.narrow = nn.Linear(2 * dimension, dimension, bias=False)

    def forward(self, embeddings: Tensor, valid_mask: Tensor | None) -> Tensor:
        """Project the embeddings.

        Args:
            embeddings: Pooled embeddings [batch_size, dimension].
            valid_mask: The rows [batch_size] that contribute to the batch statistics, or None for all.

        Returns:
            Projected embeddings [batch_size, dimension].
        """
        # Rows are weighted rather than selected, so that shapes stay static for CUDA graphs.
        row_weights = embeddings.new_ones(len(embeddings)) if valid_mask is None else valid_mask.to(embeddings.dtype)
        row_weights = all_gather_rows(row_weights)
        row_weights = row_weights / row_weights.sum()
        hidden_states = _apply_batch_norm(self.widen(embeddings), row_weights) * self.gain + self.bias
        return _apply_batch_norm(self.narrow(hidden_states.relu()), row_weights)


def _apply_batch_norm(rows: Tensor, row_weights: Tensor) -> Tensor:
    """Standardize each feature. `row_weights` has one entry per row of all processes, and sums to 1."""
    global_rows = all_gather_rows(rows)
    mean = row_weights @ global_rows
    centered_rows = rows - mean
    variance = row_weights @ (global_rows - mean).square()
    return centered_rows * torch.rsqrt(variance + 1e-5)


class SerializableModule(Module):
    """A sentence-transformers module that is stored as its `config_keys` and its state dict."""

    def save(self, output_path: str, *args: Any, safe_serialization: bool = True, **kwargs: Any) -> None:
        """Write the config and the weights to the directory `output_path`."""
        self.save_config(output_path)
        self.save_torch_weights(output_path, safe_serialization=safe_serialization)

    @classmethod
    def load(cls, model_name_or_path: str, subfolder: str = "", **kwargs: Any) -> Self:
        """Load a module that `save` wrote.

        Args:
            model_name_or_path: A model directory or a Hub model id.
            subfolder: The module's subdirectory.
            **kwargs: Only `token`, `cache_folder` and `revision` are used.
        """
        hub_kwargs = {key: kwargs[key] for key in ("token", "cache_folder", "revision") if key in kwargs}
        config = cls.load_config(model_name_or_path, subfolder, **hub_kwargs)
        return cls.load_torch_weights(model_name_or_path, subfolder, model=cls(**config), **hub_kwargs)


class TrainingOnlyModule(SerializableModule):
    """An identity module that holds parameters for a loss. Exports omit it."""

    def forward(self, features: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """Return `features` unchanged."""
        return features


class PairClassifier(TrainingOnlyModule):
    """Sentence-BERT's linear classifier over (u, v, |u - v|).

    Args:
        dimension: The size of each embedding.
        classes: The number of classes.
    """

    config_keys: ClassVar = ["dimension", "classes"]

    def __init__(self, dimension: int, classes: int = 3) -> None:
        super().__init__()
        self.dimension = dimension
        self.classes = classes
        self.linear = nn.Linear(3 * dimension, classes)

    def compute_logits(self, first_embeddings: Tensor, second_embeddings: Tensor) -> Tensor:
        """Map two tensors [batch_size, dimension] to class logits [batch_size, classes]."""
        differences = (first_embeddings - second_embeddings).abs()
        return self.linear(torch.cat([first_embeddings, second_embeddings, differences], dim=1))


class LearnedTemperature(TrainingOnlyModule):
    """CLIP's temperature, parameterized as the logarithm of its inverse.

    Args:
        initial: The temperature before training.
    """

    config_keys: ClassVar = ["initial"]

    def __init__(self, initial: float = 0.07) -> None:
        super().__init__()
        self.initial = initial
        # The log-scale is named "bias" because Trainers and fit() exclude that name from weight decay.
        self.bias = nn.Parameter(torch.tensor(-math.log(initial)))

    def get_logit_scale(self) -> Tensor:
        """Return the inverse temperature as a scalar tensor, at most `MAX_LOGIT_SCALE`."""
        # The parameter is clamped in place, because clamping only the output would zero its gradient permanently.
        self.bias.data.clamp_(max=math.log(MAX_LOGIT_SCALE))
        return self.bias.exp()
