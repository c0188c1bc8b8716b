"""Joining a state folder's ledger as one of its daemons."""

import os
import time
from functools import partial

from gevent import Timeout

from nexrun.ledger import controls, nodes, schema
from nexrun.ledger.blind import Blind
from nexrun.ledger.database import Database, LedgerError, connect
from nexrun.ledger.journal import Journal
from nexrun.ledger.lane import Lane
from nexrun.ledger.mark import Mark
from nexrun.ledger.models import Node, Pause
from nexrun.system.state import StateFolder
from nexrun.timers.clock import Clock

# How long a statement may wait for a lock on the file, or for the server.
_FILE_PATIENCE, _WRITER_PATIENCE, _READER_PATIENCE = 1.0, 5.0, 60.0


def open_journal(clock: Clock, state: StateFolder, url: str, role: str) -> Journal:
    """Raises if the ledger is damaged or too new. One that is only out of reach is tried later."""
    writer, reader = (connect(url, state, _FILE_PATIENCE) for _ in range(2))
    writer.deadline = partial(_deadline, writer, _WRITER_PATIENCE)
    reader.deadline = partial(_deadline, reader, _READER_PATIENCE)
    pauses, claimed = ({}, 0) if reader.shared else _first_look(reader)
    id = int.from_bytes(os.urandom(6))
    state.locks.take(nodes.life_lock(id))
    me = Node(id, state.host(), nodes.place_of(state), os.getpid(), role, int(time.time() * 1000))
    blind = Blind(clock, Mark(state), state.locks, claimed) if role == "serve" else None
    journal = Journal(clock, me, (writer, Lane()), (reader, Lane()), blind)
    journal.pauses = pauses
    return journal


def _first_look(db: Database) -> tuple[dict[str, Pause], int]:
    """The pauses and the last slot claimed. They hold even if the file cannot be written."""
    try:
        with db.transaction(writing=False):
            found = schema.format_of(db)
            db.verify()
            if found:
                return controls.pauses(db), db.value("SELECT max(cursor) FROM tasks") or 0
    except LedgerError:
        db.close()
    return {}, 0


def _deadline(db: Database, seconds: float) -> Timeout:
    """gevent has made the wait cooperative in the ledger's threads too."""
    return Timeout(seconds, LedgerError(f"the ledger {db.name} does not answer"))
