"""Division of many sequences into packed chunks of similar lengths, each of which is one pass through the encoder."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from simcse_st.packing.batch_layout import Batch, BatchLayout
from simcse_st.tokenization.sequences import TokenSequences

CPU_CHUNK_TOKEN_COUNT = 1024  # for two threads. A chunk's activations then stay in the cache.
MAX_PADDING_FACTOR = 3  # Pooling may pad a chunk's token embeddings to this multiple of the token budget.


def get_cpu_token_budget() -> int:
    """Return the tokens per chunk on a CPU. More threads need larger chunks."""
    return CPU_CHUNK_TOKEN_COUNT * min(8, max(1, torch.get_num_threads() // 2))


def pack_chunks(
    layout: BatchLayout,
    sequences: TokenSequences,
    prompt_lengths: np.ndarray | int,
    token_budget: float,
    *,
    static: bool = False,
) -> tuple[list[Batch], np.ndarray]:
    """Sort sequences by length, and pack them into chunks of about equal size.

    Args:
        layout: The model's layout.
        sequences: Sequences that include their special tokens.
        prompt_lengths: As in `BatchLayout.pack_batch`.
        token_budget: The maximum tokens of a chunk that has several sequences. It may be infinite.
        static: As in `BatchLayout.pack_batch`.

    Returns:
        The chunks, and each sequence's row [sequence_count] in the concatenated outputs of the chunks.
    """
    prompt_lengths = np.broadcast_to(prompt_lengths, len(sequences))
    output_indices = np.empty(len(sequences), np.int64)
    chunks = []
    output_count = 0
    for indices in _iter_chunk_indices(sequences.lengths, token_budget):
        chunk = layout.pack_batch(sequences.select_sequences(indices), prompt_lengths[indices], static=static)
        chunks.append(chunk)
        output_indices[indices] = output_count + np.arange(len(indices))
        output_count += len(chunk["token_slots"])
    return chunks, output_indices


def _iter_chunk_indices(lengths: np.ndarray, token_budget: float) -> Iterator[np.ndarray]:
    order = np.argsort(-lengths, kind="stable")
    sorted_lengths = np.maximum(lengths[order], 1)
    ends = sorted_lengths.cumsum()
    start = 0
    while start < len(order):
        longest = int(sorted_lengths[start])
        preceding_token_count = ends[start] - longest
        remaining_token_count = ends[-1] - preceding_token_count
        # A small last chunk would use the device poorly, so the remaining tokens are divided evenly.
        even_token_count = remaining_token_count / max(1, math.ceil(remaining_token_count / token_budget))
        token_limit = min(token_budget, even_token_count + longest)
        end = int(np.searchsorted(ends, preceding_token_count + token_limit, side="right"))
        sequence_count = max(1, int(min(end - start, MAX_PADDING_FACTOR * token_budget / longest)))
        yield order[start : start + sequence_count]
        start += sequence_count
