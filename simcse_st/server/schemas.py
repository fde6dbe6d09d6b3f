"""The request bodies and their limits. No field names a file or a model to load."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from simcse_st.retrieval.ranking import SearchMode

MAX_BODY_BYTES = 4 * 2**20
MAX_INPUT_COUNT = 2048  # OpenAI's limit, to which clients fit their batches
MAX_TEXT_LENGTH = 100_000
MAX_QUERY_LENGTH = 4000
MAX_CONDITION_COUNT = 20
MAX_TOP_K = 100


def _convert_to_texts(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "token ids are not supported, since they belong to another tokenizer: send strings "
            "(in LangChain, set check_embedding_ctx_length=False)"
        )
    return [value] if isinstance(value, str) else value


_Texts = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_TEXT_LENGTH)]],
    Field(min_length=1, max_length=MAX_INPUT_COUNT, fail_fast=True),
    BeforeValidator(_convert_to_texts),
]
_ShortText = Annotated[str, Field(max_length=MAX_QUERY_LENGTH)]


class _Request(BaseModel, extra="forbid", strict=True):
    """An unknown field is an error, since ignoring it could give other results than the client expects."""


class EmbeddingsRequest(_Request):
    """The body of OpenAI's `/v1/embeddings`.

    Attributes:
        input: The texts.
        model: Any name. The suffix `:query` or `:document` selects that prompt or tower.
        encoding_format: "base64" encodes each embedding's little-endian float32 bytes. The default is "float".
        dimensions: The number of leading dimensions to keep.
        user: Ignored.
    """

    input: _Texts
    model: _ShortText = ""
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    user: str | None = None

    @property
    def role(self) -> str | None:
        """The role that `model` selects: "query", "document" or None."""
        return next((role for role in ("query", "document") if self.model.endswith(f":{role}")), None)


class SearchRequest(_Request):
    """The body of `/search`, whose fields are the arguments of `Index.search`."""

    query: _ShortText
    top_k: Annotated[int, Field(ge=1, le=MAX_TOP_K)] = 10
    mode: SearchMode | None = None
    passages: bool = False
    where: Annotated[list[_ShortText], Field(max_length=MAX_CONDITION_COUNT, fail_fast=True)] = []


class ClassifyRequest(_Request):
    """The body of `/classify`, whose `input` is a text or a list of texts."""

    input: _Texts
