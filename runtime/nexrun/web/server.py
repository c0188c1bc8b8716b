"""The HTTP server. It shares the loop with the schedule, so no client may take much of it.

A connection carries one request, which is read whole, within limits, before it is parsed.
"""

import re
import socket
from contextlib import suppress
from http import HTTPStatus
from io import BytesIO
from typing import Any
from urllib.parse import quote

import gevent
from gevent.pywsgi import WSGIHandler, WSGIServer

from nexrun.operations.daemon_api import DaemonAPI
from nexrun.web.app import make_app
from nexrun.web.auth import Authenticator

_MAX_HEAD_BYTES, _MAX_BODY_BYTES = 32 * 1024, 1024 * 1024
_REQUEST_TIMEOUT_SECONDS, _SEND_TIMEOUT_SECONDS = 5.0, 20.0
_MAX_WAITING, _MAX_CONCURRENT = 128, 32

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_LENGTH = re.compile(rb"\ncontent-length:[ \t]*(\d{1,100})", re.I)


class WebServer:
    def __init__(self, listener: socket.socket, operations: DaemonAPI) -> None:
        self._host, self._port = listener.getsockname()[:2]
        self._auth = Authenticator(operations.state)
        self._server = _Server(listener, make_app(operations, self._auth))

    def start(self) -> None:
        self._server.start()

    def finish(self) -> None:
        """Allow a moment for the answers that are under way."""
        self._server.close()
        with gevent.Timeout(1, False):
            while self._server.answering:
                gevent.sleep(0.01)

    def read_tokens(self) -> None:
        self._auth.read_tokens()

    def link(self) -> str:
        """The token is in the fragment, which a browser sends to no server or proxy."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)
        place = f"[{host}]" if ":" in host else host
        return f"http://{place}:{self._port}/#token={quote(self._auth.token, safe='')}"


class _HttpError(Exception):
    """Its argument is the status to answer with."""


class _Server(WSGIServer):
    max_accept = 8

    def __init__(self, listener: Any, app: Any) -> None:
        super().__init__(
            listener,
            app,
            log=None,
            error_log=None,  # it would quote bad requests, with any token in them
            environ={"SERVER_NAME": "nexrun"},  # or it asks DNS
        )
        self._waiting: dict[socket.socket, None] = {}
        self.answering = 0

    def handle(self, connection: Any, address: Any) -> None:
        with suppress(OSError):
            connection.settimeout(_SEND_TIMEOUT_SECONDS)
            request = self._wait_for_request(connection)
            self.answering += 1
            try:
                _Handler(connection, address, self, BytesIO(request)).handle()  # type: ignore[call-arg]
            finally:
                self.answering -= 1

    def _wait_for_request(self, connection: socket.socket) -> bytes:
        if len(self._waiting) >= _MAX_WAITING:
            # The oldest gives way, so that silent connections cannot lock anyone out.
            del self._waiting[oldest := next(iter(self._waiting))]
            oldest.close()
        self._waiting[connection] = None
        try:
            with gevent.Timeout(_REQUEST_TIMEOUT_SECONDS, TimeoutError):
                try:
                    request = _receive(connection)
                    if self.answering >= _MAX_CONCURRENT:
                        raise _HttpError(HTTPStatus.SERVICE_UNAVAILABLE)
                except _HttpError as error:
                    _refuse(connection, *error.args)
                    raise ConnectionAbortedError from None
                return request
        finally:
            self._waiting.pop(connection, None)


class _Handler(WSGIHandler):
    """What a client does wrong is not worth a traceback. The app logs its own errors."""

    def read_request(self, raw_requestline: str) -> Any:
        try:
            return super().read_request(raw_requestline) and self.get_environ()
        except Exception:
            return False

    def start_response(self, status: str, headers: Any, exc_info: Any = None) -> Any:
        return super().start_response(status, [*headers, ("Connection", "close")], exc_info)

    def handle_error(self, *_: object) -> None:
        self.close_connection = True


def _receive(connection: socket.socket) -> bytes:
    def more() -> bytes:
        if not (piece := connection.recv(_MAX_HEAD_BYTES)):
            raise ConnectionResetError
        return piece

    data, searched = b"", 0
    while not (end := _END_OF_HEAD.search(data, searched - 2, _MAX_HEAD_BYTES)):
        if (searched := len(data)) >= _MAX_HEAD_BYTES:
            raise _HttpError(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        data += more()
    head = data[: end.end()]
    if b"\ntransfer-encoding:" in head.lower():
        raise _HttpError(HTTPStatus.LENGTH_REQUIRED)
    length = int(found[1]) if (found := _LENGTH.search(head)) else 0
    if length > _MAX_BODY_BYTES:
        raise _HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    while len(data) < len(head) + length:
        data += more()
    return data


def _refuse(connection: socket.socket, status: HTTPStatus) -> None:
    head = f"HTTP/1.1 {status.value} {status.phrase}\r\nConnection: close\r\nContent-Length: 0"
    connection.sendall(f"{head}\r\n\r\n".encode())
    connection.shutdown(socket.SHUT_WR)
    for _ in range(64):  # closing on unread data would reset the connection, and lose the answer
        if not connection.recv(_MAX_HEAD_BYTES):
            break
