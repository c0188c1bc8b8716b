"""Hearing from clients that an entry has been stored or cancelled. A slow poll is behind this."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import isfinite

import gevent
from gevent.socket import wait_read

from nexrun.ledger import entries
from nexrun.ledger.database import LedgerError, connect, is_postgres
from nexrun.system import ipc
from nexrun.system.state import StateFolder

_RECONNECT_SECONDS = _LISTEN_TIMEOUT_SECONDS = 3.0
_GATHER_SECONDS = 0.002
_MIN_QUEUE_LEN = 10  # net.unix.max_dgram_qlen, unless it was raised
_AFTER_OVERFLOW_MS = 100

OnStored = Callable[[float], object]


def listen(
    state: StateFolder, url: str, app_name: str, now: Callable[[], float], on_stored: OnStored
) -> gevent.Greenlet[..., None]:
    """Until the greenlet is killed, `on_stored` gets the time that each client names."""
    if is_postgres(url):
        return gevent.spawn(_listen_to_server, url, app_name, on_stored)
    return gevent.spawn(
        _listen_to_socket, state, ipc.bind_datagrams(state, ipc.WAKE), now, on_stored
    )


def _listen_to_server(url: str, app_name: str, on_stored: OnStored) -> None:
    db = connect(url, None, 0, partial(gevent.Timeout, _LISTEN_TIMEOUT_SECONDS), app_name)
    while True:
        with suppress(LedgerError), db.statement():
            for payload in db.notifications(entries.channel(db)):  # type: ignore[attr-defined]
                on_stored(_time_in(payload))
        gevent.sleep(_RECONNECT_SECONDS)


def _listen_to_socket(
    state: StateFolder, listener: socket.socket, now: Callable[[], float], on_stored: OnStored
) -> None:
    try:
        while True:
            wait_read(listener.fileno())
            times: list[float] = []
            with suppress(BlockingIOError):
                while len(times) < 1000:
                    times.append(_time_in(listener.recv(64)))
            if len(times) >= _MIN_QUEUE_LEN:  # others may have found the queue full
                times.append(now() + _AFTER_OVERFLOW_MS)
            if times:
                on_stored(min(times))
            gevent.sleep(_GATHER_SECONDS)
    finally:
        listener.close()
        if state.is_intact():
            ipc.unlisten(state, ipc.WAKE)


def _time_in(message: str | bytes) -> float:
    with suppress(ValueError):
        if isfinite(due := float(message)):
            return due
    return 0.0
