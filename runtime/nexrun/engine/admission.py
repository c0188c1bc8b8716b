"""Whether a claimed run starts: pause, copies, filters, locks, and a place under the limits."""

from collections.abc import Callable
from math import inf

from nexrun.engine.gate import Gate
from nexrun.engine.locks import Locks
from nexrun.engine.settings import Limits
from nexrun.ledger.database import LedgerError
from nexrun.ledger.journal import Journal
from nexrun.ledger.models import pause_of
from nexrun.runners.guard import guarded
from nexrun.runners.run import Run
from nexrun.tasks.task import Hook, Policy
from nexrun.timers.clock import Clock
from nexrun.timers.user_timers import name_of
from nexrun.triggers.durations import format_duration

UNREACHABLE = "this host could not reach the ledger"


def call_hook(run: Run, hook: Hook) -> object:
    return guarded(run, run.account.task.policy.timeout, hook.fn, (run,) if hook.takes_run else ())


class Admission:
    def __init__(
        self,
        clock: Clock,
        journal: Journal,
        locks: Locks,
        limits: Limits,
        kill: Callable[[int, str], object],
    ) -> None:
        self._clock = clock
        self._journal = journal
        self._locks = locks
        self._kill = kill
        self._max_copies = limits.max_copies
        self._runs = Gate(clock, limits.max_runs, "runs at once")
        self._processes = Gate(clock, limits.max_processes, "child processes")
        self.copies: dict[str, int] = {}

    def admit(self, run: Run) -> str | None:
        """Waits where the task says so. Returns the reason if the run is not to start."""
        task = run.account.task
        name, policy = task.name, task.policy
        copies = self.copies[name] = self.copies.get(name, 0) + 1
        pauses = self._journal.pauses
        if pauses and not run.manual and (pause := pause_of(pauses, name, self._clock.wall())):
            return pause.words(task.zone)
        if copies > (most := policy.max_copies or self._max_copies):
            return f"{most:,} {'copy was' if most == 1 else 'copies were'} still going"
        for hook, wanted in () if run.manual else policy.filters:
            if bool(call_hook(run, hook)) != wanted:
                return f"{'when' if wanted else 'skip'}({name_of(hook.fn)}) returned {not wanted}"
        if (policy.overlap or policy.locks) and (refusal := self._lock(run, name, policy)):
            return refusal
        return self.enter(run)

    def enter(self, run: Run) -> str | None:
        task = run.account.task
        if task.needs_process and not self._processes.enter(run, task.name):
            return self._processes.full
        if not self._runs.enter(run, task.name):
            return self._runs.full
        return None

    def leave(self, run: Run) -> None:
        gates, run.gates = run.gates, ()
        for gate in gates:
            gate.leave(run.account.task.name)

    def release(self, run: Run) -> None:
        """Undo `admit`, however far it got."""
        name = run.account.task.name
        if left := self.copies.pop(name) - 1:
            self.copies[name] = left
        self.leave(run)
        if run.locks:
            self._locks.release_all(run)

    def _lock(self, run: Run, name: str, policy: Policy) -> str | None:
        try:
            if policy.overlap and (refusal := self._exclude_own(run, name, policy.overlap)):
                return refusal
            for lock, wait in policy.locks:
                holder = self._locks.take(run, f"lock {lock}", inf if run.patient else wait)
                if holder is not None:
                    waited = f", after waiting {format_duration(wait)}" if wait else ""
                    return f"{_named(holder)} held the lock {lock!r}{waited}"
        except LedgerError:
            return UNREACHABLE
        return None

    def _exclude_own(self, run: Run, name: str, overlap: str) -> str | None:
        locks, own, seat = self._locks, f"task {name}", f"next {name}"
        if overlap == "skip" or run.patient:
            holder = locks.take(run, own, inf if run.patient else 0)
            return None if holder is None else f"{_named(holder)} was still going"
        # The one run that may wait holds a seat, which is a lock too.
        if (waiting := locks.take(run, seat)) is not None:
            return f"{_named(waiting)} was already waiting for its turn"
        if (holder := locks.take(run, own)) is not None:
            if overlap == "replace" and holder:
                self._kill(holder, f"replaced by run {run.id}")
            locks.take(run, own, inf)
        locks.release(run, seat)
        return None


def _named(run: int) -> str:
    return f"run {run}" if run > 0 else "another run"
