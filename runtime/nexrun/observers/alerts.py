"""Delivering alerts. The ledger decides and stores them; only "the ledger is down" cannot wait."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

from nexrun.ledger import alerts, health
from nexrun.ledger.alerts import Parcel
from nexrun.ledger.damping import Damper
from nexrun.ledger.database import LedgerError
from nexrun.ledger.models import Alert
from nexrun.ledger.transaction import WriteTransaction
from nexrun.observers.alert_text import Message, message_for
from nexrun.scheduler.events import Event
from nexrun.scheduler.scheduler import Scheduler
from nexrun.system.logs import log
from nexrun.text import storable

Notify = Callable[[Message], bool]
"""Sends to one receiver, and says whether it took the message."""

_POLL_SECONDS = 30.0  # for reminders, and for what other nodes have left


class Alerts:
    """`describe_hold` says who holds the worker, if anyone does, which explains much else."""

    def __init__(self, scheduler: Scheduler, describe_hold: Callable[[], str | None]) -> None:
        self._scheduler, self._describe_hold = scheduler, describe_hold
        self._clock, self._writer = scheduler.clock, scheduler.writer
        self._senders: dict[str, _Sender] = {}
        self._ledger_damper, self._down_since = Damper(), 0
        self._poll_timer = self._damper_timer = 0
        scheduler.on_alerts_stored = self._wake_senders
        scheduler.events.listen(self._store, "worker_held", "worker_failed")
        scheduler.events.listen(self._on_ledger_change, "ledger_down", "ledger_up")

    def send_to(self, receivers: Mapping[str, Notify]) -> None:
        """By digest."""
        self._writer.receivers = list(receivers)
        for digest in self._senders.keys() - receivers.keys():
            self._senders.pop(digest).stopped = True
        for digest, notify in receivers.items():
            if digest not in self._senders:
                self._senders[digest] = _Sender(
                    self._scheduler, digest, notify, self._describe_hold
                )
        self._clock.cancel(self._poll_timer)
        if self._senders:
            self._poll_timer = self._clock.call_later(0, self._poll)

    def finish(self, seconds: float) -> None:
        """Give what is being sent this long. The rest is left to the next daemon."""
        self._clock.cancel(self._poll_timer)
        self._clock.cancel(self._damper_timer)
        give_up = self._clock.monotonic() + seconds
        while any(s.busy for s in self._senders.values()) and self._clock.monotonic() < give_up:
            self._clock.sleep(0.01)
        for sender in self._senders.values():
            sender.stopped = True

    def _poll(self) -> None:
        self._poll_timer = self._clock.call_later(_POLL_SECONDS, self._poll)
        if self._writer.receivers and self._scheduler.scheduling:
            self._writer.submit(alerts.readdress)
            self._writer.submit(health.remind)
        self._wake_senders()

    def _wake_senders(self) -> None:
        for sender in self._senders.values():
            sender.wake()

    def _store(self, event: Event) -> None:
        self._send(Alert(event.kind, event.task, storable(event.reason or "")))

    def _on_ledger_change(self, event: Event) -> None:
        now, down = int(self._clock.wall()), event.kind == "ledger_down"
        self._down_since = now if down else 0
        if self._ledger_damper.on_change(down, now):
            self._store(event)
        self._plan_damper()
        self._wake_senders()

    def _on_damper_due(self) -> None:
        error = self._writer.error
        counts = self._ledger_damper.on_time(error is not None, int(self._clock.wall()))
        kind, reason = ("ledger_down", storable(str(error))) if error else ("ledger_up", None)
        self._send(Alert(kind, None, reason, None, counts, self._down_since or None))
        self._plan_damper()

    def _plan_damper(self) -> None:
        self._clock.cancel(self._damper_timer)
        if (due := self._ledger_damper.alert_at) is not None:
            seconds = (due - self._clock.wall()) / 1000
            self._damper_timer = self._clock.call_later(seconds, self._on_damper_due)

    def _send(self, alert: Alert) -> None:
        if alert.kind == "ledger_down":
            parcel = Parcel([alert], 0, self._writer.me.host, int(self._clock.wall()))
            for digest in self._writer.receivers:
                self._senders[digest].send_unstored(parcel)
        elif self._writer.receivers:
            self._writer.store_alert(alert)


class _Sender:
    """For one receiver: a message at a time, in order, on a greenlet that lives while it works."""

    def __init__(
        self,
        scheduler: Scheduler,
        digest: str,
        notify: Notify,
        describe_hold: Callable[[], str | None],
    ) -> None:
        self.busy = self.stopped = False
        self._clock, self._writer = scheduler.clock, scheduler.writer
        self._digest, self._notify, self._describe_hold = digest, notify, describe_hold
        self._unstored: deque[Parcel] = deque(maxlen=10)
        self._unstored_tries = self._timer = 0
        self._unsettled: tuple[int, bool] | None = None  # a try of which the ledger has yet to hear
        self._woken, self._first = False, True

    def send_unstored(self, parcel: Parcel) -> None:
        self._unstored.append(parcel)
        self.wake()

    def wake(self) -> None:
        self._woken = True
        if not self.busy and not self.stopped:
            self.busy = True
            self._clock.cancel(self._timer)
            self._clock.spawn(self._work)

    def _work(self) -> None:
        pause = None
        try:
            while self._woken and not self.stopped:
                self._woken = False
                pause = self._send_unstored() or self._send_stored()
        except LedgerError:
            pass  # its return wakes us
        finally:
            self.busy = False
        if pause is not None:
            self._timer = self._clock.call_later(pause, self.wake)

    def _send_unstored(self) -> float | None:
        while self._unstored:
            if not self._try(self._unstored[0]):
                self._unstored_tries += 1
                return alerts.pause_seconds(self._unstored_tries)
            self._unstored_tries = 0
            self._unstored.popleft()
        return None

    def _send_stored(self) -> float | None:
        while not self.stopped:
            found = self._writer.write(partial(self._exchange, self._unsettled, self._first))
            self._unsettled, self._first = None, False
            if not isinstance(found, Parcel):
                return found
            self._unsettled = found.last_id, self._try(found)
        return None

    def _exchange(
        self, tried: tuple[int, bool] | None, at_once: bool, tx: WriteTransaction
    ) -> Parcel | float | None:
        if tried is not None:
            alerts.settle(tx, self._digest, *tried)
        return alerts.take(tx, self._digest, at_once)

    def _try(self, parcel: Parcel) -> bool:
        if self._notify(message_for(parcel, self._clock.wall(), self._describe_hold())):
            return True
        if not self.stopped:
            number = self._writer.receivers.index(self._digest) + 1
            log.warning(
                f"an alert to URL number {number} was not delivered, and will be tried again"
            )
        return False
