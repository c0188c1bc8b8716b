"""Pipelines and a backfill, through crashes, stops, reloads and outages."""

from collections import Counter

import pytest

from nexrun.ledger import models
from tests.entries.test_faults import disturb
from tests.ledger.writing import slots_in
from tests.pipelines.helpers import progress, start_backfill
from tests.scheduler.rig import START, Rig

PARENTS = {
    "load": ["extract"],
    "rates": ["extract"],
    "report": ["load", "rates"],
    "mail": ["report", "other"],
}
PERIOD = 2000


def define(task):
    def sometimes(run):
        return (run.scheduled_for.second // 2 + len(run.task)) % 11 == 0 and run.attempt == 1

    for root in ("extract", "other"):
        task(root, 0.1, sometimes).every("2s").until("2027-01-15 08:00:40")
    task("load", 2.5, sometimes).follows("extract").retry(1, backoff=0.5)  # into the next slot
    task("rates", 0.3).follows("extract").without_overlapping()
    task("report", 0, sometimes).follows("load", "rates").lock("l")
    task("mail").follows("report", "other")


def check(rig, daemon, first):
    """Each slot of each step has one row, and ran only if all before it had succeeded."""
    trigger = daemon.app.tasks["extract"].trigger
    rows = {name: rig.rows(name) for name in ("extract", "other", *PARENTS)}
    succeeded = {n: {r.slot for r in its if r.outcome == "succeeded"} for n, its in rows.items()}
    slots = list(trigger.slots(first - 1))
    for name in ("extract", *PARENTS):
        assert set(Counter(start[:2] for start in rig.started[name, ""]).values()) <= {1}
        assert set(slots_in(rows[name], trigger)) >= set(slots), name
    for name, parents in PARENTS.items():
        due = set.intersection(*(succeeded[parent] for parent in parents))
        ran = Counter(row.slot for row in rows[name] if row.outcome != "skipped")
        assert ran == Counter(due), name
        assert set(rig.slots(name)) <= due and "running" not in {r.outcome for r in rows[name]}
        skipped = slots_in([row for row in rows[name] if row.outcome == "skipped"], trigger)
        assert set(skipped.values()) <= {1}, name
    assert succeeded["report"]
    for table in ("queued_steps", "joins WHERE waits = 1", "waits", "locks", "backfill_slots"):
        assert not rig.db.query(f"SELECT 1 FROM {table}"), table


@pytest.mark.parametrize("shared", [False, True], ids=["one host", "fleet"])
@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 80))]
)
def test_each_step_runs_once_for_each_slot(tmp_path, monkeypatch, capfd, seed, shared):
    monkeypatch.setattr(models, "LEASE_SECONDS", 12)
    rig = Rig(tmp_path, define, shared, seed)
    daemons = {host: rig.serve(host) for host in (["one", "two", "three"] if shared else ["one"])}
    rig.advance(5)
    id = start_backfill(rig, daemons["one"], "extract", first := START - 5 * PERIOD, START)
    while rig.clock.wall() < START + 45_000:
        disturb(rig, daemons)
        rig.advance(rig.random.uniform(0, 3))
        for daemon in daemons.values():
            daemon.db.fault = rig.random.choice([None, daemon.db.fault])
    for daemon in daemons.values():
        daemon.db.fault = None
    rig.advance(90)
    check(rig, daemons["one"], first)
    assert progress(rig, id)[1:3] == [6, 6]
    assert "a bug in nexrun" not in capfd.readouterr().err


@pytest.mark.parametrize("shared", [False, True], ids=["one host", "fleet"])
@pytest.mark.parametrize("heard", [False, True], ids=["unheard", "heard"])
def test_a_crash_after_each_commit(tmp_path, shared, heard):
    """With `retry`, every step gets to succeed; and none is begun again once it has."""

    def retried(task):
        task("extract", 0.1).once_at("2027-01-15 08:00:01").retry(1)
        for name in ("load", "rates", "report"):
            task(name, 0.1).follows(PARENTS[name]).retry(1)

    for point in range(1, 100):
        rig = Rig(tmp_path / str(point), retried, shared)
        daemon, commits, check_commit = rig.serve(), [], rig.check_commit
        rig.advance(0.8)

        def crash(daemon=daemon, commits=commits, point=point, rig=rig, check=check_commit):
            check()
            commits.append(None)
            if len(commits) == point:
                rig.clock.call_later(0.016 * heard, daemon.kill)

        rig.check_commit = crash
        rig.advance(1.5)
        if daemon.alive:
            break
        rig.serve()
        rig.advance(5)
        for name in ("extract", "load", "rates", "report"):
            assert [row.outcome for row in rig.rows(name)] == ["succeeded"], (point, name)
            attempts = [attempt for _, attempt, _ in rig.started[name, ""]]
            assert attempts in ([1], [2], [1, 2])
    assert 6 < point < 99
