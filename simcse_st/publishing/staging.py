"""Select the files of a run that `publish` uploads, and check that they load without the others."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from sentence_transformers import SentenceTransformer

from simcse_st.errors import SimCSEError
from simcse_st.models.loading import load_model
from simcse_st.models.options import LoadOptions
from simcse_st.models.probes import require_same_embeddings
from simcse_st.models.sources import resolve_model_directory
from simcse_st.publishing.export import write_portable_files
from simcse_st.publishing.model_card import CARD_NAME, PLOT_NAME
from simcse_st.publishing.model_files import is_model_file
from simcse_st.publishing.remote_code import list_code_files
from simcse_st.runs import MODEL_DIRECTORY, Run
from simcse_st.storage import ManagedOutput

log = logging.getLogger(__name__)

# A custom module or tokenizer chooses its own file names, so only the run's ledger identifies these files.
_CUSTOM_FILE_SUFFIXES = (".json", ".txt", ".model")


def list_files(directory: Path) -> dict[str, Path]:
    """Map the relative POSIX path of each file under `directory` to its path."""
    return {path.relative_to(directory).as_posix(): path for path in sorted(directory.rglob("*")) if path.is_file()}


def select_model_files(run_directory: Path) -> dict[str, Path]:
    """Select the files of a run's model, and none that a user or the run has stored beside them.

    Args:
        run_directory: A finished run.

    Returns:
        Paths by their name in the repository.
    """
    model_directory = resolve_model_directory(run_directory)
    code_names = list_code_files(model_directory)
    ledger_names: set[str] = set()
    with suppress(SimCSEError):  # most models need no ledger, and `stage_model` rejects one that lacks a file
        ledger_names = ManagedOutput(run_directory, ()).list_owned_files()

    def is_selected(name: str) -> bool:
        if name.endswith(".py"):
            return name in code_names
        is_custom_file = name.endswith(_CUSTOM_FILE_SUFFIXES) and f"{MODEL_DIRECTORY}/{name}" in ledger_names
        return is_model_file(name) or is_custom_file

    return {name: path for name, path in list_files(model_directory).items() if is_selected(name)}


def stage_model(run_directory: Path, record: Run, staging_directory: Path, options: LoadOptions) -> SentenceTransformer:
    """Copy the files to upload, and require that the copy reproduces the run's recorded embeddings.

    Args:
        run_directory: A finished run.
        record: Its `run.json`.
        staging_directory: An empty directory that receives the files.
        options: Whether the model's code may run.

    Returns:
        The model, loaded from `staging_directory`.
    """
    model_directory = resolve_model_directory(run_directory)
    model_files = select_model_files(run_directory)
    excluded_names = sorted(list_files(model_directory).keys() - {*model_files, CARD_NAME, PLOT_NAME})
    if excluded_names:
        log.info("Excluding files that are not part of the model: %s.", ", ".join(excluded_names))
    for name, path in model_files.items():
        (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, staging_directory / name)
    try:
        model = load_model(staging_directory, options, device="cpu")
        write_portable_files(model, staging_directory)  # a run of an earlier release lacks the legacy keys and layout
        model = load_model(staging_directory, options, device="cpu")
        require_same_embeddings(model, record.probe_vectors, f"the staged copy of {model_directory}")
    except (SimCSEError, ImportError) as error:
        reason = str(error).replace(str(staging_directory), str(model_directory))
        excluded_note = f"; excluded files: {', '.join(excluded_names)}" if excluded_names else ""
        raise SimCSEError(f"nothing was uploaded: {reason}{excluded_note}") from error
    return model
