"""The stages of one run, in order: validate, read data, train, export, score, record and publish."""

import dataclasses
import logging
import shlex
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers import set_seed
from transformers.integrations import get_available_reporting_integrations

from simcse_st.errors import SimCSEError
from simcse_st.methods.interface import RunData, TrainingMethod, TrainingPlan, TrainingTask
from simcse_st.models.options import LoadOptions
from simcse_st.models.sources import resolve_model_directory
from simcse_st.pipeline.devices import create_process_state
from simcse_st.pipeline.finalization import export_and_evaluate_model
from simcse_st.pipeline.fitting import TrainingSummary, train_task
from simcse_st.pipeline.identity import build_identity, build_recorded_identity, require_same_identity
from simcse_st.pipeline.leakage import collect_seen_texts, remove_leakage
from simcse_st.pipeline.provenance import build_repeat_command, compute_model_digests, get_redacted_settings
from simcse_st.pipeline.resource_errors import translate_resource_errors
from simcse_st.pipeline.run_directory import RunDirectory, choose_run_directory
from simcse_st.publishing.card_context import build_card_sections
from simcse_st.publishing.card_sections import CardSections
from simcse_st.publishing.model_card import read_card_template, validate_card_template
from simcse_st.publishing.repository import check_repository_name, check_token
from simcse_st.publishing.upload import PublishResult, check_push_to_hub, publish_run
from simcse_st.recipes import Recipe, format_flag, resolve_method_class
from simcse_st.runs import SPLIT_VERSION, Run, is_finished, load_run
from simcse_st.storage import lock_directory

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """A finished run.

    Attributes:
        folder: The run directory.
        run: The run record, as stored in run.json.
        release: The result of --push-to-hub, if the model was pushed.
    """

    folder: Path
    run: Run
    publish_result: PublishResult | None = None

    @property
    def card_sections(self) -> CardSections:
        """The sections of the model card that the run's method provides."""
        return build_card_sections(self.run)

    @property
    def model_path(self) -> str:
        """The directory of the exported model, to pass to `SentenceTransformer`."""
        return str(resolve_model_directory(self.folder))


def run_recipe(recipe: Recipe) -> TrainingResult:
    """Train, export and score a model, and push it if `recipe.push_to_hub` is set.

    Under torchrun every process must call this, and each receives the same record.

    Raises:
        SimCSEError: If the settings, the data or the run directory are unusable, or memory or disk space runs out.
    """
    _validate_output_settings(recipe)
    process_state = create_process_state(recipe.device)
    _validate_device_settings(recipe, process_state)
    run_directory = RunDirectory(_broadcast_from_main_process(choose_run_directory(recipe)))
    if process_state.is_main_process:
        run_directory.require_writable_output(recipe)

    split_version = run_directory.read_split_version() if recipe.resume and not recipe.overwrite else SPLIT_VERSION
    method: TrainingMethod[Any] = resolve_method_class(recipe.name)(recipe, split_version)
    with translate_resource_errors(run_directory.path, recipe), ExitStack() as exit_stack:
        data = remove_leakage(method.read_data(), method.inherited_texts, split_version)
        if process_state.is_main_process:
            exit_stack.enter_context(lock_directory(run_directory.path))
            run_directory.require_writable_output(
                recipe
            )  # Another run may have finished here before the lock was acquired.
            if recipe.push_to_hub:
                check_push_to_hub(recipe, run_directory.path)
        main_process_run = _execute_run(method, data, run_directory, process_state)
    run = _broadcast_from_main_process(main_process_run)
    publish_result = _push_to_hub(recipe, run, run_directory.path) if process_state.is_main_process else None
    return TrainingResult(run_directory.path, run, publish_result)


def _validate_output_settings(recipe: Recipe) -> None:
    """Fail before training on the settings that are not used until later."""
    if recipe.card_template:
        validate_card_template(read_card_template(recipe.card_template), recipe.name, get_redacted_settings(recipe))
    missing_integrations = set(recipe.report_to) - {*get_available_reporting_integrations(), "none"}
    if missing_integrations:
        raise SimCSEError(
            f"--report-to {min(missing_integrations)} is not an installed integration: install it, or check the name"
        )
    if recipe.push_to_hub:
        check_repository_name(recipe.push_to_hub)
        check_token()


def _validate_device_settings(recipe: Recipe, process_state: PartialState) -> None:
    process_count = process_state.num_processes
    if recipe.batch_size % process_count:
        raise SimCSEError(f"--batch-size {recipe.batch_size} must be a multiple of the process count, {process_count}")
    device_type = process_state.device.type
    if recipe.precision == "fp16" and device_type != "cuda":
        raise SimCSEError(f"--precision fp16 requires a CUDA device, not {device_type}: pass --precision auto")


