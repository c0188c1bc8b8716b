"""Alerts are stored, delivered through restarts, damped, and brought up again."""

from datetime import UTC, datetime
from functools import partial

import pytest

from nexrun.ledger import queries
from nexrun.scheduler import membership
from tests.ledger.writing import DAY, HOUR
from tests.scheduler.rig import START, Rig

SOON = datetime.fromtimestamp(START / 1000 + 1, UTC)


@pytest.fixture
def rigs(tmp_path, monkeypatch):
    monkeypatch.setattr(membership, "_IDLE_TICK_SECONDS", 600)  # days pass here

    def make(define, **options):
        rig = Rig(tmp_path, define, **options)
        rig.receivers = {"mail": [], "chat": []}
        return rig

    return make


def always(run):
    return True


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_an_alert_outlasts_its_daemon_and_its_receivers_outage(rigs, end):
    rig = rigs(lambda task: task("job", fails=always).every("1m"))
    rig.refusing = {"mail"}
    daemon = rig.serve()
    rig.advance(300)
    getattr(daemon, end)()
    rig.serve()
    rig.advance(300)
    assert (rig.titles("mail"), rig.titles("chat")) == ([], ["job is failing"])
    rig.refusing.clear()
    rig.advance(130)
    assert rig.titles("mail") == rig.titles("chat") == ["job is failing"]
    assert "could not be delivered for" in rig.receivers["mail"][0][1].body


def test_an_alert_for_a_wrong_url_goes_to_the_corrected_one(rigs):
    rig = rigs(lambda task: task("job", fails=always).once_at(SOON))
    rig.receivers, rig.refusing = {"typo": []}, {"typo"}
    daemon = rig.serve()
    rig.advance(3)
    daemon.stop()
    rig.receivers = {"mail": []}
    rig.serve()
    rig.advance(35)
    assert rig.titles() == ["job is failing"] and not rig.db.query("SELECT 1 FROM alerts")


def test_another_host_delivers_what_a_dead_one_could_not(rigs):
    rig = rigs(lambda task: task("job", fails=always).once_at(SOON), shared=True)
    rig.refusing = {"mail"}
    first = rig.serve("one")
    rig.advance(3)
    first.kill()
    rig.refusing.clear()
    rig.serve("two")
    rig.advance(100)
    assert rig.titles() == ["job is failing"]


@pytest.mark.slow
def test_trouble_comes_up_once_a_day_and_an_alert_expires(rigs):
    rig = rigs(lambda task: task("job", fails=always).every("1h"))
    rig.refusing = {"chat"}
    rig.serve()
    rig.advance(50 * 3600)
    assert rig.titles() == ["job is failing"] * 3
    assert "reminder: it has not recovered, for 2d" in rig.receivers["mail"][2][1].body
    assert rig.db.value("SELECT count(*) FROM alerts") == 1


def test_a_task_that_flaps_sends_one_message_for_15_minutes(rigs):
    rig = rigs(lambda task: task("job", fails=lambda run: run.scheduled_for.minute % 2).every("1m"))
    daemon = rig.serve()
    rig.advance(8 * 60 + 5)
    daemon.stop()
    rig.serve()
    rig.advance(8 * 60)
    assert rig.titles() == ["job is failing", "job has recovered"]
    rig.advance(100)
    assert rig.titles()[2:] == ["job is failing"]
    assert "got worse 8 times, and recovered 7 times" in rig.receivers["mail"][2][1].body


def test_a_ledger_that_flaps_is_damped_too(rigs):
    rig = rigs(lambda task: task("job").every("5s"))
    daemon = rig.serve()
    for fault in ("down", None) * 4:
        daemon.db.fault = fault
        rig.advance(10)
    assert rig.titles() == ["the ledger is down", "the ledger is back"]
    rig.advance(900)
    assert rig.titles()[2:] == ["the ledger is back"]
    assert "got worse 3 times, and recovered 3 times" in rig.receivers["mail"][2][1].body


def test_a_clock_that_is_set_back_is_trouble_with_a_cause(rigs):
    rig = rigs(lambda task: task("job").every("1m"))
    rig.serve()
    rig.advance(3600)
    rig.clock.step(-HOUR / 2)
    rig.advance(120)
    assert queries.troubles(rig.db) == {"job": "overdue"}
    assert "the clock was set back" in rig.receivers["mail"][0][1].body
    rig.advance(1800)
    assert rig.titles() == ["job is overdue", "job has recovered"]


def test_what_a_host_without_receivers_decides_is_sent_by_one_that_has_some(rigs):
    rig = rigs(lambda task: task("job", fails=always).once_at(SOON), shared=True)
    receivers, rig.receivers = rig.receivers, {}
    rig.serve("silent")
    rig.advance(3)
    rig.receivers = receivers
    rig.serve("two")
    rig.advance(35)
    assert rig.titles() == ["job is failing"]


def test_what_can_never_run_again_stops_counting_and_is_pruned_in_time(rigs, capfd):
    def define(both, task):
        task("finished", fails=always).once_at(SOON)
        task("yearly", fails=always).cron("1 8 15 1 *")
        if both:
            task("removed", fails=always).every("1m")

    rig = rigs(partial(define, True))
    daemon = rig.serve()
    rig.advance(90)
    rig.define = partial(define, False)
    daemon.start_worker()
    rig.advance(700)
    assert len(queries.troubles(rig.db)) == 3
    for days, names in ((1.1, 3), (90, 2)):
        rig.clock.step(days * DAY)
        rig.advance(700)
        assert list(queries.troubles(rig.db)) == ["yearly"] and len(queries.names(rig.db)) == names
    assert "could not be pruned" not in capfd.readouterr().err
