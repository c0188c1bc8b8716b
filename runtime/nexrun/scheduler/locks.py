"""Locks that runs hold. Each is taken in this process, then on the host, then in the fleet."""

from collections.abc import Callable
from functools import partial

from nexrun.ledger import locks
from nexrun.ledger.models import BEHIND_BACKFILL
from nexrun.scheduler.run import Coroutine, Run, RunReleased, wait
from nexrun.scheduler.writer import UNREACHABLE, Holder, LedgerWriter
from nexrun.system.hostlocks import HostLocks
from nexrun.timers.clock import Clock

_POLL_SECONDS = 0.1  # another process does not tell us when it lets go


class Locks:
    """The host's locks keep a daemon apart from a `schedule:run` that began before it."""

    def __init__(
        self,
        clock: Clock,
        writer: LedgerWriter,
        host: HostLocks | None,
        wake: Callable[[Run], object],
    ) -> None:
        self.held: dict[str, Run] = {}
        self._clock = clock
        self._writer = writer
        self._host = host
        self._wake = wake
        self._queues: dict[str, dict[Run, None]] = {}

    def take(self, run: Run, name: str, timeout: float = 0) -> Coroutine[Holder | None]:
        """Returns None if the run has the lock; otherwise the run that does.

        Only the first in the queue tries, and any run that has started elsewhere: the ledger may
        still have the lock in its name, and then those before it wait for it.
        """
        overtaking = name in self._queues and name not in self.held and not run.started
        holder = Holder() if overtaking else (yield from self._try(run, name))
        if holder is None or not timeout:
            return holder
        queue = self._queues.setdefault(name, {})
        queue[run] = None
        deadline = self._clock.monotonic() + timeout
        try:
            while holder is not None and (left := deadline - self._clock.monotonic()) > 1e-6:
                polls = run.started or (next(iter(queue)) is run and name not in self.held)
                seconds = min(left, _POLL_SECONDS) if polls else left
                yield from wait(run, _describe(run, name, holder), seconds)
                if run.started or next(iter(queue)) is run:
                    holder = yield from self._try(run, name)
        finally:
            del queue[run]
            if not queue:
                del self._queues[name]
            elif name not in self.held:
                self._wake_first(name)
        return holder

    def release(self, run: Run, name: str) -> None:
        """Let go of one lock early."""
        if not self._writer.is_local(run.task):
            self._writer.submit(partial(locks.release, name=name, run=run.id))
        self._drop(run, name)
        self._wake_first(name)

    def release_all(self, run: Run) -> None:
        """The fleet's locks go when the run's result is written."""
        for name in run.locks:
            self._drop(run, name)
            self._wake_first(name)

    def _try(self, run: Run, name: str) -> Coroutine[Holder | None]:
        if (other := self.held.get(name)) is not None:
            return Holder(other.id, bool(other.backfill))
        if self._host is not None and not self._host.take(name, max(run.id, 0)):
            return Holder(self._host.holder(name, near=run.id) or 0)
        self.held[name] = run
        run.locks += (name,)
        if self._writer.is_local(run.task) and self._writer.me.role == "serve":
            return None  # a daemon has adopted every run whose locks are stored
        answers: list[Holder | None] = []

        def on_answer(holder: Holder | None) -> None:
            answers.append(holder)
            self._wake(run)

        self._writer.take_lock(name, run, on_answer)
        while not answers:
            yield from wait(run, None, until=0)
        if answers[0] is None:
            raise RunReleased(UNREACHABLE)
        if answers[0].id == run.id:
            return None
        self._drop(run, name)
        if next(iter(self._queues.get(name, [run]))) is not run:
            self._wake_first(name)
        return answers[0]

    def _drop(self, run: Run, name: str) -> None:
        run.locks = tuple(held for held in run.locks if held != name)
        del self.held[name]
        if self._host is not None:
            self._host.release(name)

    def _wake_first(self, name: str) -> None:
        if queue := self._queues.get(name):
            self._wake(next(iter(queue)))


def _describe(run: Run, lock: str, holder: Holder) -> str:
    if holder.of_backfill and not run.backfill:
        return BEHIND_BACKFILL
    kind, _, name = lock.partition(" ")
    return f"for the lock {name!r}, behind {holder}" if kind == "lock" else f"for {holder} to end"
