"""Extraction of the HTTP error response from an exception of huggingface_hub."""

from dataclasses import dataclass

from huggingface_hub.errors import HfHubHTTPError

from simcse_st.errors import escape_control_characters

_MAX_MESSAGE_LENGTH = 300


@dataclass(frozen=True)
class ErrorResponse:
    """An HTTP error response of the Hub.

    Args:
        status_code: The HTTP status, or 0 if no response arrived.
        error_code: The `X-Error-Code` header, by which huggingface_hub chooses its exception class.
        message: The server's explanation, on one line.
    """

    status_code: int = 0
    error_code: str = ""
    message: str = ""


def find_error_response(error: BaseException | None) -> ErrorResponse:
    """Search an exception and its causes, since uploads and downloads wrap the HTTP error in another.

    Args:
        error: The exception that a huggingface_hub call raised.

    Returns:
        The first error response in the chain, or an empty one.
    """
    while error is not None:
        if isinstance(error, HfHubHTTPError):
            server_message = " ".join((error.server_message or "").split())
            return ErrorResponse(
                status_code=error.response.status_code,
                error_code=error.response.headers.get("X-Error-Code", ""),
                message=escape_control_characters(server_message[:_MAX_MESSAGE_LENGTH]),
            )
        error = error.__cause__
    return ErrorResponse()
