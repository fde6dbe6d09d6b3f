"""Locate, load and verify the model of an index.

Embeddings of two different models can be compared without an error, but the results are meaningless. So the model is
checked against the index's fingerprint before it is used.
"""

import os
import shlex
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize
from torch import nn

from simcse_st.choices import Precision
from simcse_st.encoding.protocol import Encoder
from simcse_st.errors import SimCSEError
from simcse_st.models.fingerprint import Fingerprint, find_fingerprint_mismatch
from simcse_st.models.loading import ModelSource, copy_with_prompts, get_default_pooling, load_model, set_pooling
from simcse_st.models.options import LoadOptions
from simcse_st.models.sources import resolve_model_directory
from simcse_st.models.stored_fingerprint import StoredFingerprint
from simcse_st.modules.residual import ResidualHead
from simcse_st.modules.towers import extract_tower, is_query_document_model
from simcse_st.retrieval.chunking import TextChunker
from simcse_st.retrieval.store.manifest import EmbeddingConfig, ModelOverrides
from simcse_st.retrieval.torch_backend import create_torch_encoder
from simcse_st.storage.paths import expand_path, is_local_path
from simcse_st.tokenization.prompts import find_document_prompt, get_prompt


class LoadedModel:
    """A model, with everything that an index derives from it.

    Attributes:
        model: The sentence-transformers model.
        fingerprint: Its identity, or that of its document encoder if it has a separate query encoder.
        chunker: Splits long documents into passages that fit it.
        query_encoder: Encodes queries in fp32. It is cached, since creating one adds a fifth to a query's encoding.
    """

    def __init__(self, model: SentenceTransformer, fingerprint: Fingerprint) -> None:
        self.model = model
        self.fingerprint = fingerprint
        self.chunker = TextChunker(model)
        self.query_encoder: Encoder = create_torch_encoder(model, "fp32", role="query")

    def find_mismatch(self, stored: StoredFingerprint) -> str | None:
        """Compare the model with an index's fingerprint, which covered both encoders in release 0.4.1."""
        mismatch = find_fingerprint_mismatch(stored, self.fingerprint)
        if mismatch and is_query_document_model(self.model):
            return mismatch if find_fingerprint_mismatch(stored, self._two_tower_fingerprint) else None
        return mismatch

    @cached_property
    def _two_tower_fingerprint(self) -> Fingerprint:
        return Fingerprint.from_model(self.model)

    def create_document_encoder(self, precision: Precision, are_images: bool) -> Encoder:
        """Create the encoder of passages or images."""
        return create_torch_encoder(self.model, precision, role="document", are_images=are_images)

    def is_short_text_model(self) -> bool:
        """Return whether the model comes from `adapt` or `static`."""
        return is_short_text_model(self.model)


def is_short_text_model(model: SentenceTransformer) -> bool:
    """Return whether the model ends in the head that `adapt` and `static` export.

    The modules identify it, since an export or a Hub copy has no run.json.
    """
    modules = list(model)
    if any(isinstance(module, ResidualHead) for module in modules):
        return True
    if [type(module) for module in modules[-4:]] != [Normalize, Dense, Dense, Normalize]:
        return False
    return [type(module.activation_function) for module in modules[-3:-1]] == [nn.ReLU, nn.Identity]


