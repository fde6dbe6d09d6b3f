"""The recipes that fine-tune an encoder's weights."""

from typing import Annotated, Self

from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from simcse_st.choices import Head, PoolingMode, ViewKind
from simcse_st.recipes.base import (
    SNLI,
    STRICT_CONFIG,
    DataField,
    Fraction,
    HardwareField,
    ModelField,
    OptimizationField,
    PositiveFloat,
    PositiveInt,
    Recipe,
    Source,
)


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class FinetuningRecipe(Recipe):
    """The settings of every recipe that fine-tunes an encoder."""

    dropout: Fraction = 0.1
    """The dropout probability for hidden states and attention."""
    max_length: ModelField[Annotated[int, Field(ge=3)]] = 32
    """Tokens in training, two of them special. The export keeps the encoder's full length."""


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class EncoderRecipe(FinetuningRecipe):
    """The settings of a recipe that fine-tunes one text encoder."""

    lora_rank: ModelField[PositiveInt | None] = None
    """Train LoRA adapters of this rank instead of all weights, and export them merged. It needs the peft extra, and
    usually a higher --learning-rate."""
    matryoshka_dimensions: ModelField[tuple[PositiveInt, ...]] = ()
    """Also train the embedding's first N components, for each of these N, so that it can be truncated."""


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class PoolingRecipe(EncoderRecipe):
    """The settings of a fine-tuning recipe whose pooling can be chosen."""

    pooling: ModelField[PoolingMode | None] = None
    """How token embeddings are pooled. If unset, a sentence model or a decoder keeps its pooling ('own'), and a bare
    encoder gets --encoder-pooling. 'cls_mlp_keep' keeps the head at inference; 'mask' uses a template."""
    encoder_pooling: ModelField[PoolingMode] = "cls_mlp"
    """The pooling of a --base-model that has none."""


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class SimCSERecipe(PoolingRecipe):
    """Contrastive training: two views of a sentence, or a sentence and one that it entails."""

    max_length: ModelField[Annotated[int, Field(ge=3)] | None] = None  # type: ignore[assignment]
    """Tokens in training, two of them special. If unset: 32, or for your own pairs or labeled texts enough for 95% of
    them, up to 512. The export keeps the encoder's full length."""
    supervised: bool = False
    """Train on pairs with optional hard negatives, or on labeled texts, instead of single sentences."""
    head: Head | None = None
    """The head used in training. If unset: 'mlp' for cls_mlp and cls_mlp_keep, otherwise 'none'."""
    views: ViewKind = "dropout"
    """How the second view differs from the first. 'same-mask', no difference, is an ablation."""
    temperature: PositiveFloat = 0.05
    """Divides the cosines in the loss."""
    hard_negatives: bool = True
    """Use the pairs' hard negatives."""
    hard_negative_weight: PositiveFloat = 1.0
    """The weight of a row's own hard negative in the softmax denominator."""
    mini_batch_size: HardwareField[PositiveInt | None] = None
    """Encode this many sentences at a time (GradCache), for batches too large for memory."""

    @model_validator(mode="after")
    def _require_consistent_fields(self) -> Self:
        if self.pooling == "cls_mlp_keep" and self.head not in (None, "mlp"):
            raise ValueError("--pooling cls_mlp_keep requires --head mlp")
        if self.supervised and self.views == "same-mask":
            raise ValueError("--views same-mask supports only single sentences, but supervised=True")
        return self

    def compute_default_step_count(self, steps_per_epoch: int) -> int:
        """Return three epochs for pairs, one for dropout views, and a capped count for augmented views."""
        if self.supervised:
            return 3 * steps_per_epoch
        if not self.views.startswith("altered"):
            return steps_per_epoch
        # Augmented views can overfit, so a run without a validation set stops sooner (docs/recipes.md).
        return min(500 if self.dev == "none" else 800, 10 * steps_per_epoch)


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class DistilRecipe(SimCSERecipe):
    """SimCSE that also learns its teachers' ranking of each batch (after RankCSE)."""

    MODEL_FIELDS = ("base_model", "teachers")

    teachers: tuple[Source, ...] = ()
    """Any sentence-transformers models. Without them, `prompt` teachers are trained first."""
    teacher_count: PositiveInt = 3
    """How many `prompt` teachers to train."""
    teacher_temperature: PositiveFloat = 0.025
    """Divides the teachers' cosines."""

    @model_validator(mode="after")
    def _require_unsupervised_mode(self) -> Self:
        if self.supervised:
            raise ValueError("distil supports only single sentences: omit --supervised")
        return self


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class SentenceBertRecipe(PoolingRecipe):
    """Reimers and Gurevych (2019): a classifier over NLI pairs, or cosine regression on scores or labels."""

    @model_validator(mode="after")
    def _reject_mask_pooling(self) -> Self:
        if "mask" in (self.pooling, self.encoder_pooling):
            raise ValueError("--pooling mask requires the prompt recipe: choose another pooling")
        return self


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class ClipRecipe(FinetuningRecipe):
    """Two towers with separate weights and one embedding space (Radford et al., 2021)."""

    MODEL_FIELDS = ()  # either model may be unused, so a resumed run compares only their names

    image_model: ModelField[Source] = "facebook/dinov2-small"
    """The image tower's encoder."""
    image_size: ModelField[Annotated[int, Field(ge=16)] | None] = None
    """The side length to which images are resized. If unset: the encoder's default."""
    dimension: ModelField[PositiveInt] = 256
    """The dimension of the shared embedding space."""
    temperature: Annotated[float, Field(ge=0.01)] = 0.07
    """The initial value of the learned temperature."""
    projection_learning_rate: OptimizationField[PositiveFloat] = 1e-3
    """The learning rate of the newly initialized weights: the projections and the temperature."""
    held_out: DataField[Annotated[int, Field(ge=2)]] = 200
    """Pairs held out for each of --dev and --test that is 'auto'; at most a fifth of the data each."""

    @model_validator(mode="after")
    def _require_training_data(self) -> Self:
        if self.train == SNLI:
            raise ValueError("clip requires --train: a directory of captioned images, or a file of pairs")
        if self.query_prompt or self.document_prompt:
            raise ValueError(
                "clip does not support prompts, since its towers have separate weights: remove the prompt flags"
            )
        return self

    def compute_default_step_count(self, steps_per_epoch: int) -> int:
        """Return five epochs."""
        return 5 * steps_per_epoch
