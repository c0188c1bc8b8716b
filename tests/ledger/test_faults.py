"""Crashes, outages and lost answers, at moments that real processes would seldom hit."""

import gc
from datetime import UTC, datetime
from functools import partial

import pytest

from nexrun.ledger import blind, mark
from nexrun.runners.run import Run
from nexrun.system.state import StateFolder
from tests.ledger.books import DAY
from tests.ledger.rig import START, Rig

SOON = datetime.fromtimestamp(START / 1000 + 5, UTC)


@pytest.fixture
def rigs(tmp_path, monkeypatch):
    return partial(Rig, tmp_path, monkeypatch)


def every_second(task):
    task("tick").every_second()


def once(task):
    task("once").once_at(SOON)


def outcomes(rig, *task):
    return {line.outcome for line in rig.lines(*task)}


def mixed(task):
    task("fast").every("250ms")
    task("alone", takes=1.7).every_second().without_overlapping()
    task("retried", takes=0.8).every("2s").retry(2)
    task("each").every("2s").catch_up("20s", every=True)
    task("local").every("500ms").on_every_server()


@pytest.mark.parametrize("shared", [False, True], ids=["one host", "fleet"])
@pytest.mark.parametrize("seed", range(6))
def test_every_slot_is_accounted_for_whatever_fails(rigs, seed, shared):
    rig = rigs(mixed, shared, seed)
    choose, hosts = rig.random.choice, ["one", "two", "three"] if shared else ["one"]
    daemons = {host: rig.serve(host) for host in hosts}
    for _ in range(25):
        daemon = daemons[choose(hosts)]
        event = choose(["kill", "reload", "down", "loses answers", None, None])
        if event == "kill":
            daemon.kill()
            rig.advance(choose([0, 0.3, 14]))
            daemons[daemon.host] = rig.serve(daemon.host, choose([None, None, "down"]))
        elif event == "reload":
            successor = rig.serve(daemon.host)
            daemon.line.fault = choose([daemon.line.fault, "down"])
            rig.advance(3.5)
            if successor.error:
                successor.kill()
            else:
                daemon.engine.retire()
                daemon.line.fault, daemons[daemon.host] = None, successor
        else:
            daemon.line.fault = event
        rig.advance(rig.random.expovariate(0.5))
    for daemon in daemons.values():
        daemon.line.fault = None
    rig.advance(35)
    for daemon in daemons.values():
        daemon.engine.retire()
    rig.advance(3)
    for task in ("fast", "alone", "retried", "each"):
        rig.audit(daemon, task)
        assert max(rig.slots(task)) > rig.clock.wall() - 6000
    for host in hosts:
        rig.audit(daemon, "local", host * shared)
    assert rig.most_inside["alone", ""] == 1


def test_runs_without_the_ledger_are_recorded_when_it_is_back(rigs):
    rig = rigs(every_second)
    daemon = rig.serve()
    daemon.line.fault = "down"
    rig.advance(10.4)
    assert len(rig.slots("tick")) == 10 and rig.lines("tick") == []
    daemon.line.fault = None
    rig.advance(2)
    assert [line.outcome for line in rig.lines("tick")] == ["succeeded"] * 12
    assert daemon.mark.read() is None


def test_a_long_outage_holds_a_bounded_number_of_runs(rigs, monkeypatch):
    monkeypatch.setattr(blind, "_MOST_RUNS", 20)
    rig = rigs(every_second)
    daemon = rig.serve()
    daemon.line.fault = "down"
    rig.advance(200.4)
    gc.collect()
    held = [o for o in gc.get_objects() if type(o) is Run and o.executor is daemon.engine.executor]
    assert len(rig.slots("tick")) == 200 and len(held) < 25
    daemon.line.fault = None
    rig.advance(3)
    rig.audit(daemon, "tick")
    assert [line.outcome for line in rig.lines("tick")][19:21] == ["succeeded", "interrupted"]


