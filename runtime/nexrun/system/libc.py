"""The Linux calls that Python 3.11 lacks."""

import ctypes
import os
import signal
import sys
import time

LINUX = sys.platform == "linux"
# PyDLL keeps the GIL: these calls return at once, and getting it back could take a while.
_libc = ctypes.PyDLL(None, use_errno=True)
_Timespecs = ctypes.c_long * 4  # an interval, then a first expiry
_ABSOLUTE = 1
_PR_SET_CHILD_SUBREAPER = 36


class _SignalEvent(ctypes.Structure):
    _fields_ = (("value", ctypes.c_void_p), ("number", ctypes.c_int), ("rest", ctypes.c_int * 14))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class TimerFile:
    """A file that becomes readable at a moment of `time.monotonic`."""

    def __init__(self) -> None:
        self.fd = _checked(_libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC))
        self._times = _Timespecs()

    def set(self, moment: float) -> None:
        self._times[2], self._times[3] = divmod(int(moment * 1e9) + 1, 1_000_000_000)
        _libc.timerfd_settime(self.fd, _ABSOLUTE, self._times, None)


class SignalTimer:
    """Sends `number` once after a delay. On Linux a job's own `alarm` cannot disarm it."""

    number = signal.SIGRTMIN + 5 if LINUX else signal.SIGALRM

    def __init__(self) -> None:
        self._id = ctypes.c_void_p()
        self._times = _Timespecs()
        if LINUX:
            self._calls = _libc if hasattr(_libc, "timer_create") else ctypes.PyDLL("librt.so.1")
            event = ctypes.byref(_SignalEvent(None, self.number))
            _checked(self._calls.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._id)))

    def set(self, seconds: float) -> None:
        """Zero disarms it."""
        if LINUX:
            self._times[2], self._times[3] = divmod(int(seconds * 1e9), 1_000_000_000)
            self._calls.timer_settime(self._id, 0, self._times, None)
        else:
            signal.setitimer(signal.ITIMER_REAL, seconds)


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, as PID 1 does."""
    if LINUX:
        _checked(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
