"""Identify a loaded model by content, so that a moved or re-saved copy has the same identity."""

import hashlib
import json
from collections import Counter
from typing import Any, Self

from pydantic import Field
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer

from simcse_st.models.digests import hash_parameters
from simcse_st.models.loading import get_position_range
from simcse_st.models.probes import PROBE_TOLERANCE, compute_max_difference, compute_probe_embeddings
from simcse_st.models.stored_fingerprint import StoredFingerprint

_TOKENIZER_PROBE_TEXT = " ".join(f"a{chr(code_point)}b" for code_point in range(32, 0x500))


class Fingerprint(StoredFingerprint):
    """The fingerprint of a loaded model, with the digests that earlier releases would have stored for it.

    Attributes:
        legacy_tokenizer: The tokenizer digest of release 0.1.0, if it differs. That release set RoBERTa's maximum
            sequence length to the size of its position table, which is two more than it can read.
        unmerged_weights: The weights digest of releases up to 0.4.1, which hashed an adapter and its base weights
            separately.
    """

    legacy_tokenizer: str = Field("", exclude=True)
    unmerged_weights: str = Field("", exclude=True)

    @classmethod
    def from_model(cls, model: SentenceTransformer) -> Self:
        """Hash the weights, tokenizers and prompts of `model`, and encode the probe inputs."""
        parameter_digests = sorted(hash_parameters(model))
        tokenizers = []
        legacy_tokenizers = []
        for module in model.modules():
            if isinstance(module, Transformer) and module.tokenizer is not None:
                vocabulary = sorted(module.tokenizer.get_vocab().items())
                token_ids = module.tokenizer.encode(_TOKENIZER_PROBE_TEXT, verbose=False)
                tokenizers.append([vocabulary, token_ids, module.max_seq_length])
                legacy_tokenizers.append([vocabulary, token_ids, _get_legacy_max_length(module)])
        prompts = sorted((name, prompt) for name, prompt in model.prompts.items() if prompt)
        return cls(
            weights=_hash_json(parameter_digests),
            unmerged_weights=_hash_unmerged_weights(model, parameter_digests),
            tokenizer=_hash_json(tokenizers),
            legacy_tokenizer="" if legacy_tokenizers == tokenizers else _hash_json(legacy_tokenizers),
            prompts=_hash_json([prompts, model.default_prompt_name]),
            probe_vectors=compute_probe_embeddings(model, include_long_text=False).astype(float).round(6).tolist(),
        )

    def matches_probe_embeddings(self, model: SentenceTransformer) -> bool:
        """Return whether `model` still computes these probe embeddings, which is cheaper than hashing it."""
        embeddings = compute_probe_embeddings(model, include_long_text=False)
        return compute_max_difference(embeddings, self.probe_vectors) <= PROBE_TOLERANCE

    def find_mismatch(self, other: "Fingerprint") -> str | None:
        """Return `find_fingerprint_mismatch` of this fingerprint, as the stored one, and `other`."""
        return find_fingerprint_mismatch(self, other)


def find_fingerprint_mismatch(stored: StoredFingerprint, loaded: Fingerprint) -> str | None:
    """Compare a stored fingerprint with that of a loaded model.

    Args:
        stored: A fingerprint that this or an earlier release wrote.
        loaded: The fingerprint of the loaded model.

    Returns:
        The first part that differs ("weights", "tokenizer or length", "prompts" or "modules"), or None.
    """
    if stored.weights not in (loaded.weights, loaded.unmerged_weights):
        return "weights"
    if stored.tokenizer not in (loaded.tokenizer, loaded.legacy_tokenizer):
        return "tokenizer or length"
    if stored.prompts != loaded.prompts:
        return "prompts"
    return None if stored.has_probe_vectors(loaded.probe_vectors) else "modules"


def _hash_unmerged_weights(model: SentenceTransformer, parameter_digests: list[str]) -> str:
    merged_modules = [module for module in model.modules() if "unmerged_digests" in vars(module)]
    if not merged_modules:
        return ""
    digest_counts = Counter(parameter_digests)
    for module in merged_modules:
        digest_counts.subtract(hash_parameters(module))
        digest_counts.update(vars(module)["unmerged_digests"])
    return _hash_json(sorted(digest_counts.elements()))


def _get_legacy_max_length(encoder: Transformer) -> int:
    positions = get_position_range(encoder)
    return positions.stop if encoder.max_seq_length == len(positions) else encoder.max_seq_length


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
