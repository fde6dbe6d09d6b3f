"""A faster equivalent of `SentenceTransformer.preprocess` for plain texts."""

from collections.abc import Callable, Sequence
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer

from simcse_st.models.integrity import count_embedding_rows, require_embedding_rows
from simcse_st.packing.batch_layout import Batch, BatchLayout, get_max_sequence_length
from simcse_st.tokenization.bulk_tokenizer import BulkTokenizer
from simcse_st.tokenization.prompt_tokens import PromptTokens
from simcse_st.tokenization.sequences import TokenFrame


def describe_unsupported_encoder(model: SentenceTransformer) -> str | None:
    """Return why the model's encoder cannot take packed token ids, or None if it can."""
    input_module = model[0]
    is_transformer = isinstance(input_module, Transformer)
    if not is_transformer or not {*input_module.modalities} <= {"text", "message"} or input_module.backend != "torch":
        return f"the model's first module, {type(input_module).__name__}, is not a text-only PyTorch Transformer"
    return None


def describe_unsupported_input(model: SentenceTransformer) -> str | None:
    """Return why the model's input cannot be built without its own `preprocess`, or None if it can."""
    if reason := describe_unsupported_encoder(model):
        return reason
    input_module = model[0]
    if input_module.modalities != ["text"]:
        return "the model applies a chat template to each text"
    if input_module.processing_kwargs or input_module.query_length or input_module.document_length:
        return "the model sets processing_kwargs, query_length or document_length"
    if input_module.tokenizer.truncation_side != "right" or not hasattr(input_module.tokenizer, "backend_tokenizer"):
        return "the tokenizer is not a fast tokenizer with truncation_side='right'"
    return None


def create_preprocessor(model: SentenceTransformer) -> Callable[..., Batch]:
    """Return a `TextPreprocessor` if it supports the model, and otherwise the model's own `preprocess`."""
    return model.preprocess if describe_unsupported_input(model) else TextPreprocessor(model)


class TextPreprocessor:
    """Tokenizes with NumPy instead of transformers' padding, whose time would exceed a GPU's step.

    Args:
        model: A model for which `describe_unsupported_input` returns None.
    """

    def __init__(self, model: SentenceTransformer) -> None:
        self.stock_preprocess = model.preprocess
        self.tokenizer = model.tokenizer
        self.layout = BatchLayout.from_model(model)
        self.frame = TokenFrame.from_tokenizer(model.tokenizer)
        self.max_length = get_max_sequence_length(model[0])
        self.embedding_row_count = count_embedding_rows(model[0])
        self.bulk_tokenizers: dict[int, BulkTokenizer] = {}
        self.prompt_lengths: dict[str, int] = {}

    def __call__(
        self, inputs: Sequence[Any], prompt: str | None = None, max_length: int | None = None, **kwargs: Any
    ) -> Batch:
        """Take the arguments of `preprocess`, and return right-padded features. Other inputs go to `preprocess`."""
        if not all(isinstance(text, str) for text in inputs):
            return self.stock_preprocess(inputs, prompt=prompt, max_length=max_length, **kwargs)
        max_length = max_length or self.max_length
        if max_length not in self.bulk_tokenizers:
            self.bulk_tokenizers[max_length] = BulkTokenizer(self.tokenizer, max_length - len(self.frame))
        sequences, _ = self.bulk_tokenizers[max_length](inputs, prompt or "")
        require_embedding_rows(sequences.ids, self.tokenizer, self.embedding_row_count)
        features = self.layout.pad_batch(self.frame.wrap_sequences(sequences))
        if prompt:
            if prompt not in self.prompt_lengths:
                self.prompt_lengths[prompt] = PromptTokens.from_prompt(self.tokenizer, prompt).length
            features["prompt_length"] = self.prompt_lengths[prompt]
        return features
