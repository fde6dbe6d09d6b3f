"""The recipe that fine-tunes a model to search a user's documents."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from simcse_st.recipes.base import SNLI, STRICT_CONFIG, DataField, OutputField, PositiveFloat, PositiveInt, Source
from simcse_st.recipes.finetuning import EncoderRecipe

_SHARED_TOWER_DEFAULTS = {"batch_size": 32, "learning_rate": 2e-5, "max_length": 256, "dropout": 0.1}


@dataclass(frozen=True, kw_only=True, config=STRICT_CONFIG)
class RetrievalRecipe(EncoderRecipe):
    """Fine-tuning for search, on queries with their relevant documents, or on documents alone."""

    MODEL_FIELDS = ("base_model", "teacher")

    corpus: DataField[Source | None] = None
    """The documents to search: a table or a directory of text files. The queries' files may name them by id."""
    corpus_columns: DataField[tuple[str, ...]] = ()
    """The columns of --corpus, or of a --train that has no queries, as TEXT, ID TEXT or ID TITLE TEXT."""
    chunking: DataField[bool] = True
    """Split long documents into passages, as `index` does. Disable it if you store one embedding per document."""
    corpus_cache: OutputField[Source | None] = None
    """A directory that keeps the corpus's texts and embeddings, so that later runs do not embed it again."""
    towers: Literal["query", "shared"] = "query"
    """'query' trains only the query encoder, so stored document embeddings stay valid. 'shared' trains one encoder
    for both, with mined hard negatives, and has its own default batch size, learning rate, length and dropout."""
    teacher: Source | None = None
    """A cross-encoder whose scores --towers shared learns."""
    temperature: PositiveFloat = 0.05
    """Divides the cosines in the loss."""
    base_weight: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The base model's share in the exported average of weights. If unset, the validation set selects it."""
    negative_count: PositiveInt = 3
    """The hard negatives that --towers shared mines for each query."""

    @model_validator(mode="after")
    def _require_consistent_fields(self) -> Self:
        if self.train == SNLI:
            raise ValueError("retrieval requires --train: pass your queries with their documents, or your documents")
        if self.teacher and self.towers != "shared":
            raise ValueError(f"--teacher {self.teacher} requires --towers shared")
        return self

    @classmethod
    def select_defaults(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults of --towers shared, which encodes documents in each step."""
        return dict(_SHARED_TOWER_DEFAULTS) if settings.get("towers") == "shared" else {}
