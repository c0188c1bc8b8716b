"""Django closes its connections after each request. Here, that is after each step of a run."""

import sys
from collections.abc import Awaitable
from contextlib import suppress
from importlib import import_module
from typing import Any

from greenlet import getcurrent, greenlet

from nexrun import aio
from nexrun.timers.real import real_clock
from nexrun.worker import threads
from nexrun.worker.run import RunContext, after_each_step, running_run

_SWEEP_SECONDS = 1.0

_open: dict[Any, tuple[greenlet, RunContext | None]] = {}
"""Each thread, and so each greenlet, has connections of its own."""
_sweep_due = False


def close_django_connections() -> None:
    sys.modules["django.db.backends.signals"].connection_created.connect(_on_created)
    after_each_step.append(_close_unused)
    aio.wrappers.append(_with_own_thread)


async def _with_own_thread(awaitable: Awaitable[Any]) -> Any:
    """Otherwise the queries of all coroutines would take turns on one lasting connection."""
    async with import_module("asgiref.sync").ThreadSensitiveContext():
        return await awaitable


def _on_created(connection: Any, **_: object) -> None:
    if getcurrent().parent is not None:  # the main greenlet's are the program's own
        _open[connection] = getcurrent(), running_run()
        _sweep_later()


def _close_unused(done: RunContext | None = None) -> None:
    for connection, (owner, run) in list(_open.items()):
        idle = owner is getcurrent() or owner.dead or owner in threads.idle_pool_threads
        if idle and (run is None or run is done or run.ended) and connection in _open:
            del _open[connection]  # first, since closing may wait
            connection.inc_thread_sharing()
            with suppress(Exception):
                connection.close()
            connection.dec_thread_sharing()


def _sweep_later() -> None:
    """For timers, commands and threads, whose end is no step's."""
    global _sweep_due
    if _open and not _sweep_due:
        _sweep_due = True
        real_clock().call_later(_SWEEP_SECONDS, real_clock().spawn, _sweep)


def _sweep() -> None:
    global _sweep_due
    _sweep_due = False
    _close_unused()
    _sweep_later()
