"""`Client`: it checks what it is given, and hands it to a store."""

import builtins
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, tzinfo
from os import PathLike
from typing import Any, NamedTuple, Self, cast
from uuid import UUID

from nexrun.client.location import locate_store
from nexrun.client.store import Store
from nexrun.errors import ScheduleError
from nexrun.ledger.entries import BEGINNING, PAGE_ROWS, EntryRow
from nexrun.ledger.queries import RunRow
from nexrun.outcomes import Outcome
from nexrun.tasks.entry import KEYWORDS, MAX_KEY_LEN, NewEntry, in_english, parse_entry, parse_key
from nexrun.tasks.naming import parse_name
from nexrun.text import join_words, quoted
from nexrun.triggers.durations import Duration
from nexrun.triggers.times import Moment, iso
from nexrun.triggers.zones import stored_zone, to_datetime

Key = str | int | UUID
MAX_BATCH_ENTRIES, MAX_BATCH_LEN = 100_000, 16 * 1024 * 1024


class RecordedRun(NamedTuple):
    """A row of the ledger, with the fields of `schedule:history`."""

    id: int
    task: str
    scheduled_for: datetime
    started_at: datetime | None
    finished_at: datetime | None
    attempt: int
    outcome: Outcome
    reason: str | None
    count: int  # type: ignore[assignment]
    key: str | None
    waiting: str | None


class Entry(NamedTuple):
    task: str
    key: str
    args: list[Any]
    kwargs: dict[str, Any]
    schedule: str
    """In English."""
    next: datetime | None
    """None when no run is to come."""
    last: RecordedRun | None


class Client:
    """Stores entries in a ledger. It connects on first use. Threads and forks may share it."""

    def __init__(
        self,
        *,
        state_dir: str | PathLike[str] | None = None,
        ledger: str | None = None,
        name: str | None = None,
    ) -> None:
        """What is left out is found as the `nexrun` command finds it."""
        self._store: Store = locate_store(state_dir, ledger, name)
        self._now: Callable[[], float] = lambda: time.time() * 1000

    @classmethod
    def _over(cls, store: Store, now: Callable[[], float] = lambda: time.time() * 1000) -> Self:
        client = cls.__new__(cls)
        client._store, client._now = store, now
        return client

    def schedule(
        self,
        task: str,
        *,
        key: Key | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        at: Moment | None = None,
        delay: Duration | None = None,
        cron: str | None = None,
        every: Duration | None = None,
        timezone: str | tzinfo | None = None,
        expires: Duration | None = None,
        connection: object = None,
    ) -> str:
        """Store an entry, in the place of any with that task and key. Returns its key."""
        now = self._now()
        entry = parse_entry(now, key, args, kwargs, at, delay, cron, every, timezone, expires)
        self._store.put(_task(task), [entry], connection)
        return entry.key

    def schedule_many(
        self, task: str, entries: Iterable[Mapping[str, Any]], connection: object = None
    ) -> builtins.list[str]:
        """The same for dicts of the keywords of `schedule`, all or none."""
        name, keys, size = _task(task), [], 0
        by_key: dict[str, NewEntry] = {}
        for index, keywords in enumerate(entries):
            try:
                entry = parse_entry(self._now(), **keywords)
            except (ScheduleError, TypeError) as error:
                raise ScheduleError(f"entries[{index}]: {_misuse(keywords) or error}") from None
            by_key[entry.key] = entry
            keys.append(entry.key)
            size += len(entry.arguments) + len(entry.key)
            if index == MAX_BATCH_ENTRIES or size > MAX_BATCH_LEN:
                raise ScheduleError(
                    f"one call takes up to {MAX_BATCH_ENTRIES:,} entries, with "
                    f"{MAX_BATCH_LEN >> 20} MB of arguments; split them over several"
                )
        if by_key:  # in the order of their keys, two batches cannot deadlock
            self._store.put(name, [by_key[key] for key in sorted(by_key)], connection)
        return keys

    def cancel(self, task: str, key: Key, connection: object = None) -> bool:
        """Remove an entry's future slots and any waiting retry, and say whether there were any."""
        return self._store.cancel(_task(task), parse_key(key), connection)

    def get(self, task: str, key: Key) -> Entry | None:
        row = self._store.get(_task(task), parse_key(key))
        return None if row is None else entry_of(row)

    def list(self, task: str | None = None, *, prefix: str = "") -> Iterator[Entry]:
        """The entries with a run to come, soonest first. They are read a page at a time."""
        name = None if task is None else _task(task)
        return self._pages(name, parse_key(prefix[: MAX_KEY_LEN + 1]) if prefix else "")

    def close(self) -> None:
        """The next call connects again."""
        self._store.close()

    def _pages(self, task: str | None, prefix: str) -> Iterator[Entry]:
        after = BEGINNING
        while True:
            yield from map(entry_of, rows := self._store.page(task, prefix, after))
            if len(rows) < PAGE_ROWS:
                return
            after = rows[-1].position


def entry_of(row: EntryRow) -> Entry:
    zone, last = stored_zone(row.zone), row.last
    args, kwargs = json.loads(row.arguments)
    slot = row.due if row.due is not None else last.slot if last else 0
    schedule = in_english(row.schedule, zone, int(slot))
    due = None if row.due is None else to_datetime(row.due, zone)
    return Entry(row.task, row.key, args, kwargs, schedule, due, recorded(last) if last else None)


def entry_as_json(entry: Entry) -> dict[str, Any]:
    def as_json(fields: dict[str, Any]) -> dict[str, Any]:
        return {
            name: iso(round(value.timestamp() * 1000), value.tzinfo or UTC)
            if isinstance(value, datetime)
            else value
            for name, value in fields.items()
        }

    return as_json(entry._asdict() | {"last": entry.last and as_json(entry.last._asdict())})


def recorded(row: RunRow) -> RecordedRun:
    zone = stored_zone(row.zone)
    slot = to_datetime(row.slot, zone)

    def moment(instant: float | None) -> datetime | None:
        if instant is None or row.started is None:
            return None
        return slot if instant == row.slot else to_datetime(instant, zone)

    times = slot, moment(row.started), moment(row.finished)
    return RecordedRun(
        row.id,
        row.task,
        *times,
        row.attempt,
        cast(Outcome, row.outcome),
        row.reason,
        row.count,
        row.key,
        row.waiting,
    )


def _task(given: object) -> str:
    if not isinstance(given, str):
        raise ScheduleError(f"give the task's name, as text, not {quoted(given)}")
    try:
        return parse_name(given)
    except ValueError as error:
        raise ScheduleError(str(error)) from None


def _misuse(keywords: object) -> str | None:
    if not isinstance(keywords, Mapping):
        return f'{quoted(keywords)} is not a dict, such as {{"args": [17], "delay": "1h"}}'
    if unknown := [name for name in keywords if name not in KEYWORDS]:
        return f"there is no keyword {quoted(unknown[0])}, only {join_words(KEYWORDS)}"
    return None
