"""`app.cache`: a size-bounded SQLite file that all of an app's processes share."""

import fcntl
import os
import pickle
import sqlite3
import sys
import time
from collections.abc import Callable
from typing import Any

from nexrun.errors import NexrunError
from nexrun.system.hostlocks import FLOCK, identity_of
from nexrun.system.state import StateFolder
from nexrun.text import quoted
from nexrun.triggers.durations import Duration, parse_duration

_MISSING: Any = object()
_BUSY_TIMEOUT_SECONDS = 10.0
_OVERHEAD_BYTES = 64
_kept_in_use: set[str] = set()
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS entries (
        id INTEGER PRIMARY KEY, key TEXT UNIQUE, expires REAL, size INTEGER, value BLOB);
    CREATE INDEX IF NOT EXISTS by_expiry ON entries (expires) WHERE expires IS NOT NULL;
"""


class Cache:
    """Values are pickled. When it is full, expired entries go first, then the oldest."""

    def __init__(self, state: Callable[[], StateFolder | None], size: int) -> None:
        self._state = state
        self._size = size
        self._open: tuple[object, sqlite3.Connection] | None = None
        self._written = size
        self.now: Callable[[], float] = time.time  # a simulation has its own

    def get(self, key: str, default: Any = None) -> Any:
        sql = "SELECT value FROM entries WHERE key = ? AND (expires IS NULL OR expires > ?)"
        rows = self._run(sql, _checked(key), self.now())
        return pickle.loads(rows[0][0]) if rows else default

    def set(self, key: str, value: object, ttl: Duration | None = None) -> None:
        expires = None if ttl is None else self.now() + parse_duration(ttl)
        data = pickle.dumps(value)
        size = len(data) + 2 * len(_checked(key)) + _OVERHEAD_BYTES
        if size > self._size // 2:
            raise ValueError(
                f"the value for {quoted(key)} takes {size:,} bytes, more than half of the cache; "
                "raise App(cache_size=)"
            )
        self._run("REPLACE INTO entries VALUES (NULL, ?, ?, ?, ?)", key, expires, size, data)
        self._written += size
        if self._written > self._size // 64:
            self._written = 0
            self._make_room()

    def remember[T](self, key: str, compute: Callable[[], T], ttl: Duration | None = None) -> T:
        """The cached value, or else what `compute` returns, which is then cached."""
        if not callable(compute):
            raise TypeError("write remember(key, compute, ttl=...), where compute is a function")
        value: T = self.get(key, _MISSING)
        if value is _MISSING:
            self.set(key, value := compute(), ttl)
        return value

    def delete(self, key: str) -> bool:
        sql = "DELETE FROM entries WHERE key = ? RETURNING expires IS NULL OR expires > ?"
        return any(live for (live,) in self._run(sql, _checked(key), self.now()))

    def clear(self) -> int:
        """Empty the cache, and return how many entries it had."""
        self._run("DELETE FROM entries WHERE expires <= ?", self.now())
        self._run("DELETE FROM entries")
        return int(self._run("SELECT changes()")[0][0])

    def close(self) -> None:
        """The next use opens it again."""
        if self._open is not None:
            self._open[1].close()
            self._open = None

    def _make_room(self) -> None:
        self._run("DELETE FROM entries WHERE expires <= ?", self.now())
        pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        used = self._run(f"SELECT (page_count - freelist_count) * page_size FROM {pages}")[0][0]
        if (surplus := 1 - self._size * 0.95 / used) > 0:
            self._run(
                """DELETE FROM entries WHERE id < (SELECT max(id) FROM entries) AND id <= (
                    SELECT id FROM (SELECT id, sum(size) OVER (ORDER BY id) AS freed FROM entries)
                    WHERE freed >= ? * (SELECT sum(size) FROM entries) LIMIT 1)""",
                surplus,
            )

    def _run(self, sql: str, *values: object) -> list[Any]:
        give_up = time.monotonic() + _BUSY_TIMEOUT_SECONDS
        while True:
            try:
                return self._connection().execute(sql, values).fetchall()
            except sqlite3.DatabaseError as error:
                busy = getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
                if not busy or time.monotonic() > give_up:
                    raise NexrunError(
                        f"the cache in {self._state()} cannot be used ({error}); "
                        "if cache.db is damaged, delete it"
                    ) from None
            time.sleep(0.002)  # SQLite's own waiting would hold the loop

    def _connection(self) -> sqlite3.Connection:
        state = self._state()
        owner = (os.getpid(), state)
        if self._open is None or self._open[0] != owner:
            path = state.touch("cache.db") if state else ":memory:"
            made = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
            made.executescript(_SCHEMA)
            if state and sys.platform == "linux":
                _keep_in_use(path)
            self._open = (owner, made)
        return self._open[1]


def _keep_in_use(path: str) -> None:
    """Take, a second time, the two locks by which SQLite shows that it has the file open.

    SQLite's own are POSIX locks, which a process loses when it closes any descriptor of the file,
    as a job does that backs up the app's folder. The next process to leave would then delete the
    live write-ahead log. These belong to descriptors of ours, which are never closed. The offsets
    are part of SQLite's file formats.
    """
    for file, start, length in ((path, 0x40000002, 510), (f"{path}-shm", 128, 1)):
        if (identity := identity_of(os.stat(file))) not in _kept_in_use:
            _kept_in_use.add(identity)
            request = FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, start, length, 0)
            fcntl.fcntl(os.open(file, os.O_RDONLY), fcntl.F_OFD_SETLK, request)


def _checked(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a cache key is text, not {quoted(key)}")
    return key
