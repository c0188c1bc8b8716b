"""A task: the finished, unchanging definition that a chain of words builds."""

import random
from collections.abc import Callable
from datetime import tzinfo
from typing import Literal, NamedTuple

from nexrun.errors import ScheduleError
from nexrun.tasks.work import Shell, Work
from nexrun.triggers.timing import Timing
from nexrun.triggers.trigger import Trigger

Overlap = Literal["skip", "queue", "replace"]
_MOST_MISTAKES = 200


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
    on: tuple[type[BaseException], ...]

    def delay(self, failed_attempts: int) -> float:
        """Doubles up to the cap; jitter takes off up to a quarter, so herds break up."""
        full = min(self.cap, self.backoff * 2.0 ** min(failed_attempts - 1, 60))
        return full * random.uniform(0.75, 1)


class Policy(NamedTuple):
    """How a task runs: the "how" words."""

    description: str = ""
    timeout: float | None = None
    overlap: Overlap | None = None
    max_copies: int | None = None
    locks: tuple[Lock, ...] = ()
    retry: Retry | None = None
    catch_up: float = 300.0
    catch_up_every: bool = False
    isolated: bool = False
    on_every_server: bool = False
    keep_runs: int = 1000
    keep_days: float = 30
    environments: tuple[str, ...] = ()
    filters: tuple[Filter, ...] = ()
    before: tuple[Hook, ...] = ()
    after: tuple[Hook, ...] = ()
    on_success: tuple[Hook, ...] = ()
    on_failure: tuple[Hook, ...] = ()
    pings: tuple[str, ...] = ()
    expect_success: float | None = None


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
    origin: SourceLocation
    named: bool

    @property
    def zone(self) -> tzinfo:
        return self.timing.zone

    @property
    def needs_process(self) -> bool:
        return self.policy.isolated or type(self.work) is Shell

    def runs_in(self, environment: str) -> bool:
        return not self.policy.environments or environment.lower() in self.policy.environments

    def error(self, problem: object) -> ScheduleError:
        return self.origin.error(self.name, problem)


def raise_all(errors: list[str]) -> None:
    """Raise one error with a line for each mistake, if there are any."""
    if len(errors) > _MOST_MISTAKES + 1:
        more = f"... and {len(errors) - _MOST_MISTAKES:,} more"
        errors = [*errors[:_MOST_MISTAKES], more]
    if errors:
        raise ScheduleError("\n".join(errors))
