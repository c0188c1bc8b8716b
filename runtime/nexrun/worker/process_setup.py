"""Setting up a process that exists to run an app's jobs, so that no job can end or copy it."""

import os
import signal
import sys

from gevent import get_hub
from gevent._hub_local import get_hub_if_exists, set_hub, set_loop

from nexrun.worker.process_state import separate_runs

_abandoned: list[object] = []  # kept, since freeing a waiting greenlet would run it


def own_the_process() -> None:
    get_hub().SYSTEM_ERROR = ()  # so that sys.exit() in a job's greenlet ends only that
    separate_runs()
    os.register_at_fork(after_in_child=_leave_the_daemon_behind)


def _leave_the_daemon_behind() -> None:
    """A job may fork, as multiprocessing does. None of the daemon's greenlets may wake there."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    if (hub := get_hub_if_exists()) is not None:
        _abandoned.append(hub)
        hub.loop.destroy()
        set_hub(None)  # type: ignore[arg-type]
        set_loop(None)  # type: ignore[arg-type]