@pytest.mark.parametrize("late", [False, True], ids=["in the code", "added later"])
def test_a_crash_without_the_ledger_repeats_nothing(rigs, late):
    rig = rigs(once)
    daemon = rig.serve()
    daemon.line.fault = "down"
    rig.advance(6)
    daemon.kill()
    rig.define = every_second if late else once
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
    daemon.line.fault = None
    rig.advance(2)
    assert len(rig.slots("once")) == 1 and outcomes(rig, "once") == {"succeeded"}


def test_a_once_at_that_a_start_without_the_ledger_held_back_runs_later(rigs):
    rig = rigs(once)
    rig.advance(6)
    daemon = rig.serve(fault="down")
    daemon.line.fault = None
    rig.advance(2)
    assert len(rig.slots("once")) == 1


def test_a_fleets_at_start_task_waits_for_the_ledger(rigs):
    rig = rigs(lambda task: task("warm").at_start(), shared=True)
    daemon = rig.serve(fault="down")
    for fault, runs in (("down", 0), (None, 1), ("down", 1), (None, 1)):
        daemon.line.fault = fault
        rig.advance(3)
        assert len(rig.slots("warm")) == runs


def test_during_a_reload_the_old_worker_does_not_go_on_without_the_ledger(rigs):
    rig = rigs(every_second)
    old, new = rig.serve(), rig.serve()
    old.line.fault = "down"
    rig.advance(5)
    rig.audit(new, "tick")
    old.engine.retire()
    rig.advance(3)
    new.line.fault = "down"
    rig.advance(5)
    assert len(rig.slots("tick")) == len(set(rig.slots("tick"))) == 13


def test_a_reload_is_refused_while_the_old_worker_has_unrecorded_runs(rigs):
    rig = rigs(every_second)
    rig.serve().line.fault = "down"
    rig.advance(2)
    new = rig.serve()
    rig.advance(4)
    assert "cannot write to the ledger" in str(new.error)
    assert len(rig.slots("tick")) == len(set(rig.slots("tick"))) == 6


def test_after_a_power_cut_the_mark_reaches_to_its_horizon(tmp_path, monkeypatch):
    state = StateFolder(str(tmp_path))
    written = mark.Mark(state)
    for slot in (5000, 6000):
        written.extend(slot)
    assert mark.Mark(state).read() == (4999, 6000)
    monkeypatch.setattr(mark, "boot_id", lambda: "the next boot")
    assert mark.Mark(state).read() == (4999, 15_000)


def test_the_survivors_take_the_very_next_slot_and_a_lock_within_15_seconds(rigs):
    def define(task):
        every_second(task)
        task("long", takes=1000).every_second().without_overlapping()

    rig = rigs(define, shared=True)
    daemons = {host: rig.serve(host) for host in ("one", "two", "three")}
    rig.advance(30.2)
    assert {host for _, _, host in rig.started["tick", ""]} == set(daemons)
    [(_, _, holder)] = rig.started["long", ""]
    daemons[holder].kill()
    rig.advance(15)
    assert outcomes(rig, "tick") == {"succeeded"} and len(rig.slots("tick")) == 45
    assert len(rig.started["long", ""]) == 2


def test_a_host_that_is_cut_off_lets_go_before_another_takes_the_lock(rigs):
    def define(task):
        task("long", takes=1000).every_second().lock("db")
        task("local").every_second().on_every_server()

    rig = rigs(define, shared=True)
    cut = rig.serve("cut")
    rig.advance(2.3)
    rig.serve("other")
    cut.line.fault = "down"
    rig.advance(20)
    assert [host for _, _, host in rig.started["long", ""]] == ["cut", "other"]
    assert rig.most_inside["long", ""] == 1 and len(rig.slots("local", "cut")) == 22
    cut.line.fault = None
    rig.advance(2)
    assert rig.lines("long")[0].outcome == "cancelled"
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
    assert len(rig.slots("long")) == 1 and rig.lines("long")[0].outcome == "running"
