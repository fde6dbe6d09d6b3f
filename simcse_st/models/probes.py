"""Fixed inputs whose embeddings verify that a copy of a model is equivalent to the original.

Runs and indexes store these embeddings, so a change to the inputs changes their file formats.
"""

from typing import Any

import numpy as np
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Router

from simcse_st.errors import SimCSEError
from simcse_st.modules.towers import VectorInput

# These cover padding, an empty text, literal mask tokens and non-Latin scripts.
SHORT_PROBE_TEXTS = ["A man is playing a guitar.", "", "Fill in [MASK] or <mask>.", "Größe, 大小 и 🙂"]
LONG_PROBE_TEXT = "The river runs on. " * 150  # covers truncation
PROBE_TOLERANCE = 1e-4  # above fp32 rounding differences between machines, far below any change of weights or input


def compute_probe_embeddings(model: SentenceTransformer, *, include_long_text: bool = True) -> np.ndarray:
    """Encode the probe inputs with `SentenceTransformer.encode`.

    Args:
        model: Any model. If it starts with a `Router`, each tower encodes the probes of its modality.
        include_long_text: Whether to include `LONG_PROBE_TEXT`.

    Returns:
        L2-normalized embeddings of shape (probe_count, embedding_dimension).
    """
    towers = model[0].sub_modules.items() if isinstance(model[0], Router) else [(None, model)]
    embeddings = []
    for task, tower in towers:
        for batch in _build_probe_batches(tower[0], include_long_text=include_long_text):
            embeddings.append(model.encode(batch, normalize_embeddings=True, show_progress_bar=False, task=task))
    return np.concatenate(embeddings)


def _build_probe_batches(input_module: Any, *, include_long_text: bool) -> list[list[Any]]:
    if isinstance(input_module, VectorInput):
        return [[np.sin(np.arange(input_module.features)).tolist()]]
    if "text" not in input_module.modalities:
        return [[Image.radial_gradient("L").convert("RGB")]]
    return [SHORT_PROBE_TEXTS, [LONG_PROBE_TEXT]] if include_long_text else [SHORT_PROBE_TEXTS]


def compute_max_difference(actual: Any, expected: Any) -> float:
    """Return the maximum absolute difference between two arrays, or infinity if their shapes differ."""
    if np.shape(actual) != np.shape(expected):
        return np.inf
    return float(np.abs(np.subtract(actual, expected)).max())


def require_same_embeddings(model: SentenceTransformer, expected: list[list[float]], model_description: str) -> None:
    """Check that a model reproduces recorded probe embeddings.

    Args:
        model: The model to check.
        expected: The result of `compute_probe_embeddings` for the original model.
        model_description: The subject of the error message, such as "the export".

    Raises:
        SimCSEError: The difference exceeds `PROBE_TOLERANCE` or is NaN.
    """
    difference = compute_max_difference(compute_probe_embeddings(model), expected)
    if not difference <= PROBE_TOLERANCE:
        raise SimCSEError(
            f"{model_description} does not reproduce the trained model's embeddings "
            f"(max_difference={difference:.2g}, tolerance={PROBE_TOLERANCE:g})"
        )
