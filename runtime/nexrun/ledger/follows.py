"""Which tasks follow which. It is stored, since whoever ends a run may not have its followers."""

import secrets
from collections.abc import Collection, Iterable
from weakref import WeakKeyDictionary

from nexrun.ledger.database import Database, Row
from nexrun.ledger.transaction import WriteTransaction
from nexrun.tasks.pipelines import reachable
from nexrun.triggers.trigger import Follows, Untimed

_EDGES = """
    SELECT task, parent, shift, parent_shift, per_run, child.name, tasks.name, child.scope
    FROM follows CROSS JOIN tasks child CROSS JOIN tasks
    WHERE child.id = task AND tasks.id = parent ORDER BY task, parent"""
_KEYS = """
    SELECT tasks.name, id FROM v CROSS JOIN tasks WHERE tasks.name = v.name AND scope = ''"""


class Graph:
    """Tasks are known by their keys."""

    def __init__(self, edges: Iterable[Row] = ()) -> None:
        self.followers: dict[int, list[int]] = {}
        self.parents: dict[int, list[int]] = {}
        self.names: dict[int, str] = {}
        self.shifts: dict[int, int] = {}
        self.per_run: set[int] = set()
        """Followers whose root has no slots, so that they have a step for each of its runs."""
        self.hosts: dict[int, str] = {}
        """Of the followers that are `on_every_server`."""
        for task, parent, shift, parent_shift, per_run, name, parent_name, host in edges:
            self.followers.setdefault(parent, []).append(task)
            self.parents.setdefault(task, []).append(parent)
            self.names |= {task: name, parent: parent_name}
            self.shifts |= {task: shift, parent: parent_shift}
            self.per_run.update([task] if per_run else [])
            self.hosts |= {task: host} if host else {}

    def offset(self, task: int, other: int) -> int:
        """From a slot of the task to the other's matching slot. Only `spread` makes one."""
        return self.shifts.get(other, 0) - self.shifts.get(task, 0)

    def downstream(self, task: int) -> list[int]:
        """The task, its followers, theirs and so on."""
        return reachable(task, self.followers)

    def with_parents(self, tasks: Collection[int]) -> set[int]:
        return {*tasks, *(parent for task in tasks for parent in self.parents.get(task, ()))}


_cached: WeakKeyDictionary[Database, tuple[int, Graph]] = WeakKeyDictionary()


def read(db: Database) -> Graph:
    return Graph(db.query(_EDGES) if db.format != 1 else ())


def graph(tx: WriteTransaction) -> Graph:
    if (cached := _cached.get(tx.db)) is None or cached[0] != tx.pipelines_version:
        cached = _cached[tx.db] = tx.pipelines_version, Graph(tx.db.query(_EDGES))
    return cached[1]


def save(tx: WriteTransaction) -> list[int]:
    """For the tasks that the transaction has put in force, once they all have their keys.

    Returns those that had several parents, and now have others.
    """
    if not tx.in_force:
        return []
    old = graph(tx)
    new = {key: trigger for key, trigger in tx.in_force.items() if isinstance(trigger, Follows)}
    names = {(name,) for trigger in new.values() for name in trigger.names}
    keys: dict[str, int] = dict(tx.db.execute_with_rows("name", _KEYS, list(names)))
    edges = [
        (key, keys[name], max(trigger.shifts), shift, int(isinstance(trigger.root, Untimed)))
        for key, trigger in new.items()
        for name, shift in zip(trigger.names, trigger.shifts, strict=True)
        if name in keys
    ]
    if changed := new.keys() | (tx.in_force.keys() & old.parents.keys()):
        remove(tx, changed)
        columns = "task parent shift parent_shift per_run"
        tx.db.execute_with_rows(columns, "INSERT INTO follows SELECT * FROM v", edges)
    parents = graph(tx).parents
    return [
        key
        for key in changed
        if len(was := old.parents.get(key, [])) > 1 and was != parents.get(key)
    ]


def remove(tx: WriteTransaction, followers: Collection[int]) -> None:
    sql = "DELETE FROM follows WHERE task IN (SELECT id FROM v)"
    tx.db.execute_with_rows("id", sql, [(key,) for key in followers])
    new_version(tx)


def new_version(tx: WriteTransaction) -> None:
    """A random one, since a count that was rolled back could come again with other content."""
    tx.pipelines_version = 1 + secrets.randbits(62)
    tx.db.query("UPDATE meta SET pipelines = ?", tx.pipelines_version)