def _execute_run(
    method: TrainingMethod[Any], data: RunData, run_directory: RunDirectory, process_state: PartialState
) -> Run | None:
    """Train and commit the run, unless it is already finished. Only the main process returns the record."""
    process_count = process_state.num_processes
    command = build_repeat_command(method.recipe)  # Built first, so that it omits the defaults that depend on the data.
    method.recipe = _resolve_recipe(method, data, process_count)
    recipe = method.recipe
    source_digests = compute_model_digests(recipe) | data.sources
    data_infos = {
        "train": data.train.info,
        "dev": data.dev.info if data.dev else None,
        "test": data.test.info if data.test else None,
    }
    identity = build_identity(recipe.name, get_redacted_settings(recipe), data_infos, source_digests, process_count)
    if _broadcast_from_main_process(is_finished(run_directory.path) and not recipe.overwrite):
        return _load_finished_run(run_directory, identity) if process_state.is_main_process else None
    if process_state.is_main_process:
        run_directory.begin_run(identity, method.split_version, resume=recipe.resume)
    process_state.wait_for_everyone()

    task, summary = _train_model(method, data, run_directory, process_state)
    if not process_state.is_main_process:
        return None
    record_fields = dataclasses.asdict(summary) | {
        "command": command,
        "sources": source_digests,
        "processes": process_count,
        "split_version": method.split_version,
    }
    record_fields |= method.finalize_model(task, data)
    run = export_and_evaluate_model(method, data, task, record_fields, run_directory.export_directory)
    seen_texts = method.inherited_texts
    if not run.kept_start:
        seen_texts = collect_seen_texts(data, task.dataset, seen_texts)
        seen_texts.save_to_cache(run_directory.export_directory)
    run_directory.commit_run(run, seen_texts)
    return run


def _resolve_recipe(method: TrainingMethod[Any], data: RunData, process_count: int) -> Recipe:
    """Return the method's recipe with its data-dependent defaults, and a batch size that the data can fill."""
    recipe = method.resolve_defaults(data)
    row_count = len(data.train.table)
    min_row_count = 2 * process_count
    if row_count < min_row_count:
        raise SimCSEError(
            f"--train {data.train.info.name} has {row_count} usable rows; in-batch negatives require at least "
            f"{min_row_count}"
        )
    if row_count < recipe.batch_size:
        recipe = dataclasses.replace(recipe, batch_size=row_count - row_count % process_count)
        log.info("There are only %d training rows, so --batch-size is reduced to %d.", row_count, recipe.batch_size)
    return recipe


def _train_model(
    method: TrainingMethod[Any], data: RunData, run_directory: RunDirectory, process_state: PartialState
) -> tuple[TrainingTask, TrainingSummary]:
    recipe = method.recipe
    steps_per_epoch = len(data.train.table) // recipe.batch_size
    step_count = run_directory.read_planned_step_count() or recipe.compute_step_count(steps_per_epoch)
    plan = TrainingPlan(step_count, str(process_state.device), run_directory.scratch_directory, run_recipe)
    build_task = partial(method.build_task, data, plan)
    set_seed(recipe.seed)  # Building the task initializes any head's weights.
    task = build_task()
    log.info(
        "Training %s for %d steps with batch size %d on %s; %s.",
        recipe.name,
        step_count,
        recipe.batch_size,
        plan.device,
        f"the validation set {data.dev.info.name} selects the checkpoint" if data.dev else "the last step is exported",
    )
    return train_task(recipe, task, build_task, data.dev, run_directory, step_count, process_state.num_processes)


def _load_finished_run(run_directory: RunDirectory, identity: dict[str, Any]) -> Run:
    run = load_run(run_directory.path)
    require_same_identity(build_recorded_identity(run), identity, run_directory.path)
    log.info("%s is finished: there is nothing to resume.", run_directory.path)
    return run


def _push_to_hub(recipe: Recipe, run: Run, run_directory: Path) -> PublishResult | None:
    if not recipe.push_to_hub:
        return None
    if run.kept_start or run.is_worse:
        log.warning("Nothing is pushed to %s, since the run did not improve on the base model.", recipe.push_to_hub)
        return None
    options = LoadOptions(trust_remote_code=recipe.trust_remote_code)
    try:
        return publish_run(run_directory, recipe.push_to_hub, options, public=recipe.public)
    except SimCSEError as error:
        flags = [format_flag(name) for name in ("public", "trust_remote_code") if getattr(recipe, name)]
        retry_command = shlex.join(["simcse-st", "publish", str(run_directory), recipe.push_to_hub, *flags])
        raise SimCSEError(f"{error}. The run is finished; publish it with `{retry_command}`") from error


def _broadcast_from_main_process(value: Any) -> Any:
    return broadcast_object_list([value])[0]
