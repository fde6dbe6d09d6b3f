"""The backends that encode a chunk of inputs: packed, unpacked, static and stock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Router, Transformer
from torch import Tensor

from simcse_st.kernels.precision import create_autocast
from simcse_st.models.integrity import count_embedding_rows, require_embedding_rows
from simcse_st.packing.batch_layout import Batch, BatchLayout, get_max_sequence_length, move_to_device
from simcse_st.packing.chunking import get_cpu_token_budget, pack_chunks
from simcse_st.packing.packed_model import OneDnnLinear, PackedModel, copy_module_sharing_parameters
from simcse_st.packing.preprocessing import TextPreprocessor
from simcse_st.tokenization.bulk_tokenizer import NO_LIMIT, BulkTokenizer
from simcse_st.tokenization.prompt_tokens import PromptTokens
from simcse_st.tokenization.sequences import TokenFrame

CUDA_TOKEN_BUDGET = 65_536  # tokens per chunk, enough to saturate a GPU
DEFAULT_TOKEN_BUDGET = 8192  # on other accelerators

ProgressCallback = Callable[[int], Any]


@dataclass(frozen=True)
class PreparedChunk:
    """A chunk of inputs after preprocessing on the host.

    Attributes:
        batches: Model input on the device, or the raw inputs for `StockBackend`.
        truncated_count: The number of texts that exceeded the model's maximum length.
        output_indices: For each input, its row in the concatenated embeddings of `batches`. None if they are in order.
    """

    batches: Sequence[Any]
    truncated_count: int = 0
    output_indices: Tensor | None = None


class EncodingBackend(Protocol):
    """Encodes in two stages, so that the host can prepare one chunk while the device encodes another.

    Attributes:
        max_length: The maximum number of tokens per text.
    """

    max_length: int

    def prepare_chunk(self, inputs: Sequence[Any]) -> PreparedChunk:
        """Preprocess one or more inputs on the host. The result can be encoded repeatedly."""

    def encode_chunk(self, chunk: PreparedChunk, on_progress: ProgressCallback) -> Tensor:
        """Run the model.

        Args:
            chunk: The result of `prepare_chunk`.
            on_progress: May be called with the number of texts in each batch.

        Returns:
            Embeddings [input_count, dimension] on the model's device, in input order.
        """


class PackedBackend:
    """Encodes each distinct text once, with several texts per row.

    Args:
        model: A model that starts with a text encoder.
        layout: The result of `choose_layout` for the model.
        dtype: The autocast precision.
        prompt: The prefix of every text.
    """

    def __init__(self, model: SentenceTransformer, layout: BatchLayout, dtype: torch.dtype, prompt: str) -> None:
        self.model = model
        self.dtype = dtype
        self.prompt = prompt
        self.max_length = get_max_sequence_length(model[0])
        self.packed_model = PackedModel(model)
        self.layout = layout
        self.frame = TokenFrame.from_tokenizer(model.tokenizer)
        self.tokenizer = BulkTokenizer(model.tokenizer, self.max_length - len(self.frame))
        self.prompt_length = 0
        if not self.layout.includes_prompt:
            self.prompt_length = PromptTokens.from_prompt(model.tokenizer, prompt).length
        self.embedding_row_count = count_embedding_rows(model[0])

    def prepare_chunk(self, inputs: Sequence[str]) -> PreparedChunk:
        """Deduplicate, tokenize and pack the texts, and start copying the batches to the device."""
        device = self.model.device
        index_by_text: dict[str, int] = {}
        unique_indices = np.array([index_by_text.setdefault(text, len(index_by_text)) for text in inputs])
        sequences, is_truncated = self.tokenizer(list(index_by_text), self.prompt)
        require_embedding_rows(sequences.ids, self.tokenizer.backend, self.embedding_row_count)

        token_budgets = {"cpu": get_cpu_token_budget(), "cuda": CUDA_TOKEN_BUDGET}
        token_budget = token_budgets.get(device.type, DEFAULT_TOKEN_BUDGET)
        framed_sequences = self.frame.wrap_sequences(sequences)
        batches, row_indices = pack_chunks(self.layout, framed_sequences, self.prompt_length, token_budget)
        output_indices = torch.from_numpy(row_indices[unique_indices])
        return PreparedChunk(
            output_indices=move_to_device({"indices": output_indices}, device)["indices"],
            batches=[move_to_device(batch, device) for batch in batches],
            truncated_count=int(is_truncated[unique_indices].sum()),
        )

    def encode_chunk(self, chunk: PreparedChunk, on_progress: ProgressCallback) -> Tensor:
        """Encode each packed batch, and return embeddings [input_count, dimension] in input order."""
        sequence_count = sum(len(batch["token_slots"]) for batch in chunk.batches)
        offset = 0
        with create_autocast(self.model.device, self.dtype, cache_enabled=len(chunk.batches) > 1):
            for batch in chunk.batches:
                batch_embeddings = self.packed_model(batch)["sentence_embedding"]
                if offset == 0:
                    embeddings = batch_embeddings.new_empty(sequence_count, *batch_embeddings.shape[1:])
                # Retaining each batch's output tensor would fragment the heap, which would then grow without bound.
                embeddings[offset : offset + len(batch_embeddings)] = batch_embeddings
                offset += len(batch_embeddings)
                on_progress(len(batch_embeddings))
        return embeddings[chunk.output_indices]


class SingleTextBackend:
    """Encodes one text with the model's own modules. There is nothing to pack, and so no packed model to build.

    Args:
        model: A model for which `choose_layout` finds a layout.
        dtype: The autocast precision.
        prompt: The prefix of the text.
    """

    def __init__(self, model: SentenceTransformer, dtype: torch.dtype, prompt: str) -> None:
        self.model = model
        self.dtype = dtype
        self.prompt = prompt
        self.preprocess = TextPreprocessor(model)
        self.max_length = self.preprocess.max_length

    @cached_property
    def _evaluation_modules(self) -> list[torch.nn.Module]:
        return [copy_module_sharing_parameters(module) for module in self.model]

    def prepare_chunk(self, inputs: Sequence[str]) -> PreparedChunk:
        """Tokenize the text. It counts as truncated if it has `max_length` tokens."""
        features = self.preprocess(inputs, self.prompt)
        is_truncated = features["input_ids"].shape[1] == self.max_length
        return PreparedChunk([move_to_device(features, self.model.device)], int(is_truncated))

    def encode_chunk(self, chunk: PreparedChunk, on_progress: ProgressCallback) -> Tensor:
        """Return embeddings [1, dimension]. `on_progress` is not called."""
        # Copying takes a twentieth of a small model's time, so a model in evaluation mode is used as it is.
        is_training = any(module.training for module in self.model.modules())
        features = dict(chunk.batches[0])
        with create_autocast(self.model.device, self.dtype):
            for module in self._evaluation_modules if is_training else self.model:
                features = module(features)
        return features["sentence_embedding"]


class StaticBackend:
    """Encodes with a `StaticEmbedding` model, always in fp32.

    That module only averages rows of an embedding table, so tokenization and any head dominate the cost.

    Args:
        model: A model that starts with a `StaticEmbedding` and truncates on the right, if at all.
        prompt: The prefix of every text.
    """

    def __init__(self, model: SentenceTransformer, prompt: str) -> None:
        self.model = model
        self.prompt = prompt
        self.model_copy = torch.nn.Sequential(*map(copy_module_sharing_parameters, model))
        for module in self.model_copy.modules():
            if type(module) is torch.nn.Linear:
                module.__class__ = OneDnnLinear
        self.max_length = (model.tokenizer.truncation or {}).get("max_length", NO_LIMIT)
        self.tokenizer = BulkTokenizer(model.tokenizer, self.max_length)

    def prepare_chunk(self, inputs: Sequence[str]) -> PreparedChunk:
        """Tokenize the texts into one `EmbeddingBag` batch on the device."""
        sequences, is_truncated = self.tokenizer(inputs, self.prompt)
        require_embedding_rows(sequences.ids, self.tokenizer.backend, count_embedding_rows(self.model[0]))
        batch: Batch = {
            "input_ids": torch.from_numpy(sequences.ids),
            "offsets": torch.from_numpy(sequences.starts.astype(sequences.ids.dtype)),
        }
        return PreparedChunk([move_to_device(batch, self.model.device)], int(is_truncated.sum()))

    def encode_chunk(self, chunk: PreparedChunk, on_progress: ProgressCallback) -> Tensor:
        """Return embeddings [input_count, dimension]. `on_progress` is not called."""
        return self.model_copy(dict(chunk.batches[0]))["sentence_embedding"]


class StockBackend:
    """Encodes with `SentenceTransformer.encode`, which supports every model and input type.

    Args:
        model: Any model.
        dtype: The autocast precision.
        prompt: The prefix of every text.
        task: The route of a `Router` model, or None for its default.
    """

    def __init__(self, model: SentenceTransformer, dtype: torch.dtype, prompt: str, task: str | None) -> None:
        self.model = copy_module_sharing_parameters(model)
        # Drop the autocast wrapper that accelerate bound to the original model's forward.
        vars(self.model).pop("forward", None)
        self.dtype = dtype
        self.prompt = prompt
        self.encode_kwargs: dict[str, Any] = {"task": task} if task else {}
        self.max_length = NO_LIMIT
        self.tokenizer: BulkTokenizer | None = None  # only validates token ids and counts truncated texts

        input_module = model[0]
        if isinstance(input_module, Router):
            route = task or input_module.default_route
            if route in input_module.sub_modules:
                input_module = input_module.sub_modules[route][0]
        if isinstance(input_module, Transformer) and input_module.modalities == ["text"]:
            self._configure_tokenization(input_module, task)

    def _configure_tokenization(self, transformer: Transformer, task: str | None) -> None:
        task_length = getattr(transformer, f"{task}_length", None)
        configured_length = task_length or transformer.processing_kwargs.get("text", {}).get("max_length")
        self.max_length = configured_length or get_max_sequence_length(transformer)
        if not configured_length and self.max_length < transformer.max_seq_length:
            self.encode_kwargs["processing_kwargs"] = {"text": {"max_length": self.max_length}}
        tokenizer = transformer.tokenizer
        if hasattr(tokenizer, "backend_tokenizer"):
            frame = TokenFrame.from_tokenizer(tokenizer)
            self.tokenizer = BulkTokenizer(tokenizer, self.max_length - len(frame))
            self.embedding_row_count = count_embedding_rows(transformer)
            special_ids = np.array([*frame.prefix, *frame.suffix, tokenizer.pad_token_id or 0])
            require_embedding_rows(special_ids, tokenizer, self.embedding_row_count)

    def prepare_chunk(self, inputs: Sequence[Any]) -> PreparedChunk:
        """Wrap the raw inputs. For texts, also validate the token ids and count truncations."""
        if self.tokenizer is None or not isinstance(inputs[0], str):
            return PreparedChunk(list(inputs))
        sequences, is_truncated = self.tokenizer(inputs, self.prompt)
        require_embedding_rows(sequences.ids, self.tokenizer.backend, self.embedding_row_count)
        return PreparedChunk(list(inputs), int(is_truncated.sum()))

    def encode_chunk(self, chunk: PreparedChunk, on_progress: ProgressCallback) -> Tensor:
        """Return embeddings [input_count, dimension]. `on_progress` is not called."""
        device = self.model.device
        with create_autocast(device, self.dtype, cache_enabled=len(chunk.batches) > 1):
            return self.model.encode(
                chunk.batches,
                prompt=self.prompt,
                device=device,
                convert_to_tensor=True,
                show_progress_bar=False,
                **self.encode_kwargs,
            )
