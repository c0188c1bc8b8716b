"""The control socket. It greets first, so a client that gives up waiting has asked nothing."""

import inspect
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gevent
from gevent.lock import RLock
from gevent.pool import Pool
from gevent.server import StreamServer

from nexrun.errors import NexrunError
from nexrun.operations.daemon_api import DaemonAPI
from nexrun.system import ipc
from nexrun.system.logs import log
from nexrun.system.tracebacks import full_text, summary
from nexrun.text import quoted

_REQUEST_PATIENCE = 5.0
_SEND_PATIENCE = 300.0
_AT_ONCE = 200
_PIECE = 200


class ControlServer:
    def __init__(self, listener: socket.socket, operations: DaemonAPI, link: Callable[[], str]):
        self._operations = operations
        self._handlers: dict[str, Callable[..., Any]] = {
            "ping": lambda: True,
            "status": operations.status,
            "top": operations.top,
            "timers": operations.timers,
            "tasks": operations.added_tasks,
            "run": operations.run,
            "kill": operations.kill,
            "command": operations.command,
            "dashboard": link,
        }
        self._pool = Pool(_AT_ONCE)
        self._server = StreamServer(listener, self._serve, spawn=self._pool)
        self._server.start()

    def stop_accepting(self) -> None:
        self._server.close()

    def finish(self, seconds: float) -> None:
        self.stop_accepting()
        self._pool.join(seconds)

    def _serve(self, connection: socket.socket, _: object) -> None:
        turn = RLock()

        def send(message: ipc.Message) -> None:
            with turn:
                connection.sendall(ipc.encode(message))

        with suppress(OSError), connection.makefile("rb") as incoming:
            connection.settimeout(_SEND_PATIENCE)
            send({"hello": 1})
            with gevent.Timeout(_REQUEST_PATIENCE, TimeoutError):
                line = incoming.readline(ipc.MAX_REQUEST_BYTES)
            if line:
                send(self._answer(line, send))

    def _answer(self, line: bytes, send: Callable[[ipc.Message], None]) -> ipc.Message:
        try:
            request = ipc.decode(line)
            if (handler := self._handlers.get(op := request.pop("op"))) is None:
                raise NexrunError(f"the daemon does not know {quoted(op)}; is it an older version?")
            if "send" in inspect.signature(handler).parameters:
                request["send"] = lambda stream, text: send({"stream": stream, "text": text})
            result = handler(**_checked(handler, request))
            if isinstance(result, list):  # encoding a long one in one go would hold the loop
                for start in self._operations.yielding(range(0, len(result), _PIECE)):
                    send({"items": result[start : start + _PIECE]})
                result = []
        except NexrunError as error:
            return {"error": str(error)}
        except OSError:
            raise
        except Exception as error:
            log.error("a control request failed", exception=full_text(error))
            return {"error": summary(error)}
        return {"result": result}


def _checked(handler: Callable[..., Any], request: ipc.Message) -> ipc.Message:
    signature = inspect.signature(handler)
    try:
        signature.bind(**request)
    except TypeError as error:
        raise NexrunError(f"the request does not fit: {error}") from None
    for name, value in request.items():
        kind = signature.parameters[name].annotation
        fits = isinstance(value, list) and all(isinstance(item, str) for item in value)
        if name != "send" and not (fits if kind == list[str] else isinstance(value, kind)):
            raise NexrunError(f"the request does not fit: {name} cannot be {quoted(value)}")
    return request
