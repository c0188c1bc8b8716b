"""Going on while the ledger cannot be written: a host's own tasks run, and are recorded later."""

from collections.abc import Callable, Iterable
from functools import partial
from math import inf

from nexrun.ledger.batch import Batch
from nexrun.ledger.database import LedgerError
from nexrun.ledger.lane import Lane
from nexrun.ledger.mark import Mark
from nexrun.ledger.models import MANUAL, NOBODY, Claim, RunRecord, Span, TaskState
from nexrun.ledger.registration import within
from nexrun.system.hostlocks import HostLocks
from nexrun.system.logs import log
from nexrun.timers.clock import Clock

_MOST_RUNS = 50_000
_MOST_OUTPUT = 16 * 1024 * 1024
# Host locks: of the worker that may go blind; and of one that is, or that must keep it from that.
_LEADER, _BLINDFOLD = "scheduler", "blindfold"
_HANDOVER = 2500  # ms; longer than any claim is written ahead of its slot
_POLL, _POLLS = 0.05, 60


class Blind:
    """Only the ledger keeps two schedulers apart. So while a reload has two, neither goes blind."""

    def __init__(self, clock: Clock, mark: Mark, locks: HostLocks, claimed: int) -> None:
        self._clock = clock
        self._mark = mark
        self._locks = locks
        self._claimed = claimed  # the last slot of any task, when this process began
        self._lane = Lane()
        self._timer = 0
        self._from = inf  # slots up to here may be another process's
        self._started: dict[str, int] = {}  # each task's last slot
        self._last_id = self._dropped_below = 0
        self._runs = self._output = 0
        self._span: Span | None = None
        self._handed_in: Span | None = None
        self._inherited: Span | None = None
        self._lossy = False  # whether slots in the span may never be recorded one by one

    def step_up(self) -> None:
        """Call before the first claim. Raises if another worker is running slots unrecorded."""
        for _ in range(_POLLS):
            if self._locks.take(_LEADER):
                return self._lead(0)
            if self._locks.take(_BLINDFOLD):
                return self._wait_to_lead()
            self._clock.sleep(_POLL)
        raise LedgerError("the running worker cannot write to the ledger; try again once it can")

    def step_down(self) -> None:
        self._from = inf
        self._clock.cancel(self._timer)
        self._locks.release(_LEADER)

    def grant(self, claim: Claim, is_local: Callable[[TaskState], bool]) -> bool:
        """Start the claim's local runs once the mark covers them. Whether to keep it for later."""
        slot, manual = claim.slot, claim.kind == MANUAL
        claim.records = [record for record in claim.records if is_local(record.account)]
        if not manual:
            fresh = [record for record in claim.records if self._is_fresh(record.account, slot)]
            allowed = fresh and not claim.missed and self._locks.take(_BLINDFOLD)
            claim.records = fresh if allowed else []
        claim.provisional = self._last_id - 1
        for record in claim.records:
            record.id = self._last_id = self._last_id - 1
        if claim.records and not manual:
            self._started.update((record.account.task.name, slot) for record in claim.records)
            after, through = self._span or (slot - 1, slot)
            self._span = min(after, slot - 1), max(through, slot)
            self._lane.submit(partial(self._mark.extend, slot), partial(self._marked, claim))
        else:
            self._lane.submit(lambda: None, partial(self._marked, claim))
        self._runs += len(claim.records)
        if self._runs > _MOST_RUNS or self._output > _MOST_OUTPUT:
            self._lossy, self._dropped_below = True, self._dropped_below or claim.provisional + 1
            return False
        return bool(claim.records)

    def keeps(self, record: RunRecord) -> bool:
        """Whether the run's result is worth holding on to."""
        if record.id < self._dropped_below < 0:
            return False
        self._output += len(record.captured()) + len(record.traceback)
        return True

    def hand_in(
        self, batch: Batch, accounts: Iterable[TaskState], is_local: Callable[[TaskState], bool]
    ) -> None:
        """Make the batch account for every slot that the mark covers."""
        self._handed_in = self._span
        if self._span is not None and self._lossy:
            span = self._span
        elif self._inherited is not None:  # a task may be added long after the start
            span, accounts = self._inherited, [a for a in batch.enrolling if not a.enrolled]
        else:
            return
        if records := [RunRecord(a, span[1]) for a in accounts if a.cursor and is_local(a)]:
            batch.unrecorded = span
            batch.settling = [Claim(records, 0, NOBODY, None, missed=True)]

    def written(self, later: Batch) -> None:
        self._runs = self._output = self._dropped_below = 0
        pending = any(claim.provisional for claim in later.claims)
        if self._span is not None and self._span == self._handed_in and not pending:
            self._span, self._lossy = None, False
            self._started.clear()
            self._lane.submit(self._mark.clear, self._cleared)

    def close(self) -> None:
        self._locks.release(_BLINDFOLD)
        self._lane.close(self._mark.close)

    def _wait_to_lead(self) -> None:
        if self._locks.take(_LEADER):
            self._lead(self._clock.wall() + _HANDOVER)
        else:
            self._timer = self._clock.call_later(_POLL, self._wait_to_lead)

    def _lead(self, after: float) -> None:
        """Inherit what the last leader left unrecorded."""
        self._span = self._inherited = self._mark.read()
        self._lossy = self._span is not None
        self._from = max(after, self._span[1] if self._span else 0)
        (self._locks.take if self._span else self._locks.release)(_BLINDFOLD)

    def _is_fresh(self, account: TaskState, slot: int) -> bool:
        """Whether it is sure, without the ledger, that the slot has not started."""
        unknown = 0 if account.enrolled else max(account.made, self._claimed)
        past = max(self._from, account.cursor, unknown, self._started.get(account.task.name, 0))
        return slot > past and not within(account.spent, slot)

    def _cleared(self, *_: object) -> None:
        if self._span is None:
            self._locks.release(_BLINDFOLD)

    def _marked(self, claim: Claim, _: object, error: BaseException | None) -> None:
        if error is not None:
            log.error(
                "a run could not be noted on disk: a crash now may repeat it", error=str(error)
            )
        claim.then(claim)
