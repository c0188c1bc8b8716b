"""The two parts that a simulation swaps: what a run does, and when the ledger is written."""

from collections.abc import Callable
from typing import NamedTuple

from nexrun.engine.executor import Executor
from nexrun.ledger.batch import Batch
from nexrun.ledger.journal import Journal
from nexrun.ledger.values import SCHEDULED, Claim, Record
from nexrun.runners.guard import guarded
from nexrun.runners.run import Run
from nexrun.schedule.task import Hook

_GATHERED = 10_000


class Fake(NamedTuple):
    takes: float
    error: Callable[[Run], BaseException | None]

    def perform(self, run: Run) -> None:
        if self.takes:
            run.sleep(self.takes)
        if (error := self.error(run)) is not None:
            raise error


class Understudy(Executor):
    execute = False
    fakes: dict[str, Fake]

    def attempt(self, run: Run, timeout: float | None) -> None:
        if (fake := self.fakes.get(run.account.task.name)) is not None:
            guarded(run, timeout, fake.perform, (run,))
        elif self.execute:
            self.work(run, timeout)

    def call_hook(self, run: Run, hook: Hook) -> None:
        if self.execute:
            super().call_hook(run, hook)


class LazyJournal(Journal):
    """With no rival, a claim that leaves no gap is sure to win. Those are written later."""

    dead = False
    _last_id = 0

    def claim(self, claim: Claim) -> None:
        plain = claim.kind == SCHEDULED and not claim.missed
        for record in claim.records:
            plain = plain and claim.after <= record.account.cursor < claim.slot
        self._next.claims.append(claim)
        if plain:
            claim.provisional = 1
            for record in claim.records:
                record.id = self._last_id = self._last_id + 1
                record.account.cursor = claim.slot
            self._clock.soon(claim.then, claim)
        if not plain or len(self._next.results) > _GATHERED:
            self.flush()

    def finish(self, record: Record) -> None:
        self._next.results.append(record)

    def progress(self, record: Record) -> None:
        self._next.progress[record] = None

    def flush(self) -> None:
        if not self.dead:
            self._next.reserved = self._last_id
            super().flush()

    def _succeeded(self, batch: Batch, began: float) -> None:
        self._last_id = batch.ids[1]
        super()._succeeded(batch, began)
