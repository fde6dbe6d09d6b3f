"""The token ids of a model's prompt, such as E5's "query: "."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from simcse_st.tokenization.bulk_tokenizer import tokenize_texts
from simcse_st.tokenization.sequences import TokenFrame, TokenSequences


@dataclass(frozen=True)
class PromptTokens:
    """A tokenized prompt.

    Attributes:
        ids: The prompt's tokens that do not depend on the following text. A trailing space may be merged into the
            text's first token.
        length: The number of leading tokens that `Pooling(include_prompt=False)` excludes.
    """

    ids: tuple[int, ...] = ()
    length: int = 0

    @classmethod
    def from_prompt(cls, tokenizer: Any, prompt: str) -> Self:
        """Tokenize `prompt`, which may be empty, with a fast tokenizer."""
        if not prompt:
            return cls()
        sequences = tokenize_texts(tokenizer, [prompt, prompt + "a"])
        prompt_ids = sequences.ids[: sequences.starts[1]].tolist()
        prompted_text_ids = sequences.ids[sequences.starts[1] :].tolist()
        common_length = len(prompt_ids)
        while prompt_ids[:common_length] != prompted_text_ids[:common_length]:
            common_length -= 1

        # sentence-transformers counts the prompt with its special tokens, excluding a final special token.
        frame = TokenFrame.from_tokenizer(tokenizer)
        framed_ids = [*frame.prefix, *prompt_ids, *frame.suffix]
        length = len(framed_ids)
        if framed_ids and framed_ids[-1] in tokenizer.all_special_ids:
            length -= 1
        return cls(tuple(prompt_ids[:common_length]), length)

    def strip_prompt(self, sequences: TokenSequences) -> TokenSequences:
        """Remove the prompt's tokens from sequences that start with them and have no special tokens."""
        if not self.ids:
            return sequences
        # Offsets past the prompt map to -1, which equals no token id.
        expected_ids = np.array([*self.ids, -1])[np.minimum(sequences.token_offsets, len(self.ids))]
        return sequences.filter_tokens(sequences.ids != expected_ids)
