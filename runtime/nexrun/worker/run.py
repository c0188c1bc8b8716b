"""A run in the process that calls its code, and the small view of it that this code gets."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from datetime import datetime, tzinfo
from math import inf
from typing import TYPE_CHECKING, Any, Protocol, cast

import gevent

from nexrun import aio
from nexrun.outcomes import Outcome
from nexrun.output import RunOutput
from nexrun.timers.clock import Clock
from nexrun.triggers.durations import Duration, parse_duration
from nexrun.triggers.zones import to_datetime

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from nexrun.protocol.messages import RunInfo
    from nexrun.worker.deadlines import CancelScope
    from nexrun.worker.watchdog import Watchdog


class RunOwner(Protocol):
    clock: Clock
    watchdog: Watchdog | None

    def on_output(self, run: Any, stream: str, text: str) -> None: ...

    def abandon(self, run: Any, error: BaseException, stack: str) -> None:
        """Its greenlet could not be ended, and will never run again."""

    def on_threads_left(self, run: Any, error: BaseException) -> bool:
        """It was cut, and its threads have outlasted their grace. Returns whether to wait on."""


class RunContext:
    """The defaults are on the class, which makes a new one cheap."""

    ticket = 0
    attempt = 1
    key: str | None = None
    arguments = ""
    outcome = "running"
    reason: str | None = None
    error: BaseException | None = None
    ended = False
    scope: CancelScope | None = None
    cancel_reason: str | None = None
    children: tuple[gevent.Greenlet[..., Any], ...] = ()
    cwd_and_umask: tuple[str, int] | None = None
    streams: tuple[Any, Any] | None = None
    """Its own stdout and stderr, while other code has the loop."""
    output: RunOutput | None = None
    _public: Run | None = None

    def __init__(self, owner: RunOwner, name: str, zone: tzinfo, id: int, slot: int) -> None:
        self.owner = owner
        self.name = name
        self.zone = zone
        self.id = id
        self.slot = slot

    def update(self, info: RunInfo) -> None:
        self.id, _, _, self.zone, self.attempt, self.key, self.arguments = info

    def public(self) -> Run:
        if self._public is None:
            self._public = Run(self)
        return self._public

    def own_output(self) -> RunOutput:
        if self.output is None:
            self.output = RunOutput(
                lambda: {"task": self.name, "run": self.id},
                lambda stream, text: self.owner.on_output(self, stream, text),
            )
        return self.output


class Run:
    """A run, as its own code and its hooks see it."""

    __slots__ = ("_context",)

    def __init__(self, context: RunContext) -> None:
        self._context = context

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.task!r} for {self.scheduled_for}: {self.outcome}>"

    @property
    def id(self) -> int:
        """As in the history. Negative if it began while the ledger could not be written."""
        return self._context.id

    @property
    def task(self) -> str:
        """The task's name."""
        return self._context.name

    @property
    def key(self) -> str | None:
        """The key of the entry that asked for this run, if one did."""
        return self._context.key

    @property
    def attempt(self) -> int:
        return self._context.attempt

    @property
    def scheduled_for(self) -> datetime:
        """The slot, in the task's zone or its entry's."""
        return to_datetime(self._context.slot, self._context.zone)

    @property
    def deadline(self) -> datetime | None:
        """When this attempt will be ended, if the task has a timeout."""
        context = self._context
        if context.scope is None or context.scope.deadline == inf:
            return None
        instant = context.scope.deadline * 1000 + context.owner.clock.wall_offset_ms()
        return to_datetime(round(instant), context.zone)

    @property
    def outcome(self) -> Outcome:
        """It is "running" until the last hooks."""
        return cast(Outcome, self._context.outcome)

    @property
    def reason(self) -> str | None:
        return self._context.reason

    @property
    def error(self) -> BaseException | None:
        """For the last hooks: the exception that ended the run."""
        return self._context.error

    @property
    def log(self) -> FilteringBoundLogger:
        """A structlog logger whose lines carry the task and the run, and are kept with it."""
        from nexrun.worker.capture import logger_for

        return logger_for(self._context)

    def sleep(self, duration: Duration) -> None:
        """Wait on nexrun's clock, which is virtual in a simulation."""
        if isinstance(duration, int | float) and 0 <= duration < 0.001:
            self._context.owner.clock.sleep(duration)
        else:
            self._context.owner.clock.sleep(parse_duration(duration))

    def spawn(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> gevent.Greenlet[..., Any]:
        """Start a greenlet that is killed when the attempt ends."""
        context, child = self._context, gevent.Greenlet(call_in_child, fn, args, kwargs)
        child.gr_context = copy_context()
        if len(context.children) % 64 == 63:
            context.children = tuple(other for other in context.children if not other.dead)
        context.children += (child,)
        child.start()
        return child


active_run: ContextVar[RunContext | None] = ContextVar("nexrun_run", default=None)


_only_run: RunContext | None = None

after_each_step: list[Callable[[RunContext], object]] = []
"""Clean-up for libraries, called in the run's greenlet."""


def give_process_to(run: RunContext) -> None:
    """In an isolated run, every thread is that run's."""
    global _only_run
    _only_run = run


def running_run() -> RunContext | None:
    """A greenlet may outlive the run that started it, as a shared pool's worker does."""
    run = active_run.get(_only_run)
    return None if run is None or run.ended else run


def current_run() -> Run:
    """The run whose code, hook or filter is calling."""
    if (run := running_run()) is None:
        raise RuntimeError("current_run() works only inside a run of a task")
    return run.public()


def call_in_child(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return aio.call(fn, *args, **kwargs)
    except SystemExit:  # gevent would end the whole of a program that embeds the app
        return None
