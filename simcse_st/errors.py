"""The exception that the command line prints without a traceback, and helpers that format error messages."""

import errno

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class SimCSEError(Exception):
    """An error in the user's input or environment. The message is one line that names the cause and the fix.

    >>> import simcse_st
    >>> try:
    ...     simcse_st.train("robust", batch_size=1)
    ... except SimCSEError as error:
    ...     print(error)
    --batch-size 1: Input should be greater than or equal to 2
    """


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that text from a user's file cannot inject terminal control codes."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def summarize_error(error: Exception) -> str:
    """Return the first line of an exception's message, escaped, or its type name if the message is empty."""
    return escape_control_characters(str(error).strip().partition("\n")[0]) or type(error).__name__


def format_exception(error: Exception) -> str:
    """Return an unexpected exception's type and the start of its message."""
    return f"{type(error).__name__}: {summarize_error(error)[:160]}"
