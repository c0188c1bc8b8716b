"""Control messages: lines of JSON over a Unix socket in the state folder."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nexrun.errors import NexrunError
from nexrun.system.state import StateFolder

Message = dict[str, Any]

CONTROL = "control.sock"
MAX_REQUEST_BYTES = 16 * 1024 * 1024


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def decode(line: bytes) -> Message:
    if not line.endswith(b"\n"):
        raise NexrunError(f"a request is one line of at most {MAX_REQUEST_BYTES:,} bytes")
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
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
    listener = socket.socket(socket.AF_UNIX)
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
    listener.listen(512)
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
