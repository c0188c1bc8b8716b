"""Finding a client's ledger, and the way to it."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from nexrun.app_location import locate, state_of
from nexrun.client.connections import FileConnection, ServerConnections
from nexrun.client.store import LedgerStore, Store, refuse_connection
from nexrun.config import parse_app_name
from nexrun.errors import NexrunError, NotRunning, ScheduleError
from nexrun.ledger.database import connect, is_postgres
from nexrun.ledger.entries import EntryRow, Position
from nexrun.ledger.queries import RunRow
from nexrun.system import ipc
from nexrun.system.state import APP_NAME, LEDGER_URL, StateFolder
from nexrun.tasks.entry import NewEntry

_DAEMON_TIMEOUT_SECONDS = 120.0


def locate_store(
    state_dir: str | os.PathLike[str] | None, ledger: str | None, name: str | None
) -> Store:
    """What is given beats the variables, which beat what the daemon has noted in its folder."""
    given = None if state_dir is None else StateFolder(os.fspath(state_dir))

    def find() -> Store:
        state = given or StateFolder.chosen
        variable = os.environ.get("NEXRUN_LEDGER", "").strip()
        url = ledger or (state and state.read(LEDGER_URL)) or variable
        if state is None and not is_postgres(url):
            folder = os.environ.get("NEXRUN_STATE_DIR")
            state = state_of(None if folder else locate(os.environ.get("NEXRUN_APP")), folder)
            url = url or state.read(LEDGER_URL)
        if is_postgres(url):
            app = name or os.environ.get("NEXRUN_NAME", "").strip()
            app = app or (state.read(APP_NAME) if state else "")
            return LedgerStore(ServerConnections(url, _app_name(app) if app else ""))
        assert state is not None
        connect(url, state)  # to refuse a URL of another kind
        if StateFolder.chosen is not None:
            return DaemonStore(state)
        return LedgerStore(FileConnection(state))

    return _FoundOnUse(find)


class _FoundOnUse(Store):
    """A client is often made at import, before there is a ledger. A failure has it look again."""

    def __init__(self, find: Callable[[], Store]) -> None:
        self._find = find
        self._found: Store | None = None

    def put(self, task: str, new: Sequence[NewEntry], connection: object = None) -> None:
        self._call("put", task, new, connection)

    def cancel(self, task: str, key: str, connection: object = None) -> bool:
        return bool(self._call("cancel", task, key, connection))

    def get(self, task: str, key: str) -> EntryRow | None:
        found: EntryRow | None = self._call("get", task, key)
        return found

    def page(self, task: str | None, prefix: str, after: Position) -> list[EntryRow]:
        return list(self._call("page", task, prefix, after))

    def close(self) -> None:
        if self._found is not None:
            self._found.close()

    def _call(self, method: str, *args: object) -> Any:
        store = self._found = self._found or self._find()
        try:
            return getattr(store, method)(*args)
        except NexrunError:
            self._found = None
            store.close()
            raise


class DaemonStore(Store):
    """For a process that runs jobs. It must not keep a SQLite ledger open: a job that copies the
    app's folder would drop its locks, and one that is frozen or killed could leave the file locked.
    """

    def __init__(self, state: StateFolder) -> None:
        self._state = state
        self._without_daemon = LedgerStore(FileConnection(state, keep_open=False))

    def put(self, task: str, new: Sequence[NewEntry], connection: object = None) -> None:
        self._ask("put", task, new, connection=connection)

    def cancel(self, task: str, key: str, connection: object = None) -> bool:
        return bool(self._ask("cancel", task, key, connection=connection))

    def get(self, task: str, key: str) -> EntryRow | None:
        return _entry_row(row) if (row := self._ask("get", task, key)) else None

    def page(self, task: str | None, prefix: str, after: Position) -> list[EntryRow]:
        return list(map(_entry_row, self._ask("page", task, prefix, after)))

    def close(self) -> None:
        pass

    def _ask(self, method: str, *args: object, connection: object = None) -> Any:
        if connection is not None:
            raise refuse_connection(f"the one in {self._state}")
        try:
            return ipc.ask(
                self._state, "entries", timeout=_DAEMON_TIMEOUT_SECONDS, method=method, args=args
            )
        except NotRunning:
            return getattr(self._without_daemon, method)(*args)


def _entry_row(fields: Sequence[Any]) -> EntryRow:
    row = EntryRow(*fields)
    return row._replace(last=row.last and RunRow(*row.last))


def _app_name(given: str) -> str:
    try:
        return parse_app_name(given)
    except ValueError as error:
        raise ScheduleError(f"the app's name: {error}") from None
