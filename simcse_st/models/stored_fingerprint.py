"""The fingerprint record in index.json. Reading it needs no torch; `fingerprint.py` computes and compares it."""

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

_CROSS_DEVICE_TOLERANCE = 1e-3  # allows for TF32 on a GPU; a different pooling or template far exceeds it


class StoredFingerprint(BaseModel):
    """The identity of a model by content.

    Attributes:
        weights: The SHA-256 digest of the parameters.
        tokenizer: The digest of each tokenizer's vocabulary, normalization and maximum sequence length.
        prompts: The digest of the prompts.
        probe_vectors: The embeddings of fixed inputs. They identify the modules, whose config format changes between
            sentence-transformers releases.
    """

    weights: str
    tokenizer: str
    prompts: str
    probe_vectors: list[list[float]]

    def has_probe_vectors(self, embeddings: ArrayLike) -> bool:
        """Return whether `embeddings` equal `probe_vectors`, up to the rounding of another device."""
        has_same_shape = np.shape(embeddings) == np.shape(self.probe_vectors)
        return has_same_shape and np.allclose(embeddings, self.probe_vectors, rtol=0, atol=_CROSS_DEVICE_TOLERANCE)

    def is_identical(self, other: "StoredFingerprint") -> bool:
        """Return whether every part matches `other`, without allowing for the digests of earlier releases."""
        digests_match = (self.weights, self.tokenizer, self.prompts) == (other.weights, other.tokenizer, other.prompts)
        return digests_match and self.has_probe_vectors(other.probe_vectors)
