"""Random stores, replacements and cancels, through crashes, stops, reloads and outages."""

from collections import defaultdict
from contextlib import contextmanager
from itertools import count

import pytest

from nexrun import Client, current_run
from nexrun.client.store import Connections, LedgerStore
from nexrun.ledger import controls, models
from nexrun.ledger.models import Pause
from tests.scheduler.rig import Rig

TASKS = {
    "plain": lambda task: task.max_copies(3),
    "alone": lambda task: task.without_overlapping(),
    "retried": lambda task: task.retry(2, backoff=1).max_copies(2),
    "locked": lambda task: task.lock("l").retry(1, backoff=0.5),
}


class RigLedger(Connections):
    def __init__(self, rig, daemons):
        self._rig, self._daemons = rig, daemons

    @contextmanager
    def use(self):
        yield self._rig.db

    def wake(self, due):
        for daemon in self._daemons.values():
            if not self._rig.shared or self._rig.random.random() < 0.8:  # a NOTIFY may be lost
                daemon.scheduler.entries.on_stored(due)

    def sleep(self, seconds):
        self._rig.advance(seconds)

    def monotonic(self):
        return self._rig.clock.monotonic()

    def close(self):
        pass


def disturb(rig, daemons):
    choose = rig.random.choice
    daemon = daemons[choose(list(daemons))]
    event = choose(
        ["kill", "stop", "reload", "workers", "pause", "down", "loses answers", *[None] * 3]
    )
    if event in ("kill", "stop"):
        daemon.kill() if event == "kill" else daemon.stop(choose([0, 3]))
        rig.advance(choose([0, 0.3, 14]))
        daemons[daemon.host] = rig.serve(daemon.host)
    elif event in ("reload", "workers"):
        if event == "workers":
            daemon.kill_workers()
            rig.advance(choose([0, 1]))
        daemon.start_worker()
    elif event == "pause":
        now = int(rig.clock.wall())
        with rig.db.transaction():
            controls.pause(rig.db, Pause("*", now, now + 2000, ""))
    else:
        daemon.db.fault = event


@pytest.mark.parametrize("shared", [False, True], ids=["one host", "fleet"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 60))]
)
def test_none_is_doubled_lost_or_run_after_its_cancel(tmp_path, monkeypatch, capfd, seed, shared):
    monkeypatch.setattr(models, "LEASE_SECONDS", 12)
    starts, serials = defaultdict(list), count()

    def job(serial):
        run = current_run()
        starts[serial].append((run.scheduled_for, run.attempt, rig.clock.wall()))
        run.sleep(serial % 4 * 0.2)
        assert (serial + run.attempt) % 3

    def define(task):
        for name, options in TASKS.items():
            options(task.args[0].call(job).name(name).on_demand())

    rig = Rig(tmp_path, define, shared, seed)
    daemons = {host: rig.serve(host) for host in (["one", "two", "three"] if shared else ["one"])}
    client, choose = (
        Client._over(LedgerStore(RigLedger(rig, daemons)), rig.clock.wall),
        rig.random.choice,
    )
    of_key, repeating, superseded, cancelled = defaultdict(list), set(), set(), {}
    for _ in range(25):
        disturb(rig, daemons)
        for _ in range(20):
            task, key = choose(list(TASKS)), choose("abcdefgh")
            serial = next(serials)
            superseded.update(of_key[task, key])
            if serial % 4 == 3:
                if client.cancel(task, key):
                    for old in of_key[task, key]:
                        cancelled.setdefault(old, rig.clock.wall())
            else:
                when = choose([{}, {"delay": 0.02}, {"delay": 0.5}, {"every": 1 + serial / 1000}])
                key = key if "every" in when or serial % 2 else f"only-{serial}"
                client.schedule(task, key=key, args=[serial], **when)
                of_key[task, key].append(serial)
                repeating.update([serial] if "every" in when else [])
            rig.advance(choose([0, 0.005, 0.02, 0.3]))
    for daemon in daemons.values():
        daemon.db.fault = None
    for entry in list(client.list()):
        if entry.args[0] in repeating:
            assert client.cancel(entry.task, entry.key)
    rig.advance(150)

    rows = defaultdict(list)
    sql = "SELECT arguments, outcome, reason FROM entry_runs JOIN runs ON id = run"
    for arguments, *result in rig.db.query(sql):
        rows[int(arguments[2:-5])].append(result)
    for (task, _), its_serials in of_key.items():
        for serial in its_serials:
            attempts = [start[:2] for start in starts[serial]]
            assert len(attempts) == len(set(attempts))
            assert all(at <= cancelled.get(serial, at) for *_, at in starts[serial])
            assert all(at >= slot.timestamp() * 1000 for slot, _, at in starts[serial])
            if serial not in repeating | superseded:
                [(outcome, reason)] = rows[serial]
                assert outcome in ("succeeded", "failed", "interrupted"), reason
                assert attempts or outcome == "interrupted"
                assert outcome != "interrupted" or task in ("plain", "alone") or len(attempts) > 0
    assert cancelled and len(starts) > 100 and not list(client.list())
    assert not any(
        rig.db.query(f"SELECT 1 FROM {table}") for table in ("waits", "locks", "cancels")
    )
    assert "a bug in nexrun" not in capfd.readouterr().err
