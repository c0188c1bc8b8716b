"""A clock that jumps from one timer to the next."""

from greenlet import getcurrent

from nexrun.timers.clock import Clock


class VirtualClock(Clock):
    """Time passes only in `advance`, which the greenlet that made the clock must call."""

    def __init__(self, start: float) -> None:
        super().__init__(getcurrent(), lambda: self._now)
        self._now = 1.0  # as with the real clock, 0 can stand for "never"
        self._start = start - 1000

    def wall(self) -> float:
        return round(self._start + self._now * 1000, 3)

    def step(self, ms: float) -> None:
        """Set the wall time forward or back, as an operator or a suspend does."""
        self._start += ms

    def stall(self, seconds: float) -> None:
        """Let time pass with nothing running."""
        self._now += seconds

    def advance(self, seconds: float) -> None:
        queue, ready = self._queue, self._ready
        end = self._now + seconds
        while True:
            while ready:
                fn, args = ready.popleft()
                fn(*args)
            if (due := queue.next_due()) > end + 1e-6:
                break
            if due > self._now:
                self._now = due
            for _, _, fn, args in queue.take_due(self._now):
                fn(*args)
        self._now = max(self._now, end)

    def _wake(self) -> None:
        """`advance` looks at the queue after every call."""
