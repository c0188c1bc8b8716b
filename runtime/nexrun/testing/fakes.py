"""The parts that a simulation swaps: what a run does, when the ledger is written, and timers."""

from collections.abc import Callable, Sequence
from contextvars import Context
from typing import NamedTuple

from greenlet import getcurrent, greenlet

from nexrun.engine.executor import Executor
from nexrun.ledger.batch import Batch
from nexrun.ledger.journal import Journal
from nexrun.ledger.models import SCHEDULED, Claim, RunRecord, TaskState
from nexrun.runners.guard import guarded
from nexrun.runners.run import Run
from nexrun.tasks.task import Hook
from nexrun.testing.hybrid_clock import on_the_clock
from nexrun.timers.clock import Clock
from nexrun.timers.user_timers import Timers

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

    def start(self, run: Run) -> None:
        task = run.account.task
        if self.execute or self.runs or task.policy.filters or task.name in self.fakes:
            super().start(run)
        else:  # it has nothing to wait for, and a greenlet would be a third of its cost
            self.runs[run] = None
            Context().run(self._live, run)

    def working(self) -> bool:
        """Whether some run waits for the real world."""
        return any(
            run.guard is not None
            and not any(map(on_the_clock, (run.guard.victim(), *run.children)))
            for run in self.runs
        )

    def has_news(self, run: Run) -> None:
        """Output is recorded when the ledger is read."""

    def attempt(self, run: Run, timeout: float | None) -> None:
        if (fake := self.fakes.get(run.account.task.name)) is not None:
            guarded(run, timeout, fake.perform, (run,))
        elif self.execute:
            self.work(run, timeout)

    def call_hook(self, run: Run, hook: Hook) -> None:
        if self.execute:
            super().call_hook(run, hook)


class VirtualTimers(Timers):
    def __init__(self, clock: Clock) -> None:
        super().__init__(lambda: clock, clock.monotonic)
        self._callers: set[greenlet] = set()

    def working(self) -> bool:
        """Whether some callback waits for the real world."""
        resting = self._dispatcher if self._idle else None
        return not all(caller is resting or on_the_clock(caller) for caller in self._callers)

    def _dispatch(self) -> None:
        self._callers.add(me := getcurrent())
        super()._dispatch()
        self._callers.remove(me)


class LazyJournal(Journal):
    """With no rival, a claim that leaves no gap is sure to win. Those are written later."""

    dead = False
    prompt = False
    """Someone listens for the events that only a written result gives."""
    _last_id = 0

    def enrol(self, accounts: Sequence[TaskState], then: Callable[[], object]) -> None:
        if self._next.claims:  # a changed schedule moves the cursor, and they would lose
            self.flush()
        super().enrol(accounts, then)

    def claim(self, claim: Claim) -> None:
        plain = claim.kind == SCHEDULED and not claim.missed
        for record in claim.records:
            account = record.account
            plain = plain and claim.after <= account.cursor < claim.slot and not account.spent
        self._next.claims.append(claim)
        if plain:
            claim.provisional = 1
            for record in claim.records:
                record.id = self._last_id = self._last_id + 1
                record.account.cursor = claim.slot
            self._clock.soon(claim.then, claim)
        if not plain or len(self._next.results) > _GATHERED:
            self.flush()

    def finish(self, record: RunRecord) -> None:
        self._next.results.append(record)
        if self.prompt:
            self._clock.soon(self.flush)

    def progress(self, record: RunRecord) -> None:
        self._next.progress[record] = None

    def flush(self) -> None:
        if not self.dead:
            self._next.reserved = self._last_id
            super().flush()

    def _succeeded(self, batch: Batch, began: float) -> None:
        self._last_id = batch.ids[1]
        super()._succeeded(batch, began)
