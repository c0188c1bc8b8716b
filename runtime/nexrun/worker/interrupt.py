"""Raising an exception in running code, from a signal handler, without doing harm."""

import os
import sysconfig
from types import FrameType

import gevent

from nexrun import aio
from nexrun.system.tracebacks import PACKAGE, is_users_file
from nexrun.worker.attempt import call_wrapped
from nexrun.worker.deadlines import call_in_scope
from nexrun.worker.threads import POOL_ENTRY

_STDLIB = sysconfig.get_path("stdlib") + os.sep
# Raising anywhere under these can leave one of their locks held.
_UNSAFE_PATHS = (
    PACKAGE,
    os.path.dirname(gevent.__file__) + os.sep,
    "<frozen importlib",
    *(_STDLIB + name for name in ("logging" + os.sep, "threading.py", "queue.py")),
)
# These call users' code, which is fair game; their own lines are not.
_UNSAFE_IF_INNERMOST = _UNSAFE_PATHS + tuple(
    _STDLIB + name for name in ("contextlib.py", "asyncio", "concurrent", "weakref.py")
)
# Where nexrun calls users' code.
_ENTRIES = {
    aio.ENTRY,
    POOL_ENTRY,
    *(fn.__code__ for fn in (call_in_scope, call_wrapped, aio.call)),
}


def is_safe(frame: FrameType, insist: bool) -> bool:
    """Whether raising here leaves no lock held. Insisting overlooks all but the innermost frame."""
    if frame.f_code.co_filename.startswith(_UNSAFE_IF_INNERMOST):
        return False
    outer: FrameType | None = frame
    while outer is not None and not insist and outer.f_code not in _ENTRIES:
        if outer.f_code.co_filename.startswith(_UNSAFE_PATHS):
            return False
        outer = outer.f_back
    return True


def is_in_library(frame: FrameType) -> bool:
    return not is_users_file(frame.f_code.co_filename)
