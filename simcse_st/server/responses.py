"""JSON responses. Errors have OpenAI's format, so that its clients show their messages."""

from typing import Any

from fastapi import Response
from pydantic import TypeAdapter

_JSON_ADAPTER: TypeAdapter[Any] = TypeAdapter(Any)


def create_json_response(body: Any, status_code: int = 200) -> Response:
    """Serialize `body` in one native call. FastAPI's default encoder visits each float in Python."""
    return Response(_JSON_ADAPTER.dump_json(body), status_code, media_type="application/json")


def create_error_response(status_code: int, message: str) -> Response:
    """Create an error response. `message` may quote a request, so invalid Unicode in it is replaced."""
    error_type = "invalid_request_error" if status_code < 500 else "server_error"
    error = {"message": message.encode(errors="replace").decode(), "type": error_type, "param": None, "code": None}
    return create_json_response({"error": error}, status_code)
