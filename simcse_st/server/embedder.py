"""The embeddings and token counts of `/v1/embeddings`."""

from typing import NamedTuple

import numpy as np
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from simcse_st.choices import Precision
from simcse_st.modules.towers import get_route_names
from simcse_st.retrieval.torch_backend import create_torch_encoder
from simcse_st.tokenization.bulk_tokenizer import NO_LIMIT, BulkTokenizer
from simcse_st.tokenization.prompts import get_prompt


class EmbeddedText(NamedTuple):
    """The result for one text.

    Attributes:
        embedding: The model's output, of shape [dimension].
        token_count: The number of tokens that were encoded, including the prompt's and special tokens.
        is_truncated: Whether the text exceeded the model's maximum length.
    """

    embedding: np.ndarray
    token_count: int
    is_truncated: bool


class TextEmbedder:
    """The batch function that encodes texts in one role.

    Args:
        model: The served model.
        precision: The precision of the forward pass.
        role: "query", "document", or None for the model's default prompt and tower.
    """

    def __init__(self, model: SentenceTransformer, precision: Precision, role: str | None) -> None:
        if role is None and "text" in get_route_names(model):  # the default tower may be the one for images
            role = "query"
        self._encoder = create_torch_encoder(model, precision, role=role)
        self._prompt = get_prompt(model, role)
        backend = BulkTokenizer(model.tokenizer).backend
        if isinstance(model[0], StaticEmbedding):
            self._special_token_count = 0
            max_length = (model.tokenizer.truncation or {}).get("max_length", NO_LIMIT)
        else:
            self._special_token_count = backend.num_special_tokens_to_add(False)
            max_length = int(min(model.max_seq_length or NO_LIMIT, NO_LIMIT))
        self._tokenizer = BulkTokenizer(backend, max_length - self._special_token_count)

    def __call__(self, texts: list[str]) -> list[EmbeddedText]:
        """Encode and count the tokens of each text."""
        sequences, is_truncated = self._tokenizer(texts, self._prompt)
        token_counts = sequences.lengths + self._special_token_count
        return list(map(EmbeddedText, self._encoder(texts), token_counts.tolist(), is_truncated.tolist()))
