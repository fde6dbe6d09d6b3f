"""The life cycle of a run directory: start, checkpoint, resume and finish. It stays usable after a kill at any time."""

import dataclasses
import itertools
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from simcse_st.errors import SimCSEError
from simcse_st.evaluation.seen_texts import SEEN_TEXTS_FILE_NAME, SeenTexts
from simcse_st.methods.interface import PREPARED_DIRECTORY
from simcse_st.pipeline.file_recognition import (
    COMMIT_MARKER_NAME,
    IDENTITY_NAME,
    recognize_checkpoint_files,
    recognize_run_files,
)
from simcse_st.pipeline.identity import require_same_identity
from simcse_st.publishing.model_card import CARD_NAME, PLOT_NAME, render_card_files
from simcse_st.publishing.model_files import MODEL_PATTERNS, WEIGHTS_PATTERN
from simcse_st.recipes import Recipe
from simcse_st.runs import MODEL_DIRECTORY, RECORD_NAME, RUNS_DIRECTORY, SPLIT_VERSION, Run, is_finished, load_run
from simcse_st.storage import ManagedOutput, lock_directory, read_json, write_json

log = logging.getLogger(__name__)

_CHECKPOINT_PREFIX = "checkpoint-"
_RESULT_PATTERNS = (
    *(f"{MODEL_DIRECTORY}/{pattern}" for pattern in (*MODEL_PATTERNS, CARD_NAME, PLOT_NAME)),
    SEEN_TEXTS_FILE_NAME,
    RECORD_NAME,
)


def choose_run_directory(recipe: Recipe) -> Path:
    """Return --out, or else the first of runs/NAME, runs/NAME-2 and so on that is unfinished or may be overwritten."""
    if recipe.out:
        return Path(recipe.out)
    path = Path(RUNS_DIRECTORY, recipe.name)
    number = 1
    while is_finished(path) and not recipe.overwrite:
        number += 1
        path = Path(RUNS_DIRECTORY, f"{recipe.name}-{number}")
    return path


