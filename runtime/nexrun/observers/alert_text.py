"""The words of an alert."""

from typing import NamedTuple

from nexrun.ledger.alerts import Parcel
from nexrun.ledger.models import Alert
from nexrun.text import plural, printable, quoted, redact
from nexrun.triggers.durations import format_duration

_TITLES = {
    "task_failing": "{} is failing",
    "task_missed": "{} missed a run",
    "task_overdue": "{} is overdue",
    "task_recovered": "{} has recovered",
    "task_unknown": "{} is not defined",
    "ledger_down": "the ledger is down",
    "ledger_up": "the ledger is back",
    "worker_held": "{} holds the worker",
    "worker_failed": "the worker has failed",
}
_LATE_SECONDS, _MAX_LISTED = 60, 50


class Message(NamedTuple):
    title: str
    body: str
    good: bool


def message_for(parcel: Parcel, now: float, hold: str | None) -> Message:
    first = parcel.alerts[0]
    title, lines = _title(first), _lines(first, now)
    if len(parcel.alerts) > 1:
        latest: dict[str, Alert] = {}  # of each title, in the order in which they last came
        for alert in parcel.alerts:
            latest.pop(_title(alert), None)
            latest[_title(alert)] = alert
        title, lines = plural(len(parcel.alerts), "alert"), list(map(_summary, latest.values()))
        if len(lines) > _MAX_LISTED:
            lines[_MAX_LISTED:] = ["... and more: see nexrun status"]
    if (age := (now - parcel.created) / 1000) > _LATE_SECONDS:
        lines.append(f"This could not be delivered for {format_duration(round(age))}.")
    elif hold and first.kind != "worker_held":
        lines.append(f"Meanwhile, {hold}.")
    good = all(alert.kind in ("task_recovered", "ledger_up") for alert in parcel.alerts)
    body = printable(redact("\n".join(lines)), "\n")
    return Message(printable(f"nexrun on {parcel.host}: {title}"), body, good)


def _title(alert: Alert) -> str:
    return _TITLES[alert.kind].format(alert.task or "a timer callback or other code")


def _summary(alert: Alert) -> str:
    return f"{_title(alert)}: {alert.reason}" if alert.reason else _title(alert)


def _lines(alert: Alert, now: float) -> list[str]:
    if (run := alert.run) is not None:
        entry = "" if run.key is None else f" (entry {quoted(run.key)})"
        text = f"Run {run.id} of {alert.task}{entry}, for {run.slot}, {run.outcome}"
        if run.outcome == "succeeded":
            return [text]
        return [f"{text}: {alert.reason}", f"See: nexrun schedule:logs {run.id}"]
    lines = [_summary(alert)]
    if alert.counts is not None and any(alert.counts):
        worse, better = (plural(count, "time") for count in alert.counts)
        lines.append(f"Since the last alert, it has got worse {worse}, and recovered {better}.")
    elif alert.counts is not None:
        since = f", for {format_duration(round((now - alert.since) / 1000))}" if alert.since else ""
        lines.append(f"This is a reminder: it has not recovered{since}.")
    return lines
