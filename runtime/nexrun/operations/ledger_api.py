"""Answers that need only the ledger, so they are the same with or without a daemon."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import tzinfo
from typing import Any

from nexrun.errors import NotFound, Refused
from nexrun.ledger import controls, nodes, queries, waits
from nexrun.ledger.database import Database
from nexrun.ledger.models import EVERY_TASK, NOBODY, Node, Pause
from nexrun.ledger.queries import Details, RunRow
from nexrun.ledger.transaction import WriteTransaction
from nexrun.system.state import StateFolder
from nexrun.text import did_you_mean, join_words, quoted
from nexrun.triggers.times import iso, parse_relative
from nexrun.triggers.zones import machine_zone, stored_zone

Json = dict[str, Any]


def pick(given: str, known: Iterable[str], where: object) -> str:
    """The task that is meant: by its name, in any letter case, or by what follows its last dot."""
    names, wanted = list(known), given.strip().lower()
    if given in names:
        return given
    found = [name for name in names if wanted in (name.lower(), name.lower().rpartition(".")[2])]
    if len(found) == 1:
        return found[0]
    if found:
        some = join_words(map(quoted, sorted(found)[:10]), "or")
        more = f", or {len(found) - 10:,} more" if len(found) > 10 else ""
        raise NotFound(
            f"{quoted(given)} is ambiguous: it could be {some}{more}; give the full name"
        )
    hint = did_you_mean(given, names) or " `nexrun schedule:list` shows the names."
    raise NotFound(f"there is no task {quoted(given)} in {where}.{hint}")


def row_as_json(row: RunRow) -> Json:
    zone = stored_zone(row.zone)
    return {
        "id": row.id,
        "task": row.task,
        "key": row.key,
        "scheduled_for": iso(row.slot, zone),
        "started_at": iso(row.started, zone),
        "finished_at": iso(row.finished if row.started else None, zone),
        "attempt": row.attempt,
        "outcome": row.outcome,
        "reason": row.reason,
        "waiting": row.waiting,
        "host": row.host,
        "count": row.count,
    }


def run_as_json(row: RunRow, details: Details, arguments: str | None) -> Json:
    zone = stored_zone(row.zone)
    attempts = [
        {key: past.get(key, "") for key in ("attempt", "outcome", "reason", "traceback")}
        | {f"{key}_at": iso(past.get(key), zone) for key in ("started", "finished")}
        for past in details.attempts
    ]
    args, kwargs = json.loads(arguments or "[null, null]")
    more = {"attempts": attempts, "args": args, "kwargs": kwargs}
    return row_as_json(row) | details._asdict() | more


class LedgerAPI:
    """Lives for one transaction. `me` is the asking daemon, which cannot see its own locks."""

    def __init__(
        self, db: Database, state: StateFolder, me: int = 0, tx: WriteTransaction | None = None
    ) -> None:
        self.db = db
        self.where = "the ledger" if me else db.name if db.shared else state
        self.now = int(db.now or time.time() * 1000)
        self._state = state
        self._me = me
        self._tx = tx

    @property
    def host(self) -> str:
        return self._state.host()

    @contextmanager
    def transaction(self) -> Iterator[WriteTransaction]:
        """For what opens or ends runs. Outside a daemon's write, this stands in for one."""
        if self._tx is not None:
            yield self._tx
            return
        from nexrun.ledger import pipelines  # reading needs none of it

        yield (tx := WriteTransaction(self.db, Node(NOBODY, self.host, "", 0, "", 0), self.now))
        pipelines.settle(tx)
        tx.close()

    def task(self, given: str) -> str:
        if given.isprintable() and queries.keys_of(self.db, given):
            return given
        return pick(given, queries.names(self.db), self.where)

    def zone(self, task: str | None) -> tzinfo:
        name = queries.zone_of(self.db, None if task == EVERY_TASK else task)
        return machine_zone() if name is None else stored_zone(name)

    def moment(self, text: str, task: str | None, *, past: bool, end_of_day: bool = False) -> int:
        try:
            return parse_relative(text, self.zone(task), self.now, past=past, end_of_day=end_of_day)
        except ValueError as error:
            if (number := text.strip()).isdecimal() and len(number) < 4:
                raise Refused(f"{number} needs a unit, as in {number}m or {number}h") from None
            raise Refused(str(error)) from None

    def daemons(self) -> list[Node]:
        """Those that are alive, on all hosts."""
        listed = nodes.not_stopped(self.db)
        if not listed:
            return []
        lock_domain, locks = nodes.lock_domain_of(self._state), self._state.locks
        return [
            node
            for node in listed
            if node.id == self._me or nodes.is_alive(self.db, node, lock_domain, locks, self.now)
        ]

    def with_states(self, rows: list[RunRow]) -> list[RunRow]:
        """Say which runs wait, and show a dead daemon's as the next daemon will record them."""
        if not (running := [row.id for row in rows if row.outcome == "running"]):
            return rows
        alive, reasons = {node.id for node in self.daemons()}, waits.reasons(self.db, running)
        orphans = {r.id for r in rows if r.outcome == "running" and r.daemon not in alive}
        retried = waits.to_be_retried(self.db) if orphans - reasons.keys() else set()

        def with_state(row: RunRow) -> RunRow:
            if row.id in reasons:
                return row._replace(waiting=reasons[row.id])
            if row.id not in orphans:
                return row
            if row.id in retried:
                return row._replace(waiting=f"for attempt {row.attempt + 1}, since {nodes.DIED}")
            return row._replace(outcome="interrupted", reason=nodes.DIED)

        return list(map(with_state, rows))

    def history(
        self, task: str | None, limit: int, failed: bool = False, since: int | None = None
    ) -> list[RunRow]:
        keys = None if task is None else queries.keys_of(self.db, task)
        rows = queries.newest(self.db, keys, limit, failed)
        if failed:
            cut = (
                row
                for row in self.with_states(queries.running(self.db))
                if task in (None, row.task)
            )
            rows = sorted([*rows, *(row for row in cut if row.outcome != "running")])[::-1]
        recent = [row for row in rows if max(row.started or 0, row.last_slot) >= (since or 0)]
        return self.with_states(recent[:limit])

    def running(self, task: str | None = None) -> list[RunRow]:
        rows = self.with_states(queries.running(self.db))
        started = (row for row in rows if (row.started or 0) <= self.now)
        return [row for row in started if row.outcome == "running" and task in (None, row.task)]

    def run(self, target: str) -> RunRow:
        """A run by its id, or a task's latest."""
        if target.isascii() and target.isdigit():
            if (row := queries.row(self.db, int(target[:30]))) is None:
                from nexrun.ledger import backfills

                if one := backfills.get(self.db, int(target[:30])):
                    raise NotFound(f"{one.id} is not a run, but a backfill of {quoted(one.task)}")
                raise NotFound(
                    f"there is no run {target[:30]} in {self.where}; it may have been pruned"
                )
        else:
            task = self.task(target)
            if (row := queries.latest_run(self.db, queries.keys_of(self.db, task))) is None:
                raise NotFound(
                    f"{quoted(task)} has no run in {self.where}; try nexrun schedule:why"
                )
        return self.with_states([row])[0]

    def logs(self, target: str) -> Json:
        row = self.run(target)
        return run_as_json(row, queries.details(self.db, row.id), queries.arguments(self.db, row))

    def pauses(self) -> dict[str, Pause]:
        found = controls.pauses(self.db).items()
        return {task: pause for task, pause in found if pause.end > self.now}

    def pause(
        self, task: str | None, seconds: float | None, reason: str, end: str | None = None
    ) -> str:
        """Needs a writing transaction, as does `resume`. Both answer in a sentence."""
        until = None if seconds is None else self.now + round(seconds * 1000)
        if end is not None:
            if seconds is not None:
                raise Refused("give how long the pause lasts, or when it ends, not both")
            if (until := self.moment(end, task, past=False)) <= self.now:
                raise Refused(f"{quoted(end)} is past; give a time that is still to come")
        pause = Pause(task or EVERY_TASK, self.now, until, " ".join(reason.split())[:500])
        controls.pause(self.db, pause)
        return f"{task or 'Every task'} is {pause.describe(self.zone(task))}"

    def resume(self, task: str | None) -> str:
        was_paused = (task or EVERY_TASK) in self.pauses()
        controls.resume(self.db, task or EVERY_TASK)
        left = self.pauses()
        text = f"{task or 'The schedule'} {'is resumed' if was_paused else 'was not paused'}"
        if task is not None and EVERY_TASK in left:
            return f"{text}, but the pause of all tasks still holds"
        if task is None and left:
            return f"{text}; still paused by name: {', '.join(sorted(left)[:20])}"
        return text

    def missing_tasks(self, tasks: Iterable[str]) -> list[str]:
        """Warnings about paused or running tasks that are not among these."""
        known = {*tasks, EVERY_TASK}
        states = {row.task: "running" for row in self.running()} | dict.fromkeys(
            self.pauses(), "paused"
        )
        return [
            f"the {state} task {quoted(name)} is not in this code; if it was renamed, "
            "its history and pause stay with the old name"
            for name, state in states.items()
            if name not in known
        ]
