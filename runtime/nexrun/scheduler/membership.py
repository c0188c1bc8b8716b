"""The other nodes on the ledger: polling for their deaths and kills, and keeping the lease."""

from collections.abc import Callable, Mapping
from math import inf
from typing import NamedTuple

from nexrun.ledger import controls, definitions, nodes, waits
from nexrun.ledger.batch import WriteResult
from nexrun.ledger.models import Node, TaskState
from nexrun.ledger.transaction import WriteTransaction
from nexrun.ledger.waits import Adopted
from nexrun.scheduler.clock_monitor import ClockMonitor
from nexrun.scheduler.executor import Executor
from nexrun.scheduler.lease import Lease
from nexrun.scheduler.writer import LedgerWriter
from nexrun.system.hostlocks import HostLocks
from nexrun.system.logs import log
from nexrun.timers.clock import Clock

_TICK_SECONDS, _IDLE_TICK_SECONDS, _IDLE_POLL_SECONDS = 1.0, 4.0, 30.0
# After the ledger's own outage every lease has run out. Give the living time to renew theirs.
_RECONNECT_GRACE_SECONDS = 3.0


class PollResult(NamedTuple):
    alive: list[Node]
    dead: list[Node]
    adopted: list[Adopted]
    kills: list[tuple[int, str]]
    now_in_force: list[str]
    now: int
    saw_leftovers: bool = False


class Membership:
    def __init__(
        self,
        clock: Clock,
        writer: LedgerWriter,
        executor: Executor,
        lease: Lease,
        clock_monitor: ClockMonitor,
        host: HostLocks | None,
        on_in_force: Callable[[list[str]], object],
        on_tick: Callable[[], object],
    ) -> None:
        """`on_in_force` gets tasks whose schedule here has become the fleet's.

        `on_tick` is called with each regular poll, so that it can share that write.
        """
        self._on_in_force, self._on_tick = on_in_force, on_tick
        self.rank, self.fleet_size = 0, 1
        self._clock = clock
        self._writer = writer
        self._executor = executor
        self._lease = lease
        self._clock_monitor = clock_monitor
        self._host = host
        self._recoverable_tasks: Mapping[str, TaskState] | None = None
        self._has_peers = False
        self._timer = 0
        self._polled_at = self._leftovers_due = -inf
        self._online_since = inf

    def start(self) -> None:
        self._tick()

    def stop(self) -> None:
        self._clock.cancel(self._timer)

    def recover_for(self, tasks: Mapping[str, TaskState] | None) -> None:
        """While a node schedules, it clears up after dead ones, and adopts runs of its tasks."""
        self._recoverable_tasks = tasks

    def on_written(self, result: WriteResult, began: float) -> None:
        self._online_since = min(self._online_since, self._clock.monotonic())
        if result.server_offset_ms is None:
            return
        self._lease.renewed(began)
        if result.taken_for_dead:
            self._cancel_leased_runs("the other hosts took this one for dead")
        step_ms = self._clock_monitor.follow_server(*result.server_offset_ms)
        if step_ms > _RECONNECT_GRACE_SECONDS * 1000:  # every lease has aged by that much
            self._online_since = self._clock.monotonic()

    def on_offline(self) -> None:
        self._online_since = inf

    def _tick(self) -> None:
        self._clock_monitor.check()
        shared, now = self._writer.db.shared, self._clock.monotonic()
        busy = shared or self._has_peers or self._recoverable_tasks is None
        seconds = _TICK_SECONDS if busy else _IDLE_TICK_SECONDS
        if shared and (left := self._lease.seconds_left()) > 0:
            seconds = min(seconds, left)
        elif shared:
            why = "this host could not reach the ledger, and was about to lose its locks"
            self._cancel_leased_runs(why)
        if busy or now - self._polled_at >= _IDLE_POLL_SECONDS:
            self.poll()
            self._on_tick()
        self._timer = self._clock.call_at(now + seconds, self._tick)

    def _cancel_leased_runs(self, reason: str) -> None:
        for run in [run for run in self._executor.runs if self._lease.is_needed_by(run)]:
            self._executor.interrupt(run, reason)

    def poll(self) -> None:
        self._polled_at = self._clock.monotonic()
        self._writer.submit(self._poll_in_txn, self._on_poll)

    def _poll_in_txn(self, tx: WriteTransaction) -> PollResult:
        """Runs in the ledger's thread."""
        db, me, tasks, host = tx.db, tx.me, self._recoverable_tasks, self._host
        leapt = tx.now - self._clock.wall() > _RECONNECT_GRACE_SECONDS * 1000
        online_for = self._clock.monotonic() - self._online_since
        leases_count = not leapt and online_for > _RECONNECT_GRACE_SECONDS
        found = PollResult([], [], [], [], [], tx.now)
        for node in [node for node in nodes.not_stopped(db) if node.id != me.id]:
            if host is not None and nodes.is_alive(db, node, me.lock_domain, host, tx.now):
                found.alive.append(node)
            elif tasks is not None and (
                leases_count or node.lock_domain == me.lock_domain or not db.shared
            ):
                found.dead.append(node)
                nodes.recover_dead_node(tx, node)
        if tasks is not None and db.shared and self._clock.monotonic() > self._leftovers_due:
            nodes.recover_leftovers(tx)
            found = found._replace(saw_leftovers=True)
        if tasks is not None:
            # In this order, since a run enters the second before it leaves the first.
            in_memory = {run.id for run in list(self._executor.runs)} | self._writer.releasing
            found.adopted.extend(waits.adopt(tx, tasks, in_memory))
            found.now_in_force.extend(definitions.review(tx) if db.shared else ())
        found.kills.extend(controls.kills_for(db, me.id))
        return found

    def _on_poll(self, found: PollResult) -> None:
        self._has_peers = bool(found.alive)
        if found.saw_leftovers:
            self._leftovers_due = self._clock.monotonic() + _IDLE_POLL_SECONDS
        for node in found.dead:
            event = "a daemon had died: its runs are retried, or count as interrupted"
            log.warning(event, host=node.host, pid=node.pid)
        for adopted in found.adopted:
            self._executor.adopt(adopted)
        if found.adopted:  # there may be more
            self.poll()
        if found.now_in_force:
            self._on_in_force(found.now_in_force)
        for id, reason in found.kills:
            if (killed := self._executor.find(id)) is not None:
                self._executor.cancel(killed, reason)
        if self._writer.db.shared:
            me = self._writer.me
            others = [
                node.id
                for node in found.alive
                if found.now - node.seen < _RECONNECT_GRACE_SECONDS * 1000
                and node.role == "serve"
                and node.lock_domain != me.lock_domain
            ]
            self.rank, self.fleet_size = sum(id < me.id for id in others), len(others) + 1
