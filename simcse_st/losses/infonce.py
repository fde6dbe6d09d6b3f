"""InfoNCE, and the hash keys that identify duplicate sentences in a batch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

MISSING_KEY = 0  # the key of a hard negative that a row does not have


def compute_cosine_matrix(anchors: Tensor, candidates: Tensor) -> Tensor:
    """Compute cosine similarities [n, m] between `anchors` [n, d] and `candidates` [m, d], in fp32 under autocast."""
    with torch.autocast(anchors.device.type, enabled=False):
        return functional.normalize(anchors.float(), dim=1) @ functional.normalize(candidates.float(), dim=1).T


def build_diagonal_mask(logits: Tensor) -> Tensor:
    """Return a boolean mask with the shape and device of `logits` [n, m] that is true on the main diagonal."""
    return torch.eye(*logits.shape, dtype=torch.bool, device=logits.device)


def compute_info_nce(logits: Tensor, excluded_mask: Tensor | None = None) -> Tensor:
    """Compute the mean cross-entropy, where candidate i is the positive of anchor i.

    Args:
        logits: Scaled similarities [anchor_count, candidate_count].
        excluded_mask: A boolean mask of the same shape, true for candidates that must not count as negatives. Its
            diagonal is ignored.

    Returns:
        The scalar loss.
    """
    if excluded_mask is not None:
        logits = logits.masked_fill(excluded_mask & ~build_diagonal_mask(logits), -torch.inf)
    return functional.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def build_equality_mask(row_keys: Tensor, column_keys: Tensor) -> Tensor:
    """Return a boolean mask [n, m] that is true where `row_keys` [n] equal `column_keys` [m]."""
    return row_keys[:, None] == column_keys[None, :]


def hash_sequences(token_ids: Tensor, token_offsets: Tensor, sequence_indices: Tensor, sequence_count: int) -> Tensor:
    """Compute a 64-bit hash of each token sequence.

    Args:
        token_ids: The concatenated sequences [token_count].
        token_offsets: The index of each token within its sequence [token_count].
        sequence_indices: The index of each token's sequence [token_count].
        sequence_count: The number of sequences, including empty ones.

    Returns:
        int64 keys [sequence_count]. The key of an empty sequence is `MISSING_KEY`.
    """
    token_hashes = (token_ids.long() + 1) * 0x2545F4914F6CDD1D + token_offsets * 0x5851F42D4C957F2D
    token_hashes = (token_hashes ^ (token_hashes >> 29)) * 0x3C79AC492BA7B653
    token_hashes = token_hashes ^ (token_hashes >> 32)
    return token_hashes.new_zeros(sequence_count).index_add_(0, sequence_indices.long(), token_hashes)


def hash_features(features: dict[str, Any]) -> Tensor:
    """Apply `hash_sequences` to one column from the stock collator.

    Args:
        features: A padded batch, or a flattened one as used with flash-attn.

    Returns:
        int64 keys [batch_size].
    """
    input_ids = features["input_ids"]
    if "cu_seq_lens_q" in features:
        sequence_indices = features["seq_idx"][0].long()
        cu_seqlens = features["cu_seq_lens_q"]
        token_offsets = torch.arange(len(sequence_indices), device=input_ids.device) - cu_seqlens[sequence_indices]
        return hash_sequences(input_ids[0], token_offsets, sequence_indices, len(cu_seqlens) - 1)
    attention_mask = features["attention_mask"].bool()
    token_offsets = (attention_mask.cumsum(1) - 1)[attention_mask]
    sequence_indices = attention_mask.nonzero()[:, 0]
    return hash_sequences(input_ids[attention_mask], token_offsets, sequence_indices, len(input_ids))
