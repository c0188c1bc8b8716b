"""What the engine hands to the ledger, and what it hears back."""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, NamedTuple

from nexrun.triggers.times import moment_text

if TYPE_CHECKING:
    from nexrun.tasks.task import Task

OUTCOMES = (
    *("running", "succeeded", "failed", "timed_out"),
    *("cancelled", "interrupted", "skipped", "missed"),
)
FAILURES = ("failed", "timed_out", "interrupted")
TROUBLES = ("recovered", "missed", "overdue", "failing")
"""From none to the worst. A task's trouble is news when it rises, and when it ends."""

SCHEDULED, MANUAL, SUMMARY = range(3)
"""Kinds of row. A folded row counts the pruned runs of one task and outcome."""

EVERY_TASK = "*"
LEASE = 12.0
"""Seconds of silence after which a daemon on another host counts as dead."""

Span = tuple[int, int]
"""The instants after the first, through the second."""


class TaskState:
    """A task in the ledger. `scope` is a host, or empty for a task that all hosts share."""

    __slots__ = ("cursor", "enrolled", "fingerprint", "key", "made", "scope", "spent", "task")

    def __init__(
        self, task: "Task", scope: str, fingerprint: str, cursor: int, made: int = 0
    ) -> None:
        self.task = task
        self.scope = scope
        self.fingerprint = fingerprint
        self.cursor = cursor  # on enrolling, every slot up to here was accounted for
        self.spent: Sequence[Span] = ()  # what had run, beyond that, before the clock went back
        self.made = made  # when this process first knew of the task
        self.enrolled = False  # until it is, the cursor is only a guess
        self.key = 0


class RunRecord:
    """A run in the ledger. Its id is 0 until it is claimed, and negative until it is written."""

    __slots__ = (
        *("account", "attempt", "attempts", "finished", "holds_fleet_lock", "id"),
        *("outcome", "reason", "slot", "started", "traceback"),
    )

    def __init__(self, account: TaskState, slot: int) -> None:
        self.account = account
        self.slot = slot
        self.id = 0
        self.attempt = 1
        self.attempts: Sequence[dict[str, Any]] = ()  # those before the current one
        self.outcome = "running"
        self.started: float | None = None
        self.finished: float | None = None
        self.reason: str | None = None
        self.traceback = ""
        self.holds_fleet_lock = False

    def captured(self) -> str:
        return ""


class MissReason(NamedTuple):
    """Why slots were missed. With `down`, it holds for the slots of that outage."""

    text: str
    down: Span | None = None

    def words(self, zone: tzinfo, last_slot: int) -> str:
        if self.down is None or last_slot < self.down[0]:
            return self.text
        since, until = (instant // 1000 * 1000 for instant in self.down)
        if until - since > 600_000:
            since, until = since - since % 60_000, until - until % 60_000
        ends = moment_text(since, zone, near=last_slot), moment_text(until, zone, near=last_slot)
        return "the daemon was down from {} to {}".format(*ends)


NOBODY = MissReason("no daemon was running this task")


class Claim:
    """A request for one slot of several tasks. They have no slot between `after` and it."""

    __slots__ = ("after", "cause", "kind", "missed", "provisional", "records", "slot", "then")

    def __init__(
        self,
        records: Sequence[RunRecord],
        after: int,
        cause: MissReason,
        then: Any,
        *,
        kind: int = SCHEDULED,
        missed: bool = False,
    ) -> None:
        self.records = records
        self.slot = records[0].slot
        self.after = after
        self.cause = cause
        self.then = then  # called with the claim, once the records that won have their ids
        self.kind = kind
        self.missed = missed  # the slot is only to be recorded as missed
        self.provisional = 0  # the first id of a claim that was granted without the ledger


class Pause(NamedTuple):
    task: str
    since: int
    until: int | None
    reason: str

    def words(self, zone: tzinfo) -> str:
        until = self.until and moment_text(self.until // 1000 * 1000, zone, near=self.since)
        when = f" until {until}" if until else ""
        return f"paused{when}{self.reason and f': {self.reason}'}"


class HealthChange(NamedTuple):
    kind: str
    task: str
    reason: str
    record: RunRecord | None = None


class Node(NamedTuple):
    """A process that writes to the ledger. `role` is "serve", "retiring" or "one-off"."""

    id: int
    host: str
    place: str  # equal for daemons that see each other's host locks
    pid: int
    role: str
    started: int
    seen: int = 0
    stopped: int | None = None


def pause_of(pauses: Mapping[str, Pause], name: str, instant: float) -> Pause | None:
    for pause in (pauses.get(name), pauses.get(EVERY_TASK)):
        if pause is not None and (pause.until is None or instant < pause.until):
            return pause
    return None
