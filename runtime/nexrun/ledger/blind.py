"""Going on while the ledger cannot be written: a host's own tasks run, and are recorded later."""

from collections.abc import Callable, Iterable
from functools import partial
from math import inf

from nexrun.ledger.accounts import within
from nexrun.ledger.batch import Batch
from nexrun.ledger.lane import Lane
from nexrun.ledger.mark import Mark
from nexrun.ledger.values import MANUAL, NOBODY, Account, Claim, Record, Span
from nexrun.system.logs import log

_MOST_RUNS = 50_000
_MOST_OUTPUT = 16 * 1024 * 1024


class Blind:
    """Only one process of a host may do this at a time, since nothing else keeps two apart."""

    def __init__(self, mark: Mark) -> None:
        self._mark = mark
        self._lane = Lane()
        self._from = inf  # slots up to here may be another process's
        self._last_id = self._dropped_below = 0
        self._runs = self._output = 0
        self._span: Span | None = None
        self._handed_in: Span | None = None
        self._lossy = False  # whether slots in the span may never be recorded one by one

    def take_over(self, after: float) -> None:
        """Become the one process that may go blind, and inherit what the last one left."""
        self._span = self._mark.read()
        self._lossy = self._span is not None
        self._from = max(after, self._span[1] if self._span else 0)

    def grant(self, claim: Claim, is_local: Callable[[Account], bool]) -> bool:
        """Start the claim's local runs once the mark covers them. Whether to keep it for later."""
        slot, manual = claim.slot, claim.kind == MANUAL
        allowed = not claim.missed and (manual or slot > self._from)
        claim.records = [
            record
            for record in claim.records
            if allowed and is_local(account := record.account)
            if manual or (slot > account.cursor and not within(account.spent, slot))
        ]
        claim.provisional = self._last_id - 1
        for record in claim.records:
            record.id = self._last_id = self._last_id - 1
        if claim.records and not manual:
            after, through = self._span or (slot - 1, slot)
            self._span = min(after, slot - 1), max(through, slot)
            self._lane.submit(partial(self._mark.extend, slot), partial(self._marked, claim))
        else:
            self._lane.submit(int, partial(self._marked, claim))
        self._runs += len(claim.records)
        if self._runs > _MOST_RUNS or self._output > _MOST_OUTPUT:
            self._lossy, self._dropped_below = True, self._dropped_below or claim.provisional + 1
            return False
        return bool(claim.records)

    def keeps(self, record: Record) -> bool:
        """Whether the run's result is worth holding on to."""
        if record.id < self._dropped_below < 0:
            return False
        self._output += len(record.captured()) + len(record.traceback)
        return True

    def hand_in(self, batch: Batch, accounts: Iterable[Account]) -> None:
        """Make the batch account for every slot that the mark covers."""
        self._handed_in = self._span
        if self._span is not None and self._lossy:
            batch.unrecorded = self._span
            if records := [Record(account, self._span[1]) for account in accounts]:
                batch.settling = [Claim(records, 0, NOBODY, None, missed=True)]

    def written(self, later: Batch) -> None:
        self._runs = self._output = self._dropped_below = 0
        pending = any(claim.provisional for claim in later.claims)
        if self._span is not None and self._span == self._handed_in and not pending:
            self._span, self._lossy = None, False
            self._lane.submit(self._mark.clear, lambda *_: None)

    def close(self) -> None:
        self._lane.close(self._mark.close)

    def _marked(self, claim: Claim, _: object, error: BaseException | None) -> None:
        if error is not None:
            log.error(
                "a run could not be noted on disk: a crash now may repeat it", error=str(error)
            )
        claim.then(claim)
