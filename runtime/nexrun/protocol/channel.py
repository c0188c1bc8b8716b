"""A socket that carries messages both ways, in order."""

import os
import socket
import time
from _socket import socket as RawSocket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from nexrun.protocol import codec
from nexrun.protocol.messages import KINDS, Message
from nexrun.system.logs import log

_READ_BYTES = 64 * 1024


class Connection:
    """A channel's end that blocks, for a process with the app's code.

    The scheduler always reads, so a send is short. When it returns, the message has left the
    process, and neither a crash nor a job that holds the loop can lose it.
    """

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = RawSocket(fileno=fd)  # gevent's would wait in the hub
        self._socket.setblocking(True)
        self._received = bytearray()
        self._unsent: deque[bytes] = deque()
        self._sending, self._sent = False, 0
        self._watchers: list[Any] = []
        self.closed = False
        _open.add(self)

    def send(self, message: Message) -> None:
        """If the other end is gone, the message is dropped: the reader learns of it."""
        self._unsent.append(codec.encode(message))
        while self._unsent and not self._sending:  # a signal handler or a thread may send too
            self._sending = True
            try:
                with suppress(OSError):
                    self._socket.sendall(self._unsent.popleft(), socket.MSG_NOSIGNAL)
            finally:
                self._sending, self._sent = False, self._sent + 1

    def flush(self) -> None:
        """Before an exit: `send` leaves its message to any thread that is sending already."""
        wanted = self._sent + len(self._unsent) + self._sending
        while self._sent < wanted and (self._unsent or self._sending):
            time.sleep(0.001)

    def receive(self) -> Message:
        """Block until the next message. Raises EOFError at the end."""
        while (message := next(self._parse(), None)) is None:
            self._read(0)
        return message

    def listen(
        self, on_message: Callable[[Any], object], on_close: Callable[[], object] = lambda: None
    ) -> None:
        """Have gevent's hub call these, so they must not wait."""
        self._on_message, self._on_close = on_message, on_close
        self._watch(1).start(self.poll)

    def poll(self) -> bool:
        """Handle some of what has arrived. False if nothing had."""
        messages: list[Message] = []
        ended = False
        try:
            self._read(socket.MSG_DONTWAIT)
            messages.extend(self._parse())
        except BlockingIOError:
            return False
        except EOFError:
            ended = True
        for message in messages:
            try:
                self._on_message(message)
            except Exception as bug:  # gevent would stop the watcher, and nothing more be heard
                log.bug(f"handling {type(message).__name__}", bug)
        if ended and not self.closed:
            self.close()
            self._on_close()
        return not ended

    def drain(self) -> None:
        """Handle all that a process that has ended had sent."""
        while self.poll():
            pass

    def close(self) -> None:
        self.closed = True
        while self._watchers:
            self._watchers.pop().close()
        self._socket.close()

    def _watch(self, events: int) -> Any:
        from gevent import get_hub

        self._watchers.append(watcher := get_hub().loop.io(self._socket.fileno(), events))
        return watcher

    def _read(self, flags: int) -> None:
        try:
            data = self._socket.recv(_READ_BYTES, flags)
        except BlockingIOError:
            raise
        except OSError:
            raise EOFError from None
        if not data:
            raise EOFError
        self._received += data

    def _parse(self) -> Iterator[Message]:
        """A job may write to any descriptor. What is not a message ends the channel."""
        received, start = self._received, codec.HEADER.size
        while len(received) >= start:
            length, kind = codec.HEADER.unpack_from(received)
            if kind >= len(KINDS):
                raise EOFError
            if len(received) < start + length:
                return
            body = received[start : start + length]
            del received[: start + length]
            try:
                message = codec.decode(kind, body)
            except Exception:
                raise EOFError from None
            yield message


class BufferedConnection(Connection):
    """The scheduler's end. It never blocks, however long the other takes to read."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self._buffer = bytearray()
        self._writable = self._watch(2)

    def send(self, message: Message) -> None:
        if not self.closed:
            self._buffer += codec.encode(message)
            if not self._writable.active:
                self._write()

    def _write(self) -> None:
        try:
            sent = self._socket.send(self._buffer, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except BlockingIOError:
            sent = 0
        except OSError:
            sent = len(self._buffer)
        del self._buffer[:sent]
        if not self._buffer:
            self._writable.stop()
        elif not self._writable.active:
            self._writable.start(self._write)


def _close_in_child() -> None:
    """A process that a job forks must not speak for the worker, nor keep its channel open."""
    for connection in list(_open):
        connection.close()


_open: WeakSet[Connection] = WeakSet()
os.register_at_fork(after_in_child=_close_in_child)
