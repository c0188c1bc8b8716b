"""Everything that one transaction writes, in the order that keeps the books right."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nexrun.ledger import accounts, claims, orders, peers, results, schema
from nexrun.ledger.database import Database
from nexrun.ledger.posting import Posting
from nexrun.ledger.retention import ROW_SIZE
from nexrun.ledger.values import Account, Claim, Pause, Peer, Record, Span, Trouble
from nexrun.timers.clock import Clock


class Batch:
    def __init__(self) -> None:
        self.enrolling: list[Account] = []
        self.claims: list[Claim] = []
        self.progress: dict[Record, None] = {}
        self.results: list[Record] = []
        self.locks: list[tuple[str, int]] = []
        self.calls: list[Callable[[Posting], Any]] = []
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
        self.troubles: list[Trouble] = []
        self.lost: Mapping[str, int] = {}
        self.pauses: dict[str, Pause] | None = None
        self.last_served: int | None = None
        self.taken_for_dead = False
        self.server_offset: tuple[float, float] | None = None
        """The least and the most by which the server's clock is ahead of monotonic time."""
        self.size = 0

    def write(self, db: Database, me: Peer, clock: Clock) -> None:
        asked = clock.monotonic() * 1000
        with db.transaction() as server_time:
            if server_time:
                self.server_offset = server_time - clock.monotonic() * 1000, server_time - asked
            if self.joining:
                schema.migrate(db)
            posting = Posting(db, me, server_time or clock.wall())
            posting.next_id = max(posting.next_id, self.reserved + 1)
            if self.joining or not peers.renew(db, me.id, posting.now):
                self.taken_for_dead = not self.joining
                self.last_served = peers.join(posting)
            for span in self.doubted:
                lost = "the ledger's answer to the claim was lost"
                peers.interrupt(posting, lost, "daemon = ? AND id > ? AND id <= ?", me.id, *span)
            self._enrol(posting)
            if self.claims or self.settling:
                claims.claim(posting, self.claims + self.settling, self.unrecorded)
                self._enrol(posting)  # for the cursors as these claims leave them
            self.ids = (posting.first_id - 1, posting.next_id - 1)
            if self.progress:
                results.note_progress(posting, self.progress)
            if self.results:
                results.finish(posting, self.results)
            if self.locks:
                self.holders = peers.take_locks(posting, self.locks)
            self.answers = [call(posting) for call in self.calls]
            posting.close()
            self.taken = [self.ids] * (self.ids[0] < self.ids[1]) + posting.taken_over
            self.troubles, self.lost = posting.troubles, posting.lost
            self.size = posting.size + ROW_SIZE * (posting.next_id - posting.first_id)
            if self.calls:
                posting.pauses_version = db.value("SELECT pauses FROM meta")
            if posting.pauses_version != self.pauses_version:
                self.pauses, self.pauses_version = orders.pauses(db), posting.pauses_version

    def _enrol(self, posting: Posting) -> None:
        if self.enrolling:
            self.enrolled = accounts.enrol(posting, self.enrolling)
            for account, (key, _, _) in zip(self.enrolling, self.enrolled, strict=True):
                account.key = key
