"""Expansion, detection and redaction of user-supplied local paths."""

import os
from pathlib import Path


def is_local_path(source: str | Path) -> bool:
    """Return whether `source` is an existing file or directory, after `~` is expanded."""
    return os.path.exists(expand_path(source))  # noqa: PTH110 - Path.exists raises on names that are too long


def expand_path(source: str | Path) -> Path:
    """Expand a leading `~` or `~user`. An unknown user name is left unchanged."""
    return Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises on Excel's ~$name


def redact_local_path(source: str) -> str:
    """Remove the directories from a local path, so that a run record or model card does not reveal them.

    Args:
        source: A local path, a Hub id, "none" or "auto".

    Returns:
        The last component of an existing local path, or `source` unchanged.
    """
    if source in ("none", "auto") or not is_local_path(source):
        return source
    return Path(os.path.normpath(expand_path(source).absolute())).name
