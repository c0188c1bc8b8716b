"""Alerts through apprise. The ledger decides what is news, so none repeats after a restart."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from gevent import Timeout

from nexrun.delivery_queue import DeliveryQueue, with_retries
from nexrun.errors import NexrunError, require_extra
from nexrun.scheduler.events import Event, Events
from nexrun.text import plural, printable, redact
from nexrun.triggers.zones import to_datetime

if TYPE_CHECKING:
    from apprise import Apprise

_TITLES = {
    "task_failing": "{} is failing",
    "task_missed": "{} missed a run",
    "task_overdue": "{} is overdue",
    "task_recovered": "{} has recovered",
    "ledger_down": "the ledger is down",
    "ledger_up": "the ledger is back",
    "worker_held": "{} holds the worker",
    "worker_failed": "the worker has failed",
}
# More than this at once, as after downtime, become one message.
_MAX_SENT_SINGLY = 10
_MAX_LISTED = 50
_TIMEOUT_SECONDS = 60.0


def receivers(urls: Sequence[str]) -> "list[Apprise]":
    if not urls:
        return []
    require_extra("alerts", "App(alerts=)", "apprise")
    from apprise import Apprise, AppriseAsset

    _keep_urls_out_of_the_log()
    found = []
    for number, url in enumerate(urls, 1):
        found.append(receiver := Apprise(asset=AppriseAsset(async_mode=False)))
        if not receiver.add(url):
            raise NexrunError(
                f"alert URL number {number} is not one that apprise knows; write, for instance, "
                "mailto://USER:PASSWORD@HOST, slack://TOKEN or, for a webhook, jsons://HOST/PATH"
            )
    return found


class Alerts:
    """`describe_hold` says who holds the worker, if anyone does, which explains much else."""

    def __init__(self, events: Events, host: str, describe_hold: Callable[[], str | None]) -> None:
        self._host, self._describe_hold = host, describe_hold
        self._queues: dict[tuple[int, str], _Alerter] = {}
        events.listen(self._send, *_TITLES)

    def send_to(self, urls: Sequence[str]) -> None:
        """What is queued for a URL is still delivered when that is no longer among them."""
        if list(self._queues) != (wanted := list(enumerate(urls, 1))):
            self._queues = {
                key: self._queues.get(key) or _Alerter(one, key[0], self._host, self._describe_hold)
                for key, one in zip(wanted, receivers(urls), strict=True)
            }

    def _send(self, event: Event) -> None:
        for queue in self._queues.values():
            queue.send(event)


@cache
def _keep_urls_out_of_the_log() -> None:
    """These libraries quote URLs, which are secrets."""
    for name in ("apprise", "urllib3"):
        logging.getLogger(name).addHandler(logging.NullHandler())


class _Alerter(DeliveryQueue[Event]):
    def __init__(
        self, receiver: "Apprise", number: int, host: str, describe_hold: Callable[[], str | None]
    ) -> None:
        self._describe_hold = describe_hold
        self._name = f"an alert to URL number {number}"
        super().__init__(self._name, self._alert, 100_000)
        self._receiver = receiver
        self._host = host

    def _alert(self, event: Event) -> None:
        events = [event]
        title, body = _title(event), _body(event)
        if len(self.queue) >= _MAX_SENT_SINGLY:
            events += self.queue
            self.queue.clear()
            title = plural(len(events), "alert")
            body = "\n".join(map(_summary, events[:_MAX_LISTED]))
            if len(events) > _MAX_LISTED:
                body += "\n... and more: see nexrun status"
        if event.kind != "worker_held" and (hold := self._describe_hold()):
            body += f"\nMeanwhile, {hold}."
        good = all(each.kind in ("task_recovered", "ledger_up") for each in events)
        title = f"nexrun on {self._host}: {title}"
        notify = partial(self._notify, printable(title), printable(redact(body), "\n"), good)
        with_retries(self._name, notify, (1, 5, 30, 120))

    def _notify(self, title: str, body: str, good: bool) -> str | None:
        kind = "success" if good else "failure"
        with Timeout(_TIMEOUT_SECONDS, False):  # apprise's own limit starts again with each byte
            if self._receiver.notify(body, title, notify_type=kind, body_format="text"):
                return None
        return "the receiver refused it, or could not be reached"


def _title(event: Event) -> str:
    return _TITLES[event.kind].format(event.task or "a timer callback or other code")


def _summary(event: Event) -> str:
    return f"{_title(event)}: {event.reason}" if event.reason else _title(event)


def _body(event: Event) -> str:
    if (run := event.run) is None:
        return _summary(event)
    slot = to_datetime(run.slot, run.spec.zone)
    text = f"Run {run.id} of {event.task}, for {slot:%Y-%m-%d %H:%M:%S %Z}, {run.outcome}"
    return f"{text}: {run.reason}\nSee: nexrun schedule:logs {run.id}" if run.reason else text
