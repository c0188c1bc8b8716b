"""Everything that one transaction writes, in the order that keeps the books right."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nexrun.ledger import claims, controls, nodes, registration, results, schema
from nexrun.ledger.database import Database
from nexrun.ledger.models import Claim, HealthChange, Node, Pause, RunRecord, Span, TaskState
from nexrun.ledger.retention import ROW_SIZE
from nexrun.ledger.transaction import WriteTransaction
from nexrun.timers.clock import Clock


class Batch:
    def __init__(self) -> None:
        self.enrolling: list[TaskState] = []
        self.claims: list[Claim] = []
        self.progress: dict[RunRecord, None] = {}
        self.results: list[RunRecord] = []
        self.locks: list[tuple[str, int]] = []
        self.calls: list[Callable[[WriteTransaction], Any]] = []
        self.afterwards: list[Callable[[Batch], object]] = []

        self.joining = False
        self.doubted: list[Span] = []  # ids from transactions whose commit was never confirmed
        self.unrecorded: Span | None = None
        self.settling: list[Claim] = []
        self.reserved = 0  # ids up to here were given out in advance
        self.pauses_version = -1

        self.error: BaseException | None = None
        self.ids: Span = (0, 0)
        self.taken: list[Span] = []  # the runs that it makes this daemon's
        self.enrolled: list[tuple[int, int, Sequence[Span]]] = []
        self.holders: dict[str, int] = {}
        self.answers: list[Any] = []
        self.troubles: list[HealthChange] = []
        self.lost: Mapping[str, int] = {}
        self.pauses: dict[str, Pause] | None = None
        self.last_served: int | None = None
        self.taken_for_dead = False
        self.server_offset: tuple[float, float] | None = None
        """The least and the most by which the server's clock is ahead of monotonic time."""
        self.size = 0

    def write(self, db: Database, me: Node, clock: Clock) -> None:
        asked = clock.monotonic() * 1000
        with db.transaction() as server_time:
            if server_time:
                self.server_offset = server_time - clock.monotonic() * 1000, server_time - asked
            if self.joining:
                schema.migrate(db)
            tx = WriteTransaction(db, me, server_time or clock.wall())
            tx.next_id = max(tx.next_id, self.reserved + 1)
            if self.joining or not nodes.renew(db, me.id, tx.now):
                self.taken_for_dead = not self.joining
                self.last_served = nodes.join(tx)
            for span in self.doubted:
                lost = "the ledger's answer to the claim was lost"
                nodes.interrupt(tx, lost, "daemon = ? AND id > ? AND id <= ?", me.id, *span)
            self._enrol(tx)
            if self.claims or self.settling:
                claims.claim(tx, self.claims + self.settling, self.unrecorded)
                self._enrol(tx)  # for the cursors as these claims leave them
            self.ids = (tx.first_id - 1, tx.next_id - 1)
            if self.progress:
                results.note_progress(tx, self.progress)
            if self.results:
                results.finish(tx, self.results)
            if self.locks:
                self.holders = nodes.take_locks(tx, self.locks)
            self.answers = [call(tx) for call in self.calls]
            tx.close()
            self.taken = [self.ids] * (self.ids[0] < self.ids[1]) + tx.taken_over
            self.troubles, self.lost = tx.troubles, tx.lost
            self.size = tx.size + ROW_SIZE * (tx.next_id - tx.first_id)
            if self.calls:
                tx.pauses_version = db.value("SELECT pauses FROM meta")
            if tx.pauses_version != self.pauses_version:
                self.pauses, self.pauses_version = controls.pauses(db), tx.pauses_version

    def _enrol(self, tx: WriteTransaction) -> None:
        if self.enrolling:
            self.enrolled = registration.enrol(tx, self.enrolling)
            for account, (key, _, _) in zip(self.enrolling, self.enrolled, strict=True):
                account.key = key
