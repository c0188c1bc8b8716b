"""A run that is claimed and not yet recorded, as the scheduler sees it."""

from collections.abc import Callable, Generator
from datetime import tzinfo
from enum import Enum, auto
from math import inf
from typing import TYPE_CHECKING

from nexrun.ledger.models import RunRecord, TaskState
from nexrun.ledger.waits import TASK_GONE
from nexrun.protocol.messages import Action, Result, RunInfo, StepDone
from nexrun.triggers.zones import stored_zone

if TYPE_CHECKING:
    from nexrun.scheduler.limiter import ConcurrencyLimiter
    from nexrun.scheduler.worker_handle import WorkerHandle


type Coroutine[T] = Generator[float, None, T]
"""A part of a run's life that can wait, at a tenth of a greenlet's cost.

It yields the most seconds to wait. It may be resumed sooner, also for no reason, so each wait is a
loop around its own condition.
"""


class Source(Enum):
    SCHEDULE = auto()
    AT_START = auto()
    MANUAL = auto()
    CATCH_UP = auto()  # one of the slots of `catch_up(every=True)`
    ENTRY = auto()  # a slot of a repeating entry
    QUEUED = auto()  # a one-off entry, which only a filter skips
    RECOVERY = auto()  # it has started elsewhere, and was adopted


class Run(RunRecord):
    source = Source.SCHEDULE
    start_at = 0.0
    """For a run that is sent ahead, the monotonic time of its slot."""
    life: Coroutine[None] | None = None
    timer = 0
    cancel_reason: str | None = None
    cancel_outcome = "cancelled"
    cancelled_at = inf
    may_retry = True
    attempt_begun = attempt_reported = 0
    """The last attempt that is known to have begun; and the last that clients know of."""
    interrupted = False
    """It was cancelled by a stop or a fault, and not on purpose."""
    start_reported = False
    waits_until = 0.0
    """Above 0 while it only waits: for a lock, a place or a retry."""
    waits_for: str | None = None
    """What it waits for just now. Only a wait that lasts becomes `waiting`."""
    attempt_started: float | None = None
    """For attempts after the first."""
    reloads = 0
    """The scheduler's count of them, when it got its spec."""
    result: Result | None = None
    on_finish: tuple[Callable[[], object], ...] = ()
    on_output: Callable[[str, str], object] | None = None

    # What admission has given it.
    counted = False
    places: tuple[ConcurrencyLimiter, ...] = ()

    # Where the dispatcher has it.
    worker: WorkerHandle | None = None
    ticket = 0
    action: Action | None = None
    """The step whose `reply` it waits for."""
    reply: StepDone | None = None
    reply_at_exit: StepDone | None = None
    """While it waits for threads that only its worker's exit may end."""

    def __init__(self, task: TaskState, slot: int) -> None:
        self.task = task
        self.slot = slot
        self.spec = task.spec

    def __str__(self) -> str:
        return f"run {self.id} of {self.spec.name!r}"

    @property
    def always_waits(self) -> bool:
        """For locks and places, whatever its task says: its slot will not come again."""
        return self.source in (Source.CATCH_UP, Source.QUEUED, Source.RECOVERY)

    @property
    def zone(self) -> tzinfo:
        return stored_zone(self.entry.zone) if self.entry and self.entry.zone else self.spec.zone

    def info(self) -> RunInfo:
        facts = self.id, self.spec.name, self.slot, self.zone, self.attempt
        return RunInfo(*facts, self.key, self.entry.arguments if self.entry else "")


class RunEnded(Exception):
    """Ends a run between its steps."""

    def __init__(self, outcome: str, reason: str) -> None:
        self.result = Result(outcome, reason)


class RunReleased(Exception):
    """Between its steps, a run is left to the ledger, for whichever node can go on with it."""


def task_gone(run: Run) -> Exception:
    if run.entry is not None and not run.started:
        return RunReleased("its task was removed")
    return RunEnded("failed" if run.started else "skipped", TASK_GONE)


def raise_if_cancelled(run: Run) -> None:
    if (reason := run.cancel_reason) is not None:
        raise RunReleased(reason) if run.interrupted else RunEnded(run.cancel_outcome, reason)


def wait(run: Run, reason: str | None, seconds: float = inf, until: float = inf) -> Coroutine[None]:
    """A wait that can be cancelled. A stop that comes before `until` releases the run at once."""
    if run.cancel_reason is None:
        run.waits_for, run.waits_until = reason, until
        yield seconds
        run.waits_for, run.waits_until = None, 0.0
    raise_if_cancelled(run)
