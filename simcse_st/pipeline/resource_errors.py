"""Translation of out-of-memory and disk-full errors into messages that name the flags to change."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

from simcse_st.errors import DISK_FULL_ERRNOS, SimCSEError
from simcse_st.recipes import Recipe, format_flag

# torch.save and safetensors report a failed write through the message, without an errno.
_WRITE_FAILURE_MESSAGES = ("No space left", "file write failed", "unexpected pos")


@contextmanager
def translate_resource_errors(run_directory: Path, recipe: Recipe) -> Iterator[None]:
    """Raise `SimCSEError` if the block runs out of memory or disk space. Other exceptions propagate unchanged."""
    try:
        yield
    except (OSError, RuntimeError, MemoryError, SafetensorError) as error:
        if _is_out_of_memory(error):
            raise SimCSEError(f"out of memory: {_format_memory_advice(recipe)}") from error
        if _is_disk_full(error):
            raise SimCSEError(
                f"the disk is full: free some space, and rerun with --resume; {run_directory} is intact"
            ) from error
        raise


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


def _is_disk_full(error: Exception) -> bool:
    if getattr(error, "errno", None) in DISK_FULL_ERRNOS:
        return True
    return any(message in str(error) for message in _WRITE_FAILURE_MESSAGES)


def _format_memory_advice(recipe: Recipe) -> str:
    flags = [format_flag(name) for name in ("batch_size", "max_length", "records") if hasattr(recipe, name)]
    advice = f"lower {' or '.join(flags)}"
    if hasattr(recipe, "mini_batch_size"):
        return f"pass --mini-batch-size 16 to encode each batch in mini-batches, or {advice}"
    return advice
