"""`connection=`: running statements in a caller's transaction, whichever library has it.

The library's own errors pass through, since the caller may retry on them.
"""

import re
import sys
from collections.abc import Callable, Coroutine
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from nexrun.errors import NexrunError
from nexrun.ledger.database import Row

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_Query = Callable[[Any, str, tuple[object, ...]], Any]


class OnLoop(NamedTuple):
    """A connection that was given to an `AsyncClient`."""

    connection: object
    loop: AbstractEventLoop


class CallersTransaction:
    postgres = True

    def __init__(self, given: object, schema: str) -> None:
        self.schema = schema
        self._connection = given.connection if isinstance(given, OnLoop) else given
        self._loop = given.loop if isinstance(given, OnLoop) else None
        self._query, is_async = _query_for(self._connection)
        if is_async != (self._loop is not None):
            wanted = "AsyncClient" if is_async else "Client"
            kind = type(self._connection).__name__
            raise NexrunError(f"connection= was given a {kind}, which needs a nexrun.{wanted}")

    def query(self, sql: str, *values: object) -> list[Row]:
        rows = self._query(self._connection, sql, values)
        if self._loop is not None:
            from asyncio import run_coroutine_threadsafe

            rows = run_coroutine_threadsafe(rows, self._loop).result()
        return [tuple(row) for row in rows]


def _query_for(connection: Any) -> tuple[_Query, bool]:
    """The function, and whether it is `async`. No library is imported to find out."""

    def is_a(module: str, *names: str) -> bool:
        kinds = [getattr(sys.modules.get(module), name, ()) for name in names]
        return any(isinstance(connection, kind) for kind in kinds)

    if is_a("psycopg", "Connection"):
        return _psycopg, False
    if is_a("psycopg", "AsyncConnection"):
        return _async_psycopg, True
    if is_a("sqlalchemy.engine", "Connection") or is_a(
        "sqlalchemy.orm", "Session", "scoped_session"
    ):
        return _sqlalchemy, False
    if is_a("sqlalchemy.ext.asyncio", "AsyncConnection", "AsyncSession"):
        return _async_sqlalchemy, True
    if is_a("django.utils.connection", "ConnectionProxy") or is_a(
        "django.db.backends.base.base", "BaseDatabaseWrapper"
    ):
        return _django, False
    raise NexrunError(
        "connection= takes a psycopg 3 connection, a SQLAlchemy connection or session, "
        f"or django.db.connection, not a {type(connection).__module__}.{type(connection).__name__}"
    )


def _psycopg(connection: Any, sql: str, values: tuple[object, ...]) -> Any:
    import psycopg

    # The connection's own factories may give dicts, or want other placeholders.
    with psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        cursor.execute(sql.replace("?", "%s"), values)
        return cursor.fetchall() if cursor.description else []


async def _async_psycopg(connection: Any, sql: str, values: tuple[object, ...]) -> Any:
    import psycopg

    async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        await cursor.execute(sql.replace("?", "%s"), values)
        return await cursor.fetchall() if cursor.description else []


def _django(connection: Any, sql: str, values: tuple[object, ...]) -> Any:
    _require_postgres(connection.vendor)
    with connection.cursor() as cursor:
        cursor.execute(sql.replace("?", "%s"), values)
        return cursor.fetchall() if cursor.description else []


def _sqlalchemy(given: Any, sql: str, values: tuple[object, ...]) -> Any:
    connection, numbers = given if hasattr(given, "dialect") else given.connection(), count()
    _require_postgres(connection.dialect.name)
    statement = sys.modules["sqlalchemy"].text(re.sub(r"\?", lambda _: f":v{next(numbers)}", sql))
    result = connection.execute(statement, {f"v{n}": value for n, value in enumerate(values)})
    return result.all() if result.returns_rows else []


def _async_sqlalchemy(given: Any, sql: str, values: tuple[object, ...]) -> Coroutine[Any, Any, Any]:
    coroutine: Coroutine[Any, Any, Any] = given.run_sync(_sqlalchemy, sql, values)
    return coroutine


def _require_postgres(vendor: str) -> None:
    if vendor != "postgresql":
        raise NexrunError(
            f"connection= is to a {vendor} database, which cannot write to the ledger in "
            "PostgreSQL; leave it out, and store the entry after the commit"
        )
