"""Users' timers. Callbacks run back to back on one greenlet, which is replaced when one waits."""

from collections.abc import Callable
from inspect import isawaitable
from math import inf
from typing import Any

from greenlet import GreenletExit, getcurrent, greenlet

from nexrun import aio
from nexrun.system.logs import log
from nexrun.timers.clock import Clock
from nexrun.timers.queue import TimerQueue

# Where timers are this dense, waking for each would cost more than calling them.
_COALESCE_SECONDS = 0.001
# A core wakes slowly from a long sleep. Waking a little early, to sleep again, hides that.
_WARM_UP_SECONDS = 0.00015


class Tick:
    __slots__ = ("args", "busy", "due", "fn", "id", "owed", "period", "rounds", "timers")

    def __init__(self, timers: Timers, period: float, fn: Callable[..., Any]) -> None:
        self.timers, self.period, self.fn = timers, period, fn
        self.due = timers.now() + period
        self.id = 0
        self.args: tuple[Any, ...] = ()
        self.busy = self.owed = False
        self.rounds = 0

    def __call__(self) -> None:
        timers, period = self.timers, self.period
        self.due += (max(0.0, timers.now() - self.due) // period + 1) * period
        timers.queue.put_back((self.due, self.id, self, ()))
        self.owed = True
        if self.busy:
            return
        self.busy = True
        while self.owed and self.id in timers.queue.live and not timers.frozen:
            self.owed = False
            self.rounds += 1
            try:
                aio.call(self.fn, *self.args)
            except BaseException as error:
                _report(self.id, self.fn, error)
        self.busy = False


class Timers:
    def __init__(self, clock: Callable[[], Clock], now: Callable[[], float]) -> None:
        self.queue = TimerQueue(now, self.replan)
        self.now = self._running_time = now
        self.frozen = False
        self.waiting: set[greenlet] = set()
        """The greenlets of callbacks that have begun and not ended."""
        self._clock = clock  # made on first use, so that importing starts nothing
        self._alarm = 0
        self._dispatcher: greenlet | None = None
        self._idle = True
        self._round = 0.0

    def freeze(self) -> None:
        """Time stands still for the timers until `thaw`."""
        if not self.frozen:
            moment = self.now()
            self.frozen, self.now = True, lambda: moment
            if self._alarm:
                self._clock().cancel(self._alarm)

    def thaw(self) -> None:
        if self.frozen:
            lost = self._running_time() - self.now()
            self.frozen, self.now = False, self._running_time
            timers = sorted(self.queue.live.values())
            self.queue.clear()
            self.queue.armed = inf
            for due, id, fn, args in timers:
                if type(fn) is Tick:
                    fn.due += lost
                self.queue.put_back((due + lost, id, fn, args))

    def replan(self) -> None:
        if self.queue.armed > -inf:
            self.queue.armed = -inf
            if not self.frozen:
                self._clock().soon(self._arm)

    def _arm(self) -> None:
        clock, queue = self._clock(), self.queue
        clock.cancel(self._alarm)
        if not self.frozen:
            queue.armed = due = queue.next_due()
            if queue.crowded(due + _COALESCE_SECONDS) and due > self.now() - _COALESCE_SECONDS:
                due += _COALESCE_SECONDS
            elif due > self.now() + 3 * _WARM_UP_SECONDS:
                due -= _WARM_UP_SECONDS
            self._alarm = clock.call_at(due, self._fire) if due < inf else 0

    def _fire(self) -> None:
        self.queue.armed = -inf
        self._round = self.now()  # what comes due later waits until the hub has had its turn
        try:
            while True:
                if self._dispatcher is None or not self._idle:
                    self._dispatcher = greenlet(self._dispatch, self._clock().hub)
                self._idle = False
                self._dispatcher.switch()
                if self._idle:
                    break
                self.waiting.add(self._dispatcher)
        finally:
            self._arm()

    def _dispatch(self) -> None:
        me, hub = getcurrent(), self._clock().hub
        while True:
            for _, id, fn, args in self.queue.take_due(self._round):
                try:
                    if (result := fn(*args)) is not None and isawaitable(result):
                        aio.wait(result)
                except BaseException as error:
                    _report(id, fn, error)
                if self._dispatcher is not me:
                    self.waiting.discard(me)
                    return
            self._idle = True
            fn = args = result = None  # type: ignore[assignment]
            hub.switch()


def _report(id: int, fn: Callable[..., Any], error: BaseException) -> None:
    if isinstance(error, GreenletExit):
        return
    if isinstance(error, KeyboardInterrupt):
        from gevent import get_hub

        if KeyboardInterrupt in get_hub().SYSTEM_ERROR:  # Ctrl-C, in a program of the user's own
            get_hub().handle_system_error(type(error), error)
            return
    log.app_error("timer failed", error, timer=id, callback=name_of(fn))


def name_of(fn: Callable[..., Any]) -> str:
    return str(getattr(fn, "__qualname__", type(fn).__qualname__))
