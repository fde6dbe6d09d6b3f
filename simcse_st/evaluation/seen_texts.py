"""Signatures of the texts in a model's training and dev data, for leakage detection.

Signatures allow a membership test, so they stay out of the model's directory and are never published. A run directory
holds them beside run.json. A copy in the user's cache, keyed by the weights, serves exports and Hub downloads.
"""

import hashlib
import os
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from simcse_st.errors import SimCSEError, summarize_error
from simcse_st.evaluation.near_duplicates import SignatureHasher, SignatureSet
from simcse_st.models.options import LoadOptions
from simcse_st.models.sources import find_run_directory, resolve_model_directory
from simcse_st.storage import hash_file, replace_atomically

SEEN_TEXTS_FILE_NAME = "training_texts.npz"
_ARRAYS_PER_SET = 3  # ngrams_N, weights_N and signatures_N


@dataclass(frozen=True)
class SeenTexts:
    """One signature set for each data set that a model, or any model that it was derived from, has seen."""

    signature_sets: tuple[SignatureSet, ...] = ()

    @classmethod
    def from_models(cls, models: Iterable[Any], options: LoadOptions) -> Self:
        """Collect the signatures of the texts that any of `models` has seen.

        Args:
            models: Each is a run directory, a model directory, a Hub id or a loaded model.
            options: The options with which `models` are resolved.

        Returns:
            The combined signatures. A model with no stored signatures contributes none.
        """
        paths = dict.fromkeys(_find_signature_file(model, options) for model in dict.fromkeys(models))
        signature_sets = []
        for path in paths:
            if path is not None:
                signature_sets += _read_signature_sets(path)
        return cls(tuple(signature_sets))

    def with_signature_sets(self, *signature_sets: SignatureSet) -> Self:
        """Return a copy that also holds `signature_sets`."""
        return type(self)((*self.signature_sets, *signature_sets))

    def match_rows(self, columns: Sequence[Sequence[str]]) -> np.ndarray:
        """Return a boolean mask of the rows that have a seen text, or a near-duplicate of one, in any column."""
        is_seen = np.zeros(len(columns[0]), bool)
        for signature_set in self.signature_sets:
            for column in columns:
                is_seen |= signature_set.match_texts(column)
        return is_seen

    def save(self, path: Path) -> None:
        """Write the signatures to `path` atomically, with mode 0600."""
        arrays: dict[str, Any] = {}
        for index, signature_set in enumerate(self.signature_sets):
            arrays[f"ngrams_{index}"] = signature_set.hasher.shared_ngrams
            arrays[f"weights_{index}"] = signature_set.hasher.shared_weights
            arrays[f"signatures_{index}"] = signature_set.signatures
        with replace_atomically(path) as temporary_path:
            temporary_path.touch(0o600)
            np.savez(temporary_path, **arrays)

    def save_to_cache(self, model_directory: Path) -> None:
        """Store the signatures in the user's cache, keyed by the digest of the weights in `model_directory`."""
        if self.signature_sets:
            self.save(_get_cache_path(model_directory))


def _find_signature_file(model: Any, options: LoadOptions) -> Path | None:
    if not isinstance(model, str | Path):
        # The config of a loaded model records the path that its encoder was loaded from.
        config = getattr(model[0], "config", None)
        model = getattr(config, "name_or_path", None)
        if not model or not Path(model, "config.json").is_file():
            return None
    run_directory = find_run_directory(model)
    if run_directory and (run_directory / SEEN_TEXTS_FILE_NAME).is_file():
        return run_directory / SEEN_TEXTS_FILE_NAME
    cache_path = _get_cache_path(resolve_model_directory(model, options))
    return cache_path if cache_path.is_file() else None


def _get_cache_path(model_directory: Path) -> Path:
    weight_files = [*model_directory.glob("*.safetensors"), *model_directory.glob("*[0-9]_*/*.safetensors")]
    file_digests = sorted(map(hash_file, weight_files))
    weights_digest = hashlib.sha256("".join(file_digests).encode()).hexdigest()
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache_directory / "simcse_st" / "training_texts" / f"{weights_digest}.npz"


def _read_signature_sets(path: Path) -> list[SignatureSet]:
    signature_sets = []
    try:
        with np.load(path) as arrays:
            for index in range(len(arrays) // _ARRAYS_PER_SET):
                hasher = SignatureHasher(arrays[f"ngrams_{index}"], arrays[f"weights_{index}"])
                signature_sets.append(SignatureSet(hasher, arrays[f"signatures_{index}"]))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise SimCSEError(
            f"signature file {path} is corrupt ({summarize_error(error)}): restore it from a copy of the run"
        ) from error
    return signature_sets
