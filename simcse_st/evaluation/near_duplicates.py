"""Near-duplicate detection by SimHash (Charikar, 2002), from signatures that hold no text.

Run directories store signatures, so a change to the normalization, the n-grams or the projection is a format change.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from scipy.sparse.csgraph import connected_components

SIGNATURE_BITS = 512
MIN_COSINE = 0.65  # between the weighted n-gram counts of two near-duplicates

_NGRAM_BYTES = 5  # in UTF-8, so that scripts with fewer characters per word get shorter n-grams
_MAX_TEXT_CHARACTERS = 4000
_FREQUENCY_SAMPLE_SIZE = 5000
# An n-gram in more texts than both of these is boilerplate, such as a greeting or a disclaimer, and is down-weighted.
_COMMON_NGRAM_FRACTION = 0.05
_COMMON_NGRAM_COUNT = 10
_UNIQUE_NGRAM_WEIGHT = 0.4  # copies of one text differ by n-grams that occur once: typos, names and codes
_MAX_CHAINED_GROUP_SIZE = 32
_BLOCK_SIZE = 4096
_IDENTIFIER_PATTERN = r"[a-z0-9_.+-]+@[a-z0-9.-]+|https?://[!-~]+|[a-z0-9_-]*\p{Nd}[a-z0-9_-]*"
# Two signatures differ in a fraction of their bits equal to the angle between the n-gram vectors divided by pi.
_MIN_DOT_PRODUCT = SIGNATURE_BITS * (1 - 2 * np.arccos(MIN_COSINE) / np.pi)


@dataclass(frozen=True)
class SignatureHasher:
    """Computes signatures under n-gram weights that were fitted to one corpus.

    Attributes:
        shared_ngrams: The hashes of the n-grams that occur in several texts of the corpus.
        shared_weights: The weight of each of `shared_ngrams`.
    """

    shared_ngrams: np.ndarray
    shared_weights: np.ndarray

    @classmethod
    def fit(cls, texts: Sequence[str]) -> Self:
        """Fit the weights to an evenly spaced sample of `texts`."""
        sample = texts[:: max(1, len(texts) // _FREQUENCY_SAMPLE_SIZE)]
        text_indices, ngram_hashes = _hash_ngrams(sample)
        text_ngram_keys = np.unique(text_indices.astype(np.uint64) << np.uint64(32) | ngram_hashes)
        ngrams, text_counts = np.unique(text_ngram_keys.astype(np.uint32), return_counts=True)
        max_rare_count = max(_COMMON_NGRAM_COUNT, _COMMON_NGRAM_FRACTION * len(sample))
        is_shared = text_counts > 1
        weights = np.sqrt(max_rare_count / text_counts[is_shared]).clip(max=1)
        return cls(ngrams[is_shared], weights.astype(np.float32))

    def compute_signatures(self, texts: Sequence[str]) -> np.ndarray:
        """Return the signatures of `texts` as packed bits, of shape [text_count, SIGNATURE_BITS // 8]."""
        signatures = np.empty((len(texts), SIGNATURE_BITS // 8), np.uint8)
        for start in range(0, len(texts), _BLOCK_SIZE):
            block = texts[start : start + _BLOCK_SIZE]
            text_indices, ngram_hashes = _hash_ngrams(block)
            # A signed count sketch comes first, so that the dense projection is small.
            signs = np.where(ngram_hashes >> 31, 1.0, -1.0)
            bucket_indices = text_indices * SIGNATURE_BITS + ngram_hashes % SIGNATURE_BITS
            signed_weights = signs * self._get_ngram_weights(ngram_hashes)
            sketches = np.bincount(bucket_indices, signed_weights, len(block) * SIGNATURE_BITS)
            projections = sketches.reshape(-1, SIGNATURE_BITS).astype(np.float32) @ _build_projection()
            signatures[start : start + len(block)] = np.packbits(projections > 0, axis=1)
        return signatures

    def _get_ngram_weights(self, ngram_hashes: np.ndarray) -> np.ndarray:
        indices = pc.index_in(pa.array(ngram_hashes), pa.array(self.shared_ngrams)).fill_null(-1)
        return np.append(self.shared_weights, np.float32(_UNIQUE_NGRAM_WEIGHT))[indices.to_numpy()]


@dataclass(frozen=True)
class SignatureSet:
    """The signatures of some texts, with the hasher that computed them."""

    hasher: SignatureHasher
    signatures: np.ndarray

    @classmethod
    def from_texts(cls, texts: Sequence[str], hasher: SignatureHasher | None = None) -> Self:
        """Hash `texts`, by default under weights that are fitted to them."""
        hasher = hasher or SignatureHasher.fit(texts)
        return cls(hasher, hasher.compute_signatures(texts))

    def match_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return a boolean mask of the `texts` that have a near-duplicate in this set."""
        is_matched = np.zeros(len(texts), bool)
        for text_indices, _ in _iter_near_duplicate_pairs(self.hasher.compute_signatures(texts), self.signatures):
            is_matched[text_indices] = True
        return is_matched


def group_near_duplicates(*columns: Sequence[str]) -> np.ndarray:
    """Group rows that are near-duplicates, directly or through other rows. The time is quadratic in the row count.

    Args:
        *columns: One text for each row. Two rows are near-duplicates if any two of their texts are.

    Returns:
        For each row, the index of the first row of its group.
    """
    row_count = len(columns[0])
    signatures = SignatureSet.from_texts(list(chain.from_iterable(columns))).signatures
    components = np.arange(row_count)
    first_neighbors = np.arange(row_count)
    for first_indices, second_indices in _iter_near_duplicate_pairs(signatures, signatures):
        row_indices = first_indices % row_count
        neighbor_indices = second_indices % row_count
        np.minimum.at(first_neighbors, row_indices, neighbor_indices)
        edges = (components[row_indices], components[neighbor_indices])
        graph = sparse.coo_array((np.ones(len(row_indices), bool), edges), shape=(row_count, row_count))
        _, merged_components = connected_components(graph, directed=False)
        components = merged_components[components]
    _, first_rows, components, component_sizes = np.unique(
        components, return_index=True, return_inverse=True, return_counts=True
    )
    # In a large corpus, chains of paraphrases join unrelated texts. In a large component, a row is
    # therefore linked only to its lowest-index neighbor.
    while (first_neighbors != first_neighbors[first_neighbors]).any():
        first_neighbors = first_neighbors[first_neighbors]
    is_small_component = component_sizes[components] <= _MAX_CHAINED_GROUP_SIZE
    return np.where(is_small_component, first_rows[components], first_neighbors)


def select_deduplication_columns(columns: Sequence[Sequence[Any]]) -> list[Sequence[str]]:
    """Choose the columns by which duplicate rows are detected.

    Args:
        columns: Non-empty columns of texts, images or vectors.

    Returns:
        The digests of the image and vector columns, or all `columns` if all are text.
    """
    non_text_columns = [column for column in columns if not isinstance(column[0], str)]
    if not non_text_columns:
        return list(columns)
    return [list(map(_compute_alphabetic_digest, column)) for column in non_text_columns]


def _compute_alphabetic_digest(item: Any) -> str:
    """Return a digest that has only letters, since normalization drops words that have digits."""
    digest = hashlib.blake2b(np.asarray(item).tobytes(), digest_size=32).digest()
    return "".join(chr(ord("a") + byte % 26) for byte in digest)


def _normalize_texts(texts: Sequence[str]) -> pa.Array:
    """Drop letter case, punctuation, and identifiers: reference numbers, dates, addresses and URLs."""
    truncated = pc.utf8_slice_codeunits(pa.array(texts, pa.large_string()), 0, _MAX_TEXT_CHARACTERS)
    lowercase = pc.utf8_lower(pc.utf8_normalize(truncated, "NFKC"))
    words = pc.replace_substring_regex(lowercase, rf"(?:{_IDENTIFIER_PATTERN}|[^\pL\pM\p{{So}}])+", " ")
    words = pc.utf8_trim_whitespace(words)
    return pc.if_else(pc.equal(pc.binary_length(words), 0), lowercase, words)


def _hash_ngrams(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each n-gram's text index and its 32-bit hash. Every text has at least one n-gram."""
    space = pa.scalar(" ", pa.large_string())
    no_separator = pa.scalar("", pa.large_string())
    delimited = pc.binary_join_element_wise(space, _normalize_texts(texts), space, no_separator)
    padded = pc.utf8_rpad(delimited, _NGRAM_BYTES)
    byte_counts = pc.binary_length(padded).to_numpy()
    text_bytes = np.frombuffer(padded.buffers()[2], np.uint8)[: byte_counts.sum()]
    text_indices = np.arange(len(texts)).repeat(byte_counts - _NGRAM_BYTES + 1)
    ngram_starts = np.arange(len(text_indices)) + text_indices * (_NGRAM_BYTES - 1)
    hashes = np.zeros(len(ngram_starts), np.uint64)
    for offset in range(_NGRAM_BYTES):
        hashes = (hashes ^ text_bytes[ngram_starts + offset]) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return text_indices, hashes.astype(np.uint32)


@cache
def _build_projection() -> np.ndarray:
    """Return a fixed random matrix, from SHAKE-128 because NumPy's random streams may change between releases."""
    random_bytes = hashlib.shake_128(b"simcse_st signatures").digest(2 * SIGNATURE_BITS**2)
    return np.frombuffer(random_bytes, "<i2").reshape(SIGNATURE_BITS, SIGNATURE_BITS).astype(np.float32)


def _iter_near_duplicate_pairs(
    first_signatures: np.ndarray, second_signatures: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the row indices of near-duplicate pairs of signatures, one block at a time."""
    for second_start in range(0, len(second_signatures), _BLOCK_SIZE):
        second_signs = _unpack_signs(second_signatures[second_start : second_start + _BLOCK_SIZE])
        for first_start in range(0, len(first_signatures), _BLOCK_SIZE):
            first_signs = _unpack_signs(first_signatures[first_start : first_start + _BLOCK_SIZE])
            rows, columns = np.nonzero(first_signs @ second_signs.T >= _MIN_DOT_PRODUCT)
            yield first_start + rows, second_start + columns


def _unpack_signs(signatures: np.ndarray) -> np.ndarray:
    return np.unpackbits(signatures, axis=1).astype(np.float32) * 2 - 1
