"""The little in which the databases differ."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from nexrun.errors import NexrunError, require_extra
from nexrun.system.state import StateFolder

Row = tuple[Any, ...]
NetworkTimeout = Callable[[Exception], AbstractContextManager[object]]
"""Goes around each wait for a server, and raises the exception if that takes too long."""


class LedgerError(NexrunError):
    """The ledger cannot be used just now."""


class LedgerAccessError(LedgerError):
    """The server is there, and says no to this user, database or environment."""


class LedgerFormatError(NexrunError):
    """The ledger is damaged or too new. Waiting will not help, and it must not be written to."""


class Database(ABC):
    """One connection, made on first use and again after an error. SQL uses `?` for values."""

    name: str
    shared: bool
    """Whether other hosts may use it."""
    postgres = False
    schema = ""
    """What goes before a table's name outside of `transaction`."""
    dialect: Mapping[str, str]
    """For the schema: an integer `key`, `text` that sorts by bytes, and a `clustered` table."""
    json_rows: str
    """SQL that makes all rows of the columns in its braces into one JSON text."""
    format = 0
    """As last read. Commands read an older format as it is, since its daemon may be running."""
    now: float | None = None
    """The server's time when the transaction began."""

    @abstractmethod
    def query(self, sql: str, *values: object) -> list[Row]: ...

    @abstractmethod
    def execute_with_rows(
        self, columns: str, sql: str, rows: Sequence[Row], *values: object
    ) -> list[Row]:
        """Run `sql` over a table `v` of these rows, in few statements: each one costs the GIL."""

    @abstractmethod
    def has_tables(self) -> bool: ...

    @abstractmethod
    def size(self) -> int:
        """Bytes in use, found quickly."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _begin(self, writing: bool) -> float | None:
        """Writers take turns, so their logic needs no row locks. Returns the server's time."""

    @abstractmethod
    def _translate_error(self, error: BaseException) -> BaseException: ...

    def verify(self) -> None:  # noqa: B027
        """Look for damage, as far as that is quick."""

    def prepare(self) -> None:  # noqa: B027
        """Make what the tables need around them."""

    def tune(self) -> None:  # noqa: B027
        """Set what only this kind of database has, once the tables are there."""

    def value(self, sql: str, *values: object) -> Any:
        rows = self.query(sql, *values)
        return rows[0][0] if rows else None

    def query_as_json(self, columns: str, source: str, *values: object) -> list[Any]:
        """Many rows as one value: beside a busy loop, each row would wait for the GIL."""
        sql = f"SELECT {self.json_rows.format(columns)} FROM {source}"
        rows: list[Any] = json.loads(self.value(sql, *values) or "[]")
        return rows

    @contextmanager
    def transaction(self, writing: bool = True) -> Iterator[float | None]:
        try:
            self.now = self._begin(writing)
            yield self.now
            self.query("COMMIT")
        except BaseException as error:
            raise self._give_up(error) from None

    @contextmanager
    def statement(self) -> Iterator[None]:
        """Around one that is a transaction by itself, which saves two round trips."""
        try:
            yield
        except BaseException as error:
            raise self._give_up(error) from None

    def _give_up(self, error: BaseException) -> BaseException:
        explained = self._translate_error(error)
        self._abandon()
        return explained

    def _abandon(self) -> None:
        self.close()


def is_postgres(url: str) -> bool:
    return url.lower().startswith(("postgresql://", "postgres://"))


def connect(
    url: str,
    state: StateFolder | None,
    timeout: float = 5.0,
    network_timeout: NetworkTimeout = nullcontext,
    app_name: str = "",
    for_client: bool = False,
) -> Database:
    """With no URL, the SQLite ledger of the state folder; with no folder either, one in memory.

    `timeout` is the seconds for which SQLite waits for a lock.
    """
    if is_postgres(url):
        require_extra("postgres", "a PostgreSQL ledger", "psycopg")
        from nexrun.ledger.postgres import Postgres

        return Postgres(url, network_timeout, app_name, for_client)
    if url.lower() not in ("", "sqlite"):
        raise NexrunError(
            'the ledger is "sqlite", in the state folder, or a URL that starts with postgresql://'
        )
    from nexrun.ledger.sqlite import SQLite

    return SQLite(state, timeout, for_client)
