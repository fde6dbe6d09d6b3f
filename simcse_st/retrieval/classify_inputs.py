"""Decide which inputs of `classify` are texts and which are paths. A text is never opened as a path."""

import re
from collections.abc import Sequence
from pathlib import Path

from simcse_st.data.schema.cells import has_image_suffix
from simcse_st.data.sources import has_data_suffix
from simcse_st.errors import SimCSEError
from simcse_st.storage.paths import expand_path, is_local_path

_FILE_EXTENSION_PATTERN = re.compile(r"\w\.[A-Za-z]\w{1,6}$")
_PATH_PREFIXES = ("/", "./", "../", "~/")


def parse_python_inputs(inputs: str | Path | Sequence[str | Path]) -> list[str | Path]:
    """Validate the inputs that a program passes: a string is a text, and a `Path` is a file or directory.

    Args:
        inputs: One input, or a sequence of them.

    Returns:
        The inputs as a list.
    """
    if isinstance(inputs, str) and _has_path_syntax(inputs):
        raise SimCSEError(
            f"inputs={inputs[:100]!r} is ambiguous (text or path): pass a text in a list, or a file as a pathlib.Path"
        )
    input_values = [inputs] if isinstance(inputs, str | Path) else list(inputs)
    if not all(isinstance(value, str | Path) for value in input_values):
        raise SimCSEError("each of inputs must be a string (a text) or a pathlib.Path (a file or directory)")
    return input_values


def parse_command_line_input(argument: str) -> str | Path:
    """Convert a command-line argument, which has no type, to a text or a path.

    Args:
        argument: The argument. A bare word is a text, even if a directory has that name.

    Returns:
        A `Path` that exists, or else the text.
    """
    if is_local_path(argument) and ("/" in argument or Path(argument).suffix):
        return expand_path(argument)
    if _has_path_syntax(argument):
        raise SimCSEError(f"{argument}: no such file or directory (if it is a text, quote it with a trailing space)")
    return str(argument)


def _has_path_syntax(value: str) -> bool:
    if "://" in value or value != value.rstrip():
        return False
    if has_data_suffix(value) or has_image_suffix(value) or value.endswith("/") or value.startswith(_PATH_PREFIXES):
        return True
    return len(value.split()) == 1 and ("/" in value or bool(_FILE_EXTENSION_PATTERN.search(value)))
