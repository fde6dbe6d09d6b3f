"""Measure the time, memory and recall of `deduplicate`'s search on synthetic embeddings, excluding encoding.

The rows form 1,000 topics. A tenth of them are noisy copies of other rows, at a cosine just above the threshold.

    python benchmarks/duplicates.py --row-count 1000000
"""

import argparse
import time

import numpy as np
from memory import get_peak_memory_gib

from simcse_st.retrieval.duplicates import find_originals
from simcse_st.similarity import normalize_embeddings

DIMENSION = 384
THRESHOLD = 0.95
COPY_NOISE_NORM = 0.29  # gives a cosine of 0.96


def create_embeddings(row_count: int, copy_count: int) -> np.ndarray:
    """Return embeddings whose last `copy_count` rows are copies of the first ones."""
    rng = np.random.default_rng(0)

    def sample_directions(count: int) -> np.ndarray:
        return normalize_embeddings(rng.standard_normal((count, DIMENSION), np.float32))

    topics = sample_directions(1000)
    embeddings = np.empty((row_count, DIMENSION), np.float32)
    for block in np.array_split(embeddings[:-copy_count], 100):
        block[:] = normalize_embeddings(rng.choice(topics, len(block)) + 2 * sample_directions(len(block)))
    copies = embeddings[:copy_count] + COPY_NOISE_NORM * sample_directions(copy_count)
    embeddings[-copy_count:] = normalize_embeddings(copies)
    return embeddings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row-count", type=int, default=1_000_000)
    row_count = parser.parse_args().row_count
    copy_count = row_count // 10
    embeddings = create_embeddings(row_count, copy_count)
    start = time.perf_counter()
    originals, _ = find_originals(embeddings, THRESHOLD)
    seconds = time.perf_counter() - start
    recall = np.mean(originals[-copy_count:] == np.arange(copy_count))
    false_match_count = np.sum(originals[:-copy_count] != np.arange(row_count - copy_count))
    print(f"{row_count:,} rows: {seconds:.0f} s, recall {recall:.2%}, {false_match_count} false matches")
    print(f"peak memory {get_peak_memory_gib():.2f} GiB, of which the embeddings are {embeddings.nbytes / 2**30:.2f}")


if __name__ == "__main__":
    main()
