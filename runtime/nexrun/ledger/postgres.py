"""The ledger in PostgreSQL, in a schema of its own, shared by a fleet."""

import json
import re
import select
from collections.abc import Iterator, Sequence
from functools import lru_cache
from urllib.parse import unquote
from zlib import crc32

import psycopg
from psycopg.conninfo import conninfo_to_dict

from nexrun.errors import NexrunError
from nexrun.ledger.database import Database, LedgerAccessError, LedgerError, NetworkTimeout, Row
from nexrun.system.threads import original

_poll = original("select", "poll")
_WRITE_LOCK = 0x6E657872756E  # "nexrun"
_TEXT = {"name", "scope", "fingerprint", "zone", "spent", "outcome", "reason", "output"}
_TEXT |= {"traceback", "attempts", "host", "content", "receiver", "key"}
_REAL = {"started", "finished", "keep_days"}
_DEFAULTS = {"connect_timeout": "3", "tcp_user_timeout": "4000", "application_name": "nexrun"}
_DEFAULTS |= {"keepalives_idle": "5", "keepalives_interval": "1", "client_encoding": "UTF8"}
# The plans that go through an index are the right ones, but young tables have no statistics.
_BEGIN = (
    'BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL search_path = "{schema}"; '
    "SET LOCAL jit = off; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; "
    "SET LOCAL enable_incremental_sort = off; SET LOCAL max_parallel_workers_per_gather = 0"
)
_NOW = "SELECT extract(epoch FROM clock_timestamp())::float8 * 1000"
# A writer that freezes in its turn is thrown out, so that it cannot stop the fleet. A claim must
# be on the disk before its run starts, whatever the server's default.
_TAKE_TURN = (
    f"{_BEGIN}; SET LOCAL idle_in_transaction_session_timeout = '2s'; "
    "SET LOCAL tcp_user_timeout = '2s'; "
    "SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; "
    "SELECT set_config('synchronous_commit', 'on', true) "
    "WHERE current_setting('synchronous_commit') = 'off'; "
    f"SELECT pg_advisory_xact_lock({{lock}}); {_NOW}"
)
# A client may meet a row that some caller's open transaction has locked. The statements of one
# message are one transaction, so these hold for a lone statement too.
_CLIENT_SETTINGS = "SET LOCAL lock_timeout = '10s'; SET LOCAL synchronous_commit = on; "


# "no such" is PgBouncer's.
_REFUSED = re.compile(
    "authentication|password|does not exist|permission denied|pg_hba|no such (database|user)"
)


