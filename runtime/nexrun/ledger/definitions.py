"""In a fleet: which hosts have each task, with which schedule, and which schedule is in force.

That is the one introduced last, among those of live hosts. A host introduces a schedule when no
host has had it yet, or when it has itself had another. A task on which hosts disagree is
*contested*: each claim of it is then checked against the fingerprint in `tasks`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from nexrun.ledger.database import Database
from nexrun.ledger.transaction import WriteTransaction

_OF_TASKS = """
    SELECT task, host, fingerprint, introduced FROM v CROSS JOIN definitions WHERE task = v.id"""
_SAVE = """
    INSERT INTO definitions (task, fingerprint, introduced, host) SELECT v.*, ? FROM v WHERE true
    ON CONFLICT (task, host) DO UPDATE
    SET fingerprint = excluded.fingerprint, introduced = excluded.introduced"""
_DELETE = """
    DELETE FROM definitions WHERE (task, host) IN (SELECT id, host FROM v)"""
_SERVING = "SELECT host FROM daemons WHERE stopped IS NULL AND role = 'serve'"


class _Definition(NamedTuple):
    introduced: int
    fingerprint: str


class Disagreements(NamedTuple):
    """By task: the hosts whose schedule is not in force; and the hosts that lack the task."""

    schedules: dict[str, list[str]]
    missing: dict[str, list[str]]


def declare(tx: WriteTransaction, fingerprints: Mapping[int, str]) -> set[int]:
    """This host's schedules, by task. Returns the tasks for which they are not in force."""
    db, me = tx.db, tx.me.host
    known, roles = _read(db, fingerprints), _roles(db)
    saved, outdated, outvoted, contested = [], [], set(), []
    for key, fingerprint in fingerprints.items():
        hosts = known[key]
        same = {host: one for host, one in hosts.items() if one.fingerprint == fingerprint}
        if me not in same:
            latest = max((one.introduced for one in hosts.values()), default=0)
            is_new = me in hosts or not same
            introduced = max(tx.now, latest + 1) if is_new else max(same.values()).introduced
            hosts[me] = _Definition(introduced, fingerprint)
            saved.append((key, fingerprint, introduced))
            outdated += [(key, host) for host in same if host not in roles]
        if _in_force(hosts, roles) not in (fingerprint, None):
            outvoted.add(key)
        if any(host in roles for host in hosts.keys() - same.keys() - {me}):
            contested.append(key)
    db.execute_with_rows("id host", _DELETE, outdated)
    db.execute_with_rows("task fingerprint introduced", _SAVE, saved, me)
    _set_contested(db, contested, 1)
    return outvoted


def rejoin(tx: WriteTransaction) -> None:
    """While this host counted as dead, another schedule may have come into force."""
    tx.db.query(
        """UPDATE tasks SET contested = 1 FROM definitions
            WHERE task = id AND host = ? AND definitions.fingerprint <> tasks.fingerprint""",
        tx.me.host,
    )


def review(tx: WriteTransaction) -> list[str]:
    """Returns the tasks that this host must register again, since its schedule is now the one."""
    db = tx.db
    if not (tasks := db.query("SELECT id, name, fingerprint FROM tasks WHERE contested = 1")):
        return []
    known, roles = _read(db, [key for key, _, _ in tasks]), _roles(db)
    due, settled = [], []
    for key, name, stored in tasks:
        hosts = known[key]
        mine = hosts.get(tx.me.host)
        if mine is not None and stored != mine.fingerprint == _in_force(hosts, roles):
            due.append(name)
        elif all(one.fingerprint == stored for host, one in hosts.items() if host in roles):
            settled.append(key)
    _set_contested(db, settled, 0)
    return due


def keep_only(tx: WriteTransaction, tasks: Collection[tuple[str, str]]) -> None:
    """This host has no tasks but those with these names and scopes."""
    source = "definitions CROSS JOIN tasks WHERE id = task AND host = ?"
    mine = tx.db.query_as_json("id, name, scope", source, tx.me.host)
    withdraw(tx, [key for key, name, scope in mine if (name, scope) not in tasks])


def withdraw(tx: WriteTransaction, keys: Iterable[int]) -> None:
    tx.db.execute_with_rows("id host", _DELETE, [(key, tx.me.host) for key in keys])


def of_other_hosts(tx: WriteTransaction, keys: Collection[int], live: bool = True) -> set[int]:
    """Those of these tasks that another host has; or, unless `live`, had when it was last up."""
    if not (keys and tx.db.shared):
        return set()
    roles, me = _roles(tx.db), tx.me.host
    return {
        key
        for key, hosts in _read(tx.db, keys).items()
        if any(host != me and (host in roles or not live) for host in hosts)
    }


def serving_hosts(db: Database) -> set[str]:
    return {host for (host,) in db.query(_SERVING)}


def disagreements(db: Database) -> Disagreements:
    found, hosts = Disagreements({}, {}), serving_hosts(db)
    if len(hosts) < 2:
        return found
    live = f"definitions d CROSS JOIN tasks WHERE id = task AND host IN ({_SERVING})"
    source = f"{live} AND contested = 1 AND d.fingerprint <> tasks.fingerprint"
    for name, host in sorted(db.query_as_json("name, host", source)):
        found.schedules.setdefault(name, []).append(host)
    having: dict[str, set[str]] = defaultdict(set)
    source = f"{live} AND name IN (SELECT name FROM {live} GROUP BY name HAVING count(*) < ?)"
    for name, host in db.query_as_json("name, host", source, len(hosts)):
        having[name].add(host)
    found.missing.update((name, sorted(hosts - its)) for name, its in sorted(having.items()))
    return found


def _read(db: Database, keys: Iterable[int]) -> dict[int, dict[str, _Definition]]:
    found: dict[int, dict[str, _Definition]] = defaultdict(dict)
    for key, host, fingerprint, introduced in db.execute_with_rows(
        "id", _OF_TASKS, [(key,) for key in keys]
    ):
        found[key][host] = _Definition(introduced, fingerprint)
    return found


def _roles(db: Database) -> dict[str, str]:
    """Of the live hosts: "serve", or "retiring" for one that may still write its last claims."""
    sql = "SELECT host, max(role) FROM daemons WHERE stopped IS NULL AND role <> 'one-off'"
    return dict(db.query(f"{sql} GROUP BY host"))


def _in_force(hosts: Mapping[str, _Definition], roles: Mapping[str, str]) -> str | None:
    serving = [one for host, one in hosts.items() if roles.get(host) == "serve"]
    return max(serving).fingerprint if serving else None


def _set_contested(db: Database, keys: Iterable[int], value: int) -> None:
    sql = "UPDATE tasks SET contested = ? WHERE id IN (SELECT id FROM v)"
    db.execute_with_rows("id", sql, [(key,) for key in keys], value)
