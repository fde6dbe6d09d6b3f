"""Statistics of an embedding space. Alignment and uniformity are from Wang and Isola (2020)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from sentence_transformers import SimilarityFunction

from simcse_st.errors import SimCSEError
from simcse_st.similarity import normalize_embeddings

_MIN_POSITIVE_SCORE = 0.8 - 1e-6  # 4 of 5, with a tolerance for rounding
_BLOCK_SIZE = 1024  # a block of cosines fits the CPU cache, and memory use is not quadratic in the row count


@dataclass(frozen=True)
class CosineStatistics:
    """Statistics over all unordered pairs of embeddings.

    Attributes:
        uniformity: log mean exp(-2 d^2), where d is the Euclidean distance between two normalized embeddings.
        mean_cosine: The mean cosine similarity, a measure of anisotropy.
        min_cosine: The minimum cosine similarity, clamped to -1.
        max_cosine: The maximum cosine similarity, clamped to 1.
    """

    uniformity: float
    mean_cosine: float
    min_cosine: float
    max_cosine: float


def compute_paired_cosines(embeddings1: np.ndarray, embeddings2: np.ndarray) -> np.ndarray:
    """Return the float64 cosines [pair_count] between the matching rows of two [pair_count, embedding_dim] arrays."""
    normalized1 = normalize_embeddings(embeddings1.astype(np.float64))
    normalized2 = normalize_embeddings(embeddings2.astype(np.float64))
    cosines = np.einsum("ij,ij->i", normalized1, normalized2)
    return cosines.round(12)  # so that pairs of identical sentences tie


def compute_paired_similarities(embeddings1: np.ndarray, embeddings2: np.ndarray, similarity: str) -> np.ndarray:
    """Compute the similarity between the matching rows of two arrays.

    Args:
        embeddings1: The first embedding of each pair, of shape [pair_count, embedding_dim].
        embeddings2: The second embedding of each pair, of the same shape.
        similarity: A model's `similarity_fn_name`.

    Returns:
        Similarities in float64, of shape [pair_count].
    """
    if similarity == "cosine":
        return compute_paired_cosines(embeddings1, embeddings2)
    similarity_fn = SimilarityFunction.to_similarity_pairwise_fn(similarity)
    return similarity_fn(torch.from_numpy(embeddings1).double(), torch.from_numpy(embeddings2).double()).numpy()


def compute_alignment(cosines: np.ndarray, scores: np.ndarray) -> float | None:
    """Compute the mean squared distance between the normalized embeddings of positive pairs.

    Args:
        cosines: The cosine similarity of each pair, of shape [pair_count].
        scores: The reference score of each pair, in [0, 1]. A pair is positive from 0.8, which is 4 of 5.

    Returns:
        The alignment, or None if no pair is positive.
    """
    positive_cosines = cosines[scores >= _MIN_POSITIVE_SCORE]
    return float(np.mean(2 - 2 * positive_cosines)) if len(positive_cosines) else None


def compute_cosine_statistics(embeddings: np.ndarray) -> CosineStatistics:
    """Compute exact statistics over all pairs of rows of `embeddings`, of shape [row_count, embedding_dim]."""
    if len(embeddings) < 2:
        raise SimCSEError(f"geometry requires at least two distinct sentences, but sentence_count={len(embeddings)}")
    kernel_sum = 0.0
    cosine_sum = 0.0
    min_cosine = math.inf
    max_cosine = -math.inf
    for cosines in _iter_pairwise_cosines(embeddings):
        block_min, block_max = cosines.aminmax()
        min_cosine = min(min_cosine, float(block_min))
        max_cosine = max(max_cosine, float(block_max))
        cosine_sum += float(cosines.sum())
        kernel_sum += float(cosines.sub_(1).mul_(4).exp_().sum())  # -2 d^2 = 4 (cosine - 1)
    pair_count = math.comb(len(embeddings), 2)
    return CosineStatistics(
        uniformity=math.log(kernel_sum / pair_count),
        mean_cosine=cosine_sum / pair_count,
        min_cosine=max(min_cosine, -1.0),
        max_cosine=min(max_cosine, 1.0),
    )


def compute_cosine_histogram(embeddings: np.ndarray, bin_count: int = 100) -> np.ndarray:
    """Count the pairs of rows of `embeddings` whose cosine falls in each of `bin_count` equal bins over [-1, 1]."""
    block_histograms = [
        cosines.clamp_(-1, 1).histc(bin_count, -1, 1).double().numpy() for cosines in _iter_pairwise_cosines(embeddings)
    ]
    return np.sum(block_histograms, 0)


def compute_singular_spectrum(embeddings: np.ndarray) -> np.ndarray:
    """Compute the singular values of the normalized embeddings.

    Args:
        embeddings: An array of shape [row_count, embedding_dim].

    Returns:
        min(row_count, embedding_dim) values in descending order, divided by the largest.
    """
    row_count, embedding_dim = embeddings.shape
    gram_matrix = np.zeros((embedding_dim, embedding_dim))
    for start in range(0, row_count, _BLOCK_SIZE):
        block = normalize_embeddings(embeddings[start : start + _BLOCK_SIZE].astype(np.float64))
        gram_matrix += block.T @ block
    eigenvalues = np.linalg.eigvalsh(gram_matrix).clip(0)
    singular_values = np.sqrt(eigenvalues)[::-1][:row_count]
    return singular_values / singular_values[0]


def _iter_pairwise_cosines(embeddings: np.ndarray) -> Iterator[torch.Tensor]:
    """Yield the cosine of each unordered pair of rows, as one flat tensor for each block."""
    # The blocks are views, normalized on use: a normalized copy of all embeddings would double the memory.
    blocks = torch.from_numpy(np.asarray(embeddings, np.float32)).split(_BLOCK_SIZE)
    inverse_norms = [1 / block.norm(dim=1).clamp(min=1e-30) for block in blocks]
    for index, block in enumerate(blocks):
        normalized_block = block * inverse_norms[index][:, None]
        if len(block) > 1:
            upper_triangle = torch.ones(len(block), len(block), dtype=torch.bool).triu(1)
            yield (normalized_block @ normalized_block.T)[upper_triangle]
        for other_block, other_inverse_norms in zip(blocks[index + 1 :], inverse_norms[index + 1 :], strict=True):
            yield (normalized_block @ other_block.T).mul_(other_inverse_norms).flatten()
