"""The residual head that `adapt` trains. It exports as stock modules that every sentence-transformers release loads."""

from typing import Any, ClassVar

import numpy as np
import torch
from sentence_transformers.base.modules import Dense, Module, Normalize
from torch import Tensor, nn
from torch.nn import functional

from simcse_st.modules.heads import SerializableModule, TrainingOnlyModule

# Scales the components of a unit vector to the magnitude that the default initialization and learning rate assume.
INPUT_GAIN = 8.0


class ResidualHead(SerializableModule):
    """Computes normalize(c + strength * residual(c)), where the residual is an MLP whose output is initially zero.

    c is the normalized input embedding minus the corpus mean, scaled so that its mean norm over the corpus is 1.

    Args:
        dimension: The size of the input and output embeddings.
        hidden_units: The size of the MLP's hidden layer.
        strength: The weight of the residual.
    """

    config_keys: ClassVar = ["dimension", "hidden_units", "strength"]
    centre: Tensor
    scale: Tensor

    def __init__(self, dimension: int, hidden_units: int, strength: float = 1.0) -> None:
        super().__init__()
        self.dimension = dimension
        self.hidden_units = hidden_units
        self.strength = strength
        self.widen = nn.Linear(dimension, hidden_units)
        self.narrow = nn.Linear(hidden_units, dimension)
        nn.init.zeros_(self.narrow.weight)
        nn.init.zeros_(self.narrow.bias)
        self.register_buffer("centre", torch.zeros(dimension))
        self.register_buffer("scale", torch.ones(()))

    def fit_centering(self, embeddings: Tensor) -> None:
        """Set the mean and the scale from the corpus's normalized `embeddings` [text_count, dimension]."""
        self.centre.copy_(embeddings.mean(0))
        self.scale.copy_(1 / (embeddings - self.centre).norm(dim=1).mean())

    def center_embeddings(self, embeddings: Tensor) -> Tensor:
        """Subtract the corpus mean from normalized `embeddings` [batch_size, dimension], and rescale them."""
        return (embeddings - self.centre) * self.scale

    def compute_residual(self, centered_embeddings: Tensor) -> Tensor:
        """Return the fp32 output [batch_size, dimension] of the MLP, before it is multiplied by `strength`."""
        hidden_states = self.widen(INPUT_GAIN * centered_embeddings).relu()
        return self.narrow(hidden_states).float() / INPUT_GAIN

    def forward(self, features: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """Replace `features["sentence_embedding"]` [batch_size, dimension] with the head's normalized output."""
        centered_embeddings = self.center_embeddings(functional.normalize(features["sentence_embedding"].float()))
        residuals = self.compute_residual(centered_embeddings)
        features["sentence_embedding"] = functional.normalize(centered_embeddings + self.strength * residuals)
        return features

    @torch.no_grad()
    def transform_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Apply the head to a NumPy array [text_count, dimension], without gradients."""
        features = {"sentence_embedding": torch.from_numpy(embeddings).to(self.centre.device)}
        return self(features)["sentence_embedding"].cpu().numpy()

    def get_embedding_dimension(self) -> int:
        """Return the size of the output embedding."""
        return self.dimension

    @torch.no_grad()
    def to_stock_modules(self) -> list[Module]:
        """Return sentence-transformers modules that are equivalent to this module.

        Old releases have no residual `Dense`, so the skip connection passes through the hidden layer as
        c = relu(c) - relu(-c).
        """
        identity = torch.eye(self.dimension, device=self.centre.device)
        hidden_weight = torch.cat([INPUT_GAIN * self.widen.weight, identity, -identity]) * self.scale
        hidden_bias = functional.pad(self.widen.bias, (0, 2 * self.dimension)) - hidden_weight @ self.centre
        residual_scale = self.strength / INPUT_GAIN
        output_weight = torch.cat([residual_scale * self.narrow.weight, identity, -identity], dim=1)
        output_bias = residual_scale * self.narrow.bias
        return [
            Normalize(),
            build_dense(hidden_weight, hidden_bias, nn.ReLU()),
            build_dense(output_weight, output_bias, nn.Identity()),
            Normalize(),
        ]


class TrialHead(TrainingOnlyModule):
    """Holds a second `ResidualHead`, which is evaluated on labels held out from its training. Exports omit it."""

    config_keys: ClassVar = ["dimension", "hidden_units"]

    def __init__(self, dimension: int, hidden_units: int) -> None:
        super().__init__()
        self.dimension = dimension
        self.hidden_units = hidden_units
        self.head = ResidualHead(dimension, hidden_units)


def build_dense(weight: Tensor, bias: Tensor, activation: nn.Module) -> Dense:
    """Build a stock `Dense` module from `weight` [out_features, in_features] and `bias` [out_features]."""
    out_features, in_features = weight.shape
    return Dense(in_features, out_features, activation_function=activation, init_weight=weight, init_bias=bias)
