"""Chores on the ledger, in small steps: pruning, the cap on its size, and overdue tasks."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from nexrun.ledger import results, retention
from nexrun.ledger.batch import Batch
from nexrun.ledger.database import Database, LedgerError
from nexrun.ledger.journal import Journal
from nexrun.ledger.models import TaskState
from nexrun.system.logs import log
from nexrun.timers.clock import Clock

_ROUND, _IDLE_ROUND = 30.0, 300.0
_SWEPT_EACH_ROUND = 200
_PRUNE_AFTER = 100


class Upkeep:
    def __init__(
        self, clock: Clock, journal: Journal, accounts: Mapping[str, TaskState], size: int
    ) -> None:
        self._clock = clock
        self._journal = journal
        self._accounts = accounts
        self._size = size
        self._written: Counter[int] = Counter()
        self._bytes = 0
        self._due: dict[int, None] = {}
        self._swept = 0
        self._next_sweep = 0.0
        self._timer = self._overdue_timer = 0
        self._on = self._working = False

    def start(self) -> None:
        self._on = True
        self._timer = self._clock.call_later(1, self._start_round)

    def stop(self) -> None:
        self._on = False
        self._clock.cancel(self._timer)
        self._clock.cancel(self._overdue_timer)

    def wrote(self, batch: Batch) -> None:
        self._written.update([record.account.key for record in batch.results])
        self._bytes += batch.size
        for record in batch.results:
            account = record.account
            if self._written[account.key] >= max(_PRUNE_AFTER, account.task.policy.keep_runs // 5):
                self._due[account.key] = None
        if self._on and not self._working and (self._due or self._bytes > self._size // 20):
            self._clock.cancel(self._timer)
            self._start_round(sweep=False)

    def watch_overdue(self, seconds: float = 0) -> None:
        self._clock.cancel(self._overdue_timer)
        if self._on:
            self._overdue_timer = self._clock.call_later(seconds, self._check_overdue)

    def _check_overdue(self) -> None:
        if watched := [a for a in self._accounts.values() if a.task.policy.expect_success]:
            self.watch_overdue(_ROUND)  # in case no answer comes
            check = partial(results.check_overdue, accounts=watched)
            self._journal.post(check, lambda left: self.watch_overdue(max(left, 0.1) + 0.01))

    def _round_is_due(self) -> None:
        """While nothing is written, only age can call for pruning, and that is in no hurry."""
        if self._bytes or self._clock.monotonic() > self._next_sweep + _IDLE_ROUND:
            self._start_round()
        else:
            self._timer = self._clock.call_later(_ROUND, self._round_is_due)

    def _start_round(self, sweep: bool = True) -> None:
        self._working = True
        self._clock.spawn(self._round, sweep or self._clock.monotonic() > self._next_sweep)

    def _round(self, sweep: bool) -> None:
        try:
            if sweep:  # this also reaches tasks that seldom run, or are gone from the code
                self._next_sweep = self._clock.monotonic() + _ROUND
                after, limit = self._swept, _SWEPT_EACH_ROUND
                keys = self._journal.read(lambda db: retention.task_keys(db, after, limit))
                self._swept = keys[-1] if len(keys) == limit else 0
                self._due.update(dict.fromkeys(keys))
            while self._due and self._on:
                self._prune()
            self._bytes = 0
            if self._on and self._journal.read(lambda db: db.size()) > self._size:
                self._shrink()
        except LedgerError:
            self._due.clear()  # the journal reports the fault
        except Exception as error:
            log.error("the ledger could not be pruned", error=str(error))
        finally:
            self._working = False
            if self._on:
                self._timer = self._clock.call_at(self._next_sweep, self._round_is_due)

    def _prune(self) -> None:
        keys, now = [key for key, _ in zip(self._due, range(100), strict=False)], self._clock.wall()

        def plan(db: Database) -> tuple[list[int], list[int]]:
            ids: list[int] = []
            for count, key in enumerate(keys):
                ids += (found := retention.expired(db, key, now))
                if len(ids) >= retention.STEP:
                    return ids, keys[: count + (len(found) < retention.STEP)]
            return ids, keys

        ids, done = self._journal.read(plan)
        for key in done:
            del self._due[key], self._written[key]
        self._fold(ids)

    def _shrink(self) -> None:
        """The largest task gives way, until the ledger is a tenth under its cap."""
        used = self._journal.read(retention.usage)
        total, on_disk = sum(used.values()), self._journal.read(lambda db: db.size())
        # PostgreSQL's files do not shrink, so there only the estimate counts.
        excess = total - 0.9 * self._size * (1 if self._journal.db.shared else total / on_disk)
        while excess > 0 and used and self._on:
            key = max(used, key=used.__getitem__)
            step = int(min(excess, max(used[key] / 4, 1)))
            ids, freed = self._journal.read(partial(retention.oldest, task=key, size=step or 1))
            self._fold(ids)
            excess, used[key] = excess - freed, used[key] - freed
            if not ids:
                del used[key]

    def _fold(self, ids: list[int]) -> None:
        if ids and self._on:
            self._journal.write(lambda tx: retention.summarize(tx.db, ids))
