"""Model loading options, passed as one value from a command to the loader."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from simcse_st.choices import StockPooling

if TYPE_CHECKING:
    from simcse_st.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The permissions, the Hub revision and the overrides with which a model is loaded.

    Attributes:
        trust_remote_code: Whether the model, or an adapter's base, may run custom code.
        allow_pickle: Whether weights may be stored as a pickle.
        revision: The Hub revision, which overrides the `@revision` of a model id.
        pooling: Replaces the model's pooling mode.
        query_prompt: Replaces the prompt of queries and single texts.
        document_prompt: Replaces the prompt of documents.
    """

    trust_remote_code: bool = False
    allow_pickle: bool = False
    revision: str | None = None
    pooling: StockPooling | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None

    @classmethod
    def from_recipe(cls, recipe: "Recipe") -> Self:
        """Return the options with which a run loads its base model."""
        return cls(
            trust_remote_code=recipe.trust_remote_code,
            allow_pickle=recipe.allow_pickle,
            query_prompt=recipe.query_prompt,
            document_prompt=recipe.document_prompt,
        )

    @property
    def has_overrides(self) -> bool:
        """Whether the loaded model may compute other embeddings than the stored one."""
        return (self.pooling, self.query_prompt, self.document_prompt) != (None, None, None)

    @property
    def may_unpickle(self) -> bool:
        """Whether pickled weights may be loaded. Trusted code can do whatever a pickle can."""
        return self.allow_pickle or self.trust_remote_code

    def copy_permissions(self, revision: str | None = None) -> Self:
        """Return the options for another model at `revision`: the same permissions, and no overrides."""
        return replace(self, revision=revision, pooling=None, query_prompt=None, document_prompt=None)


DEFAULT_OPTIONS = LoadOptions()
