"""A virtual clock for jobs that really run, and so really wait: for a program, or for a socket."""

import time
from collections.abc import Callable
from typing import Any

import gevent
from gevent.event import AsyncResult
from greenlet import greenlet

from nexrun.timers.clock import Waiter
from nexrun.timers.virtual import VirtualClock

_POLL_SECONDS = 0.002
# Code that spins without ever waiting must not keep the clock from its deadline.
_MAX_SPIN_SECONDS = 0.5


class HybridClock(VirtualClock):
    """Time stands still while `working()`, though no longer than its next timer is really away."""

    def __init__(self, start: float, working: Callable[[], bool]) -> None:
        super().__init__(start)
        self.hub = gevent.get_hub()  # as in a daemon, so that jobs can mix both kinds of waiting
        self._working = working

    def advance(self, seconds: float) -> None:
        end = self._now + seconds
        while True:
            self._settle()
            if (due := self._queue.next_due()) > end + 1e-6:
                break
            self._now = max(self._now, due)
        self._now = max(self._now, end)

    def _settle(self) -> None:
        began = time.monotonic()
        while True:
            self._do_what_is_due()
            with gevent.Timeout(_MAX_SPIN_SECONDS, False):
                gevent.idle()
            if not self._ready:
                left = self._queue.next_due() - self._now - (time.monotonic() - began)
                if left <= 0 or not self._working():
                    return
                gevent.sleep(_POLL_SECONDS)

    def _do_what_is_due(self) -> None:
        done: AsyncResult[None] = AsyncResult()

        def step() -> None:
            try:
                VirtualClock.advance(self, 0)
                done.set(None)
            except BaseException as error:
                done.set_exception(error)

        loop: Any = gevent.get_hub().loop
        loop.run_callback(step)
        done.get()


def on_the_clock(waiting: greenlet) -> bool:
    """Whether only the clock can wake it."""
    return (frame := waiting.gr_frame) is not None and frame.f_code is Waiter.wait.__code__
