"""Token-level augmentation, which changes a sentence's length, positions and function words but not its meaning.

Two dropout views share all three, so an encoder learns to match on them. Every step operates on the token ids of
a whole batch. Token frequencies come from the corpus, so no language is assumed.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.random import Generator

from simcse_st.tokenization.bulk_tokenizer import tokenize_texts
from simcse_st.tokenization.sequences import TokenSequences

# A token's document frequency is the fraction of sentences that contain it.
MIN_COMMON_FREQUENCY = 0.15  # at or above this, a token may be deleted as a function word
MIN_FILLER_FREQUENCY = 0.05  # above this, a token may be inserted
FREQUENCY_SAMPLE_SIZE = 200_000  # sentences; enough to compare a frequency with the two thresholds

COMMON_DELETION_PROBABILITY = 0.4
RANDOM_DELETION_PROBABILITY = 0.05
PERIOD_DELETION_PROBABILITY = 0.5
ROTATION_PROBABILITY = 0.3
MAX_DUPLICATION_RATE = 0.32  # from ESimCSE (Wu et al., 2022)
MAX_FILLER_COUNT = 1
MAX_PUNCTUATION_COUNT = 4
MAX_POSITION_OFFSET = 24
PUNCTUATION_CHARACTERS = ",.;:!-"
PERIOD_CHARACTERS = ".。।۔"


@dataclass(frozen=True)
class TokenAugmenter:
    """Randomly deletes, rotates, inserts and duplicates tokens.

    Attributes:
        is_common: Boolean mask [vocabulary_size] of the tokens that are treated as function words.
        filler_ids: Ids of the frequent tokens that may be inserted.
        filler_probabilities: The sampling probability of each filler.
        punctuation_ids: Ids of the punctuation tokens that may be inserted.
        period_ids: Ids of the sentence-final tokens that may be deleted.
        preserve_order: Disables rotation and filler insertion, for a template that quotes the sentence.
    """

    is_common: np.ndarray
    filler_ids: np.ndarray
    filler_probabilities: np.ndarray
    punctuation_ids: np.ndarray
    period_ids: np.ndarray
    preserve_order: bool

    @classmethod
    def fit(cls, corpus: TokenSequences, tokenizer: Any, *, preserve_order: bool) -> Self:
        """Create an augmenter from the token frequencies of a corpus.

        Args:
            corpus: The training sentences, without special tokens.
            tokenizer: The fast tokenizer that produced `corpus`.
            preserve_order: Whether the augmentations keep the order of the tokens.
        """
        stride = -(-len(corpus) // FREQUENCY_SAMPLE_SIZE)
        sample = corpus.select_sequences(np.arange(0, len(corpus), stride))
        vocabulary_size = len(tokenizer)
        # Each (sentence, token) pair is encoded as one integer, so that a token counts once per sentence.
        unique_pairs = np.unique(sample.sequence_indices * vocabulary_size + sample.ids)
        frequencies = np.bincount(unique_pairs % vocabulary_size, minlength=vocabulary_size) / len(sample)
        filler_ids = np.setdiff1d(np.flatnonzero(frequencies > MIN_FILLER_FREQUENCY), tokenizer.all_special_ids)
        return cls(
            frequencies >= MIN_COMMON_FREQUENCY,
            filler_ids,
            frequencies[filler_ids] / frequencies[filler_ids].sum(),
            _find_punctuation_ids(tokenizer, PUNCTUATION_CHARACTERS),
            _find_punctuation_ids(tokenizer, PERIOD_CHARACTERS),
            preserve_order,
        )

    def __call__(self, batch: TokenSequences, rng: Generator) -> TokenSequences:
        """Return one augmented view of each sequence. Deletion never empties a sequence.

        Args:
            batch: Sequences without special tokens.
            rng: The only source of randomness, so equal seeds give equal views.
        """
        is_sampled = rng.random(len(batch.ids)) < COMMON_DELETION_PROBABILITY
        batch = _delete_tokens(batch, self.is_common[batch.ids] & is_sampled)
        batch = _delete_tokens(batch, rng.random(len(batch.ids)) < RANDOM_DELETION_PROBABILITY)
        if not self.preserve_order:
            batch = _rotate_sequences(batch, rng)
            batch = _insert_tokens(batch, MAX_FILLER_COUNT, self.filler_ids, self.filler_probabilities, rng)
        batch = _duplicate_tokens(batch, rng)
        batch = _delete_final_periods(batch, self.period_ids, rng)
        return _insert_tokens(batch, MAX_PUNCTUATION_COUNT, self.punctuation_ids, None, rng)


def shift_positions(sequences: TokenSequences, rng: Generator) -> TokenSequences:
    """Add one random offset per sequence to the position ids of every token but the first.

    Args:
        sequences: Sequences that include their special tokens.
        rng: Draws the offsets, from 0 to `MAX_POSITION_OFFSET` inclusive.

    Returns:
        The same token ids with explicit positions.
    """
    sequence_shifts = rng.integers(0, MAX_POSITION_OFFSET + 1, len(sequences))
    token_shifts = sequence_shifts[sequences.sequence_indices] * (sequences.token_offsets > 0)
    return TokenSequences(sequences.ids, sequences.lengths, sequences.token_offsets + token_shifts)


def _find_punctuation_ids(tokenizer: Any, characters: str) -> np.ndarray:
    sequences = tokenize_texts(tokenizer, list(characters), max_length=8)
    # SentencePiece emits a word boundary token first, so the character is the last token.
    last_indices = sequences.starts + sequences.lengths - 1
    last_ids = sequences.ids[last_indices[sequences.lengths > 0]]
    # A byte-level tokenizer may split a character, and a single byte of it is not punctuation.
    punctuation_ids = [token_id for token_id in last_ids if tokenizer.decode([token_id]).strip() in set(characters)]
    return np.array(punctuation_ids, np.int32)


def _delete_tokens(batch: TokenSequences, delete_mask: np.ndarray) -> TokenSequences:
    """Delete the masked tokens, except in sequences that would become empty."""
    remaining_lengths = batch.lengths - batch.count_tokens(delete_mask)
    if remaining_lengths.all():
        return TokenSequences(batch.ids[~delete_mask], remaining_lengths)
    would_be_empty = remaining_lengths == 0
    return batch.filter_tokens(~delete_mask | would_be_empty[batch.sequence_indices])


def _delete_final_periods(batch: TokenSequences, period_ids: np.ndarray, rng: Generator) -> TokenSequences:
    is_sampled = rng.random(len(batch)) < PERIOD_DELETION_PROBABILITY
    sampled_indices = (is_sampled & (batch.lengths > 1)).nonzero()[0]
    last_indices = batch.lengths.cumsum()[sampled_indices] - 1
    is_period = (batch.ids[last_indices, None] == period_ids).any(1)
    keep_mask = np.ones(len(batch.ids), bool)
    keep_mask[last_indices[is_period]] = False
    lengths = batch.lengths.copy()
    lengths[sampled_indices[is_period]] -= 1
    return TokenSequences(batch.ids[keep_mask], lengths)


def _rotate_sequences(batch: TokenSequences, rng: Generator) -> TokenSequences:
    shifts = rng.integers(1, np.maximum(batch.lengths, 2))
    is_rotated = rng.random(len(batch)) < ROTATION_PROBABILITY
    token_shifts = (shifts * is_rotated).repeat(batch.lengths)
    token_starts = batch.starts.repeat(batch.lengths)
    token_offsets = np.arange(len(token_starts)) - token_starts
    source_offsets = (token_offsets + token_shifts) % batch.lengths.repeat(batch.lengths)
    return TokenSequences(batch.ids[token_starts + source_offsets], batch.lengths)


def _insert_tokens(
    batch: TokenSequences, max_count: int, candidate_ids: np.ndarray, probabilities: np.ndarray | None, rng: Generator
) -> TokenSequences:
    """Insert 0 to `max_count` candidates into each sequence. They are sampled uniformly if `probabilities` is None."""
    if not len(candidate_ids):
        return batch
    counts = rng.integers(0, max_count + 1, len(batch))
    insertion_indices = batch.starts.repeat(counts) + rng.integers(0, batch.lengths.repeat(counts) + 1)
    # Equivalent to Generator.choice and np.insert, whose argument validation would stall the GPU at every step.
    if probabilities is None:
        candidate_indices = rng.integers(0, len(candidate_ids), len(insertion_indices))
    else:
        thresholds = probabilities.cumsum()[:-1]
        candidate_indices = thresholds.searchsorted(rng.random(len(insertion_indices)), side="right")
    order = np.concatenate([insertion_indices, np.arange(len(batch.ids))]).argsort(kind="stable")
    token_ids = np.concatenate([candidate_ids[candidate_indices], batch.ids])
    return TokenSequences(token_ids[order], batch.lengths + counts)


def _duplicate_tokens(batch: TokenSequences, rng: Generator) -> TokenSequences:
    max_counts = np.maximum(2, (MAX_DUPLICATION_RATE * batch.lengths).astype(int))
    counts = rng.integers(0, max_counts + 1)
    # Adding the sequence index to the sort key restricts the permutation to each sequence.
    permutation = (batch.sequence_indices + rng.random(len(batch.ids))).argsort()
    is_duplicated = permutation < (batch.starts + counts).repeat(batch.lengths)
    return TokenSequences(batch.ids.repeat(1 + is_duplicated), batch.lengths + np.minimum(counts, batch.lengths))
