"""Pruning the ledger in small steps: by each task's `keep`, and at the cap on its size."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice

from nexrun.ledger import alerts, ended_tasks, retention, schedule_changes
from nexrun.ledger.database import Database, LedgerError
from nexrun.ledger.models import RunRecord, TaskState
from nexrun.ledger.transaction import WriteTransaction
from nexrun.scheduler.writer import LedgerWriter
from nexrun.system.logs import log
from nexrun.text import plural
from nexrun.timers.clock import Clock

_ROUND_SECONDS, _IDLE_ROUND_SECONDS = 30.0, 300.0
_TASKS_SCANNED_EACH_ROUND = 200
_MIN_NEW_RUNS = 100
_GATHER_SECONDS = 0.25  # so that a burst is pruned afterwards, in few writes


class Pruner:
    def __init__(
        self, clock: Clock, writer: LedgerWriter, tasks: Mapping[str, TaskState], max_bytes: int
    ) -> None:
        self._tasks = tasks
        self.max_bytes = max_bytes
        self._clock = clock
        self._writer = writer
        self._new_runs: Counter[int] = Counter()
        self._new_bytes = 0
        self._due: dict[int, None] = {}
        self._last_scanned = 0
        self._next_scan = 0.0
        self._timer = 0
        self._on = self._working = False

    def start(self) -> None:
        self._on = True
        self._timer = self._clock.call_later(1, self._start_round)

    def stop(self) -> None:
        self._on = False
        self._clock.cancel(self._timer)

    def on_written(self, results: Sequence[RunRecord], added_bytes: int) -> None:
        tasks: list[TaskState] = [record.task for record in results]
        new_runs = self._new_runs
        new_runs.update([task.key for task in tasks])
        self._new_bytes += added_bytes
        for task in [task for task in tasks if new_runs[task.key] >= _MIN_NEW_RUNS]:
            if new_runs[task.key] >= task.spec.policy.keep_runs // 5:
                self._due[task.key] = None
        if self._on and not self._working and (self._due or self._new_bytes > self.max_bytes // 20):
            self._clock.cancel(self._timer)
            self._working = True
            self._timer = self._clock.call_later(_GATHER_SECONDS, self._start_round, False)

    def _round_is_due(self) -> None:
        """While nothing is written, only age can call for pruning, and that is in no hurry."""
        if self._new_bytes or self._clock.monotonic() > self._next_scan + _IDLE_ROUND_SECONDS:
            self._start_round()
        else:
            self._timer = self._clock.call_later(_ROUND_SECONDS, self._round_is_due)

    def _start_round(self, scan: bool = True) -> None:
        self._working = True
        self._clock.spawn(self._round, scan or self._clock.monotonic() > self._next_scan)

    def _round(self, scan: bool) -> None:
        try:
            if scan:  # this also reaches tasks that seldom run, or are gone from the code
                self._next_scan = self._clock.monotonic() + _ROUND_SECONDS
                after, limit = self._last_scanned, _TASKS_SCANNED_EACH_ROUND
                keys = self._writer.read(lambda db: retention.task_keys(db, after, limit))
                self._last_scanned = keys[-1] if len(keys) == limit else 0
                self._due.update(dict.fromkeys(keys))
                self._writer.submit(partial(self._sweep, keys), _warn_of_expired_alerts)
            while self._due and self._on:
                self._prune_by_keep()
            self._new_bytes = 0
            if self._on and self._writer.read(lambda db: db.size()) > self.max_bytes:
                self._prune_to_cap()
        except LedgerError:
            self._due.clear()  # the writer reports it
        except Exception as error:
            log.error("the ledger could not be pruned", error=str(error))
        finally:
            self._working = False
            if self._on:
                self._timer = self._clock.call_at(self._next_scan, self._round_is_due)

    def _sweep(self, keys: list[int], tx: WriteTransaction) -> int:
        """Runs in the ledger's thread."""
        ended_tasks.sweep(tx, keys, self._tasks)
        if not self._last_scanned:
            schedule_changes.forget_unused(tx.db)
        return alerts.expire(tx)

    def _prune_by_keep(self) -> None:
        keys, now = list(islice(self._due, 100)), self._clock.wall()

        def plan(db: Database) -> tuple[list[int], list[int]]:
            ids: list[int] = []
            for count, key in enumerate(keys):
                ids += (found := retention.expired(db, key, now))
                if len(ids) >= retention.BATCH_ROWS:
                    return ids, keys[: count + (len(found) < retention.BATCH_ROWS)]
            return ids, keys

        ids, done = self._writer.read(plan)
        for key in done:
            del self._due[key], self._new_runs[key]
        self._summarize(ids)

    def _prune_to_cap(self) -> None:
        """The largest task gives way, until the ledger is a tenth under its cap."""
        used = self._writer.read(retention.usage)
        total, on_disk = sum(used.values()), self._writer.read(lambda db: db.size())
        # PostgreSQL's files do not shrink, so there only the estimate counts.
        excess = total - 0.9 * self.max_bytes * (1 if self._writer.db.shared else total / on_disk)
        while excess > 0 and used and self._on:
            key = max(used, key=used.__getitem__)
            step = int(min(excess, max(used[key] / 4, 1)))
            ids, freed = self._writer.read(partial(retention.oldest, task=key, size=step or 1))
            self._summarize(ids)
            excess, used[key] = excess - freed, used[key] - freed
            if not ids:
                del used[key]

    def _summarize(self, ids: list[int]) -> None:
        if ids and self._on:
            self._writer.write(lambda tx: retention.summarize(tx.db, ids))


def _warn_of_expired_alerts(count: int) -> None:
    if count:
        log.error(f"{plural(count, 'alert')} could not be delivered in 24 hours, and expired")