class Postgres(Database):
    shared = postgres = True
    dialect = {"key": "BIGINT", "text": 'TEXT COLLATE "C"', "clustered": ""}
    json_rows = "json_agg(json_build_array({}))::text"

    def __init__(
        self, url: str, timeout: NetworkTimeout, app_name: str, for_client: bool = False
    ) -> None:
        """`app_name` has been through `parse_app_name`, so it is safe in SQL."""
        self._timeout = timeout
        self._settings = _CLIENT_SETTINGS if for_client else ""
        self._schema = schema = f"nexrun_{app_name}" if app_name else "nexrun"
        self.schema = f'"{schema}".'
        self._begin_reading = f"{_BEGIN}; {_NOW}".format(schema=schema)
        lock = _WRITE_LOCK ^ crc32(app_name.encode())
        self._begin_writing = _TAKE_TURN.format(schema=schema, lock=lock)
        try:
            given = {key: str(value) for key, value in conninfo_to_dict(url).items()}
        except (psycopg.Error, ValueError) as error:
            name = re.search(r'invalid URI query parameter: "(\w{1,40})"', str(error))
            if name and f"{name[1]}=" in url.rpartition("@")[2]:  # so not part of the password
                raise NexrunError(
                    f"the ledger's URL has the parameter {name[1]!r}, which PostgreSQL's client "
                    "does not know; remove it"
                ) from None
            given = {"host": "@"}
        # A raw "@" or "/" in the password spills it into these parts, which messages show.
        if "@" in given.get("host", "") + given.get("dbname", "") or not re.fullmatch(
            r"[\d,]*", given.get("port", "")
        ):
            raise NexrunError(
                "the ledger's URL cannot be read; write postgresql://USER:PASSWORD@HOST:PORT/NAME, "
                "with special characters in the password percent-encoded"
            )
        self._options = _DEFAULTS | given
        self._password = given.get("password", "")
        place = ":".join(filter(None, (given.get("host"), given.get("port"))))
        self.name = f"postgresql://{place}/{given.get('dbname', '')}"
        self.name += f" (app {app_name})" if app_name else ""
        self._connection: psycopg.Connection[Row] | None = None

    def query(self, sql: str, *values: object) -> list[Row]:
        with self._timeout(LedgerError(f"the ledger {self.name} does not answer")):
            cursor = self._connected().execute(_placeholders(self._settings + sql), values or None)
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.rownumber is not None else []

    def execute_with_rows(
        self, columns: str, sql: str, rows: Sequence[Row], *values: object
    ) -> list[Row]:
        if not rows:
            return []
        arrays = map(_array, columns.split(), zip(*rows, strict=True), strict=True)
        return self.query(_with_rows(columns, sql), *arrays, *values)

    def has_tables(self) -> bool:
        # Unlike to_regclass, this sees what the writer before us has just made.
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'meta'"
        return bool(self.query(sql, self._schema))

    def prepare(self) -> None:
        if (encoding := self.value("SHOW server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise LedgerAccessError(
                f"the ledger {self.name} has the encoding {encoding}, which cannot hold all that "
                "runs print; create the database with ENCODING 'UTF8'"
            )
        # Asking first lets a role that owns the schema, and may not create one, get by.
        if not self.query("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._schema):
            self.query(f'CREATE SCHEMA "{self._schema}"')

    def tune(self) -> None:
        # With room beside each row, moving a cursor touches no index.
        self.query("ALTER TABLE tasks SET (fillfactor = 40)")

    def size(self) -> int:
        sizes = (f"pg_total_relation_size('{name}')" for name in ("runs", "details", "entry_runs"))
        return int(self.value(f"SELECT {' + '.join(sizes)}"))

    def notifications(self, channel: str) -> Iterator[str]:
        """Until the connection fails. The first is "0", once it is listening."""
        self.query(f'LISTEN "{channel}"')
        yield "0"
        for notification in self._connected().notifies():
            yield notification.payload

    def drop_if_stale(self) -> None:
        """A server says nothing to an idle connection but that it is closing it."""
        if self._connection is not None:
            (poll := _poll()).register(self._connection.fileno(), select.POLLIN)
            if poll.poll(0):
                self.close()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connected(self) -> psycopg.Connection[Row]:
        if self._connection is None:
            # Bound by the client, a statement is one message: the server counts a writer that
            # is cut off halfway through it as idle, and throws it out.
            self._connection = psycopg.connect(
                psycopg.conninfo.make_conninfo(**self._options),
                autocommit=True,
                prepare_threshold=None,
                cursor_factory=psycopg.ClientCursor,
            )
        return self._connection

    def _begin(self, writing: bool) -> float | None:
        sql = self._begin_writing if writing else self._begin_reading
        was_open = self._connection is not None
        try:
            now: float | None = self.value(sql)
        except psycopg.OperationalError:
            if not was_open:
                raise
            self.close()  # it may only have gone stale while idle
            now = self.value(sql)
        return now

    def _translate_error(self, error: BaseException) -> BaseException:
        if not isinstance(error, psycopg.Error):
            return error
        text = " ".join(str(error).partition("\n")[0].split())
        if self._password:
            text = text.replace(self._password, "***").replace(unquote(self._password), "***")
        if isinstance(error, psycopg.errors.LockNotAvailable) and self._settings:
            return LedgerError(
                "an open transaction has stored or cancelled that entry, and has not ended in "
                "10 s; if it is your own, give this call its connection= too"
            )
        # A failure to connect carries no SQLSTATE.
        return (LedgerAccessError if _REFUSED.search(text) else LedgerError)(
            f"the ledger {self.name} cannot be used: {text}"
        )


def _array(name: str, column: Row) -> object:
    """Numbers go as one literal: psycopg is slow at long lists, and refuses mixed ones."""
    return list(column) if name in _TEXT else f"{{{json.dumps(column)[1:-1]}}}"


@lru_cache(maxsize=256)
def _placeholders(sql: str) -> bytes:
    return sql.replace("?", "%s").encode()


@lru_cache(maxsize=256)
def _with_rows(columns: str, sql: str) -> str:
    names = columns.split()
    kinds = ("text" if name in _TEXT else "float8" if name in _REAL else "int8" for name in names)
    # A subquery hides how long the arrays are, so the plan always starts from them. Otherwise
    # stale statistics can give one that reads them through again for each row of a table.
    # A partial index that was empty at the last ANALYZE does the same, so a statement hides any
    # condition that has one, as in `trouble + 0 > 0` and `outcome || '' = 'running'`.
    arrays = ", ".join(f"(SELECT ?::{kind}[])" for kind in kinds)
    return f"WITH v({','.join(names)}) AS (SELECT * FROM unnest({arrays})) {sql}"
