"""The daemon's side of the ledger: it gathers writes into batches, and rides out faults."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any, Protocol, TypeVar

from nexrun.ledger.batch import Batch
from nexrun.ledger.blind import Blind
from nexrun.ledger.database import Database, LedgerError, LedgerFormatError
from nexrun.ledger.lane import Lane
from nexrun.ledger.models import Claim, Node, Pause, RunRecord, TaskState
from nexrun.ledger.transaction import WriteTransaction
from nexrun.timers.clock import Clock, Waiter

T = TypeVar("T")

_GATHER = 0.01
_RETRY = 1.0


class Listener(Protocol):
    def wrote(self, batch: Batch, began: float) -> None: ...
    def ledger_down(self, error: BaseException) -> None: ...
    def ledger_up(self) -> None: ...


class Journal:
    """One batch is being written while the next one gathers."""

    listener: Listener
    accounts: Mapping[str, TaskState]

    def __init__(
        self,
        clock: Clock,
        me: Node,
        writer: tuple[Database, Lane],
        reader: tuple[Database, Lane],
        blind: Blind | None,
    ) -> None:
        self.me = me
        self.db, self._lane = writer
        self.blind = blind
        self.fault: BaseException | None = None
        self.pauses: dict[str, Pause] = {}
        self._clock = clock
        self._reader = reader
        self._next = Batch()
        self._next.joining = True
        self._pauses_version = -1
        self._writing = self._closed = False
        self._timer, self._due = 0, inf

    def is_local(self, account: TaskState) -> bool:
        """Whether only this host can run the task."""
        return bool(account.scope) or not self.db.shared

    def enrol(self, accounts: Sequence[TaskState], then: Callable[[], object]) -> None:
        """Calls `then` when the accounts have their cursors, or the ledger has failed."""
        self._next.enrolling += accounts
        self._afterwards(lambda _: then())

    def claim(self, claim: Claim) -> None:
        if self.fault is None:
            self._next.claims.append(claim)
            self._flush_within(0)
        else:
            self._claim_blind(claim)

    def progress(self, record: RunRecord) -> None:
        if self.fault is None:
            self._next.progress[record] = None
            self._flush_within(0)

    def finish(self, record: RunRecord) -> None:
        if self.fault is None or self.blind is None or self.blind.keeps(record):
            self._next.results.append(record)
            # Others may be waiting for its lock; or a crash now would get it run again.
            if record.holds_fleet_lock or record.account.task.policy.retry:
                self._flush_within(0)
            elif self._due == inf:
                self._flush_within(_GATHER)

    def write(self, fn: Callable[[WriteTransaction], T]) -> T:
        """Call `fn` in the next transaction, and wait for its answer."""
        self._check()
        index = len(self._next.calls)
        self._next.calls.append(fn)
        answer: T = self._written().answers[index]
        return answer

    def post(
        self, fn: Callable[[WriteTransaction], T], then: Callable[[T], object] = lambda _: None
    ) -> None:
        """The same without waiting. If the ledger fails, `then` is not called."""
        if self.fault is None:
            index = len(self._next.calls)
            self._next.calls.append(fn)
            self._afterwards(lambda batch: batch.error or then(batch.answers[index]))

    def settle(self) -> None:
        """Wait until all that was handed in so far is written, or the ledger has failed."""
        waiter = Waiter(self._clock)
        self._afterwards(lambda _: waiter.wake())
        waiter.wait()

    def take_lock(self, name: str, record: RunRecord) -> int:
        """Ask for a fleet-wide lock, which ends with the run. Returns the id of its holder."""
        self._check()
        record.holds_fleet_lock = True
        self._next.locks.append((name, record.id))
        return self._written().holders[name]

    def read(self, fn: Callable[[Database], T]) -> T:
        """Call `fn` on a connection of its own, so that no claim waits for it."""
        db, lane = self._reader
        waiter = Waiter(self._clock)
        outcome: list[Any] = []

        def job() -> T:
            with db.transaction(writing=False):
                return fn(db)

        def then(*answer: object) -> None:
            outcome.extend(answer)
            waiter.wake_first()

        lane.submit(job, then)
        waiter.wait()
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def flush(self) -> None:
        self._due = -inf if self._writing else inf
        if self._writing or self._closed:
            return
        batch, self._next = self._next, Batch()
        batch.pauses_version = self._pauses_version
        if self.blind is not None:
            self.blind.hand_in(batch, self.accounts.values(), self.is_local)
        self._writing = True
        job = partial(batch.write, self.db, self.me, self._clock)
        self._lane.submit(job, partial(self._flushed, batch, self._clock.monotonic()))

    def close(self, last: Callable[[WriteTransaction], object]) -> None:
        """Make one more try at writing everything, even if the ledger is down."""
        waiter = Waiter(self._clock)
        self._next.calls.append(last)
        self._next.afterwards.append(lambda _: waiter.wake())
        if not isinstance(self.fault, LedgerFormatError):
            self._flush_within(0, despite_fault=True)
            waiter.wait(8)
        self._closed = True
        self._clock.cancel(self._timer)
        for db, lane in ((self.db, self._lane), self._reader):
            lane.close(db.close)
        if self.blind is not None:
            self.blind.close()

    def _check(self) -> None:
        if self.fault is not None:
            raise LedgerError(str(self.fault))

    def _written(self) -> Batch:
        batch = self._next
        self.settle()
        if batch.error is not None:
            raise LedgerError(str(batch.error))
        return batch

    def _afterwards(self, fn: Callable[[Batch], object]) -> None:
        if self.fault is None:
            self._next.afterwards.append(fn)
            self._flush_within(0)
        else:
            self._clock.soon(fn, self._next)

    def _flush_within(self, seconds: float, despite_fault: bool = False) -> None:
        due = self._clock.monotonic() + seconds
        if due < self._due and (self.fault is None or despite_fault):
            self._clock.cancel(self._timer)
            self._due, self._timer = due, self._clock.call_at(due, self.flush)

    def _flushed(self, batch: Batch, began: float, _: None, error: BaseException | None) -> None:
        self._writing = False
        if self._due == -inf:
            self._due = inf
            self._flush_within(0, despite_fault=bool(self._next.afterwards))
        if error is None:
            self._succeeded(batch, began)
        else:
            self._failed(batch, error)
        for fn in batch.afterwards:
            fn(batch)

    def _succeeded(self, batch: Batch, began: float) -> None:
        if batch.pauses is not None:
            self.pauses, self._pauses_version = batch.pauses, batch.pauses_version
        for account, (_, cursor, spent) in zip(batch.enrolling, batch.enrolled, strict=True):
            account.cursor, account.spent, account.enrolled = cursor, spent, True
        if self.blind is not None:
            self.blind.written(self._next)
        self.listener.wrote(batch, began)
        for claim in batch.claims:
            if not claim.provisional:
                claim.then(claim)
        if self.fault is not None:
            self.fault = None
            self._flush_within(0)
            self.listener.ledger_up()

    def _failed(self, batch: Batch, error: BaseException) -> None:
        """Keep what must still be written. Whoever waits for an answer gets the error."""
        news, self.fault = self.fault is None, error
        later, self._next = self._next, Batch()
        kept = self._next
        kept.joining = batch.joining
        kept.doubted = batch.doubted + batch.taken
        kept.enrolling = batch.enrolling + later.enrolling
        kept.results = batch.results + later.results
        batch.error = error
        if later.calls[-1:] and not news:  # only `close` adds one while the ledger is down
            kept.calls, kept.afterwards = later.calls, later.afterwards
        else:
            later.error = error
            for fn in later.afterwards:
                self._clock.soon(fn, later)
        if news:
            self.listener.ledger_down(error)
        for claim in batch.claims + later.claims:
            for index, record in enumerate(claim.records):
                record.id = claim.provisional and claim.provisional - index
            if claim.provisional:
                kept.claims.append(claim)
            else:
                self._claim_blind(claim)
        if not isinstance(error, LedgerFormatError):
            self._flush_within(_RETRY, despite_fault=True)

    def _claim_blind(self, claim: Claim) -> None:
        if self.blind is None:
            self._clock.soon(claim.then, claim)
        elif self.blind.grant(claim, self.is_local):
            self._next.claims.append(claim)
