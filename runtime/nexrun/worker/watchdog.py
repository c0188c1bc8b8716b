"""Deadlines for code that holds the loop. No hub timer can fire then, so a kernel signal does.

A greenlet tracer notes in shared memory who has the loop, and sets the signal's timer to when that
holder is due. So no signal comes to code that has no deadline, whose system calls it could break
off. C code that keeps the GIL stops even this: `daemon/supervisor.py` then kills the worker.
`deadlines.py` has the usual case.
"""

import os
import signal
import sys
import time
from collections.abc import Mapping
from math import inf
from types import FrameType
from typing import Any

import gevent
from greenlet import getcurrent, greenlet, settrace

from nexrun import aio
from nexrun.protocol.status_page import (
    ASYNCIO_HELD_SINCE,
    ASYNCIO_HOLDER,
    CANCEL,
    DEADLINE,
    HELD_SECONDS,
    HELD_SINCE,
    HOLDER,
    StatusPage,
)
from nexrun.system.libc import SignalTimer
from nexrun.system.tracebacks import stack_text
from nexrun.worker.deadlines import CancelScope, abandoned, cancel, suspend_forever
from nexrun.worker.hold_warnings import HoldWarnings
from nexrun.worker.interrupt import is_in_library, is_safe
from nexrun.worker.process_state import Streams
from nexrun.worker.run import RunContext, active_run, running_run

_RECHECK_SECONDS = 0.0005
_OTHER_GREENLETS_SECONDS, _INSIST_AFTER_SECONDS = 0.05, 1.0
# A library that is about to wait is better ended there: it expects an exception at a wait, and
# not between taking a connection from its pool and the `try` that gives it back.
_RECHECKS_IN_LIBRARIES = 40


