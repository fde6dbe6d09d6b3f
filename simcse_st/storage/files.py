"""Single-file operations: atomic writes, JSON records, digests and locks. None of them checks file ownership."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from simcse_st.errors import SimCSEError, summarize_error

LOCK_NAME = ".simcse-st.lock"


def fsync_file(path: Path) -> None:
    """Flush a file to disk. Call this before writing a record that refers to the file."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Replace a file only if the `with` block succeeds.

    Args:
        path: The destination. Its parent directories are created.

    Yields:
        A temporary path in the same directory, which the block must write.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{os.getpid()}.draft.{path.name}")
    try:
        yield temporary_path
        fsync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write `value` atomically as indented JSON. NaN and infinity raise `ValueError`."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    """Parse a JSON file, and raise `SimCSEError` if it is malformed."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise SimCSEError(f"{path} is not valid JSON: {summarize_error(error)}") from error


def read_record[Record: BaseModel](path: Path, record_class: type[Record], max_version: int) -> Record:
    """Read and validate a JSON file that has a `format_version` key.

    Args:
        path: The JSON file.
        record_class: The pydantic model. Its validators migrate earlier format versions.
        max_version: The latest format version that `record_class` supports.

    Returns:
        The validated record.

    Raises:
        SimCSEError: The file is malformed, fails validation, or has an unsupported format version.
    """
    record = read_json(path)
    if isinstance(record, dict) and record.get("format_version", max_version) not in range(1, max_version + 1):
        raise SimCSEError(
            f"{path} has format version {record['format_version']}, and the latest supported version is "
            f"{max_version}: upgrade simcse_st"
        )
    try:
        return record_class.model_validate(record)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise SimCSEError(f"{path} is corrupt at key {first_error['loc']}: {first_error['msg']}") from error


@contextmanager
def lock_directory(directory: Path, display_path: Path | None = None, *, timeout: float = 0) -> Iterator[None]:
    """Hold an exclusive lock on a directory. The operating system releases it if the process dies.

    Args:
        directory: The directory that receives the lock file. It is created if necessary.
        display_path: The path that the timeout error names, if not `directory`.
        timeout: The timeout for acquiring the lock, in seconds.

    Raises:
        SimCSEError: Another process holds the lock, or an unrelated file has the lock file's name.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / LOCK_NAME
    if lock_path.is_symlink() or (lock_path.exists() and lock_path.stat().st_size):  # FileLock would truncate it
        raise SimCSEError(f"lock path {lock_path} exists and was not written by simcse_st; move it or change --out")
    try:
        acquired_lock = FileLock(lock_path).acquire(timeout=timeout)
    except Timeout:
        raise SimCSEError(
            f"another process is writing to {display_path or directory}; wait for it to finish or change --out"
        ) from None
    with acquired_lock:
        yield
