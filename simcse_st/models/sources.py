"""Resolution of a model source to local files: a run directory, a model directory or the Hub cache."""

import hashlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import tqdm

from simcse_st.errors import SimCSEError, format_exception
from simcse_st.hub.connectivity import is_hub_reachable
from simcse_st.hub.model_ids import parse_model_id
from simcse_st.hub.responses import find_error_response
from simcse_st.hub.scope import enter_hub_scope, get_pinned_commits
from simcse_st.models.options import DEFAULT_OPTIONS, LoadOptions
from simcse_st.runs import MODEL_DIRECTORY, RUNS_DIRECTORY, Run, is_finished, load_run
from simcse_st.storage import hash_file
from simcse_st.storage.paths import expand_path, is_local_path

_SAFE_FILE_PATTERNS = ["*.json", "*.txt", "*.model", "*.codes", "*.jinja", "*model*.safetensors"]
_PICKLE_PATTERN = "*pytorch_model*.bin"
_OTHER_RUNTIME_PATTERNS = ["onnx/*", "openvino/*", "coreml/*"]


class _DelayedProgressBar(tqdm):
    """A progress bar that appears after a delay, so that loading a cached model prints nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2, "leave": False})


def resolve_model_directory(source: str | Path, options: LoadOptions = DEFAULT_OPTIONS) -> Path:
    """Find the local directory of a model, and download the model if it is on the Hub.

    Args:
        source: A run directory, a model directory or a Hub id, which may end in `@revision`.
        options: The permissions, which select the files to download, and a revision that overrides that of `source`.

    Returns:
        The directory that contains the model's configuration and weights.

    Raises:
        SimCSEError: The model does not exist, cannot be downloaded, or has only pickled weights that are not allowed.
    """
    if is_local_path(source):
        directory = expand_path(source)
        if is_finished(directory):
            directory = directory / MODEL_DIRECTORY
    elif str(source).startswith(f"{RUNS_DIRECTORY}/"):  # on the Hub, a mistyped run could match an untrusted model
        raise SimCSEError(f"run directory {source} does not exist; check the path and the working directory")
    else:
        directory = _download_model(str(source), options.revision, _build_download_patterns(options))
    if not any((directory / name).is_file() for name in ("config.json", "modules.json", "adapter_config.json")):
        raise SimCSEError(f"{source} contains neither a model (config.json or modules.json) nor a finished run")
    for pickle_path in directory.rglob(_PICKLE_PATTERN):
        if not options.may_unpickle and not any(pickle_path.parent.glob("*.safetensors")):
            raise SimCSEError(f"{source} stores its weights as a pickle: if you trust it, pass --allow-pickle")
    return directory


def _build_download_patterns(options: LoadOptions) -> list[str]:
    patterns = list(_SAFE_FILE_PATTERNS)
    if options.trust_remote_code:
        patterns.append("*.py")
    if options.may_unpickle:
        patterns += [_PICKLE_PATTERN, "*adapter_model.bin"]
    return patterns


@enter_hub_scope()
def _download_model(source: str, revision: str | None, patterns: list[str]) -> Path:
    model_id, source_revision = parse_model_id(source)
    revision = revision or source_revision
    pinned_commits = get_pinned_commits()
    pinned_revision = pinned_commits.get((model_id, revision), revision)
    try:
        directory = _download_snapshot(model_id, pinned_revision, patterns)
    except Exception as error:  # the exception types depend on which HTTP client huggingface_hub uses
        raise SimCSEError(_describe_download_error(error, model_id, revision)) from error
    pinned_commits[model_id, revision] = directory.name
    return directory


def _download_snapshot(model_id: str, revision: str, patterns: list[str]) -> Path:
    download_files = partial(
        snapshot_download,
        model_id,
        revision=revision,
        allow_patterns=patterns,
        ignore_patterns=_OTHER_RUNTIME_PATTERNS,
        tqdm_class=_DelayedProgressBar,
    )
    # The probe's short timeout only chooses a cached copy. Without one, a slow Hub gets the full timeout.
    if not is_hub_reachable(model_id):
        with suppress(LocalEntryNotFoundError):
            return Path(download_files(local_files_only=True))
    return Path(download_files())


def _describe_download_error(error: Exception, model_id: str, revision: str) -> str:
    response = find_error_response(error)
    model_url = f"{constants.ENDPOINT}/{model_id}"
    if response.error_code == "GatedRepo":
        return (
            f"model {model_id} is gated: accept its terms at {model_url}, and once access is granted, "
            "run `hf auth login` or set HF_TOKEN with a token of that account that may read gated repositories"
        )
    if response.error_code == "RevisionNotFound":
        return f"model {model_id} has no revision={revision!r}: use a branch, tag or commit hash from {model_url}"
    if response.error_code == "EgressLimitReached":
        return f"cannot download model {model_id}: the account has reached its download limit ({response.message})"
    if response.status_code == 429:
        return f"cannot download model {model_id}: the Hub's rate limit is reached (429); retry in a few minutes"
    return (
        f"{model_id} is not a local directory, and the Hub did not return a model with that id: check the id "
        f"(owner/name), your connection and your login ({format_exception(error)})"
    )


def find_run_directory(model: Any) -> Path | None:
    """Find the finished run that a model belongs to.

    Args:
        model: Any model source.

    Returns:
        The absolute run directory if `model` is the path of a run or of its `model/` subdirectory, and otherwise None.
    """
    if not isinstance(model, str | Path) or not is_local_path(model):
        return None
    directory = expand_path(model).absolute()
    if is_finished(directory):
        return directory
    if directory.name == MODEL_DIRECTORY and is_finished(directory.parent):
        return directory.parent
    return None


def find_run(model: Any) -> Run | None:
    """Load the record of the run that `find_run_directory` finds, or return None if there is no such run."""
    run_directory = find_run_directory(model)
    return load_run(run_directory) if run_directory else None


def compute_model_digest(source: str | Path, options: LoadOptions = DEFAULT_OPTIONS) -> str:
    """Compute an identifier that distinguishes models of the same name.

    Args:
        source: A run directory, a model directory or a Hub id.
        options: The permissions and the revision.

    Returns:
        The commit hash of a Hub model, or the SHA-256 hex digest of a local model's files.
    """
    directory = resolve_model_directory(source, options)
    if not is_local_path(source):
        return directory.name
    hasher = hashlib.sha256()
    for pattern in (*_SAFE_FILE_PATTERNS, _PICKLE_PATTERN):
        for path in sorted([*directory.glob(pattern), *directory.glob(f"*[0-9]_*/{pattern}")]):
            if not path.name.startswith("."):
                hasher.update(bytes.fromhex(hash_file(path)))
    return hasher.hexdigest()
