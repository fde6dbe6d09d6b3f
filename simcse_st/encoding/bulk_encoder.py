"""The encoder that evaluation, distillation, indexing and the `encode` command share."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from torch import Tensor, nn
from tqdm import tqdm

from simcse_st.choices import Precision
from simcse_st.encoding.backends import (
    EncodingBackend,
    PackedBackend,
    PreparedChunk,
    ProgressCallback,
    SingleTextBackend,
    StaticBackend,
    StockBackend,
)
from simcse_st.encoding.overflow import record_overflow, resolve_precision
from simcse_st.errors import SimCSEError
from simcse_st.kernels.precision import DTYPES, choose_fallback_precision, choose_precision, disable_cudnn_attention
from simcse_st.packing.batch_layout import BatchLayout
from simcse_st.packing.checks import choose_layout
from simcse_st.packing.preprocessing import describe_unsupported_input
from simcse_st.tokenization.prompts import get_prompt

log = logging.getLogger(__name__)

CHUNK_SIZE = 8192  # texts that are tokenized and sorted together
IMAGE_CHUNK_SIZE = 64  # decoded images are large
MAX_QUERY_LENGTH = 256  # characters. For so few tokens, converting the weights costs more than half precision saves.
MAX_UNPACKED_LENGTH = 4096  # characters. In fp32, packing gains nothing on a single text that is no longer.
# Results of `choose_layout`, keyed by first module, which a model shares with its copies that have other prompts.
_LAYOUT_CACHE: WeakKeyDictionary[nn.Module, dict[Any, BatchLayout | None]] = WeakKeyDictionary()


class NonFiniteEmbeddingError(SimCSEError):
    """The model's weights have diverged, or its activations overflow half precision."""


