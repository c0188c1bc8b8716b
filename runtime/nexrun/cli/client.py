"""Asking the daemon, and saying why when it does not answer."""

import json
import socket
import sys
from collections.abc import Callable
from typing import Any

from nexrun.errors import NexrunError, NotFound, Unavailable
from nexrun.system import ipc
from nexrun.system.state import StateFolder

_GREETING_TIMEOUT_SECONDS = 2.5
_ERRORS = {kind.__name__: kind for kind in (NotFound, Unavailable)}


class NotRunning(NexrunError):
    pass


def relay(stream: str, text: str) -> None:
    if stream in ("stdout", "stderr"):
        file = getattr(sys, f"__{stream}__")
        file.buffer.write(text.encode(errors="backslashreplace"))
        file.flush()


def ask(
    state: StateFolder,
    op: str,
    *,
    timeout: float | None = 15,
    take: Callable[[str, str], object] = relay,
    **fields: object,
) -> Any:
    """`take(stream, text)` gets output as it comes."""
    try:
        return exchange(_connect(state), state, {"op": op, **fields}, timeout, take)
    except TimeoutError:
        frozen = f"the daemon in {state} does not answer; is it stopped or frozen?"
        raise Unavailable(frozen) from None


def exchange(
    connection: socket.socket,
    state: StateFolder,
    request: ipc.Message,
    timeout: float | None,
    take: Callable[[str, str], object],
) -> Any:
    items: list[Any] = []
    with connection, connection.makefile("rb") as incoming:
        try:
            incoming.readline()
            connection.settimeout(timeout)
            connection.sendall(ipc.encode(request))
            lines = iter(incoming.readline, b"")
            for message in map(json.loads, (line for line in lines if line.endswith(b"\n"))):
                if "error" in message:
                    raise _ERRORS.get(message.get("kind"), NexrunError)(message["error"])
                if "result" in message:
                    return items or message["result"]
                if "items" in message:
                    items += message["items"]
                else:
                    take(message["stream"], message["text"])
        except ConnectionResetError:
            pass
    raise Unavailable(f"the daemon in {state} went away before it had answered")


def _connect(state: StateFolder) -> socket.socket:
    try:
        return ipc.connect(state, ipc.CONTROL, _GREETING_TIMEOUT_SECONDS)
    except (FileNotFoundError, NotADirectoryError):
        raise NotRunning(f"the daemon is not running in {state}") from None
    except ConnectionRefusedError:
        stale = "it died, and left a stale socket"
        raise NotRunning(f"the daemon is not running in {state}: {stale}") from None
    except BlockingIOError:  # so many are waiting that the queue is full
        raise TimeoutError from None
    except PermissionError as error:
        raise state.unusable(error) from None
