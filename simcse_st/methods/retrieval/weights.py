"""Changes to a retrieval model's weights outside training: a rotation before it, and an average after it."""

import logging

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense

from simcse_st.evaluation.retrieval import RetrievalEvaluator

log = logging.getLogger(__name__)

DEFAULT_BASE_WEIGHT = 0.5
_CANDIDATE_BASE_WEIGHTS = (0.0, 0.25, DEFAULT_BASE_WEIGHT, 0.75)
_ROTATION_SAMPLE_SIZE = 50_000


def build_principal_rotation(passage_embeddings: np.ndarray) -> Dense:
    """Return a frozen orthogonal layer that sorts the components by their energy over the corpus.

    It preserves every cosine and dot product, and makes each prefix of an embedding its best linear approximation.
    """
    sample = passage_embeddings[:: 1 + len(passage_embeddings) // _ROTATION_SAMPLE_SIZE].astype(np.float64)
    _, eigenvectors = np.linalg.eigh(sample.T @ sample)
    weight = torch.from_numpy(eigenvectors.T[::-1].astype(np.float32))
    return Dense(*weight.shape, bias=False, activation_function=None, init_weight=weight).requires_grad_(False)


def average_with_base_model(
    model: SentenceTransformer,
    base_model: SentenceTransformer,
    base_weight: float | None,
    evaluator: RetrievalEvaluator | None,
) -> float:
    """Replace the weights of `model` with a weighted mean of them and those of `base_model` (WiSE-FT).

    Args:
        model: The trained model, with any adapter merged.
        base_model: The same modules before training.
        base_weight: The weight of `base_model`, or None to select it.
        evaluator: The validation set. A candidate replaces the default only if it is better by a standard error.

    Returns:
        The weight that `base_model` got.
    """
    trained_parameters = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    base_parameters = dict(base_model.named_parameters())

    @torch.no_grad()
    def load_average(weight: float) -> None:
        for name, parameter in model.named_parameters():
            parameter.copy_(trained_parameters[name].lerp(base_parameters[name].to(parameter), weight))

    if base_weight is None and evaluator is not None:
        scores = {}
        for weight in _CANDIDATE_BASE_WEIGHTS:
            load_average(weight)
            scores[weight] = evaluator.compute_selection_scores(model)
        summary = ", ".join(f"{values.mean():.2f} at {weight}" for weight, values in scores.items())
        log.info("Validation score by base weight: %s.", summary)
        best_weight = max(scores, key=lambda weight: scores[weight].mean())
        gains = scores[best_weight] - scores[DEFAULT_BASE_WEIGHT]
        if gains.mean() > gains.std() / np.sqrt(len(gains)):
            base_weight = best_weight
    base_weight = DEFAULT_BASE_WEIGHT if base_weight is None else base_weight
    load_average(base_weight)
    return base_weight
