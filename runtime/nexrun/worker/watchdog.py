"""Deadlines for code that holds the loop. No hub timer can fire then, so a kernel signal does.

A greenlet tracer notes in shared memory who has the loop, and arms the signal's timer. The
handler raises in the holder when that is due, and otherwise only warns. C code that keeps the GIL
stops even this: `daemon/supervisor.py` then kills the worker. `deadlines.py` has the usual case.
"""

import os
import signal
import time
from collections.abc import Mapping
from math import inf
from types import FrameType
from typing import Any

import gevent
from greenlet import getcurrent, greenlet, settrace

from nexrun import aio
from nexrun.protocol.status_page import (
    CANCEL,
    DEADLINE,
    HELD_SECONDS,
    HELD_SINCE,
    HOLDER,
    StatusPage,
)
from nexrun.system.libc import SignalTimer
from nexrun.system.logs import log
from nexrun.system.tracebacks import stack_text, users_frames
from nexrun.triggers.durations import format_duration
from nexrun.worker.deadlines import CancelScope, abandoned, cancel, suspend_forever
from nexrun.worker.interrupt import is_safe, raise_in
from nexrun.worker.run import RunContext, active_run, running_run

_CHECK_SECONDS, _RECHECK_SECONDS, _MIN_CHECK_SECONDS = 0.05, 0.0005, 0.00005
_WARN_EVERY_SECONDS = 60.0
_INSIST_AFTER_SECONDS = 1.0


