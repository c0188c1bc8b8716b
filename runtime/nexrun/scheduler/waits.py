"""Telling the ledger that a run waits, and that it waits no longer. See `ledger/waits.py`."""

from collections.abc import Callable, Collection
from math import inf

from nexrun.ledger import waits
from nexrun.scheduler.dispatcher import Dispatcher
from nexrun.scheduler.run import Coroutine, Run, RunEnded, RunReleased, raise_if_cancelled, wait
from nexrun.scheduler.writer import LedgerWriter
from nexrun.timers.clock import Clock

_ASK_AGAIN_SECONDS = 0.25
_STORE_AFTER_SECONDS = 0.25  # a shorter wait is not worth two writes


class Waits:
    def __init__(
        self,
        clock: Clock,
        writer: LedgerWriter,
        dispatcher: Dispatcher,
        runs: Collection[Run],
        wake: Callable[[Run], object],
    ) -> None:
        self.confirming: set[Run] = set()
        self._clock, self._writer, self._dispatcher = clock, writer, dispatcher
        self._runs, self._wake = runs, wake
        self._store_due = False

    def for_worker(self) -> str:
        return f"for a worker, since {self._dispatcher.outage.reason}"

    def store_soon(self) -> None:
        if not self._store_due:
            self._store_due = True
            self._clock.call_later(_STORE_AFTER_SECONDS, self._store)

    def confirm_start(self, run: Run) -> Coroutine[None]:
        """Before an attempt of a run that is stored as waiting. Another node may have it by now."""
        while (refusal := (yield from self._ask_to_start(run))) == waits.UNDECIDED:
            yield from wait(run, run.waiting, _ASK_AGAIN_SECONDS)
        if refusal in (waits.CANCELLED, waits.REPLACED):
            raise RunEnded("cancelled", refusal)
        if refusal is not None:
            raise RunReleased(refusal)
        run.attempt_started = self._clock.wall() if run.attempt > 1 else None

    def _ask_to_start(self, run: Run) -> Coroutine[str | None]:
        """Returns why the run may not, and then leaves it as it was."""
        raise_if_cancelled(run)
        before = run.attempt, run.waiting, run.due, run.traceback
        answers: list[str | None] = []

        def on_answer(refusal: str | None) -> None:
            answers.append(refusal)
            self._wake(run)

        run.attempt += run.due is not None
        run.waiting, run.due, run.traceback, run.starting = None, None, "", True
        self.confirming.add(run)
        self._writer.confirm_start(run, on_answer)
        while not answers:
            yield inf
        self.confirming.remove(run)
        run.starting = False
        if answers[0] is not None or run.cancel_reason is not None:
            run.attempt, run.waiting, run.due, run.traceback = before
            raise_if_cancelled(run)
        return answers[0]

    def _store(self) -> None:
        self._store_due, now = False, self._clock.wall()
        queued = self.for_worker() if self._dispatcher.available is None else None
        for run in self._runs:
            in_queue = run.life is None and run.spec.starts_in_worker and run.slot <= now
            if (reason := queued if in_queue else run.waits_for) not in (None, run.waiting):
                run.waiting, run.has_waited = reason, True
                self._writer.save_progress(run)
