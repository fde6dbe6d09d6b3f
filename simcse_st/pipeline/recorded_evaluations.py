"""`evaluate --record`: adding evaluation results to the record and the model card of a finished run."""

from typing import Any

from simcse_st.errors import SimCSEError
from simcse_st.evaluation.baselines import require_base_model
from simcse_st.evaluation.evaluator import EvaluationResult, EvaluationTask
from simcse_st.models.options import LoadOptions
from simcse_st.models.sources import find_run_directory
from simcse_st.pipeline.run_directory import RunDirectory
from simcse_st.runs import Split, load_run


def validate_evaluation_recording(
    model: Any, tasks: dict[str, EvaluationTask], baseline_model: Any, options: LoadOptions
) -> None:
    """Check that the results on `tasks` may be added to the record of a run.

    Args:
        model: The evaluated model, which must refer to a run directory.
        tasks: The evaluation tasks, by title.
        baseline_model: The model given as --before, or None. It must be the run's base model.
        options: The options for loading `baseline_model`.

    Raises:
        SimCSEError: If one of these conditions fails, or if a task's data trained the model or selected its checkpoint.
    """
    run_directory = find_run_directory(model)
    if run_directory is None or not tasks:
        raise SimCSEError("--record requires a run directory as the model, and labeled evaluation data")
    run = load_run(run_directory)
    if baseline_model is not None:
        require_base_model(run, baseline_model, options)
    # Text signatures do not cover benchmarks, or runs from releases that did not store them.
    seen_digests = {run.train_data.sha256, *run.sources.values()}
    if run.dev:
        seen_digests.add(run.dev.data.sha256)
    for task in tasks.values():
        if task.info.sha256 in seen_digests:
            raise SimCSEError(
                f"{task.info.name} is training or validation data of this model: --record requires unseen data"
            )


def add_evaluations(
    model: Any,
    tasks: dict[str, EvaluationTask],
    results: dict[str, EvaluationResult],
    baseline_results: dict[str, EvaluationResult] | None,
) -> None:
    """Add results to a run's record and card, replacing any earlier result on the same data.

    Args:
        model: A model that has passed `validate_evaluation_recording`.
        tasks: The evaluation tasks, by title.
        results: The results of `model`, by title.
        baseline_results: The results of the base model, by title, if it was evaluated.
    """
    run_directory = find_run_directory(model)
    assert run_directory is not None
    with RunDirectory(run_directory).edit_record() as run:
        splits_by_digest = {split.data.sha256: split for split in run.evaluations}
        for title, task in tasks.items():
            splits_by_digest[task.info.sha256] = Split(
                data=task.info,
                trained=results[title].score,
                start=baseline_results[title].score if baseline_results else None,
                difference=results[title].compute_difference(baseline_results[title]) if baseline_results else None,
            )
        if run.test:  # The record already holds the result on the run's test set.
            splits_by_digest.pop(run.test.data.sha256, None)
        run.evaluations = list(splits_by_digest.values())
