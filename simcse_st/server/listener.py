"""The server's socket, and the rule that only loopback needs no API key. It imports no extra."""

import ipaddress
import os
import socket

from simcse_st.errors import SimCSEError, summarize_error

API_KEY_VARIABLE = "SIMCSE_ST_API_KEY"


def is_loopback_address(address: str) -> bool:
    """Return whether `address` is a numeric loopback address."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def resolve_api_key(api_key: str | None) -> str | None:
    """Return `api_key`, or else the environment's key. An empty key is an error, since it is usually a mistake."""
    api_key = os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise SimCSEError(f"--api-key or {API_KEY_VARIABLE} must be printable ASCII without spaces, and not empty")
    return api_key


def open_listener(host: str, port: int, *, has_api_key: bool) -> socket.socket:
    """Bind a listening TCP socket.

    Args:
        host: An address, or a name whose first address is used.
        port: The port, or 0 for any free one.
        has_api_key: Whether requests are authenticated, which any address but loopback requires.

    Returns:
        The socket, which the caller closes.
    """
    if not 0 <= port <= 65535:
        raise SimCSEError(f"--port {port} must be between 0 and 65535")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not has_api_key and not is_loopback_address(str(address[0])):
            raise SimCSEError(f"--host {host} is not loopback, so it requires an API key: set {API_KEY_VARIABLE}")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise SimCSEError(f"cannot listen on --host {host!r} --port {port}: {summarize_error(error)}") from error
    # Connections inherit this. asyncio does not set it on such a socket, and each response would wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(listener: socket.socket) -> str:
    """Return the URL of the address to which `listener` is bound."""
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
