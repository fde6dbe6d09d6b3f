"""A fast check of whether the Hub is reachable."""

import time

import datasets
import huggingface_hub

from simcse_st.hub.timeouts import install_timeout_hook

_PROBE_TIMEOUT_SECONDS = 4
_RETRY_DELAY_SECONDS = 120  # a run probes many times, so a probe that timed out is not repeated within this delay
_GATEWAY_ERROR_STATUSES = (502, 503, 504)  # a proxy returns these when it cannot reach the Hub
_next_probe_time = 0.0

install_timeout_hook()  # every module that accesses the Hub imports this one first


def is_hub_reachable(hub_id: str) -> bool:
    """Send one request with a short timeout, because the libraries would retry for minutes.

    Args:
        hub_id: The model or dataset id to request. The repository does not have to exist.

    Returns:
        False in offline mode, after a connection or gateway error, and for `_RETRY_DELAY_SECONDS` after a timeout.
    """
    global _next_probe_time
    start_time = time.monotonic()
    if datasets.config.HF_HUB_OFFLINE or start_time < _next_probe_time:
        return False
    url = f"{datasets.config.HF_ENDPOINT}/api/datasets/{hub_id}"
    try:
        response = huggingface_hub.get_session().head(url, timeout=_PROBE_TIMEOUT_SECONDS)
    except Exception:  # the exception types depend on which HTTP client huggingface_hub uses
        if time.monotonic() - start_time >= _PROBE_TIMEOUT_SECONDS:
            _next_probe_time = time.monotonic() + _RETRY_DELAY_SECONDS
        return False
    return response.status_code not in _GATEWAY_ERROR_STATUSES
