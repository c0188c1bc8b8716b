"""Joining a state folder's ledger as one of its daemons."""

import os
import time

from nexrun.ledger import peers, schema
from nexrun.ledger.blind import Blind
from nexrun.ledger.database import LedgerError, connect
from nexrun.ledger.journal import Journal
from nexrun.ledger.lane import Lane
from nexrun.ledger.mark import Mark
from nexrun.ledger.values import Peer
from nexrun.system.state import StateFolder
from nexrun.timers.clock import Clock

# How long a write may wait for a lock on the file, or for the server, before the ledger is down.
_FILE_PATIENCE, _SERVER_PATIENCE = 1.0, 5.0


def open_journal(clock: Clock, state: StateFolder, url: str, role: str) -> Journal:
    """Raises if the ledger is damaged or too new. One that is only out of reach is tried later."""
    writer, reader = (connect(url, state, _FILE_PATIENCE) for _ in range(2))
    id = int.from_bytes(os.urandom(6))
    state.locks.take(peers.life_lock(id))
    me = Peer(id, state.host(), peers.place_of(state), os.getpid(), role, int(time.time() * 1000))
    if not writer.shared:
        try:
            with reader.transaction(writing=False):
                schema.format_of(reader)
                reader.verify()
        except LedgerError:
            reader.close()
    lanes = (Lane(_SERVER_PATIENCE), Lane(60)) if writer.shared else (Lane(), Lane())
    blind = Blind(Mark(state)) if role == "serve" else None
    return Journal(clock, me, (writer, lanes[0]), (reader, lanes[1]), blind)
