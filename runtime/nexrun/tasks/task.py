"""A task: the finished, unchanging definition that the builder makes."""

import random
from collections.abc import Callable
from datetime import tzinfo
from itertools import islice
from typing import Literal, NamedTuple

from nexrun.errors import ScheduleError
from nexrun.tasks.work import Work
from nexrun.triggers.timing import Timing, beyond_calendar
from nexrun.triggers.trigger import Trigger
from nexrun.triggers.zones import END

Overlap = Literal["skip", "queue", "replace"]
_MAX_ERRORS = 200


class Hook(NamedTuple):
    fn: Callable[..., object]
    takes_run: bool


class Filter(NamedTuple):
    """The slot runs only if the hook's answer is `wanted`."""

    hook: Hook
    wanted: bool


class Lock(NamedTuple):
    name: str
    wait: float


class Retry(NamedTuple):
    times: int
    backoff: float
    cap: float
    on: tuple[str, ...]
    """The names of exception classes, since the scheduler never imports them."""

    def delay(self, failed_attempts: int) -> float:
        """Doubles up to the cap; jitter takes off up to a quarter, so herds break up."""
        full = min(self.cap, self.backoff * 2.0 ** min(failed_attempts - 1, 60))
        return full * random.uniform(0.75, 1)


class Policy(NamedTuple):
    """How a task runs. It is plain data, which the scheduler has too."""

    description: str = ""
    timeout: float | None = None
    overlap: Overlap | None = None
    max_copies: int | None = None
    locks: tuple[Lock, ...] = ()
    retry: Retry | None = None
    catch_up: float = 300.0
    catch_up_every: bool = False
    isolated: bool = False
    preload: bool = False
    on_every_server: bool = False
    keep_runs: int = 1000
    keep_days: float = 30
    environments: tuple[str, ...] = ()
    pings: tuple[str, ...] = ()
    expect_success: float | None = None

    @property
    def retries_after_cut(self) -> int:
        """A crash or a stop is none of the exceptions that `retry(on=)` names."""
        retry = self.retry
        return retry.times if retry is not None and type_name(BaseException) in retry.on else 0

    def runs_in(self, environment: str) -> bool:
        return not self.environments or environment.lower() in self.environments


class Hooks(NamedTuple):
    """A task's functions beside its work. They stay in the worker."""

    filters: tuple[Filter, ...] = ()
    before: tuple[Hook, ...] = ()
    on_success: tuple[Hook, ...] = ()
    on_failure: tuple[Hook, ...] = ()
    after: tuple[Hook, ...] = ()


LAST_HOOKS = {
    "succeeded": ("on_success", "after"),
    "failed": ("on_failure", "after"),
    "timed_out": ("on_failure", "after"),
    "interrupted": ("on_failure", "after"),
    "cancelled": ("after",),
}
"""The kinds of hook that are called, in order, when a run that has started ends so."""


class SourceLocation(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def error(self, name: str, problem: object) -> ScheduleError:
        return ScheduleError(f"{self}: task {name!r}: {problem}")


class Task(NamedTuple):
    name: str
    work: Work
    timing: Timing
    trigger: Trigger
    policy: Policy
    hooks: Hooks
    origin: SourceLocation
    named: bool

    @property
    def zone(self) -> tzinfo:
        return self.timing.zone

    def error(self, problem: object) -> ScheduleError:
        return self.origin.error(self.name, problem)


def next_slots(task: Task, after: int, count: int) -> list[int]:
    """Raises if its calendar does not reach that far."""
    slots = list(islice(task.trigger.effective.slots(after, END), count))
    require_calendar(task, after + 1, max(slots, default=after) if len(slots) == count else END)
    return slots


def require_calendar(task: Task, first: int, last: int) -> None:
    if problem := beyond_calendar(task.trigger.effective, first, last):
        raise task.error(problem)


def type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def raise_all(errors: list[str]) -> None:
    """Raise one error with a line for each of these, if there are any."""
    if len(errors) > _MAX_ERRORS + 1:
        more = f"... and {len(errors) - _MAX_ERRORS:,} more"
        errors = [*errors[:_MAX_ERRORS], more]
    if errors:
        raise ScheduleError("\n".join(errors))
