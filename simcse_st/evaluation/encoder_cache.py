"""Reuse of pooled embeddings between models that differ only in their head."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense
from torch import nn

from simcse_st.choices import Precision
from simcse_st.encoding.bulk_encoder import CHUNK_SIZE, BulkEncoder, copy_to_host
from simcse_st.models.fingerprint import Fingerprint
from simcse_st.models.loading import copy_leading_modules
from simcse_st.modules.pooling import is_embedding_transform
from simcse_st.packing.preprocessing import describe_unsupported_input

_EMBEDDING_KEY = "sentence_embedding"


@dataclass(frozen=True)
class _CacheEntry:
    encoder: SentenceTransformer
    precision: Precision
    pooled_embeddings: np.ndarray
    has_dense_head: bool

    def matches_encoder(self, encoder: SentenceTransformer, precision: Precision) -> bool:
        return precision == self.precision and not Fingerprint.from_model(self.encoder).find_mismatch(
            Fingerprint.from_model(encoder)
        )


class SharedEncoderCache:
    """Encodes fixed texts with successive models, and caches the pooled embeddings of the last encoder.

    An adapted model is its base model with a head appended, so their shared encoder runs only once.

    Args:
        texts: The texts to encode.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self._entry: _CacheEntry | None = None

    def encode_texts(self, model: SentenceTransformer, precision: Precision = "fp32") -> np.ndarray:
        """Return the embeddings of `texts` under `model`, of shape [text_count, embedding_dim]."""
        if not len(self.texts) or describe_unsupported_input(model) or model.dtype != torch.float32:
            return BulkEncoder(model, precision)(self.texts)
        modules = list(model)
        head_start = 1 + max(index for index, module in enumerate(modules) if not is_embedding_transform(module))
        encoder = copy_leading_modules(model, head_start)
        head = nn.Sequential(*modules[head_start:])
        pooled_embeddings = torch.from_numpy(self._get_pooled_embeddings(encoder, head, precision))
        output_chunks = []
        with torch.no_grad():
            for chunk in pooled_embeddings.split(CHUNK_SIZE):
                embeddings = head({_EMBEDDING_KEY: chunk.to(model.device)})[_EMBEDDING_KEY]
                output_chunks.append(copy_to_host(embeddings[:, : model.truncate_dim]))
        return np.concatenate(output_chunks)

    def _get_pooled_embeddings(
        self, encoder: SentenceTransformer, head: nn.Sequential, precision: Precision
    ) -> np.ndarray:
        entry = self._entry
        has_dense_head = any(type(module) is Dense for module in head)
        # Fingerprints are expensive, and two models rarely share an encoder unless one has a Dense head.
        if entry and (has_dense_head or entry.has_dense_head) and entry.matches_encoder(encoder, precision):
            return entry.pooled_embeddings
        pooled_embeddings = BulkEncoder(encoder, precision)(self.texts)
        self._entry = _CacheEntry(encoder, precision, pooled_embeddings, has_dense_head)
        return pooled_embeddings
