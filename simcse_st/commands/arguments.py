"""The types of arguments that several commands take."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

T = TypeVar("T")

POSITIONAL = "positional"

# Not `type` statements, because the parser inspects the aliased types at run time.
Positional = Annotated[T, POSITIONAL]  # passed without a flag
Location = str | Path

# The command line passes only paths and ids. Python callers may also pass loaded objects.
if TYPE_CHECKING:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    type Model = Location | SentenceTransformer
    type Reranker = Location | CrossEncoder
    type Texts = Location | Sequence[str]
    type Locations = Location | Sequence[Location]
else:
    Model = Reranker = Texts = Location
    Locations = Sequence[Location]
