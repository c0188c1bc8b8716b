"""The one clock: all reading of time, waiting and starting of greenlets."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from math import inf
from typing import Any

from greenlet import getcurrent, greenlet

from nexrun.timers.queue import TimerQueue


class Clock(ABC):
    """Its callbacks run in `hub`, the greenlet to which all others return, and never wait."""

    skew = 0.0
    """Milliseconds added to the machine's wall time, so that a fleet agrees on it."""

    def __init__(self, hub: greenlet, monotonic: Callable[[], float]) -> None:
        self.hub = hub
        self.monotonic = monotonic
        self._queue = TimerQueue(monotonic, self._wake)
        self._ready: deque[tuple[Callable[..., Any], tuple[Any, ...]]] = deque()

    @abstractmethod
    def wall(self) -> float:
        """Milliseconds since the epoch."""

    def wall_offset_ms(self) -> float:
        """What to add to monotonic milliseconds to get wall time. It is never too little."""
        return -self.monotonic() * 1000 + self.wall()

    @abstractmethod
    def _wake(self) -> None:
        """There is work earlier than planned."""

    def call_at(self, moment: float, fn: Callable[..., Any], *args: Any) -> int:
        return self._queue.add(moment, fn, args)

    def call_later(self, seconds: float, fn: Callable[..., Any], *args: Any) -> int:
        return self._queue.add(self.monotonic() + seconds, fn, args)

    def cancel(self, timer: int) -> None:
        queue = self._queue
        if queue.live.pop(timer, None) and not queue.live:
            self._wake()

    def soon(self, fn: Callable[..., Any], *args: Any) -> None:
        """Call `fn` after everything else that is ready."""
        self._ready.append((fn, args))
        if self._queue.armed > -inf:
            self._wake()

    def spawn(self, fn: Callable[..., Any], *args: Any) -> None:
        self.soon(greenlet(fn, self.hub).switch, *args)

    def sleep(self, seconds: float) -> None:
        Waiter(self).wait(seconds)


class Waiter:
    """One greenlet waits on it, once."""

    __slots__ = ("_clock", "_greenlet", "woken")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._greenlet: greenlet | None = None
        self.woken = False

    def wait(self, seconds: float = inf) -> bool:
        """Whether it was woken in time."""
        if not self.woken:
            clock = self._clock
            timer = clock.call_later(seconds, self._resume) if seconds < inf else 0
            self._greenlet = getcurrent()
            try:
                clock.hub.switch()
            finally:
                self._greenlet = None
                clock.cancel(timer)
        return self.woken

    def wake(self) -> None:
        self.woken = True
        self._clock.soon(self._resume)

    def wake_first(self) -> None:
        """Ahead of the runs that are ready to start, however many they are."""
        self.woken = True
        self._clock.call_at(0.0, self._resume)

    def _resume(self) -> None:
        if self._greenlet is not None:
            self._greenlet.switch()
