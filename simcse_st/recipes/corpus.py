"""The recipes that specialize a sentence model to one corpus without training its encoder."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from simcse_st.recipes.base import (
    SNLI,
    STRICT_CONFIG,
    DataField,
    Fraction,
    ModelField,
    OptimizationField,
    PositiveFloat,
    PositiveInt,
    Recipe,
    Source,
)


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class CorpusRecipe(Recipe):
    """The settings that `adapt` and `static` share."""

    hidden_units: ModelField[PositiveInt] = 1024
    """The hidden size of the new head."""

    @model_validator(mode="after")
    def _require_training_data(self) -> Self:
        if self.train == SNLI:
            raise ValueError(f"{self.name} requires --train: pass a file of your own texts")
        return self


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class AdaptRecipe(CorpusRecipe):
    """A small head on a frozen sentence model, trained to move each text toward its nearest neighbors."""

    labels: DataField[Source | None] = None
    """Labeled texts (text,label) to train on as well. Five per class are enough."""
    label_columns: DataField[tuple[str, ...]] = ()
    """The columns of --labels, text first, if they cannot be inferred."""
    strength: Annotated[float, Field(gt=0, le=1)] | None = None
    """The scale of the learned residual. If unset, the validation set selects it, or else the corpus size does."""
    neighbours: Annotated[int, Field(ge=1, le=30)] | None = None
    """The number of nearest neighbors that a random walk may step to. If unset: more in a larger corpus."""
    walk: PositiveInt | None = None
    """The random walk's length, from a text to its positive. If unset: longer in a larger corpus."""
    smoothness: Annotated[float, Field(ge=0)] | None = None
    """The weight of the loss term that gives neighbors similar residuals. If unset: more in a smaller corpus."""
    temperature: PositiveFloat | None = None
    """Divides the cosines in the loss. If unset: 0.25, or 0.2 with labels."""

    def compute_default_step_count(self, steps_per_epoch: int) -> int:
        """Return three times the square root of the corpus size."""
        return round(3 * math.sqrt(steps_per_epoch * self.batch_size))


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class StaticRecipe(CorpusRecipe):
    """A token embedding table and a small head, distilled from --base-model on the corpus."""

    table_learning_rate: OptimizationField[PositiveFloat] = 1e-2
    """The learning rate of the token embeddings."""
    token_dropout: Fraction = 0.03
    """The fraction of a text's tokens that each step drops."""

    def compute_default_step_count(self, steps_per_epoch: int) -> int:
        """Return 32 epochs, within 600 to 6,000 steps."""
        return min(max(600, 32 * steps_per_epoch), 6000)
