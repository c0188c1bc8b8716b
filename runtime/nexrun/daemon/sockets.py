"""The dashboard's listening socket."""

import socket

from nexrun.errors import NexrunError, require_extra
from nexrun.text import quoted


def http_address(address: str) -> tuple[str, int]:
    """PORT, HOST:PORT or [IPV6]:PORT. Without a host it is loopback."""
    require_extra("web", "--http", "flask", "prometheus_client")
    host, _, port = address.strip().removeprefix("http://").rstrip("/").rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        raise NexrunError(f"--http takes a port or HOST:PORT, such as 8080, not {quoted(address)}")
    return host.strip("[]") or "127.0.0.1", int(port)


def listen_for_http(address: str) -> socket.socket:
    place = http_address(address)
    family = socket.AF_INET6 if ":" in place[0] else socket.AF_INET
    try:
        return socket.create_server(place, family=family, backlog=512)
    except (OSError, TypeError) as error:
        reason = str(error.args[-1]).partition(" (while")[0]
        raise NexrunError(
            f"cannot listen on {address} ({reason}); give --http another address"
        ) from None
