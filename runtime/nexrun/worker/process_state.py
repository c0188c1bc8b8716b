"""Each run's own working folder, umask, stdout and stderr, though a process has only one of each.

What a run has changed is swapped in whenever it gets the loop, and out again after.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from greenlet import settrace

from nexrun import aio
from nexrun.worker.run import RunContext, running_run

_chdir, _umask = os.chdir, os.umask
_shared: tuple[str, int] | None = None  # while a run's own are in force


class Streams:
    """Two `redirect_stdout` blocks that overlap would each put back what the other had set.

    Assigning to `sys.stdout` calls nothing, so the watchdog's tracer looks at every switch.
    """

    def __init__(self) -> None:
        self.out, self.err = sys.stdout, sys.stderr  # those of code outside runs
        self.run: RunContext | None = None

    def switch_to(self, run: RunContext | None) -> None:
        if self.run is None:
            self.out, self.err = sys.stdout, sys.stderr
        elif sys.stdout is not self.out or sys.stderr is not self.err:
            self.run.streams = sys.stdout, sys.stderr
        sys.stdout, sys.stderr = (run and run.streams) or (self.out, self.err)
        if run is not None:
            run.streams = None
        self.run = run


def shared_cwd_and_umask() -> tuple[str, int]:
    """Those of code outside runs. The folder is empty if it has been removed."""
    return _shared or _in_force()


@cache
def separate_runs() -> None:
    for name in ("chdir", "fchdir", "umask"):
        setattr(os, name, _for_the_run_alone(getattr(os, name)))
    os.supports_fd.add(os.chdir)


def _for_the_run_alone(change: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(change)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        global _shared
        if (run := running_run()) is None:
            _swap()
            return change(*args, **kwargs)
        before = _shared or _in_force()
        result = change(*args, **kwargs)
        _shared, run.cwd_and_umask = before, _in_force()
        _swap_at_each_switch()
        return result

    return wrapper


@cache
def _swap_at_each_switch() -> None:
    def on_switch(event: Any, pair: Any) -> None:
        _swap()
        if before is not None:
            before(event, pair)

    before: Any = settrace(on_switch)
    aio.step_hooks.append(_swap)


def _swap() -> None:
    global _shared
    run = running_run()
    if run is not None and run.cwd_and_umask is not None:
        wanted, _shared = run.cwd_and_umask, _shared or _in_force()
    elif _shared is not None:
        wanted, _shared = _shared, None
    else:
        return
    _umask(wanted[1])
    with suppress(OSError):
        _chdir(wanted[0])


def _in_force() -> tuple[str, int]:
    _umask(umask := _umask(0o077))
    try:
        return os.getcwd(), umask
    except OSError:
        return "", umask
