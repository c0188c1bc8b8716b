"""Setting up a worker's process, so that ordinary Python works in a job and harms no other."""

import os
import signal
import sys
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any

from gevent import get_hub
from gevent._hub_local import get_hub_if_exists, set_hub, set_loop

from nexrun.system.file_limit import raise_file_limit
from nexrun.system.imports import when_imported
from nexrun.system.threads import original
from nexrun.worker.child_processes import tag_child_processes
from nexrun.worker.libraries.django import close_django_connections
from nexrun.worker.libraries.multiprocessing import make_multiprocessing_cooperate
from nexrun.worker.libraries.psycopg import cancel_psycopg_queries
from nexrun.worker.process_state import separate_runs
from nexrun.worker.run import running_run
from nexrun.worker.threads import track_threads

_abandoned: list[object] = []  # kept, since freeing a waiting greenlet would run it


def own_the_process() -> None:
    """For a process that exists only to run jobs, unlike a program that embeds the app."""
    get_hub().SYSTEM_ERROR = ()  # so that sys.exit() in a job's greenlet ends only that
    raise_file_limit()
    adapt_python()
    os.register_at_fork(after_in_child=_leave_the_daemon_behind)
    reset_in_forks({signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler})


def reset_in_forks(handlers: Mapping[int, Any], unless: Callable[[], bool] = lambda: False) -> None:
    """A pool ends its processes by SIGTERM, even as they start. So it is blocked until then."""
    masks: dict[int, set[int]] = {}
    thread = original("_thread", "get_ident")

    def block() -> None:
        masks[thread()] = {*signal.pthread_sigmask(signal.SIG_BLOCK, handlers)}

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop(thread()))

    def reset() -> None:
        for number, handler in () if unless() else handlers.items():
            signal.signal(number, handler)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


@cache
def adapt_python() -> None:
    """Call it before the app is imported, if possible: `from os import chdir` keeps the old one."""
    separate_runs()
    track_threads()
    tag_child_processes()
    for name in ("alarm", "setitimer"):
        setattr(signal, name, _refusing_alarms(getattr(signal, name)))
    make_multiprocessing_cooperate()
    when_imported("psycopg", cancel_psycopg_queries)
    when_imported("django.db.backends.signals", close_django_connections)


def forget_hub() -> None:
    """In a forked child: none of the parent's greenlets may wake here."""
    if (hub := get_hub_if_exists()) is not None:
        _abandoned.append(hub)
        hub.loop.destroy()
        set_hub(None)  # type: ignore[arg-type]
        set_loop(None)  # type: ignore[arg-type]


def _refusing_alarms(set_timer: Callable[..., Any]) -> Callable[..., Any]:
    """A process has one alarm, and its handler raises in whichever job has the loop."""
    pid, is_alarm = os.getpid(), set_timer.__name__ == "alarm"

    @wraps(set_timer)
    def wrapper(*args: Any) -> Any:
        sets = args[0] if is_alarm else args[0] == signal.ITIMER_REAL and args[1]
        if sets and running_run() is not None and os.getpid() == pid:
            raise RuntimeError(
                f"signal.{set_timer.__name__} would hit other jobs in the worker; "
                "give the task .timeout() instead, or .isolated()"
            )
        return set_timer(*args)

    return wrapper


def _leave_the_daemon_behind() -> None:
    """A job may fork, as multiprocessing does."""
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    forget_hub()