class RunDirectory:
    """Manages the two outputs of a run: the model with its record, and until those exist, the latest checkpoint.

    Only the process that holds the directory's lock may call the methods that write.

    Attributes:
        path: The run directory.
        checkpoints_directory: Holds identity.json and the latest committed checkpoint.
        scratch_directory: A hidden directory without user files, to which the Trainer and teacher runs write.
        export_directory: Holds the export until `commit_run` moves it into `path`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints_directory = path / "checkpoints"
        last_result_patterns = [WEIGHTS_PATTERN, RECORD_NAME]
        self._result_output = ManagedOutput(
            path,
            _RESULT_PATTERNS,
            last_result_patterns,
            recognize_files=partial(recognize_run_files, path),
            kind="a run",
        )
        # A commit marker is moved in after the checkpoint's other files, and before the previous checkpoint is removed.
        checkpoint_patterns = [
            IDENTITY_NAME,
            "checkpoint-*[0-9]/trainer_state.json",
            f"checkpoint-*[0-9]/{COMMIT_MARKER_NAME}",
        ]
        self._checkpoint_output = ManagedOutput(
            self.checkpoints_directory,
            checkpoint_patterns,
            recognize_files=partial(recognize_checkpoint_files, self.checkpoints_directory),
            kind="a run's checkpoints",
        )
        self.scratch_directory = self._checkpoint_output.metadata_directory / "scratch"
        self.export_directory = self.scratch_directory / "export"
        self._identity_path = self.checkpoints_directory / IDENTITY_NAME

    def require_writable_output(self, recipe: Recipe) -> None:
        """Check that running `recipe` here loses no data.

        Raises:
            SimCSEError: If the run would replace one of its inputs, a user's file, or another run without --overwrite.
        """
        self._result_output.finish_pending_swap()
        self._checkpoint_output.finish_pending_swap()
        if not recipe.overwrite and self._has_valid_record():
            if recipe.resume:
                return
            raise SimCSEError(f"{self.path} contains a finished run: choose another --out, or pass --overwrite")
        if self._has_foreign_model_directory():
            raise SimCSEError(
                f"{self.path / MODEL_DIRECTORY} exists and was not written by a run: move it, or choose another --out"
            )
        input_sources = _list_input_sources(recipe)
        for output in (self._result_output, self._checkpoint_output):
            dataclasses.replace(output, inputs=input_sources).require_writable_output()
        if self._has_resumable_state() and not recipe.resume and not recipe.overwrite:
            raise SimCSEError(f"{self.path} contains an unfinished run: pass --resume, or --overwrite to restart")

    def read_split_version(self) -> int:
        """Return the version of the data split that the run here used, or the current version if there is no run."""
        if self._has_valid_record():
            return load_run(self.path).split_version
        if self._has_resumable_state():
            return read_json(self._identity_path).get("split_version", 1)
        return SPLIT_VERSION

    def begin_run(self, identity: dict[str, Any], split_version: int, *, resume: bool) -> None:
        """Prepare the directory for training, and delete any incomplete checkpoint or export.

        Args:
            identity: The result of `build_identity`. A new run stores it, and a resumed run must match the stored one.
            split_version: The version of the data split, which a new run stores.
            resume: Whether to continue from existing checkpoints instead of discarding them.
        """
        identity = {"format_version": 1} | identity
        if resume and self._has_resumable_state():
            require_same_identity(read_json(self._identity_path), identity, self.path)
        else:
            self._clear_scratch_directory()
            with self._checkpoint_output.stage_files(check_conflicts=False) as staging_directory:
                write_json(staging_directory / IDENTITY_NAME, identity | {"split_version": split_version})
        for incomplete_directory in (self.export_directory, *self.scratch_directory.glob("checkpoint-*")):
            shutil.rmtree(incomplete_directory, ignore_errors=True)
        self.scratch_directory.mkdir(parents=True, exist_ok=True)
        latest_checkpoint = self.find_latest_checkpoint()
        if latest_checkpoint:
            log.info("Resuming from step %d.", _parse_checkpoint_step(latest_checkpoint))
        elif resume:
            log.info("There is no checkpoint to resume from in %s: starting at step 0.", self.path)

    def find_latest_checkpoint(self) -> Path | None:
        """Return the directory of the committed checkpoint with the highest step, if there is one."""
        marker_paths = self.checkpoints_directory.glob(f"checkpoint-*/{COMMIT_MARKER_NAME}")
        directories = [path.parent for path in marker_paths]
        numbered_directories = [path for path in directories if path.name.removeprefix(_CHECKPOINT_PREFIX).isdecimal()]
        return max(numbered_directories, key=_parse_checkpoint_step, default=None)

    def read_planned_step_count(self) -> int | None:
        """Return the total step count of the run to resume, which a release with another default may have started."""
        latest_checkpoint = self.find_latest_checkpoint()
        return read_json(latest_checkpoint / "trainer_state.json")["max_steps"] if latest_checkpoint else None

    def get_staged_checkpoint_path(self, step: int) -> Path:
        """Return the directory to which the Trainer writes the checkpoint of `step`."""
        return self.scratch_directory / f"{_CHECKPOINT_PREFIX}{step}"

    def commit_checkpoint(self, checkpoint_directory: Path, metadata: dict[str, Any]) -> None:
        """Replace the previous checkpoint with a staged one, and store `metadata` in its commit marker."""
        write_json(checkpoint_directory / COMMIT_MARKER_NAME, metadata)
        with self._checkpoint_output.stage_files(check_conflicts=False) as staging_directory:
            shutil.copyfile(self._identity_path, staging_directory / IDENTITY_NAME)
            checkpoint_directory.rename(staging_directory / checkpoint_directory.name)

    def read_checkpoint_metadata(self, checkpoint_directory: Path) -> dict[str, Any]:
        """Return the metadata that `commit_checkpoint` stored."""
        return read_json(checkpoint_directory / COMMIT_MARKER_NAME)

    def commit_run(self, run: Run, seen_texts: SeenTexts) -> None:
        """Move the export into the run directory, save `run` and `seen_texts`, and delete the checkpoints.

        At no time does the directory hold a record beside the model of another run.
        """
        with self._result_output.stage_files(check_conflicts=False) as staging_directory:
            shutil.move(self.export_directory, staging_directory / MODEL_DIRECTORY)
            seen_texts.save(staging_directory / SEEN_TEXTS_FILE_NAME)
            run.save(staging_directory)
        self._clear_scratch_directory()
        with self._checkpoint_output.stage_files(check_conflicts=False):
            pass  # Committing an empty staging directory deletes the last checkpoint.
        with suppress(OSError):  # The directory stays if it holds user files.
            self.checkpoints_directory.rmdir()

    @contextmanager
    def edit_record(self) -> Iterator[Run]:
        """Lock the directory and yield its run record. On exit, save the record and regenerate an unedited card."""
        load_run(self.path)  # Fails before a lock file is created in a directory that holds no run.
        with lock_directory(self.path):
            self._result_output.finish_pending_swap()
            run = load_run(self.path)
            yield run
            owned_files = self._result_output.list_owned_files()
            with self._result_output.stage_files(partial=True) as staging_directory:
                run.save(staging_directory)
                (staging_directory / MODEL_DIRECTORY).mkdir()
                for file_name, content in render_card_files(run).items():
                    relative_path = f"{MODEL_DIRECTORY}/{file_name}"
                    if relative_path in owned_files or not self._result_output.find_conflict(relative_path):
                        (staging_directory / relative_path).write_bytes(content)
                    else:
                        log.info("%s may have been edited, so it is not regenerated.", self.path / relative_path)

    def _has_valid_record(self) -> bool:
        if not is_finished(self.path):
            return False
        try:
            load_run(self.path)
        except SimCSEError:
            return False
        return True

    def _has_foreign_model_directory(self) -> bool:
        if is_finished(self.path) or self._result_output.list_owned_files():
            return False
        return any(self.path.glob(f"{MODEL_DIRECTORY}/[!.]*"))

    def _has_resumable_state(self) -> bool:
        """Return whether there is a checkpoint of the run or of a teacher, a finished teacher, or prepared data."""
        scratch_files = itertools.chain(
            self.scratch_directory.rglob(COMMIT_MARKER_NAME),
            self.scratch_directory.glob(f"*/{RECORD_NAME}"),
            self.scratch_directory.glob(f"{PREPARED_DIRECTORY}/[!.]*"),
        )
        return self._identity_path.is_file() and bool(self.find_latest_checkpoint() or any(scratch_files))

    def _clear_scratch_directory(self) -> None:
        # The rename is atomic, so a kill cannot leave a partly deleted teacher run to resume from.
        discarded_directory = self.scratch_directory.with_name("discarded")
        shutil.rmtree(discarded_directory, ignore_errors=True)
        if self.scratch_directory.exists():
            self.scratch_directory.rename(discarded_directory)
            shutil.rmtree(discarded_directory)


def _list_input_sources(recipe: Recipe) -> list[Any]:
    sources: list[Any] = []
    for name in recipe.list_source_fields():
        if name != "out":
            value = getattr(recipe, name)
            sources.extend(value if isinstance(value, tuple) else [value])
    return sources


def _parse_checkpoint_step(checkpoint_directory: Path) -> int:
    return int(checkpoint_directory.name.removeprefix(_CHECKPOINT_PREFIX))
