"""Timeouts for huggingface_hub's shared HTTP client.

The client has none by default, and `create_repo`, `create_commit` and `snapshot_download` take none as an argument.
`model_info` passes `timeout=None`, which overrides a client's default, so the timeout is set on each request.
"""

from typing import Any

from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils import _http

from simcse_st.hub.scope import has_active_scope

DEFAULT_TIMEOUT_SECONDS = 120  # for one connect, read or write, not for a whole transfer
# A larger HF_HUB_ETAG_TIMEOUT, which some machines set to mean "no timeout", overflows the socket's select().
MAX_TIMEOUT_SECONDS = 86_400


def install_timeout_hook() -> None:
    """Add the timeout hook to the current client factory, which keeps a user's proxy and certificate settings.

    The hook belongs in the factory because huggingface_hub replaces its client after a connection error or a fork.
    """
    create_base_client = _http._GLOBAL_CLIENT_FACTORY  # `set_client_factory` has no public getter

    def create_client() -> Any:
        client = create_base_client()
        client.event_hooks["request"].append(_set_request_timeouts)
        return client

    set_client_factory(create_client)


def _set_request_timeouts(request: Any) -> None:
    timeouts = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: _limit_timeout(seconds) for phase, seconds in timeouts.items()}


def _limit_timeout(seconds: float | None) -> float | None:
    if seconds is None:
        if not has_active_scope():  # a request of the host application, such as an inference call
            return None
        seconds = max(DEFAULT_TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    return min(seconds, MAX_TIMEOUT_SECONDS)
