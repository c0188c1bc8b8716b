"""Random stops, crashes, edits, pauses and outages, and the promises that hold through them."""

from collections import Counter
from functools import partial

import pytest

from nexrun.ledger import controls, damping, models
from nexrun.ledger.models import FAILURES, Pause
from tests.scheduler.rig import TRANSITIONS, Rig


def sometimes(run):
    return hash((round(run.scheduled_for.timestamp()), run.attempt)) % 3 == 0


def define(period, task):
    task("fast").every("500ms")
    task("alone", takes=1.7).every_second().without_overlapping()
    task("queued", takes=1.2).every_second().without_overlapping("queue")
    task("retried", takes=0.8, fails=sometimes).every("3s").retry(2, backoff=2).lock("l", wait=9)
    task("picky", takes=0.8, fails=sometimes).every("4s").retry(1, on=AssertionError).lock("l", 2)
    task("each").every("2s").catch_up("20s", every=True)
    task("local", fails=sometimes).every_second().on_every_server().retry(1, backoff=0.5)
    task("edited").every(period)


def disturb(rig, daemons):
    choose = rig.random.choice
    daemon = daemons[choose(list(daemons))]
    faults = ["down", "loses answers", None, None, None] + ["slow"] * (not rig.shared)
    events = ["kill", "stop", "reload", "edit", "kill the workers", "pause", "receiver"]
    if (event := choose(events + faults)) in ("kill", "stop"):
        daemon.kill() if event == "kill" else daemon.stop(choose([0, 0, 3]))
        rig.advance(choose([0, 0.3, 14]))
        rig.define = partial(define, choose(["2s", "3s"]))
        daemons[daemon.host] = rig.serve(daemon.host, choose([None, None, None, "down"]))
    elif event in ("reload", "edit"):
        rig.define = partial(define, choose(["2s", "3s"])) if event == "edit" else rig.define
        daemon.start_worker()
    elif event == "kill the workers":
        daemon.kill_workers()
        rig.advance(choose([0, 0.3, 4]))
        daemon.start_worker()
    elif event == "pause":
        now = int(rig.clock.wall())
        with rig.db.transaction():
            controls.pause(rig.db, Pause(choose(["*", "retried"]), now, now + 3000, ""))
    elif event == "receiver":
        rig.refusing ^= {choose(list(rig.receivers))}
    else:
        daemon.db.fault = event


@pytest.mark.parametrize("shared", [False, True], ids=["one host", "fleet"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 60))]
)
def test_whatever_fails(tmp_path, monkeypatch, capfd, seed, shared):
    monkeypatch.setattr(models, "LEASE_SECONDS", 12)
    monkeypatch.setattr(damping, "QUIET_MS", 10_000)
    rig = Rig(tmp_path, partial(define, "2s"), shared, seed)
    rig.receivers = {"mail": [], "chat": []}
    daemons = {host: rig.serve(host) for host in (["one", "two", "three"] if shared else ["one"])}
    for _ in range(25):
        disturb(rig, daemons)
        rig.advance(rig.random.choice([rig.random.expovariate(0.5)] * 9 + [15]))
    rig.refusing.clear()
    for daemon in daemons.values():
        daemon.db.fault = None
    worsened = list(rig.worsened)
    rig.advance(45)
    for daemon in daemons.values():
        daemon.scheduler.claimer.clear()
    drained = rig.clock.wall()
    rig.advance(130)

    for task in ("fast", "alone", "queued", "retried", "picky", "each"):
        rig.audit(daemon, task)
        assert task == "picky" or max(rig.slots(task)) > drained - 20_000  # it may be locked out
    for host in daemons:
        rig.audit(daemon, "local", host * shared)
    assert rig.most_inside["alone", ""] == rig.most_inside["queued", ""] == 1
    assert not any(rig.db.query(f"SELECT 1 FROM {table}") for table in ("waits", "locks", "alerts"))

    for row in rig.rows("retried"):  # only a crash with no ledger can cost a run its retries
        assert row.outcome not in FAILURES or row.attempt in (0, 3) or "answer" in row.reason, row

    rows = rig.rows("edited")
    assert max(Counter(rig.slots("edited")).values()) == 1
    for slot in range(-(-rows[0].slot // 6000) * 6000, rows[-1].slot, 6000):
        assert sum(row.slot <= slot <= row.last_slot for row in rows) == 1, slot

    assert worsened
    for when, task in worsened:
        for got in rig.receivers.values():
            assert any(at >= when and task in f"{m.title} {m.body}" for at, m in got), task
    assert "a bug in nexrun" not in capfd.readouterr().err


def test_the_transitions_are_read_from_the_docs():
    assert ("released", "waiting") in TRANSITIONS and ("released", "active") not in TRANSITIONS