class IndexModelLoader:
    """Loads and caches the model of one index. The manifest supplies whatever the user leaves unspecified.

    Args:
        index_directory: The index's directory.
        source: The model that the user passed, or None.
        overrides: The prompts and pooling that the user passed.
        permissions: Whether the model may run remote code and load pickles.
    """

    def __init__(
        self, index_directory: Path, source: ModelSource | None, overrides: ModelOverrides, permissions: LoadOptions
    ) -> None:
        self._index_directory = index_directory
        self._source = source
        self._overrides = overrides
        self._permissions = permissions
        self._lock = threading.Lock()
        self._cached_model: LoadedModel | None = None
        self._cache_key: tuple[Any, ...] = ()

    def load_for_new_index(self, previous_config: EmbeddingConfig | None) -> tuple[LoadedModel, EmbeddingConfig]:
        """Load the user's model for an index that is created or replaced.

        Args:
            previous_config: The config of the index that is embedded again. Its overrides are retained if the model
                has the same location.

        Returns:
            The model, and the config to store.
        """
        if self._source is None:
            raise SimCSEError(f"creating an index in {self._index_directory} requires a model, but model=None")
        location = self._describe_location(self._source)
        overrides = self._overrides
        if previous_config is not None and location["model"] is not None and previous_config.model == location["model"]:
            overrides = self._merge_overrides(previous_config.options)
        loaded_model = self._load_cached_model(None, overrides)
        config = EmbeddingConfig(
            **location,
            options=overrides,
            similarity=loaded_model.model.similarity_fn_name,
            fingerprint=loaded_model.fingerprint,
        )
        return loaded_model, config

    def load_verified_model(self, config: EmbeddingConfig) -> LoadedModel:
        """Load the model of an existing index, and raise SimCSEError unless it matches `config.fingerprint`."""
        loaded_model = self._load_cached_model(config, self._merge_overrides(config.options))
        if mismatch := loaded_model.find_mismatch(config.fingerprint):
            quoted_directory = shlex.quote(str(self._index_directory))
            raise SimCSEError(
                f"{self._index_directory} was built with another model (fingerprint mismatch in {mismatch}): use "
                "that model, "
                f"or re-embed with `simcse-st index MODEL {quoted_directory} --out {quoted_directory} --overwrite`"
            )
        model = loaded_model.model
        default_prompt = get_prompt(model) if config.default_prompt_fills_in else None
        if not default_prompt:
            return loaded_model
        query_prompt = get_prompt(model, "query") or default_prompt
        document_prompt = find_document_prompt(model) or default_prompt
        return LoadedModel(copy_with_prompts(model, query_prompt, document_prompt), loaded_model.fingerprint)

    def find_moved_location(self, config: EmbeddingConfig) -> dict[str, Any] | None:
        """Return the location fields of the user's model, if the recorded directory no longer exists.

        The caller must have verified that model against `config`.
        """
        if config.model_revision or config.find_model_directory(self._index_directory):
            return None
        return self.get_location(config)

    def get_location(self, config: EmbeddingConfig) -> dict[str, Any] | None:
        """Return the location fields of the user's model, or None if it is in memory or is the recorded Hub model."""
        if not isinstance(self._source, str | Path) or (config.model_revision and config.model == self._source):
            return None
        return self._describe_location(self._source)

    def _merge_overrides(self, stored_overrides: ModelOverrides) -> ModelOverrides:
        return stored_overrides.model_copy(update=self._overrides.model_dump(exclude_none=True))

    def _load_cached_model(self, config: EmbeddingConfig | None, overrides: ModelOverrides) -> LoadedModel:
        """Load the user's model, or else the one that `config` records."""
        with self._lock:
            recorded_config = config if self._source is None else None
            cache_key = (recorded_config and (recorded_config.fingerprint, recorded_config.model), overrides)
            cached_model = self._cached_model
            if cached_model and cache_key == self._cache_key and not self._was_modified(cached_model):
                return cached_model
            source = self._resolve_recorded_model(recorded_config) if recorded_config else self._source
            model = load_model(source, overrides.apply_to(self._permissions))
            # Only the document encoder determines the stored embeddings, so a new query encoder may replace the old.
            fingerprint = Fingerprint.from_model(extract_tower(model, "document"))
            mismatch = find_fingerprint_mismatch(config.fingerprint, fingerprint) if config else None
            if mismatch == "modules" and self._uses_default_pooling(source, overrides):
                # Release 0.1.0 gave mean pooling to every checkpoint without a pooling config, decoders included.
                set_pooling(model, "mean")
                fingerprint = Fingerprint.from_model(model)
            self._cached_model = LoadedModel(model, fingerprint)
            self._cache_key = cache_key
            return self._cached_model

    def _was_modified(self, loaded_model: LoadedModel) -> bool:
        """The caller may keep training a model that it passed in. Probe embeddings show that faster than a hash."""
        if not isinstance(self._source, SentenceTransformer):
            return False
        return not loaded_model.fingerprint.matches_probe_embeddings(extract_tower(loaded_model.model, "document"))

    def _uses_default_pooling(self, source: ModelSource, overrides: ModelOverrides) -> bool:
        if overrides.pooling or not isinstance(source, str | Path):
            return False
        return get_default_pooling(source, self._permissions) is not None

    def _resolve_recorded_model(self, config: EmbeddingConfig) -> Path:
        if config.model and config.model_revision:
            return resolve_model_directory(config.model, self._permissions.copy_permissions(config.model_revision))
        if directory := config.find_model_directory(self._index_directory):
            return directory
        problem = f"was not found at {config.model}" if config.model else "has no recorded path"
        raise SimCSEError(f"the model of the index {self._index_directory} {problem}: pass --model")

    def _describe_location(self, source: ModelSource) -> dict[str, Any]:
        if not isinstance(source, str | Path):
            return {"model": None}
        if is_local_path(source):
            path = expand_path(source).resolve()
            return {"model": str(path), "model_from_index": os.path.relpath(path, self._index_directory.resolve())}
        return {"model": str(source), "model_revision": resolve_model_directory(source, self._permissions).name}
