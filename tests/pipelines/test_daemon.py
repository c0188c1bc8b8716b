"""Pipelines through the real command line, on both databases."""

import signal
import subprocess
from collections import Counter
from datetime import datetime

import pytest

from nexrun import Client, Schedule
from tests.harness import wait_for

STEPS = ("extract", "load", "rates", "report")
APP = """
    def step():
        run = current_run()
        note(f"{run.task} {run.scheduled_for.isoformat()} {run.attempt} {run.key}")
        if told(f"hold {run.task} {run.scheduled_for.date()}"):
            wait_until_told()
        assert not told(f"break {run.task}")

    @app.schedule
    def tasks(s):
        s.call(step).name("extract").FREQUENCY
        s.call(step).name("load").follows("extract")
        s.call(step).name("rates").follows("extract")
        s.call(step).name("report").follows(*PARENTS)
"""
NIGHTLY = 'daily_at("02:30").timezone("Europe/Berlin").until("2026-12-31")'


@pytest.fixture(params=["sqlite", "postgres"])
def ledger(request):
    return "sqlite" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


def write(site, frequency=NIGHTLY, parents=("load", "rates"), app="App()"):
    site.write(APP.replace("FREQUENCY", frequency).replace("PARENTS", repr(parents)), app)


def started(*sites):
    return [tuple(line.split()) for site in sites for line in site.notes()]


@pytest.mark.slow
def test_a_failed_step_is_explained_and_mended(site, ledger, listen):
    receiver = listen()
    write(site, app=f'App(alerts="json://{receiver.address}")')
    site.tell("break load")
    daemon = site.serve("--ledger", ledger)
    slot = "2026-06-01 02:30"
    assert not site.run("schedule:run", "extract", "--for", slot).stderr.startswith("Note")
    failed = daemon.finished("load")["run"]
    wait_for(lambda: site.history("report") and receiver.got)
    why = site.run("schedule:why", "report", "--at", slot).stdout
    assert f"{slot} skipped: 'load' failed (run {failed})" in why
    assert len(receiver.got) == 1 and "load is failing" in str(receiver.got)
    (site.folder / "break load").unlink()
    site.run("schedule:run", "load", "--for", slot)
    assert daemon.finished("report")["scheduled_for"] == "2026-06-01T02:30:00+02:00"
    assert Counter(task for task, *_ in started(site)) == Counter([*STEPS, "load"])


@pytest.mark.slow
def test_a_run_by_hand_says_when_its_followers_do_not_go_on(site):
    write(site)
    done = site.run("schedule:run", "extract", "--for", "2026-06-01 02:30")
    assert "followers are stored, and run once a daemon is up" in done.stderr
    daemon = site.serve()
    daemon.finished("report")
    assert "takes --for with the slot" in site.run("schedule:run", "extract").stderr
    assert "still to come" in site.run("schedule:run", "extract", "--for", "2090-01-01").stderr
    done = site.run("schedule:run", "extract", "--for", "2026-06-02")
    assert "near are 2026-06-01 02:30 and 2026-06-02 02:30" in done.stderr
    site.tell("hold load 2026-06-03")
    site.run("schedule:run", "extract", "--for", "2026-06-03 02:30")
    wait_for(lambda: len(site.history("load")) == 2)
    assert "is still running" in site.refuses("schedule:run", "load", "--for", "2026-06-03 02:30")


@pytest.mark.slow
def test_a_step_that_follows_an_entry_is_run_again_with_its_key(site):
    write(site, "on_demand()", ["load"])
    site.tell("break load")
    daemon = site.serve()
    at, near = "2026-06-01T10:00:00.250000+09:00", "2026-06-01T10:00+09:00"
    entries = [{"key": key, "at": at, "timezone": "Asia/Tokyo"} for key in "ab"]
    Client(state_dir=site.state).schedule_many("extract", entries)
    wait_for(lambda: len(site.history("report")) == 2)
    (site.folder / "break load").unlink()
    assert "01:00:00.250 'a' or" in site.refuses("schedule:run", "load", "--for", at)
    assert "no run for" in site.refuses("schedule:run", "load", "--for", at, "--key", "c")
    site.run("schedule:run", "load", "--for", near, "--key", "b")
    site.run("schedule:run", "load", "--for", at)
    daemon.finished("report", 2)
    assert [one for one in started(site) if one[0] == "report"] == [
        ("report", at, "1", key) for key in "ba"
    ]


