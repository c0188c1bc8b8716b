"""Locks that runs hold. Each is taken in this process, then on the host, then in the fleet."""

from collections import OrderedDict
from functools import partial

from nexrun.ledger import nodes
from nexrun.ledger.journal import Journal
from nexrun.runners.guard import wait_for_turn
from nexrun.runners.run import Run
from nexrun.system.hostlocks import HostLocks
from nexrun.timers.clock import Clock, Waiter

# Another process does not tell us when it lets go.
_POLL = 0.1


class Locks:
    def __init__(self, clock: Clock, journal: Journal, host: HostLocks | None) -> None:
        self._clock = clock
        self._journal = journal
        self._host = host
        self._held: dict[str, Run] = {}
        self._lines: dict[str, OrderedDict[Run, Waiter]] = {}

    def take(self, run: Run, name: str, wait: float = 0) -> int | None:
        """None if the run has the lock; otherwise the id of the run that does, or 0."""
        overtaking = name in self._lines and name not in self._held
        holder = 0 if overtaking else self._try(run, name)
        return holder if holder is None or not wait else self._queue(run, name, wait, holder)

    def release(self, run: Run, name: str) -> None:
        """Let go of one lock early."""
        if not self._journal.is_local(run.account):
            self._journal.post(partial(nodes.release_lock, name=name, run=run.id))
        self._drop(run, name)

    def release_all(self, run: Run) -> None:
        """The fleet's locks go when the run's result is written."""
        for name in run.locks:
            self._drop(run, name)

    def _queue(self, run: Run, name: str, wait: float, holder: int | None) -> int | None:
        """Only the first in line tries."""
        line = self._lines.setdefault(name, OrderedDict())
        give_up = self._clock.monotonic() + wait
        try:
            while holder is not None and (left := give_up - self._clock.monotonic()) > 1e-6:
                line[run] = waiter = Waiter(self._clock)
                polls = next(iter(line)) is run and name not in self._held
                wait_for_turn(run, waiter, min(left, _POLL) if polls else left)
                if next(iter(line)) is run:
                    holder = self._try(run, name)
        finally:
            line.pop(run, None)
            if not line:
                del self._lines[name]
            elif name not in self._held:
                self._wake_first(name)
        return holder

    def _try(self, run: Run, name: str) -> int | None:
        if (other := self._held.get(name)) is not None:
            return other.id
        if self._host is not None and not self._host.take(name, max(run.id, 0)):
            return self._host.holder(name, near=run.id) or 0
        self._held[name] = run
        run.locks += (name,)
        if self._journal.is_local(run.account):
            return None
        if (holder := self._journal.take_lock(name, run)) == run.id:
            return None
        self._drop(run, name)
        return holder

    def _drop(self, run: Run, name: str) -> None:
        run.locks = tuple(held for held in run.locks if held != name)
        del self._held[name]
        if self._host is not None:
            self._host.release(name)
        self._wake_first(name)

    def _wake_first(self, name: str) -> None:
        if line := self._lines.get(name):
            next(iter(line.values())).wake()
