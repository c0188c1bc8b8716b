"""Alerts through apprise. The ledger decides what is news, so none repeats after a restart."""

import logging
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import TYPE_CHECKING

from gevent import Timeout

from nexrun.delivery_queue import DeliveryQueue, with_retries
from nexrun.engine.events import Event, Events
from nexrun.errors import NexrunError, require_extra
from nexrun.text import plural, printable, redact

if TYPE_CHECKING:
    from apprise import Apprise

_TITLES = {
    "task_failing": "{} is failing",
    "task_missed": "{} missed a run",
    "task_overdue": "{} is overdue",
    "task_recovered": "{} has recovered",
    "ledger_down": "the ledger is down",
    "ledger_up": "the ledger is back",
}
# More than this at once, as after downtime, become one message.
_FLOOD = 10
_LISTED = 50
_PATIENCE = 60.0

_sending = ContextVar("nexrun_alerting", default=False)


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


def attach(events: Events, urls: Sequence[str], host: str) -> None:
    for number, receiver in enumerate(receivers(urls), 1):
        events.listen(_Alerter(receiver, number, host).send, *_TITLES)


@cache
def _keep_urls_out_of_the_log() -> None:
    """These libraries quote URLs, which are secrets. What jobs make them log is left alone."""
    logging.getLogger("apprise").propagate = False
    for module in ("connection", "connectionpool", "poolmanager", "response", "util.retry"):
        logging.getLogger(f"urllib3.{module}").addFilter(lambda _: not _sending.get())


class _Alerter(DeliveryQueue[Event]):
    def __init__(self, receiver: "Apprise", number: int, host: str) -> None:
        self._name = f"an alert to URL number {number}"
        super().__init__(self._name, self._alert, 100_000)
        self._receiver = receiver
        self._host = host

    def _alert(self, event: Event) -> None:
        events = [event]
        title, body = _title(event), _body(event)
        if len(self.queue) >= _FLOOD:
            events += self.queue
            self.queue.clear()
            title = plural(len(events), "alert")
            body = "\n".join(map(_summary, events[:_LISTED]))
            if len(events) > _LISTED:
                body += "\n... and more: see nexrun status"
        good = all(each.kind in ("task_recovered", "ledger_up") for each in events)
        title = f"nexrun on {self._host}: {title}"
        notify = partial(self._notify, printable(title), printable(redact(body), "\n"), good)
        with_retries(self._name, notify, (1, 5, 30, 120))

    def _notify(self, title: str, body: str, good: bool) -> str | None:
        kind = "success" if good else "failure"
        _sending.set(True)
        with Timeout(_PATIENCE, False):  # apprise's own limit starts again with each byte
            if self._receiver.notify(body, title, notify_type=kind, body_format="text"):
                return None
        return "the receiver refused it, or could not be reached"


def _title(event: Event) -> str:
    return _TITLES[event.kind].format(event.task)


def _summary(event: Event) -> str:
    return f"{_title(event)}: {event.reason}" if event.reason else _title(event)


def _body(event: Event) -> str:
    if (run := event.run) is None:
        return _summary(event)
    text = (
        f"Run {run.id} of {event.task}, for {run.scheduled_for:%Y-%m-%d %H:%M:%S %Z}, {run.outcome}"
    )
    return f"{text}: {run.reason}\nSee: nexrun schedule:logs {run.id}" if run.reason else text
