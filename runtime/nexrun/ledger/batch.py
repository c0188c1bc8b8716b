"""A scheduler's writes: one request is one transaction, and gives one result."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nexrun.ledger import (
    alerts,
    backfills,
    claims,
    controls,
    follows,
    health,
    locks,
    nodes,
    pipelines,
    registration,
    results,
    schema,
    waits,
)
from nexrun.ledger.database import Database, LedgerError, LedgerFormatError
from nexrun.ledger.models import (
    Alert,
    Claim,
    HealthChange,
    Node,
    Pause,
    Progress,
    Registration,
    RunRecord,
    Span,
    TaskState,
)
from nexrun.ledger.retention import ROW_BYTES
from nexrun.ledger.transaction import WriteTransaction
from nexrun.timers.clock import Clock


@dataclass
class WriteRequest:
    join: bool = False
    """The node's first write, which also migrates."""
    unconfirmed_ids: list[Span] = field(default_factory=list)
    """Runs from transactions whose commit was never confirmed. Nobody runs them."""
    register: list[TaskState] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    unrecorded: Span | None = None
    """Slots that may have started offline."""
    progress: dict[RunRecord, Progress] = field(default_factory=dict)
    results: list[RunRecord] = field(default_factory=list)
    locks: list[tuple[str, int]] = field(default_factory=list)
    queries: list[Callable[[WriteTransaction], Any]] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    receivers: Sequence[str] = ()
    pauses_version: int = -1


@dataclass
class WriteResult:
    """After an `error` only the two lists of ids count: the commit may have gone through."""

    error: LedgerError | LedgerFormatError | None = None
    claimed_ids: list[Span] = field(default_factory=list)
    taken_over_ids: list[Span] = field(default_factory=list)
    next_id: int = 0
    registered: list[Registration] = field(default_factory=list)
    run_ids: list[list[int]] = field(default_factory=list)
    lock_holders: Mapping[str, int] = field(default_factory=dict)
    backfill_runs: Collection[int] = ()
    """Among those holders."""
    still_ours: Collection[int] = ()
    """Among the runs whose progress it had."""
    refused: Mapping[int, str] = field(default_factory=dict)
    has_alerts: bool = False
    has_new_steps: bool = False
    answers: list[Any] = field(default_factory=list)
    health_changes: list[HealthChange] = field(default_factory=list)
    lost: Mapping[str, int] = field(default_factory=dict)
    pauses: dict[str, Pause] | None = None
    """Only if they have changed."""
    pauses_version: int = -1
    last_served: int | None = None
    taken_for_dead: bool = False
    server_offset_ms: tuple[float, float] | None = None
    """The least and the most by which the server's clock is ahead of monotonic time."""
    added_bytes: int = 0


def write(db: Database, me: Node, clock: Clock, request: WriteRequest) -> WriteResult:
    """A failure of the ledger is a result. Any other exception is a bug, and is raised."""
    result, asked_ms = WriteResult(), clock.monotonic() * 1000
    try:
        with db.transaction() as server_time:
            if server_time:
                answered_ms = clock.monotonic() * 1000
                result.server_offset_ms = server_time - answered_ms, server_time - asked_ms
            if request.join:
                schema.migrate(db)
            tx = WriteTransaction(db, me, server_time or clock.wall(), request.receivers)
            _apply(tx, request, result)
    except (LedgerError, LedgerFormatError) as error:
        result.error = error
    return result


def _apply(tx: WriteTransaction, request: WriteRequest, result: WriteResult) -> None:
    """Results go before locks, so that a lock can pass on within one transaction."""
    db, me = tx.db, tx.me
    if request.join or not nodes.renew(db, me.id, tx.now):
        result.taken_for_dead = not request.join
        result.last_served = nodes.join(tx)
    for span in request.unconfirmed_ids:
        waits.recover_unconfirmed(tx, span)
    if request.unrecorded is not None:
        claims.note_unrecorded(tx, request.unrecorded)
        waits.distrust(tx, request.unrecorded[1])
    _register_and_claim(tx, request, result)
    if changed := follows.save(tx):
        pipelines.reconsider(tx, changed)
    claimed = [(tx.first_id - 1, tx.next_id - 1)] if tx.next_id > tx.first_id else []
    if request.progress:
        result.still_ours, result.refused = results.save_progress(tx, request.progress), tx.refused
    if request.results:
        results.finish(tx, request.results)
    if request.locks:
        result.lock_holders = locks.take(tx, request.locks)
        if tx.pipelines_version:
            rivals = set(result.lock_holders.values()) - {run for _, run in request.locks}
            result.backfill_runs = backfills.among(db, list(rivals))
    result.answers = [query(tx) for query in request.queries]
    health.update(tx)
    tx.alerts += request.alerts
    alerts.store(tx)
    pipelines.settle(tx)
    tx.close()
    result.has_alerts, result.has_new_steps = bool(tx.alerts), tx.has_new_steps
    result.claimed_ids, result.taken_over_ids, result.next_id = claimed, tx.taken_over, tx.next_id
    result.health_changes, result.lost = tx.health_changes, tx.lost
    result.added_bytes = tx.size + ROW_BYTES * (tx.next_id - tx.first_id)
    result.pauses_version = controls.pauses_version(db) if request.queries else tx.pauses_version
    if result.pauses_version != request.pauses_version:
        result.pauses = controls.pauses(db)


def _register_and_claim(tx: WriteTransaction, request: WriteRequest, result: WriteResult) -> None:
    """In the order in which they were made: a claim under an old schedule, before its change."""
    tasks, done = request.register, 0
    if not tasks:
        result.run_ids = claims.claim(tx, request.claims) if request.claims else []
        return
    ends = (
        {task: end for end, task in reversed(list(enumerate(tasks, 1)))} if request.claims else {}
    )
    ready: list[Claim] = []
    for claim in request.claims:
        if (needed := max((ends[task] for task in claim.tasks if not task.key), default=0)) > done:
            result.run_ids += claims.claim(tx, ready)
            result.registered += registration.register(tx, tasks[done:needed])
            ready, done = [], needed
        ready.append(claim)
    result.run_ids += claims.claim(tx, ready)
    result.registered += registration.register(tx, tasks[done:])
    if claims.claim_unrecorded(tx, zip(tasks, result.registered, strict=True)) or done:
        result.registered = registration.refreshed(tx, result.registered)
