"""Each command that writes files preserves foreign files, and recovers from a crash at any filesystem call."""

import os
import random
import shutil
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from factories import SENTENCES, read_directory_contents
from sentence_transformers import SentenceTransformer

from simcse_st import SimCSEError, encode, export, index, load_run, report, search, sweep, train
from simcse_st.storage import ManagedOutput, recover_output

COMMANDS = ["train", "export", "report", "sweep", "encode", "index"]
COMMANDS_WITH_OVERWRITE = ("train", "sweep", "index")
USER_FILES = {"notes.txt": b"user notes", "model/notes.txt": b"user notes"}
MUTATING_EVENTS = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate")
RANDOM_CASE_COUNT = 5
WRITE_CALLBACKS = []


def run_write_callback(event, arguments):
    """An audit hook that runs the registered callback before each change to the filesystem."""
    if not WRITE_CALLBACKS:
        return
    opens_for_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if opens_for_writing or event in MUTATING_EVENTS:
        callback = WRITE_CALLBACKS.pop()  # prevents recursion
        callback()
        WRITE_CALLBACKS.append(callback)


sys.addaudithook(run_write_callback)


@contextmanager
def record_snapshots(directory):
    """Collect each intermediate state of `directory`, which is what a crash at that point would leave."""
    snapshots = [read_directory_contents(directory)]

    def record_snapshot():
        snapshot = read_directory_contents(directory)
        if snapshot != snapshots[-1]:
            snapshots.append(snapshot)

    WRITE_CALLBACKS.append(record_snapshot)
    try:
        yield snapshots
    finally:
        WRITE_CALLBACKS.clear()


def restore_snapshot(snapshot, directory):
    shutil.rmtree(directory, ignore_errors=True)
    for name, content in snapshot.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def select_output_files(snapshot):
    """Drop hidden files and checkpoints."""
    return {
        name: content for name, content in snapshot.items() if "/." not in f"/{name}" and "checkpoints/" not in name
    }


def drop_run_record(files):
    return {name: content for name, content in files.items() if name != "run.json"}


@pytest.fixture(scope="module")
def run_command(get_run, fast_train_kwargs):
    """A function that runs a command. The outputs of `version` 0 and 1 differ in file names and contents."""

    def run_command(command, output_directory, version, overwrite=True):
        recipe = ["prompt", "unsup"][version]
        run_directory = get_run(recipe).folder
        texts = SENTENCES[version : 5 + 2 * version]
        train_kwargs = fast_train_kwargs | {"max_steps": 3, "dev": "none", "test": "none", "overwrite": overwrite}
        sweep_kwargs = train_kwargs | {"test": fast_train_kwargs["test"], "max_steps": 1 + version}
        match command:
            case "train":
                train(recipe, **train_kwargs, save_seconds=0, out=output_directory)
            case "export":
                export(run_directory, output_directory)
            case "report":
                report(run_directory, sentences=fast_train_kwargs["train"], out=output_directory / "report.html")
            case "sweep":
                sweep(**sweep_kwargs, seeds=[1], out=output_directory)
            case "encode":
                encode(run_directory, texts, output_directory / "embeddings.npy")
            case "index":
                index(run_directory, texts, output_directory, overwrite=overwrite)

    return run_command


@pytest.fixture(scope="module", params=COMMANDS)
def command_snapshots(request, run_command, tmp_path_factory):
    """A command, and each state of its output directory while it replaces its previous output."""
    command = request.param
    output_directory = tmp_path_factory.mktemp(command)
    run_command(command, output_directory, 0)
    restore_snapshot(read_directory_contents(output_directory) | USER_FILES, output_directory)
    with record_snapshots(output_directory) as snapshots:
        run_command(command, output_directory, 1)
    return command, [*snapshots, read_directory_contents(output_directory)]


