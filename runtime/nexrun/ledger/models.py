"""What the scheduler hands to the ledger, and what it gets back."""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, NamedTuple

from nexrun.triggers.times import moment_text, zone_text

if TYPE_CHECKING:
    from nexrun.output import RunOutput
    from nexrun.tasks.spec import TaskSpec

FAILURES = ("failed", "timed_out", "interrupted")
HEALTH = ("recovered", "missed", "overdue", "failing")
"""From best to worst. An event is emitted when a task's health gets worse, or recovers."""

SCHEDULED, MANUAL, SUMMARY, ENTRY, STEP = range(5)
"""Kinds of row. A summary counts the pruned runs of one task and outcome. A step is a follower's,
or a backfill's."""
IN_SLOT_ORDER = f"kind IN ({SCHEDULED}, {SUMMARY})"
"""The rows that a task's cursor accounts for. Their ids rise with their slots."""

EVERY_TASK = "*"
BEHIND_BACKFILL = "for a backfill's run to end"
"""Why a live slot waits. No backfill goes on while one does."""
NOBODY = 0
"""In the place of a node's id."""
CANCEL_LOCKS = 0x6E657872 << 32
"""Plus a run's id: the advisory lock that keeps it from starting while a cancel is uncommitted."""
LEASE_SECONDS = 50.0
"""The silence after which a node on another host counts as dead. A failover takes less."""

Span = tuple[int, int]
"""The instants after the first, through the second."""


class TaskState:
    """A task in the ledger. `scope` is a host, or empty for a task that all hosts share."""

    __slots__ = ("already_run", "cursor", "fingerprint", "first_seen", "key", "scope", "spec")

    def __init__(
        self, spec: TaskSpec, scope: str, fingerprint: str, cursor: int, first_seen: int = 0
    ) -> None:
        self.spec = spec
        self.scope = scope
        self.fingerprint = fingerprint  # empty if this node only runs it by hand
        self.cursor = cursor  # when it was registered, every slot up to here was accounted for
        self.already_run: Sequence[Span] = ()  # beyond the cursor, before the clock went back
        self.first_seen = first_seen
        self.key = 0  # its row; until it has one, the cursor is only a guess


class Registration(NamedTuple):
    key: int
    cursor: int
    already_run: Sequence[Span]


class Progress(NamedTuple):
    """A run that has not ended, at one moment: the ledger's thread must not see half a change."""

    attempt: int
    waiting: str | None
    due: int | None
    locks: tuple[str, ...]
    released: bool
    starting: bool = False
    """It asks to begin an attempt."""


class EntryRef(NamedTuple):
    """An entry, as it was when a run of it was claimed. `tasks.entry.NewEntry` has the fields.

    A step of a pipeline has one too, since it waits and runs as a one-off entry does.
    """

    key: str | None
    arguments: str
    schedule: str
    zone: str
    expires_ms: int
    version: int
    """It changes when the entry is replaced."""
    backfill: int = 0

    @classmethod
    def of_step(cls, key: str = "", zone: str = "", backfill: int = 0) -> EntryRef:
        return cls(key or None, "", "", zone, 0, 0, backfill)


class RunRecord:
    """What is written of a run. The defaults are on the class, which makes a new one cheap."""

    id = 0
    offline = False
    """Whether its claim has yet to be written. Until then, its id is a negative stand-in."""
    entry: EntryRef | None = None
    attempt = 1
    attempts: Sequence[dict[str, Any]] = ()
    """Those before the current one."""
    outcome = "running"
    started: float | None = None
    finished: float | None = None
    reason: str | None = None
    traceback = ""
    output: RunOutput | None = None
    locks: tuple[str, ...] = ()
    holds_fleet_lock = False
    waiting: str | None = None
    """Why it waits, as the ledger is told. It must be cleared there before an attempt begins."""
    due: int | None = None
    """When its next attempt is due, from the end of the last until that one begins."""
    has_waited = released = starting = False

    def __init__(self, task: TaskState, slot: int) -> None:
        self.task = task
        self.slot = slot

    @property
    def key(self) -> str | None:
        return self.entry.key if self.entry else None

    @property
    def is_step(self) -> bool:
        return self.entry is not None and not self.entry.version

    @property
    def backfill(self) -> int:
        return self.entry.backfill if self.entry else 0

    def progress(self) -> Progress:
        return Progress(
            self.attempt, self.waiting, self.due, self.locks, self.released, self.starting
        )


def past_attempt(
    attempt: int,
    outcome: str,
    reason: str,
    started: float | None,
    finished: float | None,
    traceback: str,
) -> dict[str, Any]:
    """An entry of `RunRecord.attempts`. Those of format 1 have only the first three keys."""
    times = {"started": started, "finished": finished}
    return {
        "attempt": attempt,
        "outcome": outcome,
        "reason": reason,
        "traceback": traceback,
    } | times


class MissReason(NamedTuple):
    """Why slots were missed. With `down`, it holds for the slots of that outage."""

    text: str
    down: Span | None = None

    def describe(self, zone: tzinfo, last_slot: int) -> str:
        if self.down is None or last_slot < self.down[0]:
            return self.text
        since, until = (instant // 1000 * 1000 for instant in self.down)
        if until - since > 600_000:
            since, until = since - since % 60_000, until - until % 60_000
        ends = moment_text(since, zone, near=last_slot), moment_text(until, zone, near=last_slot)
        return "the daemon was down from {} to {}".format(*ends)


NO_DAEMON = MissReason("no daemon was running this task")


class Claim(NamedTuple):
    """A request for one slot of several tasks. They have no slot between `after` and it."""

    tasks: Sequence[TaskState]
    slot: int
    after: int = 0
    miss_reason: MissReason = NO_DAEMON
    """For any earlier slots that nobody has accounted for."""
    kind: int = SCHEDULED
    missed: bool = False
    """The slot is only to be recorded as missed."""
    step: EntryRef | None = None
    """For a manual run that stands for its slot, as its followers see it."""


class Pause(NamedTuple):
    task: str
    since: int
    until: int | None
    reason: str

    @property
    def end(self) -> float:
        return self.until or float("inf")

    def describe(self, zone: tzinfo) -> str:
        until = self.until and moment_text(self.until // 1000 * 1000, zone, near=self.since)
        when = f" until {until} {zone_text(self.until, zone)}" if self.until else ""
        return f"paused{when}{self.reason and f': {self.reason}'}"


class HealthChange(NamedTuple):
    kind: str
    task: str
    reason: str
    record: RunRecord | None = None


class RunFacts(NamedTuple):
    id: int
    slot: str
    outcome: str
    key: str | None = None


class Alert(NamedTuple):
    """It is stored as a JSON list, so fields may only be added, at the end."""

    kind: str
    task: str | None = None
    reason: str | None = None
    run: RunFacts | None = None
    counts: tuple[int, int] | None = None
    """For one that no change has caused: the failures and recoveries that were kept quiet."""
    since: int | None = None


class Node(NamedTuple):
    """A scheduler that writes to the ledger. `role` is "serve", "retiring" or "one-off"."""

    id: int
    host: str
    lock_domain: str  # equal for nodes that see each other's host locks
    pid: int
    role: str
    started: int
    seen: int = 0
    stopped: int | None = None


def pause_of(pauses: Mapping[str, Pause], name: str, instant: float) -> Pause | None:
    """Of the task's own pause and that of all, the one that lasts longer."""
    found = None
    for pause in (pauses.get(name), pauses.get(EVERY_TASK)):
        if pause is not None and pause.end > (found.end if found else instant):
            found = pause
    return found
