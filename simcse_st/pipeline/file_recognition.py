"""Recognition of a run's files by their contents, for directories without a ledger.

Release 0.1.0 wrote no ledger, and a copied run directory may lack it.
"""

import functools
from pathlib import Path

from simcse_st.errors import SimCSEError
from simcse_st.evaluation.seen_texts import SEEN_TEXTS_FILE_NAME
from simcse_st.models.loading import load_model
from simcse_st.publishing.model_card import CARD_NAME, PLOT_NAME
from simcse_st.publishing.model_files import is_model_file
from simcse_st.publishing.remote_code import list_code_files
from simcse_st.runs import MODEL_DIRECTORY, RECORD_NAME, load_run
from simcse_st.storage import read_json

IDENTITY_NAME = "identity.json"  # Holds every input that determines the weights of an unfinished run.
COMMIT_MARKER_NAME = "whole.json"  # A checkpoint without this file is incomplete.

# The files of an export. Any other file in a model directory was not written by simcse_st.
_EXPORT_FILE_NAMES = {
    "modules.json",
    "config_sentence_transformers.json",
    "config.json",
    "model.safetensors",
    "sentence_bert_config.json",
    "cnn_config.json",
    "router_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
}
_CHECKPOINT_FILE_PREFIXES = (
    "optimizer.",
    "scheduler.",
    "scaler.",
    "rng_state",
    "trainer_state.",
    "training_args.",
    "best.",
    COMMIT_MARKER_NAME,
)
_REQUIRED_IDENTITY_KEYS = {"format_version", "recipe", "train_sha256"}


def recognize_run_files(run_directory: Path) -> dict[str, bool]:
    """Recognize the files of a finished run, for `ManagedOutput`.

    The model's files count as unmodified if the model reproduces the recorded probe embeddings. The model card never
    does, because the user may have edited it.

    Returns:
        For each recognized path, relative to `run_directory`, whether the file is verified to be unmodified. The
        result is empty if the directory holds no valid run record.
    """
    try:
        load_run(run_directory)
    except SimCSEError:
        return {}
    model_directory = run_directory / MODEL_DIRECTORY
    record_mtime = (run_directory / RECORD_NAME).stat().st_mtime
    code_file_names = list_code_files(model_directory)
    model_files = {}
    for path in model_directory.rglob("*"):
        name = path.relative_to(model_directory).as_posix()
        if path.is_file() and (is_model_file(name) or name in code_file_names):
            model_files[name] = path
    change_times = tuple((name, path.stat().st_ctime_ns) for name, path in model_files.items())
    is_model_intact = _reproduces_probe_embeddings(run_directory.resolve(), change_times)

    is_verified = {RECORD_NAME: True, SEEN_TEXTS_FILE_NAME: True}
    for name, path in model_files.items():
        # An edited prompt or length may leave the probe embeddings unchanged, but its file is newer than the record.
        is_edited = path.suffix == ".json" and path.stat().st_mtime > record_mtime
        is_verified[f"{MODEL_DIRECTORY}/{name}"] = is_model_intact and path.name in _EXPORT_FILE_NAMES and not is_edited
    for name in (CARD_NAME, PLOT_NAME):
        is_verified[f"{MODEL_DIRECTORY}/{name}"] = False
    return is_verified


@functools.lru_cache(maxsize=1)
def _reproduces_probe_embeddings(run_directory: Path, change_times: tuple[tuple[str, int], ...]) -> bool:
    """Return whether the run's model loads and passes its probe check. `change_times` is only a cache key."""
    try:
        load_model(run_directory, device="cpu")  # Loading a run verifies its probe embeddings.
    except Exception:  # The files are arbitrary, and the libraries raise many exception types for them.
        return False
    return True


def recognize_checkpoint_files(checkpoints_directory: Path) -> dict[str, bool]:
    """Recognize the files of an unfinished run, for `ManagedOutput`.

    A checkpoint's file counts as unmodified if it is not newer than the checkpoint's commit marker.

    Returns:
        For each recognized path, relative to `checkpoints_directory`, whether the file is verified to be unmodified.
        The result is empty if the directory holds no valid identity file.
    """
    try:
        identity = read_json(checkpoints_directory / IDENTITY_NAME)
    except (OSError, SimCSEError):
        return {}
    if not isinstance(identity, dict) or not identity.keys() >= _REQUIRED_IDENTITY_KEYS:
        return {}
    is_verified = {IDENTITY_NAME: True}
    for checkpoint_directory in checkpoints_directory.glob("checkpoint-*[0-9]"):
        marker_path = checkpoint_directory / COMMIT_MARKER_NAME
        commit_mtime = marker_path.stat().st_mtime if marker_path.is_file() else 0
        for path in checkpoint_directory.rglob("*"):
            has_known_name = path.name in _EXPORT_FILE_NAMES or path.name.startswith(_CHECKPOINT_FILE_PREFIXES)
            if path.is_file() and has_known_name:
                name = path.relative_to(checkpoints_directory).as_posix()
                is_verified[name] = path.stat().st_mtime <= commit_mtime
    return is_verified
