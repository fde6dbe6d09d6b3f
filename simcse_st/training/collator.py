"""Tokenize a dataset once, and build batches of its rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from tqdm import tqdm

from simcse_st.choices import ViewKind
from simcse_st.errors import SimCSEError
from simcse_st.losses.infonce import hash_sequences
from simcse_st.models.integrity import count_embedding_rows, require_embedding_rows
from simcse_st.modules.pooling import SimCSEPooling, find_module
from simcse_st.packing.batch_layout import Batch, BatchLayout, get_max_sequence_length
from simcse_st.tokenization.augmentation import TokenAugmenter, shift_positions
from simcse_st.tokenization.bulk_tokenizer import BulkTokenizer, concatenate_on_disk
from simcse_st.tokenization.prompt_tokens import PromptTokens
from simcse_st.tokenization.prompts import build_augmented_frame
from simcse_st.tokenization.sequences import TokenFrame, TokenSequences

LABEL_COLUMNS = ("label", "labels", "score", "scores")  # as in sentence-transformers' collator
SPECIAL_TOKEN_COUNT = 2  # These count toward `max_length`; a template's tokens do not.
_TOKENIZATION_CHUNK_SIZE = 16_384  # rows


@dataclass(frozen=True)
class TokenizedColumn:
    """One tokenized text column.

    Attributes:
        sequences: Each row's token ids, with neither the prompt nor special tokens.
        sentence_keys: Hashes [rows], by which the loss detects duplicate and missing sentences.
        prompt: The tokens of the column's prompt.
        truncated_count: The number of texts that were longer than the limit.
    """

    sequences: TokenSequences
    sentence_keys: np.ndarray
    prompt: PromptTokens
    truncated_count: int

    @classmethod
    def from_dataset(
        cls, tokenizer: Any, dataset: Dataset, column_name: str, prompt: str, max_tokens: int, *, allow_none: bool
    ) -> Self:
        """Tokenize one column of a dataset.

        Args:
            tokenizer: A fast transformers tokenizer.
            dataset: The training dataset.
            column_name: The column to tokenize.
            prompt: The prefix of each text, which can affect how the text's start is tokenized.
            max_tokens: The maximum length of a text, without the prompt and special tokens.
            allow_none: Treat None as an empty text.

        Returns:
            The tokenized column.

        Raises:
            SimCSEError: If a value is not a string.
        """
        prompt_tokens = PromptTokens.from_prompt(tokenizer, prompt)
        bulk_tokenizer = BulkTokenizer(tokenizer, len(prompt_tokens.ids) + max_tokens)
        key_chunks = []
        truncated_counts = []

        def tokenize_chunk(chunk: Batch) -> TokenSequences:
            texts = chunk[column_name]
            for text in texts:
                if not isinstance(text, str) and not (allow_none and text is None):
                    raise SimCSEError(
                        f"column {column_name!r} has a value of type {type(text).__name__}; "
                        "text columns must contain only strings"
                    )
            prompted_sequences, is_truncated = bulk_tokenizer([prompt + text if text else "" for text in texts])
            sequences = prompt_tokens.strip_prompt(prompted_sequences).truncate_sequences(max_tokens)
            sentence_keys = hash_sequences(
                torch.from_numpy(sequences.ids),
                torch.from_numpy(sequences.token_offsets),
                torch.from_numpy(sequences.sequence_indices),
                len(sequences),
            )
            key_chunks.append(sentence_keys.numpy())
            truncated_counts.append(int(is_truncated.sum()))
            return sequences

        chunks = dataset.select_columns(column_name).with_format(None).iter(_TOKENIZATION_CHUNK_SIZE)
        chunk_count = math.ceil(len(dataset) / _TOKENIZATION_CHUNK_SIZE)
        progress_bar = tqdm(chunks, desc="Tokenizing", total=chunk_count, leave=False, delay=3)
        all_sequences = concatenate_on_disk(map(tokenize_chunk, progress_bar))
        return cls(all_sequences, np.concatenate(key_chunks), prompt_tokens, sum(truncated_counts))


def get_column_prompts(dataset: Dataset, prompts: str | Mapping[str, str] | None = None) -> dict[str, str]:
    """Resolve the `prompts` training argument.

    Args:
        dataset: The training dataset.
        prompts: One prompt for all columns, prompts by column name, or None.

    Returns:
        The prompt of each column other than the label, in column order. It is "" for a column without one.
    """
    label_column = next((name for name in LABEL_COLUMNS if name in dataset.column_names), None)
    text_columns = [name for name in dataset.column_names if name != label_column]
    if isinstance(prompts, str):
        return dict.fromkeys(text_columns, prompts)
    prompts = prompts or {}
    return {name: prompts.get(name) or "" for name in text_columns}


class TokenCollator:
    """Tokenizes a dataset once, and concatenates all views of the requested rows into one model input.

    Args:
        model: A model that starts with a text encoder.
        dataset: Columns of anchors, then optionally positives and negatives, and an optional label column.
        views: How the views after the first are made.
        max_length: The maximum tokens of a text, with its special tokens. A prompt or a template does not count
            toward this limit, and is never augmented.
        prompts: The `prompts` training argument.

    Attributes:
        text_count: The number of texts that are not empty.
        truncated_count: The number of texts that were truncated.
    """

    def __init__(
        self,
        model: SentenceTransformer,
        dataset: Dataset,
        views: ViewKind,
        max_length: int,
        prompts: str | Mapping[str, str] | None = None,
    ) -> None:
        tokenizer = model.tokenizer
        column_prompts = get_column_prompts(dataset, prompts)
        label_column = next((name for name in dataset.column_names if name not in column_prompts), None)
        self.labels = None
        if label_column is not None:
            self.labels = dataset.with_format("torch", columns=[label_column])[:][label_column]
        pooling = find_module(model, SimCSEPooling)
        self.uses_template = pooling is not None and pooling.mode == "mask"
        frame = TokenFrame.from_tokenizer(tokenizer)

        self.columns = []
        max_sequence_length = get_max_sequence_length(model[0])
        for index, (name, prompt) in enumerate(column_prompts.items()):
            prompt_length = len(PromptTokens.from_prompt(tokenizer, prompt).ids)
            available_tokens = max_sequence_length - len(frame) - prompt_length
            if available_tokens < 1:
                raise SimCSEError(
                    f"the prompt of column {name!r} has {prompt_length} tokens, which leaves none for the text "
                    f"within max_seq_length={max_sequence_length}; shorten the prompt"
                )
            max_tokens = min(max_length - SPECIAL_TOKEN_COUNT, available_tokens)
            column = TokenizedColumn.from_dataset(tokenizer, dataset, name, prompt, max_tokens, allow_none=index > 1)
            self.columns.append(column)
        self.truncated_count = sum(column.truncated_count for column in self.columns)
        self.text_count = sum(np.count_nonzero(column.sequences.lengths) for column in self.columns)
        if len(column_prompts) == 1 and views != "same-mask":
            self.columns.append(self.columns[0])

        self.augmenter = None
        if views.startswith("altered"):
            preserve_order = views == "altered-in-order"
            self.augmenter = TokenAugmenter.fit(self.columns[1].sequences, tokenizer, preserve_order=preserve_order)
        augmented_frame = build_augmented_frame(tokenizer) if self.uses_template else frame
        self.frames = []
        for index, column in enumerate(self.columns):
            prefix = frame.prefix if index == 0 else augmented_frame.prefix
            self.frames.append(TokenFrame(prefix + column.prompt.ids, frame.suffix))

        self.layout = BatchLayout.from_model(model)
        embedding_row_count = count_embedding_rows(model[0])
        for column, column_frame in zip(self.columns, self.frames, strict=True):
            require_embedding_rows(column.sequences.ids, tokenizer, embedding_row_count)
            require_embedding_rows(np.array(column_frame.prefix + column_frame.suffix), tokenizer, embedding_row_count)

    @property
    def supports_plain_path(self) -> bool:
        """Whether the stock model can read the batches. Its pooling excludes a single prompt length."""
        return self.layout.includes_prompt or len({column.prompt.length for column in self.columns}) == 1

    def __call__(self, row_indices: np.ndarray, rng: np.random.Generator) -> Batch:
        """Build one padded batch.

        Args:
            row_indices: The dataset rows [batch_size].
            rng: The source of randomness for augmentation.

        Returns:
            The model inputs of all views, one view after another, with `sentence_keys` [views, batch_size] and
            `label` if the dataset has one. With a template, each view then follows again without its text tokens.
        """
        views = self._build_views(row_indices, rng)
        prompt_lengths = [column.prompt.length for column in self.columns]
        if self.uses_template:
            views += [_extract_template(view, frame) for view, frame in zip(views, self.frames, strict=True)]
            prompt_lengths *= 2
        sequences = TokenSequences.concatenate_chunks(views)

        batch = self.layout.pad_batch(sequences)
        if not self.layout.includes_prompt:
            batch["prompt_length"] = torch.from_numpy(np.repeat(prompt_lengths, len(row_indices)))
        sentence_keys = np.array([column.sentence_keys[row_indices] for column in self.columns])
        batch["sentence_keys"] = torch.from_numpy(sentence_keys)
        if self.labels is not None:
            batch["label"] = self.labels[row_indices]
        return batch

    def _build_views(self, row_indices: np.ndarray, rng: np.random.Generator) -> list[TokenSequences]:
        views: list[TokenSequences] = []
        for index, (column, frame) in enumerate(zip(self.columns, self.frames, strict=True)):
            if index > 0 and self.augmenter:
                augmented_sequences = self.augmenter(column.sequences.select_sequences(row_indices), rng)
                view = shift_positions(frame.wrap_sequences(augmented_sequences), rng)
            elif index > 0 and column is self.columns[0] and not self.uses_template:
                view = views[0]
            else:
                view = frame.wrap_sequences(column.sequences.select_sequences(row_indices))
            views.append(view)
        return views


def _extract_template(view: TokenSequences, frame: TokenFrame) -> TokenSequences:
    """Remove the text's tokens from each sequence. The template's tokens keep their position ids."""
    positioned_view = TokenSequences(view.ids, view.lengths, view.position_ids)
    return positioned_view.filter_tokens(frame.build_frame_mask(view))
