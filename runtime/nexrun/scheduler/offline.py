"""Offline mode: while the ledger cannot be written, as on a full disk, a host's own tasks go on.

Their claims are granted here, noted in the marker file, and written when the ledger is back. This
is safe because the lock on the state folder lets only one scheduler have that marker.
"""

import os
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from nexrun.ledger.batch import WriteRequest
from nexrun.ledger.models import MANUAL, Claim, RunRecord, Span, TaskState
from nexrun.ledger.spans import within
from nexrun.scheduler.io_thread import IOThread
from nexrun.system.logs import log
from nexrun.system.state import StateFolder, boot_id
from nexrun.system.threads import Empty, SimpleQueue, start_thread

MAX_RUNS = 50_000
MAX_OUTPUT_LEN = 16 * 1024 * 1024
_MARKER = struct.Struct("<qqq40s")
_HORIZON_MS = 10_000
_FSYNC_TIMEOUT_SECONDS = 0.5


class OfflineMarker:
    """The file `unrecorded`: the slots that may have started offline. Its space is set aside.

    Each slot is noted exactly, which survives a crash. A power cut may lose that, so every so
    often a horizon beyond it is forced to the disk.
    """

    def __init__(self, state: StateFolder) -> None:
        self._fd = state.open("unrecorded")
        self._boot = boot_id().encode()
        self._horizon = 0
        self._span: Span | None = None
        self._syncing = False
        if os.fstat(self._fd).st_size < _MARKER.size:
            try:
                self.clear()
            except OSError as error:
                raise state.unusable(error) from None

    def read(self) -> Span | None:
        after, through, horizon, boot = _MARKER.unpack(os.pread(self._fd, _MARKER.size, 0))
        if through:
            self._span = (after, through if boot.rstrip(b"\0") == self._boot else horizon)
        return self._span

    def extend(self, slot: int) -> None:
        self._span = after, through = _widened(self._span, slot)
        beyond = through > self._horizon
        horizon = through + _HORIZON_MS if beyond else self._horizon
        os.pwrite(self._fd, _MARKER.pack(after, through, horizon, self._boot), 0)
        if beyond and not self._syncing:
            self._horizon = horizon
            self._sync()

    def clear(self) -> None:
        self._span, self._horizon = None, 0
        os.pwrite(self._fd, bytes(_MARKER.size), 0)

    def close(self) -> None:
        os.close(self._fd)

    def _sync(self) -> None:
        """A slow disk may be why the ledger is offline, and it must not stop the runs too."""
        done: SimpleQueue[OSError | None] = SimpleQueue()

        def sync() -> None:
            try:
                os.fsync(self._fd)
                done.put(None)
            except OSError as error:
                done.put(error)
            self._syncing = False

        self._syncing = True
        start_thread(sync)
        with suppress(Empty):
            if (error := done.get(timeout=_FSYNC_TIMEOUT_SECONDS)) is not None:
                raise error


class OfflineClaims:
    """`last_claimed` is the latest slot of any task in the ledger when this process began."""

    def __init__(self, marker: OfflineMarker, thread: IOThread, last_claimed: int) -> None:
        self._marker = marker
        self._thread = thread
        self._last_claimed = last_claimed
        self._last_started: dict[str, int] = {}
        self._last_id = self._runs = self._output_len = 0
        self._span: Span | None = None  # what the marker covers
        self._reconciled: Span | None = None
        self._inherited: Span | None = None  # from a scheduler that died offline
        self._lossy = False  # whether slots in the span may never be recorded one by one

    def inherit(self) -> None:
        """Call it with the first registration, which then accounts for what the marker says."""
        self._span = self._inherited = self._marker.read()
        self._lossy = self._span is not None

    def grant(
        self,
        claim: Claim,
        records: Sequence[RunRecord],
        on_done: Callable[[list[RunRecord]], object],
    ) -> list[RunRecord]:
        """Grant a claim without the database. Returns the runs that must be written later."""
        slot, manual = claim.slot, claim.kind == MANUAL
        granted = [
            r for r in records if manual or (not claim.missed and self._is_new(r.task, slot))
        ]
        for record in granted:
            record.id = self._last_id = self._last_id - 1
            record.offline = True
        if must_note := bool(granted) and not manual:
            self._last_started.update((record.task.spec.name, slot) for record in granted)
            self._span = _widened(self._span, slot)
        self._thread.submit(  # even with nothing to note, so that answers keep their order
            lambda: self._marker.extend(slot) if must_note else None,
            partial(_on_noted, partial(on_done, granted)),
        )
        self._runs += len(granted)
        if self._runs > MAX_RUNS or self._output_len > MAX_OUTPUT_LEN:
            self._lossy = True
            return []
        return granted

    def note_start(self, now: int, on_done: Callable[[], object]) -> None:
        """For a run that the ledger has as waiting. After a crash, that must not be believed."""
        self._span = _widened(self._span, now)
        self._thread.submit(partial(self._marker.extend, now), partial(_on_noted, on_done))

    def count_output(self, record: RunRecord) -> None:
        self._output_len += len(str(record.output or "")) + len(record.traceback)

    def reconcile(
        self,
        request: WriteRequest,
        tasks: Iterable[TaskState],
        is_local: Callable[[TaskState], bool],
    ) -> None:
        """Make the request account for every slot that the marker covers."""
        self._reconciled = self._span
        if self._span is not None and self._lossy:
            request.unrecorded = self._span
            if affected := [task for task in tasks if task.key and task.cursor and is_local(task)]:
                request.claims.append(Claim(affected, self._span[1], missed=True))

    def on_written(self, more_to_replay: bool) -> None:
        self._runs = self._output_len = 0
        if self._span is not None and self._span == self._reconciled and not more_to_replay:
            self._span, self._lossy = None, False
            self._last_started.clear()
            self._thread.submit(self._marker.clear, lambda *_: None)

    def close(self) -> None:
        self._thread.close(self._marker.close)

    def _is_new(self, task: TaskState, slot: int) -> bool:
        """Whether it is sure, without the ledger, that the slot has not started."""
        past = max(
            task.cursor,
            0 if task.key else max(task.first_seen, self._last_claimed),
            self._inherited[1] if self._inherited else 0,
            self._last_started.get(task.spec.name, 0),
        )
        return slot > past and not within(task.already_run, slot)


def _widened(span: Span | None, slot: int) -> Span:
    after, through = span or (slot - 1, slot)
    return min(after, slot - 1), max(through, slot)


def _on_noted(start: Callable[[], object], _: object, error: Exception | None) -> None:
    if error is not None:
        log.error("a run could not be noted on disk: a crash now may repeat it", error=str(error))
    start()
