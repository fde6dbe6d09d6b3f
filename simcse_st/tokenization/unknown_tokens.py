"""Detection of texts that a tokenizer cannot represent, such as those in a script outside its vocabulary."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

from simcse_st.tokenization.backend import copy_backend_tokenizer

_MAX_UNKNOWN_FRACTION = 0.1
_BATCH_SIZE = 256


def find_unrepresentable_texts(tokenizer: Any, texts: Sequence[str]) -> list[int]:
    """Find the texts of which more than a tenth of the tokens are the unknown token.

    Args:
        tokenizer: A transformers fast tokenizer, or a `tokenizers.Tokenizer`.
        texts: The texts. Every vocabulary is assumed to cover ASCII, so those texts are not tokenized.

    Returns:
        Their indices.
    """
    non_ascii_indices = [index for index, text in enumerate(texts) if not text.isascii()]
    if not non_ascii_indices:
        return []
    backend = copy_backend_tokenizer(tokenizer)
    unknown_token = getattr(tokenizer, "unk_token", None) or getattr(backend.model, "unk_token", None)
    unknown_id = backend.token_to_id(unknown_token) if unknown_token else None
    if unknown_id is None:  # a byte-level vocabulary covers every text
        return []
    unrepresentable_indices = []
    for indices in batched(non_ascii_indices, _BATCH_SIZE):
        encodings = backend.encode_batch_fast([texts[index] for index in indices], add_special_tokens=False)
        for index, encoding in zip(indices, encodings, strict=True):
            if encoding.ids.count(unknown_id) > _MAX_UNKNOWN_FRACTION * len(encoding):
                unrepresentable_indices.append(index)
    return unrepresentable_indices
