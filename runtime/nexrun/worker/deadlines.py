"""Enforcing a run's deadline, or its cancellation, in the process that calls its code.

Code that waits is ended here: a timer throws `gevent.Timeout` into its greenlet. Code that computes
is ended by a signal, in `watchdog.py`. For code that is stuck in C, `daemon/supervisor.py` kills
the worker. Shell and isolated runs are timed by `scheduler/process_runs.py`.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import isawaitable
from math import inf
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NoReturn

import gevent
from greenlet import getcurrent, greenlet

from nexrun import aio
from nexrun.protocol.messages import deadline_passed
from nexrun.system.logs import log
from nexrun.system.tracebacks import full_text, stack_text
from nexrun.worker.background import Background
from nexrun.worker.run import RunContext, active_run

# From each throw to the next. The first gap is the time that clean-up code gets.
_THROW_GAPS_SECONDS = (3.0, 0.5, 0.5)
_THREADS_GRACE_SECONDS = 5.0
_NO_KEYWORDS: Mapping[str, Any] = {}

abandoned: set[greenlet] = set()
"""Greenlets that could not be ended. Freeing one would run it again."""


class DeadlineExceeded(gevent.Timeout):
    def __init__(self, seconds: float | None) -> None:
        super().__init__()
        self.seconds = seconds

    def __str__(self) -> str:
        return str(deadline_passed(self.seconds).reason)


class Cancelled(BaseException):
    """Thrown into a run that is killed, replaced or stopped."""


class CancelScope:
    """One call of users' code. When it is `due`, an exception is thrown into it."""

    error: BaseException | None = None
    throws = timer = checks = 0
    deadline = due = inf
    closed = False
    _background: Background | None = None

    def __init__(self, run: RunContext, timeout: float | None) -> None:
        self.run = run
        self.greenlet = getcurrent()
        self.timeout = timeout
        if timeout is not None:
            self.deadline = run.owner.clock.monotonic() + timeout
            self._plan(self.deadline)

    def background(self) -> Background:
        self._background = self._background or Background()
        return self._background

    def cancel(self, reason: str) -> None:
        if self.error is None:
            self.error = Cancelled(reason)
            self._plan(self.run.owner.clock.monotonic())

    def extend(self, seconds: float) -> None:
        """Other code has held the loop for this long, which is not charged to this run."""
        if self.due < inf and (self.error is None or self.throws):
            self.deadline += seconds
            self._plan(self.due + seconds)

    def target_greenlet(self) -> greenlet:
        """Where the run's code is: in its own greenlet, or in a step of the asyncio loop."""
        context = aio.runner.gr_context if aio.runner else None
        if aio.runner and context and context.get(active_run) is self.run:
            return aio.runner
        return self.greenlet

    def next_error(self) -> BaseException:
        """Return what to throw now, and plan the throw after it."""
        self.error = self.error or DeadlineExceeded(self.timeout)
        gap = _THROW_GAPS_SECONDS[min(self.throws, len(_THROW_GAPS_SECONDS) - 1)]
        self.throws += 1
        self._interrupt_background()
        self._plan(self.run.owner.clock.monotonic() + gap)
        return self.error.with_traceback(None)

    @property
    def exhausted(self) -> bool:
        return self.throws >= len(_THROW_GAPS_SECONDS)

    def abandon(self, stack: str) -> None:
        run = self.run
        abandoned.add(self.greenlet)
        run.owner.clock.cancel(self.timer)
        run.scope = None
        for child in run.children:
            child.kill(block=False)
        if self._background is not None:
            run.owner.clock.spawn(self._background.end_processes)
        event = "code that could not be ended was abandoned"
        log.error(event, task=run.name, run=run.id, stack=stack)
        run.owner.abandon(run, self.error or Cancelled(), stack)

    def wait_for_background(self, error: BaseException) -> None:
        """The call was cut, and has returned. Its run keeps its locks until its work has ended."""
        if (background := self._background) is None:
            return
        owner, grace_ends = (
            self.run.owner,
            self.run.owner.clock.monotonic() + _THREADS_GRACE_SECONDS,
        )
        self._interrupt_background()
        gevent.sleep(0.001)
        background.end_processes()
        while background.busy:
            if owner.clock.monotonic() > grace_ends:
                if not owner.on_threads_left(self.run, error):
                    break
                grace_ends = inf
            gevent.sleep(0.02)
        background.end_processes()  # those that its threads started meanwhile

    def _interrupt_background(self) -> None:
        if self._background is not None:
            self._background.interrupt(self.run.owner.clock, Cancelled(str(self.error)))

    def _plan(self, due: float) -> None:
        clock = self.run.owner.clock
        clock.cancel(self.timer)
        self.due, self.timer = due, 0 if self.closed else clock.call_at(due, self._throw)

    def _throw(self) -> None:
        target, watchdog = self.target_greenlet(), self.run.owner.watchdog
        if self.error is None and watchdog and watchdog.waits_for_other_coroutine(self):
            # That time is not charged to it. The watchdog extends the deadline afterwards.
            self.timer = self.run.owner.clock.call_later(0.05, self._throw)
        elif not self.exhausted or target is not self.greenlet:
            target.throw(self.next_error())
        else:
            self.abandon(stack_text(target.gr_frame))
            if watchdog is not None:
                # Left in its wait, it would be woken again. So break that wait, refuse it any
                # other, and let the signal suspend it for good.
                target.switch_out = _refuse_to_wait  # type: ignore[attr-defined]
                target.throw(Cancelled())


