"""index.json: the identity and location of an index's model, and the names of the store files."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field

from simcse_st.choices import Similarity, StockPooling
from simcse_st.errors import SimCSEError
from simcse_st.models.options import LoadOptions
from simcse_st.models.stored_fingerprint import StoredFingerprint
from simcse_st.retrieval.keywords import get_terms_version

FORMAT_VERSION = 3
MANIFEST_NAME = "index.json"


class ModelOverrides(BaseModel, frozen=True):
    """The model settings that the user overrode. Every later query and addition must apply them again."""

    query_prompt: str | None = None
    document_prompt: str | None = None
    pooling: StockPooling | None = None

    def apply_to(self, options: LoadOptions) -> LoadOptions:
        """Return `options` with these overrides."""
        return replace(options, **self.model_dump())


class EmbeddingConfig(BaseModel):
    """The model and settings that computed an index's embeddings.

    Attributes:
        model: A directory or a Hub id, or None for a model that existed only in memory.
        model_from_index: The same directory relative to the index, for when both have moved together.
        model_revision: The commit of a Hub model.
        options: The user's overrides.
        similarity: The model's similarity function.
        images: Whether the documents are images.
        default_prompt_fills_in: Whether the default prompt replaces an empty query or document prompt, as it did in
            release 0.1.0.
        fingerprint: The model's identity.
    """

    model: str | None
    model_from_index: str | None = None
    model_revision: str | None = None
    options: ModelOverrides = ModelOverrides()
    similarity: Similarity = "cosine"
    images: bool = False
    default_prompt_fills_in: bool = False
    fingerprint: StoredFingerprint

    def find_model_directory(self, index_directory: Path) -> Path | None:
        """Return the first of the recorded directories that exists."""
        candidates = (index_directory / path for path in (self.model_from_index, self.model) if path)
        return next(filter(Path.is_dir, candidates), None)


class StorePaths(NamedTuple):
    """The paths of the SQLite database and the embedding file."""

    database: Path
    embeddings: Path


class Manifest(EmbeddingConfig):
    """The contents of index.json from format version 2 on.

    Attributes:
        format_version: The version of the file layout.
        terms_version: The version of the code and libraries that computed the keywords.
        store: The stem of the store's file names. It is never reused, because a reader of a replaced database
            would mistake the journal of the new one for its own.
    """

    format_version: int = FORMAT_VERSION
    terms_version: str = ""
    store: str = Field(pattern=r"^store-[0-9a-f]{16}$")

    @classmethod
    def from_config(cls, config: EmbeddingConfig) -> Self:
        """Create a manifest of the current version, with a random store name."""
        config_fields = {name: getattr(config, name) for name in EmbeddingConfig.model_fields}
        return cls(store=f"store-{secrets.token_hex(8)}", terms_version=get_terms_version(), **config_fields)

    def is_current(self) -> bool:
        """Return whether the index needs no migration. Removal recomputes a row's terms, so their version counts."""
        return self.format_version == FORMAT_VERSION and self.terms_version == get_terms_version()

    def get_store_paths(self, index_directory: Path) -> StorePaths:
        """Return the paths of the store files in `index_directory`."""
        return StorePaths(index_directory / f"{self.store}.sqlite", index_directory / f"{self.store}.f32")


def is_index(location: Any) -> bool:
    """Return whether `location` is an index directory. A document directory may contain an unrelated index.json."""
    if not isinstance(location, str | Path):
        return False
    manifest_path = Path(location, MANIFEST_NAME)
    return manifest_path.is_file() and b'"fingerprint"' in manifest_path.read_bytes()


class DiskFullError(SimCSEError):
    """A write to the index in `index_directory` failed for lack of space."""

    def __init__(self, index_directory: Path) -> None:
        super().__init__(f"the disk is full, so {index_directory} cannot be written: free some space and try again")


class CorruptIndexError(SimCSEError):
    """A file of the index in `index_directory` is missing, truncated or invalid."""

    def __init__(self, index_directory: Path, reason: str) -> None:
        super().__init__(
            f"the index {index_directory} is corrupt ({reason}): rebuild it with `simcse-st index --overwrite`"
        )
