"""The control socket. It greets first, so a client that gives up waiting has asked nothing."""

import inspect
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gevent
from gevent.pool import Pool
from gevent.server import StreamServer

from nexrun.errors import NexrunError
from nexrun.operations.daemon_api import DaemonAPI
from nexrun.system import ipc
from nexrun.system.logs import log
from nexrun.system.tracebacks import full_text, summary
from nexrun.text import quoted

_REQUEST_TIMEOUT_SECONDS, _SEND_TIMEOUT_SECONDS, _FINISH_TIMEOUT_SECONDS = 5.0, 300.0, 1.0
_MAX_CONCURRENT = 200
_ITEMS_PER_LINE = 200
_API_METHODS = ("sync", "status", "top", "timers", "added_tasks", "slots", "run", "kill", "command")


class ControlServer:
    """A request names a method of the API, or one of `others`."""

    def __init__(
        self,
        listener: socket.socket | None,
        api: Callable[[], DaemonAPI],
        **others: Callable[..., Any],
    ) -> None:
        self._api, self._others = api, others
        self._pool = Pool(_MAX_CONCURRENT)
        self._server = None
        if listener is not None:
            self._server = StreamServer(listener, self._handle_client, spawn=self._pool)
            self._server.start()

    def serve_one(self, client: socket.socket) -> None:
        self._pool.spawn(self._handle_client, client, None)

    def finish(self) -> None:
        if self._server is not None:
            self._server.close()
        self._pool.join(_FINISH_TIMEOUT_SECONDS)

    def _handle_client(self, connection: socket.socket, _: object) -> None:
        def send(message: ipc.Message) -> None:
            connection.sendall(ipc.encode(message))

        with suppress(OSError), connection, connection.makefile("rb") as incoming:
            connection.settimeout(_SEND_TIMEOUT_SECONDS)
            send({"hello": 1})
            with gevent.Timeout(_REQUEST_TIMEOUT_SECONDS, TimeoutError):
                line = incoming.readline(ipc.MAX_REQUEST_BYTES)
            if line:
                send(self._answer(line, send))

    def _answer(self, line: bytes, send: Callable[[ipc.Message], None]) -> ipc.Message:
        try:
            request = ipc.decode(line)
            handler = self._handler(request.pop("op"))
            if "send" in inspect.signature(handler).parameters:
                request["send"] = lambda stream, text: send({"stream": stream, "text": text})
            result = handler(**_checked(handler, request))
            if isinstance(result, list):  # encoding a long one in one go would delay the schedule
                for start in self._api().yielding(range(0, len(result), _ITEMS_PER_LINE)):
                    send({"items": result[start : start + _ITEMS_PER_LINE]})
                result = []
        except NexrunError as error:
            return {"error": str(error), "kind": type(error).__name__}
        except OSError:
            raise
        except Exception as error:
            log.error("a control request failed", exception=full_text(error))
            return {"error": summary(error)}
        return {"result": result}

    def _handler(self, op: str) -> Callable[..., Any]:
        if op in _API_METHODS:
            method: Callable[..., Any] = getattr(self._api(), op)
            return method
        if op not in self._others:
            raise NexrunError(f"the daemon does not know {quoted(op)}; is it an older version?")
        return self._others[op]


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