def _refuse_to_wait() -> NoReturn:
    raise Cancelled


def suspend_forever() -> NoReturn:
    while True:
        greenlet.switch(gevent.get_hub())


def call_in_scope(
    run: RunContext,
    timeout: float | None,
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] = _NO_KEYWORDS,
) -> Any:
    """Call and await `fn`. If it was due to be ended, that is raised, whatever it did."""
    if run.cancel_reason is not None and run.outcome == "running":  # its last hooks still run
        raise Cancelled(run.cancel_reason)
    scope = run.scope = CancelScope(run, timeout)
    if (watchdog := run.owner.watchdog) is not None:
        watchdog.on_call(run)
    pid = os.getpid()
    try:
        result = fn(*args, **kwargs) if kwargs else fn(*args)
        if result is not None:
            result = completed(result)
    except BaseException as error:
        if os.getpid() != pid:
            _exit_forked_child(error)
        if (overruled := _close(scope)) is not None and overruled is not error:
            raise overruled from error
        raise
    if os.getpid() != pid:
        _exit_forked_child(SystemExit())
    if (scope.timer or run.children) and (overruled := _close(scope)) is not None:
        raise overruled
    run.scope = None
    return result


def completed(result: Any) -> Any:
    """Await what a call returned, if need be. A lambda or decorator may have hidden its kind."""
    if isinstance(result, GeneratorType | AsyncGeneratorType) and result.__name__ != "<genexpr>":
        raise TypeError(
            f"{result.__qualname__} is a generator function, so its body never ran; "
            "remove its yield, or loop over it"
        )
    return aio.wait(result) if isawaitable(result) else result


def _exit_forked_child(error: BaseException) -> NoReturn:
    """A child that the code forked has left that code. It must not go on as the run."""
    code = error.code if isinstance(error, SystemExit) else full_text(error)
    with suppress(Exception):
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code or 0 if isinstance(code, int | None) else 1)


def _close(scope: CancelScope) -> BaseException | None:
    if scope.greenlet in abandoned:
        suspend_forever()
    run, clock = scope.run, scope.run.owner.clock
    clock.cancel(scope.timer)
    if scope.error is None and clock.monotonic() > scope.deadline:
        scope.error = DeadlineExceeded(scope.timeout)
    # The scope stays while its work is ended, so that the watchdog can end a thread that computes.
    scope.closed, error = True, scope.error
    try:
        if run.children:
            children, run.children = run.children, ()
            gevent.killall(children, block=False)
            gevent.joinall(children, timeout=1)
        if error is not None:
            scope.wait_for_background(error)
    finally:
        run.scope = scope.error = None
    return error


def cancel(run: RunContext, reason: str) -> None:
    run.cancel_reason = run.cancel_reason or reason
    if run.scope is not None:
        run.scope.cancel(reason)
