"""Keeping a worker's place in the fleet while a run holds its loop."""

import time
from contextlib import suppress

from nexrun.daemon.ward import Ward
from nexrun.errors import NexrunError
from nexrun.ledger import nodes
from nexrun.ledger.database import connect
from nexrun.ledger.models import LEASE
from nexrun.system import vitals
from nexrun.system.threads import start_thread

_STEP_IN = 2.0
_LAST_MOMENT = 2.0


class LeaseKeeper:
    def __init__(self, url: str) -> None:
        self._db = connect(url, None)
        self._busy = False

    def attend(self, wards: list[Ward]) -> None:
        now = time.monotonic()
        due = [
            w for w in wards if w.ready and w.vitals.numbers[vitals.LEASE] < now + LEASE - _STEP_IN
        ]
        if (silent := [ward for ward in due if _is_silent(ward)]) and not self._busy:
            self._busy = True
            start_thread(lambda: self._renew(silent))

    def must_end(self, ward: Ward) -> bool:
        """Whether its locks are about to pass to another host while it cannot cancel their runs."""
        numbers = ward.vitals.numbers
        expiring = time.monotonic() > numbers[vitals.LEASE] - _LAST_MOMENT
        return bool(numbers[vitals.LOCKED]) and expiring and _is_silent(ward)

    def _renew(self, wards: list[Ward]) -> None:
        began, pages = time.monotonic(), [ward.vitals.numbers for ward in wards]
        try:
            with suppress(NexrunError):
                with self._db.transaction() as now:
                    kept = [
                        n for n in pages if nodes.renew(self._db, int(n[vitals.DAEMON]), now or 0)
                    ]
                for numbers in kept:
                    numbers[vitals.LEASE] = max(numbers[vitals.LEASE], began + LEASE)
        finally:
            self._busy = False


def _is_silent(ward: Ward) -> bool:
    return time.monotonic() - ward.vitals.numbers[vitals.PULSE] > _STEP_IN