@pytest.mark.slow
def test_a_year_is_filled_once_through_a_kill(site, ledger):
    write(site, parents=["load"], frequency=f"{NIGHTLY}.retry(1)")
    site.tell("hold extract 2026-07-01")
    daemon = site.serve("--ledger", ledger)
    year = "schedule:backfill", "extract", "--from", "2026-01-01", "--to", "2026-12-31"
    task = Schedule().call(print).daily_at("02:30").timezone("Europe/Berlin")
    slots = [slot.isoformat() for slot in task.upcoming(datetime(2026, 1, 1), 365)]
    assert [row["scheduled_for"] for row in site.json(*year, "--dry-run")] == slots
    assert {"2026-03-29T03:00:00+02:00", "2026-10-25T02:30:00+02:00"} <= set(slots)

    with site.popen(*year, stderr=subprocess.PIPE, text=True) as command:
        wait_for(lambda: ("extract", slots[181], "1", "None") in started(site), 120)
        command.send_signal(signal.SIGINT)
        assert "goes on in the daemon" in command.communicate()[1]
    [state] = site.json("status")["backfills"]
    assert (state["done"], state["slots"]) == (181, 365)
    other = "schedule:backfill", "extract", "--from", "2025-01-01", "--to", "2025-01-01"
    assert f"schedule:kill {state['id']}" in site.refuses(*other)
    daemon.kill()
    site.tell()
    site.serve("--ledger", ledger)
    result = site.json(*year)
    assert result["outcome"] == "succeeded"
    expected = [(name, slot, "1", "None") for slot in slots for name in STEPS]
    assert Counter(started(site)) == Counter([*expected, ("extract", slots[181], "2", "None")])
    assert "0 of 0 slots done, 365 had nothing to run" in site.run(*year).stdout


@pytest.mark.slow
def test_a_backfill_reports_failures_and_can_be_killed(site, ledger):
    write(site)
    site.tell("break rates")
    site.serve("--ledger", ledger)
    days = "schedule:backfill", "extract", "--from", "2026-06-01", "--to", "2026-06-02"
    lines = site.run(*days, code=1).stdout.splitlines()
    assert "of rates for 2026-06-01 02:30:00 failed: AssertionError" in lines[0]
    assert lines[2].endswith("has ended: 2 of 2 slots done, 2 runs failed, 2 steps skipped.")
    assert "2026-06-02 02:30:00  rates, report" in site.run(*days, "--dry-run").stdout
    site.tell("hold load 2026-06-01")
    with site.popen(*days, "--all", stdout=subprocess.PIPE, text=True) as command:
        wait_for(lambda: [one[0] for one in started(site)].count("load") == 3)
        killed = site.run("schedule:kill", "extract").stdout
        assert "Backfill" in killed and "of load has stopped: cancelled" in killed
        assert "was killed: 0 of 2 slots done" in command.communicate()[0]
    assert command.returncode == 1


@pytest.mark.slow
def test_ranges_that_are_refused(site):
    write(site, 'every_second().business_days("DE")')
    for start, end, message in [
        ("1991-02-01", "yesterday", "slots, and a backfill takes up to 100,000"),
        ("1h", "2100-01-01", "is still to come"),
        ("2026-06-02", "2026-06-01", "swap or correct them"),
        ("2026-06-06", "2026-06-07", "has no slot from 2026-06-06 00:00"),
        ("1985-06-06", "1985-06-07", "knows working days only from 1991"),
        ("2026-06-01 9:00", "2026-06-01 9:01", "no daemon has put this schedule"),
    ]:
        assert message in site.refuses("schedule:backfill", "extract", "--from", start, "--to", end)


@pytest.mark.slow
def test_listings_show_followers_and_calendars(site):
    write(site, 'daily_at("02:30").timezone("Europe/Berlin").business_days("DE-BY")')
    rows = site.json("schedule:list", "--from", "2027-01-05 12:00", "--count", 2)
    assert [row["schedule"] for row in rows] == [
        "Every day at 02:30, on business days (DE-BY)",
        *("After extract", "After extract", "After load and rates"),
    ]
    slots = "2027-01-07T02:30:00+01:00", "2027-01-08T02:30:00+01:00"
    assert {(row["timezone"], *row["next"]) for row in rows} == {("Europe/Berlin", *slots)}
    report = site.json("schedule:simulate", "--from", "2027-01-04", "--for", "7d")
    assert [task["runs"] for task in report["tasks"]] == [4] * 4 and not report["bunches"]
    assert "knows working days only" in site.refuses("schedule:list", "--from", "2101-01-01")
    assert "OK: 4 tasks (3 of them followers)" in site.run("check").stdout


@pytest.mark.slow
def test_steps_land_on_the_hosts_of_a_fleet_through_kills(sites, postgres_url):
    hosts = [sites(name) for name in ("one", "two")]
    for site in hosts:
        write(site, 'every("100ms")')
        site.serve("--ledger", postgres_url)
    for site in hosts:
        site.more_notes(count=40)
        site.run("reload")
        site.daemons[-1].kill()
        site.serve("--ledger", postgres_url)
    hosts[1].more_notes(count=20)
    hosts[0].run("schedule:pause", "extract")

    def settled():
        rows = hosts[0].history()
        done = {
            n: {r["scheduled_for"] for r in rows if (r["task"], r["outcome"]) == (n, "succeeded")}
            for n in STEPS
        }
        ran = {
            n: {
                r["scheduled_for"]
                for r in rows
                if r["task"] == n and r["outcome"] not in ("skipped", "running")
            }
            for n in STEPS
        }
        due = done["extract"], done["extract"], done["load"] & done["rates"]
        return (ran["load"], ran["rates"], ran["report"]) == due

    wait_for(settled)
    assert set(Counter(started(*hosts)).values()) == {1}
    assert all({task for task, *_ in started(site)} == set(STEPS) for site in hosts)
