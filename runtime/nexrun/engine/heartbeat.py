"""The engine's pulse: it notices steps of the clock, dead peers, kills, and a lease running out."""

from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from typing import NamedTuple

from nexrun.engine.executor import Executor
from nexrun.engine.scheduler import Scheduler
from nexrun.ledger import controls, nodes
from nexrun.ledger.batch import Batch
from nexrun.ledger.journal import Journal
from nexrun.ledger.models import LEASE, Node, RunRecord, TaskState
from nexrun.ledger.transaction import WriteTransaction
from nexrun.runners.guard import cancel, where
from nexrun.runners.run import Run
from nexrun.system import vitals
from nexrun.system.hostlocks import HostLocks
from nexrun.system.logs import log
from nexrun.timers.clock import Clock

_BEAT, _IDLE_BEAT, _IDLE_LOOK = 1.0, 4.0, 30.0
# Runs that another host could double are cancelled this long before the lease ends: even one
# that has to be set aside is gone by then.
_FENCE = 5.0
# After the ledger's own outage every lease has run out. Give the living time to renew theirs.
_AMNESTY = 3.0
# Milliseconds: a step of this host's clock, and a difference from the server's, that count.
_STEP, _SKEW = 100, 25


class Sighting(NamedTuple):
    alive: list[Node]
    dead: list[Node]
    taken_over: list[RunRecord]
    kills: list[tuple[int, str]]
    now: int


