"""Entries for those who go through the daemon: jobs on SQLite, the HTTP API and the dashboard."""

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from functools import partial
from typing import Any

from gevent import Timeout
from gevent.threadpool import ThreadPool
from gevent.util import wrap_errors

from nexrun.client.client import Client, Entry, entry_of
from nexrun.client.connections import FileConnection, ServerConnections
from nexrun.client.store import LedgerStore
from nexrun.errors import NexrunError, ScheduleError
from nexrun.ledger.database import is_postgres
from nexrun.ledger.entries import BEGINNING, PAGE_ROWS, EntryRow, Position
from nexrun.system.state import StateFolder
from nexrun.tasks.entry import NewEntry, parse_key

_THREADS = 4
_SERVER_SECONDS = 30.0


class DaemonEntries:
    """It has connections of its own, since a client may wait for a row that a caller has locked."""

    def __init__(self, state: StateFolder, url: str, app_name: str) -> None:
        self._threads = None if is_postgres(url) else ThreadPool(_THREADS)
        self.store = LedgerStore(
            ServerConnections(url, app_name, partial(Timeout, _SERVER_SECONDS))
            if is_postgres(url)
            else FileConnection(state)
        )
        self.client = Client._over(self.store)

    def call[T](self, fn: Callable[..., T], *args: object) -> T:
        """For a greenlet. SQLite would block the hub, and psycopg does not."""
        if self._threads is None:
            return fn(*args)
        answer = self._threads.apply(wrap_errors((NexrunError,), fn), args)
        if isinstance(answer, NexrunError):
            raise answer
        return answer

    def page(self, task: str | None, prefix: str, after: str) -> tuple[list[Entry], str | None]:
        """Also returns the `after` of the next page, if there may be one."""
        rows = self.call(self.store.page, task, prefix and parse_key(prefix), read_position(after))
        later = write_position(rows[-1]) if len(rows) == PAGE_ROWS else None
        return list(map(entry_of, rows)), later

    def for_job(self, method: str, args: list) -> Any:  # type: ignore[type-arg]
        """What `DaemonStore` asks."""
        if method not in ("put", "cancel", "get", "page"):
            raise NexrunError(f"entries have no method {method!r}")
        if method == "put":
            args = [args[0], list(map(NewEntry._make, args[1]))]
        return self.call(getattr(self.store, method), *args)


def write_position(row: EntryRow) -> str:
    return urlsafe_b64encode(json.dumps(row.position).encode()).decode()


def read_position(text: str) -> Position:
    try:
        due, name, key = json.loads(urlsafe_b64decode(text)) if text else BEGINNING
        return float(due), parse_key(name) if text else "", parse_key(key) if text else ""
    except ValueError, TypeError, RecursionError:
        raise ScheduleError("after must be as the page before gave it") from None
