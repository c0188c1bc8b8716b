"""Each run's own working folder and umask, though the process has only one of each.

A run that changes either has both swapped in whenever it gets the loop, and out again after.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from greenlet import settrace

from nexrun import aio
from nexrun.worker.run import running_run

_chdir, _umask = os.chdir, os.umask
_shared: tuple[str, int] | None = None  # while a run's own are in force


def shared_cwd_and_umask() -> tuple[str, int]:
    """Those of code outside runs. The folder is empty if it has been removed."""
    return _shared or _in_force()


@cache
def separate_runs() -> None:
    """Call it before the app is imported, if possible: `from os import chdir` keeps the old one."""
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
