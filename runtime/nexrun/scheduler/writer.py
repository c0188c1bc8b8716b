"""Writes to the ledger, in batches.

When a write fails or hangs, as on a full disk, the writer goes offline: it keeps results in memory,
tries again every second, and has `offline.py` grant this host's own claims meanwhile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, NamedTuple, Protocol

from nexrun.ledger.batch import WriteRequest, WriteResult, write
from nexrun.ledger.database import Database, LedgerError, LedgerFormatError
from nexrun.ledger.models import Alert, Claim, RunRecord, TaskState
from nexrun.ledger.transaction import WriteTransaction
from nexrun.scheduler.io_thread import OnDone
from nexrun.scheduler.open_ledger import OpenLedger
from nexrun.system.logs import log
from nexrun.timers.clock import Clock, Waiter
from nexrun.triggers.trigger import Follows

UNREACHABLE = "this host could not reach the ledger"
_GATHER_SECONDS = 0.01
_RETRY_SECONDS = 1.0
_CLOSE_TIMEOUT_SECONDS = 8.0
# A write to SQLite that takes longer is a fault of the disk. It cannot be broken off.
SLOW_WRITE_SECONDS, _SLOW_SECONDS_PER_ROW = 3.0, 50e-6


class Listener(Protocol):
    tasks: dict[str, TaskState]

    def on_written(self, request: WriteRequest, result: WriteResult, began: float) -> None: ...
    def on_offline(self, error: Exception) -> None: ...
    def on_online(self) -> None: ...


class Holder(NamedTuple):
    """The run that has a lock. Its id is 0 if that is not known."""

    id: int = 0
    of_backfill: bool = False

    def __str__(self) -> str:
        return f"run {self.id}" if self.id > 0 else "another run"


@dataclass
class PendingClaim:
    claim: Claim
    records: Sequence[RunRecord]
    on_done: Callable[[list[Any]], object] | None
    """Gets the records that are to run. None once the claim has been answered offline."""


@dataclass
class Batch:
    request: WriteRequest = field(default_factory=WriteRequest)
    claims: list[PendingClaim] = field(default_factory=list)
    replays: list[PendingClaim] = field(default_factory=list)
    """What was granted offline in the place of `claims`, to be written if they are not."""
    on_answers: list[OnDone] = field(default_factory=list)
    """One for each of the request's queries."""
    callbacks: list[Callable[[WriteResult | None], object]] = field(default_factory=list)
    slow: bool = False


