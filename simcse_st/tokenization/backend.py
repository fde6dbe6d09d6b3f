"""Thread-safe copies of the Rust tokenizer that backs a transformers fast tokenizer."""

from typing import Any

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from simcse_st.errors import SimCSEError

_WHITESPACE_PRE_TOKENIZERS = (
    pre_tokenizers.BertPreTokenizer,
    pre_tokenizers.Whitespace,
    pre_tokenizers.WhitespaceSplit,
)
_PER_CHARACTER_NORMALIZERS = (normalizers.BertNormalizer, normalizers.Lowercase, normalizers.StripAccents)


def copy_backend_tokenizer(tokenizer: Any) -> Tokenizer:
    """Copy a tokenizer's backend, with padding and truncation disabled.

    transformers stores each call's padding and truncation settings in the model's backend, where they would affect
    other threads.

    Args:
        tokenizer: A transformers fast tokenizer, or a `tokenizers.Tokenizer`.

    Returns:
        A backend that shares the original's vocabulary, so it is cheap to create.

    Raises:
        SimCSEError: If `tokenizer` has no Rust backend.
    """
    original = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(original, Tokenizer):
        raise SimCSEError(
            f"tokenizer {type(tokenizer).__name__} is not a fast tokenizer; choose a --base-model that has one"
        )
    backend = Tokenizer(original.model)
    for component in ("normalizer", "pre_tokenizer", "post_processor"):
        setattr(backend, component, getattr(original, component))
    added_tokens = original.get_added_tokens_decoder()
    backend.add_tokens([added_tokens[token_id] for token_id in sorted(added_tokens)])
    backend.encode_special_tokens = getattr(tokenizer, "split_special_tokens", original.encode_special_tokens)
    return backend


def can_tokenize_by_word(backend: Tokenizer) -> bool:
    """Return whether tokenizing each space-separated word always gives the text's tokens, as in BERT's WordPiece."""
    normalizer: Any = backend.normalizer
    steps: Any = normalizer if isinstance(normalizer, normalizers.Sequence) else [normalizer]
    return (
        isinstance(backend.pre_tokenizer, _WHITESPACE_PRE_TOKENIZERS)
        and all(step is None or isinstance(step, _PER_CHARACTER_NORMALIZERS) for step in steps)
        and all(token.content.split() == [token.content] for token in backend.get_added_tokens_decoder().values())
    )
