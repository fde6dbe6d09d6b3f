"""The result of the `index` command as text."""

from collections.abc import Sequence
from typing import Any

from simcse_st.errors import escape_control_characters

_MAX_LISTED_IDS = 5


def format_index_result(index: Any, options: dict[str, Any]) -> str:
    """Report what the command added, changed and removed.

    Args:
        index: The `Index` that the command returned.
        options: The flags that the user passed.

    Returns:
        A line for each kind of change, and one for the index's size.
    """
    changes = index.last_changes
    lines = [_format_ids("Added", changes.added_ids)]
    if options.get("update"):
        lines.append(_format_ids("Changed", changes.changed_ids))
        lines.append(_format_ids("Removed", changes.removed_ids))
    if changes.kept_missing_ids:
        lines.append(_format_ids("Kept, though missing from the source or unreadable,", changes.kept_missing_ids))
    lines.append(f"{index.directory} holds {len(index):,} entries")
    return "\n".join(map(escape_control_characters, lines))


def _format_ids(action: str, ids: Sequence[str]) -> str:
    listed_ids = ", ".join(ids[:_MAX_LISTED_IDS])
    ellipsis = ", ..." if len(ids) > _MAX_LISTED_IDS else ""
    return f"{action} {len(ids):,}: {listed_ids}{ellipsis}" if ids else f"{action} 0"
