"""Embeddings that cover the whole of a long text, where an encoder alone would truncate it."""

from collections.abc import Sequence

import numpy as np

from simcse_st.encoding.protocol import Encoder
from simcse_st.retrieval.chunking import TextChunker
from simcse_st.similarity import normalize_embeddings

_BATCH_SIZE = 8192


def embed_whole_texts(texts: Sequence[str], encoder: Encoder, chunker: TextChunker) -> np.ndarray:
    """Average the embeddings of each text's chunks, weighted by their lengths.

    Args:
        texts: At least one text.
        encoder: Encodes the chunks.
        chunker: Splits the texts that exceed the model's maximum length.

    Returns:
        Normalized embeddings of shape [text_count, dimension].
    """
    for start in range(0, len(texts), _BATCH_SIZE):
        chunks: list[str] = []
        first_chunk_indices = []
        for text in texts[start : start + _BATCH_SIZE]:
            first_chunk_indices.append(len(chunks))
            chunks += [text[slice(*span)] for span in chunker.compute_spans(text)]
        weights = np.fromiter(map(len, chunks), np.float32)[:, None]
        sums = np.add.reduceat(encoder(chunks, normalize=True) * weights, first_chunk_indices)
        if start == 0:
            embeddings = np.empty((len(texts), sums.shape[1]), np.float32)
        embeddings[start : start + _BATCH_SIZE] = normalize_embeddings(sums)
    return embeddings
