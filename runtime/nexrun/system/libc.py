"""Linux calls that Python lacks, that some builds of it leave out, or that must keep the GIL."""

import ctypes
import mmap
import os
import signal
import time

# PyDLL keeps the GIL: these calls return at once, and getting it back could take a while.
_libc = ctypes.PyDLL(None, use_errno=True)
_Timespecs = ctypes.c_long * 4  # an interval, then a first expiry
_ABSOLUTE = _PROCESS_SHARED = _MFD_CLOEXEC = 1
_PR_SET_CHILD_SUBREAPER = 36
_MAP_FIXED = 0x10


def watchdog_signal() -> int:
    return signal.SIGRTMIN + 5


class _SignalEvent(ctypes.Structure):
    _fields_ = (("value", ctypes.c_void_p), ("number", ctypes.c_int), ("rest", ctypes.c_int * 14))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _library(function: str, before_glibc_2_34: str) -> ctypes.PyDLL:
    return ctypes.PyDLL(None if hasattr(_libc, function) else before_glibc_2_34)


class TimerFile:
    """A file that becomes readable at a moment of `time.monotonic`."""

    def __init__(self) -> None:
        self.fd = _checked(_libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC))
        self._times = _Timespecs()

    def set(self, moment: float) -> None:
        self._times[2], self._times[3] = divmod(int(moment * 1e9) + 1, 1_000_000_000)
        _checked(_libc.timerfd_settime(self.fd, _ABSOLUTE, self._times, None))


class SignalTimer:
    """Sends `number` once after a delay. A job's own `alarm` cannot disarm it."""

    def __init__(self) -> None:
        self.number = watchdog_signal()
        self._id = ctypes.c_void_p()
        self._times = _Timespecs()
        self._calls = _library("timer_create", "librt.so.1")
        event = ctypes.byref(_SignalEvent(None, self.number))
        _checked(self._calls.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._id)))

    def set(self, seconds: float) -> None:
        """Zero disarms it."""
        self._times[2], self._times[3] = divmod(int(seconds * 1e9), 1_000_000_000)
        self._calls.timer_settime(self._id, 0, self._times, None)


class SpinLocks:
    """An array of `pthread_spinlock_t`, for the atomic test-and-set that Python lacks.

    Nothing ever spins on one, and it is unlocked by storing `unlocked` in it.
    """

    def __init__(self, memory: memoryview) -> None:
        calls = _library("pthread_spin_trylock", "libpthread.so.0")
        calls.pthread_spin_init(ctypes.byref(sample := ctypes.c_int()), _PROCESS_SHARED)
        self.unlocked = sample.value
        self._first = ctypes.c_int.from_buffer(memory)
        self._try = calls.pthread_spin_trylock

    def try_lock(self, index: int) -> bool:
        return not self._try(ctypes.byref(self._first, 4 * index))


def memfd_create(name: bytes) -> int:
    """conda-forge's Python has no `os.memfd_create`."""
    return _checked(_libc.memfd_create(name, _MFD_CLOEXEC))


def unshare(memory: mmap.mmap) -> None:
    """Put private zeroes in the place of shared memory. Views of it stay valid."""
    start, size = ctypes.byref(ctypes.c_char.from_buffer(memory)), ctypes.c_size_t(len(memory))
    flags = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    _libc.mmap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))


def trim_heap() -> None:
    """Give freed memory back to the kernel, which glibc does not do by itself. musl does."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, as PID 1 does."""
    _checked(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
