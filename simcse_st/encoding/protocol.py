"""The interface between embedding backends and their consumers. It imports no machine learning library."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from simcse_st.choices import Similarity


@runtime_checkable
class Encoder(Protocol):
    """Computes embeddings with a fixed model, prompt and precision. `BulkEncoder` is the PyTorch implementation."""

    def __call__(self, inputs: Sequence[Any], *, normalize: bool = False) -> np.ndarray:
        """Encode all inputs.

        Args:
            inputs: Texts or PIL images.
            normalize: Whether to scale each embedding to unit length.

        Returns:
            float32 embeddings of shape [input_count, dimension].
        """
        ...

    def stream(self, inputs: Sequence[Any], *, normalize: bool = False) -> Iterator[np.ndarray]:
        """Encode inputs in order, with bounded memory.

        Args:
            inputs: Texts or PIL images. Only their length, items and slices may be used.
            normalize: Whether to scale each embedding to unit length.

        Yields:
            float32 embeddings of shape [chunk_size, dimension].
        """
        ...


@runtime_checkable
class EmbeddingModel(Protocol):
    """A loaded model in any backend, which encodes in fp32.

    Attributes:
        similarity_fn_name: The model's similarity function.
    """

    similarity_fn_name: Similarity

    def create_encoder(self, *, role: str, are_images: bool = False) -> Encoder:
        """Return the encoder of images, or of texts whose `role` is "query" or "document"."""
        ...
