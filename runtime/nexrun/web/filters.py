"""The templates' filters: values as people read them."""

import json
from collections.abc import Callable, Iterator
from datetime import datetime, tzinfo
from itertools import chain, islice
from typing import Any
from urllib.parse import urlencode

from flask import request

from nexrun.ledger.entries import EntryRow
from nexrun.ledger.queries import RunRow
from nexrun.operations import backfill
from nexrun.tasks.entry import in_english
from nexrun.tasks.task import Policy
from nexrun.text import join_words, plural, printable, redact, shorten
from nexrun.triggers.durations import format_duration
from nexrun.triggers.times import iso, zone_text
from nexrun.triggers.zones import stored_zone, to_datetime
from nexrun.web import terminal

_CHUNK_LEN = 2000
_MAX_ARGUMENTS, _MAX_ARGUMENTS_LEN = 200, 20_000
_KEPT = ("name", "q", "show", "at", "task", "since", "until", "limit", "prefix", "span", "middle")


def as_text(value: object) -> object:
    """Jinja escapes markup. This spells out what else could disguise text, or break encoding."""
    return printable(value, "\n\t") if type(value) is str else value


def pieces(output: str) -> Iterator[str]:
    """Long text a little at a time, so that rendering it can give way to timers."""
    output = output.replace("\r\n", "\n")
    return (output[start : start + _CHUNK_LEN] for start in range(0, len(output), _CHUNK_LEN))


def link(path: str, **query: object) -> str:
    """Relative to the page, so that a proxy may serve the dashboard under any prefix."""
    url = ("../" * (request.path.count("/") - 1) or "./") + path.lstrip("/")
    given = {key: value for key, value in query.items() if value}
    return f"{url}?{urlencode(given)}" if given else url


def here(**changes: object) -> str:
    """This page, with other parameters."""
    return link(request.path, **{key: request.args.get(key) for key in _KEPT} | changes)


def instant(text: str) -> float:
    return datetime.fromisoformat(text).timestamp() * 1000


def moment(instant: float, zone: tzinfo | str) -> str:
    return to_datetime(instant, _zone(zone)).isoformat(" ", "seconds")[:19]


def zoned(instant: float, zone: tzinfo | str) -> str:
    return f"{moment(instant, zone)} {zone_text(instant, _zone(zone))}"


def arguments(stored: str) -> str:
    """An entry's, one on each line, without the secrets in URLs. Of large ones, the start."""
    args, kwargs = json.loads(stored)
    named = chain((("", value) for value in args), ((f"{k}=", v) for k, v in kwargs.items()))
    lines = (name + json.dumps(value, ensure_ascii=False) for name, value in named)
    text = "\n".join(islice(lines, _MAX_ARGUMENTS))
    if len(text) <= _MAX_ARGUMENTS_LEN and len(args) + len(kwargs) <= _MAX_ARGUMENTS:
        return redact(text)
    # Cut between words, since half a URL might show its password.
    start = "".join(text[:_MAX_ARGUMENTS_LEN].rsplit(None, 1)[:-1])
    return f"{redact(start)}\n… {len(stored):,} characters in all; the JSON API has the rest"


def first_arguments(stored: str) -> str:
    """For a list, which has no time to read large ones."""
    if len(stored) > _CHUNK_LEN:
        return f"{len(stored):,} characters"
    return shorten(arguments(stored).replace("\n", ", "), 120)


def schedule(entry: EntryRow) -> str:
    slot = entry.due or (entry.last.slot if entry.last else 0)
    return in_english(entry.schedule, stored_zone(entry.zone), int(slot))


def distance(instant: float, now: int) -> str:
    seconds = max(1, round(abs(instant - now) / 1000))
    return format_duration(seconds if seconds < 60 else seconds // 60 * 60)


def relative(instant: float, now: int) -> str:
    if abs(instant - now) <= 500:
        return "now"
    span = distance(instant, now)
    return f"in {span}" if instant > now else f"{span} ago"


def took(row: RunRow, now: int) -> str:
    """So far, for a run that is running."""
    end = now if row.outcome == "running" else row.finished
    return format_duration(max(0, end - row.started) / 1000) if end and row.started else ""


def summary(row: RunRow, now: int) -> str:
    facts = (row.state.replace("_", " "), zoned(row.slot, row.zone), took(row, now))
    return " · ".join(filter(None, facts))


def remarks(row: RunRow) -> str:
    notes = (
        row.count > 1 and plural(row.count, "slot"),
        row.attempt > 1 and not row.waiting and f"attempt {row.attempt}",
        shorten(row.waiting or row.reason or "", 300),
    )
    return ": ".join(note for note in notes if note)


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
    **{fn.__name__: fn for fn in (format_duration, instant, moment, distance, relative, zoned)},
    **{fn.__name__: fn for fn in (pieces, plural, shorten, remarks, rules, summary, took)},
    **{fn.__name__: fn for fn in (arguments, first_arguments, schedule)},
    "styled": terminal.pieces,
    "counts": backfill.counts,
    "iso": lambda instant, zone: iso(instant, _zone(zone)),
    "sentence": lambda text: text[:1].upper() + text[1:],
    "spaced": lambda outcome: outcome.replace("_", " "),
}
