"""The clock on gevent's hub."""

import os
import sys
import time
from collections.abc import Callable
from functools import cache
from math import inf
from typing import Any
from weakref import getweakrefcount

from gevent import get_hub
from greenlet import getcurrent, greenlet

from nexrun.system.libc import TimerFile
from nexrun.timers.clock import Clock

# A burst of work gives way this often, to timers and to I/O.
_YIELD_EVERY_SECONDS = 0.002


class RealClock(Clock):
    """One watcher serves every timer: on Linux a timerfd, as hub timers are only good to 1 ms."""

    def __init__(self) -> None:
        self._hub: Any = get_hub()
        super().__init__(self._hub, time.monotonic)
        self._file = TimerFile() if sys.platform == "linux" else None
        self._watcher: Any = self._hub.loop.io(self._file.fd, 1) if self._file else None
        self._spare: greenlet | None = None
        self._entered: greenlet | None = None  # until its call first waits

    def wall(self) -> float:
        return time.time() * 1000 + self.skew

    def spawn(self, fn: Callable[..., Any], *args: Any) -> None:
        self.soon(self._switch_to_spare, [fn, args])

    def _switch_to_spare(self, call: list[Any]) -> None:
        self._entered, self._spare = self._spare or greenlet(self._make_calls, self.hub), None
        self._entered.switch(call)
        self._entered = None

    def _make_calls(self, call: list[Any]) -> None:
        """The body of a spawned greenlet, which is used again if nobody could tell.

        Python maps a stack for each new greenlet's frames, and unmaps it at the end. That takes
        longer than all the rest of a run. What could tell an old greenlet from a new one is a
        reference to it (a timeout left running, a lock's owner), a weak one or an attribute
        (thread-local data), and its context. So it ends if any of the first three is left.
        It also ends if its call has waited, since whatever resumed it spoils the count.
        """
        me = getcurrent()
        while True:
            references = sys.getrefcount(me)
            call.pop(0)(*call.pop())  # emptied, since whoever switched here still has the list
            in_use = sys.getrefcount(me) != references or getweakrefcount(me) or vars(me)
            if in_use or self._entered is not me:
                return
            me.gr_context, self._spare = None, me
            call = self.hub.switch()

    def _wake(self) -> None:
        if self._queue.armed > -inf:
            self._queue.armed = -inf
            self._hub.loop.run_callback(self._turn)

    def _turn(self) -> None:
        queue, ready, monotonic = self._queue, self._ready, self.monotonic
        queue.armed = -inf
        try:
            for _, _, fn, args in queue.take_due(monotonic()):
                fn(*args)
            yield_at = monotonic() + _YIELD_EVERY_SECONDS
            while ready:
                fn, args = ready.popleft()
                fn(*args)
                if monotonic() > yield_at:
                    break
        except Exception:
            self._hub.handle_error(self, *sys.exc_info())
        finally:
            self._arm(0.0 if ready else queue.next_due())

    def _arm(self, moment: float) -> None:
        self._queue.armed = moment if moment else -inf
        if self._watcher is not None and (moment == inf or self._file is None):
            self._watcher.stop()  # an idle clock lets the program end
        if moment == inf:
            return
        if self._file is None:
            self._watcher = self._hub.loop.timer(max(0.0, moment - self.monotonic()))
            self._watcher.start(self._turn, update=True)
        elif self._watcher is not None:
            self._file.set(moment)
            if not self._watcher.active:
                self._watcher.start(self._turn)


@cache
def real_clock() -> RealClock:
    return RealClock()


def _forget_in_child() -> None:
    """A forked child shares the parent's timerfd, and must not fire the parent's timers."""
    if real_clock.cache_info().currsize:
        clock = real_clock()
        clock._queue.clear()
        clock._ready.clear()
        clock._arm(inf)
        clock._queue.on_earlier = clock._wake = lambda: None  # type: ignore[method-assign]
        real_clock.cache_clear()


os.register_at_fork(after_in_child=_forget_in_child)
