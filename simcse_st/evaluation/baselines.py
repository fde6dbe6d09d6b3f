"""Baselines that a fine-tuned model is compared with: its base model, and character TF-IDF."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer
from sklearn.feature_extraction.text import TfidfVectorizer

from simcse_st.errors import SimCSEError
from simcse_st.evaluation.sts import ScoredPairs
from simcse_st.models.loading import ModelSource, load_base_model, load_model
from simcse_st.models.options import LoadOptions
from simcse_st.models.sources import compute_model_digest, find_run, find_run_directory, resolve_model_directory
from simcse_st.runs import Run, load_run

# These names are keys in the result of `evaluate`.
BASE_MODEL_NAME = "the starting model"
TFIDF_NAME = "character TF-IDF"


def compute_tfidf_cosines(pairs: ScoredPairs) -> np.ndarray:
    """Compute each pair's cosine similarity under TF-IDF of character 3- and 4-grams with sublinear term frequency.

    Args:
        pairs: The sentence pairs. The vectorizer is fitted to their sentences.

    Returns:
        Cosines of shape [pair_count], rounded so that pairs of identical sentences tie.
    """
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True)
    tfidf_matrix = vectorizer.fit_transform(pairs.sentences)
    first_indices, second_indices = pairs.sentence_indices
    products = tfidf_matrix[first_indices].multiply(tfidf_matrix[second_indices])
    return np.asarray(products.sum(1)).ravel().round(12)


def load_baseline_model(
    model: ModelSource, explicit_baseline: ModelSource | None, options: LoadOptions
) -> SentenceTransformer | None:
    """Load the model that `model` is compared with.

    Args:
        model: The evaluated model. If it is a run directory, the baseline gets the prompts of that run.
        explicit_baseline: The value of --before. If None, the run's base model is the baseline.
        options: Loading options, of which only the permissions apply.

    Returns:
        The baseline, or None if `explicit_baseline` is None and no base model can be found.
    """
    options = options.copy_permissions()
    run_directory = find_run_directory(model)
    if run_directory is None:
        return None if explicit_baseline is None else load_model(explicit_baseline, options)
    run = load_run(run_directory)
    source = _find_base_model(run, run_directory, options) if explicit_baseline is None else explicit_baseline
    if source is None:
        return None
    prompts: dict[str, Any] = {name: run.settings.get(name) for name in ("query_prompt", "document_prompt")}
    return load_base_model(source, replace(options, **prompts))


def load_baseline_models(
    models: dict[str, ModelSource], explicit_baseline: ModelSource | None, options: LoadOptions
) -> dict[str, SentenceTransformer]:
    """Load the distinct baselines of several models. Runs with the same base model and prompts share a baseline.

    Args:
        models: The evaluated models, by display name.
        explicit_baseline: The value of --before, which is then the only baseline.
        options: Loading options, of which only the permissions apply.

    Returns:
        The baselines that were found, by display name. The first is named BASE_MODEL_NAME.
    """
    baselines: dict[str, SentenceTransformer] = {}
    loaded_keys = set()
    for model_name, model in models.items():
        run = find_run(model) if explicit_baseline is None else None
        baseline_key = None
        if run is not None:
            baseline_key = (run.sources.get("base_model", run.base_model_id), *run.prompts.values())
        if baseline_key in loaded_keys:
            continue
        baseline = load_baseline_model(model, explicit_baseline, options)
        if baseline is not None:
            baseline_name = f"{BASE_MODEL_NAME} of {model_name}" if baselines else BASE_MODEL_NAME
            baselines[baseline_name] = baseline
            loaded_keys.add(baseline_key)
    return baselines


def require_base_model(run: Run, candidate: ModelSource, options: LoadOptions) -> None:
    """Check that `candidate` has the Hub revision or content digest that `run` recorded for its base model.

    Raises:
        SimCSEError: If the digest differs, or `candidate` is a loaded model, which has no digest.
    """
    recorded_digest = run.sources.get("base_model")
    if not isinstance(candidate, str | Path) or compute_model_digest(candidate, options) != recorded_digest:
        candidate_name = candidate if isinstance(candidate, str | Path) else "(a loaded model)"
        raise SimCSEError(
            f"--before {candidate_name} cannot be verified as the run's base model ({run.settings['base_model']}, "
            f"digest {recorded_digest or 'not recorded'}): pass that model, or omit --before or --record"
        )


def _find_base_model(run: Run, run_directory: Path, options: LoadOptions) -> Path | None:
    if run.towers:
        return None
    if run.base_model_id:
        revision = run.sources.get("base_model")  # a Hub model's recorded digest is its revision
        return resolve_model_directory(run.base_model_id, options.copy_permissions(revision))
    return _find_local_base_model(run, run_directory)


def _find_local_base_model(run: Run, run_directory: Path) -> Path | None:
    """Search the run's parent directory and the working directory by name and digest, since run.json has no path."""
    model_name = run.settings["base_model"]
    for candidate in (run_directory.parent / model_name, Path(model_name)):
        with suppress(SimCSEError):
            if candidate.is_dir() and compute_model_digest(candidate) == run.sources.get("base_model"):
                return candidate
    return None
