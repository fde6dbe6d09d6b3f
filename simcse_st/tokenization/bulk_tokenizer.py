"""Tokenization of many texts with bounded memory."""

import tempfile
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simcse_st.tokenization.backend import can_tokenize_by_word, copy_backend_tokenizer
from simcse_st.tokenization.sequences import TokenSequences

NO_LIMIT = 2**31
# Truncating a string changes only the tokens near its end. A WordPiece word has at most 100 tokens.
_MARGIN_TOKEN_COUNT = 128
_INITIAL_CHARACTERS_PER_TOKEN = 6  # an estimate, which is increased for the texts that need more
_MAX_CHARACTERS_PER_CALL = 500_000  # the backend allocates about 100 bytes for each token of a call
_MIN_TEXT_COUNT_BY_WORD = 32  # with this many texts, it is faster to tokenize each distinct word once


class BulkTokenizer:
    """A thread-safe tokenizer for many texts, which adds no special tokens.

    Args:
        tokenizer: A transformers fast tokenizer, or a `tokenizers.Tokenizer`. It is not modified.
        max_length: The maximum number of tokens per text, including the prompt's.
    """

    def __init__(self, tokenizer: Any, max_length: int = NO_LIMIT) -> None:
        self.backend = copy_backend_tokenizer(tokenizer)
        self.max_length = max_length
        self._can_tokenize_by_word = can_tokenize_by_word(self.backend)

    def __call__(self, texts: Sequence[str], prompt: str = "") -> tuple[TokenSequences, np.ndarray]:
        """Tokenize `prompt + text` for each text.

        Returns:
            The token sequences, and a boolean mask [text_count] of those that were truncated to `max_length`.
        """
        max_characters = _INITIAL_CHARACTERS_PER_TOKEN * (self.max_length + _MARGIN_TOKEN_COUNT)
        return self._tokenize_prefixes(texts, prompt, max_characters)

    def _tokenize_prefixes(
        self, texts: Sequence[str], prompt: str, max_characters: int
    ) -> tuple[TokenSequences, np.ndarray]:
        """Tokenize the first `max_characters` of each text, and retry with more where that gives too few tokens."""
        character_counts = np.fromiter(map(len, texts), np.int64, len(texts))
        call_indices = np.minimum(character_counts, max_characters).cumsum() // _MAX_CHARACTERS_PER_CALL
        boundaries = np.flatnonzero(np.diff(call_indices)) + 1
        chunks = []
        chunk_token_counts = []
        for start, end in pairwise([0, *boundaries, len(texts)]):
            untruncated = self._tokenize_without_truncation(
                [prompt + text[:max_characters] for text in texts[start:end]]
            )
            chunks.append(untruncated.truncate_sequences(self.max_length))
            chunk_token_counts.append(untruncated.lengths)
        sequences = TokenSequences.concatenate_chunks(chunks)
        token_counts = np.concatenate(chunk_token_counts)
        is_truncated = token_counts > self.max_length

        has_too_few_tokens = token_counts < self.max_length + _MARGIN_TOKEN_COUNT
        retry_indices = np.flatnonzero((character_counts > max_characters) & has_too_few_tokens)
        if len(retry_indices):
            retry_texts = [texts[index] for index in retry_indices.tolist()]
            retry_sequences, retry_is_truncated = self._tokenize_prefixes(retry_texts, prompt, 4 * max_characters)
            is_truncated[retry_indices] = retry_is_truncated
            source_indices = np.arange(len(texts))
            source_indices[retry_indices] = len(texts) + np.arange(len(retry_indices))
            sequences = TokenSequences.concatenate_chunks([sequences, retry_sequences]).select_sequences(source_indices)
        return sequences, is_truncated

    def _tokenize_without_truncation(self, texts: list[str]) -> TokenSequences:
        if not self._can_tokenize_by_word or len(texts) < _MIN_TEXT_COUNT_BY_WORD:
            return self._tokenize_with_backend(texts)
        word_lists = pc.split_pattern(pa.array(texts, pa.large_string()), " ")
        words = word_lists.values.dictionary_encode()
        unique_word_tokens = self._tokenize_with_backend(words.dictionary.to_pylist())
        word_tokens = unique_word_tokens.select_sequences(words.indices.to_numpy())
        lengths = np.add.reduceat(word_tokens.lengths, word_lists.offsets.to_numpy()[:-1])
        return TokenSequences(word_tokens.ids, lengths)

    def _tokenize_with_backend(self, texts: list[str]) -> TokenSequences:
        id_lists = [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        lengths = np.fromiter(map(len, id_lists), np.int64, len(id_lists))
        token_ids = np.fromiter(chain.from_iterable(id_lists), np.int32, lengths.sum())
        return TokenSequences(token_ids, lengths)


def tokenize_texts(tokenizer: Any, texts: Sequence[str], max_length: int = NO_LIMIT) -> TokenSequences:
    """Tokenize `texts` without special tokens, and truncate each to `max_length` tokens."""
    sequences, _ = BulkTokenizer(tokenizer, max_length)(texts)
    return sequences


def concatenate_on_disk(chunks: Iterable[TokenSequences]) -> TokenSequences:
    """Concatenate sequences like `TokenSequences.concatenate_chunks`, for a corpus that may not fit in memory.

    Args:
        chunks: Sequences with int32 ids and default positions. They are consumed one at a time.

    Returns:
        Sequences whose read-only ids are memory-mapped from an anonymous temporary file.
    """
    lengths = []
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            file.write(chunk.ids.tobytes())
            lengths.append(chunk.lengths)
        file.write(bytes(4))  # one padding id, because an empty file cannot be memory-mapped
        file.flush()
        token_ids = np.asarray(np.memmap(file, dtype=np.int32, mode="r"))[:-1]
    return TokenSequences(token_ids, np.concatenate(lengths))
