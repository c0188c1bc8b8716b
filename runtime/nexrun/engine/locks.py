"""Locks that runs hold. Each is taken in this process, then on the host, then in the fleet."""

from contextlib import suppress
from functools import partial

from nexrun.ledger import peers
from nexrun.ledger.journal import Journal
from nexrun.runners.guard import guarded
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
        self._waiting: dict[str, list[Waiter]] = {}

    def take(self, run: Run, name: str, wait: float = 0) -> int | None:
        """None if the run has the lock; otherwise the id of the run that does."""
        holder = self._try(run, name)
        give_up = self._clock.monotonic() + wait
        while holder is not None and (left := give_up - self._clock.monotonic()) > 1e-6:
            waiter = Waiter(self._clock)
            queue = self._waiting.setdefault(name, [])
            queue.append(waiter)
            try:
                guarded(run, None, waiter.wait, [left if name in self._held else min(left, _POLL)])
            except BaseException:
                if waiter.woken:
                    self._wake_next(name)
                raise
            finally:
                with suppress(ValueError):
                    queue.remove(waiter)
                if not self._waiting.get(name, True):
                    del self._waiting[name]
            holder = self._try(run, name)
        return holder

    def release(self, run: Run, name: str) -> None:
        """Let go of one lock early."""
        if not self._journal.is_local(run.account):
            self._journal.post(partial(peers.release_lock, name=name, run=run.id))
        self._drop(run, name)

    def release_all(self, run: Run) -> None:
        """The fleet's locks go when the run's result is written."""
        for name in run.locks:
            self._drop(run, name)

    def _try(self, run: Run, name: str) -> int | None:
        if (other := self._held.get(name)) is not None:
            return other.id
        if self._host is not None and not self._host.take(name, max(run.id, 0)):
            return self._host.holder(name) or 0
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
        self._wake_next(name)

    def _wake_next(self, name: str) -> None:
        if queue := self._waiting.get(name):
            queue.pop(0).wake()