class BulkEncoder:
    """Computes embeddings with the model's current weights. Threads may share the encoder and the model.

    A model that cannot be packed, and input that is not text, fall back to the stock `encode`.

    >>> from sentence_transformers import SentenceTransformer
    >>> encode = BulkEncoder(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"))
    >>> len(encode(["A dog runs.", "It is raining."], normalize=True))
    2

    Args:
        model: The model, on its device. It is not modified.
        precision: The compute precision. With "auto", if the model overflows fp16 on any input, that chunk and all
            later ones are encoded in bf16, or in fp32 if the device has no bf16. A call with a single short text
            computes in fp32, which is faster for it.
        task: Selects the model's prompt or tower, as `encode_query` and `encode_document` do.
    """

    def __init__(self, model: SentenceTransformer, precision: Precision = "auto", task: str | None = None) -> None:
        self.model = model
        self.task = task
        self.dtype = DTYPES[choose_precision(model.device, precision)]
        self.prompt = get_prompt(model, task)
        self._query_dtype = torch.float32 if precision == "auto" else self.dtype
        self._can_fall_back = precision == "auto" and self.dtype == torch.float16

    def __call__(self, inputs: Sequence[Any], *, normalize: bool = False) -> np.ndarray:
        """Encode all inputs.

        Args:
            inputs: Texts, or other inputs that the model supports.
            normalize: Whether to scale each embedding to unit length.

        Returns:
            float32 embeddings [input_count, dimension].

        Raises:
            NonFiniteEmbeddingError: If an embedding contains NaN or infinity.
        """
        if not len(inputs):
            return np.empty((0, self.model.get_embedding_dimension() or 0), np.float32)
        offset = 0
        for chunk_embeddings in self.stream(inputs, normalize=normalize):
            if offset == 0:
                embeddings = np.empty((len(inputs), chunk_embeddings.shape[1]), np.float32)
            embeddings[offset : offset + len(chunk_embeddings)] = chunk_embeddings
            offset += len(chunk_embeddings)
        return embeddings

    def stream(self, inputs: Sequence[Any], *, normalize: bool = False) -> Iterator[np.ndarray]:
        """Encode the inputs one chunk at a time, with bounded memory.

        Args:
            inputs: Any object that supports `len`, indexing and slicing.
            normalize: Whether to scale each embedding to unit length.

        Yields:
            float32 embeddings [chunk_size, dimension], in input order.

        Raises:
            NonFiniteEmbeddingError: If an embedding contains NaN or infinity.
        """
        if not len(inputs):
            return
        if len(inputs) == 1 and (query_embeddings := self._encode_query(inputs[0], normalize)) is not None:
            yield query_embeddings
            return
        backend, chunk_size = self._select_encoder()._select_backend(inputs)
        truncated_count = 0
        pending_embeddings = None
        pending_inputs: Sequence[Any] = ()
        disable = None if log.isEnabledFor(logging.INFO) else True  # with None, tqdm requires a terminal
        with tqdm(desc="Encoding", total=len(inputs), unit="row", delay=5, leave=False, disable=disable) as progress:
            for start in range(0, len(inputs), chunk_size):
                # A GPU encodes the previous chunk while the host tokenizes this one, and encodes this one while
                # the caller consumes the previous one.
                chunk_inputs = inputs[start : start + chunk_size]
                backend, _ = self._select_encoder()._select_backend(chunk_inputs)
                chunk = backend.prepare_chunk(chunk_inputs)
                previous_embeddings = None
                if pending_embeddings is not None:
                    previous_embeddings = self._fetch_embeddings(pending_embeddings, pending_inputs, normalize)
                pending_inputs = chunk_inputs
                pending_embeddings = self._encode_chunk(backend, chunk, progress.update)
                if normalize:
                    pending_embeddings = nn.functional.normalize(pending_embeddings, dim=1)
                truncated_count += chunk.truncated_count
                progress.update(min(start + chunk_size, len(inputs)) - progress.n)
                if previous_embeddings is not None:
                    yield previous_embeddings
        if truncated_count:
            log.info(
                "%d of %d texts were truncated to the model's maximum length of %d tokens.",
                truncated_count,
                len(inputs),
                backend.max_length,
            )
        assert pending_embeddings is not None
        yield self._fetch_embeddings(pending_embeddings, pending_inputs, normalize)

    def _encode_query(self, text: Any, normalize: bool) -> np.ndarray | None:
        """Encode one short text with the least latency, or return None if it needs the general path."""
        max_length = MAX_UNPACKED_LENGTH if self.dtype == torch.float32 else MAX_QUERY_LENGTH
        if not isinstance(text, str) or len(text) > max_length or self._query_backend is None:
            return None
        chunk = self._query_backend.prepare_chunk([text])
        if chunk.truncated_count or not chunk.batches[0]["attention_mask"].any():
            return None
        embeddings = self._encode_chunk(self._query_backend, chunk)
        if normalize:
            embeddings = nn.functional.normalize(embeddings, dim=1)
        return _require_finite_embeddings(embeddings, self._query_dtype).cpu().numpy()

    @cached_property
    def _query_backend(self) -> EncodingBackend | None:
        has_layout = self._find_layout(self._query_dtype) is not None
        return SingleTextBackend(self.model, self._query_dtype, self.prompt) if has_layout else None

    def _fetch_embeddings(self, embeddings: Tensor, inputs: Sequence[Any], normalize: bool) -> np.ndarray:
        """Copy one chunk's embeddings to the host. If they overflowed fp16, encode `inputs` again."""
        if self._can_fall_back and not _is_finite(embeddings):
            backend, _ = self._fallback_encoder._select_backend(inputs)
            embeddings = self._encode_chunk(backend, backend.prepare_chunk(inputs))
            # This comes first because non-finite weights must not be recorded as an fp16 overflow.
            _require_finite_embeddings(embeddings, self._fallback_encoder.dtype)
            record_overflow(self.model)
            if normalize:
                embeddings = nn.functional.normalize(embeddings, dim=1)
        return _require_finite_embeddings(embeddings, self.dtype).cpu().numpy()

    def _select_encoder(self) -> "BulkEncoder":
        """Return the fallback encoder if the model is known to overflow fp16, and otherwise this encoder."""
        has_overflow = self._can_fall_back and resolve_precision(self.model) != "fp16"
        return self._fallback_encoder if has_overflow else self

    @cached_property
    def _fallback_encoder(self) -> "BulkEncoder":
        return BulkEncoder(self.model, choose_fallback_precision(self.model.device), self.task)

    def _select_backend(self, inputs: Sequence[Any]) -> tuple[EncodingBackend, int]:
        """Return the backend and the chunk size for the type of `inputs`."""
        if isinstance(inputs[0], str):
            return self._text_backend, CHUNK_SIZE
        return self._stock_backend, IMAGE_CHUNK_SIZE

    @cached_property
    def _stock_backend(self) -> EncodingBackend:
        return StockBackend(self.model, self.dtype, self.prompt, self.task)

    @cached_property
    def _text_backend(self) -> EncodingBackend:
        input_module = self.model[0]
        if type(input_module) is StaticEmbedding:
            truncation = input_module.tokenizer.truncation or {}
            if truncation.get("direction") != "left":
                return StaticBackend(self.model, self.prompt)
        layout = self._find_layout(self.dtype)
        return PackedBackend(self.model, layout, self.dtype, self.prompt) if layout else self._stock_backend

    def _find_layout(self, dtype: torch.dtype) -> BatchLayout | None:
        """Return the model's packed layout, or None if it cannot be packed."""
        if describe_unsupported_input(self.model):
            return None
        layouts = _LAYOUT_CACHE.setdefault(self.model[0], {})
        cache_key = (dtype, self.model.device, self.prompt, repr(list(self.model)))
        if cache_key not in layouts:
            layouts[cache_key], failure_reason = choose_layout(self.model, dtype, prompt=self.prompt)
            if failure_reason:
                log.info("Encoding falls back from the packed path to the plain path: %s.", failure_reason)
        return layouts[cache_key]

    def _encode_chunk(
        self, backend: EncodingBackend, chunk: PreparedChunk, on_progress: ProgressCallback = lambda count: None
    ) -> Tensor:
        with torch.no_grad(), disable_cudnn_attention(self.model.device):
            return backend.encode_chunk(chunk, on_progress)[:, : self.model.truncate_dim].float()


