"""May this run start? Pauses, copies, locks and limits all decide here, and nowhere else."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from nexrun.config import Limits
from nexrun.ledger.models import pause_of
from nexrun.scheduler.lease import Lease
from nexrun.scheduler.limiter import ConcurrencyLimiter
from nexrun.scheduler.locks import Locks
from nexrun.scheduler.run import Coroutine, Run, RunEnded, RunReleased, Source, wait
from nexrun.scheduler.writer import UNREACHABLE, Holder, LedgerWriter
from nexrun.system.hostlocks import HostLocks
from nexrun.tasks.spec import TaskSpec
from nexrun.timers.clock import Clock
from nexrun.triggers.durations import format_duration

FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 5.0, 600.0
_RECHECK_PAUSE_SECONDS = 0.5


class _Backoff(NamedTuple):
    run: int
    seconds: float
    until: float


class Admission:
    """Its methods raise `RunEnded` for a run that is not to start."""

    def __init__(
        self,
        clock: Clock,
        writer: LedgerWriter,
        host: HostLocks | None,
        lease: Lease,
        limits: Limits,
        wake: Callable[[Run], object],
        kill: Callable[[int, str], object],
    ) -> None:
        self.copies: dict[str, int] = {}
        self.runs = ConcurrencyLimiter(limits.max_runs, "runs at once", wake)
        self.processes = ConcurrencyLimiter(limits.max_processes, "child processes", wake)
        self.backoffs: dict[str, _Backoff] = {}
        """Tasks that have crashed a worker, until a run of theirs ends by itself."""
        self.loop_holders: dict[str, Run] = {}
        """Runs that hold a worker for so long that it was replaced, by their task."""
        self.on_next_room: Callable[[], object] | None = None
        """Called once, when a run next gives up its copy."""
        self._copy_queues: dict[str, dict[Run, None]] = {}
        self._backfilling: set[Run] = set()  # a backfill's runs that have a copy
        self._wake = wake
        self._clock = clock
        self._writer = writer
        self._lease = lease
        self._kill = kill
        self._max_copies = limits.max_copies
        self._locks = Locks(clock, writer, host, wake)

    def set_limits(self, limits: Limits) -> None:
        self._max_copies = limits.max_copies
        self.runs.resize(limits.max_runs)
        self.processes.resize(limits.max_processes)

    def back_off(self, run: Run) -> None:
        """The run has crashed its worker, which cost other tasks their runs."""
        before = self.backoffs.get(run.spec.name)
        seconds = min(2 * before.seconds, MAX_BACKOFF_SECONDS) if before else FIRST_BACKOFF_SECONDS
        self.backoffs[run.spec.name] = _Backoff(run.id, seconds, self._clock.monotonic() + seconds)

    def skip_reason(self, run: Run) -> str | None:
        """What stands against the task as a whole. Not a manual run, nor one that has started."""
        name, pauses = run.spec.name, self._writer.pauses
        if not (pauses or self.backoffs or self.loop_holders):
            return None
        if run.source is Source.MANUAL or run.started:
            return None
        if pause := pause_of(pauses, name, self._clock.wall()):
            return pause.describe(run.spec.zone)
        return self._harm_done_by(name)

    def max_copies(self, spec: TaskSpec) -> int:
        return spec.policy.max_copies or self._max_copies

    def room(self, spec: TaskSpec, own_coming: int, all_coming: int) -> int:
        """How many more runs of the task could start, after those that are not admitted yet."""
        name = spec.name
        if self._harm_done_by(name):
            return 0
        most = 1 if spec.policy.locks else self.max_copies(spec)
        room = most - self.copies.get(name, 0) - len(self._copy_queues.get(name, ())) - own_coming
        if spec.program is not None or spec.policy.isolated:
            room = min(room, self.processes.room(name) - own_coming)
        return min(room, self.runs.room(name) - all_coming)

    def has_copy_and_place(self, spec: TaskSpec) -> tuple[bool, bool]:
        """Whether `admit` would let a run by hand in, and `take_places` at once."""
        has_place = all(limiter.has_room(spec.name) for limiter in self._limiters(spec))
        return self.copies.get(spec.name, 0) < self.max_copies(spec), has_place

    def is_paused(self, name: str, instant: int) -> bool:
        return pause_of(self._writer.pauses, name, instant) is not None

    def is_uncontended(self, run: Run) -> bool:
        """Whether no other run stands in its way."""
        name, policy = run.spec.name, run.spec.policy
        copies = self.copies.get(name, 0)
        if copies >= (policy.max_copies or self._max_copies):
            return False
        if policy.overlap and (
            run.spec.own_lock(run.key) in self._locks.held if run.entry else copies
        ):
            return False
        if policy.locks and any(f"lock {lock.name}" in self._locks.held for lock in policy.locks):
            return False
        return self.runs.has_room(name)

    def takes_fleet_locks(self, run: Run) -> bool:
        return not self._writer.is_local(run.task)

    def admit(self, run: Run) -> None:
        """The checks that come before the task's filters."""
        if reason := self.skip_reason(run):
            raise RunEnded("skipped", reason)
        name = run.spec.name
        most = run.spec.policy.max_copies or self._max_copies
        if (copies := self.copies.get(name, 0)) >= most and not run.started:
            if name not in self._copy_queues and any(
                other.spec.name == name for other in self._backfilling
            ):
                return  # a backfill costs no slot, so this one waits in `take_copy`
            some = f"{most:,} {'copy was' if most == 1 else 'copies were'}"
            raise RunEnded("skipped", f"{some} still running")
        self.copies[name], run.counted = copies + 1, True

    def admit_entry(self, run: Run) -> Coroutine[None]:
        """The same for an entry's run. It takes its copy later, for each attempt."""
        while reason := self.skip_reason(run):
            if run.source is not Source.QUEUED:
                raise RunEnded("skipped", reason)
            yield from wait(run, reason, _RECHECK_PAUSE_SECONDS)

    def take_copy(self, run: Run) -> Coroutine[None]:
        """After its locks, since a run that waits for a retry has locks and no copy."""
        name = run.spec.name
        most = self.max_copies(run.spec)
        if self.copies.get(name, 0) >= most or name in self._copy_queues:
            (queue := self._copy_queues.setdefault(name, {}))[run] = None
            try:
                while self.copies.get(name, 0) >= most or next(iter(queue)) is not run:
                    yield from wait(run, f"for room under the limit of {most:,} copies")
            finally:
                del queue[run]
                if queue:
                    self._wake(next(iter(queue)))
                else:
                    del self._copy_queues[name]
        self.copies[name], run.counted = self.copies.get(name, 0) + 1, True
        if run.backfill:
            self._backfilling.add(run)

    def take_locks(self, run: Run) -> Coroutine[None]:
        policy = run.spec.policy
        if policy.overlap:
            yield from self._exclude_own_task(run, policy.overlap)
        elif run.entry and run.source is Source.CATCH_UP:  # one slot at a time
            yield from self._exclude_own_task(run, "queue")
        for lock, timeout in policy.locks:
            holder = yield from self._locks.take(
                run, f"lock {lock}", inf if run.always_waits or run.entry else timeout
            )
            if holder is not None and holder.of_backfill:
                yield from self._wait_in_turn(run, f"lock {lock}")
            elif holder is not None:
                waited = f", after waiting {format_duration(timeout)}" if timeout else ""
                raise RunEnded("skipped", f"{holder} held the lock {lock!r}{waited}")

    def take_places(self, run: Run) -> Coroutine[None]:
        """Before each attempt, wait for room under `max_runs` and `max_processes`."""
        spec = run.spec
        for limiter in self._limiters(spec):
            if limiter.has_room(spec.name):
                limiter.enter(run, spec.name)
            else:
                yield from limiter.wait_for_room(run, spec.name)
        if not self._lease.allows(run):
            raise RunReleased(UNREACHABLE)

    def leave_places(self, run: Run) -> None:
        places, run.places = run.places, ()
        for limiter in places:
            limiter.leave(run.spec.name)

    def leave_copy(self, run: Run) -> None:
        name, run.counted = run.spec.name, False
        self._backfilling.discard(run)
        if left := self.copies[name] - 1:
            self.copies[name] = left
        else:
            del self.copies[name]
        if self._copy_queues and name in self._copy_queues:
            self._wake(next(iter(self._copy_queues[name])))
        if self.on_next_room is not None:
            self._clock.soon(self.on_next_room)
            self.on_next_room = None

    def release(self, run: Run) -> None:
        """Give back whatever the run was given."""
        name = run.spec.name
        if run.counted:
            self.leave_copy(run)
        self.leave_places(run)
        if run.locks:
            self._locks.release_all(run)
        if self.loop_holders and self.loop_holders.get(name) is run:
            del self.loop_holders[name]
        backoff = self.backoffs.get(name)  # a run whose hook crashed the worker keeps its outcome
        if backoff and backoff.run != run.id and run.outcome in ("succeeded", "failed"):
            del self.backoffs[name]

    def _limiters(self, spec: TaskSpec) -> tuple[ConcurrencyLimiter, ...]:
        in_worker = spec.program is None and not spec.policy.isolated
        return (self.runs,) if in_worker else (self.processes, self.runs)

    def _harm_done_by(self, name: str) -> str | None:
        if (holder := self.loop_holders.get(name)) is not None:
            return f"run {holder.id} still held a worker"
        if (backoff := self.backoffs.get(name)) and self._clock.monotonic() < backoff.until:
            span = format_duration(backoff.seconds)
            return f"run {backoff.run} crashed the worker, so the task was backed off for {span}"
        return None

    def _exclude_own_task(self, run: Run, overlap: str) -> Coroutine[None]:
        locks, own = self._locks, run.spec.own_lock(run.key)
        if overlap == "replace" and run.source is Source.QUEUED and not run.is_step:
            if (holder := (yield from locks.take(run, own))) is None:
                return
            self._replace(holder, run)
        if overlap == "skip" or run.always_waits:
            if (
                holder := (yield from locks.take(run, own, inf if run.always_waits else 0))
            ) is None:
                return
            if not holder.of_backfill:
                raise RunEnded("skipped", f"{holder} was still running")
        yield from self._wait_in_turn(run, own, replace=overlap == "replace")

    def _wait_in_turn(self, run: Run, lock: str, replace: bool = False) -> Coroutine[None]:
        """One run of the task may wait: the holder of a second lock."""
        locks = self._locks
        queue_lock = f"next {run.spec.own_lock(run.key).partition(' ')[2]}"
        if (waiting := (yield from locks.take(run, queue_lock))) is not None:
            raise RunEnded("skipped", f"{waiting} was already waiting for its turn")
        if (holder := (yield from locks.take(run, lock))) is not None:
            if replace:
                self._replace(holder, run)
            yield from locks.take(run, lock, inf)
        locks.release(run, queue_lock)

    def _replace(self, holder: Holder, run: Run) -> None:
        if holder.id and not holder.of_backfill:
            self._kill(holder.id, f"replaced by run {run.id}")