def test_command_crash_leaves_the_old_or_the_new_output(command_snapshots, run_command, tmp_path):
    command, snapshots = command_snapshots
    old_files = select_output_files(snapshots[0])
    new_files = select_output_files(snapshots[-1])
    assert old_files != new_files
    assert all(USER_FILES.items() <= snapshot.items() for snapshot in snapshots)
    partial_snapshots = [
        snapshot for snapshot in snapshots if select_output_files(snapshot) not in (old_files, new_files)
    ]
    assert bool(partial_snapshots) == (command != "report")  # its single file is replaced atomically
    output_directory = tmp_path / "out"
    valid_hits = []
    if command == "index":
        for snapshot in (snapshots[0], snapshots[-1]):
            valid_hits.append(search(restore_snapshot(snapshot, output_directory), SENTENCES[2]))
    for snapshot in partial_snapshots:
        restore_snapshot(snapshot, output_directory)
        if command == "index":
            assert search(output_directory, SENTENCES[2]) in valid_hits
        elif command == "encode":
            assert "embeddings.npy" not in snapshot
            ManagedOutput.from_files(output_directory / "embeddings.npy", "embeddings.ids.jsonl").finish_pending_swap()
            assert select_output_files(read_directory_contents(output_directory)) == new_files
        elif command == "sweep":
            valid_pairs = [(files["sweep.csv"], files["sweep.png"]) for files in (old_files, new_files)]
            assert "sweep.csv" not in snapshot or (snapshot["sweep.csv"], snapshot.get("sweep.png")) in valid_pairs
        else:
            assert "run.json" not in snapshot
            if select_output_files(snapshot) not in (drop_run_record(old_files), drop_run_record(new_files)):
                model_directory = output_directory / "model" if command == "train" else output_directory
                with pytest.raises((OSError, ValueError, TypeError, KeyError)):
                    SentenceTransformer(str(model_directory), device="cpu")
            if command == "train":
                load_run(output_directory)
            else:
                recover_output(output_directory)
            assert select_output_files(read_directory_contents(output_directory)) == new_files

    # After a crash the command can be rerun, and leaves no staging directory or backup.
    crash_snapshots = [snapshots[len(snapshots) // 3], *partial_snapshots]
    for snapshot in random.Random(0).sample(crash_snapshots, min(2, len(crash_snapshots))):
        run_command(command, restore_snapshot(snapshot, output_directory), 1)
        assert len(read_directory_contents(output_directory)) <= len(snapshots[-1])
        assert not list(output_directory.rglob("*.kept"))


def test_command_preserves_foreign_files(command_snapshots, run_command, tmp_path):
    command, snapshots = command_snapshots
    all_names = sorted(name for name in set().union(*snapshots) if "draft" not in name and "scratch" not in name)
    owned_names = sorted(select_output_files(snapshots[0]).keys() - USER_FILES.keys())
    rng = random.Random(command)
    output_directory = tmp_path / "out"
    # First each owned file is edited. Then foreign files take any names that the command writes.
    cases = [(snapshots[0], [name]) for name in owned_names]
    for _ in range(RANDOM_CASE_COUNT):
        cases.append((rng.choice([{}, snapshots[0]]), rng.sample(all_names, rng.randint(2, 4))))
    cases += [({}, all_names), ({}, owned_names)]
    overwrite_values = (False, True) if command in COMMANDS_WITH_OVERWRITE else (False,)
    for case_index, (initial_snapshot, names) in enumerate(cases):
        restore_snapshot(initial_snapshot, output_directory)
        foreign_files = {name: f"foreign {name}".encode() for name in names}
        link_targets = {
            name: tmp_path / f"target-{name_index}" for name_index, name in enumerate(names) if rng.random() < 0.3
        }
        for name, content in foreign_files.items():
            path = output_directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            link_targets.get(name, path).write_bytes(content)
            if name in link_targets:
                path.symlink_to(link_targets[name])
        for overwrite in overwrite_values:
            with suppress(SimCSEError):
                run_command(command, output_directory, 1, overwrite)
            for name, content in foreign_files.items():
                allowed_paths = [output_directory / name]
                if command == "index":  # a corrupt index can be rebuilt, and a foreign file looks like corruption
                    allowed_paths.append(Path(f"{output_directory / name}.kept"))
                preserved_paths = [path for path in allowed_paths if path.is_file() and path.read_bytes() == content]
                symlink_flags = [path.is_symlink() for path in preserved_paths]
                assert symlink_flags == [name in link_targets], (case_index, name, overwrite)


@pytest.mark.parametrize("name", ["model", "model/1_Pooling"])
def test_train_rejects_a_symlinked_output_directory_before_training(get_run, fast_train_kwargs, tmp_path, name):
    run_directory = shutil.copytree(get_run("unsup").folder, tmp_path / "run")
    link_target = (run_directory / name).rename(tmp_path / "target")
    (run_directory / name).symlink_to(link_target)
    original_files = read_directory_contents(tmp_path)
    with pytest.raises(SimCSEError, match=f"{name} exists and was not written by simcse_st"):
        train(**fast_train_kwargs, overwrite=True, out=run_directory)
    assert read_directory_contents(tmp_path) == original_files