@dataclass(frozen=True)
class _ChunkCache:
    """Prepared chunks, which stay valid while `key` describes the model and its settings."""

    key: tuple[Any, ...]
    encoder: BulkEncoder
    backend: EncodingBackend
    chunks: list[PreparedChunk]


class PretokenizedTexts:
    """Texts that are encoded repeatedly during training, such as a validation set.

    They are tokenized and packed on first use with a model, and the batches are cached on its device.

    Args:
        texts: The texts. Other input types are supported but not cached.
        task: Selects the model's prompt or tower, as in `BulkEncoder`.
    """

    def __init__(self, texts: Sequence[str], task: str | None = None) -> None:
        self.texts = texts
        self.task = task
        self._cache: _ChunkCache | None = None

    def compute_embeddings(self, model: SentenceTransformer, precision: Precision = "fp32") -> Tensor:
        """Encode the texts with the model's current weights. The host synchronizes with the device once, at the end.

        Args:
            model: The model. Passing a different one replaces the cache.
            precision: The compute precision, as in `BulkEncoder`.

        Returns:
            float32 embeddings [text_count, dimension] on the model's device.

        Raises:
            NonFiniteEmbeddingError: If an embedding contains NaN or infinity.
        """
        encoder = BulkEncoder(model, precision, self.task)._select_encoder()
        if not len(self.texts) or not isinstance(self.texts[0], str):  # decoded images are too large to cache
            return torch.from_numpy(encoder(self.texts)).to(model.device)
        cache = self._prepare_chunks(encoder)
        chunk_embeddings = [cache.encoder._encode_chunk(cache.backend, chunk) for chunk in cache.chunks]
        embeddings = chunk_embeddings[0] if len(chunk_embeddings) == 1 else torch.cat(chunk_embeddings)
        try:
            return _require_finite_embeddings(embeddings, encoder.dtype)
        except NonFiniteEmbeddingError:
            if not encoder._can_fall_back:
                raise
        embeddings = self.compute_embeddings(model, choose_fallback_precision(model.device))
        record_overflow(model)
        return embeddings

    def _prepare_chunks(self, encoder: BulkEncoder) -> _ChunkCache:
        model = encoder.model
        cache_key = (*model.modules(), model.device, model.max_seq_length, encoder.dtype, encoder.prompt)
        cache = self._cache
        if cache is None or cache.key != cache_key:
            backend, chunk_size = encoder._select_backend(self.texts)
            starts = range(0, len(self.texts), chunk_size)
            chunks = [backend.prepare_chunk(self.texts[start : start + chunk_size]) for start in starts]
            cache = _ChunkCache(cache_key, encoder, backend, chunks)
            self._cache = cache
        return cache


def copy_to_host(embeddings: Tensor) -> np.ndarray:
    """Convert embeddings to a NumPy array, raising `NonFiniteEmbeddingError` if they contain NaN or infinity."""
    return _require_finite_embeddings(embeddings, embeddings.dtype).cpu().numpy()


def _is_finite(embeddings: Tensor) -> bool:
    return bool(embeddings.sum().isfinite())  # NaN and infinity propagate to the sum


def _require_finite_embeddings(embeddings: Tensor, dtype: torch.dtype) -> Tensor:
    if _is_finite(embeddings):
        return embeddings
    if dtype == torch.float16:
        raise NonFiniteEmbeddingError(
            "the model's embeddings are not finite with precision=fp16; set precision to auto or fp32"
        )
    raise NonFiniteEmbeddingError(
        "the model's embeddings are not finite, so its weights have diverged or are corrupt; retrain or replace it"
    )
