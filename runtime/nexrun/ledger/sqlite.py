"""The ledger in a file of the state folder."""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from math import inf

from nexrun.ledger.database import Database, LedgerError, LedgerFormatError, Row
from nexrun.system.requirements import check_sqlite
from nexrun.system.state import StateFolder
from nexrun.system.threads import original

FILE = "ledger.db"
_MAX_ROWS = 1024
_COUNT_TABLES = """SELECT (SELECT count(*) FROM sqlite_master),
    (SELECT count(*) FROM pragma_table_info('meta') WHERE name = 'format')"""
_sleep = original("time", "sleep")


class SQLite(Database):
    shared = False
    dialect = {"key": "INTEGER", "text": "TEXT", "clustered": "WITHOUT ROWID"}
    json_rows = "json_group_array(json_array({}))"

    def __init__(self, state: StateFolder | None, timeout: float, for_client: bool = False) -> None:
        check_sqlite()
        self._lock_poll_seconds = 0.001 if for_client else 0.0001  # so that the daemon goes first
        self.name = state / FILE if state else ":memory:"
        self._state = state
        self._timeout = timeout
        self._connection: sqlite3.Connection | None = None

    def query(self, sql: str, *values: object) -> list[Row]:
        """SQLite's own waiting for a lock sleeps ever longer, so busy clients would starve it."""
        connection, give_up = self._connected(), inf
        while True:
            try:
                return connection.execute(sql, values).fetchall()
            except sqlite3.OperationalError as error:
                give_up = min(give_up, time.monotonic() + self._timeout)
                if (
                    not error.sqlite_errorname.startswith("SQLITE_BUSY")
                    or time.monotonic() > give_up
                ):
                    raise
            _sleep(self._lock_poll_seconds)

    def execute_with_rows(
        self, columns: str, sql: str, rows: Sequence[Row], *values: object
    ) -> list[Row]:
        found, start = [], 0
        while start < len(rows):
            # Powers of two keep the prepared statements few.
            size = min(_MAX_ROWS, 1 << (len(rows) - start).bit_length() - 1)
            flat = chain.from_iterable(rows[start : start + size])
            found += self.query(_with_rows(columns, sql, size), *flat, *values)
            start += size
        return found

    def has_tables(self) -> bool:
        return self._is_a_ledger(self.query(_COUNT_TABLES))

    def verify(self) -> None:
        if self.size() < 32 * 1024**2 and (found := self.value("PRAGMA quick_check(1)")) != "ok":
            raise self._damaged(found.splitlines()[-1])

    def size(self) -> int:
        pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        return int(self.value(f"SELECT (page_count - freelist_count) * page_size FROM {pages}"))

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _begin(self, writing: bool) -> None:
        self.query("BEGIN IMMEDIATE" if writing else "BEGIN")

    def _abandon(self) -> None:
        # Staying open keeps the shared-memory file, which a full disk could not give back.
        if self._connection is not None:
            with suppress(sqlite3.Error):
                self._connection.rollback()

    def _connected(self) -> sqlite3.Connection:
        if self._connection is None:
            made = sqlite3.connect(
                self._state.touch(FILE) if self._state else self.name,
                timeout=self._timeout,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=256,
            )
            try:
                # The journal mode is kept in the file, so look first.
                self._is_a_ledger(made.execute(_COUNT_TABLES).fetchall())
                made.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                    "PRAGMA journal_size_limit = 8388608; PRAGMA temp_store = MEMORY;"
                    "PRAGMA busy_timeout = 0"
                )
            except BaseException:
                made.close()
                raise
            self._connection = made
        return self._connection

    def _is_a_ledger(self, counts: list[Row]) -> bool:
        """False if the file is empty. Raises if it is something else."""
        [(tables, ours)] = counts
        if tables and not ours:
            raise self._damaged("it holds another program's tables")
        return bool(ours)

    def _translate_error(self, error: BaseException) -> BaseException:
        if not isinstance(error, sqlite3.Error):
            return error
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return self._damaged(error)
        return LedgerError(f"the ledger {self.name} cannot be used: {error}")

    def _damaged(self, how: object) -> LedgerFormatError:
        return LedgerFormatError(
            f"the ledger {self.name} is damaged ({how}) and was left as it is; restore it from a "
            "backup, or move it and its -wal and -shm files away to start with an empty history"
        )


@lru_cache(maxsize=256)
def _with_rows(columns: str, sql: str, count: int) -> str:
    names = columns.split()
    row = f"({','.join('?' * len(names))})"
    return f"WITH v({','.join(names)}) AS (VALUES {','.join([row] * count)}) {sql}"
