"""Joining a state folder's ledger as one of its nodes."""

import os
import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from gevent import Timeout

from nexrun.errors import NexrunError
from nexrun.ledger import controls, nodes, queries, schema
from nexrun.ledger.database import Database, LedgerError, connect
from nexrun.ledger.models import Node, Pause
from nexrun.scheduler.io_thread import IOThread
from nexrun.scheduler.offline import OfflineClaims, OfflineMarker
from nexrun.system.state import StateFolder

# How long a statement may wait for a lock on the file, or for the server.
_FILE_LOCK_SECONDS, _SERVER_WRITE_SECONDS, _SERVER_READ_SECONDS = 1.0, 5.0, 60.0


class OpenLedger(NamedTuple):
    """A connection and a thread for writing, and the same for reading."""

    me: Node
    db: Database
    thread: IOThread
    reader_db: Database
    reader_thread: IOThread
    offline: OfflineClaims | None = None
    pauses: Mapping[str, Pause] = {}


def open_ledger(state: StateFolder, url: str, app_name: str, role: str) -> OpenLedger:
    """Raises if the ledger is damaged or too new. One that is only out of reach is tried later."""
    writer, reader = (
        connect(url, state, _FILE_LOCK_SECONDS, partial(_timeout, seconds), app_name)
        for seconds in (_SERVER_WRITE_SECONDS, _SERVER_READ_SECONDS)
    )
    if role != "serve":
        _refuse_to_migrate_under_a_daemon(reader, state)
    pauses, last_claimed = ({}, 0) if reader.shared else _first_look(reader)
    reader.format = len(schema.MIGRATIONS)  # nothing is read before the first write has migrated
    id = int.from_bytes(os.urandom(6))
    state.locks.take(nodes.life_lock(id))
    now = int(time.time() * 1000)
    me = Node(id, state.host(), nodes.lock_domain_of(state), os.getpid(), role, now)
    offline = None
    if role == "serve":
        offline = OfflineClaims(OfflineMarker(state), IOThread(), last_claimed)
    return OpenLedger(me, writer, IOThread(), reader, IOThread(), offline, pauses)


def _refuse_to_migrate_under_a_daemon(db: Database, state: StateFolder) -> None:
    with db.transaction(writing=False) as now:
        if 0 < schema.format_of(db) < len(schema.MIGRATIONS):
            domain, now = nodes.lock_domain_of(state), now or time.time() * 1000
            for node in nodes.not_stopped(db):
                if nodes.is_alive(db, node, domain, state.locks, now):
                    raise NexrunError(
                        f"an older nexrun on {node.host} still uses the ledger {db.name}, and this "
                        "command would have to upgrade it; upgrade and restart that daemon first"
                    )


def _first_look(db: Database) -> tuple[Mapping[str, Pause], int]:
    """Read the pauses and the last slot claimed. They hold even if the file cannot be written."""
    try:
        with db.transaction(writing=False):
            found = schema.format_of(db)
            db.verify()
            if found:
                return controls.pauses(db), queries.last_claimed(db)
    except LedgerError:
        db.close()
    return {}, 0


def _timeout(seconds: float, error: Exception) -> Timeout:
    """gevent has made the wait cooperative in the ledger's threads too."""
    return Timeout(seconds, error)
