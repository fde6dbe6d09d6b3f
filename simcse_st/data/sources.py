"""Resolve a source: a local file, a directory of text files, a Hub dataset, or a file in a Hub dataset."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import datasets
import huggingface_hub
from huggingface_hub.errors import GatedRepoError

from simcse_st.data import hub_splits
from simcse_st.data.formats.arrow import create_arrow_table
from simcse_st.data.formats.directories import read_directory
from simcse_st.data.formats.file_reader import SUPPORTED_SUFFIXES, read_file
from simcse_st.data.formats.text_files import DataFile
from simcse_st.data.tables import SPLIT_ALIASES, ReadMode, ReadOptions, Table
from simcse_st.errors import SimCSEError, escape_control_characters, summarize_error
from simcse_st.hub.connectivity import is_hub_reachable
from simcse_st.hub.scope import enter_hub_scope
from simcse_st.storage.paths import expand_path, is_local_path

_SAMPLE_DIRECTORY = Path(__file__).resolve().parent / "sample"
_HUB_SOURCE_PATTERN = re.compile(
    r"(?P<id>(?P<owner>\w[\w-]*)/\w[\w.-]*)(?:/(?P<file>[^:]+)|(?::(?P<config>[^:]+))?:(?P<split>[\w.-]*))?", re.ASCII
)
_COMMON_DIRECTORY_NAMES = ("data", "dataset", "datasets", "corpus", "input", "inputs", "files", "tmp")


def has_data_suffix(name: str | Path) -> bool:
    """Return whether a file name has the extension of a supported format or compression."""
    return str(name).lower().endswith(SUPPORTED_SUFFIXES)


@enter_hub_scope()
def open_source(source: str | Path, options: ReadOptions, mode: ReadMode) -> tuple[Table, dict[str, Any]]:
    """Open a source as a table, downloading it if necessary.

    Args:
        source: A local file or directory, `owner/name[:config][:split]` or `owner/name/file`.
        options: The reader's options.
        mode: What the reader builds from the records.

    Returns:
        The table, and its provenance as fields of `DataInfo`.
    """
    source_name = escape_control_characters(str(source))
    path = expand_path(source)
    if source_name and is_local_path(source):
        return _open_local_source(path, source_name, options, mode)
    hub_match = _HUB_SOURCE_PATTERN.fullmatch(source_name) if isinstance(source, str) else None
    if hub_match is None or _resembles_local_path(hub_match):
        raise SimCSEError(f"{source_name}: no such file: check the path, or pass a Hub dataset as owner/name")
    provenance = {"name": source_name, "origin": "hub", "hub_id": hub_match["id"]}
    if hub_match["file"]:
        path = download_file(source_name, hub_match["id"], hub_match["file"])
        return read_file(DataFile(path, source_name, options.encoding), options, mode), provenance
    split, dataset = _load_split(source_name, hub_match, options, mode)
    arrow_dataset = dataset.with_format("arrow")

    def iter_batches(column_names: list[str], batch_size: int) -> Iterator[Any]:
        return arrow_dataset.select_columns(column_names).iter(batch_size)

    return create_arrow_table(source_name, arrow_dataset.features, iter_batches), provenance | {"split": split}


@enter_hub_scope()
def download_file(source: str, hub_id: str, filename: str) -> Path:
    """Download one file of a Hub dataset, or find it in the cache if the Hub is unreachable.

    Args:
        source: The source's name in messages.
        hub_id: The dataset's id, `owner/name`.
        filename: The file's path within the dataset's repository.

    Returns:
        The file's local path.
    """
    with _access_hub(source, hub_id) as is_online:
        path = huggingface_hub.hf_hub_download(hub_id, filename, repo_type="dataset", local_files_only=not is_online)
        return Path(path)


def _open_local_source(
    path: Path, source_name: str, options: ReadOptions, mode: ReadMode
) -> tuple[Table, dict[str, Any]]:
    origin = "bundled" if path.resolve().is_relative_to(_SAMPLE_DIRECTORY) else "file"
    if path.is_file():
        table = read_file(DataFile(path, source_name, options.encoding), options, mode)
        return table, {"name": path.name, "origin": origin}
    if path.is_dir() and mode != "pairs":
        table = read_directory(path, source_name, options, mode)
        return table, {"name": path.resolve().name, "origin": origin}
    raise SimCSEError(f"{source_name} is a directory, a pipe or a device: pass the path of a regular file")


def _resembles_local_path(hub_match: re.Match[str]) -> bool:
    """Return whether a source with the syntax of a Hub id is more likely a mistyped local path."""
    if hub_match["owner"].lower() in _COMMON_DIRECTORY_NAMES:
        return True
    if hub_match["file"]:
        return is_local_path(hub_match["owner"]) or not PurePath(hub_match["file"]).suffix
    return has_data_suffix(hub_match["id"])


def _load_split(
    source_name: str, hub_match: re.Match[str], options: ReadOptions, mode: ReadMode
) -> tuple[str, datasets.Dataset]:
    hub_id, config = hub_match.group("id", "config")
    with _access_hub(source_name, hub_id) as is_online:
        splits = {}
        if not is_online:
            requested_split = hub_match["split"] or options.split
            split_names = [requested_split, SPLIT_ALIASES.get(requested_split, requested_split)]
            splits = hub_splits.load_cached_split(hub_id, config, split_names)
        elif remote_splits := hub_splits.list_remote_splits(hub_id, config):
            split = _select_split(remote_splits, hub_match, options, mode)
            return split, hub_splits.download_split(hub_id, config, split)
        splits = splits or datasets.load_dataset(hub_id, config)
    split = _select_split(list(map(str, splits)), hub_match, options, mode)
    return split, splits[split]


def _select_split(available_splits: list[str], hub_match: re.Match[str], options: ReadOptions, mode: ReadMode) -> str:
    requested_split = hub_match["split"] or options.split
    for split in requested_split, SPLIT_ALIASES.get(requested_split):
        if split in available_splits:
            return split
    accepts_any_split = not hub_match["split"] and (mode == "documents" or requested_split == "train")
    if len(available_splits) == 1 and accepts_any_split:
        return available_splits[0]
    dataset_name = ":".join(filter(None, hub_match.group("id", "config")))
    remedy = f"its splits are {', '.join(available_splits)}; use {dataset_name}:SPLIT"
    raise SimCSEError(f"{dataset_name} has no split {requested_split!r}: {remedy}")


@contextmanager
def _access_hub(source_name: str, hub_id: str) -> Iterator[bool]:
    """Yield whether the Hub is reachable, enable offline mode if it is not, and convert errors to `SimCSEError`."""
    is_online = is_hub_reachable(hub_id)
    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = not is_online
    try:
        yield is_online
    except SimCSEError:
        raise
    except Exception as error:  # each dataset format raises its own exception types
        raise SimCSEError(_format_hub_error(error, source_name, hub_id, is_online)) from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def _format_hub_error(error: Exception, source_name: str, hub_id: str, is_online: bool) -> str:
    if _is_gated_error(error):
        remedy = f"accept its terms at {datasets.config.HF_ENDPOINT}/datasets/{hub_id}, then run `hf auth login`"
        return f"{source_name} is a gated dataset: {remedy}"
    if isinstance(error, ValueError) and "config" in str(error).lower():
        # The configurations are listed after the first line, which is all that `summarize_error` would keep.
        reason = " ".join(str(error).partition("Example of usage")[0].split())
        return f"cannot load {source_name} ({reason}): give the source as {hub_id}:CONFIG:SPLIT"
    if is_online:
        problem = f"cannot be loaded from the Hub ({summarize_error(error)}; `hf auth login` if it is private)"
    else:
        problem = "not in the cache, and the Hugging Face Hub cannot be reached"
    remedy = "check the name, pass a local file (--train FILE), or try the `demo` recipe"
    return f"{source_name} is not a local file, and {problem}: {remedy}"


def _is_gated_error(error: BaseException | None) -> bool:
    """Return whether a GatedRepoError is among the causes. datasets may replace it with its own message."""
    if error is None:
        return False
    return isinstance(error, GatedRepoError) or "gated dataset" in str(error) or _is_gated_error(error.__cause__)
