"""Authentication and load shedding, which run before a request's body is read."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request, Response

from simcse_st.server.listener import is_loopback_address
from simcse_st.server.responses import create_error_response

HEALTH_PATH = "/health"
MAX_ACTIVE_REQUEST_COUNT = 256  # with the limit on a body's size, this bounds the memory of the queue


class AdmissionMiddleware:
    """ASGI middleware that refuses unauthorized and excess requests. The health check is exempt.

    Args:
        app: The wrapped application.
        api_key: The required bearer token, or None on loopback.
    """

    def __init__(self, app: Callable[..., Awaitable[None]], api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key
        self._active_request_count = 0

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Answer with an error, or pass the request on."""
        if scope["type"] != "http" or scope["path"] == HEALTH_PATH:
            await self._app(scope, receive, send)
        elif error_response := self._check_request(Request(scope)):
            await error_response(scope, receive, send)
        else:
            self._active_request_count += 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._active_request_count -= 1

    def _check_request(self, request: Request) -> Response | None:
        if self._api_key is not None:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode(), self._api_key.encode()):
                return create_error_response(401, "the API key is missing or wrong: send `Authorization: Bearer KEY`")
        # Without this check, any web page could read the responses by pointing its own domain at loopback.
        elif (hostname := request.url.hostname or "") != "localhost" and not is_loopback_address(hostname):
            return create_error_response(403, f"Host {hostname[:100]!r} is not loopback, which requires --api-key")
        if self._active_request_count >= MAX_ACTIVE_REQUEST_COUNT:
            return create_error_response(429, f"{MAX_ACTIVE_REQUEST_COUNT} requests are in progress: retry later")
        return None
