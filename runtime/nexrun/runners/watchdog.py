"""Watches code that holds the loop. No hub timer can fire then, so it works by a kernel signal."""

import os
import signal
import time
from math import inf
from types import FrameType
from typing import Any

import gevent
from greenlet import getcurrent, greenlet, settrace

from nexrun import aio
from nexrun.ledger.controls import KILLED
from nexrun.runners.guard import STOPPED, Guard, cancel, park_forever, set_aside
from nexrun.runners.interrupt import is_safe, raise_in
from nexrun.runners.run import Run, active_run, going_run
from nexrun.system.libc import SignalTimer
from nexrun.system.logs import log
from nexrun.system.tracebacks import stack_text, users_frames
from nexrun.system.vitals import DEADLINE, HELD_SINCE, HOLDER, KILL, NAME, Vitals
from nexrun.triggers.durations import format_duration

_LOOK = 0.05
_LOOK_AGAIN = 0.0005
_AT_ONCE = 0.00005
_LONG_HOLD = 0.25
_QUIET = 60.0
_INSIST = 1.0


class Watchdog:
    def __init__(self, vitals: Vitals) -> None:
        self.cancel_at = inf
        """From then on, the daemon is stopping: whatever run holds the loop is cancelled."""
        self._vitals = vitals
        self._timer = SignalTimer()
        self._looks_at = inf
        self._warned: dict[str, float] = {}
        self._reported = 0.0
        self._looking = False

    def start(self) -> None:
        signal.signal(SignalTimer.number, self._on_signal)
        signal.siginterrupt(SignalTimer.number, False)
        aio.adapt_asyncio()
        self._tracer = settrace(None)
        settrace(self._make_tracer())
        Guard.park_soon = lambda: self._look_in(_AT_ONCE)
        os.register_at_fork(after_in_child=lambda: settrace(None))

    def stop(self) -> None:
        if Guard.announce is None:
            return
        settrace(self._tracer)
        Guard.park_soon = Guard.announce = aio.on_step = None
        self._timer.set(0)
        self._vitals.numbers[HELD_SINCE] = 0
        signal.signal(SignalTimer.number, signal.SIG_IGN)

    def _make_tracer(self) -> Any:
        hub, now, before = gevent.get_hub(), time.monotonic, self._tracer
        numbers, page, running = self._vitals.numbers, self._vitals.page, active_run.get

        def switched(event: Any, pair: tuple[greenlet, greenlet]) -> None:
            if pair[1] is hub:
                numbers[HELD_SINCE] = 0.0
            else:
                numbers[HELD_SINCE] = now()
                if self._looks_at == inf:
                    self._look_in(_LOOK)
                if (run := running()) is None:
                    numbers[HOLDER] = 0.0
                else:
                    announce(run)
            if before is not None:
                before(event, pair)

        def announce(run: Run) -> None:
            name = run.account.task.name.encode() + b"\0"
            page[NAME : NAME + len(name)] = name
            numbers[HOLDER] = run.id
            if (guard := run.guard) is None:
                numbers[DEADLINE] = inf
            else:
                numbers[DEADLINE] = guard.deadline
                if guard.due < self._looks_at:
                    self._look_in(max(_LOOK_AGAIN, guard.due - now()))

        def stepped() -> None:
            if (run := running()) is not None:
                announce(run)

        Guard.announce, aio.on_step = announce, stepped
        return switched

    def _look_in(self, seconds: float) -> None:
        self._looks_at = time.monotonic() + seconds
        self._timer.set(seconds)

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        self._looks_at = inf
        since = self._vitals.numbers[HELD_SINCE]
        if not since or frame is None:
            return
        self._look_in(_LOOK)
        if self._looking:  # the signal has interrupted its own handler
            return
        self._looking = True
        try:
            if getcurrent() not in set_aside:
                self._look(frame, since)
        finally:
            self._looking = False
        if getcurrent() in set_aside:
            if is_safe(frame, insist=True):
                park_forever()
            self._look_in(_AT_ONCE)

    def _look(self, frame: FrameType, since: float) -> None:
        run, now = going_run(), time.monotonic()
        if run is not None and Guard.announce is not None:
            Guard.announce(run)  # it may be an asyncio task that the run started
        if now - since > _LONG_HOLD and since != self._reported:
            self._warn(run, frame, since, now)
        if run is not None and run.guard is not None:
            self._enforce(run, run.guard, frame, now, now - since)

    def _enforce(self, run: Run, guard: Guard, frame: FrameType, now: float, held: float) -> None:
        killed = self._vitals.numbers[KILL] == run.id
        # The hooks of a run that is already cancelled get a moment.
        spared = guard.error is not None or (run.stopping is not None and held < _INSIST)
        wanted = (killed or now >= self.cancel_at) and not spared
        is_victim = getcurrent() is guard.victim()
        # A greenlet that the run started gets its share only if it keeps the loop from the hub.
        if not wanted and (now < guard.due or not (is_victim or held > _LOOK)):
            self._look_in(max(_LOOK_AGAIN, min(_LOOK, guard.due - now)))
        elif not is_safe(frame, insist=now - min(guard.due, self.cancel_at) > _INSIST):
            self._look_in(_LOOK_AGAIN)
        else:
            if wanted:
                cancel(run, KILLED if killed else STOPPED)
            if guard.exhausted and getcurrent() is guard.greenlet:
                guard.give_up(stack_text(frame))
            else:
                raise_in(frame, guard.next_error() if is_victim else gevent.GreenletExit())

    def _warn(self, run: Run | None, frame: FrameType, since: float, now: float) -> None:
        place = users_frames(frame)[0]
        culprit = run.task if run else place.f_code.co_qualname
        self._reported = since
        if now - self._warned.get(culprit, -inf) < _QUIET:
            return
        if len(self._warned) > 1000:
            self._warned.clear()
        self._warned[culprit] = now
        log.warning(
            f"the loop is held, which delays every other task and timer, "
            f"for {format_duration(now - since)}",
            **({"task": culprit, "run": run.id} if run else {"callback": culprit}),
            at=f"{place.f_code.co_filename}:{place.f_lineno}",
            hint="give this work to a task with .isolated()",
        )
