"""The last stage of a run: export the trained weights, verify and score the export, and build the record and card."""

import logging
import shutil
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Router

from simcse_st.errors import SimCSEError
from simcse_st.evaluation.evaluator import EvaluationResult, EvaluationTask
from simcse_st.methods.interface import RunData, TrainingMethod, TrainingTask
from simcse_st.models.loading import load_model
from simcse_st.models.probes import compute_probe_embeddings, require_same_embeddings
from simcse_st.pipeline import provenance
from simcse_st.publishing.export import save_stock_model
from simcse_st.publishing.model_card import read_card_template, render_card_files
from simcse_st.runs import Run, Split, Subset

log = logging.getLogger(__name__)

_STOCK_MODULE_PREFIXES = ("sentence_transformers.", "transformers.", "torch.")


def export_and_evaluate_model(
    method: TrainingMethod[Any],
    data: RunData,
    task: TrainingTask,
    record_fields: dict[str, Any],
    output_directory: Path,
) -> Run:
    """Export a trained model with its card, and score the export in fp32, as the stock loader reads it.

    If the trained model does not outperform the base model on the validation set, the base model is exported.

    Args:
        method: The method that trained the model.
        data: The training, validation and test data.
        task: The task whose model holds the best weights.
        record_fields: The fields of the run record that are already known, including `best_step`.
        output_directory: The directory to write the export to.

    Returns:
        The run record, which is not yet saved.
    """
    recipe = method.recipe
    device = task.model.device
    get_baseline = cache(partial(method.load_baseline, str(device)))
    evaluation_tasks = {name: value for name, value in (("dev", data.dev), ("test", data.test)) if value}
    baseline_results = {
        name: evaluation_task.evaluator.evaluate_model(get_baseline())
        for name, evaluation_task in evaluation_tasks.items()
    }

    results: dict[str, EvaluationResult] = {}
    best_step = record_fields["best_step"]
    if best_step:
        log.info("%s step %d.", "Exporting and scoring" if evaluation_tasks else "Exporting", best_step)
        trained_model = method.build_export_model(task)
        exported_model, probe_embeddings = _export_and_verify_model(trained_model, output_directory, method)
        if data.dev:
            results["dev"] = data.dev.evaluator.evaluate_model(exported_model.to(device))
            if method.can_keep_base_model and results["dev"].score.headline <= baseline_results["dev"].score.headline:
                best_step = 0
                shutil.rmtree(output_directory)
    if not best_step:
        log.warning("No checkpoint outperformed the base model on the validation set, so the base model is exported.")
        exported_model, probe_embeddings = _export_and_verify_model(get_baseline(), output_directory, method)
        results = baseline_results
    elif data.test:
        results["test"] = data.test.evaluator.evaluate_model(exported_model.to(device))

    splits = {
        name: _build_split_record(evaluation_task, results[name], baseline_results[name], data)
        for name, evaluation_task in evaluation_tasks.items()
    }
    spearman_by_split = {name: split.trained.values.get("spearman") for name, split in splits.items()}
    record = {
        "recipe": recipe.name,
        "settings": provenance.get_redacted_settings(recipe),
        "train_data": data.train.info,
        "train_rows": len(data.train.table),
        "rows_used": len(task.dataset),
        "dev_spearman": spearman_by_split.get("dev"),
        "test_spearman": spearman_by_split.get("test"),
        "dev": splits.get("dev"),
        "test": splits.get("test"),
        "base_model_id": provenance.get_hub_model_id(recipe.base_model),
        "hardware": provenance.describe_hardware(device),
        "versions": provenance.get_library_versions(),
        "card_template": recipe.card_template and read_card_template(recipe.card_template),
    }
    record |= _describe_export(exported_model, probe_embeddings)
    record |= record_fields
    record["best_step"] = best_step
    run = Run(**record)
    for file_name, content in _render_card_with_fallback(run).items():
        (output_directory / file_name).write_bytes(content)
    return run


def _export_and_verify_model(
    model: SentenceTransformer, output_directory: Path, method: TrainingMethod[Any]
) -> tuple[SentenceTransformer, np.ndarray]:
    """Return the export as the stock loader reads it, and the probe embeddings that it was verified to reproduce."""
    # Convolutions on a GPU round to TF32, which would make the comparison imprecise.
    probe_embeddings = compute_probe_embeddings(model.cpu())
    if not np.isfinite(probe_embeddings).all():
        raise SimCSEError(
            f"the trained weights are not finite: lower --learning-rate from {method.recipe.learning_rate:g}, "
            "or pass --precision fp32"
        )
    model_directory = save_stock_model(model, output_directory)
    exported_model = load_model(model_directory, method.load_options.copy_permissions(), device="cpu")
    require_same_embeddings(exported_model, probe_embeddings.tolist(), "the export")
    return exported_model, probe_embeddings


def _build_split_record(
    evaluation_task: EvaluationTask, result: EvaluationResult, baseline_result: EvaluationResult, data: RunData
) -> Split:
    sentences = evaluation_task.evaluator.sentences
    return Split(
        data=evaluation_task.info,
        trained=result.score,
        start=baseline_result.score,
        difference=result.compute_difference(baseline_result),
        reported=evaluation_task.reported,
        sentences=len(sentences),
        sentences_in_training=provenance.count_exact_matches(sentences, data.train.table),
        subsets=[
            Subset(
                description=description,
                trained=subset.score,
                start=baseline_result.subsets[description].score,
                difference=subset.compute_difference(baseline_result.subsets[description]),
            )
            for description, subset in result.subsets.items()
        ],
    )


def _describe_export(model: SentenceTransformer, probe_embeddings: np.ndarray) -> dict[str, Any]:
    max_seq_length = None if isinstance(model[0], Router) else model.max_seq_length
    is_stock_model = all(type(module).__module__.startswith(_STOCK_MODULE_PREFIXES) for module in model.modules())
    return {
        "dimension": probe_embeddings.shape[1],
        "max_seq_length": max_seq_length if isinstance(max_seq_length, int) else None,  # A static model has no limit.
        "similarity": model.similarity_fn_name,
        "prompts": {name: prompt for name, prompt in model.prompts.items() if prompt},
        "needs_remote_code": not is_stock_model,
        "probe_vectors": probe_embeddings.astype(np.float64).round(7).tolist(),
    }


def _render_card_with_fallback(run: Run) -> dict[str, bytes]:
    try:
        return render_card_files(run)
    except SimCSEError as error:  # An error in a branch of the user's template must not discard a trained model.
        log.warning("%s. The export uses the default model card; pass --card-template to `publish` to retry.", error)
        return render_card_files(run.model_copy(update={"card_template": None}))
