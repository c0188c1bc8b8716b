"""Answers that need only the ledger, so they are the same with or without a daemon."""

import time
from collections.abc import Iterable
from datetime import tzinfo
from typing import Any

from nexrun.errors import NexrunError
from nexrun.ledger import orders, peers, queries
from nexrun.ledger.database import Database
from nexrun.ledger.queries import Line
from nexrun.ledger.values import EVERY_TASK, Pause, Peer
from nexrun.schedule.times import iso
from nexrun.schedule.zones import machine_zone, stored_zone
from nexrun.system.state import StateFolder
from nexrun.text import did_you_mean, listed, quoted

Json = dict[str, Any]


class NotFound(NexrunError):
    """No such task or run."""


def pick(given: str, known: Iterable[str], where: object) -> str:
    """The task that is meant: by its name, in any letter case, or by what follows its last dot."""
    names, wanted = list(known), given.strip().lower()
    if given in names:
        return given
    found = [name for name in names if wanted in (name.lower(), name.lower().rpartition(".")[2])]
    if len(found) == 1:
        return found[0]
    if found:
        some = listed(map(quoted, sorted(found)[:10]), "or")
        more = f", or {len(found) - 10:,} more" if len(found) > 10 else ""
        raise NotFound(
            f"{quoted(given)} is ambiguous: it could be {some}{more}; give the full name"
        )
    mend = did_you_mean(given, names) or " `nexrun schedule:list` shows the names."
    raise NotFound(f"there is no task {quoted(given)} in {where}.{mend}")


def line_as_json(line: Line) -> Json:
    zone = stored_zone(line.zone)
    return {
        "id": line.id,
        "task": line.task,
        "scheduled_for": iso(line.slot, zone),
        "started_at": iso(line.started, zone),
        "finished_at": iso(line.finished if line.started else None, zone),
        "attempt": line.attempt,
        "outcome": line.outcome,
        "reason": line.reason,
        "host": line.host,
        "count": line.count,
    }


class Reports:
    """Lives for one transaction. `me` is the asking daemon, which cannot see its own locks."""

    def __init__(self, db: Database, state: StateFolder, me: int = 0) -> None:
        self.db = db
        self.where = db.name if db.shared else state
        self.now = int(db.now or time.time() * 1000)
        self._state = state
        self._me = me

    def task(self, given: str) -> str:
        if given.isprintable() and queries.keys_of(self.db, given):
            return given
        return pick(given, queries.names(self.db), self.where)

    def zone(self, task: str | None) -> tzinfo:
        name = queries.zone_of(self.db, None if task == EVERY_TASK else task)
        return machine_zone() if name is None else stored_zone(name)

    def daemons(self) -> list[Peer]:
        """Those that are alive, on all hosts."""
        listed = peers.listed_as_up(self.db)
        if not listed:
            return []
        place, locks = peers.place_of(self._state), self._state.locks
        return [
            peer
            for peer in listed
            if peer.id == self._me or peers.is_alive(self.db, peer, place, locks, self.now)
        ]

    def settled(self, lines: list[Line]) -> list[Line]:
        """Show a dead daemon's runs as the next daemon will record them."""
        if all(line.outcome != "running" for line in lines):
            return lines
        alive = {peer.id for peer in self.daemons()}
        return [
            line._replace(outcome="interrupted", reason=peers.DIED)
            if line.outcome == "running" and line.daemon not in alive
            else line
            for line in lines
        ]

    def history(
        self, task: str | None, limit: int, failed: bool = False, since: int | None = None
    ) -> list[Line]:
        keys = None if task is None else queries.keys_of(self.db, task)
        lines = queries.newest(self.db, keys, limit, failed)
        if failed:
            cut = (
                line for line in self.settled(queries.going(self.db)) if task in (None, line.task)
            )
            lines = sorted([*lines, *(line for line in cut if line.outcome != "running")])[::-1]
        recent = [line for line in lines if max(line.started or 0, line.last_slot) >= (since or 0)]
        return self.settled(recent[:limit])

    def going(self, task: str | None = None) -> list[Line]:
        lines = self.settled(queries.going(self.db))
        started = (line for line in lines if (line.started or 0) <= self.now)
        return [line for line in started if line.outcome == "running" and task in (None, line.task)]

    def run(self, target: str) -> Line:
        """A run by its id, or a task's latest."""
        if target.isascii() and target.isdigit():
            if (line := queries.line(self.db, int(target[:30]))) is None:
                raise NotFound(
                    f"there is no run {target[:30]} in {self.where}; it may have been pruned"
                )
        else:
            task = self.task(target)
            if (line := queries.latest_started(self.db, queries.keys_of(self.db, task))) is None:
                raise NotFound(
                    f"{quoted(task)} has no run in {self.where}; try nexrun schedule:why"
                )
        return self.settled([line])[0]

    def logs(self, target: str) -> Json:
        line = self.run(target)
        return line_as_json(line) | queries.details(self.db, line.id)._asdict()

    def targets(self, target: str) -> list[Line]:
        """The runs that `schedule:kill` means."""
        if target.isascii() and target.isdigit():
            if (line := self.run(target)).outcome != "running":
                raise NexrunError(f"run {line.id} is not going: its outcome is {line.outcome}")
            return [line]
        if not (lines := self.going(task := self.task(target))):
            raise NexrunError(f"no run of {quoted(task)} is going, in {self.where}")
        return lines

    def after_kill(self, ids: Iterable[int]) -> list[Json]:
        found = [self.logs(str(id)) for id in ids]
        for run in found:
            run["stack"] = orders.stack_of_killed(self.db, run["id"]) or run["traceback"]
        return found

    def pauses(self) -> dict[str, Pause]:
        found = orders.pauses(self.db).items()
        return {task: pause for task, pause in found if (pause.until or self.now + 1) > self.now}

    def pause(self, task: str | None, seconds: float | None, reason: str) -> str:
        """Needs a writing transaction, as does `resume`. Both answer in a sentence."""
        until = None if seconds is None else self.now + round(seconds * 1000)
        order = Pause(task or EVERY_TASK, self.now, until, " ".join(reason.split())[:500])
        orders.pause(self.db, order)
        return f"{task or 'Every task'} is {order.words(self.zone(task))}"

    def resume(self, task: str | None) -> str:
        was_paused = (task or EVERY_TASK) in self.pauses()
        orders.resume(self.db, task or EVERY_TASK)
        left = self.pauses()
        text = f"{task or 'The schedule'} {'is resumed' if was_paused else 'was not paused'}"
        if task is not None and EVERY_TASK in left:
            return f"{text}, but every task is paused until a bare schedule:resume"
        if task is None and left:
            return f"{text}; still paused by name: {', '.join(sorted(left)[:20])}"
        return text

    def vanished(self, tasks: Iterable[str]) -> list[str]:
        """Warnings about paused or running tasks that are not among these."""
        known = {*tasks, EVERY_TASK}
        states = {line.task: "running" for line in self.going()} | dict.fromkeys(
            self.pauses(), "paused"
        )
        return [
            f"the {state} task {quoted(name)} is not in this code; if it was renamed, "
            "its history and pause stay with the old name"
            for name, state in states.items()
            if name not in known
        ]