class Watchdog:
    def __init__(self, page: StatusPage, runs: Mapping[int, RunContext]) -> None:
        self._page, self._numbers = page, page.numbers
        self._runs = runs
        self._timer = SignalTimer()
        self._warnings = HoldWarnings(page, runs)
        self._streams = Streams()
        self._armed_for = inf
        self._checking = self._started = False

    def start(self) -> None:
        signal.signal(self._timer.number, self._on_signal)
        signal.siginterrupt(self._timer.number, False)
        self._warnings.start()
        self._tracer = tracer = self._make_tracer(settrace(None))
        settrace(tracer)
        aio.step_hooks.append(self.on_context_change)
        aio.poll_hooks.append(self._on_asyncio_poll)
        self._started = True
        os.register_at_fork(after_in_child=self._forget_in_child)

    def stop(self) -> None:
        if self._started:
            self._started = False  # a tracer that was added after ours keeps calling it
            if (newest := settrace(self._tracer_before)) is not self._tracer:
                settrace(newest)
            aio.step_hooks.remove(self.on_context_change)
            aio.poll_hooks.remove(self._on_asyncio_poll)
            self._warnings.stop()
            self._timer.set(0)
            self._numbers[HELD_SINCE] = 0
            signal.signal(self._timer.number, signal.SIG_IGN)

    def on_call(self, run: RunContext) -> None:
        """Its code is about to be called, in a greenlet that had no run when it got the loop."""
        self._streams.run = run
        self._announce(run)

    def _announce(self, run: RunContext) -> None:
        """This run has the loop."""
        numbers = self._numbers
        numbers[HOLDER] = 0 if run.ended else run.ticket
        if (scope := run.scope) is None:
            numbers[DEADLINE] = due = inf
        else:
            numbers[DEADLINE], due = scope.deadline, scope.due
        if abandoned and getcurrent() in abandoned:
            due = 0.0
        if due != self._armed_for:
            self._arm(due)

    def on_context_change(self) -> None:
        """Coroutines share one greenlet, as do an executor's jobs. Each turn counts as a switch."""
        now = time.monotonic()
        if (held := now - self._numbers[HELD_SINCE]) > HELD_SECONDS:
            self._extend_others(held)
        self._numbers[HELD_SINCE], self._numbers[HOLDER] = now, 0
        self._streams.switch_to(run := active_run.get())
        if run is None:
            self._arm(inf)
        else:
            self._announce(run)

    def waits_for_other_coroutine(self, scope: CancelScope) -> bool:
        numbers = self._numbers
        held = numbers[ASYNCIO_HELD_SINCE] and numbers[ASYNCIO_HOLDER] != scope.run.ticket
        return bool(held) and scope.greenlet in aio.waiting

    def _make_tracer(self, before: Any) -> Any:
        hub, now, numbers = gevent.get_hub(), time.monotonic, self._numbers
        current, announce, warnings = active_run.get, self._announce, self._warnings
        streams, self._tracer_before = self._streams, before

        def on_switch(event: Any, pair: tuple[greenlet, greenlet]) -> None:
            origin, target = pair
            run = None
            if target is hub:
                if (held := now() - numbers[HELD_SINCE]) > HELD_SECONDS:
                    self._extend_others(held)
                if origin is aio.runner and not aio.polling and not numbers[ASYNCIO_HELD_SINCE]:
                    numbers[ASYNCIO_HOLDER], numbers[ASYNCIO_HELD_SINCE] = numbers[HOLDER], now()
                numbers[HELD_SINCE] = 0.0
            else:
                if origin is hub:  # greenlets that only switch among themselves hold the loop too
                    numbers[HELD_SINCE] = since = now()
                    if not warnings.armed:
                        warnings.arm(since)
                if (run := current()) is not None:
                    announce(run)
                else:
                    numbers[HOLDER] = 0.0
                    if self._armed_for != inf:
                        self._arm(inf)
            if (
                sys.stdout is streams.out
                and sys.stderr is streams.err
                and not (run and run.streams)
            ):
                streams.run = run
            else:
                streams.switch_to(run)
            if before is not None:
                before(event, pair)

        return on_switch

    def _on_asyncio_poll(self) -> None:
        if since := self._numbers[ASYNCIO_HELD_SINCE]:
            if (held := time.monotonic() - since) > HELD_SECONDS:
                for run in self._runs.values():
                    if run.scope is not None and self.waits_for_other_coroutine(run.scope):
                        run.scope.extend(held)
            self._numbers[ASYNCIO_HELD_SINCE] = 0.0

    def _extend_others(self, seconds: float) -> None:
        """A hold has ended. It is charged to its holder alone."""
        if self._numbers[HELD_SINCE]:
            holder = self._numbers[HOLDER]
            for ticket, run in self._runs.items():
                if run.scope is not None and ticket != holder:
                    run.scope.extend(seconds)

    def _arm(self, due: float) -> None:
        if self._started and (due < inf or self._armed_for < inf):
            self._armed_for = due
            self._timer.set(max(_RECHECK_SECONDS, due - time.monotonic()) if due < inf else 0)

    def _forget_in_child(self) -> None:
        settrace(None)
        self._started = False

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        """From the timer; or from the scheduler, to cancel the holder."""
        self._armed_for = inf
        if not (since := self._numbers[HELD_SINCE]) or frame is None:
            return
        if self._checking:  # the signal has interrupted its own handler
            self._arm(0.0)
            return
        self._checking, run = True, running_run()
        try:
            if run is not None and run.scope is not None and getcurrent() not in abandoned:
                self._enforce(run, run.scope, frame, time.monotonic() - since)
        finally:
            self._checking = False
            if run is not None and self._armed_for == inf:
                self._announce(run)  # if it is still due, this looks again shortly
        if getcurrent() in abandoned:
            if is_safe(frame, insist=True):
                suspend_forever()
            self._arm(0.0)

    def _enforce(self, run: RunContext, scope: CancelScope, frame: FrameType, held: float) -> None:
        """Raise in the holder if it is due, and the place is safe."""
        # The hooks of a run that is already cancelled get a moment.
        spared = run.outcome != "running" and held < _INSIST_AFTER_SECONDS
        if self._numbers[CANCEL] == run.ticket and scope.error is None and not spared:
            if not is_safe(frame, insist=held > _INSIST_AFTER_SECONDS):
                self._arm(0.0)
                return
            cancel(run, self._page.cancel_reason())
        overdue, is_target = time.monotonic() - scope.due, getcurrent() is scope.target_greenlet()
        # A greenlet that the run started gets its share only if it keeps the loop from the hub.
        if overdue < 0 or not (is_target or held > _OTHER_GREENLETS_SECONDS):
            return
        scope.checks += 1
        if scope.checks < _RECHECKS_IN_LIBRARIES and overdue < 0.1 and is_in_library(frame):
            return
        if not is_safe(frame, insist=overdue > _INSIST_AFTER_SECONDS):
            return
        if scope.exhausted and getcurrent() is scope.greenlet:
            scope.abandon(stack_text(frame))
            return
        raise scope.next_error() if is_target else gevent.GreenletExit()
