"""Translation of the libraries' model loading errors into one-line messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from simcse_st.errors import SimCSEError, escape_control_characters, summarize_error

_MAX_REASON_LENGTH = 400


@contextmanager
def translate_load_errors(source: str | Path) -> Iterator[None]:
    """Convert the errors that a missing, corrupt or untrusted checkpoint causes. Other errors propagate.

    Args:
        source: The model's path or Hub id, for the message.

    Raises:
        SimCSEError: The `with` block could not load the model.
    """
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = summarize_error(error)
        if "trust_remote_code" in str(error):
            reason = "it requires code from outside sentence-transformers: if you trust it, pass --trust-remote-code"
        elif "safetensors" in reason and isinstance(error, OSError):
            reason = "it has no safetensors weights; if it has pickled weights that you trust, pass --allow-pickle"
        raise SimCSEError(f"cannot load {source}: {reason}") from error
    except KeyError as error:  # StaticEmbedding indexes its weights by name
        raise SimCSEError(f"cannot load {source}: its files have no key {summarize_error(error)}") from error
    except RuntimeError as error:
        # summarize_error would drop the weight names, which load_state_dict lists after the first line.
        reason = " ".join(str(error).split())
        if "ignore_mismatched_sizes" in reason or "conversion of the weights" in reason:
            reason = "the names or shapes of its weights do not match its config.json"
        elif "loading state_dict" not in reason:
            raise
        raise SimCSEError(f"cannot load {source}: {escape_control_characters(reason[:_MAX_REASON_LENGTH])}") from error
