"""Memory that a worker shares with its scheduler, which can read it when the worker cannot answer.

A held worker cannot hear a recall, and a dead one cannot say what it had begun. So each ticket has
a *mark*. The scheduler arms it with each step that it sends, and whichever side takes it first,
atomically, owns that step: the worker to call the app's code, or the scheduler to recall it.
"""

import mmap
import os
from collections.abc import Callable
from weakref import WeakSet

from nexrun.system.libc import SpinLocks, unshare

# Places in `numbers`. Moments are those of `time.monotonic`. Tickets count from 1.
HELD_SINCE = 0  # when the running code got the loop; 0 while the hub has it
HOLDER = 1  # the ticket of its run
DEADLINE = 2  # that run's deadline, or infinity
STEPS_REACHED = 3
CANCEL = 4  # set by the scheduler: the ticket of a holder to cancel
ASYNCIO_HELD_SINCE = 5  # when a coroutine began a call that blocks the other coroutines; or 0
ASYNCIO_HOLDER = 6

IN_HOOKS = -1.0
"""The run's function has returned, and its last hooks are being called."""
HELD_SECONDS = 0.25
"""Code that keeps the loop for longer than this *holds* it."""
MAX_TICKETS = 1 << 22  # a page of memory costs nothing until it is used

_REASON, _MARKS = 64, 1024
_STARTED = _MARKS + 4 * MAX_TICKETS
_SUCCEEDED = _STARTED + 8 * MAX_TICKETS
_SIZE = _SUCCEEDED + 8 * MAX_TICKETS


class StatusPage:
    """It closes `fd`. Without one, both sides are in this process, as in a simulation."""

    def __init__(self, fd: int | None = None) -> None:
        if fd is None:
            self._memory = mmap.mmap(-1, _SIZE)
        else:
            os.ftruncate(fd, _SIZE)
            self._memory = mmap.mmap(fd, _SIZE)
            os.close(fd)
            _shared.add(self._memory)
        view = memoryview(self._memory)
        self.numbers = view[:_REASON].cast("d")
        self.started = view[_STARTED:_SUCCEEDED].cast("d")
        """By ticket, when its run started; 0 until then."""
        self.succeeded = view[_SUCCEEDED:].cast("d")
        """By ticket, when its run succeeded with nothing else to tell. Before, 0 or `IN_HOOKS`."""
        self.marks = view[_MARKS:_STARTED].cast("i")
        self.armed = 1
        """What to store in `marks` to arm one."""
        self.take_mark: Callable[[int], bool] = self._take_in_process
        if fd is not None:
            locks = SpinLocks(view[_MARKS:_STARTED])
            self.armed, self.take_mark = locks.unlocked, locks.try_lock

    def request_cancel(self, ticket: int, reason: str) -> None:
        text = reason.encode(errors="replace")[: _MARKS - _REASON - 1] + b"\0"
        self._memory[_REASON : _REASON + len(text)] = text
        self.numbers[CANCEL] = ticket

    def cancel_reason(self) -> str:
        return self._memory[_REASON:_MARKS].partition(b"\0")[0].decode(errors="replace")

    def _take_in_process(self, ticket: int) -> bool:
        armed, self.marks[ticket] = self.marks[ticket], 0
        return bool(armed)


def _unshare_in_child() -> None:
    """A process that the app forks has the worker's code too, and must not speak for it."""
    while _shared:
        unshare(_shared.pop())


_shared: WeakSet[mmap.mmap] = WeakSet()
os.register_at_fork(after_in_child=_unshare_in_child)
