"""The daemon's Unix sockets, in the state folder. Control messages are lines of JSON."""

import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nexrun.errors import NexrunError, NotFound, NotRunning, Unavailable
from nexrun.system.state import StateFolder

Message = dict[str, Any]

CONTROL, WAKE = "control.sock", "wake.sock"
MAX_REQUEST_BYTES = 256 * 1024 * 1024  # the largest batch of entries, with all of it escaped
_GREETING_TIMEOUT_SECONDS = 2.5
_ERRORS = {kind.__name__: kind for kind in (NotFound, NotRunning, Unavailable)}


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def decode(line: bytes) -> Message:
    if not line.endswith(b"\n"):
        raise NexrunError(f"a request is one line of at most {MAX_REQUEST_BYTES:,} bytes")
    try:
        message = json.loads(line)
    except ValueError, RecursionError:
        message = None
    if not isinstance(message, dict) or not isinstance(message.get("op"), str):
        raise NexrunError('a request is a JSON object with an "op"')
    return message


@contextmanager
def _address(state: StateFolder, name: str) -> Iterator[str]:
    """A socket's path may have only about 100 bytes; a longer one goes through its folder's fd."""
    if len(os.fsencode(state / name)) < 100:
        yield state / name
        return
    folder = os.open(state.path, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{name}"
    finally:
        os.close(folder)


def listen(state: StateFolder, name: str) -> socket.socket:
    listener = _bind(socket.socket(socket.AF_UNIX), state, name)
    listener.listen(512)
    return listener


def datagram_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    made.setblocking(False)
    return made


def bind_datagrams(state: StateFolder, name: str) -> socket.socket:
    return _bind(datagram_socket(), state, name)


def send_datagram(sender: socket.socket, state: StateFolder, name: str, data: bytes) -> None:
    with _address(state, name) as address:
        sender.sendto(data, address)


def _bind(listener: socket.socket, state: StateFolder, name: str) -> socket.socket:
    mask = os.umask(0o177)
    try:
        unlisten(state, name)
        with _address(state, name) as address:
            listener.bind(address)
    except OSError as error:
        raise state.unusable(error) from None
    finally:
        os.umask(mask)
    state.chown_to_owner(name)
    return listener


def unlisten(state: StateFolder, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(state / name)


def connect(state: StateFolder, name: str, timeout: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    try:
        with _address(state, name) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def ask(
    state: StateFolder,
    op: str,
    *,
    timeout: float | None = 15,
    take: Callable[[str, str], object] = lambda *_: None,
    **fields: object,
) -> Any:
    """`take(stream, text)` gets output as it comes."""
    try:
        return exchange(_connect_to_daemon(state), state, {"op": op, **fields}, timeout, take)
    except TimeoutError:
        frozen = f"the daemon in {state} does not answer; is it stopped or frozen?"
        raise Unavailable(frozen) from None


def exchange(
    connection: socket.socket,
    state: StateFolder,
    request: Message,
    timeout: float | None,
    take: Callable[[str, str], object],
) -> Any:
    items: list[Any] = []
    with connection, connection.makefile("rb") as incoming:
        try:
            incoming.readline()
            connection.settimeout(timeout)
            connection.sendall(encode(request))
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


def _connect_to_daemon(state: StateFolder) -> socket.socket:
    try:
        return connect(state, CONTROL, _GREETING_TIMEOUT_SECONDS)
    except FileNotFoundError, NotADirectoryError:
        raise NotRunning(f"the daemon is not running in {state}") from None
    except ConnectionRefusedError:
        stale = "it died, and left a stale socket"
        raise NotRunning(f"the daemon is not running in {state}: {stale}") from None
    except BlockingIOError:  # so many are waiting that the queue is full
        raise TimeoutError from None
    except PermissionError as error:
        raise state.unusable(error) from None