class Watchdog:
    def __init__(self, page: StatusPage, runs: Mapping[int, RunContext]) -> None:
        self._page, self._numbers = page, page.numbers
        self._runs = runs
        self._timer = SignalTimer()
        self._check_at = inf
        self._warned: dict[str, float] = {}
        self._reported = 0.0
        self._checking = self._started = False

    def start(self) -> None:
        signal.signal(self._timer.number, self._on_signal)
        signal.siginterrupt(self._timer.number, False)
        self._tracer = tracer = self._make_tracer(settrace(None))
        settrace(tracer)
        aio.step_hooks.append(self._on_coroutine_step)
        self._started = True
        os.register_at_fork(after_in_child=lambda: settrace(None))

    def stop(self) -> None:
        if self._started:
            self._started = False  # a tracer that was added after ours keeps calling it
            if (newest := settrace(self._tracer_before)) is not self._tracer:
                settrace(newest)
            aio.step_hooks.remove(self._on_coroutine_step)
            self._timer.set(0)
            self._check_at, self._numbers[HELD_SINCE] = -inf, 0
            signal.signal(self._timer.number, signal.SIG_IGN)

    def check_now(self) -> None:
        self._check_after(_MIN_CHECK_SECONDS)

    def announce(self, run: RunContext) -> None:
        """This run has the loop."""
        numbers = self._numbers
        numbers[HOLDER] = 0 if run.ended else run.ticket
        if (scope := run.scope) is None:
            numbers[DEADLINE] = inf
        else:
            numbers[DEADLINE] = scope.deadline
            if scope.due < self._check_at:
                self._check_after(max(_RECHECK_SECONDS, scope.due - time.monotonic()))

    def _make_tracer(self, before: Any) -> Any:
        hub, now, numbers = gevent.get_hub(), time.monotonic, self._numbers
        current, announce = active_run.get, self.announce
        self._tracer_before = before

        def on_switch(event: Any, pair: tuple[greenlet, greenlet]) -> None:
            origin, target = pair
            if target is hub:
                if (held := now() - numbers[HELD_SINCE]) > HELD_SECONDS:
                    self._extend_others(held)
                numbers[HELD_SINCE] = 0.0
            else:
                if origin is hub:  # greenlets that only switch among themselves hold the loop too
                    numbers[HELD_SINCE] = now()
                    if self._check_at == inf:
                        self._check_after(_CHECK_SECONDS)
                if (run := current()) is None:
                    numbers[HOLDER] = 0.0
                else:
                    announce(run)
            if before is not None:
                before(event, pair)

        return on_switch

    def _on_coroutine_step(self) -> None:
        """All coroutines share one greenlet, so each step counts as a switch."""
        now = time.monotonic()
        if (held := now - self._numbers[HELD_SINCE]) > HELD_SECONDS:
            self._extend_others(held)
        self._numbers[HELD_SINCE], self._numbers[HOLDER] = now, 0
        if (run := active_run.get()) is not None:
            self.announce(run)

    def _extend_others(self, seconds: float) -> None:
        """A hold has ended. It is charged to its holder alone."""
        if self._numbers[HELD_SINCE]:
            holder = self._numbers[HOLDER]
            for ticket, run in self._runs.items():
                if run.scope is not None and ticket != holder:
                    run.scope.extend(seconds)

    def _check_after(self, seconds: float) -> None:
        if self._started:
            self._check_at = time.monotonic() + seconds
            self._timer.set(seconds)

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        self._check_at = inf
        since = self._numbers[HELD_SINCE]
        if not since or frame is None:
            return
        self._check_after(_CHECK_SECONDS)
        if self._checking:  # the signal has interrupted its own handler
            return
        self._checking = True
        try:
            if getcurrent() not in abandoned:
                self._check(frame, since)
        finally:
            self._checking = False
        if getcurrent() in abandoned:
            if is_safe(frame, insist=True):
                suspend_forever()
            self.check_now()

    def _check(self, frame: FrameType, since: float) -> None:
        run, now = running_run(), time.monotonic()
        if run is not None:
            self.announce(run)  # it may be an asyncio task that the run started
        if now - since > HELD_SECONDS and since != self._reported:
            self._reported = since
            self._warn(run, frame, now - since)
        if run is not None and run.scope is not None:
            self._enforce(run, run.scope, frame, now, now - since)

    def _enforce(
        self, run: RunContext, scope: CancelScope, frame: FrameType, now: float, held: float
    ) -> None:
        """Raise in the holder if it is due, and the place is safe; otherwise look again."""
        # The hooks of a run that is already cancelled get a moment.
        spared = run.outcome != "running" and held < _INSIST_AFTER_SECONDS
        if self._numbers[CANCEL] == run.ticket and scope.error is None and not spared:
            if not is_safe(frame, insist=held > _INSIST_AFTER_SECONDS):
                return self._check_after(_RECHECK_SECONDS)
            cancel(run, self._page.cancel_reason())
            now = time.monotonic()
        is_target = getcurrent() is scope.target_greenlet()
        # A greenlet that the run started gets its share only if it keeps the loop from the hub.
        if now < scope.due or not (is_target or held > _CHECK_SECONDS):
            self._check_after(max(_RECHECK_SECONDS, min(_CHECK_SECONDS, scope.due - now)))
        elif not is_safe(frame, insist=now - scope.due > _INSIST_AFTER_SECONDS):
            self._check_after(_RECHECK_SECONDS)
        elif scope.exhausted and getcurrent() is scope.greenlet:
            scope.abandon(stack_text(frame))
        else:
            raise_in(frame, scope.next_error() if is_target else gevent.GreenletExit())
        return None

    def _warn(self, run: RunContext | None, frame: FrameType, held: float) -> None:
        place, now = users_frames(frame)[0], time.monotonic()
        culprit = run.name if run else place.f_code.co_qualname
        if now - self._warned.get(culprit, -inf) < _WARN_EVERY_SECONDS:
            return
        if len(self._warned) > 1000:
            self._warned.clear()
        self._warned[culprit] = now
        span = format_duration(held)
        log.warning(
            f"the loop is held, which delays the worker's other tasks and timers, for {span}",
            **({"task": culprit, "run": run.id} if run else {"callback": culprit}),
            at=f"{place.f_code.co_filename}:{place.f_lineno}",
            hint="give this work to a task with .isolated()",
        )
