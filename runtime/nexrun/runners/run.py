"""A run, as its own code and its hooks see it."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from datetime import datetime
from inspect import isawaitable
from math import inf
from typing import TYPE_CHECKING, Any, Protocol

import gevent

from nexrun import aio
from nexrun.ledger.models import RunRecord, TaskState
from nexrun.output import Output
from nexrun.timers.clock import Clock
from nexrun.triggers.durations import Duration, parse_duration
from nexrun.triggers.zones import to_datetime

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from nexrun.runners.guard import Guard


class Executor(Protocol):
    clock: Clock

    def has_news(self, run: "Run") -> None:
        """It has printed something that is not yet recorded."""

    def abandon(self, run: "Run", error: BaseException) -> None:
        """Its greenlet could not be ended, and was set aside."""


class Run(RunRecord):
    """`id`, `attempt` and `outcome` are as in the ledger. In hooks, `error` is what it raised."""

    __slots__ = (
        *("children", "error", "executor", "gates", "guard", "locks", "manual", "output"),
        *("patient", "stopping", "unsaved", "waits_until", "when_done"),
    )

    def __init__(self, account: TaskState, slot: int, executor: Executor) -> None:
        RunRecord.__init__(self, account, slot)
        self.executor = executor
        self.error: BaseException | None = None
        self.guard: Guard | None = None
        self.output: Output | None = None
        self.stopping: str | None = None  # why it is being cancelled
        self.waits_until = 0.0  # above 0 while it only waits: for a lock, a place or a retry
        self.manual = self.patient = self.unsaved = False
        self.children: tuple[gevent.Greenlet[..., Any], ...] = ()
        self.locks: tuple[str, ...] = ()
        self.gates: tuple[Any, ...] = ()
        self.when_done: tuple[Callable[[], object], ...] = ()

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.task!r} for {self.scheduled_for}: {self.outcome}>"

    @property
    def task(self) -> str:
        """The task's name."""
        return self.account.task.name

    @property
    def scheduled_for(self) -> datetime:
        """The slot, in the task's zone."""
        return to_datetime(self.slot, self.account.task.zone)

    @property
    def deadline(self) -> datetime | None:
        """When this attempt will be ended, if the task has a timeout."""
        if self.guard is None or self.guard.deadline == inf:
            return None
        clock = self.executor.clock
        left = self.guard.deadline - clock.monotonic()
        return to_datetime(round(clock.wall() + left * 1000), self.account.task.zone)

    @property
    def log(self) -> "FilteringBoundLogger":
        """A structlog logger whose lines carry the task and the run, and are kept with it."""
        from nexrun.runners.capture import logger_for

        return logger_for(self)

    def sleep(self, duration: Duration) -> None:
        """Wait on nexrun's clock, which is virtual in a simulation."""
        brief = isinstance(duration, int | float) and 0 <= duration < 0.001
        self.executor.clock.sleep(duration if brief else parse_duration(duration))  # type: ignore[arg-type]

    def spawn(
        self, fn: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> "gevent.Greenlet[..., Any]":
        """Start a greenlet that is killed when the attempt ends."""
        child = gevent.Greenlet(call_in_child, fn, args, kwargs)
        child.gr_context = copy_context()
        if len(self.children) % 64 == 63:
            self.children = tuple(other for other in self.children if not other.dead)
        self.children += (child,)
        child.start()
        return child

    def captured(self) -> str:
        return "" if self.output is None else str(self.output)


active_run: ContextVar[Run | None] = ContextVar("nexrun_run", default=None)


def going_run() -> Run | None:
    """A greenlet may outlive the run that started it, as a shared pool's worker does."""
    run = active_run.get()
    return run if run is not None and run.finished is None else None


def current_run() -> Run:
    """The run whose code, hook or filter is calling."""
    if (run := going_run()) is None:
        raise RuntimeError("current_run() works only inside a run of a task")
    return run


def call_in_child(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        result = fn(*args, **kwargs)
        return aio.wait(result) if isawaitable(result) else result
    except SystemExit:  # gevent would end the whole of a program that embeds the app
        return None
