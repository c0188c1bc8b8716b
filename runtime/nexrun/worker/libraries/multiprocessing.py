"""`multiprocessing` waits for its pipes and locks in C, which gevent does not patch.

Its pools, and loguru's `enqueue=True`, do so in threads. Those are greenlets here, so the first
such wait would stop the one that it waits for.
"""

import os
import select
import sys
import time
from functools import cache, partial, partialmethod, wraps
from math import inf
from typing import Any

import gevent.os
from gevent.socket import wait_read, wait_write

from nexrun.system.imports import when_imported
from nexrun.system.threads import original

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.0002, 0.02


@cache
def make_multiprocessing_cooperate() -> None:
    when_imported("multiprocessing.connection", _adapt_pipes)
    when_imported("multiprocessing.synchronize", _adapt_locks)
    when_imported("multiprocessing.util", _adapt_spawning)


def _adapt_pipes() -> None:
    kind = sys.modules["multiprocessing.connection"].Connection
    kind._recv = partialmethod(kind._recv, read=_read)
    kind._send = partialmethod(kind._send, write=_write)


def _read(fd: int, size: int) -> bytes:
    if not _is_ready(fd, select.POLLIN):
        wait_read(fd)
    return os.read(fd, size)


def _write(fd: int, data: bytes) -> int:
    """Other processes share the pipe, so it must stay blocking. A ready one takes PIPE_BUF."""
    view = memoryview(data)
    for start in range(0, len(view), select.PIPE_BUF):
        if not _is_ready(fd, select.POLLOUT):
            wait_write(fd)
        part = view[start : start + select.PIPE_BUF]
        if (written := os.write(fd, part)) < len(part):
            return start + written
    return len(view)


def _is_ready(fd: int, event: int) -> bool:
    poller = original("select", "poll")()
    poller.register(fd, event)
    return bool(poller.poll(0))


def _adapt_locks() -> None:
    def make_methods(lock: Any) -> None:
        lock.acquire, lock.release = partial(_acquire, lock._semlock), lock._semlock.release

    kind = sys.modules["multiprocessing.synchronize"].SemLock
    kind._make_methods, kind.__enter__ = make_methods, lambda lock: lock.acquire()


def _acquire(semaphore: Any, block: bool = True, timeout: float | None = None) -> bool:
    """A semaphore has no descriptor to wait for."""
    give_up, pause = inf if timeout is None else time.monotonic() + timeout, _FIRST_POLL_SECONDS
    while not semaphore.acquire(False):
        if not block or time.monotonic() >= give_up:
            return False
        gevent.sleep(pause)
        pause = min(2 * pause, _LAST_POLL_SECONDS)
    return True


def _adapt_spawning() -> None:
    """gevent reaps every child, and keeps the exit codes only of those that it knows."""
    util: Any = sys.modules["multiprocessing.util"]
    spawn = util.spawnv_passfds

    @wraps(spawn)
    def spawn_and_watch(*args: Any) -> int:
        gevent.os._watch_child(pid := spawn(*args))  # type: ignore[attr-defined]
        return int(pid)

    util.spawnv_passfds = spawn_and_watch
