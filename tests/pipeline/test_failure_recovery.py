"""Interrupted runs, conflicts over the run directory, and exhausted memory or disk space."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from factories import REPOSITORY_ROOT, SENTENCES, load_run_weights, read_directory_contents, run_python
from interruptions import raise_on_call

from simcse_st import SimCSEError, SimCSETrainer, load_run, train
from simcse_st.pipeline import callbacks
from simcse_st.pipeline.run_directory import RunDirectory
from simcse_st.recipes.finetuning import SimCSERecipe
from simcse_st.storage import lock_directory, outputs


@pytest.fixture
def interrupted_run_directory(fast_train_kwargs, tmp_path, monkeypatch):
    raise_on_call(monkeypatch, SimCSETrainer, "training_step", 4)
    with pytest.raises(KeyboardInterrupt):
        train(**fast_train_kwargs, save_seconds=0, out=tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def finished_run_directory(get_run, tmp_path):
    return shutil.copytree(get_run("unsup").folder, tmp_path / "run")


@pytest.mark.parametrize(
    ("recipe", "failing_save_number"),
    [
        ("robust", 4),
        ("prompt", 4),
        ("sup", 4),
        ("sbert", 4),
        ("distil", 8),  # A checkpoint of the second teacher.
        ("clip", 12),  # In a later epoch, after the first validation.
    ],
)
def test_resume_after_a_partial_checkpoint_equals_an_uninterrupted_run(
    get_run, toy_data_directory, encoder_paths, tmp_path, monkeypatch, recipe, failing_save_number
):
    expected = get_run(recipe)
    # The record holds the base name of each local path.
    paths_by_name = {path.name: path for path in toy_data_directory.iterdir()}
    paths_by_name |= {"toy-bert": encoder_paths["bert"], "toy-dinov2": encoder_paths["dinov2"]}
    settings = {
        name: paths_by_name.get(value, value) if isinstance(value, str) else value
        for name, value in expected.run.settings.items()
    }
    settings |= {"resume": True, "out": tmp_path}
    raise_on_call(monkeypatch, callbacks, "save_file", failing_save_number)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, **settings | {"save_seconds": 0})
    run = train(recipe, **settings).run
    assert torch.equal(load_run_weights(tmp_path), load_run_weights(expected.folder))
    assert run.dev_curve == expected.run.dev_curve
    assert run.model_extra == expected.run.model_extra


def test_resume_preserves_the_step_count_when_the_default_changes(get_run, fast_train_kwargs, tmp_path, monkeypatch):
    expected = get_run("robust")
    settings = fast_train_kwargs | {"max_steps": None}
    monkeypatch.setattr(SimCSERecipe, "compute_default_step_count", lambda *_: expected.run.steps)
    raise_on_call(monkeypatch, SimCSETrainer, "training_step", 4)
    with pytest.raises(KeyboardInterrupt):
        train("robust", **settings, save_seconds=0, out=tmp_path / "resumed")
    shutil.copytree(tmp_path / "resumed", tmp_path / "overwritten")

    monkeypatch.setattr(SimCSERecipe, "compute_default_step_count", lambda *_: 2)
    assert train("robust", **settings, resume=True, out=tmp_path / "resumed").run.steps == expected.run.steps
    assert torch.equal(load_run_weights(tmp_path / "resumed"), load_run_weights(expected.folder))
    assert train("robust", **settings, overwrite=True, out=tmp_path / "overwritten").run.steps == 2


def test_resume_after_signals_at_random_times_equals_an_uninterrupted_run():
    assert "3 kills" in run_python(REPOSITORY_ROOT / "tests/helpers/kill_and_resume.py", 3)


def test_resume_rejects_changed_data_or_settings(interrupted_run_directory, fast_train_kwargs, tmp_path):
    changed_path = tmp_path / "mine.txt"
    changed_path.write_text("\n".join(SENTENCES[1:201]))
    with pytest.raises(SimCSEError, match="--train has changed"):
        train(**fast_train_kwargs | {"train": changed_path}, resume=True, out=interrupted_run_directory)
    with pytest.raises(SimCSEError, match="--seed was 43"):
        train(**fast_train_kwargs, seed=1, resume=True, out=interrupted_run_directory)
    with pytest.raises(SimCSEError, match="unfinished run"):
        train(**fast_train_kwargs, out=interrupted_run_directory)
    assert train(**fast_train_kwargs, resume=True, out=interrupted_run_directory).run.steps == 6


def test_train_requires_overwrite_to_replace_a_finished_run(get_run, finished_run_directory, fast_train_kwargs):
    with pytest.raises(SimCSEError, match="contains a finished run"):
        train(**fast_train_kwargs, seed=1, out=finished_run_directory)
    assert train(**fast_train_kwargs, resume=True, out=finished_run_directory).run == get_run("unsup").run
    run = train(**fast_train_kwargs, seed=1, overwrite=True, out=finished_run_directory).run
    assert run.settings["seed"] == 1
    assert load_run(finished_run_directory).settings["seed"] == 1


@pytest.mark.parametrize("overwrite", [False, True])
def test_train_rejects_a_foreign_model_directory(fast_train_kwargs, tmp_path, overwrite):
    user_file = tmp_path / "model/thesis.txt"
    user_file.parent.mkdir()
    user_file.write_text("user content")
    with pytest.raises(SimCSEError, match="was not written by a run"):
        train(**fast_train_kwargs, overwrite=overwrite, out=tmp_path)
    assert user_file.read_text() == "user content"


def test_train_rejects_a_locked_directory(fast_train_kwargs, tmp_path):
    with lock_directory(tmp_path), pytest.raises(SimCSEError, match="another process"):
        train(**fast_train_kwargs, out=tmp_path)


def test_full_disk_preserves_the_previous_run(get_run, finished_run_directory, fast_train_kwargs, monkeypatch):
    expected = get_run("unsup")
    raise_on_call(monkeypatch, outputs, "fsync_file", 3, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    with pytest.raises(SimCSEError, match="disk is full"):
        train(**fast_train_kwargs, seed=1, overwrite=True, out=finished_run_directory)
    assert load_run(finished_run_directory) == expected.run
    assert torch.equal(load_run_weights(finished_run_directory), load_run_weights(expected.folder))


def test_out_of_memory_error_suggests_mini_batch_size(fast_train_kwargs, tmp_path, monkeypatch):
    raise_on_call(monkeypatch, SimCSETrainer, "training_step", 1, torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(SimCSEError, match="--mini-batch-size"):
        train(**fast_train_kwargs, out=tmp_path)
    assert train(**fast_train_kwargs, mini_batch_size=4, out=tmp_path).run.code_path == "packed"


@pytest.mark.parametrize("field_name", ["base_model", "teachers"])
@pytest.mark.parametrize("subdirectory", ["", "model"])
def test_train_does_not_overwrite_its_inputs(
    get_run, finished_run_directory, fast_train_kwargs, field_name, subdirectory
):
    model_path = finished_run_directory / subdirectory
    value = [model_path] if field_name == "teachers" else model_path
    with pytest.raises(SimCSEError, match="is an input"):
        train("distil", **fast_train_kwargs | {field_name: value}, overwrite=True, out=finished_run_directory)
    assert read_directory_contents(finished_run_directory) == read_directory_contents(get_run("unsup").folder)


def test_overwrite_without_a_ledger_backs_up_only_modified_files(get_run, fast_train_kwargs, tmp_path):
    stored_run_directory = REPOSITORY_ROOT / "tests/fixtures/stored/version-1/run"
    edited_card_directory = shutil.copytree(stored_run_directory, tmp_path / "edited-card")
    os.utime(edited_card_directory / "run.json")  # A run writes its record last, but git does not preserve mtimes.
    (edited_card_directory / "model/README.md").write_text("user content")
    train(**fast_train_kwargs, overwrite=True, out=edited_card_directory)
    assert [path.read_text() for path in edited_card_directory.rglob("*.kept")] == ["user content"]

    edited_weights_directory = shutil.copytree(stored_run_directory, tmp_path / "edited-weights")
    foreign_weights_path = get_run("robust").folder / "model/model.safetensors"
    replaced_path = shutil.copy(foreign_weights_path, edited_weights_directory / "model")
    train(**fast_train_kwargs, overwrite=True, out=edited_weights_directory)
    assert Path(f"{replaced_path}.kept").read_bytes() == foreign_weights_path.read_bytes()
    assert torch.equal(load_run_weights(edited_card_directory), load_run_weights(edited_weights_directory))


def test_resume_preserves_user_files_among_the_checkpoints(interrupted_run_directory, fast_train_kwargs):
    checkpoints_directory = interrupted_run_directory / "checkpoints"
    (latest_checkpoint,) = checkpoints_directory.glob("checkpoint-*")
    user_copy = shutil.copytree(latest_checkpoint, checkpoints_directory / "best")
    (latest_checkpoint / "notes.txt").write_text("user content")
    expected_files = {f"best/{name}" for name in read_directory_contents(user_copy)}
    expected_files.add(f"{latest_checkpoint.name}/notes.txt")
    train(**fast_train_kwargs, resume=True, save_seconds=0, out=interrupted_run_directory)
    assert set(read_directory_contents(checkpoints_directory)) == expected_files


def test_edit_record_regenerates_only_an_unedited_card(get_run, finished_run_directory):
    card_path = finished_run_directory / "model/README.md"
    with RunDirectory(finished_run_directory).edit_record() as run:
        run.settings["description"] = "First description"
    assert "First description" in card_path.read_text()

    card_path.write_text("user content")
    with RunDirectory(finished_run_directory).edit_record() as run:
        run.settings["description"] = "Second description"
    assert card_path.read_text() == "user content"
    assert load_run(finished_run_directory).settings["description"] == "Second description"
    expected_files = read_directory_contents(get_run("unsup").folder).keys()
    assert read_directory_contents(finished_run_directory).keys() == expected_files
    assert not (finished_run_directory / "checkpoints").exists()