class Heartbeat:
    def __init__(
        self,
        clock: Clock,
        journal: Journal,
        executor: Executor,
        scheduler: Scheduler,
        host: HostLocks | None,
        page: vitals.Vitals,
        on_step: Callable[[float], object],
    ) -> None:
        self.peers: list[Node] = []
        self.lag = 0.0
        self.heirs: Mapping[str, TaskState] | None = None
        """While it schedules, its tasks: it then settles dead daemons' runs, and retries these."""
        self._clock = clock
        self._journal = journal
        self._executor = executor
        self._host = host
        self._numbers = page.numbers
        self._on_step = on_step
        self._scheduler = scheduler
        scheduler.check_clock = self.check_clock
        self._offset = clock.wall() - clock.monotonic() * 1000
        self._follows_server = False
        self._timer = 0
        self._looked = -inf
        self._in_touch_since = inf
        page.numbers[vitals.DAEMON] = journal.me.id
        if journal.db.shared:
            executor.may_start = self._may_start

    def start(self) -> None:
        self._beat(self._clock.monotonic())

    def stop(self) -> None:
        self._clock.cancel(self._timer)

    def look_around(self) -> None:
        self._looked = self._clock.monotonic()
        self._journal.post(self._look, self._saw)

    def check_clock(self) -> bool:
        """Whether wall time has stepped, in which case the engine has been told."""
        if abs(step := self._drift()) < _STEP:
            return False
        if self._follows_server:  # so one host's wrong clock cannot use up the fleet's slots
            self._hold_clock(_STEP)
            step = 0
        self._offset += step
        self._on_step(step)
        return True

    def wrote(self, batch: Batch, began: float) -> None:
        self._in_touch_since = min(self._in_touch_since, self._clock.monotonic())
        if batch.server_offset is None:
            return
        self._numbers[vitals.LEASE] = max(self._numbers[vitals.LEASE], began + LEASE)
        if batch.taken_for_dead:
            self._fence("the other hosts took this one for dead")
        self._follow_server(*batch.server_offset)

    def lost_touch(self) -> None:
        self._in_touch_since = inf

    def _drift(self) -> float:
        return self._clock.wall() - self._clock.monotonic() * 1000 - self._offset

    def _hold_clock(self, within: float) -> None:
        # More than once, since the process may be held up between reading the two clocks.
        while abs(drift := self._drift()) >= within:
            self._clock.skew -= drift

    def _follow_server(self, least: float, most: float) -> None:
        """Move no further than the reading proves, so that a slow answer moves nothing."""
        self._follows_server = True
        if abs(step := min(max(self._offset, least), most) - self._offset) > _SKEW:
            self._offset += step
            self._hold_clock(1)
            if step > _AMNESTY * 1000:  # every lease has aged by that much
                self._in_touch_since = self._clock.monotonic()
            self._on_step(step)

    def _beat(self, due: float) -> None:
        now = self._numbers[vitals.PULSE] = self._clock.monotonic()
        self.lag = now - due
        self.check_clock()
        shared = self._journal.db.shared
        company = shared or bool(self.peers) or self.heirs is None
        wait = _BEAT if company else _IDLE_BEAT
        if shared:
            self._numbers[vitals.LOCKED] = any(map(self._is_exposed, self._executor.runs))
            if (left := self._numbers[vitals.LEASE] - _FENCE - now) > 0:
                wait = min(wait, left)
            else:
                self._fence("this host could not reach the ledger, and was about to lose its locks")
        if company or now - self._looked >= _IDLE_LOOK:
            self.look_around()
        self._timer = self._clock.call_at(now + wait, self._beat, now + wait)

    def _is_exposed(self, run: Run) -> bool:
        """Whether another host would overlap or retry the run, once this one counts as dead."""
        policy = run.account.task.policy
        return not run.account.scope and bool(policy.retry or policy.overlap or policy.locks)

    def _may_start(self, run: Run) -> bool:
        if not self._is_exposed(run):
            return True
        self._numbers[vitals.LOCKED] = True
        return self._clock.monotonic() < self._numbers[vitals.LEASE] - _FENCE

    def _fence(self, reason: str) -> None:
        for run in filter(self._is_exposed, self._executor.runs):
            cancel(run, reason)

    def _look(self, tx: WriteTransaction) -> Sighting:
        """Runs in the ledger's thread."""
        db, me, heirs = tx.db, tx.me, self.heirs
        leapt = tx.now - self._clock.wall() > _AMNESTY * 1000
        settled = not leapt and self._clock.monotonic() - self._in_touch_since > _AMNESTY
        seen = Sighting([], [], [], controls.kills_for(db, me.id), tx.now)
        for peer in nodes.not_stopped(db):
            if peer.id == me.id:
                continue
            if self._host is not None and nodes.is_alive(db, peer, me.place, self._host, tx.now):
                seen.alive.append(peer)
            elif heirs is not None and (settled or peer.place == me.place or not db.shared):
                by_key = {account.key: account for account in list(heirs.values())}
                seen.dead.append(peer)
                seen.taken_over.extend(
                    nodes.recover_dead_node(tx, peer, partial(self._retry, by_key))
                )
        return seen

    def _retry(
        self, accounts: dict[int, TaskState], key: int, slot: int, attempt: int
    ) -> Run | None:
        account = accounts.get(key)
        retry = account.task.policy.retry if account else None
        if account is None or retry is None or attempt > retry.times:
            return None
        run = Run(account, slot, self._executor)
        run.patient = True
        return run

    def _saw(self, seen: Sighting) -> None:
        self.peers = seen.alive
        for peer in seen.dead:
            log.warning(
                "a daemon had died: its runs count as interrupted", host=peer.host, pid=peer.pid
            )
        for record in seen.taken_over:
            self._journal.progress(record)
            self._executor.start(record)  # type: ignore[arg-type]
        for id, reason in seen.kills:
            if (run := self._executor.find(id)) is not None:
                self._journal.post(partial(controls.confirm_kill, run=id, stack=where(run)))
                cancel(run, reason)
        if self._journal.db.shared:
            me = self._journal.me
            fresh = (p for p in seen.alive if seen.now - p.seen < _AMNESTY * 1000)
            others = [p.id for p in fresh if p.role == "serve" and p.place != me.place]
            self._scheduler.share = sum(id < me.id for id in others), len(others) + 1
