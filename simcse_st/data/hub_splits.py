"""Download and cache one split of a Hub dataset. `load_dataset(split=...)` would download all of them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import datasets
from datasets.data_files import DataFilesDict


def list_remote_splits(hub_id: str, config: str | None) -> list[str]:
    """List a dataset's splits without downloading its data.

    Args:
        hub_id: The dataset's id, `owner/name`.
        config: The dataset's configuration, or None for the default.

    Returns:
        The split names. Empty if the dataset is cached or has one split, since `load_dataset` then downloads
        nothing unnecessary.
    """
    builder = datasets.load_dataset_builder(hub_id, config)
    split_names = list(map(str, builder.config.data_files or ()))
    is_cached = Path(builder.cache_dir, datasets.config.DATASET_INFO_FILENAME).exists()
    return split_names if len(split_names) > 1 and not is_cached else []


def download_split(hub_id: str, config: str | None, split: str) -> datasets.Dataset:
    """Download only the files of one split, unless they are cached.

    Args:
        hub_id: The dataset's id, `owner/name`.
        config: The dataset's configuration, or None for the default.
        split: A name from `list_remote_splits`.

    Returns:
        The split, with the features that the dataset card declares.
    """
    builder = datasets.load_dataset_builder(hub_id, config, cache_dir=_get_cache_directory(split))
    data_files = {str(name): files for name, files in builder.config.data_files.items()}
    builder.config.data_files = DataFilesDict({split: data_files[split]})
    # The basic checks fail for the splits that the card lists and that are not downloaded.
    builder.download_and_prepare(verification_mode=datasets.VerificationMode.NO_CHECKS)
    return builder.as_dataset(split)


def load_cached_split(hub_id: str, config: str | None, split_names: Sequence[str]) -> dict[str, datasets.Dataset]:
    """Load a split that `download_split` has cached. The caller must have enabled offline mode.

    Args:
        hub_id: The dataset's id, `owner/name`.
        config: The dataset's configuration, or None for the default.
        split_names: The acceptable splits, in order of preference.

    Returns:
        The first cached split, keyed by its name. Empty if none is cached.
    """
    for split in split_names:
        cache_directory = _get_cache_directory(split)
        if Path(cache_directory).is_dir():
            # The directory may contain only other datasets or configurations.
            with suppress(ConnectionError, FileNotFoundError, ValueError):
                return {split: datasets.load_dataset(hub_id, config, split=split, cache_dir=cache_directory)}
    return {}


def _get_cache_directory(split: str) -> str:
    # In the shared cache, other programs would mistake the single split for the whole dataset.
    return str(Path(datasets.config.HF_DATASETS_CACHE, "simcse_st_splits", f"split-{split}"))
