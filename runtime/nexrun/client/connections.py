"""A client's own connections, which any thread may use and no forked child inherits."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from nexrun.client.store import Connections
from nexrun.errors import NexrunError
from nexrun.ledger import entries, nodes, schema
from nexrun.ledger.database import Database, LedgerError, NetworkTimeout, connect
from nexrun.ledger.sqlite import FILE
from nexrun.system import ipc
from nexrun.system.state import StateFolder
from nexrun.system.threads import original

_FILE_LOCK_SECONDS = 30.0
_MAX_SERVER_CONNECTIONS = 4
_OTHER_WAYS = (
    "set NEXRUN_APP as for the daemon, give Client its state_dir= or ledger=, or use its HTTP API"
)


class FileConnection(Connections):
    """To SQLite. With `keep_open` off, the file is closed after each use."""

    def __init__(self, state: StateFolder, keep_open: bool = True) -> None:
        self._state, self._keep_open = state, keep_open
        self._path = state / FILE
        self._db = connect("", state, _FILE_LOCK_SECONDS, for_client=True)
        self._lock = original("_thread", "allocate_lock")()  # no greenlet waits while it has it
        self._opened: tuple[int, int] | None = None  # by which process, and which file
        self._socket: socket.socket | None = None
        _files.add(self)

    @contextmanager
    def use(self) -> Iterator[Database]:
        with self._lock:
            # Writing to a file that has been moved or deleted would lose the entry in silence.
            if (current := (os.getpid(), self._inode())) != self._opened:
                self._close()
                _check_format(self._db)
                self._opened = current
            try:
                yield self._db
            finally:
                if not self._keep_open:
                    self._close()

    def wake(self, due: float) -> None:
        with self._lock, suppress(OSError):  # no daemon, or one that has been woken enough
            self._socket = self._socket or ipc.datagram_socket()
            ipc.send_datagram(self._socket, self._state, ipc.WAKE, b"%f" % due)

    def close(self) -> None:
        with self._lock:
            self._close()

    def _close(self) -> None:
        self._db.close()
        if self._socket is not None:
            self._socket.close()
        self._opened = self._socket = None

    def _inode(self) -> int:
        try:
            if not os.access(self._path, os.R_OK | os.W_OK, effective_ids=True):
                os.stat(self._path)
                raise PermissionError
            return os.stat(self._path).st_ino
        except FileNotFoundError, NotADirectoryError:
            raise _no_ledger(self._path) from None
        except OSError:
            raise NexrunError(
                f"this user may not open the ledger {self._path}; run as the daemon's user, "
                "keep the ledger in PostgreSQL, or use the daemon's HTTP API"
            ) from None


class ServerConnections(Connections):
    """To PostgreSQL."""

    def __init__(self, url: str, app_name: str, timeout: NetworkTimeout = nullcontext) -> None:
        self._connect = partial(connect, url, None, 0, timeout, app_name, for_client=True)
        self._pools: dict[int, tuple[threading.Semaphore, list[Any]]] = {}  # by process

    @contextmanager
    def use(self) -> Iterator[Database]:
        if (pool := self._pools.get(pid := os.getpid())) is None:
            # Made this late, it suits greenlets if gevent has patched the process since.
            pool = self._pools.setdefault(pid, (threading.Semaphore(_MAX_SERVER_CONNECTIONS), []))
        room, idle = pool
        with room:
            try:
                (db := idle.pop()).drop_if_stale()
            except IndexError:
                _check_format(db := self._connect())
            try:
                yield db
            finally:
                idle.append(db)

    def wake(self, due: float) -> None:
        with suppress(LedgerError), self.use() as db, db.statement():
            entries.notify(db, due)

    def close(self) -> None:
        _, idle = self._pools.get(os.getpid(), (None, []))
        with suppress(IndexError):
            while True:
                idle.pop().close()


def _check_format(db: Database) -> None:
    try:
        with db.transaction(writing=False):
            if not (found := schema.format_of(db)):
                raise _no_ledger(db.name)
            if found < len(schema.MIGRATIONS):
                raise NexrunError(
                    f"the ledger {db.name} is from an older nexrun, and cannot hold entries yet; "
                    "restart its daemon, which upgrades it"
                )
            nodes.check_environment(db)
    except BaseException:
        db.close()
        raise


def _no_ledger(where: str) -> NexrunError:
    return NexrunError(f"there is no ledger at {where}; start `nexrun serve` once, {_OTHER_WAYS}")


def _close_before_fork() -> None:
    """A child would believe that it has its parent's locks, even in a new connection."""
    _closed_for_fork.append(files := list(_files))
    for file in sorted(files, key=id):
        file._lock.acquire()
        file._close()


def _release_after_fork() -> None:
    for file in _closed_for_fork.pop():
        file._lock.release()


_files: WeakSet[FileConnection] = WeakSet()
_closed_for_fork: list[list[FileConnection]] = []
os.register_at_fork(
    before=_close_before_fork,
    after_in_parent=_release_after_fork,
    after_in_child=_release_after_fork,
)
