"""Asking the daemon, and saying why when it does not answer."""

import json
import socket
import sys
from collections.abc import Callable
from typing import Any

from nexrun.errors import NexrunError
from nexrun.system import ipc
from nexrun.system.state import StateFolder

_GREETING = 1.5


class NotRunning(NexrunError):
    pass


class NoAnswer(NexrunError):
    """It is running, but its loop is held, or it is starting or stopping."""


def ask(
    state: StateFolder,
    op: str,
    *,
    timeout: float | None = 15,
    take: Callable[[str, str], object] | None = None,
    **fields: object,
) -> Any:
    """Ask the worker. `take(stream, text)` gets output as it comes."""
    try:
        return _exchange(state, ipc.CONTROL, {"op": op, **fields}, timeout, take or relay)
    except TimeoutError:
        raise NoAnswer(f"{_excuse(state)}, in {state}") from None


def ask_supervisor(state: StateFolder, op: str, timeout: float | None, **fields: object) -> Any:
    try:
        return _exchange(state, ipc.SUPERVISOR, {"op": op, **fields}, timeout, relay)
    except TimeoutError:
        raise NoAnswer(f"the daemon in {state} does not answer; is it stopped or frozen?") from None


def relay(stream: str, text: str) -> None:
    if stream in ("stdout", "stderr"):
        file = getattr(sys, f"__{stream}__")
        file.buffer.write(text.encode(errors="backslashreplace"))
        file.flush()


def _excuse(state: StateFolder) -> str:
    try:
        return str(ask_supervisor(state, "state", _GREETING))
    except NotRunning:  # an embedded app has no supervisor
        return "the daemon does not answer: its loop is held"


def _exchange(
    state: StateFolder,
    name: str,
    request: ipc.Message,
    timeout: float | None,
    take: Callable[[str, str], object],
) -> Any:
    items: list[Any] = []
    with _connect(state, name) as connection, connection.makefile("rb") as incoming:
        try:
            incoming.readline()
            connection.settimeout(timeout)
            connection.sendall(ipc.encode(request))
            lines = iter(incoming.readline, b"")
            for message in map(json.loads, (line for line in lines if line.endswith(b"\n"))):
                if "error" in message:
                    raise NexrunError(message["error"])
                if "result" in message:
                    return items or message["result"]
                if "items" in message:
                    items += message["items"]
                else:
                    take(message["stream"], message["text"])
        except ConnectionResetError:
            pass
    raise NoAnswer(f"the daemon in {state} went away before it had answered")


def _connect(state: StateFolder, name: str) -> socket.socket:
    try:
        return ipc.connect(state, name, _GREETING)
    except (FileNotFoundError, NotADirectoryError):
        raise NotRunning(f"the daemon is not running in {state}") from None
    except ConnectionRefusedError:
        stale = "it died, and left a stale socket"
        raise NotRunning(f"the daemon is not running in {state}: {stale}") from None
    except BlockingIOError:  # so many are waiting that the queue is full
        raise TimeoutError from None
    except PermissionError as error:
        raise state.unusable(error) from None
