"""Crashes, outages and lost answers, at moments that real processes would seldom hit."""

import gc
from collections import Counter
from datetime import UTC, datetime
from functools import partial

import pytest

from nexrun.scheduler import offline
from nexrun.scheduler.offline import OfflineMarker
from nexrun.scheduler.run import Run
from nexrun.system.state import StateFolder
from tests.ledger.writing import DAY
from tests.scheduler.rig import START, Rig

SOON = datetime.fromtimestamp(START / 1000 + 5, UTC)


@pytest.fixture
def rigs(tmp_path):
    return partial(Rig, tmp_path)


def every_second(task):
    task("tick").every_second()


def once(task):
    task("once").once_at(SOON)


def outcomes(rig, *task):
    return {row.outcome for row in rig.rows(*task)}


def test_runs_without_the_ledger_are_recorded_when_it_is_back(rigs):
    rig = rigs(every_second)
    daemon = rig.serve()
    daemon.db.fault = "down"
    rig.advance(10.4)
    assert len(rig.slots("tick")) == 10 and rig.rows("tick") == []
    daemon.db.fault = None
    rig.advance(2)
    assert [row.outcome for row in rig.rows("tick")] == ["succeeded"] * 12
    assert daemon.marker.read() is None


def test_a_long_outage_holds_a_bounded_number_of_runs(rigs, monkeypatch):
    monkeypatch.setattr(offline, "MAX_RUNS", 20)
    rig = rigs(every_second)
    daemon = rig.serve()
    daemon.db.fault = "down"
    rig.advance(200.4)
    gc.collect()
    task = daemon.scheduler.tasks["tick"]
    held = [o for o in gc.get_objects() if type(o) is Run and o.task is task]
    assert len(rig.slots("tick")) == 200 and len(held) < 25
    daemon.db.fault = None
    rig.advance(3)
    rig.audit(daemon, "tick")
    assert [row.outcome for row in rig.rows("tick")][19:21] == ["succeeded", "interrupted"]


@pytest.mark.parametrize(
    "late", [0, 1, 3], ids=["in the code", "added later", "three starts later"]
)
def test_a_crash_without_the_ledger_repeats_nothing(rigs, late):
    rig = rigs(once)
    daemon = rig.serve()
    daemon.db.fault = "down"
    rig.advance(6)
    daemon.kill()
    rig.define = every_second if late else once
    for _ in range(late - 1):
        rig.serve().stop()
    daemon = rig.serve()
    rig.advance(2)
    if late:
        daemon.add(once)
        rig.advance(2)
    assert len(rig.slots("once")) == 1 and outcomes(rig, "once") == {"interrupted"}


def test_a_start_without_the_ledger_does_not_repeat_a_once_at(rigs):
    rig = rigs(once)
    daemon = rig.serve()
    rig.advance(6)
    daemon.kill()
    daemon = rig.serve(fault="down")
    rig.advance(2)
    daemon.db.fault = None
    rig.advance(2)
    assert len(rig.slots("once")) == 1 and outcomes(rig, "once") == {"succeeded"}


def test_a_once_at_that_a_start_without_the_ledger_held_back_runs_later(rigs):
    rig = rigs(once)
    rig.advance(6)
    daemon = rig.serve(fault="down")
    daemon.db.fault = None
    rig.advance(2)
    assert len(rig.slots("once")) == 1


def test_a_fleets_at_start_task_waits_for_the_ledger(rigs):
    rig = rigs(lambda task: task("warm").at_start(), shared=True)
    daemon = rig.serve(fault="down")
    for fault, runs in (("down", 0), (None, 1), ("down", 1), (None, 1)):
        daemon.db.fault = fault
        rig.advance(3)
        assert len(rig.slots("warm")) == runs


def test_a_reload_works_while_the_ledger_is_offline(rigs):
    rig = rigs(every_second)
    daemon = rig.serve()
    daemon.db.fault = "down"
    rig.advance(2.3)
    rig.define = lambda task: (every_second(task), task("new").every_second())
    daemon.start_worker()
    rig.advance(3)
    daemon.db.fault = None
    rig.advance(2)
    assert [row.outcome for row in rig.rows("tick")] == ["succeeded"] * 7
    assert [row.outcome for row in rig.rows("new")] == ["succeeded"] * 5


def test_a_slow_disk_counts_as_offline_once_and_loses_no_result(rigs):
    rig, heard = rigs(every_second), []
    daemon = rig.serve()
    daemon.scheduler.events.listen(
        lambda event: heard.append(event.kind), "ledger_down", "ledger_up"
    )
    rig.advance(2.3)
    daemon.db.fault = "slow"
    rig.advance(60)
    assert heard == ["ledger_down"] and len(rig.slots("tick")) == 61  # one fell in the first 3 s
    daemon.db.fault = None
    rig.advance(15)
    assert heard == ["ledger_down", "ledger_up"]
    assert Counter(row.outcome for row in rig.rows("tick")) == {"succeeded": 76, "missed": 1}


