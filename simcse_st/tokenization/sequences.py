"""Ragged arrays of token ids, so that a corpus is tokenized once and stored without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from simcse_st.tokenization.backend import copy_backend_tokenizer


def _concatenate_ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + length)` for each pair: [10, 20], [2, 3] -> [10, 11, 20, 21, 22]."""
    shifts = (starts + lengths - lengths.cumsum()).repeat(lengths)
    return shifts + np.arange(len(shifts))


@dataclass(frozen=True)
class TokenSequences:
    """Token sequences of different lengths, concatenated in one flat array.

    Attributes:
        ids: Token ids [token_count].
        lengths: Tokens per sequence [sequence_count].
        positions: Position ids [token_count], or None if each sequence's positions are 0, 1, 2 and so on.
    """

    ids: np.ndarray
    lengths: np.ndarray
    positions: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        """The index in `ids` of each sequence's first token [sequence_count]."""
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def sequence_indices(self) -> np.ndarray:
        """The index of each token's sequence [token_count]."""
        return np.arange(len(self)).repeat(self.lengths)

    @cached_property
    def token_offsets(self) -> np.ndarray:
        """The index of each token within its sequence [token_count]."""
        return _concatenate_ranges(0, self.lengths)

    @property
    def position_ids(self) -> np.ndarray:
        """The explicit `positions`, or `token_offsets` if there are none [token_count]."""
        return self.token_offsets if self.positions is None else self.positions

    def select_sequences(self, indices: np.ndarray) -> "TokenSequences":
        """Return the sequences at `indices`, in that order. Indices may repeat."""
        lengths = self.lengths[indices]
        token_indices = _concatenate_ranges(self.starts[indices], lengths)
        positions = None if self.positions is None else self.positions[token_indices]
        return TokenSequences(self.ids[token_indices], lengths, positions)

    def count_tokens(self, mask: np.ndarray) -> np.ndarray:
        """Count the true entries of `mask` [token_count] in each sequence, giving [sequence_count]."""
        return np.bincount(self.sequence_indices[mask], minlength=len(self))

    def filter_tokens(self, keep_mask: np.ndarray) -> "TokenSequences":
        """Keep the tokens where `keep_mask` [token_count] is true. A sequence may become empty."""
        positions = None if self.positions is None else self.positions[keep_mask]
        return TokenSequences(self.ids[keep_mask], self.count_tokens(keep_mask), positions)

    def truncate_sequences(self, max_length: int) -> "TokenSequences":
        """Keep the first `max_length` tokens of each sequence. Explicit positions are not preserved."""
        if self.lengths.max(initial=0) <= max_length:
            return self
        lengths = np.minimum(self.lengths, max_length)
        return TokenSequences(self.ids[_concatenate_ranges(self.starts, lengths)], lengths)

    def pad_values(self, values: np.ndarray, pad_value: int = 0, width: int | None = None) -> np.ndarray:
        """Arrange per-token values in one right-padded row per sequence.

        Args:
            values: One value per token [token_count].
            pad_value: The value after the end of each sequence.
            width: The row length. The default is the longest sequence's length, and at least 1.

        Returns:
            An int64 array [sequence_count, width].
        """
        padded = np.full((len(self), width or max(1, self.lengths.max())), pad_value, dtype=np.int64)
        padded[self.sequence_indices, self.token_offsets] = values
        return padded

    @staticmethod
    def concatenate_chunks(chunks: Sequence["TokenSequences"]) -> "TokenSequences":
        """Concatenate the sequences of one or more chunks, preserving any explicit positions."""
        if len(chunks) == 1:
            return chunks[0]
        has_positions = any(chunk.positions is not None for chunk in chunks)
        return TokenSequences(
            np.concatenate([chunk.ids for chunk in chunks]),
            np.concatenate([chunk.lengths for chunk in chunks]),
            np.concatenate([chunk.position_ids for chunk in chunks]) if has_positions else None,
        )


@dataclass(frozen=True)
class TokenFrame:
    """The tokens that surround every text: special tokens such as [CLS] and [SEP], or a whole template.

    Attributes:
        prefix: Token ids before the text.
        suffix: Token ids after the text.
    """

    prefix: tuple[int, ...]
    suffix: tuple[int, ...]

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Self:
        """Infer the tokens that a fast or slow transformers tokenizer adds to a single text."""
        if tokenizer.is_fast:
            # Calling the tokenizer itself would change its padding settings while other threads use it.
            encoding = copy_backend_tokenizer(tokenizer).encode("a")
            token_ids = encoding.ids
            special_tokens_mask = encoding.special_tokens_mask
        else:
            features = tokenizer("a", return_special_tokens_mask=True)
            token_ids = features["input_ids"]
            special_tokens_mask = features["special_tokens_mask"]
        text_indices = np.flatnonzero(np.equal(special_tokens_mask, 0))
        return cls(tuple(token_ids[: text_indices[0]]), tuple(token_ids[text_indices[-1] + 1 :]))

    def __len__(self) -> int:
        return len(self.prefix) + len(self.suffix)

    def build_frame_mask(self, sequences: TokenSequences) -> np.ndarray:
        """Return a boolean mask [token_count] of the prefix and suffix tokens in the output of `wrap_sequences`."""
        offsets_from_end = sequences.lengths[sequences.sequence_indices] - sequences.token_offsets
        return (sequences.token_offsets < len(self.prefix)) | (offsets_from_end <= len(self.suffix))

    def wrap_sequences(self, sequences: TokenSequences) -> TokenSequences:
        """Add the prefix and the suffix to each sequence. The result has int64 ids and default positions."""
        lengths = sequences.lengths + len(self)
        ends = lengths.cumsum()
        starts = ends - lengths
        token_ids = np.empty(len(sequences.ids) + len(self) * len(sequences), dtype=np.int64)
        token_ids[_concatenate_ranges(starts + len(self.prefix), sequences.lengths)] = sequences.ids
        for offset, token_id in enumerate(self.prefix):
            token_ids[starts + offset] = token_id
        for offset, token_id in enumerate(self.suffix, -len(self.suffix)):
            token_ids[ends + offset] = token_id
        return TokenSequences(token_ids, lengths)
