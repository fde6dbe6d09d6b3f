"""The fields that all recipes share. A recipe is frozen and validated, and each field is a flag and a keyword."""

import codecs
import re
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_type_hints

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from simcse_st.choices import CARD_FIELDS, CodePath, Precision

SNLI = "stanfordnlp/snli"
SNLI_SAMPLE_SIZE = 100_000
STSB = "sentence-transformers/stsb"
SAMPLE_DIRECTORY = Path(__file__).parents[1] / "data" / "sample"


_PATH_TO_STRING = BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)
Source = Annotated[str, _PATH_TO_STRING, Field(min_length=1)]  # a Hub id, or a path that run.json redacts
PositiveInt = Annotated[int, Field(ge=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


def _build_code_validator(pattern: str, example: str) -> AfterValidator:
    def validate_code(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"use the Hub's lower-case code, such as {example}")
        return value

    return AfterValidator(validate_code)


def _normalize_encoding_name(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError("use the name of an encoding, such as utf-8 or cp1250") from None


def _contains_source_type(annotation: Any) -> bool:
    return annotation is _PATH_TO_STRING or any(map(_contains_source_type, get_args(annotation)))


Language = Annotated[str, _build_code_validator("[a-z]{2,3}|multilingual|code", "en")]
License = Annotated[str, _build_code_validator("[a-z0-9.+_-]+", "mit or apache-2.0")]


class HelpGroup(Enum):
    """The section of `--help` that lists a field. Fields without one are listed under METHOD."""

    DATA = "Data"
    MODEL = "Model"
    METHOD = "Method"
    OPTIMIZATION = "Optimization"
    HARDWARE = "Hardware"
    OUTPUT = "Output and checkpoints"
    PUBLISHING = "Publishing and model card"


T = TypeVar("T")
DataField = Annotated[T, HelpGroup.DATA]
ModelField = Annotated[T, HelpGroup.MODEL]
OptimizationField = Annotated[T, HelpGroup.OPTIMIZATION]
HardwareField = Annotated[T, HelpGroup.HARDWARE]
OutputField = Annotated[T, HelpGroup.OUTPUT]
PublishingField = Annotated[T, HelpGroup.PUBLISHING]

STRICT_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class Recipe:
    """The settings that every run has. The defaults are those of Gao, Yao and Chen (2021) for BERT-base."""

    MODEL_FIELDS: ClassVar[tuple[str, ...]] = ("base_model",)  # a resumed run checks these by their contents

    name: str

    train: DataField[Source] = SNLI
    """Training data: a local file or a Hub dataset id."""
    dev: DataField[Source] = "auto"
    """The validation set, which selects the checkpoint: scored pairs or labeled texts. 'none' keeps the last step.
    'auto' holds out some of your labels or pairs, if any, and is otherwise STS-B for recipes that train an encoder."""
    test: DataField[Source] = "auto"
    """The test set, scored once at the end. 'auto' is like an 'auto' --dev, and 'none' if --dev is named."""
    columns: DataField[tuple[str, ...]] = ()
    """The training data's columns, in the order of their roles, if they cannot be inferred."""
    dev_columns: DataField[tuple[str, ...]] = ()
    """The columns of --dev."""
    test_columns: DataField[tuple[str, ...]] = ()
    """The columns of --test."""
    encoding: DataField[Annotated[str, AfterValidator(_normalize_encoding_name)] | None] = None
    """The character encoding of the data files, such as cp1250, if detection fails."""
    records: DataField[PositiveInt | None] = None
    """Train on a seeded sample of this many records. If unset: all of them, or 100,000 of the default SNLI."""
    base_model: ModelField[Source] = "google-bert/bert-base-uncased"
    """The model to fine-tune: a Hub model id, a model directory or a run directory."""
    query_prompt: ModelField[str | None] = None
    """The prefix of a query or a single text, such as 'query: ' for e5. If unset: the model's."""
    document_prompt: ModelField[str | None] = None
    """The prefix of a document, such as 'passage: '. If unset: the model's."""
    out: OutputField[Source | None] = None
    """The run directory. If unset: runs/RECIPE, with a number if that holds a finished run."""

    learning_rate: OptimizationField[PositiveFloat] = 3e-5
    """AdamW's peak learning rate, which decays linearly to zero."""
    batch_size: OptimizationField[Annotated[int, Field(ge=2)]] = 64
    """Rows per step, summed over all processes."""
    epochs: OptimizationField[PositiveFloat | None] = None
    """Passes over the data. If unset: the recipe's default length."""
    max_steps: OptimizationField[PositiveInt | None] = None
    """The run's length in steps; it overrides --epochs."""
    eval_steps: OptimizationField[PositiveInt] = 125
    """Steps between evaluations on the validation set. The last step is always evaluated."""
    warmup: OptimizationField[Fraction] = 0.0
    """The fraction of the steps over which the learning rate rises."""
    weight_decay: OptimizationField[Annotated[float, Field(ge=0)]] = 0.0
    """AdamW's weight decay, which skips biases and norms."""
    seed: OptimizationField[Annotated[int, Field(ge=0, lt=2**31)]] = 43
    """Seeds the sample, the row order, the augmentation, dropout and the head."""

    device: HardwareField[Literal["auto", "cpu"]] = "auto"
    """'auto' uses an accelerator if there is one."""
    precision: HardwareField[Precision] = "auto"
    """'auto' is fp16 on CUDA unless the model overflows it, bf16 on a CPU that has it natively, otherwise fp32."""
    path: HardwareField[CodePath] = "auto"
    """The fastest code path to try; 'plain' forces padded batches and the stock training step."""
    save_seconds: OutputField[Annotated[float, Field(ge=0)]] = 600
    """Seconds between resumable checkpoints."""
    resume: OutputField[bool] = False
    """Continue from the last complete checkpoint in --out."""
    overwrite: OutputField[bool] = False
    """Replace the run in --out."""
    report_to: OutputField[tuple[str, ...]] = ()
    """The Trainer's logging integrations, such as tensorboard."""
    trust_remote_code: ModelField[bool] = False
    """Allow models to run their own code."""
    allow_pickle: ModelField[bool] = False
    """Load weights that are stored as a pickle, through PyTorch's restricted reader."""

    push_to_hub: PublishingField[str | None] = None
    """Publish the finished run to this repository (owner/name)."""
    public: PublishingField[bool] = False
    """Make the repository public."""
    authors: PublishingField[tuple[str, ...]] = ()
    """The authors to name on the model card."""
    description: PublishingField[str | None] = None
    """A paragraph of plain text for the card."""
    language: PublishingField[tuple[Language, ...]] = ()
    """Language codes for the card, such as en."""
    license: PublishingField[License | None] = None
    """The model's license for the card, as a Hub id such as apache-2.0."""
    data_name: PublishingField[str | None] = None
    """The name of the training data on the card."""
    card_template: PublishingField[Source | None] = None
    """A Jinja template to use in place of model_card_template.md."""

    @classmethod
    def list_source_fields(cls) -> list[str]:
        """Return the names of the fields that may hold local paths."""
        return [name for name, hint in get_type_hints(cls, include_extras=True).items() if _contains_source_type(hint)]

    @classmethod
    def select_defaults(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that depend on the user's `settings`, which are not yet validated."""
        return {}

    def compute_step_count(self, steps_per_epoch: int) -> int:
        """Return the run's length in steps, from `max_steps`, `epochs` or the recipe's default, in that order."""
        if self.max_steps:
            return self.max_steps
        if self.epochs:
            return max(1, round(self.epochs * steps_per_epoch))
        return self.compute_default_step_count(steps_per_epoch)

    def compute_default_step_count(self, steps_per_epoch: int) -> int:
        """Return the length in steps if neither `max_steps` nor `epochs` is set: one epoch."""
        return steps_per_epoch


# The fields that do not affect the weights, and so may change between a run and its resumption.
NON_TRAINING_FIELDS = (
    *CARD_FIELDS,
    *("out", "save_seconds", "resume", "overwrite", "report_to", "push_to_hub", "public", "allow_pickle"),
    "corpus_cache",
)


def format_flag(field: str) -> str:
    """Return the command-line flag of a field: `batch_size` gives `--batch-size`."""
    return "--" + field.replace("_", "-")