class LedgerWriter:
    """One batch is being written, in a thread, while the next one gathers."""

    def __init__(self, clock: Clock, ledger: OpenLedger, listener: Listener) -> None:
        self.me, self.db, self.offline = ledger.me, ledger.db, ledger.offline
        self.pauses = ledger.pauses
        self.error: Exception | None = None
        """Why the ledger is offline."""
        self.bug: Exception | None = None
        """An error of nexrun's own in writing, after which nothing more is written."""
        self.receivers: Sequence[str] = ()
        """The digests of the alert URLs."""
        self.releasing: set[int] = set()
        """Runs that have left this node, though the ledger has yet to hear of it."""
        self.followed: set[str] = set()
        """The tasks that have had a follower here."""
        self.on_step_ended: Callable[[], object] = lambda: None
        """For a run that may release others, so that they can be claimed in the same write."""
        self._clock = clock
        self._ledger = ledger
        self._listener = listener
        self._next = Batch(WriteRequest(join=True))
        self._pauses_version = -1
        self._writing = self._flush_after_write = self._closed = False
        self._flush_timer, self._flush_at = 0, inf
        self._slow_timer = 0

    def is_local(self, task: TaskState) -> bool:
        """Whether only this host can run the task."""
        return bool(task.scope) or not self.db.shared

    def register(self, tasks: Sequence[TaskState], on_done: Callable[[], object]) -> None:
        """Calls `on_done` when the tasks have their cursors, or the ledger is offline."""
        self._next.request.register += tasks
        for trigger in [t.spec.trigger for t in tasks if type(t.spec.trigger) is Follows]:
            self.followed.update(trigger.names)
        self._after_next(lambda _: on_done())

    def claim(self, pending: PendingClaim) -> None:
        if self.error is None:
            self._next.claims.append(pending)
            self._flush_within(0)
        else:
            self._next.claims += self._grant_offline(pending)

    def save_progress(self, record: RunRecord) -> None:
        if not record.offline:  # otherwise it is saved once it has an id
            self._next.request.progress[record] = record.progress()
            self._flush_within(0)
            if record.released:
                self.releasing.add(record.id)

    def confirm_start(self, record: RunRecord, on_done: Callable[[str | None], object]) -> None:
        """Write that a run waits no longer. `on_done` gets None, or why it may not begin."""

        def on_written(result: WriteResult | None) -> None:
            if record.offline or (result is not None and record.id in result.still_ours):
                on_done(None)
            elif result is not None:
                on_done(result.refused.get(record.id, UNREACHABLE))
            elif record.entry or self.bug or self.offline is None or not self.is_local(record.task):
                on_done(UNREACHABLE)  # an entry may have been cancelled
            else:
                self.offline.note_start(int(self._clock.wall()), partial(on_done, None))

        self.save_progress(record)
        self._after_next(on_written)

    def store_alert(self, alert: Alert) -> None:
        self._next.request.alerts.append(alert)
        self._flush_within(0)

    def finish(self, record: RunRecord) -> None:
        if record.offline:  # its pending claim keeps it, and writes the result afterwards
            assert self.offline is not None
            self.offline.count_output(record)
            return
        self._next.request.progress.pop(record, None)
        self._next.request.results.append(record)
        # Others may be waiting for it or its lock; or a crash now would get it run again.
        spec = record.task.spec
        if spec.name in self.followed or (record.entry and record.entry.backfill):
            self.on_step_ended()
            self._flush_within(0)
        elif record.holds_fleet_lock or record.has_waited or spec.policy.retry:
            self._flush_within(0)
        elif self._flush_at == inf:
            self._flush_within(_GATHER_SECONDS)

    def take_lock(
        self, name: str, record: RunRecord, on_done: Callable[[Holder | None], object]
    ) -> None:
        """Ask for a fleet-wide lock. `on_done` gets its holder, or None if that is unknown."""
        if_free = None if self.db.shared else record.id

        def on_written(result: WriteResult | None) -> None:
            if result is None or (id := result.lock_holders.get(name, if_free)) is None:
                on_done(None)
            else:
                on_done(Holder(id, id in result.backfill_runs))

        if self.error is None:
            record.holds_fleet_lock = True
            self._next.request.locks.append((name, record.id))
        self._after_next(on_written)

    def submit[T](
        self, query: Callable[[WriteTransaction], T], on_done: Callable[[T], object] | None = None
    ) -> None:
        """Run `query` in the next transaction, once. If that fails, `on_done` is not called."""
        if query in self._next.request.queries:
            return

        def on_answer(answer: T, error: Exception | None) -> None:
            if error is None and on_done is not None:
                on_done(answer)

        self.ask(query, on_answer)

    def write[T](self, query: Callable[[WriteTransaction], T]) -> T:
        """The same for a greenlet, which waits for the answer."""
        answer: T = self._wait_for(partial(self.ask, query))
        return answer

    def read[T](self, query: Callable[[Database], T]) -> T:
        """Run `query` on a connection of its own, so that no claim waits for it."""
        db = self._ledger.reader_db

        def job() -> T:
            with db.transaction(writing=False):
                return query(db)

        answer: T = self._wait_for(partial(self._ledger.reader_thread.submit, job))
        return answer

    def flush_and_wait(self) -> None:
        """Until all that was handed in so far is written, or the ledger is offline."""
        waiter = Waiter(self._clock)
        self._after_next(lambda _: waiter.wake())
        waiter.wait()

    def flush(self) -> None:
        """Start writing what has gathered or, if a write is under way, as soon as that ends."""
        self._flush_at, self._flush_after_write = inf, self._writing
        if self._writing or self._closed:
            return
        batch, self._next = self._next, Batch()
        request = batch.request
        request.claims = [pending.claim for pending in batch.claims]
        request.pauses_version, request.receivers = self._pauses_version, self.receivers
        if self.offline is not None:
            self.offline.reconcile(request, self._listener.tasks.values(), self.is_local)
            if not self.db.shared:  # PostgreSQL's statements have timeouts
                rows = len(request.register) + len(request.results)
                rows += sum(len(claim.tasks) for claim in request.claims)
                half = (SLOW_WRITE_SECONDS + rows * _SLOW_SECONDS_PER_ROW) / 2
                self._slow_timer = self._clock.call_later(half, self._on_slow, batch, half)
        self._writing = True
        job = partial(write, self.db, self.me, self._clock, request)
        self._ledger.thread.submit(job, partial(self._on_done, batch, self._clock.monotonic()))

    def close(self, last: Callable[[WriteTransaction], object]) -> None:
        """Make one more try at writing everything, even if the ledger is offline."""
        deadline = self._clock.monotonic() + _CLOSE_TIMEOUT_SECONDS
        # The results of offline runs follow their claims, and `last` must follow those.
        if self._write_despite_error(deadline):
            self._next.request.queries.append(last)
            self._next.on_answers.append(lambda *_: None)
            self._write_despite_error(deadline)
        self._closed = True
        self._clock.cancel(self._flush_timer)
        self._ledger.thread.close(self.db.close)
        self._ledger.reader_thread.close(self._ledger.reader_db.close)
        if self.offline is not None:
            self.offline.close()

    def _write_despite_error(self, deadline: float) -> bool:
        while self._writing and self._clock.monotonic() < deadline:
            self._clock.sleep(0.005)
        if self._writing or self.bug or isinstance(self.error, LedgerFormatError):
            return False
        results: list[WriteResult | None] = []
        waiter = Waiter(self._clock)
        self._next.callbacks += (results.append, lambda _: waiter.wake())
        self.flush()
        return waiter.wait(deadline - self._clock.monotonic()) and results[0] is not None

    def _wait_for(self, start: Callable[[OnDone], object]) -> Any:
        waiter, outcome = Waiter(self._clock), []

        def on_done(answer: object, error: Exception | None) -> None:
            outcome.append((answer, error))
            waiter.wake_first()

        start(on_done)
        waiter.wait()
        if outcome[0][1] is not None:
            raise outcome[0][1]
        return outcome[0][0]

    def ask(self, query: Callable[[WriteTransaction], Any], on_answer: OnDone) -> None:
        """Like `submit`, but `on_answer` also hears of a failure."""
        if self.error is None:
            self._next.request.queries.append(query)
            self._next.on_answers.append(on_answer)
            self._flush_within(0)
        else:
            on_answer(None, LedgerError(str(self.error)))

    def _after_next(self, callback: Callable[[WriteResult | None], object]) -> None:
        if self.error is None:
            self._next.callbacks.append(callback)
            self._flush_within(0)
        else:
            self._clock.soon(callback, None)

    def _flush_within(self, seconds: float, despite_error: bool = False) -> None:
        if self._flush_after_write or (self.error is not None and not despite_error):
            return
        if (due := self._clock.monotonic() + seconds) < self._flush_at:
            self._clock.cancel(self._flush_timer)
            self._flush_at, self._flush_timer = due, self._clock.call_at(due, self.flush)

    def _on_done(
        self, batch: Batch, began: float, result: WriteResult, bug: Exception | None
    ) -> None:
        self._clock.cancel(self._slow_timer)
        wanted, self._writing, self._flush_after_write = self._flush_after_write, False, False
        if bug is not None:
            self._on_bug(batch, bug)
        elif result.error is not None:
            self._go_offline(batch, result.error)
            batch.request.unconfirmed_ids += result.claimed_ids + result.taken_over_ids
            self._put_back(batch, batch.replays)
            if not isinstance(result.error, LedgerFormatError):
                self._flush_within(_RETRY_SECONDS, despite_error=True)
        else:
            try:
                self._on_written(batch, result, began)
            except Exception as error:  # claims may be left unanswered, so nothing can go on
                log.bug("taking in a write to the ledger", error)
                self.bug = error
                self._go_offline(batch, error)
                return
            if wanted or batch.slow:
                self._flush_within(0, despite_error=True)

    def _on_written(self, batch: Batch, result: WriteResult, began: float) -> None:
        if result.pauses is not None:
            self.pauses, self._pauses_version = result.pauses, result.pauses_version
        for task, found in zip(batch.request.register, result.registered, strict=True):
            task.key, task.cursor, task.already_run = found
        self.releasing -= {r.id for r, state in batch.request.progress.items() if state.released}
        if self.offline is not None:
            unwritten = any(pending.on_done is None for pending in self._next.claims)
            self.offline.on_written(unwritten or bool(self.error and self._next.request.progress))
        self._listener.on_written(batch.request, result, began)
        for pending, ids in zip(batch.claims, result.run_ids, strict=False):
            self._apply_ids(pending, ids)
        if batch.slow:  # it is too late to tell whoever asked for them
            self._next.request.unconfirmed_ids += result.taken_over_ids
        elif self.error is not None:
            self.error = None
            self._flush_within(0)
            self._listener.on_online()
        for on_answer, answer in zip(batch.on_answers, result.answers, strict=False):
            on_answer(answer, None)
        for callback in batch.callbacks:
            callback(result)

    def _apply_ids(self, pending: PendingClaim, ids: list[int]) -> None:
        won = []
        for record, id in zip(pending.records, ids, strict=False):  # a miss has no records
            if id:
                record.id = id
                won.append(record)
        if pending.on_done is not None:
            pending.on_done(won)
            return
        for record in won:
            if not record.offline:  # a slow write won what could not be granted without it
                record.outcome, record.reason = "missed", "the ledger took too long to answer"
                record.finished = self._clock.wall()
            record.offline = False
            if record.finished is not None:
                self.finish(record)
            elif record.has_waited:
                self.save_progress(record)

    def _on_slow(self, batch: Batch, more_seconds: float) -> None:
        """The timeout is two timers in a row, so that a suspend alone cannot use it up."""
        if more_seconds:
            self._slow_timer = self._clock.call_later(more_seconds, self._on_slow, batch, 0)
        else:
            batch.slow = True
            slow = f"a write takes more than {SLOW_WRITE_SECONDS:g} s"
            self._go_offline(
                batch, LedgerError(f"the ledger {self.db.name} cannot be used: {slow}")
            )

    def _go_offline(self, writing: Batch, error: Exception) -> None:
        """Answer all who wait for the batch being written, or for the next, without the ledger."""
        is_news, self.error = self.error is None, error
        if is_news and self.bug is None:
            self._listener.on_offline(error)
        gathering = self._next
        for batch in (writing, gathering) if is_news else (writing,):
            claims = [replay for pending in batch.claims for replay in self._grant_offline(pending)]
            if batch is gathering:
                batch.claims, batch.request.locks, batch.request.queries = claims, [], []
            elif not batch.replays:
                batch.replays = claims
            self._fail_queries(batch, LedgerError(str(error)))
            callbacks, batch.callbacks = batch.callbacks, []
            for callback in callbacks:
                self._clock.soon(callback, None)

    def _grant_offline(self, pending: PendingClaim) -> list[PendingClaim]:
        """Returns what is to be written in its place when the ledger is back."""
        on_done, pending.on_done = pending.on_done, None
        if on_done is None:
            return [pending] if any(record.offline for record in pending.records) else []
        if self.offline is None or self.bug is not None:
            self._clock.soon(on_done, [])
            return []
        local = [record for record in pending.records if self.is_local(record.task)]
        kept = self.offline.grant(pending.claim, local, on_done)
        replay = pending.claim._replace(tasks=[record.task for record in kept])
        return [PendingClaim(replay, kept, None)] if kept else []

    def _put_back(self, batch: Batch, claims: list[PendingClaim]) -> None:
        """Have the next batch begin with what this one did not write."""
        old, new = batch.request, self._next.request
        new.join |= old.join
        new.unconfirmed_ids[:0] = old.unconfirmed_ids
        new.register[:0] = old.register
        new.results[:0] = old.results
        new.alerts[:0] = old.alerts
        new.progress = {r: p for r, p in old.progress.items() if r.finished is None} | new.progress
        self._next.claims[:0] = claims

    def _fail_queries(self, batch: Batch, error: Exception) -> None:
        on_answers, batch.on_answers = batch.on_answers, []
        for on_answer in on_answers:
            self._clock.soon(on_answer, None, error)

    def _on_bug(self, batch: Batch, bug: Exception) -> None:
        """The ledger is fine, so this is never reported as its being down."""
        log.bug("a write to the ledger", bug)
        if not batch.request.queries:
            self.bug = bug
            self._go_offline(batch, bug)
            return
        self._fail_queries(batch, bug)  # and the rest is tried without them
        self._put_back(batch, batch.replays if batch.slow else batch.claims)
        self._next.request.locks[:0] = batch.request.locks
        self._next.callbacks[:0] = batch.callbacks
        self._flush_within(0, despite_error=True)