def test_a_bug_in_a_query_is_not_taken_for_an_outage(rigs, capfd):
    rig, heard = rigs(every_second), []
    daemon = rig.serve()
    daemon.scheduler.events.listen(heard.append, "ledger_down")
    for _ in range(100):
        daemon.scheduler.writer.submit(lambda tx: 1 / 0)
        rig.advance(0.053)
    assert not heard and "a bug in nexrun" in capfd.readouterr().err
    assert [row.outcome for row in rig.rows("tick")] == ["succeeded"] * 5


def test_a_bug_in_an_observer_stops_nothing(rigs, capfd):
    rig = rigs(every_second)
    rig.serve().scheduler.events.listen(lambda _: 1 / 0, "run_finished")
    rig.advance(3.5)
    assert len(rig.rows("tick")) == 3 and "a bug in nexrun" in capfd.readouterr().err


def test_a_ledger_that_flaps_while_slots_are_caught_up_repeats_none(rigs):
    rig = rigs(lambda task: task("each", takes=2).every("10s").catch_up("1h", every=True))
    rig.serve().kill()
    rig.advance(300)
    daemon = rig.serve()
    daemon.scheduler.events.listen(lambda _: setattr(daemon.db, "fault", "down"), "ledger_up")
    for fault, seconds in ((None, 10), ("down", 5), (None, 20)):
        daemon.db.fault = fault
        rig.advance(seconds)
    assert len(set(slots := rig.slots("each"))) == len(slots) > 10


def test_a_dead_worker_costs_only_the_runs_that_were_under_way(rigs):
    def define(task):
        task("fast").every("50ms")
        task("long", takes=9).at_start()
        task("retried", takes=2).at_start().retry(1).without_overlapping()
        task("strict").once_at(SOON).catch_up(0)
        task("lenient").once_at(SOON)

    rig = rigs(define)
    daemon = rig.serve()
    rig.advance(1.395)  # a run of `fast` has been sent ahead
    daemon.kill_workers()
    rig.advance(0.5)
    daemon.start_worker()
    rig.advance(2.9)
    assert outcomes(rig, "fast") <= {"succeeded", "running"}
    assert outcomes(rig, "long") == {"interrupted"}
    assert [(row.outcome, row.attempt) for row in rig.rows("retried")] == [("succeeded", 2)]
    daemon.kill_workers()
    rig.advance(1)
    daemon.start_worker()
    rig.advance(1)
    assert outcomes(rig, "lenient") == {"succeeded"}
    assert [(r.outcome, r.reason) for r in rig.rows("strict")] == [
        ("missed", "the worker was being replaced")
    ]


def test_after_a_power_cut_the_mark_reaches_to_its_horizon(tmp_path, monkeypatch):
    state = StateFolder(str(tmp_path))
    written = OfflineMarker(state)
    for slot in (5000, 6000):
        written.extend(slot)
    assert OfflineMarker(state).read() == (4999, 6000)
    monkeypatch.setattr(offline, "boot_id", lambda: "the next boot")
    assert OfflineMarker(state).read() == (4999, 15_000)


def test_the_survivors_take_the_very_next_slot_and_a_lock_within_a_minute(rigs):
    def define(task):
        every_second(task)
        task("long", takes=1000).every_second().without_overlapping()

    rig = rigs(define, shared=True)
    daemons = {host: rig.serve(host) for host in ("one", "two", "three")}
    rig.advance(30.2)
    assert {host for _, _, host in rig.started["tick", ""]} == set(daemons)
    [(_, _, holder)] = rig.started["long", ""]
    daemons[holder].kill()
    rig.advance(55)
    assert outcomes(rig, "tick") == {"succeeded"} and len(rig.slots("tick")) == 85
    assert len(rig.started["long", ""]) == 2


def test_a_host_that_is_cut_off_lets_go_before_another_takes_the_lock(rigs):
    def define(task):
        task("long", takes=1000).every_second().lock("db")
        task("local").every_second().on_every_server()

    rig = rigs(define, shared=True)
    cut = rig.serve("cut")
    rig.advance(2.3)
    rig.serve("other")
    cut.db.fault = "down"
    rig.advance(60)
    assert [host for _, _, host in rig.started["long", ""]] == ["cut", "other"]
    assert rig.most_inside["long", ""] == 1 and len(rig.slots("local", "cut")) == 62
    cut.db.fault = None
    rig.advance(2)
    assert rig.rows("long")[0].outcome == "interrupted"
    assert outcomes(rig, "local", "cut") == {"succeeded"}


@pytest.mark.parametrize("error", [DAY, -DAY, 2000])
def test_a_fleet_keeps_the_servers_time_when_a_hosts_clock_is_set(rigs, error):
    rig = rigs(every_second, shared=True)
    rig.serve()
    rig.advance(3.4)
    rig.clock.error = error
    rig.advance(5)
    assert rig.slots("tick") == [START + 1000 * second for second in range(1, 9)]


def test_a_step_of_the_servers_clock_ends_no_lease(rigs):
    rig = rigs(lambda task: task("long", takes=1000).every_second().lock("db"), shared=True)
    rig.serve("one"), rig.serve("two")
    rig.advance(10.3)
    rig.clock.step(60_000)
    rig.clock.error = -60_000
    rig.advance(10)
    assert len(rig.slots("long")) == 1 and rig.rows("long")[0].outcome == "running"
