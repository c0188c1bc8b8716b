"""Calling users' code so that it can be ended: at its deadline, or when it is cancelled."""

from collections.abc import Callable, Mapping, Sequence
from inspect import isawaitable
from math import inf
from typing import Any, NoReturn

import gevent
from greenlet import getcurrent, greenlet

from nexrun import aio
from nexrun.runners.run import Run, active_run
from nexrun.system.logs import log
from nexrun.system.tracebacks import stack_text
from nexrun.timers.clock import Waiter
from nexrun.triggers.durations import format_duration

# Seconds from each throw to the next. The first gap is the time that clean-up code gets.
_GAPS = (3.0, 0.5, 0.5)
_NO_KEYWORDS: Mapping[str, Any] = {}

STOPPED = "the daemon stopped"

set_aside: dict[greenlet, "Guard"] = {}
"""Greenlets that could not be ended. Freeing one would run it again."""


class Deadline(gevent.Timeout):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def __str__(self) -> str:
        return f"it passed its deadline of {format_duration(self.seconds or 0)}"


class Cancelled(BaseException):
    """Thrown into a run that is killed, replaced or stopped."""


class Guard:
    """Throws into the guarded code when it is due: from a timer, or from the watchdog's signal."""

    __slots__ = ("deadline", "due", "error", "greenlet", "run", "throws", "timeout", "timer")

    park_soon: Callable[[], object] | None = None
    """Set by the watchdog: makes its signal come at once."""
    announce: Callable[[Run], object] | None = None
    """Set by the watchdog: tells the supervisor which run has the loop."""

    def __init__(self, run: Run, timeout: float | None) -> None:
        self.run = run
        self.greenlet = getcurrent()
        self.timeout = timeout
        self.error: BaseException | None = None
        self.throws = self.timer = 0
        self.deadline = self.due = inf
        if timeout is not None:
            self._plan(run.executor.clock.monotonic() + timeout)
            self.deadline = self.due

    def cancel(self, reason: str) -> None:
        if self.error is None:
            self.error = Cancelled(reason)
            self._plan(self.run.executor.clock.monotonic())

    def victim(self) -> greenlet:
        """Where the run's code is: in its own greenlet, or in a step of the asyncio loop."""
        context = aio.runner.gr_context if aio.runner else None
        return aio.runner if context and context.get(active_run) is self.run else self.greenlet  # type: ignore[return-value]

    def next_error(self) -> BaseException:
        """What to throw now. The throw after it is planned."""
        self.error = self.error or Deadline(self.timeout or 0)
        gap = _GAPS[min(self.throws, len(_GAPS) - 1)]
        self.throws += 1
        self._plan(self.run.executor.clock.monotonic() + gap)
        return self.error.with_traceback(None)

    @property
    def exhausted(self) -> bool:
        return self.throws >= len(_GAPS)

    def give_up(self, where: str) -> None:
        run, clock = self.run, self.run.executor.clock
        set_aside[self.greenlet] = self
        clock.cancel(self.timer)
        run.guard = None
        for child in run.children:
            child.kill(block=False)
        log.error(
            "code that could not be ended was set aside", task=run.task, run=run.id, stack=where
        )
        run.executor.abandon(run, self.error or Cancelled())

    def _plan(self, due: float) -> None:
        clock = self.run.executor.clock
        clock.cancel(self.timer)
        self.due, self.timer = due, clock.call_at(due, self._throw)

    def _throw(self) -> None:
        victim = self.victim()
        if not self.exhausted or victim is not self.greenlet:
            victim.throw(self.next_error())
            return
        self.give_up(stack_text(victim.gr_frame))
        if Guard.park_soon is not None:
            # Parked in its wait, it would be woken again. So break that wait, refuse it any
            # other, and let the signal park it.
            victim.switch_out = _refuse_to_wait  # type: ignore[attr-defined]
            Guard.park_soon()
            victim.throw(Cancelled())


def _refuse_to_wait() -> NoReturn:
    raise Cancelled


def park_forever() -> NoReturn:
    while True:
        greenlet.switch(gevent.get_hub())


def guarded(
    run: Run,
    timeout: float | None,
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] = _NO_KEYWORDS,
) -> Any:
    """Call and await `fn`. If it was due to be ended, that is raised, whatever it did."""
    if run.stopping is not None and run.outcome == "running":  # its last hooks still get their turn
        raise Cancelled(run.stopping)
    guard = run.guard = Guard(run, timeout)
    if Guard.announce is not None:
        Guard.announce(run)
    try:
        result = fn(*args, **kwargs) if kwargs else fn(*args)
        if result is not None and isawaitable(result):
            result = aio.wait(result)
    except BaseException as error:
        if (overruled := _close(guard)) is not None and overruled is not error:
            raise overruled from error
        raise
    if (guard.timer or run.children) and (overruled := _close(guard)) is not None:
        raise overruled
    run.guard = None
    return result


def _close(guard: Guard) -> BaseException | None:
    if guard.greenlet in set_aside:
        park_forever()
    run, clock = guard.run, guard.run.executor.clock
    run.guard = None
    clock.cancel(guard.timer)
    if guard.error is None and guard.timeout and clock.monotonic() > guard.deadline:
        guard.error = Deadline(guard.timeout)
    if run.children:
        children, run.children = run.children, ()
        gevent.killall(children, block=False)
        gevent.joinall(children, timeout=1)
    return guard.error


def wait_for_turn(run: Run, waiter: Waiter, seconds: float = inf, until: float = inf) -> None:
    """A wait that can be cancelled. A stop that comes before `until` does so at once."""
    run.waits_until = until
    try:
        guarded(run, None, waiter.wait, (seconds,))
    finally:
        run.waits_until = 0.0


def cancel(run: Run, reason: str) -> None:
    run.stopping = run.stopping or reason
    if run.guard is not None:
        run.guard.cancel(reason)


def where(run: Run) -> str:
    """The stack of a run that is waiting."""
    return stack_text(run.guard.victim().gr_frame) if run.guard is not None else ""
