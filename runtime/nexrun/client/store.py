"""Where a client's entries go: straight into the ledger, or to the daemon that has it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from nexrun.client.transactions import CallersTransaction
from nexrun.errors import NexrunError
from nexrun.ledger import entries
from nexrun.ledger.database import Database, Row
from nexrun.ledger.entries import EntryRow, Position, UnfinishedRun, Writable
from nexrun.tasks.entry import NewEntry

CANCELLED = 0.0
"""In the place of a time, in a wake-up."""
_CANCEL_TIMEOUT_SECONDS = 5.0
_IDENTITY = (
    "SELECT current_database(), CAST(extract(epoch FROM pg_postmaster_start_time()) AS text)"
)


class Store(ABC):
    @abstractmethod
    def put(self, task: str, new: Sequence[NewEntry], connection: object = None) -> None: ...

    @abstractmethod
    def cancel(self, task: str, key: str, connection: object = None) -> bool: ...

    @abstractmethod
    def get(self, task: str, key: str) -> EntryRow | None: ...

    @abstractmethod
    def page(self, task: str | None, prefix: str, after: Position) -> list[EntryRow]: ...

    @abstractmethod
    def close(self) -> None: ...


class Connections(ABC):
    """A store's connections to one ledger."""

    @abstractmethod
    def use(self) -> AbstractContextManager[Database]:
        """One that nobody else has, to a ledger that has entries."""

    @abstractmethod
    def wake(self, due: float) -> None:
        """Tell the daemons of what has been committed."""

    @abstractmethod
    def close(self) -> None: ...

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def monotonic(self) -> float:
        return time.monotonic()


class LedgerStore(Store):
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._identity: list[Row] | None = None  # of the server and the database

    def put(self, task: str, new: Sequence[NewEntry], connection: object = None) -> None:
        due = min([entry.due for entry in new])
        if connection is not None:
            entries.store(self._joined(connection), task, new, due)
            return
        with (
            self._connections.use() as db,
            db.statement() if db.postgres or len(new) == 1 else db.transaction(),
        ):
            entries.store(db, task, new, due)
        if not db.postgres:
            self._connections.wake(due)

    def cancel(self, task: str, key: str, connection: object = None) -> bool:
        """Removing the entry stops new claims, and a cancel for each of its runs stops what waits.

        That leaves a run that was claimed a moment ago, and may begin without asking again. Its
        daemon takes it back, or says that it has begun; the answer waits for that.
        """
        callers = None if connection is None else self._joined(connection)
        with self._writing(callers) as (writer, own):
            had_slots = entries.remove(writer, task, key)
            runs = self._unfinished_runs(own, task, key)
            for run in runs:
                entries.forbid_attempts(writer, run.id)
            new = [run.id for run in runs if not run.cancelled]
            if not runs:
                return had_slots
            runs = self._unfinished_runs(own, task, key)  # none can stop waiting any more
        self._connections.wake(CANCELLED)
        monotonic = self._connections.monotonic
        give_up, pause = monotonic() + _CANCEL_TIMEOUT_SECONDS, 0.0005
        while any(not (run.waits or run.has_begun) for run in runs) and monotonic() < give_up:
            self._connections.sleep(pause := min(2 * pause, 0.05))
            runs = self._unfinished_runs(None, task, key)
        with self._reading(None) as db:
            return had_slots or entries.any_stopped(db, new)

    def get(self, task: str, key: str) -> EntryRow | None:
        with self._reading(None) as db:
            return entries.get(db, task, key)

    def page(self, task: str | None, prefix: str, after: Position) -> list[EntryRow]:
        with self._reading(None) as db:
            return entries.page(db, task, prefix, after)

    def close(self) -> None:
        self._connections.close()

    @contextmanager
    def _writing(self, callers: Writable | None) -> Iterator[tuple[Writable, Database | None]]:
        if callers is not None:
            yield callers, None
        else:
            # On PostgreSQL, "writing" would be taking the daemons' turn.
            with self._connections.use() as db, db.transaction(writing=not db.postgres):
                yield db, db

    @contextmanager
    def _reading(self, own: Database | None) -> Iterator[Database]:
        """Never through a caller's transaction, which may see the ledger as it was long ago."""
        if own is not None:
            yield own
        else:
            with self._connections.use() as db, db.transaction(writing=False):
                yield db

    def _unfinished_runs(self, own: Database | None, task: str, key: str) -> list[UnfinishedRun]:
        with self._reading(own) as db:
            return entries.unfinished_runs(db, task, key)

    def _joined(self, connection: object) -> CallersTransaction:
        with self._connections.use() as db:
            name, schema = db.name, db.schema
            if not db.postgres:
                raise refuse_connection(name)
        callers = CallersTransaction(connection, schema)
        if (theirs := callers.query(_IDENTITY)) != self._identity:
            with self._reading(None) as db:  # first use, or the server has restarted
                self._identity = db.query(_IDENTITY)
        if theirs != self._identity:
            raise NexrunError(
                f"connection= is to the database {theirs[0][0]!r}, which is not the ledger {name}; "
                "keep the ledger in that database, or store the entry after the commit"
            )
        return callers


def refuse_connection(ledger: str) -> NexrunError:
    return NexrunError(
        f"connection= needs a PostgreSQL ledger, and {ledger} is SQLite, which no other "
        "database's transaction can include; leave it out, and store the entry after the commit"
    )
