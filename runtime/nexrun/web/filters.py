"""The templates' filters: values as people read them."""

from collections.abc import Callable, Iterator
from datetime import datetime, tzinfo
from typing import Any
from urllib.parse import urlencode

from flask import request

from nexrun.ledger.queries import RunRow
from nexrun.operations.timeline import Segment
from nexrun.tasks.task import Policy
from nexrun.text import join_words, plural, printable, shorten
from nexrun.triggers.durations import format_duration
from nexrun.triggers.times import iso, moment_text
from nexrun.triggers.zones import stored_zone, to_datetime

_CHUNK_LEN = 2000


def as_text(value: object) -> object:
    """Jinja escapes markup. This spells out what else could disguise text, or break encoding."""
    return printable(value, "\n\t") if type(value) is str else value


def pieces(output: str) -> Iterator[str]:
    """Long text a little at a time, so that rendering it can give way to timers."""
    output = output.replace("\r\n", "\n")
    return (output[start : start + _CHUNK_LEN] for start in range(0, len(output), _CHUNK_LEN))


def link(path: str, **query: object) -> str:
    given = {key: value for key, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


def here(**changes: object) -> str:
    """This page, with other parameters."""
    kept = {key: request.args.get(key) for key in ("name", "q", "show", "at", "task")}
    return link(request.path, **kept | changes)


def instant(text: str) -> float:
    return datetime.fromisoformat(text).timestamp() * 1000


def moment(instant: float, zone: tzinfo | str) -> str:
    return to_datetime(instant, _zone(zone)).isoformat(" ", "seconds")[:19]


def relative(instant: float, now: int) -> str:
    if (seconds := round(abs(instant - now) / 1000)) < 1:
        return "now"
    span = format_duration(seconds if seconds < 60 else seconds // 60 * 60)
    return f"in {span}" if instant > now else f"{span} ago"


def took(row: RunRow, now: int) -> str:
    """So far, for a run that is running."""
    end = now if row.outcome == "running" else row.finished
    return format_duration(max(0, end - row.started) / 1000) if end and row.started else ""


def summary(row: RunRow, now: int) -> str:
    facts = (row.state.replace("_", " "), moment(row.slot, row.zone), took(row, now))
    return " · ".join(filter(None, facts))


def remarks(row: RunRow) -> str:
    notes = (
        row.count > 1 and plural(row.count, "slot"),
        row.attempt > 1 and not row.waiting and f"attempt {row.attempt}",
        shorten(row.waiting or row.reason or "", 300),
    )
    return ": ".join(note for note in notes if note)


def caption(mark: Segment, zone: tzinfo, now: int) -> str:
    ends = {moment_text(end // 1000 * 1000, zone, now): None for end in (mark.start, mark.end)}
    what = "older runs" if mark.outcome == "older" else f"{mark.slots:,} {mark.outcome}"
    return f"{what.replace('_', ' ')} · {' to '.join(ends)}"


def rules(policy: Policy) -> list[tuple[str, str]]:
    """The settings that explain most of what happens to a task's runs."""
    found = {
        "Timeout": policy.timeout and format_duration(policy.timeout),
        "Retries": policy.retry and f"up to {policy.retry.times}",
        "On overlap": policy.overlap,
        "Locks": policy.locks and join_words(lock.name for lock in policy.locks),
        "Must succeed": policy.expect_success and f"every {format_duration(policy.expect_success)}",
        "Environments": policy.environments and join_words(policy.environments),
        "Process": policy.isolated and f"isolated{', preloaded' * policy.preload}",
        "Hosts": policy.on_every_server and "every server",
    }
    return [(name, str(value)) for name, value in found.items() if value]


def _zone(zone: tzinfo | str) -> tzinfo:
    return stored_zone(zone) if isinstance(zone, str) else zone


FILTERS: dict[str, Callable[..., Any]] = {
    **{
        fn.__name__: fn
        for fn in (format_duration, instant, moment, relative, took, plural, shorten)
    },
    **{fn.__name__: fn for fn in (caption, pieces, remarks, rules, summary)},
    "iso": lambda instant, zone: iso(instant, _zone(zone)),
    "sentence": lambda text: text[:1].upper() + text[1:],
    "spaced": lambda outcome: outcome.replace("_", " "),
}
